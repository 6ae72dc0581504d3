"""More rows and new tasks, for a model whose kernel and noise level are kept."""

from typing import Any

import numpy as np

from .members import Member, fitted, with_outputs
from .rows import Rows
from .scaling import moments
from .units import Units

# A new task is in other units if its deviation is off by this factor. Only so many rows can show
# that it is too small.
_UNLIKE, _MEASURED = 5, 8


def wakes(before: Rows, rows: Rows, was: np.ndarray) -> bool:
    """Whether an input or a target varies that did not, so that nothing was tuned for it."""
    known = rows.Y[:, was >= 0] if rows.task is None else rows.Y
    old = moments(np.c_[before.X, before.Y], before.weights)[1]
    return bool(np.any((old == 0) & (moments(np.c_[rows.X, known], rows.weights)[1] > 0)))


def grown(
    member: Member, rows: Rows, was: np.ndarray, targets: int, shift: float, intercept: Any
) -> Member:
    """`rows` are all of them, and `was` has each task's former place, or -1. `targets` is as in
    `Views`. A new task is the mean of the known ones, plus a part of its own as large as theirs."""
    (_, units, model), new = member, was < 0
    m = len(units.y_mean)
    alike = np.equal.outer(np.arange(len(was)) % targets, np.arange(m) % targets)
    mix = np.where(new[:, None], alike / alike.sum(1, keepdims=True), np.eye(m)[was])
    warp = units.y_warp
    if warp is not None:  # with a task column, a target's warp is the same in all tasks
        warp = warp[:, mix.argmax(1)] * (~new | (rows.task is not None))
    scale = np.exp(mix @ np.log(units.y_scale))
    units = units._replace(y_mean=mix @ units.y_mean, y_scale=scale, y_warp=warp)
    units = _with_own_units(units, rows, new)

    def widened(B: np.ndarray) -> np.ndarray:
        shared = mix @ B @ mix.T
        # One known task cannot show how tasks differ, so then they share half of their variance.
        least = (mix.max(1) == 1) * shared.diagonal()
        return shared + np.diag(new * np.maximum(mix @ B.diagonal() - shared.diagonal(), least))

    kernel = with_outputs(model.kernel, widened) if new.any() else model.kernel
    return Member(member.weight, units, fitted(kernel, units.standard(rows), shift, intercept))


def _with_own_units(units: Units, rows: Rows, new: np.ndarray) -> Units:
    rows, mean, scale = units.standard(rows), units.y_mean.copy(), units.y_scale.copy()
    for t in np.flatnonzero(new):
        own = rows.observed & (rows.spread(np.arange(rows.num_tasks)) == t)
        if not own.any():
            continue
        (center,), (deviation,) = moments(rows.Y[own][:, None], rows.weights[own.any(1)])
        small = 0 < deviation < 1 / _UNLIKE and own.sum() >= _MEASURED
        if small or deviation > _UNLIKE:
            mean[t], scale[t] = mean[t] + center * scale[t], deviation * scale[t]
    return units._replace(y_mean=mean, y_scale=scale)
