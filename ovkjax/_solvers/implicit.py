"""The derivative of a solve, the same for every route.

Differentiating (I + ΩG)x = Ωy gives the same system with another right-hand side, so a derivative
costs one more solve, and no step of the solver is differentiated (Blondel and others, 2022,
"Efficient and modular implicit differentiation").
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.autodiff import tangent_of, zero_tangent
from .._base.linalg import epsilon
from . import cg, small
from .route import Route, SolveInfo
from .system import Inverse, System


def solve(
    system: System, y: Array, inverse: Inverse | None, route: Route, start: cg.Start | None = None
) -> tuple[Array, Array, SolveInfo]:
    """x with (I + ΩG)x = Ωy, and Gx. Differentiable in `system` and `y`, to any order.

    Without an inverse, the route must be a small one.
    """
    x, product, (info, _) = _solve(system, y, *lax.stop_gradient((inverse, route, start)))
    return x, product, lax.stop_gradient(info)


def _symmetric(
    system: Any, inverse: Any, route: Route, rhs: Array, *more: Any, **named: Any
) -> Any:
    if inverse is None:
        return small.solve(system, route, rhs)
    return cg.solve(system, inverse, route, rhs, *more, **named)


@jax.custom_jvp
def _solve(
    system: System, y: Array, inverse: Inverse | None, route: Route, start: cg.Start | None
) -> Any:
    z, product, *status = _symmetric(system, inverse, route, system.lower(y), start)
    return system.lift(z), product, tuple(status)


def _trusted(value: Array, worst: Array, route: Route) -> Array:
    """A derivative has no status to report, so one from a failed solve is NaN."""
    limit = max(10 * route.tol, 1e-3 if epsilon(worst) > 1e-10 else 1e-6)
    return value * jnp.where(worst <= min(limit, 0.1), 1, jnp.nan).astype(value.dtype)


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

    def careful(rhs: Array) -> Any:
        return _symmetric(fixed, inverse, route, rhs, of_solution=True)

    def matvec(unknown: Array) -> Array:
        dx, v = unknown
        return jnp.stack([dx + system.weigh(system.product(dx) - v), v])

    def forward(_: Any, sources: Array) -> Array:
        (a, rest), v = fixed.split(sources[0]), sources[1]
        z, _, _, worst = careful(a + fixed.lower(v - fixed.product(rest)))
        return _trusted(jnp.stack([rest + fixed.lift(z), v]), worst, route)

    def backward(_: Any, cotangents: Array) -> Array:
        g, h = cotangents
        z, product, _, worst = careful(fixed.lower(g))
        (u,) = jax.linear_transpose(fixed.split, g)((z, g - product))
        return _trusted(jnp.stack([u, h + fixed.lift(z)]), worst, route)

    sources = _trusted(jnp.stack([b, v]), lax.stop_gradient(status[1]), route)
    dx, _ = lax.custom_linear_solve(matvec, sources, forward, backward)
    return result, (dx, moved + system.product(dx), zero_tangent(status))


_solve.defjvp(_solve_jvp, symbolic_zeros=True)
