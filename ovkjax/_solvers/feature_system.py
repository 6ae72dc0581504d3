"""The system in feature space, for kernels with fewer features than rows, and for Nyström.

With K = ΦΦᵀ the model is ΦV, and V solves the normal equations (I + B·ΦᵀΩΦ)V = B·ΦᵀΩy (Evgeniou,
Micchelli and Pontil, 2005, "Learning multiple tasks with kernel methods"). That is the one system
again, with B in the place of Ω. It is smaller, and at small λ far better conditioned. A sum
of kernels has its terms' features side by side, and each term's B acts on its own rows of V.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._data.layouts import Layout, Shared
from .._gram.features import Moments
from .._kernels.task_matrix import Blocks
from .intercept import Intercept
from .system import NEGLIGIBLE, System, ratios


class FeatureSystem(System):
    """Ω is B over the least shift, and G is ΦᵀWΦ with the ratios between the shifts.

    L = Q√b/d, where Q and b are the eigenpairs of dΩd, and d² is each task's weight in G.
    """

    moments: Moments
    output: Blocks
    intercept: Intercept
    shift: Float[Array, ""]
    mass: Float[Array, " m"]
    spectra: Float[Array, "terms m"]
    basis: Blocks
    d: Float[Array, " m"]
    variance: Float[Array, "p #m"]

    @classmethod
    def of(
        cls, moments: Moments, output: Blocks, intercept: Intercept, shift: Array
    ) -> "FeatureSystem":
        given = moments, output, intercept, jnp.min(shift), moments.mass / ratios(shift)
        moments, output, _, shift, mass = lax.stop_gradient(given)
        d = jnp.sqrt(jnp.where(mass > 0, mass, jnp.max(mass) * 1e-2))
        b, basis = output.eigh(d)
        variance = jnp.diagonal(moments.second(intercept.per_task), axis1=1, axis2=2).T
        if not output.is_diagonal:
            variance = variance.mean(1, keepdims=True)
        return cls(*given, b / shift, basis, d, variance)

    @property
    def b(self) -> Float[Array, "#p m"]:
        return self.basis.spread(self.spectra)

    def weigh(self, v: Array) -> Array:
        return self.output.apply(v) / self.shift

    def product(self, x: Array) -> Array:
        out, mean = self.moments.covariance_times(x), self.moments.mean
        if not self.intercept.per_task:
            means = jnp.sum(mean * x, 0)
            out += mean * (means - self.intercept.level(means, self.mass))[None]
        return out * self.mass[None]

    def groups(self) -> Layout | None:
        apart = self.output.is_diagonal and not self.intercept.couples
        return Shared(len(self.mass)) if apart else None

    def lift(self, z: Array) -> Array:
        return self.basis.back(z * jnp.sqrt(self.b)) / self.d[None]

    def lower(self, x: Array) -> Array:
        return self.basis.into(x / self.d[None]) * jnp.sqrt(self.b)

    def _large(self) -> tuple[Bool[Array, "p m"], Float[Array, "p m"]]:
        large = self.b * self.variance > NEGLIGIBLE
        return large, jnp.where(large, self.b, 1)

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
        strength = self.b * self.variance
        return (strength + NEGLIGIBLE) / (1 + strength) / (1 + strength)
