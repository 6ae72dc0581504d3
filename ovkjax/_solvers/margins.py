"""Losses as Newton's method sees them: functions of t, which is y·f for labels and otherwise f."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr

from .._base import checks
from .._data.dataset import Dataset
from .intercept import Intercept


class Margin:
    """A loss of labels is the maximum of dual(α) - αt over 0 ≤ α ≤ 1."""

    kinked = False
    # The targets, if the loss is a function of the residuals; and the t over which α changes by 1.
    targets: Array | None = None
    reach: Any = 1

    def is_convex(self, t: Array) -> Array | bool:
        return True

    def value(self, t: Array) -> Array:
        raise NotImplementedError

    def dual(self, alpha: Array) -> Array:
        raise NotImplementedError

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        """α, which is minus the first derivative, and the second derivative.

        A loss with a kink is smoothed by an augmented Lagrangian that draws α to `anchor`.
        """
        raise NotImplementedError


class Logistic(Margin):
    def value(self, t: Array) -> Array:
        return jax.nn.softplus(-t)

    def dual(self, alpha: Array) -> Array:
        return entr(alpha) + entr(1 - alpha)

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        alpha = jax.nn.sigmoid(-t)
        return alpha, alpha * jax.nn.sigmoid(t)


class Hinge(Margin):
    kinked = True

    def value(self, t: Array) -> Array:
        return jnp.maximum(1 - t, 0)

    def dual(self, alpha: Array) -> Array:
        return alpha

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        alpha = anchor + stiffness * (1 - t)
        return jnp.clip(alpha, 0, 1), jnp.where((alpha > 0) & (alpha < 1), stiffness, 0)


class Clipped(Margin):
    """α is twice the residual, within bounds. If `kinked`, it jumps between them instead."""

    targets: Array

    def __init__(self, y: Array, low: Array, high: Array, reach: Array, kinked: bool) -> None:
        self.targets, self.low, self.high, self.reach, self.kinked = y, low, high, reach, kinked

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        gain = stiffness / self.reach if self.kinked else 2
        alpha = self.kinked * anchor + gain * (self.targets - t)
        inside = (alpha > self.low) & (alpha < self.high)
        return jnp.clip(alpha, self.low, self.high), jnp.where(inside, gain, 0).astype(t.dtype)


MARGINS = {"hinge": Hinge(), "logistic": Logistic()}


def check_labels(data: Dataset, loss: str, intercept: Intercept) -> None:
    if checks.is_traced(data):
        return

    def survey(xp: Any, y: Any, weights: Any, mask: Any) -> Any:
        used = (weights > 0)[:, None] & (True if mask is None else mask)
        wrong = xp.min(xp.where(used & (abs(y) != 1), y, np.inf))
        signs = used & (y > 0), used & (y < 0)
        return wrong, [side.any(0) if data.task is None else side[:, 0] for side in signs]

    wrong, signs = checks.ask(survey, data.Y, data.weights, data.mask)
    if wrong < np.inf:
        raise ValueError(
            f'loss="{loss}" needs labels of -1 and +1 in Y, but it holds {wrong:g}. '
            "For labels of 0 and 1, pass 2 * Y - 1."
        )
    if loss != "logistic" or not intercept.fitted:
        return
    task = np.arange(data.num_tasks) if data.task is None else np.asarray(data.task)
    group = task * intercept.per_task
    pure = np.setxor1d(group[signs[0]], group[signs[1]])
    if len(pure):
        where = f"task {pure[0]}" if intercept.per_task else "Y"
        raise ValueError(
            f"All labels of {where} are equal, so its logistic intercept would be infinite. "
            'Use intercept=False or "shared", or loss="hinge".'
        )
