"""A few sizes for arrays to be padded to, so that their programs can be shared."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from . import checks
from .sharding import replicated

# Below the first, any size takes no time. Beyond the others, a program runs for longer than it
# compiles, or the copy costs too much.
_LEAST_ROWS, _MOST_ROWS, _MOST_NUMBERS = 32, 8192, 2**20


def ladder(n: int, width: int) -> Iterator[int]:
    """Sizes for n rows of this many numbers: one to each octave, then two, four and eight."""
    if n <= _MOST_ROWS and n * width <= _MOST_NUMBERS:
        top = max(1 << (n - 1).bit_length(), _LEAST_ROWS)
        for steps in (1, 2, 4, 8):
            yield max(n + -n % (top // (2 * steps)), _LEAST_ROWS)


def resized(tree: Any, rows: int, mode: str = "constant", **options: Any) -> Any:
    """Concrete arrays, cut or padded to so many rows. On the host that compiles nothing."""

    def resize(array: Any) -> Any:
        if len(array) == rows:
            return array
        xp = checks.namespace(array)
        kept = xp.asarray(replicated(array))[:rows]
        kept = xp.pad(kept, [(0, rows - len(kept))] + [(0, 0)] * (kept.ndim - 1), mode, **options)
        return jax.device_put(kept) if xp is np else kept

    return jax.tree.map(resize, tree)
