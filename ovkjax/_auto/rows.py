"""Training rows on the host, and their padding to a few sizes that share compiled programs."""

from typing import Any, NamedTuple

import numpy as np

from .._base.programs import light
from .._data.dataset import Dataset
from .._data.reading import dataset
from .._ridge.model import Model

# Beyond this many rows, padding costs more than compiling does.
_PADDED_UP_TO = 4096
# Up to this many operations, a prediction takes less time than optimising its program would.
_SMALL = 2**24


class Rows(NamedTuple):
    """Y is (n, m) with NaN for gaps, or (n, 1) if each row has its own `task`."""

    X: np.ndarray
    Y: np.ndarray
    task: np.ndarray | None
    weights: np.ndarray
    num_tasks: int

    @property
    def size(self) -> int:
        return len(self.X)

    @property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.Y)

    @property
    def useful(self) -> np.ndarray:
        """Whether a row has any effect on a fit."""
        return (self.weights > 0) & self.observed.any(1)

    def take(self, index: Any) -> "Rows":
        task = None if self.task is None else self.task[index]
        return Rows(self.X[index], self.Y[index], task, self.weights[index], self.num_tasks)

    def only(self, entries: np.ndarray) -> "Rows":
        return self._replace(Y=np.where(entries, self.Y, np.nan))

    def joined(self, other: "Rows") -> "Rows":
        task = None if self.task is None else np.r_[self.task, other.task]
        X, Y = np.r_[self.X, other.X], np.r_[self.Y, other.Y]
        return Rows(X, Y, task, np.r_[self.weights, other.weights], self.num_tasks)

    def renumbered(self, was: np.ndarray) -> "Rows":
        """The same rows among more tasks. `was` has each one's former place, or -1."""
        if self.task is None:
            return self._replace(Y=np.where(was < 0, np.nan, self.Y[:, was]), num_tasks=len(was))
        places = np.argsort(was)[-self.num_tasks :]
        return self._replace(task=places[self.task], num_tasks=len(was))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value a task, shaped to broadcast against Y."""
        return values[None] if self.task is None else values[self.task, None]

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each task's sum, over its observed entries, of values that broadcast against Y."""
        values = np.where(self.observed, values, 0.0)
        if self.task is None:
            return values.sum(0)
        return np.bincount(self.task, values[:, 0], self.num_tasks)

    def dataset(self, size: int = 0, entries: np.ndarray | None = None) -> Dataset:
        """The rows, followed by some of weight zero. `entries` weigh Y's, within their rows."""
        extra = padded_size(max(size, self.size)) - self.size
        rows = self.take(index := np.r_[: self.size, np.zeros(extra, int)])
        # A direct solve pays for the missing entries if they are few, and else for the observed.
        filler = 1 if self.observed.mean() >= 0.75 else np.nan
        rows.weights[self.size :], rows.Y[self.size :] = 0, filler
        Y = rows.Y if rows.task is None else rows.Y[:, 0]
        weights = rows.weights
        if entries is not None:
            weights = (weights[:, None] * entries[index]).reshape(Y.shape)
        return dataset(rows.X, Y, task=rows.task, weights=weights, num_tasks=self.num_tasks)


def padded_size(n: int) -> int:
    """n rounded up: to a multiple of 32 at first, and later by a sixteenth at most."""
    step = 32 if n < 256 else 2 ** (n.bit_length() - 5)
    return n if n > _PADDED_UP_TO else -(-n // step) * step


_predict = light(Model.predict)


def evaluate(
    model: Model, X: np.ndarray, task: np.ndarray | None, *, size: int = 0, checked: bool = False
) -> np.ndarray:
    """The model's values: (n, m), or (n, 1) with `task`.

    Inputs that are `checked` already can skip the eager call, and so compile sooner.
    """
    predict = _predict if checked and len(X) * model.X.size <= _SMALL else Model.predict
    index = np.minimum(np.arange(padded_size(max(size, len(X)))), len(X) - 1)
    values = predict(model, X[index], None if task is None else task[index])
    return np.array(values).reshape(len(index), -1)[: len(X)]
