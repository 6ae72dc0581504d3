"""How a problem is to be solved, and how the solve ended."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.pytree import Node
from .methods.base import Method

# Results and files hold a route as its place here, so the list only grows at its end.
NAMES = (
    "unknown",
    "eigen",
    "cholesky",
    "thin",
    "cg",
    "cg-joint",
    "feature-cholesky",
    "feature-cg",
    "nystrom",
    "task-cholesky",
    "task-eigen",
    "feature-each",
    "each-cholesky",
    "each-thin",
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Route:
    """What the policy decided.

    Attributes:
        aim, tol: steps aim at one relative residual, and the true residual must reach the other.
        by_task: whether every task must also reach them on the scale of its own targets.
        batch: how many λ to solve at once.
        block: how many independent tasks to solve at once, or zero for all.
        smoother: whether to solve for the held-out rows' smoother, and not for the outputs.
    """

    method: Method
    aim: float
    tol: float
    by_task: bool = False
    batch: int = 1
    block: int = 0
    smoother: bool = False

    @property
    def max_iter(self) -> int:
        return self.method.max_iter

    @property
    def in_features(self) -> bool:
        return self.method.in_features

    @property
    def code(self) -> np.int32:
        return np.int32(NAMES.index(self.method.name))

    def changing(self, **options: Any) -> "Route":
        """With other options for its method."""
        return replace(self, method=replace(self.method, **options))


class SolveInfo(Node):
    """How a solve ended.

    Attributes:
        converged: whether it met its tolerance. Every task must also meet it on the scale of its
            own targets.
        residual: ‖y - f - nλc‖/‖y‖ over the observed entries, from a real product with the
            solution. The norms are weighted, and an intercept's mean is taken out of y. A solve
            in feature space reports the residual of its normal equations, and a classifier that
            of its optimality conditions.
        iterations: steps of conjugate gradients, each one pass over the kernel. Zero if direct.
            For a classifier, Newton steps.
    """

    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    # An array, so that results of different routes have one structure, as `lax.cond` demands.
    _route: Any = np.int32(0)

    @property
    def route(self) -> str:
        """The name of the method that was used, such as "cholesky" or "cg". The manual lists them.

        It is "unknown" for a model that release 0.1.0 saved. A batch's names are joined by commas.
        """
        if checks.is_traced(self._route):
            raise ValueError("route is a string: return the result from jit, and read it there.")
        return ", ".join(NAMES[code] for code in np.unique(self._route))


def worst_of(infos: SolveInfo) -> SolveInfo:
    """Over the leading axis."""
    converged, residual = infos.converged.all(0), infos.residual.max(0)
    return SolveInfo(converged, residual, infos.iterations.max(0), infos._route[0])
