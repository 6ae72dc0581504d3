"""The average information, which stands in for the Hessian of the evidence.

With c = Hy and vₐ = (∂C/∂θₐ)c for the covariance C, it is vₐᵀHv_b/(2yᵀc), once each v has lost its
part along y, which only changes the amplitude (Gilmour, Thompson and Cullis, 1995, "Average
information REML"). It is positive semidefinite, and costs a rough solve for each parameter.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import divide, einsum, symmetrize
from .._base.pytree import Node
from .._base.tiles import map_batched
from .._ridge.problem import Problem
from .._solvers import cg, policy
from .._solvers.system import DualSystem, Inverse

# Newton's steps forgive a matrix that is off by a few percent.
_AIM, _MOST_PASSES = 1e-2, 12


class Worked(Node):
    """What one evaluation of the evidence has worked out.

    Attributes:
        y, coef: the centred targets, in any unit, and Hy.
        error: the standard error of the value.
        variance: the covariance of the gradient is about this times the information.
    """

    problem: Problem
    inverse: Inverse
    shift: Array
    y: Float[Array, "n k"]
    coef: Float[Array, "n k"]
    error: Any = 0.0
    variance: Any = 0.0

    @property
    def batch(self) -> int:
        return self.problem.solves_at_once()

    @property
    def misfit(self) -> Float[Array, ""]:
        """The training residuals' share of the targets, in units of each entry's noise."""
        scale = self.problem.on_entries(self.shift).scale
        return jnp.sqrt(jnp.sum(divide(self.coef**2, scale)) / jnp.sum(scale * self.y**2))

    def information(
        self, changes: Callable[[Callable[[DualSystem], Array]], Float[Array, "p n k"]]
    ) -> Float[Array, "p p"]:
        """`changes(f)` is the derivative of a function of the system, in each parameter."""
        system, y, c = self.problem.on_entries(self.shift), self.y, self.coef
        v = changes(lambda moved: moved.product(c) + divide(c, moved.scale))
        v -= einsum("pnk,nk->p", v, c)[:, None, None] * y[None] / jnp.sum(y * c)
        route = policy.loosened(self.problem.route, _AIM)
        route = replace(route, by_task=False)
        if route.max_iter:
            route = route.changing(max_iter=min(route.max_iter, _MOST_PASSES))

        def solve(v: Array) -> tuple[Array, Array]:
            rhs = system.lower(v)
            if not route.max_iter:  # an exact inverse needs no residual for so few digits
                return system.project(self.inverse(rhs)), rhs
            z, product, *_ = cg.solve(system, self.inverse, route, rhs)
            return z, z + system.lower(product)

        z, Mz = map_batched(solve, v, self.batch)
        return symmetrize(einsum("pnk,qnk->pq", z, Mz)) / (2 * jnp.sum(y * c))
