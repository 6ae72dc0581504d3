"""Eager calls run on rows padded to a few sizes, so that a new n rarely compiles.

The padding is copies of the last row, with weight zero. A size is used only if the problem keeps
its route there, and takes little more work than it did.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from .._base import devices
from .._base.padding import ladder, resized
from .._base.programs import is_eager
from .._data.dataset import Dataset
from .._data.weights import Counts
from .._gram.build import build
from .._kernels.operator import Kernel
from .._solvers import limits, policy
from .._solvers.intercept import Intercept
from .._solvers.sizes import Sizes
from .arguments import Settings


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Known:
    sizes: Sizes


@jax.jit
def _describe(kernel: Kernel, data: Dataset, intercept: Intercept) -> _Known:
    return _Known(Sizes.of(build(kernel, data.X, data._layout), data._weights, intercept))


def padded(
    kernel: Kernel, data: Dataset, settings: Settings, lam: Any, folds: int = 0, **use: Any
) -> Dataset:
    """The data to run on, for a fit or for so many folds. `use` is as in `Settings.route`."""
    options, device, n = settings.options, devices.current(data), len(data.X)
    fixed = options.method == "nystrom" or settings.shards.count > 1
    if fixed or not is_eager(kernel, data, settings, lam):
        return data
    sizes = _describe.eval_shape(kernel, data, settings.intercept).sizes._replace(**use)
    if settings.loss != "squared":  # each of Newton's steps weighs every entry
        sizes = sizes._replace(solves=2, missing=float("inf"), observed=n * sizes.width)

    def described(rows: int, counts: Counts | None) -> Sizes:
        own = sizes._replace(rows=rows - rows // folds if folds else rows)
        if data.mask is None or settings.loss != "squared":
            return own._replace(observed=own.rows * own.width)
        whole = Counts(rows * own.width, rows * own.width)
        missing, observed = vars(counts or whole).values()
        return own._replace(missing=missing, observed=min(observed, own.rows * own.width))

    def work(rows: int, counts: Counts | None) -> tuple[str, float]:
        return policy.work(described(rows, counts), options, device)

    name, needed = work(n, data._counts)
    # Only two routes depend on a mask's counts, each on one: the others share a program.
    observed = name != "cholesky"
    for rows in ladder(n, data.X.shape[1] + data.Y.shape[1]):
        counts, size = data._counts, rows * data.Y.shape[1]
        if counts is not None and name == "eigen":
            counts = Counts(counts.missing, size)
        elif counts is not None:
            counts = None if observed else Counts(size, counts.observed)
        if _affordable(work, rows, counts, name, needed + limits.SPARE_WORK / max(folds, 1)):
            X, task = resized((data.X, data.task), rows, "edge")
            Y, weights = resized((data.Y, data.weights), rows)
            mask = resized(data.mask, rows, constant_values=observed)
            return data._replace(X=X, Y=Y, mask=mask, task=task, weights=weights, _counts=counts)
    return data


def _affordable(work: Callable[..., Any], rows: int, counts: Any, name: str, most: float) -> bool:
    try:
        other, needed = work(rows, counts)
    except ValueError:  # the policy refuses that size
        return False
    return other == name and needed <= most
