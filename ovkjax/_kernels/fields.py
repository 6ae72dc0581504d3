"""Kernels whose functions are vector fields with no curl, or with no divergence."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base.linalg import mm
from .blocks import BlockKernel
from .distance import contiguous_columns
from .jet import Jet, Vectors
from .operator import Kernel
from .scalar import ScalarKernel, check_scalar_kernel

# Up to this many inputs a tile for each of the d² entries is no dearer than the O(d) form, and
# its products are matrix products, which many right-hand sides share.
_FEW_INPUTS = 3


class Field(BlockKernel):
    """A linear function of the Hessian of a stationary scalar kernel."""

    input: ScalarKernel

    def _check_structure(self) -> None:
        check_scalar_kernel(self.input, "input")
        self.input._check_hessian()

    def _anchored(self, d: int) -> np.ndarray:
        return self.input._anchored(d)

    def _scaled(self, scale: Any) -> Kernel:
        return type(self)(scale * self.input)

    def _num_tasks(self, num_inputs: int) -> int:
        return num_inputs

    def _numbers(self, m: int) -> int:
        return 2 * m

    def _entry(self, jet: Jet, s: int, t: int) -> Float[Array, "a b"]:
        raise NotImplementedError

    def _times(self, jet: Jet, c: Float[Array, "d #a #b"]) -> Vectors:
        """K·c for each pair."""
        raise NotImplementedError

    def _jet(self, a: Array, b: Array) -> Jet:
        return self.input._jet(a.T[:, :, None] - contiguous_columns(b)[:, None, :])

    def _entries(self, a: Array, b: Array) -> list[list[Float[Array, "a b"]]]:
        jet, d = self._jet(a, b), a.shape[1]
        upper = {(s, t): self._entry(jet, s, t) for s in range(d) for t in range(s, d)}
        return [[upper[min(s, t), max(s, t)] for t in range(d)] for s in range(d)]

    def _blocks(self, a: Array, b: Array) -> Array:
        if a.shape[1] <= _FEW_INPUTS:
            return jnp.stack([jnp.stack(row, 2) for row in self._entries(a, b)], 1)
        jet, basis = self._jet(a, b), jnp.eye(a.shape[1], dtype=a.dtype)
        return jax.vmap(lambda e: self._times(jet, e[:, None, None]))(basis).transpose(2, 1, 3, 0)

    def _apply(self, a: Array, b: Array, C: Array) -> Array:
        if a.shape[1] <= _FEW_INPUTS:
            return jnp.stack([reduce(jnp.add, map(mm, row, C.T)) for row in self._entries(a, b)], 1)
        return self._times(self._jet(a, b), C.T[:, None]).sum(2).T

    def _columns(self, a: Array, b: Array, t: Array) -> Array:
        if a.shape[1] <= _FEW_INPUTS:
            return super()._columns(a, b, t)
        picks = jax.nn.one_hot(t, a.shape[1], dtype=a.dtype).T[:, None]
        return self._times(self._jet(a, b), picks).transpose(1, 0, 2)

    def _diagonal(self, a: Array) -> Array:
        return jnp.broadcast_to(super()._diagonal(jnp.zeros_like(a[:1])), a.shape)


class CurlFree(Field):
    """K(x, z) = -∇∇ᵀk(x - z). Every function it fits is a gradient: see `Model.potential`.

    The field has as many outputs as inputs, along the same axes. A product costs n²d. The
    kernel's size is that of k over the lengthscale squared, and the best λ scales with it.

    Args:
        input: k, stationary and twice differentiable: `RBF`, `Matern` with nu of 1.5 or 2.5,
            `RationalQuadratic`, `Periodic`, or their sums, products and multiples.

    Example:
        >>> X = np.random.default_rng(0).uniform(-1, 1, (40, 2))
        >>> model = ovk.fit(ovk.CurlFree(ovk.RBF(2.0)), ovk.dataset(X, X[:, ::-1]), lam=1e-8)
        >>> print(np.round(model.predict([[0.2, 0.5]]), 2))
        [[0.5 0.2]]
    """

    def _entry(self, jet: Jet, s: int, t: int) -> Array:
        return -jet.entry(s, t)

    def _times(self, jet: Jet, c: Array) -> Array:
        return -jet.times(c)

    def _potential(self, a: Array, b: Array, C: Float[Array, "b d"]) -> Float[Array, " a"]:
        """The function of a whose gradient is `_apply`."""
        return -jnp.sum(self._jet(a, b).gradient * C.T[:, None], (0, 2))


class DivFree(Field):
    """K(x, z) = (∇∇ᵀ - ΔI)k(x - z). Every function it fits has zero divergence.

    `a * CurlFree(k1) + b * DivFree(k2)` is a Helmholtz kernel, whose weights `tune` learns and
    whose two parts are `Model.terms`.

    Args:
        input: k, as for `CurlFree`. There must be at least two inputs.

    Example:
        >>> X = np.random.default_rng(0).uniform(-1, 1, (40, 2))
        >>> vortex = ovk.dataset(X, np.c_[-X[:, 1], X[:, 0]])
        >>> model = ovk.fit(ovk.DivFree(ovk.RBF(2.0)), vortex, lam=1e-8)
        >>> print(np.round(model.predict([[0.2, 0.5]]), 2))
        [[-0.5  0.2]]
    """

    def _num_tasks(self, num_inputs: int) -> int:
        if num_inputs < 2:
            raise ValueError(
                "DivFree needs at least two inputs: on a line only a constant has no divergence."
            )
        return num_inputs

    def _entry(self, jet: Jet, s: int, t: int) -> Array:
        if s != t:
            return jet.entry(s, t)
        return -reduce(jnp.add, (jet.entry(r, r) for r in range(len(jet.diagonal)) if r != s))

    def _times(self, jet: Jet, c: Array) -> Array:
        # Component s is Σ (Hₛᵣcᵣ - Hᵣᵣcₛ) over r ≠ s. Adding r = s and taking it away again would
        # drown the rest when one lengthscale is far shorter than the others.
        parts = (u * _others(v * c) for u, v in jet.outer)
        return reduce(jnp.add, parts, -_others(jet.curvatures()) * c)


def _others(x: Vectors) -> Vectors:
    """For each component, the sum of all the rest, in O(d) and with no subtraction."""

    def before(reverse: bool) -> Array:
        return jax.lax.scan(
            lambda total, one: (total + one, total), jnp.zeros_like(x[0]), x, reverse=reverse
        )[1]

    return before(False) + before(True)
