"""Helpers for derivative rules."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .pytree import with_leaves

T = TypeVar("T")


def tangent_of(function: Callable[[Any], T], primal: Any, tangent: Any) -> T:
    """The JVP of `function`, skipping the leaves whose tangent is a symbolic zero.

    A derivative in λ alone then never differentiates the kernel.
    """
    leaves = jax.tree.leaves(primal)
    moving = {
        i: dot
        for i, dot in enumerate(jax.tree.leaves(tangent))
        if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    }

    def restricted(values: dict[int, Any]) -> T:
        return function(with_leaves(primal, values))

    return jax.jvp(restricted, ({i: leaves[i] for i in moving},), (moving,))[1]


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
