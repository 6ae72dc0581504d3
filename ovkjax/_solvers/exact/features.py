"""The exact inverse in feature space: a Cholesky factor of the p·m normal equations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..._base import lapack
from ..feature_system import FeatureSystem
from ..system import Factor, Inverse


class FeatureCholesky(Factor):
    def inverse(self, system: FeatureSystem) -> Inverse:
        shape = len(system.moments.mean), len(system.mass)

        def column(e: Array) -> Any:
            return e + system.lower(system.product(system.lift(e.reshape(shape)))).ravel()

        identity = jnp.eye(shape[0] * shape[1], dtype=system.b.dtype)
        return _Cholesky(lapack.cholesky(jax.vmap(column)(identity)))


class _Cholesky(Inverse):
    factor: Float[Array, "e e"]

    def __call__(self, r: Array) -> Array:
        return lapack.cho_solve(self.factor, r.ravel()).reshape(r.shape)
