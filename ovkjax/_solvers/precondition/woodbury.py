"""Preconditioners from a low-rank factor F, which is found once and serves every λ.

With FᵀF in the place of the kernel matrix, Woodbury's identity inverts the system through a matrix
of F's rank (Díaz, Epperly, Frangella, Tropp and Webber, 2023, "Robust, randomized preconditioning
for kernel ridge regression"). What F leaves of the diagonal is added to the identity.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import lapack
from ..._base.devices import require_room
from ..._base.linalg import divide, einsum, epsilon, mm, transposed_product
from ..._base.pytree import Node, static
from ..._kernels.task_matrix import Basis, TaskMatrix
from ..system import DualSystem, Factor, Inverse
from .pivoted import LOWER_RANK, inner_products, pivoted_cholesky


class Eigen(Node):
    """Eigendecompositions of small matrices: one for all columns, or one for each."""

    values: Float[Array, "#m r"]
    vectors: Float[Array, "#m r r"]

    def filter(self, gains: Float[Array, "m r"], t: Float[Array, "r m"]) -> Float[Array, "r m"]:
        """Scale each column's components along its eigenvectors."""
        if len(self.vectors) == 1:
            return mm(self.vectors[0], gains.T * mm(self.vectors[0].T, t))
        return einsum("mab,mb->am", self.vectors, gains * einsum("mab,am->mb", self.vectors, t))


class Woodbury(Inverse):
    """For each column j, the inverse of (1 + bⱼ·rest)I + bⱼFⱼᵀFⱼ, where Fⱼ is F times `mask`."""

    factor: "LowRank"
    b: Float[Array, " m"]
    basis: Basis

    @property
    def floor(self) -> Float[Array, " m"]:
        return 1 + self.b * self.factor.rest

    @property
    def gains(self) -> Float[Array, "m r"]:
        return 1 / (self.floor[:, None] + self.b[:, None] * self.factor.eigen.values)

    def _core(self, t: Float[Array, "r m"]) -> Float[Array, "r m"]:
        return self.factor.eigen.filter(self.gains, t * self.b[None])

    def __call__(self, r: Array) -> Array:
        F, mask = self.factor.F, self.factor.mask
        R = self.basis.into(r.reshape(F.shape[1], -1))
        fitted = transposed_product(F, self._core(mm(F, R if mask is None else mask * R)))
        R -= fitted if mask is None else mask * fitted
        return self.basis.back(R / self.floor[None]).reshape(r.shape)

    def log_determinant(self, counts: Float[Array, " m"]) -> Float[Array, ""]:
        """Of the matrix P that this inverts, given the dimension of each task's unknowns."""
        counts = counts if len(self.b) == len(counts) else counts.sum(keepdims=True)
        growth = (self.b / self.floor)[:, None] * self.factor.eigen.values
        return jnp.sum(counts * jnp.log(self.floor)) + jnp.sum(jnp.log1p(growth))

    @property
    def root_shapes(self) -> tuple[tuple[int, int], ...]:
        rank, n = self.factor.F.shape
        return (n, len(self.b)), (rank, len(self._mixing))

    @property
    def _mixing(self) -> Array:
        return jnp.sqrt(self.b)

    def _mix(self, t: Array) -> Float[Array, "r m"]:
        return t * self._mixing[None]

    def root(self, own: Float[Array, "n m"], shared: Float[Array, "r k"]) -> Float[Array, "n m"]:
        """A linear map R with RRᵀ = P, before any projection. Where P is near the identity, so
        is R in its first argument."""
        low, mask = transposed_product(self.factor.F, self._mix(shared)), self.factor.mask
        R = self.basis.into(own) * jnp.sqrt(self.floor)[None]
        return self.basis.back(R + (low if mask is None else mask * low))


class CoupledWoodbury(Woodbury):
    """The same for masked tasks, with B taken as diag(b) + WWᵀ, so that its leading directions
    still couple them. Those add a system of their own, on F's rank times W's."""

    W: Float[Array, "m k"]
    filters: Float[Array, "m r r"] | None = None  # each task's eigenvectors and gains, multiplied
    upper: Float[Array, "e e"] | None = None

    @classmethod
    def of(cls, factor: "LowRank", B: TaskMatrix, scale: Array, k: int) -> "CoupledWoodbury":
        values, basis = B.eigh(jnp.sqrt(scale))
        assert basis.vectors is not None
        W = basis.vectors[:, -k:] * jnp.sqrt(jnp.maximum(values[-k:] - values[:-k].mean(), 0))[None]
        own = cls(factor, jnp.maximum(B.diagonal() * scale - jnp.sum(W**2, 1), 0), Basis(None), W)
        V, gains = factor.eigen.vectors, own.gains
        filters, inner = (mm(V * g[:, None], V.mT) for g in (gains, factor.eigen.values * gains))
        size = k * V.shape[1]
        joint = einsum("mij,mab->iajb", W[:, :, None] * W[:, None], inner).reshape(size, size)
        upper = lapack.factor(joint + jnp.eye(size, dtype=W.dtype))
        return own._replace(filters=filters, upper=upper)

    @property
    def floor(self) -> Array:
        return 1 + (self.b + jnp.sum(self.W**2, 1)) * self.factor.rest

    def log_determinant(self, counts: Array) -> Array:
        assert self.upper is not None
        return super().log_determinant(counts) + lapack.log_determinant(self.upper)

    @property
    def _mixing(self) -> Float[Array, "k m"]:
        return jnp.vstack([jnp.diag(jnp.sqrt(self.b)), self.W.T])

    def _mix(self, t: Array) -> Array:
        return mm(t, self._mixing)

    def _core(self, t: Array) -> Array:
        shared = mm(einsum("mab,bm->am", self.filters, t), self.W).T
        shared = lapack.solve_factored(self.upper, shared.ravel()).reshape(shared.shape)
        pulled = t * self.b[None] + mm(self.W, shared).T * self.floor[None]
        return einsum("mab,bm->am", self.filters, pulled)


class LowRank(Factor):
    """One factor of K. Complete outputs share it in B's eigenbasis; else each task masks it."""

    F: Float[Array, "r n"]
    eigen: Eigen
    rest: Float[Array, " #m"]  # `left`, kept above rounding
    left: Float[Array, " #m"]  # the mean of the diagonal that F leaves
    mask: Float[Array, "n m"] | None = None
    directions: int = static(default=0)  # of B, that couple masked tasks

    @classmethod
    def of(cls, system: DualSystem, rank: int, key: Any) -> "LowRank":
        K, weights = system.gram.parts()[0], system.weights
        matrix = K.diagonal(), partial(K.submatrix, None), weights.rows
        F, filled, rest = pivoted_cholesky(*matrix, system.hardest, rank, K.shards, key)
        shares = divide(weights.rows, weights.rows.sum())
        constant: Array | int = 0
        if system.intercept.per_task:
            # F's mean is projected out later too, but by then its rounding has drowned the rest.
            mean = mm(F, jnp.sqrt(shares))
            F = K.shards.place(F - jnp.outer(mean, jnp.sqrt(shares)), 1)
            constant = jnp.sum(mean**2)

        def moments(entries: Array) -> tuple[Array, Array]:
            masked, own = F * jnp.sqrt(entries)[None], shares * entries
            inner = inner_products(masked, filled)
            total = jnp.trace(inner) + constant * own.sum()
            if system.intercept.per_task:
                along = mm(masked, jnp.sqrt(divide(own, own.sum())))
                inner -= jnp.outer(along, along)
            return inner, total

        if (entries := weights.entries) is None:
            inner = inner_products(F, filled)
            total = jnp.trace(inner) + constant
            return cls(F, *_capacitance(inner[None], total[None], filled, rest))
        shape = entries.shape[1], len(F), len(F)
        require_room("The preconditioner", shape, F.dtype, 3, LOWER_RANK)
        typical = divide(entries.sum(0), jnp.sum(entries > 0, 0).astype(entries.dtype))
        inner, total = lax.map(moments, entries.T)
        return cls(F, *_capacitance(inner, total, filled, rest * typical), jnp.sqrt(entries))

    def inverse(self, system: DualSystem) -> Woodbury:
        B, scale = system.gram.parts()[1], system.task_scale
        if self.mask is None:
            return Woodbury(self, *B.eigh(jnp.sqrt(scale)))
        if self.directions:
            return CoupledWoodbury.of(self, B, scale, self.directions)
        return Woodbury(self, B.diagonal() * scale, Basis(None))


class JointLowRank(LowRank):
    """One factor of the whole of G, which any operator allows."""

    ignores_output = False

    @classmethod
    def of(cls, system: DualSystem, rank: int, key: Any) -> "JointLowRank":
        gram, relative = system.gram.noiseless, system.relative()
        diagonal, scale = gram.diagonal().ravel(), relative.scale
        columns, pivots = partial(gram.submatrix, None), (rank, gram.shards, key)
        shift = jnp.min(system.shift)
        F, filled, rest = pivoted_cholesky(diagonal, columns, scale.ravel(), shift, *pivots)
        total = jnp.sum(F**2)
        F = jax.vmap(lambda f: relative.project(f.reshape(scale.shape)).ravel())(F)
        F = gram.shards.place(F, 1)
        return cls(F, *_capacitance(inner_products(F, filled)[None], total[None], filled, rest))

    def inverse(self, system: DualSystem) -> Woodbury:
        return Woodbury(self, 1 / jnp.min(system.shift)[None], Basis(None))


def _capacitance(
    inner: Array, total: Array, filled: Array, left: Array
) -> tuple[Eigen, Array, Array]:
    """Woodbury's formula cancels: keep the floor above the rounding of the largest term."""
    values, vectors = lapack.filled_eigh(inner, filled)
    largest = values[:, -1] + jnp.maximum(total - values.sum(1), 0)
    return Eigen(values, vectors), left + 10 * epsilon(inner) * largest, left
