"""Putting rows in a standard form, with no repeats, and measuring their columns."""

import numpy as np
from scipy.spatial import KDTree

from .rows import Rows

# Rows are one record, rounded twice, if they are this much nearer than a row and its eighth
# neighbour usually are, and if this share of the rows has such a twin.
_NEARER, _NEIGHBOUR, _TWINNED = 0.01, 8, 0.1


def canonical(rows: Rows) -> tuple[Rows, np.ndarray]:
    """The useful rows, sorted and with weights that average one, and where each row went, or -1.

    Copies of a row, exact or rounded, become one row with their total weight, since a copy that is
    held out would be predicted from its twin, and make the data look free of noise. But if equal
    inputs ever have different targets, equal rows are separate measurements that happen to agree.
    """
    useful = np.flatnonzero(rows.useful)
    places, rows = np.full(rows.size, -1), rows.take(useful)
    inputs = rows.X if rows.task is None else np.c_[rows.X, rows.task]
    inputs = np.where(np.isnan(inputs), np.inf, inputs)
    table = np.c_[inputs, np.where(rows.observed, rows.Y, np.inf)]
    _, first, group = np.unique(table, axis=0, return_index=True, return_inverse=True)
    group = group.ravel()
    if (inputs[first[1:]] == inputs[first[:-1]]).all(1).any():
        first = np.lexsort((rows.weights, group))
        group = np.argsort(first)
    else:
        kept, twin = np.unique(_twins(rows.take(first)), return_inverse=True)
        first, group = first[kept], twin[group]
    places[useful] = group
    weights = np.bincount(group, rows.weights)
    return rows.take(first)._replace(weights=weights / weights.mean()), places


def _twins(rows: Rows) -> np.ndarray:
    """For each row, the first that is the same record."""
    own, rng = np.arange(rows.size), np.random.default_rng(0)
    if rows.size <= 2 * _NEIGHBOUR:
        return own
    parts = [] if rows.task is None else [rows.task[:, None]]
    for values, most in ((rows.X, 4), (rows.Y, 2)):
        mean, deviation = moments(values, np.ones(rows.size))
        units = np.nan_to_num((values - mean) / np.where(deviation > 0, deviation, 1), nan=3)
        # A few random directions keep twins together and others apart, and the search fast.
        parts.append(units @ rng.normal(size=(len(mean), most)) / (len(mean) * most) ** 0.5)
    distances, neighbours = KDTree(points := np.hstack(parts)).query(points, _NEIGHBOUR + 1)
    near = distances < _NEARER * min(np.median(distances[:, -1]), 1)
    if near[:, 1].mean() < _TWINNED:
        return own
    return np.where(near, neighbours, own[:, None]).min(1)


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
