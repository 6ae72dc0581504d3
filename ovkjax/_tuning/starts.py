"""Where `tune` starts: at the kernel that it was given, and at one that the data suggest."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base.pytree import cast
from .._kernels.operator import Kernel
from .._solvers.limits import FEW_ENTRIES
from . import units
from .balance import POWERS, absorbed_origins, balanced, shifted
from .ladder import climb
from .search import Search
from .transforms import CORRELATION, Free, free_correlation, from_free, parameters, to_free

# With noise of more than this many times the kernel's variance, λ has next to no gradient.
_LOUDEST = 100


def _power(name: str, value: Any) -> int:
    """The power of a task's unit that this parameter holds, or zero."""
    *path, last = name.split(".")
    if path[-1:] != ["output"] or (last == "diagonal" and value.ndim != 1):
        return 0
    return POWERS.get(last, 0)


def scales_tasks(kernel: Kernel, names: tuple[str, ...]) -> bool:
    """Whether every term's B can follow each task's unit."""
    scaling = [name for name, (_, value) in parameters(kernel).items() if _power(name, value)]
    terms = {name.split("output")[0] for name in scaling if name in names}
    return len(terms) == len(kernel.terms)


def _in_units(params: Free, logs: Float[Array, " m"]) -> Free:
    powers = {name: _power(name, value) for name, value in params.items()}
    return params | {name: shifted(params[name], p * logs) for name, p in powers.items() if p}


def with_units(search: Search, lam_given: bool) -> tuple[Search, Float[Array, " m"] | None]:
    """The search, knowing how far each task's targets are from the size that the kernel gives them,
    and what it has divided them by, if anything."""
    kernel, data, lam, settings = search.case
    kernel, absorbed = cast(kernel, lam.dtype), absorbed_origins(kernel, data.X.shape[1])
    survey = units.Survey.of(data, absorbed & settings.intercept.fitted)
    priors = survey.prior_variances(kernel)
    off = jnp.ones_like(priors)
    if settings.loss._is_squared:
        spreads = units.spreads(data, units.deviations(data, settings.intercept))
        off = survey.relative_units(spreads / jnp.sqrt(priors))
    levels = priors * survey.weights
    if search.rescaled:
        data = data._replace(Y=data.Y / data._layout.spread(off))
    else:
        levels *= off**2
    case = search.case._replace(kernel=kernel, data=data)
    pooled = None if lam_given else survey.counts < FEW_ENTRIES
    search = search._replace(case=case, survey=survey, pooled=pooled, levels=levels)
    return search, off if search.rescaled else None


def starts(search: Search, lam_given: bool) -> tuple[Search, Free, Free | None]:
    """The search, the first start, and a rival if there is one. The search's λ has the right shape,
    and holds the start if one was given."""
    (kernel, data, given_lam, settings), survey = search.case, search.survey
    y = units.deviations(data, settings.intercept)
    y /= data._layout.spread(survey.relative_units(units.spreads(data, y)))
    given = to_free(kernel, search.names, nudge=0.1)

    def completed(trial: Free) -> Free:
        return balanced(kernel, given | trial, survey.centered(survey.X), settings.intercept.fitted)

    centered = data._replace(X=survey.centered(data.X))
    found = climb(kernel, centered, y, search.names, settings.key, completed)
    starts = {name: jnp.exp(found.best[name]) for name in found.spans}
    periods = {name: (start, found.spans[name] / start + 1) for name, start in starts.items()}
    search = search._replace(periods=lax.stop_gradient(periods))

    def noise(params: Free, ratio: Any) -> Array:
        """The λ at which each task's noise has this ratio to its kernel."""
        each = ratio * survey.prior_variances(from_free(kernel, params)) * survey.weights / survey.n
        return each if given_lam.ndim else jnp.exp(jnp.log(each).mean())

    def with_lam(params: Free, lam: Array) -> Free:
        if "lam" in search.names:
            params = params | {"lam": search.encode(from_free(kernel, params), lam)}
        if CORRELATION in search.names and search.correlation is not None:
            params = params | {CORRELATION: free_correlation(search.correlation)}
        params = params | {n: (params[n] - found.best[n]) * c for n, (_, c) in periods.items()}
        return params if search.prior is None else search.prior.confined(params)

    suggested = completed(found.best)
    if scalable := scales_tasks(kernel, search.names):
        sizes = survey.prior_variances(from_free(kernel, suggested)) * survey.weights
        suggested = _in_units(suggested, jnp.log(search.levels / sizes) / 2)
    lam = noise(suggested, found.ratio)
    if not lam_given:
        search = search._replace(case=search.case._replace(lam=lax.stop_gradient(lam)))
        return search, with_lam(suggested, lam), None

    if scalable and ("lam" not in search.names or search.penalty is not None):
        shortfall = jnp.log(given_lam / lam).mean() / 2  # λ cannot come to B, so B goes to λ
        suggested = _in_units(suggested, jnp.full(data.num_tasks, shortfall))
    given |= {name: jnp.minimum(given[name], most) for name, most in found.longest.items()}
    if search.penalty is None:
        given_lam = jnp.minimum(given_lam, noise(given, _LOUDEST))
    return search, with_lam(given, given_lam), with_lam(suggested, lam)
