"""The evidence of the Gaussian process whose posterior mean is the fit.

It is the marginal likelihood of Rasmussen and Williams (2006, section 5.4.1), with the amplitude at
its best value. With an intercept it is Patterson and Thompson's (1971) restricted likelihood.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base.autodiff import forbid_derivative, tangent_of
from .._base.linalg import divide, magnitude
from .._ridge.problem import Problem
from .._solvers.route import SolveInfo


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
    system, inverse = problem.on_entries(shift), problem.inverse(shift)
    scale = system.scale
    y = system.center(jnp.where(scale > 0, y, 0))
    unit = magnitude(jnp.where(scale > 0, y, 0))
    solution = lax.stop_gradient(problem).solve(
        *lax.stop_gradient((y / unit, shift)), None, inverse
    )
    count, noise = noise_terms(problem, shift)
    quadratic, log_det = _terms(problem, shift, y / unit, solution.coef, inverse)
    value = jnp.log(unit) + (jnp.log(quadratic / count) + (log_det + noise) / count) / 2
    return value, solution.info


def noise_terms(problem: Problem, shift: Array) -> tuple[Array, Array]:
    """N, and the log-determinant that there would be if G were zero."""
    scale = problem.on_entries(shift).scale
    totals = problem.gram.layout.total(jnp.where(scale > 0, scale, 0))
    constants = problem.intercept.pool(totals)
    count = jnp.sum(scale > 0) - jnp.sum(constants > 0)
    return count.astype(scale.dtype), jnp.sum(_log(constants)) - jnp.sum(_log(scale))


def _log(x: Array) -> Array:
    return jnp.log(jnp.where(x == 0, 1, x))


@jax.custom_jvp
def _terms(problem: Problem, shift: Array, y: Array, c: Array, inverse: Any) -> Any:
    """yᵀHy from c = Hy, and the log-determinant of M = I + LᵀGL."""
    return jnp.sum(y * c), inverse.log_determinant()


def _terms_jvp(primals: Any, tangents: Any) -> Any:
    primals = forbid_derivative(primals, "The evidence has no second derivatives.")
    c, inverse = primals[3:]

    # For the covariance C = G + 1/scale, yᵀHy is the greatest 2yᵀc - cᵀCc, so c may be held and no
    # second solve is needed. The whole determinant's differential is tr(H·dC).
    def linearized(inputs: tuple[Problem, Array, Array]) -> tuple[Array, Array]:
        problem, shift, y = inputs
        scale = problem.on_entries(shift).scale
        logs, fitted = _log(scale), problem.gram.matvec(c)
        quadratic = jnp.sum(c * (2 * y - fitted + lax.stop_gradient(divide(c, scale)) * logs))
        of_noise = -jnp.sum(inverse.diagonal() * logs) - noise_terms(problem, shift)[1]
        return quadratic, inverse.trace_with(problem.gram) + of_noise

    return _terms(*primals), tangent_of(linearized, primals[:3], tangents[:3])


_terms.defjvp(_terms_jvp, symbolic_zeros=True)
