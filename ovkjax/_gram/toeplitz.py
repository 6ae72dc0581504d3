"""A stationary kernel on evenly spaced axes, whose matrix depends only on the lags.

It is a corner of a circulant matrix with twice each side, and a product with that is two FFTs. The
result is exact, whether or not the circulant is definite (Dietrich and Newsam, 1997). Lags are
whole multiples of the step, so they stay exact where a long axis has outgrown float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Complex, Float
from scipy.fft import next_fast_len

from .._base.linalg import divide, epsilon, mm
from .._base.pytree import Node, static
from .._base.tiles import map_blocks, strip_height
from .._data.cartesian import rows_of
from .matrix import KernelMatrix

# The most axes that one of XLA's transforms takes.
_AT_ONCE = 3


class Fourier(Node):
    """The transform of values on a lattice of this `shape`, with zeros up to the `padded` one."""

    shape: tuple[int, ...] = static()
    padded: tuple[int, ...] = static()

    @classmethod
    def between(cls, shape: Sequence[int], other: Sequence[int]) -> "Fourier":
        """With room for every lag between two lattices."""
        sides = (next_fast_len(a + b - 1, real=True) for a, b in zip(shape, other, strict=True))
        return cls(tuple(shape), tuple(sides))

    def into(self, V: Float[Array, "n c"]) -> Complex[Array, "f c"]:
        last, before = self.padded[-_AT_ONCE:], self.padded[:-_AT_ONCE]
        T = jnp.fft.rfftn(V.T.reshape(-1, *self.shape), last, range(-len(last), 0))
        for axis, side in enumerate(before, 1):
            T = jnp.fft.fft(T, side, axis)
        return T.reshape(len(T), -1).T

    def back(self, V: Complex[Array, "f c"]) -> Float[Array, "n c"]:
        last, before = self.padded[-_AT_ONCE:], self.padded[:-_AT_ONCE]
        T = V.T.reshape(V.shape[1], *self.padded[:-1], -1)
        for axis, _ in enumerate(before, 1):
            T = jnp.fft.ifft(T, axis=axis)
        T = jnp.fft.irfftn(T, last, range(-len(last), 0))
        return T[:, *map(slice, self.shape)].reshape(len(T), -1).T


class Toeplitz(KernelMatrix):
    """`spectrum` is the circulant's."""

    shape: tuple[int, ...] = static(default=())
    start: Any = None
    step: Any = None
    spectrum: Any = None

    @classmethod
    def of(cls, K: KernelMatrix, shape: tuple[int, ...], start: Array, step: Array) -> "Toeplitz":
        lattice = cls(K.kernel, K.rows, shape=shape, start=start, step=step)
        zero = jnp.zeros_like(step)
        return lattice._replace(spectrum=lattice._circulant(shape, zero, zero).real)

    @property
    def fourier(self) -> Fourier:
        return Fourier.between(self.shape, self.shape)

    def _at(self, counts: Sequence[Array], offset: Float[Array, " a"]) -> Float[Array, " lags"]:
        """The kernel at each combination of so many steps, beyond the offset."""
        lags = rows_of([(offset[a] + c * self.step[a])[:, None] for a, c in enumerate(counts)])
        embed = self.kernel._embed
        return self.kernel._block(embed(jnp.zeros_like(lags[:1])), embed(lags))[0]

    def _circulant(self, other: tuple[int, ...], place: Array, offset: Array) -> Array:
        """The spectrum towards another lattice, which starts at this place and offset."""
        padded, counts = Fourier.between(self.shape, other).padded, []
        for a, side in enumerate(padded):
            ahead = jnp.arange(side, dtype=jnp.int32)
            wrapped = jnp.where(2 * ahead < side + other[a] - self.shape[a], ahead, ahead - side)
            counts.append(wrapped.astype(place.dtype) + place[a])
        return Fourier(padded, padded).into(self._at(counts, offset)[:, None])

    def _nearest(self, point: Float[Array, " a"]) -> tuple[Array, Array]:
        """The place on the lattice, and the point's offset from it."""
        place = jnp.round(divide(point - self.start, self.step))
        return place, point - (self.start + place * self.step)

    def matmul(self, V: Array) -> Array:
        return self.fourier.back(self.spectrum * self.fourier.into(V))

    def between(self, X: Array) -> Array:
        def row(point: Array) -> Array:
            place, offset = self._nearest(point)
            own = (jnp.arange(side, dtype=X.dtype) for side in self.shape)
            return self._at([place[a] - places for a, places in enumerate(own)], offset)

        return jax.vmap(row)(X)

    def towards(self, X: Array, V: Array, grid: Any = None) -> Array:
        return map_blocks(lambda X: mm(self.between(X), V), X, strip_height(math.prod(self.shape)))

    def shifted(self, start: Array, shape: tuple[int, ...], V: Array) -> Float[Array, "p c"]:
        """`towards` another lattice of the same step."""
        place, offset = self._nearest(start)
        rounding = 2 * epsilon(V) * jnp.maximum(jnp.abs(start), jnp.abs(self.start))
        spectrum = self._circulant(shape, place, jnp.where(jnp.abs(offset) > rounding, offset, 0))
        fourier = Fourier.between(self.shape, shape)
        return fourier._replace(shape=shape).back(spectrum * fourier.into(V))
