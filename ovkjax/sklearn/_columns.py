"""Columns of any kind as numbers: text that spells numbers or dates, and categories.

A column's `levels` are None if it holds numbers, dates or durations, and else its categories, of
which a column that is ignored has none.
"""

import datetime
import numbers
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import tables
from .._base.checks import warn

Levels = list[list[str] | None]

# In a column of numbers or dates, these stand for a missing one. Among categories only "" does.
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "missing", "?", "-", "."}
# A column holds numbers if this share of its cells does.
_MOSTLY = 0.8
# It is text or an identifier if this share of its cells is like no other, given so many cells.
_UNIQUE, _CELLS = 0.5, 8
_MOST_LEVELS = 200
# A duration as pandas, Python or a spreadsheet writes one, and the seconds in each of its parts.
# "2:40" is none, since it may count hours or minutes.
_DURATION = re.compile(r"(?:(-?\d+) days?,? ?\+?)?(?:(\d+):(\d\d):(\d\d(?:\.\d+)?))?")
_SECONDS = 86_400, 3600, 60, 1


def split(X: Any) -> list[Any]:
    if hasattr(X, "get_columns"):
        return X.get_columns()
    return [column for _, column in X.items()] if hasattr(X, "iloc") else list(X.T)


def is_plain(X: Any) -> bool:
    """Whether it is numbers by its type."""
    if hasattr(X, "columns"):
        return all(map(is_plain, split(X)))
    return not _is_category(X) and np.asarray(X[:1]).dtype.kind not in "OUST"


def _is_category(column: Any) -> bool:
    return str(column.dtype).lower().startswith(("categor", "enum"))


def _cells(column: Any) -> list[Any]:
    """With None where one is missing."""
    cells = column.to_list() if hasattr(column, "to_list") else column.tolist()
    gaps = column.isna() if hasattr(column, "isna") else [False] * len(cells)
    cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
    return [None if gap else cell for cell, gap in zip(cells, gaps, strict=True)]


def word_of(cell: Any) -> str:
    """Letter case, spaces around, and a number's type make no other category."""
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        return "" if cell != cell else repr(float(cell)).removesuffix(".0")
    word = "" if cell is None else " ".join(str(cell).split()).casefold()
    return "" if word in ("<na>", "nat") else word


def _number(cell: Any) -> float | None:
    """NaN for a missing one, and None if it is no number, truth value, date or duration."""
    try:
        if not isinstance(cell, str):
            return float(tables.numbers(np.fromiter([cell], object))[0])
        if (word := word_of(cell)) in _BLANKS | {"true", "false"}:
            return {"true": 1.0, "false": 0.0}.get(word, np.nan)
        if word[4:5] == word[7:8] == "-":
            return _number(datetime.datetime.fromisoformat(word.upper()))
        if parts := _DURATION.fullmatch(word):
            return float(np.dot([*map(float, parts.groups("0"))], _SECONDS))
        return float(word)
    except (TypeError, ValueError):
        return None


def holds_times(column: Any) -> bool | None:
    """Whether its first value is a date or a duration, and no plain number. None if it has none."""
    if is_plain(column) and np.asarray(column[:1]).dtype.kind not in "mM":
        return None if np.isnan(tables.numbers(column)).all() else False
    if is_plain(column):
        return True
    for cell in _cells(column):
        if (value := _number(cell)) is not None and value == value:
            if isinstance(cell, str):
                return bool(re.search(r"\d-\d\d-|:|day", word_of(cell)))
            return isinstance(cell, np.timedelta64) or not isinstance(
                cell, numbers.Number | np.bool
            )
    return None


def targets(column: Any, name: str) -> np.ndarray:
    """As `_numbers`, but a word that stands for no gap is an error."""
    values = [_number(cell) for cell in _cells(column)]
    if None in values:
        raise ValueError(
            f"{name} must hold numbers, with NaN where one is missing, but it holds "
            f"{_cells(column)[values.index(None)]!r}."
        )
    return np.array(values, float)


def levels_of(column: Any, name: str) -> list[str] | None:
    if is_plain(column):
        return None
    cells = _cells(column)
    if not _is_category(column):
        read = [value for value in map(_number, cells) if value == value]
        if read.count(None) <= (1 - _MOSTLY) * len(read):
            return None
    counts = Counter(map(word_of, cells))
    once = [word for word, count in counts.items() if word and count == 1]
    if len(once) > _UNIQUE * max(len(cells) - counts[""], _CELLS):
        warn(
            f"{name} is ignored: most of its values, such as {once[0][:40]!r}, occur once, as in "
            "free text or an identifier. Drop it, or turn it into numbers or dates. Text is read "
            "only if it is written as 1234.5, 2024-01-31 or 2:40:00."
        )
        return []
    common = sorted(counts, key=lambda word: (-counts[word], word))[:_MOST_LEVELS]
    return sorted(common)


def encoded(
    columns: Sequence[Any], levels: Levels, names: Sequence[str], growing: bool
) -> np.ndarray:
    """Each column, as zeros if it has levels, and then an indicator for each level.

    The indicators of an unknown category are NaN, as a missing number is. That warns if all seem
    recoded, or if the rows are `growing` the training rows, whose targets would then be misread.
    """
    own, indicators = [], []
    for column, known, name in zip(columns, levels, names, strict=True):
        own.append(_numbers(column, name) if known is None else np.zeros(len(column)))
        if known:
            words = np.array([*map(word_of, _cells(column))])
            found = words[:, None] == np.array(known)[None]
            new = words[~found.any(1) & (words != "")].tolist()
            recoded = _CELLS <= len(new) == len(words) and len(set(new)) > 1
            if len(known) < _MOST_LEVELS and new and (growing or recoded):
                warn(
                    f"{name} has {len(new)} values that fit did not see, such as {new[0]!r}, and "
                    "they are read as missing. Write them as they were then, or fit again."
                )
            indicators.append(np.where(found.any(1, keepdims=True), found, np.nan))
    return np.hstack([np.stack(own, 1), *indicators])


def _numbers(column: Any, name: str) -> np.ndarray:
    if is_plain(column):
        return tables.numbers(column)
    values = [_number(cell) for cell in _cells(column)]
    if None in values:
        warn(
            f"{name} holds numbers or dates, but {values.count(None)} of its values are neither, "
            f"such as {_cells(column)[values.index(None)]!r}. They are read as missing."
        )
    return np.array(values, float)
