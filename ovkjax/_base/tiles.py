"""Loops over blocks of rows, whose memory is one block in both modes of differentiation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import devices, loops


def length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def tile_size() -> int:
    return devices.current().tile


def strip_height(width: int) -> int:
    """How many rows of this many numbers each to take at once: four tiles' worth."""
    return max(4 * tile_size() ** 2 // width, 1)


def aligned(n: int) -> int:
    return n + -n % devices.current().alignment


def pad_rows(rows: Any, n: int, mode: str = "edge") -> Any:
    """n rows: with copies of the last, or zeros if the mode is "constant"."""

    def pad(leaf: Array) -> Array:
        padding = [(0, n - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
        return leaf if len(leaf) == n else jnp.pad(leaf, padding, mode)

    return jax.tree.map(pad, rows)


def _even(n: int, most: int) -> tuple[int, int]:
    """The number and the aligned size of equal blocks that cover n rows."""
    step = devices.current().alignment
    step = step if most >= step else 1
    blocks = -(-n // (most // step * step))
    return blocks, -(-n // (blocks * step)) * step


def split(rows: Any, size: int = 1, mode: str = "edge", blocks: int | None = None) -> Any:
    """Stack equal blocks, this many or of at most `size` rows, padding the last by `mode`."""
    n = length(rows)
    blocks, size = (blocks, -(-n // blocks)) if blocks else _even(n, size)

    whole = pad_rows(rows, blocks * size, mode)
    return jax.tree.map(lambda leaf: leaf.reshape(blocks, size, *leaf.shape[1:]), whole)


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
    shapes = jax.eval_shape(term, *jax.tree.map(lambda leaf: leaf[0], blocks))
    zero = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
    return loops.fold(lambda total, b: jax.tree.map(jnp.add, total, term(*b)), zero, blocks)


def fill_blocks(function: Callable[[Any], Any], inputs: Any, size: int, axis: int) -> Any:
    """`map_blocks` along an axis, for arrays too large to copy: the last block overlaps the one
    before, so nothing is padded. The function returns its block and something else, which is
    stacked."""
    n = jax.tree.leaves(inputs)[0].shape[axis]
    blocks, size = _even(n, size)
    size = min(size, n)

    def at(start: Any) -> Any:
        return function(
            jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, axis), inputs)
        )

    def fill(joined: Any, start: Array) -> Any:
        part, rest = jax.checkpoint(at, prevent_cse=False)(start)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(put, joined, part), rest

    def whole(part: Any) -> Array:
        shape = list(part.shape)
        shape[axis] = n
        return jnp.zeros(shape, part.dtype)

    empty = jax.tree.map(whole, jax.eval_shape(at, 0)[0])
    return loops.scan(fill, empty, jnp.minimum(jnp.arange(blocks) * size, n - size))


def fill_rows(function: Callable[[Any], Array], rows: Any, size: int) -> Array:
    """A matrix to store, which takes its own memory and one block's."""
    if length(rows) <= size:
        return function(rows)
    return fill_blocks(lambda block: (function(block), None), rows, size, 0)[0]


def map_batched(function: Callable[[Any], Any], items: Any, size: int) -> Any:
    """`vmap(function)(items)`, at most `size` items at a time."""
    if length(items) == 1:
        result = function(jax.tree.map(lambda leaf: leaf[0], items))
        return jax.tree.map(lambda leaf: leaf[None], result)
    if size <= 1:
        return lax.map(function, items)
    # The columns of a batch join in one product, which is too wide to fuse.
    with devices.assume(replace(devices.current(), fused_columns=0)):
        return map_blocks(jax.vmap(function), items, size)
