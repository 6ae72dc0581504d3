"""Splitting the rows of a computation over devices. Arguments and results are replicated."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec

from .tiles import length, split

_AXIS = "rows"
_ROWS, _ALL = PartitionSpec(_AXIS), PartitionSpec()


def read_mesh(mesh: Any) -> Mesh | None:
    """The mesh's devices on one automatic axis, whatever axes it had."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh; got {mesh!r}.")
    return Mesh(mesh.devices.reshape(-1), (_AXIS,), axis_types=(AxisType.Auto,))


def deal(rows: Any, mesh: Mesh, mode: str = "edge") -> Any:
    """A block of rows for each device, stacked."""
    return split(rows, blocks=mesh.size, mode=mode)


def _each(function: Callable[[Any, Any], Any], mesh: Mesh, out: PartitionSpec) -> Any:
    def local(shared: Any, blocks: Any) -> Any:
        return function(shared, jax.tree.map(lambda leaf: leaf[0], blocks))

    return jax.shard_map(local, mesh=mesh, in_specs=(_ALL, _ROWS), out_specs=out, check_vma=False)


def keep_rows(function: Callable[[Any, Any], Any], shared: Any, rows: Any, mesh: Mesh) -> Any:
    """`function(shared, rows)` for each device's rows, stacked, and left where it was computed."""
    return _each(lambda s, r: function(s, r)[None], mesh, _ROWS)(shared, deal(rows, mesh))


def gather_rows(function: Callable[[Any, Any], Any], shared: Any, dealt: Any, mesh: Mesh) -> Any:
    """`function(shared, block)` for blocks that are dealt already, joined, with their padding."""
    joined = _each(lambda s, r: lax.all_gather(function(s, r), _AXIS, tiled=True), mesh, _ALL)
    return joined(shared, dealt)


def map_rows(function: Callable[[Any, Any], Any], shared: Any, rows: Any, mesh: Mesh | None) -> Any:
    """`function(shared, rows)`, for a function that treats each row on its own."""
    if mesh is None:
        return function(shared, rows)
    return gather_rows(function, shared, deal(rows, mesh), mesh)[: length(rows)]


def sum_rows(
    function: Callable[[Any, Any, Any], Any], shared: Any, rows: Any, values: Any, mesh: Mesh | None
) -> Any:
    """`function(shared, rows, values)`, for a sum over rows to which zero values add nothing."""
    if mesh is None:
        return function(shared, rows, values)
    total = _each(lambda s, block: lax.psum(function(s, *block), _AXIS), mesh, _ALL)
    return total(shared, (deal(rows, mesh), deal(values, mesh, "constant")))
