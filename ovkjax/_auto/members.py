"""The fitted models whose average an estimator predicts by."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._base import devices
from .._data.dataset import Dataset
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._ridge.arguments import read_settings
from .._ridge.fit import fit
from .._ridge.model import Model
from .._ridge.padding import sizes_of
from .._solvers import plans
from .._solvers.options import CG, Direct, Nystrom, Solver
from .rows import Rows, evaluate
from .units import Units

# Validation cannot see a smaller residual. A float64 kernel matrix has twice the usual room.
_ITERATING = CG(tol=1e-5, memory=2**31)


class Member(NamedTuple):
    """All members of an average transform the targets alike, though each has its own scales."""

    weight: float
    units: Units
    model: Model

    def values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """In the units of the transformed targets."""
        return self.units.unscaled(evaluate(self.model, self.units.inputs(X), task), task)


def mean_of(members: list[Member], X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
    return np.sum([member.weight * member.values(X, task) for member in members], 0)


def solver_for(kernel: Kernel, data: Dataset, intercept: Any) -> Solver:
    """A tuned λ may be tiny, so a solve is direct wherever the evidence could be."""
    sizes = sizes_of(kernel, data, read_settings(kernel, data, None, intercept, "squared", None))
    if plans.for_many_searches(sizes, devices.current(data)) == "direct":
        return Direct()
    count = plans.centers_of_table(sizes, data.X.shape[1], devices.current(data))
    return Nystrom(count) if count else _ITERATING


def fitted(kernel: Kernel, rows: Rows, shift: Any, intercept: Any) -> Model:
    """At the shift nλ, with NumPy's arrays."""
    data = rows.dataset()
    solver = solver_for(kernel, data, intercept)
    model = fit(kernel, data, shift / rows.weights.sum(), solver=solver, intercept=intercept)
    return jax.tree.map(np.array, model)


def matrix_of(output: OutputKernel) -> np.ndarray:
    """B. The usual forms are put together here, since a device would compile for it."""
    if "diagonal" not in (parts := output.parameters):
        return np.asarray(output.matrix)
    factor = parts.get("factor", np.zeros((output.num_tasks, 1)))
    return np.diag(parts["diagonal"]) + factor @ factor.T


def with_outputs(kernel: Kernel, change: Any) -> Kernel:
    """With `change(B)` for each term's B. One that is diagonal stays known to be so."""

    def changed(term: Separable) -> Kernel:
        B = change(matrix_of(term.output))
        apart = np.array_equal(B, np.diag(B.diagonal()))
        output = OutputKernel.from_diagonal(B.diagonal()) if apart else OutputKernel(B)
        return Separable(term.input, output)

    first, *others = map(changed, kernel._separable_terms.values())
    return sum(others, first)
