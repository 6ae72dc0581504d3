"""A preconditioner in feature space, from the eigenpairs of B and of the features' moments.

If all tasks have the same second moment S, the system is I + S ⊗ B, and this inverts it exactly.
It is FALKON's preconditioner (Rudi, Carratino and Rosasco, 2017), with B beside it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.linalg import epsilon, mm
from ..._kernels.task_matrix import Basis
from ..feature_system import FeatureSystem
from ..route import Route
from ..system import Factor, Inverse
from .woodbury import Eigen

# Up to this many features, decomposing every task's moment costs less than the steps that it saves.
_FEW_FEATURES = 128


class FeatureEigen(Factor):
    """A preconditioner that is exact for complete outputs, and for independent tasks.

    Other tasks keep their coupling and share their mean second moment. Where the data outweigh the
    coupling, at small λ, each keeps its own moment and only its diagonal entry of A instead.
    """

    eigen: Eigen
    each: Eigen | None

    @classmethod
    def of(cls, system: FeatureSystem, route: Route, key: Any) -> "FeatureEigen":
        second = system.moments.second(system.intercept.per_task)
        if system.output.is_diagonal or len(second) == 1:
            return cls(Eigen(*lapack.psd_eigh(second)), None)
        each = Eigen(*lapack.psd_eigh(second)) if second.shape[1] <= _FEW_FEATURES else None
        return cls(Eigen(*lapack.psd_eigh(second.mean(0, keepdims=True))), each)

    def inverse(self, system: FeatureSystem) -> Inverse:
        pooled = _Filter(self.eigen, 1 / (1 + system.b[:, None] * self.eigen.values))
        if self.each is None or system.basis.vectors is None:
            return pooled
        b = jnp.maximum(system.b, epsilon(system.b) * jnp.max(system.b))
        a = mm(system.basis.vectors**2, 1 / b)
        own = _Filter(self.each, 1 / (a[:, None] + self.each.values))
        apart = 2 * self.eigen.values.mean() > a.mean()
        return _Either(pooled, own, system.basis, lax.rsqrt(b), apart)


class _Filter(Inverse):
    eigen: Eigen
    gains: Float[Array, "m p"]

    def __call__(self, r: Array) -> Array:
        return self.eigen.filter(self.gains, r)


class _Either(Inverse):
    pooled: _Filter
    own: _Filter
    basis: Basis
    unit: Float[Array, " m"]
    apart: Bool[Array, ""]

    def __call__(self, r: Array) -> Array:
        own = self.basis.into(self.own(self.basis.back(r * self.unit[None]))) * self.unit[None]
        return jnp.where(self.apart, own, self.pooled(r))
