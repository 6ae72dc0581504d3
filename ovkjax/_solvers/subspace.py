"""One preconditioned subspace, in which the systems of a whole grid of λ are solved.

All λ share the matrix A = LᵀGL, and their solutions lie close to a space of a few dozen dimensions.
Each pass solves every λ within the space so far, by Galerkin's condition, and adds the
preconditioned residuals of a few that are not solved yet. The products of the basis give every true
residual, so no λ needs a pass of its own. It is Davidson's (1975) method, for shifted linear
systems. Independent outputs each have a space of their own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import lapack, loops
from .._base.linalg import divide, einsum, epsilon, mm
from .._base.pytree import Node
from .cg import Start
from .route import Route
from .scales import Yardstick
from .system import DualSystem, Factor
from .trials import STALLED, Target

# Residuals stall at a few times eps·‖A‖·‖u‖.
_ROUNDING = 30


def _grouped(entries: Float[Array, "q n k"], groups: int) -> Float[Array, "g q e"]:
    """One vector for each output, or one for all of them."""
    return entries.reshape(len(entries), -1, groups).transpose(2, 0, 1)


def _entries(vectors: Float[Array, "g q e"], shape: tuple[int, ...]) -> Float[Array, "q n k"]:
    return vectors.transpose(1, 2, 0).reshape(-1, *shape)


class Subspace(Node):
    """Orthonormal rows Q, of which those not reached are zero, their products GLQ, the eigenpairs
    of QAQᵀ, and the right-hand side in that eigenbasis."""

    Q: Float[Array, "g r e"]
    products: Float[Array, "g r e"]
    values: Float[Array, "g r"]
    vectors: Float[Array, "g r r"]
    rhs: Float[Array, "g r"]
    passes: Array

    def solutions(self, shifts: Float[Array, " l"]) -> tuple[Float[Array, "g l e"], Array]:
        """Each u with (A + shift)u = rhs, and GLu."""
        gains = self.rhs[:, None] / (self.values[:, None] + shifts[None, :, None])
        weights = einsum("glb,gab->gla", gains, self.vectors)
        return mm(weights, self.Q), mm(weights, self.products)

    def guess(self, system: DualSystem, y: Array) -> Start:
        u, product = (_entries(x, y.shape)[0] for x in self.solutions(system.shift[None]))
        return Start(system.relative().lift(u), product, self.passes)


class _Growth(NamedTuple):
    space: Subspace
    inner: Float[Array, "g r r"]  # the lower triangle of QAQᵀ
    residuals: Float[Array, "g l e"]
    norms: Float[Array, "g l"]
    unsolved: Array


def grow(
    system: DualSystem, factor: Factor, route: Route, y: Array, shifts: Float[Array, " l"]
) -> Subspace:
    """The space for these targets and shifts, of at most the dimensions that the route allows."""
    method: Any = route.method
    width = method.pass_width
    system, y, shifts = lax.stop_gradient((system, y, jnp.sort(shifts)))
    relative = system.relative()
    groups = 1 if system.groups() is None else y.shape[1]
    size, zero = method.subspace // width * width, jnp.zeros((), y.dtype)

    rhs = _grouped(relative.project(relative.lower(y))[None], groups)
    unit = jnp.sum(jnp.abs(rhs), 2, keepdims=True)
    unit *= jnp.linalg.norm(divide(rhs, unit), axis=2, keepdims=True)
    rhs = divide(rhs, unit)

    whole = _entries(rhs, y.shape)[0]
    target = Target(system, whole, unit, Yardstick.of(system, whole))

    def sizes(residuals: Float[Array, "g l e"]) -> Float[Array, "g l"]:
        """As each solve will judge them: every task also on the scale of its own targets."""
        squares = jax.vmap(lambda r: target.gauge(r)[0])(_entries(residuals, y.shape))
        return jnp.sqrt(squares.reshape(len(squares), groups, -1).max(2)).T

    def lower(products: Array) -> Array:
        return _grouped(jax.vmap(relative.lower)(_entries(products, y.shape)), groups)

    def precondition(r: Array, shift: Array) -> Array:
        at = DualSystem.of(system.gram, system.weights, system.intercept, shift)
        return relative.project(factor.inverse(at)(r))

    def extend(state: _Growth) -> _Growth:
        space, at = state.space, state.space.passes * width
        chosen = _spread_over(state.unsolved, width)
        new = jax.vmap(precondition)(_entries(state.residuals[:, chosen], y.shape), shifts[chosen])
        # Twice, since the first round magnifies what rounding left of the old directions.
        new = _grouped(new, groups)
        new = loops.fold(lambda V, _: _orthonormal(V, space.Q), new, jnp.arange(2))
        products = jax.vmap(lambda u: system.product(relative.lift(u)))(_entries(new, y.shape))
        products = _grouped(products, groups)

        def put(old: Array, rows: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(old, rows, at, 1)

        Q = system.gram.shards.place(put(space.Q, new), 2)
        all_products = system.gram.shards.place(put(space.products, products), 2)
        overlaps = mm(jnp.concatenate([lower(products), rhs], 1), Q.mT)
        inner = put(state.inner, overlaps[:, :-1])
        values, vectors = lapack.psd_eigh(jnp.tril(inner) + jnp.tril(inner, -1).mT)
        along = einsum("ga,gab->gb", overlaps[:, -1], vectors)
        space = Subspace(Q, all_products, values, vectors, along, space.passes + 1)

        u, products = space.solutions(shifts)
        residuals = rhs - shifts[None, :, None] * u - lower(products)
        norms = sizes(residuals)
        # A residual that has stopped falling is left to be judged, and perhaps to iterate alone,
        # if it is acceptable already or near the rounding of the small eigenproblem.
        rounding = _ROUNDING * epsilon(u) * values[:, -1:] * jnp.linalg.norm(u, axis=2)
        falling = (norms < STALLED * state.norms) & state.unsolved[None]
        moving = falling | (norms > jnp.maximum(route.tol, rounding))
        return _Growth(space, inner, residuals, norms, jnp.any((norms > route.aim) & moving, 0))

    def unfinished(state: _Growth) -> Array:
        return jnp.any(state.unsolved) & (state.space.passes < size // width)

    def zeros(*shape: int) -> Array:
        return jnp.broadcast_to(zero, (groups, *shape))

    rows, square, (count,) = zeros(size, rhs.shape[2]), zeros(size, size), shifts.shape
    empty = Subspace(rows, rows, zeros(size), square, zeros(size), jnp.int32(0))
    residuals = jnp.broadcast_to(rhs, (groups, count, rhs.shape[2]))
    start = _Growth(empty, square, residuals, zeros(count) + 1, jnp.ones(count, bool))
    space = loops.while_loop(unfinished, extend, start).space
    return space._replace(rhs=space.rhs * unit[:, 0])


def _spread_over(unsolved: Array, count: int) -> Array:
    """Positions spread evenly over the unsolved, from the first, which is the hardest. Neighbours
    would bring nearly the same direction."""
    rank = jnp.cumsum(unsolved)
    wanted = jnp.arange(count, dtype=rank.dtype) * (2 * rank[-1]) // (2 * count - 1)
    return jnp.sum(rank[None] <= wanted[:, None], 1)


def _orthonormal(V: Float[Array, "g q e"], Q: Float[Array, "g r e"]) -> Float[Array, "g q e"]:
    """V's part outside Q, made orthonormal. Directions that are only rounding become zero."""
    V -= mm(mm(V, Q.mT), Q)
    V = divide(V, jnp.max(jnp.abs(V), 2, keepdims=True))
    values, vectors = lapack.psd_eigh(mm(V, V.mT))
    kept = values > 100 * epsilon(V) * values[:, -1:]
    return mm(jnp.where(kept, lax.rsqrt(values), 0)[:, :, None] * vectors.mT, V)
