"""Cross-validation splits, as pairs of data sets of one shape."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._base import checks
from .._base.devices import require_room
from .._base.pytree import Node, static
from .dataset import Dataset
from .weights import Counts


class Splits(Node):
    def stacked(self, data: Dataset) -> "Splits":
        """The splits as arrays, whose leading axis runs over them."""
        return self

    def apply(self, data: Dataset) -> tuple[Dataset, Dataset]:
        """The training and test data of one split."""
        raise NotImplementedError


class RowSplits(Splits):
    """Row indices, padded to one length. `copies` is zero on the padding."""

    train: Int[Array, "*f a"]
    train_copies: Float[Array, "*f a"]
    test: Int[Array, "*f b"]
    test_copies: Float[Array, "*f b"]

    def apply(self, data: Dataset) -> tuple[Dataset, Dataset]:
        dtype = data.X.dtype
        return (
            data._rows(self.train, self.train_copies.astype(dtype)),
            data._rows(self.test, self.test_copies.astype(dtype)),
        )


class EntrySplits(Splits):
    train: Bool[Array, "*f n m"]
    test: Bool[Array, "*f n m"]
    counts: Counts | None

    def apply(self, data: Dataset) -> tuple[Dataset, Dataset]:
        def masked(mask: Array, counts: Counts | None) -> Dataset:
            mask = data._layout.gather(mask)
            mask = mask if data.mask is None else mask & data.mask
            return data._replace(mask=mask, Y=jnp.where(mask, data.Y, 0), _counts=counts)

        return masked(self.train, self.counts), masked(self.test, None)


class Folds(Splits):
    count: int = static()

    def stacked(self, data: Dataset) -> RowSplits:
        """Deal the shuffled rows out, task by task. Rows of zero weight move no other row."""
        n, k = len(data.X), self.count
        real = lax.optimization_barrier(data.weights > 0)  # or XLA would sort constants, slowly
        draws = jnp.asarray(np.random.default_rng(0).random(n, np.float32))
        task = jnp.zeros(n, jnp.int32) if data.task is None else data.task
        order = jnp.lexsort((draws[jnp.cumsum(real) - 1], task, ~real))
        places = np.arange(n)
        dealt = _stack([(places[places % k != f], places[f::k]) for f in range(k)])
        return dealt._replace(train=order[dealt.train], test=order[dealt.test])


def _stack(pairs: list[tuple[np.ndarray, np.ndarray]]) -> RowSplits:
    def padded(indices: Iterable[np.ndarray]) -> tuple[Any, Any]:
        distinct = [np.unique(index, return_counts=True) for index in indices]
        width = max(len(rows) for rows, _ in distinct)
        rows = [np.pad(rows, (0, width - len(rows)), "edge") for rows, _ in distinct]
        copies = [np.pad(copies, (0, width - len(copies))) for _, copies in distinct]
        return np.array(rows, np.int32), np.array(copies, np.float32)

    train, test = zip(*pairs, strict=True)
    return RowSplits(*padded(train), *padded(test))


def read_splits(cv: Any, data: Dataset) -> Splits:
    n = len(data.X)
    checks.fixed(cv, "cv")
    if isinstance(cv, numbers.Integral):
        rows = checks.ask(lambda xp, w: xp.count_nonzero(w), data.weights)
        rows = n if checks.is_traced(rows) else int(rows)
        if not 2 <= int(cv) <= rows:
            raise ValueError(f"cv must be between 2 and the number of rows, {rows}; got {cv}.")
        require_room("The table of folds", (int(cv), n), np.int64, 6, "Use fewer folds.")
        return Folds(int(cv))
    if not isinstance(cv, str) and hasattr(cv, "split"):
        cv = cv.split(np.empty((n, 0)))
    pairs = [] if isinstance(cv, str) or not isinstance(cv, Iterable) else list(cv)
    if not pairs and isinstance(cv, Iterator):
        raise ValueError(
            "cv is a generator that gave no splits: it is exhausted after one use. Pass "
            "list(splitter.split(X)), or the splitter itself."
        )
    if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
        raise ValueError(
            "cv must be a number of folds, a list of (train, test) pairs, a scikit-learn "
            f'splitter, or in sweep "loo"; got {cv!r:.80}.'
        )
    checks.fixed(pairs, "cv")
    parts = [(_read_part(train, data), _read_part(test, data)) for train, test in pairs]
    if len({part.ndim for pair in parts for part in pair}) > 1:
        raise ValueError("cv mixes rows with (n, m) masks of entries: use one kind.")
    by_rows = parts[0][0].ndim == 1
    if any(np.isin(a, b).any() if by_rows else (a & b).any() for a, b in parts):
        checks.warn("A split in cv tests on its own training data, so its error is optimistic.")
    if by_rows:
        return _stack(parts)
    train, test = (np.stack(masks) for masks in zip(*parts, strict=True))
    return EntrySplits(train, test, _counts(train, data))  # type: ignore[arg-type]


def _read_part(part: Any, data: Dataset) -> np.ndarray:
    """Row indices, or a mask of entries."""
    part, (n, m) = np.asarray(part), (len(data.X), data.num_tasks)
    if part.dtype == bool and part.shape == (n,):
        part = np.flatnonzero(part)
    if part.size == 0 or (part.dtype == bool and not part.any()):
        raise ValueError("A split in cv has an empty training or test set.")
    if part.dtype == bool and part.shape == (n, m):
        return part
    if part.ndim != 1 or part.dtype.kind not in "iu":
        raise ValueError(
            f"A split in cv must hold row indices, or a boolean mask of shape ({n},) or "
            f"({n}, {m}); got {part.dtype} of shape {part.shape}."
        )
    if part.min() < 0 or part.max() >= n:
        raise ValueError(f"A split in cv holds a row index outside 0..{n - 1}.")
    return part


def _counts(train: np.ndarray, data: Dataset) -> Counts | None:
    if data.task is not None:
        return None
    if not checks.is_traced(data.mask):
        return Counts.of(train if data.mask is None else train & np.asarray(data.mask)[None])
    own, given = Counts.of(train), data._counts or Counts(train[0].size, train[0].size)
    return Counts(own.missing + given.missing, min(own.observed, given.observed))
