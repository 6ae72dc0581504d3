"""Kernels that users supply, whose values and code are not known to be sound."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.linalg import full_precision
from .base import Parametric

_PACKAGE = __name__.split(".")[0]


def parts(kernel: Any) -> Iterator[Parametric]:
    """The kernel, and all those that it is built from."""
    yield kernel
    for child in jax.tree.leaves(list(vars(kernel).values()), lambda x: isinstance(x, Parametric)):
        if isinstance(child, Parametric):
            yield from parts(child)


def is_own(node: Any) -> bool:
    """Whether it is a kernel of a user's own class."""
    return isinstance(node, Parametric) and type(node).__module__.split(".")[0] != _PACKAGE


def is_supplied(kernel: Any) -> bool:
    """Whether any of its values come from a user's table, function or class."""
    return any(part._supplied or is_own(part) for part in parts(kernel))


@contextlib.contextmanager
def explaining(name: str) -> Iterator[None]:
    """A context for a user's code, which JAX traces even in an eager call."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise ValueError(
            f"{name} passes its arguments to NumPy, or a library built on it, which JAX cannot "
            "trace. Write it with jax.numpy, or compute the matrix yourself for ovk.Precomputed."
        ) from error
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerIntegerConversionError,
        jax.errors.NonConcreteBooleanIndexError,
    ) as error:
        raise ValueError(
            f"{name} needs the values of its arguments, which JAX traces: it uses if, max, float, "
            "the math module or a boolean index on them. Write it with jax.numpy, and jnp.where "
            "for a choice, or compute the matrix yourself for ovk.Precomputed. Declare a count or "
            'a switch with dataclasses.field(metadata={"static": True}).'
        ) from error


def pairwise(function: Callable[..., Any], params: Any, a: Array, b: Array) -> Array:
    """A user's function of two rows, at every pair."""

    def one(x: Array, z: Array) -> Array:
        return jnp.asarray(function(x, z) if params is None else function(params, x, z), a.dtype)

    with full_precision(), explaining("The kernel's function"):
        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(a, b)
