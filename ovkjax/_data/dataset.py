"""Training data in its three layouts."""

from collections.abc import Iterator
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.padding import resized
from .._base.pytree import Node, static, take
from .._base.segments import lookup
from .._base.sharding import put_beside
from .arrays import (
    task_condition,
)
from .grid import Grid
from .layouts import Layout, layout_of
from .names import Names, order_of
from .origin import centered
from .weights import Counts, Weights, evenly


class Dataset(Node):
    """Inputs and targets, as made by `dataset`.

    Attributes:
        X: the inputs.
        Y: the targets, zero where not observed. It has one column in the per-task layout.
        mask: true where observed, or None if every entry is.
        task: each row's task in the per-task layout, else None.
        weights: each row's weight.
        num_tasks: m.
    """

    X: Float[Array, "n d"]
    Y: Float[Array, "n k"]
    mask: Bool[Array, "n k"] | None
    task: Int[Array, " n"] | None
    weights: Float[Array, " n"]
    num_tasks: int = static()
    _task_weights: Float[Array, " m"] | None
    _counts: Counts | None
    _flat: bool = static()
    # Each entry's weight over its row's, if they differ. There is then a mask.
    _scales: Float[Array, "n m"] | None = None
    # The shape of one input, if it is not a vector. X holds it flattened.
    _shape: tuple[int, ...] | None = static(default=None)
    # q, if each task has several targets. Task t's are then the outputs from tq on.
    _targets: int = static(default=0)
    # What rounding left of X, if some column is far from zero.
    _rest: Float[Array, "n d"] | None = None
    # The columns of X and of Y, if they came as frames.
    _input_names: Names = static(default=None)
    _output_names: Names = static(default=None)
    # Where the rows lie on a product of axes, if they do.
    _grid: Grid | None = None
    # Inside a call with a matrix λ: what the system's diagonal leaves of a row's noise.
    _noise: Float[Array, "m m"] | None = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("Make a Dataset with ovk.dataset(X, Y), in lower case.")

    @property
    def layout(self) -> Literal["complete", "masked", "per-task"]:
        if self.task is not None:
            return "per-task"
        return "complete" if self.mask is None else "masked"

    @property
    def _layout(self) -> Layout:
        return layout_of(self.task, self.num_tasks)

    @property
    def _weights(self) -> Weights:
        equal = self._grid is not None and self._grid.once
        weights = Weights(self.weights, self._task_weights, equal=equal)
        if self.task is not None and self._task_weights is not None:
            weights = Weights(self.weights * lookup(self._task_weights, self.task))
        if self.mask is None:
            return weights
        if self._scales is None:
            return weights.times(self.mask.astype(self.Y.dtype), self._counts)
        counts = self._counts and self._counts._replace(missing=self.mask.size)
        return weights.times(jnp.where(self.mask, self._scales, 0), counts)

    @property
    def _entry_weights(self) -> Float[Array, "n k"]:
        return self._weights.dense(self._layout.width)

    def _shift(self, lam: Array) -> Array:
        """nλ, where n is the sum of the rows' weights."""
        return jnp.sum(self.weights) * lam

    def _covariance(self, shift: Float[Array, "m m"]) -> Float[Array, "m m"]:
        """Of a row of weight one. A task's weight divides its variance, and not a correlation."""
        if self._task_weights is None:
            return shift
        return shift / jnp.sqrt(jnp.outer(self._task_weights, self._task_weights))

    def _rows(self, index: Int[Array, " a"], copies: Float[Array, " a"]) -> "Dataset":
        """These rows, with their weights multiplied by `copies`."""
        X, Y, mask, task, weights = take(
            (self.X, self.Y, self.mask, self.task, self.weights), index
        )
        rows = self._replace(X=X, Y=Y, mask=mask, task=task, weights=weights * copies)
        scales, rest = take((self._scales, self._rest), index)
        return rows._replace(
            _scales=scales, _rest=rest, _grid=self._grid and self._grid.take(index)
        )

    def _padded(self, rows: int, observed: bool = True) -> "Dataset":
        """With copies of the last row that have no weight. A mask shows them as `observed`."""
        X, task, scales, rest = resized((self.X, self.task, self._scales, self._rest), rows, "edge")
        Y, weights = resized((self.Y, self.weights), rows)
        mask = resized(self.mask, rows, constant_values=observed)
        padded = self._replace(X=X, Y=Y, mask=mask, task=task, weights=weights)
        grid = self._grid if rows == len(self.X) else None
        return padded._replace(_scales=scales, _rest=rest, _grid=grid)

    def _from(self, origin: Any) -> "Dataset":
        """As programs take it: with X measured from the origin, if there is one, and no names."""
        X = self.X if origin is None else put_beside(centered(self.X, self._rest, origin), self.X)
        grid = self._grid and self._grid.settled(X)
        return self._replace(X=X, _rest=None, _input_names=None, _output_names=None, _grid=grid)

    def _ordered(self, inputs: Names, outputs: Names, name: str) -> "Dataset":
        """With named columns in these orders."""
        data = self._replace(_input_names=inputs, _output_names=outputs)
        if (order := order_of(self._input_names, inputs, f"The X of {name}")) is not None:
            X, rest = take((self.X, self._rest), (..., order))
            data = data._replace(X=X, _rest=rest, _grid=None)
        if (order := order_of(self._output_names, outputs, f"The Y of {name}")) is not None:
            order = (np.arange(0, self.num_tasks, len(order))[:, None] + order[None]).ravel()
            tables = self.Y, self.mask, self._scales, self._task_weights
            Y, mask, scales, weights = take(tables, (..., order))
            data = data._replace(Y=Y, mask=mask, _scales=scales, _task_weights=weights)
        return data

    def _evenly(self, count: int) -> Int[Array, " count"]:
        """Rows spread evenly through those that have an entry of some weight."""
        return evenly(self._entry_weights.sum(1) > 0, count)

    def _conditions(self) -> Iterator[checks.Condition]:
        yield checks.finite(self.X, "X")
        yield checks.finite(self.Y, "Y")
        yield from weight_conditions(self.weights)
        if self._scales is not None:
            yield checks.nonnegative(self._scales, "weights")
        if self._task_weights is not None:
            yield checks.positive(self._task_weights, "task_weights")
        if self.task is not None:
            yield task_condition(self.task, self.num_tasks)


def weight_conditions(weights: Any) -> Iterator[checks.Condition]:
    yield checks.nonnegative(weights, "weights")
    yield checks.ask(lambda xp, w: xp.any(w > 0), weights), "weights are all zero."
