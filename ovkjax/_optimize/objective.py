"""What a minimiser sees of the function that it minimises."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base.pytree import Node


class Evaluation(NamedTuple):
    value: Array  # on a logarithmic scale, and NaN if a solve failed
    grad: Any
    distance: Array  # from the optimum, by the measure that the tolerance applies to
    objective: Array  # as the user sees it
    extra: Any  # passed on to the next evaluation, which may start its solve from it

    def is_finite(self) -> Array:
        total = self.value + sum(jnp.sum(leaf) for leaf in jax.tree.leaves(self.grad))
        return jnp.isfinite(total)


class Objective(Node):
    def evaluate(self, params: Any, extra: Any) -> Evaluation:
        raise NotImplementedError
