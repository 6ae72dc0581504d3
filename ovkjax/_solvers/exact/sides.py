"""Changes in the covariance C = K ⊗ B + N ⊗ N′, one side at a time, in the held eigenbases.

Along an eigenvector of the other side, whose eigenvalue is b, a side adds b·kernel + noise to Δ,
and H is diagonal, with Tₐ = 1/(sₐb + 1). So HΔH has the entries TₐTₑ(b·kernel + noise)ₐₑ.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base.autodiff import deviation
from ..._base.linalg import divide, epsilon, mm, symmetrize
from .inverse import noise_change


class Side(NamedTuple):
    """Two matrices, or their diagonals if the side is diagonal. Only their derivatives count."""

    kernel: Float[Array, "r *r"]
    noise: Float[Array, "r *r"]

    @classmethod
    def of(cls, kernel: Array, scale: Array, vectors: Array | None) -> "Side":
        noise, scale = noise_change(scale), lax.stop_gradient(scale)
        if vectors is None:
            return cls(deviation(scale * kernel), noise)
        V = jnp.sqrt(scale)[:, None] * vectors
        matrices = mm(V.T, mm(symmetrize(kernel), V)), mm(vectors.T * noise[None], vectors)
        return cls(*map(deviation, matrices))

    def diagonals(self) -> "Side":
        return self if self.kernel.ndim == 1 else Side(*map(jnp.diagonal, self))

    def diagonal(self, b: Float[Array, " m"]) -> Float[Array, "r m"]:
        """Of its part of Δ."""
        kernel, noise = self.diagonals()
        return jnp.outer(kernel, b) + noise[:, None]

    def square(self, T: Float[Array, "r m"], b: Float[Array, " m"]) -> Float[Array, ""]:
        """tr(HΔHΔ), if only this side changes."""
        if self.kernel.ndim == 1:
            return jnp.sum((T * self.diagonal(b)) ** 2)
        kernel, noise, S = self.kernel, self.noise, T * b[None]
        mixed = kernel * mm(S, S.T) + 2 * noise * mm(S, T.T)
        return jnp.sum(kernel * mixed + noise**2 * mm(T, T.T))

    def divided(self, s: Float[Array, " r"], b: Float[Array, " m"]) -> tuple[Array, Array]:
        """Two matrices with which HΔH, for every b at once, is a sum of terms in Tₐ or Tₑ alone:

            far·(Tₑ - Tₐ) + near·b(Tₐ² + Tₑ²)/2 + noise·(Tₐ + Tₑ)/2.

        bTₐTₑ is the divided difference (Tₑ - Tₐ)/(sₐ - sₑ). At a relative gap δ that has a rounding
        error of eps/δ, and the mean of the two slopes an error of δ², so they meet at δ³ = eps.
        """
        gap, mean, most = s[:, None] - s[None], (s[:, None] + s[None]) / 2, jnp.max(b)
        close = jnp.abs(gap) * most <= epsilon(s) ** (1 / 3) * (mean * most + 1)
        change = self.kernel - mean * self.noise
        return divide(change, jnp.where(close, 0, gap)), jnp.where(close, change, 0)
