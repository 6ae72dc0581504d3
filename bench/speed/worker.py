"""Run one side of one workload in this process, and save its times, memory and answer."""

import pkgutil
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from memory import host_peak

Call = Callable[[], dict[str, Any]]
SKIPPED = 77
# A first call of this many seconds is not repeated: compiling is a small part of it.
LONG = 75


def timed(call: Call) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    answer = call()
    for value in answer.values():
        if hasattr(value, "block_until_ready"):
            value.block_until_ready()
    return time.perf_counter() - start, answer


def median_time(call: Call, seconds: float) -> float:
    """Over as many calls as fill `seconds`, and at least one."""
    stop = time.perf_counter() + seconds
    times = [timed(call)[0]]
    while time.perf_counter() < stop:
        times.append(timed(call)[0])
    return float(np.median(times))


def main(table: str, name: str, label: str, device: str, seconds: str, out: str) -> None:
    workload = pkgutil.resolve_name(table)[name]
    runner = pkgutil.resolve_name(workload.runners[label].replace(".", ":"))
    in_jax = runner.__module__ != "peers"
    if in_jax:
        warnings.simplefilter("error")
    try:
        data = workload.data()
        data.cuda = device == "gpu"
        call = runner(data)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        sys.exit(SKIPPED)
    first, answer = timed(call)
    answer, host = {key: np.array(value) for key, value in answer.items()}, host_peak()
    # On a CPU the other peers have nothing to warm up, so a slow first call is steady already.
    warm = not in_jax and not data.cuda and first >= 5
    warm |= first >= LONG
    steady = first if warm else median_time(call, float(seconds) if workload.steady else 0)
    repeats = answer.pop("repeats", 1)
    figures = {"first": first * repeats, "steady": steady * repeats}
    figures["memory"] = sys.modules["jitted" if in_jax else "peers"].device_peak() or host
    if hasattr(call, "scratch"):
        figures["scratch"] = call.scratch()
    if "ovkjax" in sys.modules:
        figures["package"] = sys.modules["ovkjax"].__path__[0]
    np.savez(out, **figures, **answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
