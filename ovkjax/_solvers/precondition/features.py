"""Inverses of the system in feature space: a preconditioner, and the exact one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.linalg import epsilon, mm
from ..._kernels.task_matrix import Basis
from ..cg import Inverse
from ..exact.inverse import Factor
from ..feature_system import OutputRoot, PrimalSystem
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
    def of(cls, system: PrimalSystem) -> "FeatureEigen":
        second = system.moments.second(system.intercept)
        if system.output.is_diagonal or len(second) == 1:
            return cls(Eigen(*lapack.psd_eigh(second)), None)
        each = Eigen(*lapack.psd_eigh(second)) if second.shape[1] <= _FEW_FEATURES else None
        return cls(Eigen(*lapack.psd_eigh(second.mean(0, keepdims=True))), each)

    def inverse(self, system: PrimalSystem, root: OutputRoot) -> Inverse:
        pooled = _Filter(self.eigen, 1 / (1 + root.b[:, None] * self.eigen.values))
        if self.each is None or root.basis.vectors is None:
            return pooled
        b = jnp.maximum(root.b, epsilon(root.b) * jnp.max(root.b))
        a = mm(root.basis.vectors**2, 1 / b)
        own = _Filter(self.each, 1 / (a[:, None] + self.each.values))
        apart = 2 * self.eigen.values.mean() > a.mean()
        return _Either(pooled, own, root.basis, lax.rsqrt(b), apart)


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


class FeatureCholesky(Factor):
    """The exact inverse, from the whole of M."""

    def footprint(self, system: PrimalSystem) -> int:
        return 4 * (len(system.moments.mean) * len(system.mass)) ** 2

    def inverse(self, system: PrimalSystem, root: OutputRoot) -> Inverse:
        shape = len(system.moments.mean), len(system.mass)

        def column(e: Array) -> Any:
            return e + root.lower(system.product(root.lift(e.reshape(shape)))).ravel()

        identity = jnp.eye(shape[0] * shape[1], dtype=root.b.dtype)
        return _Cholesky(lapack.cholesky(jax.vmap(column)(identity)))


class _Cholesky(Inverse):
    factor: Float[Array, "e e"]

    def __call__(self, r: Array) -> Array:
        return lapack.cho_solve(self.factor, r.ravel()).reshape(r.shape)
