"""The Gram operator of any kernel that is not separable: stored, or a tile at a time."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base.linalg import mm
from .._base.sharding import WHOLE, Shards
from .._base.tiles import fill_rows, map_blocks, strip_height, sum_blocks, tile_size
from .._data.layouts import Layout
from .._kernels.blocks import BlockKernel
from .operators import Gram, Structure

# Reading this many stored numbers takes about as long as computing one.
_READS = 4


class BlockGram(Gram):
    kernel: BlockKernel
    X: Float[Array, "n d"]
    split: Shards = WHOLE
    values: Float[Array, "e e"] | None = None

    @classmethod
    def build(
        cls, layout: Layout, kernel: BlockKernel, X: Array, memory: int, shards: Shards
    ) -> "BlockGram":
        """Over a mesh nothing is stored: each device computes the tiles of its own rows."""
        gram, size = cls(layout, kernel, X, shards), len(X) * layout.width
        fits = shards.count == 1 and size**2 * X.dtype.itemsize <= memory
        if not fits or layout.width**2 > _READS * gram._numbers:
            return gram
        if layout.width < layout.count:
            return gram._replace(values=gram.submatrix(None, jnp.arange(size)))
        blocks = fill_rows(lambda a: kernel._blocks(a, X), X, strip_height(size * layout.count))
        return gram._replace(values=blocks.reshape(size, size))

    @property
    def structure(self) -> Structure:
        return Structure(stored=self.values is not None)

    @property
    def shards(self) -> Shards:
        return self.split

    @property
    def _numbers(self) -> int:
        return self.kernel._numbers(self.layout.count)

    def matvec(self, C: Array) -> Array:
        if self.values is None:
            values = self.split.map(lambda s, X: s[0].cross(X, s[1]), (self, C), self.X)
            return self.layout.gather(values)
        return mm(self.values, C.ravel()).reshape(C.shape)

    def diagonal(self) -> Array:
        height = strip_height(self.layout.count**2)
        return self.layout.gather(map_blocks(self.kernel._diagonal, self.X, height))

    def coordinates(self) -> Array:
        return (self.X - self.X[:1]).astype(jnp.float32)

    def submatrix(self, i: Int[Array, " a"] | None, j: Int[Array, " b"]) -> Float[Array, "a b"]:
        if self.values is not None:
            return self.values[:, j] if i is None else self.values[i][:, j]
        n, m, shared = len(self.X), self.layout.count, self.layout.width == self.layout.count
        rows, tasks = self.layout.locate(j)
        # With more entries than rows, many share a block, which is then computed once.
        whole = shared and len(j) > n
        height = strip_height(n * m * m if whole else len(j) * self._numbers)

        def columns(a: Array) -> Float[Array, "a m b"]:
            if whole:
                return self.kernel._blocks(a, self.X).reshape(len(a), m, n * m)[:, :, j]
            return self.kernel._columns(a, self.X[rows], tasks)

        def entries(block: tuple[Array, Array]) -> Float[Array, "a b"]:
            return jnp.take_along_axis(columns(block[0]), block[1][:, None, None], 1)[:, 0]

        if shared and (i is None or len(i) > n):
            values = map_blocks(columns, self.X, height).reshape(n * m, len(j))
            return values if i is None else values[i]
        at, of = self.layout.locate(jnp.arange(n) if i is None else i)
        return map_blocks(entries, (self.X[at], of), height)

    def cross(self, X: Array, C: Array) -> Array:
        return self.over_tiles(self.kernel._apply, X, C)

    def over_tiles(self, term: Callable[[Array, Array, Array], Array], X: Array, C: Array) -> Array:
        """`term(X, training inputs, C)`, for a sum over the training rows that is linear in C."""
        size, C = max(tile_size() // math.isqrt(4 * self._numbers), 1), self.layout.scatter(C)

        def strip(a: Array) -> Array:
            return sum_blocks(lambda b, c: term(a, b, c), self.X, C, size)

        return map_blocks(strip, X, size)
