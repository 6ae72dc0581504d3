"""Optima that are no answer: a model of pure noise, and one λ for outputs in different units."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .._base import checks, loops
from .._base.linalg import divide, magnitude
from .._base.programs import program
from .._base.pytree import take
from .._base.sharding import Shards
from .._data.dataset import Dataset
from .._evidence.formula import negative_log_evidence, standardized
from .._evidence.neighbors import NeighborEvidence
from .._kernels.operator import Kernel
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import Radial
from .._kernels.supplied import is_supplied
from .._ridge.criterion import Criterion
from .._ridge.model import Model
from .._solvers.exact.inverse import noise_of
from .._solvers.intercept import TaskIntercept
from . import units
from .ladder import lengthscales
from .search import Search
from .starts import scales_tasks
from .transforms import is_input

# Tuning gains about this many nats on pure noise, by chance. Few entries need only this much each.
_CHANCE, _CHANCE_EACH = 3, 0.02
# The rows that are asked for a neighbour, and the correlation below which a row is none.
_ASKED, _UNRELATED = 15, 2e-3
# Outputs are in different units if their spreads differ by the first factor and their errors by the
# second, or if their spreads differ by the third. One λ evens the errors out, at the fit's expense.
_APART, _ERRORS_APART, _FAR_APART = 10, 2, 100


def all_noise(search: Search, kernel: Kernel, lam: Array, objective: Array) -> Bool[Array, ""]:
    """Only a free lengthscale, or what may be one in a user's kernel, leaves a doubt."""
    case = search.at(kernel, lam).plain
    data, settings = case.data, case.settings
    free = lengthscales(kernel, search.names, data.X[:1], data.weights[:1] > 0)
    of_inputs = any(map(is_input, search.names))
    if not (is_supplied(kernel) and of_inputs) and not any(
        isinstance(s.owner, Radial) for s in free
    ):
        return jnp.asarray(False)

    # With a free B, a white kernel gains much from the outputs' correlation, and predicts nothing.
    white = jnp.asarray(kernel._all_separable)
    for term in kernel._separable_terms.values():
        white &= _white(term.input, data)
    if not settings.loss._is_squared:
        return white

    system = Criterion().system(case)
    count, log_det = noise_of(system)
    if isinstance(search.criterion, NeighborEvidence):
        of_noise, count = search.criterion.of_noise(case)
        gain = of_noise - objective
    elif search.criterion.logarithmic:
        y, unit = standardized(system, data.Y)
        of_noise = negative_log_evidence(jnp.sum(system.scale * y**2), log_det, count)
        gain = jnp.log(unit) + of_noise - objective
    else:
        y, weights = units.deviations(search.case.data, settings.intercept), data._entry_weights
        unit = magnitude(y)
        error = jnp.sum(weights * (y / unit) ** 2) / weights.sum()
        gain = jnp.log(unit) + (jnp.log(error) - jnp.log(objective)) / 2
    return white | (gain < jnp.minimum(_CHANCE / count, _CHANCE_EACH))


def _white(kernel: ScalarKernel, data: Dataset) -> Array:
    """Whether it leaves most rows unrelated to all others."""
    X, real = data.X, data.weights > 0
    rows = kernel._embed(X)
    sizes = jnp.sqrt(kernel._diagonal(rows))

    def alone(i: Array) -> Array:
        correlation = divide(kernel._block(take(rows, i[None]), rows)[0], sizes[i] * sizes)
        others = real & jnp.any(X != X[i][None], 1)
        return jnp.all((jnp.abs(correlation) < _UNRELATED) | ~others) & others.any()

    return jax.lax.map(alone, data._evenly(_ASKED)).sum() > _ASKED // 2


class Disparity(NamedTuple):
    """The greatest of the tasks' spreads over the least, among those that show theirs."""

    ratio: Float[Array, ""]
    known: Bool[Array, " m"]


def disparity(search: Search, kernel: Kernel) -> Disparity | None:
    """None if the search could follow each task's unit."""
    _, data, lam, settings = search.case
    own_noise = search.criterion.logarithmic and lam.ndim == 1
    follows = search.rescaled or (own_noise and scales_tasks(kernel, search.names))
    if follows or data.num_tasks == 1 or not settings.loss._is_squared:
        return None
    spreads = units.spreads(data, units.deviations(data, TaskIntercept()))
    known = (search.survey.counts >= 5) & (spreads > 1e-5 * units.spreads(data, data.Y))
    if own_noise:  # the B that is held may allow for the units already
        spreads /= jnp.sqrt(search.survey.prior_variances(kernel))
    return Disparity(_ratio(spreads, known), known)


def _ratio(sizes: Array, known: Array) -> Array:
    return divide(sizes.max(where=known, initial=0), sizes.min(where=known, initial=jnp.inf))


def mixed_units(found: Disparity | None, model: Model, data: Dataset, shards: Shards) -> Any:
    """Whether the loudest tasks have drowned the others. Only a doubt takes a prediction."""
    if found is None:
        return np.False_
    ratio = checks.concrete(found.ratio)
    doubt = (ratio > _APART) & (ratio <= _FAR_APART)
    by_errors = partial(_errors_differ, model, data, found.known, shards)
    return loops.cond(doubt, by_errors, lambda: ratio > _FAR_APART)


@program
def _errors_differ(model: Model, data: Dataset, known: Array, shards: Shards) -> Array:
    errors = jnp.where(data._entry_weights > 0, data.Y - model._at(data, shards), 0)
    return _ratio(units.spreads(data, errors), known) > _ERRORS_APART


def warn_of_units(one_lam: bool) -> None:
    decided, remedy = "the kernel", "Tune a free B by the evidence, or"
    if one_lam:
        decided = "the one lam"
        remedy = "Leave out lam, or give one for each task, and tune by the evidence; or"
    checks.warn(
        "Tuning did not converge to a good fit: the outputs are in different units, so the loudest "
        f"decide {decided} and the others may be fitted as noise. {remedy} standardise Y.",
        checks.ConvergenceWarning,
    )


def warn_of_noise() -> None:
    checks.warn(
        "Tuning did not converge to a signal: no lengthscale that it tried explains Y better than "
        "noise does. If there is a signal, start from its lengthscale, or give the kernel fewer "
        "inputs or one lengthscale each.",
        checks.ConvergenceWarning,
    )
