"""Training rows on the host."""

from typing import Any, NamedTuple

import numpy as np

from .._data.dataset import Dataset
from .._data.reading import dataset
from .._ridge.model import Model

# The rows to fit and those to judge on, for each split.
Pairs = list[tuple[np.ndarray, np.ndarray]]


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

    def joined(self, *others: "Rows") -> "Rows":
        X, Y, task, weights, _ = zip(self, *others, strict=True)
        tasks = None if self.task is None else np.hstack(task)
        return Rows(np.vstack(X), np.vstack(Y), tasks, np.hstack(weights), self.num_tasks)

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

    def dataset(self, entries: np.ndarray | None = None) -> Dataset:
        """`entries` weigh Y's, within their rows."""
        Y = self.Y if self.task is None else self.Y[:, 0]
        weights = self.weights
        if entries is not None:
            weights = (weights[:, None] * entries).reshape(Y.shape)
        return dataset(self.X, Y, task=self.task, weights=weights, num_tasks=self.num_tasks)


def evaluate(model: Model, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
    """The model's values: (n, m), or (n, 1) with `task`."""
    return np.array(model.predict(X, task)).reshape(len(X), -1)
