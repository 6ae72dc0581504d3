"""A PAC-Bayes bound on a classifier's error from its training rows.

The prior is N(0, I) in the kernel's space and the posterior N(μf, I) (Langford and Shawe-Taylor,
2002, "PAC-Bayes and margins"). A draw errs on a row with probability Φ(-μyf(x)/√K(x, x)). For all
f and μ at once, the mean ĝ of that over N rows and its expectation g have
kl(ĝ, g) ≤ [μ²‖f‖²/2 + ln(2√N/δ)]/N (Maurer, 2004, "A note on the PAC Bayesian theorem"). Where
the sign of f errs, half of the draws do, so it errs at most 2g.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr
from jaxtyping import Bool, Float

from .._base import checks, loops
from .._base.autodiff import deviation
from .._base.linalg import divide, epsilon, log, sqrt
from .._base.programs import program
from .._data.dataset import Dataset
from .._gram.semidefinite import NOT_A_KERNEL
from .._ridge.model import Model
from . import _norms as norms
from ._certificate import conditions, margins_of, read_arguments
from ._report import Report, Row
from ._sample import Sample
from ._schatten import power_norm

# The values of μ²‖f‖²/2N that are tried. Beyond the last, the bound is above one at any margins.
_DIVERGENCES = np.geomspace(1e-7, 1, 400)
_BISECTIONS = 60


class PACBayes(Report):
    """With probability 1 - δ over the rows, P(sign f ≠ y) is below `value`, where each task counts
    by its share of the rows.

    Attributes:
        value: twice the greatest g whose divergence kl(`draw_error`, g) is `complexity`.
        draw_error: how often a classifier drawn around `scale` times f errs on these rows.
        complexity: [μ²‖f‖²/2 + ln(2√N·c/δ)]/N, for N rows and c candidates.
        scale: the μ that gave the least value.
        error: that of sign(f) on these rows.
        vacuous: whether `value` is no less than the error of always guessing each task's commoner
            label, on these rows.
    """

    value: Float[Array, ""]
    draw_error: Float[Array, ""]
    complexity: Float[Array, ""]
    scale: Float[Array, ""]
    error: Float[Array, ""]
    vacuous: Bool[Array, ""]

    def _rows(self) -> Iterator[Row]:
        yield "value", self.value, "bounds the error, with tasks counted by their sizes"
        yield "  draw_error", self.draw_error, "on these rows"
        yield "  complexity", self.complexity, "with the union bound"
        yield "scale", self.scale, ""
        yield "error", self.error, "on these rows"
        yield "vacuous", self.vacuous, ""


def pac_bayes(
    model: Model,
    data: Dataset,
    *,
    kernel_candidates: int,
    delta: Any = 0.05,
    fixed_coupling: bool = False,
) -> PACBayes:
    """Bound the error of the classifiers sign(f) on new rows, with no held-out data.

    It is often far below `certify`'s bound, and weighs each task by its rows where that weighs them
    equally. It holds however the model was trained, and however λ and A were chosen.

    Args:
        model, data, kernel_candidates, delta: as in `certify`, whose refusals it shares.
        fixed_coupling: True states that A was fixed before these rows were seen, and the prior
            then couples the tasks as A does. `kernel_candidates` then counts pairs of an input
            kernel and an A.

    Example:
        >>> y = np.tile([-1.0, 1.0], 500)
        >>> X = y + 0.1 * np.random.default_rng(0).normal(size=1000)
        >>> data = ovk.dataset(X, y, task=np.arange(1000) // 500)
        >>> model = ovk.fit(ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(2)), data, 0.01)
        >>> print(f"{ovk.bounds.pac_bayes(model, data, kernel_candidates=1).value:.2f}")
        0.04
    """
    arguments = read_arguments(model, data, kernel_candidates, delta, fixed_coupling)
    return _pac_bayes(*arguments, fixed_coupling)


@partial(program, static_argnames="fixed_coupling")
def _pac_bayes(
    model: Model,
    data: Dataset,
    valid: Any,
    log_candidates: float,
    delta: Array,
    fixed_coupling: bool,
) -> PACBayes:
    sample, layout, dtype = Sample.of(model.kernel, data), data._layout, data.X.dtype
    count = checks.poison(sample.sizes.sum(), [*conditions(model, data), (valid, NOT_A_KERNEL)])
    shares = (sample.w > 0).astype(dtype) / count
    variances = sample.K.diagonal()[:, None]
    if fixed_coupling:
        norm, diagonal = norms.coupled_norm(model)
        variances *= layout.spread(diagonal.astype(dtype))
    else:
        norm = power_norm(norms.singular_values(model), 1 / 2)
    margins, least = margins_of(model, data, sample)
    cosines = divide(least, norm.astype(dtype) * sqrt(variances))
    confidence = (log_candidates + jnp.log(2 * jnp.sqrt(count) / delta)) / count

    def at(divergence: Array) -> tuple[Array, Array]:
        """ĝ, and the bound on its divergence from g."""
        errors = ndtr(-jnp.sqrt(2 * count * divergence) * cosines)
        return jnp.sum(shares * errors), divergence + confidence

    divergences = jnp.asarray(_DIVERGENCES, dtype)
    best = divergences[jnp.argmin(_greatest(*lax.stop_gradient(lax.map(at, divergences))))]
    draw_error, complexity = at(best)
    value = 2 * _greatest(draw_error, complexity)
    guesses = (layout.total(jnp.where(label * data.Y > 0, shares, 0)) for label in (1, -1))
    return PACBayes(
        value=value,
        draw_error=draw_error,
        complexity=complexity,
        scale=divide(jnp.sqrt(2 * count * best), norm.astype(dtype)),
        error=jnp.sum(shares * (margins <= 0).astype(dtype)),
        vacuous=~(value < jnp.sum(jnp.minimum(*guesses))),
    )


def _kl(p: Array, q: Array) -> Array:
    return p * (log(p) - jnp.log(q)) + (1 - p) * (log(1 - p) - jnp.log1p(-q))


def _greatest(p: Array, most: Array) -> Array:
    """The greatest q with kl(p, q) ≤ most, rounded up, with its implicit derivative."""
    fixed, limit = lax.stop_gradient((p, most))

    def halve(ends: tuple[Array, Array], _: Array) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        inside = _kl(fixed, middle) <= limit + 8 * epsilon(p)
        return jnp.where(inside, middle, ends[0]), jnp.where(inside, ends[1], middle)

    q = loops.fold(halve, (fixed, jnp.ones_like(p)), jnp.arange(_BISECTIONS))[1]
    # Through `fixed` and `limit`, invalid input gives NaN.
    return q + 0 * (fixed + limit) + deviation(most - _kl(p, q)) * divide(q * (1 - q), q - fixed)
