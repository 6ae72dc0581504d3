"""Covariances by one solve for each entry: slow, but differentiable in everything."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._base.linalg import divide
from .._base.pytree import Node
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._gram.nystrom import on_points
from .._kernels.operator import Kernel
from .._ridge.arguments import Settings
from .._ridge.model import Model
from .._solvers.system import DualSystem
from .query import Query, prior_of

_AT_ONCE = 16


class Source(Node):
    """The arguments of a fit, and its centers under Nyström."""

    kernel: Kernel
    data: Dataset
    lam: Float[Array, " *m"]
    settings: Settings
    centers: Float[Array, "c d"] | None

    @property
    def shift(self) -> Array:
        return self.data._shift(self.lam)

    def system(self) -> DualSystem:
        """With no kernel matrix stored."""
        data, settings = self.data, self.settings
        gram = settings.solver._gram(self.kernel, data, 0, settings.shards, settings.key)
        return DualSystem.of(gram, data._weights, settings.intercept, self.shift)


def solved(source: Source, query: Query) -> Array:
    """The prior covariance with an entry, less a fit to that covariance on the training rows.

    With intercepts the entry is taken relative to its task's mean, which has a finite variance.
    A solve that does not converge gives NaN.
    """
    kernel, data, settings, shift = source.kernel, source.data, source.settings, source.shift
    layout, n = data._layout, len(data.X)
    problem = settings.pose(settings.gram(kernel, data), data._weights, shift)
    scale = data._weights.dense(layout.width) / layout.spread(shift)
    gram, entries = query.beside(kernel, data.X, data.task)
    if source.centers is not None:
        gram = on_points(gram, source.centers).on_entries()
    shape = (n + len(query.X) * (1 if data.task is None else query.layout.width), layout.width)
    tasks = query.spread(jnp.arange(layout.count)).ravel()
    level = divide(float(settings.intercept.fitted), layout.total(scale))

    def column(q: Array) -> Array:
        own = jnp.where(jnp.arange(layout.count) == tasks[q], level, 0)
        contrast = jnp.zeros(shape, scale.dtype).at[:n].set(-scale * layout.spread(own))
        y = gram.matvec(contrast.ravel().at[entries[q]].add(1).reshape(shape))
        solution = problem.solve(jnp.where(scale > 0, y[:n], 0), shift)
        fitted = Model._of(kernel, data, source.lam, solution).predict(query.X, query.task)
        c = y.ravel()[entries] - fitted.ravel() + own[tasks]
        c *= jnp.where(solution.info.converged, 1, jnp.nan)
        return c if query.whole else c[q]

    c = map_batched(column, jnp.arange(len(entries)), _AT_ONCE)
    if source.centers is not None:
        Q = gram.submatrix(entries, entries) if query.whole else gram.diagonal().ravel()[entries]
        c += prior_of(kernel, query).reshape(c.shape) - Q
    return c.reshape(query.shape * (2 if query.whole else 1))
