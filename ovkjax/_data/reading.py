"""From users' arrays and frames to a data set."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import checks
from .._base.devices import require_room
from .._base.linalg import divide
from .._base.programs import program
from .._base.pytree import assemble
from .._base.segments import lookup
from .._base.sharding import colocated, replicated
from .arrays import (
    check_targets,
    convert,
    from_origin,
    precision,
    read_named,
    read_rows,
    read_task,
    to_device,
)
from .cartesian import Cartesian
from .dataset import Dataset, weight_conditions
from .finding import declared, found
from .names import column_names
from .origin import needs_rest, rest_of
from .weights import Counts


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
        X: inputs, (n, d) or (n,). For `Features` they may have any shape, such as (n, 28, 28).
            A frame's column names are kept, and later frames are matched by them. For a grid, a
            regular series or pairs, see `cartesian`. Many plain rows that fill one are recognised.
        Y: targets, (n, m) or (n,). NaN means "not observed". A traced Y cannot be inspected, so
            it is taken as complete unless `mask` is given.
        task: each row's task in 0..m-1, (n,), when tasks have their own inputs. Y is then (n,), or
            (n, q) for q targets a task. Target j of task t is then output tq + j of mq, as in
            `OutputKernel.kron`, and `predict(X, task=)` gives q columns.
        mask: true where Y is observed, in Y's shape. Whatever Y holds elsewhere is ignored.
        num_tasks: m. Needed if `task` is traced, or if a task has no rows.
        weights: a weight per row, (n,), or "balanced" to make every task count equally. A row
            of weight 2 is two rows, and one of weight 0 is padding. In Y's shape it is a weight for
            each entry, and a row counts in n by the mean over its observed entries.
        task_weights: a positive weight per task, (m,), which multiplies its loss and does not
            count towards n. For curves, `quadrature(grid)` gives the L² loss.

    Example:
        >>> ovk.dataset([0.0, 1.0], [[1.0, np.nan], [2.0, 3.0]]).layout
        'masked'
    """
    # Arrays on a device are checked there, and stay concrete inside `jit`, as NumPy's do.
    given = X, Y, task, mask, weights, task_weights
    remote = {i: array for i, array in enumerate(given) if checks.is_remote(array)}
    with jax.ensure_compile_time_eval() if remote else contextlib.nullcontext():
        remote = colocated(remote)
        X, Y, task, mask, weights, task_weights = (remote.get(i, a) for i, a in enumerate(given))
        data = _read(X, Y, task, mask, num_tasks, weights)
        return data if task_weights is None else _weigh_tasks(data, task_weights)


def _read(X: Any, Y: Any, task: Any, mask: Any, num_tasks: int | None, weights: Any) -> Dataset:
    checks.fixed(num_tasks, "num_tasks")
    names = {"_input_names": column_names(X), "_output_names": column_names(Y)}
    if column_names(mask):
        mask = read_named(mask, column_names(Y), "mask")
    if column_names(weights) and np.shape(weights) == np.shape(Y):
        weights = read_named(weights, column_names(Y), "weights")
    product = X if isinstance(X, Cartesian) else None
    X, Y = checks.read(X, "X"), checks.read(Y, "Y")
    dtype = precision(X, Y)
    shape = X.shape[1:] if X.ndim > 2 else None
    rows, X = read_rows(X.reshape(len(X), math.prod(shape)) if shape else X, dtype)
    rest = _rest(rows, X, product)
    n = len(X)
    if n == 0:
        raise ValueError("X has no rows.")
    if Y.ndim not in (1, 2) or len(Y) != n or Y.size == 0:
        hint = "" if product is None else f" For values on the grid, pass Y.reshape({n}, -1)."
        raise ValueError(f"Y must have shape ({n},) or ({n}, m) to match X; got {Y.shape}.{hint}")
    flat, targets = Y.ndim == 1, 0 if task is None or Y.ndim == 1 else Y.shape[1]
    given, (Y, mask) = Y, _read_targets(Y, mask, dtype)
    if task is not None:
        task = read_task(task, n, num_tasks and checks.count(num_tasks, "num_tasks"))
    if given.dtype.itemsize >= dtype.itemsize and given.dtype != dtype:
        check_targets(given, Y, mask, None if targets else task)
    m = _count_tasks(Y, task, num_tasks)
    balanced = isinstance(weights, str)
    if balanced and weights != "balanced":
        raise ValueError(f'weights must be an array of shape (n,) or "balanced"; got {weights!r}.')
    weights, scales, mask = _read_weights(None if balanced else weights, Y, mask)
    if not checks.is_traced(mask, task, weights):
        seen = mask.any(1, keepdims=True) if targets and mask is not None else mask
        _check_coverage(seen, task, weights, m, quiet=num_tasks is not None)
    if targets:
        Y, mask, scales = _in_columns(task, m, Y, mask, scales)
        task, m = None, m * targets

    counts = None if mask is None or checks.is_traced(mask) else Counts.of(mask)
    grid = found(rows, dtype) if product is None else declared(product, dtype)
    if grid is not None and grid.once:
        equal = checks.ask(lambda xp, w: xp.all(w == w[0]), weights)
        grid = grid._replace(once=task is None and not checks.is_traced(equal) and bool(equal))
    X, Y, mask, task, weights, scales = jax.tree.map(to_device, (X, Y, mask, task, weights, scales))
    public = {"X": X, "Y": Y, "mask": mask, "task": task, "weights": weights, "num_tasks": m}
    private = {"_task_weights": None, "_counts": counts, "_flat": flat, "_scales": scales}
    private |= {
        "_shape": shape,
        "_targets": targets,
    }
    private |= jax.tree.map(to_device, {"_rest": rest, "_grid": grid})
    data = assemble(Dataset, public | private | names | {"_noise": None})
    return _balance(data) if balanced and data.layout != "complete" else data


def _rest(given: Any, rounded: Any, product: Cartesian | None) -> Any:
    """What rounding left of the inputs, if that is worth keeping."""
    if needs_rest(given, rounded):
        return rest_of(given, rounded)
    from_origin(given, rounded, None)  # which warns if rounding blurs them
    return None if product is None else product._rest(rounded.dtype)


def _read_targets(Y: Any, mask: Any, dtype: np.dtype) -> tuple[Any, Any]:
    if mask is not None:
        mask = checks.read(mask, "mask")
        checks.shape(mask, Y.shape, f"mask must have Y's shape, {Y.shape}")
        binary = checks.ask(lambda xp, mask: xp.all((mask == 0) | (mask == 1)), mask)
        checks.require([(binary, "mask must hold only True and False.")])
        mask = mask.astype(bool).reshape(len(Y), -1)
    Y = convert(Y, dtype, "Y").reshape(len(Y), -1)
    if not checks.is_traced(Y):
        known = ~checks.namespace(Y).isnan(Y)
        mask = known if mask is None else mask & known
    if mask is not None and not checks.is_traced(mask) and mask.all():
        mask = None
    if mask is not None:
        Y = checks.namespace(Y, mask).where(mask, Y, 0)
    checks.require([(checks.finite(Y, "Y")[0], "Y holds inf. Mark a missing entry with NaN.")])
    return Y, mask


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


def _read_weights(weights: Any, Y: Any, mask: Any) -> tuple[Any, Any, Any]:
    """Each row's weight, each entry's over that if they may differ, and the mask."""
    if weights is None:
        return np.ones(len(Y), Y.dtype), None, mask
    weights = checks.read(weights, "weights")
    if weights.shape not in (Y.shape[:1], Y.shape):
        raise ValueError(
            f"weights must have shape ({len(Y)},), one a row, or Y's; got {weights.shape}."
        )
    weights, xp = convert(weights, Y.dtype, "weights"), checks.namespace(weights, mask)
    if weights.ndim == 2 and mask is not None:  # a gap's weight may be a gap too
        weights = xp.where(mask | xp.isfinite(weights), weights, 0)
    checks.require(weight_conditions(weights))
    if weights.size == len(Y):
        return weights.reshape(-1), None, mask
    mask = xp.ones(Y.shape, bool) if mask is None else mask
    rows = xp.mean(weights, 1, where=mask | ~mask.any(1, keepdims=True))
    return rows, weights / xp.where(rows > 0, rows, 1)[:, None], mask


def _in_columns(task: Any, m: int, Y: Any, mask: Any, scales: Any) -> tuple[Any, Any, Any]:
    """Each row's targets, in its task's columns of a table of all the outputs."""
    (n, q), xp = Y.shape, checks.namespace(task, Y, mask, scales)
    require_room("The table of rows by outputs", (n, m * q), Y.dtype, 4, "Fit fewer tasks at once.")
    own = xp.repeat(task[:, None] == xp.arange(m)[None], q, 1)
    Y, mask, scales = jax.tree.map(lambda table: xp.tile(table, (1, m)), (Y, mask, scales))
    valid = xp.all((task >= 0) & (task < m))
    return xp.where(valid, xp.where(own, Y, 0), np.nan), own if mask is None else own & mask, scales


def _weigh_tasks(data: Dataset, weights: Any) -> Dataset:
    weights = convert(checks.read(weights, "task_weights"), data.X.dtype, "task_weights")
    m = data.num_tasks
    checks.shape(weights, (m,), f"task_weights must have shape ({m},), one a task")
    holds, message = checks.positive(weights, "task_weights")
    checks.require([(holds, f"{message} To leave a task out, fill its column of Y with NaN.")])
    weights, before = to_device(weights), data._task_weights
    return data._replace(_task_weights=weights if before is None else before * weights)


def _check_coverage(mask: Any, task: Any, weights: Any, m: int, quiet: bool) -> None:
    used = (weights > 0)[:, None] & (True if mask is None else mask)
    if not used.any():
        raise ValueError(
            "Y has no observed entry: all are NaN, of zero weight, or False in mask, where True "
            "means observed."
        )
    if quiet or (mask is None and task is None):
        return
    if task is None:
        present = np.flatnonzero(checks.concrete(used.any(0)))
    else:
        ids = checks.namespace(used, task).where(used[:, 0], task, -1)
        present = np.setdiff1d(checks.ask(lambda xp, ids: xp.unique(replicated(ids)), ids), [-1])
    if len(present) < m:
        first = np.setdiff1d(np.arange(len(present) + 1), present)[0]
        hint = " Task ids start at 0." if task is not None and first == 0 else ""
        checks.warn(
            f"{m - len(present)} of the {m} tasks have no rows, the first being task {first}."
            f"{hint} Pass num_tasks={m} if that is intended."
        )


@program
def _balance(data: Dataset) -> Dataset:
    observed = data._entry_weights
    sizes = data._layout.total(observed)
    share = divide(len(data.X), sizes)
    if data.task is None:
        return data._replace(_task_weights=jnp.where(sizes > 0, share, 1))
    present = jnp.sum(sizes > 0).astype(sizes.dtype)
    return data._replace(weights=observed[:, 0] * lookup(share, data.task) / present)
