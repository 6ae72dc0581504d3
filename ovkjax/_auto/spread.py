"""How sure a regressor is: its posterior, and bands from cross-validated errors."""

from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from .._data.layouts import Shared, layout_of
from .._ridge.model import Model
from .._solvers.options import Nystrom
from .._uncertainty.condition import posterior
from .._uncertainty.conformal import quantiles, radii
from .._uncertainty.posterior import Posterior
from .rows import Rows, padded_size
from .trials import row_folds

_FOLDS = 10
# Folds are fitted until each task has this many errors, on average, or this many rows have one.
_ENOUGH, _MOST_HELD = 500, 4096
# A task's own amplitude comes from at most these rows, and the shared one counts as this many.
_MOST_RESIDUALS, _PRIOR = 4096, 10


def record(rows: Rows, intercept: Any, solver: Any, units: np.ndarray | None) -> dict[str, Any]:
    """What a fit keeps for its posterior.

    If the tasks were rescaled, `units` take each back to y's, and are 0 for a constant one.
    """
    nystrom = isinstance(solver, Nystrom)
    return {"rows": tuple(rows), "intercept": intercept, "nystrom": nystrom, "units": units}


def shift_of(model: Model, rows: Rows) -> np.ndarray:
    """nλ."""
    return model.lam.astype(float) * rows.weights.sum()


def options_of(model: Model, training: dict[str, Any]) -> dict[str, Any]:
    """Those that fit the model again."""
    solver = Nystrom(model.X.astype(float)) if training["nystrom"] else None
    return {"solver": solver, "intercept": training["intercept"]}


class Spread:
    """Made on first use, and in float64. It is no part of the estimator's state."""

    _made: ClassVar["WeakKeyDictionary[Model, Spread]"] = WeakKeyDictionary()

    @classmethod
    def of(cls, model: Model, training: dict[str, Any]) -> "Spread":
        if model not in cls._made:
            cls._made[model] = cls(model, training)
        return cls._made[model]

    def __init__(self, model: Model, training: dict[str, Any]) -> None:
        rows = Rows(*training["rows"])
        rows = rows.take(rows.useful)
        self.rows = rows._replace(X=rows.X.astype(float), Y=rows.Y.astype(float))
        rescaled = training["units"] is not None
        self.kernel = model.kernel
        self.units = training["units"] if rescaled else np.ones(rows.num_tasks)
        self.shift, self.options = shift_of(model, rows), options_of(model, training)
        self.whole = self._posterior(self.rows, None if self.units.any() else 1.0)
        self.factors = self._factors() if rescaled else self.units

    def _factors(self) -> np.ndarray:
        """Each task's own deviation over the shared one: its residuals by their free degrees."""
        rows, amplitude = self.rows, float(self.whole.amplitude)
        rows = rows.take(np.random.default_rng(0).permutation(rows.size)[:_MOST_RESIDUALS])
        if not amplitude:
            return np.zeros(rows.num_tasks)
        mean, deviations = _moments(self.whole, rows.X, rows.task)
        noise = amplitude * rows.spread(np.broadcast_to(self.shift, rows.num_tasks))
        weights = rows.weights[:, None]
        squares = rows.total(weights * (rows.Y - mean) ** 2 / noise)
        free = rows.total(np.maximum(1 - weights * (deviations**2 / noise - 1), 0))
        return np.sqrt((squares + _PRIOR) / (free + _PRIOR))

    def _posterior(self, rows: Rows, amplitude: Any) -> Posterior:
        lam = self.shift / rows.weights.sum()
        return posterior(self.kernel, rows.dataset(), lam, amplitude=amplitude, **self.options)

    def deviations(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """Of a new observation, in y's units: (n, m), or (n, 1) with `task`."""
        units = self.units * self.factors
        deviations = _moments(self.whole, X, task)[1]
        return (units[None] if task is None else units[task, None]) * deviations

    def radii(self, coverage: float) -> tuple[np.ndarray, float]:
        """Each task's half width in deviations, and that of all tasks, which a thin one takes."""
        scores, rows = self._scores, self.rows
        seen = ~np.isnan(scores) & (rows.spread(self.units) > 0)
        if not self.units.any():
            return np.zeros(rows.num_tasks), 0.0
        layout = layout_of(rows.task, rows.num_tasks)  # type: ignore[arg-type]
        pooled = radii(scores.reshape(-1, 1), seen.reshape(-1, 1), Shared(1), coverage)[0]
        own, _, short = quantiles(scores, seen, layout, coverage)
        return np.where(short, pooled, own), float(pooled)

    @cached_property
    def _scores(self) -> np.ndarray:
        """Errors in deviations, each from a fit without its row. NaN where there is none."""
        rows = self.rows
        folds, scores = row_folds(rows, _FOLDS), np.full(rows.Y.shape, np.nan)
        for fold in range(min(_FOLDS, rows.size) if rows.size > 1 else 0):
            out = folds == fold
            train, test = rows._replace(weights=rows.weights * ~out), rows.take(out)
            fitted = self._posterior(train, float(self.whole.amplitude) or 1.0)
            mean, deviations = _moments(fitted, test.X, test.task)
            deviations = deviations * test.spread(np.where(self.factors > 0, self.factors, 1))
            known = np.isfinite(deviations)
            scores[out] = np.where(known, abs(test.Y - mean) / deviations, np.nan)
            plenty = np.sum(folds <= fold) >= _MOST_HELD
            if plenty or np.sum(~np.isnan(scores)) >= _ENOUGH * rows.num_tasks:
                break
        return scores


def _moments(post: Posterior, X: np.ndarray, task: np.ndarray | None) -> tuple[np.ndarray, ...]:
    index = np.minimum(np.arange(padded_size(len(X))), len(X) - 1)
    at = X[index], None if task is None else task[index]
    parts = post.model.predict(*at), post.variance(*at, noise=True) ** 0.5
    return tuple(np.array(part).reshape(len(index), -1)[: len(X)] for part in parts)
