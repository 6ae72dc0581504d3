"""Peak memory."""

import resource
from pathlib import Path


def host_peak() -> int:
    """This process's own peak, in bytes. On Linux, `getrusage` would include its parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
