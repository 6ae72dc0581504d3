"""Kernels that are not separable, and so are evaluated as an m × m block for each pair."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._base.linalg import einsum
from .._base.printing import brief
from .._base.pytree import cast, parameter, static
from .base import Parameter, check_scalar
from .custom import check_function
from .operator import Kernel
from .supplied import pairwise


class BlockKernel(Kernel):
    """A subclass gives `_blocks`, and overrides the rest where its blocks have structure."""

    def _blocks(self, a: Float[Array, "a d"], b: Float[Array, "b d"]) -> Float[Array, "a m b m"]:
        raise NotImplementedError

    def _scaled(self, scale: Any) -> Kernel:
        return ScaledBlocks(self, scale)

    def _numbers(self, m: int) -> int:
        """How many numbers a pair of rows takes in `_apply` and `_columns`."""
        return m * m

    def _apply(self, a: Array, b: Array, C: Float[Array, "b m"]) -> Float[Array, "a m"]:
        """Σⱼ K(aᵢ, bⱼ)cⱼ."""
        return einsum("asbt,bt->as", self._blocks(a, b), C)

    def _columns(self, a: Array, b: Array, t: Int[Array, " b"]) -> Float[Array, "a m b"]:
        """The column tⱼ of each K(aᵢ, bⱼ)."""
        return jnp.take_along_axis(self._blocks(a, b), t[None, None, :, None], 3)[..., 0]

    def _diagonal(self, a: Array) -> Float[Array, "a m"]:
        return jax.vmap(lambda x: jnp.diagonal(self._blocks(x[None], x[None])[0, :, 0]))(a)


class CustomMatrix(BlockKernel):
    """A kernel given by your own matrix-valued function. Test it with `check_kernel`.

    It must satisfy K(x, z) = K(z, x)ᵀ and be positive semidefinite. A product costs n²m².

    Args:
        function: `function(x, z)`, or `function(params, x, z)` if there are `params`: an (m, m)
            matrix from two rows of shape (d,), in JAX. A new function object means a new
            compilation.
        params: a pytree of arrays. `tune` moves these, and `save` stores them.

    Example:
        >>> kernel = ovk.CustomMatrix(lambda x, z: jnp.outer(x, z) + jnp.eye(2))
        >>> ovk.gram(kernel, ovk.dataset([[1.0, 2.0]], [[0.0, 0.0]])).dense().tolist()
        [[2.0, 2.0], [2.0, 5.0]]
    """

    function: Callable[..., Any] = static()
    params: Any = parameter("tree", default=None)
    _supplied = True

    def _check_structure(self) -> None:
        check_function(self.function, "function")

    def _num_tasks(self, num_inputs: int) -> int:
        def one() -> Array:
            row = jnp.zeros((1, num_inputs))
            return pairwise(self.function, cast(self.params, row.dtype), row, row)[0, 0]

        shape = jax.eval_shape(one).shape
        if len(shape) != 2 or shape[0] != shape[1]:
            hint = " For a scalar kernel, use ovk.Custom." if not shape else ""
            raise ValueError(f"function must return an (m, m) matrix; got shape {shape}.{hint}")
        return int(shape[0])

    def _blocks(self, a: Array, b: Array) -> Array:
        return pairwise(self.function, self.params, a, b).transpose(0, 2, 1, 3)


class ScaledBlocks(BlockKernel):
    base: BlockKernel
    scale: Parameter = parameter("positive")

    def __repr__(self) -> str:
        return f"{brief(self.scale)} * {self.base}"

    def _check_structure(self) -> None:
        check_scalar(self.scale, "A kernel's scale")

    def _num_tasks(self, num_inputs: int) -> int:
        return self.base._num_tasks(num_inputs)

    def _anchored(self, d: int) -> np.ndarray:
        return self.base._anchored(d)

    def _blocks(self, a: Array, b: Array) -> Array:
        return self.scale * self.base._blocks(a, b)
