"""Scalars that judge a kernel's parameters and λ, for `tune` or a loop of your own.

All are differentiable in every array, at repeated eigenvalues too. If the solve behind one
fails, its value is NaN, and an eager call warns.
"""

import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ._base import checks
from ._base.programs import program
from ._data.dataset import Dataset
from ._data.splits import read_splits
from ._evidence.bound import Bound
from ._evidence.exact import Evidence
from ._evidence.probes import ProbedEvidence
from ._kernels.custom import shaped
from ._kernels.operator import Kernel
from ._loss import Loss
from ._ridge.arguments import (
    Settings,
    guarded,
    localized,
    read_amplitude,
    read_noise,
    read_settings,
    warn_if_failed,
)
from ._ridge.criterion import Case, Criterion
from ._solvers.exact.inverse import noise_of
from ._solvers.options import Solver
from ._solvers.route import SolveInfo
from ._validation.scores import Holdout, LeaveOneOut

__all__ = ["evidence", "holdout", "log_likelihood", "loo"]


def evidence(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    key: Array | None = None,
    probes: int = 16,
) -> Float[Array, ""]:
    """½[log(yᵀHy/N) + (log det H⁻¹)/N], with H = (G + nλ/w)⁻¹ on the N observed entries.

    Up to a constant it is minus the log marginal likelihood per entry, at the best amplitude, so
    its minimiser does not depend on Y's units. With an intercept it is the restricted likelihood.
    Weights are precisions here: a row of weight 2 is one row with half the noise variance, and a
    row of weight 0 is absent.

    Args:
        kernel, data, lam, intercept: as in `fit`.
        solver: by default the value is exact, takes a direct solve, and has second derivatives.
            `CG()` gives unbiased estimates of the value and of its gradient, at any size and in
            the memory of a fit. They are separate estimates, so give them to no line search.
            `Nystrom(centers)` gives an upper bound, at a cost linear in n.
        key: seeds the probes, the preconditioner and Nyström's centers.
        probes: how many random vectors `CG` solves beside y. The variance falls as one over this,
            and with the preconditioner's rank.

    Example:
        >>> data = ovk.dataset(np.arange(9.0), np.sin(np.arange(9.0)))
        >>> kernel = ovk.Separable(ovk.RBF(2.0), ovk.OutputKernel.identity(1))
        >>> bool(jax.grad(lambda lam: ovk.objectives.evidence(kernel, data, lam))(1e-2) > 0)
        True
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, "squared", key)
    return _value(_evidence(settings, probes), kernel, data, lam, settings)


def log_likelihood(
    kernel: Kernel,
    data: Dataset,
    lam: Any,
    amplitude: Any = 1.0,
    *,
    solver: Solver | None = None,
    intercept: bool | Literal["shared"] = False,
    key: Array | None = None,
    probes: int = 16,
) -> Float[Array, ""]:
    """log p(y) = -½[yᵀHy/σ² + log det H⁻¹ + N log(2πσ²)], for samplers and for comparing models.

    It is the density of the N observed entries, if f has the prior σ²K and the noise the variance
    σ²nλ/w. Unlike the other objectives it is to be maximised. An intercept is integrated out under
    a flat prior of density one, so compare only models that have the same intercept.

    Args:
        kernel, data, lam, intercept: as in `fit`.
        amplitude: σ².
        solver, key, probes: as in `evidence`. `Nystrom` gives a lower bound. `CG` gives an
            estimate, which no sampler should take for the density.

    Example:
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
        >>> value = ovk.objectives.log_likelihood(kernel, ovk.dataset([0.0], [0.0]), lam=1.0)
        >>> print(f"{value:.4f} {-np.log(4 * np.pi) / 2:.4f}")
        -1.2655 -1.2655
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, "squared", key)
    criterion = _evidence(settings, probes)._replace(amplitude=read_amplitude(amplitude, data))
    return _value(_Likelihood(criterion), kernel, data, lam, settings)


def _evidence(settings: Settings, probes: Any) -> Criterion:
    criteria = {"cg": ProbedEvidence(checks.count(probes, "probes")), "nystrom": Bound()}
    return criteria.get(settings.options.method, Evidence())


class _Likelihood(Criterion):
    evidence: Criterion  # at a given amplitude

    def __call__(self, case: Case) -> tuple[Array, SolveInfo]:
        case = case.plain
        value, info = self.evidence(case)
        count = noise_of(self.system(case))[0]
        return -count * (value + math.log(2 * math.pi) / 2), info


def loo(
    kernel: Kernel, data: Dataset, lam: Any, *, intercept: bool | Literal["shared"] = False
) -> Float[Array, ""]:
    """The weighted mean squared error of leaving out one row at a time, as in `sweep`.

    It takes a direct solve. The gradient costs a few more factorisations, or n solves if it is in
    the weights. It has second derivatives too.
    """
    kernel = shaped(kernel, data)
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
    loss: Literal["squared", "hinge", "logistic"] | Loss = "squared",
    key: Array | None = None,
) -> Float[Array, ""]:
    """The weighted mean loss on held-out entries, as in `sweep`. It runs matrix-free at any n.

    `cv` is a number of folds or a list of splits. One hold-out set is `[(train, test)]`.
    """
    kernel = shaped(kernel, data)
    settings = read_settings(kernel, data, solver, intercept, loss, key)
    return _value(Holdout(read_splits(cv, data)), kernel, data, lam, settings)


def _value(
    criterion: Criterion, kernel: Kernel, data: Dataset, lam: Any, settings: Settings
) -> Array:
    lam, settings = read_noise(lam, data, settings)
    lam = guarded(lam, kernel, data)
    data, settings, _ = localized(kernel, data, settings)
    value, info = _evaluate(criterion, Case(kernel, data, lam, settings))
    warn_if_failed(info, settings)
    if not checks.is_traced(value, info) and info.converged and not np.isfinite(value):
        raise ValueError(
            "The objective is not defined: nothing held out can be scored, or Y is zero once any "
            "intercept is taken out."
        )
    return value


@program
def _evaluate(criterion: Criterion, case: Case) -> Any:
    value, info = criterion(case)
    return value * jnp.where(info.converged, 1, jnp.nan).astype(value.dtype), info
