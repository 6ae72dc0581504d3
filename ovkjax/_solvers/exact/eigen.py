"""The exact inverse of I + K ⊗ B, from the eigendecompositions of K and of B.

In the two eigenbases the system is diagonal, so K's decomposition serves every λ and every B
(Stegle and others, 2011, "Efficient inference in matrix-variate Gaussian models with iid
observation noise"). A few missing entries are constraints on that solution, and cost one small
Cholesky factor.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.autodiff import moving_leaves
from ..._base.linalg import divide, einsum, mm
from ..._base.pytree import Node
from ..._gram.operators import Gram
from ..._kernels.task_matrix import Basis
from ..system import DualSystem, Factor
from .inverse import ExactInverse, block_solver, covariance_change, row_products
from .sides import Side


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
        K, w, centered = system.gram.parts()[0], system.weights.rows, system.intercept.per_task
        root, matrix = jnp.sqrt(w), K.dense()
        share = w / w.sum()
        if centered:
            matrix -= mm(share, matrix)[None]
            matrix -= mm(matrix, share)[:, None]
        matrix = root[:, None] * matrix * root[None]
        # Give the unwanted directions a negative eigenvalue, which keeps them apart from the
        # kernel's own zeros.
        mark = jnp.mean(w * K.diagonal())
        mark = jnp.where(mark == 0, 1, mark)
        matrix -= jnp.diag(jnp.where(w == 0, mark, 0))
        if centered:
            matrix -= mark * jnp.outer(jnp.sqrt(share), jnp.sqrt(share))
        values, vectors = lapack.eigh(matrix)
        unwanted = jnp.sum(w == 0) + int(centered)
        live = (jnp.arange(len(w)) >= unwanted).astype(w.dtype)
        return cls(jnp.maximum(values, 0) * live, vectors * live[None], live)

    def into(self, R: Float[Array, "*u n m"]) -> Float[Array, "*u r m"]:
        return R if self.vectors is None else mm(self.vectors.T, R)

    def back(self, R: Float[Array, "r m"]) -> Float[Array, "n m"]:
        return R if self.vectors is None else mm(self.vectors, R)

    def squares(self, T: Float[Array, "r m"]) -> Float[Array, "n m"]:
        """(U∘U)T."""
        return T if self.vectors is None else mm(self.vectors**2, T)

    def inverse(self, system: DualSystem) -> "KroneckerInverse":
        b, basis = system.gram.parts()[1].eigh(jnp.sqrt(system.task_scale))
        gains = self.live[:, None] / (self.values[:, None] * b[None] + 1)
        return KroneckerInverse(self, b, basis, gains, _border(self, basis, gains, system), system)


class _Border(Node):
    """Constraints Zᵀz = 0, in the eigenbasis, which turn H into H - HZ(ZᵀHZ)⁻¹ZᵀH = H - RRᵀ.

    A missing entry is one such constraint, and so is a shared intercept.
    """

    columns: Float[Array, "u r m"]
    unused: Float[Array, " u"]
    cholesky: Float[Array, "u u"]
    update: Float[Array, "u r m"]


def _border(spectrum: Spectrum, basis: Basis, gains: Array, system: DualSystem) -> _Border | None:
    weights, (n, m), dtype = system.weights, gains.shape, gains.dtype
    left, right, unused = [], [], []
    if weights.entries is not None:
        assert weights.counts is not None
        assert spectrum.vectors is not None
        present = (weights.rows > 0)[:, None]
        missing = (weights.entries == 0) & present
        if system.intercept.per_task:
            # An empty task's intercept already constrains one of its entries.
            empty = jnp.all(missing == present, 0, keepdims=True)
            missing &= ~(empty & (jnp.arange(n)[:, None] == jnp.argmax(present)))
        rows, tasks = jnp.nonzero(missing, size=max(weights.counts.missing, 1), fill_value=0)
        used = (jnp.arange(len(rows)) < jnp.sum(missing)).astype(dtype)
        left.append(spectrum.vectors[rows] * used[:, None])
        right.append(jax.nn.one_hot(tasks, m, dtype=dtype))
        unused.append(1 - used)
    if system.intercept.couples:
        left.append(spectrum.into(jnp.sqrt(weights.rows / weights.rows.sum())[:, None]).T)
        right.append(jnp.sqrt(system.task_scale / system.task_scale.sum())[None])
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
    system: DualSystem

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
        (K, B), system = gram.parts(), self.system
        by_task = self.basis.compose(mm(self.spectrum.values, self.gains))
        if B.is_diagonal:
            total = jnp.sum(by_task.values * system.task_scale * B.values)
        else:
            d = jnp.sqrt(system.task_scale)
            total = jnp.sum(by_task.values * jnp.outer(d, d) * B.values)
        by_row, w = mm(self.gains, self.b), system.weights.rows
        if self.spectrum.vectors is None:
            total += jnp.sum(by_row * w * K.diagonal())
        else:
            U = jnp.sqrt(w)[:, None] * self.spectrum.vectors
            total += jnp.sum(mm(U * by_row[None], U.T) * K.dense())
        if self.border is None:
            return total
        # The weights without the mask: the update has to cancel the missing entries' share too.
        scale = jnp.sqrt(w[:, None] * system.task_scale[None])
        x = scale[None] * jax.vmap(self._back)(self.border.update)
        return total - jnp.sum(x * jax.vmap(gram.matvec)(x))

    def _changes(self, system: DualSystem) -> tuple[Side, Side]:
        """Δ without the mask, in the eigenbases."""
        (K, B), U, Q = system.gram.parts(), self.spectrum.vectors, self.basis.vectors
        rows = Side.of(K.diagonal() if U is None else K.dense(), system.weights.rows, U)
        return rows, Side.of(B.values, system.task_scale, Q)

    def _moved_border(self, system: DualSystem) -> tuple[Array, Array]:
        """ΔR in the eigenbases, and RᵀΔR, for the border's update R."""
        assert self.border is not None
        R, weights = self.border.update, system.weights._replace(entries=None, counts=None)
        whole = DualSystem.of(system.gram, weights, system.intercept, system.shift)
        moved = jax.vmap(lambda r: covariance_change(whole, self._back(r)))(R)
        moved = self.basis.into(self.spectrum.into(moved))
        return moved, einsum("uij,vij->uv", R, moved)

    def log_determinant_near(self, system: DualSystem) -> Array:
        (rows, tasks), T, s = self._changes(system), self.gains, self.spectrum.values
        # The diagonal of Δ, in its parts of the first order and of the second.
        of_rows, of_tasks = rows.diagonal(self.b), tasks.diagonal(s).T
        both = sum(map(jnp.outer, rows.diagonals(), tasks.diagonals()))
        square = rows.square(T, self.b) + tasks.square(T.T, s)
        square += 2 * jnp.sum((T * of_rows) * (T * of_tasks))
        total = jnp.sum(T * (of_rows + of_tasks + both)) - square / 2
        if self.border is None:
            return total
        moved, inner = self._moved_border(system)
        return total - jnp.trace(inner) + jnp.sum(T[None] * moved**2) - jnp.sum(inner**2) / 2

    def rows_near(self, system: DualSystem, z: Array) -> Array | None:
        U, T, s, b = self.spectrum.vectors, self.gains, self.spectrum.values, self.b
        if U is None:
            return None
        (rows, tasks), rotated = self._changes(system), self.basis.into(z)
        far, near = rows.divided(s, b)
        blocks = mm(U * mm(U, 2 * far + rows.noise), T) + mm(U * mm(U, near), b[None] * T**2)
        if self.basis.vectors is None:
            total = (blocks + self.spectrum.squares(T**2 * tasks.diagonal(s).T)) * rotated
        else:
            far, near = tasks.divided(b, s)
            h, slope = self.spectrum.squares(T), self.spectrum.squares(s[:, None] * T**2)
            total = blocks * rotated
            for weight, matrix in (h, far + tasks.noise / 2), (slope, near / 2):
                total += weight * mm(rotated, matrix) + mm(weight * rotated, matrix.T)
        total = self.basis.back(total)
        if self.border is None:
            return total
        (moved, inner), R = self._moved_border(system), self.border.update
        moved = T[None] * moved - einsum("uv,vij->uij", inner / 2, R)
        return total - row_products(jax.vmap(self._back)(R), jax.vmap(self._back)(moved), z)

    def moves_whole(self, gram: Any, rows: Any) -> bool:
        return self.border is not None or bool(moving_leaves((gram.parts()[0], rows)))

    def working(self, rows: bool) -> int:
        return super().working(rows) + (0 if self.border is None else self.border.update.size)

    def row_solver(self, used: Bool[Array, "n m"]) -> Callable[[Array], Array]:
        h = self.spectrum.squares(self.gains)
        if self.border is None:
            return lambda z: self.basis.back(self.basis.into(z) * divide(1, h))
        R = jax.vmap(self._back)(self.border.update)
        blocks = jax.vmap(lambda row: self.basis.compose(row).dense())(h)
        return block_solver(blocks - einsum("uis,uit->ist", R, R), used)
