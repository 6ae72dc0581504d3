"""Factorisations and triangular solves that take a batch one matrix at a time on a CPU.

jaxlib 0.10 spreads a batched LAPACK call over XLA's threads, and blocks one of them until it ends.
As many such calls at once as there are cores then wait for each other for ever. A single matrix
takes no such route. Only `eigenvalues`, `cholesky` and the solves have derivatives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from . import batches
from .linalg import divide, mm, symmetrize

# Below this order, to decompose a matrix takes less time than to compile a choice of sizes for it.
_WORTH_SIZES = 640
# Likewise for an inverse by halves.
_WORTH_HALVES = 600


def _serial(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of a matrix, and perhaps of columns that it treats each on its own."""
    single = jax.custom_batching.custom_vmap(function)

    @single.def_vmap
    def batch(size: int, batched: list[bool], matrix: Array, *columns: Array) -> Any:
        if not batched[0]:
            side_by_side = jnp.moveaxis(columns[0], 0, -1)
            result = single(matrix, side_by_side.reshape(len(matrix), -1))
            return jnp.moveaxis(result.reshape(side_by_side.shape), -1, 0), True
        own, shared = (columns, ()) if all(batched) else ((), columns)
        result = lax.platform_dependent(
            (matrix, *own),
            cpu=partial(lax.map, lambda one: single(*one, *shared)),
            default=jax.vmap(lambda one: function(*one, *shared)),
        )
        return result, jax.tree.map(lambda _: True, result)

    return single


eigh = _serial(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
eigvalsh = _serial(lambda matrix: jnp.linalg.eigvalsh(matrix))
qr = _serial(lambda matrix: tuple(jnp.linalg.qr(matrix)))
svd = _serial(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))
svdvals = _serial(lambda matrix: jnp.linalg.svdvals(matrix))
inverse = _serial(lambda matrix: jnp.linalg.inv(matrix))
_cholesky = _serial(lambda matrix: jnp.linalg.cholesky(matrix))
_solve = _serial(lambda matrix, b: jnp.linalg.solve(matrix, b))
_forward = _serial(lambda L, b: jax.scipy.linalg.solve_triangular(L, b, lower=True))
_backward = _serial(lambda L, b: jax.scipy.linalg.solve_triangular(L, b, lower=True, trans=1))


# U with UᵀU a symmetric matrix. The transposes put both in LAPACK's order, and so save two copies.
factor = _serial(lambda matrix: lax.linalg.cholesky(matrix.T, symmetrize_input=False).T)
solve_factored = _serial(lambda U, b: jax.scipy.linalg.cho_solve((U.T, True), b))


def psd_eigh(matrix: Float[Array, "*b n n"]) -> tuple[Float[Array, "*b n"], Float[Array, "*b n n"]]:
    """Eigenvalues, with rounding below zero clipped, and eigenvectors."""
    values, vectors = (eigh if matrix.ndim == 2 else jax.vmap(eigh))(matrix)
    return jnp.maximum(values, 0), vectors


@jax.custom_jvp
def eigenvalues(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    """`eigvalsh` with a derivative, which is right where the eigenvalues are distinct."""
    return eigvalsh(matrix)


@eigenvalues.defjvp
def _eigenvalues_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, vectors = eigenpairs(primals[0])
    return values, jnp.sum(vectors * mm(tangents[0], vectors), 0)


@jax.custom_jvp
def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    return eigh(matrix)


@eigenpairs.defjvp
def _eigenpairs_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = result = eigenpairs(primals[0])
    change = mm(vectors.T, mm(symmetrize(tangents[0]), vectors))
    turn = divide(change, values[None] - values[:, None])
    return result, (jnp.diagonal(change), mm(vectors, turn))


def leading_eigh(matrix: Float[Array, "n n"], used: Array) -> tuple[Array, Array]:
    """`psd_eigh` of a matrix that is zero beyond its first rows and columns, at about their cost.

    Where that saves work, the vectors of the zero eigenvalues are zero too.
    """
    n = len(matrix)

    def decompose(size: int) -> tuple[Array, Array]:
        values, vectors = psd_eigh(matrix[:size, :size])
        return jnp.pad(values, (n - size, 0)), jnp.pad(vectors, [(0, n - size), (n - size, 0)])

    sizes, used = [-(-n // 2), -(-3 * n // 4), n], -batches.least(-used)
    return lax.switch(jnp.sum(used > jnp.asarray(sizes)), [partial(decompose, s) for s in sizes])


def filled_eigh(matrices: Float[Array, "b n n"], used: Array) -> tuple[Array, Array]:
    """`leading_eigh` of each, where that is worth compiling."""
    if matrices.shape[1] < _WORTH_SIZES:
        return psd_eigh(matrices)
    return jax.vmap(leading_eigh, (0, None))(matrices, used)


def _by(solver: Callable[..., Array], matrix: Array) -> Callable[[Any, Array], Array]:
    return lambda _, b: solver(lax.stop_gradient(matrix), b)


def solve_symmetric(matrix: Float[Array, "n n"], b: Float[Array, "n *k"]) -> Array:
    return lax.custom_linear_solve(partial(mm, matrix), b, _by(_solve, matrix), symmetric=True)


def solve_lower(L: Float[Array, "n n"], b: Float[Array, "n *k"]) -> Array:
    """L⁻¹b, for a lower triangular L."""
    return lax.custom_linear_solve(partial(mm, L), b, _by(_forward, L), _by(_backward, L))


def solve_upper(L: Float[Array, "n n"], b: Float[Array, "n *k"]) -> Array:
    """L⁻ᵀb."""
    return lax.custom_linear_solve(lambda x: mm(L.T, x), b, _by(_backward, L), _by(_forward, L))


def cho_solve(L: Float[Array, "n n"], b: Float[Array, "n *k"]) -> Array:
    return solve_upper(L, solve_lower(L, b))


@jax.custom_jvp
def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a positive definite matrix, and NaN for any other."""
    return _cholesky(matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    L, change = cholesky(primals[0]), (tangents[0] + tangents[0].T) / 2
    inner = solve_lower(L, solve_lower(L, change).T)
    return L, mm(L, jnp.tril(inner) / (1 + jnp.eye(len(L), dtype=L.dtype)))


def spd_inverse(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The inverse of a positive definite matrix, and NaN for any other."""
    root = solve_lower(cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype))
    return mm(root.T, root)


def factored_inverse(U: Float[Array, "n n"], whole: int = _WORTH_HALVES) -> Float[Array, "n n"]:
    """(UᵀU)⁻¹. Halves, down to the order `whole`, skip U's zeros and take a third of the work."""
    if len(U) <= whole:
        root = solve_lower(U.T, jnp.eye(len(U), dtype=U.dtype))
        return mm(root.T, root)
    h, of_half = len(U) // 2, jax.jit(factored_inverse, static_argnums=1)
    last = of_half(U[h:, h:], whole)
    link = solve_upper(U[:h, :h].T, U[:h, h:])
    side = -mm(link, last)
    first = of_half(U[:h, :h], whole) - mm(side, link.T)
    return jnp.block([[first, side], [side.T, last]])


def log_determinant(factor: Float[Array, "n n"]) -> Float[Array, ""]:
    """Of the matrix that has this Cholesky factor."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))
