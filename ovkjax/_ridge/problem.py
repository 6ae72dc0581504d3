"""A weighted ridge problem, with all the work done that does not depend on λ or the targets.

The dual problem solves for coefficients on the entries, and the feature problem for weights on a
feature map. The policy says which, and by what route.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import devices
from .._base.autodiff import derivative_if, known_value
from .._base.pytree import Node, static
from .._base.tiles import fill_blocks
from .._data.layouts import Shared
from .._data.weights import Weights
from .._gram.features import FeatureMap, Moments
from .._gram.matrix import DiagonalMatrix
from .._gram.noise import NoisyGram
from .._gram.operators import Gram, SeparableGram
from .._kernels.task_matrix import TaskMatrix
from .._solvers import implicit, policy
from .._solvers.cg import Start
from .._solvers.exact.eigen import Spectrum
from .._solvers.feature_system import FeatureSystem
from .._solvers.intercept import Intercept
from .._solvers.precondition.neighbors import better
from .._solvers.refine import refine
from .._solvers.route import Route, SolveInfo, worst_of
from .._solvers.sizes import Sizes
from .._solvers.subspace import Subspace, grow
from .._solvers.system import DualSystem, Factor, Inverse, System


class Solution(Node):
    """`values` is the fitted function without its intercept, at every entry, observed or not."""

    coef: Float[Array, "n k"]
    intercept: Float[Array, " m"]
    values: Float[Array, "n k"]
    primal: Float[Array, "p m"] | None  # the weights, if the solve was in feature space
    info: SolveInfo
    support: Float[Array, "p d"] | None = None  # the inputs of `coef`, if not the training rows

    @property
    def unknown(self) -> Array:
        """What the system was solved for, which can start a nearby solve."""
        return self.coef if self.primal is None else self.primal

    def through(self, features: FeatureMap, Z: Float[Array, "p m"]) -> "Solution":
        """As a model holds it, given Z = ΦᵀC."""
        coef, V = features.represent(self.coef, Z, self.unknown)
        sound = jnp.logical_not(features.is_crowded())
        info = self.info._replace(converged=self.info.converged & sound)
        return self._replace(coef=coef, primal=V, support=features.support, info=info)


class Problem(Node):
    gram: Gram
    weights: Weights
    intercept: Intercept
    route: Route
    key: Array
    factor: Factor

    @staticmethod
    def pose(
        gram: Gram, weights: Weights, intercept: Intercept, route: Route, key: Array, shift: Array
    ) -> "Problem":
        """Prepare for solves at `shift`, a scalar or one a task, and at greater multiples of it."""
        fields = gram, weights, intercept, route, key, Factor()
        if not route.in_features:
            return DualProblem(*fields)._factored(shift)
        features = gram.features()
        key = jax.random.split(key)[1]
        moments = features.moments(weights, intercept.fitted, key, route.method.by_task)
        return FeatureProblem(*fields, features, moments)._factored(shift)

    def _factored(self, shift: Array) -> Self:
        if self.route.method.small:
            return self
        system = lax.stop_gradient(self.system(shift))
        return self._replace(factor=self.route.method.factor(system, self.key))

    def with_output(self, output: TaskMatrix, shift: Array) -> Self:
        """The same problem with another B, reusing what does not depend on it."""
        problem = self._replace(gram=self.gram.with_output(output))
        return problem if self.factor.ignores_output else problem._factored(shift)

    def solves_at_once(self) -> int:
        """How many right-hand sides a pass may take."""
        sizes = Sizes.of(self.gram, self.weights, self.intercept)
        return policy.solves_at_once(sizes, devices.current())

    def aiming_at(self, aim: float) -> Self:
        """The same problem, solved no more accurately than this."""
        return self._replace(route=policy.loosened(self.route, aim))

    def unrepresented(self) -> Self:
        """The same problem, whose coefficients stay on the entries, and weights on the features."""
        return self

    def on_entries(self, shift: Float[Array, " *m"]) -> DualSystem:
        return DualSystem.of(self.gram, self.weights, self.intercept, shift)

    def system(self, shift: Float[Array, " *m"]) -> System:
        return self.on_entries(shift)

    def inverse(self, shift: Array) -> Inverse:
        system: Any = lax.stop_gradient(self.system(shift))
        inverse: Any = self.factor.inverse(system)
        neighbors = self.route.method.neighbors
        return better(system, inverse, neighbors) if neighbors else inverse

    def with_basis(self, y: Float[Array, "n k"], shifts: Float[Array, " l"]) -> Self:
        """Add the basis that starts every solve for these targets, if the route has one."""
        return self

    def reduced(self, y: Float[Array, "n k"], shift: Array) -> tuple["Problem", Array]:
        """The problem in K's eigenbasis, or in its subspace, where a solve never touches K.

        Without either, it is the problem itself.
        """
        return self, y

    def solve(
        self,
        y: Float[Array, "n k"],
        shift: Array,
        start: Array | None = None,
        inverse: Inverse | None = None,
    ) -> Solution:
        # Take a large mean out first, before it can drown anything in rounding.
        offset = lax.stop_gradient(self.on_entries(shift).mean(y))
        y = y - self.gram.layout.spread(offset)
        if inverse is None and not self.route.method.small:
            inverse = self.inverse(shift)
        solution = self._solve(y, shift, start, inverse)
        return solution._replace(intercept=offset + solution.intercept)

    def _solve(self, y: Array, shift: Array, start: Array | None, inverse: Any) -> Solution:
        raise NotImplementedError


class DualProblem(Problem):
    basis: Subspace | None = None

    def with_basis(self, y: Array, shifts: Array) -> Self:
        if not self.route.method.subspace:
            return self
        system = self.on_entries(shifts.min())
        return self._replace(basis=grow(system, self.factor, self.route, y, shifts))

    def reduced(self, y: Array, shift: Array) -> tuple[Problem, Array]:
        spectrum, weights = self.basis or self.factor, self.weights
        whole = weights.entries is None and not self.intercept.couples
        if not isinstance(spectrum, Spectrum | Subspace) or not whole:
            return self, y
        y = spectrum.into(jnp.sqrt(weights.rows)[:, None] * self.on_entries(shift).center(y))
        values, live = spectrum.values, spectrum.live
        gram = SeparableGram(self.gram.layout, DiagonalMatrix(values), self.gram.parts()[1])
        route, factor = policy.in_eigenbasis(y.itemsize), Spectrum(values, None, live)
        weights = Weights(live, weights.tasks)
        return DualProblem(gram, weights, Intercept(), route, self.key, factor), y

    def solve(
        self, y: Array, shift: Array, start: Array | None = None, inverse: Inverse | None = None
    ) -> Solution:
        if not self.route.block or start is not None or inverse is not None:
            return super().solve(y, shift, start, inverse)

        def block(columns: Any) -> Any:
            y, output, tasks, shifts = columns
            gram = self.gram.with_output(output)._replace(layout=Shared(y.shape[1]))
            part = self._replace(gram=gram, weights=self.weights._replace(tasks=tasks))
            solution = Problem.solve(part, y, shift if shifts is None else shifts)
            return (solution.coef, solution.intercept, solution.values), solution.info

        columns = y, self.gram.parts()[1], self.weights.tasks, shift if shift.ndim else None
        (coef, intercept, values), infos = fill_blocks(block, columns, self.route.block, -1)
        return Solution(coef, intercept, values, None, worst_of(infos))

    def _solve(self, y: Array, shift: Array, start: Array | None, inverse: Any) -> Solution:
        system = self.on_entries(shift)
        guess = None if start is None else Start(start)
        if start is None and self.basis is not None:
            guess = self.basis.guess(*lax.stop_gradient((system, y)))
        coef, values, info = implicit.solve(system, y, inverse, self.route, guess)
        if isinstance(self.gram, NoisyGram):
            held = lax.stop_gradient((self, shift, inverse, system.center(y - values)))
            found = coef, system.mean(y - values), values
            zeros = jax.tree.map(jnp.zeros_like, found)
            change = known_value(_entering, (self.weights.rows, held), zeros)
            coef, level, values = map(jnp.add, found, change)
            return Solution(coef, level, values, None, info)
        return Solution(coef, system.mean(y - values), values, None, info)


def _entering(inputs: tuple[Array, Any]) -> tuple[Array, Array, Array]:
    """What correlated noise adds to the derivative in a weight that is zero.

    Such a row lacks its term of G, which is infinite. With another target it pulls as it should.
    These are the changes in the coefficients, the intercept and the values, which are all zero.
    """
    rows, (problem, shift, inverse, residuals) = inputs
    weights = problem.weights._replace(rows=rows)
    system = problem._replace(weights=weights).on_entries(shift)
    d = jnp.sqrt(system.task_scale)[None]
    seen = weights._replace(rows=jnp.ones_like(rows)).dense(residuals.shape[1]) > 0
    pulls = problem.gram.without_correlation(system.task_scale, seen, d * residuals) / d
    y = jnp.where(rows[:, None] == 0, pulls - residuals, 0)
    coef, values, _ = implicit.solve(system, y, inverse, problem.route)
    return coef, system.mean(y - values), values


class FeatureProblem(Problem):
    features: FeatureMap
    moments: Moments
    represented: bool = static(default=True)

    def unrepresented(self) -> Self:
        return self._replace(represented=False)

    def system(self, shift: Array) -> FeatureSystem:
        return FeatureSystem.of(self.moments, self.gram.outputs(), self.intercept, shift)

    def _solve(self, y: Array, shift: Array, start: Array | None, inverse: Any) -> Solution:
        system, entries, features = self.system(shift), self.on_entries(shift), self.features
        mean = lax.stop_gradient(self.moments.mean) if self.intercept.per_task else None
        moment = features.contract(entries.relative().weigh(y), mean)
        guess = None if start is None else Start(start)
        V, product, info = implicit.solve(system, moment, inverse, self.route, guess)
        Z = moment - product
        if self.route.by_task:
            better, accurate, close = refine(
                system, entries, features, inverse, self.route, y, V, Z
            )
            # The derivative rests on the rounded moments, and nothing corrects it.
            V = derivative_if(jnp.all, accurate & close, V) + lax.stop_gradient(better - V)
            # The equations' residual is a difference of two large sums. Where rounding stalls it,
            # it is enough that the rows found the solution close.
            stalled = close & (info.iterations < self.route.max_iter)
            info = info._replace(converged=(info.converged | stalled) & accurate)
        # The moments know each task's mean fitted value, so a streamed map needs no further pass:
        # it makes no use of `values`, and XLA drops them.
        level = entries.mean(y - entries.layout.spread(jnp.sum(self.moments.mean * V, 0)))
        values = features.expand(V)
        Z += lax.stop_gradient(system.misfit(V, Z) - Z)
        solution = Solution(entries.weigh(y - values), level, values, V, info)
        return solution.through(features, Z / system.shift) if self.represented else solution
