"""Choosing between candidates, each tuned by evidence, on rows that its tuning never saw."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .family import OFF, Family, Params, tuned
from .final import finish
from .routes import is_direct
from .rows import Rows, evaluate
from .trials import Plan
from .units import INPUTS, RANGES, TARGETS, Views

# Up to this size all trials are padded to the sample's, so that they share its compilation.
_SHARED_UP_TO = 400
# A free B needs this many observed entries for each task.
_ENTRIES_A_TASK = 10
# Further trials are skipped once the verdict is clear by this many standard errors, on at least
# this many rows.
_CLEAR, _FEWEST = 2, 50
# The share of the error that a change must gain, and the loss by a rough kernel that makes a
# smooth one worth trying.
_GAIN, _TOO_ROUGH = 0.01, 1.05
# The step between the logarithms of lengthscales that are tried as starts.
_RUNG = 1.2
# Complete outputs can show that they vary at different rates on at most this many inputs.
_RATES = 3

_INPUTS = {"shared": "one lengthscale", "each": "a lengthscale per input", "linear": "linear"}
_COUPLINGS = {
    "independent": "independent tasks",
    "mean": "tasks coupled to their mean",
    "graph": "tasks coupled by the graph",
    "learned": "a learned coupling",
    "relearned": "a coupling learned from all rows",
}


class Candidate(NamedTuple):
    """It starts from its `parent`'s tuned parameters, or the best that `extend` makes of them."""

    input: str
    coupling: str
    free: tuple[str, ...]
    family: Family
    traits: tuple[str, ...] = ()
    parent: "Candidate | None" = None
    extend: Callable[[Params, Rows], list[Params]] | None = None

    @property
    def name(self) -> str:
        return ", ".join([_INPUTS[self.input], _COUPLINGS[self.coupling], *self.traits])

    def child(self, *traits: str, frees: tuple[str, ...] = (), **changes: Any) -> "Candidate":
        own: dict[str, Any] = {"traits": self.traits + traits, "free": self.free + frees}
        own["extend"] = None
        return self._replace(parent=self, **own | changes)


class Choice(NamedTuple):
    """`errors` has each candidate's held-out error over the first's, or NaN if a solve failed."""

    winner: Candidate
    params: Params
    errors: dict[str, float]


def search(family: Family, plan: Plan, views: Views) -> Choice:
    """Start from the simplest model, and keep each change that pays."""
    judge, rows = _Judge(plan, views), views.rows
    best = Candidate("shared", "independent", family.basics, family)
    errors = {best.name: 1.0}
    if not plan.trials:
        return Choice(best, judge.tune(best, None, plan.sample), errors)

    def consider(candidate: Candidate, fraction: float = _GAIN, deviations: float = 0) -> float:
        nonlocal best
        wins, ratio = judge.duel(candidate, best, fraction, deviations)
        errors[candidate.name] = errors[best.name] * ratio
        best = candidate if wins else best
        return ratio

    if _rungs(family, plan.trials[0].tune).size:
        consider(best.child("a short start", extend=partial(_shorten, family)))
    for view in filter(views.offers, (INPUTS, RANGES)):
        consider(best.child(view))
    base = best
    for coupling, free in _couplings(family, plan.sample).items():
        start = partial(_couple, coupling)
        # Tasks too small to stand alone lose little by sharing a mean, which is one parameter.
        doubt = 0 if family.pooled and coupling == "mean" else 1
        consider(base.child(frees=(free,), coupling=coupling, extend=start), deviations=doubt)
    if views.offers(TARGETS):
        consider(best.child(TARGETS))
    if consider(best.child("rough", extend=partial(_with_nu, 0.5))) > _TOO_ROUGH:
        consider(best.child("smooth", extend=partial(_with_nu, 2.5)))
    if family.inputs > 1:
        consider(best.child(frees=("relevance",), input="each"), fraction=0)
    summed = best.family._replace(own=True, apart=best.coupling == "independent")
    helps = family.inputs <= _RATES or not rows.observed.all()
    if (
        helps
        and rows.task is None
        and 1 < family.tasks == rows.num_tasks
        and is_direct(rows, summed)
    ):
        frees = ("own", "own_length")
        own = best.child("a term for each task", frees=frees, family=summed, extend=_split)
        consider(own, deviations=1)
    if not is_direct(rows, best.family):
        # It is far cheaper on many rows, so it wins unless it is clearly worse.
        rest = tuple(name for name in best.free if name != "length")
        consider(best.child(input="linear", free=rest, extend=_flatten), 0, deviations=-1)

    params = judge.params(best, 0)
    if plan.trials[0].tune is not plan.sample:
        params = judge.tune(best._replace(extend=None), params, plan.sample)
    return Choice(best, params, errors)


def _rungs(family: Family, rows: Rows) -> np.ndarray:
    """Logarithms of lengthscales below the usual start, down to twice the rows' spacing."""
    spacing = 3.5 * rows.size ** (-1 / family.inputs) / family.inputs**0.5
    return -np.arange(_RUNG, -np.log(2 * spacing) + _RUNG / 2, _RUNG)


def _shorten(family: Family, params: Params, rows: Rows) -> list[Params]:
    """From a long lengthscale, many cycles look like noise, and no gradient leads to them."""
    rungs = _rungs(family, rows)
    return [family.start() | {"length": np.array(rung)} for rung in rungs] or [params]


def _with_nu(nu: float, params: Params, rows: Rows) -> list[Params]:
    """A rougher kernel wants a longer lengthscale."""
    step = np.log(params["nu"] / nu) / 2
    return [params | {"nu": np.array(nu), "length": params["length"] + step}]


def _split(params: Params, rows: Rows) -> list[Params]:
    own = params["gains"] - np.log(4)
    return [params | {"own": own, "own_length": np.array(step)} for step in (-3.0, -1.5, 1.5, 3.0)]


def _couplings(family: Family, sample: Rows) -> dict[str, str]:
    """Those worth trying, simplest first, and the parameter that each sets free."""
    apply = {
        ("graph", "eta"): family.graph is not None,
        ("mean", "mean"): sample.task is not None,
        # Between a row's targets it would learn their shared noise, which validation rewards.
        ("learned", "factor"): family.targets == 1
        and sample.observed.sum() >= _ENTRIES_A_TASK * family.tasks,
    }
    return dict(
        pair for pair, applies in apply.items() if applies and family.tasks > family.targets
    )


def _couple(coupling: str, params: Params, rows: Rows) -> list[Params]:
    """A start at which the tasks share about half of their variance."""
    if coupling == "graph":
        return [params | {"edges": np.zeros(())}]
    if coupling == "mean":
        return [params | {"mean": np.zeros(()), "noise": params["noise"] + np.log(2)}]
    m, rank = params["factor"].shape
    if rows.task is None:
        Y, seen = np.nan_to_num(rows.Y), rows.observed.astype(float)
        similarity = Y.T @ Y / np.maximum(seen.T @ seen, 1)
    else:
        similarity = np.ones((m, m))
    values, vectors = np.linalg.eigh(similarity)
    # A column of zeros has no gradient, and would stay so.
    factor = vectors[:, -rank:] * np.sqrt(np.maximum(values[-rank:], 0.05))
    factor *= np.exp(params["gains"] / 2)[:, None]
    if rows.task is None:
        return [params | {"factor": factor / 2**0.5, "gains": params["gains"] - np.log(2)}]
    return [params | {"factor": factor, "noise": params["noise"] + np.log(2)}]


def _flatten(params: Params, rows: Rows) -> list[Params]:
    return [params | {"curve": np.array(OFF), "slope": np.zeros(())}]


class _Judge:
    """Tunes and scores a candidate in a trial when first asked to."""

    def __init__(self, plan: Plan, views: Views) -> None:
        self.trials, self.views = plan.trials, views
        self.size = plan.sample.size if plan.sample.size <= _SHARED_UP_TO else 0
        self._params: dict[tuple[str, int], Params] = {}
        self._losses: dict[tuple[str, int], np.ndarray] = {}

    def tune(self, candidate: Candidate, start: Params | None, rows: Rows) -> Params:
        family, varies = candidate.family, self.views.varies
        rows, start = self.views.units(*candidate.traits).standard(rows), start or family.start()
        if not varies.all():
            rows = rows._replace(Y=rows.Y[:, varies], num_tasks=family.tasks)
        starts = candidate.extend(start, rows) if candidate.extend else [start]
        data, count = rows.dataset(self.size), int(rows.observed.sum())
        return tuned(family, starts, candidate.free, data, count)

    def params(self, candidate: Candidate, i: int) -> Params:
        if (candidate.name, i) not in self._params:
            start = self.params(candidate.parent, i) if candidate.parent else None
            self._params[candidate.name, i] = self.tune(candidate, start, self.trials[i].tune)
        return self._params[candidate.name, i]

    def losses(self, candidate: Candidate, i: int) -> np.ndarray:
        """Each held-out row's weighted squared error, after the same last step as the winner's.

        It is in y's own units over their deviation, however the candidate sees them.
        """
        if (candidate.name, i) not in self._losses:
            (_, train, test), views = self.trials[i], self.views
            units, params = views.units(*candidate.traits), self.params(candidate, i)
            train = units.standard(train)
            final = finish(candidate.family, params, train, varies=views.varies, size=self.size)
            X = units.inputs(test.X)
            values = evaluate(final.model, X, test.task, size=self.size, checked=True)
            errors = units.targets(values * test.spread(final.scales), test.task) - test.Y
            errors = np.where(test.observed, errors / test.spread(views.units().y_scale), 0)
            solved = 1 if final.model.info.converged else np.nan
            self._losses[candidate.name, i] = solved * test.weights * np.sum(errors**2, 1)
        return self._losses[candidate.name, i]

    def duel(
        self, new: Candidate, old: Candidate, fraction: float, deviations: float
    ) -> tuple[bool, float]:
        """Whether `new` wins, and the ratio of the two errors on the same rows.

        It must gain this `fraction` of the error, and this many standard errors of the paired
        difference.
        """
        for count in range(1, len(self.trials) + 1):
            ours, theirs = (
                np.hstack([self.losses(c, i) for i in range(count)]) for c in (new, old)
            )
            if np.isnan(ours.sum() + theirs.sum()):
                return not np.isnan(ours.sum()), np.nan
            gain, noise = np.sum(theirs - ours), np.std(theirs - ours) * len(ours) ** 0.5
            bar = (
                max(fraction * theirs.sum(), deviations * noise) if fraction else deviations * noise
            )
            if abs(gain - bar) > _CLEAR * noise and len(ours) >= _FEWEST:
                break
        return bool(gain > bar), float(ours.sum() / theirs.sum()) if theirs.any() else 1.0
