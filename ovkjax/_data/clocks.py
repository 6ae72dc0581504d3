"""Readings of dates and durations other than as seconds."""

from typing import Any

import numpy as np

from .._base import checks
from .._base.tables import Clock

# Units differ by a factor of 24 at least, and those of pandas by 1,000.
_ANOTHER_UNIT = 20


def refused(times: np.ndarray) -> np.ndarray:
    raise ValueError("it holds dates or durations.")


def as_counts(trained_on: Any) -> Clock:
    """For a model of release 0.1.0, which read a time as a count of whatever unit it came in, and
    did not record that unit. Only the sizes of the training inputs can show that it has changed."""

    def counts(times: np.ndarray) -> np.ndarray:
        values = np.where(np.isnat(times), np.nan, times.astype(np.int64))
        size = np.fmax.reduce(np.abs(values), axis=None, initial=0)
        if size == 0 or checks.is_traced(trained_on):
            return values
        ratios = np.abs(np.asarray(trained_on, float)).max(0) / size
        # A duration may well be far shorter than any seen in training.
        like = (ratios > 1 / _ANOTHER_UNIT) & ((ratios < _ANOTHER_UNIT) | (times.dtype.kind == "m"))
        if not like.any():
            checks.warn(
                f"X holds {times.dtype}, far from the training inputs. This model is from release "
                "0.1.0, which read times as counts of their own unit: use the unit that it was "
                "fitted with, or fit it again."
            )
        return values

    return counts
