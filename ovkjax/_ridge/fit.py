"""Fitting."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from jax import Array, lax

from .._base import devices
from .._base.programs import is_eager, program, tiny
from .._data.dataset import Dataset
from .._kernels.custom import shaped
from .._kernels.operator import Kernel
from .._loss import Loss
from .._solvers import plans
from .._solvers.options import CG, Solver
from .._solvers.precondition.neighbors import wanted
from .._solvers.route import Route
from .._solvers.sizes import Sizes
from .arguments import (
    Settings,
    guarded,
    read_noise,
    read_settings,
    warn_if_failed,
)
from .job import run_job
from .model import Model
from .newton import NewtonFit
from .noise import uncorrelated
from .padding import padded, sizes_of
from .problem import Problem, Solution
from .warm import check_start, guess, guess_for_newton


def fit(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] | Loss = "squared",
    key: Array | None = None,
    start: Model | None = None,
) -> Model:
    """Minimise (1/n) Σᵢ wᵢ‖f(xᵢ) - yᵢ‖² + λ‖f‖² over the observed entries, where n = Σᵢ wᵢ.

    It works under `jit`, `vmap` and both modes of differentiation. Under `vmap` over many `lam`, K
    is factored once. A solve that misses its tolerance sets `info.converged` false, and warns if
    the call is eager. A derivative whose solve fails is NaN.

    Args:
        kernel: an operator-valued kernel, such as `Separable`.
        data: from `dataset`.
        lam: λ, a scalar or one per task. scikit-learn's `alpha` is nλ. A positive definite matrix,
            (m, m), is for noise that is correlated across a row's outputs: row i's has a
            covariance in proportion to λ/wᵢ. See `Model.impute` too.
        solver: `CG(...)`, `Direct()` or `Nystrom(centers)`. The default picks one of the first two
            by shape.
        intercept: True for an unpenalised constant per task, or "shared" for one in all.
        loss: "hinge", max(0, 1 - yf), or "logistic", log(1 + exp(-yf)), replaces the squared
            error. Both need labels of ±1. `ovk.losses` has more. All have first derivatives only.
        key: seeds the preconditioner and Nyström's centers. Without it the call is deterministic.
        start: a model whose rows are the first rows of `data`, as a first guess. Its kernel and λ
            may differ, and tasks may be added after its own. It saves passes of an iterative solve
            and steps of Newton's method, and changes no result beyond the tolerance.

    Example:
        >>> X = np.linspace(0, 3, 30)
        >>> data = ovk.dataset(X, np.c_[np.sin(X), np.cos(X)])
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> print(np.round(ovk.fit(kernel, data, lam=1e-4).predict([1.0]), 2))
        [[0.84 0.54]]
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    if start is not None:
        check_start(start, data)
        start = start._local
    lam, settings = read_noise(lam, data, settings)
    lam = guarded(lam, kernel, data)
    model = run_job(_fit_from, kernel, data, settings, lam, start)
    warn_if_failed(model.info, settings)
    return model


def _fit_from(
    kernel: Kernel, data: Dataset, settings: Settings, lam: Array, start: Model | None
) -> Model:
    return fit_checked(kernel, data, lam, settings, start=start)


def fit_checked(
    kernel: Kernel,
    data: Dataset,
    lam: Array,
    settings: Settings,
    local: bool = False,
    start: Model | None = None,
) -> Model:
    """A traced fit is prepared for a short kernel only if `local`, since that takes memory."""
    if lam.ndim == 2:
        plain = uncorrelated(kernel, data, lam, settings.intercept)
        return plain.restored(fit_checked(*plain[:3], settings, local, plain.start(start)))
    rows = padded(kernel, data, settings, uniform=not lam.ndim)
    if start is not None:
        start = start._padded(len(rows.X))  # so that it, too, rarely compiles
    eager = is_eager(kernel, data, lam, settings)
    if not (
        (eager or local) and settings.loss._is_squared and _may_be_short(kernel, rows, settings)
    ):
        return _fit(kernel, rows, lam, settings, start)._without_padding(data, rows)
    if eager and (tried := _briefly(kernel, rows, lam, settings, start)):
        if tried.info.converged:
            return tried
        start = tried
    problem, short = _pose(kernel, rows, lam, settings)
    if eager and not short:
        problem = problem._replace(route=problem.route.changing(neighbors=0))
    return _finish(problem, kernel, rows, lam, start)._without_padding(data, rows)


def _briefly(
    kernel: Kernel, data: Dataset, lam: Array, settings: Settings, start: Model | None
) -> Model | None:
    options = settings.options
    if not (
        passes := plans.trial_passes(
            sizes_of(kernel, data, settings), options, devices.current(data)
        )
    ):
        return None
    solver = CG(options.tol, passes, options.memory)
    return _fit(kernel, data, lam, settings._replace(solver=solver), start)


def _may_be_short(kernel: Kernel, data: Dataset, settings: Settings) -> bool:
    def sizes() -> Sizes:
        return sizes_of(kernel, data, settings)

    return plans.has_neighbors(len(data.X), sizes, settings.options, devices.current(data))


@tiny
def _fit(
    kernel: Kernel, data: Dataset, lam: Array, settings: Settings, start: Model | None = None
) -> Model:
    model_at, _ = prepare(kernel, data, data.weights.sum(), lam[None], settings, start)
    return model_at(lam)


@program
def _pose(kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> tuple[Problem, Any]:
    """The problem, and whether its low-rank preconditioner leaves too much."""
    shift = data._shift(lam)
    problem = settings.pose(settings.gram(kernel, data), data._weights, shift, local=True)
    if not problem.route.method.neighbors:
        return problem, True
    low: Any = problem.factor.inverse(lax.stop_gradient(problem.system(shift)))
    return problem, wanted(low)


@program
def _finish(
    problem: Problem, kernel: Kernel, data: Dataset, lam: Array, start: Model | None
) -> Model:
    solution = problem.solve(data.Y, data._shift(lam), guess(start, problem, data))
    return Model._of(kernel, data, lam, solution)


def prepare(
    kernel: Kernel,
    data: Dataset,
    n: Array,
    lams: Array,
    settings: Settings,
    start: Model | None = None,
) -> tuple[Callable[[Array], Model], Route | None]:
    """A function from any λ in `lams` to the fit at the shift nλ, and the squared loss's route."""
    gram, count = settings.gram(kernel, data), len(lams)
    solve: Callable[[Array], Solution]
    if settings.loss._is_squared:
        grid = {"purpose": "ranking", "columns": count * data.num_tasks} if count > 1 else {}
        problem = settings.pose(gram, data._weights, n * lams.min(0), solves=count, **grid)
        problem = problem.with_basis(data.Y, n * lams)
        solve = partial(problem.solve, data.Y, start=guess(start, problem, data))
        route = problem.route
    else:
        newton = NewtonFit(gram, data._weights, data.Y, settings)
        solve, route = partial(newton.fit, guess=guess_for_newton(start, data)), None
    return lambda lam: Model._of(kernel, data, lam, solve(n * lam), settings.loss._name), route
