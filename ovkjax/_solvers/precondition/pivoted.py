"""A low-rank factor of a positive semidefinite matrix, from a few of its columns.

Each step draws a block of columns in proportion to the diagonal that is still unexplained, and
subtracts what they explain. This is block randomly pivoted Cholesky (Chen, Epperly, Tropp and
Webber, 2022, "Randomly pivoted Cholesky").
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import lapack, loops
from ..._base.devices import require_room
from ..._base.linalg import divide, epsilon, mm
from ..._base.sharding import Shards
from ..policy import RANK_STEP

LOWER_RANK = "Lower CG's rank."
# From this rank on, blocks are twice as large: their products run faster, and few pivots are lost.
_LARGE_RANK = 512


def pivoted_cholesky(
    diagonal: Float[Array, " n"],
    columns: Callable[[Array], Float[Array, "n b"]],
    weights: Float[Array, " n"],
    rank: int,
    shards: Shards,
    key: Array,
) -> tuple[Float[Array, "r n"], Float[Array, ""]]:
    """F with FᵀF ≈ √w K √w, and the mean of the diagonal that it leaves."""
    n, root = len(diagonal), jnp.sqrt(weights)
    diagonal = diagonal * weights
    block = min(RANK_STEP if rank < _LARGE_RANK else 2 * RANK_STEP, rank, n)
    steps = -(-min(rank, n) // block)
    require_room(
        "The preconditioner", (steps * block, n), diagonal.dtype, 3 / shards.count, LOWER_RANK
    )
    noise = 100 * epsilon(diagonal)
    draws = jax.random.exponential(key, (n,), jnp.float32) + 1e-9

    def extend(state: tuple[Array, Array], i: Array) -> tuple[Array, Array]:
        F, left = state
        chances = left.astype(jnp.float32) / jnp.roll(draws, i)
        pivots = shards.everywhere(lambda chances: lax.top_k(chances, block)[1], chances)
        new = root[pivots, None] * columns(pivots).T * root[None] - mm(F[:, pivots].T, F)
        unit = divide(1, jnp.sqrt(diagonal[pivots]))
        values, vectors = lapack.eigh(unit[:, None] * new[:, pivots] * unit[None])
        gain = jnp.where(values > noise, lax.rsqrt(jnp.maximum(values, noise)), 0)
        new = mm(gain[:, None] * vectors.T * unit[None], new)
        left = jnp.maximum(left - jnp.sum(new**2, 0), 0)
        return shards.place(lax.dynamic_update_slice_in_dim(F, new, i * block, 0), 1), left

    start = shards.place(jnp.zeros((steps * block, n), diagonal.dtype), 1), diagonal
    F, left = loops.fold(extend, start, jnp.arange(steps))
    return F, divide(left.sum(), jnp.sum(weights > 0).astype(left.dtype))
