"""The average information, which stands in for the Hessian of the evidence.

With c = Hy and vₐ = (∂C/∂θₐ)c for the covariance C, it is vₐᵀHv_b/(2yᵀc), once each v has lost its
part along y, which only changes the amplitude (Gilmour, Thompson and Cullis, 1995, "Average
information REML"). It is positive semidefinite, and costs a rough solve for each parameter.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import divide, einsum, magnitude, symmetrize
from .._base.pytree import Node, static
from .._base.tiles import map_batched
from .._ridge.problem import Problem
from .._solvers import cg, policy
from .._solvers.system import DualSystem, Inverse

# Newton's steps forgive a matrix that is off by a few percent.
_AIM, _MOST_PASSES = 1e-2, 12


def centered(system: DualSystem, y: Float[Array, "n k"]) -> tuple[Array, Array]:
    """y without its intercept and absent entries, in a unit that keeps its squares in range, and
    that unit."""
    y = jnp.where(system.root > 0, system.center(jnp.where(system.root > 0, y, 0)), 0)
    unit = magnitude(y)
    return y / unit, unit


class Worked(Node):
    """What one evaluation of the evidence has worked out.

    Attributes:
        y, coef: the centred targets, in any unit, and Hy.
        error: the standard error of the value.
        variance: the covariance of the gradient is about this times the information.
        batch: how many right-hand sides to take at once.
    """

    problem: Problem
    inverse: Inverse
    shift: Array
    y: Float[Array, "n k"]
    coef: Float[Array, "n k"]
    error: Float[Array, ""]
    variance: Float[Array, ""]
    batch: int = static()

    def information(
        self, changes: Callable[[Callable[[DualSystem], Array]], Float[Array, "p n k"]]
    ) -> Float[Array, "p p"]:
        """`changes(f)` is the derivative of a function of the system, in each parameter."""
        system, y, c = self.problem.on_entries(self.shift), self.y, self.coef
        v = changes(lambda moved: moved.product(c) + divide(c, moved.scale))
        v -= einsum("pnk,nk->p", v, c)[:, None, None] * y[None] / jnp.sum(y * c)
        route = policy.loosened(self.problem.route, _AIM)
        route = replace(route, max_iter=min(route.max_iter, _MOST_PASSES), by_task=False)

        def solve(v: Array) -> tuple[Array, Array]:
            z, product, *_ = cg.solve(system, self.inverse, route, system.lower(v))
            return z, z + system.lower(product)

        z, Mz = map_batched(solve, v, self.batch)
        return symmetrize(einsum("pnk,qnk->pq", z, Mz)) / (2 * jnp.sum(y * c))
