"""A fit with the settings that the user gave."""

from typing import Any

import numpy as np

from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import RBF
from .._learning.output import learn_output_kernel
from .._ridge.fit import fit
from .._ridge.model import Model
from ..penalties import Penalty
from ._rows import Rows
from ._tasks import edge_weights


def fit_given(estimator: Any, rows: Rows, loss: Any) -> Model:
    """`estimator` is an `OVKRidge` or an `OVKClassifier` whose `tasks_` are set."""
    kernel, data = _kernel(estimator, rows), rows.dataset()
    options = {"solver": estimator.solver, "intercept": estimator.intercept, "loss": loss}
    if not isinstance(estimator.output, Penalty):
        return fit(kernel, data, estimator.lam, **options)
    return learn_output_kernel(
        kernel, data, estimator.lam, penalty=estimator.output, progress=False, **options
    ).model


def _kernel(estimator: Any, rows: Rows) -> Kernel:
    kernel = estimator.kernel
    if isinstance(kernel, Kernel):
        coupled = estimator.output is not None and not isinstance(estimator.output, Penalty)
        if coupled or estimator.task_graph is not None:
            raise ValueError("kernel couples the tasks already: leave out output and task_graph.")
        return kernel
    if kernel is None:
        kernel = RBF(_spread(rows))
    if not isinstance(kernel, ScalarKernel):
        raise ValueError(f"kernel must be a kernel such as ovk.RBF(1.0), or None; got {kernel!r}.")
    return Separable(kernel, _output(estimator, rows.num_tasks))


def _spread(rows: Rows) -> float:
    """The root mean squared distance of the inputs from their mean."""
    X = rows.X.astype(float) - rows.X[0]
    X -= np.average(X, 0, rows.weights)
    return float(np.average(np.sum(X**2, 1), weights=rows.weights) ** 0.5) or 1.0


def _output(estimator: Any, m: int) -> OutputKernel:
    output = estimator.output
    if estimator.task_graph is not None:
        if output is not None:
            raise ValueError("output and task_graph both set the coupling: give one of them.")
        edges = edge_weights(estimator.task_graph, estimator.tasks_)
        return OutputKernel.from_graph(edges, estimator.eta)
    if output is None or isinstance(output, Penalty):
        return OutputKernel.identity(m)
    if isinstance(output, OutputKernel):
        return output
    if isinstance(output, str) and output == "mean":
        return OutputKernel.mean_coupled(m, 1.0, estimator.eta)
    raise ValueError(
        'output must be None, "mean", an ovk.OutputKernel, or a penalty such as '
        f"ovk.penalties.TraceInverse(); got {output!r}."
    )
