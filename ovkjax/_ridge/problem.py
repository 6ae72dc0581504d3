"""A weighted ridge problem, with all the work done that does not depend on λ or the targets."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base.devices import default_budget, on_cpu
from .._base.pytree import Node, assemble, static
from .._base.tiles import columns_per_block, map_columns
from .._data.layouts import Tasks, Weights
from .._gram.matrix import DiagonalMatrix
from .._gram.operators import Gram
from .._kernels.task_matrix import TaskMatrix
from .._solvers import implicit
from .._solvers.cg import Inverter, SolveInfo, worst_of
from .._solvers.direct import Direct
from .._solvers.exact.eigen import Spectrum
from .._solvers.feature_system import Moments, PrimalSystem
from .._solvers.krylov import KrylovBasis, lanczos
from .._solvers.plan import Plan, Solver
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
    basis: KrylovBasis | None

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
        return problem._replace(
            solver=solver, key=key, plan=solver._plan(system, key, solves), basis=None
        )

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
        return PrimalSystem.of(self.moments, self.gram.separable.output, shift, self.intercept)

    def batch_size(self, shift: Array) -> int:
        """How many λ can be solved at once."""
        extra = self.plan.factor.footprint(self.system(shift))
        if extra > 2**21:  # large factorisations run one at a time
            return 1
        entries = len(self.weights.rows) * self.gram.tasks.width
        size = default_budget() // ((12 * entries + extra) * shift.dtype.itemsize)
        kronecker = self.gram.kronecker
        if (
            self.plan.rule.max_iter
            and kronecker
            and kronecker.input.values is not None
            and on_cpu()
        ):
            # With K stored, more columns than this buy nothing, and wait for the slowest λ.
            size = min(size, 32 // self.gram.tasks.count)
        return max(size, 1)

    def with_basis(
        self, y: Float[Array, "n k"], shift: Array, top: Array, columns: int
    ) -> "Problem":
        """Add a Krylov basis, if one pays for this many columns of solves with these targets.

        `shift` is the least that will be used, and `top` bounds B's eigenvalues.
        """
        size = self.solver._basis_size(len(y), y.shape[1], columns, y.dtype.itemsize)
        if not size or not self.is_rotatable:
            return self
        system = DualSystem(self.gram, self.precision(shift))
        hardest = 1 / (top * jnp.max(system.precision.task_scale))
        key = jax.random.key(0) if self.key is None else self.key
        return self._replace(basis=lanczos(system, y, hardest, self.plan.rule.aim / 2, size, key))

    def reduced(self, y: Float[Array, "n k"], shift: Array) -> tuple["Problem", Array]:
        """The problem in K's eigenbasis, or its Krylov basis, where a solve never touches K.

        Without either, it is the problem itself.
        """
        spectrum, weights = self.basis or self.plan.factor, self.weights
        if not isinstance(spectrum, Spectrum | KrylovBasis) or not self.is_rotatable:
            return self, y
        live = spectrum.live if isinstance(spectrum, Spectrum) else jnp.ones_like(spectrum.values)
        gram = self.gram._replace(input=DiagonalMatrix(spectrum.values))
        y = spectrum.into(jnp.sqrt(weights.rows)[:, None] * self.precision(shift).center(y))
        return Problem.pose(gram, Weights(live, weights.tasks), shift, "none", Direct()), y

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
        if inverter is None and start is None and self._is_wide:
            return self._solve_in_blocks(y, shift)
        tasks, system, precision = self.gram.tasks, self.system(shift), self.precision(shift)
        inverter = inverter or self.inverter(shift)
        # Take a large mean out first, before it can drown anything in rounding.
        offset = lax.stop_gradient(precision.mean(y))
        y = y - tasks.spread(offset)
        if isinstance(system, DualSystem):
            if start is None and self.basis is not None:
                start = self.basis.guess(*lax.stop_gradient((system, y)))
            coef, values, info = implicit.solve(system, y, inverter, start)
            V = None
        else:
            assert self.gram.separable is not None
            features = self.gram.separable.input.features
            moment = tasks.contract(self._centered(features), precision.relative()(y))
            V, _, info = implicit.solve(system, moment, inverter, start)
            values = tasks.expand(features, V)
            coef = precision(y - values)
        return Solution(coef, offset + precision.mean(y - values), values, V, info)

    def _centered(self, features: Float[Array, "n p"]) -> Float[Array, "n p"]:
        """Centred targets ignore the features' mean, but its rounding would be divided by λ."""
        if self.intercept != "task":
            return features
        assert self.moments is not None
        means, ids = lax.stop_gradient(self.moments.mean.T), self.gram.tasks.ids
        return features - (means.mean(0, keepdims=True) if ids is None else means[ids])

    @property
    def _is_wide(self) -> bool:
        """Whether there are independent tasks enough to solve them a block at a time."""
        many = self.gram.tasks.width > columns_per_block(len(self.weights.rows))
        return many and self.is_rotatable and self.gram.independent and self.basis is None

    def _solve_in_blocks(self, y: Float[Array, "n m"], shift: Array) -> Solution:
        gram = self.gram.kronecker
        assert gram is not None

        def block(columns: Any) -> Any:
            y, output, tasks, shifts = columns
            part = gram._replace(tasks=Tasks(None, y.shape[1]), output=output)
            problem = self._replace(gram=part, weights=self.weights._replace(tasks=tasks))
            solution = problem.solve(y, shift if shifts is None else shifts)
            return (solution.coef, solution.intercept, solution.values), solution.info

        columns = y, gram.output, self.weights.tasks, shift if shift.ndim else None
        (coef, intercept, values), infos = map_columns(block, columns, len(y))
        return Solution(coef, intercept, values, None, worst_of(infos))


def feature_space(gram: Gram, weights: Weights) -> Float[Array, "n p"] | None:
    """The kernel's features, if the problem is better solved on them."""
    features = None if gram.separable is None else gram.separable.input.features
    if features is None:
        return None
    copies = 1 if gram.tasks.ids is None and weights.entries is None else gram.tasks.count
    size = copies * features.shape[1] ** 2 * features.dtype.itemsize
    return features if size <= default_budget() else None
