"""The derivative of a solve, the same for every solver."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.autodiff import tangent_of, zero_tangent
from .._base.linalg import epsilon
from .cg import Inverter, SolveInfo
from .system import System


def solve(
    system: System, y: Array, inverter: Inverter, start: Array | None = None
) -> tuple[Array, Array, SolveInfo]:
    """x with (I + ΩG)x = Ωy, and Gx. Differentiable in `system` and `y`, to any order."""
    x, product, (info, _) = _solve(system, y, inverter, lax.stop_gradient(start))
    return x, product, lax.stop_gradient(info)


@jax.custom_jvp
def _solve(system: System, y: Array, inverter: Inverter, start: Array | None) -> Any:
    root = inverter.root
    z, product, info, worst = inverter.solve(
        root.lower(y), None if start is None else root.unlift(start)
    )
    return root.lift(z), product, (info, worst)


def _trusted(value: Array, worst: Array, inverter: Inverter) -> Array:
    """A derivative has no status to report, so one from a failed solve is NaN."""
    limit = max(10 * inverter.rule.tol, 1e-3 if epsilon(worst) > 1e-10 else 1e-6)
    return value * jnp.where(worst <= min(limit, 0.1), 1, jnp.nan).astype(value.dtype)


def _solve_jvp(primals: Any, tangents: Any) -> Any:
    system, y, inverter, _ = primals
    x, product, status = result = _solve(*primals)
    root = inverter.root
    misfit = system.center(y - product)
    misfit += lax.stop_gradient(root.misfit(x, misfit) - misfit)

    # (I + ΩG)dx = b + Ωv, with b = dΩ(y - Gx) and v = dy - dG·x. Here v is an unknown of its own,
    # so that Ω, which is huge at small λ, never multiplies what rounding left of an intercept.
    moved = tangent_of(lambda s: s.product(x), system, tangents[0])
    b = tangent_of(lambda s: s.weigh(misfit), system, tangents[0])
    v = tangent_of(lambda v: v, y, tangents[1]) - moved
    careful = inverter._replace(rule=inverter.rule._replace(of_solution=True))

    def matvec(unknown: Array) -> Array:
        dx, v = unknown
        return jnp.stack([dx + system.weigh(system.product(dx) - v), v])

    def forward(_: Any, sources: Array) -> Array:
        (a, rest), v = root.split(sources[0]), sources[1]
        solved = careful.solve(a + root.lower(v - inverter.system.product(rest)))
        return _trusted(jnp.stack([rest + root.lift(solved.z), v]), solved.worst, inverter)

    def backward(_: Any, cotangents: Array) -> Array:
        g, h = cotangents
        solved = careful.solve(root.lower(g))
        (u,) = jax.linear_transpose(root.split, g)((solved.z, g - solved.product))
        return _trusted(jnp.stack([u, h + root.lift(solved.z)]), solved.worst, inverter)

    sources = _trusted(jnp.stack([b, v]), lax.stop_gradient(status[1]), inverter)
    dx, _ = lax.custom_linear_solve(matvec, sources, forward, backward)
    return result, (dx, moved + system.product(dx), zero_tangent(status))


_solve.defjvp(_solve_jvp, symbolic_zeros=True)
