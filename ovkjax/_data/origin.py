"""Inputs far from zero, such as dates, which float32 would merge.

They are held as two float32 arrays: the rounded inputs, which users see, and the rest that rounding
left. A kernel that ignores the origin gets (rounded - origin) + rest, which loses nothing.
"""

from typing import Any

import numpy as np
from jax import lax

from .._base import checks

# A column is far from zero if its median is so many median deviations away.
_FAR = 16
# Medians are taken of at most so many rows.
_SAMPLE = 1024


def _middle_and_spread(X: Any) -> tuple[Any, Any]:
    rows = checks.concrete(X[:: -(-len(X) // _SAMPLE)] if checks.is_remote(X) else X)
    xp, rows = checks.namespace(rows), rows[:: -(-len(rows) // _SAMPLE)]
    middle = xp.median(rows, 0)
    return middle, xp.median(abs(rows - middle[None]), 0)


def origin_of(X: Any, free: np.ndarray) -> Any:
    """The median of each column that is `free` and far from zero, and zero for the others."""
    middle, spread = _middle_and_spread(lax.stop_gradient(X) if checks.is_traced(X) else X)
    return checks.namespace(middle).where(free & (abs(middle) > _FAR * spread), middle, 0)


def is_narrowed(given: Any, rounded: Any) -> bool:
    return given.dtype != rounded.dtype and given.dtype.itemsize >= rounded.dtype.itemsize == 4


def needs_rest(given: Any, rounded: Any) -> bool:
    """Whether the cast of these concrete inputs lost what centring them would have kept."""
    if checks.is_traced(given) or not len(given) or not is_narrowed(given, rounded):
        return False
    middle, spread = _middle_and_spread(given)
    return bool(np.any((spread > 0) & (abs(middle) > _FAR * spread)))


def rest_of(given: Any, rounded: Any) -> Any:
    wide = given.dtype if checks.is_traced(given) else np.float64
    given, near = checks.concrete(given).astype(wide), checks.concrete(rounded).astype(wide)
    return (given - near).astype(rounded.dtype)


def centered(rounded: Any, rest: Any, origin: Any) -> Any:
    """The inputs from the origin. The subtraction is exact, since the two lie close together."""
    rounded, origin = checks.concrete(rounded), checks.concrete(origin)[..., None, :]
    moved = rounded - origin
    return moved if rest is None else moved + checks.concrete(rest) * (origin != 0)


def uncentered(moved: Any, origin: Any) -> tuple[Any, Any]:
    """The rounded inputs and their rest."""
    moved, origin = checks.concrete(moved), checks.concrete(origin)[None]
    rounded = moved + origin
    if checks.is_traced(rounded):  # or XLA might cancel a constant origin
        rounded = lax.optimization_barrier(rounded)
    return rounded, moved - (rounded - origin)
