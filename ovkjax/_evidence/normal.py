"""The normal matrix M = I + RᵀAR of a ridge problem on features, its log-determinant, and the
slopes of that in A and in B = RRᵀ.

A holds each task's second moments, and each term of the kernel has a B for its own features.
R = Q√b comes from B's eigenpairs, which are never differentiated: the slopes are RM⁻¹Rᵀ in A, and
R⁻ᵀ(I - M⁻¹)R⁻¹ in B. M is factored by Cholesky. Whitened features are graded in size, and that
keeps the digits of the small ones, which an eigendecomposition of A would lose.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import lapack, loops
from .._base.devices import require_room
from .._base.linalg import einsum, epsilon, mm, symmetrize
from .._base.pytree import Node, static
from .._kernels.task_matrix import TaskMatrix


class Normal(Node):
    second: Float[Array, "#m p p"]
    vectors: tuple[Float[Array, "m m"] | None, ...]  # each term's Q, unless its B is diagonal
    roots: Float[Array, "p m"]  # √b, for each feature
    spans: tuple[tuple[int, int], ...] = static()  # each term's features

    def _rotate(self, V: Array, back: bool) -> Array:
        parts = zip(self.spans, self.vectors, strict=True)
        return jnp.vstack(
            [V[a:b] if Q is None else mm(V[a:b], Q.T if back else Q) for (a, b), Q in parts]
        )

    def lift(self, z: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """Rz."""
        return self._rotate(z * self.roots, True)

    def dual(self, z: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """R⁻ᵀz."""
        return self._rotate(z / self.roots, True)

    def lower(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """RᵀV."""
        return self._rotate(V, False) * self.roots

    def solve(self, z: Float[Array, "p m"]) -> Float[Array, "p m"]:
        raise NotImplementedError

    def log_determinant(self) -> Float[Array, ""]:
        raise NotImplementedError

    def slopes(self) -> tuple[Float[Array, "#m p p"], list[Array]]:
        """The log-determinant's, in `second` and in the values of each B."""
        raise NotImplementedError


def normal_matrix(
    second: Array, outputs: tuple[TaskMatrix, ...], widths: tuple[int, ...], alike: bool
) -> Normal:
    """`alike` says that each B is a multiple of the identity, by construction."""
    spans = tuple(pairwise(accumulate(widths, initial=0)))
    variances = jnp.diagonal(second, axis1=1, axis2=2).max(0)
    vectors, roots = [], []
    for B, (start, end) in zip(outputs, spans, strict=True):
        b, Q = (B.values, None) if B.is_diagonal else lapack.psd_eigh(symmetrize(B.values))
        # A singular B has slopes too. Raising b to where it still has no effect makes R invertible.
        size = variances[start:end].sum()
        b = jnp.maximum(b, epsilon(b) ** 2 / jnp.where(size > 0, size, 1))
        vectors.append(Q)
        roots.append(jnp.tile(jnp.sqrt(b)[None], (end - start, 1)))
    fields = second, tuple(vectors), jnp.vstack(roots), spans
    if all(B.is_diagonal for B in outputs) or len(second) == len(outputs) == 1:
        return Apart(*fields, alike and len(second) == 1)
    return Coupled.of(Normal(*fields))


def _factor(strength: Array) -> Array:
    return lapack.cholesky(strength + jnp.eye(len(strength), dtype=strength.dtype))


def _log_determinant(L: Array) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(L)))


def _inverse(strength: Array, L: Array) -> tuple[Array, Array]:
    """M⁻¹, and the diagonal of I - M⁻¹ = M⁻¹RᵀAR, each entry by the form that does not cancel."""
    inverse = lapack.cho_solve(L, jnp.eye(len(L), dtype=L.dtype))
    weak = jnp.diagonal(strength) < 1
    return inverse, jnp.where(weak, jnp.sum(inverse * strength, 1), 1 - jnp.diagonal(inverse))


class Apart(Normal):
    """A block of M for each of B's directions. They are factored in turn, and none is kept."""

    alike: bool = static()  # whether one block serves for all

    def strength(self, j: Any) -> Array:
        root = self.roots[:, j]
        return root[:, None] * self.second[j if len(self.second) > 1 else 0] * root[None]

    def _each(self, function: Callable[[Any], Array]) -> Array:
        m = self.roots.shape[1]
        return jnp.stack([function(0)] * m) if self.alike else lax.map(function, jnp.arange(m))

    def solve(self, z: Array) -> Array:
        if self.alike:
            return lapack.cho_solve(_factor(self.strength(0)), z)
        return self._each(lambda j: lapack.cho_solve(_factor(self.strength(j)), z[:, j])).T

    def log_determinant(self) -> Array:
        return self._each(lambda j: _log_determinant(_factor(self.strength(j)))).sum()

    def slopes(self) -> tuple[Array, list[Array]]:
        def add(total: Array, j: Array) -> tuple[Array, Array]:
            strength, root = self.strength(j), self.roots[:, j]
            inverse, fitted = _inverse(strength, _factor(strength))
            slope = root[:, None] * inverse * root[None]
            return total.at[j % len(total)].add(slope), fitted / root**2

        m = self.roots.shape[1]
        blocks = jnp.arange(1 if self.alike else m)
        of_second, of_b = loops.scan(add, jnp.zeros_like(self.second), blocks)
        of_outputs = []
        for (start, end), Q in zip(self.spans, self.vectors, strict=True):
            slope = jnp.broadcast_to(of_b[:, start:end].sum(1), (m,))
            of_outputs.append(slope if Q is None else mm(Q * slope[None], Q.T))
        return of_second * (m // len(blocks)), of_outputs


class Coupled(Normal):
    """All of M, with a row for each pair of a feature and a direction."""

    R: Float[Array, "p m m"]
    strength: Float[Array, "pm pm"]
    cholesky: Float[Array, "pm pm"]

    @classmethod
    def of(cls, plain: Normal) -> "Coupled":
        (p, m), dtype = plain.roots.shape, plain.roots.dtype
        remedy = "Use fewer centers, or a diagonal output kernel, which keeps the tasks apart."
        require_room("The system of centers by tasks", (p * m, p * m), dtype, 5, remedy)
        units = jnp.broadcast_to(jnp.eye(m, dtype=dtype)[:, None], (m, p, m))
        R = lax.map(plain.lift, units).transpose(1, 2, 0)
        second = jnp.broadcast_to(plain.second, (m, p, p))
        strength = einsum("ati,tab,btj->aibj", R, second, R).reshape(p * m, p * m)
        fields = plain.second, plain.vectors, plain.roots, plain.spans
        return cls(*fields, R, strength, _factor(strength))

    def solve(self, z: Array) -> Array:
        return lapack.cho_solve(self.cholesky, z.ravel()).reshape(z.shape)

    def log_determinant(self) -> Array:
        return _log_determinant(self.cholesky)

    def slopes(self) -> tuple[Array, list[Array]]:
        p, m = self.roots.shape
        inverse, fitted = _inverse(self.strength, self.cholesky)
        inverse = inverse.reshape(p, m, p, m)
        of_second = einsum("ati,aibj,btj->tab", self.R, inverse, self.R)
        own = jnp.diagonal(inverse, axis1=0, axis2=2).transpose(2, 0, 1)
        own = jnp.where(jnp.eye(m, dtype=bool)[None], fitted.reshape(p, m, 1), -own)
        own = own / self.roots[:, :, None] / self.roots[:, None]
        of_outputs = []
        for (start, end), Q in zip(self.spans, self.vectors, strict=True):
            slope = own[start:end].sum(0)
            of_outputs.append(jnp.diagonal(slope) if Q is None else mm(Q, mm(slope, Q.T)))
        return of_second if len(self.second) > 1 else of_second.sum(0, keepdims=True), of_outputs
