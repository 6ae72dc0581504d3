"""Judging a solution of Mz = r, by its residual from a real product.

Independent tasks must each converge. So must coupled ones, each on its own scale, where the route
says so.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._base.linalg import divide
from .._base.pytree import Node
from .route import Route, SolveInfo
from .scales import Yardstick
from .system import DualSystem, System

# A round that leaves more than this share of the residual has met the rounding of the products.
STALLED = 0.7


class Iterate(NamedTuple):
    z: Array
    product: Array  # GLz
    residual: Array
    worst: Array  # the largest relative residual of a task, or NaN if any is not finite
    overall: Array  # the relative residual of all the tasks together


class Solved(NamedTuple):
    z: Array
    product: Array
    info: SolveInfo
    worst: Array


class Target(Node):
    """A right-hand side in which each independent task has been divided by its norm, `unit`."""

    system: System
    rhs: Array
    unit: Array
    yardstick: Yardstick | None

    @classmethod
    def of(cls, system: System, route: Route, rhs: Array) -> "Target":
        plain = cls(system, rhs, rhs, None)
        # In two steps, so that no square leaves the float range.
        size = plain.total(jnp.abs(rhs))
        unit = size * jnp.sqrt(plain.squares(divide(rhs, plain.spread(size))))
        rhs = system.project(divide(rhs, plain.spread(unit)))
        by_task = route.by_task and isinstance(system, DualSystem)
        return cls(system, rhs, unit, Yardstick.of(system, rhs) if by_task else None)  # type: ignore[arg-type]

    def total(self, values: Array) -> Array:
        """The sum over each independent task."""
        groups = self.system.groups()
        return jnp.sum(values) if groups is None else groups.total(values)

    def spread(self, values: Array) -> Array:
        """The transpose of `total`."""
        groups = self.system.groups()
        return values if groups is None else groups.spread(values)

    def squares(self, r: Array) -> Array:
        return self.total(r * r * self.system.metric())

    def gauge(self, r: Array, product: Array | None = None) -> tuple[Array, Array]:
        """For each independent task, the square of what it is judged by, and of its residual."""
        if self.yardstick is None:
            return (self.squares(r),) * 2
        if self.system.groups() is not None:
            own, plain = self.yardstick.squares(r)
            return jnp.maximum(own, plain), plain
        yardstick = self.yardstick if product is None else self.yardstick.beside(product)
        own, plain = yardstick.squares(r)
        return jnp.maximum(own.max(), plain.sum()), plain.sum()

    def zero(self) -> Iterate:
        zeros, one = jnp.zeros_like(self.rhs), jnp.ones((), self.rhs.dtype)
        return Iterate(zeros, zeros, self.rhs, one, one)

    def trial(self, z: Array, product: Array | None = None) -> Iterate:
        system = self.system
        if product is None:
            product = system.product(system.lift(z))
        residual = system.project(self.rhs - z - system.lower(product))
        judged, squares = self.gauge(residual, product)
        share = divide(self.unit, jnp.max(self.unit)) ** 2
        overall = jnp.sqrt(divide(jnp.sum(share * squares), jnp.sum(share)))
        # A maximum may skip a NaN on some devices; a sum does not.
        finite = jnp.isfinite(overall + jnp.sum(judged))
        worst = jnp.where(finite, jnp.sqrt(jnp.max(judged)), jnp.nan)
        return Iterate(z, product, residual, worst, overall)

    def solved(self, best: Iterate, route: Route, steps: Any) -> Solved:
        """The trial in the units of the right-hand side as it was given."""
        failed = jnp.isnan(best.worst)
        unit = jnp.where(failed, jnp.nan, self.spread(self.unit))
        residual = jnp.where(failed, jnp.nan, best.overall)
        info = SolveInfo(best.worst <= route.tol, residual, steps, route.code)
        return Solved(best.z * unit, best.product * unit, info, best.worst)
