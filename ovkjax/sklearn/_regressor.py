"""What the regressors share: bands, more rows, and R² on observed entries."""

from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import column_or_1d

from .._auto.rows import Rows
from .._auto.spread import Spread, Training
from .._auto.units import unwarped, warped
from .._base import checks
from .._uncertainty.conformal import read_coverage
from ._base import Estimator, all_or_nothing
from ._context import as_estimator
from ._inputs import column_names, read_weights, read_X, read_y, require_y
from ._tasks import distinct, labelled, locate, respelled

# Each model's, made on first use. They are no part of an estimator's state.
_SPREADS: WeakKeyDictionary[Any, Spread] = WeakKeyDictionary()


class Regressor(MultiOutputMixin, RegressorMixin, Estimator):
    def _read(self, X: Any, y: Any, sample_weight: Any) -> Rows:
        X, labels = self._begin(X, y)
        Y = read_y(y, len(X))
        if labels is not None and Y.shape[1:] == (1,):
            Y = column_or_1d(Y, warn=True)
        self._flat = Y.ndim == 1
        return self._rows(X, labels, Y, column_names(y), read_weights(sample_weight, len(X)))

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit again with these rows added. The first call is `fit`.

        New tasks are new labels in `task_column`. Without one they are new columns of a DataFrame
        y, which may then lack old ones. If this fails, the estimator is as it was.
        """
        return (
            self._add(X, y, sample_weight)
            if hasattr(self, "model_")
            else self.fit(X, y, sample_weight)
        )

    def _add(self, X: Any, y: Any, sample_weight: Any, groups: Any = None) -> Self:
        self._require_training()
        require_y(self, y)
        former, names = self.tasks_, column_names(y)
        X, labels = read_X(self, X, reset=False, growing=True)
        weights = read_weights(sample_weight, len(X))
        if labels is None and self._named and names is not None:
            spelled = respelled(names, self.tasks_)
            new = locate(spelled, self.tasks_) < 0
            self.tasks_ = np.concatenate([self.tasks_, names[new]])
            places = locate(self.tasks_, spelled)
            Y = np.where(places < 0, np.nan, read_y(y, len(X)).reshape(len(X), -1)[:, places])
            self._flat = self._flat and Y.shape[1] == 1
        else:
            Y = self._aligned(y, len(X))
        more = Rows(X, Y, None, weights, Y.shape[1])
        if labels is not None:
            labelled(labels, more.useful)
            self.tasks_ = distinct(np.fromiter([*self.tasks_, *labels[more.useful]], object))
            more = self._by_task(more, labels)
        q = len(self._targets)
        was = np.maximum(locate(self.tasks_, former)[:, None] * q + np.arange(q), -1).ravel()
        self._grow(more, was, groups)
        return self

    def _grow(self, more: Rows, was: np.ndarray, groups: Any) -> None:
        """`was` has each task's former place, or -1."""
        raise NotImplementedError

    def _trained(self) -> Training:
        raise NotImplementedError

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions, (n, m), or (n,) if y was a vector.

        With `return_std`, also the standard deviation of a new observation of weight 1, in y's
        units. It is the Gaussian process's, or the mixture's if several are averaged, and is right
        only as far as the kernel, λ and Gaussian noise are.
        `predict_interval` assumes none of those.
        """
        X, task = self._located(X)
        mean = self._means(X, task)
        if not return_std:
            return self._shaped(mean)
        deviations = self._deviations(X, task)
        if self._warp_of(None) is not None:
            low, high = self._band(mean, deviations, task)
            deviations = (high - low) / 2
        return self._shaped(mean), self._shaped(deviations)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The ends of a band that holds about `coverage` of new observations, in y's units.

        Its width follows the standard deviation, and its scale comes from each task's errors on
        the splits of `cv`, or in ten folds, which the first call runs. A task with too few rows
        takes all tasks' scale. `OVKRidgeCV` also fits the size of those errors, so that its band
        is wide where the noise is loud. The rate holds on average over rows drawn as the training
        rows were. It is approximate, since the fit and its tuning saw those rows: for an exact
        guarantee, use `ovk.conformal` on rows kept aside.
        """
        coverage, (X, task) = read_coverage(coverage), self._located(X)
        mean, deviations = self._means(X, task), self._deviations(X, task)
        with as_estimator():
            radius = self._spread().radii(X, task, float(coverage))
        half = (np.where(deviations > 0, radius, 0) * deviations).astype(mean.dtype)
        low, high = self._band(mean, half, task)
        return self._shaped(self._spread().bounded(low, mean)), self._shaped(high)

    def _band(self, mean: np.ndarray, half: np.ndarray, task: np.ndarray | None) -> tuple[Any, Any]:
        """`half` is in the units of the warped targets."""
        warp = self._warp_of(None if task is None else task % len(self._targets))
        center = warped(mean, warp)
        return unwarped(center - half, warp), unwarped(center + half, warp)

    def _warp_of(self, task: np.ndarray | None) -> np.ndarray | None:
        return self._members()[0].units.warp_of(task)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self._flat else self._unstacked(values)

    def _require_training(self) -> None:
        if not hasattr(self, "_training"):
            raise ValueError("Release 0.1.0 kept no targets, which this needs. Call fit again.")

    def _spread(self) -> Spread:
        self._require_training()
        if self.model_ not in _SPREADS:
            trained = self._trained()
            # A copy, or the entry would keep its own key alive.
            members = [member._replace(model=member.model._replace()) for member in trained.members]
            tuned, follows = self._reads_any_table, "given" in self._training
            _SPREADS[self.model_] = Spread(trained._replace(members=members), tuned, follows)
        return _SPREADS[self.model_]

    def _deviations(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        with as_estimator():
            spread = self._spread()
            values = spread.deviations(X, None if task is None else np.maximum(task, 0))
            if task is not None and (unseen := task < 0).any():  # as one of the known, at random
                within = self._among_known(spread.deviations(X[unseen], None), task[unseen])
                means = warped(self._evaluate(X[unseen], None), self._warp_of(None))
                between = self._among_known(means, task[unseen]).var(1)
                values[unseen, 0] = np.sqrt(np.mean(within**2, 1) + between)
        return values.astype(self.model_.X.dtype)

    def _without_codes(self, Y: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """Targets to score, with NaN for what `fit` would read as missing."""
        return Y

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on each output's observed entries, averaged over the outputs that have two or more.

        With `task_column`, a target has one R² over all rows.
        """
        X, task = self._located(X)
        predicted = self._unstacked(self._means(X, task))
        weights = read_weights(sample_weight, len(predicted))
        Y = self._without_codes(self._aligned(y, len(predicted)), task)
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
