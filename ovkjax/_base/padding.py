"""A few sizes for arrays to be padded to, so that their programs can be shared."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import checks
from .sharding import put_beside, replicated

# Below the first, any size takes no time. Beyond the second, a program runs for longer than it
# compiles.
_LEAST_ROWS, _MOST_ROWS = 32, 8192
# The kernel entries that padding may add to a prediction: a twentieth of the time to compile it.
_SPARE_ENTRIES = 2**23


def ladder(n: int, width: int) -> Iterator[int]:
    """Sizes for n rows of this many numbers: one to each octave, then two, four and eight."""
    if n <= _MOST_ROWS and n * width <= checks.HOST_NUMBERS:
        top = max(1 << (n - 1).bit_length(), _LEAST_ROWS)
        for steps in (1, 2, 4, 8):
            yield max(n + -n % (top // (2 * steps)), _LEAST_ROWS)


def rounded(n: int, width: int, cost: int) -> int:
    """The first size that adds little work, if each row costs as much as so many kernel entries."""
    return next((size for size in ladder(n, width) if (size - n) * cost <= _SPARE_ENTRIES), n)


def resized(tree: Any, rows: int, mode: str = "constant", **options: Any) -> Any:
    """Arrays cut or padded to so many rows. Concrete ones go by way of the host, since a device
    would compile the operations for each new size."""

    def resize(array: Any) -> Any:
        if len(array) == rows:
            return array
        widths = [(0, max(rows - len(array), 0))] + [(0, 0)] * (array.ndim - 1)
        if checks.is_traced(array):
            return jnp.pad(replicated(array)[:rows], widths, mode, **options)
        padded = np.pad(np.asarray(array)[:rows], widths, mode, **options)  # type: ignore[call-overload]
        return put_beside(padded, array)

    return jax.tree.map(resize, tree)
