"""Random features whose inner products have a kernel as their mean.

A stationary kernel is the mean of cos(ω·(x - z)) over its spectral density (Rahimi and Recht, 2007,
"Random features for large-scale kernel machines"), and a product adds its factors' frequencies.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import mm
from .._base.pytree import Node
from .columns import Columns
from .custom import Features
from .dot import Linear
from .scalar import Product, ScalarKernel, Scaled, Sum
from .stationary import Periodic, Radial


class Summand(NamedTuple):
    """A multiple of a product of kernels. Each factor comes with the inputs as it sees them."""

    scale: Any
    factors: tuple[tuple[Any, Float[Array, "k d"]], ...]

    @property
    def is_linear(self) -> bool:
        return any(isinstance(kernel, Linear) for kernel, _ in self.factors)


def refusal(what: str) -> ValueError:
    return ValueError(
        f"draw cannot take {what}. It takes Separable kernels of RBF, Matern, RationalQuadratic, "
        "Laplacian, Periodic and Linear, their sums and multiples, products of all but Linear, and "
        "Columns and Features of these. Use sample, which takes any kernel, at given inputs."
    )


def summands(kernel: ScalarKernel, X: Float[Array, "k d"]) -> list[Summand]:
    if kernel._supplied:
        raise refusal(type(kernel).__name__)
    match kernel:
        case Sum():
            return summands(kernel.left, X) + summands(kernel.right, X)
        case Product():
            left, right = summands(kernel.left, X), summands(kernel.right, X)
            if any(summand.is_linear for summand in left + right):
                raise refusal("a product with Linear")
            return [Summand(a.scale * b.scale, a.factors + b.factors) for a in left for b in right]
        case Scaled():
            return [s._replace(scale=kernel.scale * s.scale) for s in summands(kernel.base, X)]
        case Columns() | Features():
            return summands(kernel.base, kernel._select(X))
        case Radial() | Periodic() | Linear():
            return [Summand(1.0, ((kernel, X),))]
    raise refusal(type(kernel).__name__)


class Waves(Node):
    """heights·cos(Σ ω·x + phases), with an ω for each factor of a product."""

    frequencies: tuple[Float[Array, "f d"], ...]
    phases: Float[Array, " f"]
    heights: Float[Array, " f"]

    @classmethod
    def of(cls, summand: Summand, key: Array, count: int) -> "Waves":
        first, *keys = jax.random.split(key, 1 + len(summand.factors))
        pairs = zip(summand.factors, keys, strict=True)
        frequencies, logs = zip(*(k._spectrum(key, count, X) for (k, X), key in pairs), strict=True)
        phases = jax.random.uniform(first, (count,), logs[0].dtype, 0, 2 * jnp.pi)
        return cls(frequencies, phases, (2 / count) ** 0.5 * jnp.exp(sum(logs) / 2))


def features(summand: Summand, waves: Waves | None) -> Float[Array, "k f"]:
    """`Linear` has its own, and needs no waves."""
    if waves is None:
        ((kernel, X),) = summand.factors
        return summand.scale**0.5 * kernel._features(kernel._embed(X))
    angles = waves.phases[None]
    for (kernel, X), frequencies in zip(summand.factors, waves.frequencies, strict=True):
        angles += mm(kernel._in_phase(X), frequencies.T)
    return summand.scale**0.5 * waves.heights[None] * jnp.cos(angles)
