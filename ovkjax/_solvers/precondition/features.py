"""A preconditioner in feature space, from the eigenpairs of B and of the features' moments.

If all tasks have the same second moment S, the system is I + S ⊗ B, and this inverts it exactly.
It is FALKON's preconditioner (Rudi, Carratino and Rosasco, 2017), with B beside it. A sum of
kernels is no Kronecker product, and neither is a Newton step, whose tasks weigh the rows
differently. Their normal equations are factored by Cholesky instead.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.linalg import epsilon, mm
from ..._kernels.task_matrix import Basis, Blocks
from ..exact.each import Turns
from ..exact.features import EachInverse
from ..feature_system import FeatureSystem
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
    def of(cls, system: FeatureSystem) -> Factor:
        second = system.moments.second(system.intercept.per_task)
        if system.output.is_diagonal or len(second) == 1:
            return cls(Eigen(*lapack.psd_eigh(second)), None)
        each = Eigen(*lapack.psd_eigh(second)) if second.shape[1] <= _FEW_FEATURES else None
        return cls(Eigen(*lapack.psd_eigh(second.mean(0, keepdims=True))), each)

    def inverse(self, system: FeatureSystem) -> Inverse:
        b, basis = system.spectra[0], system.basis.parts[0]
        pooled = _Filter(self.eigen, 1 / (1 + b[:, None] * self.eigen.values))
        if self.each is None or basis.vectors is None:
            return pooled
        b, a = _couplings(b, basis)
        own = _Filter(self.each, 1 / (a[:, None] + self.each.values))
        apart = 2 * self.eigen.values.mean() > a.mean()
        return _Either(pooled, _Turned(own, basis, lax.rsqrt(b)[None], 1), apart)


def _couplings(b: Float[Array, " m"], basis: Basis) -> tuple[Array, Array]:
    """B's eigenvalues, kept from zero, and the diagonal of A."""
    if basis.vectors is None:
        b = jnp.maximum(b, jnp.finfo(b.dtype).tiny ** 0.5)
        return b, 1 / b
    b = jnp.maximum(b, jnp.maximum(epsilon(b) * jnp.max(b), jnp.finfo(b.dtype).tiny ** 0.5))
    return b, mm(basis.vectors**2, 1 / b)


class _Filter(Inverse):
    eigen: Eigen
    gains: Float[Array, "m p"]

    def __call__(self, r: Array) -> Array:
        return self.eigen.filter(self.gains, r)


class _Either(Inverse):
    pooled: _Filter
    own: Inverse
    apart: Bool[Array, ""]

    def __call__(self, r: Array) -> Array:
        return jnp.where(self.apart, self.own(r), self.pooled(r))


class FeatureApart(Factor):
    """A Cholesky factor for each task, which keeps only its diagonal entry of each term's A."""

    turns: Turns

    def inverse(self, system: FeatureSystem) -> Inverse:
        blocks = system.basis
        b, a = map(blocks.spread, zip(*map(_couplings, system.spectra, blocks.parts), strict=True))
        each = EachInverse.of(system, 1 / a, self.turns, lifted=True)
        return _Turned(each, blocks, lax.rsqrt(b), lax.rsqrt(a))


class _Turned(Inverse):
    """Eᵀ·inner·E, where E scales by `before`, leaves the basis, and scales by `after`."""

    inner: Inverse
    basis: Basis | Blocks
    before: Any
    after: Any

    def __call__(self, r: Array) -> Array:
        solved = self.inner(self.after * self.basis.back(self.before * r))
        return self.before * self.basis.into(self.after * solved)
