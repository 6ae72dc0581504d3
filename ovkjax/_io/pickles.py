"""What release 0.1.0 pickled under other names, or with other fields. Nothing here is ever removed.

A pickle names each class by its private module, and holds its fields as they were then.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from .._base.checks import ConvergenceWarning, is_traced
from .._base.pytree import fields_of
from .._base.sharding import WHOLE
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._data.weights import Counts
from .._gram.matrix import KernelMatrix
from .._gram.operators import Gram
from .._inference.posterior import Posterior
from .._kernels.custom import Features
from .._kernels.task_matrix import TaskMatrix
from .._ridge.model import Model
from .._solvers.options import CG, Direct, Nystrom
from .._solvers.route import SolveInfo

_ARRAYS = [field.name for field in fields_of(Model) if not field.metadata.get("static")]
# A float32 solve does not get its residual below this, unless λ is so large that nothing is fitted.
_BEYOND_FLOAT32 = 2e-9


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
    if isinstance(node, Model):
        state = _model_state(state)
    if isinstance(node, Posterior):
        state.setdefault("_source", None)
    if isinstance(node, Dataset):
        state = {"_scales": None, "_shape": None, "_targets": 0} | state
    if isinstance(node, Features):
        state.setdefault("shape", None)
    if isinstance(node, TaskMatrix):
        state.setdefault("is_identity", False)
    if isinstance(node, Gram) and "tasks" in state:
        tasks = state.pop("tasks")
        state["layout"] = layout_of(tasks.ids, tasks.count)
    if isinstance(node, Gram | KernelMatrix) and "mesh" in state:
        del state["mesh"]  # always None in the result of `gram`
        state["split" if isinstance(node, Gram) else "shards"] = WHOLE
    vars(node).update(state)


def _model_state(state: dict[str, Any]) -> dict[str, Any]:
    if state.pop("_to_device", False):
        with jax.enable_x64(True):
            state |= jax.device_put({name: state[name] for name in _ARRAYS})
    state.setdefault("_targets", 0)
    if "_float64" not in state:
        # JAX may have rounded an old pickle's arrays already. Then only the residual tells.
        residual, rounded = np.asarray(state["info"].residual), isinstance(state["X"], jax.Array)
        telling = (residual > 0) & (residual < _BEYOND_FLOAT32) & (np.max(state["lam"]) < 1)
        state["_float64"] = state["X"].dtype.itemsize == 8 or bool(rounded and telling.all())
    if "_times_in_seconds" not in state:
        # Counts are whole. Any other model keeps the structure of a new one, and may join a batch.
        grids = [term._sampled.grid for term in state["kernel"].terms if term._sampled]
        counts = [(np.asarray(table) % 1 == 0).all(-2).any() for table in (state["X"], *grids)]
        state["_times_in_seconds"] = not any(counts)
    return state


def _pickled(model: Model) -> dict[str, Any]:
    """JAX would unpickle float64 arrays as float32 where that type is off. NumPy does not."""
    on_device = isinstance(model.X, jax.Array) and not is_traced(model)
    if not on_device or model.X.dtype != np.float64:
        return vars(model)
    arrays = jax.device_get({name: getattr(model, name) for name in _ARRAYS})
    return vars(model) | arrays | {"_to_device": True}


def install() -> None:
    for path, classes in _MOVED.items():
        name = f"ovkjax.{path}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({cls.__name__: cls for cls in classes})
    for changed in (SolveInfo, Dataset, Features, TaskMatrix, Gram, KernelMatrix, Model):
        changed.__setstate__ = upgrade  # type: ignore[union-attr]
    Model.__getstate__ = _pickled  # type: ignore[method-assign, assignment]
