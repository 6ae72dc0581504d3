"""The training entries that are most correlated with an entry, and its regression on them.

Entries are sorted by task, and then along a space-filling curve, so that a run of them is compact.
A search scores every entry of a few runs: those whose boxes are nearest, and those whose first
entries are most correlated, which a periodic kernel may find far away. A run's first entry is its
earliest in a random order, so a search among early entries misses none of them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import lapack, loops
from .._base.linalg import divide, mm
from .._base.pytree import Node
from .._base.tiles import map_blocks, strip_height
from .._gram.operators import Gram
from .system import DualSystem

# Up to so many entries, a search scores them all.
_RUNS = 8192
# The curve and the boxes take so many of the kernel's coordinates, the widest.
_AXES = 6
# An entry of another task than the favoured one counts for this much.
_UNFAVORED = 1e-3
# Fewer entries than this would spend their time on reading the rows that they share.
_LEAST_TOGETHER = 16


class Wanted(NamedTuple):
    """A few searches around each of some entries.

    Attributes:
        own: whether each search is in the entry's own task, or in the others.
        before: it takes only entries with an earlier turn.
        favored: the other task to take first, if any.
    """

    own: Bool[Array, " w"]
    before: Float[Array, "e w"]
    favored: Int[Array, " e"] | None = None


class Catalog(Node):
    """The observed entries, in runs. A place that is empty has an infinite turn.

    Attributes:
        entries: their flat indices.
        turns: their places in the random order, from 0 to 1.
        noise, gains: the variance of their noise, and one over their whole deviation.
        axes, boxes: some of the kernel's coordinates, and each run's least and greatest on them.
    """

    entries: Int[Array, "runs size"]
    turns: Float[Array, "runs size"]
    noise: Float[Array, "runs size"]
    gains: Float[Array, "runs size"]
    axes: Int[Array, " q"]
    boxes: Float[Array, "2 q runs"]

    @classmethod
    def of(cls, system: DualSystem, key: Array) -> "Catalog":
        layout, live = system.layout, system.root.ravel() > 0
        m, observed = layout.count, system.weights.observed(layout.width)
        rows, tasks = layout.locate(jnp.arange(len(live), dtype=jnp.int32))
        bits = 31 - m.bit_length()
        points, used = system.gram.coordinates(), jnp.any(system.root > 0, 1, keepdims=True)
        low, high = _box(points, used, 0)
        spans, axes = lax.top_k(high - low, min(_AXES, len(low)))
        points = points[:, axes]
        codes = _along_curve(points - low[None, axes], spans, bits)
        tasks = jnp.where(live, tasks, m).astype(jnp.int32)
        order = jnp.argsort((tasks << bits) + codes[rows]).astype(jnp.int32)[:observed]

        # Each task starts a run of its own.
        size = min(-(-observed // _RUNS), math.isqrt(-(-observed // m)))
        length = (-(-observed // size) + m * (size > 1)) * size
        counts = jnp.bincount(tasks, length=m + 1).astype(jnp.int32)
        skipped = jnp.cumsum(-counts % size) - (-counts % size)
        places = jnp.arange(observed, dtype=jnp.int32) + skipped[tasks[order]]
        table = jnp.full(length, -1, jnp.int32).at[places].set(jnp.where(live[order], order, -1))

        present, entries = table.reshape(-1, size) >= 0, jnp.maximum(table, 0).reshape(-1, size)
        draws = jax.random.uniform(key, present.shape, jnp.float32, 1e-9)
        turns, entries = lax.sort((jnp.where(present, draws, jnp.inf), entries), num_keys=1)
        noise = divide(1, system.scale.ravel()[entries])
        prior = jnp.broadcast_to(system.gram.diagonal(), system.root.shape).ravel()[entries]
        boxes = _box(points[layout.locate(entries)[0]], jnp.isfinite(turns)[:, :, None], 1)
        gains = divide(1, jnp.sqrt(prior + noise))
        return cls(entries, turns, noise, gains, axes, jnp.stack(boxes).swapaxes(1, 2))

    def nearest(
        self, gram: Gram, entries: Int[Array, " e"], wanted: Wanted, count: int
    ) -> Int[Array, "e k"]:
        """The flat places in this catalog of `count` entries from each search, or -1 for none.
        The Gram operator's first rows are the training rows."""
        runs, size = self.entries.shape
        firsts = size * jnp.arange(runs, dtype=jnp.int32)
        points = gram.coordinates()[:, self.axes]

        def scores(
            item: tuple[Array, Array | None], places: Array, own: Array, before: Array
        ) -> Array:
            (entry, favored), others = item, self.entries.ravel()[places]
            tasks, task = gram.layout.locate(others)[1], gram.layout.locate(entry)[1]
            score = jnp.abs(gram.submatrix(entry[None], others)[0]) * self.gains.ravel()[places]
            if favored is not None:
                score = jnp.where(tasks == favored, score, _UNFAVORED * score)
            allowed = ((tasks == task) == own) & (self.turns.ravel()[places] < before)
            return jnp.where(allowed, score, -1).astype(jnp.float32)

        def search(item: tuple[Array, Array | None], own: Array, before: Array) -> Array:
            places = firsts
            if size > 1:
                point = points[gram.layout.locate(item[0])[0], :, None]
                gaps = jnp.sum((point - jnp.clip(point, *self.boxes)) ** 2, 0)
                score = scores(item, firsts, own, before)
                near = lax.top_k(jnp.where(score >= 0, -gaps, -jnp.inf), min(count, runs))[1]
                chosen = lax.top_k(score.at[near].set(jnp.inf), min(2 * count, runs))[1]
                places = (firsts[chosen, None] + jnp.arange(size, dtype=jnp.int32)[None]).ravel()
            best, index = lax.top_k(scores(item, places, own, before), min(count, len(places)))
            places = places[index]
            return jnp.where(best >= 0, places, -1)

        def around(item: tuple[Array, Array | None], before: Array) -> Array:
            found = jax.vmap(search, (None, 0, 0))(item, wanted.own, before).ravel()
            return jnp.where(jnp.tril(found[:, None] == found[None], -1).any(1), -1, found)

        items = (entries, wanted.favored), wanted.before
        searches, chosen = len(wanted.own), 2 * count * size * (size > 1)
        height = height_for(gram, searches * (runs + chosen), searches * chosen)
        return map_blocks(lambda block: jax.vmap(around)(*block), items, height)


def height_for(gram: Gram, pairs: int, rows: int) -> int:
    """How many entries to take at once, if each has so many kernel values, for which it gathers
    so many rows of its own."""
    gathered = rows * jax.eval_shape(gram.coordinates).shape[1]
    return min(strip_height(pairs), max(strip_height(gathered + 1), _LEAST_TOGETHER))


def _box(points: Array, used: Array, axis: int) -> tuple[Array, Array]:
    return points.min(axis, where=used, initial=jnp.inf), points.max(
        axis, where=used, initial=-jnp.inf
    )


def _along_curve(points: Float[Array, "n q"], spans: Array, bits: int) -> Int[Array, " n"]:
    """Morton's code of each point in a box at the origin. Each bit halves its longest side."""

    def halve(state: tuple[Array, Array], _: Array) -> tuple[Array, Array]:
        codes, sides = state
        j = jnp.argmax(sides)
        upper = jnp.floor(divide(points[:, j], sides[j]) * 1.999999) % 2 == 1
        return 2 * codes + upper.astype(jnp.int32), sides.at[j].divide(2)

    return loops.fold(halve, (jnp.zeros(len(points), jnp.int32), spans), jnp.arange(bits))[0]


def residual_weights(C: Float[Array, "k k"], present: Bool[Array, " k"]) -> Float[Array, " k"]:
    """Of the last variable less its regression on those that are present, for a covariance C."""
    used = present[:-1]
    among = jnp.where(used[:, None] & used[None], C[:-1, :-1], jnp.eye(len(used), dtype=C.dtype))
    factor = lapack.factor(lax.stop_gradient(among))
    coefficients = lax.custom_linear_solve(
        lambda x: mm(among, x),
        jnp.where(used, C[:-1, -1], 0),
        lambda _, b: lapack.solve_factored(factor, b),
        symmetric=True,
    )
    return jnp.append(-coefficients, jnp.ones(1, C.dtype))
