"""Exact variances on a whole grid, where K's eigenvectors are a Kronecker product too."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base import devices
from .._base.linalg import mm
from .._base.pytree import cast, static
from .._data.grid import Cells, Grid
from .._gram.gridded import Groups, Reach, factored
from .._gram.matrix import KernelMatrix
from .._solvers.exact.grid import GridSpectrum, outer
from .._solvers.system import DualSystem
from .dual import KroneckerVariances, lifted
from .query import Query, Support, Variances


class GridVariances(KroneckerVariances):
    """`directions` has a matrix for each group of axes."""

    groups: Groups = static()

    @staticmethod
    def of(system: DualSystem, space: Any) -> tuple[Variances, Array]:
        spectrum, weight = GridSpectrum.of(system.gram), system.weights.rows[0]
        first, *others = spectrum.vectors
        directions = jnp.sqrt(weight) * first, *others
        values, excess = lifted(weight * spectrum.values[0].ravel(), system)
        constant = outer([U.sum(0) for U in directions]).ravel()
        fields = KroneckerVariances.fields(system, directions, values, constant)
        return GridVariances(*(*fields, system.gram.parts()[0].groups)), excess

    def takes(self, grid: Grid) -> bool:
        sides = zip(self.groups, self.directions, strict=True)
        numbers = sum(grid.size_of(group) * len(U) for group, U in sides)
        return 2 * numbers * self.b.itemsize <= devices.budget()

    def _reach(self, support: Support, query: Query) -> Reach:
        grid: Any = support.grid
        kernel = cast(support.kernel._separable_terms[0].input, support.X.dtype)
        (kernels,), factors = factored(kernel, grid, self.groups), []
        for k, group, U in zip(kernels, self.groups, self.directions, strict=True):
            K = KernelMatrix(k, k._embed(grid.points(support.X, group)))
            scattered = query.X[:, list(grid.columns_of(group))]
            points = scattered if query.grid is None else query.grid.points(query.X, group)
            factors.append(mm(K.between(points), U))
        cells = None if query.grid is None else Cells.of(query.grid, self.groups)
        return Reach(tuple(factors), cells)

    def resized(self, rows: int, width: int) -> Variances:
        return self
