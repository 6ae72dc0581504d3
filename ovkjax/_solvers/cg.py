"""Solving Mz = r: preconditioned conjugate gradients, restarted from the true residual."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base.linalg import divide, epsilon
from .._base.pytree import Node, select, static
from .._data.layouts import Tasks
from .system import Root, System


class SolveInfo(Node):
    """How a solve ended.

    Attributes:
        converged: whether it met its tolerance. Independent tasks must each meet it.
        residual: ‖y - f - nλc‖/‖y‖ over the observed entries, from a real product with the
            solution. The norms are weighted, and an intercept's mean is taken out of y. A solve
            in feature space reports the residual of its normal equations, and a classifier that
            of its optimality conditions.
        iterations: steps of conjugate gradients, each one pass over the kernel. Zero if direct.
            For a classifier, Newton steps.
    """

    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]


def worst_of(infos: SolveInfo) -> SolveInfo:
    """Over the leading axis."""
    return SolveInfo(infos.converged.all(0), infos.residual.max(0), infos.iterations.max(0))


class Rule(Node):
    """When to stop. Steps aim at one residual, and the true residual must reach another."""

    aim: float = static()
    tol: float = static()
    max_iter: int = static()  # zero if the inverse is exact
    # Whether steps also aim at √aim times the solution's norm, which bounds its relative error. A
    # derivative needs that: its right-hand side is smooth, so its solution is far the smaller.
    of_solution: bool = static(default=False)


class Inverse(Node):
    """M⁻¹, or an approximation of it, on the root's subspace."""

    def __call__(self, r: Array) -> Array:
        raise NotImplementedError


class Solved(NamedTuple):
    z: Array
    product: Array  # G L z
    info: SolveInfo
    worst: Array  # the largest relative residual of an independent task


class _Sums(Node):
    """Sums over each independent system, so that every one takes its own steps."""

    groups: Tasks | None

    def total(self, x: Array) -> Array:
        return jnp.sum(x) if self.groups is None else self.groups.total(x)

    def spread(self, v: Array) -> Array:
        return v if self.groups is None else self.groups.spread(v)


class Inverter(Node):
    """All that solving one system takes. It carries no derivatives."""

    system: System
    root: Root
    inverse: Any
    rule: Rule

    @jax.jit
    def solve(self, rhs: Array, start: Array | None = None) -> Solved:
        root, rule, sums = self.root, self.rule, _Sums(self.system.groups())

        def squares(r: Array) -> Array:
            return sums.total(r * r * root.metric())

        # Bring each system to unit norm, in two steps so that no square leaves the float range.
        unit = sums.total(jnp.abs(rhs))
        unit *= jnp.sqrt(squares(divide(rhs, sums.spread(unit))))
        rhs = root.project(divide(rhs, sums.spread(unit)))

        def check(z: Array) -> tuple[Array, Array, Array, Array]:
            product = self.system.product(root.lift(z))
            r = root.project(rhs - z - root.lower(product))
            return z, product, r, jnp.sqrt(jnp.max(squares(r)))

        def restart(state: Any) -> Any:
            old, steps, rounds, _ = state
            if rule.max_iter:
                step, steps = self._conjugate_gradients(old[0], old[2], sums, squares, steps)
            else:
                step = self.inverse(old[2])
            new = check(root.project(old[0] + step))
            left = steps < rule.max_iter if rule.max_iter else rounds < 3
            first = rounds == 0
            again = left & (new[3] > rule.tol) & (first | (new[3] < 0.7 * old[3]))
            return select(first | (new[3] < old[3]), new, old), steps, rounds + 1, again

        zero = jnp.zeros_like(rhs)
        if start is None or not rule.max_iter:
            begin = zero, zero, rhs, jnp.ones((), rhs.dtype)
        else:
            begin = check(divide(jnp.where(jnp.isfinite(start), start, 0), sums.spread(unit)))
        state = begin, jnp.int32(0), jnp.int32(0), ~(begin[3] <= rule.aim)
        (z, product, r, worst), steps, *_ = lax.while_loop(lambda s: s[3], restart, state)

        share = divide(unit, jnp.max(unit)) ** 2
        residual = jnp.sqrt(divide(jnp.sum(share * squares(r)), jnp.sum(share)))
        residual, worst = residual + root.floor(), worst + root.floor()
        # A maximum may skip a NaN on some devices; a sum does not.
        worst = jnp.where(jnp.isfinite(residual + jnp.sum(r)), worst, jnp.nan)
        failed = jnp.isnan(worst)
        unit = jnp.where(failed, jnp.nan, sums.spread(unit))
        info = SolveInfo(worst <= rule.tol, jnp.where(failed, jnp.nan, residual), steps)
        return Solved(z * unit, product * unit, info, worst)

    def _conjugate_gradients(
        self, start: Array, r: Array, sums: _Sums, squares: Callable[[Array], Array], steps: Array
    ) -> tuple[Array, Array]:
        root, rule = self.root, self.rule

        def far(z: Array, r: Array) -> Array:
            if not rule.of_solution:
                return squares(r) > rule.aim**2
            goal = jnp.maximum(rule.aim * squares(start + z), epsilon(r) ** 2)
            return squares(r) > jnp.minimum(goal, rule.aim**2)

        def unfinished(state: Any) -> Array:
            *_, active, steps = state
            return jnp.any(active) & (steps < rule.max_iter)

        def step(state: Any) -> Any:
            z, r, p, previous, active, steps = state
            s = root.project(self.inverse(r))
            inner = sums.total(r * s)
            p = s + sums.spread(jnp.where(active, divide(inner, previous), 0)) * p
            q = p + root.lower(self.system.product(root.lift(p)))
            length = sums.spread(jnp.where(active, divide(inner, sums.total(p * q)), 0))
            z, r = z + length * p, root.project(r - length * q)
            return z, r, p, inner, far(z, r), steps + 1

        zero, norms = jnp.zeros_like(r), squares(r)
        state = zero, r, zero, jnp.zeros_like(norms), norms > rule.aim**2, steps
        z, *_, steps = lax.while_loop(unfinished, step, state)
        return z, steps
