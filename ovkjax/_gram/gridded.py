"""A kernel matrix on a grid: a sum of Kronecker products, with a factor for each group of axes.

Rows that are only some of the cells are a scatter before the product, and a gather after it (Lin
and others, 2025, "Scalable Gaussian processes with latent Kronecker structure").
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import batches, devices
from .._base.linalg import einsum, mm
from .._base.pytree import Node, static
from .._base.tiles import map_blocks, strip_height
from .._data.finding import LONG, MANY_ROWS
from .._data.grid import Cells, Grid
from .._data.layouts import Layout
from .._kernels.pieces import Piece, expanded, factor_of, groups_of
from .._kernels.scalar import ScalarKernel
from .matrix import Gridded, KernelMatrix
from .toeplitz import Toeplitz

Groups = tuple[tuple[int, ...], ...]
# In multiplications: an entry of a kernel that is not stored, and a padded cell of two FFTs.
_ENTRY, _TRANSFORM = 32, 200
# The arrays of all the padded cells that a solve holds.
_COPIES = 12


def along(T: Array, side: int, function: Callable[[Array], Array]) -> Array:
    """Apply a function of a matrix's columns along one side of a tensor."""
    moved = jnp.moveaxis(T, side, 0)
    result = function(moved.reshape(len(moved), -1))
    return jnp.moveaxis(result.reshape(-1, *moved.shape[1:]), 0, side)


def along_each(T: Array, functions: Sequence[Callable[[Array], Array]], sides: Any = None) -> Array:
    """Along every side but the last. If the results have other `sides`, those that shrink the
    tensor come first, so that it never outgrows both its ends."""
    order = list(range(len(functions)))
    for side in sorted(order, key=lambda g: sides[g] / T.shape[g]) if sides else order:
        T = along(T, side, functions[side])
    return T


class Reach(Node):
    """A matrix from the cells to new points, which is never formed. Each point's row is the
    Kronecker product of its rows in `factors`. With `cells`, the factors' rows are the places of
    another grid, on which the points lie."""

    factors: tuple[Float[Array, "p side"], ...]
    cells: Cells | None = None

    def squared(self) -> "Reach":
        return self._replace(factors=tuple(factor * factor for factor in self.factors))

    def times(self, V: Float[Array, "cells k"]) -> Float[Array, "p k"]:
        if len(self.factors) == 1 and self.cells is None:
            return mm(self.factors[0], V)
        shape = [factor.shape[1] for factor in self.factors]
        T = V.reshape(*shape, -1)
        if self.cells is not None:
            functions = [partial(mm, factor) for factor in self.factors]
            return self.cells.gather(along_each(T, functions, self.cells.shape))
        # The longest side goes first, as one matrix product for all the points.
        longest = shape.index(max(shape))
        T = jnp.moveaxis(T, longest, 0).reshape(shape[longest], -1)

        def block(factors: tuple[Array, ...]) -> Array:
            values = mm(factors[longest], T)
            for factor in (*factors[:longest], *factors[longest + 1 :]):
                values = einsum("ps,psr->pr", factor, values.reshape(*factor.shape, -1))
            return values

        return map_blocks(block, self.factors, strip_height(T.shape[1]))

    def dense(self) -> Float[Array, "p cells"]:
        """Of scattered points."""
        if len(self.factors) > 1:
            shape = len(self.factors[0]), math.prod(factor.shape[1] for factor in self.factors)
            remedy = "Ask for fewer points at a time, or for their variances."
            devices.require_room(
                "The table of points by cells", shape, self.factors[0].dtype, 3, remedy
            )
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), self.factors)


def _expanded(kernel: ScalarKernel, grid: Grid) -> list[list[Piece]]:
    long = frozenset(axis for axis, size in enumerate(grid.sizes) if size > LONG)
    return expanded(kernel, grid.columns, long)


def factored(kernel: ScalarKernel, grid: Grid, groups: Groups) -> list[list[ScalarKernel]]:
    """For each product that the kernel is the sum of, its factor on each group."""
    return [
        [factor_of(product, group, grid.columns_of(group)) for group in groups]
        for product in _expanded(kernel, grid)
    ]


def common_groups(kernels: Sequence[ScalarKernel], grid: Grid) -> Groups:
    products = [product for kernel in kernels for product in _expanded(kernel, grid)]
    return groups_of(products, len(grid.sizes))


class GridMatrix(KernelMatrix):
    """Columns and blocks still come from the plain rows, and so do products unless it `holds`."""

    X: Any = None
    grid: Any = None
    groups: Groups = static(default=())
    products: tuple[tuple[KernelMatrix, ...], ...] = ()
    cells: Any = None
    holds: Any = None

    @classmethod
    def of(cls, K: KernelMatrix, X: Array, grid: Grid, groups: Groups, memory: int) -> "GridMatrix":
        held = X if grid.tied else lax.stop_gradient(X)
        kernels = factored(K.kernel, grid, groups)
        room = max(memory // (len(kernels) * len(groups)), LONG**2 * X.itemsize)
        longest = max(groups, key=grid.size_of)

        def factor(kernel: ScalarKernel, group: tuple[int, ...]) -> KernelMatrix:
            matrix = KernelMatrix(kernel, kernel._embed(grid.points(held, group)))
            even = group == longest and all(grid.even[axis] for axis in group)
            if not even or matrix.size <= LONG or kernel._anchored(len(group)).any():
                return matrix.stored_within(room, X.itemsize)
            fixed = lax.stop_gradient(X)
            step = jnp.stack([grid.step(fixed, axis) for axis in group])
            shape = tuple(grid.sizes[axis] for axis in group)
            return Toeplitz.of(matrix, shape, _lattice(grid, fixed, group, step)[0], step)

        products = tuple(tuple(map(factor, product, groups)) for product in kernels)
        fields = X, grid, groups, products, Cells.of(grid, groups), grid.holds(X)
        return cls(K.kernel, K.rows, K.shards, None, *fields)

    @property
    def gridded(self) -> Gridded:
        factors = [factor for product in self.products for factor in product]
        lattices = [factor for factor in factors if isinstance(factor, Toeplitz)]
        cells = math.prod(self.cells.shape)
        padded = cells * 2 ** len(lattices[0].shape) if lattices else cells

        def work(factor: KernelMatrix) -> int:
            if isinstance(factor, Toeplitz):
                return _TRANSFORM * padded
            if factor.features is not None:
                return 2 * cells * factor.features.shape[1]
            return cells * factor.size + _ENTRY * factor.size**2 * (factor.size > LONG)

        return Gridded(self.cells.shape, padded, len(self.products), sum(map(work, factors)))

    def _either(self, fast: Callable[[], Array], plain: Callable[[], Array], *more: Any) -> Array:
        tests = [test for test in (self.holds, *more) if test is not None]
        return lax.cond(reduce(jnp.logical_and, tests), fast, plain) if tests else fast()

    def _summed(self, function: Callable[[tuple[KernelMatrix, ...]], Array]) -> Array:
        return reduce(jnp.add, map(function, self.products))

    def stored_within(self, memory: int, itemsize: int) -> KernelMatrix:
        return self

    def factors(self) -> Sequence[KernelMatrix]:
        return self.products[0] if len(self.products) == 1 else (self,)

    def matmul(self, V: Array) -> Array:
        def fast() -> Array:
            T = self.cells.scatter(V)
            return self.cells.gather(self._summed(lambda Ks: along_each(T, [K.matmul for K in Ks])))

        return self._either(fast, partial(KernelMatrix.matmul, self, V))

    def towards(self, X: Array, V: Array, grid: Grid | None = None) -> Array:
        plain = partial(KernelMatrix.towards, self, X, V)
        if grid is None or grid.columns != self.grid.columns:
            return self._either(partial(self._at_points, X, V), plain)
        return self._either(partial(self._on_grid, X, V, grid), plain, grid.holds(X))

    def reach(self, product: Sequence[KernelMatrix], X: Array) -> Reach:
        inputs = (X[:, list(self.grid.columns_of(group))] for group in self.groups)
        return Reach(tuple(K.between(own) for K, own in zip(product, inputs, strict=True)))

    def _at_points(self, X: Array, V: Array) -> Array:
        table = self.cells.scatter(V).reshape(-1, V.shape[1])

        def block(X: Array) -> Array:
            return self._summed(lambda product: self.reach(product, X).times(table))

        return map_blocks(block, X, strip_height(max(self.cells.shape)))

    def _on_grid(self, X: Array, V: Array, grid: Grid) -> Array:
        T, cells = self.cells.scatter(V), Cells.of(grid, self.groups)

        def onto(K: KernelMatrix, group: tuple[int, ...], V: Array) -> Array:
            by_points = partial(K.towards, grid.points(X, group), V)
            if not isinstance(K, Toeplitz) or not all(grid.even[axis] for axis in group):
                return by_points()
            start, alike = _lattice(grid, lax.stop_gradient(X), group, K.step)
            shape = tuple(grid.sizes[axis] for axis in group)
            return lax.cond(batches.least(alike), partial(K.shifted, start, shape, V), by_points)

        def of_product(product: tuple[KernelMatrix, ...]) -> Array:
            functions = [partial(onto, *pair) for pair in zip(product, self.groups, strict=True)]
            return along_each(T, functions, cells.shape)

        return cells.gather(self._summed(of_product))


def _lattice(grid: Grid, X: Array, group: Sequence[int], step: Array) -> tuple[Array, Array]:
    starts, alike = zip(*map(partial(grid.lattice, X), group, step), strict=True)
    return jnp.stack(starts), jnp.stack(alike).all()


def on_grid(
    K: KernelMatrix, X: Array, grid: Grid, groups: Groups, memory: int, layout: Layout
) -> KernelMatrix:
    """The matrix that has the cheaper products."""
    n, cells, tasks = len(X), math.prod(grid.sizes), layout.count
    plain = n**2 * (_ENTRY / 2 if n >= MANY_ROWS else 0.5)
    if cells >= min(plain, 2**31):
        return K
    matrix = GridMatrix.of(K, X, grid, groups, memory)
    needed = _COPIES * matrix.gridded.padded * tasks * X.itemsize
    # Rows that fill their grid would be out of reach without it, so those are refused instead.
    if cells > _COPIES * n and devices.shortfall(needed, devices.current()):
        return K
    if matrix.gridded.work * tasks / layout.width > plain:
        return K
    shape, remedy = (matrix.gridded.padded, tasks), "Use shorter axes, or fewer outputs at a time."
    devices.require_room("The table of cells by outputs", shape, X.dtype, _COPIES, remedy)
    return matrix
