"""Reading X, y and weights as scikit-learn's users pass them."""

import numbers
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import check_array, validate_data

from .._base import tables
from .._base.checks import warn
from .._data.clocks import as_counts
from ._columns import as_pandas, encoded, holds_times, is_plain, levels_of, split, targets
from ._tasks import read_labels, respelled

FLOATS = [np.float64, np.float32]


def read_X(
    estimator: Any, X: Any, *, reset: bool, growing: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs as numbers, and each row's task label if there is a task column."""
    if reset:
        estimator._times_in_seconds = True
    X = X.toarray() if issparse(X) else as_pandas(X)
    if not (frame := hasattr(X, "columns")):
        X = _as_array(X, words=estimator._reads_any_table or estimator.task_column is not None)
        if X.ndim != 2 or not X.size:  # for scikit-learn's own message
            check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator)
    elif not reset and hasattr(estimator, "feature_names_in_"):
        known = list(estimator.feature_names_in_)
        X = X[known] if list(X.columns) != known and set(known) <= set(X.columns) else X
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    if estimator.task_column is None:
        return _floats(estimator, X, reset, growing), None
    if X.shape[1] < 2:
        raise ValueError(
            f"X must have two dimensions, and an input beside task_column; got shape {X.shape}."
        )
    names = list(X.columns) if frame else getattr(estimator, "feature_names_in_", None)
    place = _position(estimator.task_column, names, X.shape[1])
    columns = getattr(X, "iloc", X)
    inputs, labels = columns[:, [j for j in range(X.shape[1]) if j != place]], columns[:, place]
    labels = read_labels(labels) if reset else respelled(read_labels(labels), estimator.tasks_)
    return _floats(estimator, inputs, reset, growing), labels


def _as_array(X: Any, words: bool) -> Any:
    if np.ma.isMaskedArray(X) or hasattr(X, "__array__"):
        return X if np.ma.isMaskedArray(X) else np.asarray(X)
    # Rows that mix numbers with text would otherwise become text throughout.
    masked = any(map(np.ma.isMaskedArray, X)) if isinstance(X, list | tuple) else False
    return np.ma.stack(X) if masked else np.asarray(X, object if words else _kind(X))


def _kind(X: Any) -> Any:
    return object if np.asarray(X).dtype.kind in "mM" else None


def _floats(estimator: Any, X: Any, reset: bool, growing: bool) -> np.ndarray:
    columns, names = (
        split(X) if estimator._reads_any_table else [],
        input_names(estimator, X.shape[1]),
    )
    if reset and estimator._reads_any_table:
        estimator._levels_in = list(map(levels_of, columns, names))
        estimator._times_in = list(map(holds_times, columns))
    elif estimator._times_in is not None:
        _report_times(estimator, columns, names)
    levels = estimator._levels_in
    if levels is None or (all(map(is_plain, columns)) and all(known is None for known in levels)):
        X = tables.numbers(X, _clock(estimator))
    else:
        X = encoded(columns, levels, names, growing)
    finite = True if levels is None else "allow-nan"
    return check_array(
        X, dtype=FLOATS, ensure_all_finite=finite, input_name="X", estimator=estimator
    )


def _report_times(estimator: Any, columns: list[Any], names: list[str]) -> None:
    for column, was, known, name in zip(
        columns, estimator._times_in, estimator._levels_in, names, strict=True
    ):
        if known is None and {was, holds_times(column)} == {True, False}:
            then, now = ("dates or durations", "plain numbers")[:: 1 if was else -1]
            warn(
                f"{name} held {then} at fit, and now holds {now}. They are compared as seconds: "
                "unless that is meant, give the column as it was then."
            )


def input_names(estimator: Any, count: int) -> list[str]:
    """How messages name the first `count` inputs. Those beyond X's own stand for categories."""
    given = getattr(estimator, "feature_names_in_", None)
    names = list(range(estimator.n_features_in_) if given is None else given)
    if estimator.task_column is not None:
        del names[_position(estimator.task_column, given, len(names))]
    return [f"Column {name!r} of X" for name in names] + ["A category of X"] * (count - len(names))


def _clock(estimator: Any) -> tables.Clock:
    if hasattr(estimator, "_times_in_seconds"):
        return tables.seconds
    if hasattr(estimator, "x_mean_"):  # its model holds standardised inputs
        return as_counts((abs(estimator.x_mean_) + estimator.x_scale_)[None])
    return as_counts(estimator.model_.X)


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
    y = as_pandas(y)
    try:
        y = y if issparse(y) else tables.numbers(y)
    except ValueError:  # words, which may stand for gaps
        flat, columns = np.ndim(y) == 1, split(y)
        names = ["y"] if flat else [f"Column {column.name!r} of y" for column in columns]
        y = np.stack([*map(targets, columns, names)], 1)[:, 0 if flat else slice(None)]
    y = check_array(y, dtype=FLOATS, ensure_2d=False, ensure_all_finite="allow-nan", input_name="y")
    check_length(y, n)
    return y


def check_length(y: np.ndarray, n: int) -> None:
    if len(y) != n:
        raise ValueError(f"X and y have inconsistent numbers of samples: {n} and {len(y)}.")


def column_names(y: Any) -> np.ndarray | None:
    if not hasattr(y := as_pandas(y), "columns"):
        return None
    names = np.asarray(y.columns)
    return names.astype(str) if all(isinstance(name, str) for name in names) else names


def read_weights(sample_weight: Any, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n, sample_weight)
    weights = tables.numbers(sample_weight)
    weights = check_array(weights, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},), one a row; got {weights.shape}.")
    if (weights < 0).any():
        raise ValueError("sample_weight must not be negative.")
    if not weights.any():
        raise ValueError("sample_weight is all zero: at least one weight must be positive.")
    return weights
