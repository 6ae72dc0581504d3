"""Choosing between candidates, each tuned once by evidence, by their errors on held-out rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .family import OFF, Family, Params, fitted, left_out, tuned
from .routes import is_direct
from .rows import Rows, evaluate
from .trials import Plan, Trial
from .units import INPUTS, RANGES, TARGETS, Views

# A free B needs this many observed entries for each task.
_ENTRIES_A_TASK = 10
# The share of the error that a change must gain, and the loss by a rough kernel that makes a
# smooth one worth trying.
_GAIN, _TOO_ROUGH = 0.01, 1.05
# Lengthscales of their own that bring the error below this share get a prior this much wider.
_UNEQUAL, _LEEWAY = 0.9, 3.0
# The step between the logarithms of lengthscales that are tried as starts.
_RUNG = 1.2
# Rows fill the space of at most this many inputs, and can show that outputs vary at unlike rates.
_FEW_INPUTS = 3
# An output that is predicted to within this share of its deviation gains little by doing better.
_CLOSE = 0.03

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
        return Choice(best, judge.params(best), errors)

    def consider(
        candidate: Candidate, fraction: float = _GAIN, deviations: float = 0, also: bool = True
    ) -> float:
        nonlocal best
        ours, theirs = judge.losses(candidate, best)
        ratio = float(ours.sum() / theirs.sum()) if theirs.any() else 1.0
        errors[candidate.name] = errors[best.name] * ratio
        if judge.classes:  # a lower squared error can come with more mistakes
            mistakes = judge.mistakes(best), judge.mistakes(candidate)
            also &= np.isnan(theirs.sum()) or not _wins(*mistakes, 0, 1)
        best = candidate if also and _wins(ours, theirs, fraction, deviations) else best
        return ratio

    if _rungs(family, plan.sample).size:
        consider(best.child("a short start", extend=partial(_shorten, family)))
    if views.offers(RANGES):
        consider(best.child(RANGES), deviations=1)
    base = best
    for coupling, free in _couplings(family, plan.sample).items():
        start = partial(_couple, coupling)
        # Tasks too small to stand alone lose little by sharing a mean, which is one parameter.
        doubt: float = 0 if family.pooled and coupling == "mean" else 1
        # Each parameter that has seen the held-out entries flatters their error by about one.
        m, rank = family.start()["factor"].shape
        seen = (coupling == "learned") * (m - (rank - 1) / 2) * rank / rows.observed.sum()
        consider(base.child(frees=(free,), coupling=coupling, extend=start), _GAIN + seen, doubt)
    # Inputs that do not matter would blur every comparison that follows.
    if family.inputs > 1 and consider(best.child(frees=("relevance",), input="each"), 0) < _UNEQUAL:
        consider(best.child("a wider prior", extend=_loosen), deviations=2)
    if views.offers(INPUTS):
        consider(best.child(INPUTS))
    if views.offers(TARGETS):
        # A skewed target's squared errors are those of a few rows, so they have only a veto.
        bent = best.child(TARGETS)
        closer = _wins(*judge.losses(bent, best, 1), 2 * _GAIN, 0)
        consider(bent, 0, deviations=-2, also=closer)
    # With many inputs, new rows often lie outside the old, where a rough kernel is the safer.
    doubt = -(judge.count**-0.5) if family.inputs > _FEW_INPUTS else _GAIN
    rough = best.child("rough", extend=partial(_with_nu, 0.5))
    if consider(rough, doubt) > _TOO_ROUGH and best is not rough:
        consider(best.child("smooth", extend=partial(_with_nu, 2.5)))
    summed = best.family._replace(own=True, apart=best.coupling == "independent")
    helps = family.inputs <= _FEW_INPUTS or not rows.observed.all()
    if (
        helps
        and rows.task is None
        and 1 < family.tasks == rows.num_tasks
        and is_direct(rows, summed)
    ):
        frees = ("own", "own_length")
        consider(best.child("a term for each task", frees=frees, family=summed, extend=_split))
    if not is_direct(rows, best.family):
        # It is far cheaper on many rows, so it wins unless it is clearly worse.
        rest = tuple(name for name in best.free if name != "length")
        consider(best.child(input="linear", free=rest, extend=_flatten), 0, deviations=-1)

    params = judge.params(best)
    if sum(part.size for part in plan.parts) > plan.sample.size:
        params = judge.tune(best._replace(extend=None), params, plan.parts)
    return Choice(best, params, errors)


def _wins(ours: np.ndarray, theirs: np.ndarray, fraction: float, deviations: float) -> bool:
    """Whether it gains this share of the loss, and this many standard errors of the difference.

    One of the two may be negative, if the other is zero.
    """
    if np.isnan(ours.sum() + theirs.sum()):
        return not np.isnan(ours.sum())
    bars = fraction * theirs.sum(), deviations * np.std(theirs - ours) * len(ours) ** 0.5
    return bool(np.sum(theirs - ours) > max(bars, key=abs))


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


def _loosen(params: Params, rows: Rows) -> list[Params]:
    return [params | {"leeway": np.array(_LEEWAY)}]


def _split(params: Params, rows: Rows) -> list[Params]:
    own = params["gains"] - np.log(4)
    return [params | {"own": own, "own_length": np.array(step)} for step in (-2.0, 2.0)]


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
    """Tunes and scores a candidate when first asked to."""

    def __init__(self, plan: Plan, views: Views) -> None:
        self.plan, self.views = plan, views
        Y = views.rows.Y
        self.count = sum((trial.test or trial.train).size for trial in plan.trials)
        self.classes = Y.shape[1] > 2 and (abs(Y) == 1).all() and ((Y > 0).sum(1) == 1).all()
        self._apart = views.rows.observed.all() and not (abs(Y) == 1).all()
        self._params: dict[str, Params] = {}
        self._results: dict[str, list[tuple[Rows, np.ndarray]]] = {}

    def _standard(self, candidate: Candidate, rows: Rows) -> Rows:
        rows, varies = self.views.units(*candidate.traits).standard(rows), self.views.varies
        if varies.all():
            return rows
        return rows._replace(Y=rows.Y[:, varies], num_tasks=candidate.family.tasks)

    def tune(self, candidate: Candidate, start: Params, parts: list[Rows]) -> Params:
        parts = [self._standard(candidate, part) for part in parts]
        starts = candidate.extend(start, parts[0]) if candidate.extend else [start]
        sets = [(part.dataset(parts[0].size), int(part.observed.sum())) for part in parts]
        return tuned(candidate.family, starts, candidate.free, sets)

    def params(self, candidate: Candidate) -> Params:
        if candidate.name not in self._params:
            start = self.params(candidate.parent) if candidate.parent else candidate.family.start()
            self._params[candidate.name] = self.tune(candidate, start, [self.plan.sample])
        return self._params[candidate.name]

    def losses(self, ours: Candidate, theirs: Candidate, power: int = 2) -> tuple[Any, Any]:
        """Each held-out row's weighted errors to this power, for both. NaN if a solve failed.

        Complete outputs count by the shares of their own errors, or the noisiest would decide all.
        """
        both = [self._errors(candidate, power) for candidate in (ours, theirs)]
        sizes = np.prod([np.nan_to_num(errors.mean(0)) + _CLOSE**power for errors in both], 0)
        weights = sizes**-0.5 if self._apart else np.ones(len(sizes))
        return both[0] @ weights, both[1] @ weights

    def _errors(self, candidate: Candidate, power: int) -> np.ndarray:
        losses, scale = [], self.views.units().y_scale
        for test, values in self._tried(candidate):
            errors = np.where(test.observed, abs(values - test.Y) / test.spread(scale), 0)
            losses.append(test.weights[:, None] * errors**power)
        return np.vstack(losses)

    def mistakes(self, candidate: Candidate) -> np.ndarray:
        """Each held-out row's weight if its class is missed, where Y's columns are classes."""
        tried = self._tried(candidate)
        return np.hstack([t.weights * (values.argmax(1) != t.Y.argmax(1)) for t, values in tried])

    def _tried(self, candidate: Candidate) -> list[tuple[Rows, np.ndarray]]:
        if candidate.name not in self._results:
            self._results[candidate.name] = [self._try(candidate, t) for t in self.plan.trials]
        return self._results[candidate.name]

    def _try(self, candidate: Candidate, trial: Trial) -> tuple[Rows, np.ndarray]:
        """The held-out rows, and their values in y's own units."""
        views, test = self.views, trial.test or trial.train
        units, size = views.units(*candidate.traits), max(t.train.size for t in self.plan.trials)
        data = self._standard(candidate, trial.train).dataset(size)
        if trial.test is None:
            found, solved = left_out(self.params(candidate), candidate.family, data)
        else:
            model = fitted(self.params(candidate), candidate.family, data)
            size = max(t.test.size for t in self.plan.trials if t.test)
            found = evaluate(model, units.inputs(test.X), test.task, size=size, checked=True)
            solved = model.info.converged
        values = np.zeros_like(test.Y)
        values[:, views.varies if test.task is None else [True]] = np.asarray(found)[: test.size]
        weights = test.weights * (1 if solved else np.nan)
        return test._replace(weights=weights), units.targets(values, test.task)
