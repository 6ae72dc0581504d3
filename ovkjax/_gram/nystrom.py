"""Nyström features Φ = K(X, Z)L⁻ᵀ, with LLᵀ = K(Z, Z), applied a tile at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from .._base import lapack
from .._base.devices import tile_size
from .._base.linalg import divide, epsilon, mm
from .._base.pytree import Node, static, take
from .._base.sharding import sum_rows
from .._base.tiles import length, sum_blocks
from .._data.layouts import Tasks, Weights
from .._kernels.scalar import Rows, ScalarKernel
from .._solvers.feature_system import Moments

# The preconditioner is estimated from this many rows for each center.
_SAMPLE = 8


def sample_rows(weights: Float[Array, " n"], count: int, key: Array) -> Int[Array, " count"]:
    """Distinct rows, uniformly. Those of zero weight come last, and do not affect the draw."""
    real = lax.optimization_barrier(weights > 0)  # or XLA would sort constant weights, slowly
    draws = jax.random.uniform(key, weights.shape, jnp.float32)[jnp.cumsum(real) - 1]
    return lax.top_k(jnp.where(real, draws, -1), min(count, len(weights)))[1]


class NystromFeatures(Node):
    kernel: ScalarKernel
    rows: Rows
    tasks: Tasks
    centers: Rows
    cholesky: Float[Array, "p p"]
    mesh: Mesh | None = static()

    @classmethod
    def of(
        cls, kernel: ScalarKernel, X: Array, tasks: Tasks, centers: Array, mesh: Mesh | None
    ) -> "NystromFeatures":
        centers = kernel._embed(centers)
        K = kernel._block(centers, centers)
        # Centers may repeat, or lie too close to tell apart: lift K by its own rounding error.
        size = jnp.max(jnp.sum(jnp.abs(K), 1)) + 4 * len(K) ** 0.5 * jnp.max(jnp.diagonal(K))
        lift = lax.stop_gradient(2 * epsilon(K) * jnp.where(size == 0, 1, size))
        cholesky = lapack.cholesky(K + lift * jnp.eye(len(K), dtype=K.dtype))
        return cls(kernel, kernel._embed(X), tasks, centers, cholesky, mesh)

    def whiten(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        return lapack.solve_lower(self.cholesky, V)

    def expansion(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """The weights on the centers of the functions ΦV."""
        return lapack.solve_upper(self.cholesky, V)

    def contract(
        self,
        values: Float[Array, "n k"],
        modulate: Callable[[Array, Tasks, Any], Array] | None = None,
        operands: Any = None,
    ) -> Float[Array, "p m"]:
        """Φᵀ(values ∘ modulate(kernel tile, its tasks, operands)), in one pass."""
        count, p = self.tasks.count, length(self.centers)

        def tile(shared: Any, rows: Any, values: Array) -> Array:
            kernel, centers, operands = shared
            K, tasks = kernel._block(rows[0], centers), Tasks(rows[1], count)
            if modulate is not None:
                values *= modulate(K, tasks, operands)
            return tasks.contract(K, values)

        def tiles(shared: Any, rows: Any, values: Array) -> Array:
            height = max(tile_size() ** 2 // p, 64)
            # In two levels, since whitening amplifies the rounding of a long running sum.
            run = partial(sum_blocks, partial(tile, shared), size=height)
            return sum_blocks(run, rows, values, 32 * height)

        shared, rows = (self.kernel, self.centers, operands), (self.rows, self.tasks.ids)
        return self.whiten(sum_rows(tiles, shared, rows, values, self.mesh))


class StreamedMoments(Moments):
    """Moments whose product is a pass over the rows. `covariance` is only an estimate."""

    features: NystromFeatures
    shares: Float[Array, "n k"]

    @classmethod
    def stream(
        cls, features: NystromFeatures, weights: Weights, centered: bool, key: Array
    ) -> "StreamedMoments":
        tasks, p = features.tasks, len(features.cholesky)
        W = weights.dense(tasks.width)
        mass = tasks.total(W)
        shares = divide(W, tasks.spread(mass))
        mean = features.contract(shares) if centered else jnp.zeros((p, 1), W.dtype)
        estimate = _pooled_covariance(*lax.stop_gradient((features, shares.sum(1))), centered, key)
        return cls(mass, mean, estimate[None], features, shares)

    def covariance_times(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        def deviations(K: Array, tasks: Tasks, operands: tuple[Array, Array]) -> Array:
            return tasks.expand(K, operands[0]) - tasks.spread(operands[1])

        operands = self.features.expansion(V), jnp.sum(self.mean * V, 0)
        return self.features.contract(self.shares, deviations, operands)


def _pooled_covariance(features: NystromFeatures, w: Array, centered: bool, key: Array) -> Array:
    p = len(features.cholesky)
    index = sample_rows(w, _SAMPLE * p, key)
    w = w[index] / w[index].sum()
    whitening = features.whiten(jnp.eye(p, dtype=w.dtype)).T

    def moments(rows: Rows, w: Array) -> tuple[Array, Array]:
        F = mm(features.kernel._block(rows, features.centers), whitening)
        return mm(F.T * w[None], F), mm(w, F)

    second, mean = sum_blocks(moments, take(features.rows, index), w, 2 * tile_size())
    # Centring a pooled moment leaves the tasks' differences in it, which is harmless.
    return second - jnp.outer(mean, mean) if centered else second
