"""What an exact factorisation offers beyond solving. H is M⁻¹ on the subspace of solutions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.devices import require_room
from ..._gram.operators import Gram
from ..system import Inverse

USE_FOLDS = "Validate on folds instead."


class ExactInverse(Inverse):
    def log_determinant(self) -> Float[Array, ""]:
        """Of M, on the subspace."""
        raise NotImplementedError

    def diagonal(self) -> Float[Array, "n k"]:
        """Of H."""
        raise NotImplementedError

    def trace_with(self, gram: Gram) -> Float[Array, ""]:
        """A function of G whose derivative, at the factored G, is that of tr(LHLᵀG)."""
        raise NotImplementedError

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        """Solves with each row's block of H, restricted to the entries used."""
        raise NotImplementedError


def block_solver(
    blocks: Float[Array, "n k k"], used: Bool[Array, "n k"]
) -> Callable[[Array], Array]:
    require_room("Leave-one-out's table", blocks.shape, blocks.dtype, 3, USE_FOLDS)
    identity = jnp.eye(used.shape[1], dtype=blocks.dtype)[None]
    blocks = jnp.where(used[:, :, None] & used[:, None, :], blocks, identity)
    return lambda z: jax.vmap(lapack.solve_symmetric)(blocks, jnp.where(used, z, 0))
