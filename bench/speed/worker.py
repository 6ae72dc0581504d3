"""Run one side of one workload in this process, and save its times, memory and answer."""

import importlib
import sys
import time
from typing import Any

import numpy as np
from memory import host_peak
from workloads import WORKLOADS

SKIPPED = 77


def timed(call: Any) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    answer = {name: np.asarray(value) for name, value in call().items()}
    return time.perf_counter() - start, answer


def main(name: str, label: str, device: str, out: str) -> None:
    workload = WORKLOADS[name]
    module_name, function = workload.runners[label].split(".")
    try:
        module, data = importlib.import_module(module_name), workload.data()
        data.cuda = device == "gpu"
        call = getattr(module, function)(data)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        sys.exit(SKIPPED)
    first, answer = timed(call)
    host = host_peak()
    # A peer compiles nothing, so a slow first call of its own is its steady state too.
    later = [timed(call)[0]] if module_name == "ours" or first < 5 else [first]
    while workload.steady and sum(later) < 3:
        later.append(timed(call)[0])
    repeats = answer.pop("repeats", 1)
    times = {"first": first * repeats, "steady": np.median(later) * repeats}
    np.savez(out, **times, memory=module.device_peak() or host, **answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
