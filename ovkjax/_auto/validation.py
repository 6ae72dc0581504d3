"""Which entries are held out to judge a kernel, and their values by fits without them."""

from typing import Any, NamedTuple

import numpy as np

from .._base.programs import tiny
from .._data.dataset import Dataset
from .._kernels.operator import Kernel
from .._ridge.arguments import Settings, read_settings
from .._ridge.criterion import pose_exactly
from .._ridge.padding import padded
from .._solvers.limits import FEW_INPUTS
from .._tuning.subsets import spread_rows
from .._validation.loo import leave_one_out
from .members import fitted
from .rows import Pairs, Rows, evaluate

# Kernels are compared on a sample of this many rows, or entries if there are gaps. Up to half as
# many more are all taken.
_SAMPLE = 1024
# Up to this many gaps, and this product of gaps and entries, Y costs little more than a full one.
_FEW_GAPS, _GAP_WORK = 640, 2e7
# Below this many rows, validation is noise.
_FEWEST = 12
# Moved gaps are judged on if they hide this many entries, and at most this share of any task's.
_HIDDEN, _SHARE = 20, 0.5
_FOLDS = 3


class Trials(NamedTuple):
    """Masks of the sample's entries to fit and to judge on, or None to leave out each row."""

    sample: Rows
    places: np.ndarray  # of its rows among all
    masks: list[tuple[np.ndarray, np.ndarray]] | None
    description: str

    @classmethod
    def of(cls, rows: Rows, splits: Pairs | None) -> "Trials":
        index = _sampled(rows)
        sample = rows.take(index)
        if splits is not None:
            masks = [
                [np.isin(index, part)[:, None] & sample.observed for part in p] for p in splits
            ]
            return cls(
                sample, index, [(a, b) for a, b in masks if a.any() and b.any()], "the given splits"
            )
        if rows.size < _FEWEST:
            return cls(sample, index, [], "nothing")
        if rows.observed.all():
            return cls(sample, index, None, "rows left out one at a time")
        # Gaps are moved along the rows, which are sorted by X, so that a long one stays long.
        shifts = [rows.size * k // (_FOLDS + 1) for k in range(1, _FOLDS + 1)]
        moved = [np.roll(~rows.observed, shift, 0)[index] & sample.observed for shift in shifts]
        most = _SHARE * sample.observed.sum(0)
        hidden = [mask for mask in moved if mask.sum() >= _HIDDEN and (mask.sum(0) <= most).all()]
        description = "held-out entries" + " in the pattern of the gaps" * bool(hidden)
        if not hidden:
            draws = np.where(sample.observed, np.random.default_rng(0).random(sample.Y.shape), 2)
            turns = draws.argsort(0).argsort(0)
            dealt = sample.observed & (turns < max(_SAMPLE // sample.num_tasks, _FOLDS))
            dealt |= sample.observed & (2 * sample.observed.sum() <= 3 * _SAMPLE)
            hidden = [dealt & (turns % _FOLDS == fold) for fold in range(_FOLDS)]
        return cls(sample, index, [(sample.observed & ~mask, mask) for mask in hidden], description)

    @property
    def judged(self) -> Rows:
        """The rows that `values` are for, with only their held-out targets."""
        if self.masks is None:
            return self.sample
        parts = [self.sample.only(test).take(test.any(1)) for _, test in self.masks]
        return parts[0].joined(*parts[1:])

    def values(
        self,
        rows: Rows,
        kernel: Kernel,
        noise: np.ndarray,
        intercept: Any,
        columns: Any = slice(None),
    ) -> np.ndarray:
        """`rows` is these columns of the sample, in the kernel's units. A failed solve is NaN."""
        if self.masks is None:
            if rows.num_tasks == 1:  # as entries it takes a Cholesky factor, not eigenvectors
                rows = rows._replace(task=np.zeros(rows.size, int))
            data = rows.dataset()
            settings = read_settings(kernel, data, None, intercept, "squared", None)
            data = padded(kernel, data, settings, purpose="inverse")
            residuals, weights, info = _left_out(kernel, data, noise, settings)
            values = np.where(weights > 0, np.asarray(data.Y) - np.asarray(residuals), 0)
            return values[: rows.size] * (1 if info.converged else np.nan)
        found = []
        for train, test in self.masks:
            train = train[:, columns]
            by_rows = (train == rows.observed)[train.any(1)].all()  # such fits share a program
            part = (
                rows._replace(weights=rows.weights * train.any(1)) if by_rows else rows.only(train)
            )
            model = fitted(kernel, part, noise, intercept)
            held = rows.take(test.any(1))
            found.append(
                evaluate(model, held.X, held.task) * (1 if model.info.converged else np.nan)
            )
        return np.vstack(found)


@tiny
def _left_out(kernel: Kernel, data: Dataset, shift: Any, settings: Settings) -> Any:
    return leave_one_out(pose_exactly(kernel, data, shift, settings), data.Y, shift)


def _sampled(rows: Rows) -> np.ndarray:
    gaps, costs = np.sum(~rows.observed), rows.observed.sum(1)
    if gaps <= _FEW_GAPS and gaps * rows.Y.size <= _GAP_WORK and 4 * gaps <= rows.Y.size:
        costs = np.ones(rows.size)
    if 2 * costs.sum() <= 3 * _SAMPLE:
        return np.arange(rows.size)
    order = np.random.default_rng(0).permutation(rows.size)
    if rows.X.shape[1] <= FEW_INPUTS:  # a uniform sample would have no near neighbours
        order = np.asarray(spread_rows(rows.dataset()))
    return np.sort(order[: max(np.searchsorted(np.cumsum(costs[order]), _SAMPLE, "right"), 2)])
