"""The last step of `OVKRidgeCV`: λ by validation on all the rows, with a solver for their size."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from .._checks import ConvergenceWarning, warn
from .._kernels.dot import Linear
from .._kernels.operator import Separable
from .._ridge.fit import fit
from .._ridge.model import Model
from .._selection.sweep import sweep
from .._solvers.choice import CG
from ._family import NOISE_RANGE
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
# How often the grid moves on when the best λ is at its edge.
_MOVES = 4


class Final(NamedTuple):
    model: Model
    solver: str
    validation: str


def is_direct(rows: Rows) -> bool:
    if rows.task is None and rows.observed.all():
        return rows.size <= _EIGEN
    return bool(rows.observed.sum() <= _CHOLESKY)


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


def finish(
    kernel: Separable, rows: Rows, noise: float, intercept: Any, splits: Pairs | None
) -> Final:
    """Search a grid of nλ around `noise`, and fit at the best."""
    data, n = rows.dataset(), rows.weights.sum()
    solver, how = _solver(kernel, rows)
    cv, validation = _validation(rows, splits, len(data.X))
    exact = isinstance(cv, str)
    steps = np.logspace(-1, 1, 9) if exact else np.logspace(-1, 1, 5)
    options = {"solver": solver, "intercept": intercept}
    for _ in range(_MOVES):
        noise = float(np.clip(noise, NOISE_RANGE[0] / steps[0], NOISE_RANGE[1] / steps[-1]))
        with warnings.catch_warnings():
            # The grid is not the user's to widen, and a λ that failed is never chosen.
            warnings.filterwarnings("ignore", "The best λ is at an edge")
            warnings.filterwarnings("ignore", category=ConvergenceWarning)
            path = sweep(kernel, data, noise * steps / n, cv=cv, refit=exact, **options)
        errors = np.asarray(path.errors)
        if np.isnan(errors).all():
            lam, noise = noise * steps[-1] / n, noise * steps[-1] ** 2
            continue
        lam, noise = float(path.lam), float(path.lam) * n
        neighbour = errors[1 if np.nanargmin(errors) == 0 else -2]
        inside = NOISE_RANGE[0] * 1.01 < noise < NOISE_RANGE[1] / 1.01
        if not (path.at_edge and inside and np.nanmin(errors) < 0.999 * neighbour):
            break
    if np.isnan(errors).all():
        warn("No solve converged in validation, so λ is a guess.", ConvergenceWarning)
    elif path.model is not None and path.model.info.converged:
        return Final(path.model, how, validation)
    return Final(fit(kernel, data, lam, **options), how, validation)
