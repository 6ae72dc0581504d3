"""Classification that chooses its own settings."""

from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from .._auto.calibration import calibrated, held_out, thresholds
from ._base import all_or_nothing
from ._classes import Classifier
from ._context import as_estimator
from ._tuned import SelfTuning

# The least weight of a class, whose logarithm must be finite.
_LEAST = 1e-300


class OVKClassifierCV(SelfTuning, Classifier):
    """Multi-task kernel classification that chooses its kernel, its coupling and λ.

    It reads X and chooses as `OVKRidgeCV` does, by least squares on labels of ±1, and reads y as
    `OVKClassifier` does. Its scores on the splits of `cv`, or in five folds, then calibrate the
    probabilities.

    Args:
        cv, task_graph, task_column, unseen_task, verbose: as in `OVKRidgeCV`.
        class_weight: as in `OVKClassifier`. It multiplies each class's odds, so probabilities are
            calibrated for the weighted classes.

    Attributes:
        classes_, tasks_: as in `OVKClassifier`.
        thresholds_: for multi-label y, the probability above which each label is predicted. It is
            0.5, unless that would find under half as many as there are; then it finds as many.
        summary_, coupling_, lengthscale_, lam_, candidates_, errors_: as in `OVKRidgeCV`.
        model_: the `ovk.Model` of the heaviest least-squares fit, in standard units.

    Example:
        >>> from ovkjax.sklearn import OVKClassifierCV
        >>> X = np.linspace(0, 6, 60)[:, None]
        >>> y = np.where(np.sin(2 * X[:, 0]) > 0, "up", "down")
        >>> print(OVKClassifierCV().fit(X, y).predict([[0.8], [2.4]]))
        ['up' 'down']
    """

    def __init__(
        self,
        *,
        cv: Any = None,
        class_weight: Any = None,
        task_graph: Any = None,
        task_column: int | str | None = None,
        unseen_task: str = "error",
        verbose: bool = False,
    ) -> None:
        self.cv = cv
        self.class_weight = class_weight
        self.task_graph = task_graph
        self.task_column = task_column
        self.unseen_task = unseen_task
        self.verbose = verbose

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to a vector of classes, or to a matrix of labels. `groups` is passed to `cv`."""
        rows, class_weights = self._read(X, y, sample_weight)
        self._tune(rows, self.cv, groups, labels=True)
        with as_estimator():
            rows, scores = held_out(self._trained())
        del self._training
        exclusive = not self._multilabel and len(self.classes_) > 2
        # Rows of one class and task each are calibrated against the rest.
        slope, offset = calibrated(scores, rows, exclusive and rows.task is None)
        logs = np.log(np.maximum(class_weights, _LEAST))
        prior = logs[1] if exclusive else logs[1] - logs[0]
        self._calibration = np.array([slope, offset + np.resize(prior, len(offset))])
        if self._multilabel:
            slope, offset = map(rows.spread, self._calibration)
            width = len(self.classes_)
            labels = rows if rows.task is None else rows._replace(task=rows.task % width)
            cuts = thresholds(slope * scores + offset, labels._replace(num_tasks=width))
            self.thresholds_ = expit(cuts)
        return self

    def _evaluate(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        slope, offset = (
            self._calibration[:, None] if task is None else self._calibration[:, task, None]
        )
        return slope * super()._evaluate(X, task) + offset

    def decision_function(self, X: Any) -> np.ndarray:
        """Log odds, (n, m), or (n,) for two classes. A label's are less those of its threshold."""
        odds = super().decision_function(X)
        return (
            odds - np.log(self.thresholds_ / (1 - self.thresholds_)) if self._multilabel else odds
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, or of each label."""
        odds = super().decision_function(X)
        if odds.ndim == 1:
            return expit(np.c_[-odds, odds])
        if self._multilabel:
            return expit(odds)
        return softmax(odds if self.task_column is None else -np.logaddexp(0, -odds), 1)
