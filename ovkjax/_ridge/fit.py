"""Fitting."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from jax import Array, lax

from .._base.programs import is_eager, program
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._solvers import limits
from .._solvers.options import Solver
from .._solvers.precondition.neighbors import wanted
from .arguments import Settings, read_lam, read_settings, shift_of, total_weight, warn_if_failed
from .classifier import Classifier
from .model import Model
from .padding import padded
from .problem import Problem


def fit(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] = "squared",
    key: Array | None = None,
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
            error. Both need labels of ±1, and have first derivatives only.
        key: seeds the preconditioner and Nyström's centers. Without it the call is deterministic.

    Example:
        >>> X = np.linspace(0, 3, 30)
        >>> data = ovk.dataset(X, np.c_[np.sin(X), np.cos(X)])
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> print(np.round(ovk.fit(kernel, data, lam=1e-4).predict([1.0]), 2))
        [[0.84 0.54]]
    """
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    model = fit_checked(kernel, data, read_lam(lam, data), settings)
    warn_if_failed(model.info, settings)
    return model


def fit_checked(
    kernel: Kernel, data: Dataset, lam: Array, settings: Settings, local: bool = False
) -> Model:
    """A traced fit is prepared for a short kernel only if `local`, since that takes memory."""
    rows = padded(kernel, data, settings, lam, uniform=not lam.ndim)
    large = len(rows.X) >= limits.NEIGHBOR_ROWS and settings.options.method in ("auto", "cg")
    eager = is_eager(kernel, data, lam, settings)
    if not (large and settings.loss == "squared" and (eager or local)):
        return _fit(kernel, rows, lam, settings)._without_padding(data, rows)
    problem, short = _pose(kernel, rows, lam, settings)
    if eager and not short:
        problem = problem._replace(route=replace(problem.route, neighbors=0))
    return _finish(problem, kernel, rows, lam)._without_padding(data, rows)


@program
def _fit(kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> Model:
    return prepare(kernel, data, total_weight(kernel, data), lam[None], settings)[0](lam)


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
def _finish(problem: Problem, kernel: Kernel, data: Dataset, lam: Array) -> Model:
    shift = shift_of(total_weight(kernel, data), lam)
    return Model._of(kernel, data, lam, problem.solve(data.Y, shift))


def prepare(
    kernel: Kernel, data: Dataset, n: Array, lams: Array, settings: Settings
) -> tuple[Callable[[Array], Model], int]:
    """A function from any λ in `lams` to the fit at the shift nλ, and how many to take at once."""
    gram, count = settings.gram(kernel, data), len(lams)
    if settings.loss != "squared":
        solve: Any = Classifier(gram, data._weights, data.Y, settings).fit
        batch = 1
    else:
        grid = {"purpose": "ranking", "columns": count * data.num_tasks} if count > 1 else {}
        least = shift_of(n, lams.min(0))
        problem = settings.pose(gram, data._weights, least, solves=count, **grid)
        problem = problem.with_basis(data.Y, n * lams)
        solve, batch = partial(problem.solve, data.Y), problem.route.batch
    return lambda lam: Model._of(kernel, data, lam, solve(shift_of(n, lam)), settings.loss), batch
