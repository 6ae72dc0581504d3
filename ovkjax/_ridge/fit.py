"""Fitting."""

from functools import partial
from typing import Any, Literal

import jax
from jax import Array

from .._data import Dataset
from .._gram.build import build, check_pair
from .._kernels.operator import Kernel
from .._solvers.choice import Solver, read_solver
from .._solvers.system import Intercept
from .arguments import read_intercept, read_lam, shift_of, total_weight, warn_if_failed
from .model import Model
from .problem import Problem


def fit(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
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
        key: seeds the preconditioner. Without it the call is deterministic.

    Example:
        >>> X = np.linspace(0, 3, 30)
        >>> data = ovk.dataset(X, np.c_[np.sin(X), np.cos(X)])
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(2))
        >>> print(np.round(ovk.fit(kernel, data, lam=1e-4).predict([1.0]), 2))
        [[0.84 0.54]]
    """
    check_pair(kernel, data)
    solver = read_solver(solver)
    model = fit_checked(kernel, data, read_lam(lam, data), solver, read_intercept(intercept), key)
    warn_if_failed(model.info, solver)
    return model


@partial(jax.jit, static_argnames="intercept")
def fit_checked(
    kernel: Kernel,
    data: Dataset,
    lam: Array,
    solver: Solver,
    intercept: Intercept,
    key: Array | None,
) -> Model:
    shift = shift_of(total_weight(kernel, data), lam)
    gram = build(kernel, data.X, data._tasks, solver._memory)
    problem = Problem.pose(gram, data._weights, shift, intercept, solver, key)
    return Model._of(kernel, data, lam, problem.solve(data.Y, shift))
