"""Squared distances between two blocks of rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import devices, loops
from .._base.linalg import einsum, mm

# The expansion is used while the rows' squared norms, in lengthscales, are below this. It then
# loses about 1e-5 of a float32 kernel value, and 1e-12 of a float64 one.
_SAFE_NORM = {4: 64.0, 8: 1e4}


def squared_distance(
    a: Float[Array, "a d"], b: Float[Array, "b d"], scale: Float[Array, "1 d"], exact: bool = False
) -> Float[Array, "a b"]:
    """‖(a - b)·scale‖², for every pair of rows.

    The expansion ‖a‖² + ‖b‖² - 2a·b is one matrix product, but loses about eps·‖a‖². It is used
    on centred rows, where that loss is small. `exact` forbids it.
    """
    if exact or a.shape[1] <= devices.current().differences:
        return _by_differences(a, b, scale)
    center = lax.stop_gradient(b.mean(0, keepdims=True))
    u, v = (a - center) * scale, (b - center) * scale
    uu, vv = jnp.sum(u * u, 1, keepdims=True), jnp.sum(v * v, 1, keepdims=True)

    def by_product() -> Array:
        left = jnp.hstack([-2 * u, uu, jnp.ones_like(uu)])
        return mm(left, jnp.hstack([v, jnp.ones_like(vv), vv]).T)

    # The loss shows only between near rows, and those have similar norms.
    safe = jnp.minimum(uu.max(), vv.max()) <= _SAFE_NORM[a.dtype.itemsize]
    return lax.cond(safe, by_product, lambda: _by_differences(a, b, scale))


def contiguous_columns(b: Float[Array, "b d"]) -> Float[Array, "d b"]:
    """bᵀ, exactly. XLA would fuse a plain transpose into the loop over a tile. The strided reads
    then keep a CPU from vectorising `exp`, and a GPU from fusing the tile with its product."""
    device = devices.current()
    if b.shape[1] > device.differences:  # such a loop is not fused anyway
        return b.T
    if device.platform != "cpu":
        return lax.optimization_barrier(b.T)
    return einsum("de,be->db", jnp.eye(b.shape[1], dtype=b.dtype), b)


@jax.custom_jvp
def _by_reduction(a: Array, b: Array, scale: Array) -> Array:
    return jnp.sum(((a.T[:, :, None] - b.T[:, None]) * scale.T[:, :, None]) ** 2, 0)


@_by_reduction.defjvp
def _by_reduction_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The transpose of that reduction would hold a tile for each input.
    return _by_reduction(*primals), jax.jvp(_by_groups, primals, tangents)[1]


def _by_differences(a: Array, b: Array, scale: Array) -> Array:
    device = devices.current()
    if a.shape[1] <= device.differences:
        return _summed(a.T, contiguous_columns(b), scale[0])
    # Only a GPU fuses a reduction with the differences that it sums.
    return (_by_groups if device.platform == "cpu" else _by_reduction)(a, b, scale)


def _summed(a: Float[Array, "d a"], b: Float[Array, "d b"], scale: Float[Array, " d"]) -> Array:
    terms = [((x[:, None] - z[None]) * s) ** 2 for x, z, s in zip(a, b, scale, strict=True)]
    return sum(terms[1:], terms[0])


def _by_groups(a: Array, b: Array, scale: Array) -> Array:
    size = devices.current().differences

    def group(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:])

    def add(total: Array, group: tuple[Array, ...]) -> Array:
        return total + jax.checkpoint(_summed, prevent_cse=False)(*group)

    groups = tuple(map(group, (a.T, b.T, scale[0])))
    return loops.fold(add, jnp.zeros((len(a), len(b)), a.dtype), groups)
