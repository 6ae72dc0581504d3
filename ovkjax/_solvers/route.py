"""How a problem is to be solved, and how the solve ended."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.pytree import Node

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
        name: one of `NAMES`.
        aim, tol: steps aim at one relative residual, and the true residual must reach the other.
        by_task: whether every task must also reach them on the scale of its own targets.
        max_iter: the most steps of conjugate gradients, or zero if the inverse is exact.
        rank: of the preconditioner.
        neighbors: how many each block of rows has, in a preconditioner that replaces that one
            where the kernel is short.
        directions: how many of B's leading directions couple masked tasks in the preconditioner.
        basis: the most vectors in a Krylov basis that all λ and B share, or zero for none.
        subspace, pass_width: the most dimensions of a preconditioned subspace that all λ share,
            or zero for none, and how many a pass adds.
        batch: how many λ to solve at once.
        block: how many independent tasks to solve at once, or zero for all.
        smoother: whether to solve for the held-out rows' smoother, and not for the outputs.
        small: whether each solve factors for itself, so that it can adapt to a `vmap`.
        shared: from how many λ in such a batch on, which other route serves them better.
        factored: how a preconditioner in feature space factors the normal equations: "joint" for
            all at once, "apart" for each task's, or not at all.
        kept, together: where each task has a factor, whether all are stored, and how many are
            worked on at once.
    """

    name: str
    aim: float
    tol: float
    max_iter: int = 0
    rank: int = 0
    directions: int = 0
    basis: int = 0
    subspace: int = 0
    pass_width: int = 0
    batch: int = 1
    block: int = 0
    smoother: bool = False
    small: bool = False
    shared: tuple[int, str] | None = None
    factored: str = ""
    kept: bool = False
    together: int = 1
    by_task: bool = False
    neighbors: int = 0

    @property
    def in_features(self) -> bool:
        return self.name.startswith("feature") or self.name == "nystrom"

    @property
    def code(self) -> np.int32:
        return np.int32(NAMES.index(self.name))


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
