"""κ, the bound (4) of De Vito and Caponnetto (2005) on the Hilbert-Schmidt norm of K(x, x)."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import magnitude, sqrt
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._gram.build import build
from .._kernels.columns import Columns
from .._kernels.custom import Features
from .._kernels.fields import Field
from .._kernels.operator import Kernel, KernelSum, Separable
from .._kernels.scalar import Product, Scaled, Sum
from .._kernels.stationary import Periodic, Radial


def has_constant_diagonal(kernel: Any) -> bool:
    """Whether K(x, x) is known to be the same at every x, so that a sample gives its supremum."""
    if isinstance(kernel, KernelSum):
        return all(map(has_constant_diagonal, kernel.terms))
    if isinstance(kernel, Separable):
        return has_constant_diagonal(kernel.input)
    if isinstance(kernel, Sum | Product):
        return has_constant_diagonal(kernel.left) and has_constant_diagonal(kernel.right)
    if isinstance(kernel, Scaled | Features | Columns):
        return has_constant_diagonal(kernel.base)
    return isinstance(kernel, Radial | Periodic | Field)


def sample_kappa(kernel: Kernel, data: Dataset) -> Float[Array, ""]:
    """The largest norm at the data's rows, in the inner product that weighs the outputs."""
    X, used, m = data.X, data.weights > 0, data.num_tasks
    if has_constant_diagonal(kernel):
        X, used = X[:1], jnp.ones(1, bool)
    gram = build(kernel, X, data._layout)
    w = jnp.ones(m, X.dtype) if data._task_weights is None else data._task_weights

    def norm(block: Array) -> Array:
        block = block * (w if block.ndim == 1 else jnp.outer(jnp.sqrt(w), jnp.sqrt(w)))
        unit = magnitude(block)
        return unit * sqrt(jnp.sum((block / unit) ** 2))

    def at(row: Array) -> Array:
        entries = row * m + jnp.arange(m)
        return norm(gram.submatrix(entries, entries))

    if gram.structure.kronecker:
        K, B = gram.parts()
        return jnp.max(jnp.where(used, K.diagonal(), 0)) * norm(B.values)
    norms = map_batched(at, jnp.arange(len(X)), max(2**16 // m**2, 1))
    return jnp.max(jnp.where(used, norms, 0))
