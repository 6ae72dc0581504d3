"""The kernel of a function that is observed with its gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base.linalg import mm
from .blocks import BlockKernel
from .columns import Columns
from .custom import Categorical, Features, Precomputed
from .operator import Kernel
from .scalar import Product, ScalarKernel, Scaled, Sum, check_scalar_kernel
from .stationary import Periodic, Radial


class WithGradient(BlockKernel):
    """The kernel of (f, ∂f/∂x₁, …, ∂f/∂x_d), where f has the scalar kernel `input`.

    Y has 1 + d columns: the value, then the gradient. Forces are minus an energy's gradient. Either
    may have gaps. The predicted gradient is exactly that of the predicted value, unless
    `intercept=` adds a constant to each column: centre the values instead.

    Args:
        input: any scalar kernel with a derivative in each argument. Matérn needs nu of 1.5 or more.

    Example:
        >>> x = np.linspace(0, 3, 4)
        >>> data = ovk.dataset(x, np.c_[np.sin(x), np.cos(x)])
        >>> print(ovk.fit(ovk.WithGradient(ovk.RBF(1.5)), data, 1e-5).predict([0.5]).round(2))
        [[0.48 0.88]]
    """

    input: ScalarKernel

    def _check_structure(self) -> None:
        check_scalar_kernel(self.input, "input")
        _check_smooth(self.input)

    def _anchored(self, d: int) -> np.ndarray:
        return self.input._anchored(d)

    def _scaled(self, scale: Any) -> Kernel:
        return WithGradient(scale * self.input)

    def _num_tasks(self, num_inputs: int) -> int:
        return 1 + num_inputs

    def _blocks(self, a: Array, b: Array) -> Array:
        at = jax.vmap(jax.vmap(_pair, (None, None, 0)), (None, 0, None))
        return at(self.input, a, b).transpose(0, 2, 1, 3)


def _check_smooth(kernel: ScalarKernel) -> None:
    if isinstance(kernel, Radial | Periodic):
        kernel._check_hessian()
    if isinstance(kernel, Categorical | Precomputed):
        raise ValueError(f"{type(kernel).__name__} has no derivative in its inputs.")
    for part in vars(kernel).values():
        if isinstance(part, ScalarKernel):
            _check_smooth(part)


def _pair(kernel: ScalarKernel, x: Float[Array, " d"], z: Float[Array, " d"]) -> Array:
    """[[k, ∂k/∂z], [∂k/∂x, ∂²k/∂x∂z]]. Autodiff of a distance fails at x = z, so it comes last."""
    if isinstance(kernel, Scaled):
        return kernel.scale * _pair(kernel.base, x, z)
    if isinstance(kernel, Sum | Product):
        left, right = _pair(kernel.left, x, z), _pair(kernel.right, x, z)
        return left + right if isinstance(kernel, Sum) else _product(left, right)
    if isinstance(kernel, Columns | Features):

        def mapped(row: Array) -> tuple[Array, Array]:
            return (kernel._select(row[None])[0],) * 2

        (Jx, u), (Jz, v) = (jax.jacfwd(mapped, has_aux=True)(row) for row in (x, z))
        Jx, Jz = (jnp.pad(J, [(1, 0), (1, 0)]).at[0, 0].set(1) for J in (Jx, Jz))
        return mm(Jx.T, mm(_pair(kernel.base, u, v), Jz))
    if isinstance(kernel, Radial | Periodic):
        jet = kernel._jet((x - z)[:, None, None])
        hessian = jax.vmap(jet.times)(jnp.eye(len(x), dtype=x.dtype)[:, :, None, None])[..., 0, 0]
        slope = jet.gradient[:, 0]
        return jnp.block([[jet.value, -slope.T], [slope, -hessian]])

    def value(x: Array, z: Array) -> Array:
        return kernel._block(kernel._embed(x[None]), kernel._embed(z[None]))[0, 0]

    def column(z: Array) -> tuple[Array, Array]:
        return (jnp.hstack(jax.value_and_grad(value)(x, z)),) * 2

    rest, first = jax.jacfwd(column, has_aux=True)(z)
    return jnp.hstack([first[:, None], rest])


def _product(a: Array, b: Array) -> Array:
    mixed = jnp.outer(a[1:, 0], b[0, 1:]) + jnp.outer(b[1:, 0], a[0, 1:])
    return (a[0, 0] * b + b[0, 0] * a).at[0, 0].multiply(0.5).at[1:, 1:].add(mixed)
