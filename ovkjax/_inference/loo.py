"""Exact leave-one-out residuals.

Let R map targets to residuals. Leaving out row i gives the residual (Rᵢᵢ)⁻¹(Ry)ᵢ, and the blocks
Rᵢᵢ come from the exact factorisation (Rifkin and Lippert, 2007, "Notes on regularized least
squares", with a block for each row).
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
from .._solvers.route import SolveInfo


def leave_one_out(
    problem: Problem, y: Float[Array, "n k"], shift: Array
) -> tuple[Float[Array, "n k"], Float[Array, "n k"], SolveInfo]:
    """The residuals, and the weights to average them with. The problem must be posed exactly."""
    layout, inverse = problem.gram.layout, problem.inverse(shift)
    weights = problem.weights.dense(layout.width)
    present = weights > 0
    # Nothing is left to estimate an intercept from without its only row.
    alone = problem.intercept.alone(present, layout)
    plain, info = _residuals(problem, y, shift, inverse)
    left_out = _unfit(problem, shift, plain, inverse, present & ~jnp.asarray(alone))
    return left_out, jnp.where(present & alone, 0, weights), info


def _residuals(problem: Problem, y: Array, shift: Array, inverse: Any) -> tuple[Array, SolveInfo]:
    """Ry."""
    solution = problem.solve(y, shift, inverse=inverse)
    estimate = y - solution.values - problem.gram.layout.spread(solution.intercept)
    return problem.on_entries(shift).misfit(solution.coef, estimate), solution.info


def _block_solver(
    problem: Problem, shift: Array, inverse: Any, used: Bool[Array, "n k"]
) -> Callable[[Array], Array]:
    """r ↦ (Rᵢᵢ)⁻¹rᵢ. A row of zero weight was never fitted, and keeps its residual."""
    solve, d = inverse.row_solver(used), problem.on_entries(shift).root
    return lambda r: jnp.where(used, solve(jnp.where(used, d * r, 0)) * divide(1, d), r)


@jax.custom_jvp
def _unfit(problem: Problem, shift: Array, r: Array, inverse: Any, used: Array) -> Array:
    return _block_solver(problem, shift, inverse, used)(r)


def _unfit_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Eigenvectors have no derivative at repeated eigenvalues, so dRᵢᵢ comes from n real solves.
    message = "Leave-one-out errors have no second derivatives. Those of folds do."
    problem, shift, r, inverse, used = forbid_derivative(primals, message)
    solve = _block_solver(problem, shift, inverse, used)
    left_out, rows = solve(r), jnp.arange(len(r))

    def blocks_applied(inputs: tuple[Problem, Array, Array]) -> Array:
        problem, shift, r = inputs

        def one(i: Array) -> Array:
            y = jnp.where((rows == i)[:, None], left_out, 0)
            return _residuals(problem, y, shift, inverse)[0][i]

        return r - map_batched(one, rows, max(problem.route.batch // 4, 64))

    change = tangent_of(blocks_applied, (problem, shift, r), tangents[:3])
    return left_out, solve(change)


_unfit.defjvp(_unfit_jvp, symbolic_zeros=True)
