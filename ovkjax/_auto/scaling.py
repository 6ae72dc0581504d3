"""Putting rows in a standard form: no repeats, and unit scales."""

import numpy as np

from .rows import Rows


def canonical(rows: Rows) -> tuple[Rows, np.ndarray]:
    """The useful rows, sorted and with weights that average one, and where each row went, or -1.

    Copies of a row become one row with their total weight, since a copy that is held out would be
    predicted from its twin, and make the data look free of noise. But if equal inputs ever have
    different targets, equal rows are taken for separate measurements that happen to agree.
    """
    useful = np.flatnonzero(rows.useful)
    places, rows = np.full(rows.size, -1), rows.take(useful)
    inputs = rows.X if rows.task is None else np.c_[rows.X, rows.task]
    table = np.c_[inputs, np.where(rows.observed, rows.Y, np.inf)]
    _, first, group = np.unique(table, axis=0, return_index=True, return_inverse=True)
    group = group.ravel()
    if (inputs[first[1:]] == inputs[first[:-1]]).all(1).any():
        first = np.lexsort((rows.weights, group))
        group = np.argsort(first)
    places[useful] = group
    weights = np.bincount(group, rows.weights)
    return rows.take(first)._replace(weights=weights / weights.mean()), places


def moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation without its NaNs. A constant's is exactly zero."""
    shares = np.where(np.isnan(values), 0, weights[:, None])
    shares /= shares.sum(0)
    low, high = np.nanmin(values, 0), np.nanmax(values, 0)
    varies = high - low > 8 * np.finfo(float).eps * np.maximum(abs(low), abs(high))
    # In units of the range, no square overflows.
    span = np.where(varies, high - low, 1)
    units = np.nan_to_num((values - low) / span)
    mean = np.sum(shares * units, 0)
    deviation = np.sqrt(np.sum(shares * (units - mean) ** 2, 0))
    return low + span * mean, np.where(varies, span * deviation, 0)


def target_moments(rows: Rows, pooled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each task's mean and standard deviation, or if `pooled` those of all tasks together."""
    if rows.task is None or pooled:
        mean, deviation = moments(rows.Y, rows.weights)
        return np.resize(mean, rows.num_tasks), np.resize(deviation, rows.num_tasks)
    parts = (rows.take(rows.task == t) for t in range(rows.num_tasks))
    mean, deviation = np.hstack([moments(part.Y, part.weights) for part in parts])
    return mean, deviation
