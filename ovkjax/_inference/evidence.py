"""The evidence of the Gaussian process whose posterior mean is the fit.

It is the marginal likelihood of Rasmussen and Williams (2006, section 5.4.1), with the amplitude at
its best value. With an intercept it is Patterson and Thompson's (1971) restricted likelihood.
It has first and second derivatives, none of which differentiates a factorisation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import loops
from .._base.autodiff import Leaves, known_value, moving_part, tangent_of
from .._base.linalg import divide, magnitude
from .._base.pytree import with_leaves
from .._ridge.problem import Problem
from .._solvers.exact.inverse import ExactInverse, noise_of
from .._solvers.route import SolveInfo
from .._solvers.system import DualSystem


def negative_log_evidence(
    problem: Problem, y: Float[Array, "n k"], shift: Array, inverse: Any = None
) -> tuple[Float[Array, ""], SolveInfo]:
    """½[log(yᵀHy/N) + (log det)/N]. The problem must be posed exactly.

    H inverts the covariance G + nλ/W. An intercept makes it the restricted likelihood: H ignores
    the constants E, the determinant gains det EᵀHE, and N loses one for each constant.
    """
    # N jumps as a weight leaves zero, so there is no derivative there: the entry stays absent.
    weights = jax.tree.map(lambda w: jnp.where(w > 0, w, 0), problem.weights)
    problem = problem._replace(weights=weights)
    system, inverse = problem.on_entries(shift), inverse or problem.inverse(shift)
    scale = system.scale
    y = system.center(jnp.where(scale > 0, y, 0))
    unit = magnitude(jnp.where(scale > 0, y, 0))
    solution = lax.stop_gradient(problem).solve(
        *lax.stop_gradient((y / unit, shift)), None, inverse
    )
    count, _ = noise_terms(problem, shift)
    quadratic = _quadratic(problem, shift, y / unit, solution.coef, inverse)
    log_det = _log_determinant(system, inverse)
    return jnp.log(unit) + (jnp.log(quadratic / count) + log_det / count) / 2, solution.info


def noise_terms(problem: Problem, shift: Array) -> tuple[Array, Array]:
    """N, and the log-determinant that there would be if G were zero."""
    return noise_of(problem.on_entries(shift))


def _log(x: Array) -> Array:
    return jnp.log(jnp.where(x == 0, 1, x))


@jax.custom_jvp
def _quadratic(problem: Problem, shift: Array, y: Array, c: Array, inverse: Any) -> Array:
    """yᵀHy, from c = Hy."""
    return jnp.sum(y * c)


def _coef(inputs: Any) -> Array:
    problem, shift, y, inverse = inputs
    return problem.solve(y, shift, None, inverse).coef


def _quadratic_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # For the covariance C = G + 1/scale, yᵀHy is the greatest 2yᵀc - cᵀCc, so c may be held. Only a
    # second derivative needs another solve.
    problem, shift, y, c, inverse = primals
    c = known_value(_coef, (problem, shift, y, inverse), c)
    misfit = divide(c, problem.on_entries(shift).scale)

    def held(inputs: tuple[Problem, Array, Array]) -> Array:
        problem, shift, y = inputs
        logs = _log(problem.on_entries(shift).scale)
        return jnp.sum(c * (2 * y - problem.gram.matvec(c) + misfit * logs))

    return _quadratic(*primals), tangent_of(held, primals[:3], tangents[:3])


_quadratic.defjvp(_quadratic_jvp, symbolic_zeros=True)


@jax.custom_jvp
def _log_determinant(system: DualSystem, inverse: ExactInverse) -> Array:
    """Of the covariance C, on the subspace in which coefficients lie."""
    return inverse.log_determinant() + noise_of(system)[1]


def _first_order(inputs: tuple[DualSystem, ExactInverse]) -> Array:
    system, inverse = inputs
    return inverse.first_order(system)


def _log_determinant_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The gradient is a value of its own, so that it can have a rule of its own.
    fixed = lax.stop_gradient(primals)
    first_order, values, changes = moving_part(_first_order, fixed, tangents)
    moving = tuple(values)

    def second_order(inputs: Any) -> Leaves:
        leaves = jax.tree.leaves(inputs)

        def expansion(values: Leaves) -> Array:
            system, inverse = with_leaves(inputs, values)
            return inverse.log_determinant_near(system)

        return jax.grad(expansion)(loops.vary({i: leaves[i] for i in moving}, like=inputs))

    # Inside `shard_map`, the gradient in a value that all devices share would be their sum.
    gradient = jax.grad(first_order)(loops.vary(values, like=fixed))
    gradient = known_value(
        second_order, primals, gradient, "The evidence has no third derivatives."
    )
    terms = (jnp.sum(gradient[i] * changes[i]) for i in moving)
    value = _log_determinant(*primals)
    return value, sum(terms, jnp.zeros_like(value))


_log_determinant.defjvp(_log_determinant_jvp, symbolic_zeros=True)
