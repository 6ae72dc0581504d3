"""The exact inverse of I + K ⊗ B from the two eigendecompositions, with a few entries missing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.linalg import divide, einsum, mm
from ..._base.pytree import Node
from ..._gram.matrix import DiagonalMatrix
from ..._gram.operators import Gram
from ..._kernels.task_matrix import Basis
from ..system import DualSystem, EntryRoot, Precision
from .inverse import ExactInverse, Factor, block_solver


class Spectrum(Factor):
    """√w K √w = U diag(s) Uᵀ, without the directions that solutions cannot have.

    Those are the rows of zero weight and, with an intercept per task, the constant. Their
    eigenvectors are zeroed. `vectors` is None if K is diagonal already.
    """

    values: Float[Array, " r"]
    vectors: Float[Array, "n r"] | None
    live: Float[Array, " r"]

    @classmethod
    def of(cls, system: DualSystem) -> "Spectrum":
        assert system.gram.kronecker is not None
        K, precision = system.gram.kronecker.input, system.precision
        w = precision.weights.rows
        if isinstance(K, DiagonalMatrix):
            return cls(w * K.values, None, (w > 0).astype(w.dtype))
        root, matrix = jnp.sqrt(w), K.dense()
        share = w / w.sum()
        if precision.intercept == "task":
            matrix -= mm(share, matrix)[None]
            matrix -= mm(matrix, share)[:, None]
        matrix = root[:, None] * matrix * root[None]
        # Give the unwanted directions a negative eigenvalue, which keeps them apart from the
        # kernel's own zeros.
        mark = jnp.mean(w * K.diagonal())
        mark = jnp.where(mark == 0, 1, mark)
        matrix -= jnp.diag(jnp.where(w == 0, mark, 0))
        if precision.intercept == "task":
            matrix -= mark * jnp.outer(jnp.sqrt(share), jnp.sqrt(share))
        values, vectors = lapack.eigh(matrix)
        unwanted = jnp.sum(w == 0) + int(precision.intercept == "task")
        live = (jnp.arange(len(w)) >= unwanted).astype(w.dtype)
        return cls(jnp.maximum(values, 0) * live, vectors * live[None], live)

    def into(self, R: Float[Array, "*u n m"]) -> Float[Array, "*u r m"]:
        return R if self.vectors is None else mm(self.vectors.T, R)

    def back(self, R: Float[Array, "r m"]) -> Float[Array, "n m"]:
        return R if self.vectors is None else mm(self.vectors, R)

    def squares(self, T: Float[Array, "r m"]) -> Float[Array, "n m"]:
        """(U∘U)T."""
        return T if self.vectors is None else mm(self.vectors**2, T)

    def footprint(self, system: DualSystem) -> int:
        counts = system.precision.weights.counts
        return (
            0 if counts is None else 3 * counts.missing * self.live.size * system.gram.tasks.count
        )

    def inverse(self, system: DualSystem, root: EntryRoot) -> "KroneckerInverse":
        assert system.gram.kronecker is not None
        precision = system.precision
        b, basis = system.gram.kronecker.output.eigh(jnp.sqrt(precision.task_scale))
        gains = self.live[:, None] / (self.values[:, None] * b[None] + 1)
        return KroneckerInverse(self, b, basis, gains, _border(self, basis, gains, precision), root)


class _Border(Node):
    """Constraints Zᵀz = 0, in the eigenbasis, which turn H into H - HZ(ZᵀHZ)⁻¹ZᵀH = H - RRᵀ.

    A missing entry is one such constraint, and so is a shared intercept.
    """

    columns: Float[Array, "u r m"]
    unused: Float[Array, " u"]
    cholesky: Float[Array, "u u"]
    update: Float[Array, "u r m"]


def _border(spectrum: Spectrum, basis: Basis, gains: Array, precision: Precision) -> _Border | None:
    weights, (n, m), dtype = precision.weights, gains.shape, gains.dtype
    left, right, unused = [], [], []
    if weights.entries is not None:
        assert weights.counts is not None
        assert spectrum.vectors is not None
        present = (weights.rows > 0)[:, None]
        missing = (weights.entries == 0) & present
        if precision.intercept == "task":
            # An empty task's intercept already constrains one of its entries.
            empty = jnp.all(missing == present, 0, keepdims=True)
            missing &= ~(empty & (jnp.arange(n)[:, None] == jnp.argmax(present)))
        rows, tasks = jnp.nonzero(missing, size=max(weights.counts.missing, 1), fill_value=0)
        used = (jnp.arange(len(rows)) < jnp.sum(missing)).astype(dtype)
        left.append(spectrum.vectors[rows] * used[:, None])
        right.append(jax.nn.one_hot(tasks, m, dtype=dtype))
        unused.append(1 - used)
    if precision.intercept == "shared":
        left.append(spectrum.into(jnp.sqrt(weights.rows / weights.rows.sum())[:, None]).T)
        right.append(jnp.sqrt(precision.task_scale / precision.task_scale.sum())[None])
        unused.append(jnp.zeros(1, dtype))
    if not left:
        return None
    columns = jnp.vstack(left)[:, :, None] * basis.into(jnp.vstack(right))[:, None, :]
    padding = jnp.concatenate(unused)
    weighted = (columns * gains[None]).reshape(len(columns), -1)
    inner = mm(weighted, columns.reshape(weighted.shape).T)
    cholesky = lapack.cholesky(inner + jnp.diag(padding))
    update = lapack.solve_lower(cholesky, weighted).reshape(columns.shape)
    return _Border(columns, padding, cholesky, update)


class KroneckerInverse(ExactInverse):
    """R ↦ U[(UᵀRQ) ∘ T]Qᵀ, with Tᵢⱼ = 1/(sᵢbⱼ + 1)."""

    spectrum: Spectrum
    b: Float[Array, " m"]
    basis: Basis
    gains: Float[Array, "r m"]
    border: _Border | None
    root: EntryRoot

    def __call__(self, r: Array) -> Array:
        rotated = self.basis.into(self.spectrum.into(r))
        z = self.gains * rotated
        if self.border is not None:
            R = self.border.update
            z -= einsum("u,uij->ij", einsum("uij,ij->u", R, rotated), R)
        return self._back(z)

    def _back(self, z: Array) -> Array:
        return self.basis.back(self.spectrum.back(z))

    def log_determinant(self) -> Array:
        total = jnp.sum(jnp.log1p(self.spectrum.values[:, None] * self.b[None]))
        if self.border is None:
            return total
        Z = self.border.columns.reshape(len(self.border.columns), -1)
        plain = lapack.cholesky(mm(Z, Z.T) + jnp.diag(self.border.unused))
        return total + 2 * jnp.sum(
            jnp.log(jnp.diagonal(self.border.cholesky) / jnp.diagonal(plain))
        )

    def diagonal(self) -> Array:
        Q, h = self.basis.vectors, self.spectrum.squares(self.gains)
        diagonal = h if Q is None else mm(h, Q.T**2)
        if self.border is None:
            return diagonal
        return diagonal - jnp.sum(jax.vmap(self._back)(self.border.update) ** 2, 0)

    def trace_with(self, gram: Gram) -> Array:
        assert gram.kronecker is not None
        K, B, precision = gram.kronecker.input, gram.kronecker.output, self.root.precision
        by_task = self.basis.compose(mm(self.spectrum.values, self.gains))
        if B.is_diagonal:
            total = jnp.sum(by_task.values * precision.task_scale * B.values)
        else:
            d = jnp.sqrt(precision.task_scale)
            total = jnp.sum(by_task.values * jnp.outer(d, d) * B.values)
        by_row, w = mm(self.gains, self.b), precision.weights.rows
        if self.spectrum.vectors is None:
            total += jnp.sum(by_row * w * K.diagonal())
        else:
            U = jnp.sqrt(w)[:, None] * self.spectrum.vectors
            total += jnp.sum(mm(U * by_row[None], U.T) * K.dense())
        if self.border is None:
            return total
        # The weights without the mask: the update has to cancel the missing entries' share too.
        scale = jnp.sqrt(w[:, None] * precision.task_scale[None])
        x = scale[None] * jax.vmap(self._back)(self.border.update)
        return total - jnp.sum(x * jax.vmap(gram.matvec)(x))

    def row_solver(self, used: Bool[Array, "n m"]) -> Callable[[Array], Array]:
        h = self.spectrum.squares(self.gains)
        if self.border is None:
            return lambda z: self.basis.back(self.basis.into(z) * divide(1, h))
        R = jax.vmap(self._back)(self.border.update)
        blocks = jax.vmap(lambda row: self.basis.compose(row).dense())(h)
        return block_solver(blocks - einsum("uis,uit->ist", R, R), used)
