"""Pickles. One holds each object's tag, the format's version and the keys, as a file does.

Releases up to 0.2.0 pickled a class by its private module, with its fields as they were then. Two
tables open those, and nothing is ever removed from them.
"""

import copyreg
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from .._base.checks import ConvergenceWarning, is_traced
from .._base.sharding import WHOLE
from .._data.dataset import Dataset
from .._data.layouts import layout_of
from .._data.weights import Counts
from .._gram.matrix import KernelMatrix
from .._gram.operators import Gram
from .._kernels import forms
from .._kernels.custom import Features
from .._kernels.task_matrix import TaskMatrix
from .._ridge.model import Model
from .._solvers.options import CG, Direct, Nystrom
from .._solvers.route import SolveInfo
from .._sweep import Path
from .._tuning.transforms import from_free
from .._tuning.tune import Tuned
from .._uncertainty.conformal import Band
from .._uncertainty.dual import JointVariances, KroneckerVariances
from .._uncertainty.posterior import Posterior
from .._uncertainty.primal import FeatureVariances
from .archive import VERSION
from .registry import PICKLED

# A float32 solve does not get its residual below this, unless λ is so large that nothing is fitted.
_BEYOND_FLOAT32 = 2e-9

# The names that old pickles use, and what each is now.
_MOVED: dict[str, Any] = {
    "_checks.ConvergenceWarning": ConvergenceWarning,
    "_data.Dataset": Dataset,
    "_layout.Counts": Counts,
    "_layout.Tasks": SimpleNamespace,  # `upgrade` makes a layout of it
    "_solvers.direct.Direct": Direct,
    "_solvers.iterate.SolveInfo": SolveInfo,
    "_solvers.iterative.CG": CG,
    "_solvers.iterative.Nystrom": Nystrom,
    "_inference.conformal.Band": Band,
    "_inference.posterior.Posterior": Posterior,
    "_inference.variances.dual.JointVariances": JointVariances,
    "_inference.variances.dual.KroneckerVariances": KroneckerVariances,
    "_inference.variances.primal.FeatureVariances": FeatureVariances,
    "_kernels.forms.Factor": forms.Factored,
    "_learning.transforms.from_free": from_free,
    "_learning.tune.Tuned": Tuned,
    "_selection.sweep.Path": Path,
}
_PLAIN_INPUTS = dict.fromkeys(("_rest", "_input_names", "_output_names", "_grid"))
# The fields that an old object lacks, and the values that it means by that.
_ADDED: dict[type, dict[str, Any]] = {
    Dataset: {"_scales": None, "_shape": None, "_targets": 0, "_noise": None} | _PLAIN_INPUTS,
    Features: {"shape": None},
    Model: {"_targets": 0, "_origin": None} | _PLAIN_INPUTS,
    Nystrom: {"_names": None},
    forms.Sampled: {"_rest": None},
    Posterior: {"_source": None, "_design": None},
    TaskMatrix: {"is_identity": False},
    Tuned: {"evidence": None},
}


def restore(tag: str, version: int, content: dict[str, Any], to_device: bool = False) -> Any:
    """Every pickle calls this function by its name and module, so neither may ever change."""
    entry = PICKLED.get(tag)
    if version > VERSION or entry is None or not content.keys() <= entry.keys.keys():
        raise ValueError(f"This pickle's {tag!r} is from a newer ovkjax. Upgrade ovkjax.")
    node = object.__new__(entry.cls)
    state = {entry.keys[key]: value for key, value in content.items()}
    upgrade(node, state | {"_to_device": to_device})
    return node


def _reduce(tag: str, node: Any) -> tuple[Any, ...]:
    # JAX would unpickle float64 arrays as float32 where that type is off. NumPy does not.
    on_device = isinstance(node, Model) and isinstance(node.X, jax.Array) and not is_traced(node)
    through_host = on_device and node.X.dtype == np.float64
    if through_host:
        node = jax.device_get(node)
    content = {key: getattr(node, name) for key, name in PICKLED[tag].keys.items()}
    return restore, (tag, VERSION, content, through_host)


def upgrade(node: Any, state: dict[str, Any]) -> None:
    """Give an object these fields, from a pickle or a file of any release."""
    state = _ADDED.get(type(node), {}) | state
    to_device = state.pop("_to_device", False)
    if isinstance(node, SolveInfo):
        state.setdefault("_route", np.zeros(np.shape(state["iterations"]), np.int32))
    if isinstance(node, Model):
        _complete_model(state)
    if isinstance(node, Gram) and "tasks" in state:
        tasks = state.pop("tasks")
        state["layout"] = layout_of(tasks.ids, tasks.count)
    if isinstance(node, Gram | KernelMatrix) and "mesh" in state:
        del state["mesh"]  # always None in the result of `gram`
        state["split" if isinstance(node, Gram) else "shards"] = WHOLE
    vars(node).update(state)
    if to_device:
        with jax.enable_x64(True):
            vars(node).update(vars(jax.device_put(node)))


def _complete_model(state: dict[str, Any]) -> None:
    if "_primal" in state:
        state["_feature_weights"] = state.pop("_primal")
        state["_center_weights"] = state.pop("_expansion", None)
    if "_float64" not in state:
        # JAX may have rounded an old pickle's arrays already. Then only the residual tells.
        residual = np.asarray(state["info"].residual)
        telling = (residual > 0) & (residual < _BEYOND_FLOAT32) & (np.max(state["lam"]) < 1)
        rounded = isinstance(state["X"], jax.Array) and bool(telling.all())
        state["_float64"] = state["X"].dtype.itemsize == 8 or rounded
    if "_times_in_seconds" not in state:
        # Counts are whole. Any other model keeps the structure of a new one, and may join a batch.
        grids = [term._sampled.grid for term in state["kernel"].terms if term._sampled]
        counts = [(np.asarray(table) % 1 == 0).all(-2).any() for table in (state["X"], *grids)]
        state["_times_in_seconds"] = not any(counts)


def install() -> None:
    for tag, entry in PICKLED.items():
        copyreg.pickle(entry.cls, partial(_reduce, tag))
    for path, thing in _MOVED.items():
        module, _, name = f"ovkjax.{path}".rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, thing)
    for changed in (*_ADDED, SolveInfo, Gram, KernelMatrix):
        changed.__setstate__ = upgrade  # type: ignore[attr-defined]
