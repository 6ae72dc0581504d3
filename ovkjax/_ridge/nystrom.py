"""The ridge problem among the functions that a few centers span."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base.pytree import Node, cast
from .._data.dataset import Dataset
from .._gram.nystrom import NystromFeatures, StreamedMoments, sample_rows
from .._kernels.operator import Kernel, Separable
from .._kernels.task_matrix import TaskMatrix
from .._solvers import implicit
from .._solvers.feature_system import PrimalSystem
from .._solvers.options import Nystrom
from .._solvers.plan import Plan
from .._solvers.system import Precision
from .arguments import Settings
from .continuum import fill_intercept
from .model import Model
from .problem import Solution


class NystromProblem(Node):
    kernel: Kernel
    data: Dataset
    settings: Settings
    centers: Float[Array, "p d"]
    output: TaskMatrix
    moments: StreamedMoments
    plan: Plan

    @classmethod
    def pose(
        cls, kernel: Kernel, data: Dataset, shift: Array, settings: Settings
    ) -> "NystromProblem":
        solver, dtype = settings.solver, data.X.dtype
        assert isinstance(solver, Nystrom)
        assert isinstance(kernel, Separable)
        keys = jax.random.split(jax.random.key(0) if settings.key is None else settings.key)
        if solver._points is None:
            used = data._weights.dense(data._tasks.width).sum(1)
            centers = data.X[sample_rows(used, solver._count, keys[0])]
        else:
            centers = jnp.asarray(solver._points, dtype)
        features = NystromFeatures.of(
            cast(kernel.input, dtype), data.X, data._tasks, centers, solver._mesh
        )
        centered = settings.intercept != "none"
        moments = StreamedMoments.stream(features, data._weights, centered, keys[1])
        output = kernel.output._resolve(dtype)
        plan = solver._plan(PrimalSystem.of(moments, output, shift, settings.intercept), None)
        return cls(kernel, data, settings, centers, output, moments, plan)

    def model(self, lam: Array, shift: Array) -> Model:
        data, features, intercept = self.data, self.moments.features, self.settings.intercept
        system = PrimalSystem.of(self.moments, self.output, shift, intercept)
        precision = Precision(data._weights, data._tasks, shift, intercept).relative()
        inverter, moment = self.plan.at(system), features.contract(precision(data.Y))
        V, product, info = implicit.solve(system, moment, inverter)

        # The tasks' mean fitted values are known from the moments, without another pass.
        means = data._tasks.spread(jnp.sum(self.moments.mean * V, 0))
        level = precision.mean(data.Y - means)
        level = fill_intercept(self.kernel, data, level)
        Z = moment - product
        Z += lax.stop_gradient(inverter.root.misfit(V, Z) - Z)
        solution = Solution(features.expansion(Z / system.shift), level, Z, None, info)
        flat = data._flat and data.task is None
        support = data._replace(X=self.centers, mask=None, task=None, _flat=flat)
        model = Model._of(self.kernel, support, lam, solution)
        return model._replace(_expansion=features.expansion(V))
