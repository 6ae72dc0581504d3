"""The units in which a model sees a table."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .rows import Rows
from .scaling import moments

# The inputs standardised; scaled by their ranges; that after asinh of the skewed ones; as ranks.
PLAIN, RANGES, BENT, RANKS = "plain", "ranges", "bent", "ranks"
# A column is skewed beyond this skewness, if it has at least this many values.
_SKEWED, _VALUES = 1.0, 8
# Ranks are interpolated between so many quantiles.
_KNOTS = 128
# Tasks with this many rows, whose deviations differ by this factor, are in different units.
_MEASURED, _UNLIKE = 8, 10


def warped(values: np.ndarray, warp: np.ndarray | None) -> np.ndarray:
    """asinh((values - origin)/width) as far as `reach`, and straight beyond. A width of 0 is none.

    `warp` stacks those three and the inverse's slope beyond. They broadcast against the values.
    Or it holds, for each column, knots and their images, between which it is straight.
    """
    if warp is None:
        return values
    if len(warp) == 2:
        columns = zip(values.T, *warp, strict=True)
        return values + np.transpose([np.interp(x, at, to - at) for x, at, to in columns])
    origin, width, reach, slope = warp
    z = (values - origin) / np.where(width > 0, width, 1)
    inside = np.clip(z, -np.sinh(reach), np.sinh(reach))
    return np.where(
        width > 0, np.arcsinh(inside) + (z - inside) / np.where(width > 0, slope, 1), values
    )


def unwarped(values: np.ndarray, warp: np.ndarray | None) -> np.ndarray:
    if warp is None:
        return values
    origin, width, reach, slope = warp
    inside = np.clip(values, -reach, reach)
    z = np.sinh(inside) + (values - inside) * slope
    return np.where(width > 0, origin + width * z, values)


def _skewness(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean, deviation = moments(values, weights)
    return np.average(((values - mean) / deviation) ** 3, 0, weights)


def _warp(values: np.ndarray, weights: np.ndarray, target: bool = False) -> np.ndarray:
    """The warp that makes a skewed column most nearly symmetric.

    A target goes on at its mean slope. At its last, a small overshoot would be a wild prediction.
    """
    known = ~np.isnan(values)
    column, weights = values[known, None], weights[known]
    deviation = moments(column, weights)[1]
    if not deviation or len(np.unique(column)) < _VALUES:
        return np.zeros(4)
    if abs(skew := _skewness(column, weights)[0]) < _SKEWED:
        return np.zeros(4)
    origin, widths = column.min() if skew > 0 else column.max(), deviation * 2.0 ** np.arange(-5, 2)
    bent = np.arcsinh((column - origin) / widths)
    best = np.argmin(abs(_skewness(bent, weights)))
    reach = abs(bent[:, best]).max()
    slope = np.sinh(reach) / reach if target else np.cosh(reach)
    return np.array([origin, widths[best], reach, slope])


def _ranking(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The knots that spread a column evenly over its own range. Equal values share a rank."""
    found, which = np.unique(values, return_inverse=True)
    mass = np.bincount(which, weights)
    ranks = (np.cumsum(mass) - mass / 2) / mass.sum()
    kept = np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], _KNOTS)).clip(max=len(ranks) - 1)
    return np.array([found[kept], found[0] + np.ptp(found) * ranks[kept]])


class Units(NamedTuple):
    """A column is warped, less its mean, over its scale. `ones` appends a constant input."""

    x_mean: np.ndarray
    x_scale: np.ndarray
    y_mean: np.ndarray
    y_scale: np.ndarray
    x_warp: np.ndarray | None
    y_warp: np.ndarray | None
    ones: bool

    def inputs(self, X: np.ndarray) -> np.ndarray:
        X = (warped(X, self.x_warp) - self.x_mean) / self.x_scale
        return np.c_[X, np.ones(len(X))] if self.ones else X

    def warp_of(self, task: np.ndarray | None) -> np.ndarray | None:
        return self.y_warp if self.y_warp is None or task is None else self.y_warp[:, task, None]

    def warped(self, rows: Rows) -> Rows:
        return rows._replace(Y=warped(rows.Y, self.warp_of(rows.task)))

    def standard(self, rows: Rows) -> Rows:
        Y = self.warped(rows).Y - rows.spread(self.y_mean)
        return rows._replace(X=self.inputs(rows.X), Y=Y / rows.spread(self.y_scale))

    def unscaled(self, values: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """Standard targets as warped ones."""
        index = slice(None) if task is None else task[:, None]
        return values * self.y_scale[index] + self.y_mean[index]

    def original(self, rows: Rows) -> Rows:
        """The inverse of `standard`, for any view but ranks."""
        X = rows.X[:, : len(self.x_mean)] * np.where(np.isinf(self.x_scale), 0, self.x_scale)
        Y = unwarped(self.unscaled(rows.Y, rows.task), self.warp_of(rows.task))
        return rows._replace(X=unwarped(X + self.x_mean, self.x_warp), Y=Y)


class Views:
    """The units of some rows, for each view of the inputs, and with or without asinh of targets.

    With a task column, task t's target j is the task t·targets + j. If `pooled`, tasks share their
    target's mean and scale, unless they are plainly in different units.
    """

    def __init__(self, rows: Rows, pooled: bool, targets: int) -> None:
        self.rows, self.pooled, self.targets = rows, pooled, targets
        self.width = rows.X.shape[1] + pooled
        self._made: dict[tuple[str, bool], Units] = {}

    @cached_property
    def varies(self) -> np.ndarray:
        """The tasks that a kernel must explain. A constant one has unbounded evidence."""
        varies = self._moments(self.rows)[1] > 0
        return varies if self.rows.task is None else np.full(len(varies), varies.any())

    @cached_property
    def _y_warp(self) -> np.ndarray:
        rows = self.rows
        if rows.task is None:
            return np.transpose([_warp(column, rows.weights, True) for column in rows.Y.T])
        parts = (rows.take(rows.task % self.targets == j) for j in range(self.targets))
        warps = np.transpose([_warp(part.Y[:, 0], part.weights, True) for part in parts])
        return np.tile(warps, rows.num_tasks // self.targets)

    @property
    def has_skewed_targets(self) -> bool:
        return bool(self._y_warp[1].any())

    def units(self, view: str = PLAIN, bent: bool = False) -> Units:
        if (view, bent) not in self._made:
            self._made[view, bent] = self._units(view, bent)
        return self._made[view, bent]

    def _units(self, view: str, bent: bool) -> Units:
        rows, x_warp, y_warp = self.rows, None, self._y_warp if bent else None
        if view in (BENT, RANKS):
            of_column = _ranking if view == RANKS else _warp
            x_warp = np.stack([of_column(column, rows.weights) for column in rows.X.T], 1)
        X = warped(rows.X, x_warp)
        x_mean, deviation = moments(X, rows.weights)
        # A rare value of an input is not far out on the scale of the input's range.
        sizes = deviation if view == PLAIN else np.ptp(rows.X if view == RANKS else X, axis=0)
        # Nothing is known of an input that never varied, so it has no effect when it does.
        x_scale = np.where(deviation > 0, sizes, np.inf)
        if deviation.any():
            x_scale *= np.mean((deviation / x_scale)[deviation > 0] ** 2) ** 0.5
        if y_warp is not None:
            own = y_warp if rows.task is None else y_warp[:, rows.task, None]
            rows = rows._replace(Y=warped(rows.Y, own))
        y_mean, deviation = self._moments(rows)
        y_scale = np.where(deviation > 0, deviation, 1)
        return Units(x_mean, x_scale, y_mean, y_scale, x_warp, y_warp, self.pooled)

    def _moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        if rows.task is None:
            return moments(rows.Y, rows.weights)
        mean, deviation = own_moments(rows)
        if not self.pooled:
            return mean, deviation
        measured = (rows.total(np.ones(1)) >= _MEASURED) & (deviation > 0)
        for j in range(self.targets):
            part = rows.take(rows.task % self.targets == j)
            tasks = np.arange(rows.num_tasks) % self.targets == j
            (center,), (scale,) = moments(part.Y, part.weights)
            known = deviation[tasks & measured]
            if known.size and known.max() > _UNLIKE * known.min():
                mean[tasks & np.isnan(mean)] = np.nanmedian(mean[tasks])
                deviation[tasks & ~(deviation > 0)] = np.median(known)
            else:
                mean[tasks], deviation[tasks] = center, scale
        return mean, deviation


def own_moments(rows: Rows) -> np.ndarray:
    """Each task's mean and deviation, (2, m), for rows with a task each. NaN if it has none."""
    parts = (rows.take(rows.task == t) for t in range(rows.num_tasks))
    empty = np.full((2, 1), np.nan)
    return np.hstack([moments(part.Y, part.weights) if part.size else empty for part in parts])
