"""The part of a correlated noise that the system's diagonal does not hold.

With nΛ = D + R, for a diagonal D and a semidefinite R, row i's covariance gains R/wᵢ. That is one
more term of G. It goes by a row's index and never by its inputs, so no prediction sees it.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .._base import lapack
from .._base.linalg import divide, mm, plus_identity
from .._base.sharding import Shards
from .._base.tiles import map_blocks, strip_height
from .operators import Gram, Structure


class NoisyGram(Gram):
    """G + diag(1/w) ⊗ R, on rows that all tasks share. A row of weight zero gains nothing."""

    kernel: Gram
    spreads: Float[Array, " n"]  # 1/w
    rest: Float[Array, "m m"]

    @classmethod
    def of(cls, gram: Gram, weights: Float[Array, " n"], rest: Array | None) -> Gram:
        return gram if rest is None else cls(gram.layout, gram, divide(1, weights), rest)

    @property
    def structure(self) -> Structure:
        inner = self.kernel.structure
        return Structure(stored=inner.stored or inner.features > 0, terms=inner.terms)

    @property
    def shards(self) -> Shards:
        return self.kernel.shards

    @property
    def noiseless(self) -> Gram:
        return self.kernel

    def matvec(self, C: Array) -> Array:
        return self.kernel.matvec(C) + self.spreads[:, None] * mm(C, self.rest)

    def diagonal(self) -> Array:
        return self.kernel.diagonal() + jnp.outer(self.spreads, jnp.diagonal(self.rest))

    def coordinates(self) -> Array:
        return self.kernel.coordinates()

    def submatrix(self, i: Array | None, j: Array) -> Array:
        entries = jnp.arange(len(self.spreads) * self.layout.count) if i is None else i
        (rows, tasks), (at, of) = self.layout.locate(entries), self.layout.locate(j)
        noise = self.spreads[at][None] * self.rest[:, of]
        return self.kernel.submatrix(i, j) + jnp.where(rows[:, None] == at[None], noise[tasks], 0)

    def without_correlation(
        self, scale: Float[Array, " m"], seen: Bool[Array, "n m"], Z: Float[Array, "n m *c"]
    ) -> Float[Array, "n m *c"]:
        """S⁻¹Z, where S is the noise of each row's entries that are seen, in the units of D. Its
        inverse is `scale`."""
        rest = jnp.sqrt(jnp.outer(scale, scale)) * self.rest

        def row(seen: Array, z: Array) -> Array:
            block = plus_identity(jnp.where(jnp.outer(seen, seen), rest, 0))
            return lapack.solve_factored(lapack.factor(block), z)

        height = strip_height(rest.size + Z[0].size)
        return map_blocks(lambda rows: jax.vmap(row)(*rows), (seen, Z), height)
