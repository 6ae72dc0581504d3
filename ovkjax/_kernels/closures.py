"""Tracers that a user's function closes over, made into parameters.

The solvers' derivative rules see only a kernel's leaves. `Features` needs none of this, since it is
applied before any solve.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Float

from .._base import checks
from .._base.pytree import assemble
from .blocks import BlockKernel, CustomMatrix
from .custom import Custom
from .scalar import ScalarKernel
from .supplied import parts


def with_all_closures(kernel: Any, X: Float[Array, "n d"]) -> Any:
    """An operator-valued kernel with `with_closures` applied to each of its terms."""

    def is_term(node: Any) -> bool:
        return isinstance(node, ScalarKernel | BlockKernel)

    return jax.tree.map(
        lambda node: with_closures(node, X) if is_term(node) else node, kernel, is_leaf=is_term
    )


def with_closures(kernel: Any, X: Float[Array, "n d"]) -> Any:
    """The same scalar or block kernel, for rows like X's, with all that it uses as leaves."""
    if not any(isinstance(part, Custom | CustomMatrix) for part in parts(kernel)):
        return kernel
    blocks = isinstance(kernel, BlockKernel)

    def pair(kernel: Any, x: Array, z: Array) -> Array:
        if blocks:
            return kernel._blocks(x[None], z[None])[0, :, 0]
        return kernel._block(kernel._embed(x[None]), kernel._embed(z[None]))[0, 0]

    row = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
    traced = jax.make_jaxpr(pair)(kernel, row, row)
    if not checks.is_traced(traced.consts):
        return kernel
    # Arrays stand in for the tracers, which the function must not keep alive.
    code = traced.replace(consts=[np.zeros(())] * len(traced.consts))

    def replay(params: Any, x: Array, z: Array) -> Array:
        consts, leaves = params
        return jaxpr_as_fun(code.replace(consts=consts))(*leaves, x, z)[0]

    fields = {"function": replay, "params": (list(traced.consts), jax.tree.leaves(kernel))}
    return assemble(CustomMatrix if blocks else Custom, fields)
