"""The exact inverse on entries for a kernel with few features, at a cost linear in n.

With K = ΦΦᵀ, M is the identity outside the span of LᵀΦ, which has p·m dimensions at most.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ..._base import lapack
from ..._base.linalg import divide, einsum, mm
from ..._gram.operators import Gram
from ..system import DualSystem, EntryRoot
from .inverse import ExactInverse, Factor, block_solver


def thin_shape(system: DualSystem) -> tuple[int, int] | None:
    """The numbers of entries and of directions, if the kernel has features."""
    gram = system.gram.separable
    if gram is None or (features := gram.input.features) is None:
        return None
    return len(features) * gram.tasks.width, features.shape[1] * gram.tasks.count


class ThinSpectrum(Factor):
    """The eigenpairs of LᵀGL in that span, times the least shift.

    They include those of B's null space, which a derivative in B needs.
    """

    values: Float[Array, " q"]
    vectors: Float[Array, "q n k"]

    ignores_output = False

    @classmethod
    def of(cls, system: DualSystem) -> "ThinSpectrum":
        gram, precision = system.gram.separable, system.precision.relative()
        assert gram is not None
        features, tasks, scale = gram.input.features, gram.tasks, precision.scale
        root = EntryRoot(precision, jnp.sqrt(scale), scale > 0)
        p, m = features.shape[1], tasks.count

        def column(i: Array) -> Array:
            task = tasks.spread(jax.nn.one_hot(i % m, m, dtype=scale.dtype))
            return root.lower(features[:, i // m, None] * task).ravel()

        Q, R = lapack.qr(jax.vmap(column)(jnp.arange(p * m)).T)
        coupled = gram.output.apply(R.reshape(-1, m)).reshape(R.shape)
        values, vectors = lapack.psd_eigh(mm(coupled, R.T))
        return cls(values, mm(vectors.T, Q.T).reshape(-1, *scale.shape))

    def footprint(self, system: DualSystem) -> int:
        return self.vectors.size

    def inverse(self, system: DualSystem, root: EntryRoot) -> "ThinInverse":
        return ThinInverse(self.values / jnp.min(system.precision.shift), self.vectors, root)


class ThinInverse(ExactInverse):
    """H = Π - U diag(s/(1 + s)) Uᵀ, with Π the root's projection."""

    values: Float[Array, " q"]
    vectors: Float[Array, "q n k"]
    root: EntryRoot

    @property
    def fitted(self) -> Float[Array, " q"]:
        return self.values / (1 + self.values)

    def __call__(self, r: Array) -> Array:
        U = self.vectors.reshape(len(self.values), -1)
        return r - mm(self.fitted * mm(U, r.ravel()), U).reshape(r.shape)

    def log_determinant(self) -> Array:
        return jnp.sum(jnp.log1p(self.values))

    def _constants(self) -> Float[Array, "n k"]:
        """Each entry's component along the unit vector that its intercept fits."""
        precision, d = self.root.precision, self.root.values
        if precision.intercept == "none":
            return jnp.zeros_like(d)
        mass = precision.tasks.total(d**2)
        mass = mass.sum() if precision.intercept == "shared" else mass
        return divide(d, precision.tasks.spread(jnp.sqrt(mass)))

    def diagonal(self) -> Array:
        leverage = einsum("q,qis->is", self.fitted, self.vectors**2) + self._constants() ** 2
        return jnp.where(self.root.values > 0, 1 - leverage, 0)

    def trace_with(self, gram: Gram) -> Array:
        # Every term of dG has a factor in the span, so the rest of H adds nothing.
        x = jax.vmap(lambda u: self.root.lift(self.root.project(u)))(self.vectors)
        return jnp.sum(jnp.sum(x * jax.vmap(gram.matvec)(x), (1, 2)) / (1 + self.values))

    def row_solver(self, used: Bool[Array, "n k"]) -> Callable[[Array], Array]:
        c, identity = self._constants(), jnp.eye(used.shape[1], dtype=self.values.dtype)[None]
        level = c[:, :, None] * c[:, None, :]
        level = level if self.root.precision.intercept == "shared" else level * identity
        leverage = einsum("qis,qit->ist", self.fitted[:, None, None] * self.vectors, self.vectors)
        return block_solver(identity - level - leverage, used)
