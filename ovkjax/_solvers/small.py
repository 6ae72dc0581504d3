"""Solving with an exact inverse, and small solves that adapt to the batch that `vmap` brings them.

One application and one residual usually suffice. Where rounding leaves more than the tolerance, the
same two steps are iterative refinement.

A call cannot know that it will be batched, so the route that the policy chose is for one solve. In
a small solve the factorisation is a part of the step, whose batching rule does know. Many λ on one
matrix switch to the method that shares a factor. Any other batch, nested too, runs in chunks that
fit the device's budget. On a CPU a chunk is one member, whose dense system then stays in the cache.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import devices, loops
from .._base.pytree import select, with_leaves
from .._base.tiles import map_blocks
from . import policy
from .route import Route
from .sizes import Sizes
from .system import DualSystem, Inverse, System
from .trials import STALLED, Iterate, Solved, Target

# The most refinements after an exact solve.
_REFINEMENTS = 3
# Where rounding outweighs λ, a Cholesky factor is NaN. The next is that of a λ so many times
# larger, up to so many times.
_LIFT, _RETRIES = 8, 8
# After more failures than this, the solution is that of a far larger λ. Its residual may be small
# here too, and yet it extrapolates otherwise.
_FORGIVEN = 1


class _Refinement(NamedTuple):
    best: Iterate
    rounds: Array  # that gave a solution
    failures: Array
    again: Array


def _refine(target: Target, route: Route, apply: Callable[..., Array], retries: int) -> Solved:
    """`apply(r, failures)` is M⁻¹r. A result of NaN is worth so many retries."""

    def step(old: _Refinement) -> _Refinement:
        z = old.best.z + apply(old.best.residual, old.failures)
        new, first = target.trial(target.system.project(z)), old.rounds == 0
        retry = jnp.isnan(new.worst) & (old.failures < retries)
        gaining = first | (new.worst < STALLED * old.best.worst)
        again = gaining & (new.worst > route.tol) & (old.rounds < _REFINEMENTS)
        best = select(~retry & (first | (new.worst < old.best.worst)), new, old.best)
        rounds, failures = old.rounds + jnp.int32(~retry), old.failures + jnp.int32(retry)
        return _Refinement(best, rounds, failures, again | retry)

    none = jnp.int32(0)
    start = _Refinement(target.zero(), none, none, jnp.asarray(True))
    best, _, failures, _ = loops.while_loop(lambda state: state.again, step, start)
    penalty = jnp.where(failures > _FORGIVEN, jnp.inf, 0).astype(best.worst.dtype)
    return target.solved(best._replace(worst=best.worst + penalty), route, none)


@jax.jit
def solve_with(system: System, inverse: Inverse, route: Route, rhs: Array) -> Solved:
    return _refine(Target.of(system, route, rhs), route, lambda r, _: inverse(r), 0)


def solve(system: DualSystem, route: Route, rhs: Array) -> Solved:
    """For a method that is `small`."""
    sizes = Sizes.of(system.gram, system.weights, system.intercept)
    return _adaptive(_factor_and_solve, route, sizes, 1)(system, rhs)


def _factor_and_solve(route: Route, system: DualSystem, rhs: Array) -> Solved:
    factor = route.method.factor(system, None)
    if not route.method.small:
        return solve_with(system, factor.inverse(system), route, rhs)

    # Each use factors anew, so that the factor is never copied into the loop. Most solves take one.
    def apply(r: Array, failures: Array) -> Array:
        lift = _LIFT ** failures.astype(system.shift.dtype)
        lifted = DualSystem.of(system.gram, system.weights, system.intercept, lift * system.shift)
        return factor.inverse(lifted)(r) / lift

    return _refine(Target.of(system, route, rhs), route, apply, _RETRIES)


def _adaptive(function: Callable[..., Any], route: Route, sizes: Sizes, members: int) -> Any:
    """`function(route, ...)`, which solves so many members of the batches within it already."""
    single = jax.custom_batching.custom_vmap(partial(function, route))
    room = policy.members_at_once(route.method, sizes, devices.current()) // members

    @single.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> Any:
        def together(route: Route, *arguments: Any) -> Any:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
            return jax.vmap(partial(function, route), axes)(*arguments)

        varies, shared = batched[0], route.method.for_lams(size)
        known = isinstance(size, int)  # an exported batch may have any size
        if not any(jax.tree.leaves(varies)):  # only the right-hand side
            result = _adaptive(together, route, sizes, members)(*arguments)
        elif shared is not None and not _matrix_varies(varies):
            sharing = replace(route, method=shared)
            result = _adaptive(together, sharing, sizes, members)(*arguments)
        elif known and size <= room:
            result = _adaptive(together, route, sizes, members * size)(*arguments)
        else:
            flags = jax.tree.leaves(batched)
            own = {i: leaf for i, leaf in enumerate(jax.tree.leaves(arguments)) if flags[i]}

            def member(one: Any) -> Any:
                return single(*with_leaves(arguments, one))

            chunked = known and room > 1
            result = map_blocks(jax.vmap(member), own, room) if chunked else lax.map(member, own)
        return result, jax.tree.map(lambda _: True, result)

    return single


def _matrix_varies(system: Any) -> bool:
    weights = system.weights
    return any(jax.tree.leaves((system.gram.input, weights.rows, weights.entries)))
