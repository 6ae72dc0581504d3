"""Held-out errors over a grid of λ, and the two criteria that are such errors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._base import loops
from .._base.linalg import divide
from .._base.pytree import Node, select, take
from .._base.tiles import length, map_batched, pad_rows
from .._data.dataset import Dataset
from .._data.layouts import Layout
from .._data.splits import Folds, Splits
from .._kernels.operator import Kernel
from .._ridge.arguments import Settings
from .._ridge.criterion import Case, Criterion, ExactCriterion, Examined
from .._ridge.fit import prepare
from .._ridge.model import Model
from .._ridge.noise import Uncorrelated, uncorrelated
from .._ridge.problem import Problem
from .._solvers.route import SolveInfo, worst_of
from .loo import leave_one_out
from .smoother import by_smoother, smoother_losses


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
        losses = settings.loss._value(test.Y, model._at(test, settings.shards))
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
    one = jax.checkpoint(lambda split: score(*split.apply(data)), prevent_cse=False)
    stacked = splits.stacked(data)
    if length(stacked) == 1:  # nothing is gained by computing it again for a gradient
        return score(*take(stacked, 0).apply(data))
    each = lax.map(one, stacked)
    return Score(each.losses.sum(0), each.weights.sum(0), worst_of(each.info))


def refit_scores(
    kernel: Kernel,
    train: Dataset,
    test: Dataset,
    n: Array,
    lams: Array,
    settings: Settings,
    restored: Callable[[Model], Model] = lambda model: model,
) -> Score:
    """Fit the training data at each shift nλ, and score the test data."""
    if by_smoother(kernel, train, test, lams, settings):
        losses, info = smoother_losses(kernel, train, test, n, lams, settings)
        return Score(losses, jnp.full_like(losses, test.weights.sum()), info)
    model_at, route = prepare(kernel, train, n, lams, settings)

    def score(lam: Array) -> Score:
        return Score.of_model(restored(model_at(lam)), test, settings)

    if route and route.max_iter and not route.in_features and route.batch < len(lams):
        return _downwards(score, lams, route.batch)
    return map_batched(score, lams, route.batch if route else 1)


def _downwards(score: Callable[[Array], Score], lams: Array, batch: int) -> Score:
    """From the greatest λ down, as far as solves succeed. A smaller λ is harder still, and may
    take hundreds of passes to fail. So it takes the failure of the last, and solves an easy one."""
    order = jnp.argsort(-lams)

    def step(state: tuple[SolveInfo, Array], some: Array) -> tuple[Any, Score]:
        last, begun = state
        hopeless = begun & ~last.converged
        scores = map_batched(score, jnp.where(hopeless, lams.max(), some), batch)
        info = select(hopeless, last, scores.info)
        return (take(info, -1), begun | info.converged.any()), scores._replace(info=info)

    none = SolveInfo(jnp.asarray(True), jnp.zeros((), lams.dtype), jnp.int32(0))
    batches = -(-len(lams) // batch)
    grid = pad_rows(lams[order], batches * -(-len(lams) // batches)).reshape(batches, -1)
    scores = loops.scan(jax.checkpoint(step, prevent_cse=False), (none, jnp.asarray(False)), grid)
    places = jnp.argsort(order)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[places], scores[1])


def loo_score(problem: Problem, y: Array, shift: Array) -> Score:
    residuals, weights, info = leave_one_out(problem, y, shift)
    return Score.of(residuals**2, weights, problem.gram.layout, info)


class LeaveOneOut(ExactCriterion):
    def of(self, problem: Problem, y: Array, inverse: Any, plain: Uncorrelated) -> Examined:
        residuals, weights, info = leave_one_out(problem, y, plain.shift, inverse)
        score = Score.of(plain.residuals(residuals) ** 2, weights, problem.gram.layout, info)
        return Examined(score.mean(), score.info)


class Holdout(Criterion):
    splits: Splits

    @property
    def use(self) -> dict[str, Any] | None:
        return {"folds": self.splits.count} if isinstance(self.splits, Folds) else None

    def examine(self, case: Case) -> Examined:
        kernel, data, lam, settings = case

        def score(train: Dataset, test: Dataset) -> Score:
            n = data.weights.sum()
            plain = uncorrelated(kernel, train, lam, settings.intercept, n)
            return refit_scores(*plain[:2], test, n, plain.lam[None], settings, plain.restored)

        scores = over_splits(score, self.splits, data)
        return Examined(scores.mean()[0], take(scores.info, 0))
