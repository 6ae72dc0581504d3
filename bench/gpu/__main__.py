"""Test and time ovkjax on a GPU, in nine minutes at most, with no install, network or data.

python bench/gpu [--rehearse] [--out DIR] [--seconds S] [STAGE ...]

Each result is printed and appended to DIR/gpu.jsonl as it arrives. Named stages share all of the
time. The exit status is 1 if anything failed, 3 if time ran out for something, and otherwise 0.
"""

import argparse
import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# The checkout's own ovkjax and the benchmark's modules, for this process and for its children.
PATHS = [str(path) for path in (HERE.parents[1], HERE, HERE.with_name("speed"))]
sys.path[:0] = PATHS

SECONDS = 525  # of 540, which leaves room to start and to stop
# A rehearsal's times mean nothing, so it compiles quickly, and no idle BLAS thread spins.
REHEARSAL = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
    "OPENBLAS_NUM_THREADS": "1",
}


def record(row: dict[str, Any], file: Path) -> None:
    with file.open("a") as lines:
        print(json.dumps(row), file=lines)
    figures = [f"{key}={value:.3g}" for key, value in row.items() if isinstance(value, float)]
    heading = "{stage}: {name}: {status}".format_map(row)
    print(heading, *figures, row.get("remark", ""), sep="  ", flush=True)


def main() -> None:
    start = time.monotonic()
    from stages import STAGES, Run, device, within

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=", ".join(STAGES))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or "bench/results")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stages: {sorted(unknown)}")

    os.environ["PYTHONPATH"] = os.pathsep.join([*PATHS, *filter(None, [os.getenv("PYTHONPATH")])])
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # test workers and torch share the card
    if options.rehearse:
        os.environ |= REHEARSAL
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are stopped too
    options.out.mkdir(parents=True, exist_ok=True)
    file, end, counts = options.out / "gpu.jsonl", start + options.seconds, Counter[str]()

    (found,) = within(device, Run(options.rehearse, end))
    record({"stage": "device"} | found, file)
    if found["status"] != "ok":
        sys.exit(1)

    waiting = {name: STAGES[name] for name in options.stages or STAGES}
    for name, (stage, share) in list(waiting.items()):
        # Time that a stage leaves over goes to those after it.
        now, shares = time.monotonic(), sum(share for _, share in waiting.values())
        for row in within(stage, Run(options.rehearse, now + (end - now) * share / shares)):
            record({"stage": name} | row, file)
            counts[row["status"]] += 1
        del waiting[name]

    status = "failed" if counts["failed"] else "timed out" if counts["timed out"] else "ok"
    remark = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    summary = {"stage": "summary", "name": found["name"], "status": status, "remark": remark}
    record(summary | {"seconds": time.monotonic() - start}, file)
    sys.exit({"ok": 0, "failed": 1, "timed out": 3}[status])


main()
