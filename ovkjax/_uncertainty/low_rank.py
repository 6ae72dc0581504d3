"""A subspace of the training entries that bounds the posterior variance from above.

A posterior variance is the least error of any linear predictor. A predictor that sees only Uy errs
by more, whatever U is. Here U spans a pivoted Cholesky factor F of the Gram matrix G, in units of
the noise. If ‖G − FᵀF‖ ≤ τ, the variance is at most 1 + τ times the exact one.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base import devices, lapack
from .._base.linalg import divide, epsilon, mm, symmetrize
from .._base.programs import is_eager, program
from .._base.pytree import Node
from .._base.sharding import WHOLE
from .._base.tiles import map_batched
from .._gram.operators import Gram
from .._gram.sampling import sample_rows
from .._solvers.precondition.pivoted import inner_products, pivoted_cholesky

_TIGHT = 0.025  # the τ at which a rank is enough
_FAINT = 0.01  # a direction that carries less than this much of the noise is dropped
_LEVEL = 100.0  # the strength at which a constant joins the factor, far above _FAINT
_PROBES = 32
_STEP = 64  # kept ranks are multiples of this, so that few programs are compiled


class InNoiseUnits(Node):
    """A Gram matrix on the entries `index`, in units of the noise, and the directions that
    intercepts need."""

    gram: Gram
    table: Float[Array, "n k"]  # the root of each entry's weight over its shift
    constants: Float[Array, "g N"]
    index: Int[Array, " N"]

    @property
    def root(self) -> Float[Array, " N"]:
        return self.table.ravel()[self.index]

    def diagonal(self) -> Float[Array, " N"]:
        return jnp.broadcast_to(self.gram.diagonal(), self.table.shape).ravel()[self.index]

    def columns(self, j: Int[Array, " b"]) -> Float[Array, "N b"]:
        return self.gram.submatrix(self.index, self.index[j])

    def times(self, V: Float[Array, "c N"]) -> Float[Array, "c N"]:
        def one(v: Array) -> Array:
            spread = jnp.zeros(self.table.size, v.dtype).at[self.index].set(v, unique_indices=True)
            product = self.gram.matvec(self.table * spread.reshape(self.table.shape))
            return self.root * product.ravel()[self.index]

        return map_batched(
            one, V, max(min(8 * _PROBES, devices.budget() // (32 * self.table.size)), 1)
        )

    def levels(self) -> Float[Array, "g N"]:
        norms = jnp.linalg.norm(self.constants, axis=1, keepdims=True)
        return _LEVEL**0.5 * divide(self.constants, norms)


class Projection(Node):
    """U with UUᵀ ⪯ I, a matrix P ⪰ UGUᵀ, and the share by which a variance may be too large."""

    U: Float[Array, "r N"]
    P: Float[Array, "r r"]
    excess: Float[Array, ""]


def subspace(
    scaled: InNoiseUnits, ranks: tuple[int, ...], key: Array, most: float = math.inf
) -> Projection | None:
    """At the first of `ranks` that is tight, or else the last. None on reaching a rank of 0, or
    one whose τ is over the `most` that is worth going on from."""
    F: Any
    for rank in ranks:
        if not rank:
            return None
        F = None  # the last factor is freed before the next is made
        F, filled, tau = _factor(scaled, rank, key)
        eager = is_eager(F)
        if not eager or tau <= _TIGHT or filled < rank:
            break
        if tau > most:
            return None
    F = F[: max(int(filled), 1)] if eager else F
    values, vectors = _spectrum(scaled, F, filled)
    if eager:
        kept = _STEP * (int(jnp.sum(values > _FAINT)) // _STEP + 1)
        values, vectors = values[-kept:], vectors[:, -kept:]
    return _project(scaled, F, values, vectors, tau, key)


@partial(program, static_argnames="rank")
def _factor(scaled: InNoiseUnits, rank: int, key: Array) -> tuple[Array, Array, Array]:
    """F, how many of its rows are filled, and τ."""
    weights, columns = scaled.root**2, scaled.columns
    shift = jnp.asarray(10 * _TIGHT, weights.dtype)
    matrix = scaled.diagonal(), columns, weights
    F, filled, left = pivoted_cholesky(*matrix, shift, rank, WHOLE, key, below=True)
    trace = left * jnp.sum(weights > 0)

    def probed() -> Array:
        """From the rest's Schatten 4-norm, a bound on its spectral norm, with room for luck."""
        probes = jax.random.normal(key, (_PROBES, len(weights)), weights.dtype)
        rest = scaled.times(probes) - mm(mm(probes, F.T), F)
        pairs = jnp.triu(mm(rest, rest.T), 1)  # the square of each has the mean tr(rest⁴)
        return 1.5 * jnp.sqrt(jnp.linalg.norm(pairs) / math.comb(_PROBES, 2) ** 0.5)

    if weights.itemsize < 8:  # rounding leaves a rest of both signs, which its trace hides
        return F, filled, probed()
    return F, filled, lax.cond(trace <= _TIGHT, lambda: trace, probed)


@program
def _spectrum(scaled: InNoiseUnits, F: Array, filled: Array) -> tuple[Array, Array]:
    """The eigenpairs of the inner products of F's rows and the constants."""
    C = scaled.levels()
    cross = mm(C, F.T)
    return lapack.eigh(jnp.block([[inner_products(F, filled), cross.T], [cross, mm(C, C.T)]]))


@program
def _project(
    scaled: InNoiseUnits, F: Array, values: Array, vectors: Array, tau: Array, key: Array
) -> Projection:
    C, rounding = scaled.levels(), 2 * epsilon(F) * values[-1]
    values = jnp.maximum(values, 0)
    rotation = divide(vectors, jnp.sqrt(values + rounding)[None]).T
    U = mm(rotation[:, : len(F)], F) + mm(rotation[:, len(F) :], C)
    identity = jnp.eye(len(U), dtype=U.dtype)
    dropped = _FAINT if len(values) < len(vectors) else 0

    def bounded() -> tuple[Array, Array]:
        # Not diag(values): rounding leaves a trace of the strongest direction in the weakest.
        seen = mm(U, F.T)
        return mm(seen, seen.T) + (rounding + tau) * identity, tau + dropped

    def measured() -> tuple[Array, Array]:
        P = symmetrize(mm(scaled.times(U), U.T)) + rounding * identity
        return P, jnp.minimum(tau + dropped, _sampled_excess(scaled, U, P, key))

    P, excess = lax.cond(tau <= _TIGHT, bounded, measured)
    return Projection(U, P, excess + 2 * rounding)


def _sampled_excess(scaled: InNoiseUnits, U: Array, P: Array, key: Array) -> Array:
    """The most excess at a few training entries: it is below the squared residual of the solve."""
    root = scaled.root
    index = sample_rows(root, _PROBES, WHOLE, key)
    g = root[:, None] * scaled.columns(index) * root[None, index]
    seen = mm(U, g)
    weights = lapack.cho_solve(lapack.cholesky(P + jnp.eye(len(P), dtype=P.dtype)), seen)
    a = mm(weights.T, U)
    excess = jnp.sum((g.T - a - scaled.times(a)) ** 2, 1)
    least = (scaled.diagonal() * root**2)[index] - jnp.sum(seen * weights, 0) - excess
    return jnp.max(jnp.where(excess == 0, 0, excess / jnp.maximum(least, 0)))
