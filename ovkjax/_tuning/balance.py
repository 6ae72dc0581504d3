"""Giving the terms of a sum equal sizes, whatever their units and the scales that they came with.

A term that starts a million times smaller than another has no gradient, and would never grow.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base.linalg import log
from .._kernels.blocks import ScaledBlocks
from .._kernels.columns import Columns
from .._kernels.custom import Features
from .._kernels.dot import Linear
from .._kernels.operator import Kernel, KernelSum, Separable
from .._kernels.scalar import Product, ScalarKernel, Scaled, Sum
from .._kernels.stationary import RBF
from .transforms import Free, children, from_free, nodes_of

# What multiplies the logarithm of a unit of the targets, in each parameter of B that follows it.
POWERS = {"matrix": 1, "factor": 1, "coupling": -1, "diagonal": 2}
# A term counts as leaving at least this share beside an intercept.
_LEAST_LEFT = 1e-2


def shifted(value: Any, change: Array) -> Any:
    """A free parameter, with this added to its logarithms: one number, or one for each task."""
    if isinstance(value, dict):
        return value | {"log_scale": value["log_scale"] + change.reshape(-1, 1)}
    return value + change.reshape((1,) * (value.ndim - change.ndim) + change.shape)


class _Part(NamedTuple):
    """`size` is the mean of its diagonal, after the `changes` to the parameters' logarithms. It
    follows a unit if the parameters in `powers` do."""

    size: Array
    powers: dict[str, int]
    changes: dict[str, Array]


def balanced(kernel: Kernel, params: Free, X: Float[Array, "a d"], centered: bool) -> Free:
    """If `centered`, a size is that of what an intercept leaves, which is little of a long term."""
    if not any(isinstance(node, Sum | tuple) for node in nodes_of(kernel).values()):
        return params
    changes = _measured(from_free(kernel, params), "", params, X, centered).changes
    return params | {name: shifted(params[name], change) for name, change in changes.items()}


def _measured(node: Any, path: str, free: Free, X: Array, centered: bool) -> _Part:
    def part(name: str, X: Array = X) -> _Part:
        return _measured(getattr(node, name), f"{path}{name}.", free, X, centered)

    def parts(of: Any = node) -> list[_Part]:
        return [_measured(child, inner, free, X, centered) for inner, child in children(of, path)]

    if isinstance(node, Sum | KernelSum):
        return _evened(parts(node.terms if isinstance(node, KernelSum) else node))
    if isinstance(node, Scaled | ScaledBlocks):
        base = part("base")
        powers = {f"{path}scale": 2} if f"{path}scale" in free else base.powers
        return _Part(node.scale * base.size, powers, base.changes)
    if isinstance(node, Product):
        left, right = parts()
        return _Part(
            left.size * right.size, left.powers or right.powers, left.changes | right.changes
        )
    if isinstance(node, Separable):
        inner = part("input")
        names = {f"{path}output.{name}": power for name, power in POWERS.items()}
        powers = {name: power for name, power in names.items() if name in free}
        size = inner.size * node.output._resolve(X.dtype).diagonal().mean()
        return _Part(size, powers or inner.powers, inner.changes)
    if isinstance(node, Columns | Features):
        return part("base", node._select(X))
    rows = node._embed(X) if isinstance(node, ScalarKernel) else X
    size = node._diagonal(rows).mean()
    if centered and isinstance(node, ScalarKernel):
        size = jnp.maximum(size - node._block(rows, rows).mean(), _LEAST_LEFT * size)
    scalable = isinstance(node, Linear) and f"{path}lengthscale" in free
    return _Part(size, {f"{path}lengthscale": -1} if scalable else {}, {})


def _evened(parts: list[_Part]) -> _Part:
    """Each takes the size of one that cannot follow, or else of the first."""
    target = next((part for part in parts if not part.powers), parts[0]).size
    sizes: list[Array] = []
    powers: dict[str, int] = {}
    changes: dict[str, Array] = {}
    for part in parts:
        unit = (log(target) - log(part.size)) / 2
        moved = {name: part.changes.get(name, 0) + p * unit for name, p in part.powers.items()}
        changes |= part.changes | moved
        powers |= part.powers
        sizes.append(target if part.powers else part.size)
    return _Part(sum(sizes[1:], sizes[0]), powers if all(p.powers for p in parts) else {}, changes)


def absorbed_origins(kernel: Kernel, d: int) -> np.ndarray:
    """The inputs whose origin an intercept absorbs, and that some linear term reads."""

    def is_whole(node: Any) -> bool:
        return isinstance(node, Linear | Product | Features)

    flat = jax.tree.map(lambda k: RBF() if isinstance(k, Linear) else k, kernel, is_leaf=is_whole)
    return kernel._anchored(d) & ~flat._anchored(d)
