"""How `OVKRidgeCV` solves and validates at each size."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import ConvergenceWarning
from .._base.programs import light
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._ridge.fit import fit
from .._ridge.model import Model
from .._solvers.options import CG, Nystrom
from .._sweep import sweep
from .family import Family
from .rows import Rows, padded_size
from .trials import Pairs, entry_folds, has_few_gaps, moved_gaps

# The most rows for an eigendecomposition, and the most entries for a Cholesky factor at each λ.
_EIGEN, _CHOLESKY = 3072, 1536
# The most tasks times the cube of the rows, for a Cholesky factor of each task.
_APART = 4e9
# The most rows for conjugate gradients, and the centers of the Nyström estimator beyond them.
_ITERATIVE, _CENTERS = 20_000, 2048
# The most rows from which a coupling is learned by conjugate gradients.
_RELEARNED = 4096
# Validation cannot see a smaller residual.
_TOL = 1e-5
# One in this many rows or entries is held out where leave-one-out is too dear.
_HELD_OUT = 5

_INTERCEPTS: tuple[Any, ...] = (True, "shared")
_LEAVE_ONE_OUT = {i: light(partial(sweep, cv="loo", intercept=i)) for i in _INTERCEPTS}


class Route(NamedTuple):
    """`size` is the padded number of rows. `is_cheap` says that all λ share one factorisation."""

    solver: Any
    cv: Any
    intercept: Any
    size: int
    is_direct: bool
    is_cheap: bool
    description: str

    @property
    def steps(self) -> np.ndarray:
        """The grid of λ, as factors."""
        if self.is_cheap:
            return np.logspace(-4, 4, 33)
        return np.logspace(-1, 1, 9 if self.is_direct else 5)

    @property
    def can_relearn(self) -> bool:
        """Whether a coupling can be learned from all rows, and judged on held-out entries."""
        affordable = isinstance(self.solver, CG) and self.size <= _RELEARNED
        return affordable and self.cv[0][0].ndim == 2

    def scored(self, rows: Rows) -> np.ndarray:
        """How many of each task's entries are held out at some time."""
        held = np.full((self.size, rows.Y.shape[1]), self.cv == "loo")
        for _, test in [] if self.cv == "loo" else self.cv:
            held[test] = True
        return rows.total(held[: rows.size])

    def task_errors(self, kernel: Kernel, data: Dataset, lams: np.ndarray) -> np.ndarray:
        if self.cv == "loo":
            return np.asarray(_LEAVE_ONE_OUT[self.intercept](kernel, data, lams).task_errors)
        options = {"cv": self.cv, "solver": self.solver, "intercept": self.intercept}
        with warnings.catch_warnings():
            # The grid is not the user's to widen, and a λ that failed is never chosen.
            warnings.filterwarnings("ignore", "The best λ is at an edge")
            warnings.filterwarnings("ignore", category=ConvergenceWarning)
            return np.asarray(sweep(kernel, data, lams, refit=False, **options).task_errors)

    def fit(self, kernel: Kernel, data: Dataset, lam: float) -> Model:
        if self.cv == "loo":
            # A grid of one value fits by a program that is compiled already, or soon.
            lams = np.full(len(self.steps) if self.is_cheap else 1, lam)
            model = _LEAVE_ONE_OUT[self.intercept](kernel, data, lams).model
            if model is not None and model.info.converged:
                return model
        return fit(kernel, data, lam, solver=self.solver, intercept=self.intercept)


def is_direct(rows: Rows, family: Family) -> bool:
    if family.apart:
        return rows.num_tasks * rows.size**3 <= _APART
    nearly = _is_complete(rows) or (rows.task is None and has_few_gaps(rows.observed)[-1])
    if nearly and not family.own:
        return rows.size <= _EIGEN
    return bool(rows.observed.sum() <= _CHOLESKY)


def _is_complete(rows: Rows) -> bool:
    return rows.task is None and bool(rows.observed.all())


def route_for(rows: Rows, splits: Pairs | None, family: Family, linear: bool) -> Route:
    size, direct = padded_size(rows.size), is_direct(rows, family)
    solver, how = (None, "a direct solve") if direct else solver_for(rows, linear)
    cv, validation = _validation(rows, splits, size, direct)
    cheap = direct and _is_complete(rows) and not family.own
    description = f"by {validation}. Fitted by {how}"
    return Route(solver, cv, family.intercept, size, direct, cheap, description)


def solver_for(rows: Rows, linear: bool) -> tuple[Any, str]:
    """For rows that are too many for leave-one-out."""
    if linear:
        return None, "a solve in feature space"
    if rows.size > _ITERATIVE:
        return Nystrom(centers=_CENTERS), f"the Nyström method with {_CENTERS} centers"
    return CG(tol=_TOL), "conjugate gradients"


def _validation(rows: Rows, splits: Pairs | None, size: int, direct: bool) -> tuple[Any, str]:
    if splits is not None:
        return splits, "the given splits"
    if direct:
        return "loo", "leave-one-out"
    if rows.observed.all():
        test = np.random.default_rng(0).permutation(rows.size) % _HELD_OUT == 0
        return [(np.flatnonzero(~test), np.flatnonzero(test))], f"{test.sum()} held-out rows"
    held = next(iter(moved_gaps(rows)), entry_folds(rows, _HELD_OUT) == 0)
    test = np.pad(held, [(0, size - rows.size), (0, 0)])
    train = np.pad(rows.observed & ~held, [(0, size - rows.size), (0, 0)], constant_values=True)
    return [(train, test)], f"{test.sum()} held-out entries"
