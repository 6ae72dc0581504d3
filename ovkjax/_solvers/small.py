"""Small direct solves, which adapt to the batch that `vmap` brings them.

A call cannot know that it will be batched, so the route that the policy chose is for one solve.
Here the factorisation and the solve are one step, whose batching rule does know. Many λ on one
matrix switch to the route that shares a factor. Any other batch runs one member at a time on a CPU,
so that only one dense system exists at once, and stays in the cache.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from .._base import devices
from .._base.pytree import with_leaves
from . import cg
from .factors import factor_for
from .route import Route
from .system import DualSystem, Factor, Inverse

# After a failed factorisation, λ is taken this many times larger.
_LIFT = 8


def solve(system: DualSystem, route: Route, rhs: Array) -> Any:
    """What `cg.solve` returns."""
    return _adaptive(_factor_and_solve, route)(system, rhs)


def _factor_and_solve(route: Route, system: DualSystem, rhs: Array) -> Any:
    factor = factor_for(system, route, None)
    if route.name.endswith("eigen"):
        return cg.solve(system, factor.inverse(system), route, rhs)
    return cg.solve(system, _Refactoring(system, factor), route, rhs)


class _Refactoring(Inverse):
    """Factors anew at each use, so that the factor is never copied into a loop. Most solves take
    one use. Where rounding outweighs λ the factor is NaN, and the next is that of a larger λ."""

    system: DualSystem
    factor: Factor
    retries = 8

    def after(self, failures: Array) -> Callable[[Array], Array]:
        own, lift = self.system, _LIFT ** failures.astype(self.system.shift.dtype)
        lifted = DualSystem.of(own.gram, own.weights, own.intercept, lift * own.shift)
        return lambda r: self.factor.inverse(lifted)(r) / lift


def _adaptive(function: Callable[..., Any], route: Route) -> Any:
    single = jax.custom_batching.custom_vmap(partial(function, route))

    @single.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> Any:
        flags = jax.tree.leaves(batched)

        def together(route: Route, *arguments: Any) -> Any:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
            return jax.vmap(partial(function, route), axes)(*arguments)

        varies = batched[0]
        if not any(jax.tree.leaves(varies)):  # only the right-hand side
            result = _adaptive(together, route)(*arguments)
        elif route.shared and _at_least(size, route.shared[0]) and not _matrix_varies(varies):
            shared = replace(route, name=route.shared[1], shared=(1, route.shared[1]))
            result = _adaptive(together, shared)(*arguments)
        elif devices.current().platform == "cpu":
            own = {i: leaf for i, leaf in enumerate(jax.tree.leaves(arguments)) if flags[i]}
            result = lax.map(lambda one: single(*with_leaves(arguments, one)), own)
        else:
            result = together(route, *arguments)
        return result, jax.tree.map(lambda _: True, result)

    return single


def _at_least(size: Any, count: int) -> bool:
    return not isinstance(size, int) or size >= count  # an exported batch may have any size


def _matrix_varies(system: Any) -> bool:
    weights = system.weights
    return any(jax.tree.leaves((system.gram.input, weights.rows, weights.entries)))
