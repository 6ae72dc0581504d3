"""Exact inverses for columns that are systems of their own, each I + b·√wK√w.

Complete outputs are such columns in B's eigenbasis, and share one matrix if B is the identity.
Independent tasks with masks each have their own w. A Cholesky factor serves one b, and an
eigendecomposition, at ten times the cost, all (Golub and Van Loan, 2013, sections 4.2 and 8.3).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import batches, lapack
from ..._base.linalg import divide, einsum, mm
from ..._kernels.task_matrix import Basis
from ..route import Route
from ..system import DualSystem, Factor, Inverse


def _task_weights(system: DualSystem) -> Float[Array, "#m n"]:
    weights = system.weights
    return weights.rows[None] * (1 if weights.entries is None else weights.entries.T)


def _weighted(K: Array, w: Array, centered: bool) -> Array:
    if centered:
        share = divide(w, w.sum())
        means = mm(K, share)
        means -= jnp.sum(share * means) / 2
        K = K - means[:, None] - means[None]
    return jnp.sqrt(w)[:, None] * K * jnp.sqrt(w)[None]


class TaskCholesky(Factor):
    def inverse(self, system: DualSystem) -> Inverse:
        K, B = system.gram.parts()
        b, basis = B.eigh(jnp.sqrt(system.task_scale))
        matrix, w = K.dense(), _task_weights(system)

        def factor(w: Array, b: Array) -> Array:
            weighted = _weighted(matrix, w, system.intercept.per_task)
            # A constant identity would be hoisted out of a loop, and stored.
            index = lax.optimization_barrier((jnp.arange(len(w)), b))[0]
            return lapack.factor(b * weighted + (index[:, None] == index[None]).astype(w.dtype))

        if system.alike or len(b) == 1:
            return _Triangular(factor(w[0], b[0]), basis)
        return _Triangular(batches.each(factor, jnp.broadcast_to(w, (len(b), K.size)), b), basis)


class _Triangular(Inverse):
    upper: Float[Array, "*m n n"]
    basis: Basis

    def __call__(self, r: Array) -> Array:
        solve = lapack.solve_factored
        solve = solve if self.upper.ndim == 2 else jax.vmap(solve, (0, 1), 1)
        return self.basis.back(solve(self.upper, self.basis.into(r)))


class TaskSpectra(Factor):
    """Each masked task's eigenpairs. The vectors are rows."""

    values: Float[Array, "m n"]
    vectors: Float[Array, "m n n"]

    @classmethod
    def of(cls, system: DualSystem, route: Route, key: Any) -> "TaskSpectra":
        K = system.gram.parts()[0].dense()

        def decompose(w: Array) -> tuple[Array, Array]:
            order = jnp.argsort(w == 0)
            matrix = _weighted(K, w, system.intercept.per_task)[order][:, order]
            values, vectors = lapack.leading_eigh(matrix, jnp.sum(w != 0))
            return values, vectors[jnp.argsort(order)].T

        return cls(*batches.each(decompose, _task_weights(system)))

    def inverse(self, system: DualSystem) -> Inverse:
        b = system.gram.parts()[1].diagonal() * system.task_scale
        return _Filtered(self.vectors, 1 / (1 + b[:, None] * self.values))


class _Filtered(Inverse):
    vectors: Float[Array, "m n n"]
    gains: Float[Array, "m n"]

    def __call__(self, r: Array) -> Array:
        return einsum(
            "mab,ma->bm", self.vectors, self.gains * einsum("mab,bm->ma", self.vectors, r)
        )
