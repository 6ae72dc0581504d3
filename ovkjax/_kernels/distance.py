"""Distances between two blocks of rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import batches, devices, loops
from .._base.linalg import einsum, mm

# The expansion is used while the rows' squared norms, in lengthscales, are below this. It then
# loses about 1e-5 of a float32 kernel value, and 1e-12 of a float64 one.
_SAFE_NORM = {4: 64.0, 8: 1e4}
# The gradient of a sum of differences holds a tile for each input, so it takes this many at a time.
_GROUP = 6


def squared_distance(
    a: Float[Array, "a d"], b: Float[Array, "b d"], scale: Float[Array, "1 d"], exact: bool = False
) -> Float[Array, "a b"]:
    """‖(a - b)·scale‖², for every pair of rows.

    The expansion ‖a‖² + ‖b‖² - 2a·b is one matrix product, but loses about eps·‖a‖². It is used
    for many inputs, on centred rows, where that loss is small. `exact` forbids it.
    """
    device, d = devices.current(), a.shape[1]
    if d <= _GROUP:
        return _summed(a.T, contiguous_columns(b), scale[0])
    if d <= device.differences or (exact and device.platform != "cpu"):
        return _fused(a, b, scale, exact)
    return _many_inputs(a, b, scale, exact)


def absolute_distance(
    a: Float[Array, "a d"], b: Float[Array, "b d"], scale: Float[Array, "1 d"]
) -> Float[Array, "a b"]:
    """‖(a - b)·scale‖₁, for every pair of rows. Its slope is zero where two inputs are equal."""
    if a.shape[1] <= _GROUP:
        return _summed(a.T, contiguous_columns(b), scale[0], _absolute)
    return _by_groups(a, b, scale, _absolute)


def _absolute(x: Array) -> Array:
    return x * jnp.sign(x)


def _square(x: Array) -> Array:
    return x**2


def contiguous_columns(b: Float[Array, "b d"]) -> Float[Array, "d b"]:
    """bᵀ, exactly. XLA would fuse a plain transpose into the loop over a tile. The strided reads
    then keep a CPU from vectorising `exp`, and a GPU from fusing the tile with its product."""
    device = devices.current()
    if b.shape[1] > device.differences:  # such a loop is not fused anyway
        return b.T
    if device.platform != "cpu":
        return lax.optimization_barrier(b.T)
    return einsum("de,be->db", jnp.eye(b.shape[1], dtype=b.dtype), b)


def _summed(
    a: Float[Array, "d a"], b: Float[Array, "d b"], scale: Float[Array, " d"], size: Any = _square
) -> Array:
    terms = [size((x[:, None] - z[None]) * s) for x, z, s in zip(a, b, scale, strict=True)]
    return sum(terms[1:], terms[0])


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _fused(a: Array, b: Array, scale: Array, exact: bool) -> Array:
    """All the differences in one loop. Only a GPU fuses a reduction with what it sums."""
    if a.shape[1] <= devices.current().differences:
        return _summed(a.T, contiguous_columns(b), scale[0])
    return jnp.sum(((a.T[:, :, None] - b.T[:, None]) * scale.T[:, :, None]) ** 2, 0)


@_fused.defjvp
def _fused_jvp(exact: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    change = jax.jvp(partial(_many_inputs, exact=exact), primals, tangents)[1]
    return _fused(*primals, exact), change


def _many_inputs(a: Array, b: Array, scale: Array, exact: bool) -> Array:
    if exact:
        return _by_groups(a, b, scale)
    center = lax.stop_gradient(b.mean(0, keepdims=True))
    u, v = (a - center) * scale, (b - center) * scale
    uu, vv = jnp.sum(u * u, 1, keepdims=True), jnp.sum(v * v, 1, keepdims=True)

    def by_product() -> Array:
        left = jnp.hstack([-2 * u, uu, jnp.ones_like(uu)])
        return mm(left, jnp.hstack([v, jnp.ones_like(vv), vv]).T)

    # The loss shows only between near rows, and those have similar norms. A batch decides as one,
    # or it would take both branches.
    safe = jnp.minimum(uu.max(), vv.max()) <= _SAFE_NORM[a.dtype.itemsize]
    return lax.cond(batches.least(safe), by_product, lambda: _by_groups(a, b, scale))


def _by_groups(a: Array, b: Array, scale: Array, size: Any = _square) -> Array:
    def group(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % _GROUP)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, _GROUP, *x.shape[1:])

    def add(total: Array, group: tuple[Array, ...]) -> Array:
        return total + jax.checkpoint(partial(_summed, size=size), prevent_cse=False)(*group)

    groups = tuple(map(group, (a.T, b.T, scale[0])))
    return loops.fold(add, jnp.zeros((len(a), len(b)), a.dtype), groups)
