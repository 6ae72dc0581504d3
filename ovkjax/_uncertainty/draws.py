"""Joint draws of the function, by symmetric square roots of covariances.

Close points make a covariance singular, and rounding then leaves it small eigenvalues of either
sign. A multiple of the identity would cover those, but adds white noise. Here they are filtered
out, so a draw is as smooth as an exact one. The symmetric root has a derivative, unlike the
eigenvectors. It also commutes with a rotation of the outputs, so a draw is the same whether it is
taken one independent function at a time or from the whole covariance.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import lapack
from .._base.linalg import divide, epsilon, mm, sqrt, symmetrize
from .._kernels.task_matrix import Basis
from .query import Independent

# Eigenvalues of a matrix of correlations above this are kept, however large its rounding is.
_MOST_FILTERED = 0.05


def from_parts(
    parts: Independent, variances: Float[Array, "k m"], z: Float[Array, "num k m"]
) -> Array:
    """Draws of zero mean from standard normals z, holding one function's covariance at a time."""
    unit, basis = _deviations(variances, parts) * parts.d[None], Basis(parts.Q)

    def draw(item: tuple[Array, Array, Array]) -> Float[Array, "num k"]:
        j, unit, z = item
        return _correlated(parts.covariance(j), unit, z)

    z = jnp.moveaxis(basis.into(z), 2, 0)
    f = jnp.moveaxis(lax.map(draw, (jnp.arange(len(z)), unit.T, z)), 0, 2)
    return basis.back(f) / parts.d[None, None]


def from_whole(
    covariance: Float[Array, "k m k m"], parts: Independent | None, variances: Array, z: Array
) -> Float[Array, "num k m"]:
    unit = _deviations(variances, parts).ravel()
    return _correlated(covariance.reshape(len(unit), -1), unit, z.reshape(len(z), -1)).reshape(
        z.shape
    )


def _deviations(variances: Float[Array, "k m"], parts: Independent | None) -> Float[Array, "k m"]:
    """What to divide each entry by. Outputs that are rotated must share one for each point."""
    variances = jnp.where(jnp.isinf(variances), 0, variances)
    if parts is None or parts.Q is None:
        return sqrt(variances)
    return sqrt(jnp.mean(variances * parts.d[None] ** 2, 1, keepdims=True)) / parts.d[None]


def _correlated(covariance: Float[Array, "e e"], unit: Array, z: Float[Array, "num e"]) -> Array:
    known = jnp.where(jnp.isinf(covariance), 0, covariance)
    return mm(z, _root(symmetrize(divide(divide(known, unit[:, None]), unit[None])))) * unit[None]


def root_of(covariance: Float[Array, "e e"]) -> Float[Array, "e e"]:
    """R, such that zR has this covariance."""
    unit = sqrt(jnp.diagonal(covariance))
    return _root(symmetrize(divide(divide(covariance, unit[:, None]), unit[None]))) * unit[None]


def _filtered(values: Array, floor: Array) -> Array:
    """√values, falling smoothly to zero below the floor."""
    return sqrt(values) * (1 - 1 / (1 + (jnp.clip(values / floor, 0, 1e4)) ** 4))


def _floor(values: Array) -> Array:
    rounding = 2 * jnp.maximum(-values[0], 0) + 4 * epsilon(values) * jnp.maximum(values[-1], 1)
    return lax.stop_gradient(jnp.minimum(rounding, _MOST_FILTERED))


@jax.custom_jvp
def _root(matrix: Float[Array, "e e"]) -> Float[Array, "e e"]:
    values, vectors = lapack.eigh(matrix)
    return mm(vectors * _filtered(values, _floor(values))[None], vectors.T)


@_root.defjvp
def _root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """RdR + dR·R = dM, in the eigenbasis. Directions that are filtered out stay so."""
    values, vectors = lapack.eigenpairs(primals[0])
    roots = _filtered(values, _floor(values))
    gains = divide(
        roots[:, None] ** 2 + roots[None] ** 2, jnp.abs(values)[:, None] + jnp.abs(values)[None]
    )
    gains = divide(gains, roots[:, None] + roots[None])
    change = gains * mm(vectors.T, mm(tangents[0], vectors))
    return _root(primals[0]), mm(vectors, mm(change, vectors.T))
