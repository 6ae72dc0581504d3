"""Reading X, y and weights as scikit-learn's users pass them."""

import numbers
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import check_array, validate_data

from ._tasks import read_labels

FLOATS = [np.float64, np.float32]


def read_X(estimator: Any, X: Any, *, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The numeric columns, and each row's task label if there is a task column."""
    if estimator.task_column is None:
        return validate_data(estimator, X, reset=reset, dtype=FLOATS), None
    if issparse(X):
        raise TypeError("X is sparse, and dense data is required: pass X.toarray().")
    frame = hasattr(X, "columns")
    if not frame:
        # Rows that mix numbers with text would otherwise become text throughout.
        X = np.asarray(X, None if hasattr(X, "dtype") else object)
    if len(X.shape) != 2 or X.shape[1] < 2:
        raise ValueError(
            f"X must have two dimensions, and an input beside task_column; got shape {X.shape}."
        )
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    names = list(X.columns) if frame else getattr(estimator, "feature_names_in_", None)
    place = _position(estimator.task_column, names, X.shape[1])
    columns = getattr(X, "iloc", X)
    inputs = columns[:, [j for j in range(X.shape[1]) if j != place]]
    inputs = check_array(inputs, dtype=FLOATS, input_name="X", estimator=estimator)
    return inputs, read_labels(columns[:, place])


def _position(column: Any, names: Any, width: int) -> int:
    if isinstance(column, str):
        if names is None:
            raise ValueError(
                f"task_column is {column!r}, but X has no column names. Give its position, or in "
                'a Pipeline keep the names with set_output(transform="pandas").'
            )
        if column not in list(names):
            raise ValueError(f"task_column is {column!r}, but X has no such column.")
        return list(names).index(column)
    whole = isinstance(column, numbers.Integral) and not isinstance(column, bool)
    if not whole or not -width <= column < width:
        raise ValueError(
            f"task_column must be a column's name, or its position among {width}; got {column!r}."
        )
    return int(column % width)


def require_y(estimator: Any, y: Any) -> None:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")


def read_y(y: Any, n: int) -> np.ndarray:
    """Numeric targets, (n,) or (n, m), with NaN where one is missing or masked."""
    if np.ma.is_masked(y):
        y = y.astype(y.dtype if y.dtype.kind == "f" else float).filled(np.nan)
    y = check_array(y, dtype=FLOATS, ensure_2d=False, ensure_all_finite="allow-nan", input_name="y")
    check_length(y, n)
    return y


def check_length(y: np.ndarray, n: int) -> None:
    if len(y) != n:
        raise ValueError(f"X and y have inconsistent numbers of samples: {n} and {len(y)}.")


def column_names(y: Any) -> np.ndarray | None:
    if not hasattr(y, "columns"):
        return None
    names = np.asarray(y.columns)
    return names.astype(str) if all(isinstance(name, str) for name in names) else names


def read_weights(sample_weight: Any, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n, sample_weight)
    weights = check_array(sample_weight, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},), one a row; got {weights.shape}.")
    if (weights < 0).any():
        raise ValueError("sample_weight must not be negative.")
    if not weights.any():
        raise ValueError("sample_weight is all zero: at least one weight must be positive.")
    return weights
