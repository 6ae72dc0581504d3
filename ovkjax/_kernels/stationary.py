"""Kernels of the scaled distance r = ‖(x - z)/lengthscale‖, and the periodic kernel."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._pytree import parameter, static
from .base import Parameter, check_scalar
from .distance import squared_distance
from .scalar import Rows, ScalarKernel, check_per_input, per_input


class Radial(ScalarKernel):
    lengthscale: Parameter = parameter("positive", default=1.0)

    def _check_structure(self) -> None:
        check_per_input(self.lengthscale, "lengthscale")

    @property
    def _smooth(self) -> bool:
        """Whether the kernel has a finite slope in r² at zero, and so forgives rounding there."""
        return True

    def _profile(self, r2: Array) -> Array:
        raise NotImplementedError

    def _block(self, a: Rows, b: Rows) -> Float[Array, "a b"]:
        scale = 1 / per_input(self.lengthscale, a, "lengthscale")
        return self._profile(squared_distance(a, b, scale, exact=not self._smooth))

    def _diagonal(self, a: Rows) -> Float[Array, " a"]:
        return jnp.ones(len(a), a.dtype)


class RBF(Radial):
    """exp(-r²/2), with r = ‖(x - z)/lengthscale‖.

    Args:
        lengthscale: a scalar, or one per input. scikit-learn's `gamma` is 1/(2·lengthscale²).
    """

    def _profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)


class Matern(Radial):
    """exp(-s), (1 + s)exp(-s) or (1 + s + s²/3)exp(-s), with s = √(2·nu)‖(x - z)/lengthscale‖.

    Args:
        lengthscale: a scalar, or one per input.
        nu: 0.5, 1.5 or 2.5, in the order of the formulas. At 0.5 the kernel has a kink at x = z,
            where its gradient is taken as zero.
    """

    nu: float = static(default=1.5)

    def _check_structure(self) -> None:
        super()._check_structure()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5; got {self.nu!r}. The limit is ovk.RBF.")
        vars(self)["nu"] = float(self.nu)

    @property
    def _smooth(self) -> bool:
        return self.nu > 1

    def _profile(self, r2: Array) -> Array:
        # The root has no derivative at zero. There the series in r² gives all that exist.
        zero = r2 <= 0
        s = math.sqrt(2 * self.nu) * jnp.sqrt(jnp.where(zero, 1, r2))
        if self.nu == 0.5:
            return jnp.where(zero, 1, jnp.exp(-s))
        if self.nu == 1.5:
            return jnp.where(zero, 1 - 1.5 * r2, (1 + s) * jnp.exp(-s))
        return jnp.where(zero, 1 - r2 * (5 / 6 - 25 / 24 * r2), (1 + s + s * s / 3) * jnp.exp(-s))


class RationalQuadratic(Radial):
    """(1 + r²/(2·alpha))^-alpha, with r = ‖(x - z)/lengthscale‖.

    Args:
        lengthscale: a scalar, or one per input.
        alpha: how narrowly the mixed lengthscales spread. The limit of large values is the RBF.
    """

    alpha: Parameter = parameter("positive", default=1.0)

    def _check_structure(self) -> None:
        super()._check_structure()
        check_scalar(self.alpha, "alpha")

    def _profile(self, r2: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(r2 / (2 * self.alpha)))


class Periodic(ScalarKernel):
    """exp(-2 Σⱼ sin²(π(xⱼ - zⱼ)/period)/lengthscale²).

    Args:
        lengthscale: a scalar, or one per input.
        period: a scalar, or one per input.
    """

    lengthscale: Parameter = parameter("positive", default=1.0)
    period: Parameter = parameter("positive", default=1.0)

    def _check_structure(self) -> None:
        check_per_input(self.lengthscale, "lengthscale")
        check_per_input(self.period, "period")

    def _embed(self, X: Array) -> Rows:
        # This is the RBF kernel of points on circles. The remainder is exact, far from zero too.
        period = per_input(self.period, X, "period")
        radius = 1 / per_input(self.lengthscale, X, "lengthscale")
        angle = 2 * jnp.pi * jnp.fmod(X, period) / period
        return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)])

    def _block(self, a: Rows, b: Rows) -> Array:
        return jnp.exp(-0.5 * squared_distance(a, b, jnp.ones_like(b[:1])))
