"""A matrix λ, as a problem with one λ a task.

Row i's noise has the covariance nΛ/wᵢ. Write Λ = U diag(d) Uᵀ, with U unit lower triangular. If Y
is complete, the outputs U⁻¹y have independent noise and the kernel k·U⁻¹BU⁻ᵀ. So every route serves
them, the one by a single eigendecomposition too, and as det U = 1 they have the same evidence.

Gaps spoil that, since each row would need a U of its own. The system's diagonal then takes what it
can of Λ, and the rest becomes a term of G.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._base import checks, lapack
from .._base.linalg import epsilon, mm, symmetrize
from .._base.programs import light
from .._base.pytree import cast
from .._data.dataset import Dataset
from .._kernels.base import eigenvalues, symmetric
from .._kernels.operator import Kernel, KernelSum
from .._kernels.output import OutputKernel
from .._solvers.intercept import Intercept
from .model import Model


def correlation_of(lam: Float[Array, "m m"]) -> Float[Array, "m m"]:
    deviations = lam.diagonal() ** 0.5
    return lam / deviations[:, None] / deviations[None]


def matrix_conditions(lam: Float[Array, "m m"]) -> Iterator[checks.Condition]:
    """They are judged on the correlations, so that the outputs may be in any units."""
    message = (
        f"A matrix lam must be positive definite in {lam.dtype}, since it is the noise's "
        "covariance. Add a little to its diagonal, or for a grid of λ use ovk.sweep or jax.vmap."
    )
    yield checks.finite(lam, "lam")
    yield lam.diagonal() >= np.finfo(lam.dtype).tiny, message
    correlation = correlation_of(lam)
    yield from symmetric(correlation, "A matrix lam")
    spectrum = eigenvalues(correlation)
    yield spectrum[0] > 2 * epsilon(lam) * spectrum[-1], message


def can_whiten(kernel: Kernel, data: Dataset, intercept: Intercept) -> bool:
    return data.mask is None and kernel._all_separable and not intercept.couples


class Whitening(NamedTuple):
    """U, and its inverse."""

    mixing: Float[Array, "m m"]
    unmixing: Float[Array, "m m"]

    @property
    def reverse(self) -> "Whitening":
        return Whitening(self.unmixing, self.mixing)

    def values(self, Y: Float[Array, "*n m"]) -> Float[Array, "*n m"]:
        return mm(Y, self.unmixing.T)

    def covariance(self, B: Float[Array, "m m"]) -> Float[Array, "m m"]:
        return symmetrize(self.values(self.values(B).T))

    def kernel(self, kernel: Kernel) -> Kernel:
        terms = []
        for term in kernel._separable_terms.values():
            B = self.covariance(term.output._resolve(self.mixing.dtype).dense())
            terms.append(term._replace(output=OutputKernel._holding(B)))
        return terms[0] if len(terms) == 1 else KernelSum(tuple(terms))


@light
def _expanded(whitening: Whitening, coef: Array, values: dict[str, Array]) -> dict[str, Array]:
    moved = {name: whitening.values(value) for name, value in values.items()}
    return moved | {"coef": mm(coef, whitening.mixing)}


def _whitened(model: Model, whitening: Whitening) -> Model:
    """Its kernel and λ stay as they are."""
    names = "intercept", "_feature_weights", "_center_weights"
    values = {name: vars(model)[name] for name in names if vars(model)[name] is not None}
    return model._replace(**_expanded(whitening, model.coef, values))


class Uncorrelated(NamedTuple):
    """A problem whose λ is no matrix, and the kernel and λ that it stands for if those differ."""

    kernel: Kernel
    data: Dataset
    lam: Array
    given: tuple[Kernel, Array] | None = None
    whitening: Whitening | None = None

    @property
    def shift(self) -> Array:
        return self.data._shift(self.lam)

    def targets(self, y: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return y if self.whitening is None else self.whitening.values(y)

    def residuals(self, r: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """The given problem's, from this one's."""
        return r if self.whitening is None else self.whitening.reverse.values(r)

    def start(self, model: Model | None) -> Model | None:
        """A first guess for this problem, from one for the given one."""
        if model is None or self.whitening is None:
            return model
        alike = model.task is None and len(model.intercept) == self.data.num_tasks
        alike = alike and model._expansion.on_rows
        return _whitened(cast(model, self.lam.dtype), self.whitening) if alike else None

    def restored(self, model: Model) -> Model:
        """The given problem's model, from this one's."""
        if self.given is None:
            return model
        if self.whitening is not None:
            model = _whitened(model, self.whitening.reverse)
        kernel, lam = cast(self.given, self.lam.dtype)
        return model._replace(kernel=kernel, lam=lam)


def uncorrelated(
    kernel: Kernel, data: Dataset, lam: Array, intercept: Intercept, n: Array | None = None
) -> Uncorrelated:
    """`n` multiplies λ, if that is not the sum of these data's weights."""
    if lam.ndim < 2:
        return Uncorrelated(kernel, data, lam)
    if can_whiten(kernel, data, intercept):
        white, Y, each, whitening = _whiten(kernel, data, lam)
        return Uncorrelated(white, data._replace(Y=Y), each, (kernel, lam), whitening)
    each, rest = _split(data, lam, n)
    return Uncorrelated(kernel, data._replace(_noise=rest), each, (kernel, lam))


@light
def _whiten(kernel: Kernel, data: Dataset, lam: Array) -> Any:
    root = lapack.cholesky(correlation_of(lam))
    deviations = jnp.sqrt(jnp.diagonal(data._covariance(lam)))
    mixing = deviations[:, None] * root / (deviations * jnp.diagonal(root))[None]
    whitening = Whitening(mixing, lapack.solve_lower(mixing, jnp.eye(len(lam), dtype=lam.dtype)))
    each = jnp.diagonal(lam) * jnp.diagonal(root) ** 2
    return whitening.kernel(cast(kernel, lam.dtype)), whitening.values(data.Y), each, whitening


@light
def _split(data: Dataset, lam: Array, n: Array | None) -> tuple[Array, Array]:
    # The result does not depend on the share, whose derivative fails at repeated eigenvalues.
    share = lapack.eigvalsh(lax.stop_gradient(correlation_of(lam)))[0]
    each, n = share * jnp.diagonal(lam), data.weights.sum() if n is None else n
    return each, data._covariance(n * (lam - jnp.diag(each)))
