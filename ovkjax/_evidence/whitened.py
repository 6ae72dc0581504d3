"""The exact second moments of Nyström's features, and their derivative, each in one pass.

Every tile of K(X, Z) is whitened before it is squared. Squaring first would halve the work, but
K(Z, Z)'s condition number would then multiply the rounding, and leave float32 no digits.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag
from jaxtyping import Float

from .._base import batches
from .._base.devices import require_room
from .._base.linalg import divide, mm
from .._base.pytree import Node, static, take
from .._base.tiles import sum_blocks, tile_size
from .._data.weights import Weights
from .._gram.nystrom import Streamed, tiles_of

# Triangular and symmetric products skip their other half by panels: at most this many, and at
# least this wide, below which a product slows down by more than it saves.
_PANELS, _PANEL_WIDTH = 4, 192
# Tiles are summed in runs of this many, so that a million rows lose no digits.
_RUN = 32


class Summary(Node):
    """Weighted means over the rows: for each task, or for all if they weigh their rows alike."""

    mean: Float[Array, "g p"]  # zero, unless the features are centred
    second: Float[Array, "g p p"]  # about that mean
    unexplained: Float[Array, "g terms"]  # of k(x, x) - ‖φ(x)‖²


class Whitened(Node):
    """Nyström's features, and each row's share of its task."""

    map: Streamed
    shares: Float[Array, "n #k"]
    pooled: bool = static()
    centered: bool = static()

    @classmethod
    def of(cls, features: Any, weights: Weights, centered: bool) -> "Whitened":
        layout = features.layout
        if weights.entries is None and layout.task is None:
            return cls(features, weights.rows[:, None] / weights.rows.sum(), True, centered)
        W = weights.dense(layout.width)
        return cls(features, divide(W, layout.spread(layout.total(W))), False, centered)

    def summary(self, targets: list[Array]) -> tuple[Summary, list[Array]]:
        """Also ΦᵀC for each C of `targets`, rounded as the moments are, which `contract` is not.
        If the features are centred, each task's C must sum to zero."""
        p, groups = self.map.size, 1 if self.pooled else self.map.layout.count
        remedy = "Use fewer centers. Tasks that observe different rows each need their own."
        require_room("The features' moments", (groups, p, p), self.shares.dtype, 5, remedy)
        # The centers' own mean is near enough to the rows' that centring afterwards cannot cancel.
        pivot = jnp.concatenate([L.mean(0) for L in self.map.factors]) * self.centered

        def moments(tile: _Tile, w: Array, _: None) -> tuple[Array, list[Array], Array]:
            F = tile.features
            return mm(w, F), _lower_strips(F, w), mm(w, tile.unexplained)

        (offset, strips, unexplained), products = self._sum(
            moments, None, pivot, targets, attrgetter("features")
        )
        lower = jnp.hstack([jnp.pad(s, [(0, 0), (0, 0), (0, p - s.shape[2])]) for s in strips])
        offset *= self.centered
        second = jnp.tril(lower) + jnp.tril(lower, -1).mT - offset[:, :, None] * offset[:, None]
        return Summary(pivot[None] + offset, second, unexplained), products

    def linearized(
        self,
        at: Summary,
        of_second: Float[Array, "g p p"],
        of_unexplained: Float[Array, "g terms"],
        pairs: list[tuple[Array, Array]],
    ) -> tuple[Array, list[Array]]:
        """A function with the derivative of ⟨of_second, second⟩ + ⟨of_unexplained, unexplained⟩;
        and from the same pass, ⟨C, ΦV⟩ for each pair of C and V.

        With Φ = KL⁻ᵀ and Φ̄ the slope in Φ, that in K is Φ̄L⁻¹, and that in L is -L⁻ᵀΦ̄ᵀΦ. The first
        takes one product a tile, and the second follows from the moments.
        """
        unwhiten = block_diag(*self.map.whitenings()).T
        scales = jnp.repeat(of_unexplained, len(self.map.support), 1)
        # For a row of share w, Φ̄ = 2w((φ - mean)·matrix - vector).
        matrix, vector = of_second - jax.vmap(jnp.diag)(scales), scales * at.mean

        def change(tile: _Tile, w: Array, group: tuple[Array, ...]) -> Array:
            mean, matrix, vector, of_second, of_unexplained = group
            F, held = tile.features - mean[None], lax.stop_gradient(w)
            of_kernel = 2 * held[:, None] * (mm(F, matrix) - vector[None])
            of_share = jnp.sum(F * mm(F, of_second), 1) + mm(tile.unexplained, of_unexplained)
            of_diagonal = held[:, None] * of_unexplained[None]
            return (
                jnp.sum(of_kernel * tile.K) + jnp.sum(of_diagonal * tile.diagonal) + mm(of_share, w)
            )

        groups = at.mean, mm(matrix, unwhiten), mm(vector, unwhiten), of_second, of_unexplained
        origin, targets = jnp.zeros_like(at.mean[0]), [C for C, _ in pairs]
        rows, products = self._sum(change, groups, origin, targets, attrgetter("K"))
        moment = 2 * (mm(matrix, at.second).sum(0) - mm(vector.T, at.mean))
        factor = block_diag(*self.map.factors)
        weights = (self.map.on_centers(V) for _, V in pairs)
        fitted = [jnp.sum(KC * W) for KC, W in zip(products, weights, strict=True)]
        return rows.sum() - jnp.sum(mm(unwhiten.T, moment) * factor), fitted

    def _sum(
        self, function: Callable[..., Any], groups: Any, pivot: Array, targets: Any, part: Any
    ) -> Any:
        """Sums over tiles, whose features are taken about the pivot: for each group, of
        `function(tile, the group's shares, its slice of groups)`; and for each C, of part(tile)ᵀC.
        """

        def block(shared: Any, rows: Any, values: Any) -> Any:
            (*mapping, groups), (inputs, layout), (shares, targets) = shared, rows, values
            tile = _Tile.of(inputs, *mapping)

            def one(item: tuple[Array, Any]) -> Any:
                term = partial(function, tile, *item)
                if not in_order:
                    return term()
                zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term))
                return lax.cond(batches.least(jnp.all(item[0] == 0)), lambda: zero, term)

            items = layout.scatter(shares).T, groups
            if self.pooled:
                sums = jax.tree.map(lambda leaf: leaf[None], one(take(items, 0)))
            else:
                sums = lax.map(jax.checkpoint(one, prevent_cse=False), items)
            return sums, [layout.contract(part(tile), C) for C in targets]

        def blocks(shared: Any, rows: Any, values: Any) -> Any:
            run = partial(sum_blocks, partial(block, shared), size=2 * tile_size())
            return sum_blocks(run, rows, values, _RUN * 2 * tile_size())

        rows, values = (self.map.rows, self.map.layout), (self.shares, targets)
        # In the order of their tasks, a tile's rows belong to few, and the others are skipped.
        task = self.map.layout.task
        if in_order := task is not None:
            rows, values = take((rows, values), jnp.argsort(task))
        shared = self.map.columns, self.map.whitenings(), pivot, groups
        return self.map.shards.sum(blocks, shared, rows, values)


class _Tile(Node):
    """Some rows. Only `K` and `diagonal` have derivatives."""

    K: Float[Array, "a p"]
    diagonal: Float[Array, "a terms"]
    features: Float[Array, "a p"]
    unexplained: Float[Array, "a terms"]

    @classmethod
    def of(cls, rows: Any, terms: Any, whitenings: Any, pivot: Array) -> "_Tile":
        K = tiles_of(terms, rows)
        diagonal = jnp.stack([k._diagonal(a) for (k, _), a in zip(terms, rows, strict=True)], 1)
        features = list(map(_times_upper, lax.stop_gradient(K), whitenings))
        explained = jnp.stack([jnp.sum(F * F, 1) for F in features], 1)
        unexplained = lax.stop_gradient(diagonal) - explained
        return cls(jnp.hstack(K), diagonal, jnp.hstack(features) - pivot[None], unexplained)


def _panels(p: int) -> list[tuple[int, int]]:
    count = max(min(p // _PANEL_WIDTH, _PANELS), 1)
    return list(pairwise([p * i // count // 16 * 16 for i in range(count)] + [p]))


def _times_upper(K: Float[Array, "a p"], U: Float[Array, "p p"]) -> Float[Array, "a p"]:
    return jnp.hstack([mm(K[:, :end], U[:end, start:end]) for start, end in _panels(len(U))])


def _lower_strips(F: Float[Array, "a p"], w: Float[Array, " a"]) -> list[Array]:
    """Strips of rows of FᵀWF, each as far as the diagonal."""
    return [mm((F[:, start:end] * w[:, None]).T, F[:, :end]) for start, end in _panels(F.shape[1])]
