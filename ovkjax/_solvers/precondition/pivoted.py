"""A low-rank factor of a positive semidefinite matrix, from a few of its columns.

Each step draws a block of columns in proportion to the diagonal that is still unexplained, and
subtracts what they explain. This is block randomly pivoted Cholesky (Chen, Epperly, Tropp and
Webber, 2022, "Randomly pivoted Cholesky"). The trace that is left, over the shift, bounds the
preconditioned system's condition number less one, so it says when to stop.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ..._base import batches, lapack, loops
from ..._base.devices import require_room
from ..._base.linalg import divide, epsilon, mm
from ..._base.sharding import Shards
from ..limits import RANK_STEP

LOWER_RANK = "Lower CG's rank."
# From this rank on, blocks are twice as large: their products run faster, and few pivots are lost.
_LARGE_RANK = 512
# With this many shifts of trace left, each pass gains two digits or more.
_ENOUGH = 0.1
# The factor has room for its greatest rank. Products take it in slabs of up to this many blocks,
# and skip the empty ones.
_SLAB = 4


def pivoted_cholesky(
    diagonal: Float[Array, " n"],
    columns: Callable[[Array], Float[Array, "n b"]],
    weights: Float[Array, " n"],
    shift: Float[Array, ""],
    rank: int,
    shards: Shards,
    key: Array,
    below: bool = False,
) -> tuple[Float[Array, "r n"], Int[Array, ""], Float[Array, ""]]:
    """F with FᵀF ≈ √w K √w, how many of its rows are filled, and the mean of the diagonal left.

    Rounding lets a weak direction explain more than is there. With `below`, each block is lifted by
    its rounding instead, which leaves a larger trace but a far smaller spectral norm.
    """
    n, root = len(diagonal), jnp.sqrt(weights)
    diagonal = diagonal * weights
    block = min(RANK_STEP if rank < _LARGE_RANK else 2 * RANK_STEP, rank, n)
    most = -(-min(rank, n) // block) * block
    require_room("The preconditioner", (most, n), diagonal.dtype, 3 / shards.count, LOWER_RANK)
    noise, lift = (count * epsilon(diagonal) for count in ((10, 20) if below else (100, 0)))
    # One factor serves a batch of λ. Below its own rounding there is nothing more to explain.
    rounding = (4 * epsilon(diagonal) + lift) * diagonal.sum()
    enough = jnp.maximum(_ENOUGH * batches.least(shift), rounding)
    draws = jax.random.exponential(key, (n,), jnp.float32) + 1e-9

    def extend(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        F, left, filled = state
        chances = left.astype(jnp.float32) / jnp.roll(draws, filled // block)
        pivots = shards.everywhere(lambda chances: lax.top_k(chances, block)[1], chances)

        def explained(new: Array, slab: Array, _: Array, fresh: Array) -> Array:
            return new - mm(jnp.where(fresh[None], slab[:, pivots].T, 0), slab)

        new = root[pivots, None] * columns(pivots).T * root[None]
        new = _over_slabs(explained, new, F, filled, _SLAB * block)
        unit = divide(1, jnp.sqrt(diagonal[pivots]))
        values, vectors = lapack.eigh(unit[:, None] * new[:, pivots] * unit[None])
        gain = jnp.where(values > noise, lax.rsqrt(jnp.maximum(values, noise) + lift), 0)
        new = mm(gain[:, None] * vectors.T * unit[None], new)
        F = shards.place(lax.dynamic_update_slice_in_dim(F, new, filled, 0), 1)
        gained = mm(jnp.ones(block, new.dtype), new**2)  # a sum down columns is thirty times slower
        return F, jnp.maximum(left - gained, 0), filled + block

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[2] < most) & ~batches.least(state[1].sum() <= enough)

    start = shards.place(jnp.zeros((most, n), diagonal.dtype), 1), diagonal, jnp.int32(0)
    F, left, filled = loops.while_loop(unfinished, extend, start)
    return F, filled, divide(left.sum(), jnp.sum(weights > 0).astype(left.dtype))


def _over_slabs(
    step: Callable[..., Array], state: Array, F: Array, rows: Array, size: int
) -> Array:
    """Fold `step(state, slab, its first row, which of its rows are new)` over F's first rows."""
    if len(F) <= size:
        return step(state, F, jnp.int32(0), jnp.ones(len(F), bool))

    def advance(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        state, done = pair
        first = jnp.minimum(done, len(F) - size)
        fresh = first + jnp.arange(size, dtype=done.dtype) >= done
        return step(state, lax.dynamic_slice_in_dim(F, first, size), first, fresh), done + size

    return loops.while_loop(lambda pair: pair[1] < rows, advance, (state, jnp.int32(0)))[0]


def inner_products(F: Float[Array, "r n"], filled: Array) -> Float[Array, "r r"]:
    """FFᵀ, from the slabs that are filled, and each pair of them once."""
    size = _SLAB * 2 * RANK_STEP

    def pair(upper: Array, top: Array, inner: Array, slab: Array, first: Array, _: Array) -> Array:
        return lax.dynamic_update_slice(inner, mm(upper, slab.T), (top, first))

    def strip(inner: Array, slab: Array, first: Array, _: Array) -> Array:
        return _over_slabs(partial(pair, slab, first), inner, F, first + size, size)

    lower = jnp.tril(_over_slabs(strip, jnp.zeros((len(F),) * 2, F.dtype), F, filled, size))
    return lower + jnp.tril(lower, -1).T
