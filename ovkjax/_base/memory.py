"""The memory that this process may use: the least of the machine's, its container's and its own."""

import sys
from functools import cache
from pathlib import Path

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LEAST = 2**26


def usable() -> int:
    if sys.platform != "linux":
        return _within(-1, -1)
    import resource

    # A process may lower these at any time.
    return _within(
        *(resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    )


@cache
def _within(addresses: int, data: int) -> int:
    """Those two limits count JAX's own gigabytes of reserved addresses, so what is left of them is
    what matters. It is measured once, since another value would compile everything again."""
    import psutil

    taken, limits = psutil.Process().memory_info(), [psutil.virtual_memory().total, *_of_groups()]
    limits += [addresses - taken.vms] if addresses > 0 else []
    limits += [data - taken.data] if data > 0 else []
    return max(min(limits), _LEAST)


def _of_groups() -> list[int]:
    """The limits of this process's control group and of those above it, in either version."""
    files = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in group, *group.parents:
            files += [
                _GROUPS / folder / "memory.max",
                _GROUPS / "memory" / folder / "memory.limit_in_bytes",
            ]
    texts = (file.read_text().strip() for file in files if file.exists())
    return [int(text) for text in texts if text.isdigit()]
