"""The grid of a declared product, and finding one in plain rows. All of it runs on the host."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import checks
from .cartesian import Cartesian
from .grid import Grid

# Fewer plain rows than this are solved in about the time that a new shape takes to compile.
MANY_ROWS = 8193
# Found rows, and the values on a lattice, must fill one of this many cells.
_SPARSEST = 4
# Beyond this many places, a product along an axis is faster by FFT than by its matrix.
LONG = 2048
# Float32 counts no further.
_MOST_PLACES = 2**24
# An even axis is off by no more than so many roundings of its largest value, nor this share of its
# range.
_ROUNDINGS, _SHARE = 4, 1e-5


class _Axis(NamedTuple):
    columns: tuple[int, ...]
    values: Any  # (size, columns)
    index: Any  # each row's place, or None in a whole product
    even: bool = False


def declared(X: Cartesian, dtype: np.dtype) -> Grid | None:
    at = X.at or [None] * len(X.axes)
    axes = [_Axis(*fields) for fields in zip(X._columns, X.axes, at, strict=True)]
    if X.at is not None and not checks.is_traced(X.at):
        axes = list(map(_without_unused, axes))
    return _grid(_spaced(axes, dtype), tied=checks.is_traced(X.axes))


def found(X: Any, dtype: np.dtype) -> Grid | None:
    """Of many concrete rows, if they fill a good part of one. A column that an axis determines,
    as a drug determines its features, belongs to that axis."""
    if len(X) < MANY_ROWS or checks.namespace(X) is not np:
        return None
    X = np.asarray(X)
    axes: list[_Axis] = []
    for j, column in enumerate(X.T):
        varies = column.min() < column.max()
        owner = next((i for i, a in enumerate(axes) if varies and _determines(a, column)), None)
        if owner is not None:
            axes[owner] = _widened(axes[owner], (j,), X)
        else:
            values = np.unique(column)
            if 2 * len(values) > len(X) and _nodes(values, dtype) is None:
                return None
            new = _Axis((j,), values[:, None], np.searchsorted(values, column))
            coarser = [len(a.values) > 1 and _determines(new, a.index) for a in axes]
            for axis in (a for a, joins in zip(axes, coarser, strict=True) if joins):
                new = _widened(new, axis.columns, X)
            axes = [*(a for a, joins in zip(axes, coarser, strict=True) if not joins), new]
        scattered = any(len(a.columns) > 1 and 2 * len(a.values) > len(X) for a in axes)
        if scattered or _cells(axes) > _SPARSEST * len(X):
            return None
    return _grid(_spaced(axes, dtype), tied=False)


def located(X: np.ndarray, grid: Grid, inputs: Any) -> Grid | None:
    """Of new rows, on the axes of the `inputs`, unless they are too scattered for that."""
    axes = []
    for a, columns in enumerate(grid.columns):
        axis = _distinct(X, columns)
        if grid.even[a]:
            known = not checks.is_traced(inputs, grid)
            step = float(grid.step(np.asarray(inputs), a, np)) if known else None
            nodes = _nodes(axis.values[:, 0], X.dtype, step)
            if nodes is not None and nodes.max() < 2 * max(grid.sizes[a], len(nodes)):
                axis = _on_nodes(axis, nodes)
        axes.append(axis)
    if _cells(axes) > max(_SPARSEST * len(X), 2 * math.prod(grid.sizes)):
        return None
    return _grid(axes, tied=True)


def _cells(axes: Sequence[_Axis]) -> int:
    return math.prod(len(axis.values) for axis in axes)


def _a_row_of_each(axis: _Axis) -> np.ndarray:
    rows = np.zeros(len(axis.values), int)
    rows[axis.index] = np.arange(len(axis.index))
    return rows


def _determines(axis: _Axis, column: np.ndarray) -> bool:
    return np.array_equal(column[_a_row_of_each(axis)][axis.index], column)


def _widened(axis: _Axis, columns: tuple[int, ...], X: np.ndarray) -> _Axis:
    values = np.hstack([axis.values, X[_a_row_of_each(axis)][:, columns]])
    return _Axis((*axis.columns, *columns), values, axis.index)


def _distinct(X: np.ndarray, columns: tuple[int, ...]) -> _Axis:
    axis = _Axis(columns, np.zeros(1), np.zeros(len(X), int))
    for column in (X[:, j] for j in columns):
        if not _determines(axis, column):
            values = np.unique(column)
            index = np.searchsorted(values, column)
            if len(axis.values) > 1:
                values, index = np.unique(axis.index * len(values) + index, return_inverse=True)
            axis = _Axis(columns, values, index)
    return axis._replace(values=X[_a_row_of_each(axis)][:, columns])


def _without_unused(axis: _Axis) -> _Axis:
    index = np.asarray(axis.index)
    used = np.bincount(index, minlength=len(axis.values)) > 0
    if checks.is_traced(axis.values) or not used.any():
        return axis
    return _Axis(axis.columns, np.asarray(axis.values)[used], (np.cumsum(used) - 1)[index])


def _nodes(values: np.ndarray, dtype: np.dtype, step: float | None = None) -> np.ndarray | None:
    """Each value's place on an evenly spaced lattice, if there is one: of this step, or else of
    their own least. They are judged as they were given, and never more coarsely than in `dtype`."""
    given = values.dtype if values.dtype.kind == "f" else np.float64
    eps = min(np.finfo(given).eps, np.finfo(dtype).eps)
    values = values.astype(float)
    distinct = np.unique(values)
    if len(distinct) == 1:
        return np.zeros(len(values), int)
    gaps, span = np.diff(distinct), distinct[-1] - distinct[0]
    if not step:
        # Rounding blurs each gap, but not their sum.
        count = np.round(gaps / gaps[gaps < 1.5 * gaps.min()].mean()).sum()
        if count >= _SPARSEST * len(distinct):
            return None
        step = span / count * (1 if values[0] <= values[-1] else -1)
    moved = values - (distinct[0] if step > 0 else distinct[-1])
    nodes = np.round(moved / step)
    slack = min(_ROUNDINGS * eps * abs(distinct).max(), _SHARE * span, abs(step) / 4)
    return nodes.astype(int) if np.all(abs(moved - nodes * step) <= slack) else None


def _on_nodes(axis: _Axis, nodes: np.ndarray) -> _Axis:
    index = checks.namespace(axis.index).asarray(nodes)[axis.index]
    return _Axis(axis.columns, np.empty((nodes.max() + 1, 0)), index, even=True)


def _flat(axes: Sequence[_Axis]) -> np.ndarray | None:
    """Each row's cell, if each cell has exactly one row."""
    indices = [axis.index for axis in axes]
    if checks.is_traced(indices) or len(indices[0]) != _cells(axes):
        return None
    flat = np.ravel_multi_index(indices, [len(axis.values) for axis in axes])
    return flat if np.bincount(flat, minlength=len(flat)).all() else None


def _spaced(axes: list[_Axis], dtype: np.dtype) -> list[_Axis]:
    """With each axis on its lattice, if it has one. A short one takes no empty places where those
    would be the product's only gaps, or most of it."""
    if axes[0].index is None:
        at = np.unravel_index(np.arange(_cells(axes)), [len(axis.values) for axis in axes])
        axes = [axis._replace(index=index) for axis, index in zip(axes, at, strict=True)]
    growth = 2 if _flat(axes) is None else 1

    def spaced(axis: _Axis) -> _Axis:
        if checks.is_traced(axis.values) or len(axis.columns) > 1:
            return axis
        nodes, size = _nodes(np.asarray(axis.values)[:, 0], dtype), len(axis.values)
        fits = nodes is not None and (size > LONG or nodes.max() < growth * size)
        return _on_nodes(axis, nodes) if fits else axis  # type: ignore[arg-type]

    return list(map(spaced, axes))


def _grid(axes: Sequence[_Axis], tied: bool) -> Grid | None:
    sizes = tuple(len(axis.values) for axis in axes)
    if max(sizes) > _MOST_PLACES or not len(axes[0].index):
        return None
    flat, places = _flat(axes), None
    if flat is None or np.any(np.diff(flat) != 1):
        indices = [axis.index for axis in axes]
        places = checks.namespace(indices).stack(indices, 1).astype(np.float32)
    columns, even = tuple(axis.columns for axis in axes), tuple(axis.even for axis in axes)
    return Grid(places, columns, sizes, even, flat is not None, tied)
