"""The one linear system, (I + ΩG)x = Ωy, with Ω and G both positive semidefinite.

On entries, x is the coefficients and Ω is the weights over the shift nλ, so that this is
(WG + nλI)c = Wy (Micchelli and Pontil, 2005, "On learning vector-valued functions"). Masks, folds
and Newton steps only change the weights, and an intercept is a centring inside Ω.

Derivatives are taken of this unsymmetric form, which is smooth where a weight is zero. Solvers
work on the symmetric M = I + LᵀGL, where Ω = LLᵀ and x = Lz. L has no derivative.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base.linalg import divide
from .._base.pytree import Node
from .._data.layouts import Layout
from .._data.weights import Weights
from .._gram.operators import Gram
from .intercept import Intercept

# Where Ω·G is below this, the identity dominates, and dividing by L would amplify errors.
NEGLIGIBLE = 1e-2


class System(Node):
    def weigh(self, v: Array) -> Array:
        """Ωv."""
        raise NotImplementedError

    def center(self, v: Array) -> Array:
        """v without the intercept, which Ω ignores."""
        return v

    def product(self, x: Array) -> Array:
        """Gx."""
        raise NotImplementedError

    def groups(self) -> Layout | None:
        """The tasks, if each is a system of its own."""
        raise NotImplementedError

    def lift(self, z: Array) -> Array:
        """Lz, for a projected z."""
        raise NotImplementedError

    def lower(self, x: Array) -> Array:
        """Lᵀx."""
        raise NotImplementedError

    def project(self, z: Array) -> Array:
        """The orthogonal projection on the subspace in which solutions z lie."""
        return z

    def split(self, b: Array) -> tuple[Array, Array]:
        """(a, rest) with b = La + rest, linear in b, and dividing by nothing negligible."""
        raise NotImplementedError

    def unlift(self, x: Array) -> Array:
        """A z with Lz near x, to start a solve from."""
        return self.split(x)[0]

    def misfit(self, x: Array, estimate: Array) -> Array:
        """The v with x = Ωv. The `estimate` y - Gx cancels badly where the fit is close."""
        raise NotImplementedError

    def metric(self) -> Any:
        """Weights for the squared norm of a residual."""
        return 1


def ratios(shift: Float[Array, " *m"]) -> Array:
    """The shifts over the least of them. A single one gives a constant, which `vmap` shares."""
    return shift / jnp.min(shift) if shift.ndim else jnp.ones((), shift.dtype)


class DualSystem(System):
    """The system on entries. L = DΠ, with D² the scale, and Π the intercept's projection."""

    gram: Gram
    weights: Weights
    intercept: Intercept
    shift: Float[Array, " *m"]
    root: Float[Array, "n k"]  # D

    @classmethod
    def of(cls, gram: Gram, weights: Weights, intercept: Intercept, shift: Array) -> "DualSystem":
        scale = weights.dense(gram.layout.width) / gram.layout.spread(shift)
        return cls(gram, weights, intercept, shift, jnp.sqrt(lax.stop_gradient(scale)))

    @property
    def layout(self) -> Layout:
        return self.gram.layout

    @property
    def scale(self) -> Float[Array, "n k"]:
        """Weight over shift."""
        return self.weights.dense(self.layout.width) / self.layout.spread(self.shift)

    @property
    def task_scale(self) -> Float[Array, " m"]:
        """The factor of `scale` that depends on the task alone."""
        weights = 1 if self.weights.tasks is None else self.weights.tasks
        return jnp.broadcast_to(weights / self.shift, (self.layout.count,))

    @property
    def alike(self) -> bool:
        """Whether all tasks have the same matrix, by construction."""
        plain = self.weights.tasks is None and self.weights.entries is None and not self.shift.ndim
        return plain and self.gram.structure.identity

    @property
    def hardest(self) -> Float[Array, ""]:
        """For K ⊗ B, at most the least shift of √wK√w among its columns."""
        most = 1 if self.weights.entries is None else jnp.max(self.weights.entries)
        return 1 / (self.gram.parts()[1].bound() * jnp.max(self.task_scale) * most)

    def relative(self) -> "DualSystem":
        """With Ω times the least shift. If there is only one, the result does not depend on it."""
        return self.of(self.gram, self.weights, self.intercept, ratios(self.shift))

    def mean(self, v: Float[Array, "n k"]) -> Float[Array, " m"]:
        """The intercept that best fits v."""
        if not self.intercept.fitted:
            return jnp.zeros(self.layout.count, v.dtype)
        weights = self.weights.dense(self.layout.width)
        mass = self.layout.total(weights)
        means = divide(self.layout.total(weights * v), mass)
        return self.intercept.level(means, mass / ratios(self.shift))

    def center(self, v: Array) -> Array:
        return v - self.layout.spread(self.mean(v)) if self.intercept.fitted else v

    def weigh(self, v: Array) -> Array:
        return self.scale * self.center(v)

    def product(self, x: Array) -> Array:
        return self.gram.matvec(x)

    def groups(self) -> Layout | None:
        apart = self.gram.structure.independent and not self.intercept.couples
        return self.layout if apart else None

    def lift(self, z: Array) -> Array:
        return self.root * z

    def lower(self, x: Array) -> Array:
        return self.root * self.center(x)

    def project(self, z: Array) -> Array:
        if not self.intercept.fitted:
            return jnp.where(self.root == 0, 0, z)
        return self.lower(divide(z, self.root))

    def unlift(self, x: Array) -> Array:
        return self.project(divide(x, self.root))

    def _unscale(self, x: Array) -> tuple[Bool[Array, "n k"], Array]:
        large = self.scale * self.gram.diagonal() > NEGLIGIBLE
        return large, jnp.where(large, x / jnp.where(large, self.scale, 1), 0)

    def split(self, b: Array) -> tuple[Array, Array]:
        large, v = self._unscale(b)
        return self.lower(v), jnp.where(large, 0, b) + self.scale * self.layout.spread(self.mean(v))

    def misfit(self, x: Array, estimate: Array) -> Array:
        return jnp.where(*self._unscale(x), estimate)


class Inverse(Node):
    """M⁻¹ at one λ, or an approximation of it, on the subspace in which solutions lie."""

    # One that iterates to a tolerance is not quite a linear map.
    linear = True

    def __call__(self, r: Array) -> Array:
        raise NotImplementedError


class Factor(Node):
    """The part of a route's work that serves every λ."""

    # Whether it also serves every output kernel.
    ignores_output = True

    def inverse(self, system: Any) -> Inverse:
        raise NotImplementedError
