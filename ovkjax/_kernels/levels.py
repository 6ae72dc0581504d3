"""The intercept of a new task, or of a new position on a curve, as a weighted sum of those known.

Along a curve it is interpolated linearly. Tasks that are indices, or have several features, have no
such order. Theirs comes from ordinary kriging under the tasks' kernel (Cressie, 1993, section 3.2).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._base import lapack
from .._base.linalg import divide, epsilon, log, mm
from .custom import Categorical
from .forms import Sampled
from .supplied import is_supplied, parts

# The known intercepts are noisy. Of these shares of the kernel's variance, the likeliest is theirs.
_NUGGETS = (1e-5, 1e-3, 1e-2, 1e-1)


class Levels(NamedTuple):
    weights: Float[Array, "g m"]  # each row sums to one
    doubt: Float[Array, " g"]  # the variance that would be left if the known ones were exact


def levels_at(
    forms: list[Sampled],
    values: Float[Array, " m"],
    known: Bool[Array, " m"],
    at: Float[Array, "g p"],
) -> Levels:
    """For the output kernels of all the terms, which share their grid."""
    grid, none = forms[0].grid, jnp.zeros(len(at), at.dtype)
    if all(map(_is_curve, forms)):
        return Levels(_interpolation(grid[:, 0], known, at[:, 0]), none)

    def alike() -> Levels:  # as if none were fitted, or one for all
        return Levels(_mean_of(jnp.broadcast_to(known, (len(at), len(known))), at), none)

    differ = jnp.any(known & (values != values[jnp.argmax(known)]))
    kriged = lax.cond(differ, lambda: _kriging(forms, values, known, at), alike)
    same = known[None] & jnp.all(at[:, None] == grid[None], 2)
    met = same.any(1)
    weights = jnp.where(met[:, None], _mean_of(same, at), kriged.weights)
    return Levels(weights, jnp.where(met, 0, kriged.doubt))


def _is_curve(form: Sampled) -> bool:
    coded = is_supplied(form.kernel) or any(isinstance(k, Categorical) for k in parts(form.kernel))
    return form.grid.shape[1] == 1 and not coded


def _mean_of(chosen: Bool[Array, "g m"], like: Array) -> Float[Array, "g m"]:
    weights = chosen.astype(like.dtype)
    return divide(weights, weights.sum(1, keepdims=True))


def _interpolation(grid: Float[Array, " m"], known: Array, at: Float[Array, " g"]) -> Array:
    """Between the nearest known position on each side. Beyond the ends it is level."""
    offsets = at[:, None] - grid[None]

    def nearest(side: Array) -> tuple[Array, Array]:
        distances = jnp.where(known[None] & side, jnp.abs(offsets), jnp.inf)
        weights = _mean_of(side & known[None] & (distances == distances.min(1, keepdims=True)), at)
        return weights, jnp.sum(weights * offsets, 1, keepdims=True)

    (low, back), (high, ahead) = nearest(offsets >= 0), nearest(offsets < 0)
    between = low.any(1, keepdims=True) & high.any(1, keepdims=True)
    return jnp.where(between, low + divide(back, back - ahead) * (high - low), low + high)


def _kriging(forms: list[Sampled], values: Array, known: Array, at: Array) -> Levels:
    ones = known.astype(at.dtype)
    K, cross, prior = _covariances(forms, at)
    K, cross, free = ones[:, None] * K * ones[None], ones[:, None] * cross, ones.sum() - 1
    values = ones * (values - jnp.sum(ones * values) / ones.sum())
    unit = lax.stop_gradient(jnp.max(jnp.abs(values)))

    def factored(nugget: Array) -> tuple[Array, Array, Array]:
        """The factor, the weights of the mean, and the amplitude."""
        L = lapack.cholesky(K + jnp.diag(jnp.where(known, nugget, 1)))
        pull = lapack.cho_solve(L, ones)
        deviations = (values - ones * jnp.sum(pull * values) / pull.sum()) / unit
        return L, pull, jnp.sum(lapack.solve_lower(L, deviations) ** 2) / free

    def misfit(nugget: Array) -> Array:
        L, pull, amplitude = factored(nugget)
        return free * log(amplitude) + lapack.log_determinant(L) + jnp.log(pull.sum())

    rounding = 10 * epsilon(K) * jnp.max(jnp.abs(K).sum(1))
    nuggets = lax.stop_gradient(jnp.maximum(jnp.asarray(_NUGGETS, at.dtype), rounding))
    nugget = nuggets[jnp.nanargmin(lax.stop_gradient(lax.map(misfit, nuggets)))]
    L, pull, amplitude = factored(nugget)
    near = lapack.cho_solve(L, cross)
    rest = 1 - mm(ones, near)
    doubt = prior + nugget - jnp.sum(near * cross, 0) + rest**2 / pull.sum()
    weights = near.T + rest[:, None] * (pull / pull.sum())[None]
    return Levels(weights, unit**2 * amplitude * jnp.maximum(doubt, 0))


def _covariances(forms: list[Sampled], at: Array) -> tuple[Array, Array, Array]:
    """Among the tasks, with the new ones, and of each new one: the mean over the terms, each scaled
    to a variance of one."""
    each = []
    for form in forms:
        K = form.values()
        size = len(forms) * jnp.mean(jnp.diagonal(K))
        each.append([divide(part, size) for part in (K, form.towards(at), form.own(at))])
    K, cross, prior = (sum(group[1:], group[0]) for group in zip(*each, strict=True))
    return K, cross, prior
