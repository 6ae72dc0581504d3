"""Sums over labelled rows, and their transpose, with the same bits on every run.

A GPU adds a scatter's terms in whatever order its threads arrive. There the sums are products with
one-hot rows, and so are lookups, which would otherwise transpose to scatters. A task's scalars may
be infinite, as its scale is if it has no rows. So those are selected, and never multiplied by zero.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from . import devices
from .linalg import einsum
from .tiles import map_blocks, strip_height, sum_blocks

# A scatter adds one row at a time, so in float32 it drifts unless taken in runs of about this many.
_RUN = 1024


def _scatters_in_order(values: Array) -> bool:
    return devices.current().platform == "cpu" or not jnp.issubdtype(values.dtype, jnp.floating)


def _picked(values: Array, ids: Array, count: int, by_label: bool) -> Array:
    """Each label's sum of the rows' values, or if not `by_label`, each row's label's value."""
    own = ids[:, None] == jnp.arange(count, dtype=ids.dtype)[None]
    if values.ndim == 1:
        spread = values[:, None] if by_label else values[None]
        return jnp.sum(jnp.where(own, spread, 0), 0 if by_label else 1)
    return einsum(
        "nm,n...->m..." if by_label else "nm,m...->n...", own.astype(values.dtype), values
    )


def segment_sum(values: Float[Array, "n *s"], ids: Int[Array, " n"], count: int) -> Array:
    """For each label below `count`, the sum of its rows."""
    if not _scatters_in_order(values):

        def block(ids: Array, values: Array) -> Array:
            return _picked(values, ids, count, by_label=True)

        return sum_blocks(block, ids, values, strip_height(4 * count))
    run = max(_RUN, 16 * count)
    runs = -(-len(values) // run)
    slots = ids.astype(jnp.int32) + count * (jnp.arange(len(values), dtype=jnp.int32) // run)
    sums = jax.ops.segment_sum(values, slots, runs * count)
    return sums.reshape(runs, count, *values.shape[1:]).sum(0)


def lookup(table: Float[Array, "m *s"], ids: Int[Array, " n"]) -> Float[Array, "n *s"]:
    """table[ids], whose transpose is `segment_sum`."""
    if _scatters_in_order(table):
        return table[ids]

    def block(ids: Array) -> Array:
        return _picked(table, ids, len(table), by_label=False)

    return map_blocks(block, ids, strip_height(4 * len(table)))


@jax.custom_jvp
def tile_lookup(table: Float[Array, "m *s"], ids: Int[Array, " n"]) -> Float[Array, "n *s"]:
    """The same within a tile, where a gather fuses. Only its derivative is a `lookup`."""
    return table[ids]


@tile_lookup.defjvp
def _tile_lookup_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return tile_lookup(*primals), lookup(tangents[0], primals[1])
