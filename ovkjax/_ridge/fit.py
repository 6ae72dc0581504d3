"""Fitting."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from jax import Array, lax

from .._base.padding import resized
from .._base.programs import is_eager, program
from .._data.dataset import Dataset
from .._kernels.custom import shaped
from .._kernels.operator import Kernel
from .._solvers import limits
from .._solvers.options import Solver
from .._solvers.precondition.neighbors import wanted
from ..losses import Loss
from .arguments import Settings, read_lam, read_settings, shift_of, total_weight, warn_if_failed
from .model import Model
from .newton import NewtonFit
from .padding import padded
from .problem import Problem
from .warm import check_start, coefficients, guess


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
        lam: λ, a scalar or one per task. scikit-learn's `alpha` is nλ.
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
    model = fit_checked(kernel, data, read_lam(lam, data), settings, start=start)
    warn_if_failed(model.info, settings)
    return model


def fit_checked(
    kernel: Kernel,
    data: Dataset,
    lam: Array,
    settings: Settings,
    local: bool = False,
    start: Model | None = None,
) -> Model:
    """A traced fit is prepared for a short kernel only if `local`, since that takes memory."""
    rows = padded(kernel, data, settings, lam, uniform=not lam.ndim)
    if start is not None and start._center_weights is None and not start._apart:
        start = start._padded(len(rows.X))  # so that it, too, rarely compiles
    large = len(rows.X) >= limits.NEIGHBOR_ROWS and settings.options.method in ("auto", "cg")
    eager = is_eager(kernel, data, lam, settings)
    if not (large and settings.loss == "squared" and (eager or local)):
        return _fit(kernel, rows, lam, settings, start)._without_padding(data, rows)
    problem, short = _pose(kernel, rows, lam, settings)
    if eager and not short:
        problem = problem._replace(route=replace(problem.route, neighbors=0))
    return _finish(problem, kernel, rows, lam, start)._without_padding(data, rows)


@program
def _fit(
    kernel: Kernel, data: Dataset, lam: Array, settings: Settings, start: Model | None = None
) -> Model:
    return prepare(kernel, data, total_weight(kernel, data), lam[None], settings, start)[0](lam)


@program
def _pose(kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> tuple[Problem, Any]:
    """The problem, and whether its low-rank preconditioner leaves too much."""
    shift = shift_of(total_weight(kernel, data), lam)
    problem = settings.pose(settings.gram(kernel, data), data._weights, shift, local=True)
    if not problem.route.neighbors:
        return problem, False
    low: Any = problem.factor.inverse(lax.stop_gradient(problem.system(shift)))
    return problem, wanted(low)


@program
def _finish(
    problem: Problem, kernel: Kernel, data: Dataset, lam: Array, start: Model | None
) -> Model:
    shift, first = shift_of(total_weight(kernel, data), lam), guess(start, problem, data)
    return Model._of(kernel, data, lam, problem.solve(data.Y, shift, first))


def prepare(
    kernel: Kernel,
    data: Dataset,
    n: Array,
    lams: Array,
    settings: Settings,
    start: Model | None = None,
) -> tuple[Callable[[Array], Model], int]:
    """A function from any λ in `lams` to the fit at the shift nλ, and how many to take at once."""
    gram, count = settings.gram(kernel, data), len(lams)
    if settings.loss != "squared":
        first = None
        if start is not None and start._center_weights is None:
            first = (
                coefficients(start, data),
                resized(start.intercept.astype(n.dtype), data.num_tasks),
            )
        solve: Any = partial(NewtonFit(gram, data._weights, data.Y, settings).fit, guess=first)
        batch = 1
    else:
        grid = {"purpose": "ranking", "columns": count * data.num_tasks} if count > 1 else {}
        least = shift_of(n, lams.min(0))
        problem = settings.pose(gram, data._weights, least, solves=count, **grid)
        problem = problem.with_basis(data.Y, n * lams)
        solve, batch = (
            partial(problem.solve, data.Y, start=guess(start, problem, data)),
            problem.route.batch,
        )
    return lambda lam: Model._of(kernel, data, lam, solve(shift_of(n, lam)), settings.loss), batch
