"""The evidence of the Gaussian process whose posterior mean is the fit.

It is the marginal likelihood of Rasmussen and Williams (2006, section 5.4.1), with the amplitude at
its best value. With an intercept it is Patterson and Thompson's (1971) restricted likelihood.
It has first and second derivatives, none of which differentiates a factorisation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import loops
from .._base.autodiff import Leaves, known_value, moving_leaves
from .._base.linalg import divide, magnitude
from .._base.pytree import with_leaves
from .._ridge.problem import Problem
from .._solvers.exact.inverse import noise_of
from .._solvers.route import SolveInfo
from .._solvers.system import DualSystem

# The most working matrices that XLA was found to hold for a gradient and for a second derivative
# in one direction, beside the factor and the stored kernel. LAPACK's workspace is among them.
_COPIES, _COPIES_TWICE = 9, 20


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
    inputs = _Inputs(problem, shift, y / unit, solution.coef, inverse)
    return jnp.log(unit) + _evidence(inputs), solution.info


def noise_terms(problem: Problem, shift: Array) -> tuple[Array, Array]:
    """N, and the log-determinant that there would be if G were zero."""
    return noise_of(problem.on_entries(shift))


class _Inputs(NamedTuple):
    problem: Problem
    shift: Array
    y: Array
    coef: Array  # c = Hy, which like the inverse comes without a derivative
    inverse: Any

    @property
    def system(self) -> DualSystem:
        return self.problem.on_entries(self.shift)

    def solve(self) -> Array:
        return self.problem.solve(self.y, self.shift, None, self.inverse).coef


@jax.custom_jvp
def _evidence(inputs: _Inputs) -> Array:
    count, noise = noise_of(inputs.system)
    quadratic, log_det = jnp.sum(inputs.y * inputs.coef), inputs.inverse.log_determinant()
    return (jnp.log(quadratic / count) + (log_det + noise) / count) / 2


def _gradient(inputs: _Inputs, moving: tuple[int, ...], *, twice: bool) -> Leaves:
    """In the leaves at these positions. It has a derivative of its own only if `twice`."""
    c = known_value(_Inputs.solve, inputs, inputs.coef) if twice else inputs.coef
    misfit, count = divide(c, inputs.system.scale), noise_of(inputs.system)[0]

    # For the covariance C = G + 1/scale, yᵀHy is the greatest 2yᵀc - cᵀCc, so c may be held.
    def near(values: Leaves) -> Array:
        moved = with_leaves(inputs, values)
        system, inverse = moved.system, inputs.inverse
        logs = jnp.log(jnp.where(system.scale == 0, 1, system.scale))
        quadratic = jnp.sum(c * (2 * moved.y - system.product(c) + misfit * logs))
        log_det = inverse.log_determinant_near(system) if twice else inverse.first_order(system)
        return (quadratic / jnp.sum(inputs.y * c) + log_det / count) / 2

    # Inside `shard_map`, the gradient in a value that all devices share would be their sum.
    leaves = jax.tree.leaves(inputs)
    return jax.grad(near)(loops.vary({i: leaves[i] for i in moving}, like=inputs))


def _evidence_jvp(primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Array, Array]:
    (inputs,), (tangent,) = primals, tangents
    changes = moving_leaves(tangent)
    moving, whole = (
        tuple(changes),
        inputs.inverse.moves_whole(tangent.problem.gram, tangent.problem.weights.rows),
    )
    inputs.inverse.require_room("The evidence's gradient", inputs.problem.gram, whole * _COPIES)

    def twice(inputs: _Inputs) -> Leaves:
        what = "The evidence's second derivative"
        inputs.inverse.require_room(what, inputs.problem.gram, whole * _COPIES_TWICE)
        return _gradient(inputs, moving, twice=True)

    # The gradient is a value of its own, so that it can have a rule of its own.
    gradient = _gradient(lax.stop_gradient(inputs), moving, twice=False)
    gradient = known_value(twice, inputs, gradient, "The evidence has no third derivatives.")
    value = _evidence(inputs)
    return value, sum((jnp.sum(gradient[i] * changes[i]) for i in moving), jnp.zeros_like(value))


_evidence.defjvp(_evidence_jvp, symbolic_zeros=True)
