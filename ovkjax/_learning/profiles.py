"""J(B), the regularised loss minimised over f, with bounds on both sides of it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._base.linalg import divide, magnitude, mm, symmetrize
from .._base.pytree import Node
from .._gram.operators import Gram
from .._kernels.task_matrix import TaskMatrix
from .._ridge.classifier import Classifier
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


def _products(gram: Gram, coef: Array, lam: Array) -> tuple[Array, Array]:
    """GC, and λM with M = CᵀKC, from one pass."""
    assert gram.separable is not None
    C = gram.tasks.scatter(coef)
    KC = gram.separable.input.matmul(C)
    return gram.tasks.gather(gram.separable.output.apply(KC)), symmetrize(mm(lam * C.T, KC))


class SquaredProfile(Profile):
    """`inner` is the problem that the steps solve: less accurately, or in K's eigenbasis."""

    problem: Problem
    y: Float[Array, "n k"]
    inner: Problem
    inner_y: Float[Array, "r k"]

    @classmethod
    def of(
        cls, problem: Problem, y: Array, n: Array, aim: float, least: Array, solves: int
    ) -> "SquaredProfile":
        """For about this many solves, at values of λ from `least` up."""
        used = problem.weights.dense(y.shape[1]) > 0
        centered = jnp.where(used, problem.precision(n).center(y), 0)
        unit = magnitude(centered)
        m, inner = problem.gram.tasks.count, problem.aiming_at(aim)
        # A pass with few columns costs as much as one with twenty, and no eigenvalue exceeds m.
        inner = inner.with_basis(
            centered / unit, n * least, jnp.asarray(m, n.dtype), solves * max(m, 20)
        )
        if inner.basis is None:
            return cls(n, unit, problem, y, *inner.reduced(centered / unit, n))
        return cls(n, unit, problem._replace(basis=inner.basis), y, inner, centered / unit)

    def rough(self) -> "SquaredProfile | None":
        if self.inner.basis is None:
            return None
        inner, inner_y = self.inner.reduced(self.inner_y, self.n)
        return self._replace(inner=inner, inner_y=inner_y)

    def cold_start(self) -> Array:
        moments = self.inner.moments
        shape = self.inner_y.shape if moments is None else (len(moments.mean), len(moments.mass))
        return jnp.zeros(shape, self.y.dtype)

    def bracket(self, B: Array, shift: Array, start: Array) -> Bracket:
        problem, y = self.inner.with_output(TaskMatrix(B), shift), self.inner_y
        solution = problem.solve(y, shift, start if problem.basis is None else None)
        values, weighted = _products(problem.gram, solution.coef, shift / self.n)
        W, misfit = problem.weights.dense(y.shape[1]), problem.precision(shift).center(y - values)
        upper = jnp.sum(W * misfit**2) / self.n + jnp.sum(B * weighted)
        slack = jnp.sum(W * (misfit - divide(shift * solution.coef, W)) ** 2) / self.n
        return Bracket(upper, slack, -weighted, solution.info.converged, solution.unknown)

    def solve(self, B: Array, shift: Array, start: Array) -> Solution:
        return self.problem.with_output(TaskMatrix(B), shift).solve(self.y, shift)


class MarginProfile(Profile):
    classifier: Classifier

    def cold_start(self) -> Solution:
        return self.classifier.zero()

    def _at(self, B: Array) -> Classifier:
        gram = self.classifier.gram.separable
        assert gram is not None
        return self.classifier._replace(gram=gram.with_output(TaskMatrix(B)))

    def bracket(self, B: Array, shift: Array, start: Solution) -> Bracket:
        own, lam = self._at(B), shift / self.n
        solution = own.solve(shift, start)
        W = own.weights.dense(own.y.shape[1])
        loss = jnp.sum(W * own.margin.value(own.margins(solution))) / self.n
        upper = loss + lam * jnp.sum(solution.coef * solution.values)
        alpha = _balanced(own, jnp.clip(own.alpha(solution.coef, shift), 0, 1), W)
        _, weighted = _products(own.gram, own.capacity(shift) * own.y * alpha, lam)
        lower = jnp.sum(W * own.margin.dual(alpha)) / self.n - jnp.sum(B * weighted)
        return Bracket(
            upper, jnp.maximum(upper - lower, 0), -weighted, solution.info.converged, solution
        )

    def solve(self, B: Array, shift: Array, start: Solution) -> Solution:
        return self._at(B).solve(shift, start)


def _balanced(own: Classifier, alpha: Array, W: Array) -> Array:
    """Shrink the heavier class's α, as the dual of a problem with an intercept requires."""
    if own.settings.intercept == "none":
        return alpha
    tasks = own.gram.tasks
    up, down = (tasks.total(jnp.where(own.y == label, W * alpha, 0)) for label in (1, -1))
    if own.settings.intercept == "shared":
        up, down = up.sum(), down.sum()
    least = jnp.minimum(up, down)
    shares = tasks.spread(divide(least, up)), tasks.spread(divide(least, down))
    return alpha * jnp.where(own.y > 0, *shares)
