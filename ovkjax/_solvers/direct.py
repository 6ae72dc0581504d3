"""The direct solver, and its choice of factorisation."""

import math
from typing import Any

from jax import Array, lax

from .._base.devices import total_memory
from .exact.dense import DenseGram, dense_size
from .exact.eigen import Spectrum
from .exact.thin import ThinSpectrum, thin_shape
from .feature_system import PrimalSystem
from .plan import Plan, Solver, itemsize_of, too_large
from .precondition.features import FeatureCholesky
from .system import DualSystem, System


class Direct(Solver):
    """An exact factorisation.

    For a separable kernel with complete outputs, or few missing, it is the eigendecomposition of
    K, which every λ shares. Otherwise it is a Cholesky factorisation on the observed entries.
    """

    @property
    def _memory(self) -> int:
        return total_memory() // 8

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        if refusal := refusal_of(system):
            raise ValueError(refusal)
        system, rule = lax.stop_gradient(system), self._rule(itemsize_of(system))
        if isinstance(system, PrimalSystem):
            return Plan(FeatureCholesky(), rule)
        assert isinstance(system, DualSystem)
        return Plan(Spectrum.of(system) if is_kronecker(system) else DenseGram.of(system), rule)


class Exact(Direct):
    """For leave-one-out and the evidence, which need the inverse on entries even of a kernel with
    few features. They take its thin form where that costs less."""

    def _plan(self, system: System, key: Array | None, solves: int = 1) -> Plan:
        assert isinstance(system, DualSystem)
        shape, itemsize = thin_shape(system), itemsize_of(system)
        if shape is None or 2 * shape[0] * shape[1] ** 2 > order_of(system) ** 3:
            return super()._plan(system, key)
        if too_large(shape[1], 5 * math.prod(shape), itemsize, eigen=True):
            return super()._plan(system, key)
        return Plan(ThinSpectrum.of(lax.stop_gradient(system)), self._rule(itemsize))


def missing_entries(system: DualSystem) -> float:
    weights = system.precision.weights
    if weights.entries is None:
        return 0
    return math.inf if weights.counts is None else weights.counts.missing


def is_kronecker(system: Any) -> bool:
    """Whether the eigendecomposition is the cheaper exact route."""
    if not isinstance(system, DualSystem) or system.gram.kronecker is None:
        return False
    return 3 * missing_entries(system) <= dense_size(system.precision)


def order_of(system: Any) -> int:
    """The side of the matrix that a direct solve factors."""
    if isinstance(system, PrimalSystem):
        return len(system.moments.mean) * len(system.mass)
    if is_kronecker(system):
        return len(system.precision.weights.rows)
    return dense_size(system.precision)


def refusal_of(system: Any) -> str | None:
    order, eigen = order_of(system), is_kronecker(system)
    extra = 3 * int(missing_entries(system)) * order * system.gram.tasks.count if eigen else 0
    reason = too_large(order, extra, itemsize_of(system), eigen)
    return reason and (
        f"A direct solve {reason}. Use solver=ovk.CG(). Leave-one-out and the evidence have no "
        "such route: validate on folds or a hold-out set instead."
    )
