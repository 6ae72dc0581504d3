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
    features: int  # even where they outnumber the rows


@jax.jit
def _describe(kernel: Kernel, data: Dataset, intercept: Intercept) -> _Known:
    sizes = Sizes.of(build(kernel, data.X, data._layout), data._weights, intercept)
    widths = [term._width(data.X) for term in kernel.terms]
    return _Known(sizes, sum(widths) if all(widths) else 0)


def sizes_of(kernel: Kernel, data: Dataset, intercept: Intercept) -> Sizes:
    """The problem as the policy sees it, without computing anything."""
    return _describe.eval_shape(kernel, data, intercept).sizes


def padded(
    kernel: Kernel, data: Dataset, settings: Settings, lam: Any, folds: int = 0, **use: Any
) -> Dataset:
    """The data to run on, for a fit or for so many folds. `use` is as in `Settings.route`."""
    options, device, n = settings.options, devices.current(data), len(data.X)
    fixed = options.method == "nystrom" or settings.shards.count > 1
    if fixed or not is_eager(kernel, data, settings, lam):
        return data
    known = _describe.eval_shape(kernel, data, settings.intercept)
    sizes = known.sizes._replace(**use)
    sizes = sizes._replace(uniform=sizes.uniform and data._task_weights is None)
    if settings.loss != "squared":  # each of Newton's steps weighs every entry
        sizes = sizes._replace(solves=2, missing=float("inf"), observed=n * sizes.width)

    def described(rows: int, counts: Counts | None) -> Sizes:
        rows = rows - rows // folds if folds else rows
        features = known.features if known.features < rows else 0
        own = sizes._replace(rows=rows, structure=sizes.structure._replace(features=features))
        if data.mask is None or settings.loss != "squared":
            return own._replace(observed=own.rows * own.width)
        whole = Counts(rows * own.width, rows * own.width)
        missing, observed = vars(counts or whole).values()
        missing = missing if data._scales is None else whole.missing
        return own._replace(missing=missing, observed=min(observed, own.rows * own.width))

    def work(rows: int, counts: Counts | None) -> tuple[str, float]:
        return policy.work(described(rows, counts), options, device)

    name, needed = work(n, data._counts)
    # Only two routes depend on a mask's counts, each on one, which padding must not raise.
    filler = name != "cholesky"
    for rows in ladder(n, data.X.shape[1] + data.Y.shape[1]):
        counts, size = data._counts, rows * data.Y.shape[1]
        if counts is not None:
            kept = {
                "eigen": Counts(counts.missing, size),
                "cholesky": Counts(size, counts.observed),
            }
            counts = kept.get(name)
        if n <= known.features < rows:  # padding determines no feature that the rows do not
            continue
        if _affordable(work, rows, counts, name, needed + limits.SPARE_WORK / max(folds, 1)):
            X, task = resized((data.X, data.task), rows, "edge")
            Y, weights = resized((data.Y, data.weights), rows)
            mask = resized(data.mask, rows, constant_values=filler)
            data = data._replace(_scales=resized(data._scales, rows, "edge"), _counts=counts)
            return data._replace(X=X, Y=Y, mask=mask, task=task, weights=weights)
    return data


def _affordable(work: Callable[..., Any], rows: int, counts: Any, name: str, most: float) -> bool:
    try:
        other, needed = work(rows, counts)
    except ValueError:  # the policy refuses that size
        return False
    return other == name and needed <= most
