"""Squared distances between two blocks of rows."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base.linalg import einsum, epsilon, mm

# Up to this many inputs, differences fuse into one loop that is as fast as a matrix product.
_FUSED = 6


def squared_distance(
    a: Float[Array, "a d"], b: Float[Array, "b d"], scale: Float[Array, "1 d"], exact: bool = False
) -> Float[Array, "a b"]:
    """‖(a - b)·scale‖², for every pair of rows.

    The expansion ‖a‖² + ‖b‖² - 2a·b is one matrix product, but loses about eps·‖a‖². It is used
    on centred rows, where that loss is small. `exact` forbids it.
    """
    if exact or a.shape[1] <= _FUSED:
        return _by_differences(a, b, scale)
    center = lax.stop_gradient(b.mean(0, keepdims=True))
    u, v = (a - center) * scale, (b - center) * scale
    uu, vv = jnp.sum(u * u, 1, keepdims=True), jnp.sum(v * v, 1, keepdims=True)

    def by_product() -> Array:
        left = jnp.hstack([-2 * u, uu, jnp.ones_like(uu)])
        return mm(left, jnp.hstack([v, jnp.ones_like(vv), vv]).T)

    # The loss shows only between near rows, and those have similar norms.
    limit = 64.0 if epsilon(a) > 1e-10 else 1e4
    safe = jnp.minimum(uu.max(), vv.max()) <= limit
    return lax.cond(safe, by_product, lambda: _by_differences(a, b, scale))


def contiguous_columns(b: Float[Array, "b d"]) -> Float[Array, "d b"]:
    """bᵀ, exactly. XLA would fuse a plain transpose into the loop over a tile, and on a CPU the
    strided reads then keep `exp` from being vectorised, which is seven times slower."""
    if b.shape[1] > _FUSED:  # such a loop is not fused, and the product would cost d² a row
        return b.T
    return einsum("de,be->db", jnp.eye(b.shape[1], dtype=b.dtype), b)


def _by_differences(a: Array, b: Array, scale: Array) -> Array:
    def few(a: Array, b: Array, scale: Array) -> Array:
        terms = [((x[:, None] - z[None]) * s) ** 2 for x, z, s in zip(a, b, scale, strict=True)]
        return sum(terms[1:], terms[0])

    if a.shape[1] <= _FUSED:
        return few(a.T, contiguous_columns(b), scale[0])
    columns = a.T, b.T, scale[0]

    def group(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % _FUSED)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, _FUSED, *x.shape[1:])

    def add(total: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        return total + jax.checkpoint(few, prevent_cse=False)(*group), None

    return lax.scan(add, jnp.zeros((len(a), len(b)), a.dtype), tuple(map(group, columns)))[0]
