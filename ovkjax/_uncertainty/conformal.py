"""Bands from the errors on held-out rows: split conformal prediction."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.linalg import sqrt
from .._base.programs import is_eager, program
from .._base.pytree import Node
from .._data.dataset import Dataset
from .._data.layouts import Layout
from .._ridge.model import Model
from .functions import Draws
from .posterior import Posterior
from .reuse import was_fitted


class Band(Node):
    """What `conformal` returns.

    Attributes:
        model: The model or posterior that the band surrounds.
        coverage: The share of new observations that it is made to hold.
        radius: Each task's half width: in y's units around a model, and in standard deviations of
            a new observation around a posterior.
    """

    model: Model | Posterior
    coverage: Float[Array, ""]
    radius: Float[Array, " m"]

    def interval(self, X: Any, task: Any = None) -> tuple[Array, Array]:
        """The lower and upper ends at `X`, each shaped like the model's `predict(X, task)`."""
        mean, unit = _center_and_unit(self.model, X, task)
        model, radius = model_of(self.model), self.radius.astype(mean.dtype)
        if (task := model._read_task(task, len(mean))) is not None:
            radius = radius.reshape(-1, model._targets)[task] if model._targets else radius[task]
        radius = jnp.broadcast_to(radius, mean.shape)
        endless = jnp.isinf(radius) | jnp.isinf(unit)
        half = jnp.where(endless, jnp.inf, jnp.where(endless, 0, radius) * unit)
        return mean - half, mean + half


def conformal(model: Model | Posterior, held_out: Dataset, coverage: Any = 0.9) -> Band:
    """A band around `model` that holds a new observation with probability at least `coverage`.

    The guarantee is for each task, on average over inputs, and needs only that new rows are drawn
    as the held-out ones were, and that neither the fit nor its tuning saw those. It holds for a
    wrong kernel too. Around a posterior the band follows the standard deviation, so it is wider
    where the data are thin. Around a model it has one width for each task.

    A task's radius is the ⌈(k + 1)·coverage⌉-th smallest of its k errors. With too few for that it
    is infinite, and a warning says how many are needed. A row of weight 0 is left out, and every
    other counts once.

    Args:
        model: A fitted model, or a posterior.
        held_out: Rows that were not fitted, in any layout. An eager call refuses any that were.
        coverage: Between 0 and 1.

    Example:
        >>> import jax.numpy as jnp, ovkjax as ovk
        >>> X = jnp.linspace(0, 3, 40)[:, None]
        >>> kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
        >>> model = ovk.fit(kernel, ovk.dataset(X[::2], jnp.sin(X[::2, 0])), 1e-3)
        >>> band = ovk.conformal(model, ovk.dataset(X[1::2], jnp.sin(X[1::2, 0])), 0.9)
        >>> low, high = band.interval(jnp.array([[1.0]]))
        >>> bool(low[0] < jnp.sin(1.0) < high[0])
        True
    """
    if not isinstance(model, Model | Posterior):
        raise TypeError(f"conformal takes a Model or a Posterior, not {type(model).__name__}.")
    if not isinstance(held_out, Dataset):
        raise TypeError("held_out must be a Dataset: use ovkjax.dataset(X, Y).")
    coverage, m = read_coverage(coverage), model_of(model).intercept.shape[-1]
    if held_out.num_tasks > m or (held_out.task is None and held_out.num_tasks < m):
        raise ValueError(f"held_out has {held_out.num_tasks} tasks, but the model has {m}.")
    held_out = model_of(model)._aligned(held_out, "held_out")._replace(num_tasks=m)
    mean, unit = _center_and_unit(model._local, held_out.X, held_out.task)
    residuals = held_out.Y - mean.reshape(held_out.Y.shape)
    if is_eager(model, held_out) and was_fitted(model_of(model)._local, held_out, residuals):
        raise ValueError(
            "held_out has rows that the model was fitted to. Their errors are too small, so the "
            "band would be too narrow. Set some rows aside before the fit, and pass only those."
        )
    errors = jnp.abs(residuals)
    scores = jnp.where(errors == 0, 0, errors / unit.reshape(errors.shape))
    weights = held_out._weights._replace(tasks=None).dense(errors.shape[1])
    radius = radii(scores, jnp.broadcast_to(weights > 0, errors.shape), held_out._layout, coverage)
    return Band(model, jnp.asarray(coverage, radius.dtype), radius)


def read_coverage(coverage: Any) -> Any:
    coverage = checks.read_floats(coverage, "coverage") if is_eager(coverage) else coverage
    if np.ndim(coverage):
        raise ValueError("coverage is one number. For several, use jax.vmap.")
    if is_eager(coverage) and not 0 < coverage < 1:
        hint = f" For {coverage:g}%, pass {coverage / 100:g}." if 1 < coverage < 100 else ""
        raise ValueError(f"coverage must lie strictly between 0 and 1, not {coverage:g}.{hint}")
    return coverage


def radii(scores: Any, seen: Any, layout: Layout, coverage: Any) -> Float[Array, " m"]:
    """Each task's conformal quantile of its seen scores. It warns where there are too few."""
    radius, counts, short = quantiles(scores, seen, layout, coverage)
    if is_eager(short, coverage) and short.any():
        tasks, level = np.flatnonzero(short), float(coverage)
        which = ", ".join(f"task {t} has {counts[t]}" for t in tasks[:5])
        more = f", and {len(tasks) - 5} more have too few" if len(tasks) > 5 else ""
        checks.warn(
            f"A coverage of {level:g} needs {math.ceil(level / (1 - level) * (1 - 1e-6))} held-out "
            f"rows for a task, but {which}{more}. The band is infinite there."
        )
    return radius


@program
def quantiles(
    scores: Array, seen: Array, layout: Layout, coverage: Array
) -> tuple[Float[Array, " m"], Int[Array, " m"], Bool[Array, " m"]]:
    """Each task's radius, its count of scores, and whether those are too few."""

    def rank(counts: Array) -> Array:
        # 10 × 0.9 must be 9, however 0.9 was rounded.
        wanted = (counts + 1) * coverage
        return jnp.ceil(wanted * (1 - 2 * jnp.finfo(wanted.dtype).eps)).astype(counts.dtype)

    radius, counts = layout.ranked(scores, seen, rank)
    short = rank(counts) > counts
    radius = jnp.where(short, jnp.inf, radius)
    return jnp.where((coverage > 0) & (coverage < 1), radius, jnp.nan), counts, short


def model_of(holder: Any) -> Any:
    """The model of a posterior, its draws or a band. Anything else is returned as it is."""
    return model_of(holder.model) if isinstance(holder, Posterior | Draws | Band) else holder


def _center_and_unit(model: Model | Posterior, X: Any, task: Any) -> tuple[Array, Array]:
    mean = model_of(model).predict(X, task)
    if isinstance(model, Posterior):
        return mean, sqrt(model.variance(X, task, noise=True))
    return mean, jnp.ones_like(mean)
