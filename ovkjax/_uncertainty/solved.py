"""Covariances by one solve for each entry: slow, but differentiable in everything."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .._base.linalg import divide, mm
from .._base.pytree import Node, assemble, fields_of, static
from .._base.sharding import WHOLE
from .._base.tiles import map_batched
from .._data.dataset import Dataset
from .._data.weights import Counts
from .._gram.nystrom import on_points
from .._kernels.operator import Kernel
from .._loss import read_loss
from .._ridge.arguments import Settings
from .._ridge.model import Model
from .._ridge.noise import uncorrelated
from .._solvers.intercept import Intercept, read_intercept
from .._solvers.options import Solver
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

    @property
    def unshared(self) -> "Source":
        """Without a shared intercept, whose variance is added on its own."""
        if not self.settings.intercept.couples:
            return self
        return self._replace(settings=self.settings._replace(intercept=Intercept()))

    def fitter(self, local: bool = False) -> tuple[Callable[[Array], Model], int]:
        """From other targets to their fit, and how many to take at once."""
        plain = uncorrelated(self.kernel, self.data, self.lam, self.settings.intercept)
        kernel, data, lam = plain[:3]
        gram = self.settings.gram(kernel, data)
        problem = self.settings.pose(gram, data._weights, plain.shift, local=local)
        inverse = problem.inverse(plain.shift) if problem.route.method.neighbors else None

        def fit(y: Array) -> Model:
            solution = problem.solve(plain.targets(y), plain.shift, inverse=inverse)
            return plain.restored(Model._of(kernel, data, lam, solution))

        return fit, problem.solves_at_once()

    def system(self) -> DualSystem:
        """With no kernel matrix stored. λ must be no matrix."""
        data, settings = self.data, self.settings
        gram = settings.solver._gram(self.kernel, data, 0, settings.shards, settings.key)
        return DualSystem.of(gram, data._weights, settings.intercept, self.shift)


class Design(Node):
    """What a file keeps of a `Source`, beside the model: the rows' weights, and no target."""

    mask: Bool[Array, "n k"] | None
    weights: Float[Array, " n"]
    task_weights: Float[Array, " m"] | None
    scales: Float[Array, "n m"] | None
    counts: Counts | None
    intercept: bool | str = static()

    @classmethod
    def of(cls, data: Dataset, intercept: Intercept) -> "Design":
        fitted = "shared" if intercept.couples else intercept.fitted
        return cls(data.mask, data.weights, data._task_weights, data._scales, data._counts, fitted)

    def source(self, model: Model) -> Source:
        """With the default solver. The model is measured from its origin."""
        m = len(model.intercept)
        given: dict[str, Any] = {
            "X": model.X,
            "task": model.task,
            "num_tasks": m,
            "_grid": model._grid,
        }
        given |= {"Y": np.zeros((len(model.X), m if model.task is None else 1), model.X.dtype)}
        given |= {"mask": self.mask, "weights": self.weights, "_scales": self.scales}
        given |= {"_task_weights": self.task_weights, "_counts": self.counts, "_flat": False}
        defaults = {field.name: field.default for field in fields_of(Dataset)}
        data = assemble(Dataset, defaults | given)
        settings = Settings(
            Solver(), read_intercept(self.intercept), read_loss("squared"), None, WHOLE
        )
        return Source(model.kernel, data, model.lam, settings, None)


def solved(source: Source, query: Query) -> Array:
    """The prior covariance with an entry, less a fit to that covariance on the training rows.

    With intercepts the entry is taken relative to its task's mean, which has a finite variance.
    A solve that does not converge gives NaN.
    """
    kernel, data, settings, shift = source.kernel, source.data, source.settings, source.shift
    layout, n = data._layout, len(data.X)
    fit, each = source.fitter()[0], jnp.diagonal(shift) if shift.ndim == 2 else shift
    scale = data._weights.dense(layout.width) / layout.spread(each)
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
        if shift.ndim == 2:  # the mean's noise is related to the other outputs'
            related = mm(contrast[:n], data._covariance(shift - jnp.diag(each)))
            y = y.at[:n].add(divide(related, data.weights[:, None]))
        model = fit(jnp.where(scale > 0, y[:n], 0))
        fitted = model.predict(query.X, query.task)
        c = y.ravel()[entries] - fitted.ravel() + own[tasks]
        c *= jnp.where(model.info.converged, 1, jnp.nan)
        return c if query.whole else c[q]

    c = map_batched(column, jnp.arange(len(entries)), _AT_ONCE)
    if source.centers is not None:
        Q = gram.submatrix(entries, entries) if query.whole else gram.diagonal().ravel()[entries]
        c += prior_of(kernel, query).reshape(c.shape) - Q
    return c.reshape(query.shape * (2 if query.whole else 1))
