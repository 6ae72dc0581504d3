"""Inverses in feature space: Cholesky factors of the p·m normal equations, or of the p that each
independent task has."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._base import lapack
from ..._base.linalg import mm
from ..._base.pytree import static
from ..feature_system import FeatureSystem
from ..system import Factor, Inverse
from .each import Factors, Turns
from .normal import Normal


def _normal(system: FeatureSystem, second: Array, b: Array, lifted: bool) -> Normal:
    roots = jnp.broadcast_to(jnp.sqrt(b), (second.shape[1], len(system.mass)))
    return Normal(second, system.basis, roots, lifted)


class FeatureCholesky(Factor):
    """It is `lifted` where it only preconditions, and the moments may be estimates."""

    lifted: bool = static(default=False)

    def inverse(self, system: FeatureSystem) -> Inverse:
        second = system.moments.second(centered=system.intercept.fitted)
        normal = _normal(system, second, system.b, self.lifted)
        strength = normal.whole()
        if system.intercept.couples:
            strength += _between_means(system)
        return _Triangular(lapack.factor(normal.matrix(strength)))


def _between_means(system: FeatureSystem) -> Float[Array, "pm pm"]:
    """What the tasks' means add to their centred moments, where they share one constant."""
    mass, tasks = system.mass, jnp.eye(len(system.mass), dtype=system.mass.dtype)
    means = jax.vmap(lambda task: system.lower(system.moments.mean * task[None]).ravel())(tasks)
    apart = means - mm(mass / mass.sum(), means)[None]
    return mm(apart.T * mass[None], apart)


class _Triangular(Inverse):
    upper: Float[Array, "e e"]

    def __call__(self, r: Array) -> Array:
        return lapack.solve_factored(self.upper, r.ravel()).reshape(r.shape)


class FeatureEach(Factor):
    turns: Turns

    def inverse(self, system: FeatureSystem) -> Inverse:
        return EachInverse.of(system, system.b, self.turns, lifted=False)


class EachInverse(Inverse):
    """For each task, the inverse of I + √b·S·√b, with S its features' second moment."""

    factors: Factors

    @classmethod
    def of(cls, system: FeatureSystem, b: Array, turns: Turns, lifted: bool) -> "EachInverse":
        second = system.moments.second(centered=system.intercept.per_task)
        normal = _normal(system, second, b, lifted)
        return cls(Factors.of(normal, jnp.arange(len(system.mass)), turns))

    def __call__(self, r: Array) -> Array:
        return self.factors.map(lambda U, _, r: lapack.solve_factored(U, r), r.T).T
