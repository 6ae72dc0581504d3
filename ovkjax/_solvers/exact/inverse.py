"""What an exact factorisation offers beyond solving. H is M⁻¹ on the subspace of solutions.

Derivatives hold the factorisation, and L with it. A change in the covariance C = G + 1/scale then
changes M by Δ = Lᵀ·dC·L, and leaves the subspace as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ..._base import devices, lapack
from ..._base.autodiff import deviation
from ..._base.devices import require_room
from ..._base.linalg import divide, log
from ..._base.tiles import map_batched, strip_height
from ..._gram.operators import Gram
from ..system import DualSystem, Inverse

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

    def first_order(self, system: DualSystem) -> Float[Array, ""]:
        """A function whose differential is tr(H·dC)."""
        return self.trace_with(system.gram) - jnp.sum(self.diagonal() * log(system.scale))

    def log_determinant_near(self, system: DualSystem) -> Float[Array, ""]:
        """tr(HΔ) - ½tr(HΔHΔ), which has the first two derivatives of log det C on the subspace.

        Without more structure it takes two solves for each entry, or for each row if the tasks are
        independent.
        """
        fixed, (n, k) = lax.stop_gradient(system), system.root.shape
        width = 1 if fixed.groups() is not None else k

        def solve(r: Array) -> Array:
            return lax.custom_linear_solve(
                lambda z: z, r, lambda _, r: fixed.project(self(fixed.project(r))), symmetric=True
            )

        def one(i: Array) -> Array:
            unit = (jnp.arange(n * width) == i).reshape(n, width) * jnp.ones_like(fixed.root)
            moved = covariance_change(system, solve(unit))
            return jnp.sum(moved * (unit - solve(covariance_change(system, unit)) / 2))

        return jnp.sum(map_batched(one, jnp.arange(n * width), strip_height(4 * n * k)))

    def rows_near(self, system: DualSystem, z: Float[Array, "n k"]) -> Float[Array, "n k"] | None:
        """Each row's block of HΔH, times that row of z. None if n solves are the way to it."""
        return None

    def moves_whole(self, gram: Any, rows: Any) -> bool:
        """Whether these tangents of G and of the rows' weights need matrices like the factor."""
        return True

    def working(self, rows: bool) -> int:
        """The numbers in such a matrix, for a derivative of the determinant or of the `rows`."""
        return max(math.prod(leaf.shape[-2:]) for leaf in jax.tree.leaves(self))

    def require_room(self, what: str, gram: Gram, copies: float, rows: bool = False) -> None:
        """Refuse a derivative that holds so many of them, beside this inverse and G."""
        own = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Gram))
        held = jax.tree.leaves(([leaf for leaf in own if not isinstance(leaf, Gram)], gram))
        itemsize = max(leaf.dtype.itemsize for leaf in held if leaf.dtype.kind == "f")
        needed = copies * self.working(rows) + sum(leaf.size for leaf in held)
        if reason := devices.shortfall(int(needed * itemsize), devices.current()):
            raise ValueError(
                f"{what} needs {reason}. Use fewer rows, or validate on folds or a hold-out set, "
                "with solver=ovk.CG()."
            )

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        """Solves with each row's block of H, restricted to the entries used."""
        raise NotImplementedError


def rounding_of(system: DualSystem, inverse: Inverse) -> Float[Array, ""]:
    """The relative error of an inverse, measured on random signs, in the worst independent task."""
    signs = np.random.default_rng(0).choice([-1, 1], system.root.shape).astype(system.root.dtype)
    v = system.project(jnp.asarray(signs))
    z = system.project(inverse(v))
    error = system.project(v - z - system.lower(system.product(system.lift(z))))
    groups = system.groups()
    total = jnp.sum if groups is None else groups.total
    return jnp.sqrt(jnp.max(divide(total(error**2), total(v**2))))


def noise_of(system: DualSystem) -> tuple[Array, Array]:
    """The subspace's dimension, and log det C on it if G were zero."""
    scale = system.scale
    constants = system.intercept.pool(system.layout.total(jnp.where(scale > 0, scale, 0)))
    count = jnp.sum(scale > 0) - jnp.sum(constants > 0)
    return count.astype(scale.dtype), jnp.sum(log(constants)) - jnp.sum(log(scale))


def noise_change(scale: Array) -> Array:
    """The relative change in 1/scale."""
    return deviation(divide(lax.stop_gradient(scale), scale))


def covariance_change(system: DualSystem, z: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Δz, for a fixed z."""
    d = system.root
    return d * deviation(system.product(d * z)) + noise_change(system.scale) * z


def row_products(a: Float[Array, "u n k"], b: Float[Array, "u n k"], z: Array) -> Array:
    """Each row's block of Σᵤ aᵤbᵤᵀ + bᵤaᵤᵀ, times that row of z."""
    az, bz = (jnp.sum(x * z[None], 2, keepdims=True) for x in (a, b))
    return jnp.sum(a * bz + b * az, 0)


def block_solver(
    blocks: Float[Array, "n k k"], used: Bool[Array, "n k"]
) -> Callable[[Array], Array]:
    require_room("Leave-one-out's table", blocks.shape, blocks.dtype, 3, USE_FOLDS)
    identity = jnp.eye(used.shape[1], dtype=blocks.dtype)[None]
    blocks = jnp.where(used[:, :, None] & used[:, None, :], blocks, identity)
    return lambda z: jax.vmap(lapack.solve_symmetric)(blocks, jnp.where(used, z, 0))
