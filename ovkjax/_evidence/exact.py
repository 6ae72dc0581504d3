"""The exact evidence. It has two derivatives, neither of which differentiates a factorisation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import loops
from .._base.autodiff import Leaves, known_value, moving_leaves
from .._base.linalg import divide, log
from .._base.pytree import Node, static, with_leaves
from .._ridge.criterion import ExactCriterion, Examined, Held
from .._ridge.noise import Uncorrelated
from .._ridge.problem import Problem
from .._solvers.exact.inverse import noise_of
from .._solvers.system import DualSystem
from .formula import negative_log_evidence, standardized
from .information import Worked

# The most working matrices that XLA was found to hold for a gradient and for a second derivative
# in one direction, beside the factor and the stored kernel. LAPACK's workspace is among them.
_COPIES, _COPIES_TWICE = 9, 20


class Evidence(ExactCriterion):
    amplitude: Array | None = None  # or else the best

    logarithmic = informed = True

    def of(self, problem: Problem, y: Array, inverse: Any, plain: Uncorrelated) -> Examined:
        shift = plain.shift
        # N jumps as a weight leaves zero, so there is no derivative there: the entry stays absent.
        weights = jax.tree.map(lambda w: jnp.where(w > 0, w, 0), problem.weights)
        problem = problem._replace(weights=weights)
        y, unit = standardized(problem.on_entries(shift), y, self.amplitude)
        fixed, fixed_y, fixed_shift = lax.stop_gradient((problem, y, shift))
        solution = fixed.solve(fixed_y, fixed_shift, None, inverse)
        inputs = _Inputs(problem, shift, y, solution.coef, inverse, self.amplitude is None)
        value = jnp.log(unit) + _evidence(inputs)
        worked = Worked(fixed, inverse, fixed_shift, fixed_y, solution.coef)
        return Examined(value, solution.info, worked)

    def hold(self, problem: Problem, y: Array, shift: Array) -> Held:
        reduced, y = problem.reduced(y, shift)
        count, before = noise_of(problem.on_entries(shift))
        after = noise_of(reduced.on_entries(shift))[1]
        return Held(problem, reduced, y, (before - after) / (2 * count))


class _Inputs(Node):
    problem: Problem
    shift: Array
    y: Array
    coef: Array  # c = Hy, which like the inverse comes without a derivative
    inverse: Any
    profiled: bool = static()

    @property
    def system(self) -> DualSystem:
        return self.problem.on_entries(self.shift)

    def solve(self) -> Array:
        return self.problem.solve(self.y, self.shift, None, self.inverse).coef


@jax.custom_jvp
def _evidence(inputs: _Inputs) -> Array:
    count, noise = noise_of(inputs.system)
    quadratic, log_det = jnp.sum(inputs.y * inputs.coef), inputs.inverse.log_determinant()
    return negative_log_evidence(quadratic, log_det + noise, count, inputs.profiled)


def _gradient(inputs: _Inputs, moving: tuple[int, ...], *, twice: bool) -> Leaves:
    """In the leaves at these positions. It has a derivative of its own only if `twice`."""
    c = known_value(_Inputs.solve, inputs, inputs.coef) if twice else inputs.coef
    misfit, count = divide(c, inputs.system.scale), noise_of(inputs.system)[0]

    # For the covariance C = G + 1/scale, yᵀHy is the greatest 2yᵀc - cᵀCc, so c may be held.
    def near(values: Leaves) -> Array:
        moved = with_leaves(inputs, values)
        system, inverse = moved.system, inputs.inverse
        quadratic = jnp.sum(c * (2 * moved.y - system.product(c) + misfit * log(system.scale)))
        log_det = inverse.log_determinant_near(system) if twice else inverse.first_order(system)
        expected = jnp.sum(inputs.y * c) if inputs.profiled else count
        return (quadratic / expected + log_det / count) / 2

    # Inside `shard_map`, the gradient in a value that all devices share would be their sum.
    leaves = jax.tree.leaves(inputs)
    return jax.grad(near)(loops.vary({i: leaves[i] for i in moving}, like=inputs))


def _evidence_jvp(primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Array, Array]:
    (inputs,), (tangent,) = primals, tangents
    changes = moving_leaves(tangent)
    moving = tuple(changes)
    whole = inputs.inverse.moves_whole(tangent.problem.gram, tangent.problem.weights.rows)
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
