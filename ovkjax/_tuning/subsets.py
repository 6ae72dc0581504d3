"""Small parts of the data that show it at every scale.

A uniform sample of a large set has no near neighbours, so a fast signal looks like noise in it.
Here a row's chance falls as one over its rank in distance from an anchor: the nearest rows are all
kept, and each doubling of the distance adds about as many more.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base.linalg import divide, magnitude
from .._base.programs import program
from .._data.dataset import Dataset

ANCHORS = 4
# More than the logarithm of any rank, so that one task's rows all come before the next one's.
_TURN = 64
# The fewest tasks that a group may draw on, where they share their rows.
_COLUMNS = 8


def _priorities(data: Dataset, anchors: int, key: Array) -> Float[Array, "g n"]:
    """For each anchor, a number for each row: the least are taken first."""
    live = data._entry_weights.sum(1) > 0
    X = jnp.where(live[:, None], data.X - data.X[jnp.argmax(live)][None], 0)
    X /= jax.vmap(magnitude, 1)(X)[None]
    X = divide(X, X.std(0, keepdims=True, where=live[:, None]))

    def around(key: Array) -> Array:
        first, second = (jax.random.uniform(k, live.shape, X.dtype) for k in jax.random.split(key))
        distances = jnp.sum((X - X[jnp.argmax(jnp.where(live, first, -1))][None]) ** 2, 1)
        order = jnp.argsort(jnp.where(live, distances, jnp.inf))
        ranks = jnp.zeros_like(second).at[order].set(jnp.arange(1, len(X) + 1, dtype=X.dtype))
        return jnp.where(live, jnp.log(ranks * (second + 1e-7)), jnp.inf)

    return lax.map(around, jax.random.split(key, anchors))


@program
def spread_rows(data: Dataset, key: Array | None = None) -> Int[Array, " n"]:
    """An order of the rows, any start of which shows every scale."""
    return jnp.argsort(_priorities(data, ANCHORS, jax.random.key(0) if key is None else key).min(0))


def some_rows(data: Dataset, count: int, key: Array) -> Dataset:
    return data._rows(spread_rows(data, key)[:count], jnp.ones(count, data.weights.dtype))


def groups_of_entries(
    data: Dataset, groups: int, size: int, key: Array
) -> tuple[Int[Array, "g e"], Int[Array, "g e"], Bool[Array, "g e"]]:
    """Each entry's row and column in Y, and whether it is there. A group starts from a task of its
    own, and takes another only when that one runs out."""
    (n, width), m = data.Y.shape, data.num_tasks
    if (observed := data._weights.observed(width)) <= size:  # one group holds them all
        present = data._entry_weights.ravel() > 0
        flat = jnp.argsort(~present)[None, :observed]
        return flat // width, flat % width, present[flat]
    taken = min(width, max(_COLUMNS, -(-size // n)))
    size = min(size, n * taken)

    def group(first: Array, priority: Array) -> tuple[Array, Array, Array]:
        columns = (first + jnp.arange(taken)) % width
        tasks = columns[None] if data.task is None else data.task[:, None].astype(first.dtype)
        order = priority[:, None] + _TURN * ((tasks - first) % m).astype(priority.dtype)
        order = jnp.where(data._entry_weights[:, columns] > 0, order, jnp.inf).ravel()
        least, flat = lax.top_k(-order, size)
        return flat // taken, columns[flat % taken], jnp.isfinite(least)

    return jax.vmap(group)(jnp.arange(groups) * m // groups, _priorities(data, groups, key))
