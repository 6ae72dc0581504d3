"""How sure a regressor is: its members' posteriors, and bands from cross-validated errors."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._data.layouts import Shared, layout_of
from .._solvers.options import Direct, Nystrom
from .._uncertainty.condition import posterior
from .._uncertainty.conformal import quantiles, radii
from .._uncertainty.posterior import Posterior
from .candidates import Candidate
from .members import Member, fitted, solver_for
from .rows import Pairs, Rows, evaluate
from .scaling import moments
from .validation import Trials

_FOLDS = 10
# Folds are fitted until each task has this many errors, on average, or this many rows have one.
_ENOUGH, _MOST_HELD = 500, 4096
# A task's own amplitude comes from at most these rows, and the shared one counts as this many.
_MOST_RESIDUALS, _PRIOR = 4096, 10
# A second fit to the errors' sizes needs so many of each task, and must gain this share. It may
# narrow a band to the last.
_SIZED, _GAIN, _NARROWEST = 30, 0.02, 0.02


class Training(NamedTuple):
    """An estimator's members, the rows as their units take them, and how those were split."""

    members: list[Member]
    rows: Rows
    intercept: Any
    splits: Pairs | None = None

    def refit(self, member: Member, used: np.ndarray | None = None) -> dict[str, Any]:
        """The arguments that fit a member again, to these rows and at the same shift nλ."""
        model, rows = member.model, member.units.standard(self.rows)
        shift = model.lam.astype(float) * rows.weights.sum()
        if used is not None:
            rows = rows._replace(weights=rows.weights * np.isin(np.arange(rows.size), used))
        kernel, data = model.kernel, rows.dataset()
        if used is not None and self.splits is not None and kernel._width(data.X) == 0:
            # Rows that are not exchangeable hold so little that the tuning has learned them too.
            kernel = Candidate(kernel, np.asarray(shift), self.intercept == "shared", 1).retuned(
                rows
            )
        solver: Any = solver_for(kernel, data, self.intercept)
        if not isinstance(solver, Direct):  # the default also knows when variances can be exact
            solver = None
        if not model._expansion.on_rows:
            solver = Nystrom(model.X.astype(float))
        problem = {
            "kernel": kernel,
            "data": data,
            "lam": shift / rows.weights.sum(),
        }
        return problem | {"solver": solver, "intercept": self.intercept}

    def folds(self, count: int) -> Pairs:
        """The given splits, or so many shuffled folds of the useful rows."""
        if self.splits is not None:
            return self.splits
        useful = np.flatnonzero(self.rows.useful)
        order = useful[np.random.default_rng(0).permutation(len(useful))]
        if self.rows.task is not None:  # each task is spread evenly
            order = order[np.argsort(self.rows.task[order], kind="stable")]
        tests = [order[fold::count] for fold in range(min(count, len(order)) * (len(order) > 1))]
        return [(np.setdiff1d(useful, test), test) for test in tests]


class Spread:
    """It works in float64, and in the units of the transformed targets. If the tasks were `tuned`,
    each has its own amplitude, and a constant one has none."""

    def __init__(self, training: Training, tuned: bool, follows_noise: bool) -> None:
        rows = training.rows._replace(
            X=training.rows.X.astype(float), Y=training.rows.Y.astype(float)
        )
        self.training, self.follows_noise = training._replace(rows=rows), follows_noise
        self.varies = np.ones(rows.num_tasks, bool)
        if tuned:
            varies = moments(rows.Y, rows.weights)[1] > 0
            self.varies &= varies if rows.task is None else varies.any()
        amplitude = None if self.varies.any() else 1.0
        self.whole = [
            posterior(**self.training.refit(member), amplitude=amplitude)
            for member in training.members
        ]
        self.factors = [1.0 * self.varies] * len(self.whole)
        if tuned:
            self.factors = [*map(self._factors, training.members, self.whole)]

    def _factors(self, member: Member, post: Posterior) -> np.ndarray:
        """Each task's own deviation over the shared one: its residuals by their free degrees."""
        rows, amplitude = member.units.standard(self.training.rows), float(post.amplitude)
        rows = rows.take(np.random.default_rng(0).permutation(rows.size)[:_MOST_RESIDUALS])
        if not amplitude:
            return np.zeros(rows.num_tasks)
        mean, variances = _moments(post, rows.X, rows.task)
        noise, weights = amplitude * rows.spread(np.asarray(post._noise)), rows.weights[:, None]
        squares = rows.total(weights * (rows.Y - mean) ** 2 / noise)
        free = rows.total(np.maximum(1 - weights * (variances / noise - 1), 0))
        return self.varies * np.sqrt((squares + _PRIOR) / (free + _PRIOR))

    def _mixture(self, posts: list[Posterior], X: np.ndarray, task: Any) -> tuple[Any, Any]:
        """The mean and the deviation of a new observation."""
        means, variances, members = [], [], self.training.members
        for (_, units, _), post, factors in zip(members, posts, self.factors, strict=True):
            mean, variance = _moments(post, units.inputs(X), task)
            scales = (units.y_scale * factors)[slice(None) if task is None else task[:, None]]
            means.append(units.unscaled(mean, task))
            variances.append(scales**2 * np.where(scales > 0, variance, 0))
        shares = [member.weight for member in members]
        mean = np.average(means, 0, shares)
        between = np.where(np.array(variances) > 0, (np.array(means) - mean) ** 2, 0)
        return mean, np.sqrt(np.average(variances + between, 0, shares))

    def deviations(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """(n, m), or (n, 1) with `task`."""
        return self._mixture(self.whole, X, task)[1]

    def radii(self, X: np.ndarray, task: np.ndarray | None, coverage: float) -> np.ndarray:
        """A band's half width in deviations. A task that is thin or new takes that of all."""
        if not self.varies.any():
            return np.zeros((len(X), 1))
        scores, sizes = self._scores
        seen = scores.observed & scores.spread(self.varies)
        layout = layout_of(scores.task, scores.num_tasks)  # type: ignore[arg-type]
        pooled = radii(scores.Y.reshape(-1, 1), seen.reshape(-1, 1), Shared(1), coverage)[0]
        own, _, short = quantiles(scores.Y, seen, layout, coverage)
        own = np.where(short, pooled, own)
        radius = own[None] if task is None else np.where(task < 0, pooled, own[task])[:, None]
        if sizes is None:
            return radius
        inputs = self.training.members[0].units.inputs(X)
        return radius * _size(evaluate(sizes, inputs, None))

    def bounded(self, low: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """A positive target's band stays positive, where its prediction is among those seen. A new
        value falls below all the old with a chance of one in their number."""
        least = np.fmin.reduce(self.training.rows.Y, keepdims=True)
        positive = self.follows_noise & (least > 0) & (mean >= least) & np.isfinite(low)
        return np.where(positive, np.maximum(low, least / 2), low)

    @cached_property
    def _scores(self) -> tuple[Rows, Any]:
        """Held-out errors, in deviations and over their expected size, and that size's model."""
        training, parts = self.training, [self.training.rows.take(slice(0))]
        for train, test in training.folds(_FOLDS):
            posts = [
                posterior(**training.refit(member, train), amplitude=float(whole.amplitude) or 1.0)
                for member, whole in zip(training.members, self.whole, strict=True)
            ]
            rows = training.members[0].units.warped(training.rows.take(test))
            mean, deviations = self._mixture(posts, rows.X, rows.task)
            known = np.isfinite(deviations) & (deviations > 0)
            parts.append(rows._replace(Y=abs(rows.Y - mean) / np.where(known, deviations, np.nan)))
            scores = parts[0].joined(*parts[1:])
            if scores.size >= _MOST_HELD or scores.observed.sum() >= _ENOUGH * rows.num_tasks:
                break
        scores = parts[0].joined(*parts[1:])
        folds = np.repeat(np.arange(len(parts)), [part.size for part in parts])
        return self._sized(scores, folds) if self.follows_noise else (scores, None)

    def _sized(self, scores: Rows, folds: np.ndarray) -> tuple[Rows, Any]:
        """The roots of the errors' sizes are nearly normal, so the first kernel is tuned to those.
        It is kept if it predicts them, on the given splits if there are any."""
        members, tasks = self.training.members, self.varies if scores.task is None else [True]
        roots = Rows(
            members[0].units.inputs(scores.X), scores.Y**0.5, None, scores.weights, len(tasks)
        )
        if roots.total(np.ones(1))[tasks].min() < _SIZED:
            return scores, None
        # An entry that has no error takes a typical one, so that one decomposition serves all.
        typical = np.abs(np.random.default_rng(0).standard_normal(roots.Y.shape)) ** 0.5
        Y = np.where(roots.observed, roots.Y / (np.nanmean(roots.Y) or 1), typical / typical.mean())
        roots, splits = roots._replace(Y=Y, weights=np.ones(roots.size)), None
        if self.training.splits is not None:
            splits = [
                (np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)
            ]
        if (trials := Trials.of(roots, splits)).masks == []:
            return scores, None
        sample = trials.sample
        candidate = Candidate.first(sample, False, 1).tuned(sample, afresh=True)
        found = trials.values(sample, candidate.general, candidate.noise, True)
        if not np.mean((found - sample.Y) ** 2) < (1 - _GAIN) * np.mean(np.var(sample.Y, 0)):
            return scores, None
        held = scores.take(trials.places)
        return held._replace(Y=held.Y / _size(found)), fitted(
            candidate.kernel, sample, candidate.noise, True
        )


def _size(roots: np.ndarray) -> np.ndarray:
    return np.maximum(roots, _NARROWEST**0.5) ** 2


def _moments(post: Posterior, X: np.ndarray, task: np.ndarray | None) -> list[np.ndarray]:
    parts = post.model.predict(X, task), post.variance(X, task, noise=True)
    return [np.array(part).reshape(len(X), -1) for part in parts]
