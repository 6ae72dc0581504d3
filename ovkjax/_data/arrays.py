"""Reading inputs and task ids, in the precision of the computation and where they already are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base import checks
from .clocks import refused
from .names import Names, column_names, order_of
from .origin import centered, is_narrowed, rest_of

# The share of their range by which a cast may move targets: the tolerance of a float32 solve.
_BLUR = 1e-3


def to_device(array: Any) -> Array:
    """A copy, since the caller may change NumPy's memory, or donate a device's."""
    if isinstance(array, np.ndarray):
        return jax.device_put(np.array(array))
    return jnp.copy(array) if checks.is_remote(array) else array


def precision(X: Any, Y: Any) -> np.dtype:
    sizes = [a.dtype.itemsize for a in (X, Y) if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) <= 4 else np.float64)


def convert(array: Any, dtype: np.dtype, name: str) -> Any:
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if array.dtype != dtype and not checks.is_traced(converted):
        kept = checks.ask(lambda xp, a, b: xp.isinf(a).any() | ~xp.isinf(b).any(), array, converted)
        checks.require([(kept, f"{name} holds values too large for {dtype}: rescale it.")])
    return converted


def read_named(value: Any, wanted: Names, name: str) -> Any:
    """An array. A frame's columns are put in the `wanted` order, and any other is left as it is."""
    order = order_of(column_names(value), wanted, name)
    array = checks.read(value, name)
    return array if order is None else array[:, order]


def read_rows(X: Any, dtype: np.dtype, name: str = "X") -> tuple[Any, Any]:
    """Finite inputs of shape (n, d): as they were given, and in this precision."""
    X = checks.read(X, name)
    if X.ndim not in (1, 2) or 0 in X.shape[1:]:
        raise ValueError(f"{name} must have shape (n, d) or (n,); got {X.shape}.")
    X = X[:, None] if X.ndim == 1 else X
    converted = convert(X, dtype, name)
    checks.require([checks.finite(converted, name)])
    return X, converted


def read_inputs(X: Any, dtype: np.dtype, name: str = "X") -> Any:
    return from_origin(*read_rows(X, dtype, name), None, name)


def from_origin(given: Any, rounded: Any, origin: Any, name: str = "X") -> Any:
    """The inputs, measured from the origin if there is one. It warns if rounding blurs them."""
    narrowed = is_narrowed(given, rounded)
    if origin is not None:
        rounded = centered(rounded, rest_of(given, rounded) if narrowed else None, origin)
    if narrowed and not checks.is_traced(rounded):
        exact = given if origin is None else np.asarray(given, float) - np.asarray(origin)[None]
        check_rounding(exact, rounded, name)
    return rounded


def check_rounding(X: Any, rounded: Any, name: str, moved: Any = False) -> None:
    """Warn when rounding blurs or merges the values of a column that sits far from zero, or did
    before it was `moved`."""
    if len(X) < 2:
        return
    low, high = (np.asarray(end, float) for end in (X.min(0), X.max(0)))
    far = np.minimum(abs(low), abs(high)) > high - low
    for j in np.flatnonzero((high > low) & (far | moved)):
        before, after = np.asarray(X[:, j]), np.asarray(rounded[:, j])
        error = np.abs(after.astype(float) - before).max()
        merged = 1 - len(np.unique(after)) / len(np.unique(before))
        if error > 1e-4 * (high[j] - low[j]) or merged > 0.05:
            cause = f"spans {high[j] - low[j]:.3g} in steps that are beyond that precision. Use"
            if far[j]:
                cause = (
                    f"lies near {high[j]:.3g} but spans only {high[j] - low[j]:.3g}, which is "
                    "beyond that precision. Centre it first, or use"
                )
            checks.warn(
                f"Casting {name} to {rounded.dtype} merged or moved points: column {j} {cause} "
                "float64 with jax_enable_x64."
            )
            return


def check_targets(Y: Any, rounded: Any, mask: Any, task: Any) -> None:
    """Warn when a task's targets sit so far from zero that rounding blurs them."""
    if checks.is_traced(Y, rounded, mask, task):
        return
    Y = np.where(True if mask is None else mask, np.asarray(Y).reshape(rounded.shape), np.nan)
    error = np.abs(np.asarray(rounded, float) - Y)
    if task is None:
        low, high, error = np.fmin.reduce(Y), np.fmax.reduce(Y), np.fmax.reduce(error)
    else:
        order = np.argsort(task := np.asarray(task))
        starts = np.unique(task[order], return_index=True)[1]
        pairs = (np.fmin, Y), (np.fmax, Y), (np.fmax, error)
        low, high, error = (f.reduceat(values[order, 0], starts) for f, values in pairs)
    span = high - low
    # A span within float64's own rounding is a constant's.
    for j in np.flatnonzero((error > _BLUR * span) & (span > 1e-12 * abs(high)))[:1]:
        checks.warn(
            f"Casting Y to float32 blurred it: a task's targets lie near {high[j]:.3g} but span "
            f"only {span[j]:.3g}, which is beyond that precision, for the predictions too. "
            "Subtract their mean first, or use float64 with jax_enable_x64."
        )


def task_condition(task: Any, m: int) -> checks.Condition:
    holds = checks.ask(lambda xp, ids: xp.all((ids >= 0) & (ids < m)), task)
    return holds, f"task must hold ids from 0 to {m - 1}, for {m} tasks."


def read_task(task: Any, n: int, m: int | None) -> Any:
    """Task ids as int32. A traced id that is not a whole number becomes -1."""
    try:
        task = checks.read(task, "task", refused)
    except ValueError as error:
        remedy = "Turn labels into ids with np.unique(labels, return_inverse=True)."
        raise ValueError(f"{error} {remedy}") from None
    checks.shape(task, (n,), f"task must have shape ({n},), one id a row")
    xp = checks.namespace(task)
    whole = (task == xp.floor(task)) & (task >= 0) & (task.astype(np.float32) < 2.0**31)
    checks.require([(whole.all(), "task must hold whole numbers, from 0.")])
    task = xp.where(whole, task.astype(np.int32), -1)
    if m is not None:
        checks.require([task_condition(task, m)])
    return task
