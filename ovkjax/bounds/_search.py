"""Minimising a function of one variable, with fixed shapes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_POINTS = 33
_ROUNDS = 8


def argmin(function: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The best point of a grid that closes in on it, ends included. NaN counts as infinite."""

    def narrow(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        grid = jnp.linspace(state[0], state[2], _POINTS)
        values = jax.vmap(function)(grid)
        best = jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))
        return grid[jnp.maximum(best - 1, 0)], grid[best], grid[jnp.minimum(best + 1, _POINTS - 1)]

    return lax.fori_loop(0, _ROUNDS, narrow, (low, low, high))[1]
