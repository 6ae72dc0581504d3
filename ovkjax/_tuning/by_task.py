"""The average information where tasks are independent, and each has parameters of its own.

Such a parameter changes only its task's covariance. So moving it in all tasks at once gives every
task's derivative, each in its own entries (Curtis, Powell and Reid, 1974, "On the estimation of
sparse Jacobian matrices"). Banded ridge then takes a solve for each band, not for each band and
output. If no parameter is shared, the information has a block for each task and nothing else.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .._base.linalg import divide, symmetrize
from .._base.tiles import map_batched
from .._evidence.information import Worked
from .search import Search
from .transforms import Free


def is_per_task(name: str, value: Any) -> bool:
    """Whether a parameter holds a value for each task, given that every output is diagonal."""
    return (name == "lam" or name.endswith("output.diagonal")) and value.ndim == 1


def own_names(params: Free) -> list[str]:
    return [name for name, value in params.items() if is_per_task(name, value)]


class TaskSearch(Search):
    """For the exact evidence, with diagonal output kernels and no shared intercept."""

    def _outputs(self, params: Free) -> dict[int, Array]:
        return {}  # the parameters are logarithms of B's entries, whose gradient is at hand

    def _curvature(
        self, params: Free, grad: Free, in_outputs: dict[int, Array], worked: Worked
    ) -> tuple[Array, Array]:
        blocks, along = self._by_task(params, worked)
        quadratic, bend = jnp.sum(worked.y * worked.coef), self._own_bend(params, grad)
        if len(own_names(params)) < len(params):
            return _assembled(params, blocks, along, quadratic), jnp.diag(bend)
        # The amplitude is held, which shortens no step: each task's own scale makes up for it.
        information = jax.vmap(symmetrize)(blocks.T) / (2 * quadratic)
        return information, jax.vmap(jnp.diag)(bend.reshape(len(params), -1).T)

    def _by_task(
        self, params: Free, worked: Worked
    ) -> tuple[Float[Array, "q q m"], Float[Array, "q m"]]:
        """Each task's share of vₐᵀHv_b and of vₐᵀc, where a task's own parameters move together."""
        own, c, system = own_names(params), worked.coef, worked.problem.on_entries(worked.shift)
        point, unravel = ravel_pytree(params | dict.fromkeys(own, jnp.zeros((), c.dtype)))

        def product(point: Array) -> Array:
            new = unravel(point)
            kernel, lam = self.decode(new | {name: params[name] + new[name] for name in own})
            if self.pooled is not None:  # such a task's own parameter is unused
                lam = jnp.where(self.pooled & ~self.pooled.all(), lax.stop_gradient(lam), lam)
            moved = self.criterion.system(self.at(kernel, lam))
            return moved.product(c) + divide(c, moved.scale)

        def solve(direction: Array) -> tuple[Array, Array]:
            v = system.lower(jax.jvp(product, (point,), (direction,))[1])
            return v, system.project(worked.inverse(v))

        # A shared parameter may move K, whose tiles are then held for each direction.
        batch = worked.batch if len(own) == len(params) else 1
        v, z = map_batched(solve, jnp.eye(len(point), dtype=c.dtype), batch)
        totals = jax.vmap(system.layout.total)
        return lax.map(lambda z: totals(z[None] * v), z), totals(v * system.unlift(c)[None])


def _assembled(params: Free, blocks: Array, along: Array, quadratic: Array) -> Float[Array, "p p"]:
    """The information of all the parameters, with the amplitude's part taken out."""
    own, directions = own_names(params), [-1]
    tasks: list[int] = []
    for name in sorted(params):
        size, first = len(ravel_pytree(params[name])[0]), directions[-1] + 1
        directions += [first] * size if name in own else range(first, first + size)
        tasks += range(size) if name in own else [-1] * size
    direction, task = np.array(directions[1:]), np.array(tasks)
    # A shared parameter's task is -1, where the sum over the tasks is put.
    blocks, along = (jnp.concatenate([x, x.sum(-1, keepdims=True)], -1) for x in (blocks, along))
    s, t = task[:, None], task[None]
    products = blocks[direction[:, None], direction[None], jnp.maximum(s, t)]
    products = jnp.where(jnp.equal(s, t) | (jnp.minimum(s, t) < 0), products, 0)
    g = along[direction, task]
    return symmetrize(products - jnp.outer(g, g) / quadratic) / (2 * quadratic)
