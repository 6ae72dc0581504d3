"""Scalars to minimise over a kernel's parameters and λ, for `tune` or a loop of your own.

All are differentiable in every array, at repeated eigenvalues too. If the solve behind one
fails, its value is NaN, and an eager call warns.
"""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ._base import checks
from ._base.programs import program
from ._data.dataset import Dataset
from ._data.splits import read_splits
from ._inference.criteria import Criterion, Evidence, Holdout, LeaveOneOut
from ._kernels.operator import Kernel
from ._ridge.arguments import Settings, read_lam, read_settings, warn_if_failed
from ._solvers.options import Solver

__all__ = ["evidence", "holdout", "loo"]


def evidence(
    kernel: Kernel, data: Dataset, lam: Any, *, intercept: bool | Literal["shared"] = False
) -> Float[Array, ""]:
    """½[log(yᵀHy/N) + (log det H⁻¹)/N], with H = (G + nλ/w)⁻¹ on the N observed entries.

    Up to a constant it is minus the log marginal likelihood per entry, at the best amplitude, so
    its minimiser does not depend on Y's units. With an intercept it is the restricted likelihood.
    Weights are precisions here: a row of weight 2 is one row with half the noise variance, and a
    row of weight 0 is absent. It takes a direct solve, and has first derivatives only.

    Example:
        >>> data = ovk.dataset(np.arange(9.0), np.sin(np.arange(9.0)))
        >>> kernel = ovk.Separable(ovk.RBF(2.0), ovk.OutputKernel.identity(1))
        >>> bool(jax.grad(lambda lam: ovk.objectives.evidence(kernel, data, lam))(1e-2) > 0)
        True
    """
    return _value(
        Evidence(), kernel, data, lam, read_settings(kernel, data, None, intercept, "squared", None)
    )


def loo(
    kernel: Kernel, data: Dataset, lam: Any, *, intercept: bool | Literal["shared"] = False
) -> Float[Array, ""]:
    """The weighted mean squared error of leaving out one row at a time, as in `sweep`.

    It takes a direct solve, and has first derivatives only, which cost n more solves.
    """
    settings = read_settings(kernel, data, None, intercept, "squared", None)
    return _value(LeaveOneOut(), kernel, data, lam, settings)


def holdout(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    cv: Any = 5,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    loss: Literal["squared", "hinge", "logistic"] = "squared",
    key: Array | None = None,
) -> Float[Array, ""]:
    """The weighted mean loss on held-out entries, as in `sweep`. It runs matrix-free at any n.

    `cv` is a number of folds or a list of splits. One hold-out set is `[(train, test)]`.
    """
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    return _value(Holdout(read_splits(cv, data)), kernel, data, lam, settings)


def _value(
    criterion: Criterion, kernel: Kernel, data: Dataset, lam: Any, settings: Settings
) -> Array:
    value, info = _evaluate(criterion, kernel, data, read_lam(lam, data), settings)
    warn_if_failed(info, settings)
    if not checks.is_traced(value, info) and info.converged and not np.isfinite(value):
        raise ValueError(
            "The objective is not defined: nothing held out can be scored, or Y is zero once any "
            "intercept is taken out."
        )
    return value


@program
def _evaluate(criterion: Criterion, *arguments: Any) -> Any:
    value, info = criterion(*arguments)
    return value * jnp.where(info.converged, 1, jnp.nan).astype(value.dtype), info
