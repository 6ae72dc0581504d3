"""The last step of `OVKRidgeCV`: λ by validation on all the rows, and the fit at that λ."""

import copy
import warnings
from typing import NamedTuple

import numpy as np

from .._base.checks import ConvergenceWarning, warn
from .._data.dataset import Dataset
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._learning.output import learn_output_kernel
from .._ridge.model import Model
from .family import NOISE_RANGE, OFF, Family, Params
from .routes import Route, route_for
from .rows import Rows
from .trials import Pairs

# The most grids to try, when the best λ keeps falling at an edge.
_GRIDS = 4
# An independent task chooses its own λ if validation scores this many of its entries.
_OWN_LAM = 20
# The shares of the validated error that a new coupling must gain, and another lengthscale.
_LEAST_GAIN, _STRETCH_GAIN = 0.01, 0.05
# The most times that all lengthscales are doubled or halved.
_DOUBLINGS = 3


class Final(NamedTuple):
    """`model` predicts Y divided by `scales`.

    If a coupling was learned from all rows, `relearned` has whether it won, and its relative error.
    """

    model: Model
    scales: np.ndarray
    params: Params
    route: Route
    relearned: tuple[bool, float] | None


class _Posed(NamedTuple):
    kernel: Kernel
    data: Dataset
    lam: float
    scales: np.ndarray


class _Validated(NamedTuple):
    error: float
    noises: np.ndarray
    params: Params


def finish(
    family: Family, params: Params, rows: Rows, splits: Pairs | None, varies: np.ndarray
) -> Final:
    """Fit tuned parameters at the best λ, and check what else the size allows.

    The family knows only the tasks in `varies`. The others are constant.
    """
    route = route_for(rows, splits, family, linear=params["curve"] == OFF)
    problem = _Problem(family, params, rows, varies, route)
    best, relearned = problem.validate(params), None
    if route.is_cheap:
        best = _stretched(problem, best)
    elif route.can_relearn and varies.sum() > 1:
        # A tuning sample with gaps has few rows, often too few to show how many outputs relate.
        coupled = problem.relearned(best)
        other = coupled.validate(params)
        wins = other.error < (1 - _LEAST_GAIN) * best.error
        relearned = wins, other.error / best.error
        problem, best = (coupled, other) if wins else (problem, best)
    if np.isnan(best.error):
        warn("No solve converged in validation, so λ is a guess.", ConvergenceWarning)
    kernel, data, lam, scales = problem.pose(best.params, best.noises)
    return Final(route.fit(kernel, data, lam), scales, best.params, route, relearned)


def _stretched(problem: "_Problem", first: _Validated) -> _Validated:
    """The evidence can misjudge the lengthscales of data that are far from Gaussian."""
    best = first
    for step in (np.log(2), -np.log(2)):
        for _ in range(_DOUBLINGS):
            other = problem.validate(best.params | {"length": best.params["length"] + step})
            if not other.error < (1 - _STRETCH_GAIN) * best.error:
                break
            best = other
        if best is not first:
            break
    return best


class _Problem:
    """The fit as a function of the input kernel's parameters and each task's noise, nλ."""

    def __init__(
        self, family: Family, params: Params, rows: Rows, varies: np.ndarray, route: Route
    ) -> None:
        self.family, self.rows, self.route = family, rows, route
        parts, m = family.output(params).parameters, rows.num_tasks
        self.factor = np.zeros((m, parts["factor"].shape[1]))
        self.diagonal, self.noises = np.ones(m), np.ones(m)
        self.factor[varies], self.diagonal[varies] = parts["factor"], parts["diagonal"]
        self.noises[varies] = family.noise(params)
        self.independent = params["mean"] == params["edges"] == OFF and not params["factor"].any()

    @property
    def signal(self) -> np.ndarray:
        """The diagonal of B."""
        return self.diagonal + np.sum(self.factor**2, 1)

    def pose(self, params: Params, noises: np.ndarray) -> _Posed:
        """`sweep` has one λ for all tasks, so each task is rescaled to the same noise."""
        rows, level = self.rows, np.exp(np.log(noises).mean())
        scales = np.sqrt(noises / level)
        data = rows._replace(Y=rows.Y / rows.spread(scales)).dataset(self.route.size)
        output = OutputKernel.from_factor(self.factor / scales[:, None], self.diagonal / scales**2)
        # Dropping the terms that are off speeds a large solve, and costs a small one a compilation.
        small = self.route.is_direct or self.route.can_relearn
        if not small and self.independent:
            output = OutputKernel.from_diagonal(self.diagonal / scales**2)
        kernel = self.family.kernel(params, output, scales)
        if not self.route.is_direct and params["curve"] == OFF:
            kernel = Separable(self.family.linear(params), output)
        return _Posed(kernel, data, level / rows.weights.sum(), scales)

    def validate(self, params: Params) -> _Validated:
        """Scale the noises by a grid of factors, and move on while the best is at an edge."""
        steps, noises, error = self.route.steps, self.noises, np.nan
        own = self.independent and not self.family.pooled
        least, most = np.outer(NOISE_RANGE, self.signal)
        for _ in range(_GRIDS):
            lift = np.maximum(least / (steps[0] * noises), 1)
            noises = noises * (lift if own else lift.max())
            kernel, data, lam, scales = self.pose(params, noises)
            errors = self.route.task_errors(kernel, data, lam * steps) * scales**2
            if np.isnan(errors).all():
                noises = noises * steps[-1] / steps[0]
                continue
            index, error, falling = self._choose(errors, own)
            noises = noises * steps[index]
            room = np.where(index == 0, (lift if own else lift.max()) == 1, noises < most)
            if not (falling & room).any():
                break
        return _Validated(error, noises, params)

    def relearned(self, best: _Validated) -> "_Problem":
        """The same problem with B learned under the trace penalty, without the held-out entries."""
        ((train, _),) = self.route.cv
        rows, m = self.rows.only(train[: self.rows.size]), self.rows.num_tasks
        kernel = Separable(self.family.input(best.params), OutputKernel.identity(m))
        # The sample's noise levels are as uncertain as its B, so the tasks share their median.
        # A learned B wants about twice the λ of independent tasks.
        noise = 2 * np.median(best.noises / self.signal)
        options = {"solver": self.route.solver, "intercept": self.route.intercept}
        with warnings.catch_warnings():
            # However far the learning got, validation judges the B that it reached.
            warnings.filterwarnings("ignore", category=ConvergenceWarning)
            learned = learn_output_kernel(
                kernel,
                rows.dataset(self.route.size),
                noise / rows.weights.sum(),
                tol=1e-2,
                max_steps=30,
                progress=False,
                **options,
            )
        values, vectors = np.linalg.eigh(np.nan_to_num(learned.kernel.output.matrix))
        other = copy.copy(self)
        other.factor = vectors * np.sqrt(np.maximum(values, 0))
        other.diagonal, other.noises, other.independent = np.full(m, 1e-6), np.full(m, noise), False
        return other

    def _choose(self, errors: np.ndarray, own: bool) -> tuple[np.ndarray, float, np.ndarray]:
        """Each task's place in the grid, the mean error there, and if it falls beyond the edge."""
        rows, tasks = self.rows, np.arange(self.rows.num_tasks)
        scored = ~np.isnan(errors).all(0)
        shares = rows.total(rows.weights[:, None]) * scored
        errors = np.where(scored, errors, 0)
        overall = errors @ shares / shares.sum()
        counts = self.route.scored(rows)
        own_curve = own & scored & (counts >= _OWN_LAM)
        curves = np.where(own_curve, errors, overall[:, None])
        # The grid's centre is the evidence's choice. Another pays Akaike's price for a parameter.
        curves[len(curves) // 2] /= 1 + 2 / np.where(own_curve, counts, max(counts.sum(), 1))
        index = np.argmin(np.where(np.isnan(curves), np.inf, curves), 0)
        inner = np.clip(index, 1, len(errors) - 2)
        falling = curves[index, tasks] < 0.999 * curves[inner, tasks]
        return index, float(errors[index, tasks] @ shares / shares.sum()), falling
