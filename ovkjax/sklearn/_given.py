"""A fit with the settings that the user gave."""

import dataclasses
from typing import Any

import numpy as np

from .._auto.rows import Rows
from .._base.pytree import fields_of
from .._kernels.base import Parametric
from .._kernels.operator import Kernel, Separable
from .._kernels.output import OutputKernel
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import RBF
from .._learning.output import learn_output_kernel
from .._ridge.fit import fit
from .._ridge.model import Model
from ..penalties import Penalty, TraceInverse
from ._tasks import edge_weights, listing, locate


def fit_given(estimator: Any, rows: Rows, loss: Any, entries: np.ndarray | None = None) -> Model:
    """`estimator` is an `OVKRidge` or an `OVKClassifier` whose `tasks_` are set.

    `entries` weigh the entries of Y, within their rows.
    """
    kernel, data, lam = _kernel(estimator, rows), rows.dataset(entries), _lam(estimator)
    if (q := len(estimator._targets)) > 1:  # each row is there once for each target
        lam = (np.repeat(lam, q) if np.ndim(lam) else lam) / q
    options = {"solver": estimator.solver, "intercept": estimator.intercept, "loss": loss}
    if not isinstance(penalty := _named(estimator.output), Penalty):
        return fit(kernel, data, lam, **options)
    return learn_output_kernel(kernel, data, lam, penalty=penalty, progress=False, **options).model


def with_parameter(kernel: Any, path: str, value: Any) -> Any:
    """A copy of the kernel with one argument changed, at a path such as "input__lengthscale"."""
    name, _, rest = path.partition("__")
    names = [f.name for f in fields_of(kernel)] if isinstance(kernel, Parametric) else []
    if name not in names or name.startswith("_"):
        raise ValueError(
            f"The kernel {kernel!r} has no argument {name!r}. Give a kernel that has it, or search "
            "over a list of whole kernels."
        )
    value = with_parameter(getattr(kernel, name), rest, value) if rest else value
    return dataclasses.replace(kernel, **{name: value})


def _lam(estimator: Any) -> Any:
    """λ, matched to the tasks by name if it has names."""
    if not hasattr(estimator.lam, "keys"):
        return estimator.lam
    tasks, named = estimator.tasks_, dict(estimator.lam)
    places = locate(tasks, np.fromiter(named, object))
    if (places < 0).any():
        raise ValueError(f"lam does not name the tasks {listing(tasks[places < 0])}.")
    return np.array(list(named.values()))[places]


def _named(output: Any) -> Any:
    """The words that `OVKRidgeCV.coupling_` reports are settings too."""
    names = {"independent": None, "learned": TraceInverse()}
    return names.get(output, output) if isinstance(output, str) else output


def _kernel(estimator: Any, rows: Rows) -> Kernel:
    kernel = estimator.kernel
    if isinstance(kernel, Kernel):
        coupled = estimator.output is not None and not isinstance(_named(estimator.output), Penalty)
        if coupled or estimator.task_graph is not None:
            raise ValueError("kernel couples the tasks already: leave out output and task_graph.")
        return kernel
    if kernel is None:
        kernel = RBF(_spread(rows))
    if not isinstance(kernel, ScalarKernel):
        raise ValueError(f"kernel must be a kernel such as ovk.RBF(1.0), or None; got {kernel!r}.")
    m, output = len(estimator.tasks_), _output(estimator, len(estimator.tasks_))
    if output.num_tasks == m < rows.num_tasks:
        output = OutputKernel.kron(output, OutputKernel.identity(rows.num_tasks // m))
    return Separable(kernel, output)


def _spread(rows: Rows) -> float:
    """The root mean squared distance of the inputs from their mean."""
    X = rows.X.astype(float) - rows.X[0]
    X -= np.average(X, 0, rows.weights)
    return float(np.average(np.sum(X**2, 1), weights=rows.weights) ** 0.5) or 1.0


def _output(estimator: Any, m: int) -> OutputKernel:
    output = _named(estimator.output)
    if estimator.task_graph is not None:
        if estimator.output is not None:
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
        'output must be None, "independent", "mean", "learned", an ovk.OutputKernel, or a penalty '
        f"from ovk.penalties; got {output!r}."
    )
