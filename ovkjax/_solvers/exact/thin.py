"""The exact inverse on entries for a kernel with few features, at a cost linear in n.

With K = ΦΦᵀ, M is the identity outside the span of LᵀΦ, which has p·m dimensions at most.
A QR factorisation of that span leaves one small eigenproblem, as in ridge regression by the thin
SVD (Hastie, Tibshirani and Friedman, 2009, section 3.4.1).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.autodiff import deviation
from ..._base.linalg import divide, einsum, mm
from ..._gram.operators import Gram
from ..system import DualSystem, Factor
from .inverse import ExactInverse, block_solver, noise_change, noise_of, row_products


class ThinSpectrum(Factor):
    """The eigenpairs of LᵀGL in that span, times the least shift.

    They include those of B's null space, which a derivative in B needs.
    """

    values: Float[Array, " q"]
    vectors: Float[Array, "q n k"]

    ignores_output = False

    @classmethod
    def of(cls, system: DualSystem) -> "ThinSpectrum":
        Q, R = lapack.qr(_columns(system, system.relative().lower).T)
        values, vectors = lapack.psd_eigh(mm(_coupled(system, R), R.T))
        return cls(values, mm(vectors.T, Q.T).reshape(-1, *system.root.shape))

    def inverse(self, system: DualSystem) -> "ThinInverse":
        return ThinInverse(self.values / jnp.min(system.shift), self.vectors, system)


def _columns(system: DualSystem, function: Callable[[Array], Array]) -> Float[Array, "q e"]:
    """The function of each feature in each task."""
    features, m = system.gram.stored_features(), system.layout.count

    def column(i: Array) -> Array:
        task = system.layout.spread(jax.nn.one_hot(i % m, m, dtype=features.dtype))
        return function(features[:, i // m, None] * task).ravel()

    return jax.vmap(column)(jnp.arange(features.shape[1] * m))


def _coupled(system: DualSystem, R: Float[Array, "r q"]) -> Float[Array, "r q"]:
    """R(I ⊗ B)."""
    return jax.vmap(system.gram.outputs().apply)(
        R.reshape(len(R), -1, system.layout.count)
    ).reshape(R.shape)


class ThinInverse(ExactInverse):
    """H = Π - U diag(s/(1 + s)) Uᵀ, with Π the intercept's projection."""

    values: Float[Array, " q"]
    vectors: Float[Array, "q n k"]
    system: DualSystem

    @property
    def fitted(self) -> Float[Array, " q"]:
        return self.values / (1 + self.values)

    def __call__(self, r: Array) -> Array:
        U = self.vectors.reshape(len(self.values), -1)
        return r - mm(self.fitted * mm(U, r.ravel()), U).reshape(r.shape)

    def log_determinant(self) -> Array:
        return jnp.sum(jnp.log1p(self.values))

    def _constants(self) -> Float[Array, "n k"]:
        """Each entry's component along the unit vector that its intercept fits."""
        intercept, layout, d = self.system.intercept, self.system.layout, self.system.root
        if not intercept.fitted:
            return jnp.zeros_like(d)
        return divide(d, layout.spread(jnp.sqrt(intercept.pool(layout.total(d**2)))))

    def diagonal(self) -> Array:
        leverage = einsum("q,qis->is", self.fitted, self.vectors**2) + self._constants() ** 2
        return jnp.where(self.system.root > 0, 1 - leverage, 0)

    def trace_with(self, gram: Gram) -> Array:
        # Every term of dG has a factor in the span, so the rest of H adds nothing.
        x = jax.vmap(lambda u: self.system.lift(self.system.project(u)))(self.vectors)
        return jnp.sum(jnp.sum(x * jax.vmap(gram.matvec)(x), (1, 2)) / (1 + self.values))

    def log_determinant_near(self, system: DualSystem) -> Array:
        # det M = det(I + ΦᵀΩΦ(I ⊗ B)), whose order is only p·m. The features' units are taken out.
        moments = mm(_columns(system, system.weigh), _columns(system, system.center).T)
        small = jnp.eye(len(moments), dtype=moments.dtype) + _coupled(system, moments)
        d = jnp.sqrt(jnp.abs(jnp.diagonal(lax.stop_gradient(small))) + 1)
        small /= jnp.outer(d, d)
        step = mm(lapack.inverse(lax.stop_gradient(small)), deviation(small))
        return jnp.trace(step) - jnp.sum(step * step.T) / 2 + noise_of(system)[1]

    def rows_near(self, system: DualSystem, z: Array) -> Array:
        U, fixed = self.vectors, self.system

        # Every term of dG has a factor in the span, so its products with U tell all of it.
        def moved(u: Array) -> Array:
            return fixed.lower(deviation(system.product(fixed.lift(fixed.project(u)))))

        Y, gains = jax.vmap(moved)(U), 1 / (1 + self.values)
        inner = einsum("pis,qis->pq", Y, U) * (1 - gains / 2)[None]
        of_kernel = row_products(gains[:, None, None] * U, Y - einsum("pq,qis->pis", inner, U), z)

        # H = I - AᵀA, where A also holds the intercept's directions.
        layout, A = fixed.layout, jnp.sqrt(self.fitted)[:, None, None] * U
        served = fixed.intercept.columns(jnp.arange(layout.count), layout.count).T.astype(z.dtype)
        A = jnp.concatenate([A, jax.vmap(lambda s: layout.spread(s) * self._constants())(served)])
        noise = noise_change(system.scale)
        Y = noise[None] * A
        Y -= einsum("pq,qis->pis", einsum("pis,qis->pq", Y, A) / 2, A)
        return of_kernel + noise * z - row_products(A, Y, z)

    def working(self, rows: bool) -> int:
        return 3 * self.vectors.size // 2  # the intercept's directions join them

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        c, identity = self._constants(), jnp.eye(used.shape[1], dtype=self.values.dtype)[None]
        level = c[:, :, None] * c[:, None, :]
        level = level if self.system.intercept.couples else level * identity
        leverage = einsum("qis,qit->ist", self.fitted[:, None, None] * self.vectors, self.vectors)
        return block_solver(identity - level - leverage, used)
