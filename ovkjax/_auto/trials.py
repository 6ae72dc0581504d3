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
# Up to this many gaps, and this product of gaps and entries, Y costs little more than a full one.
_FEW_GAPS, _GAP_WORK = 640, 2e7
# Moved gaps are judged on if they hide this many entries, and at most this share of any task's.
_HIDDEN, _SHARE = 20, 0.5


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
    if rows.size < _FEWEST:
        return Plan(shuffled(rows), [], "nothing")
    if not rows.observed.all():
        return _by_gaps(rows) or _by_entries(shuffled(rows))
    rows = shuffled(rows)
    if rows.size > _SAMPLE + _ENOUGH:
        sample, rest = rows.take(slice(_SAMPLE)), rows.take(slice(_SAMPLE, _SAMPLE + _PLENTY))
        if rows.task is not None:
            known = rest.spread(sample.total(np.ones(1)))[:, 0] > 0
            rest = rest.take(known) if known.sum() >= _ENOUGH else rest
        return Plan(sample, [_trial(sample, rest)], "held-out rows")
    folds, used = _dealt(rows, _FOLDS), range(_folds_needed(rows.size))
    trials = [_trial(rows.take(folds != f), rows.take(folds == f)) for f in used]
    return Plan(rows, trials, "held-out rows")


def _dealt(rows: Rows, count: int) -> np.ndarray:
    order = np.arange(rows.size) if rows.task is None else np.argsort(rows.task, kind="stable")
    return np.argsort(order) % count


def row_folds(rows: Rows, count: int) -> np.ndarray:
    """A random fold for each row, with each task spread evenly."""
    order = np.random.default_rng(0).permutation(rows.size)
    return _dealt(rows.take(order), count)[np.argsort(order)]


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


def has_few_gaps(observed: np.ndarray) -> np.ndarray:
    """Whether that holds of the first row, of the first two, and so on."""
    entries, gaps = (
        observed.shape[1] * np.arange(1, len(observed) + 1),
        np.cumsum(np.sum(~observed, 1)),
    )
    few = (gaps <= _FEW_GAPS) & (gaps * entries <= _GAP_WORK) & (4 * gaps <= entries)
    return few & (np.arange(len(observed)) < _SAMPLE)


def _affordable(observed: np.ndarray) -> int:
    """How many of the first rows tuning can afford."""
    fits = has_few_gaps(observed) | (np.cumsum(observed.sum(1)) <= _SAMPLE + _ENOUGH)
    return int(np.max(np.flatnonzero(fits), initial=1)) + 1


def _sample(rows: Rows) -> Rows:
    complete, affordable = rows.observed.all(1), _affordable(rows.observed)
    if complete.all() or min(complete.sum(), _SAMPLE) > affordable:
        return rows.take(np.flatnonzero(complete)[:_SAMPLE])
    return rows.take(slice(affordable))


def entry_folds(rows: Rows, count: int) -> np.ndarray:
    """A fold for each observed entry, with each task spread evenly, and -1 elsewhere."""
    draws = np.where(rows.observed, np.random.default_rng(0).random(rows.Y.shape), 2)
    return np.where(rows.observed, draws.argsort(0).argsort(0) % count, -1)


def moved_gaps(rows: Rows) -> list[np.ndarray]:
    """Masks of observed entries in the pattern of the gaps, or none if they would not serve.

    The gaps are moved along the rows, which are sorted by X, so a long one stays long.
    """
    shifts = [rows.size * k // (_FOLDS + 1) for k in (2, 1, 3)]
    masks = [np.roll(~rows.observed, shift, 0) & rows.observed for shift in shifts]
    most = _SHARE * rows.observed.sum(0)
    return [mask for mask in masks if mask.sum() >= _HIDDEN and (mask.sum(0) <= most).all()]


def _by_gaps(rows: Rows) -> Plan | None:
    order, trials, hidden = np.random.default_rng(0).permutation(rows.size), [], 0
    for mask in moved_gaps(rows):
        first = order[: _affordable((rows.observed & ~mask)[order])]
        train, test = rows.only(~mask).take(first), rows.only(mask).take(first)
        if test.observed.sum() >= _HIDDEN and hidden < _ENOUGH:
            trials.append(_trial(train, test.take(test.useful)))
            hidden += test.observed.sum()
    description = "held-out entries in the pattern of the gaps"
    return Plan(_sample(rows.take(order)), trials, description) if trials else None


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
