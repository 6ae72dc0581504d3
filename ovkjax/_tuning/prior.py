"""What is believed of the free parameters before the data are seen."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int

from .._base.linalg import divide
from .._base.pytree import Node
from .transforms import Free

# The curvature of the wall at a bound. The objective's slopes are below one, so a search ends
# within a hundredth of the bound, and is then put on it.
_WALL = 100


class Prior(Node):
    """A normal prior, bounds, and a choice of what moves. All may be traced, so that searches which
    differ only in these share their programs. The vectors follow `ravel_pytree`'s order.

    Attributes:
        mean: of the prior, and the value of a parameter that is not `free`.
        precision: of the prior, which is flat where that is zero.
        groups: parameters with the same number, if it is not negative, lie about their own mean and
            not about `mean`. The numbers are below 2p.
    """

    mean: Float[Array, " p"]
    precision: Float[Array, " p"]
    low: Float[Array, " p"]
    high: Float[Array, " p"]
    free: Bool[Array, " p"]
    groups: Int[Array, " p"] | None = None

    def confined(self, params: Free) -> Free:
        x, unravel = ravel_pytree(params)
        return unravel(jnp.where(self.free, jnp.clip(x, self.low, self.high), self.mean))

    def holding(self, params: Free) -> Free:
        """The same values, with no derivative in those that are not free."""
        x, unravel = ravel_pytree(params)
        return unravel(jnp.where(self.free, x, lax.stop_gradient(x)))

    def cost(self, params: Free, entries: Array) -> Array:
        """What it adds to an objective that is in nats for each of so many entries."""
        x = ravel_pytree(params)[0]
        beyond = x - jnp.clip(x, self.low, self.high)
        center = self.mean
        if self.groups is not None:
            sums = (jax.ops.segment_sum(v, self.groups, 2 * len(x)) for v in (x, jnp.ones_like(x)))
            center = jnp.where(self.groups < 0, center, divide(*sums)[self.groups])
        each = self.precision * (x - center) ** 2 / entries + _WALL * beyond**2
        return jnp.sum(jnp.where(self.free, each, 0)) / 2

    def curvature(self, params: Free, entries: Array) -> Float[Array, " p"]:
        x = ravel_pytree(params)[0]
        return self.precision / entries + jnp.where((x < self.low) | (x > self.high), _WALL, 0)
