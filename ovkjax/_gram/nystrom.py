"""Nyström's feature map: the functions that the kernel at p centers Z spans.

The features are Φ = K(X, Z)L⁻ᵀ, with LLᵀ = K(Z, Z). They are never stored: each product is one pass
over tiles of K(X, Z). Their second moment, which preconditions the solve, is estimated from a
sample of the rows, as in FALKON (Rudi, Carratino and Rosasco, 2017). In a sum each term has
its own features on the same centers, and they stand side by side.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base import lapack
from .._base.devices import require_room
from .._base.linalg import divide, epsilon, mm
from .._base.pytree import take
from .._base.sharding import Shards
from .._base.tiles import strip_height, sum_blocks, tile_size
from .._data.layouts import Layout
from .._data.weights import Weights
from .._kernels.dot import Linear
from .._kernels.scalar import Rows, ScalarKernel
from .build import separable
from .features import FeatureMap, Moments
from .matrix import KernelMatrix
from .operators import Gram, SeparableGram, Structure, SumGram
from .sampling import by_priority

# The second moment is estimated from this many rows for each center.
_SAMPLE = 8
# Tiles are summed in runs of this many, since whitening amplifies the rounding of a long sum.
_RUN = 32
# A center is lost to rounding if the earlier ones leave it less than so many lifts.
_LOST = 4
# Centers are crowded if more than this share are that close to one other, unless they miss no more
# than so many lifts of the kernel's diagonal, on so many rows.
_CROWD, _COVERED, _CHECKED_ROWS = 0.05, 30, 128
# The lift still shrinks what a pair adds, up to so many lifts apart. Such a pair counts too if what
# the centers miss is as many times more.
_APART = 100


class Streamed(FeatureMap):
    """Nyström's features of one kernel, or those of several side by side."""

    @property
    def _maps(self) -> tuple["NystromFeatures", ...]:
        raise NotImplementedError

    @property
    def support(self) -> Array:
        return self._maps[0].points

    @property
    def size(self) -> int:
        return len(self._maps) * len(self.support)

    @property
    def columns(self) -> "_Columns":
        return tuple((part.K.kernel, part.centers) for part in self._maps)

    @property
    def rows(self) -> tuple[Rows, ...]:
        return tuple(part.K.rows for part in self._maps)

    @property
    def shards(self) -> Shards:
        return self._maps[0].K.shards

    @property
    def factors(self) -> tuple[Float[Array, "c c"], ...]:
        """Each term's L."""
        return tuple(part.cholesky for part in self._maps)

    def whitenings(self) -> list[Array]:
        """Each term's L⁻ᵀ, held fixed."""
        identity = jnp.eye(len(self.support), dtype=self.support.dtype)
        return [lapack.solve_lower(L, identity).T for L in lax.stop_gradient(self.factors)]

    def beside(self, *others: "NystromFeatures") -> FeatureMap:
        return _SideBySide(self.layout, (*self._maps, *others))

    def _by_term(self, solve: Callable[[Array, Array], Array], V: Array) -> Array:
        return jnp.vstack(list(map(solve, self.factors, jnp.split(V, len(self.factors)))))

    def on_centers(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """The weights on the centers of the functions ΦV."""
        return self._by_term(lapack.solve_upper, V)

    def at(self, index: Array) -> Array:
        Ks = tiles_of(self.columns, take(self.rows, index))
        return self._by_term(lapack.solve_lower, jnp.hstack(Ks).T).T

    def excess(self, V: Array) -> Array:
        lifts = jnp.repeat(jnp.stack([part.lift for part in self._maps]), len(self.support))
        return lifts[:, None] * self._by_term(lapack.solve_lower, self.on_centers(V))

    def missed(self, C: Array, Z: Array, index: Array) -> list[tuple[Array, Array]]:
        ends = list(range(len(self.support), self.size, len(self.support)))
        parts = zip(self._maps, jnp.split(self.at(index), ends, 1), jnp.split(Z, ends), strict=True)
        return [part.beyond(C, F, own, index) for part, F, own in parts]

    def is_crowded(self) -> Array:
        return jnp.any(jnp.stack([part.crowded for part in self._maps]))

    def represent(self, C: Array, Z: Array, V: Array) -> tuple[Array, Array]:
        return self.on_centers(Z), self.on_centers(V)

    def contract(self, C: Array, mean: Array | None = None) -> Array:
        return self.one_pass(lambda *_: 1, None, C, mean)

    def one_pass(
        self, factor: Callable[..., Any], operands: Any, C: Array, mean: Array | None
    ) -> Float[Array, "p m"]:
        """(Φ - mean)ᵀ(C ∘ factor(each term's tile of K(X, Z), their layout, operands))."""

        def tile(shared: Any, rows: tuple[Any, Layout], C: Array) -> Array:
            (columns, operands), layout = shared, rows[1]
            Ks = tiles_of(columns, rows[0])
            C = C * factor(Ks, layout, operands)
            return jnp.vstack([*(layout.contract(K, C) for K in Ks), layout.total(C)])

        def tiles(shared: Any, rows: Any, C: Array) -> Array:
            height = max(strip_height(4 * self.size), 64)
            run = partial(sum_blocks, partial(tile, shared), size=height)
            return sum_blocks(run, rows, C, _RUN * height)

        shared, rows = (self.columns, operands), (self.rows, self.layout)
        sums = self.shards.sum(tiles, shared, rows, C)
        product = self._by_term(lapack.solve_lower, sums[:-1])
        return product if mean is None else product - mean * sums[-1:]

    def moments(self, weights: Weights, need_mean: bool, key: Array, apart: bool) -> Moments:
        layout, W = self.layout, weights.dense(self.layout.width)
        mass = layout.total(W)
        shares = divide(W, layout.spread(mass))
        mean = self.contract(shares) if need_mean else jnp.zeros((self.size, 1), W.dtype)
        fixed, w = lax.stop_gradient((self, shares))
        covariance = fixed._estimator(need_mean, key)

        def of_task(picked: Float[Array, " m"]) -> Array:
            return covariance(jnp.sum(w * layout.spread(picked), 1))

        if apart and (weights.entries is not None or layout.width < layout.count):
            estimate = lax.map(of_task, jnp.eye(layout.count, dtype=W.dtype))
        else:
            estimate = covariance(w.sum(1))[None]
        return _StreamedMoments(mass, mean, estimate, self, shares)

    def _estimator(self, centered: bool, key: Array) -> Callable[[Array], Float[Array, "p p"]]:
        """From the rows' weights to an estimate of the features' second moment."""
        whitening = self.whitenings()

        def moments(rows: Any, w: Array) -> tuple[Array, Array]:
            F = jnp.hstack(list(map(mm, tiles_of(self.columns, rows), whitening)))
            return mm(F.T * w[None], F), mm(w, F)

        def covariance(w: Float[Array, " n"]) -> Array:
            index, w = by_priority(w, _SAMPLE * self.size, self.shards, key)
            second, mean = sum_blocks(moments, take(self.rows, index), w, 2 * tile_size())
            # Centring a pooled moment leaves the tasks' differences in it, which is harmless.
            return second - jnp.outer(mean, mean) if centered else second

        return covariance


# Each term's kernel and centers.
_Columns = tuple[tuple[ScalarKernel, Rows], ...]


def tiles_of(columns: _Columns, rows: tuple[Rows, ...]) -> list[Float[Array, "a p"]]:
    return [k._block(own, centers) for (k, centers), own in zip(columns, rows, strict=True)]


def lift_of(inner: Float[Array, "p p"]) -> Float[Array, ""]:
    """Centers may repeat, or lie too close to tell apart. Their matrix gains its own rounding."""
    size = jnp.max(jnp.sum(jnp.abs(inner), 1)) + 4 * len(inner) ** 0.5 * jnp.max(
        jnp.diagonal(inner)
    )
    return 2 * epsilon(inner) * jnp.where(size == 0, 1, size)


class NystromFeatures(Streamed):
    K: KernelMatrix
    points: Float[Array, "p d"]
    centers: Rows
    cholesky: Float[Array, "p p"]
    lift: Float[Array, ""]
    crowded: Bool[Array, ""]

    @classmethod
    def of(cls, layout: Layout, K: KernelMatrix, points: Array) -> "NystromFeatures":
        centers = K.kernel._embed(points)
        inner = K.kernel._block(centers, centers)
        lift = lift_of(inner)
        cholesky = lapack.cholesky(inner + lift * jnp.eye(len(inner), dtype=inner.dtype))
        features = cls(layout, K, points, centers, cholesky, lift, jnp.asarray(False))
        return features._replace(
            crowded=lax.stop_gradient(features)._crowded(lax.stop_gradient(inner))
        )

    def _crowded(self, inner: Float[Array, "p p"]) -> Array:
        """Whether many centers cannot be told from another, while the rest miss some of the kernel.
        In exact arithmetic each such pair would add a derivative. Exact repeats would add
        nothing."""
        index = jnp.arange(0, self.K.size, -(-self.K.size // _CHECKED_ROWS))
        own, left = jnp.diagonal(inner), self._left(self.at(index), index)
        least = jnp.clip(left / _APART, _LOST * self.lift, _APART * self.lift)
        close = own[:, None] + own[None] - 2 * inner < least
        lost = jnp.sum(jnp.tril(close, -1).any(1)) - self._repeated()
        return (lost > _CROWD * len(own)) & (left > _COVERED * self.lift)

    def _repeated(self) -> Array:
        """How many centers equal an earlier one."""
        equal = jnp.all(self.points[:, None] == self.points[None], 2)
        return jnp.sum(jnp.tril(equal, -1).any(1))

    def _left(self, F: Float[Array, "a p"], index: Array) -> Array:
        """The mean of the kernel's diagonal that the features F of these rows miss."""
        own = self.K.kernel._diagonal(take(self.K.rows, index))
        return jnp.maximum(jnp.mean(own - jnp.sum(F * F, 1)), self.lift)

    @property
    def _maps(self) -> tuple["NystromFeatures", ...]:
        return (self,)

    def expand(self, V: Array) -> Array:
        K = KernelMatrix(self.K.kernel, self.centers)
        return self.layout.gather(K.cross(self.K.rows, self.on_centers(V)))

    def beyond(self, C: Array, F: Array, Z: Array, index: Array) -> tuple[Array, Array]:
        """One term's `missed`, given its features F at those rows."""
        kernel, rows = self.K.kernel, take(self.K.rows, index)

        def tile(shared: Any, own: tuple[Rows, Layout], C: Array) -> Array:
            return own[1].contract(shared[0]._block(own[0], shared[1]), C)

        def tiles(shared: Any, own: Any, C: Array) -> Array:
            return sum_blocks(partial(tile, shared), own, C, strip_height(4 * len(index)))

        whole = self.K.shards.sum(tiles, (kernel, rows), (self.K.rows, self.layout), C)
        lost = jnp.sum(jnp.diagonal(self.cholesky) ** 2 < _LOST * self.lift) > self._repeated()
        return jnp.where(lost, whole - mm(F, Z), 0), self._left(F, index)

    def values(self) -> Float[Array, "n p"]:
        """Φ itself."""
        remedy = "Use fewer rows or centers, or the logistic loss."
        shape = self.K.size, len(self.points)
        require_room("The table of Nystrom's features", shape, self.points.dtype, 4, remedy)
        return lapack.solve_lower(self.cholesky, self.K.kernel._block(self.centers, self.K.rows)).T


class _SideBySide(Streamed):
    parts: tuple[NystromFeatures, ...]

    @property
    def _maps(self) -> tuple[NystromFeatures, ...]:
        return self.parts

    def expand(self, V: Array) -> Array:
        return reduce(
            jnp.add, map(NystromFeatures.expand, self.parts, jnp.split(V, len(self.parts)))
        )


class _StreamedMoments(Moments):
    """Moments whose product is a pass over the rows. `covariance` is only an estimate."""

    features: Streamed
    shares: Float[Array, "n k"]

    def covariance_times(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        def deviations(Ks: list[Array], layout: Layout, operands: tuple[Array, Array]) -> Array:
            values = reduce(jnp.add, map(layout.expand, Ks, jnp.split(operands[0], len(Ks))))
            return values - layout.spread(operands[1])

        operands = self.features.on_centers(V), jnp.sum(self.mean * V, 0)
        # The mean is rounded, so the product is symmetric only if both sides lose it.
        return self.features.one_pass(deviations, operands, self.shares, self.mean)


class NystromGram(SeparableGram):
    """A separable operator that is seen only through Nyström's features."""

    points: Float[Array, "p d"]

    @property
    def structure(self) -> Structure:
        return Structure(independent=self.output.is_diagonal, features=len(self.points))

    def features(self) -> NystromFeatures:
        return NystromFeatures.of(self.layout, self.input, self.points)

    def on_entries(self) -> Gram:
        K = KernelMatrix(Linear(), self.features().values(), self.shards)
        return separable(self.layout, K, self.output, 0)


class _NystromSum(SumGram):
    def _width(self, features: list[int]) -> int:
        return sum(features)

    def on_entries(self) -> Gram:
        return SumGram(self.layout, tuple(term.on_entries() for term in self.terms))


def on_points(gram: Gram, points: Float[Array, "p d"]) -> Gram:
    """A separable operator, or a sum of them, as these centers see it."""
    terms = tuple(NystromGram(gram.layout, *term.parts(), points) for term in gram.summands())
    return terms[0] if len(terms) == 1 else _NystromSum(gram.layout, terms)
