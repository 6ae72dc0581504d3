"""The large workloads as one would write them in plain JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from jax.scipy.sparse.linalg import cg
from jitted import Jitted
from plain import Call, coefficients, rbf, shifted

BLOCK_ENTRIES = 2**28  # a GiB of K at a time, which is enough to fill a card


def product(X: Array, Z: Array, V: Array, scale: float) -> Array:
    """K(X, Z) V, by blocks of rows."""
    rows = min(BLOCK_ENTRIES // len(Z), len(X))
    return lax.map(lambda x: rbf(x[None], Z, scale)[0] @ V, X, batch_size=rows)


def cholesky_fit(d: Any) -> Call:
    return Jitted(lambda X, Y: {"coef": coefficients(X, Y, d.scale, d.lam)}, d.X, d.Y)


def tiled_fit(d: Any) -> Call:
    def solve(X: Array, Y: Array) -> dict[str, Array]:
        def system(V: Array) -> Array:
            return product(X, X, V, d.scale) + len(X) * d.lam * V

        return {"coef": cg(system, Y, tol=d.tol, maxiter=1000)[0]}

    return Jitted(solve, d.X, d.Y)


def sweep(d: Any) -> Call:
    def errors(X: Array, Y: Array, new: Array, new_Y: Array, lams: Array) -> dict[str, Array]:
        values, Q = jnp.linalg.eigh(rbf(X, X, d.scale), symmetrize_input=False)
        coef = Q @ (Q.T @ Y / (values + len(X) * lams[:, None])[..., None])
        return {"errors": jnp.mean((rbf(new, X, d.scale) @ coef - new_Y) ** 2, (1, 2))}

    return Jitted(errors, d.X, d.Y, d.new, d.new_Y, d.lams)


def predict(d: Any) -> Call:
    coef = cholesky_fit(d)()["coef"]
    return Jitted(lambda *arrays: {"predicted": product(*arrays, d.scale)}, d.new, d.X, coef)


def gradient(d: Any) -> Call:
    """Forward mode with the factor held fixed, which spares the derivative of a Cholesky."""

    def both(scale: Array, X: Array, Y: Array, new: Array, new_Y: Array) -> dict[str, Array]:
        def loss(scale: Array) -> Array:
            A = shifted(rbf(X, X, scale), len(X) * d.lam)
            factor = cho_factor(lax.stop_gradient(A), lower=True)
            coef = lax.custom_linear_solve(A.dot, Y, lambda _, V: cho_solve(factor, V))
            return jnp.mean((rbf(new, X, scale) @ coef - new_Y) ** 2)

        error, slope = jax.jvp(loss, (scale,), (jnp.ones_like(scale),))
        return {"error": error, "slope": slope}

    return Jitted(both, np.float32(d.scale), d.X, d.Y, d.new, d.new_Y)


def nystrom(d: Any) -> Call:
    """Ridge regression on whitened features, whose moments are summed by blocks of rows."""

    def error(X: Array, Y: Array, Z: Array, new: Array, new_Y: Array) -> dict[str, Array]:
        K, rows = rbf(Z, Z, d.scale), math.gcd(len(X), 50_000)
        L = jnp.linalg.cholesky(shifted(K, len(Z) * jnp.finfo(K.dtype).eps))
        whiten = solve_triangular(L, jnp.eye(len(Z)), lower=True)

        def add(sums: tuple[Array, Array], block: tuple[Array, Array]) -> tuple[Any, None]:
            F = whiten @ rbf(Z, block[0], d.scale)
            return (sums[0] + F @ F.T, sums[1] + F @ block[1]), None

        blocks = tuple(array.reshape(-1, rows, array.shape[1]) for array in (X, Y))
        (A, b), _ = lax.scan(add, (jnp.zeros_like(K), jnp.zeros((len(Z), Y.shape[1]))), blocks)
        coef = whiten.T @ cho_solve(cho_factor(shifted(A, len(X) * d.lam), lower=True), b)
        return {"error": jnp.mean((rbf(new, Z, d.scale) @ coef - new_Y) ** 2)}

    return Jitted(error, d.X, d.Y, d.centers, d.new, d.new_Y)
