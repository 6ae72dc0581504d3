"""Loops over blocks of rows, whose memory is one block in both modes of differentiation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .devices import tile_size


def length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def split(rows: Any, size: int = 1, mode: str = "edge", blocks: int | None = None) -> Any:
    """Stack equal blocks, this many or of at most `size` rows, padding the last by `mode`."""
    n = length(rows)
    blocks = blocks or -(-n // size)
    size = -(-n // blocks)

    def stack(leaf: Array) -> Array:
        padding = [(0, blocks * size - n)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, mode).reshape(blocks, size, *leaf.shape[1:])

    return jax.tree.map(stack, rows)


def map_blocks(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """`function(rows)`, for a function that treats each row on its own."""
    n = length(rows)
    if n <= size:
        return function(rows)
    stacked = lax.map(jax.checkpoint(function, prevent_cse=False), split(rows, size))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], stacked)


def sum_blocks(function: Callable[[Any, Any], Any], rows: Any, values: Any, size: int) -> Any:
    """`function(rows, values)`, for a sum over rows to which zero values add nothing."""
    if length(rows) <= size:
        return function(rows, values)
    blocks = split(rows, size), split(values, size, "constant")
    term = jax.checkpoint(function, prevent_cse=False)

    def add(total: Any, block: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, term(*block)), None

    shapes = jax.eval_shape(term, *jax.tree.map(lambda leaf: leaf[0], blocks))
    return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


def columns_per_block(height: int) -> int:
    return max(4 * tile_size() ** 2 // height, 256)


def map_columns(function: Callable[[Any], Any], columns: Any, height: int) -> tuple[Any, Any]:
    """For a function that treats each position on the last axis on its own, and returns columns
    and something else: the joined columns, and the rest, stacked. The input is not copied."""
    m = jax.tree.leaves(columns)[0].shape[-1]
    blocks = -(-m // columns_per_block(height))
    size = -(-m // blocks)

    def at(start: Any) -> Any:
        return function(
            jax.tree.map(lambda c: lax.dynamic_slice_in_dim(c, start, size, -1), columns)
        )

    def fill(joined: Any, start: Array) -> Any:
        part, rest = jax.checkpoint(at, prevent_cse=False)(start)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return jax.tree.map(put, joined, part), rest

    empty = jax.tree.map(lambda s: jnp.zeros((*s.shape[:-1], m), s.dtype), jax.eval_shape(at, 0)[0])
    return lax.scan(fill, empty, jnp.minimum(jnp.arange(blocks) * size, m - size))


def map_batched(function: Callable[[Any], Any], items: Any, size: int) -> Any:
    """`vmap(function)(items)`, at most `size` items at a time."""
    if size <= 1:
        return lax.map(function, items)
    return map_blocks(jax.vmap(function), items, size)
