"""The unpenalised constants of a fit: none, one for each task, or one for all."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base.linalg import divide
from .._base.pytree import Node
from .._data.layouts import Layout


class Intercept(Node):
    """No constant."""

    fitted = False
    # Whether it takes out each task's mean, so that a Kronecker product keeps its structure.
    per_task = False
    # Whether it ties tasks together that the kernel leaves independent.
    couples = False

    def pool(self, totals: Float[Array, " m"]) -> Float[Array, " *g"]:
        """For each constant, the sum over the tasks that it serves."""
        return totals[:0]

    def level(self, means: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " m"]:
        """The constants that best fit tasks with these means and total weights."""
        return jnp.zeros_like(means)

    def columns(self, task: Int[Array, " e"], m: int) -> Bool[Array, "e g"]:
        """Which constant serves each of these entries."""
        return jnp.zeros((len(task), 0), bool)

    def alone(self, present: Bool[Array, "n k"], layout: Layout) -> Any:
        """The entries whose row is all that their constant is estimated from."""
        return False


class TaskIntercept(Intercept):
    fitted = per_task = True

    def pool(self, totals: Array) -> Array:
        return totals

    def level(self, means: Array, mass: Array) -> Array:
        # A task with no rows takes the mean of the others.
        return jnp.where(mass > 0, means, jnp.sum(means) / jnp.sum(mass > 0).astype(means.dtype))

    def columns(self, task: Array, m: int) -> Array:
        return jax.nn.one_hot(task, m, dtype=bool)

    def alone(self, present: Array, layout: Layout) -> Array:
        return layout.spread(layout.total(present.astype(jnp.int32))) == 1


class SharedIntercept(Intercept):
    fitted = couples = True

    def pool(self, totals: Array) -> Array:
        return totals.sum()

    def level(self, means: Array, mass: Array) -> Array:
        return jnp.broadcast_to(divide(jnp.sum(mass * means), jnp.sum(mass)), means.shape)

    def columns(self, task: Array, m: int) -> Array:
        return jnp.ones((len(task), 1), bool)

    def alone(self, present: Array, layout: Layout) -> Array:
        return jnp.sum(jnp.any(present, 1)) == 1


def read_intercept(intercept: Any) -> Intercept:
    if isinstance(intercept, bool | np.bool_):
        return TaskIntercept() if intercept else Intercept()
    if isinstance(intercept, str) and intercept == "shared":
        return SharedIntercept()
    raise ValueError(f'intercept must be False, True or "shared"; got {intercept!r}.')
