"""Classification with given settings."""

from typing import Any, Self

import numpy as np
from scipy.special import expit, log_expit, softmax
from sklearn.utils.metaestimators import available_if

from .._auto.rows import Rows
from ._base import all_or_nothing
from ._classes import Classifier
from ._context import as_estimator
from ._given import fit_given
from ._tasks import listing


class OVKClassifier(Classifier):
    """Multi-task kernel classification: `ovk.fit` on labels of ±1, as an estimator.

    The form of y sets the tasks. Two classes are one task. More classes are one task each, against
    the rest. A matrix of 0 and 1, or of ±1, is multi-label, with a task for each column. With
    `task_column`, each of its labels has all of those. NaN or None means "not observed".

    It computes in float32 if X is float32, and otherwise in float64.

    Args:
        kernel, lam, output, task_graph, eta, solver, task_column, unseen_task: as in `OVKRidge`.
        loss: "logistic", "hinge" or "squared". Only the first has `predict_proba`.
        intercept: True for one unpenalised constant a task, "shared" for one in all, or False.
            True needs both classes in every task.
        class_weight: None, "balanced", or a dictionary from classes to weights. For multi-label y,
            each label is balanced alone, and the keys are its two values.

    Attributes:
        classes_: the sorted classes, or for multi-label y the positions of its columns.
        model_: the `ovk.Model`, with NumPy leaves.
        tasks_: the labels of `task_column`, the classes, or the names or positions of y's columns.

    Example:
        >>> from ovkjax.sklearn import OVKClassifier
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
        >>> print(OVKClassifier().fit(X, y).predict([[0.5], [4.5]]))
        ['low' 'high']
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        lam: Any = 1e-3,
        loss: str = "logistic",
        output: Any = None,
        task_graph: Any = None,
        eta: float = 0.1,
        intercept: bool | str = True,
        solver: Any = None,
        task_column: int | str | None = None,
        unseen_task: str = "error",
        class_weight: Any = None,
    ) -> None:
        self.kernel = kernel
        self.lam = lam
        self.loss = loss
        self.output = output
        self.task_graph = task_graph
        self.eta = eta
        self.intercept = intercept
        self.solver = solver
        self.task_column = task_column
        self.unseen_task = unseen_task
        self.class_weight = class_weight

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a vector of classes, or to a matrix of labels."""
        rows, (negative, positive) = self._read(X, y, sample_weight)
        Y = rows.Y.reshape(-1, len(positive))
        entries: Any = None
        if self.class_weight is not None:
            entries = np.where(Y > 0, positive, negative)
            if len(self.classes_) > 2 and not self._multilabel:  # a row has its class's weight
                entries = np.broadcast_to(((Y > 0) @ positive)[:, None], Y.shape)
            entries = entries.reshape(rows.Y.shape)
            rows = rows.only(entries > 0)
        self._check_both_classes(rows)
        with as_estimator():
            self._keep(fit_given(self, rows, self.loss, entries))
        return self

    def _check_both_classes(self, rows: Rows) -> None:
        if self.loss == "squared" or isinstance(self.intercept, str) or not self.intercept:
            return
        positive, negative = (rows.total(rows.weights[:, None] * (rows.Y == s)) for s in (1, -1))
        lopsided = ((positive > 0) != (negative > 0)).reshape(len(self.tasks_), -1).any(1)
        if lopsided.any():
            raise ValueError(
                f"The tasks {listing(self.tasks_[lopsided])} have only one class, so their own "
                'intercepts have no best value. Use intercept="shared" or intercept=False.'
            )

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, normalised over the classes, or of each label."""
        values = self.decision_function(X)
        if self._multilabel:
            return expit(values)
        if values.ndim == 1:
            return expit(np.c_[-values, values])
        return softmax(log_expit(values), 1)
