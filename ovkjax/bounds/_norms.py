"""Upper bounds on a model's norms, and on K̃'s, which leave room for rounding."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import lapack
from .._base.autodiff import forbid_derivative
from .._base.linalg import epsilon, magnitude, mm, sqrt
from .._ridge.model import Model
from ._sample import Sample
from ._schatten import covariance_spectrum
from ._spectrum import clip, eigenvalues

_EXACT_ROWS = 2048
_SUBSPACE = 64


def rounding(like: Array) -> float:
    """The error allowed in a sum, relative to the sum of its terms' sizes."""
    return 4 * epsilon(like)


def _coefficient_sums(model: Model) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
    """a, with aₗ = Σᵢ |Cᵢₗ|·√k(xᵢ, xᵢ), and |B|a."""
    gram = model._expansion.gram
    K, B = gram.parts()
    sums = gram.layout.total(jnp.abs(model._expansion.entries) * sqrt(K.diagonal())[:, None])
    return sums, B._replace(values=jnp.abs(B.values)).apply(sums[None])[0]


def uncancelled_norms(model: Model) -> Float[Array, " m"]:
    """What each task's norm would be if no terms cancelled. Rounding scales with it."""
    if model._feature_weights is None:
        return _coefficient_sums(model)[1]
    unit = magnitude(model._feature_weights)
    return unit * sqrt(jnp.sum((model._feature_weights / unit) ** 2, 0))


def singular_values(model: Model) -> Float[Array, " m"]:
    products, unit = model._expansion.task_products()
    values, error = clip(eigenvalues(products)), jnp.sum((uncancelled_norms(model) / unit) ** 2)
    return unit * sqrt(values + rounding(values) * (error + len(values) * values[-1]))


def coupled_norm(model: Model) -> tuple[Float[Array, ""], Float[Array, " m"]]:
    """‖A^{1/2}V‖₂, and the diagonal of A⁻¹, for a coupling that depends on the kernel's alone."""
    B = model._expansion.gram.parts()[1]
    diagonal = B.diagonal()
    if model._feature_weights is None:
        unit = magnitude(model.coef)
        sums, coupled = _coefficient_sums(model)
        error = rounding(unit) * jnp.sum(sums / unit * (coupled / unit))
        return unit * sqrt((model.rkhs_norm / unit) ** 2 + error), diagonal
    # Rounding can leave V outside a singular B's range, so take a slightly larger class.
    slack, unit = epsilon(diagonal) ** 0.5, magnitude(model._feature_weights)
    extra = slack * jnp.max(diagonal) * jnp.ones_like(diagonal)
    cholesky = lapack.cholesky(B.dense() + jnp.diag(extra))
    whitened = lapack.solve_lower(cholesky, model._feature_weights.T / unit)
    return (1 + 4 * slack) * unit * sqrt(jnp.sum(whitened**2)), diagonal + extra


def largest_eigenvalue(sample: Sample, frobenius: Float[Array, ""]) -> Float[Array, ""]:
    """That of K̃, given its Frobenius norm: exact if that is cheap, and else a bound.

    An iteration approaches it from below. But each Ritz value lies below its own eigenvalue, so
    the squared Frobenius norm, less the squares of all Ritz values but the first, is above.
    """
    K = sample.K
    if (K.size if K.features is None else K.features.shape[1]) <= _EXACT_ROWS:
        return covariance_spectrum(sample)[-1]
    message = f"A certificate has no derivative in the kernel beyond {_EXACT_ROWS:,} rows."
    K, w, frobenius = forbid_derivative((K, sample.w, frobenius), message)
    root = sqrt(jnp.sum(w**2, 1, keepdims=True) / frobenius)

    def step(block: Array, _: None) -> tuple[Array, Array]:
        Q = lapack.qr(block)[0]
        product = root * K.matmul(root * Q)
        return product, mm(Q.T, product)

    start = jax.random.normal(jax.random.key(0), (K.size, _SUBSPACE), root.dtype)
    ritz = lapack.eigvalsh(lax.scan(step, start, length=3)[1][-1])
    rest = jnp.sum(jnp.maximum(ritz[:-1], 0) ** 2)
    return frobenius * jnp.minimum(sqrt(1 - rest + _SUBSPACE * rounding(rest)), 1)
