"""The system in feature space, for kernels with fewer features than rows.

With K = ΦΦᵀ the model is ΦV, and V solves (I + B·ΦᵀΩΦ)V = B·ΦᵀΩy. That is the one system again,
with B in the place of Ω. It is smaller, and at small λ far better conditioned.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base import lapack
from .._base.linalg import divide, einsum, epsilon, mm
from .._base.pytree import Node, static
from .._base.tiles import sum_blocks
from .._data.layouts import Tasks, Weights
from .._kernels.task_matrix import Basis, TaskMatrix
from .system import NEGLIGIBLE, Intercept, Root, System, ratios


class Moments(Node):
    """Each task's total weight, and the weighted mean and covariance of its features."""

    mass: Float[Array, " m"]
    mean: Float[Array, "p #m"]
    covariance: Float[Array, "#m p p"]

    @classmethod
    def of(cls, features: Float[Array, "n p"], weights: Weights, tasks: Tasks) -> "Moments":
        def summary(w: Float[Array, " n"]) -> tuple[Array, Array]:
            w = divide(w, w.sum())
            mean = mm(w, features)
            centered = features - mean[None]
            return mean, mm(centered.T * w[None], centered)

        W = weights.dense(tasks.width)
        mass = tasks.total(W)
        if tasks.ids is None:
            each = weights.rows[None] if weights.entries is None else W.T
            mean, covariance = lax.map(jax.checkpoint(summary), each)
            return cls(mass, mean.T, covariance)

        def scatter(rows: tuple[Array, Array], w: Array) -> Array:
            x, ids = rows
            return Tasks(ids, tasks.count).sum_rows((x * w)[:, :, None] * x[:, None, :])

        share = divide(W, tasks.spread(mass))
        mean = tasks.contract(features, share)
        rows = features - mean.T[tasks.ids], tasks.ids
        height = max(2**20 // features.shape[1] ** 2, tasks.count)
        return cls(mass, mean, sum_blocks(scatter, rows, share, height))

    def covariance_times(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        if len(self.covariance) == 1:
            return mm(self.covariance[0], V)
        return einsum("mab,bm->am", self.covariance, V)

    def undetermined(self, intercept: Intercept) -> Float[Array, " #m"]:
        """For each task, the greatest variance of a feature that its rows tie to the others."""
        second = self.second(intercept)
        if len(second) == 1:  # what no task's rows show, new rows are unlikely to show either
            return jnp.zeros(1, second.dtype)
        variance, jitter = jnp.diagonal(second, axis1=1, axis2=2), len(self.mean) * epsilon(second)
        unit = divide(1, jnp.sqrt(variance))
        lift = jitter * jnp.eye(len(self.mean), dtype=second.dtype)[None]
        cholesky = jax.vmap(lapack.cholesky)(unit[:, :, None] * second * unit[:, None] + lift)
        free = jnp.diagonal(cholesky, axis1=1, axis2=2) ** 2 > 100 * jitter
        return jnp.max(jnp.where(free, 0, variance), 1)

    def second(self, intercept: Intercept) -> Float[Array, "#m p p"]:
        """ΦᵀWΦ over the mass, less what an intercept per task takes."""
        if intercept == "task":
            return self.covariance
        mean = self.mean.T if len(self.covariance) > 1 else self.mean.mean(1)[None]
        return self.covariance + mean[:, :, None] * mean[:, None, :]


class OutputRoot(Root):
    """L = Q√b/d, from the eigendecomposition of d·B·d, where d² is each task's weight in G."""

    b: Float[Array, " m"]
    basis: Basis
    d: Float[Array, " m"]
    variance: Float[Array, "p #m"]
    undetermined: Float[Array, " #m"]

    def lift(self, z: Array) -> Array:
        return self.basis.back(z * jnp.sqrt(self.b)[None]) / self.d[None]

    def lower(self, x: Array) -> Array:
        return self.basis.into(x / self.d[None]) * jnp.sqrt(self.b)[None]

    def _large(self) -> tuple[Bool[Array, "p m"], Float[Array, "p m"]]:
        large = self.b[None] * self.variance > NEGLIGIBLE
        return large, jnp.where(large, self.b[None], 1)

    def split(self, b: Array) -> tuple[Array, Array]:
        (large, values), rotated = self._large(), self.basis.into(b * self.d[None])
        rest = self.basis.back(jnp.where(large, 0, rotated)) / self.d[None]
        return jnp.where(large, rotated / jnp.sqrt(values), 0), rest

    def misfit(self, x: Array, estimate: Array) -> Array:
        large, values = self._large()
        exact = self.basis.into(x * self.d[None]) / values
        mixed = jnp.where(large, exact, self.basis.into(estimate / self.d[None]))
        return self.basis.back(mixed) * self.d[None]

    def metric(self) -> Array:
        # About how far a residual moves the fitted values. So a feature in large units cannot hide
        # the others' residuals, and one that is all but zero does not count for much.
        strength = self.b[None] * self.variance
        return (strength + NEGLIGIBLE) / (1 + strength) / (1 + strength)

    def floor(self) -> Any:
        # A direction is fitted to the extent bv/(1 + bv). At small λ, rounding can switch on one
        # whose b is zero, or whose v is: a task with too few rows has such. The estimates are
        # worst cases, and a small part of them is typical.
        eps, Q = epsilon(self.b), self.basis.vectors
        if Q is None:
            return 0.03 * eps * jnp.max(self.b * self.undetermined)
        noise = eps * jnp.max(self.b)
        least = jnp.maximum(self.b - 2 * noise, 0)[None]
        of_b = jnp.max(noise * self.variance / (1 + least * self.variance) ** 2)
        own = 1 / mm(Q**2, 1 / jnp.maximum(self.b, jnp.finfo(Q.dtype).tiny))  # given the others
        return 0.1 * of_b + 0.03 * eps * jnp.max(own * self.undetermined)


class PrimalSystem(System):
    """Here Ω is B over the least shift, and G is ΦᵀWΦ with the ratios between the shifts."""

    moments: Moments
    output: TaskMatrix
    shift: Float[Array, ""]
    mass: Float[Array, " m"]
    intercept: Intercept = static()

    @classmethod
    def of(
        cls, moments: Moments, output: TaskMatrix, shift: Array, intercept: Intercept
    ) -> "PrimalSystem":
        return cls(moments, output, jnp.min(shift), moments.mass / ratios(shift), intercept)

    def weigh(self, v: Array) -> Array:
        return self.output.apply(v) / self.shift

    def product(self, x: Array) -> Array:
        out, mean = self.moments.covariance_times(x), self.moments.mean
        if self.intercept != "task":
            level = jnp.sum(mean * x, 0)
            if self.intercept == "shared":
                level -= jnp.sum(self.mass * level) / jnp.sum(self.mass)
            out += mean * level[None]
        return out * self.mass[None]

    def root(self) -> OutputRoot:
        d = jnp.sqrt(jnp.where(self.mass > 0, self.mass, jnp.max(self.mass) * 1e-2))
        b, basis = self.output.eigh(d)
        variance = jnp.diagonal(self.moments.second(self.intercept), axis1=1, axis2=2).T
        if not self.output.is_diagonal:
            variance = variance.mean(1, keepdims=True)
        undetermined = self.moments.undetermined(self.intercept)
        return OutputRoot(b / self.shift, basis, d, variance, undetermined)

    def groups(self) -> Tasks | None:
        apart = self.output.is_diagonal and self.intercept != "shared"
        return Tasks(None, len(self.mass)) if apart else None
