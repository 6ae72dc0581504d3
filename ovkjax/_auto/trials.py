"""The rows on which `OVKRidgeCV` tunes a candidate, and those on which it judges it."""

from typing import NamedTuple

import numpy as np

from .rows import Rows

Pairs = list[tuple[np.ndarray, np.ndarray]]

# Tuning costs the cube of the rows if Y is complete, and otherwise of the observed entries.
# Candidates take a smaller sample, and the winner a few.
_SAMPLE, _SEARCHED, _SAMPLES = 768, 512, 4
# Fewer held-out rows than this are too few to judge on, and more than that add little.
_ENOUGH, _PLENTY = 256, 4096
# The most rows for leave-one-out, and for a candidate's fit.
_LEFT_OUT, _FITTED = 1280, 2048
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
    """A fit to `train` predicts `test`, or if that is None, each row from the others."""

    train: Rows
    test: Rows | None


class Plan(NamedTuple):
    """Candidates are tuned on `sample`, and the winner on all of `parts`, as if they were
    independent. `description` says what the trials hold out."""

    sample: Rows
    parts: list[Rows]
    trials: list[Trial]
    description: str


def plan(rows: Rows, splits: Pairs | None) -> Plan:
    mixed = shuffled(rows)
    if splits is not None:
        pairs = [(shuffled(rows.take(a)), shuffled(rows.take(b))) for a, b in splits]
        trials = [Trial(_sample(a, _FITTED), b.take(slice(_PLENTY))) for a, b in pairs]
        return _planned(mixed, trials, "the given splits")
    if rows.size < _FEWEST:
        return _planned(mixed, [], "nothing")
    if not rows.observed.all():
        if trials := _by_gaps(rows):
            return _planned(mixed, trials, "held-out entries in the pattern of the gaps")
        return _planned(mixed, _by_entries(mixed), "held-out entries")
    if rows.size <= _LEFT_OUT:
        return _planned(mixed, [Trial(mixed, None)], "rows left out one at a time")
    count = min(_FITTED, max(_SAMPLE, rows.size // 2))
    train, rest = mixed.take(slice(count)), mixed.take(slice(count, count + _PLENTY))
    if rows.task is not None:
        known = rest.spread(train.total(np.ones(1)))[:, 0] > 0
        rest = rest.take(known) if known.sum() >= _ENOUGH else rest
    return _planned(mixed, [Trial(train, rest)], "held-out rows")


def _planned(rows: Rows, trials: list[Trial], description: str) -> Plan:
    if not rows.observed.all():
        sample = _sample(rows, _SAMPLE)
        return Plan(sample, [sample], trials, description)
    if rows.size <= _SAMPLE + _ENOUGH:
        sample = (
            rows if rows.size <= _SEARCHED or rows.task is not None else _sample(rows, _SEARCHED)
        )
        return Plan(sample, [rows], trials, description)
    starts = range(0, rows.size - _ENOUGH, _SAMPLE)[:_SAMPLES]
    parts = [rows.take(slice(start, start + _SAMPLE)) for start in starts]
    return Plan(parts[0], parts, trials, description)


def _dealt(rows: Rows, count: int) -> np.ndarray:
    order = np.arange(rows.size) if rows.task is None else np.argsort(rows.task, kind="stable")
    return np.argsort(order) % count


def row_folds(rows: Rows, count: int) -> np.ndarray:
    """A random fold for each row, with each task spread evenly."""
    order = np.random.default_rng(0).permutation(rows.size)
    return _dealt(rows.take(order), count)[np.argsort(order)]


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


def _sample(rows: Rows, most: int) -> Rows:
    """At most so many complete rows, or those with gaps that are affordable, if they are more."""
    complete, affordable = rows.observed.all(1), _affordable(rows.observed)
    if complete.all() or min(complete.sum(), most) > affordable:
        return rows.take(np.flatnonzero(complete)[:most])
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


def _by_gaps(rows: Rows) -> list[Trial]:
    order, trials = np.random.default_rng(0).permutation(rows.size), []
    for mask in moved_gaps(rows):
        first = order[: _affordable((rows.observed & ~mask)[order])]
        train, test = rows.only(~mask).take(first), rows.only(mask).take(first)
        if test.observed.sum() >= _HIDDEN:
            trials.append(Trial(train, test.take(test.useful)))
    return trials


def _by_entries(rows: Rows) -> list[Trial]:
    """Hold out single entries, whose rows keep their other outputs as real gaps do."""
    if rows.observed.sum() <= _SAMPLE + _ENOUGH:
        folds = entry_folds(rows, _FOLDS)
        return [Trial(rows.only(folds != f), rows.only(folds == f)) for f in range(_FOLDS)]
    judged = min(rows.size // _FOLDS, _ENOUGH)
    hidden = np.zeros_like(rows.observed)
    hidden[:judged] = entry_folds(rows.take(slice(judged)), _FOLDS) == 0
    train = rows.only(~hidden).take(slice(_SAMPLE + _ENOUGH))
    return [Trial(train, rows.only(hidden).take(slice(judged)))]
