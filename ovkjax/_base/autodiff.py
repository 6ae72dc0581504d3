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


def moving_leaves(tangent: Any) -> Leaves:
    """The leaves of a rule's tangent that are not symbolic zeros."""
    return {
        i: dot
        for i, dot in enumerate(jax.tree.leaves(tangent))
        if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    }


def tangent_of(function: Callable[[Any], T], primal: Any, tangent: Any) -> T:
    """The JVP of `function`, skipping the leaves whose tangent is a symbolic zero.

    A derivative in λ alone then never differentiates the kernel.
    """
    leaves, moving = jax.tree.leaves(primal), moving_leaves(tangent)

    def restricted(values: Leaves) -> T:
        return function(with_leaves(primal, values))

    return jax.jvp(restricted, ({i: leaves[i] for i in moving},), (moving,))[1]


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
    # XLA drops this use of x, but `vmap` sees it, and batches the value as it does the tangent.
    return known_value(lambda x: x, x, jnp.where(False, x, 0))


def nan_unless(trusted: Array, solution: Array, source: Array) -> Array:
    """A derivative has no status to report, so one from a failed solve is NaN.

    A source of zero gives zero, so that a result that is not used spoils no gradient.
    """
    return jnp.where(jnp.all(source == 0), 0, jnp.where(trusted, solution, jnp.nan))


def derivative_if(test: Callable[[Any], Array], inputs: Any, value: Array) -> Array:
    """The value, whose derivative is NaN unless `test(inputs)`. That is traced only for one."""
    return known_value(partial(_guarded, test), (lax.stop_gradient(inputs), value), value)


def _guarded(test: Callable[[Any], Array], pair: tuple[Any, Array]) -> Array:
    trusted = test(pair[0])
    return lax.custom_linear_solve(
        lambda x: x, pair[1], lambda _, x: nan_unless(trusted, x, x), symmetric=True
    )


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
