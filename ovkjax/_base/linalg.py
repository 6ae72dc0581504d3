"""Products at full precision, and small numerical helpers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from . import devices

# NVIDIA GPUs round float32 operands to ten bits unless a product asks for more.
mm = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def kernel_product(K: Float[Array, "a b"], V: Float[Array, "b k"]) -> Float[Array, "a k"]:
    """KV, for a kernel matrix or one of its tiles, by the algorithm that the device names."""
    device = devices.current()
    if device.products and K.dtype == jnp.float32:
        return jnp.matmul(K, V, precision=lax.DotAlgorithmPreset[device.products])
    return mm(K, V)


def transposed_product(A: Float[Array, "a b"], V: Float[Array, "a k"]) -> Float[Array, "b k"]:
    """AᵀV, for a large A. Without the barriers XLA would transpose A, at up to thrice the time."""
    return lax.optimization_barrier(mm(lax.optimization_barrier(V.T), A)).T


def full_precision() -> Any:
    """A context for code that we did not write: users' functions and optimisers."""
    return jax.default_matmul_precision("highest")


def epsilon(array: Any) -> float:
    return float(jnp.finfo(array.dtype).eps)


@jax.jit
def divide(a: Any, b: Array) -> Array:
    """a / b, and zero, with a finite gradient, where b is zero."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


@jax.jit
def sqrt(x: Array) -> Array:
    """√x, with rounding below zero clipped, and a zero gradient there."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@jax.jit
def magnitude(x: Array) -> Array:
    """A constant to divide `x` by, so that its squares neither overflow nor vanish."""
    largest = lax.stop_gradient(jnp.max(jnp.abs(x)))
    return jnp.where(largest == 0, 1, largest)


def symmetrize(matrix: Any) -> Any:
    return (matrix + matrix.T) / 2


def log(x: Array) -> Array:
    """log x, and zero, with a finite gradient, where x is zero."""
    return jnp.log(jnp.where(x == 0, 1, x))


def plus_identity(matrix: Float[Array, "e e"]) -> Float[Array, "e e"]:
    # A constant identity would be hoisted out of a loop, and stored.
    index = lax.optimization_barrier((jnp.arange(len(matrix)), matrix[0, 0]))[0]
    return matrix + (index[:, None] == index[None]).astype(matrix.dtype)


def centered(K: Float[Array, "n n"], weights: Float[Array, " n"]) -> Float[Array, "n n"]:
    """The kernel matrix of features that have lost their weighted mean."""
    share = divide(weights, weights.sum())
    means = mm(K, share)
    means -= jnp.sum(share * means) / 2
    return K - means[:, None] - means[None]
