"""What the classifiers share: classes and labels as ±1, their weights, and accuracy."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from .._auto.rows import Rows
from .._base.checks import warn
from ._base import Estimator
from ._columns import as_pandas, word_of
from ._inputs import check_length, column_names, read_weights, read_y
from ._tasks import locate, report_spellings, respelled

# These are seldom meant as classes.
_BLANKS = {"", "n/a", "#n/a", "?"}


class Classifier(ClassifierMixin, Estimator):
    class_weight: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Rows, np.ndarray]:
        """The rows, and the class weights of each column's -1 and +1, (2, k)."""
        (X, labels), y = self._begin(X, y), as_pandas(y)
        weights, names = read_weights(sample_weight, len(X)), column_names(y)
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        self._multilabel = len(shape) == 2 and shape[1] > 1
        if self._multilabel:
            Y = self._encode_labels(y, len(X))
        else:
            Y = self._encode_classes(y, weights)
            names = self.classes_ if Y.shape[1] > 1 else None
        rows = self._rows(X, labels, Y.astype(X.dtype), names, weights)
        return rows, self._class_weights(Y, weights)

    def _class_weights(self, Y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.array([weights @ (Y == sign) for sign in (-1, 1)])
        one_column = self._multilabel or Y.shape[1] == 1
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            return totals.sum(0) / (2 if one_column else Y.shape[1]) / np.where(totals, totals, 1)
        if self.class_weight is not None and not isinstance(self.class_weight, dict):
            raise ValueError(
                f'class_weight must be None, "balanced" or a dictionary; got {self.class_weight!r}.'
            )
        classes = self._levels if self._multilabel else self.classes_
        given = compute_class_weight(self.class_weight, classes=classes, y=classes)
        if not (np.isfinite(given).all() and (given >= 0).all() and given.any()):
            raise ValueError("class_weight must be finite, not negative, and not all zero.")
        return np.broadcast_to(given[:, None] if one_column else given, totals.shape)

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
        report_spellings(self.classes_, "classes")
        for blank in [name for name in self.classes_.tolist() if word_of(name) in _BLANKS][:1]:
            warn(f"y holds {blank!r}, which counts as a class. Write None for a missing one.")
        Y = np.full((len(known), len(self.classes_)), np.nan)
        Y[known] = np.where(y[:, None] == self.classes_[None], 1, -1)
        return Y[:, 1:] if len(self.classes_) == 2 else Y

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
            y = respelled(y, self.classes_)
            right = locate(y, self.classes_) == locate(predicted[known], self.classes_)
        if not weights[known].any():
            raise ValueError("y has no observed value: all are NaN, or of zero weight.")
        return float(np.average(right, weights=weights[known]))


def _read_classes(y: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The observed classes, and the rows that have them."""
    if hasattr(y := as_pandas(y), "isna"):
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
