"""The derivative of a solve, the same for every route.

Differentiating (I + ΩG)x = Ωy gives the same system with another right-hand side, so a derivative
costs one more solve, and no step of the solver is differentiated (Blondel and others, 2022,
"Efficient and modular implicit differentiation").
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base import loops
from .._base.autodiff import nan_unless, tangent_of, zero_tangent
from .._base.linalg import divide
from . import cg, limits, small
from .route import Route, SolveInfo
from .system import Inverse, System
from .trials import Solved

# In float32, a derivative's solve is refined once if its relative error may exceed the
# first. Beyond the second, gradients were found to be off by over 2%, and the derivative is NaN.
_EXACT_ENOUGH, _MOST_ERROR = 1e-3, 0.1


def solve(
    system: System, y: Array, inverse: Inverse | None, route: Route, start: cg.Start | None = None
) -> tuple[Array, Array, SolveInfo]:
    """x with (I + ΩG)x = Ωy, and Gx. Differentiable in `system` and `y`, to any order.

    Without an inverse, the route must be a small one.
    """
    x, product, (info, _) = _solve(system, y, *lax.stop_gradient((inverse, route, start)))
    return x, product, lax.stop_gradient(info)


def symmetric(
    system: Any,
    inverse: Inverse | None,
    route: Route,
    rhs: Array,
    start: cg.Start | None = None,
    of_solution: bool = False,
) -> Solved:
    """z with Mz = rhs, by the route's method, with no derivative. The options are CG's."""
    if inverse is None:
        return small.solve(system, route, rhs)
    if route.max_iter:
        return cg.solve(system, inverse, route, rhs, start, of_solution)
    return small.solve_with(system, inverse, route, rhs)


@jax.custom_jvp
def _solve(
    system: System, y: Array, inverse: Inverse | None, route: Route, start: cg.Start | None
) -> Any:
    z, product, info, worst = symmetric(system, inverse, route, system.lower(y), start)
    return system.lift(z), product, (info, worst)


class _Derivative(NamedTuple):
    z: Array
    product: Array
    residual: Array
    solved: Array
    error: Array
    rounds: Array


def _derivatives_solve(system: System, inverse: Inverse | None, route: Route, rhs: Array) -> Any:
    """z, GLz, and whether to trust them. A derivative needs z itself, and not only a good fit."""
    route = replace(route, by_task=False)
    limit = min(max(10 * route.tol, _usual_tol(rhs)), 0.1)
    if rhs.itemsize > 4:
        z, product, _, worst = symmetric(system, inverse, route, rhs, of_solution=True)
        return z, product, worst <= limit
    groups = system.groups()
    total = jnp.sum if groups is None else groups.total

    def refine(old: _Derivative) -> _Derivative:
        step = symmetric(system, inverse, route, old.residual, of_solution=True)
        z, product = old.z + step.z, old.product + step.product
        residual = system.project(rhs - z - system.lower(product))
        # M ⪰ I, so the residual bounds the error. The last step estimates it.
        error = jnp.minimum(total(jnp.abs(residual)), total(jnp.abs(step.z)))
        error = jnp.max(divide(error, total(jnp.abs(z))))
        solved = old.solved | ((step.worst <= limit) & (old.rounds == 0))
        return _Derivative(z, product, residual, solved, error, old.rounds + 1)

    # Conjugate gradients stop at an error of √aim on purpose.
    enough = 3 * route.aim**0.5 if route.max_iter else _EXACT_ENOUGH

    def unfinished(state: _Derivative) -> Array:
        return (state.error > enough) & (state.rounds < 2)

    zero, one = jnp.zeros_like(rhs), jnp.ones((), rhs.dtype)
    start = _Derivative(zero, zero, rhs, jnp.asarray(False), one, jnp.int32(0))
    end = loops.while_loop(unfinished, refine, start)
    return end.z, end.product, end.solved & (end.error <= _MOST_ERROR)


def _usual_tol(like: Array) -> float:
    return limits.TOLERANCES[like.itemsize][1]


def _solve_jvp(primals: Any, tangents: Any) -> Any:
    system, y, inverse, route, _ = primals
    x, product, status = result = _solve(*primals)
    fixed = lax.stop_gradient(system)
    misfit = system.center(y - product)
    misfit += lax.stop_gradient(fixed.misfit(x, misfit) - misfit)

    # (I + ΩG)dx = b + Ωv, with b = dΩ(y - Gx) and v = dy - dG·x. Here v is an unknown of its own,
    # so that Ω, which is huge at small λ, never multiplies what rounding left of an intercept.
    moved = tangent_of(lambda s: s.product(x), system, tangents[0])
    b = tangent_of(lambda s: s.weigh(misfit), system, tangents[0])
    v = tangent_of(lambda v: v, y, tangents[1]) - moved

    solved = lax.stop_gradient(status[1]) <= min(max(route.tol, _usual_tol(x)), 0.1)

    def matvec(unknown: Array) -> Array:
        dx, v = unknown
        return jnp.stack([dx + system.weigh(system.product(dx) - v), v])

    def forward(_: Any, sources: Array) -> Array:
        (a, rest), v = fixed.split(sources[0]), sources[1]
        rhs = a + fixed.lower(v - fixed.product(rest))
        z, _, good = _derivatives_solve(fixed, inverse, route, rhs)
        return nan_unless(solved & good, jnp.stack([rest + fixed.lift(z), v]), sources)

    def backward(_: Any, cotangents: Array) -> Array:
        g, h = cotangents
        z, product, good = _derivatives_solve(fixed, inverse, route, fixed.lower(g))
        (u,) = jax.linear_transpose(fixed.split, g)((z, g - product))
        return nan_unless(solved & good, jnp.stack([u, h + fixed.lift(z)]), cotangents)

    dx, _ = lax.custom_linear_solve(matvec, jnp.stack([b, v]), forward, backward)
    return result, (dx, moved + system.product(dx), zero_tangent(status))


_solve.defjvp(_solve_jvp, symbolic_zeros=True)
