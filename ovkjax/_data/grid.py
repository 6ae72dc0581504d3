"""Where the rows of a data set or a model lie on a product of axes.

A grid holds no values. It reads each axis off X, from one row at each place, so whatever is done to
X reaches the axes too. That is right only while all the rows at a place stay together, and so
`holds` tells when a product must take the plain rows instead.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import batches, checks
from .._base.linalg import epsilon
from .._base.pytree import Node, static
from .cartesian import rows_of

# How many roundings of the largest input a row may lie off its lattice, once it has been cast.
_ROUNDINGS = 8


class Grid(Node):
    """
    Attributes:
        places: each row's on each axis, or None if the rows are all the cells in order. They are
            floats, so that `jax.grad` takes the data set or the model that holds them.
        columns: each axis's, in X.
        even: whether each axis is one column, whose value rises or falls evenly with the place.
        once: whether each cell has exactly one row, and all rows weigh the same.
        tied: whether X is known to lie on the grid, and to move only as its axes do.
    """

    places: Float[Array, "n r"] | None
    columns: tuple[tuple[int, ...], ...] = static()
    sizes: tuple[int, ...] = static()
    even: tuple[bool, ...] = static()
    once: bool = static()
    tied: bool = static()

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether it describes rows of this shape."""
        axes = len(self.sizes)
        own = (math.prod(self.sizes), axes) if self.places is None else self.places.shape[-2:]
        columns = sorted(self.columns_of(range(axes)))
        return own == (shape[0], len(self.even)) and columns == list(range(shape[1]))

    def index(self, axis: int, xp: Any = jnp) -> Int[Array, " n"]:
        """Each row's place on this axis."""
        if self.places is not None:
            return xp.asarray(self.places)[:, axis].astype(np.int32)
        rows = xp.arange(math.prod(self.sizes), dtype=np.int32)
        return rows // math.prod(self.sizes[axis + 1 :]) % self.sizes[axis]

    def take(self, rows: Int[Array, " a"]) -> "Grid":
        places = jnp.stack([self.index(axis)[rows] for axis in range(len(self.sizes))], 1)
        return self._replace(places=places.astype(jnp.float32), once=False)

    def size_of(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def columns_of(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(column for axis in axes for column in self.columns[axis])

    def values(self, X: Float[Array, "n d"], axis: int, xp: Any = jnp) -> Float[Array, "s c"]:
        """The axis. A place with no row repeats the first row's value, and nothing rests on it."""
        size, columns = self.sizes[axis], np.array(self.columns[axis])
        if self.places is None:
            stride = math.prod(self.sizes[axis + 1 :])
            return X[: size * stride : stride][:, columns]
        chosen, rows = xp.zeros(size, np.int32), xp.arange(len(X), dtype=np.int32)
        if xp is np:
            np.put(chosen, self.index(axis, np), rows, mode="clip")
        else:
            chosen = chosen.at[self.index(axis)].max(rows)
        return X[chosen][:, columns]

    def points(self, X: Float[Array, "n d"], axes: Sequence[int]) -> Float[Array, "s c"]:
        """The product of some axes."""
        return rows_of([self.values(X, axis) for axis in axes])

    def _ends(self, axis: int, xp: Any) -> tuple[Any, Any]:
        """The rows at the first and the last place. XLA would take seconds to fold these."""
        if self.places is None:
            return 0, -1
        return xp.argmin(self.index(axis, xp)), xp.argmax(self.index(axis, xp))

    def step(self, X: Any, axis: int, xp: Any = jnp) -> Float[Array, ""]:
        """Of an even axis, from its two farthest rows."""
        index, x = self.index(axis, xp), X[:, self.columns[axis][0]]
        low, high = self._ends(axis, xp)
        return (x[high] - x[low]) / xp.maximum(index[high] - index[low], 1).astype(x.dtype)

    def lattice(self, X: Array, axis: int, step: Array, xp: Any = jnp) -> tuple[Array, Array]:
        """The value at place 0 of an axis with this step, and whether its rows have that step."""
        index, x = self.index(axis, xp), X[:, self.columns[axis][0]]
        starts = x - index.astype(x.dtype) * step
        start = starts[self._ends(axis, xp)[0]]
        slack = _ROUNDINGS * epsilon(x) * xp.maximum(abs(x).max(), abs(start))
        return start, xp.all(abs(starts - start) <= xp.minimum(slack, abs(step) / 3))

    def _describes(self, xp: Any, X: Array) -> Bool[Array, ""]:
        tests = []
        for axis, columns in enumerate(self.columns):
            own = xp.take(self.values(X, axis, xp), self.index(axis, xp), 0, mode="clip")
            tests.append(xp.all(own == X[:, np.array(columns)]))
            if self.even[axis]:
                tests.append(self.lattice(X, axis, self.step(X, axis, xp), xp)[1])
        return xp.all(xp.stack(tests))

    def settled(self, X: Array) -> "Grid | None":
        """Tied if X is concrete, or None if X has been changed and no longer lies on it."""
        if self.tied or checks.is_traced(self, X):
            return self
        describes = checks.ask(lambda xp, X: self._describes(xp, X), X)
        return self._replace(tied=True) if describes else None

    def holds(self, X: Array) -> Bool[Array, ""] | None:
        """Whether X lies on the grid and has no derivative, or None if that is certain."""
        if self.tied:
            return None
        held = lax.stop_gradient(self)._describes(jnp, lax.stop_gradient(X))
        return batches.least(held & _is_still(X))


@jax.custom_jvp
def _is_still(X: Array) -> Bool[Array, ""]:
    """True, unless X is differentiated. Only then does JAX run the rule below."""
    return jnp.asarray(True)


@partial(_is_still.defjvp, symbolic_zeros=True)
def _moves(primals: Any, tangents: Any) -> tuple[Array, Any]:
    return jnp.asarray(False), np.zeros((), jax.dtypes.float0)


class Cells(Node):
    """Between values on the rows and a tensor, with one side for each group of axes."""

    shape: tuple[int, ...] = static()
    index: Int[Array, " n"] | None

    @classmethod
    def of(cls, grid: Grid, groups: Sequence[Sequence[int]]) -> "Cells":
        shape, order = tuple(map(grid.size_of, groups)), [a for group in groups for a in group]
        if grid.places is None and order == sorted(order):
            return cls(shape, None)
        index = grid.index(order[0])
        for axis in order[1:]:
            index = index * grid.sizes[axis] + grid.index(axis)
        return cls(shape, index)

    def scatter(self, V: Float[Array, "n k"]) -> Float[Array, "*shape k"]:
        """The sum of each cell's rows."""
        if self.index is not None:
            V = jnp.zeros((math.prod(self.shape), V.shape[1]), V.dtype).at[self.index].add(V)
        return V.reshape(*self.shape, V.shape[1])

    def gather(self, T: Float[Array, "*shape k"]) -> Float[Array, "n k"]:
        flat = T.reshape(-1, T.shape[-1])
        return flat if self.index is None else flat[self.index]
