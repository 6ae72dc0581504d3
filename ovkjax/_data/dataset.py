"""Training data in its three layouts."""

from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.linalg import divide
from .._base.pytree import Node, assemble, static, take
from .layouts import Counts, Tasks, Weights


class Dataset(Node):
    """Inputs and targets, as made by `dataset`.

    Attributes:
        X: the inputs.
        Y: the targets, zero where not observed. It has one column in the per-task layout.
        mask: true where observed, or None if every entry is.
        task: each row's task in the per-task layout, else None.
        weights: each row's weight.
        num_tasks: m.
    """

    X: Float[Array, "n d"]
    Y: Float[Array, "n k"]
    mask: Bool[Array, "n k"] | None
    task: Int[Array, " n"] | None
    weights: Float[Array, " n"]
    num_tasks: int = static()
    _task_weights: Float[Array, " m"] | None
    _counts: Counts | None
    _flat: bool = static()

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("Make a Dataset with ovk.dataset(X, Y), in lower case.")

    @property
    def layout(self) -> Literal["complete", "masked", "per-task"]:
        if self.task is not None:
            return "per-task"
        return "complete" if self.mask is None else "masked"

    @property
    def _tasks(self) -> Tasks:
        return Tasks(self.task, self.num_tasks)

    @property
    def _weights(self) -> Weights:
        weights = Weights(self.weights, self._task_weights)
        if self.task is not None and self._task_weights is not None:
            weights = Weights(self.weights * self._task_weights[self.task])
        if self.mask is None:
            return weights
        return weights.times(self.mask.astype(self.Y.dtype), self._counts)

    def _rows(self, index: Int[Array, " a"], copies: Float[Array, " a"]) -> "Dataset":
        """These rows, with their weights multiplied by `copies`."""
        X, Y, mask, task, weights = take(
            (self.X, self.Y, self.mask, self.task, self.weights), index
        )
        return self._replace(X=X, Y=Y, mask=mask, task=task, weights=weights * copies)

    def _conditions(self) -> Iterator[checks.Condition]:
        yield checks.finite(self.X, "X")
        yield checks.finite(self.Y, "Y")
        yield from _weight_conditions(self.weights)
        if self._task_weights is not None:
            yield checks.positive(self._task_weights, "task_weights")
        if self.task is not None:
            yield task_condition(self.task, self.num_tasks)


def dataset(
    X: Any,
    Y: Any,
    *,
    task: Any = None,
    mask: Any = None,
    num_tasks: int | None = None,
    weights: Any = None,
    task_weights: Any = None,
) -> Dataset:
    """Check training data and record its layout: complete, masked or per-task.

    The data's precision is that of every computation on it: float64 if X or Y is float64 and
    JAX has 64-bit types enabled, else float32.

    Args:
        X: inputs, (n, d) or (n,).
        Y: targets, (n, m) or (n,). NaN means "not observed". A traced Y cannot be inspected, so
            it is taken as complete unless `mask` is given.
        task: each row's task in 0..m-1, (n,), when tasks have their own inputs. Y is then (n,).
        mask: true where Y is observed, in Y's shape. Whatever Y holds elsewhere is ignored.
        num_tasks: m. Needed if `task` is traced, or if a task has no rows.
        weights: a weight per row, (n,), or "balanced" to make every task count equally. A row
            of weight 2 is two rows, and one of weight 0 is padding.
        task_weights: a positive weight per task, (m,), which multiplies its loss and does not
            count towards n. For curves, `quadrature(grid)` gives the L² loss.

    Example:
        >>> ovk.dataset([0.0, 1.0], [[1.0, np.nan], [2.0, 3.0]]).layout
        'masked'
    """
    X, Y = checks.read(X, "X"), checks.read(Y, "Y")
    dtype = precision(X, Y)
    X = read_inputs(X, dtype)
    n = len(X)
    if n == 0:
        raise ValueError("X has no rows.")
    if Y.ndim not in (1, 2) or len(Y) != n or Y.size == 0:
        raise ValueError(f"Y must have shape ({n},) or ({n}, m) to match X; got {Y.shape}.")
    if task is not None and Y.ndim != 1:
        raise ValueError(
            f"With task=, Y must have shape ({n},), one target a row; got {Y.shape}. "
            "For tasks that share their inputs, leave out task=."
        )
    flat = Y.ndim == 1
    Y, mask = _read_targets(Y, mask, dtype)
    if task is not None:
        task = read_task(task, n, num_tasks and checks.count(num_tasks, "num_tasks"))
    m = _count_tasks(Y, task, num_tasks)
    balanced = isinstance(weights, str)
    if balanced and weights != "balanced":
        raise ValueError(f'weights must be an array of shape (n,) or "balanced"; got {weights!r}.')
    weights = _read_weights(None if balanced else weights, n, dtype)
    if not checks.is_traced(mask, task, weights):
        _check_coverage(mask, task, weights, m, quiet=num_tasks is not None)

    counts = None if mask is None or checks.is_traced(mask) else Counts.of(mask)
    X, Y, mask, task, weights = jax.tree.map(_to_device, (X, Y, mask, task, weights))
    public = {"X": X, "Y": Y, "mask": mask, "task": task, "weights": weights, "num_tasks": m}
    data = assemble(Dataset, public | {"_task_weights": None, "_counts": counts, "_flat": flat})
    data = _balance(data) if balanced and data.layout != "complete" else data
    return data if task_weights is None else _weigh_tasks(data, task_weights)


def _to_device(array: Any) -> Array:
    if checks.is_traced(array):
        return array
    # On a CPU, JAX adopts an array that is aligned to 64 bytes and copies any other. An aligned
    # copy of our own is then the only one, and the caller may change the original.
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return jax.device_put(copy)


def precision(X: Any, Y: Any) -> np.dtype:
    sizes = [a.dtype.itemsize for a in (X, Y) if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) <= 4 else np.float64)


def _convert(array: Any, dtype: np.dtype, name: str) -> Any:
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if not checks.is_traced(array) and np.isinf(converted).any() and not np.isinf(array).any():
        raise ValueError(f"{name} holds values too large for {dtype}: rescale it.")
    return converted


def read_inputs(X: Any, dtype: np.dtype, name: str = "X") -> Any:
    """Finite inputs of shape (n, d) in the given precision."""
    X = checks.read(X, name)
    if X.ndim not in (1, 2) or 0 in X.shape[1:]:
        raise ValueError(f"{name} must have shape (n, d) or (n,); got {X.shape}.")
    X = X[:, None] if X.ndim == 1 else X
    converted = _convert(X, dtype, name)
    checks.require([checks.finite(converted, name)])
    if not checks.is_traced(X) and X.dtype.itemsize >= dtype.itemsize and X.dtype != dtype:
        _check_rounding(X, converted, name)
    return converted


def _check_rounding(X: np.ndarray, rounded: np.ndarray, name: str) -> None:
    """Warn when a column sits so far from zero that rounding blurs or merges its values."""
    if len(X) < 2:
        return
    low, high = X.min(0).astype(float), X.max(0).astype(float)
    for j in np.flatnonzero((high > low) & (np.minimum(abs(low), abs(high)) > high - low)):
        error = np.abs(rounded[:, j].astype(float) - X[:, j]).max()
        merged = 1 - len(np.unique(rounded[:, j])) / len(np.unique(X[:, j]))
        if error > 1e-4 * (high[j] - low[j]) or merged > 0.05:
            checks.warn(
                f"Casting {name} to {rounded.dtype} merged or moved points: column {j} lies "
                f"near {high[j]:.3g} but spans only {high[j] - low[j]:.3g}, which is beyond that "
                "precision. Centre the inputs first, or use float64 with jax_enable_x64."
            )
            return


def _read_targets(Y: Any, mask: Any, dtype: np.dtype) -> tuple[Any, Any]:
    if mask is not None:
        mask = checks.read(mask, "mask")
        if mask.shape != Y.shape:
            raise ValueError(f"mask must have Y's shape, {Y.shape}; got {mask.shape}.")
        checks.require([((mask == 0) | (mask == 1), "mask must hold only True and False.")])
        mask = mask.astype(bool).reshape(len(Y), -1)
    Y = _convert(Y, dtype, "Y").reshape(len(Y), -1)
    if not checks.is_traced(Y):
        mask = ~np.isnan(Y) if mask is None else mask & ~np.isnan(Y)
    if mask is not None and not checks.is_traced(mask) and mask.all():
        mask = None
    if mask is not None:
        Y = checks.namespace(Y, mask).where(mask, Y, 0)
    checks.require([(checks.finite(Y, "Y")[0], "Y holds inf. Mark a missing entry with NaN.")])
    return Y, mask


def task_condition(task: Any, m: int) -> checks.Condition:
    task = checks.concrete(task)
    return (task >= 0) & (task < m), f"task must hold ids from 0 to {m - 1}, for {m} tasks."


def read_task(task: Any, n: int, m: int | None) -> Any:
    """Task ids as int32. A traced id that is not a whole number becomes -1."""
    try:
        task = checks.read(task, "task")
    except ValueError as error:
        remedy = "Turn labels into ids with np.unique(labels, return_inverse=True)."
        raise ValueError(f"{error} {remedy}") from None
    if task.shape != (n,):
        raise ValueError(f"task must have shape ({n},), one id a row; got {task.shape}.")
    xp = checks.namespace(task)
    whole = (task == xp.floor(task)) & (task >= 0) & (task.astype(np.float32) < 2.0**31)
    checks.require([(whole, "task must hold whole numbers, from 0.")])
    task = xp.where(whole, task.astype(np.int32), -1)
    if m is not None:
        checks.require([task_condition(task, m)])
    return task


def _count_tasks(Y: Any, task: Any, num_tasks: int | None) -> int:
    if task is None:
        if num_tasks not in (None, Y.shape[1]):
            raise ValueError(f"num_tasks is {num_tasks}, but Y has {Y.shape[1]} columns.")
        return int(Y.shape[1])
    if num_tasks is not None:
        return int(num_tasks)
    if checks.is_traced(task):
        raise ValueError("task is traced, so its tasks cannot be counted: pass num_tasks=.")
    return int(task.max()) + 1


def _weight_conditions(weights: Any) -> Iterator[checks.Condition]:
    yield checks.nonnegative(weights, "weights")
    yield (checks.concrete(weights) > 0).any(), "weights are all zero."


def _read_weights(weights: Any, n: int, dtype: np.dtype) -> Any:
    if weights is None:
        return np.ones(n, dtype)
    weights = _convert(checks.read(weights, "weights"), dtype, "weights")
    if weights.shape != (n,):
        raise ValueError(f"weights must have shape ({n},), one a row; got {weights.shape}.")
    checks.require(_weight_conditions(weights))
    return weights


def _weigh_tasks(data: Dataset, weights: Any) -> Dataset:
    weights = _convert(checks.read(weights, "task_weights"), data.X.dtype, "task_weights")
    if weights.shape != (data.num_tasks,):
        raise ValueError(
            f"task_weights must have shape ({data.num_tasks},), one a task; got {weights.shape}."
        )
    holds, message = checks.positive(weights, "task_weights")
    checks.require([(holds, f"{message} To leave a task out, fill its column of Y with NaN.")])
    weights, before = _to_device(weights), data._task_weights
    return data._replace(_task_weights=weights if before is None else before * weights)


def _check_coverage(mask: Any, task: Any, weights: np.ndarray, m: int, quiet: bool) -> None:
    used = (weights > 0)[:, None] & (True if mask is None else mask)
    if not used.any():
        raise ValueError(
            "Y has no observed entry: all are NaN, of zero weight, or False in mask, where True "
            "means observed."
        )
    if quiet or (mask is None and task is None):
        return
    present = np.flatnonzero(used.any(0)) if task is None else np.unique(task[used[:, 0]])
    if len(present) < m:
        first = np.setdiff1d(np.arange(len(present) + 1), present)[0]
        hint = " Task ids start at 0." if task is not None and first == 0 else ""
        checks.warn(
            f"{m - len(present)} of the {m} tasks have no rows, the first being task {first}."
            f"{hint} Pass num_tasks={m} if that is intended."
        )


def _balance(data: Dataset) -> Dataset:
    observed = data._weights.dense(data._tasks.width)
    sizes = data._tasks.total(observed)
    share = divide(len(data.X), sizes)
    if data.task is None:
        return data._replace(_task_weights=jnp.where(sizes > 0, share, 1))
    present = jnp.sum(sizes > 0).astype(sizes.dtype)
    return data._replace(weights=observed[:, 0] * share[data.task] / present)
