"""J(B), the regularised loss minimised over f, with bounds on both sides of it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base.linalg import divide, magnitude, mm, symmetrize
from .._base.pytree import Node
from .._gram.operators import Gram
from .._kernels.task_matrix import TaskMatrix
from .._ridge.newton import NewtonFit
from .._ridge.problem import Problem, Solution


class Bracket(NamedTuple):
    """J(B) lies between `upper - slack` and `upper`, and that lower bound's gradient is -λM."""

    upper: Float[Array, ""]
    slack: Float[Array, ""]
    gradient: Float[Array, "m m"]
    solved: Bool[Array, ""]
    start: Any


class Profile(Node):
    """Bounds are in units of `unit`², so that Y's scale cannot overflow them."""

    n: Float[Array, ""]
    unit: Float[Array, ""]

    def rough(self) -> "Profile | None":
        """A cheaper profile, to take most steps on. Its bounds hold only approximately."""
        return None

    def cold_start(self) -> Any:
        raise NotImplementedError

    def bracket(self, B: Float[Array, "m m"], shift: Array, start: Any) -> Bracket:
        raise NotImplementedError

    def solve(self, B: Float[Array, "m m"], shift: Array, start: Any) -> Solution:
        """The fit at B, to the solver's own tolerance."""
        raise NotImplementedError

    def exact(self, B: Float[Array, "m m"], shift: Array, start: Any) -> tuple[Array, Array]:
        """J(B) and its gradient from that fit. Unlike the bounds, they have derivatives."""
        raise NotImplementedError


def _products(gram: Gram, coef: Array, lam: Array) -> tuple[Array, Array]:
    """GC, and λM with M = CᵀKC, from one pass."""
    (K, B), C = gram.parts(), gram.layout.scatter(coef)
    KC = K.matmul(C)
    return gram.layout.gather(B.apply(KC)), symmetrize(mm(lam * C.T, KC))


class SquaredProfile(Profile):
    """`inner` is the problem that the steps solve: less accurately, or in K's eigenbasis."""

    problem: Problem
    y: Float[Array, "n k"]
    inner: Problem
    inner_y: Float[Array, "r k"]

    @classmethod
    def of(cls, problem: Problem, y: Array, n: Array, aim: float, least: Array) -> "SquaredProfile":
        """For shifts from `least` up."""
        used = problem.weights.dense(y.shape[1]) > 0
        centered = jnp.where(used, problem.on_entries(n).center(y), 0)
        unit = magnitude(centered)
        inner, scaled, shift, least = lax.stop_gradient((problem, centered / unit, n, least))
        inner = inner.aiming_at(aim).with_basis(scaled, least[None])
        if not problem.route.method.subspace:
            return cls(n, unit, problem, y, *inner.reduced(scaled, shift))
        whole = inner._replace(gram=problem.gram, weights=problem.weights, route=problem.route)
        return cls(n, unit, whole, y, inner, scaled)

    def rough(self) -> "SquaredProfile | None":
        if not self.inner.route.method.subspace:
            return None
        inner, inner_y = self.inner.reduced(self.inner_y, self.n)
        return self._replace(inner=inner, inner_y=inner_y)

    def cold_start(self) -> Array:
        gram = self.inner.gram
        weights = gram.structure.features, gram.layout.count
        shape = weights if self.inner.route.in_features else self.inner_y.shape
        return jnp.zeros(shape, self.y.dtype)

    def bracket(self, B: Array, shift: Array, start: Array | None) -> Bracket:
        problem, y = self.inner.with_output(TaskMatrix(B), shift), self.inner_y
        solution = problem.solve(y, shift, None if problem.route.method.subspace else start)
        values, weighted = _products(problem.gram, solution.coef, shift / self.n)
        W, misfit = problem.weights.dense(y.shape[1]), problem.on_entries(shift).center(y - values)
        upper = jnp.sum(W * misfit**2) / self.n + jnp.sum(B * weighted)
        slack = jnp.sum(W * (misfit - divide(shift * solution.coef, W)) ** 2) / self.n
        return Bracket(upper, slack, -weighted, solution.info.converged, solution.unknown)

    def solve(self, B: Array, shift: Array, start: Array) -> Solution:
        return self.problem.with_output(TaskMatrix(B), shift).solve(self.y, shift)

    def exact(self, B: Array, shift: Array, start: Array) -> tuple[Array, Array]:
        y = self.problem.on_entries(shift).center(self.y) / self.unit
        bracket = self._replace(inner=self.problem, inner_y=y).bracket(B, shift, None)
        return bracket.upper, bracket.gradient


class MarginProfile(Profile):
    classifier: NewtonFit

    def cold_start(self) -> Solution:
        return self.classifier.zero()

    def _at(self, B: Array) -> NewtonFit:
        return self.classifier._replace(gram=self.classifier.gram.with_output(TaskMatrix(B)))

    def _value(self, solution: Solution, shift: Array) -> Array:
        own = self.classifier
        W = own.weights.dense(own.y.shape[1])
        loss = (
            jnp.sum(W * own.settings.loss._value(jnp.ones_like(own.y), own.margins(solution)))
            / self.n
        )
        return loss + shift / self.n * jnp.sum(solution.coef * solution.values)

    def bracket(self, B: Array, shift: Array, start: Solution) -> Bracket:
        own, lam = self._at(B), shift / self.n
        solution = own.solve(shift, start)
        W = own.weights.dense(own.y.shape[1])
        upper = self._value(solution, shift)
        alpha = _balanced(own, jnp.clip(own.alpha(solution.coef, shift), 0, 1), W)
        _, weighted = _products(own.gram, own.capacity(shift) * own.y * alpha, lam)
        loss: Any = own.settings.loss
        lower = jnp.sum(W * loss.dual(alpha)) / self.n - jnp.sum(B * weighted)
        return Bracket(
            upper, jnp.maximum(upper - lower, 0), -weighted, solution.info.converged, solution
        )

    def solve(self, B: Array, shift: Array, start: Solution) -> Solution:
        return self._at(B).solve(shift, start)

    def exact(self, B: Array, shift: Array, start: Solution) -> tuple[Array, Array]:
        solution = self.solve(B, shift, start)
        _, weighted = _products(self._at(B).gram, solution.coef, shift / self.n)
        return self._value(solution, shift), -weighted


def _balanced(own: NewtonFit, alpha: Array, W: Array) -> Array:
    """Shrink the heavier class's α, as the dual of a problem with an intercept requires."""
    intercept, layout = own.settings.intercept, own.gram.layout
    if not intercept.fitted:
        return alpha
    sides = (jnp.where(own.y == label, W * alpha, 0) for label in (1, -1))
    up, down = (intercept.pool(layout.total(side)) for side in sides)
    least = jnp.minimum(up, down)
    shares = layout.spread(divide(least, up)), layout.spread(divide(least, down))
    return alpha * jnp.where(own.y > 0, *shares)
