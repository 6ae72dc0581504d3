"""The one linear system, (I + ΩG)x = Ωy, with Ω and G both positive semidefinite.

On entries, x is the coefficients and Ω is the weights over the shift nλ, so that this is
(WG + nλI)c = Wy. Masks, folds and Newton steps only change the weights, and an intercept is a
centring inside Ω.

Derivatives are taken of this unsymmetric form, which is smooth where a weight is zero. Solvers
work on the symmetric M = I + LᵀGL, where Ω = LLᵀ and x = Lz, and are never differentiated.
"""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._base.linalg import divide
from .._base.pytree import Node, static
from .._data.layouts import Tasks, Weights
from .._gram.operators import Gram

Intercept = Literal["none", "task", "shared"]

# Where Ω·G is below this, the identity dominates, and dividing by L would amplify errors.
NEGLIGIBLE = 1e-2


class Root(Node):
    """L, with Ω = LLᵀ."""

    def lift(self, z: Array) -> Array:
        """Lz, for a projected z."""
        raise NotImplementedError

    def lower(self, x: Array) -> Array:
        """Lᵀx."""
        raise NotImplementedError

    def project(self, z: Array) -> Array:
        """The orthogonal projection on the subspace in which solutions lie."""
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

    def floor(self) -> Any:
        """What the rounding of L itself adds to a relative residual, unseen by any product."""
        return 0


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

    def root(self) -> Root:
        raise NotImplementedError

    def groups(self) -> Tasks | None:
        """The tasks, if each is a system of its own."""
        raise NotImplementedError


def ratios(shift: Float[Array, " *m"]) -> Float[Array, " *m"]:
    return shift / jnp.min(shift) if shift.ndim else jnp.ones((), shift.dtype)


class Precision(Node):
    """Ω on entries: subtract the intercept, then multiply by weight over shift."""

    weights: Weights
    tasks: Tasks
    shift: Float[Array, " *m"]
    intercept: Intercept = static()

    @property
    def scale(self) -> Float[Array, "n k"]:
        return self.weights.dense(self.tasks.width) / self.tasks.spread(self.shift)

    @property
    def task_scale(self) -> Float[Array, " m"]:
        """The factor of `scale` that depends on the task alone."""
        weights = 1 if self.weights.tasks is None else self.weights.tasks
        return jnp.broadcast_to(weights / self.shift, (self.tasks.count,))

    def relative(self) -> "Precision":
        """Ω times the least shift. If there is only one, the result does not depend on it."""
        return self._replace(shift=ratios(self.shift))

    def mean(self, v: Float[Array, "n k"]) -> Float[Array, " m"]:
        """The intercept that best fits v. A task with no rows takes the mean of the others."""
        if self.intercept == "none":
            return jnp.zeros(self.tasks.count, v.dtype)
        weights = self.weights.dense(self.tasks.width)
        mass = self.tasks.total(weights)
        means = divide(self.tasks.total(weights * v), mass)
        if self.intercept == "shared":
            share = mass / ratios(self.shift)
            return jnp.broadcast_to(jnp.sum(share * means) / jnp.sum(share), means.shape)
        return jnp.where(mass > 0, means, jnp.sum(means) / jnp.sum(mass > 0).astype(v.dtype))

    def center(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return v if self.intercept == "none" else v - self.tasks.spread(self.mean(v))

    def __call__(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.scale * self.center(v)


class EntryRoot(Root):
    """L = DΠ, with D² the scale, and Π the projection that removes the intercept."""

    precision: Precision
    values: Float[Array, "n k"]
    large: Bool[Array, "n k"]

    def project(self, z: Array) -> Array:
        if self.precision.intercept == "none":
            return jnp.where(self.values == 0, 0, z)
        return self.lower(divide(z, self.values))

    def lift(self, z: Array) -> Array:
        return self.values * z

    def lower(self, x: Array) -> Array:
        return self.values * self.precision.center(x)

    def unlift(self, x: Array) -> Array:
        return self.project(divide(x, self.values))

    def _unscale(self, x: Array) -> Array:
        return jnp.where(self.large, x / jnp.where(self.large, self.precision.scale, 1), 0)

    def split(self, b: Array) -> tuple[Array, Array]:
        v = self._unscale(b)
        constant = self.precision.scale * self.precision.tasks.spread(self.precision.mean(v))
        return self.lower(v), jnp.where(self.large, 0, b) + constant

    def misfit(self, x: Array, estimate: Array) -> Array:
        return jnp.where(self.large, self._unscale(x), estimate)


class DualSystem(System):
    """The system on entries."""

    gram: Gram
    precision: Precision

    def weigh(self, v: Array) -> Array:
        return self.precision(v)

    def center(self, v: Array) -> Array:
        return self.precision.center(v)

    def product(self, x: Array) -> Array:
        return self.gram.matvec(x)

    def root(self) -> EntryRoot:
        scale = self.precision.scale
        large = scale * self.gram.diagonal() > NEGLIGIBLE
        return EntryRoot(self.precision, jnp.sqrt(scale), large)

    def groups(self) -> Tasks | None:
        apart = self.gram.independent and self.precision.intercept != "shared"
        return self.gram.tasks if apart else None
