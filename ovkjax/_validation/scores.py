"""Held-out errors over a grid of λ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import checks
from .._base.autodiff import known_value
from .._base.linalg import divide
from .._base.pytree import Node, take
from .._base.tiles import length, map_batched
from .._data.dataset import Dataset
from .._data.layouts import Layout
from .._data.splits import Splits
from .._gram.semidefinite import whole_conditions
from .._kernels.operator import Kernel
from .._ridge.arguments import Settings
from .._ridge.fit import prepare
from .._ridge.model import Model
from .._ridge.problem import Problem
from .._solvers.options import Direct
from .._solvers.route import SolveInfo, worst_of
from .loo import leave_one_out
from .smoother import by_smoother, smoother_losses

# The relative error beyond which a gradient is NaN.
_MOST_ROUNDING = 0.02


class Score(Node):
    """Each task's weighted sum of held-out losses, and the sum of their weights."""

    losses: Float[Array, "*l m"]
    weights: Float[Array, "*l m"]
    info: SolveInfo

    @classmethod
    def of(cls, losses: Array, weights: Array, layout: Layout, info: SolveInfo) -> "Score":
        return cls(layout.total(weights * losses), layout.total(weights), info)

    @classmethod
    def of_model(cls, model: Model, test: Dataset, settings: Settings) -> "Score":
        losses = settings.pointwise(test.Y, model._at(test, settings.shards))
        losses = jnp.where(test._entry_weights > 0, losses, 0)
        return cls.of(losses, test._entry_weights, test._layout, model.info)

    def mean(self) -> Float[Array, " *l"]:
        return _mean(self.losses.sum(-1), self.weights.sum(-1), self.info.converged)

    def task_means(self) -> Float[Array, "*l m"]:
        return _mean(self.losses, self.weights, self.info.converged[..., None])


def _mean(losses: Array, weights: Array, converged: Array) -> Array:
    # A sum lets the failed solve's NaN through to the gradient, which `where` would make zero.
    failed = jnp.where(converged & (weights > 0), 0, jnp.nan).astype(losses.dtype)
    return divide(losses, weights) + failed


def over_splits(score: Callable[[Dataset, Dataset], Score], splits: Splits, data: Dataset) -> Score:
    """The sum of `score(train, test)`, one split at a time."""
    stacked = splits.stacked(data)
    if length(stacked) == 1:
        return score(*take(stacked, 0).apply(data))
    each = lax.map(jax.checkpoint(lambda one: score(*one.apply(data)), prevent_cse=False), stacked)
    return Score(each.losses.sum(0), each.weights.sum(0), worst_of(each.info))


def refit_scores(
    kernel: Kernel, train: Dataset, test: Dataset, n: Array, lams: Array, settings: Settings
) -> Score:
    """Fit the training data at each shift nλ, and score the test data."""
    if by_smoother(kernel, train, test, lams, settings):
        losses, info = smoother_losses(kernel, train, test, n, lams, settings)
        return Score(losses, jnp.full_like(losses, test.weights.sum()), info)
    model_at, batch = prepare(kernel, train, n, lams, settings)

    def score(lam: Array) -> Score:
        return Score.of_model(model_at(lam), test, settings)

    if len(lams) == 1:
        return jax.tree.map(lambda leaf: leaf[None], score(lams[0]))
    return map_batched(score, lams, batch)


def check_exact(settings: Settings, what: str) -> None:
    if settings.loss != "squared":
        raise ValueError(f"{what} is exact only for the squared loss. Validate on folds instead.")
    if settings.options.method not in ("auto", "direct"):
        raise ValueError(
            f"{what} needs an exact factorisation, which {type(settings.solver).__name__} does not "
            "have. Leave out solver=, or validate on folds or a hold-out set instead."
        )


def pose_exactly(kernel: Kernel, data: Dataset, shift: Array, settings: Settings) -> Problem:
    settings = settings._replace(solver=Direct())
    gram, weights = settings.gram(kernel, data), data._weights
    if conditions := list(whole_conditions(kernel, gram, weights, shift)):
        weights = weights._replace(rows=checks.poison(weights.rows, conditions))
    return settings.pose(gram, weights, shift, purpose="inverse")


def within_precision(value: Array, problem: Problem, shift: Array) -> Array:
    """The value, with a derivative of NaN if rounding in the factorisation would spoil that."""

    def marked(inputs: tuple[Array, Any]) -> Array:
        value, inverse = inputs
        return value * jnp.where(inverse.rounding() > _MOST_ROUNDING, jnp.nan, 1).astype(
            value.dtype
        )

    return known_value(marked, (value, problem.inverse(shift)), value)


def loo_score(problem: Problem, y: Array, shift: Array) -> Score:
    residuals, weights, info = leave_one_out(problem, y, shift)
    return Score.of(residuals**2, weights, problem.gram.layout, info)
