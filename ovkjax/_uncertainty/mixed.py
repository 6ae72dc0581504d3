"""Variances under a matrix λ, from those of the combinations of outputs whose noise is white."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import einsum, mm
from .._base.tiles import map_batched, tile_size
from .._data.layouts import Shared
from .._ridge.noise import Whitening
from .query import Positions, Query, Support, Variances


class MixedVariances(Variances):
    """The outputs are Uf, for the f that `white` describes. One output's variance needs the
    covariances of all of f's at that point."""

    white: Variances
    mixing: Float[Array, "m m"]
    unmixing: Float[Array, "m m"]

    def _of_white(self, support: Support) -> Support:
        return support._replace(kernel=Whitening(self.mixing, self.unmixing).kernel(support.kernel))

    def between(self, support: Support, query: Query) -> Array:
        support, U, m = self._of_white(support), self.mixing, len(self.mixing)
        if query.whole:
            return einsum("si,aibj,tj->asbt", U, self.white.between(support, query), U)

        def at(x: Float[Array, " d"]) -> Float[Array, " m"]:
            c = self.white.between(support, Query(x[None], Shared(m), whole=True))[0, :, 0]
            return jnp.sum(mm(U, c) * U, 1)

        batch = max(tile_size() // m, 1)
        return query.layout.gather(map_batched(at, query.X, batch))

    def at_positions(self, support: Support, X: Array, at: Positions) -> Array:
        cross = tuple(mm(self.unmixing, part) for part in at.cross)
        at = at._replace(cross=cross, weights=mm(self.mixing.T, at.weights))
        return self.white.at_positions(self._of_white(support), X, at)

    def margin(self, support: Support, query: Query) -> Array:
        each = self.white.margin(self._of_white(support), Query(query.X, Shared(len(self.mixing))))
        return query.layout.gather(mm(each, self.mixing.T**2))

    def resized(self, rows: int, width: int) -> Variances:
        return self._replace(white=self.white.resized(rows, width))

    def rounding(self) -> Array | float:
        return self.white.rounding()
