"""Exact inverses for columns that are systems of their own, each I + D(Σⱼ bⱼKⱼ)D.

Independent tasks are such columns, and so are complete outputs in B's eigenbasis. All share one
matrix if B is the identity. A Cholesky factor serves one λ, and an eigendecomposition, at ten times
the cost, all (Golub and Van Loan, 2013, sections 4.2 and 8.3).
"""

from functools import reduce

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._base import batches, lapack
from ..._base.linalg import centered, einsum, plus_identity
from ..._base.pytree import static
from ..._gram.operators import Gram
from ..._kernels.task_matrix import Basis
from ..system import DualSystem, Factor, Inverse
from .each import Factors, Matrices, Turns


def amplitudes(gram: Gram) -> Float[Array, "terms m"]:
    """Each term's diagonal B."""
    return jnp.stack([B.values for B in gram.outputs().parts])


class ColumnMatrices(Matrices):
    """A column's own arrays are its D and its amplitudes b."""

    kernels: tuple[Float[Array, "n n"], ...]
    recentered: bool = static()  # whether each column has its own mean to take out

    def at(self, own: tuple[Array, Array]) -> Array:
        d, b = own
        K = reduce(jnp.add, (b[j] * K for j, K in enumerate(self.kernels)))
        if self.recentered:
            K = centered(K, d**2)
        return plus_identity(d[:, None] * K * d[None])


class ByColumn(Inverse):
    factors: Factors
    basis: Basis

    @classmethod
    def of(cls, system: DualSystem, turns: Turns) -> "ByColumn":
        weights, per_task = system.weights, system.intercept.per_task
        kernels = tuple(term.parts()[0].dense() for term in system.gram.summands())
        if per_task:
            kernels = tuple(centered(K, weights.rows) for K in kernels)
        if system.gram.structure.independent:
            d, b, basis = system.root.T, amplitudes(system.gram).T, Basis(None)
        else:
            values, basis = system.gram.parts()[1].eigh(jnp.sqrt(system.task_scale))
            d, b = jnp.tile(jnp.sqrt(weights.rows)[None], (len(values), 1)), values[:, None]
        distinct = 1 if system.alike else len(d)
        matrices = ColumnMatrices(kernels, per_task and weights.entries is not None)
        return cls(Factors.of(matrices, (d[:distinct], b[:distinct]), turns), basis)

    def __call__(self, r: Array) -> Array:
        columns = self.basis.into(r).T.reshape(self.factors.count, -1, len(r))
        z = self.factors.map(lambda U, _, R: lapack.solve_factored(U, R.T).T, columns)
        return self.basis.back(z.reshape(r.T.shape).T)


class TaskCholesky(Factor):
    """Each λ factors for itself."""

    turns: Turns

    def inverse(self, system: DualSystem) -> Inverse:
        return ByColumn.of(system, self.turns)


class TaskSpectra(Factor):
    """Each masked task's eigenpairs. The vectors are rows."""

    values: Float[Array, "m n"]
    vectors: Float[Array, "m n n"]

    @classmethod
    def of(cls, system: DualSystem) -> "TaskSpectra":
        K = system.gram.parts()[0].dense()

        def decompose(w: Array) -> tuple[Array, Array]:
            root, order = jnp.sqrt(w), jnp.argsort(w == 0)
            matrix = centered(K, w) if system.intercept.per_task else K
            matrix = (root[:, None] * matrix * root[None])[order][:, order]
            values, vectors = lapack.leading_eigh(matrix, jnp.sum(w != 0))
            return values, vectors[jnp.argsort(order)].T

        weights = system.weights._replace(tasks=None).dense(system.layout.width)
        return cls(*batches.each(decompose, weights.T))

    def inverse(self, system: DualSystem) -> Inverse:
        b = system.gram.parts()[1].diagonal() * system.task_scale
        return _Filtered(self.vectors, 1 / (1 + b[:, None] * self.values))


class _Filtered(Inverse):
    vectors: Float[Array, "m n n"]
    gains: Float[Array, "m n"]

    def __call__(self, r: Array) -> Array:
        along = einsum("mab,bm->ma", self.vectors, r)
        return einsum("mab,ma->bm", self.vectors, self.gains * along)
