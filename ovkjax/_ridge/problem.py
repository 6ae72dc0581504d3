"""A weighted ridge problem, with all the work done that does not depend on λ or the targets."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._device import default_budget
from .._gram.matrix import DiagonalMatrix
from .._gram.operators import Gram
from .._kernels.output import TaskMatrix
from .._layout import Weights
from .._pytree import Node, assemble, static
from .._solvers import implicit
from .._solvers.choice import Direct, Plan, Solver
from .._solvers.iterate import Inverter, SolveInfo
from .._solvers.kronecker import Spectrum
from .._solvers.primal import Moments, PrimalSystem
from .._solvers.system import DualSystem, Intercept, Precision, System


class Solution(Node):
    """`values` is the fitted function without its intercept, at every entry, observed or not."""

    coef: Float[Array, "n k"]
    intercept: Float[Array, " m"]
    values: Float[Array, "n k"]
    primal: Float[Array, "p m"] | None  # V, if the solve was in feature space
    info: SolveInfo

    @property
    def unknown(self) -> Array:
        """What the system was solved for, which can start a nearby solve."""
        return self.coef if self.primal is None else self.primal


class Problem(Node):
    gram: Gram
    weights: Weights
    intercept: Intercept = static()
    moments: Moments | None
    solver: Solver
    key: Array | None
    plan: Plan

    @classmethod
    def pose(
        cls,
        gram: Gram,
        weights: Weights,
        shift: Float[Array, " *m"],
        intercept: Intercept,
        solver: Solver,
        key: Array | None = None,
        *,
        solves: int = 1,
        primal: bool = True,
    ) -> "Problem":
        """Prepare for about this many `solves`, at shifts that are multiples of `shift`."""
        features = feature_space(gram, weights) if primal else None
        moments = None if features is None else Moments.of(features, weights, gram.tasks)
        fields = {"gram": gram, "weights": weights, "intercept": intercept, "moments": moments}
        problem = assemble(cls, fields)
        system = problem.system(shift)
        solver = solver._for(system, solves)
        return problem._replace(solver=solver, key=key, plan=solver._plan(system, key))

    def with_output(self, output: TaskMatrix, shift: Array) -> "Problem":
        """The same problem with another B, reusing what does not depend on it."""
        assert self.gram.separable is not None
        problem = self._replace(gram=self.gram.separable.with_output(output))
        if self.plan.factor.ignores_output:
            return problem
        factor = self.solver._plan(problem.system(shift), self.key).factor
        return problem._replace(plan=self.plan._replace(factor=factor))

    def aiming_at(self, aim: float) -> "Problem":
        """The same problem, solved no more accurately than this."""
        rule = self.plan.rule
        rule = rule._replace(aim=max(rule.aim, aim), tol=max(rule.tol, 2 * aim))
        return self._replace(plan=self.plan._replace(rule=rule))

    def precision(self, shift: Array) -> Precision:
        return Precision(self.weights, self.gram.tasks, shift, self.intercept)

    def system(self, shift: Float[Array, " *m"]) -> System:
        if self.moments is None:
            return DualSystem(self.gram, self.precision(shift))
        assert self.gram.separable is not None
        least, ratios = _relative(shift)
        output, mass = self.gram.separable.output, self.moments.mass / ratios
        return PrimalSystem(self.moments, output, least, mass, self.intercept)

    def batch_size(self, shift: Array) -> int:
        """How many λ can be solved at once."""
        extra = self.plan.factor.footprint(self.system(shift))
        if extra > 2**21:  # large factorisations run one at a time
            return 1
        entries = len(self.weights.rows) * self.gram.tasks.width
        return max(default_budget() // ((12 * entries + extra) * shift.dtype.itemsize), 1)

    def reduced(self, y: Float[Array, "n k"], shift: Array) -> tuple["Problem", Array]:
        """An equivalent problem in K's eigenbasis, where a solve costs nm², if there is one."""
        spectrum, weights = self.plan.factor, self.weights
        if not isinstance(spectrum, Spectrum) or not self.is_rotatable:
            return self, y
        gram = self.gram._replace(input=DiagonalMatrix(spectrum.values))
        y = spectrum.into(jnp.sqrt(weights.rows)[:, None] * self.precision(shift).center(y))
        return Problem.pose(gram, Weights(spectrum.live, weights.tasks), shift, "none", Direct()), y

    @property
    def is_rotatable(self) -> bool:
        """Whether one change of basis on the rows serves every task."""
        shared = self.gram.kronecker is not None and self.weights.entries is None
        return shared and self.moments is None and self.intercept != "shared"

    def inverter(self, shift: Array) -> Inverter:
        return self.plan.at(self.system(shift))

    def solve(
        self,
        y: Float[Array, "n k"],
        shift: Array,
        start: Array | None = None,
        inverter: Inverter | None = None,
    ) -> Solution:
        tasks, system, precision = self.gram.tasks, self.system(shift), self.precision(shift)
        inverter = inverter or self.inverter(shift)
        # Take a large mean out first, before it can drown anything in rounding.
        offset = lax.stop_gradient(self.precision(_relative(shift)[1]).mean(y))
        y = y - tasks.spread(offset)
        if self.moments is None:
            coef, values, info = implicit.solve(system, y, inverter, start)
            V = None
        else:
            assert self.gram.separable is not None
            features = self.gram.separable.input.features
            moment = tasks.contract(features, self.precision(_relative(shift)[1])(y))
            V, _, info = implicit.solve(system, moment, inverter, start)
            values = tasks.expand(features, V)
            coef = precision(y - values)
        return Solution(coef, offset + precision.mean(y - values), values, V, info)


def _relative(shift: Array) -> tuple[Array, Array]:
    """The least shift, and each one's ratio to it: a constant if there is only one."""
    if shift.ndim == 0:
        return shift, jnp.ones((), shift.dtype)
    return jnp.min(shift), shift / jnp.min(shift)


def feature_space(gram: Gram, weights: Weights) -> Float[Array, "n p"] | None:
    """The kernel's features, if the problem is better solved on them."""
    features = None if gram.separable is None else gram.separable.input.features
    if features is None:
        return None
    copies = 1 if gram.tasks.ids is None and weights.entries is None else gram.tasks.count
    size = copies * features.shape[1] ** 2 * features.dtype.itemsize
    return features if size <= default_budget() else None
