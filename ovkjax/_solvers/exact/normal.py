"""The normal matrix M = I + RᵀSR of a ridge problem on features.

S holds each task's second moments, and each term of the kernel has a B = RRᵀ for its own features.
R = Q√b comes from B's eigenpairs, which are never differentiated: the slopes of log det M are
RM⁻¹Rᵀ in S, and R⁻ᵀ(I - M⁻¹)R⁻¹ in B. M is factored by Cholesky. Whitened features are graded in
size, and that keeps the digits of the small ones, which an eigendecomposition of S would lose.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..._base import lapack, loops
from ..._base.devices import require_room
from ..._base.linalg import einsum, epsilon, mm, plus_identity
from ..._base.pytree import static
from ..._kernels.task_matrix import Blocks
from .each import Factors, Matrices, Turns


def strength(second: Float[Array, "p p"], root: Float[Array, " p"]) -> Float[Array, "p p"]:
    """RᵀSR for one task, or for one of B's directions."""
    return root[:, None] * second * root[None]


class Normal(Matrices):
    """With `lifted`, the diagonal is raised by its own rounding, so that a factor always exists."""

    second: Float[Array, "#m p p"]
    basis: Blocks  # each term's Q
    roots: Float[Array, "p m"]  # √b, for each feature
    lifted: bool = static(default=False)

    def lift(self, z: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """Rz."""
        return self.basis.back(z * self.roots)

    def dual(self, z: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """R⁻ᵀz."""
        return self.basis.back(z / self.roots)

    def lower(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """RᵀV."""
        return self.basis.into(V) * self.roots

    def block(self, j: Any) -> Float[Array, "p p"]:
        """RᵀSR for direction j, where the directions do not mix."""
        return strength(self.second[j if len(self.second) > 1 else 0], self.roots[:, j])

    def whole(self) -> Float[Array, "pm pm"]:
        """RᵀSR, with a row for each pair of a feature and a direction."""
        identity = jnp.eye(self.roots.shape[1], dtype=self.roots.dtype)
        terms = zip(self.basis.parts, self.basis.split(self.roots), strict=True)
        R = [basis.into(identity) * roots[:1] for basis, roots in terms]

        def between(left: Array, S: Float[Array, "#m a b"], right: Array) -> Array:
            mixing = left[:, :, None] * right[:, None]
            if len(S) == 1:
                return jnp.kron(S[0], mixing.sum(0))
            return einsum("uab,ust->asbt", S, mixing).reshape(S.shape[1] * len(S), -1)

        def strip(left: Array, rows: Array) -> Array:
            return jnp.hstack(list(map(partial(between, left), self.basis.split(rows, 2), R)))

        return jnp.vstack(list(map(strip, R, self.basis.split(self.second, 1))))

    def matrix(self, strength: Float[Array, "e e"]) -> Float[Array, "e e"]:
        """M, from a block or the whole."""
        matrix = plus_identity(strength)
        if not self.lifted:
            return matrix
        diagonal = jnp.diagonal(matrix)
        unit = lax.rsqrt(diagonal)
        size = jnp.max(unit * mm(jnp.abs(matrix), unit)) + 4 * len(matrix) ** 0.5
        return matrix + jnp.diag(2 * epsilon(matrix) * size * diagonal)

    def at(self, own: Array) -> Array:
        return self.matrix(self.block(own))


def factored(second: Array, outputs: Blocks, alike: bool) -> "Apart | Coupled":
    """M, for these B. `alike` says that each is a multiple of the identity, by construction."""
    spectra, basis = outputs.eigh(jnp.ones(len(outputs.parts[0].values), second.dtype))
    # A singular B has slopes too. Raising b to where it still has no effect makes R invertible.
    variances = outputs.split(jnp.diagonal(second, axis1=1, axis2=2).max(0))
    sizes = jnp.stack([part.sum() for part in variances])[:, None]
    spectra = jnp.maximum(spectra, epsilon(second) ** 2 / jnp.where(sizes > 0, sizes, 1))
    roots = jnp.broadcast_to(basis.spread(jnp.sqrt(spectra)), (second.shape[1], spectra.shape[1]))
    if outputs.is_diagonal or len(second) == len(spectra) == 1:
        return Apart(second, basis, roots, alike=alike and len(second) == 1)
    return Coupled.of(Normal(second, basis, roots))


def _inverse(strength: Array, U: Array) -> tuple[Array, Array]:
    """M⁻¹, and the diagonal of I - M⁻¹ = M⁻¹RᵀSR, each entry by the form that does not cancel."""
    inverse = lapack.solve_factored(U, jnp.eye(len(U), dtype=U.dtype))
    weak = jnp.diagonal(strength) < 1
    return inverse, jnp.where(weak, jnp.sum(inverse * strength, 1), 1 - jnp.diagonal(inverse))


class Apart(Normal):
    """A block of M for each of B's directions. They are factored in turn, and none is kept."""

    alike: bool = static(default=False)  # whether one block serves for all

    @property
    def count(self) -> int:
        return 1 if self.alike else self.roots.shape[1]

    def _each(self, function: Callable[..., Array], *items: Array) -> Array:
        return Factors.of(self, jnp.arange(self.count), Turns()).map(function, *items)

    def solve(self, z: Array) -> Array:
        columns = z.T.reshape(self.count, -1, len(z))
        solved = self._each(lambda U, _, Z: lapack.solve_factored(U, Z.T).T, columns)
        return solved.reshape(z.T.shape).T

    def log_determinant(self) -> Array:
        each = self._each(lambda U, _: lapack.log_determinant(U))
        return self.roots.shape[1] // self.count * each.sum()

    def slopes(self) -> tuple[Float[Array, "#m p p"], list[Array]]:
        """The log-determinant's, in `second` and in the values of each B."""

        def add(total: Array, j: Array) -> tuple[Array, Array]:
            inverse, fitted = _inverse(self.block(j), lapack.factor(self.at(j)))
            root = self.roots[:, j]
            return total.at[j % len(total)].add(strength(inverse, root)), fitted / root**2

        m = self.roots.shape[1]
        of_second, of_b = loops.scan(add, jnp.zeros_like(self.second), jnp.arange(self.count))
        terms = zip(self.basis.parts, self.basis.split(of_b, 1), strict=True)
        of_outputs = [Q.compose(jnp.broadcast_to(own.sum(1), (m,))).values for Q, own in terms]
        return of_second * (m // self.count), of_outputs


class Coupled(Normal):
    """All of M in one factor."""

    strength: Any = None
    upper: Any = None

    @classmethod
    def of(cls, plain: Normal) -> "Coupled":
        remedy = "Use fewer centers, or a diagonal output kernel, which keeps the tasks apart."
        shape = (plain.roots.size,) * 2
        require_room("The system of centers by tasks", shape, plain.roots.dtype, 5, remedy)
        whole = plain.whole()
        return cls(**vars(plain), strength=whole, upper=lapack.factor(plain.matrix(whole)))

    @property
    def R(self) -> Float[Array, "p m m"]:
        p, m = self.roots.shape
        units = jnp.broadcast_to(jnp.eye(m, dtype=self.roots.dtype)[:, None], (m, p, m))
        return lax.map(self.lift, units).transpose(1, 2, 0)

    def solve(self, z: Array) -> Array:
        return lapack.solve_factored(self.upper, z.ravel()).reshape(z.shape)

    def log_determinant(self) -> Array:
        return lapack.log_determinant(self.upper)

    def slopes(self) -> tuple[Float[Array, "#m p p"], list[Array]]:
        """As in `Apart`."""
        (p, m), R = self.roots.shape, self.R
        inverse, fitted = _inverse(self.strength, self.upper)
        inverse = inverse.reshape(p, m, p, m)
        of_second = einsum("ati,aibj,btj->tab", R, inverse, R)
        if len(self.second) == 1:
            of_second = of_second.sum(0, keepdims=True)
        own = jnp.diagonal(inverse, axis1=0, axis2=2).transpose(2, 0, 1)
        own = jnp.where(jnp.eye(m, dtype=bool)[None], fitted.reshape(p, m, 1), -own)
        own = own / self.roots[:, :, None] / self.roots[:, None]
        of_outputs = []
        for basis, rows in zip(self.basis.parts, self.basis.split(own), strict=True):
            slope, Q = rows.sum(0), basis.vectors
            of_outputs.append(jnp.diagonal(slope) if Q is None else mm(Q, mm(slope, Q.T)))
        return of_second, of_outputs
