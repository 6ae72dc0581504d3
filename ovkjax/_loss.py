"""What a fit needs of a loss, and the three that a string names."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr

from ._base import checks
from ._data.dataset import Dataset
from ._data.layouts import Layout
from ._kernels.base import Parametric
from ._solvers.intercept import Intercept


class Margin:
    """A loss as Newton's method sees it: a function of t, which is y·f for labels, and else f."""

    kinked = False
    # The targets, if the loss is a function of the residuals.
    targets: Array | None = None
    # Then also each task's median, for each entry.
    middle: Any = None
    # For each entry, the change in t over which α changes by 1, and the usual size of α.
    reach: Any = 1
    unit: Any = 1

    def is_convex(self, t: Array) -> Array | bool:
        return True

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        """α, which is minus the first derivative, and the second derivative.

        A loss with a kink is smoothed by an augmented Lagrangian that draws α to `anchor`.
        """
        raise NotImplementedError


class Loss(Parametric):
    # Whether one ridge solve minimises it.
    _is_squared = False
    # Whether the targets are labels of ±1.
    _on_labels = False

    @property
    def _name(self) -> str:
        return type(self).__name__.lower()

    def _value(self, y: Array, f: Array) -> Array:
        raise NotImplementedError

    def _on(self, y: Array, used: Array, layout: Layout) -> Margin:
        """The loss as a function of the predictions for these targets."""
        raise NotImplementedError

    def _check(self, data: Dataset, intercept: Intercept) -> None:
        """Raise if the loss does not suit these concrete data."""

    def _traced_conditions(self, y: Array, used: Array) -> Iterator[checks.Condition]:
        """What a fit must test for itself, if the loss or the targets are traced."""
        return self._conditions()


class Squared(Loss):
    _is_squared = True

    def _value(self, y: Array, f: Array) -> Array:
        return (y - f) ** 2


class OnLabels(Loss, Margin):
    """The maximum of dual(α) - αt over 0 ≤ α ≤ 1."""

    _on_labels = True

    def dual(self, alpha: Array) -> Array:
        raise NotImplementedError

    def _on(self, y: Array, used: Array, layout: Layout) -> Margin:
        return self

    def _check(self, data: Dataset, intercept: Intercept) -> None:
        def least_wrong(xp: Any, y: Any, weights: Any, mask: Any) -> Any:
            return xp.min(xp.where(_used(weights, mask) & (abs(y) != 1), y, np.inf))

        wrong = checks.ask(least_wrong, data.Y, data.weights, data.mask)
        if wrong < np.inf:
            raise ValueError(
                f'loss="{self._name}" needs labels of -1 and +1 in Y, but it holds {wrong:g}. '
                "For labels of 0 and 1, pass 2 * Y - 1."
            )

    def _traced_conditions(self, y: Array, used: Array) -> Iterator[checks.Condition]:
        yield (jnp.abs(y) == 1) | ~used, "Y must hold labels of -1 and +1."


def _used(weights: Any, mask: Any) -> Any:
    return (weights > 0)[:, None] & (True if mask is None else mask)


class Logistic(OnLabels):
    def _value(self, y: Array, f: Array) -> Array:
        return jax.nn.softplus(-y * f)

    def dual(self, alpha: Array) -> Array:
        return entr(alpha) + entr(1 - alpha)

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        alpha = jax.nn.sigmoid(-t)
        return alpha, alpha * jax.nn.sigmoid(t)

    def _check(self, data: Dataset, intercept: Intercept) -> None:
        super()._check(data, intercept)
        if not intercept.fitted:
            return

        def seen(xp: Any, y: Any, weights: Any, mask: Any) -> Any:
            sides = (_used(weights, mask) & (label * y > 0) for label in (1, -1))
            return [side.any(0) if data.task is None else side[:, 0] for side in sides]

        up, down = checks.ask(seen, data.Y, data.weights, data.mask)
        task = np.arange(data.num_tasks) if data.task is None else np.asarray(data.task)
        group = task * intercept.per_task
        pure = np.setxor1d(group[up], group[down])
        if len(pure):
            where = f"task {pure[0]}" if intercept.per_task else "Y"
            raise ValueError(
                f"All labels of {where} are equal, so its logistic intercept would be infinite. "
                'Use intercept=False or "shared", or loss="hinge".'
            )


class Hinge(OnLabels):
    kinked = True

    def _value(self, y: Array, f: Array) -> Array:
        return jnp.maximum(1 - y * f, 0)

    def dual(self, alpha: Array) -> Array:
        return alpha

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        alpha = anchor + stiffness * (1 - t)
        return jnp.clip(alpha, 0, 1), jnp.where((alpha > 0) & (alpha < 1), stiffness, 0)


_NAMED = {loss._name: loss for loss in (Squared(), Hinge(), Logistic())}


def read_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        checks.require(loss._conditions())
        return loss
    if isinstance(loss, str) and loss in _NAMED:
        return _NAMED[loss]
    hint = " Wrap a function in ovk.losses.Custom." if callable(loss) else ""
    raise ValueError(
        f'loss must be "squared", "hinge" or "logistic", or from ovk.losses; got {loss!r}.{hint}'
    )
