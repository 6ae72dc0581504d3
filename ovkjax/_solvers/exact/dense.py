"""The exact inverse of any small system, by Cholesky on its observed entries."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..._base import lapack
from ..._base.devices import require_room
from ..._base.linalg import divide, einsum, mm
from ..._gram.operators import Gram
from ..system import DualSystem, EntryRoot, Precision
from .inverse import USE_FOLDS, ExactInverse, Factor, block_solver


def dense_size(precision: Precision) -> int:
    """A bound on the number of observed entries."""
    weights = precision.weights
    if weights.entries is None or weights.counts is None:
        return len(weights.rows) * precision.tasks.width
    return min(weights.counts.observed, weights.entries.size)


class DenseGram(Factor):
    """G at the entries `index`, among which are all that have weight."""

    index: Int[Array, " e"]
    values: Float[Array, "e e"]

    ignores_output = False

    @classmethod
    def of(cls, system: DualSystem) -> "DenseGram":
        size = dense_size(system.precision)
        weights = system.precision.weights.dense(system.gram.tasks.width).ravel()
        index = jnp.arange(size) if size == len(weights) else jnp.argsort(weights == 0)[:size]
        return cls(index, system.gram.submatrix(index, index))

    def footprint(self, system: DualSystem) -> int:
        return 4 * self.values.size

    def inverse(self, system: DualSystem, root: EntryRoot) -> "CholeskyInverse":
        d = root.values.ravel()[self.index]
        matrix = d[:, None] * self.values * d[None]
        tasks, intercept = system.gram.tasks, system.precision.intercept
        constants = None
        if intercept != "none":
            constants = d[:, None]
            if intercept == "task":
                constants *= jax.nn.one_hot(tasks.locate(self.index)[1], tasks.count, dtype=d.dtype)
            constants = divide(constants, jnp.linalg.norm(constants, axis=0, keepdims=True))
            matrix = _without(constants, _without(constants, matrix).T)
        cholesky = lapack.cholesky(matrix + jnp.eye(len(d), dtype=d.dtype))
        return CholeskyInverse(self.index, cholesky, constants, root.values)


def _without(basis: Array | None, matrix: Array) -> Array:
    return matrix if basis is None else matrix - mm(basis, mm(basis.T, matrix))


class CholeskyInverse(ExactInverse):
    index: Int[Array, " e"]
    cholesky: Float[Array, "e e"]
    constants: Float[Array, "e g"] | None  # an orthonormal basis of what the intercept fits
    scale: Float[Array, "n k"]

    def __call__(self, r: Array) -> Array:
        return self._scatter(lapack.cho_solve(self.cholesky, r.ravel()[self.index]))

    def _scatter(self, values: Float[Array, " e"]) -> Float[Array, "n k"]:
        flat = jnp.zeros(self.scale.size, values.dtype).at[self.index].set(values)
        return flat.reshape(self.scale.shape)

    def _half(self) -> Float[Array, "e e"]:
        """R with H = RᵀR."""
        identity = jnp.eye(len(self.index), dtype=self.cholesky.dtype)
        return lapack.solve_lower(self.cholesky, _without(self.constants, identity))

    def log_determinant(self) -> Array:
        return 2 * jnp.sum(jnp.log(jnp.diagonal(self.cholesky)))

    def diagonal(self) -> Array:
        return self._scatter(jnp.sum(self._half() ** 2, 0))

    def trace_with(self, gram: Gram) -> Array:
        half = self._half() * self.scale.ravel()[None, self.index]
        return jnp.sum(mm(half.T, half) * gram.submatrix(self.index, self.index))

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        half = jax.vmap(self._scatter)(self._half())
        require_room("Leave-one-out's table", half.shape, half.dtype, 2, USE_FOLDS)
        return block_solver(einsum("eis,eit->ist", half, half), used)
