"""A model's results however it is held: in a batch, or as float64 where JAX has no such type."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax
import numpy as np

from .._base import checks
from .._base.programs import is_eager
from .._base.pytree import cast

F = TypeVar("F", bound=Callable[..., Any])


def of_each(function: Callable[[Any], Any], model: Any) -> Any:
    """`function(model)`, with the axes of a batch in front."""
    for _ in model.intercept.shape[:-1]:
        function = jax.vmap(function)
    return function(model)


def in_own_precision(method: F) -> F:
    """At a small λ the coefficients are large and cancel, so only the result may be rounded."""

    @wraps(method)
    def call(holder: Any, *arguments: Any, **keywords: Any) -> Any:
        model = getattr(holder, "model", holder)  # a posterior holds a model
        if not model._float64 or jax.config.read("jax_enable_x64"):
            return method(holder, *arguments, **keywords)
        if model.X.dtype == np.float64 and is_eager(holder, arguments, keywords):
            with jax.enable_x64(True):
                return method(holder, *arguments, **keywords).astype(np.float32)
        warn_if_rounded(model)
        return method(_rounded(holder), *arguments, **keywords)

    return call  # type: ignore[return-value]


def _rounded(holder: Any) -> Any:
    def is_model(node: Any) -> bool:
        return hasattr(node, "_float64")

    def marked(node: Any) -> Any:
        return node._replace(_float64=False) if is_model(node) else node

    return jax.tree.map(marked, cast(holder, np.float32), is_leaf=is_model)


def warn_if_rounded(model: Any) -> None:
    if model._float64 and not jax.config.read("jax_enable_x64"):
        checks.warn(
            "This model was fitted in float64, and JAX has rounded it to float32, which can ruin a "
            'fit at a small λ. Call jax.config.update("jax_enable_x64", True) first, or fit in '
            "float32."
        )
