"""Choosing between candidates, each tuned by evidence, on rows that its tuning never saw."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .family import OFF, Family, Params, tuned
from .final import finish
from .rows import Rows, evaluate
from .trials import Plan

# Up to this size all trials are padded to the sample's, so that they share its compilation.
_SHARED_UP_TO = 400
# A free B needs this many observed entries for each task.
_ENTRIES_A_TASK = 10
# Further trials are skipped once the verdict is clear by this many standard errors, on at least
# this many rows.
_CLEAR, _FEWEST = 2, 50

_INPUTS = {"shared": "one lengthscale", "each": "a lengthscale per input", "linear": "linear"}
_COUPLINGS = {
    "independent": "independent tasks",
    "mean": "tasks coupled to their mean",
    "graph": "tasks coupled by the graph",
    "learned": "a learned coupling",
    "relearned": "a coupling learned from all rows",
}


class Candidate(NamedTuple):
    """It starts from its `parent`'s tuned parameters, as changed by `extend`."""

    input: str
    coupling: str
    free: tuple[str, ...]
    parent: "Candidate | None" = None
    extend: Callable[[Params, Rows], Params] = lambda params, rows: params

    @property
    def name(self) -> str:
        return f"{_INPUTS[self.input]}, {_COUPLINGS[self.coupling]}"


class Choice(NamedTuple):
    """`errors` has each candidate's held-out error over the first's, or NaN if a solve failed."""

    winner: Candidate
    params: Params
    errors: dict[str, float]


def search(family: Family, plan: Plan, *, try_linear: bool) -> Choice:
    """Start from the simplest model, and keep each extension that pays."""
    judge = _Judge(family, plan)
    best = base = Candidate("shared", "independent", family.basics)
    errors = {base.name: 1.0}
    if not plan.trials:
        return Choice(base, judge.tune(family.start(), base.free, plan.sample), errors)

    def consider(candidate: Candidate, fraction: float = 0, deviations: float = 0) -> None:
        nonlocal best
        wins, ratio = judge.duel(candidate, best, fraction, deviations)
        errors[candidate.name] = errors[best.name] * ratio
        best = candidate if wins else best

    for coupling, free in _couplings(family, plan.sample).items():
        coupled = Candidate(
            "shared", coupling, (*base.free, free), base, partial(_couple, coupling)
        )
        consider(coupled, fraction=0.01, deviations=1)
    if family.inputs > 1:
        consider(Candidate("each", best.coupling, (*best.free, "relevance"), best))
    if try_linear:
        # It is far cheaper on many rows, so it wins unless it is clearly worse.
        rest = tuple(name for name in best.free if name != "length")
        consider(Candidate("linear", best.coupling, rest, best, _flatten), deviations=-1)

    params = judge.params(best, 0)
    if plan.trials[0].tune is not plan.sample:
        params = judge.tune(params, best.free, plan.sample)
    return Choice(best, params, errors)


def _couplings(family: Family, sample: Rows) -> dict[str, str]:
    """Those worth trying, simplest first, and the parameter that each sets free."""
    apply = {
        ("graph", "eta"): family.graph is not None,
        ("mean", "mean"): sample.task is not None,
        ("learned", "factor"): sample.observed.sum() >= _ENTRIES_A_TASK * family.tasks,
    }
    return dict(pair for pair, applies in apply.items() if applies and family.tasks > 1)


def _couple(coupling: str, params: Params, rows: Rows) -> Params:
    """A start at which the tasks share about half of their variance."""
    if coupling == "graph":
        return params | {"edges": np.zeros(())}
    if coupling == "mean":
        return params | {"mean": np.zeros(()), "noise": params["noise"] + np.log(2)}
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
        return params | {"factor": factor / 2**0.5, "gains": params["gains"] - np.log(2)}
    return params | {"factor": factor, "noise": params["noise"] + np.log(2)}


def _flatten(params: Params, rows: Rows) -> Params:
    return params | {"curve": np.array(OFF), "slope": np.zeros(())}


class _Judge:
    """Tunes and scores a candidate in a trial when first asked to."""

    def __init__(self, family: Family, plan: Plan) -> None:
        self.family, self.trials = family, plan.trials
        self.size = plan.sample.size if plan.sample.size <= _SHARED_UP_TO else 0
        self._params: dict[tuple[str, int], Params] = {}
        self._losses: dict[tuple[str, int], np.ndarray] = {}

    def tune(self, start: Params, free: tuple[str, ...], rows: Rows) -> Params:
        return tuned(self.family, start, free, rows.dataset(self.size), int(rows.observed.sum()))

    def params(self, candidate: Candidate, i: int) -> Params:
        if (candidate.name, i) not in self._params:
            parent, rows = candidate.parent, self.trials[i].tune
            start = candidate.extend(
                self.params(parent, i) if parent else self.family.start(), rows
            )
            self._params[candidate.name, i] = self.tune(start, candidate.free, rows)
        return self._params[candidate.name, i]

    def losses(self, candidate: Candidate, i: int) -> np.ndarray:
        """Each held-out row's weighted squared error, after the same last step as the winner's."""
        if (candidate.name, i) not in self._losses:
            _, train, test = self.trials[i]
            final = finish(self.family, self.params(candidate, i), train, size=self.size)
            values = evaluate(final.model, test.X, test.task, size=self.size, checked=True)
            errors = np.where(test.observed, values * test.spread(final.scales) - test.Y, 0)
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
