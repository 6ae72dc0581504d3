"""Telling a model's own training entries from new ones. A model does not keep its targets.

Equal inputs prove nothing, since a design may be repeated. But at the optimum each training entry's
residual is its coefficient times nλ/w under the squared loss, and has its sign under any other.
A new observation at the same input has noise of its own, and keeps to neither.
"""

from typing import Any

import numpy as np

from .._data.dataset import Dataset
from .._ridge.model import Model

# Fewer entries than these may keep to a ratio, or to their signs, by chance.
_FEW, _FEW_SIGNS = 6, 24
# How near a residual must be: beside itself, and beside the targets' deviation, for a solve's
# error.
_SHARE, _OF_TARGETS = 0.02, 1e-3


def was_fitted(model: Model, data: Dataset, residuals: Any) -> bool:
    """Whether the data, with these residuals, repeat entries of the fit. All must be concrete."""
    if not model._expansion.on_rows:
        return _holds_centers(model, data)
    coef, w = _coefficients(model, data), np.asarray(data._entry_weights, float)
    shared, lam = (coef != 0) & (w > 0), np.asarray(model.lam)
    if lam.ndim == 2:
        coef, lam = coef @ lam, np.ones(())
    coef, r, w, y = (np.asarray(a, float)[shared] for a in (coef, residuals, w, data.Y))
    task = _tasks(data.task, shared.shape)[shared]
    if len(r) < _FEW:
        return False
    slack = _OF_TARGETS * np.std(y - (np.bincount(task, y)[task] / np.bincount(task)[task]))
    if model.loss != "squared":
        agree = (r * coef > 0) | (abs(r) <= slack)
        return len(r) >= _FEW_SIGNS and model.loss in ("huber", "quantile") and agree.mean() > 0.98
    pulls = coef * np.broadcast_to(lam, data.num_tasks)[task]

    def share_kept(pulls: np.ndarray) -> float:
        expected = max(np.median(r / pulls), 0) * pulls
        return float(np.mean(abs(r - expected) <= _SHARE * abs(expected) + slack))

    # The weights of the fit are unknown: try none, and those that are given.
    return max(share_kept(pulls), share_kept(pulls / w)) > 0.75


def _tasks(task: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Each entry's."""
    return np.broadcast_to(
        np.arange(shape[1]) if task is None else np.asarray(task)[:, None], shape
    )


def _ids(*tables: Any) -> list[np.ndarray]:
    """A number for each row of each table, the same for equal rows."""
    rows = np.ascontiguousarray(np.vstack(tables))
    ids = np.unique(rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0], return_inverse=True)[1]
    return np.split(ids, [len(tables[0])])


def _coefficients(model: Model, data: Dataset) -> np.ndarray:
    """At each of the data's entries, that of the same entry of the fit, or zero if there is none.
    Entries that are repeated are paired in their order."""
    m, coef = data.num_tasks, np.asarray(model._expansion.entries)
    ours, theirs = _ids(np.asarray(model.X), np.asarray(data.X, model.X.dtype))

    def keys(ids: np.ndarray, task: Any, used: np.ndarray) -> np.ndarray:
        entry = (ids[:, None] * m + _tasks(task, used.shape))[used]
        order = np.argsort(entry, kind="stable")
        repeat = np.arange(len(entry)) - np.searchsorted(entry[order], entry[order])
        # Complex numbers sort as pairs do.
        return entry + 1j * repeat[np.argsort(order)]

    fitted, used = coef != 0, np.asarray(data._entry_weights) > 0
    both = keys(ours, model.task, fitted), keys(theirs, data.task, used)
    _, source, target = np.intersect1d(*both, assume_unique=True, return_indices=True)
    found = np.zeros(used.shape)
    found.flat[np.flatnonzero(used)[target]] = coef[fitted][source]
    return found


def _holds_centers(model: Model, data: Dataset) -> bool:
    """Nyström's model keeps only its centers. Inputs that never repeat meet them by no chance."""
    centers, rows = _ids(np.asarray(model.X), np.asarray(data.X, model.X.dtype))
    distinct = len(np.unique(rows)) == len(rows) and data.mask is None
    return distinct and len(centers) >= _FEW and np.isin(centers, rows).mean() > 0.9
