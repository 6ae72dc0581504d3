"""The sizes of each task's targets and of its kernel, from which λ and B get their scales."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._base.linalg import divide, magnitude, sqrt
from .._data.dataset import Dataset
from .._data.layouts import Shared
from .._gram.build import build
from .._gram.operators import Gram
from .._kernels.operator import Kernel, Separable
from .._solvers.intercept import Intercept

# The rows on which a kernel's size is measured.
_ROWS = 32
# Tasks share a unit unless their spreads differ twofold, beyond what this many standard errors of
# one observation's logarithm explain.
_SAME, _CHANCE = math.log(2), 4


def evenly(data: Dataset, count: int) -> Int[Array, " a"]:
    """Rows spread evenly through those that have weight."""
    counted = jnp.cumsum(data.weights > 0)
    places = (jnp.arange(count, dtype=float) + 0.5) / count * counted[-1].astype(float)
    return jnp.searchsorted(counted, places.astype(counted.dtype), side="right")


def on_few_rows(kernel: Kernel, data: Dataset) -> Gram:
    """The kernel for every task, on a few rows."""
    return build(kernel, data.X[evenly(data, _ROWS)], Shared(data.num_tasks))


def relatedness(term: Kernel, data: Dataset) -> Float[Array, ""]:
    """The root mean square correlation between different rows. Zero unless it is separable."""
    if not isinstance(term, Separable):
        return jnp.zeros((), data.X.dtype)
    rows = term.input._embed(data.X[evenly(data, _ROWS)])
    K = term.input._block(rows, rows)
    squares = divide(jnp.triu(K, 1), jnp.mean(jnp.diagonal(K))) ** 2
    return jnp.sqrt(2 * squares.mean() + 1e-12)


def prior_variances(kernel: Kernel, data: Dataset) -> Float[Array, " m"]:
    """Each task's mean K(x, x). A task that has none takes the mean of the others'."""
    sizes = on_few_rows(kernel, data).diagonal().mean(0)
    return jnp.where(sizes > 0, sizes, jnp.where(sizes.mean() > 0, sizes.mean(), 1))


def counts(data: Dataset) -> Float[Array, " m"]:
    """How many entries each task has."""
    return data._layout.total((data._entry_weights > 0).astype(data.Y.dtype))


def mean_weights(data: Dataset) -> Float[Array, " m"]:
    means = divide(data._layout.total(data._entry_weights), counts(data))
    return jnp.where(means > 0, means, means.max())


def deviations(data: Dataset, intercept: Intercept) -> Float[Array, "n k"]:
    """The targets less their intercept."""
    layout, weights = data._layout, data._entry_weights
    mass = layout.total(weights)
    level = intercept.level(divide(layout.total(weights * data.Y), mass), mass)
    return jnp.where(weights > 0, data.Y - layout.spread(level), 0)


def spreads(data: Dataset, values: Float[Array, "n k"]) -> Float[Array, " m"]:
    """Each task's weighted root mean square."""
    layout, weights, unit = data._layout, data._entry_weights, magnitude(values)
    return unit * sqrt(divide(layout.total(weights * (values / unit) ** 2), layout.total(weights)))


def relative_units(data: Dataset, sizes: Float[Array, " m"]) -> Float[Array, " m"]:
    """Each task's size over the median task's where that clearly differs, and otherwise one."""
    rows = counts(data)
    known = (sizes > 0) & (rows > 1)
    logs = jnp.log(jnp.where(known, sizes, 1))
    logs -= jnp.sort(jnp.where(known, logs, jnp.max(logs)))[jnp.sum(known) // 2]
    clear = jnp.abs(logs) > _SAME + _CHANCE / jnp.sqrt(jnp.maximum(rows - 1, 1))
    return jnp.exp(jnp.where(known & clear, logs, 0))
