"""Nyström's feature map: the functions that the kernel at p centers Z spans.

The features are Φ = K(X, Z)L⁻ᵀ, with LLᵀ = K(Z, Z). They are never stored: each product is one pass
over tiles of K(X, Z). Their second moment, which preconditions the solve, is estimated from a
sample of the rows, as in FALKON (Rudi, Carratino and Rosasco, 2017).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base import lapack
from .._base.linalg import divide, epsilon, mm
from .._base.pytree import take
from .._base.sharding import Shards
from .._base.tiles import strip_height, sum_blocks, tile_size
from .._data.layouts import Layout
from .._data.weights import Weights
from .._kernels.scalar import Rows
from .features import FeatureMap, Moments
from .matrix import KernelMatrix
from .operators import SeparableGram, Structure

# The second moment is estimated from this many rows for each center.
_SAMPLE = 8
# Tiles are summed in runs of this many, since whitening amplifies the rounding of a long sum.
_RUN = 32


def sample_rows(
    weights: Float[Array, " n"], count: int, shards: Shards, key: Array
) -> Int[Array, " count"]:
    """Distinct rows, uniformly. Those of zero weight come last, and do not affect the draw."""
    real = lax.optimization_barrier(weights > 0)  # or XLA would sort constant weights, slowly
    draws = jax.random.uniform(key, weights.shape, jnp.float32)[jnp.cumsum(real) - 1]
    count = min(count, len(weights))
    return shards.everywhere(lambda draws: lax.top_k(draws, count)[1], jnp.where(real, draws, -1))


class NystromFeatures(FeatureMap):
    K: KernelMatrix
    points: Float[Array, "p d"]
    centers: Rows
    cholesky: Float[Array, "p p"]

    @classmethod
    def of(cls, layout: Layout, K: KernelMatrix, points: Array) -> "NystromFeatures":
        centers = K.kernel._embed(points)
        inner = K.kernel._block(centers, centers)
        # Centers may repeat, or lie too close to tell apart: lift it by its own rounding error.
        size = jnp.max(jnp.sum(jnp.abs(inner), 1))
        size += 4 * len(inner) ** 0.5 * jnp.max(jnp.diagonal(inner))
        lift = 2 * epsilon(inner) * jnp.where(size == 0, 1, size)
        cholesky = lapack.cholesky(inner + lift * jnp.eye(len(inner), dtype=inner.dtype))
        return cls(layout, K, points, centers, cholesky)

    @property
    def support(self) -> Array:
        return self.points

    def on_centers(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """The weights on the centers of the functions ΦV."""
        return lapack.solve_upper(self.cholesky, V)

    def represent(self, C: Array, Z: Array, V: Array) -> tuple[Array, Array]:
        return self.on_centers(Z), self.on_centers(V)

    def expand(self, V: Array) -> Array:
        K = KernelMatrix(self.K.kernel, self.centers)
        return self.layout.gather(K.cross(self.K.rows, self.on_centers(V)))

    def contract(self, C: Array, mean: Array | None = None) -> Array:
        return self.one_pass(lambda *_: 1, None, C)

    def one_pass(self, factor: Callable[..., Any], operands: Any, C: Array) -> Float[Array, "p m"]:
        """Φᵀ(C ∘ factor(a tile of K(X, Z), its layout, operands))."""

        def tile(shared: Any, rows: tuple[Rows, Layout], C: Array) -> Array:
            kernel, centers, operands = shared
            K, layout = kernel._block(rows[0], centers), rows[1]
            return layout.contract(K, C * factor(K, layout, operands))

        def tiles(shared: Any, rows: Any, C: Array) -> Array:
            height = max(strip_height(4 * len(self.points)), 64)
            run = partial(sum_blocks, partial(tile, shared), size=height)
            return sum_blocks(run, rows, C, _RUN * height)

        shared, rows = (self.K.kernel, self.centers, operands), (self.K.rows, self.layout)
        return lapack.solve_lower(self.cholesky, self.K.shards.sum(tiles, shared, rows, C))

    def moments(self, weights: Weights, need_mean: bool, key: Array) -> Moments:
        W = weights.dense(self.layout.width)
        mass = self.layout.total(W)
        shares = divide(W, self.layout.spread(mass))
        mean = self.contract(shares) if need_mean else jnp.zeros((len(self.points), 1), W.dtype)
        estimate = _pooled_covariance(*lax.stop_gradient((self, shares.sum(1))), need_mean, key)
        return _StreamedMoments(mass, mean, estimate[None], self, shares)


class _StreamedMoments(Moments):
    """Moments whose product is a pass over the rows. `covariance` is only an estimate."""

    features: NystromFeatures
    shares: Float[Array, "n k"]

    def covariance_times(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        def deviations(K: Array, layout: Layout, operands: tuple[Array, Array]) -> Array:
            return layout.expand(K, operands[0]) - layout.spread(operands[1])

        operands = self.features.on_centers(V), jnp.sum(self.mean * V, 0)
        return self.features.one_pass(deviations, operands, self.shares)


def _pooled_covariance(features: NystromFeatures, w: Array, centered: bool, key: Array) -> Array:
    p, K = len(features.points), features.K
    index = sample_rows(w, _SAMPLE * p, K.shards, key)
    w = w[index] / w[index].sum()
    whitening = lapack.solve_lower(features.cholesky, jnp.eye(p, dtype=w.dtype)).T

    def moments(rows: Rows, w: Array) -> tuple[Array, Array]:
        F = mm(K.kernel._block(rows, features.centers), whitening)
        return mm(F.T * w[None], F), mm(w, F)

    second, mean = sum_blocks(moments, take(K.rows, index), w, 2 * tile_size())
    # Centring a pooled moment leaves the tasks' differences in it, which is harmless.
    return second - jnp.outer(mean, mean) if centered else second


class NystromGram(SeparableGram):
    """A separable operator that is seen only through Nyström's features."""

    points: Float[Array, "p d"]

    @property
    def structure(self) -> Structure:
        return Structure(independent=self.output.is_diagonal, features=len(self.points))

    def features(self) -> NystromFeatures:
        return NystromFeatures.of(self.layout, self.input, self.points)
