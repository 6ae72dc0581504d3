"""More rows and new tasks, for a model whose kernel and noise level are kept."""

from typing import Any

import numpy as np

from .._kernels.dot import Linear
from .._kernels.operator import Kernel, KernelSum, Separable
from .._kernels.output import OutputKernel
from .._ridge.fit import fit
from .._ridge.model import Model
from .._solvers.options import Nystrom
from .routes import solver_for
from .rows import Rows
from .scaling import moments
from .spread import record, shift_of
from .units import Units

# A new task is in other units if its deviation is off by this factor. Only so many rows can show
# that it is too small.
_UNLIKE, _MEASURED = 5, 8


def grown(
    model: Model, units: Units, training: dict[str, Any], more: Rows, was: np.ndarray, targets: int
) -> tuple[Model, Units, dict[str, Any]]:
    """`was` has each task's former place, or -1. `targets` is as in `Views`.

    A new task is the mean of the known ones, plus a part of its own as large as theirs.
    """
    rows, new = Rows(*training["rows"]), was < 0
    alike = np.equal.outer(np.arange(len(was)) % targets, np.arange(rows.num_tasks) % targets)
    mix = np.where(new[:, None], alike / alike.sum(1, keepdims=True), np.eye(rows.num_tasks)[was])
    warp = units.y_warp
    if warp is not None:  # with a task column, a target's warp is the same in all tasks
        warp = warp[:, mix.argmax(1)] * (~new | (rows.task is not None))
    scale = np.exp(mix @ np.log(units.y_scale))
    units = units._replace(y_mean=mix @ units.y_mean, y_scale=scale, y_warp=warp)
    units = _with_own_units(units, more, new)

    kernel = _widened(model.kernel, mix, new) if new.any() else model.kernel
    shift, more = shift_of(model, rows), units.standard(more)
    weight = training["weight"]
    rows = rows.renumbered(was).joined(more._replace(weights=more.weights / weight))
    linear = isinstance(kernel, Separable) and isinstance(kernel.input, Linear)
    solver = solver_for(rows, linear)[0]
    solver = solver if isinstance(kernel, Separable) and isinstance(solver, Nystrom) else None
    # A fit to constants had no intercept.
    intercept = training["intercept"] or True
    lam = shift / rows.weights.sum()
    model = fit(kernel, rows.dataset(), lam, solver=solver, intercept=intercept)
    varies = rows.total(abs(rows.Y)) > 1e-12 * rows.total(np.ones(1))
    scales = units.y_scale * (varies | (rows.task is not None))
    return model, units, record(rows, intercept, solver, scales) | {"weight": weight}


def _with_own_units(units: Units, more: Rows, new: np.ndarray) -> Units:
    rows, mean, scale = units.standard(more), units.y_mean.copy(), units.y_scale.copy()
    for t in np.flatnonzero(new):
        own = rows.observed & (rows.spread(np.arange(rows.num_tasks)) == t)
        (center,), (deviation,) = moments(rows.Y[own][:, None], rows.weights[own.any(1)])
        small = 0 < deviation < 1 / _UNLIKE and own.sum() >= _MEASURED
        if small or deviation > _UNLIKE:
            mean[t], scale[t] = mean[t] + center * scale[t], deviation * scale[t]
    return units._replace(y_mean=mean, y_scale=scale)


def _widened(kernel: Kernel, mix: np.ndarray, new: np.ndarray) -> Kernel:
    if isinstance(kernel, KernelSum):
        return KernelSum(tuple(_widened(term, mix, new) for term in kernel.terms))
    assert isinstance(kernel, Separable)
    B = np.asarray(kernel.output.matrix)
    shared = mix @ B @ mix.T
    # One known task cannot show how tasks differ, so then they share half of their variance.
    own = np.maximum(mix @ B.diagonal() - shared.diagonal(), (mix.max(1) == 1) * shared.diagonal())
    return Separable(kernel.input, OutputKernel(shared + np.diag(new * own)))
