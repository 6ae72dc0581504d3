"""A stationary kernel's first two derivatives in δ = x - z, in O(d) numbers a pair."""

from functools import reduce

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.pytree import Node

# A vector for each pair of rows. Components lead, so that each is a contiguous tile.
Vectors = Float[Array, "d a b"]


class Jet(Node):
    """k, ∇k and ∇∇ᵀk = diag(diagonal) + Σ uvᵀ, over the pairs (u, v) in `outer`."""

    value: Float[Array, "a b"]
    gradient: Vectors
    diagonal: Vectors
    outer: tuple[tuple[Vectors, Vectors], ...]

    def scaled(self, factor: Float[Array, "..."]) -> "Jet":
        """Times a scalar, or a number for each pair that is taken as constant."""
        each = jnp.broadcast_to(factor, self.value.shape)[None]
        outer = tuple((each * u, v) for u, v in self.outer)
        return Jet(factor * self.value, each * self.gradient, each * self.diagonal, outer)

    def __add__(self, other: "Jet") -> "Jet":
        return Jet(
            self.value + other.value,
            self.gradient + other.gradient,
            self.diagonal + other.diagonal,
            self.outer + other.outer,
        )

    def __mul__(self, other: "Jet") -> "Jet":
        """Leibniz's rule."""
        total = self.scaled(other.value) + other.scaled(self.value)
        mixed = (self.gradient, other.gradient), (other.gradient, self.gradient)
        return total._replace(value=self.value * other.value, outer=total.outer + mixed)

    def entry(self, s: int, t: int) -> Float[Array, "a b"]:
        """Of the Hessian."""
        total = reduce(jnp.add, (u[s] * v[t] for u, v in self.outer))
        return total + self.diagonal[s] if s == t else total

    def times(self, c: Float[Array, "d #a #b"]) -> Vectors:
        """The Hessian times a vector."""
        parts = (u * jnp.sum(v * c, 0, keepdims=True) for u, v in self.outer)
        return reduce(jnp.add, parts, self.diagonal * c)

    def curvatures(self) -> Vectors:
        """The Hessian's diagonal."""
        return reduce(jnp.add, (u * v for u, v in self.outer), self.diagonal)
