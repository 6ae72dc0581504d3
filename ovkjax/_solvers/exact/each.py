"""A Cholesky factor for each of many independent tasks, within a budget of memory.

The factors are kept if the route has room for them all. Otherwise each use factors anew, a few
tasks at a time, so that the memory does not grow with their number.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import lapack
from ..._base.pytree import Node, static
from ..._base.tiles import map_batched
from ..route import Route


class Matrices(Node):
    """What the tasks' matrices are made of in common."""

    def at(self, own: Any) -> Float[Array, "e e"]:
        """The positive definite matrix of the task that has these arrays of its own."""
        raise NotImplementedError


class Factors(Node):
    matrices: Any
    own: Any  # arrays that lead with the tasks
    upper: Float[Array, "m e e"] | None
    together: int = static()

    @classmethod
    def of(cls, matrices: Matrices, own: Any, route: Route) -> "Factors":
        factors = cls(matrices, own, None, route.together)
        return factors._replace(upper=factors.map(lambda U, _: U)) if route.kept else factors

    def map(self, function: Callable[..., Any], *items: Any) -> Any:
        """`function(U, own, *items)` for each task, where UᵀU is its matrix."""

        def one(task: Any) -> Any:
            U, own, items = task
            return function(lapack.factor(self.matrices.at(own)) if U is None else U, own, *items)

        return map_batched(one, (self.upper, self.own, items), self.together)


def plus_identity(matrix: Float[Array, "e e"]) -> Float[Array, "e e"]:
    # A constant identity would be hoisted out of a loop, and stored.
    index = lax.optimization_barrier((jnp.arange(len(matrix)), matrix[0, 0]))[0]
    return matrix + (index[:, None] == index[None]).astype(matrix.dtype)
