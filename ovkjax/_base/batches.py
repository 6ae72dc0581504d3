"""Helpers for batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import devices


@jax.custom_batching.custom_vmap
def least(x: Array) -> Array:
    """x, or under `vmap` the least of the batch. For a boolean, whether it holds for all.

    The members of a batch then share the work that depends on it.
    """
    return x


@least.def_vmap
def _least_of_batch(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return least(jnp.nanmin(x, 0)), False


def each(function: Callable[..., Any], *arrays: Array) -> Any:
    """`vmap`, but in turn on a CPU, where one member's matrices then stay in the cache."""
    if devices.current().platform == "cpu":
        return lax.map(lambda one: function(*one), arrays)
    return jax.vmap(function)(*arrays)
