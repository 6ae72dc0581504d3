"""B as numbers, which is all that operators and solvers see of an output kernel."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._base import lapack
from .._base.devices import require_room
from .._base.linalg import mm
from .._base.pytree import Node, static
from .._base.segments import tile_lookup


def require_square(m: int, dtype: Any, copies: int = 5) -> None:
    """Refuse more tasks than a matrix between them has room for. Five copies factor it."""
    remedy = "So many tasks can only be independent: OutputKernel.identity or .from_diagonal."
    require_room("The matrix between the tasks", (m, m), dtype, copies, remedy)


class TaskMatrix(Node):
    """B as numbers: the matrix, or only its diagonal if the rest is zero by construction."""

    values: Float[Array, " m"] | Float[Array, "m m"]
    is_identity: bool = static(default=False)

    @property
    def is_diagonal(self) -> bool:
        return self.values.ndim == 1

    def diagonal(self) -> Float[Array, " m"]:
        return self.values if self.is_diagonal else jnp.diagonal(self.values)

    def dense(self) -> Float[Array, "m m"]:
        require_square(len(self.values), self.values.dtype, 2)
        return jnp.diag(self.values) if self.is_diagonal else self.values

    def bound(self) -> Float[Array, ""]:
        """At least the greatest eigenvalue."""
        return jnp.max(self.values if self.is_diagonal else jnp.abs(self.values).sum(1))

    def apply(self, C: Float[Array, "n m"]) -> Float[Array, "n m"]:
        if self.is_identity:
            return C
        return C * self.values[None] if self.is_diagonal else mm(C, self.values)

    def between(self, s: Int[Array, " a"], t: Int[Array, " b"]) -> Float[Array, "a b"]:
        if self.is_diagonal:
            return jnp.where(s[:, None] == t[None], tile_lookup(self.values, s)[:, None], 0)
        return tile_lookup(tile_lookup(self.values.T, t).T, s)

    def scaled(self, scale: Float[Array, " m"]) -> "TaskMatrix":
        """diag(scale)·B·diag(scale)."""
        if self.is_diagonal:
            return TaskMatrix(self.values * scale**2)
        return TaskMatrix(scale[:, None] * self.values * scale[None])

    def eigh(self, scale: Float[Array, " m"]) -> tuple[Float[Array, " m"], "Basis"]:
        """The eigenvalues and eigenvectors of `scaled(scale)`."""
        values = self.scaled(scale).values
        if self.is_diagonal:
            return values, Basis(None)
        values, vectors = lapack.psd_eigh(values)
        return values, Basis(vectors)

    def corrected(self, Z: Float[Array, "p m"], V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """Z, made to satisfy ZB = V wherever B can be inverted."""
        b, basis = lax.stop_gradient(self).eigh(jnp.ones_like(V[0]))
        kept = b > 1e-4 * jnp.max(b)
        gains = jnp.where(kept, 1 / jnp.where(kept, b, 1), 0)
        return Z + lax.stop_gradient(basis.back(basis.into(V - self.apply(Z)) * gains[None]))


class Basis(Node):
    """An orthonormal basis of the outputs. None stands for the identity."""

    vectors: Float[Array, "m m"] | None

    def into(self, C: Float[Array, "*n m"]) -> Float[Array, "*n m"]:
        return C if self.vectors is None else mm(C, self.vectors)

    def back(self, C: Float[Array, "*n m"]) -> Float[Array, "*n m"]:
        return C if self.vectors is None else mm(C, self.vectors.T)

    def compose(self, values: Float[Array, " m"]) -> TaskMatrix:
        """The matrix with these eigenvectors and eigenvalues."""
        return TaskMatrix(
            values if self.vectors is None else self.back(self.vectors * values[None])
        )


class Blocks(Node):
    """A matrix for each block of rows: the B of each term of a sum, on that term's features."""

    parts: tuple[Any, ...]  # each a TaskMatrix, or each a Basis
    sizes: tuple[int, ...] = static()

    @property
    def is_diagonal(self) -> bool:
        return all(B.is_diagonal for B in self.parts)

    def split(self, V: Array, axis: int = 0) -> list[Array]:
        return jnp.split(V, list(accumulate(self.sizes[:-1])), axis)

    def spread(self, values: Sequence[Array] | Float[Array, "terms m"]) -> Float[Array, "#p m"]:
        """Each block's row of values, made to broadcast against all the rows."""
        if len(values) == 1:
            return values[0][None]
        pairs = zip(values, self.sizes, strict=True)
        return jnp.vstack([jnp.broadcast_to(row, (size, len(row))) for row, size in pairs])

    def _each(self, function: Callable[..., Array], *arrays: Array) -> Float[Array, "p m"]:
        return jnp.vstack(list(map(function, self.parts, *map(self.split, arrays))))

    def scaled(self, scale: Float[Array, " m"]) -> "Blocks":
        return Blocks(tuple(B.scaled(scale) for B in self.parts), self.sizes)

    def apply(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        return self._each(TaskMatrix.apply, V)

    def corrected(self, Z: Float[Array, "p m"], V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        return self._each(TaskMatrix.corrected, Z, V)

    def into(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        return self._each(Basis.into, V)

    def back(self, V: Float[Array, "p m"]) -> Float[Array, "p m"]:
        return self._each(Basis.back, V)

    def eigh(self, scale: Float[Array, " m"]) -> tuple[Float[Array, "terms m"], "Blocks"]:
        values, bases = zip(*(B.eigh(scale) for B in self.parts), strict=True)
        return jnp.stack(values), Blocks(bases, self.sizes)
