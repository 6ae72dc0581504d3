"""Solving Mz = r, and judging the result by a real product.

With an approximate inverse this is the preconditioned conjugate gradient method (Hestenes and
Stiefel, 1952). Its running residual drifts from the true one, so it restarts from the true residual
for as long as that helps. With an exact inverse the same restarts are iterative refinement.
Independent tasks take their own step lengths, and must each converge. So must coupled ones, each on
its own scale, where the route says so.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import loops
from .._base.linalg import divide, epsilon
from .._base.pytree import select
from .quadrature import Quadrature
from .route import Route, SolveInfo
from .scales import Yardstick
from .system import DualSystem, Inverse, System

# A restart that leaves more than this share of the residual has met the rounding of the products.
STALLED = 0.7
# The most refinements after an exact solve.
_REFINEMENTS = 3
# After more failed factorisations than this, the solution is that of a far larger λ. Its residual
# may be small here too, and yet it extrapolates otherwise.
_FORGIVEN = 1


class Start(NamedTuple):
    """A guess at the solution, its product with G if that is known, and the passes that it took."""

    x: Array
    product: Array | None = None
    passes: Any = 0


class _Trial(NamedTuple):
    z: Array
    product: Array  # GLz
    residual: Array
    squares: Array  # of each independent task's residual

    @property
    def worst(self) -> Array:
        return jnp.sqrt(jnp.max(self.squares))


def _sums(system: System) -> tuple[Callable[[Array], Array], ...]:
    """The sum over each independent task, its transpose, and each one's squared norm."""
    groups = system.groups()
    total, spread = (jnp.sum, jnp.asarray) if groups is None else (groups.total, groups.spread)
    return total, spread, lambda r: total(r * r * system.metric())


def _gauge(system: System, route: Route, rhs: Array) -> Callable[..., Array]:
    """From a residual, and GLz if that is known, to what each independent task is judged by."""
    squares = _sums(system)[2]
    if not (route.by_task and isinstance(system, DualSystem)):
        return lambda r, product=None: squares(r)
    yardstick = Yardstick.of(system, rhs)

    def gauge(r: Array, product: Array | None = None) -> Array:
        if system.groups() is not None:
            return jnp.maximum(squares(r), yardstick.squares(r))
        own = yardstick if product is None else yardstick.beside(product)
        return jnp.maximum(squares(r), own.squares(r).max())

    return gauge


@partial(jax.jit, static_argnames="of_solution")
def solve(
    system: System,
    inverse: Inverse,
    route: Route,
    rhs: Array,
    start: Start | None = None,
    of_solution: bool = False,
) -> tuple[Array, Array, SolveInfo, Array]:
    """z, GLz, how it ended, and the largest relative residual of an independent task.

    With `of_solution`, steps also aim at √aim times the solution's norm, which bounds its relative
    error. A derivative needs that: its right-hand side is smooth, so its solution is the smaller.
    """
    return _solve(system, inverse, route, rhs, start, of_solution, False)[:4]


def solve_with_logarithm(
    system: System, inverse: Inverse, route: Route, rhs: Array
) -> tuple[Array, Array, SolveInfo, Array, Array]:
    """z, GLz and how it ended; P⁻¹r for the preconditioner P; and rᵀ log(P⁻¹M) P⁻¹r."""
    z, product, info, _, quadrature = _solve(system, inverse, route, rhs, None, False, True)
    near = system.project(inverse(rhs))
    return z, product, info, near, jnp.sum(quadrature.value * _sums(system)[0](rhs * near))


def _solve(
    system: System,
    inverse: Inverse,
    route: Route,
    rhs: Array,
    start: Start | None,
    of_solution: bool,
    logarithm: bool,
) -> tuple[Array, Array, SolveInfo, Array, Any]:
    total, spread, squares = _sums(system)
    # Bring each task to unit norm, in two steps so that no square leaves the float range.
    unit = total(jnp.abs(rhs))
    unit *= jnp.sqrt(squares(divide(rhs, spread(unit))))
    rhs = system.project(divide(rhs, spread(unit)))

    gauge = _gauge(system, route, rhs)

    def check(z: Array, product: Array | None = None) -> _Trial:
        product = system.product(system.lift(z)) if product is None else product
        r = system.project(rhs - z - system.lower(product))
        return _Trial(z, product, r, gauge(r, product))

    def restart(state: Any) -> Any:
        old, steps, rounds, failures, quadrature, _ = state
        if route.max_iter:
            step, steps, summed = _conjugate_gradients(
                system, inverse, route, gauge, old, steps, of_solution, quadrature
            )
            quadrature = select(rounds == 0, summed, quadrature)  # a restart is another Lanczos run
        else:
            step = inverse.after(failures)(old.residual)
        new, first = check(system.project(old.z + step)), rounds == failures
        retry = bool(inverse.retries) and jnp.isnan(new.worst) & (failures < inverse.retries)
        left = steps < route.max_iter if route.max_iter else rounds < failures + _REFINEMENTS
        again = left & (new.worst > route.tol) & (first | (new.worst < STALLED * old.worst))
        best = select(jnp.where(retry, False, first | (new.worst < old.worst)), new, old)
        return best, steps, rounds + 1, failures + jnp.int32(retry), quadrature, again | retry

    begin, taken = _Trial(jnp.zeros_like(rhs), jnp.zeros_like(rhs), rhs, jnp.ones_like(unit)), 0
    if start is not None and route.max_iter:
        # A guess that is not finite is no guess.
        given, finite = (system.unlift(start.x), start.product), jnp.isfinite(start.x).all()
        given = jax.tree.map(lambda x: divide(jnp.where(finite, x, 0), spread(unit)), given)
        begin, taken = check(*given), start.passes
    state = (
        begin,
        jnp.asarray(taken, jnp.int32),
        jnp.int32(0),
        jnp.int32(0),
        Quadrature.start(unit) if logarithm else None,
        ~(begin.worst <= route.aim),
    )
    best, steps, _, failures, quadrature, _ = loops.while_loop(lambda s: s[-1], restart, state)

    share = divide(unit, jnp.max(unit)) ** 2
    residual = jnp.sqrt(divide(jnp.sum(share * squares(best.residual)), jnp.sum(share)))
    # A maximum may skip a NaN on some devices; a sum does not.
    failed = ~jnp.isfinite(residual + jnp.sum(best.squares))
    worst = jnp.where(failed, jnp.nan, best.worst)
    if inverse.retries:
        worst = jnp.where(failures > _FORGIVEN, jnp.inf, worst)
    unit = jnp.where(failed, jnp.nan, spread(unit))
    info = SolveInfo(worst <= route.tol, jnp.where(failed, jnp.nan, residual), steps, route.code)
    return best.z * unit, best.product * unit, info, worst, quadrature


def _conjugate_gradients(
    system: System,
    inverse: Inverse,
    route: Route,
    gauge: Callable[[Array], Array],
    start: _Trial,
    steps: Array,
    of_solution: bool,
    quadrature: Quadrature | None,
) -> tuple[Array, Array, Quadrature | None]:
    """The change to make to the start, the count of steps, and the quadrature after them."""
    total, spread, squares = _sums(system)

    def far(z: Array, r: Array) -> Array:
        if not of_solution:
            return gauge(r) > route.aim**2
        goal = jnp.maximum(route.aim * squares(start.z + z), epsilon(r) ** 2)
        return squares(r) > jnp.minimum(goal, route.aim**2)

    def unfinished(state: Any) -> Array:
        *_, active, steps = state
        return jnp.any(active) & (steps < route.max_iter)

    def step(state: Any) -> Any:
        z, r, p, previous, quadrature, active, steps = state
        s = system.project(inverse(r))
        inner = total(r * s)
        beta = jnp.where(active, divide(inner, previous), 0)
        p = s + spread(beta) * p
        q = p + system.lower(system.product(system.lift(p)))
        alpha = jnp.where(active, divide(inner, total(p * q)), 0)
        z, r = z + spread(alpha) * p, system.project(r - spread(alpha) * q)
        quadrature = quadrature and quadrature.after(alpha, beta, active)
        return z, r, p, inner, quadrature, far(z, r), steps + 1

    zero, norms = jnp.zeros_like(start.z), gauge(start.residual)
    active = norms > route.aim**2
    state = zero, start.residual, zero, jnp.zeros_like(norms), quadrature, active, steps
    z, *_, quadrature, _, steps = loops.while_loop(unfinished, step, state)
    return z, steps, quadrature
