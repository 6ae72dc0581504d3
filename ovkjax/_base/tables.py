"""From arrays, lists and frames to NumPy's numbers.

A date becomes the seconds since 1970 began in UTC, which one without a zone is taken to be in, and
a duration becomes seconds. Whatever is masked or missing becomes NaN.
"""

import datetime
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# From an array of NumPy's dates or durations to floats.
Clock = Callable[[np.ndarray], np.ndarray]

_PLAIN = {bool, int, float, str, type(None), np.float32, np.float64, np.int64}


def seconds(times: np.ndarray) -> np.ndarray:
    """The whole seconds are split off first, so that the unit cannot change the rounding."""
    whole = times.astype(f"{times.dtype.char}8[s]")
    return whole.astype(np.int64) + (times - whole) / np.timedelta64(1, "s")


def numbers(value: Any, clock: Clock = seconds) -> np.ndarray:
    """Arrays of text or of complex numbers stay so, for the caller to refuse."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        known = numbers(value.compressed(), clock)
        filled = np.full(value.shape, np.nan, known.dtype if known.dtype.kind in "fc" else float)
        filled[~value.mask] = known
        return filled
    if columns := _columns(value):
        return np.stack([numbers(column, clock) for column in columns]).T
    if getattr(getattr(value, "dtype", None), "tz", None) is not None:
        value = np.asarray(value, value.dtype.base)  # in UTC
    array = np.asarray(value)
    # NumPy would drop the masks of a list's items, and read a number among durations as one.
    if isinstance(value, list | tuple) and (
        array.dtype.kind in "mMO" or any(map(np.ma.isMaskedArray, value))
    ):
        return np.array([numbers(item, clock) for item in value])
    if array.dtype.kind in "mM":
        return np.asarray(clock(array))
    if array.dtype != object:
        return array
    if not set(map(type, array.flat)) <= _PLAIN:
        items = (_number(item, clock) for item in array.flat)
        array = np.fromiter(items, object, array.size).reshape(array.shape)
    return array.astype(float)


def _columns(value: Any) -> list[Any]:
    """Those of a pandas or Polars frame, whose own conversion would give them all one type."""
    if hasattr(value, "iloc") and value.ndim == 2:
        plain = all(isinstance(t, np.dtype) and t.kind in "iuf" for t in set(value.dtypes))
        return [] if plain else [column for _, column in value.items()]
    return value.get_columns() if hasattr(value, "get_columns") else []


def _number(item: Any, clock: Clock) -> Any:
    if (pandas := sys.modules.get("pandas")) is not None:
        if item is pandas.NA or item is pandas.NaT:
            return np.nan
        item = item.start_time if isinstance(item, pandas.Period) else item
        item = item.to_numpy() if isinstance(item, pandas.Timestamp | pandas.Timedelta) else item
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(item, datetime.date):
        item = np.datetime64(item)
    if isinstance(item, datetime.timedelta):
        item = np.timedelta64(item)
    if isinstance(item, np.datetime64 | np.timedelta64):
        return float(clock(np.asarray(item)))
    return np.nan if item is np.ma.masked else item
