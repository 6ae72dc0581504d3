"""Losses other than the squared, by Newton's method. Each step is one weighted ridge solve.

At the optimum c = w·s·α/(2nλ), with α from the loss at t = s·f, where s is the label or one. For a
smooth loss this is iteratively reweighted least squares. A kink is smoothed by an augmented
Lagrangian, whose minimiser is found by semismooth Newton steps (Yan and Li, 2020).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import checks, loops
from .._base.autodiff import forbid_derivative, tangent_of, zero_tangent
from .._base.linalg import divide, epsilon
from .._base.pytree import Node, select
from .._data.weights import Weights
from .._gram.features import FeatureMap
from .._gram.operators import Gram
from .._loss import Margin
from .._solvers.route import Route, SolveInfo
from .._solvers.sizes import NEWTON
from .._solvers.system import DualSystem
from .arguments import Settings
from .problem import Problem, Solution

_MAX_STEPS = 300
# A run ends once this many steps have not improved a residual that is acceptable already.
_PATIENCE = 8


class _Iterate(NamedTuple):
    now: Solution
    best: Solution
    anchor: Array
    stiffness: Array
    steps: Array
    drift: Array  # what failed solves may have left between the weights and the coefficients


class NewtonFit(Node):
    gram: Gram
    weights: Weights
    y: Float[Array, "n k"]
    settings: Settings

    @property
    def margin(self) -> Margin:
        return self.settings.loss._on(self.y, self._used, self.gram.layout)

    @property
    def sign(self) -> Float[Array, "n k"]:
        return self.y if self.settings.loss._on_labels else jnp.ones_like(self.y)

    @property
    def _used(self) -> Array:
        return self.weights.dense(self.gram.layout.width) > 0

    def _weights(self, curvature: Array) -> Weights:
        return Weights(jnp.ones(len(curvature), curvature.dtype)).times(curvature)

    @property
    def route(self) -> Route:
        return self.settings.route(self.gram, self._weights(self.y), **NEWTON)

    def _features(self) -> FeatureMap | None:
        return self.gram.features() if self.route.in_features else None

    def capacity(self, shift: Array) -> Float[Array, "n k"]:
        """The size of a coefficient whose α is 1."""
        return self.weights.dense(self.gram.layout.width) / (2 * self.gram.layout.spread(shift))

    def alpha(self, coef: Array, shift: Array) -> Float[Array, "n k"]:
        return divide(coef * self.sign, self.capacity(shift))

    def margins(self, solution: Solution) -> Float[Array, "n k"]:
        return self.sign * (solution.values + self.gram.layout.spread(solution.intercept))

    def zero(self) -> Solution:
        route, m, dtype = self.route, self.gram.layout.count, self.y.dtype
        V = jnp.zeros((self.gram.structure.features, m), dtype) if route.in_features else None
        info = SolveInfo(jnp.asarray(False), jnp.asarray(jnp.inf, dtype), jnp.int32(0), route.code)
        return Solution(
            jnp.zeros_like(self.y), jnp.zeros(m, dtype), jnp.zeros_like(self.y), V, info
        )

    def _expanded(self, coef: Array) -> tuple[Array, Array | None]:
        """The values, and the weights in feature space, that go with these coefficients."""
        if (features := self._features()) is None:
            return self.gram.matvec(coef), None
        V = self.gram.outputs().apply(features.contract(coef))
        return features.expand(V), V

    def _newton_problem(self, scale: Array, shift: Array, purpose: str = "fit") -> Problem:
        one = jnp.ones((), shift.dtype)
        gram, settings = self.gram, self.settings
        if purpose == "entries":
            gram, settings = (
                gram.on_entries(),
                settings._replace(solver=settings.solver._on_entries),
            )
        problem = settings.pose(gram, self._weights(scale), one, purpose=purpose, **NEWTON)
        return problem.unrepresented()

    def _levels(self, values: Array, shift: Array) -> Float[Array, " m"]:
        """The means of entries that the intercepts would take."""
        return DualSystem.of(self.gram, self.weights, self.settings.intercept, shift).mean(values)

    def fit(self, shift: Array, guess: tuple[Array, Array] | None = None) -> Solution:
        """The solution as a model holds it. `guess` has coefficients and intercepts."""
        start, features = None, self._features()
        if guess is not None:  # no step would mend a sum of coefficients that an intercept forbids
            (coef, intercept), capacity = guess, self.capacity(shift)
            coef -= capacity * self.gram.layout.spread(self._levels(divide(coef, capacity), shift))
            spread = jnp.broadcast_to(self.gram.layout.spread(intercept), coef.shape)
            start = self.zero()._replace(coef=coef, intercept=self._levels(spread, shift))
        solution = self.solve(shift, start)
        if features is None:
            return solution
        Z = self.gram.outputs().corrected(features.contract(solution.coef), solution.unknown)
        return solution.through(features, Z)

    def solve(self, shift: Array, start: Solution | None = None) -> Solution:
        valid = self.settings.loss._traced_conditions(self.y, self._used)
        return _solve(self, checks.poison(shift, valid), lax.stop_gradient(start))

    def _minimize(self, shift: Array, start: Solution | None) -> Solution:
        y, route, capacity, margin = self.sign, self.route, self.capacity(shift), self.margin
        one, features, layout = jnp.ones((), y.dtype), self._features(), self.gram.layout
        # Independent tasks take their own step lengths, or the loudest would set them all.
        apart = self.gram.structure.independent and not self.settings.intercept.couples
        # Where the loss is straight, a curvature too small to matter keeps the step defined.
        floor = 1e-2 / jnp.maximum(jnp.sum(capacity * self.gram.diagonal()), margin.reach)

        def norm(v: Array) -> Array:
            return jnp.sqrt(jnp.sum(capacity * (v / margin.unit) ** 2))

        def step(state: _Iterate) -> _Iterate:
            now, best, anchor, stiffness, steps, drift = state
            t = self.margins(now)
            alpha, curvature = margin.slopes(t, anchor, stiffness)
            scale = capacity * (
                jnp.maximum(curvature, floor)
                if margin.kinked
                else self._floored(curvature, floor, shift)
            )
            problem = self._newton_problem(scale, shift)
            if features is None:  # else a step's error would stay between V and the coefficients
                problem = problem.aiming_at(1e-4)
            move = problem.solve(divide(capacity * y * alpha - now.coef, scale), one)
            dt = self.margins(move)

            def slope(length: Array) -> Array:
                step = layout.spread(length)
                alpha = margin.slopes(t + step * dt, anchor, stiffness)[0]
                slopes = dt * (y * (now.coef + step * move.coef) - capacity * alpha)
                return layout.total(slopes) if apart else jnp.sum(slopes)

            length = _line_search(slope, jnp.ones(layout.count if apart else (), y.dtype))
            coef = now.coef + layout.spread(length) * move.coef
            intercept = now.intercept + length * move.intercept
            V = jax.tree.map(lambda a, b: a + length.reshape(1, -1) * b, now.primal, move.primal)
            values = self.gram.matvec(coef) if features is None else features.expand(V)
            now = Solution(coef, intercept, values, V, now.info)

            t, own = self.margins(now), self.alpha(coef, shift)
            optimal = margin.slopes(t, own, jnp.max(jnp.abs(own)))[0]
            residual = divide(norm(own - optimal), jnp.maximum(norm(own), norm(optimal)))
            if route.in_features and route.max_iter:  # that error is unseen by the residual
                error = jnp.where(move.info.converged, 0, move.info.residual)
                drift += error * norm(layout.spread(length) * dt / margin.reach)
                residual = jnp.maximum(residual, drift / jnp.sqrt(jnp.sum(capacity)))
            now = now._replace(
                info=SolveInfo(residual <= route.tol, residual, steps + 1, route.code)
            )
            best = select(residual >= best.info.residual, best, now)

            alpha = margin.slopes(t, anchor, stiffness)[0]
            settled = norm(own - alpha) <= 0.3 * norm(alpha - anchor)
            stiffer = jnp.minimum(4 * stiffness, 1e-2 / epsilon(y) ** 0.5)
            anchor, stiffness = select(settled, (alpha, stiffer), (anchor, stiffness))
            return _Iterate(now, best, anchor, stiffness, steps + 1, drift)

        def unfinished(state: _Iterate) -> Array:
            info = state.best.info
            stalled = info.converged & (state.steps - info.iterations >= _PATIENCE)
            return (info.residual > route.aim) & (state.steps < _MAX_STEPS) & ~stalled

        now = zero = self.zero()
        if margin.targets is not None:
            now = now._replace(intercept=self._levels(margin.middle, shift))
        if start is not None:
            values, V = self._expanded(start.coef)
            now = Solution(start.coef, start.intercept, values, V, zero.info)
        anchor = jnp.clip(self.alpha(now.coef, shift), 0 if margin.targets is None else -1, 1)
        first = _Iterate(now, zero, anchor, one / 2, jnp.int32(0), 0 * one)
        final = loops.while_loop(unfinished, step, first)
        best = final.best
        converged = best.info.converged & margin.is_convex(self.margins(best))
        return best._replace(
            intercept=self._fill_empty(best.intercept),
            info=best.info._replace(converged=converged, iterations=final.steps),
        )

    def _floored(self, curvature: Array, floor: Array, shift: Array) -> Array:
        """No penalty holds an intercept, so beside one the floor must be below the mean curvature,
        which is tiny if a class has next to no weight."""
        mean = self.gram.layout.spread(self._levels(curvature, shift))
        lower = jnp.clip(mean / 10, floor * epsilon(mean) ** 0.5, floor)
        return jnp.maximum(curvature, jnp.where(mean > 0, lower, floor))

    def _fill_empty(self, intercept: Array) -> Array:
        present = self.gram.layout.total(self.weights.dense(self.gram.layout.width)) > 0
        return jnp.where(present, intercept, jnp.mean(intercept, where=present))


def _line_search(slope: Any, one: Array) -> Array:
    """A step in (0, 1] along a convex function: the whole one if that is nearly the best."""

    def halve(bracket: tuple[Array, Array], _: Array) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        return select(slope(middle) < 0, (middle, high), (low, middle))

    first = slope(0 * one)
    whole = (first >= 0) | (slope(one) <= -0.1 * first)
    return jnp.where(whole, one, loops.fold(halve, (0 * one, one), jnp.arange(40))[1])


@jax.custom_jvp
def _solve(classifier: NewtonFit, shift: Array, start: Solution | None) -> Solution:
    return classifier._minimize(shift, start)


def _solve_jvp(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    message = "A fit has no second derivatives, except under the squared loss."
    own, shift, start = forbid_derivative(primals, message)
    solution = own._minimize(shift, start)
    alpha, t = own.alpha(solution.coef, shift), own.margins(solution)
    capacity, unit = own.capacity(shift), 1 / jnp.max(own.gram.diagonal())
    eps = epsilon(t)
    margin = own.margin
    stiffness, kinked = jnp.max(jnp.abs(alpha)), margin.kinked
    curvature = margin.slopes(t, alpha, stiffness)[1]
    scale = capacity * curvature
    if kinked:  # Entries on the kink stay on it. Such weights would ruin a solve in feature space.
        scale = jnp.where(scale > 0, unit / eps**0.7, 0)
    scale = jnp.maximum(scale, unit * eps**1.5)

    def pull(inputs: tuple[NewtonFit, Array]) -> Array:
        moved, shift = inputs
        margin = moved.margin
        force = moved.capacity(shift) * own.sign * margin.slopes(t, alpha, stiffness)[0] / scale
        if kinked and margin.targets is not None:
            force = jnp.where(capacity * curvature > 0, margin.targets, force)
        return force - moved._expanded(solution.coef)[0]

    problem, one = (
        own._newton_problem(scale, shift, "entries" if kinked else "fit"),
        jnp.ones((), t.dtype),
    )
    source = tangent_of(pull, (own, shift), tangents[:2])
    source *= jnp.where(solution.info.converged, one, jnp.nan)
    change = jax.jvp(lambda v: problem.solve(v, one), (jnp.zeros_like(t),), (source,))[1]
    values, V = tangent_of(
        lambda inputs: inputs[0]._expanded(inputs[1]),
        (own, solution.coef),
        (tangents[0], change.coef),
    )
    intercept = own._fill_empty(change.intercept)
    return solution, Solution(change.coef, intercept, values, V, zero_tangent(solution.info))


_solve.defjvp(_solve_jvp, symbolic_zeros=True)
