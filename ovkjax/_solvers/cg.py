"""The preconditioned conjugate gradient method (Hestenes and Stiefel, 1952).

Its running residual drifts from the true one, so it restarts from the true residual for as long as
that helps. Independent tasks take their own step lengths.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._base import loops
from .._base.linalg import divide, epsilon
from .._base.pytree import select
from .quadrature import Quadrature
from .route import Route
from .system import Inverse, System
from .trials import STALLED, Iterate, Solved, Target


class Start(NamedTuple):
    """A guess at the solution, its product with G if that is known, and the passes that it took."""

    x: Array
    product: Array | None = None
    passes: Any = 0


class _Round(NamedTuple):
    best: Iterate
    steps: Array
    quadrature: Quadrature | None
    first: Array
    again: Array


class _Step(NamedTuple):
    z: Array
    residual: Array
    direction: Array
    inner: Array  # of the residual with its preconditioned self, at the last step
    quadrature: Quadrature | None
    active: Array
    steps: Array
    change: Array | None  # of the residual, if the preconditioner is not linear


@partial(jax.jit, static_argnames="of_solution")
def solve(
    system: System,
    inverse: Inverse,
    route: Route,
    rhs: Array,
    start: Start | None = None,
    of_solution: bool = False,
) -> Solved:
    """With `of_solution`, steps also aim at √aim times the solution's norm, which bounds its
    relative error. A derivative needs that: its right-hand side is smooth, so its solution is the
    smaller."""
    return _restarted(Target.of(system, route, rhs), inverse, route, start, of_solution, None)[0]


def solve_with_logarithm(
    system: System, inverse: Inverse, route: Route, rhs: Array
) -> tuple[Solved, Array, Array]:
    """The solution; P⁻¹r for the preconditioner P; and rᵀ log(P⁻¹M) P⁻¹r."""
    target = Target.of(system, route, rhs)
    empty = Quadrature.start(target.unit)
    solved, quadrature = _restarted(target, inverse, route, None, False, empty)
    near = system.project(inverse(rhs))
    return solved, near, jnp.sum(quadrature.value * target.total(rhs * near))


def _restarted(
    target: Target,
    inverse: Inverse,
    route: Route,
    start: Start | None,
    of_solution: bool,
    quadrature: Quadrature | None,
) -> tuple[Solved, Any]:
    def restart(old: _Round) -> _Round:
        end = _iterate(target, inverse, route, old, of_solution)
        new = target.trial(target.system.project(old.best.z + end.z))
        gaining = old.first | (new.worst < STALLED * old.best.worst)
        again = gaining & (new.worst > route.tol) & (end.steps < route.max_iter)
        best = select(old.first | (new.worst < old.best.worst), new, old.best)
        # A restart is another Lanczos run, which the quadrature must not see.
        quadrature = select(old.first, end.quadrature, old.quadrature)
        return _Round(best, end.steps, quadrature, jnp.asarray(False), again)

    begin, passes = target.zero(), 0
    if start is not None:
        finite = jnp.isfinite(start.x).all()  # a guess that is not finite is no guess

        def scaled(x: Array) -> Array:
            return divide(jnp.where(finite, x, 0), target.spread(target.unit))

        z, product = jax.tree.map(scaled, (target.system.unlift(start.x), start.product))
        begin, passes = target.trial(z, product), start.passes
    unsolved = ~(begin.worst <= route.aim)
    state = _Round(begin, jnp.asarray(passes, jnp.int32), quadrature, jnp.asarray(True), unsolved)
    end = loops.while_loop(lambda state: state.again, restart, state)
    return target.solved(end.best, route, end.steps), end.quadrature


def _iterate(
    target: Target, inverse: Inverse, route: Route, start: _Round, of_solution: bool
) -> _Step:
    """The last step, whose z is the change to make to the start."""
    system, total, spread = target.system, target.total, target.spread

    def far(z: Array, r: Array) -> Array:
        if not of_solution:
            return target.gauge(r)[0] > route.aim**2
        goal = jnp.maximum(route.aim * target.squares(start.best.z + z), epsilon(r) ** 2)
        return target.squares(r) > jnp.minimum(goal, route.aim**2)

    def step(old: _Step) -> _Step:
        preconditioned = system.project(inverse(old.residual))
        inner = total(old.residual * preconditioned)
        # Polak and Ribière's form keeps the directions conjugate if the preconditioner varies.
        gain = inner if old.change is None else total(old.change * preconditioned)
        beta = jnp.where(old.active, divide(gain, old.inner), 0)
        p = preconditioned + spread(beta) * old.direction
        Mp = p + system.lower(system.product(system.lift(p)))
        alpha = jnp.where(old.active, divide(inner, total(p * Mp)), 0)
        z = old.z + spread(alpha) * p
        r = system.project(old.residual - spread(alpha) * Mp)
        quadrature = old.quadrature and old.quadrature.after(alpha, beta, old.active)
        change = None if inverse.linear else r - old.residual
        return _Step(z, r, p, inner, quadrature, far(z, r), old.steps + 1, change)

    def unfinished(state: _Step) -> Array:
        return jnp.any(state.active) & (state.steps < route.max_iter)

    r, zero = start.best.residual, jnp.zeros_like(start.best.z)
    active = target.gauge(r)[0] > route.aim**2
    inner, change = jnp.zeros_like(target.unit), None if inverse.linear else zero
    first = _Step(zero, r, zero, inner, start.quadrature, active, start.steps, change)
    return loops.while_loop(unfinished, step, first)
