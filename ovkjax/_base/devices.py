"""Memory budgets and tile sizes, which follow the device, and refusals of what cannot fit."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

GIB = 2**30


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@cache
def total_memory() -> int:
    """Bytes on one device."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    try:
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        physical = 16 * GIB
    return min([physical, *_cgroup_limits(Path("/"))])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """A container or a cluster's job is killed at its own limit, whatever the machine has."""
    try:
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().split("\n")
        ]
    except OSError:
        return
    files = {"": "memory.max", "memory": "memory.limit_in_bytes"}
    for _, controller, path in (g for g in groups if len(g) == 3 and g[1] in files):
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = root / "sys/fs/cgroup" / controller / folder / files[controller]
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                yield int(file.read_text())


def default_budget() -> int:
    """The most bytes that one stored matrix, or one batch of solves, may take."""
    return min(GIB, total_memory() // 8) if on_cpu() else total_memory() // 8


def read_memory(memory: Any) -> int | None:
    if memory is not None and not (isinstance(memory, numbers.Real) and float(memory) >= 0):
        raise ValueError(f"memory must be a number of bytes; got {memory!r}.")
    return None if memory is None else int(min(float(memory), 2**62))


def budget(memory: int | None) -> int:
    return default_budget() if memory is None else min(memory, total_memory() // 2)


def tile_size() -> int:
    """The side of a kernel tile: within the cache on a CPU, enough to fill an accelerator."""
    return 1024 if on_cpu() else 8192


def shortfall(needed: int) -> str | None:
    """Why this many bytes cannot be had, if they cannot."""
    if needed <= 0.7 * total_memory():
        return None
    return f"about {needed / GIB:,.1f} GiB, of the device's {total_memory() / GIB:,.1f}"


def factoring_shortfall(order: int, itemsize: int, eigen: bool, extra: int = 0) -> str | None:
    """The same for factoring a square matrix, beside `extra` other numbers."""
    reason = shortfall((5 * order**2 + extra) * itemsize)
    if not reason and on_cpu() and eigen and order > 32766:
        return "an eigendecomposition, which on a CPU stops at 32,766 rows"
    return reason


def require_room(
    what: str, shape: tuple[int, ...], dtype: DTypeLike, copies: int, remedy: str
) -> None:
    """Refuse arrays that cannot fit. Shapes are known while tracing, so none is allocated yet."""
    if reason := shortfall(copies * math.prod(shape) * np.dtype(dtype).itemsize):
        size = " × ".join(f"{side:,}" for side in shape)
        raise ValueError(f"{what} is {size} here. That needs {reason}. {remedy}")
