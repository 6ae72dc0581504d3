"""Where `tune` starts: at the kernel that it was given, and at one that the data suggest."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._kernels.operator import Kernel
from .._ridge.arguments import total_weight
from .._solvers.limits import FEW_ENTRIES
from . import units
from .ladder import climb
from .search import Search
from .transforms import Free, from_free, to_free

# With noise of more than this many times the kernel's variance, λ has next to no gradient.
_LOUDEST = 100
# What multiplies the logarithm of a task's unit, in each parameter that can scale one task alone.
_POWERS = {"matrix": 1, "factor": 1, "coupling": -1, "diagonal": 2}


def _scaling(name: str, value: Any) -> int:
    """The power of a task's unit that this free parameter holds, or zero."""
    *path, last = name.split(".")
    per_task = isinstance(value, dict) or (last == "diagonal" and value.ndim == 1)
    return _POWERS.get(last, 0) if path[-1:] == ["output"] and per_task else 0


def scales_tasks(kernel: Kernel, params: Free) -> bool:
    """Whether every term's B can follow each task's unit."""
    terms = {name.split("output")[0] for name, value in params.items() if _scaling(name, value)}
    return len(terms) == len(kernel.terms)


def _in_units(params: Free, logs: Float[Array, " m"]) -> Free:
    def moved(value: Any, power: int) -> Any:
        if isinstance(value, dict):
            return value | {"log_scale": value["log_scale"] + power * logs[:, None]}
        return value + power * logs

    powers = {name: _scaling(name, value) for name, value in params.items()}
    return params | {name: moved(params[name], power) for name, power in powers.items() if power}


def with_units(search: Search, lam_given: bool) -> tuple[Search, Float[Array, " m"] | None]:
    """The search, knowing how far each task's targets are from the size that the kernel gives them,
    and what it has divided them by, if anything.

    Independent tasks whose B cannot follow their units are brought to one unit. That changes no
    fit, but otherwise the loudest task would set the amplitude for all.
    """
    kernel, data, settings = search.kernel, search.data, search.settings
    priors, ones = units.prior_variances(kernel, data), jnp.ones(data.num_tasks, data.Y.dtype)
    spreads = units.spreads(data, units.deviations(data, settings.intercept))
    off = units.relative_units(data, spreads / jnp.sqrt(priors))
    pooled = None if lam_given else units.counts(data) < FEW_ENTRIES
    if settings.loss != "squared":
        off = ones
    if not rescales(search):
        levels = priors * off**2 * units.mean_weights(data)
        return search._replace(pooled=pooled, levels=levels), None
    data = data._replace(Y=data.Y / data._layout.spread(off))
    return search._replace(data=data, pooled=pooled, levels=priors * units.mean_weights(data)), off


def rescales(search: Search) -> bool:
    kernel, data = search.kernel, search.data
    apart = units.on_few_rows(kernel, data).structure.independent and data.num_tasks > 1
    own = search.logarithmic and search.lam.ndim == 1 and not search.settings.intercept.couples
    return apart and own and not scales_tasks(kernel, to_free(kernel, search.names, 0.1))


def starts(search: Search, lam_given: bool) -> tuple[Search, Free, Free | None]:
    """The search, the first start, and a rival if there is one. `search.lam` has the right shape,
    and holds the start if one was given."""
    kernel, data, settings, names = search.kernel, search.data, search.settings, search.names
    y = units.deviations(data, settings.intercept)
    y /= data._layout.spread(units.relative_units(data, units.spreads(data, y)))
    found = climb(kernel, data, y, names, settings.key)

    given = to_free(kernel, names, nudge=0.1)
    rival, n = given | found.best, total_weight(kernel, data)

    def noise(params: Free, ratio: Any) -> Array:
        """The λ at which each task's noise has this ratio to its kernel."""
        each = ratio * units.prior_variances(from_free(kernel, params), data)
        each *= units.mean_weights(data) / n
        return each if search.lam.ndim else jnp.exp(jnp.log(each).mean())

    if scalable := scales_tasks(kernel, given):
        sizes = units.prior_variances(kernel, data) * units.mean_weights(data)
        rival = _in_units(rival, jnp.log(search.levels / sizes) / 2)
    lam = noise(rival, found.ratio)
    if not lam_given:
        search = search._replace(lam=lax.stop_gradient(lam))
    elif scalable and ("lam" not in names or search.penalty is not None):
        shortfall = jnp.log(search.lam / lam).mean() / 2  # λ cannot come to B, so B goes to λ
        rival = _in_units(rival, jnp.full(data.num_tasks, shortfall))
    given |= {name: jnp.minimum(given[name], most) for name, most in found.longest.items()}
    if "lam" in names:
        capped = jnp.minimum(search.lam, noise(given, _LOUDEST))
        first = search.lam if search.penalty is not None else capped
        given["lam"] = search.encode(from_free(kernel, given), first)
        rival["lam"] = search.encode(from_free(kernel, rival), lam)
    return (search, given, rival) if lam_given else (search, rival, None)
