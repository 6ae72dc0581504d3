"""Columns of any kind as numbers: text that spells numbers or dates, and categories.

A column's `levels` are None if it holds numbers, dates or durations, and else its categories, of
which a column that is ignored has none.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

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
# Numbers, dates and times of day in spellings that can be read in more than one way.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MISSPELT = "|".join(
    [
        r"[-+−(]?[$€£]? ?[-+−]?\d[\d.,' ]* ?[%$€£]?\)?",
        r"(?:\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?[-/]\d{4}|\d{4}[-/]\d\d?)(?:[ t,].*)?",
        rf"(?:\w+,? )?(?:\d+\w*[-/. ]+)?{_MONTH}[-/ ]*\d+\w*(?:[ ,].*)?",
        r"\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?",
    ]
)
_SPELLINGS = "Text is read only if it is written as 1234.5, 2024-01-31 or 2:40:00."


def as_pandas(table: Any) -> Any:
    """Another library's frame or series as pandas'. Anything else is returned as it is."""
    if not isinstance(table, pd.DataFrame | pd.Series):
        other = nw.from_native(table, eager_only=True, allow_series=True, pass_through=True)
        if isinstance(other, nw.DataFrame):
            return pd.DataFrame({name: _series(other[name]) for name in other.columns})
        return _series(other) if isinstance(other, nw.Series) else table
    return table


def _series(column: Any) -> pd.Series:
    if column.dtype in (nw.Categorical, nw.Enum):
        return pd.Series(column.to_list(), dtype="category")
    # NumPy would turn whole numbers with gaps into floats.
    return (
        pd.Series(column.to_list(), dtype="Int64")
        if column.dtype == nw.Int64
        else pd.Series(column.to_numpy())
    )


def split(X: Any) -> list[pd.Series]:
    return [column for _, column in pd.DataFrame(X).items()]


def is_plain(column: pd.Series) -> bool:
    """Whether it is numbers or times by its type."""
    return not _is_category(column) and column.dtype.kind not in "OUST"


def _is_category(column: pd.Series) -> bool:
    return str(column.dtype).startswith(("category", "dictionary"))


def word_of(cell: Any) -> str:
    """Letter case, spaces around, and a number's type make no other category."""
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        whole = isinstance(cell, numbers.Integral)
        return str(cell) if whole else "" if cell != cell else repr(float(cell)).removesuffix(".0")
    cell = cell.decode() if isinstance(cell, bytes) else cell
    word = "" if cell is None else " ".join(str(cell).split()).casefold()
    return "" if word in ("<na>", "nat") else word


def _words(column: pd.Series) -> pd.Series:
    return pd.Series([*map(word_of, column.astype(object))], dtype=object)


class _Read(NamedTuple):
    """`unread` has the cells that are no number, truth value, date, duration or gap."""

    values: np.ndarray
    unread: pd.Series
    has_times: bool

    @classmethod
    def of(cls, column: pd.Series) -> "_Read":
        if is_plain(column):
            return cls(tables.numbers(column), column[:0], column.dtype.kind in "mM")
        cells = column.astype(object).map(lambda cell: getattr(cell, "start_time", cell))
        words = _words(cells)
        values = pd.to_numeric(words.replace({"true": "1", "false": "0"}), errors="coerce")
        values, rest = values.astype(float), words[values.isna() & ~words.isin(_BLANKS)].str.upper()
        dated, timed = rest.str.match(r"\d{4}-\d\d-\d\d"), rest.str.contains(r":\d\d:|DAY")
        dates = pd.to_datetime(rest[dated], errors="coerce", format="ISO8601", utc=True)
        spans = pd.to_timedelta(rest[timed & ~dated].str.lower(), errors="coerce")
        for times in dates, spans:
            values[times.index] = tables.numbers(times)
        unread = rest.index[values[rest.index].isna()]
        return cls(values.to_numpy(), pd.Series(cells.to_numpy()[unread]), len(unread) < len(rest))

    @property
    def misspelt(self) -> pd.Series:
        return self.unread[_words(self.unread).str.fullmatch(_MISSPELT).astype(bool)]

    def refuse_if_misspelt(self, name: str) -> None:
        """A stray cell among those that were read is a slip, and no other spelling."""
        if len(self.misspelt) > (1 - _MOSTLY) * np.sum(~np.isnan(self.values)):
            raise ValueError(
                f"{name} looks like numbers or dates in another spelling, such as "
                f"{self.misspelt.iloc[0]!r}. {_SPELLINGS} Convert it, as by read_csv's decimal=, "
                'thousands= or dayfirst=, or mark it as categories with .astype("category").'
            )


def holds_times(column: pd.Series) -> bool | None:
    """Whether it holds dates or durations, and not plain numbers. None if it has neither."""
    read = _Read.of(column)
    return None if np.isnan(read.values).all() else read.has_times


def targets(column: pd.Series, name: str) -> np.ndarray:
    """A word that stands for no gap is an error."""
    values, unread, _ = _Read.of(column)
    if len(unread):
        raise ValueError(
            f"{name} must hold numbers, with NaN where one is missing, but it holds "
            f"{unread.iloc[0]!r}."
        )
    return values


def levels_of(column: pd.Series, name: str) -> list[str] | None:
    if not _is_category(column):
        read = _Read.of(column)
        cells = len(read.unread) + np.sum(~np.isnan(read.values))
        if len(read.unread) - len(read.misspelt) <= (1 - _MOSTLY) * cells:
            return None
    counts = _words(column).value_counts()
    once = counts.index[(counts == 1) & (counts.index != "")]
    if len(once) > _UNIQUE * max(len(column) - counts.get("", 0), _CELLS):
        warn(
            f"{name} is ignored: most of its values, such as {once[0][:40]!r}, occur once, as in "
            f"free text or an identifier. Drop it, or turn it into numbers or dates. {_SPELLINGS}"
        )
        return []
    return sorted(sorted(counts.index, key=lambda word: (-counts[word], word))[:_MOST_LEVELS])


def encoded(
    columns: Sequence[pd.Series], levels: Levels, names: Sequence[str], growing: bool
) -> np.ndarray:
    """Each column, as zeros if it has levels, and then an indicator for each level.

    The indicators of an unknown category are NaN, as a missing number is. That warns if most are
    unknown, or if the rows are `growing` the training rows, whose targets would then be misread.
    """
    own, indicators = [], []
    for column, known, name in zip(columns, levels, names, strict=True):
        own.append(_numbers(column, name) if known is None else np.zeros(len(column)))
        if known:
            words = _words(column)
            found = words.to_numpy(str)[:, None] == np.array(known)[None]
            lost = words[~found.any(1)].tolist()
            new = [word for word in lost if word]
            # Rows of one new category, such as a group that was held out, are no slip.
            mostly = _CELLS <= len(words) < 2 * len(lost) and (len(set(lost)) > 1 or not new)
            if len(known) < _MOST_LEVELS and (mostly or (growing and new)):
                warn(
                    f"{name} has {len(lost)} values that fit did not see, such as "
                    f"{(new or lost)[0]!r}, and they are read as missing. Write them as they were "
                    "then, or fit again."
                )
            indicators.append(np.where(found.any(1, keepdims=True), found, np.nan))
    return np.hstack([np.stack(own, 1), *indicators])


def _numbers(column: pd.Series, name: str) -> np.ndarray:
    read = _Read.of(column)
    read.refuse_if_misspelt(name)
    if len(read.unread):
        warn(
            f"{name} holds numbers or dates, but {len(read.unread)} of its values are neither, "
            f"such as {read.unread.iloc[0]!r}. They are read as missing."
        )
    return read.values
