"""Exact leave-one-out residuals.

Let R map targets to residuals. Leaving out row i gives the residual (Rᵢᵢ)⁻¹(Ry)ᵢ, and the blocks
Rᵢᵢ come from the exact factorisation (Rifkin and Lippert, 2007, "Notes on regularized least
squares", with a block for each row). So does their first derivative. Higher ones take n solves.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from .._base import devices
from .._base.autodiff import Leaves, known_value, moving_leaves, tangent_of
from .._base.linalg import divide, epsilon
from .._base.pytree import with_leaves
from .._base.tiles import map_batched
from .._ridge.problem import Problem
from .._solvers import limits
from .._solvers.exact.inverse import noise_change
from .._solvers.route import SolveInfo

# The factor holds too little of a row whose weight is below this many eps of the greatest, to give
# the derivative in that weight.
_SLIGHT = 100
# The most working matrices that XLA was found to hold, beside the factor and the stored kernel: for
# a gradient, for one that may take n solves, and for a second derivative in one direction.
_COPIES, _COPIES_OF_SOLVES, _COPIES_TWICE = 11, 15, 24
# Fewer solves at once than this make slow products.
_LEAST_BATCH = 64


def leave_one_out(
    problem: Problem, y: Float[Array, "n k"], shift: Array, inverse: Any = None
) -> tuple[Float[Array, "n k"], Float[Array, "n k"], SolveInfo]:
    """The residuals, and the weights to average them with. The problem must be posed exactly."""
    layout, inverse = problem.gram.layout, inverse or problem.inverse(shift)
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


def _by_solves(inputs: tuple[Problem, Array], v: Array, inverse: Any, used: Array) -> Array:
    """Rᵢᵢvᵢ from n real solves, which are smooth at repeated eigenvalues and at zero weights."""
    (problem, shift), rows = inputs, jnp.arange(len(v))
    coupled = used | (problem.weights.rows == 0)[:, None]

    def one(i: Array) -> Array:
        y = jnp.where((rows == i)[:, None] & coupled, v, 0)
        return _residuals(problem, y, shift, inverse)[0][i]

    room = devices.budget() // (4 * limits.VECTORS * v.size * v.itemsize)
    batch = max(problem.route.batch // 4, min(_LEAST_BATCH, room))
    return jnp.where(coupled, map_batched(one, rows, batch), v)


def _by_factor(inputs: tuple[Problem, Array], v: Array, r: Array, inverse: Any, used: Array) -> Any:
    """A function with the first derivative of Rᵢᵢvᵢ, which is r. Here R = LHLᵀ/scale."""
    system = inputs[0].on_entries(inputs[1])
    blocks = inverse.rows_near(system, jnp.where(used, system.root * v, 0))
    if blocks is None:
        return _by_solves(inputs, v, inverse, used)
    return jnp.where(used, noise_change(system.scale) * r - divide(blocks, system.root), 0)


def _unfit_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    left_out, inputs = _unfit(*primals), primals[:2]
    (*fixed, r, inverse, used), v = lax.stop_gradient((primals, left_out))
    solve = _block_solver(fixed[0], fixed[1], inverse, used)
    changes, leaves = moving_leaves(tangents[:2]), jax.tree.leaves(inputs)
    values = {i: leaves[i] for i in changes}
    weights = [jax.tree.leaves(fixed[0].weights)[i] for i in moving_leaves(tangents[0].weights)]
    whole = inverse.moves_whole(tangents[0].gram, tangents[0].weights.rows)
    copies = _COPIES_OF_SOLVES if weights else _COPIES
    inverse.require_room("Leave-one-out's gradient", fixed[0].gram, whole * copies, rows=True)

    def guarded(values: Leaves) -> Leaves:
        what = "Leave-one-out's second derivative"
        inverse.require_room(what, fixed[0].gram, whole * _COPIES_TWICE, rows=True)
        return values

    values = known_value(guarded, values, values)

    def blocks_change(changes: Leaves) -> Array:
        def by(function: Callable[..., Array], *more: Array) -> Array:
            def blocks(values: Leaves) -> Array:
                return function(with_leaves(tuple(fixed), values), v, *more, inverse, used)

            return jax.jvp(blocks, (lax.stop_gradient(values),), (changes,))[1]

        if not weights:
            return by(_by_factor, r)
        slight = [w.min() < _SLIGHT * epsilon(w) * w.max() for w in weights]
        return lax.cond(jnp.stack(slight).any(), lambda: by(_by_solves), lambda: by(_by_factor, r))

    # The tangent solves Rᵢᵢ·dv + dRᵢᵢ·v = dr. With the inputs' tangents as more unknowns, it comes
    # from the factor, while higher derivatives see only the equation, which is smooth.
    def equation(unknown: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
        def blocks(v: Array, values: Leaves) -> Array:
            return _by_solves(with_leaves(inputs, values), v, inverse, used)

        return jax.jvp(blocks, (left_out, values), unknown)[1], unknown[1]

    def forward(sources: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
        return solve(sources[0] - blocks_change(sources[1])), sources[1]

    sources = tangent_of(lambda r: r, primals[2], tangents[2]), changes
    # As one vector: JAX cannot transpose a solve in which only some leaves are unknown.
    packed, unpack = ravel_pytree(sources)

    def flat(function: Callable[[Any], Any]) -> Callable[..., Array]:
        return lambda *arguments: ravel_pytree(function(unpack(arguments[-1])))[0]

    def backward(cotangents: tuple[Array, Leaves]) -> Any:
        return jax.linear_transpose(forward, cotangents)(cotangents)[0]

    change = lax.custom_linear_solve(flat(equation), packed, flat(forward), flat(backward))
    return left_out, unpack(change)[0]


_unfit.defjvp(_unfit_jvp, symbolic_zeros=True)
