"""Optima that are no answer: a model of pure noise, and one λ for outputs in different units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from .._base import checks
from .._base.linalg import divide, magnitude
from .._base.pytree import take
from .._data.dataset import Dataset
from .._evidence.criteria import Criterion
from .._kernels.operator import Kernel, Separable
from .._kernels.scalar import ScalarKernel
from .._kernels.stationary import Radial
from .._kernels.supplied import is_supplied
from .._ridge.model import Model
from .._solvers.exact.inverse import noise_of
from .._solvers.intercept import TaskIntercept
from . import units
from .ladder import lengthscales
from .search import Search
from .starts import rescales, scales_tasks
from .transforms import Free

# Tuning gains about this many nats on pure noise, by chance. Few entries need only this much each.
_CHANCE, _CHANCE_EACH = 3, 0.02
# The rows that are asked for a neighbour, and the correlation below which a row is none.
_ASKED, _UNRELATED = 15, 2e-3
# Outputs are in different units if their spreads differ by the first factor and their errors by the
# second, or if their spreads differ by the third. One λ evens the errors out, at the fit's expense.
_APART, _ERRORS_APART, _FAR_APART = 10, 2, 100


class Verdict(NamedTuple):
    noise: Bool[Array, ""]
    units: Bool[Array, ""]


def judge(search: Search, params: Free, objective: Array, model: Model, data: Dataset) -> Verdict:
    return Verdict(_all_noise(search, params, objective), _mixed_units(search, params, model, data))


def _all_noise(search: Search, params: Free, objective: Array) -> Array:
    """Only a free lengthscale, or what may be one in a user's kernel, leaves a doubt."""
    (kernel, lam), data, settings = search.decode(params), search.data, search.settings
    free = lengthscales(kernel, search.names, data.X[:1], data.weights[:1] > 0)
    unknown = is_supplied(kernel) and any(".output." not in f".{n}" for n in params if n != "lam")
    if not (unknown or any(isinstance(scale.owner, Radial) for scale in free)):
        return jnp.asarray(False)
    white = _all_white(kernel, data)
    if settings.loss != "squared":
        return white
    system = Criterion().system(kernel, data, lam, settings)
    count, log_det = noise_of(system)
    y = system.center(data.Y) if search.logarithmic else units.deviations(data, settings.intercept)
    weights = system.scale if search.logarithmic else data._entry_weights
    unit = magnitude(jnp.where(weights > 0, y, 0))
    squares = jnp.sum(weights * (y / unit) ** 2)
    if search.logarithmic:
        gain = jnp.log(unit) + (jnp.log(squares / count) + log_det / count) / 2 - objective
    else:
        gain = jnp.log(unit) + (jnp.log(squares / weights.sum()) - jnp.log(objective)) / 2
    return white | (gain < jnp.minimum(_CHANCE / count, _CHANCE_EACH))


def _all_white(kernel: Kernel, data: Dataset) -> Array:
    """Whether every term leaves most rows unrelated to all others. With a free B, such a kernel
    gains much from the outputs' correlation, and predicts nothing."""
    if not all(isinstance(term, Separable) for term in kernel.terms):
        return jnp.asarray(False)
    return jnp.all(jnp.stack([_white(vars(term)["input"], data) for term in kernel.terms]))


def _white(kernel: ScalarKernel, data: Dataset) -> Array:
    X, real = data.X, data.weights > 0
    rows = kernel._embed(X)
    sizes = jnp.sqrt(kernel._diagonal(rows))

    def alone(i: Array) -> Array:
        correlation = divide(kernel._block(take(rows, i[None]), rows)[0], sizes[i] * sizes)
        others = real & jnp.any(X != X[i][None], 1)
        return jnp.all((jnp.abs(correlation) < _UNRELATED) | ~others) & others.any()

    return jax.lax.map(alone, units.evenly(data, _ASKED)).sum() > _ASKED // 2


def _mixed_units(search: Search, params: Free, model: Model, data: Dataset) -> Array:
    each_own = search.logarithmic and search.lam.ndim == 1
    follows = rescales(search) or (each_own and scales_tasks(search.kernel, params))
    if follows or data.num_tasks == 1 or search.settings.loss != "squared":
        return jnp.asarray(False)
    spreads = units.spreads(data, units.deviations(data, TaskIntercept()))
    known = (units.counts(data) >= 5) & (spreads > 1e-5 * units.spreads(data, data.Y))
    if each_own:  # the B that is held may allow for the units already
        spreads /= jnp.sqrt(units.prior_variances(model.kernel, data))

    def ratio(sizes: Array) -> Array:
        return divide(sizes.max(where=known, initial=0), sizes.min(where=known, initial=jnp.inf))

    def errors_differ() -> Array:
        errors = data.Y - model._at(data, search.settings.shards)
        return (
            ratio(units.spreads(data, jnp.where(data._entry_weights > 0, errors, 0)))
            > _ERRORS_APART
        )

    apart = ratio(spreads)
    doubt = (apart > _APART) & (apart <= _FAR_APART)
    return jax.lax.cond(doubt, errors_differ, lambda: apart > _FAR_APART)


def warn(verdict: Verdict, one_lam: bool) -> None:
    if checks.is_traced(verdict):
        return
    if np.any(verdict.units):
        remedy = "Leave out lam, or give one for each task, and tune by the evidence; or"
        checks.warn(
            "Tuning did not converge to a good fit: the outputs are in different units, so the "
            f"loudest decide {'the one lam' if one_lam else 'the kernel'} and the others may be "
            f"fitted as noise. {remedy if one_lam else 'Tune a free B by the evidence, or'} "
            "standardise Y.",
            checks.ConvergenceWarning,
        )
    elif np.any(verdict.noise):
        checks.warn(
            "Tuning did not converge to a signal: no lengthscale that it tried explains Y better "
            "than noise does. If there is a signal, start from its lengthscale, or give the kernel "
            "fewer inputs or one lengthscale each.",
            checks.ConvergenceWarning,
        )
