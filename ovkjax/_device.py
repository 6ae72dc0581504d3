"""Memory budgets and tile sizes, which follow the device."""

import os

import jax

GIB = 2**30


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def total_memory() -> int:
    """Bytes on one device."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        return 16 * GIB


def default_budget() -> int:
    """The most bytes that one stored matrix, or one batch of solves, may take."""
    return min(GIB, total_memory() // 8) if on_cpu() else total_memory() // 8


def tile_size() -> int:
    """The side of a kernel tile: within the cache on a CPU, enough to fill an accelerator."""
    return 1024 if on_cpu() else 8192
