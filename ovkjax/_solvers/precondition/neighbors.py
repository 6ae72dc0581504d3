"""A preconditioner for kernels that are short beside the data, where no low rank will do.

The rows are cut into compact blocks, and each block is regressed on its nearest rows in earlier
blocks. What the regressions leave is nearly white, so they make a sparse U with UᵀU ≈ M⁻¹. This is
Vecchia's approximation (1988, "Estimation and model identification for continuous spatial
processes"), taken by blocks so that its work is dense.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..._base import batches, devices, lapack, loops
from ..._base.linalg import einsum, mm
from ..._base.tiles import map_batched, strip_height, sum_blocks
from ..._kernels.task_matrix import Basis
from ..limits import BLOCK
from ..system import DualSystem, Inverse
from .woodbury import Woodbury

# The log-determinant of either preconditioner is above M's, by about how much it misses. Neighbours
# leave worse outliers than a low rank does, so they must win by this much for each entry.
_MARGIN = 0.2


class Neighbors(Inverse):
    """Columns are taken apart, in B's eigenbasis if the outputs are complete.

    Attributes:
        members: each block's neighbours and then its own rows. n stands for no row.
        U: what whitens each block's own rows.
        lower: the inverse of U's part on those rows.
    """

    members: Int[Array, "blocks s"]
    U: Float[Array, "blocks k b s"]
    lower: Float[Array, "blocks k b b"]
    basis: Basis

    @classmethod
    def of(cls, system: DualSystem, low: Woodbury, count: int) -> "Neighbors":
        gram, (n, k) = system.gram, system.root.shape
        members, size = _members(gram.coordinates(), jnp.any(system.root > 0, 1), count)
        turned = gram.structure.kronecker and system.weights.entries is None and len(low.b) == k

        def matrices(index: Array) -> Float[Array, "k s s"]:
            present, index = index < n, jnp.minimum(index, n - 1)
            if turned:
                d = jnp.where(present, jnp.sqrt(system.weights.rows[index]), 0)
                K = d[:, None] * gram.parts()[0].submatrix(index, index) * d[None]
                return low.b[:, None, None] * K[None]
            d = jnp.where(present[None], system.root[index].T, 0)
            entries = k * index[None] + jnp.arange(k, dtype=index.dtype)[:, None]
            return d[:, :, None] * lax.map(lambda e: gram.submatrix(e, e), entries) * d[:, None]

        def whiten(matrix: Array) -> tuple[Array, Array]:
            identity = jnp.eye(len(matrix), dtype=matrix.dtype)
            L = lapack.factor(matrix + identity).T
            return lapack.solve_upper(L, identity[:, -size:]).T, L[-size:, -size:]

        together = _blocks_at_once(8 * k * members.shape[1] ** 2)
        U, lower = map_batched(lambda index: jax.vmap(whiten)(matrices(index)), members, together)
        return cls(members, U, lower, low.basis if turned else Basis(None))

    def __call__(self, r: Array) -> Array:
        R = jnp.pad(self.basis.into(r), [(0, 1), (0, 0)])
        white = einsum("gkbs,gsk->gkb", self.U, R[self.members])
        return self.basis.back(self._summed(einsum("gkbs,gkb->gsk", self.U, white), R)[:-1])

    def _summed(self, parts: Float[Array, "blocks s k"], like: Array) -> Array:
        """A block's members are distinct. So a GPU, which takes many blocks at once, spreads each
        over rows of its own and sums those, and always adds in one order."""
        together = _blocks_at_once(like.size)

        def add(total: Array, block: tuple[Array, Array]) -> Array:
            return total.at[block[0]].add(block[1])

        def spread(index: Array, parts: Array) -> Array:
            return jax.vmap(lambda i, part: jnp.zeros_like(like).at[i].set(part))(index, parts).sum(
                0
            )

        if together > 1:
            return sum_blocks(spread, self.members, parts, together)
        return loops.fold(add, jnp.zeros_like(like), (self.members, parts))

    def log_determinant(self) -> Float[Array, ""]:
        """Of the matrix P that this inverts."""
        return 2 * jnp.sum(jnp.log(jnp.diagonal(self.lower, axis1=2, axis2=3)))

    def root(self, white: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """A linear map R with RRᵀ = P. Where P is near the identity, so is R."""
        size = self.U.shape[2]

        def substitute(X: Array, block: tuple[Array, Array, Array]) -> Array:
            index, U, lower = block
            known, own = einsum("kbs,sk->bk", U[:, :, :-size], X[index[:-size]]), index[-size:]
            return X.at[own].add(einsum("kab,bk->ak", lower, X[own] - known) - X[own])

        X = jnp.pad(self.basis.into(white), [(0, 1), (0, 0)])
        return self.basis.back(loops.fold(substitute, X, (self.members, self.U, self.lower))[:-1])


def _members(points: Float[Array, "n d"], live: Array, count: int) -> tuple[Array, int]:
    """Each block's `count` neighbours and own rows, and how many the latter are."""
    n, levels = len(points), max(int(np.ceil(np.log2(len(points) / BLOCK))), 0)
    size = -(-n // 2**levels)
    # What is absent lies at the centre, and is never a neighbour.
    points = jnp.where(
        live[:, None], points - points.mean(0, keepdims=True, where=live[:, None]), 0
    )
    points = jnp.pad(points, [(0, (size << levels) - n), (0, 0)])
    order = jnp.arange(len(points), dtype=jnp.int32)
    for level in range(levels):  # halve each part across its widest input
        order = order.reshape(2**level, -1)
        part = points[order]
        along = jnp.take_along_axis(part, jnp.argmax(part.var(1), 1)[:, None, None], 2)[:, :, 0]
        order = lax.sort((along, order), num_keys=1, is_stable=True)[1]
    # Far blocks come first, so that the later ones have neighbours on every side.
    blocks = order.reshape((2,) * levels + (size,)).transpose(*range(levels)[::-1], levels)
    blocks, live = blocks.reshape(-1, size), jnp.pad(live, (0, len(points) - n))

    turn = jnp.argsort(blocks.ravel()) // size  # each row's block

    def nearest(item: tuple[Array, Array]) -> Array:
        block, own = item
        offsets, real = points - points[block[0]][None], live[block]
        squares = jnp.sum(offsets**2, 1)
        across = mm(offsets[block], offsets.T)
        apart = jnp.where(real, squares[block], jnp.inf)[:, None] - 2 * across
        closeness = jnp.where(live & (turn < own), -(apart.min(0) + squares), -jnp.inf)
        top, index = lax.top_k(closeness.astype(jnp.float32), min(count, len(points)))
        return jnp.concatenate([jnp.where(jnp.isfinite(top), index, n), jnp.where(real, block, n)])

    items = blocks, jnp.arange(len(blocks), dtype=turn.dtype)
    return map_batched(nearest, items, _blocks_at_once(points.size + size * len(points))), size


def _blocks_at_once(numbers: int) -> int:
    """If each holds so many. A CPU keeps one in its cache, and a GPU needs many to be busy."""
    return strip_height(numbers) if devices.current().most_batched else 1


class Better(Inverse):
    """Whichever of the two suits this kernel and λ."""

    low: Woodbury
    near: Neighbors
    local: Bool[Array, ""]

    def __call__(self, r: Array) -> Array:
        return lax.cond(self.local, lambda: self.near(r), lambda: self.low(r))


def wanted(low: Woodbury) -> Bool[Array, ""]:
    """Whether the low rank leaves so much that neighbours could win."""
    return jnp.mean(jnp.log1p(low.b * low.factor.left)) > _MARGIN


def better(system: DualSystem, low: Woodbury, count: int) -> Better:
    def build() -> Neighbors:
        return Neighbors.of(system, low, count)

    def nothing() -> Neighbors:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(build))

    built = ~batches.least(~wanted(low))
    counts = system.layout.total((system.root > 0).astype(system.root.dtype))
    near = lax.cond(built, build, nothing)
    unlifted = low._replace(factor=low.factor._replace(rest=low.factor.left))
    gain = unlifted.log_determinant(counts) - near.log_determinant()
    return Better(low, near, built & (gain > _MARGIN * counts.sum()))
