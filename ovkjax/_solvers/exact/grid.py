"""The inverse of I + K₁ ⊗ … ⊗ Kᵣ ⊗ B on a whole grid, from the eigenvectors of each factor.

It is the Kronecker method with more factors (Saatçi, 2011, "Scalable inference for structured
Gaussian process models"). For one product it is exact. A sum of products is taken as its diagonal
in one basis, and a long even axis as its circulant, which is good enough to precondition.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.autodiff import known_value
from ..._base.linalg import divide, mm
from ..._base.pytree import Node, static
from ..._base.tiles import map_blocks, strip_height
from ..._data.grid import Cells
from ..._gram.gridded import Reach, along, along_each
from ..._gram.operators import Gram
from ..._gram.toeplitz import Fourier, Toeplitz
from ..._kernels.task_matrix import Basis, TaskMatrix
from ..system import DualSystem, Factor, Inverse
from .inverse import ExactInverse, block_solver


def outer(vectors: Sequence[Array]) -> Array:
    return reduce(lambda a, b: a[..., None] * b.reshape(*a.ndim * [1], -1), vectors)


def _on_grid(gram: Gram) -> list[Gram]:
    """A term of a few features is left out. It costs conjugate gradients as many steps."""
    return [term for term in gram.summands() if term.structure.grid]


class GridSpectrum(Factor):
    """
    Attributes:
        vectors: each side's eigenvectors, or its Fourier transform.
        sides: the eigenvalues of each side, of the first product.
        values: each term's eigenvalues, as a tensor.
    """

    cells: Cells
    vectors: tuple[Any, ...]
    sides: tuple[Array, ...]
    values: tuple[Array, ...]

    @classmethod
    def of(cls, gram: Gram, exact: bool = True) -> "GridSpectrum":
        matrices = [term.parts()[0] for term in _on_grid(gram)]
        products = [product for K in matrices for product in K.products]
        bases = (_diagonalized(side, exact) for side in zip(*products, strict=True))
        vectors, by_side = zip(*bases, strict=True)
        by_product = list(zip(*by_side, strict=True))
        tensors = iter(map(outer, by_product))
        values = tuple(reduce(jnp.add, [next(tensors) for _ in K.products]) for K in matrices)
        return cls(matrices[0].cells, vectors, by_product[0], values)

    def _order(self) -> list[int]:
        """The Fourier transform comes last, so that the other products are real."""
        return sorted(range(len(self.vectors)), key=lambda g: isinstance(self.vectors[g], Fourier))

    def into(self, T: Array) -> Array:
        for side in self._order():
            U = self.vectors[side]
            T = along(T, side, U.into if isinstance(U, Fourier) else partial(mm, U.T))
        return T

    def back(self, T: Array) -> Array:
        for side in reversed(self._order()):
            U = self.vectors[side]
            T = along(T, side, U.back if isinstance(U, Fourier) else partial(mm, U))
        return T

    def whole(self, system: DualSystem, scale: Float[Array, " m"]) -> "WholeInverse":
        """If every cell had an entry of each task, with this weight over its shift."""
        outputs = [term.parts()[1] for term in _on_grid(system.gram)]
        spectra, basis = _together(outputs, [v.mean() for v in self.values], jnp.sqrt(scale))
        growth = reduce(jnp.add, map(outer, zip(self.values, spectra, strict=True)))
        inverse = WholeInverse(self, spectra[0], basis, 1 / (1 + growth))
        if not system.intercept.fitted or any(isinstance(U, Fourier) for U in self.vectors):
            return inverse
        shared = system.intercept.couples
        tasks = basis.into(jnp.sqrt(scale / scale.sum())) if shared else jnp.ones_like(scale)
        constant = outer([*(U.sum(0) / math.sqrt(len(U)) for U in self.vectors), tasks])
        inverse = inverse._replace(shared=shared)
        precision = inverse.pooled(constant**2 * inverse.gains)
        update = constant * inverse.gains / jnp.sqrt(precision)
        return inverse._replace(update=update, precision=precision)

    def inverse(self, system: DualSystem) -> Inverse:
        scale = system.weights.rows[0] * system.task_scale
        return GridInverse(self.whole(system, scale), scale)


def _diagonalized(factors: Sequence[Any], exact: bool) -> tuple[Any, list[Array]]:
    """One basis for the factors of a side, and the diagonal of each in it."""
    lattices = [factor for factor in factors if isinstance(factor, Toeplitz)]
    if lattices and not exact:
        none = jnp.zeros_like(lattices[0].spectrum[:, 0])
        spectra = [K.spectrum[:, 0] if isinstance(K, Toeplitz) else none for K in factors]
        return lattices[0].fourier, [jnp.maximum(spectrum, 0) for spectrum in spectra]
    matrices = [factor.dense() for factor in factors]
    if len(matrices) == 1:
        values, U = lapack.psd_eigh(matrices[0])
        return U, [values]
    U = lapack.eigh(reduce(jnp.add, (divide(K, jnp.trace(K)) for K in matrices)))[1]
    return U, [jnp.maximum(jnp.sum(U * mm(K, U), 0), 0) for K in matrices]


def _together(outputs: list[TaskMatrix], sizes: list[Array], d: Array) -> tuple[list[Array], Basis]:
    """The same for the terms' matrices dBd, each counted by the size of its kernel."""
    if len(outputs) == 1 or all(B.is_diagonal for B in outputs):
        spectra, bases = zip(*(B.eigh(d) for B in outputs), strict=True)
        return list(spectra), bases[0]
    matrices = [B.scaled(d).dense() for B in outputs]
    Q = lapack.eigh(reduce(jnp.add, map(jnp.multiply, sizes, matrices)))[1]
    return [jnp.maximum(jnp.sum(Q * mm(B, Q), 0), 0) for B in matrices], Basis(Q)


class WholeInverse(Node):
    """H on tensors of all the cells. An intercept takes RRᵀ from it, for the `update` R. That is
    one direction if it is `shared`, and otherwise one in each column of the eigenbasis."""

    spectrum: GridSpectrum
    b: Float[Array, " m"]
    basis: Basis
    gains: Array
    update: Array | None = None
    precision: Array | None = None
    shared: bool = static(default=False)

    def pooled(self, T: Array) -> Array:
        return jnp.sum(T, None if self.shared else tuple(range(T.ndim - 1)), keepdims=True)

    def __call__(self, T: Array) -> Array:
        rotated = self.spectrum.into(self.basis.into(T))
        z = self.gains * rotated
        if self.update is not None:
            z -= self.update * self.pooled(self.update * rotated)
        return self.basis.back(self.spectrum.back(z))


class GridInverse(ExactInverse):
    """For one product, where each cell has one row, and each task's entries have this `scale`."""

    whole: WholeInverse
    scale: Float[Array, " m"]

    @property
    def _cells(self) -> Cells:
        return self.whole.spectrum.cells

    def __call__(self, r: Array) -> Array:
        return self._cells.gather(self.whole(self._cells.scatter(r)))

    def log_determinant(self) -> Array:
        total = jnp.sum(jnp.log1p(outer([self.whole.spectrum.values[0], self.whole.b])))
        precision = self.whole.precision
        return total if precision is None else total + jnp.sum(jnp.log(precision))

    def _update(self) -> Float[Array, "n m"]:
        """R on the rows, in B's eigenbasis."""
        return self._cells.gather(self.whole.spectrum.back(self.whole.update))  # type: ignore[arg-type]

    def _blocks(self) -> tuple[Float[Array, "n m"], Float[Array, "n m"] | None]:
        """Each row's block of H: its eigenvalues in B's eigenbasis, less a shared RRᵀ."""
        whole = self.whole
        squares = [partial(mm, U * U) for U in whole.spectrum.vectors]
        h = self._cells.gather(along_each(whole.gains, squares))
        if whole.update is None:
            return h, None
        R = self._update()
        return (h, whole.basis.back(R)) if whole.shared else (h - R * R, None)

    def diagonal(self) -> Array:
        (h, R), Q = self._blocks(), self.whole.basis.vectors
        diagonal = h if Q is None else mm(h, Q.T**2)
        return diagonal if R is None else diagonal - R * R

    def row_solver(self, used: Bool[Array, "n m"]) -> Callable[[Array], Array]:
        (h, R), basis = self._blocks(), self.whole.basis
        if R is None:
            return lambda z: basis.back(basis.into(z) * divide(1, h))
        blocks = jax.vmap(lambda row: basis.compose(row).dense())(h)
        return block_solver(blocks - R[:, :, None] * R[:, None], used)

    def trace_with(self, gram: Gram) -> Array:
        (K, B), whole, spectrum = gram.parts(), self.whole, self.whole.spectrum
        d, gains = jnp.sqrt(self.scale), whole.gains.reshape(-1, len(whole.b))
        rotated = B.scaled(d).values
        if (Q := whole.basis.vectors) is not None:
            rotated = jnp.sum(Q * mm(rotated, Q), 0)
        total = jnp.sum(mm(spectrum.values[0].ravel(), gains) * rotated)

        by_cell = mm(gains, whole.b)
        for side, (factor, U) in enumerate(zip(K.products[0], spectrum.vectors, strict=True)):
            others = [jnp.ones_like(s) if g == side else s for g, s in enumerate(spectrum.sides)]
            pulls = jnp.moveaxis(by_cell.reshape(self._cells.shape) * outer(others), side, 0)
            total += jnp.sum(mm(U * pulls.reshape(len(U), -1).sum(1)[None], U.T) * factor.dense())
        if K.holds is not None:
            fixed = lax.stop_gradient(K), spectrum.vectors, by_cell
            total += known_value(_row_by_row, (K.X, *fixed), jnp.zeros_like(total))

        if whole.update is None:
            return total
        R = self._update()
        if whole.shared:
            x = whole.basis.back(R) * d[None]
            return total - jnp.sum(x * gram.matvec(x))
        return total - jnp.sum(R * K.matmul(R) * rotated[None])


def _row_by_row(inputs: tuple[Array, Any, tuple[Array, ...], Array]) -> Float[Array, ""]:
    """A function with the trace's derivative in each row of X, which may leave the grid."""
    X, K, vectors, by_cell = inputs

    def block(rows: tuple[Array, Array]) -> Array:
        moved = K.reach(K.products[0], rows[0]).factors
        places = jnp.unravel_index(rows[1], K.cells.shape)
        factors = (mm(k, U) * U[i] for k, U, i in zip(moved, vectors, places, strict=True))
        return Reach(tuple(factors)).times(by_cell[:, None])

    index = K.cells.gather(jnp.arange(len(X), dtype=jnp.int32).reshape(*K.cells.shape, 1))[:, 0]
    return 2 * jnp.sum(map_blocks(block, (X, index), strip_height(sum(K.cells.shape))))
