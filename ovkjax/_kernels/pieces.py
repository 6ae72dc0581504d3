"""A scalar kernel as a sum of products, whose factors each read only some of the axes."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .columns import Columns
from .scalar import Product, Rows, ScalarKernel, Scaled, Sum, per_input


class Piece(NamedTuple):
    """A kernel of these columns of X, which lie on these axes."""

    kernel: ScalarKernel
    columns: tuple[int, ...]
    axes: frozenset[int]

    @property
    def stationary(self) -> bool:
        return not self.kernel._anchored(len(self.columns)).any()

    def on(self, columns: tuple[int, ...]) -> ScalarKernel:
        """As a kernel of more columns."""
        if columns == self.columns:
            return self.kernel
        return Columns(self.kernel, [columns.index(column) for column in self.columns])


class One(ScalarKernel):
    """The factor of an axis that a product does not read."""

    def _anchored(self, d: int) -> np.ndarray:
        return np.zeros(d, bool)

    def _block(self, a: Rows, b: Rows) -> Array:
        return jnp.ones((len(a), len(b)), a.dtype)

    def _features(self, a: Rows) -> Array:
        return jnp.ones((len(a), 1), a.dtype)


def expanded(
    kernel: ScalarKernel, axes: Sequence[Sequence[int]], long: frozenset[int]
) -> list[list[Piece]]:
    """The products, given each axis's columns. No two pieces of one share an axis. On a `long`
    axis, a stationary kernel is kept apart from those that are not."""
    axis_of = {column: axis for axis, columns in enumerate(axes) for column in columns}
    return _expanded(kernel, tuple(range(len(axis_of))), axis_of, long)


def _expanded(
    kernel: Any, columns: tuple[int, ...], axis_of: dict[int, int], long: frozenset[int]
) -> list[list[Piece]]:
    whole = Piece(kernel, columns, frozenset(axis_of[column] for column in columns))
    if kernel._supplied or (len(whole.axes) == 1 and not whole.axes & long):
        return [[whole]]
    match kernel:
        case Columns():
            chosen = np.array(columns)[kernel._index(len(columns))]
            return _expanded(kernel.base, tuple(chosen.tolist()), axis_of, long)
        case Scaled():
            products = _expanded(kernel.base, columns, axis_of, long)
            return [
                [first._replace(kernel=kernel._replace(base=first.kernel)), *others]
                for first, *others in products
            ]
        case Sum() | Product():
            left = _expanded(kernel.left, columns, axis_of, long)
            right = _expanded(kernel.right, columns, axis_of, long)
            if isinstance(kernel, Sum):
                products = left + right
            else:
                products = [reduce(_multiplied, b, a) for a in left for b in right]
            return reduce(partial(_added, long), products, [])
    if kernel._over_inputs is None:
        return [[whole]]
    pieces = [_within(whole, axis, axis_of) for axis in sorted(whole.axes)]
    return [pieces] if kernel._over_inputs == "product" else [[piece] for piece in pieces]


def _within(whole: Piece, axis: int, axis_of: dict[int, int]) -> Piece:
    """The part on one axis, of a kernel that takes its inputs one by one."""
    own = np.flatnonzero([axis_of[column] == axis for column in whole.columns])
    like: Any = np.empty((0, len(whole.columns)))
    values = {
        name: per_input(value, like, name)[0, own] for name, _, value in whole.kernel._parameters()
    }
    columns = tuple(whole.columns[i] for i in own)
    return Piece(whole.kernel._replace(**values), columns, frozenset([axis]))


def _joined(how: Any, a: Piece, b: Piece) -> Piece:
    columns = tuple(sorted({*a.columns, *b.columns}))
    return Piece(how(a.on(columns), b.on(columns)), columns, a.axes | b.axes)


def _added(
    long: frozenset[int], products: list[list[Piece]], new: list[Piece]
) -> list[list[Piece]]:
    """Two kernels of the same axes stay one piece."""
    for i, old in enumerate(products):
        alike = len(old) == len(new) == 1 and old[0].axes == new[0].axes
        if alike and (old[0].stationary == new[0].stationary or not new[0].axes & long):
            return [*products[:i], [_joined(Sum, old[0], new[0])], *products[i + 1 :]]
    return [*products, new]


def _multiplied(pieces: list[Piece], new: Piece) -> list[Piece]:
    apart = [piece for piece in pieces if not piece.axes & new.axes]
    for piece in pieces:
        new = _joined(Product, piece, new) if piece.axes & new.axes else new
    return [*apart, new]


def groups_of(products: Sequence[list[Piece]], count: int) -> tuple[tuple[int, ...], ...]:
    """The smallest groups of so many axes that keep each piece whole."""
    groups = [frozenset([axis]) for axis in range(count)]
    for piece in (piece for product in products for piece in product):
        joined = frozenset().union(*(group for group in groups if group & piece.axes))
        groups = [*(group for group in groups if not group & piece.axes), joined]
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def factor_of(product: list[Piece], group: Sequence[int], columns: tuple[int, ...]) -> ScalarKernel:
    """A product's kernel on a group of axes, which has these columns."""
    inside = [piece.on(columns) for piece in product if piece.axes <= set(group)]
    return reduce(Product, inside) if inside else One()
