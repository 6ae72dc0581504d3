"""The n × n matrix of a scalar kernel: stored, tiled, or held as features."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base import devices
from .._base.linalg import kernel_product, mm
from .._base.pytree import Node, take
from .._base.sharding import WHOLE, Shards
from .._base.tiles import (
    aligned,
    fill_rows,
    length,
    map_blocks,
    pad_rows,
    strip_height,
    sum_blocks,
    tile_size,
)
from .._kernels.custom import Precomputed
from .._kernels.scalar import Rows, ScalarKernel
from .products import symmetric_product, tile_product


class Gridded(NamedTuple):
    """What the policy knows of a matrix on a grid.

    Attributes:
        sides: the orders of the factors.
        padded: the cells, with those that an FFT adds.
        products: how many Kronecker products it is the sum of.
        work: the multiplications in a product with one column.
    """

    sides: tuple[int, ...]
    padded: int
    products: int
    work: int

    @property
    def cells(self) -> int:
        return math.prod(self.sides)

    @property
    def transformed(self) -> bool:
        """Whether the longest side goes by FFT."""
        return self.padded > self.cells


class KernelMatrix(Node):
    """`values` may be padded: to be aligned, and to give several devices equal shares."""

    kernel: ScalarKernel
    rows: Rows
    shards: Shards = WHOLE
    values: Float[Array, "n n"] | None = None

    @property
    def size(self) -> int:
        return length(self.rows)

    @property
    def features(self) -> Float[Array, "n p"] | None:
        """Φ with K = ΦΦᵀ, if it is narrower than K."""
        features = self.kernel._features(self.rows)
        return features if features is not None and features.shape[1] < self.size else None

    @property
    def gridded(self) -> Gridded | None:
        return None

    def factors(self) -> Sequence["KernelMatrix"]:
        """Those of its Kronecker product, which may be only itself."""
        return (self,)

    def stored_within(self, memory: int, itemsize: int) -> "KernelMatrix":
        """Store the matrix, if each device's share of it fits."""
        rows = pad_rows(self.rows, aligned(self.size))
        if length(rows) ** 2 * itemsize > memory * self.shards.count or self.features is not None:
            return self
        return self._replace(values=self.shards.keep(_strips, (self.kernel, rows), rows))

    def dense(self) -> Float[Array, "n n"]:
        if self.values is None:
            return _strips((self.kernel, self.rows), self.rows)
        return self.values[: self.size, : self.size]

    def diagonal(self) -> Float[Array, " n"]:
        return self.kernel._diagonal(self.rows)

    def submatrix(self, i: Int[Array, " a"] | None, j: Int[Array, " b"]) -> Float[Array, "a b"]:
        """The columns j, at the rows i or at all."""
        if self.values is not None and self.shards.count == 1:
            columns = self.values[j, : self.size].T
            return columns if i is None else columns[i]
        if i is not None:
            return self.kernel._block(take(self.rows, i), take(self.rows, j))
        shared = self.kernel, take(self.rows, j)
        return self.shards.map(lambda s, rows: s[0]._block(rows, s[1]), shared, self.rows)

    def matmul(self, V: Float[Array, "n k"]) -> Float[Array, "n k"]:
        if self.values is not None:
            V = pad_rows(V, self.values.shape[1], "constant")
            return self.shards.keep(lambda V, K: kernel_product(K, V), V, self.values)[: self.size]
        alone = self.shards.count == 1 and self.features is None
        halved = devices.current().symmetric and self.size > 2 * tile_size()
        if alone and halved and not _is_table(self.kernel):
            return symmetric_product(self.kernel._block, self.rows, V)
        return self.shards.map(lambda s, rows: s[0].cross(rows, s[1]), (self, V), self.rows)

    def between(self, X: Float[Array, "a d"]) -> Float[Array, "a n"]:
        """k(X, training rows)."""
        return self.kernel._block(self.kernel._embed(X), self.rows)

    def towards(self, X: Array, V: Float[Array, "n k"], grid: Any = None) -> Float[Array, "a k"]:
        """`cross` at new inputs, which may lie on a grid."""
        return self.cross(self.kernel._embed(X), V)

    def cross(self, rows: Rows, V: Float[Array, "n k"]) -> Float[Array, "a k"]:
        """k(rows, training rows) V, a tile at a time."""
        if (features := self.features) is not None:
            new: Any = self.kernel._features(rows)
            return mm(new, mm(features.T, V))

        def strip(a: Rows) -> Array:
            return sum_blocks(partial(tile_product, self.kernel, a), self.rows, V, tile_size())

        return map_blocks(strip, rows, tile_size())


def _strips(columns: tuple[ScalarKernel, Rows], rows: Rows) -> Float[Array, "a n"]:
    kernel, b = columns
    return fill_rows(lambda a: kernel._block(a, b), rows, max(strip_height(length(b)), 64))


def _is_table(kernel: ScalarKernel) -> bool:
    """Whether both halves of K are parameters, each entry with a gradient of its own."""
    parts = jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, Precomputed))
    return any(isinstance(part, Precomputed) for part in parts)


class DiagonalMatrix(Node):
    """A kernel matrix in its own eigenbasis."""

    values: Float[Array, " n"]
    features = gridded = None
    shards = WHOLE

    @property
    def size(self) -> int:
        return len(self.values)

    def diagonal(self) -> Float[Array, " n"]:
        return self.values

    def dense(self) -> Float[Array, "n n"]:
        return jnp.diag(self.values)

    def matmul(self, V: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.values[:, None] * V
