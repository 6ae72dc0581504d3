"""Drawing rows: Nyström's centers, and those from which moments are estimated."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base.linalg import divide
from .._base.sharding import Shards
from .._base.tiles import map_blocks, strip_height
from .._kernels.distance import squared_distance

# Centers come from so many times as many rows. One is passed over if its distance to the nearest
# earlier one is below this share of what half as many centers could keep to.
_CANDIDATES, _CLOSE = 4, 0.1


def sample_rows(
    weights: Float[Array, " n"], count: int, shards: Shards, key: Array
) -> Int[Array, " count"]:
    """Distinct rows, uniformly. Those of zero weight come last, and do not affect the draw."""
    count = min(count, len(weights))
    return shards.everywhere(lambda draws: lax.top_k(draws, count)[1], _draws(weights, key))


def draw_centers(
    X: Float[Array, "n d"], weights: Float[Array, " n"], count: int, shards: Shards, key: Array
) -> Int[Array, " count"]:
    """Rows drawn uniformly. One that lies very close to an earlier one gives way to a later draw,
    since the two would act as one. The kernel has no part in it, so a search keeps its centers."""
    drawn = sample_rows(weights, _CANDIDATES * count, shards, key)
    if len(drawn) <= count:
        return drawn
    points, real, turn = lax.stop_gradient(X[drawn]), weights[drawn] > 0, jnp.arange(len(drawn))
    scale = divide(1, jnp.std(points, 0, keepdims=True, where=real[:, None]))

    def nearest(rows: tuple[Array, Array]) -> Array:
        squares = squared_distance(rows[0], points, scale)
        return jnp.min(jnp.where(turn[None] < rows[1][:, None], squares, jnp.inf), 1)

    gaps = jnp.where(
        real, map_blocks(nearest, (points, turn), max(strip_height(4 * len(drawn)), 1)), -1
    )
    wide = lax.top_k(gaps, -(-count // 2) + (count == 1))[0][-1]
    return drawn[lax.top_k(jnp.minimum(gaps, _CLOSE**2 * jnp.maximum(wide, 0)), count)[1]]


def _draws(weights: Float[Array, " n"], key: Array) -> Float[Array, " n"]:
    real = lax.optimization_barrier(weights > 0)  # or XLA would sort constant weights, slowly
    draws = jax.random.uniform(key, weights.shape, jnp.float32)[jnp.cumsum(real) - 1]
    return jnp.where(real, draws, -1)


def by_priority(w: Float[Array, " n"], count: int, shards: Shards, key: Array) -> tuple[Any, Any]:
    """Rows, and shares with which they estimate a weighted mean. Heavy rows are certain to be among
    them (Duffield, Lund and Thorup, 2007, "Priority sampling for estimation of arbitrary subset
    sums"), which matters where a loss's curvature rests on a few."""
    if count >= len(w):
        return jnp.arange(len(w)), divide(w, w.sum())
    w = divide(w, w.max())
    priorities = w.astype(jnp.float32) / (1 - _draws(w, key))
    top, index = shards.everywhere(lambda each: tuple(lax.top_k(each, count + 1)), priorities)
    # XLA sorts every row unless the results are used whole.
    top, index = lax.optimization_barrier((top, index))
    shares = jnp.maximum(w[index[:-1]], top[-1].astype(w.dtype))
    return index[:-1], divide(shares, shares.sum())
