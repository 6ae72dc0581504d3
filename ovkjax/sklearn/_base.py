"""What the estimators share: tasks by name, fitted state on the host, and prediction."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, column_or_1d

from .._auto.rows import Rows, evaluate
from .._auto.spread import Spread
from .._base import checks
from .._inference.conformal import read_coverage
from .._ridge.model import Model
from ._given import with_parameter
from ._inputs import column_names, read_weights, read_X, read_y, require_y
from ._tasks import distinct, graph_labels, listing, locate


class Estimator(BaseEstimator):
    kernel: Any
    task_column: Any
    task_graph: Any
    unseen_task: str
    model_: Model
    tasks_: np.ndarray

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
        # A fit that fails must not leave the last model beside this one's tasks.
        if hasattr(self, "model_"):
            del self.model_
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
        self._named = labels is None and names is not None
        if labels is None:
            self.tasks_ = np.arange(Y.shape[1]) if names is None else names
            return rows
        if Y.shape[1] > 1:
            raise ValueError(
                f"With task_column, y must hold one target a row; it has {Y.shape[1]} columns."
            )
        known, nodes = labels[rows.useful], graph_labels(self.task_graph)
        if nodes is not None:
            known = np.fromiter([*nodes, *known[locate(known, nodes) < 0]], object)
        self.tasks_ = distinct(known)
        task = np.maximum(locate(labels, self.tasks_), 0)  # only a useless row can be unknown
        return rows._replace(task=task, num_tasks=len(self.tasks_))

    def _keep(self, model: Model) -> None:
        self.model_ = jax.tree.map(np.array, model)

    def _evaluate(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        return evaluate(self.model_, X, task)

    def _located(self, X: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The inputs and each row's task, which is -1 for a new one."""
        check_is_fitted(self)
        X, labels = read_X(self, X, reset=False)
        if labels is None:
            return X, None
        task = locate(labels, self.tasks_)
        if (task < 0).any() and self.unseen_task != "average":
            raise ValueError(
                f"X has tasks that were not seen in training: {listing(labels[task < 0])}. "
                'Set unseen_task="average" to predict them as the mean of the known tasks.'
            )
        return X, task

    def _values(self, X: Any) -> np.ndarray:
        """The fitted function: (n, m), or (n, 1) with a task column."""
        return self._means(*self._located(X))

    def _means(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        with jax.enable_x64(True):
            if task is None:
                return self._evaluate(X, None)
            values, unseen = self._evaluate(X, np.maximum(task, 0)), task < 0
            if unseen.any():
                values[unseen, 0] = self._evaluate(X[unseen], None).mean(1)
            return values

    def _aligned(self, y: Any, n: int) -> np.ndarray:
        """Targets to score, (n, k), with named columns in the order of training."""
        Y, names = read_y(y, n).reshape(n, -1), column_names(y)
        width = len(self.tasks_) if self.task_column is None else 1
        if Y.shape[1] != width:
            raise ValueError(f"y has {Y.shape[1]} columns, but the model predicts {width}.")
        if not self._named or names is None or list(names) == list(self.tasks_):
            return Y
        places = locate(self.tasks_, names)
        if (places < 0).any():
            raise ValueError(f"y lacks the columns {listing(self.tasks_[places < 0])}.")
        return Y[:, places]


class Regressor(MultiOutputMixin, RegressorMixin, Estimator):
    _training: dict[str, Any]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.task_column is None
        return tags

    def _read(self, X: Any, y: Any, sample_weight: Any) -> Rows:
        X, labels = self._begin(X, y)
        Y = read_y(y, len(X))
        if labels is not None and Y.shape[1:] == (1,):
            Y = column_or_1d(Y, warn=True)
        self._flat = Y.ndim == 1
        rows = self._rows(X, labels, Y, column_names(y), read_weights(sample_weight, len(X)))
        empty = rows.total(rows.weights[:, None]) == 0
        if labels is None and empty.any():
            self._on_empty(f"y has no observed value for {listing(self.tasks_[empty])}")
        return rows

    def _on_empty(self, message: str) -> None:
        checks.warn(f"{message}: its predictions rest on the other outputs alone.")

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions, (n, m), or (n,) if y was a vector.

        With `return_std`, also the standard deviation of a new observation of weight 1, in y's
        units. It is the Gaussian process's, and is right only as far as the kernel, λ and Gaussian
        noise are. `predict_interval` assumes none of those.
        """
        X, task = self._located(X)
        mean = self._shaped(self._means(X, task))
        return (mean, self._shaped(self._deviations(X, task))) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The ends of a band that holds about `coverage` of new observations, in y's units.

        Its width follows the standard deviation, and its scale comes from each task's errors in
        ten-fold cross-validation, which the first call runs. A task with too few rows takes all
        tasks' scale. The rate holds on average over rows drawn as the training rows were. It is
        approximate, since the fit and its tuning saw those rows: for an exact guarantee, use
        `ovk.conformal` on rows kept aside.
        """
        coverage, (X, task) = read_coverage(coverage), self._located(X)
        mean, deviations = self._means(X, task), self._deviations(X, task)
        with jax.enable_x64(True):
            own, pooled = self._spread().radii(float(coverage))
        radius = own[None] if task is None else np.where(task < 0, pooled, own[task])[:, None]
        half = (np.where(deviations > 0, radius, 0) * deviations).astype(mean.dtype)
        return self._shaped(mean - half), self._shaped(mean + half)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._flat else values

    def _inputs(self, X: np.ndarray) -> np.ndarray:
        return X

    def _spread(self) -> Spread:
        if not hasattr(self, "_training"):
            raise ValueError("Release 0.1.0 kept no targets, which this needs. Call fit again.")
        return Spread.of(self.model_, self._training)

    def _deviations(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        with jax.enable_x64(True):
            spread, inputs = self._spread(), self._inputs(X)
            values = spread.deviations(inputs, None if task is None else np.maximum(task, 0))
            if task is not None and (unseen := task < 0).any():  # as one of the known, at random
                within = np.mean(spread.deviations(inputs[unseen], None) ** 2, 1)
                values[unseen, 0] = np.sqrt(within + self._evaluate(X[unseen], None).var(1))
        return values.astype(self.model_.X.dtype)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on each output's observed entries, averaged over the outputs that have two or more.

        With `task_column` it is one R² over all rows.
        """
        predicted = self._values(X)
        Y, weights = self._aligned(y, len(predicted)), read_weights(sample_weight, len(predicted))
        used = ~np.isnan(Y) & (weights > 0)[:, None]
        scores = [
            r2_score(Y[rows, t], predicted[rows, t], sample_weight=weights[rows])
            for t, rows in enumerate(used.T)
            if rows.sum() > 1
        ]
        if not scores:
            checks.warn("R² is not defined: no output of y has two observed values.")
            return np.nan
        return float(np.mean(scores))
