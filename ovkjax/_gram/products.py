"""Products with a kernel matrix that is not stored."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import devices, loops
from .._base.linalg import kernel_product, transposed_product
from .._base.tiles import aligned, length, pad_rows, split, tile_size
from .._kernels.scalar import Rows, ScalarKernel

# With more numbers in a row than this, computing a tile twice costs more than storing it.
_FUSED_INPUTS = 4


def tile_product(kernel: ScalarKernel, a: Rows, b: Rows, V: Float[Array, "b k"]) -> Array:
    """k(a, b)V. With few columns and inputs, a GPU computes the tile within the sum over it."""
    inputs = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(a))
    if V.shape[1] > devices.current().fused_columns or inputs > _FUSED_INPUTS:
        return kernel_product(kernel._block(a, b), V)
    # XLA keeps a tile that several sums read. So each sum has a tile of its own, behind a barrier,
    # and takes two columns as the parts of a complex number.
    columns = []
    for first in range(0, V.shape[1], 2):
        own, start = lax.optimization_barrier((a, first))
        K, pair = (
            kernel._block(own, b),
            lax.dynamic_slice_in_dim(V.T, start, min(V.shape[1] - first, 2)),
        )
        if len(pair) == 1:
            columns.append(jnp.sum(K * pair, 1))
        else:
            both = jnp.sum(lax.complex(K * pair[:1], K * pair[1:]), 1)
            columns += [both.real, both.imag]
    return jnp.stack(columns, 1)


def symmetric_product(block: Callable[[Rows, Rows], Array], rows: Rows, V: Array) -> Array:
    """KV from half of K: each tile serves its own rows, and transposed, its mirror image's.

    With an odd number of blocks in a ring, pairing each with those up to halfway round meets every
    pair once.
    """
    n = length(rows)
    count = -(-n // tile_size()) | 1
    total = count * aligned(-(-n // count))
    blocks = split((pad_rows(rows, total), pad_rows(V, total, "constant")), blocks=count)

    def tile(pair: Any) -> tuple[Array, Array]:
        (a, own), (b, other) = pair
        K = block(a, b)
        return kernel_product(K, other), transposed_product(K, own)

    def at_distance(step: Array) -> Array:
        others = jax.tree.map(lambda leaf: jnp.roll(leaf, -step, 0), blocks)
        near, far = lax.map(jax.checkpoint(tile, prevent_cse=False), (blocks, others))
        return near + jnp.where(step == 0, 0, jnp.roll(far, step, 0))

    def add(total: Array, step: Array) -> Array:
        return total + jax.checkpoint(at_distance, prevent_cse=False)(step)

    sums = loops.fold(add, jnp.zeros_like(blocks[1]), jnp.arange(count // 2 + 1))
    return sums.reshape(total, -1)[:n]
