"""Variances from the training entries: the prior, less what the entries explain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._base import lapack
from .._base.linalg import divide, epsilon, mm
from .._base.padding import resized
from .._base.sharding import put_beside
from .._data.layouts import Shared
from .._gram.build import build, separable
from .._kernels.task_matrix import TaskMatrix
from .._solvers.exact.dense import DenseGram
from .._solvers.exact.eigen import Spectrum
from .._solvers.intercept import Intercept
from .._solvers.system import DualSystem
from .low_rank import InNoiseUnits, Projection
from .query import Query, Support, Variances, prior_of

# So that rounding understates no variance, each gains this many roundings of the prior, and the
# noise this many of the Gram matrix's norm: more for eigenvectors than for a Cholesky factor.
# The error may fall the other way, so each counts twice in the excess.
_ROUNDINGS, _EIGEN_LIFT, _LIFT = 16, 1, 0.5


class KroneckerVariances(Variances):
    """For K ⊗ B with every entry observed. In B's eigenbasis the outputs are independent.

    `directions` turn k(X, x) into coordinates in which √w K √w has the eigenvalues `values`.
    `d` is the inverse of each task's noise deviation, and dBd = Q diag(b) Qᵀ.
    """

    directions: Float[Array, "n r"]
    values: Float[Array, " r"]
    constant: Float[Array, " r"] | None
    b: Float[Array, " m"]
    Q: Float[Array, "m m"] | None
    d: Float[Array, " m"]
    error: Float[Array, ""]

    @staticmethod
    def scaled(system: DualSystem) -> InNoiseUnits:
        """The one scalar problem that is at least as hard as each output's."""
        K = system.gram.parts()[0]
        root = jnp.sqrt(system.weights.rows / system.hardest)[:, None]
        gram = separable(Shared(1), K, TaskMatrix(jnp.ones(1, root.dtype)), 0)
        return InNoiseUnits(gram, root, root.T[: int(system.intercept.fitted)])

    @staticmethod
    def of(system: DualSystem, space: Projection | None) -> tuple[Variances, Array]:
        """The variances, and the share by which they may be too large."""
        vectors: Any
        if space is None:
            spectrum = Spectrum.of(system._replace(intercept=Intercept()))
            values, vectors = spectrum.values, spectrum.vectors
            lift = _EIGEN_LIFT * epsilon(values) * values.max()
            values, excess = values + lift, 2 * lift / system.hardest
        else:
            values, rotation = lapack.psd_eigh(space.P)
            values, vectors = values * system.hardest, mm(space.U.T, rotation)
            excess = space.excess
        directions = jnp.sqrt(system.weights.rows)[:, None] * vectors
        B, d = system.gram.parts()[1], jnp.sqrt(system.task_scale)
        b, basis = B.eigh(d)
        # Where the outputs' scales differ widely, the eigenbasis loses the smallest.
        rebuilt = b if basis.vectors is None else mm(basis.vectors**2, b)
        error = jnp.max(divide(jnp.abs(rebuilt / d**2 - B.diagonal()), B.diagonal()))
        constant = directions.sum(0) if system.intercept.fitted else None
        return KroneckerVariances(directions, values, constant, b, basis.vectors, d, error), excess

    def between(self, support: Support, query: Query) -> Array:
        K = build(support.kernel, support.X, Shared(len(self.b))).parts()[0]
        rows, b = K.kernel._embed(query.X), self.b[None]
        u, T = K.cross(rows, self.directions), 1 / (1 + self.values[:, None] * b)
        prior = K.kernel._block(rows, rows) if query.whole else K.kernel._diagonal(rows)
        c = prior[..., None] - query.pairs(u, T * b)
        c *= jnp.broadcast_to(self.b, c.shape)
        if self.constant is not None:
            seen = self.constant[:, None] * T
            c += query.products((1 - b * mm(u, seen)) / jnp.sqrt(mm(self.constant, seen))[None])
        return query.mixed(c, self.Q, self.d)

    def resized(self, rows: int, width: int) -> Variances:
        return self._replace(directions=resized(self.directions, rows))

    def rounding(self) -> Array:
        return jnp.maximum(_ROUNDINGS * epsilon(self.b), self.error)


class JointVariances(Variances):
    """For any kernel and layout. `cholesky` factors I + dGd on the entries `index`, or on `basis`.

    With intercepts, `levels` holds their columns in the same coordinates, and `level_cholesky`
    factors their precision. `unseen` is infinite for a task whose level no entry tells.
    """

    index: Int[Array, " e"]
    root: Float[Array, " e"]
    basis: Float[Array, "r e"] | None
    cholesky: Float[Array, "r r"]
    levels: Float[Array, "r m"] | None
    level_cholesky: Float[Array, "m m"] | None
    unseen: Float[Array, " m"] | None

    @staticmethod
    def scaled(system: DualSystem) -> InNoiseUnits:
        constants = _constants(system, jnp.arange(system.root.size)).T
        constants = constants if system.intercept.fitted else constants[:0]
        return InNoiseUnits(system.gram, system.root, constants)

    @staticmethod
    def of(system: DualSystem, space: Projection | None) -> tuple[Variances, Array]:
        root = system.root.ravel()
        if space is None:
            dense = DenseGram.of(system)
            index, basis = dense.index, None
            P = root[index, None] * dense.values * root[None, index]
            lift = _LIFT * epsilon(P) * jnp.abs(P).sum(1).max()
            noise, excess = 1 + lift, 2 * lift
        else:
            index = jnp.argsort(root == 0)[: system.weights.observed(system.layout.width)]
            basis, P = space.U[:, index], space.P
            noise, excess = jnp.ones((), P.dtype), space.excess
        cholesky = lapack.cholesky(P + noise * jnp.eye(len(P), dtype=P.dtype))
        plain = JointVariances(index, root[index], basis, cholesky, None, None, None)
        if not system.intercept.fitted:
            return plain, excess
        empty = system.layout.total(system.scale) == 0
        levels = plain._whiten(_constants(system, index))
        R = lapack.qr(jnp.vstack([levels, jnp.diag(empty.astype(P.dtype))]))[1]
        unseen = jnp.where(empty, jnp.inf, 0).astype(P.dtype)
        return plain._replace(levels=levels, level_cholesky=R.T, unseen=unseen), excess

    def _whiten(self, g: Float[Array, "e c"]) -> Float[Array, "r c"]:
        return lapack.solve_lower(self.cholesky, g if self.basis is None else mm(self.basis, g))

    def between(self, support: Support, query: Query) -> Array:
        gram, entries = query.beside(support.kernel, support.X, support.task)
        u = self._whiten(self.root[:, None] * gram.submatrix(self.index, entries))
        c = prior_of(support.kernel, query) - query.inner(u.T.reshape(*query.shape, -1))
        if self.levels is None or self.level_cholesky is None or self.unseen is None:
            return c
        tasks = jnp.arange(query.layout.count)
        own = (tasks[:, None] == query.spread(tasks).ravel()[None]).astype(u.dtype)
        v = lapack.solve_lower(self.level_cholesky, own - mm(self.levels.T, u))
        return c + query.inner(v.T.reshape(*query.shape, -1)) + query.levels(self.unseen)

    def resized(self, rows: int, width: int) -> Variances:
        # An entry of the padding has a root of zero, so any other may stand in for it.
        index = np.minimum(np.asarray(self.index), rows * width - 1)
        return self._replace(index=put_beside(index, self.index))

    def rounding(self) -> float:
        return _ROUNDINGS * epsilon(self.root)


def _constants(system: DualSystem, index: Int[Array, " e"]) -> Float[Array, "e m"]:
    own = system.layout.locate(index)[1][:, None] == jnp.arange(system.layout.count)[None]
    return jnp.where(own, system.root.ravel()[index, None], 0)
