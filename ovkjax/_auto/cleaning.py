"""Cells that cannot be taken at their word: codes for a gap, rounding noise, and gaps in X."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.checks import warn
from .rows import Rows
from .scaling import moments

# What is written for a missing value: nines, the ends of integer types, and anything beyond this.
_NINES = [10.0**digits - part for digits in range(2, 8) for part in (1, 0.1, 0.01)]
_CODES, _HUGE = [*_NINES, 32767, 32768, 65535, 2**31 - 1, 2**31], 1e20
# It is a code if it lies so many times the range of this many other cells below them, or above.
# A real price may well be 999.
_BELOW, _ABOVE, _CELLS = 3, 10, 8
# At prediction, an input this many ranges from the training rows is reported.
_FAR = 100
# A few values that differ by less than this share are one value, rounded in float32 or float64.
_ROUNDING, _FINE, _FEW = 1e-5, 1e-12, 32
# Gaps are filled from a normal law of this rank, fitted to at most these rows in so many passes.
_RANK, _ROWS, _PASSES = 64, 2048, 4
# The share of an input's variance that the others are never trusted to explain.
_UNEXPLAINED = 0.05
# That a cell is empty becomes an input if a target depends on it by this many standard errors.
_TELLING = 4


def _codes(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Which values stand for a missing one, if the real ones lie between these."""
    like = np.isin(
        abs(values).clip(max=_HUGE).astype(np.float32), np.array([*_CODES, _HUGE], np.float32)
    )
    span = np.where(high > low, high - low, np.inf)
    return like & ((values < low - _BELOW * span) | (values > high + _ABOVE * span))


def _report(name: str, code: float) -> None:
    warn(
        f"{name} holds {code:g}, far from its other values, which looks like a code and is read as "
        "missing. Write NaN for it; or if it is real, pass the column's logarithm or rank."
    )


def tame_range(values: np.ndarray, name: str) -> tuple[float, float]:
    """The bounds beyond which values are codes, such as -9999. It warns if any is."""
    values = values[~np.isnan(values)]
    found = np.unique(values)
    real = values[~np.isin(values, found[_codes(found, 0, 1e-9)])]
    if len(real) < _CELLS:
        return -np.inf, np.inf
    codes = found[_codes(found, real.min(), real.max())]
    below, above = codes[codes < real.min()], codes[codes > real.max()]
    for code in codes[:1]:
        _report(name, code)
    return np.nextafter(below.max(), np.inf) if below.size else -np.inf, np.nextafter(
        above.min(), -np.inf
    ) if above.size else np.inf


def _within(values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return np.where((values < low) | (values > high), np.nan, values)


def tamed_targets(rows: Rows, names: Sequence[str], tasks: Sequence[Any]) -> Rows:
    """`names` are those of Y's columns, or with `tasks` of each row's targets. A code may show
    among all of a target's values, or only among its task's."""
    Y = rows.Y.copy()
    parts = [(name, (rows.useful, t)) for t, name in enumerate(names)]
    if rows.task is not None:
        task, target = np.divmod(rows.task, len(names))
        chosen = [(name, rows.useful & (target == j)) for j, name in enumerate(names)]
        chosen += [
            (f"{name}, in the task {label},", own & (task == t))
            for name, own in chosen
            for t, label in enumerate(tasks)
        ]
        parts = [(name, (own, 0)) for name, own in chosen]
    for name, at in parts:
        Y[at] = _within(Y[at], *tame_range(Y[at], name))
    return rows._replace(Y=Y)


def report_empty(X: np.ndarray, gaps: np.ndarray, names: Sequence[str]) -> None:
    """`gaps` is the share of each column that was empty in training."""
    for j in np.flatnonzero((np.isnan(X).mean(0) > 0.5 + 2 * gaps) & (len(X) >= _CELLS)).tolist():
        warn(f"{names[j]} is mostly empty, as it was not at fit. It is guessed from the others.")


def usable_ranges(X: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each column's bounds, (2, d). They hold nothing if it is constant but for rounding."""
    ranges = []
    for column, name in zip(X.T, names, strict=True):
        found = np.unique(column[~np.isnan(column)])
        if not found.size:
            warn(f"{name} has no value, and is ignored.")
        few = 1 < len(found) <= min(_FEW, len(column) // 4) and (found % 1).any()
        share = np.ptp(found) / abs(found).max() if few else 1
        if _FINE < share < _ROUNDING:
            warn(
                f"{name} is {found[0]:g} but for rounding, and is ignored. If its last digits "
                "matter, subtract that value."
            )
        usable = found.size and share >= _ROUNDING
        ranges.append(tame_range(column, name) if usable else (np.inf, -np.inf))
    return np.transpose(ranges)


def tamed(X: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """X with NaN for codes, and zeros in the columns that are ignored."""
    return np.where(ranges[0] > ranges[1], 0, _within(X, *ranges))


class Filling(NamedTuple):
    """A gap takes its mean given the row's other cells, under a normal law.

    In standard units, the law's covariance is factor·factorᵀ + `rest`·I. The columns in `flagged`
    each add an input that says whether they were empty.
    """

    mean: np.ndarray
    scale: np.ndarray
    span: np.ndarray
    factor: np.ndarray
    rest: float
    flagged: np.ndarray

    @classmethod
    def of(cls, rows: Rows) -> "Filling":
        mean, deviation = moments(rows.X, rows.weights)
        span = np.nanmax(rows.X, 0) - np.nanmin(rows.X, 0)
        scale, d = np.where(deviation > 0, deviation, np.inf), len(mean)
        filling = cls(mean, scale, span, np.zeros((d, 0)), 1.0, _telling(rows))
        sample = rows.take(np.random.default_rng(0).permutation(rows.size)[:_ROWS])
        roots = np.sqrt(sample.weights / sample.weights.sum())[:, None]
        for _ in range(_PASSES if np.isnan(sample.X).any() else 1):
            _, values, vectors = np.linalg.svd(roots * filling._standard(sample.X), False)
            rest = np.sum(values[_RANK:] ** 2) / d + _UNEXPLAINED + d / sample.size / 10
            filling = filling._replace(factor=vectors[:_RANK].T * values[:_RANK], rest=float(rest))
        return filling

    def _standard(self, X: np.ndarray) -> np.ndarray:
        Z, gaps, W = np.nan_to_num((X - self.mean) / self.scale), np.isnan(X), self.factor
        whole = W.T @ W + self.rest * np.eye(W.shape[1])
        for i in np.flatnonzero(gaps.any(1)):
            lost = W[gaps[i]]
            Z[i, gaps[i]] = lost @ np.linalg.solve(whole - lost.T @ lost, Z[i] @ W)
        return Z

    def filled(self, X: np.ndarray) -> np.ndarray:
        if (gaps := np.isnan(X)).any():
            scale = np.where(np.isfinite(self.scale), self.scale, 0)
            X = np.where(gaps, self.mean + scale * self._standard(X), X)
        return np.c_[X, gaps[:, self.flagged]]

    def within_reach(self, X: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """New rows, with NaN for codes. Any other value that is far from the old ones warns."""
        codes = _codes(X, self.mean - self.span / 2, self.mean + self.span / 2)
        for j in np.flatnonzero(codes.any(0)).tolist():
            _report(names[j], X[codes[:, j], j][0])
        X = np.where(codes, np.nan, X)
        far = (abs(X - self.mean) > _FAR * self.span) & np.isfinite(self.scale)
        for j in np.flatnonzero(far.any(0)).tolist():
            warn(
                f"{names[j]} holds {X[far[:, j], j][0]:g}, over {_FAR} times its training range "
                "away, so those rows' predictions mean little. Write NaN for a missing value."
            )
        return X


def _telling(rows: Rows) -> np.ndarray:
    gaps = np.isnan(rows.X)
    mean, deviation = moments(rows.Y, rows.weights)
    Y = np.nan_to_num((rows.Y - mean) / np.where(deviation > 0, deviation, 1))
    centered = gaps - gaps.mean(0)
    noise = np.sqrt(np.sum(centered**2, 0))
    return np.flatnonzero(abs(centered.T @ Y).max(1) > _TELLING * noise)
