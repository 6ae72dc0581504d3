"""The exact inverse of any small system, by Cholesky on its observed entries.

An intercept's directions are projected out of the matrix first. The factor then also gives the
determinant and the blocks of the inverse (Rasmussen and Williams, 2006, sections 2.2 and 5.4).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..._base import lapack
from ..._base.autodiff import deviation
from ..._base.devices import require_room
from ..._base.linalg import divide, einsum, log, mm, plus_identity, symmetrize
from ..system import DualSystem, Factor
from .inverse import USE_FOLDS, ExactInverse, block_solver, noise_change


class DenseGram(Factor):
    """G at the entries `index`, among which are all that have weight."""

    index: Int[Array, " e"]
    values: Float[Array, "e e"]

    ignores_output = False

    @classmethod
    def of(cls, system: DualSystem) -> "DenseGram":
        size = system.weights.observed(system.layout.width)
        weights = system.weights.dense(system.layout.width).ravel()
        index = jnp.arange(size) if size == len(weights) else jnp.argsort(weights == 0)[:size]
        return cls(index, system.gram.among(index))

    def inverse(self, system: DualSystem) -> "CholeskyInverse":
        d = system.root.ravel()[self.index]
        matrix = d[:, None] * self.values * d[None]
        layout, constants = system.layout, None
        if system.intercept.fitted:
            served = system.intercept.columns(layout.locate(self.index)[1], layout.count)
            constants = jnp.where(served, d[:, None], 0)
            constants = divide(constants, jnp.linalg.norm(constants, axis=0, keepdims=True))
        upper = lapack.factor(plus_identity(_projected(constants, matrix)))
        return CholeskyInverse(self.index, upper, constants, system.root)


def _without(basis: Array | None, matrix: Array) -> Array:
    return matrix if basis is None else matrix - mm(basis, mm(basis.T, matrix))


def _projected(basis: Array | None, matrix: Array) -> Array:
    """A symmetric matrix without the basis's directions on either side, by one update."""
    if basis is None:
        return matrix
    image = mm(matrix, basis)
    image -= mm(basis, mm(basis.T, image)) / 2
    return matrix - mm(jnp.hstack([basis, image]), jnp.hstack([image, basis]).T)


class CholeskyInverse(ExactInverse):
    index: Int[Array, " e"]
    upper: Float[Array, "e e"]
    constants: Float[Array, "e g"] | None  # an orthonormal basis of what the intercept fits
    scale: Float[Array, "n k"]

    def __call__(self, r: Array) -> Array:
        return self._scatter(lapack.solve_factored(self.upper, r.ravel()[self.index]))

    def _scatter(self, values: Float[Array, " e"]) -> Float[Array, "n k"]:
        flat = jnp.zeros(self.scale.size, values.dtype).at[self.index].set(values)
        return flat.reshape(self.scale.shape)

    def _half(self) -> Float[Array, "e e"]:
        """R with H = RᵀR."""
        identity = jnp.eye(len(self.index), dtype=self.upper.dtype)
        return lapack.solve_lower(self.upper.T, _without(self.constants, identity))

    def log_determinant(self) -> Array:
        return lapack.log_determinant(self.upper)

    def _whole(self) -> Float[Array, "e e"]:
        """H."""
        return _projected(self.constants, lapack.factored_inverse(self.upper))

    def diagonal(self) -> Array:
        return self._scatter(jnp.diagonal(self._whole()))

    def first_order(self, system: DualSystem) -> Array:
        H, d = self._whole(), self.scale.ravel()[self.index]
        G = system.gram.among(self.index)
        logs = log(system.scale).ravel()[self.index]
        return jnp.sum(d[:, None] * H * d[None] * G) - jnp.sum(jnp.diagonal(H) * logs)

    def _change(self, system: DualSystem) -> Float[Array, "e e"]:
        """Δ."""
        d, noise = self.scale.ravel()[self.index], noise_change(system.scale).ravel()[self.index]
        G = symmetrize(system.gram.among(self.index))
        return d[:, None] * deviation(G) * d[None] + jnp.diag(noise)

    def log_determinant_near(self, system: DualSystem) -> Array:
        H, change = self._whole(), self._change(system)
        product = mm(H, change)
        return jnp.sum(H * change) - jnp.sum(product * product.T) / 2

    def rows_near(self, system: DualSystem, z: Array) -> Array:
        H = jax.vmap(self._scatter)(self._whole())
        moved = mm(self._change(system), jnp.sum(H * z[None], 2))
        return jnp.sum(H * moved[:, :, None], 0)

    def working(self, rows: bool) -> int:
        e = len(self.index)
        return e * (e + rows * max(self.scale.size - e, 0) // 2)  # the table has every entry

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        half = jax.vmap(self._scatter)(self._half())
        require_room("Leave-one-out's table", half.shape, half.dtype, 2, USE_FOLDS)
        return block_solver(einsum("eis,eit->ist", half, half), used)
