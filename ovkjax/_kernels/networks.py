"""Networks of other libraries, as a function and a pytree that holds only arrays."""

import numbers
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Fixed:
    """A leaf that cannot be traced, such as an activation. The network can still be called."""

    value: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.value(*arguments, **keywords)

    def __bool__(self) -> bool:
        return bool(self.value)


def only_arrays(params: Any) -> Any:
    """A module's integers and flags are its settings. Those of plain containers are parameters."""
    number = float if callable(params) else numbers.Number

    def hidden(leaf: Any) -> Any:
        return (
            leaf if isinstance(leaf, jax.Array | np.ndarray | np.generic | number) else _Fixed(leaf)
        )

    return jax.tree.map(hidden, params)


def restored(params: Any) -> Any:
    def is_fixed(node: Any) -> bool:
        return isinstance(node, _Fixed)

    return jax.tree.map(lambda x: x.value if is_fixed(x) else x, params, is_leaf=is_fixed)


def each_row(module: Any, X: Array) -> Array:
    return jax.vmap(module)(X)
