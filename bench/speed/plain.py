"""Each workload as one would write it by hand in JAX, for an RBF kernel and independent tasks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.sparse.linalg import cg
from jitted import batched

Call = Callable[[], dict[str, Any]]
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would round to ten bits
jax.devices()


def rbf(X: Array, Z: Array, scale: Array) -> Array:
    squares = jnp.sum(X**2, 1)[:, None] + jnp.sum(Z**2, 1) - 2 * X @ Z.T
    return jnp.exp(squares * (-0.5 / scale**2))


def shifted(K: Array, shift: Array) -> Array:
    return K + shift * jnp.eye(len(K), dtype=K.dtype)


def coefficients(X: Array, Y: Array, scale: Array, lam: Array) -> Array:
    return cho_solve(cho_factor(shifted(rbf(X, X, scale), len(X) * lam), lower=True), Y)


def cholesky(d: Any) -> Call:
    def one(X: Array, Y: Array, _: None, new: Array, scale: Array, lam: Array) -> dict[str, Array]:
        return {"predicted": rbf(new, X, scale) @ coefficients(X, Y, scale, lam)}

    return batched(one, d)


def eigh(d: Any) -> Call:
    """`vmap` factors K once for all λ, since K does not depend on it."""

    def one(X: Array, Y: Array, _: None, new: Array, scale: Array, lam: Array) -> dict[str, Array]:
        values, Q = jnp.linalg.eigh(rbf(X, X, scale), symmetrize_input=False)
        coef = Q @ (Q.T @ Y / (values + len(X) * lam)[:, None])
        return {"predicted": rbf(new, X, scale) @ coef}

    return batched(one, d)


def three_factors(d: Any) -> Call:
    """Conjugate gradients on a grid's observed cells, with a product by each axis's matrix."""

    @jax.jit
    def predict(axes: list[Array], y: Array, seen: Array) -> Array:
        A, B, C = (rbf(x[:, None], x[:, None], s) for x, s in zip(axes, d.scale, strict=True))
        y, seen = (table.reshape(len(A), len(B), len(C)) for table in (y, seen))

        def product(T: Array) -> Array:
            return jnp.einsum("ai,bj,ck,ijk->abc", A, B, C, T)

        def system(T: Array) -> Array:
            return seen * product(seen * T) + y.size * d.lam * T

        return product(cg(system, seen * y, tol=d.tol)[0]).ravel()

    return lambda: {"predicted": predict(d.axes, d.Y, d.seen)}
