"""Helpers for derivative rules."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .pytree import with_leaves

T = TypeVar("T")
Leaves = dict[int, Any]  # by their positions in a flattened tree


def moving_part(
    function: Callable[[Any], T], primal: Any, tangent: Any
) -> tuple[Callable[[Leaves], T], Leaves, Leaves]:
    """`function` of only the leaves whose tangent is no symbolic zero, those, and their tangents.

    A derivative in λ alone then never differentiates the kernel.
    """
    leaves = jax.tree.leaves(primal)
    moving = {
        i: dot
        for i, dot in enumerate(jax.tree.leaves(tangent))
        if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    }
    return lambda new: function(with_leaves(primal, new)), {i: leaves[i] for i in moving}, moving


def tangent_of(function: Callable[[Any], T], primal: Any, tangent: Any) -> T:
    """The JVP of `function`, skipping the leaves whose tangent is a symbolic zero."""
    restricted, values, tangents = moving_part(function, primal, tangent)
    return jax.jvp(restricted, (values,), (tangents,))[1]


def known_value(function: Callable[[Any], T], inputs: Any, value: T, refusal: str = "") -> T:
    """`function(inputs)`, given as `value`. The function is traced only for a derivative.

    It must close over nothing that is traced. A `refusal` forbids second derivatives.
    """
    return _known(function, refusal, inputs, lax.stop_gradient(value))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _known(function: Callable[[Any], Any], refusal: str, inputs: Any, value: Any) -> Any:
    return value


def _known_jvp(function: Callable[[Any], Any], refusal: str, primals: Any, tangents: Any) -> Any:
    inputs = forbid_derivative(primals[0], refusal) if refusal else primals[0]
    return _known(function, refusal, *primals), tangent_of(function, inputs, tangents[0])


_known.defjvp(_known_jvp, symbolic_zeros=True)


def deviation(x: Array) -> Array:
    """x - stop_gradient(x), for which x itself is never computed."""
    return known_value(lambda x: x, x, jnp.zeros_like(x))


def zero_tangent(tree: T) -> T:
    return zero_from_primal(tree, symbolic_zeros=True)


def forbid_derivative(tree: T, message: str) -> T:
    """The identity, which raises when differentiated, where `stop_gradient` would be wrong."""
    return _forbidden(tree, message)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _forbidden(tree: Any, message: str) -> Any:
    return tree


@_forbidden.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(message)
