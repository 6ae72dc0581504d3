"""Users' functions, which no file holds. A template supplies them, and probes check them."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from .._base.programs import program
from .._base.pytree import Node
from .._kernels.base import Parametric
from .._kernels.columns import Columns
from .._kernels.custom import Features, pairwise
from .._kernels.forms import Sampled
from .._kernels.output import OutputKernel
from .._ridge.model import Model
from .._uncertainty.conformal import model_of
from .registry import NODES, TAGS

_PROBED_ROWS = 6


def function_of(node: Any) -> Any:
    """The user's function that this very node holds, or None."""
    keys = NODES[TAGS[type(node)]].keys if type(node) in TAGS else {}
    return getattr(node, keys["function"]) if "function" in keys else None


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _parts(node: Any) -> list[Any]:
    """A kernel's fields in the registry's order, which is permanent."""
    if isinstance(node, OutputKernel):
        return [node._form]
    if isinstance(node, tuple):
        return list(node)
    keys = NODES[TAGS[type(node)]].keys if type(node) in TAGS else {}
    return [getattr(node, name) for key, name in keys.items() if key != "params"]


def holders(kernel: Any) -> list[Any]:
    """The parts of a kernel that hold a function, outermost first."""
    own = [] if function_of(kernel) is None else [kernel]
    return own + [holder for part in _parts(kernel) for holder in holders(part)]


def model_in(holder: Any) -> Any:
    """The model of an estimator, a posterior or a band. Anything else is returned as it is."""
    return getattr(holder, "model_", model_of(holder))


def template_holders(template: Any) -> list[Any]:
    if template is None:
        return []
    template = model_in(template)
    if isinstance(template, Model):
        return holders(template.kernel)
    if hasattr(template, "get_params"):
        return holders((getattr(template, "kernel", None), getattr(template, "output", None)))
    if not isinstance(template, Parametric):
        raise ValueError(
            "template must be a kernel, a model or an estimator that holds the same functions as "
            f"the saved one; got {type(template).__name__}."
        )
    return holders(template)


def flatten(params: Any) -> tuple[list[list[str]], list[Any], Any]:
    """A user's pytree: each leaf's path, the leaves, and the structure. A kernel is one leaf."""
    pairs, structure = jax.tree.flatten_with_path(params, lambda x: isinstance(x, Node))

    def step(key: Any) -> str:
        return str(next((getattr(key, a) for a in ("key", "idx", "name") if hasattr(key, a)), key))

    return [[step(key) for key in path] for path, _ in pairs], [x for _, x in pairs], structure


def _first(model: Model) -> Model:
    """Of a batch, or the model itself."""
    index = (0,) * (model.intercept.ndim - 1)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], model) if index else model


@program
def _evaluate(holder: Any, X: Array) -> Array:
    if not isinstance(holder, Features):
        return pairwise(holder.function, holder.params, X, X)
    return holder._select(X)


def _values(holder: Any, X: np.ndarray) -> np.ndarray:
    with jax.enable_x64(X.dtype == np.float64):
        return np.asarray(_evaluate(holder, X))


def _sample(X: Any) -> np.ndarray:
    """A few rows, and points ever nearer the first, since a narrow kernel is zero between rows."""
    rows = np.asarray(X)[np.linspace(0, len(X) - 1, _PROBED_ROWS).astype(int)]
    steps = 0.25 ** np.arange(1, _PROBED_ROWS, dtype=rows.dtype)[:, None]
    return np.vstack([rows, rows[0] + steps * (rows[1:] - rows[0])])


def record(model: Model) -> list[dict[str, np.ndarray]]:
    """What each function gives on a few of the inputs that reach it."""

    def visit(node: Any, X: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        if isinstance(node, Sampled):
            X = _sample(node.grid)
        if isinstance(node, Columns):
            X = np.asarray(node._select(X))
        if function_of(node) is not None:
            values = _values(node, X)
            yield {"inputs": X, "values": values}
            X = values
        for part in _parts(node):
            yield from visit(part, X)

    if not holders(model.kernel):
        return []
    model = _first(model)
    return list(visit(model.kernel, _sample(model.X)))


def verify(model: Model, probes: list[dict[str, np.ndarray]]) -> None:
    """Raise unless each function gives what the saved one did."""
    if not probes:
        return
    for holder, probe in zip(holders(_first(model).kernel), probes, strict=True):
        X, saved = probe["inputs"], probe["values"]
        problem = f"The template's function {name_of(function_of(holder))} is not the saved one"
        try:
            values = _values(holder, X)
        except Exception as error:
            raise ValueError(f"{problem}: it fails on the saved parameters. {error}") from error
        size = np.max(abs(saved), where=np.isfinite(saved), initial=0)
        slack = size * (1e-4 if X.dtype == np.float32 else 1e-7)
        if values.shape != saved.shape or not np.allclose(values, saved, 0, slack, equal_nan=True):
            raise ValueError(
                f"{problem}: with the saved parameters it gives other values. Check its code, and "
                "the constants that it closes over."
            )
