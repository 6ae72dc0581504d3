"""Eager calls run on rows padded to a few sizes, so that a new n rarely compiles.

The padding is copies of the last row, with weight zero. A size is used only if the problem keeps
its method there, and takes little more work than it did.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._base import devices
from .._base.padding import ladder
from .._base.programs import is_eager
from .._data.dataset import Dataset
from .._data.weights import Counts
from .._gram.build import gram_of
from .._kernels.operator import Kernel
from .._solvers import limits, policy
from .._solvers.intercept import Intercept
from .._solvers.methods.base import Method
from .._solvers.sizes import Sizes
from .arguments import Settings
from .noise import uncorrelated


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Known:
    sizes: Sizes
    features: int  # even where they outnumber the rows


@partial(jax.jit, static_argnames="correlated")
def _describe(kernel: Kernel, data: Dataset, intercept: Intercept, correlated: bool) -> _Known:
    if correlated:
        lam = jnp.eye(data.num_tasks, dtype=data.X.dtype)
        kernel, data = uncorrelated(kernel, data, lam, intercept)[:2]
    sizes = Sizes.of(gram_of(kernel, data), data._weights, intercept)
    widths = [term._width(data.X) for term in kernel.terms]
    return _Known(sizes, sum(widths) if all(widths) and data._noise is None else 0)


def sizes_of(kernel: Kernel, data: Dataset, settings: Settings) -> Sizes:
    """The problem as the policy sees it, without computing anything."""
    known = _describe.eval_shape(kernel, data._from(None), settings.intercept, settings.correlated)
    return known.sizes._replace(devices=settings.shards.count)


def padded(
    kernel: Kernel,
    data: Dataset,
    settings: Settings,
    *,
    folds: int = 0,
    repeats: int = 1,
    share: float = 0,
    choose: Callable[[Sizes], Method] | None = None,
    **use: Any,
) -> Dataset:
    """The data to run on.

    Args:
        folds: how many there are, if each is fitted in the place of the whole.
        repeats: how often the work is done, for each program that padding saves.
        share: the share that it may add to the work, in place of what saving a program is worth.
        choose: the method for a problem of some size, if it is not the one that solves it.
        use: as in `Settings.route`.
    """
    options, n = settings.options, len(data.X)
    candidates = list(ladder(n, data.X.shape[1] + data.Y.shape[1]))
    fixed = options.method == "nystrom" or settings.shards.count > 1 or data._grid is not None
    if fixed or not candidates or not is_eager(kernel, data, settings):
        return data
    choose = choose or partial(policy.method_for, options=options, device=devices.current(data))
    known = _describe.eval_shape(kernel, data, settings.intercept, settings.correlated)
    given = known.sizes._replace(**use)
    given = given._replace(uniform=given.uniform and data._task_weights is None)

    def sizes_at(rows: int, counts: Counts | None) -> Sizes:
        whole = rows * given.width
        rows -= rows // folds if folds else 0
        structure = given.structure._replace(features=known.features * (known.features < rows))
        sizes = given._replace(rows=rows, structure=structure, observed=rows * given.width)
        if not settings.loss._is_squared:
            return sizes.for_newton()
        if data.mask is None:
            return sizes
        counts = counts or Counts(whole, whole)
        missing = counts.missing if data._scales is None else whole
        return sizes._replace(missing=missing, observed=min(counts.observed, sizes.observed))

    sizes = sizes_at(n, data._counts)
    method = choose(sizes)
    spare = limits.SPARE_WORK / (repeats * max(folds, 1)) * 4 / sizes.itemsize
    spare = max(share * method.work(sizes), limits.LEAST_WORK) if share else spare
    for rows in candidates:
        if n <= known.features < rows:  # padding determines no feature that the rows do not
            continue
        counts, observed = None, True
        if data._counts is not None:
            counts, observed = method.padded_counts(data._counts, rows * given.width)
        larger = sizes_at(rows, counts)
        with contextlib.suppress(ValueError):  # the policy may refuse that size
            other = choose(larger)
            if other.name == method.name and other.work(larger) <= method.work(sizes) + spare:
                return data._padded(rows, observed)._replace(_counts=counts)
    return data
