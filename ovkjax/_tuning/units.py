"""The sizes of each task's targets and of its kernel, from which λ and B get their scales."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._base.linalg import divide, magnitude, sqrt
from .._base.pytree import Node
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._solvers.intercept import Intercept

# The rows on which a kernel's size is measured.
_ROWS = 32
# Tasks share a unit unless their spreads differ twofold, beyond what this many standard errors of
# one observation's logarithm explain.
_SAME, _CHANCE = math.log(2), 4


class Survey(Node):
    """What a search needs to know of all the data, found once.

    Attributes:
        X: a few rows.
        origin: what an intercept takes from the inputs of linear terms, if anything.
        counts, weights: how many entries each task has, and their mean weight.
        rows, n: how many rows have weight, and the sum of that.
    """

    X: Float[Array, "a d"]
    origin: Float[Array, " d"] | None
    counts: Float[Array, " m"]
    weights: Float[Array, " m"]
    rows: Float[Array, ""]
    n: Float[Array, ""]

    @classmethod
    def of(cls, data: Dataset, absorbed: np.ndarray) -> "Survey":
        layout, W = data._layout, data._entry_weights
        counts = layout.total((W > 0).astype(W.dtype))
        means = divide(layout.total(W), counts)
        means = jnp.where(means > 0, means, means.max())
        rows = jnp.sum(data.weights > 0).astype(W.dtype)
        X = data.X[data._evenly(_ROWS)]
        origin = jnp.where(absorbed, X.mean(0), 0) if absorbed.any() else None
        return cls(X, origin, counts, means, rows, data.weights.sum())

    def centered(self, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return X if self.origin is None else X - self.origin[None]

    def diagonal(self, kernel: Kernel) -> Float[Array, " m"]:
        """Each task's mean K(x, x)."""
        return kernel._diagonal(self.X).mean(0)

    def prior_variances(self, kernel: Kernel) -> Float[Array, " m"]:
        """What an intercept leaves of that. A task that has none takes the mean of the others'."""
        sizes = kernel._diagonal(self.centered(self.X)).mean(0)
        return jnp.where(sizes > 0, sizes, jnp.where(sizes.mean() > 0, sizes.mean(), 1))

    def relatedness(self, term: Kernel) -> Float[Array, ""]:
        """The root mean square correlation between different rows. Zero unless it is separable."""
        if not term._all_separable:
            return jnp.zeros((), self.X.dtype)
        k = term._separable_terms[0].input
        rows = k._embed(self.X)
        K = k._block(rows, rows)
        squares = divide(jnp.triu(K, 1), jnp.mean(jnp.diagonal(K))) ** 2
        return jnp.sqrt(2 * squares.mean() + 1e-12)

    def relative_units(self, sizes: Float[Array, " m"]) -> Float[Array, " m"]:
        """Each task's size over the median task's where that clearly differs, and otherwise one."""
        known = (sizes > 0) & (self.counts > 1)
        logs = jnp.log(jnp.where(known, sizes, 1))
        logs -= jnp.sort(jnp.where(known, logs, jnp.max(logs)))[jnp.sum(known) // 2]
        clear = jnp.abs(logs) > _SAME + _CHANCE / jnp.sqrt(jnp.maximum(self.counts - 1, 1))
        return jnp.exp(jnp.where(known & clear, logs, 0))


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
