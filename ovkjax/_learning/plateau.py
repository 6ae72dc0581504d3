"""Lengthscales so far from the inputs' scale that no gradient leads back."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from .._base import checks
from .._base.linalg import divide
from .._base.programs import program
from .._base.pytree import cast, take
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._kernels.scalar import ScalarKernel

_PROBES = 15
# Correlations within this of 0 or of 1 leave the objective flat.
_FLAT = 2e-3


@partial(program, static_argnames="names")
def stranded(start: Kernel, end: Kernel, data: Dataset, names: tuple[str, ...]) -> Bool[Array, "2"]:
    """Whether a free lengthscale began and ended far too short, and the same for far too long."""
    found, terms = jnp.zeros(2, bool), zip(start.terms, end.terms, strict=True)
    for i, pair in enumerate(terms):
        prefix = "input." if len(start.terms) == 1 else f"{i}.input."
        if any(name.startswith(prefix) and name.endswith("lengthscale") for name in names):
            first, last = (_extremes(vars(term)["input"], data) for term in pair)
            found |= first & last
    return found


def _extremes(kernel: ScalarKernel, data: Dataset) -> Bool[Array, "2"]:
    """Whether most rows are unrelated even to their neighbours, and whether all are alike."""
    X, real, kernel = data.X, data.weights > 0, cast(kernel, data.X.dtype)
    rows, counted = kernel._embed(X), jnp.cumsum(real)
    if kernel._features(rows) is not None:  # a linear kernel's scale is only an amplitude
        return jnp.zeros(2, bool)
    sizes = jnp.sqrt(kernel._diagonal(rows))

    def probe(i: Array) -> tuple[Array, Array]:
        correlation = divide(kernel._block(take(rows, i[None]), rows)[0], sizes[i] * sizes)
        others = real & jnp.any(X != X[i][None], 1)
        none = jnp.all((jnp.abs(correlation) < _FLAT) | ~others)
        return none & others.any(), jnp.all((correlation > 1 - _FLAT) | ~others) & others.any()

    places = jnp.arange(_PROBES, dtype=counted.dtype) * counted[-1] // _PROBES
    short, long = jax.lax.map(probe, jnp.searchsorted(counted, places, side="right"))
    return jnp.stack([short.sum() > _PROBES // 2, long.all()])


def warn_if_stranded(found: Array, data: Dataset) -> None:
    if checks.is_traced(found, data) or not np.any(found):
        return
    X = np.asarray(data.X, float)[np.asarray(data.weights) > 0]
    checks.warn(
        f"Tuning did not converge: a lengthscale is so {'short' if found[0] else 'long'} for these "
        "inputs that it has no gradient. Standardise X, start near the inputs' spread of "
        f'{X.var(0).sum() ** 0.5:.3g}, or hold it with fixed="lengthscale".',
        checks.ConvergenceWarning,
    )
