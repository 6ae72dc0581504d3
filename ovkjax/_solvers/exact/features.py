"""Exact inverses in feature space: Cholesky factors of the p·m normal equations, or of the p that
each independent task has."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import lapack
from ..._base.linalg import epsilon, mm
from ..._base.pytree import static
from ..feature_system import FeatureSystem
from ..route import Route
from ..system import Factor, Inverse
from .each import Factors, Matrices, plus_identity


class FeatureCholesky(Factor):
    def inverse(self, system: FeatureSystem) -> Inverse:
        shape = len(system.moments.mean), len(system.mass)

        def column(e: Array) -> Any:
            return e + system.lower(system.product(system.lift(e.reshape(shape)))).ravel()

        identity = jnp.eye(shape[0] * shape[1], dtype=system.b.dtype)
        return _Cholesky(lapack.cholesky(jax.vmap(column)(identity)))


class _Cholesky(Inverse):
    factor: Float[Array, "e e"]

    def __call__(self, r: Array) -> Array:
        return lapack.cho_solve(self.factor, r.ravel()).reshape(r.shape)


class FeatureEach(Factor):
    route: Route

    @classmethod
    def of(cls, system: FeatureSystem, route: Route, key: Any) -> "FeatureEach":
        return cls(route)

    def inverse(self, system: FeatureSystem) -> Inverse:
        return EachInverse.of(system, system.b, self.route, lifted=False)


class EachInverse(Inverse):
    """For each task, the inverse of I + √b·S·√b, with S its features' second moment."""

    factors: Factors

    @classmethod
    def of(cls, system: FeatureSystem, b: Array, route: Route, lifted: bool) -> "EachInverse":
        matrices = _Normal(system.moments.second(system.intercept.per_task), lifted)
        root = jnp.sqrt(jnp.where(system.mass[None] > 0, b, 0)).T
        root = jnp.broadcast_to(root, (len(root), len(system.variance)))
        return cls(Factors.of(matrices, (root, jnp.arange(len(root))), route))

    def __call__(self, r: Array) -> Array:
        return self.factors.map(lambda U, _, r: lapack.solve_factored(U, r), r.T).T


class _Normal(Matrices):
    second: Float[Array, "#m p p"]
    lifted: bool = static()

    def at(self, own: tuple[Array, Array]) -> Array:
        root, task = own
        second = self.second[0 if len(self.second) == 1 else task]
        matrix = plus_identity(root[:, None] * second * root[None])
        return above_rounding(matrix) if self.lifted else matrix


def above_rounding(matrix: Float[Array, "e e"]) -> Float[Array, "e e"]:
    """With its diagonal raised by its own rounding error, so that its factor always exists."""
    diagonal = jnp.diagonal(matrix)
    unit = lax.rsqrt(diagonal)
    size = jnp.max(unit * mm(jnp.abs(matrix), unit)) + 4 * len(matrix) ** 0.5
    return matrix + jnp.diag(2 * epsilon(matrix) * size * diagonal)
