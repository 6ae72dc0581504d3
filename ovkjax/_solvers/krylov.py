"""One block Krylov basis of K and Y, which serves every λ and every B when Y is complete.

The span of Y, KY, K²Y and so on does not change when K is shifted or the columns are mixed, so each
system is solved within it, by Galerkin's condition. The basis comes from block Lanczos with full
reorthogonalisation (Golub and Van Loan, 2013, section 10.3).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import batches, lapack, loops
from .._base.devices import require_room
from .._base.linalg import divide, mm
from .._base.pytree import Node
from .cg import Start
from .limits import krylov_block
from .system import DualSystem


class KrylovBasis(Node):
    """Orthonormal rows Q, of which those not reached are zero, and the eigenpairs of Q√wK√wQᵀ."""

    Q: Float[Array, "r n"]
    values: Float[Array, " r"]
    vectors: Float[Array, "r r"]

    @property
    def live(self) -> Float[Array, " r"]:
        return jnp.ones_like(self.values)

    def into(self, R: Float[Array, "n m"]) -> Float[Array, "r m"]:
        return mm(self.vectors.T, mm(self.Q, R))

    def guess(self, system: DualSystem, y: Float[Array, "n m"]) -> Start:
        """The coefficients that solve the system within the basis."""
        root, d = jnp.sqrt(system.weights.rows)[:, None], jnp.sqrt(system.task_scale)
        b, basis = system.gram.parts()[1].eigh(d)
        z = basis.into(self.into(root * system.center(y)) * d[None])
        z = basis.back(z / (self.values[:, None] * b[None] + 1)) * d[None]
        return Start(root * mm(mm(self.vectors, z).T, self.Q).T)


class _BlockLanczos(NamedTuple):
    Q: Array
    H: Array
    block: Array
    pivot: Array  # what the last block takes from this one's Schur complement
    residual: Array  # of the hardest system, in the coordinates of `block`
    size: Array


def lanczos(
    system: DualSystem, y: Float[Array, "n m"], aim: float, limit: int, key: Array
) -> KrylovBasis:
    """Block Lanczos, until the hardest column seems solved to `aim`, or `limit` vectors."""
    system, y = lax.stop_gradient((system, y))
    K, (n, m) = system.gram.parts()[0], y.shape
    width, hardest, w = krylov_block(m), batches.least(system.hardest), system.weights.rows
    limit, root = max(limit // width, 1) * width, jnp.sqrt(w)
    require_room("The Krylov basis", (limit, n), y.dtype, 4 / K.shards.count, "Lower CG's basis.")

    def project(V: Float[Array, "b n"]) -> Array:
        V = V * (w > 0)[None]
        if not system.intercept.fitted:
            return V
        return V - mm(V, root)[:, None] * root[None] / w.sum()

    def orthonormal(V: Float[Array, "b n"], Q: Array) -> Array:
        """For a V projected off Q. Where the space has run out, QR returns rounding errors,
        which a second projection shrinks: those directions are dropped."""
        V = project(lapack.qr(V.T)[0].T)
        V -= mm(mm(V, Q.T), Q)
        values, vectors = lapack.psd_eigh(mm(V, V.T))
        return mm(jnp.where(values > 0.25, divide(1, jnp.sqrt(values)), 0)[:, None] * vectors.T, V)

    def extend(state: _BlockLanczos) -> _BlockLanczos:
        Q, H, block, pivot, residual, size = state
        Q = K.shards.place(lax.dynamic_update_slice_in_dim(Q, block, size, 0), 1)
        image = project(K.matmul((block * root[None]).T).T * root[None])
        overlaps = mm(image, Q.T)
        following = orthonormal(image - mm(overlaps, Q), Q)
        # One step of block elimination gives the residual, since QKQᵀ is block tridiagonal.
        link = mm(following, image.T)
        schur = mm(image, block.T) + hardest * jnp.eye(width, dtype=y.dtype) - pivot
        carried = lapack.solve_symmetric(schur, link.T).T
        H = lax.dynamic_update_slice_in_dim(H, overlaps, size, 0)
        return _BlockLanczos(
            Q, H, following, mm(carried, link.T), mm(carried, residual), size + width
        )

    def unfinished(state: _BlockLanczos) -> Array:
        return (state.size < limit) & (jnp.max(jnp.sum(state.residual**2, 0)) > aim**2)

    Y = project(y.T * root[None])
    Y = divide(Y, jnp.max(jnp.abs(Y), 1, keepdims=True))
    Y = divide(Y, jnp.linalg.norm(Y, axis=1, keepdims=True))
    zeros = partial(jnp.zeros, dtype=y.dtype)
    extra = project(jax.random.normal(key, (width - m, n), y.dtype))
    first = orthonormal(jnp.vstack([Y, extra]), zeros((1, n)))
    empty = zeros((limit, n)), zeros((limit, limit))
    start = _BlockLanczos(*empty, first, zeros((width, width)), mm(first, Y.T), jnp.int32(0))
    Q, H, *_, size = loops.while_loop(unfinished, extend, start)

    return KrylovBasis(Q, *lapack.leading_eigh(jnp.tril(H) + jnp.tril(H, -1).T, size))
