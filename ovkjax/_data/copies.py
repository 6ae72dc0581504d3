"""Rows that were recorded more than once.

To the evidence, a copy is a second measurement that agrees to the last digit, which proves that
there is no noise. Discrete targets also agree by chance, and those rows are no copies.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._base import checks
from .dataset import Dataset

# Targets are continuous if at least this share of the distinct rows have targets of their own.
_CONTINUOUS = 0.9


def without_copies(data: Dataset) -> Dataset:
    """With no weight on a row that equals an earlier one, if no two rows at the same input differ,
    or if the targets are continuous."""
    if data._grid is not None and data._grid.once:
        return data
    repeated = checks.ask(_any_repeated, data.X, data.task)
    if not checks.is_traced(repeated) and not repeated:
        return data
    copies = checks.ask(_copies, data.X, data.task, data.Y, data.mask, data.weights)
    if not checks.is_traced(copies) and not copies.any():
        return data
    return data._replace(weights=jnp.where(copies, 0, data.weights))


def _any_repeated(xp: Any, X: Any, task: Any) -> Any:
    return _repeats(xp, _words(xp, X, task), xp.ones(len(X), bool)).any()


def _copies(xp: Any, X: Any, task: Any, Y: Any, mask: Any, weights: Any) -> Any:
    live = (weights > 0) if mask is None else (weights > 0) & mask.any(1)
    inputs = _words(xp, X, task)
    same_input = _repeats(xp, inputs, live)
    targets = _words(xp, Y, mask)
    same_row = _repeats(xp, xp.hstack([inputs, targets]), live)
    distinct = xp.sum(live & ~same_row), xp.sum(live & ~_repeats(xp, targets, live))
    rows, values = (count.astype(np.float32) for count in distinct)
    return same_row & (xp.all(same_row == same_input) | (values >= _CONTINUOUS * rows))


def _words(xp: Any, numbers: Any, more: Any) -> Any:
    """The bits of each row."""
    words = xp.ravel(numbers).view(np.uint32).reshape(len(numbers), -1)
    return words if more is None else xp.column_stack([words, more.astype(np.uint32)])


def _repeats(xp: Any, words: Any, live: Any) -> Any:
    """Which live rows equal an earlier live one. A hash of each brings equal rows together."""
    factors = (
        np.random.default_rng(0).integers(2**32, size=(1, words.shape[1]), dtype=np.uint32) | 1
    )
    mixed = (words ^ (words >> 16)) * factors
    hashes = xp.sum((mixed ^ (mixed >> 15)) * factors[:, ::-1], 1, dtype=np.uint32)
    order = xp.argsort(xp.where(live, hashes | 1, 0), stable=True)
    equal = xp.all(words[order[1:]] == words[order[:-1]], 1) & live[order[1:]] & live[order[:-1]]
    repeats = xp.zeros(len(words), bool)
    if xp is not np:
        return repeats.at[order[1:]].set(equal)
    repeats[order[1:]] = equal
    return repeats
