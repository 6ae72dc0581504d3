"""The derivative of a minimiser's result, without differentiating its steps.

At an optimum g(p, x) = 0, so H·dp = -∂ₓg·dx, with H the Hessian (Blondel and others, 2022,
"Efficient and modular implicit differentiation"). H is singular along the directions that change
nothing, so dp is the solution of least norm, found in a Lanczos basis from products with H.

A minimiser stops short of g = 0, and there those directions have a false curvature, of up to about
‖g‖. Dividing by it would spoil the rest of dp. So curvatures below ‖g‖ count as zero, and a few
Newton steps first make ‖g‖ small, so that few real ones do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .._base import lapack, loops
from .._base.autodiff import forbid_derivative, nan_unless, tangent_of
from .._base.linalg import divide, epsilon, magnitude, mm, symmetrize
from .._base.pytree import select

P = TypeVar("P")
Vector = Float[Array, " p"]

ONCE = "What is learned or tuned has no second derivatives."
# The most products with H in one solve. Each keeps two vectors.
MOST_PRODUCTS = 500
# The most Newton steps, and the relative residual that each is solved to.
_POLISHES, _POLISH_AIM = 4, 1e-2
# A Newton step moves the parameters by at most this share of their size in any direction.
_REACH = 0.1
# A gradient that hides curvatures of this share of the greatest is too far from an optimum to tell
# which directions are flat. No more than `_MOST_FLAT` of a right-hand side may then lie in them.
_BLURRED, _MOST_FLAT = 1e-2, 0.1


def at_optimum(gradient: Callable[[P, Any], P], params: P, inputs: Any, converged: Any) -> P:
    """`params`, with the first derivative in `inputs` that keeps `gradient(params, inputs)` zero.

    Along a direction in which the objective is flat, the parameters are held. The derivative is
    NaN unless `converged`, or if its own solve fails.

    Args:
        gradient: of the objective, in the parameters. It must close over nothing that is traced.
        params: the optimum, a pytree of floats whose natural scale is not far below one.
        inputs: any pytree.
        converged: whether the minimiser met its tolerance.
    """
    return _at_optimum(gradient, lax.stop_gradient(params), inputs, converged)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_optimum(gradient: Any, params: Any, inputs: Any, converged: Any) -> Any:
    return params


def _at_optimum_jvp(gradient: Any, primals: Any, tangents: Any) -> Any:
    params, inputs, converged = forbid_derivative(primals, ONCE)
    point, unravel = ravel_pytree(params)
    point = loops.vary(point, like=inputs)

    @jax.jit  # so that it is traced, and linearised, once
    def slope(point: Vector, inputs: Any) -> Vector:
        return ravel_pytree(gradient(unravel(point), inputs))[0].astype(point.dtype)

    size = jnp.maximum(jnp.max(jnp.abs(point)), 1)
    point = _polish(lambda p: slope(p, inputs), point, size, converged)
    left, hessian = jax.linearize(lambda p: slope(p, inputs), point)

    def solve(_: Any, b: Vector) -> Vector:
        aim = epsilon(b) ** 0.6
        x, solved = _least_norm(hessian, b, jnp.linalg.norm(left) / size, aim)
        return nan_unless(solved & converged, x, b)

    pull = tangent_of(partial(slope, point), inputs, tangents[1])
    # No derivative of this solve is taken, so it need not know its matrix.
    return params, unravel(lax.custom_linear_solve(lambda x: x, -pull, solve, symmetric=True))


_at_optimum.defjvp(_at_optimum_jvp, symbolic_zeros=True)


def _polish(slope: Callable[[Vector], Vector], point: Vector, size: Array, wanted: Any) -> Vector:
    """Newton steps, for as long as they halve the gradient."""

    def step(state: Any) -> Any:
        trial, best, least, count, _ = state
        g, hessian = jax.linearize(slope, trial)
        norm = jnp.linalg.norm(g)
        again = (norm < least / 2) & (norm > epsilon(g) ** 0.6) & (count < _POLISHES)
        move, _ = _least_norm(hessian, jnp.where(again, g, 0), norm / (_REACH * size), _POLISH_AIM)
        best, least = select(norm < least, (trial, norm), (best, least))
        return trial - move, best, least, count + 1, again

    state = point, point, jnp.full_like(size, jnp.inf), jnp.int32(0), jnp.asarray(wanted)
    return loops.while_loop(lambda state: state[-1], step, state)[1]


class _Lanczos(NamedTuple):
    """An orthonormal basis, its products with H, and the recurrence for its Galerkin residual."""

    basis: Float[Array, "k p"]
    products: Float[Array, "k p"]
    following: Vector
    carried: Array  # what the last pivot takes from the next
    residual: Array
    steps: Array


def _least_norm(
    hessian: Callable[[Vector], Vector], b: Vector, flat: Array, aim: float
) -> tuple[Vector, Array]:
    """H⁺b, where curvatures below `flat` count as zero, and whether the basis sufficed.

    The basis grows until it solves H + flat·I to `aim` (Golub and Van Loan, 2013, section 11.3).
    """
    most, unit = min(len(b), MOST_PRODUCTS), magnitude(b)
    b /= unit
    norm = jnp.linalg.norm(b)

    def extend(old: _Lanczos) -> _Lanczos:
        v = old.following
        basis, w = old.basis.at[old.steps].set(v), hessian(v)
        products = old.products.at[old.steps].set(w)
        pivot = jnp.sum(v * w) + flat - old.carried
        for _ in range(2):  # once is not enough, where little of w is left
            w -= mm(mm(basis, w), basis)
        length = jnp.linalg.norm(w)
        ratio = jnp.where(length == 0, 0, length / jnp.where(pivot == 0, aim * length, pivot))
        residual = old.residual * jnp.abs(ratio)
        return _Lanczos(basis, products, divide(w, length), length * ratio, residual, old.steps + 1)

    empty = jnp.zeros((most, len(b)), b.dtype)
    run = _Lanczos(empty, empty, divide(b, norm), 0 * norm, jnp.sign(norm), jnp.int32(0))
    run = loops.while_loop(lambda run: (run.residual > aim) & (run.steps < most), extend, run)

    values, vectors = lapack.eigh(symmetrize(mm(run.basis, run.products.T)))
    parts, greatest = mm(mm(run.basis, b), vectors), jnp.max(jnp.abs(values))
    curved = jnp.abs(values) > flat + epsilon(b) ** 0.75 * greatest
    x = mm(mm(vectors, divide(parts, jnp.where(curved, values, 0))), run.basis)
    lost = jnp.linalg.norm(jnp.where(curved, 0, parts)) > _MOST_FLAT * norm
    whole = (run.residual <= aim**0.5) | (run.steps == len(b))
    finite = jnp.isfinite(flat + norm + jnp.sum(values))
    return x * unit, whole & finite & ~(lost & (flat >= _BLURRED * greatest))
