"""What a minimiser sees of the function that it minimises."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.pytree import Node


class Local(NamedTuple):
    """What else is known of the function near one point. Matrices follow `ravel_pytree`'s order.

    Attributes:
        negligible: a decrease too small to seek. If it is infinite, the tolerance alone decides.
        rounding: a generous bound on what rounding does to the value.
        error: the standard error of the value, if that is random.
        variance: the gradient's covariance is about this times `information`.
        information, bend: two positive semidefinite parts of a stand-in for the Hessian. They may
            be stacks of m blocks, of which block t is for every m-th parameter from t on.
    """

    negligible: Any = jnp.inf
    rounding: Any = 0.0
    error: Any = 0.0
    variance: Any = 0.0
    information: Float[Array, "*m p p"] | None = None
    bend: Float[Array, "*m p p"] | None = None


class Evaluation(NamedTuple):
    value: Array  # on a logarithmic scale, and NaN if a solve failed
    grad: Any
    distance: Array  # from the optimum, by the measure that the tolerance applies to
    objective: Array  # as the user sees it
    extra: Any  # passed on to the next evaluation, which may start its solve from it
    local: Local | None = None

    def is_finite(self) -> Array:
        total = self.value + sum(jnp.sum(leaf) for leaf in jax.tree.leaves(self.grad))
        return jnp.isfinite(total)


class Move(NamedTuple):
    """An optimiser's answer to one evaluation.

    Attributes:
        params: to evaluate next.
        stuck: whether it has given up.
        gain: the decrease that it still expects.
        settled: whether that is lost in the noise of the evaluations.
    """

    params: Any
    state: Any
    stuck: Array
    gain: Any = 0.0
    settled: Any = False


class Objective(Node):
    def evaluate(self, params: Any, extra: Any) -> Evaluation:
        raise NotImplementedError

    def meaning(self, params: Any) -> dict[str, Any]:
        """What the parameters stand for, under the names that the result gives it."""
        raise NotImplementedError


# Over a step this short, the trapezoid rule gives a smooth function's change almost exactly.
_SHORT = 0.03
# The minimum of a function with noise in it is known to about ten times that noise. No decrease
# larger than the second is put down to rounding.
_BLUR, _MOST_ROUNDING = 10, 0.05


def rounding(known: Array, step: Array, change: Array, slopes: Array, local: Local) -> Array:
    """The noise in the values, which depends on the conditioning, and so is measured: by how far a
    short step's `change` strays from the mean of its `slopes`."""
    strays = jnp.abs(change - slopes)
    short = (jnp.max(jnp.abs(step)) <= _SHORT) & jnp.isfinite(strays)
    return jnp.minimum(jnp.maximum(jnp.where(short, strays, 0), known / 2), local.rounding)


def lost_in(noise: Array, gain: Array, local: Local) -> Array:
    return jnp.isfinite(local.negligible) & (gain <= jnp.minimum(_BLUR * noise, _MOST_ROUNDING))
