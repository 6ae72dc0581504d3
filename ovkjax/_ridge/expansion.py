"""The three ways in which a fitted function, without its intercept, is expanded.

On the rows it is Σᵢ K(x, xᵢ)cᵢ. At a small λ, or with a nearly singular B, that sum cancels. So a
fit in feature space keeps V = ΦᵀCB as it was solved for, and one on Nyström's centers keeps CB. The
coefficients then serve only where the weights do not tell enough.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base.linalg import magnitude, mm, sqrt, symmetrize
from .._base.pytree import Node, static, take
from .._base.tiles import map_blocks, tile_size
from .._data.grid import Grid
from .._data.layouts import Layout, layout_of
from .._gram.build import build
from .._gram.operators import Gram
from .._kernels.operator import Kernel
from .._kernels.task_matrix import require_square

Function = Callable[[Float[Array, "p d"], Layout], Float[Array, "p k"]]


class Expansion(Node):
    """On the training rows. The methods that speak of K and B are for one separable term."""

    kernel: Kernel
    X: Float[Array, "n d"]
    task: Int[Array, " n"] | None
    coef: Float[Array, "n *m"]
    m: int = static()
    weights: Any = None
    grid: Grid | None = None

    # Whether X holds the training rows.
    on_rows = True

    @property
    def gram(self) -> Gram:
        return build(self.kernel, self.X, layout_of(self.task, self.m), grid=self.grid)

    @property
    def entries(self) -> Float[Array, "n k"]:
        return self.coef.reshape(len(self.X), -1)

    def terms(self) -> tuple["Expansion", ...]:
        """One for each of the kernel's terms. It takes a batch too."""
        return tuple(self._replace(kernel=term) for term in self.kernel.terms)

    def function(self) -> Function:
        """From inputs, and the entries that are wanted there, to their values."""
        each = [term._function() for term in self.terms()]
        return lambda X, layout: reduce(jnp.add, (function(X, layout) for function in each))

    def on_grid(self, X: Array, layout: Layout, grid: Grid) -> Float[Array, "p k"]:
        """`function()` at inputs that lie on a grid, all at once where a term has its form."""

        def of_term(term: Expansion) -> Array:
            gram: Any = term.gram
            if gram.structure.grid is not None:
                return layout.gather(gram.cross(X, term.entries, grid))
            function = term._function()
            return map_blocks(lambda rows: function(*rows), (X, layout), tile_size())

        return reduce(jnp.add, map(of_term, self.terms()))

    def _function(self) -> Function:
        gram = self.gram

        def values(X: Array, layout: Layout) -> Array:
            if layout.task is None:
                return gram.cross(X, self.entries)
            return gram.cross_at(X, layout.task, self.entries)

        return values

    def uncoupled(self) -> Callable[[Array], Float[Array, "p m"]]:
        """X ↦ k(X, training inputs)C, which is the function before B is applied."""
        K, C = self.gram.parts()[0], self._before_coupling()
        return lambda X: K.towards(X, C)

    def _before_coupling(self) -> Float[Array, "n m"]:
        return self.gram.layout.scatter(self.entries)

    def _coupled(self) -> Float[Array, "n m"]:
        """CB."""
        return self.gram.parts()[1].apply(self._before_coupling())

    def _features(self, X: Array) -> Float[Array, "a p"]:
        k = self.gram.parts()[0].kernel
        return k._features(k._embed(X))

    def _on_features(self) -> Float[Array, "p m"]:
        """V."""
        gram = self.gram
        return gram.parts()[1].apply(gram.layout.contract(self._features(self.X), self.entries))

    def linear_weights(self) -> Float[Array, "d m"]:
        """W with f(x) = x·W. The features are XA for some A, and W = AV."""

        def of_term(term: Expansion) -> Array:
            V = term._on_features()
            pullback = jax.vjp(term._features, jnp.zeros((self.m, self.X.shape[1]), V.dtype))[1]
            return pullback(V.T)[0].T

        return reduce(jnp.add, map(of_term, self.terms()))

    def task_products(self) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
        """VVᵀ = B CᵀKC B over a unit squared, and that unit."""
        require_square(self.m, self.X.dtype)
        weights = self._coupled()
        unit = magnitude(weights)
        weights /= unit
        return symmetrize(mm(weights.T, self._metric(weights))), unit

    def _metric(self, weights: Array) -> Array:
        return self.gram.parts()[0].matmul(weights)

    def norm(self) -> Float[Array, ""]:
        unit = magnitude(self.coef)
        return unit * sqrt(reduce(jnp.add, (term._squared_norm(unit) for term in self.terms())))

    def _squared_norm(self, unit: Array) -> Array:
        C = self.entries / unit
        return jnp.sum(C * self.gram.matvec(C))


class OnFeatures(Expansion):
    """`weights` is V, with the terms' features one below the other."""

    def terms(self) -> tuple[Expansion, ...]:
        if len(self.kernel.terms) == 1:
            return (self,)
        first = (0,) * (self.X.ndim - 2)  # of a batch, whose members all have the same widths
        kernel, X = take((self.kernel, self.X), first) if first else (self.kernel, self.X)
        ends = list(accumulate(term._width(X) for term in kernel.terms))
        pairs = zip(self.kernel.terms, jnp.split(self.weights, ends[:-1], -2), strict=True)
        return tuple(self._replace(kernel=term, weights=V) for term, V in pairs)

    def _function(self) -> Function:
        return lambda X, layout: layout.expand(self._features(X), self.weights)

    def uncoupled(self) -> Callable[[Array], Array]:
        Z = self._contracted(jnp.ones((), self.weights.dtype))
        return lambda X: mm(self._features(X), Z)

    def _contracted(self, unit: Array) -> Float[Array, "p m"]:
        """ΦᵀC over the unit. It cancels at small λ, so it is corrected from V."""
        gram = self.gram
        Z = gram.features().contract(self.entries / unit)
        return gram.parts()[1].corrected(Z, self.weights / unit)

    def _coupled(self) -> Array:
        return self.weights

    _on_features = _coupled

    def _metric(self, weights: Array) -> Array:
        return weights

    def _squared_norm(self, unit: Array) -> Array:
        # ‖f‖² = max over Z of 2⟨V, Z⟩ - ⟨Z, ZB⟩, and the maximiser is ΦᵀC.
        Z = self._contracted(unit)
        return jnp.sum(Z * (2 * self.weights / unit - self.gram.parts()[1].apply(Z)))


class OnCenters(Expansion):
    """`weights` is CB. In a sum, both have an axis of terms before that of the centers."""

    on_rows = False

    def terms(self) -> tuple[Expansion, ...]:
        if len(self.kernel.terms) == 1:
            return (self,)
        C, V = self.coef, self.weights
        return tuple(
            self._replace(kernel=term, coef=C[..., i, :, :], weights=V[..., i, :, :])
            for i, term in enumerate(self.kernel.terms)
        )

    def _function(self) -> Function:
        K = self.gram.parts()[0]
        return lambda X, layout: layout.gather(K.towards(X, self.weights))

    def _before_coupling(self) -> Array:
        return self.gram.parts()[1].corrected(self.entries, self.weights)

    def _coupled(self) -> Array:
        return self.weights

    def _on_features(self) -> Array:
        return mm(self._features(self.X).T, self.weights)
