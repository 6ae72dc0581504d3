"""What release 0.1.0 pickled under other names, or with other fields. Nothing here is ever removed.

A pickle names each class by its private module, and holds its fields as they were then.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .._base.checks import ConvergenceWarning
from .._base.sharding import WHOLE
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._data.weights import Counts
from .._gram.matrix import KernelMatrix
from .._gram.operators import Gram
from .._kernels.task_matrix import TaskMatrix
from .._solvers.options import CG, Direct, Nystrom
from .._solvers.route import SolveInfo


class Tasks(SimpleNamespace):
    """Stands in for a layout, until the operator that holds it is restored."""


_MOVED: dict[str, list[type]] = {
    "_checks": [ConvergenceWarning],
    "_data": [Dataset],
    "_layout": [Counts, Tasks],
    "_solvers.direct": [Direct],
    "_solvers.iterate": [SolveInfo],
    "_solvers.iterative": [CG, Nystrom],
}


def upgrade(node: Any, state: dict[str, Any]) -> None:
    """Give an object these fields, from a pickle or a file of any release."""
    state = dict(state)
    if isinstance(node, SolveInfo):
        state.setdefault("_route", np.zeros(np.shape(state["iterations"]), np.int32))
    if isinstance(node, TaskMatrix):
        state.setdefault("is_identity", False)
    if isinstance(node, Gram) and "tasks" in state:
        tasks = state.pop("tasks")
        state["layout"] = layout_of(tasks.ids, tasks.count)
    if isinstance(node, Gram | KernelMatrix) and "mesh" in state:
        del state["mesh"]  # always None in the result of `gram`
        state["split" if isinstance(node, Gram) else "shards"] = WHOLE
    vars(node).update(state)


def install() -> None:
    for path, classes in _MOVED.items():
        name = f"ovkjax.{path}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({cls.__name__: cls for cls in classes})
    for changed in (SolveInfo, TaskMatrix, Gram, KernelMatrix):
        changed.__setstate__ = upgrade  # type: ignore[union-attr]
