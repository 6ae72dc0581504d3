"""Kernels of the scaled distance r = ‖(x - z)/lengthscale‖, and the periodic kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base.linalg import epsilon
from .._base.pytree import parameter, static
from .base import Parameter, check_scalar
from .distance import absolute_distance, squared_distance
from .jet import Jet, Vectors
from .scalar import Rows, ScalarKernel, check_per_input, per_input

# Frequencies, and the logarithms of their weights.
Spectrum = tuple[Float[Array, "f d"], Float[Array, " f"]]
# Frequencies are drawn with 1 + this/d times their variance, which costs a third of their number.
_WIDER = 3


class Radial(ScalarKernel):
    lengthscale: Parameter = parameter("positive", default=1.0)

    def _check_structure(self) -> None:
        check_per_input(self.lengthscale, "lengthscale")

    @property
    def _smooth(self) -> bool:
        """Whether the kernel has a finite slope in r² at zero, and so forgives rounding there."""
        return True

    def _anchored(self, d: int) -> np.ndarray:
        return np.full(d, self._supplied)

    def _profile(self, r2: Array) -> Array:
        raise NotImplementedError

    def _block(self, a: Rows, b: Rows) -> Float[Array, "a b"]:
        scale = 1 / per_input(self.lengthscale, a, "lengthscale")
        return self._profile(squared_distance(a, b, scale, exact=not self._smooth))

    def _diagonal(self, a: Rows) -> Float[Array, " a"]:
        per_input(self.lengthscale, a, "lengthscale")  # raises for a wrong shape
        return jnp.ones(len(a), a.dtype)

    def _coordinates(self, a: Rows) -> Array:
        return super()._coordinates((a - a[:1]) / per_input(self.lengthscale, a, "lengthscale"))

    def _spectrum(self, key: Array, count: int, X: Array) -> Spectrum:
        """Normal vectors, each with its own rate. Near the data a posterior is made of the rare
        high frequencies, so those are drawn more often, and weigh less."""
        first, second = jax.random.split(key)
        d = X.shape[1]
        z, width = jax.random.normal(first, (count, d), X.dtype), 1 + _WIDER / d
        rates, logs = self._rates(second, count, X.dtype)
        logs += (d * math.log(width) - (width - 1) * jnp.sum(z * z, 1)) / 2
        return z * jnp.sqrt(width * rates)[:, None], logs

    def _rates(self, key: Array, count: int, dtype: Any) -> tuple[Array, Array]:
        """Draws of s, and the logarithms of their weights, where the profile is the mean of
        exp(-s·r²/2)."""
        raise NotImplementedError

    def _in_phase(self, X: Array) -> Array:
        """The inputs that `_spectrum`'s frequencies multiply."""
        return X / per_input(self.lengthscale, X, "lengthscale")

    def _slopes(self, r2: Array) -> tuple[Array, Array]:
        """-2 times the profile's first derivative in r², and 4 times its second."""
        raise NotImplementedError

    def _check_hessian(self) -> None:
        if not self._smooth:
            raise ValueError(
                "A field's kernel must be twice differentiable, and Matern with nu=0.5 has a kink "
                "at x = z. Use nu=1.5 or nu=2.5."
            )

    def _jet(self, delta: Vectors) -> Jet:
        scale = 1 / _per_component(self.lengthscale, delta, "lengthscale")
        r2, u = _total((delta * scale) ** 2), delta * scale * scale
        first, second = (slope[None] for slope in self._slopes(r2))
        return Jet(self._profile(r2), -first * u, -first * scale**2, ((second * u, u),))


def _per_component(value: Array, delta: Vectors, name: str) -> Float[Array, "d 1 1"]:
    return per_input(value, delta.reshape(len(delta), -1).T, name).reshape(-1, 1, 1)


def _total(x: Vectors) -> Float[Array, "a b"]:
    # A few additions fuse with their neighbours, which a reduction does not.
    return sum(x[1:], x[0]) if len(x) <= 4 else x.sum(0)


class RBF(Radial):
    """exp(-r²/2), with r = ‖(x - z)/lengthscale‖.

    Args:
        lengthscale: a scalar, or one per input. scikit-learn's `gamma` is 1/(2·lengthscale²).
    """

    _over_inputs = "product"

    def _profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)

    def _slopes(self, r2: Array) -> tuple[Array, Array]:
        return (self._profile(r2),) * 2

    def _rates(self, key: Array, count: int, dtype: Any) -> tuple[Array, Array]:
        return jnp.ones(count, dtype), jnp.zeros(count, dtype)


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

    def _slopes(self, r2: Array) -> tuple[Array, Array]:
        s2 = 2 * self.nu * r2
        s = _root(s2)
        if self.nu == 2.5:
            return 5 / 3 * _once_smooth(s2), 25 / 3 * jnp.exp(-s)
        # The pole multiplies δδᵀ, so the Hessian's share of it vanishes at zero.
        return 3 * jnp.exp(-s), jnp.where(s == 0, 0, 9 * jnp.exp(-s) / jnp.where(s == 0, 1, s))

    def _rates(self, key: Array, count: int, dtype: Any) -> tuple[Array, Array]:
        # s is nu over a Gamma(nu) variable. One of a smaller shape gives a longer tail.
        shape = max(self.nu / 2, 0.5)
        logs = jax.random.loggamma(key, shape, (count,), dtype)
        weights = (self.nu - shape) * logs + math.lgamma(shape) - math.lgamma(self.nu)
        return self.nu * jnp.exp(-logs), weights


def _root(s2: Array) -> Array:
    """√s², taken as zero below the precision, where powers of its inverse would overflow."""
    zero = s2 <= epsilon(s2) ** 2
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, s2)))


@jax.custom_jvp
def _once_smooth(s2: Array) -> Array:
    """(1 + s)exp(-s). Differentiating it through the root would cancel near zero."""
    return (1 + _root(s2)) * jnp.exp(-_root(s2))


_once_smooth.defjvps(lambda change, _, s2: -0.5 * jnp.exp(-_root(s2)) * change)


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

    def _slopes(self, r2: Array) -> tuple[Array, Array]:
        base = 1 + r2 / (2 * self.alpha)
        first = self._profile(r2) / base
        return first, (1 + 1 / self.alpha) * first / base

    def _rates(self, key: Array, count: int, dtype: Any) -> tuple[Array, Array]:
        rates = jnp.exp(jax.random.loggamma(key, self.alpha, (count,), dtype)) / self.alpha
        return jnp.maximum(rates, jnp.finfo(dtype).tiny), jnp.zeros(count, dtype)


class Laplacian(Radial):
    """exp(-Σⱼ |xⱼ - zⱼ|/lengthscale), a product of a rough kernel on each input.

    Its functions may change sharply along one input, as a tree's do, which suits many tables. With
    one input it is `Matern(nu=0.5)`. Where two inputs are equal, its gradient is taken as zero.

    Args:
        lengthscale: a scalar, or one per input. scikit-learn's `gamma` is 1/lengthscale.
    """

    _over_inputs = "product"

    def _block(self, a: Rows, b: Rows) -> Array:
        return jnp.exp(-absolute_distance(a, b, 1 / per_input(self.lengthscale, a, "lengthscale")))

    def _check_hessian(self) -> None:
        raise ValueError(
            "A field's kernel must be twice differentiable, and Laplacian has a kink at x = z. Use "
            "Matern with nu=1.5 or nu=2.5."
        )

    def _spectrum(self, key: Array, count: int, X: Array) -> Spectrum:
        return jax.random.cauchy(key, (count, X.shape[1]), X.dtype), jnp.zeros(count, X.dtype)


class Periodic(ScalarKernel):
    """exp(-2 Σⱼ sin²(π(xⱼ - zⱼ)/period)/lengthscale²).

    Args:
        lengthscale: a scalar, or one per input.
        period: a scalar, or one per input. It is required.
    """

    lengthscale: Parameter = parameter("positive", default=1.0)
    period: Parameter = parameter("positive", default=None)
    _over_inputs = "product"

    def _check_structure(self) -> None:
        if self.period is None:
            raise ValueError("Periodic needs period=. Its first argument is the lengthscale.")
        check_per_input(self.lengthscale, "lengthscale")
        check_per_input(self.period, "period")

    def _anchored(self, d: int) -> np.ndarray:
        return np.full(d, self._supplied)

    def _embed(self, X: Array) -> Rows:
        # This is the RBF kernel of points on circles.
        radius, angle = 1 / per_input(self.lengthscale, X, "lengthscale"), self._in_phase(X)
        return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)])

    def _block(self, a: Rows, b: Rows) -> Array:
        return jnp.exp(-0.5 * squared_distance(a, b, jnp.ones_like(b[:1])))

    def _spectrum(self, key: Array, count: int, X: Array) -> Spectrum:
        """Each is the difference of two Poisson counts. Those have no derivative in their mean, so
        the weights, which are one, carry it."""
        mean = 0.5 / per_input(self.lengthscale, X, "lengthscale") ** 2
        held = jax.lax.stop_gradient(mean)
        up, down = jax.random.poisson(key, held[None], (2, count, X.shape[1])).astype(X.dtype)
        return up - down, jnp.sum((up + down) * jnp.log(mean / held) - 2 * (mean - held), 1)

    def _in_phase(self, X: Array) -> Array:
        period = per_input(self.period, X, "period")
        return (
            2 * jnp.pi * jnp.fmod(X, period) / period
        )  # the remainder is exact, far from zero too

    def _check_hessian(self) -> None:
        pass

    def _jet(self, delta: Vectors) -> Jet:
        period = _per_component(self.period, delta, "period")
        weight = _per_component(self.lengthscale, delta, "lengthscale") ** -2
        rate = 2 * jnp.pi / period
        angle = rate * jnp.fmod(delta, period)
        k = jnp.exp(-2 * _total(weight * jnp.sin(angle / 2) ** 2))
        slope, bend = -weight * rate * jnp.sin(angle), -weight * rate**2 * jnp.cos(angle)
        return Jet(k, k[None] * slope, k[None] * bend, ((k[None] * slope, slope),))
