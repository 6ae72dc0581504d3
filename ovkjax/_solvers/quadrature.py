"""Lanczos quadrature for a logarithm, from the coefficients of conjugate gradients.

CG's step lengths α and ratios β are the factors T = LDLᵀ of Lanczos's tridiagonal matrix, and
e₁ᵀlog(T)e₁ is Gauss's rule for a quadratic form in the logarithm of the preconditioned system
(Ubaru, Chen and Saad, 2017, "Fast estimation of tr(f(A)) via stochastic Lanczos quadrature").

T is never formed. Since log x = ∫ 1/(1 + t) - 1/(x + t) dt, it is enough to know e₁ᵀ(T + t)⁻¹e₁ on
a grid of t, and each step adds one positive term to that.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .._base.pytree import select

# The trapezoid rule in log t is off by exp(-2π²/spacing), and these ends lie sixteen digits from 1.
_SPACING = 0.75
_NODES = np.exp(np.arange(-48, 48) * _SPACING)


class Quadrature(NamedTuple):
    """One for each independent system. `value` is e₁ᵀlog(T)e₁, for the steps so far."""

    value: Float[Array, " *g"]
    carried: Float[Array, "*g t"]  # the next pivot of T + t, less 1/α and t, over β
    weight: Float[Array, "*g t"]  # the next term's numerator, over β

    @classmethod
    def start(cls, like: Float[Array, " *g"]) -> "Quadrature":
        zeros = jnp.zeros((*like.shape, len(_NODES)), like.dtype)
        return cls(jnp.zeros_like(like), zeros, zeros + 1)

    def after(self, alpha: Array, beta: Array, active: Bool[Array, " *g"]) -> "Quadrature":
        """With one more step. β is zero in the first."""
        t = _NODES.astype(alpha.dtype).reshape((1,) * alpha.ndim + (-1,))
        alpha, first = jnp.where(active, alpha, 1), beta == 0
        a, b = alpha[..., None], beta[..., None]
        shift = t + b * self.carried
        weight, ratio = jnp.where(b == 0, 1, b * self.weight), 1 / (1 + a * shift)
        term = jnp.where(first, jnp.log(alpha), _SPACING * jnp.sum(weight * a * ratio * t, -1))
        rest = select(active[..., None], (shift * ratio, weight * ratio**2), self[1:])
        return Quadrature(self.value - jnp.where(active, term, 0), *rest)
