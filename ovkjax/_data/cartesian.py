"""Rows that are the combinations of a few axes, as users declare them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import checks
from .._base.devices import require_room
from .._base.pytree import Node
from .origin import needs_rest, rest_of


class Cartesian(Node):
    """What `cartesian` returns. `np.asarray` gives its plain rows, and `X[rows]` some of them.

    Attributes:
        axes: each as a matrix, with dates as seconds.
        at: each row's place on each axis, or None if the rows are all the combinations.
    """

    axes: tuple[Any, ...]
    at: tuple[Any, ...] | None

    @property
    def shape(self) -> tuple[int, int]:
        """That of the plain rows."""
        return len(self), sum(axis.shape[1] for axis in self.axes)

    def __len__(self) -> int:
        return math.prod(self._sizes) if self.at is None else len(self.at[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._plain(), dtype)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple) or not (isinstance(rows, slice) or np.ndim(rows) == 1):
            return self._plain()[rows]
        at = self.at or np.unravel_index(np.arange(len(self)), self._sizes)
        xp = checks.namespace(at, rows)
        return Cartesian(self.axes, tuple(xp.asarray(places)[rows] for places in at))

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def _columns(self) -> tuple[tuple[int, ...], ...]:
        """Those of each axis, among the plain rows'."""
        ends = accumulate((axis.shape[1] for axis in self.axes), initial=0)
        return tuple(tuple(range(*pair)) for pair in pairwise(ends))

    def _plain(self) -> Any:
        dtype = np.result_type(*(axis.dtype for axis in self.axes))
        if not checks.is_traced(self):
            return rows_of(*jax.tree.map(np.asarray, (self.axes, self.at)))
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(dtype, np.float32))
        return rows_of([jnp.asarray(axis.astype(dtype)) for axis in self.axes], self.at)

    def _rest(self, dtype: np.dtype) -> Any:
        """What rounding leaves of concrete axes that are far from zero, or None if none is. Beside
        a traced axis, the plain rows are rounded already."""
        far = [needs_rest(axis, axis.astype(dtype)) for axis in self.axes]
        if not any(far) or not checks.is_traced(self):
            return None
        rests = [
            rest_of(axis, axis.astype(dtype)) if lost else np.zeros(axis.shape, dtype)
            for axis, lost in zip(self.axes, far, strict=True)
        ]
        return rows_of(list(map(jnp.asarray, rests)), self.at)


def rows_of(axes: Sequence[Any], at: Sequence[Any] | None = None) -> Any:
    """The plain rows. One whose place is not on its axis is NaN, which only a traced one can be."""
    xp, sizes = checks.namespace(axes, at), [len(axis) for axis in axes]
    parts = []
    for i, axis in enumerate(axes):
        if at is None:
            shape = math.prod(sizes[:i]), sizes[i], math.prod(sizes[i + 1 :]), axis.shape[1]
            parts.append(xp.broadcast_to(axis[None, :, None], shape).reshape(-1, axis.shape[1]))
        elif checks.is_traced(at[i]):
            inside = (at[i] >= 0) & (at[i] < len(axis))
            parts.append(jnp.where(inside[:, None], axis[at[i]], jnp.nan))
        else:
            parts.append(axis[at[i]])
    return xp.concatenate(parts, 1)


def cartesian(*axes: Any, at: Any = None) -> Cartesian:
    """Rows that combine one value from each axis: a grid, a series, or pairs.

    It goes wherever X goes, and gives what its plain rows give, for any kernel. It is far faster
    for a kernel that is a product over the axes, or that is stationary along evenly spaced ones.

    Args:
        *axes: each of shape (n,) or (n, d). They may be dates, and may be traced. The rows are all
            the combinations, with the last axis changing fastest.
        at: an array of indices for each axis, to have only those rows. A cell may repeat.

    Example:
        >>> np.asarray(ovk.cartesian([0, 1], [5, 6])).tolist()
        [[0, 5], [0, 6], [1, 5], [1, 6]]
        >>> np.asarray(ovk.cartesian([0, 1], [5, 6], at=([1, 0], [1, 1]))).tolist()
        [[1, 6], [0, 6]]
    """
    if not axes:
        raise ValueError("cartesian needs at least one axis.")
    product = Cartesian(tuple(_read_axis(axis, i) for i, axis in enumerate(axes)), None)
    if at is not None:
        return Cartesian(product.axes, _read_places(at, product._sizes))
    shape = math.prod(product._sizes), sum(map(len, product._columns))
    remedy = "Use shorter axes, or name the cells that you have with at=."
    require_room("The table of the product's rows", shape, np.float64, 3, remedy)
    return product


def _on_host(value: Any) -> Any:
    """A copy, since the caller may change NumPy's memory."""
    return value if checks.is_traced(value) else np.array(checks.on_host(value))


def _read_axis(axis: Any, i: int) -> Any:
    axis = _on_host(checks.read(axis, f"Axis {i}"))
    if axis.ndim not in (1, 2) or axis.size == 0:
        raise ValueError(f"Axis {i} must have shape (n,) or (n, d), with n > 0; got {axis.shape}.")
    checks.require([checks.finite(axis, f"Axis {i}")])
    return axis.reshape(len(axis), -1)


def _read_places(at: Any, sizes: tuple[int, ...]) -> tuple[Any, ...]:
    given = at if isinstance(at, tuple | list) else checks.read(at, "at")
    if getattr(given, "ndim", 1) == 0 or len(given) != len(sizes):
        raise ValueError(
            f"at must hold an array of indices for each of the {len(sizes)} axes. For a mask pass "
            "np.nonzero(mask), and for a table with a column for each axis its transpose."
        )
    found = [_on_host(checks.read(places, "at")) for places in given]
    shapes = [places.shape for places in found]
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise ValueError(f"The arrays of at must all have one shape, (n,); got {shapes}.")
    for i, (places, size) in enumerate(zip(found, sizes, strict=True)):
        if places.dtype == bool:
            raise ValueError("at must hold indices. For a mask, pass np.nonzero(mask).")
        inside = (places >= 0) & (places < size) & (places % 1 == 0)
        message = f"at[{i}] must hold whole numbers from 0 to {size - 1}, the places on axis {i}."
        checks.require([(inside, message)])
        found[i] = checks.namespace(places).where(inside, places.astype(np.int32), -1)
    return tuple(found)
