"""The Gram operator of any kernel that is not separable: stored, or a tile at a time."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from .._base.devices import tile_size
from .._base.linalg import mm
from .._base.pytree import static
from .._base.sharding import map_rows
from .._base.tiles import map_blocks, sum_blocks
from .._data.layouts import Tasks
from .._kernels.blocks import BlockKernel
from .operators import Gram

# Reading this many stored numbers takes about as long as computing one.
_READS = 4


class BlockGram(Gram):
    kernel: BlockKernel
    X: Float[Array, "n d"]
    mesh: Mesh | None = static(default=None)
    values: Float[Array, "e e"] | None = None

    @classmethod
    def build(
        cls, tasks: Tasks, kernel: BlockKernel, X: Array, memory: int, mesh: Mesh | None
    ) -> "BlockGram":
        """Over a mesh nothing is stored: each device computes the tiles of its own rows."""
        gram, size = cls(tasks, kernel, X, mesh), len(X) * tasks.width
        fits = mesh is None and size**2 * X.dtype.itemsize <= memory
        if not fits or tasks.width**2 > _READS * gram._numbers:
            return gram
        if tasks.ids is not None:
            return gram._replace(values=gram.submatrix(None, jnp.arange(size)))
        blocks = map_blocks(lambda a: kernel._blocks(a, X), X, _height(size * tasks.count))
        return gram._replace(values=blocks.reshape(size, size))

    @property
    def _numbers(self) -> int:
        return self.kernel._numbers(self.tasks.count)

    def matvec(self, C: Array) -> Array:
        if self.values is None:
            values = map_rows(lambda s, X: s[0].cross(X, s[1]), (self, C), self.X, self.mesh)
            return self.tasks.gather(values)
        return mm(self.values, C.ravel()).reshape(C.shape)

    def diagonal(self) -> Array:
        height = _height(self.tasks.count**2)
        return self.tasks.gather(map_blocks(self.kernel._diagonal, self.X, height))

    def submatrix(self, i: Int[Array, " a"] | None, j: Int[Array, " b"]) -> Float[Array, "a b"]:
        if self.values is not None:
            return self.values[:, j] if i is None else self.values[i][:, j]
        n, m, shared = len(self.X), self.tasks.count, self.tasks.ids is None
        rows, tasks = self.tasks.locate(j)
        # With more entries than rows, many share a block, which is then computed once.
        whole = shared and len(j) > n
        height = _height(n * m * m if whole else len(j) * self._numbers)

        def columns(a: Array) -> Float[Array, "a m b"]:
            if whole:
                return self.kernel._blocks(a, self.X).reshape(len(a), m, n * m)[:, :, j]
            return self.kernel._columns(a, self.X[rows], tasks)

        def entries(block: tuple[Array, Array]) -> Float[Array, "a b"]:
            return jnp.take_along_axis(columns(block[0]), block[1][:, None, None], 1)[:, 0]

        if shared and (i is None or len(i) > n):
            values = map_blocks(columns, self.X, height).reshape(n * m, len(j))
            return values if i is None else values[i]
        at, of = self.tasks.locate(jnp.arange(n) if i is None else i)
        return map_blocks(entries, (self.X[at], of), height)

    def cross(self, X: Array, C: Array) -> Array:
        return self.over_tiles(self.kernel._apply, X, C)

    def over_tiles(self, term: Callable[[Array, Array, Array], Array], X: Array, C: Array) -> Array:
        """`term(X, training inputs, C)`, for a sum over the training rows that is linear in C."""
        size, C = max(tile_size() // math.isqrt(4 * self._numbers), 1), self.tasks.scatter(C)

        def strip(a: Array) -> Array:
            return sum_blocks(lambda b, c: term(a, b, c), self.X, C, size)

        return map_blocks(strip, X, size)


def _height(numbers: int) -> int:
    """How many rows to take at once, if each takes this many numbers."""
    return max(4 * tile_size() ** 2 // numbers, 1)
