"""A Cholesky factor for each of many independent tasks, within a budget of memory.

The factors are kept if there is room for them all. Otherwise each use factors anew, a few
tasks at a time, so that the memory does not grow with their number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._base import lapack, loops
from ..._base.linalg import einsum
from ..._base.pytree import Node, static, take
from ..._base.tiles import length, map_batched, split

# A matrix of no more than this order is inverted whole.
_WHOLE = 128


@jax.tree_util.register_static
@dataclass(frozen=True)
class Turns:
    """Whether all the tasks' factors are kept, and how many are worked on at once."""

    kept: bool = False
    together: int = 1

    def matrices(self, count: int) -> int:
        """How many are held for so many tasks. Factoring one takes four."""
        return count * self.kept + 4 * min(self.together, count)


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
    def of(cls, matrices: Matrices, own: Any, turns: Turns) -> "Factors":
        factors = cls(matrices, own, None, turns.together)
        return factors._replace(upper=factors.map(lambda U, _: U)) if turns.kept else factors

    @property
    def count(self) -> int:
        return length(self.own)

    def _one(self, function: Callable[..., Any], task: Any) -> Any:
        U, own, *items = task
        return function(lapack.factor(self.matrices.at(own)) if U is None else U, own, *items)

    def map(self, function: Callable[..., Any], *items: Any) -> Any:
        """`function(U, own, *items)` for each task, where UᵀU is its matrix."""
        tasks = self.upper, self.own, *items
        one = jax.checkpoint(partial(self._one, function), prevent_cse=False)
        return map_batched(one, tasks, self.together)

    def map_and_sum(self, function: Callable[..., Any]) -> tuple[Any, Any]:
        """The same for a function with two results. The first is stacked, and the second summed."""
        step, tasks = partial(self._one, function), (self.upper, self.own)
        shapes = jax.eval_shape(step, take(tasks, 0))[1]
        zero = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

        def alone(total: Any, task: Any) -> Any:
            result, part = step(task)
            return jax.tree.map(jnp.add, total, part), result

        def together(total: Any, block: Any) -> Any:
            (results, parts), real = jax.vmap(step)(block[0]), block[1]
            return jax.tree.map(lambda a, b: a + einsum("i,i...", real, b), total, parts), results

        if self.together == 1:
            return loops.scan(alone, zero, tasks)[::-1]
        real = jnp.ones(self.count, jax.tree.leaves(zero)[0].dtype)
        blocks = split(tasks, self.together), split(real, self.together, "constant")
        total, results = loops.scan(together, zero, blocks)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.count], results), total


def inverse_of(U: Float[Array, "e e"]) -> Float[Array, "e e"]:
    """(UᵀU)⁻¹. Many tasks share its program, so even a small one is worth halving twice."""
    return lapack.factored_inverse(U, whole=max(_WHOLE, -(-len(U) // 4)))
