"""Losses for `fit`, `sweep`, `tune` and `objectives.holdout`, beyond those named by a string.

Each replaces the squared error, and is minimised by Newton's method, one ridge solve a step. The
fit has first derivatives in everything, a loss's own number included.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._base import checks
from ._base.linalg import full_precision
from ._base.pytree import parameter, static
from ._data.dataset import Dataset
from ._data.layouts import Layout
from ._kernels.base import Parameter, check_scalar
from ._kernels.custom import check_function
from ._kernels.supplied import explaining
from ._loss import Loss, Margin
from ._solvers.intercept import Intercept

__all__ = ["Custom", "Huber", "Quantile"]

# A loss of one's own is checked for convexity at this many targets and predictions.
_CHECKED = 65


class _Clipped(Margin):
    """α is twice the residual, within bounds. If `kinked`, it jumps between them instead."""

    targets: Array

    def __init__(
        self, y: Array, used: Array, layout: Layout, low: Array, high: Array, kinked: bool
    ) -> None:
        self.targets, self.low, self.high, self.kinked = y, low, high, kinked
        self.middle, spread = _middle_and_spread(lax.stop_gradient(y), used, layout)
        if kinked:
            self.reach = spread
        else:
            self.unit = jnp.minimum(2 * spread, lax.stop_gradient(high))
            self.reach = jnp.maximum(spread / self.unit, 1)

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        gain = stiffness / self.reach if self.kinked else 2
        alpha = self.kinked * anchor + gain * (self.targets - t)
        inside = (alpha > self.low) & (alpha < self.high)
        return jnp.clip(alpha, self.low, self.high), jnp.where(inside, gain, 0).astype(t.dtype)


def _middle_and_spread(y: Array, used: Array, layout: Layout) -> tuple[Array, Array]:
    """Each task's median, and that of the distances from it that are not zero, so that neither a
    wild target nor another task's units set its scale. A task that shows none takes the least."""
    middle = jnp.broadcast_to(layout.spread(layout.median(y, used)), y.shape)
    spread = layout.median(jnp.abs(y - middle), used & (y != middle))
    least = jnp.min(spread, where=spread > 0, initial=jnp.inf)
    return middle, layout.spread(
        jnp.where(spread > 0, spread, jnp.where(least < jnp.inf, least, 1))
    )


class Huber(Loss):
    """r² for |r| ≤ δ, and 2δ|r| - δ² beyond, so that a wild target pulls no harder than one at δ.

    Args:
        delta: δ, in y's units. About 1.35 deviations of the ordinary noise is usual.

    Example:
        >>> kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(1))
        >>> data = ovk.dataset([1.0, 2.0, 3.0, 4.0], [1.0, 50.0, 3.0, 4.0])
        >>> print(ovk.fit(kernel, data, 1e-4, loss=ovk.losses.Huber(0.1)).predict([1.0]).round(1))
        [1.]
    """

    delta: Parameter = parameter("positive", default=1.0)

    def _check_structure(self) -> None:
        check_scalar(self.delta, "delta")

    def _value(self, y: Array, f: Array) -> Array:
        size, delta = jnp.abs(y - f), self.delta.astype(f.dtype)
        return jnp.where(size <= delta, (y - f) ** 2, delta * (2 * size - delta))

    def _on(self, y: Array, used: Array, layout: Layout) -> Margin:
        most = 2 * self.delta.astype(y.dtype)
        return _Clipped(y, used, layout, -most, most, kinked=False)


class Quantile(Loss):
    """max(τr, (τ - 1)r) for r = y - f. About a share τ of the targets then lies below the fit.

    The loss is in y's units and not their square, so a good λ depends on those units.

    Args:
        tau: τ, between 0 and 1. `vmap` over it gives several quantiles, which may cross.

    Example:
        >>> kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(1))
        >>> data = ovk.dataset(np.ones(5), [1.0, 2.0, 3.0, 4.0, 5.0])
        >>> print(ovk.fit(kernel, data, 1e-4, loss=ovk.losses.Quantile(0.7)).predict([1]).round(1))
        [4.]
    """

    tau: Parameter = parameter("real", default=0.5)

    def _check_structure(self) -> None:
        check_scalar(self.tau, "tau")

    def _own_conditions(self) -> Iterator[checks.Condition]:
        tau = checks.concrete(self.tau)
        yield (tau > 0) & (tau < 1), "tau must lie strictly between 0 and 1."

    def _value(self, y: Array, f: Array) -> Array:
        tau = self.tau.astype(f.dtype)
        return jnp.maximum(tau * (y - f), (tau - 1) * (y - f))

    def _on(self, y: Array, used: Array, layout: Layout) -> Margin:
        tau = self.tau.astype(y.dtype)
        return _Clipped(y, used, layout, tau - 1, tau, kinked=True)


class Custom(Loss):
    """A loss of your own, which must be convex and twice differentiable in the prediction.

    The search starts from predictions of zero, where the loss must be finite. One that is found not
    to be convex is refused, or under `jit` leaves `info.converged` false.

    Args:
        function: `function(y, prediction)`, from two scalars to one, in JAX. A new function object
            means a new compilation.

    Example:
        >>> poisson = ovk.losses.Custom(lambda y, f: jnp.exp(f) - y * f)
        >>> kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(1))
        >>> model = ovk.fit(kernel, ovk.dataset([1.0, 1.0], [2.0, 4.0]), 1e-4, loss=poisson)
        >>> print(jnp.exp(model.predict([1.0])).round(1))
        [3.]
    """

    function: Callable[[Array, Array], Any] = static()

    def _check_structure(self) -> None:
        check_function(self.function, "function")

    def _derivative(self, order: int, y: Array, f: Array) -> Array:
        def one(y: Array, f: Array) -> Array:
            value = jnp.asarray(self.function(y, f), f.dtype)
            if value.ndim:
                raise ValueError(f"A loss must return a scalar; got shape {value.shape}.")
            return value

        for _ in range(order):
            one = jax.grad(one, 1)
        with full_precision(), explaining("The loss"):
            return jnp.vectorize(one)(y, f)

    def _value(self, y: Array, f: Array) -> Array:
        return self._derivative(0, y, f)

    def _on(self, y: Array, used: Array, layout: Layout) -> Margin:
        return _Smooth(self, jnp.where(used, y, y.ravel()[jnp.argmax(used)]), used)

    def _check(self, data: Dataset, intercept: Intercept) -> None:
        with jax.ensure_compile_time_eval():
            targets = np.asarray(data.Y)[np.asarray(data._entry_weights > 0)]
            y = np.quantile(targets, np.linspace(0, 1, _CHECKED)).astype(targets.dtype)
            f = np.linspace(min(y[0], -1), max(y[-1], 1), _CHECKED, dtype=y.dtype)
            y, f = np.meshgrid(y, f)
            bent = checks.concrete(_bent(self._derivative(2, jnp.asarray(y), jnp.asarray(f))))
        if not checks.is_traced(bent) and bent.any():
            raise ValueError(
                f"The loss is not convex: it bends downwards at y = {y[bent][0]:.3g} "
                f"and a prediction of {f[bent][0]:.3g}. For wild targets, use losses.Huber."
            )


def _bent(curvature: Array) -> Array:
    """Whether each second derivative is negative beyond rounding."""
    largest = jnp.max(jnp.where(jnp.isfinite(curvature), jnp.abs(curvature), 0))
    return curvature < -100 * jnp.finfo(curvature.dtype).eps * largest


class _Smooth(Margin):
    def __init__(self, loss: Custom, y: Array, used: Array) -> None:
        self.loss, self.y, self.used = loss, y, used

    def slopes(self, t: Array, anchor: Array, stiffness: Array) -> tuple[Array, Array]:
        t = jnp.where(self.used, t, 0)
        slope, curvature = (self.loss._derivative(order, self.y, t) for order in (1, 2))
        return jnp.where(self.used, -slope, 0), jnp.where(self.used, curvature, 0)

    def is_convex(self, t: Array) -> Array:
        return ~jnp.any(_bent(self.slopes(t, t, t)[1]))
