"""Classification with given settings."""

from typing import Any, Self

import jax
import numpy as np
from scipy.special import expit, log_expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from .._auto.rows import Rows
from ._base import Estimator
from ._given import fit_given
from ._inputs import check_length, column_names, read_weights, read_y
from ._tasks import listing, locate


class OVKClassifier(ClassifierMixin, Estimator):
    """Multi-task kernel classification: `ovk.fit` on labels of ±1, as an estimator.

    The form of y sets the tasks. Two classes are one task, or with `task_column` one for each of
    its labels. More classes are one task each, against the rest. A matrix of 0 and 1, or of ±1,
    is multi-label, with a task for each column. NaN or None means "not observed".

    It computes in float32 if X is float32, and otherwise in float64.

    Args:
        kernel, lam, output, task_graph, eta, solver, task_column, unseen_task: as in `OVKRidge`.
        loss: "logistic", "hinge" or "squared". Only the first has `predict_proba`.
        intercept: True for one unpenalised constant a task, "shared" for one in all, or False.
            True needs both classes in every task.

    Attributes:
        classes_: the sorted classes, or for multi-label y the positions of its columns.
        model_: the `ovk.Model`, with NumPy leaves. Its last rows are padding, of coefficient zero.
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        shared = self.task_column is None
        tags.classifier_tags.multi_class = tags.classifier_tags.multi_label = shared
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a vector of classes, or to a matrix of labels."""
        X, labels = self._begin(X, y)
        weights, names = read_weights(sample_weight, len(X)), column_names(y)
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        self._multilabel = len(shape) == 2 and shape[1] > 1
        if self._multilabel:
            Y = self._encode_labels(y, len(X))
        else:
            Y = self._encode_classes(y, weights)
            names = self.classes_ if Y.shape[1] > 1 else None
            if labels is not None and Y.shape[1] > 1:
                raise ValueError(
                    "Only binary classification is supported with task_column, and y has "
                    f"{Y.shape[1]} classes. Wrap the estimator in OneVsRestClassifier."
                )
        rows = self._rows(X, labels, Y.astype(X.dtype), names, weights)
        self._check_both_classes(rows)
        with jax.enable_x64(True):
            self._keep(fit_given(self, rows, self.loss))
        return self

    def _encode_labels(self, y: Any, n: int) -> np.ndarray:
        Y = read_y(y.toarray() if hasattr(y, "toarray") else y, n)
        found = set(np.unique(Y[~np.isnan(Y)]))
        if not (found <= {0, 1} or found <= {-1, 1}):
            raise ValueError(
                "A y with several columns is multi-label, and must hold 0 and 1, or -1 and 1, "
                "with NaN where a label is missing."
            )
        dtype = np.asarray(y).dtype
        self._levels = np.array(
            [-1 if -1 in found else 0, 1], dtype if dtype.kind in "biuf" else int
        )
        self.classes_ = np.arange(Y.shape[1])
        return np.where(np.isnan(Y), np.nan, np.where(Y == 1, 1.0, -1.0))

    def _encode_classes(self, y: Any, weights: np.ndarray) -> np.ndarray:
        y, known = _read_classes(y, len(weights))
        check_classification_targets(y)
        self.classes_ = np.unique(y[weights[known] > 0])
        if len(self.classes_) < 2:
            raise ValueError("y must have two classes or more, but it has only one class or none.")
        Y = np.full((len(known), len(self.classes_)), np.nan)
        Y[known] = np.where(y[:, None] == self.classes_[None], 1, -1)
        return Y[:, 1:] if len(self.classes_) == 2 else Y

    def _check_both_classes(self, rows: Rows) -> None:
        if self.loss == "squared" or isinstance(self.intercept, str) or not self.intercept:
            return
        positive, negative = (rows.total(rows.weights[:, None] * (rows.Y == s)) for s in (1, -1))
        lopsided = (positive > 0) != (negative > 0)
        if lopsided.any():
            raise ValueError(
                f"The tasks {listing(self.tasks_[lopsided])} have only one class, so their own "
                'intercepts have no best value. Use intercept="shared" or intercept=False.'
            )

    def decision_function(self, X: Any) -> np.ndarray:
        """Each task's score, (n, m). For two classes it is (n,), and positive for the second."""
        values = self._values(X)
        return values[:, 0] if values.shape[1] == 1 else values

    def predict(self, X: Any) -> np.ndarray:
        """The classes, (n,), or for multi-label y the labels, (n, m)."""
        values = self.decision_function(X)
        if self._multilabel:
            return self._levels[(values > 0).astype(int)]
        return self.classes_[(values > 0).astype(int) if values.ndim == 1 else values.argmax(1)]

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, normalised over the classes, or of each label."""
        values = self.decision_function(X)
        if self._multilabel:
            return expit(values)
        if values.ndim == 1:
            return expit(np.c_[-values, values])
        return softmax(log_expit(values), 1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy on the rows with an observed target. All of a row's labels must be right."""
        predicted = self.predict(X)
        weights = read_weights(sample_weight, len(predicted))
        if self._multilabel:
            Y = self._aligned(y.toarray() if hasattr(y, "toarray") else y, len(predicted))
            known = ~np.isnan(Y).all(1)
            right = (np.isnan(Y) | ((Y == 1) == (predicted == 1))).all(1)[known]
        else:
            y, known = _read_classes(y, len(predicted))
            if len(y) and isinstance(y[0], str) != isinstance(self.classes_[0], str):
                raise ValueError("y and classes_ differ in type: one is text, the other numbers.")
            right = locate(y, self.classes_) == locate(predicted[known], self.classes_)
        if not weights[known].any():
            raise ValueError("y has no observed value: all are NaN, or of zero weight.")
        return float(np.average(right, weights=weights[known]))


def _read_classes(y: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The observed classes, and the rows that have them."""
    if hasattr(y, "isna"):
        gaps = np.asarray(y.isna())
    elif isinstance(y, list | tuple):  # NumPy would turn a NaN among strings into "nan"
        gaps = _gaps(np.asarray(y, object))
    else:
        gaps = np.ma.getmask(y) | _gaps(np.asarray(y))
    y = column_or_1d(np.asarray(y), warn=True)
    check_length(y, n)
    known = ~gaps.ravel()
    y = y[known]
    if y.dtype == object and not known.all():
        y = np.array(y.tolist())
    options = {"dtype": None, "ensure_2d": False, "ensure_min_samples": 0, "input_name": "y"}
    return check_array(y, **options), known


def _gaps(y: np.ndarray) -> np.ndarray:
    return (y != y) | (np.equal(y, np.array(None)) if y.dtype == object else False)
