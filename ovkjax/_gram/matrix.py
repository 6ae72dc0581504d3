"""The n × n matrix of a scalar kernel: stored, tiled, or held as features."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from .._base.devices import tile_size
from .._base.linalg import mm
from .._base.pytree import Node, static, take
from .._base.sharding import gather_rows, keep_rows, map_rows
from .._base.tiles import length, map_blocks, sum_blocks
from .._kernels.scalar import Rows, ScalarKernel


class KernelMatrix(Node):
    kernel: ScalarKernel
    rows: Rows
    mesh: Mesh | None = static(default=None)
    values: Float[Array, "n n"] | None = None
    shards: Float[Array, "devices a n"] | None = None

    @property
    def size(self) -> int:
        return length(self.rows)

    @property
    def features(self) -> Float[Array, "n p"] | None:
        """Φ with K = ΦΦᵀ, if it is narrower than K."""
        features = self.kernel._features(self.rows)
        return features if features is not None and features.shape[1] < self.size else None

    def stored_within(self, memory: int, itemsize: int) -> "KernelMatrix":
        """Store the matrix, if each device's share of it fits."""
        devices = 1 if self.mesh is None else self.mesh.size
        if self.size**2 * itemsize > memory * devices or self.features is not None:
            return self
        if self.mesh is None:
            return self._replace(values=self.dense())
        return self._replace(shards=keep_rows(KernelMatrix._strips, self, self.rows, self.mesh))

    def _strips(self, rows: Rows) -> Float[Array, "a n"]:
        height = max(4 * tile_size() ** 2 // self.size, 64)
        return map_blocks(lambda a: self.kernel._block(a, self.rows), rows, height)

    def dense(self) -> Float[Array, "n n"]:
        return self._strips(self.rows) if self.values is None else self.values

    def diagonal(self) -> Float[Array, " n"]:
        return self.kernel._diagonal(self.rows)

    def submatrix(self, i: Int[Array, " a"] | None, j: Int[Array, " b"]) -> Float[Array, "a b"]:
        """The columns j, at the rows i or at all."""
        if self.values is not None:
            columns = self.values[j].T
            return columns if i is None else columns[i]
        return self.kernel._block(
            self.rows if i is None else take(self.rows, i), take(self.rows, j)
        )

    def matmul(self, V: Float[Array, "n k"]) -> Float[Array, "n k"]:
        if self.values is not None:
            return mm(self.values, V)
        if self.shards is not None:
            assert self.mesh is not None
            return gather_rows(lambda V, K: mm(K, V), V, self.shards, self.mesh)[: self.size]
        return map_rows(lambda s, rows: s[0].cross(rows, s[1]), (self, V), self.rows, self.mesh)

    def cross(self, rows: Rows, V: Float[Array, "n k"]) -> Float[Array, "a k"]:
        """k(rows, training rows) V, a tile at a time."""
        if (features := self.features) is not None:
            new: Any = self.kernel._features(rows)
            return mm(new, mm(features.T, V))
        size = tile_size()

        def strip(a: Rows) -> Array:
            return sum_blocks(lambda b, v: mm(self.kernel._block(a, b), v), self.rows, V, size)

        return map_blocks(strip, rows, size)


class DiagonalMatrix(Node):
    """A kernel matrix in its own eigenbasis."""

    values: Float[Array, " n"]
    features = None

    @property
    def size(self) -> int:
        return len(self.values)

    def diagonal(self) -> Float[Array, " n"]:
        return self.values

    def dense(self) -> Float[Array, "n n"]:
        return jnp.diag(self.values)

    def matmul(self, V: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.values[:, None] * V
