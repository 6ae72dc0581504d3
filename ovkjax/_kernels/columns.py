"""A scalar kernel on some of the inputs."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base import checks
from .._base.pytree import static
from .jet import Jet, Vectors
from .scalar import Rows, ScalarKernel, check_scalar_kernel

# A longer list of columns is printed by its ends.
_MOST_PRINTED = 9


class Columns(ScalarKernel):
    """base(x[columns], z[columns]): a scalar kernel that sees only some columns of X.

    Args:
        base: the scalar kernel. A lengthscale per input has one value for each of these columns.
        columns: their positions, as NumPy reads them: an integer, a list, a range or a slice.
            Negative ones count from the last. They belong to the kernel's structure, so other
            columns mean a new compilation.

    Example:
        >>> ovk.Columns(ovk.Linear(), [0, 2])([[1.0, 5.0, 2.0]]).tolist()
        [[5.0]]
    """

    base: ScalarKernel
    _positions: tuple[int, ...] | None = static()
    # A slice's start, stop and step. The slice itself has no hash before Python 3.12.
    _slice: tuple[int | None, ...] | None = static()

    def __init__(self, base: ScalarKernel, columns: Any) -> None:
        check_scalar_kernel(base, "base")
        if isinstance(columns, slice):
            vars(self).update(base=base, _positions=None, _slice=_read_slice(columns))
        else:
            vars(self).update(base=base, _positions=_read_positions(columns), _slice=None)

    @property
    def columns(self) -> tuple[int, ...] | slice:
        """The positions, or the slice, that it was given."""
        return self._positions or slice(*self._slice or ())

    def __repr__(self) -> str:
        given = self._positions
        if given is None:
            return f"Columns({self.base}, {self.columns})"
        shown = given if len(given) <= _MOST_PRINTED else (*given[:2], "...", given[-1])
        return f"Columns({self.base}, [{', '.join(map(str, shown))}])"

    def _index(self, d: int) -> slice | np.ndarray:
        """Its columns among d. Consecutive ones are a slice, which needs no gather."""
        for position in self._positions or ():
            if not -d <= position < d:
                raise ValueError(f"columns holds {position}, but X has only {d} columns.")
        columns = self.columns
        index = np.arange(d)[columns if isinstance(columns, slice) else list(columns)]
        if not len(index):
            raise ValueError(f"columns is {columns}, which selects none of X's {d} columns.")
        _check_distinct(index)
        return slice(int(index[0]), int(index[-1]) + 1) if np.all(np.diff(index) == 1) else index

    def _select(self, X: Any) -> Float[Array, "n c"]:
        return X[:, self._index(X.shape[1])]

    def _input_conditions(self, X: Array) -> Iterator[checks.Condition]:
        return self.base._input_conditions(self._select(checks.namespace(X).asarray(X)))

    def _anchored(self, d: int) -> np.ndarray:
        anchored, index = np.zeros(d, bool), self._index(d)
        anchored[index] = self.base._anchored(len(anchored[index]))
        return anchored

    def _embed(self, X: Array) -> Rows:
        return self.base._embed(self._select(X))

    def _block(self, a: Rows, b: Rows) -> Array:
        return self.base._block(a, b)

    def _diagonal(self, a: Rows) -> Array:
        return self.base._diagonal(a)

    def _coordinates(self, a: Rows) -> Array:
        return self.base._coordinates(a)

    def _features(self, a: Rows) -> Array | None:
        return self.base._features(a)

    @property
    def _is_linear(self) -> bool:
        return self.base._is_linear

    def _check_hessian(self) -> None:
        self.base._check_hessian()

    def _jet(self, delta: Vectors) -> Jet:
        index = self._index(len(delta))
        jet = self.base._jet(delta[index])

        def widened(vectors: Vectors) -> Vectors:
            return jnp.zeros_like(delta).at[index].set(vectors)

        return Jet(jet.value, *jax.tree.map(widened, (jet.gradient, jet.diagonal, jet.outer)))


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _read_slice(columns: slice) -> tuple[int | None, ...]:
    parts = columns.start, columns.stop, columns.step
    if not all(part is None or _is_whole(part) for part in parts) or columns.step == 0:
        raise ValueError(f"columns must be a slice of whole numbers, with no zero step: {columns}.")
    return tuple(None if part is None else int(part) for part in parts)


def _read_positions(columns: Any) -> tuple[int, ...]:
    if checks.is_traced(columns):
        raise ValueError("columns must be concrete: they belong to the kernel's structure.")
    given = np.atleast_1d(np.asarray(columns, object))
    if given.size == 0:
        raise ValueError("columns is empty: give at least one.")
    if given.ndim > 1 or not all(map(_is_whole, given)):
        raise ValueError(
            f"columns must be whole-number positions, a range or a slice; got {columns!r}. For a "
            "mask pass np.flatnonzero(mask), and for names frame.columns.get_indexer(names)."
        )
    positions = tuple(map(int, given))
    _check_distinct(positions)
    return positions


def _check_distinct(positions: Any) -> None:
    values, counts = np.unique(positions, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"columns repeats column {values[counts.argmax()]}: give each once.")
