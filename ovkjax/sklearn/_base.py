"""What the estimators share: tasks by name, fitted state on the host, and prediction."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._auto.members import Member, mean_of
from .._auto.rows import Rows
from .._auto.units import Units, unwarped
from .._base import checks
from .._ridge.model import Model
from ._context import as_estimator
from ._given import with_parameter
from ._inputs import column_names, read_X, read_y, require_y
from ._tasks import (
    distinct,
    graph_labels,
    labelled,
    listing,
    locate,
    report_spellings,
    respelled,
)

F = TypeVar("F", bound=Callable[..., Any])


def all_or_nothing(method: F) -> F:
    """It works on a copy, so that a failure or an interrupt leaves the estimator as it was."""

    @wraps(method)
    def call(estimator: Any, *arguments: Any, **keywords: Any) -> Any:
        estimator.__dict__ = vars(method(copy.copy(estimator), *arguments, **keywords))
        return estimator

    return call  # type: ignore[return-value]


class Estimator(BaseEstimator):
    kernel: Any
    task_column: Any
    task_graph: Any
    unseen_task: str
    model_: Model
    tasks_: np.ndarray
    n_features_in_: int
    _training: dict[str, Any]
    _reads_any_table: ClassVar[bool] = False
    # The categories in X, which of its columns hold times, and the names or positions of a row's
    # targets if it has its own task.
    _levels_in: Any = None
    _times_in: Any = None
    _targets: np.ndarray = np.arange(1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A name such as `kernel__lengthscale` rebuilds the kernel."""
        inner = [name for name in params if name.startswith("kernel__") and hasattr(self, "kernel")]
        super().set_params(**{name: params[name] for name in params if name not in inner})
        for name in inner:
            self.kernel = with_parameter(self.kernel, name.removeprefix("kernel__"), params[name])
        return self

    def _begin(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray | None]:
        if self.unseen_task not in ("error", "average"):
            raise ValueError(f'unseen_task must be "error" or "average"; got {self.unseen_task!r}.')
        require_y(self, y)
        return read_X(self, X, reset=True)

    def _rows(
        self,
        X: np.ndarray,
        labels: np.ndarray | None,
        Y: np.ndarray,
        names: np.ndarray | None,
        weights: np.ndarray,
    ) -> Rows:
        """The training rows. This sets `tasks_`."""
        Y = Y.reshape(len(Y), -1)
        rows = Rows(X, Y, None, weights, Y.shape[1])
        if not rows.useful.any():
            raise ValueError("y has no observed value: all are NaN, or of zero weight.")
        self._named = names is not None and (labels is None or Y.shape[1] > 1)
        columns = names if names is not None and self._named else np.arange(Y.shape[1])
        self._targets = np.arange(1) if labels is None else columns
        if (empty := rows.total(weights[:, None]) == 0).any():
            self._on_empty(f"y has no observed value for {listing(columns[empty])}")
        if labels is None:
            self.tasks_ = columns
            return rows
        rows = rows._replace(weights=weights * labelled(labels, rows.useful))
        known, nodes = labels[rows.useful], graph_labels(self.task_graph)
        if nodes is not None:
            known = np.fromiter([*nodes, *known[locate(known, nodes) < 0]], object)
        self.tasks_ = distinct(known)
        report_spellings(self.tasks_, "tasks")
        return self._by_task(rows, labels)

    def _by_task(self, rows: Rows, labels: np.ndarray) -> Rows:
        """A row for each target. Task t's target j counts as the task t·q + j."""
        q = len(self._targets)
        task = np.maximum(locate(labels, self.tasks_), 0)  # only a useless row can be unknown
        X, task = _repeated(rows.X, task, q)
        return Rows(X, rows.Y.reshape(-1, 1), task, rows.weights.repeat(q), len(self.tasks_) * q)

    def _on_empty(self, message: str) -> None:
        checks.warn(f"{message}: its predictions rest on the other outputs alone.")

    def _keep(self, model: Model) -> None:
        self.model_ = jax.tree.map(np.array, model)

    def _members(self) -> list[Member]:
        """Without tuning there is one, which takes the data as they are."""
        x, y = np.zeros_like(self.model_.X[0]), np.zeros_like(self.model_.intercept)
        return [Member(1, Units(x, x + 1, y, y + 1, None, None, False), self.model_)]

    def _cleaned(self, X: np.ndarray) -> np.ndarray:
        return X

    def _evaluate(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        members = self._members()
        return unwarped(mean_of(members, X, task), members[0].units.warp_of(task))

    def _located(self, X: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The inputs and each row's task, which is negative for a new one, as in `_by_task`."""
        check_is_fitted(self)
        X, labels = read_X(self, X, reset=False)
        X = self._cleaned(X)
        if labels is None:
            return X, None
        labelled(labels)
        task = locate(labels, self.tasks_)
        if (task < 0).any() and self.unseen_task != "average":
            raise ValueError(
                f"X has tasks that were not seen in training: {listing(labels[task < 0])}. "
                'Set unseen_task="average" to predict them as the mean of the known tasks.'
            )
        return _repeated(X, task, len(self._targets))

    def _values(self, X: Any) -> np.ndarray:
        """The fitted function: (n, m), or (n, q) with a task column."""
        return self._unstacked(self._means(*self._located(X)))

    def _unstacked(self, values: np.ndarray) -> np.ndarray:
        return values if self.task_column is None else values.reshape(-1, len(self._targets))

    def _among_known(self, values: np.ndarray, task: np.ndarray) -> np.ndarray:
        """From all tasks' values at some rows, those of each row's target: (n, m)."""
        q = len(self._targets)
        return values.reshape(len(values), -1, q)[np.arange(len(values)), :, task % q]

    def _means(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        with as_estimator():
            if task is None:
                return self._evaluate(X, None)
            values, unseen = self._evaluate(X, np.maximum(task, 0)), task < 0
            if unseen.any():
                known = self._among_known(self._evaluate(X[unseen], None), task[unseen])
                values[unseen, 0] = known.mean(1)
            return values

    def _aligned(self, y: Any, n: int) -> np.ndarray:
        """Targets to score, (n, k), with named columns in the order of training."""
        Y, names = read_y(y, n).reshape(n, -1), column_names(y)
        columns = self.tasks_ if self.task_column is None else self._targets
        if Y.shape[1] != len(columns):
            raise ValueError(f"y has {Y.shape[1]} columns, but the model predicts {len(columns)}.")
        if not self._named or names is None or list(names) == list(columns):
            return Y
        places = locate(columns, respelled(names, columns))
        if (places < 0).any():
            raise ValueError(f"y lacks the columns {listing(columns[places < 0])}.")
        return Y[:, places]


def _repeated(X: np.ndarray, task: np.ndarray, q: int) -> tuple[np.ndarray, np.ndarray]:
    return X.repeat(q, 0), (task[:, None] * q + np.arange(q)).ravel()
