"""Correcting a solve in feature space from the rows themselves, and measuring what is left.

The normal equations are built from rounded moments, so their own residual cannot see what that
rounding lost: light rows beside heavy ones, a quiet output beside a loud one, or a direction that a
task's few rows leave open. The residual from the rows does. Solving for it is a step of the
corrected seminormal equations (Björck, 1987), and the size of the next step estimates the error.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import loops
from .._base.linalg import divide, mm
from .._base.pytree import select
from .._data.layouts import Shared
from .._data.weights import evenly
from .._gram.features import FeatureMap
from . import cg, limits, policy
from .feature_system import FeatureSystem
from .route import Route
from .scales import Scales
from .system import DualSystem, Inverse

# On how many rows every task's predictions are compared.
_ROWS = 128
# The most corrections, and the relative residual that each is solved to.
_ROUNDS, _AIM = 3, 1e-3
# How many tolerances the estimated error may be. The limits below are at least the second many.
_ESTIMATE, _LOOSER = 2, 3
# How far the lift of Nyström's centers may move the predictions, in any precision. It only smooths
# them, as leaving out the closest centers would.
_BIAS = 3e-3
# A derivative is not corrected. It is trusted if stored moments needed no correction, or if
# streamed ones, whose products come from the rows, needed no more than this.
_CLOSE = 1e-2
# How far a further center may move them, where some were lost to rounding.
_MISSED = 1e-2


def refine(
    system: FeatureSystem,
    entries: DualSystem,
    features: FeatureMap,
    inverse: Inverse,
    route: Route,
    y: Float[Array, "n k"],
    V: Float[Array, "p m"],
    pull: Float[Array, "p m"],
) -> tuple[Float[Array, "p m"], Array, Array]:
    """A better V, whether each task's predictions then meet the tolerance, and whether the first V
    was close to it. No derivative.

    `pull` is ΦᵀW(y - ΦV), as the solve found it.
    """
    inputs = lax.stop_gradient((system, entries, features, inverse, y, V, pull))
    system, entries, features, inverse, y, V, pull = inputs
    mean = system.moments.mean if system.intercept.per_task else None
    tol = max(route.tol, limits.TOLERANCES[y.itemsize][1])
    index = evenly(jnp.any(entries.root > 0, 1), _ROWS, offset=0)
    rows = features.at(index)
    of_values = _size(entries, y, mm(rows, V))

    def size(change: Array) -> Array:
        return of_values(mm(rows, change))

    rough = replace(policy.loosened(route, _AIM), by_task=False)
    # A solve that was asked for less is not corrected to more: that would cost several solves.
    enough = max(tol / 3, _ESTIMATE * route.aim)

    def from_rows(V: Array) -> Array:
        return features.contract(entries.relative().weigh(y - features.expand(V)), mean)

    def step(system: FeatureSystem, solve: Callable[[Array], Array], residual: Array) -> Array:
        a, rest = system.split(residual)
        return rest + system.lift(solve(a - system.lower(system.product(rest))))

    def roughly(r: Array) -> Array:
        return cg.solve(system, inverse, rough, r).z

    def estimate(residual: Array) -> Array:
        """By the preconditioner alone, which clears most solves without a pass over the rows."""
        return size(step(system._replace(moments=system.moments.held()), inverse, residual))

    def correct(state: Any) -> Any:
        trial, best, least, _, rounds = state
        residual = system.weigh(from_rows(trial)) - trial
        change = step(system, roughly if route.max_iter else inverse, residual)
        error = size(change)
        again = (error > enough) & (error < least / 2) & (rounds < _ROUNDS)
        # Where rounding rules, each step is noise, and a small one is only luck.
        best, least = select(error < least / 2, (trial, error), (best, jnp.maximum(least, error)))
        return trial + change, best, least, again, rounds + 1

    # A streamed map's products come from the rows already.
    first = estimate(system.weigh(from_rows(V) if features.support is None else pull) - V)
    doubtful = first > enough
    state = V, V, jnp.where(doubtful, jnp.inf, first), doubtful, jnp.int32(0)
    _, V, error, *_ = loops.while_loop(lambda state: state[3], correct, state)
    accurate = error <= _ESTIMATE * tol
    close = ~doubtful
    if (excess := features.excess(V)) is not None:
        close = size(V - state[0]) <= max(_CLOSE, _LOOSER * tol)
        accurate &= estimate(excess) <= max(_BIAS, _LOOSER * tol)
        accurate &= jnp.logical_not(features.is_crowded())
        accurate &= of_values(_beyond(system, entries, features, y, V, index)) <= _MISSED
    return V, accurate, close


def _beyond(
    system: FeatureSystem,
    entries: DualSystem,
    features: FeatureMap,
    y: Array,
    V: Array,
    index: Array,
) -> Float[Array, "a m"]:
    """About how far one more center would move the fit at these rows, if some act as fewer.

    Nothing tells what the lost ones would add. But if the rest leave this much, it may be as much.
    """
    C = entries.weigh(y - features.expand(V))
    mass = jnp.broadcast_to(entries.layout.total(entries.scale), V.shape[1:])
    change = jnp.zeros((len(index), V.shape[1]), V.dtype)
    terms = features.missed(C, features.contract(C), index)
    for (pull, left), B in zip(terms, system.output.parts, strict=True):
        d = jnp.sqrt(jnp.where(mass > 0, mass, mass.max()))
        b, basis = B.eigh(d)
        change += basis.back(basis.into(pull / d[None]) * (b / (1 + b * left))[None]) / d[None]
    return change


def _size(entries: DualSystem, y: Array, fitted: Float[Array, "a m"]) -> Callable[[Array], Array]:
    """From a change in the values at some rows to the worst task's, on the task's own scale."""
    scales, m = Scales.of(entries), fitted.shape[1]

    def centered(values: Array) -> Array:
        return values - values.mean(0, keepdims=True) if entries.intercept.per_task else values

    even = scales._replace(layout=Shared(m), shares=jnp.full((_ROWS, m), 1 / _ROWS, y.dtype))
    own = scales.of_targets(y, entries.groups() is None)
    # Where the targets show no scale, the rows may be too few for the predictions to have a spread.
    spread, magnitude = even.spread(centered(fitted))
    own = jnp.maximum(jnp.where(jnp.isinf(own), magnitude, own), spread)
    return lambda change: jnp.sqrt(jnp.mean(divide(centered(change), own[None]) ** 2, 0).max())
