"""The evidence of the Gaussian process whose posterior mean is the fit."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._autodiff import forbid_derivative, tangent_of
from .._linalg import magnitude
from .._ridge.problem import Problem
from .._solvers.iterate import SolveInfo


def negative_log_evidence(
    problem: Problem, y: Float[Array, "n k"], shift: Array
) -> tuple[Float[Array, ""], SolveInfo]:
    """½[log(yᵀHy/N) + (log det)/N]. The problem must be posed exactly.

    H inverts the covariance G + nλ/W. An intercept makes it the restricted likelihood: H ignores
    the constants E, the determinant gains det EᵀHE, and N loses one for each constant.
    """
    # N jumps as a weight leaves zero, so there is no derivative there: the row stays absent.
    rows = problem.weights.rows
    problem = problem._replace(weights=problem.weights._replace(rows=jnp.where(rows > 0, rows, 0)))
    precision, inverter = problem.precision(shift), problem.inverter(shift)
    scale = precision.scale
    y = precision.center(jnp.where(scale > 0, y, 0))
    unit = magnitude(jnp.where(scale > 0, y, 0))
    solution = problem.solve(y / unit, shift, inverter=inverter)
    quadratic = jnp.sum(y / unit * solution.coef)
    count, noise = noise_terms(problem, shift)
    log_det = _log_determinant(problem, shift, inverter) + noise
    return jnp.log(unit) + (jnp.log(quadratic / count) + log_det / count) / 2, solution.info


def noise_terms(problem: Problem, shift: Array) -> tuple[Array, Array]:
    """N, and the log-determinant that there would be if G were zero."""
    scale = problem.precision(shift).scale
    totals = problem.gram.tasks.total(jnp.where(scale > 0, scale, 0))
    constants = {"none": totals[:0], "task": totals, "shared": totals.sum()}[problem.intercept]
    count = jnp.sum(scale > 0) - jnp.sum(constants > 0)
    return count.astype(scale.dtype), jnp.sum(_log(constants)) - jnp.sum(_log(scale))


def _log(x: Array) -> Array:
    return jnp.log(jnp.where(x == 0, 1, x))


@jax.custom_jvp
def _log_determinant(problem: Problem, shift: Array, inverter: Any) -> Array:
    """Of M = I + LᵀGL."""
    return inverter.inverse.log_determinant()


def _log_determinant_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    problem, shift, inverter = forbid_derivative(primals, "The evidence has no second derivatives.")
    inverse = inverter.inverse

    # The whole determinant's differential is tr(H·dC), for the covariance C = G + 1/scale.
    def linearized(inputs: tuple[Problem, Array]) -> Array:
        problem, shift = inputs
        of_noise = -jnp.sum(inverse.diagonal() * _log(problem.precision(shift).scale))
        return inverse.trace_with(problem.gram) + of_noise - noise_terms(problem, shift)[1]

    return inverse.log_determinant(), tangent_of(linearized, (problem, shift), tangents[:2])


_log_determinant.defjvp(_log_determinant_jvp, symbolic_zeros=True)
