"""The last step of `OVKRidgeCV`: λ by validation on all the rows, with a solver for their size."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import ConvergenceWarning, warn
from .._data import Dataset
from .._kernels.dot import Linear
from .._kernels.operator import Separable
from .._kernels.output import OutputKernel
from .._ridge.fit import fit
from .._ridge.model import Model
from .._selection.sweep import Path, sweep
from .._solvers.choice import CG
from ._compile import quick_jit
from ._family import NOISE_RANGE, OFF, Family, Params
from ._rows import Rows
from ._trials import Pairs, entry_folds

# The most rows for an eigendecomposition, and the most entries for a Cholesky factor at each λ.
_EIGEN, _CHOLESKY = 3072, 1536
# The most rows for conjugate gradients, and the centres of the Nyström estimator beyond them.
_ITERATIVE, _CENTERS = 20_000, 2048
# Validation cannot see a smaller residual.
_TOL = 1e-5
# One in this many rows or entries is held out where leave-one-out is too dear.
_HELD_OUT = 5
# The most grids to try, when the best λ keeps falling at an edge.
_GRIDS = 4

_INTERCEPTS: tuple[Any, ...] = (True, "shared")
_LEAVE_ONE_OUT = {i: quick_jit(partial(sweep, cv="loo", intercept=i)) for i in _INTERCEPTS}


class Final(NamedTuple):
    """`model` predicts Y divided by `scales`."""

    model: Model
    scales: np.ndarray
    solver: str
    validation: str


def is_direct(rows: Rows) -> bool:
    if rows.task is None and rows.observed.all():
        return rows.size <= _EIGEN
    return bool(rows.observed.sum() <= _CHOLESKY)


def finish(
    family: Family,
    params: Params,
    rows: Rows,
    *,
    splits: Pairs | None = None,
    varies: np.ndarray | None = None,
    size: int = 0,
) -> Final:
    """Fit tuned parameters at the best λ. The family knows only the tasks in `varies`."""
    varies = np.ones(rows.num_tasks, bool) if varies is None else varies
    # `sweep` has one λ for all tasks, so each task is rescaled to the same noise level.
    noises, scales = family.noise(params), np.ones(rows.num_tasks)
    noise = float(np.exp(np.log(noises).mean()))
    scales[varies] = np.sqrt(noises / noise)
    data = rows._replace(Y=rows.Y / rows.spread(scales)).dataset(size)

    kernel = _kernel(family, params, varies, scales, simplify=not is_direct(rows))
    solver, how = _solver(kernel, rows)
    cv, validation = _validation(rows, splits, len(data.X))
    model = _fit_at_best(kernel, data, noise, cv, solver, family.intercept)
    return Final(model, scales, how, validation)


def _kernel(
    family: Family, params: Params, varies: np.ndarray, scales: np.ndarray, simplify: bool
) -> Separable:
    """Dropping the terms that are off speeds a large solve, and costs a small one a compilation."""
    parts = family.output(params).parameters
    factor, diagonal = np.zeros((len(varies), parts["factor"].shape[1])), np.ones(len(varies))
    factor[varies], diagonal[varies] = parts["factor"], parts["diagonal"]
    output = OutputKernel.from_factor(factor / scales[:, None], diagonal / scales**2)
    if simplify and params["mean"] == params["edges"] == OFF and not params["factor"].any():
        output = OutputKernel.from_diagonal(diagonal / scales**2)
    linear = simplify and params["curve"] == OFF
    return Separable(family.linear(params) if linear else family.input(params), output)


def _solver(kernel: Separable, rows: Rows) -> tuple[Any, str]:
    if is_direct(rows):
        return None, "a direct solve"
    if isinstance(kernel.input, Linear):
        return None, "a solve in feature space"
    return CG(tol=_TOL), "conjugate gradients"


def _validation(rows: Rows, splits: Pairs | None, size: int) -> tuple[Any, str]:
    if splits is not None:
        return splits, "the given splits"
    if is_direct(rows):
        return "loo", "leave-one-out"
    if rows.observed.all():
        test = np.random.default_rng(0).permutation(rows.size) % _HELD_OUT == 0
        return [(np.flatnonzero(~test), np.flatnonzero(test))], f"{test.sum()} held-out rows"
    folds = np.pad(entry_folds(rows, _HELD_OUT), [(0, size - rows.size), (0, 0)], constant_values=1)
    return [(folds > 0, folds == 0)], f"{np.sum(folds == 0)} held-out entries"


def _fit_at_best(
    kernel: Separable, data: Dataset, noise: float, cv: Any, solver: Any, intercept: Any
) -> Model:
    """Search a grid of nλ around `noise`, and move it while the best is at an edge."""
    n, (least, most) = np.sum(np.asarray(data.weights)), NOISE_RANGE
    steps = np.logspace(-1, 1, 9 if isinstance(cv, str) else 5)
    for _ in range(_GRIDS):
        grid = steps * np.clip(noise, least / steps[0], most / steps[-1])
        path = _sweep(kernel, data, grid / n, cv, solver, intercept)
        errors = np.asarray(path.errors)
        if np.isnan(errors).all():
            lam, noise = grid[-1] / n, grid[-1] * steps[-1]
            continue
        best = np.nanargmin(errors)
        lam, noise = grid[best] / n, grid[best]
        falling = errors[best] < 0.999 * errors[1 if best == 0 else -2]
        if not (path.at_edge and falling and 1.01 * least < noise < most / 1.01):
            break
    if np.isnan(errors).all():
        warn("No solve converged in validation, so λ is a guess.", ConvergenceWarning)
    elif path.model is not None and path.model.info.converged:
        return path.model
    return fit(kernel, data, lam, solver=solver, intercept=intercept)


def _sweep(
    kernel: Separable, data: Dataset, lams: np.ndarray, cv: Any, solver: Any, intercept: Any
) -> Path:
    if isinstance(cv, str):
        return _LEAVE_ONE_OUT[intercept](kernel, data, lams)
    with warnings.catch_warnings():
        # The grid is not the user's to widen, and a λ that failed is never chosen.
        warnings.filterwarnings("ignore", "The best λ is at an edge")
        warnings.filterwarnings("ignore", category=ConvergenceWarning)
        return sweep(kernel, data, lams, cv=cv, refit=False, solver=solver, intercept=intercept)
