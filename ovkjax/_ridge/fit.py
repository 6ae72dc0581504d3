"""Fitting."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
from jax import Array

from .._data import Dataset
from .._gram.build import build, check_pair
from .._kernels.operator import Kernel
from .._solvers.choice import Solver
from .arguments import Settings, read_lam, read_settings, shift_of, total_weight, warn_if_failed
from .classifier import Classifier
from .model import Model
from .problem import Solution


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

    It works under `jit`, `vmap` and both modes of differentiation. Under `vmap` over `lam`, K is
    factored once. A solve that misses its tolerance sets `info.converged` false, and warns if the
    call is eager. A derivative whose solve fails is NaN.

    Args:
        kernel: an operator-valued kernel, such as `Separable`.
        data: from `dataset`.
        lam: λ, a scalar or one per task. scikit-learn's `alpha` is nλ.
        solver: `CG(...)` or `Direct()`. The default picks by shape.
        intercept: True for an unpenalised constant per task, or "shared" for one in all.
        loss: "hinge", max(0, 1 - yf), or "logistic", log(1 + exp(-yf)), replaces the squared
            error. Both need labels of ±1, and have first derivatives only.
        key: seeds the preconditioner. Without it the call is deterministic.

    Example:
        >>> X = np.linspace(0, 3, 30)
        >>> data = ovk.dataset(X, np.c_[np.sin(X), np.cos(X)])
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> print(np.round(ovk.fit(kernel, data, lam=1e-4).predict([1.0]), 2))
        [[0.84 0.54]]
    """
    check_pair(kernel, data)
    settings = read_settings(data, solver, intercept, loss, key)
    model = fit_checked(kernel, data, read_lam(lam, data), settings)
    warn_if_failed(model.info, settings)
    return model


@jax.jit
def fit_checked(kernel: Kernel, data: Dataset, lam: Array, settings: Settings) -> Model:
    shift = shift_of(total_weight(kernel, data), lam)
    solve, _ = prepare(kernel, data, shift, settings)
    return Model._of(kernel, data, lam, solve(shift), settings.loss)


def prepare(
    kernel: Kernel, data: Dataset, shift: Array, settings: Settings, solves: int = 1
) -> tuple[Callable[[Array], Solution], int]:
    """A function from the shift nλ to the solution, and how many shifts it can take at once."""
    gram = build(kernel, data.X, data._tasks, settings.solver._memory)
    if settings.loss != "squared":
        return Classifier(gram, data._weights, data.Y, settings).solve, 1
    problem = settings.pose(gram, data._weights, shift, solves=solves)
    return partial(problem.solve, data.Y), problem.batch_size(shift)
