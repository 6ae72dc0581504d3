"""Variances from the training entries: the prior, less what the entries explain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from .._base import lapack
from .._base.linalg import divide, einsum, epsilon, mm, symmetrize
from .._base.padding import resized
from .._base.pytree import take
from .._base.sharding import put_beside
from .._data.layouts import Shared, layout_of
from .._gram.build import build, separable
from .._gram.gridded import Reach
from .._gram.noise import NoisyGram
from .._kernels.task_matrix import TaskMatrix
from .._solvers.exact.dense import DenseGram
from .._solvers.exact.eigen import Spectrum
from .._solvers.intercept import Intercept
from .._solvers.system import DualSystem
from .low_rank import InNoiseUnits, Projection
from .query import Independent, Positions, Query, Support, Variances, prior_at, prior_of

# So that rounding understates no variance, each gains this many roundings of the prior, and the
# noise this many of the Gram matrix's norm: more for eigenvectors than for a Cholesky factor.
# The error may fall the other way, so each counts twice in the excess.
_ROUNDINGS, _EIGEN_LIFT, _LIFT = 16, 1, 0.5


def lifted(values: Array, system: DualSystem) -> tuple[Array, Array]:
    """K's eigenvalues with room for their rounding, and the excess that this may cause."""
    lift = _EIGEN_LIFT * epsilon(values) * values.max()
    return values + lift, 2 * lift / system.hardest


class KroneckerVariances(Variances):
    """For K ⊗ B with every entry observed. In B's eigenbasis the outputs are independent.

    `directions` turn k(X, x) into coordinates in which √w K √w has the eigenvalues `values`.
    `d` is the inverse of each task's noise deviation, and dBd = Q diag(b) Qᵀ.
    """

    directions: Any  # (n, r)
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
        return InNoiseUnits(
            gram, root, root.T[: int(system.intercept.fitted)], jnp.arange(len(root))
        )

    @staticmethod
    def of(system: DualSystem, space: Projection | None) -> tuple[Variances, Array]:
        """The variances, and the share by which they may be too large."""
        vectors: Any
        if space is None:
            spectrum = Spectrum.of(system._replace(intercept=Intercept()))
            vectors, (values, excess) = spectrum.vectors, lifted(spectrum.values, system)
        else:
            values, rotation = lapack.psd_eigh(space.P)
            values, vectors = values * system.hardest, mm(space.U.T, rotation)
            excess = space.excess
        directions = jnp.sqrt(system.weights.rows)[:, None] * vectors
        fields = KroneckerVariances.fields(system, directions, values, directions.sum(0))
        return KroneckerVariances(*fields), excess

    @staticmethod
    def fields(system: DualSystem, directions: Any, values: Array, constant: Array) -> Any:
        B, d = system.gram.parts()[1], jnp.sqrt(system.task_scale)
        b, basis = B.eigh(d)
        # Where the outputs' scales differ widely, the eigenbasis loses the smallest.
        rebuilt = b if basis.vectors is None else mm(basis.vectors**2, b)
        error = jnp.max(divide(jnp.abs(rebuilt / d**2 - B.diagonal()), B.diagonal()))
        level = constant if system.intercept.fitted else None
        return directions, values, level, b, basis.vectors, d, error

    def between(self, support: Support, query: Query) -> Array:
        prior, u = self._coordinates(support, query)
        return query.mixed(self._directions(query, prior, u, self.b), self.Q, self.d)

    def _coordinates(self, support: Support, query: Query) -> tuple[Array, Reach]:
        """The input kernel's prior, and k(X, x) in the coordinates of `values`."""
        K = build(support.kernel, query.X, Shared(len(self.b))).parts()[0]
        prior = K.kernel._block(K.rows, K.rows) if query.whole else K.diagonal()
        return prior, self._reach(support, query)

    def _reach(self, support: Support, query: Query) -> Reach:
        K = build(support.kernel, support.X, Shared(len(self.b))).parts()[0]
        return Reach((K.towards(query.X, self.directions),))

    def _gains(self, b: Float[Array, " j"]) -> Float[Array, "r j"]:
        return 1 / (1 + self.values[:, None] * b[None])

    def _directions(self, query: Query, prior: Array, u: Reach, b: Float[Array, " j"]) -> Array:
        """The covariance along each of B's directions that have these eigenvalues."""
        T = self._gains(b)
        c = prior[..., None] - query.pairs(u, T * b[None])
        c *= jnp.broadcast_to(b, c.shape)
        if self.constant is None:
            return c
        seen = self.constant[:, None] * T
        unexplained = 1 - b[None] * u.times(seen)
        return c + query.products(unexplained / jnp.sqrt(mm(self.constant, seen))[None])

    def independent(self, support: Support, X: Array) -> Independent:
        query = Query(X, Shared(len(self.b)), whole=True)
        prior, u = self._coordinates(support, query)
        return Independent(
            lambda j: self._directions(query, prior, u, self.b[j, None])[..., 0], self.Q, self.d
        )

    def at_positions(self, support: Support, X: Array, at: Positions) -> Array:
        assert self.Q is not None
        u, T = self._coordinates(support, Query(X, Shared(len(self.b))))[1], self._gains(self.b)
        a = mm(self.Q.T, self.d[:, None] * at.cross[0])
        c = prior_at(support.kernel, X, at) - mm(u.squared().times(T), a * a)
        if self.constant is None:
            return c
        # Each direction's intercept adds (w - a·h)² over its precision.
        seen = self.constant[:, None] * T
        h, precision = u.times(seen), mm(self.constant, seen)[:, None]
        w = mm(self.Q.T, at.weights / self.d[:, None])
        level = jnp.sum(w * w / precision, 0, keepdims=True) - 2 * mm(h, w * a / precision)
        return c + level + mm(h * h, a * a / precision)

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
        index = _observed(system)
        constants = _constants(system, index).T
        constants = constants if system.intercept.fitted else constants[:0]
        return InNoiseUnits(system.gram.noiseless, system.root, constants, index)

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
            index, basis, P = _observed(system), space.U, space.P
            noise, excess = jnp.ones((), P.dtype), space.excess
            if isinstance(system.gram, NoisyGram):
                basis, P = _beside_correlation(system, index, basis)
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

    def at_positions(self, support: Support, X: Array, at: Positions) -> Array:
        layout = layout_of(support.task, len(at.weights))
        rows, tasks = layout.locate(self.index)
        inputs = (term.parts()[0] for term in build(support.kernel, support.X, layout).summands())
        blocks = [K.kernel._block(take(K.rows, rows), K.kernel._embed(X)) for K in inputs]

        def explained(position: tuple[Array, Array]) -> Float[Array, " k"]:
            cross, weights = position
            g = einsum("je,jek->ek", cross[:, tasks], jnp.stack(blocks))
            u = self._whiten(self.root[:, None] * g)
            if self.levels is None or self.level_cholesky is None:
                return jnp.sum(u * u, 0)
            v = lapack.solve_lower(self.level_cholesky, weights[:, None] - mm(self.levels.T, u))
            return jnp.sum(u * u, 0) - jnp.sum(v * v, 0)

        each = lax.map(explained, (jnp.stack(at.cross).transpose(2, 0, 1), at.weights.T))
        return prior_at(support.kernel, X, at) - each.T

    def unknown(self) -> Array | bool:
        return False if self.unseen is None else jnp.isinf(self.unseen)

    def resized(self, rows: int, width: int) -> Variances:
        # An entry of the padding has a root of zero, so any other may stand in for it.
        index = np.minimum(np.asarray(self.index), rows * width - 1)
        return self._replace(index=put_beside(index, self.index))

    def rounding(self) -> float:
        """Measured errors reach 0.4 times the root of the factor's order."""
        return max(len(self.cholesky) ** 0.5 / 2, _ROUNDINGS / 4) * epsilon(self.root)


def _beside_correlation(system: DualSystem, index: Array, U: Array) -> tuple[Array, Array]:
    """The subspace and its P, given the subspace for uncorrelated noise. The best
    predictor lies in the span of S⁻¹F, for the noise's covariance S."""
    gram: Any = system.gram
    table = jnp.zeros((system.root.size, len(U)), U.dtype).at[index].set(U.T)
    table = table.reshape(*system.root.shape, -1)
    table = gram.without_correlation(system.task_scale, system.root > 0, table)
    basis = lapack.qr(table.reshape(-1, len(U))[index])[0].T
    P = symmetrize(mm(InNoiseUnits(gram, system.root, U[:0], index).times(basis), basis.T))
    lift = 2 * epsilon(P) * lapack.eigvalsh(P)[-1]  # as in the first P, whose excess counts it
    return basis, P + lift * jnp.eye(len(P), dtype=P.dtype)


def _observed(system: DualSystem) -> Int[Array, " e"]:
    return jnp.argsort(system.root.ravel() == 0)[: system.weights.observed(system.layout.width)]


def _constants(system: DualSystem, index: Int[Array, " e"]) -> Float[Array, "e m"]:
    own = system.layout.locate(index)[1][:, None] == jnp.arange(system.layout.count)[None]
    return jnp.where(own, system.root.ravel()[index, None], 0)
