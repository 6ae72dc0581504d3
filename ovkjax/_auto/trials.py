"""The rows on which `OVKRidgeCV` tunes a candidate, and those on which it judges it."""

from typing import NamedTuple

import numpy as np

from .rows import Rows

Pairs = list[tuple[np.ndarray, np.ndarray]]

# Tuning costs the cube of the rows if Y is complete, and otherwise of the observed entries.
_SAMPLE = 768
# Fewer held-out rows than this are too few to judge on, and more than that add little.
_ENOUGH, _PLENTY = 256, 4096
_FOLDS = 3
# Below this many rows, validation is noise.
_FEWEST = 12
# A sample of very many tasks keeps about this many rows of each, and drops whole tasks.
_ROWS_A_TASK = 8


class Trial(NamedTuple):
    """Parameters are tuned on `tune`. Then a fit to `train` predicts `test`."""

    tune: Rows
    train: Rows
    test: Rows


class Plan(NamedTuple):
    """`sample` tunes the winner. `description` says what was held out."""

    sample: Rows
    trials: list[Trial]
    description: str


def plan(rows: Rows, splits: Pairs | None) -> Plan:
    if splits is not None:
        parts = [(shuffled(rows.take(a)), shuffled(rows.take(b))) for a, b in splits]
        trials = [_trial(_sample(a), b.take(slice(_PLENTY))) for a, b in parts]
        return Plan(_sample(shuffled(rows)), trials, "the given splits")
    rows = shuffled(rows)
    if rows.size < _FEWEST:
        return Plan(rows, [], "nothing")
    if not rows.observed.all():
        return _by_entries(rows)
    if rows.size > _SAMPLE + _ENOUGH:
        sample, rest = rows.take(slice(_SAMPLE)), rows.take(slice(_SAMPLE, _SAMPLE + _PLENTY))
        if rows.task is not None:
            known = rest.spread(sample.total(np.ones(1)))[:, 0] > 0
            rest = rest.take(known) if known.sum() >= _ENOUGH else rest
        return Plan(sample, [_trial(sample, rest)], "held-out rows")
    order = np.arange(rows.size) if rows.task is None else np.argsort(rows.task, kind="stable")
    folds = np.argsort(order) % _FOLDS
    used = range(_folds_needed(rows.size))
    trials = [_trial(rows.take(folds != f), rows.take(folds == f)) for f in used]
    return Plan(rows, trials, "held-out rows")


def _trial(train: Rows, test: Rows) -> Trial:
    return Trial(train, train, test)


def _folds_needed(size: int) -> int:
    return min(_FOLDS, -(-_ENOUGH * _FOLDS // size))


def shuffled(rows: Rows) -> Rows:
    """The rows in a fixed random order, whose start holds several rows of each task in it."""
    rng = np.random.default_rng(0)
    rows = rows.take(rng.permutation(rows.size))
    if rows.task is None:
        return rows
    tasks = rng.permutation(rows.num_tasks)
    ends = np.cumsum(np.minimum(rows.total(np.ones(1))[tasks], 2 * _ROWS_A_TASK))
    late = np.isin(rows.task, tasks[ends > 2 * _SAMPLE])
    return rows.take(np.argsort(late, kind="stable"))


def _sample(rows: Rows) -> Rows:
    """As many of the first rows as tuning can afford."""
    complete = rows.observed.all(1)
    affordable = max(int(np.sum(np.cumsum(rows.observed.sum(1)) <= _SAMPLE + _ENOUGH)), 2)
    if complete.all() or min(complete.sum(), _SAMPLE) > affordable:
        return rows.take(np.flatnonzero(complete)[:_SAMPLE])
    return rows.take(slice(affordable))


def entry_folds(rows: Rows, count: int) -> np.ndarray:
    """A fold for each observed entry, with each task spread evenly, and -1 elsewhere."""
    draws = np.where(rows.observed, np.random.default_rng(0).random(rows.Y.shape), 2)
    return np.where(rows.observed, draws.argsort(0).argsort(0) % count, -1)


def _by_entries(rows: Rows) -> Plan:
    """Hold out single entries, whose rows keep their other outputs as real gaps do."""
    entries = int(rows.observed.sum())
    if entries <= _SAMPLE + _ENOUGH:
        folds = entry_folds(rows, _FOLDS)
        used = range(_folds_needed(entries))
        trials = [_trial(rows.only(folds != f), rows.only(folds == f)) for f in used]
    else:
        judged = min(rows.size // _FOLDS, _ENOUGH)
        hidden = np.zeros_like(rows.observed)
        hidden[:judged] = entry_folds(rows.take(slice(judged)), _FOLDS) == 0
        train = rows.only(~hidden).take(slice(_SAMPLE + _ENOUGH))
        tune = _sample(rows.take(slice(judged, None)))
        trials = [Trial(tune, train, rows.only(hidden).take(slice(judged)))]
    return Plan(_sample(rows), trials, "held-out entries")
