"""B as numbers, which is all that operators and solvers see of an output kernel."""

from typing import Any

import jax.numpy as jnp
from jax import Array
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

    def eigh(self, scale: Float[Array, " m"]) -> tuple[Float[Array, " m"], "Basis"]:
        """The eigenvalues and eigenvectors of diag(scale)·B·diag(scale)."""
        if self.is_diagonal:
            return self.values * scale**2, Basis(None)
        values, vectors = lapack.psd_eigh(scale[:, None] * self.values * scale[None])
        return values, Basis(vectors)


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
