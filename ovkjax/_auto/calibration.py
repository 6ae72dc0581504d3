"""From a least-squares fit to labels of ±1, to log odds that are right on held-out rows."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax

from .._ridge.fit import fit
from .members import mean_of
from .rows import Rows
from .spread import Training

_FOLDS = 5
# No further fold is fitted once this many rows of each task, on average, have been held out.
_ENOUGH = 2000
# The deviations of the normal priors on a task's own offset, and on its own log slope.
_OFFSET, _SLOPE = 1.0, 0.5


def held_out(training: Training) -> tuple[Rows, np.ndarray]:
    """Training rows, and their values by fits without them."""
    parts, values = [], []
    for train, test in training.folds(_FOLDS):
        parts.append(rows := training.rows.take(test))
        refits = [m._replace(model=fit(**training.refit(m, train))) for m in training.members]
        values.append(mean_of(refits, rows.X, rows.task))
        if sum(map(np.size, values)) >= _ENOUGH * rows.num_tasks:
            break
    return parts[0].joined(*parts[1:]), np.vstack(values)


def calibrated(scores: np.ndarray, rows: Rows, exclusive: bool) -> np.ndarray:
    """Each task's slope and offset, (2, m), by Platt's method with the tasks shrunk together.

    If the columns of Y are `exclusive` classes, the odds go through a softmax, with one slope.
    """
    m, seen = rows.num_tasks, rows.observed & ~np.isnan(scores)
    weights, scores = seen * rows.weights[:, None], np.nan_to_num(scores)
    # As Platt does, this allows for a mistake not yet seen, so no slope is infinite.
    doubt = 1 / (weights.sum() / (m if exclusive else 1) + 2)
    truth = (rows.Y > 0) * (1 - doubt) + doubt / (m if exclusive else 2)

    def unpacked(x: np.ndarray) -> np.ndarray:
        own = x[2:].reshape(2, m) * [[0 if exclusive else _SLOPE], [_OFFSET]]
        return np.array([np.exp(x[0] + own[0]), x[1] + own[1]])

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        slope, offset = map(rows.spread, unpacked(x))
        odds = slope * scores + offset
        if exclusive:
            logs = log_softmax(odds, 1)
            losses, chances = -truth * logs, np.exp(logs)
        else:
            losses, chances = (1 - truth) * odds - log_expit(odds), expit(odds)
        pull = weights * (chances - truth)
        slopes, offsets = rows.total(pull * slope * scores), rows.total(pull)
        own = np.r_[slopes * (0 if exclusive else _SLOPE), offsets * _OFFSET] + x[2:]
        value = np.sum(weights * losses) + x[2:] @ x[2:] / 2
        return value, np.r_[slopes.sum(), offsets.sum(), own]

    bounds = [(-6, 6)] + [(-30, 30)] * (1 + 2 * m)
    return unpacked(minimize(objective, np.zeros(2 + 2 * m), jac=True, bounds=bounds).x)


def thresholds(odds: np.ndarray, rows: Rows) -> np.ndarray:
    """The log odds above which each label is predicted.

    That is 0, unless it would find under half as many as there are. Then it finds as many.
    """
    result, seen = np.zeros(rows.num_tasks), rows.observed & ~np.isnan(odds)
    tasks = rows.spread(np.arange(rows.num_tasks))
    for t in range(rows.num_tasks):
        own = seen & (tasks == t)
        present = int(np.sum(rows.Y[own] > 0))
        if 2 * np.sum(odds[own] > 0) < present < own.sum():
            result[t] = np.sort(odds[own])[-present - 1 :][:2].mean()
    return result
