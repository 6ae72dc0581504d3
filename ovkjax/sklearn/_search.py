"""Choosing between candidates, each tuned by evidence, on rows that their tuning never saw."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from .._data import Dataset
from .._ridge.fit import fit
from ._family import OFF, Family, Params, tuned
from ._rows import Rows, padded_size
from ._trials import Plan, Trial

# Up to this size all trials are padded to the sample's, so that they share its compilation.
_SHARED_UP_TO = 400
# A free B needs this many observed entries for each task.
_ENTRIES_A_TASK = 10

_INPUTS = {
    "shared": "one lengthscale",
    "each": "a lengthscale per input",
    "linear": "linear",
}
_COUPLINGS = {
    "independent": "independent tasks",
    "mean": "tasks coupled to their mean",
    "graph": "tasks coupled by the graph",
    "learned": "a learned coupling",
}


class Candidate(NamedTuple):
    """`params` has one tuning for each trial, and `losses` one value for each held-out row."""

    input: str
    coupling: str
    free: tuple[str, ...]
    params: list[Params]
    losses: np.ndarray

    @property
    def name(self) -> str:
        return f"{_INPUTS[self.input]}, {_COUPLINGS[self.coupling]}"

    @property
    def error(self) -> float:
        """The held-out mean squared error, which is NaN if a solve failed."""
        return float(self.losses.sum()) if self.losses.size else np.nan

    def beats(self, other: "Candidate", margin: float) -> bool:
        """Whether its error is lower by `margin` standard errors of the paired difference."""
        if np.isnan(self.error + other.error):
            return not np.isnan(self.error)
        gains = other.losses - self.losses
        return bool(gains.sum() > margin * gains.std() * len(gains) ** 0.5)


class Choice(NamedTuple):
    winner: Candidate
    params: Params
    tried: list[Candidate]


def search(family: Family, plan: Plan, *, try_linear: bool) -> Choice:
    """Start from the simplest model, and keep each extension that pays."""
    judge = _Judge(family, plan)
    start = judge.tune(family.start(), family.basics, plan.sample)
    base = Candidate("shared", "independent", family.basics, [start], np.zeros(0))
    if not plan.trials:
        return Choice(base, start, [base])
    starts = [start] * len(plan.trials)
    best = base = judge(base._replace(params=starts), ready=judge.is_tuned_on_sample)
    tried = [base]

    def consider(candidate: Candidate, margin: float) -> None:
        nonlocal best
        tried.append(judge(candidate))
        if tried[-1].beats(best, margin):
            best = tried[-1]

    for coupling in _couplings(family, plan.sample):
        pairs = zip(base.params, plan.trials, strict=True)
        starts = [_couple(coupling, params, trial.tune) for params, trial in pairs]
        free = {"mean": "mean", "graph": "eta", "learned": "factor"}[coupling]
        consider(base._replace(coupling=coupling, free=(*base.free, free), params=starts), 1)
    if family.inputs > 1:
        consider(best._replace(input="each", free=(*best.free, "relevance")), 0)
    if try_linear:
        # It is far cheaper on many rows, so it wins unless it is clearly worse.
        flat = {"curve": np.array(OFF), "slope": np.zeros(())}
        free_linear = tuple(name for name in best.free if name != "length")
        starts = [params | flat for params in best.params]
        consider(best._replace(input="linear", free=free_linear, params=starts), -1)

    if judge.is_tuned_on_sample:
        return Choice(best, best.params[0], tried)
    params = start if best is base else judge.tune(best.params[0], best.free, plan.sample)
    return Choice(best, params, tried)


def _couplings(family: Family, sample: Rows) -> list[str]:
    if family.tasks == 1:
        return []
    couplings = [] if family.graph is None else ["graph"]
    if sample.task is not None:
        couplings.append("mean")
    if sample.observed.sum() >= _ENTRIES_A_TASK * family.tasks:
        couplings.append("learned")
    return couplings


def _couple(coupling: str, params: Params, rows: Rows) -> Params:
    """A start at which the tasks share half of their variance."""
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


class _Judge:
    def __init__(self, family: Family, plan: Plan) -> None:
        self.family, self.trials = family, plan.trials
        self.size = plan.sample.size if plan.sample.size <= _SHARED_UP_TO else 0
        self.is_tuned_on_sample = [trial.tune is plan.sample for trial in plan.trials] == [True]

    def tune(self, start: Params, free: tuple[str, ...], rows: Rows) -> Params:
        count = max(int(rows.observed.sum()), 1)
        return tuned(self.family, start, free, rows.dataset(self.size), count)

    def __call__(self, candidate: Candidate, ready: bool = False) -> Candidate:
        """The candidate, tuned in each trial unless it is `ready`, with its losses."""
        params = [
            start if ready else self.tune(start, candidate.free, trial.tune)
            for start, trial in zip(candidate.params, self.trials, strict=True)
        ]
        losses = [self._losses(p, trial) for p, trial in zip(params, self.trials, strict=True)]
        weight = sum(trial.test.total(trial.test.weights[:, None]).sum() for trial in self.trials)
        return candidate._replace(params=params, losses=np.concatenate(losses) / weight)

    def _losses(self, params: Params, trial: Trial) -> np.ndarray:
        test = trial.test
        size = padded_size(max(other.test.size for other in self.trials))
        padded = test.take(np.minimum(np.arange(size), test.size - 1))
        data = trial.train.dataset(self.size)
        values = _predict(params, self.family, data, padded.X, padded.task)
        errors = np.asarray(values).reshape(size, -1)[: test.size] - test.Y
        return test.weights * np.where(test.observed, errors**2, 0).sum(1)


@jax.jit
def _predict(params: Params, family: Family, data: Dataset, X: Array, task: Array | None) -> Array:
    lam = family.noise(params) / data.weights.sum()
    model = fit(family.kernel(params), data, lam, intercept=family.intercept)
    return jax.numpy.where(model.info.converged, model.predict(X, task), np.nan)
