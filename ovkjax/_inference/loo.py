"""Exact leave-one-out residuals.

Let R map targets to residuals. Leaving out row i gives the residual (Rᵢᵢ)⁻¹(Ry)ᵢ, and the blocks
Rᵢᵢ come from the exact factorisation.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._base.autodiff import forbid_derivative, tangent_of
from .._base.linalg import divide
from .._base.tiles import map_batched
from .._ridge.problem import Problem
from .._solvers.cg import Inverter, SolveInfo


def leave_one_out(
    problem: Problem, y: Float[Array, "n k"], shift: Array
) -> tuple[Float[Array, "n k"], Float[Array, "n k"], SolveInfo]:
    """The residuals, and the weights to average them with. The problem must be posed exactly."""
    tasks, inverter = problem.gram.tasks, problem.inverter(shift)
    weights = problem.weights.dense(tasks.width)
    present = weights > 0
    # Nothing is left to estimate an intercept from without its only row.
    rows = tasks.total(present.astype(jnp.int32))
    alone: Any = False
    if problem.intercept == "task":
        alone = tasks.spread(rows) == 1
    elif problem.intercept == "shared":
        alone = jnp.sum(jnp.any(present, 1)) == 1
    plain, info = _residuals(problem, y, shift, inverter)
    left_out = _unfit(problem, shift, plain, inverter, present & ~jnp.asarray(alone))
    return left_out, jnp.where(present & alone, 0, weights), info


def _residuals(
    problem: Problem, y: Array, shift: Array, inverter: Inverter
) -> tuple[Array, SolveInfo]:
    """Ry."""
    solution = problem.solve(y, shift, inverter=inverter)
    estimate = y - solution.values - problem.gram.tasks.spread(solution.intercept)
    root: Any = inverter.root
    root = root._replace(precision=problem.precision(shift))
    return root.misfit(solution.coef, estimate), solution.info


def _block_solver(inverter: Any, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
    """r ↦ (Rᵢᵢ)⁻¹rᵢ. A row of zero weight was never fitted, and keeps its residual."""
    solve, d = inverter.inverse.row_solver(used), inverter.root.values
    return lambda r: jnp.where(used, solve(jnp.where(used, d * r, 0)) * divide(1, d), r)


@jax.custom_jvp
def _unfit(problem: Problem, shift: Array, r: Array, inverter: Inverter, used: Array) -> Array:
    return _block_solver(inverter, used)(r)


def _unfit_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Eigenvectors have no derivative at repeated eigenvalues, so dRᵢᵢ comes from n real solves.
    message = "Leave-one-out errors have no second derivatives. Those of folds do."
    problem, shift, r, inverter, used = forbid_derivative(primals, message)
    solve = _block_solver(inverter, used)
    left_out, rows = solve(r), jnp.arange(len(r))

    def blocks_applied(inputs: tuple[Problem, Array, Array]) -> Array:
        problem, shift, r = inputs

        def one(i: Array) -> Array:
            y = jnp.where((rows == i)[:, None], left_out, 0)
            return _residuals(problem, y, shift, inverter)[0][i]

        return r - map_batched(one, rows, max(problem.batch_size(shift) // 4, 64))

    change = tangent_of(blocks_applied, (problem, shift, r), tangents[:3])
    return left_out, solve(change)


_unfit.defjvp(_unfit_jvp, symbolic_zeros=True)
