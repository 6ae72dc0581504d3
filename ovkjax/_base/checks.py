"""Reading users' arrays, and conditions that raise when concrete and give NaN when traced."""

import numbers
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import reduce
from types import ModuleType
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import tables

# A boolean array that must be all true, and what to say if it is not.
Condition = tuple[Any, str]
# So many numbers reach the host in far less time than one operation takes to compile.
HOST_NUMBERS = 2**20


class ConvergenceWarning(UserWarning):
    """A solve or an optimisation ended short of its tolerance."""


# What it is raised as. The estimators set a subclass, which scikit-learn's filters catch too.
convergence_category = ContextVar[type[Warning]]("convergence_category", default=ConvergenceWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the line that called into the library."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    category = convergence_category.get() if category is ConvergenceWarning else category
    warnings.warn(message, category, stacklevel=level)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_remote(value: Any) -> bool:
    """Whether it is a concrete array that NumPy would have to copy, or move from its devices."""
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    first = jax.local_devices()[0]
    return value.is_fully_addressable and (first.platform != "cpu" or value.devices() != {first})


def namespace(*trees: Any) -> ModuleType:
    """NumPy where that costs nothing: it keeps values concrete in `jit`, and compiles nothing."""
    return jnp if is_traced(trees) or any(map(is_remote, jax.tree.leaves(trees))) else np


def concrete(value: Any) -> Any:
    """A NumPy array, unless the value is traced. It is for parameters, and other small arrays."""
    return value if is_traced(value) else np.asarray(value)


def ask(question: Callable[..., Any], *arrays: Any) -> Any:
    """`question(xp, *arrays)`, whose answer is small. Large arrays are asked where they are.

    The answer comes to the host. It is concrete if they are, inside `jit` too.
    """
    if is_traced(arrays):
        return question(jnp, *arrays)
    if not any(map(_stays, arrays)):
        return question(np, *jax.tree.map(np.asarray, arrays))
    with jax.ensure_compile_time_eval():
        return jax.device_get(question(jnp, *arrays))


def _stays(value: Any) -> bool:
    elsewhere = isinstance(value, jax.Array) and not value.is_fully_addressable
    return elsewhere or (is_remote(value) and value.size > HOST_NUMBERS)


def require(conditions: Iterable[Condition]) -> None:
    """Raise for the first concrete condition that fails."""
    for holds, message in conditions:
        if not is_traced(holds) and not np.asarray(holds).all():
            raise ValueError(message)


def poison(value: Array, conditions: Iterable[Condition]) -> Array:
    """`value`, or NaN in it and its gradient if a condition fails."""
    doubts = [jnp.all(holds) for holds, _ in conditions if is_traced(holds) or not np.all(holds)]
    if not doubts:
        return value
    return value * jnp.where(reduce(jnp.logical_and, doubts), 1, jnp.nan).astype(value.dtype)


def positive(value: Any, name: str) -> Condition:
    holds = ask(lambda xp, v: xp.all((v > 0) & (v < np.inf)), value)
    return holds, f"{name} must be positive and finite."


def nonnegative(value: Any, name: str) -> Condition:
    holds = ask(lambda xp, v: xp.all((v >= 0) & (v < np.inf)), value)
    return holds, f"{name} must be finite and not negative."


def finite(value: Any, name: str) -> Condition:
    holds = ask(lambda xp, v: xp.isfinite(v).all(), value)
    return holds, f"{name} holds NaN or inf, or a masked or missing value: remove or fill in those."


def fixed(value: Any, name: str) -> None:
    """Raise if a setting that shapes the computation is traced."""
    if isinstance(value, jax.core.Tracer | list | tuple) and is_traced(value):
        raise ValueError(
            f"{name} is traced, but must be concrete, since it shapes the computation. Close over "
            "it, or name it in jit's static_argnames; to try several, loop in Python."
        )


def count(value: Any, name: str, minimum: int = 1) -> int:
    fixed(value, name)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def fraction(value: Any, name: str) -> float:
    fixed(value, name)
    if read(value, name).ndim or not 0 < value < 1:
        raise ValueError(f"{name} must be a concrete number between 0 and 1; got {value!r}.")
    return float(value)


def shape(array: Any, expected: tuple[int | None, ...], message: str) -> None:
    """Raise unless the array has this shape, in which None stands for any size."""
    try:
        chex.assert_shape(array, expected)
    except AssertionError:
        raise ValueError(f"{message}; got {array.shape}.") from None


def read_key(key: Any) -> Array | None:
    if key is not None and not isinstance(key, jax.Array):
        raise ValueError(f"key must come from jax.random.key(seed); got {key!r}.")
    return key


def read(value: Any, name: str, clock: tables.Clock = tables.seconds) -> Any:
    """Real numbers as a NumPy array, unless they are traced or on a device already. Masked and
    missing values become NaN, and times seconds."""
    if hasattr(type(value), "_plain"):  # a product of axes
        value = value._plain()
    if is_remote(value):
        array: Any = value
    elif isinstance(value, jax.core.Tracer | list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    elif hasattr(value, "toarray"):
        raise ValueError(f"{name} is sparse: pass {name}.toarray().")
    else:
        try:
            if value is None:
                raise ValueError("got None")
            array = on_host(value) if isinstance(value, jax.Array) else tables.numbers(value, clock)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array


def on_host(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def read_floats(value: Any, name: str) -> Any:
    """A parameter. Concrete ones stay on the host, unrounded, until the data set the precision."""
    array = read(value, name)
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    if is_traced(array):
        return array if floating else array.astype(float)
    array = np.array(array, array.dtype if array.dtype in (np.float32, np.float64) else float)
    array.flags.writeable = False
    return array
