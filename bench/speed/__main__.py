"""Time ovkjax beside its peers, each in a process of its own, and check that they agree.

python bench/speed [--ours] [--out DIR] [WORKLOAD ...]

A ratio is the peer's time over ours. Named workloads replace their own rows in DIR's table and
plot, and leave the others. PYTHONPATH picks the checkout of ovkjax that is timed.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
from compare import BAD, Bench, NoResult, Row, find_device
from report import HEADER, line, plot
from workloads import WORKLOADS


def print_ours(bench: Bench, names: list[str]) -> bool:
    """Print our side's figures and answers, an array by its norm. True if any workload failed."""
    failed = False
    for name in names:
        try:
            result = bench.measure(name, "ovkjax", WORKLOADS[name].limit)
        except NoResult as reason:
            print(name, *reason.args, sep=": ", flush=True)
            failed |= reason.args[0] in BAD
            continue
        package = result.pop("package")
        values = [
            f"|{key}|={np.linalg.norm(value.astype(float)):.7g}"
            if value.ndim
            else f"{key}={float(value):.7g}"
            for key, value in result.items()
        ]
        print(f"{name} ({package}):", *values, flush=True)
    return failed


def save(rows: list[Row], kind: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    record, names = out / "speed.json", {row["workload"] for row in rows}
    if record.exists():
        earlier = json.loads(record.read_text())
        if (earlier["device"], earlier.get("header")) == (kind, HEADER):
            rows = rows + [r for r in earlier["rows"] if r["workload"] in set(WORKLOADS) - names]
            rows.sort(key=lambda row: list(WORKLOADS).index(row["workload"]))
    record.write_text(json.dumps({"device": kind, "header": HEADER, "rows": rows}, indent=1))
    (out / "speed.md").write_text("\n".join([HEADER, *map(line, rows), ""]))
    plot(rows, kind, out / "speed.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--ours", action="store_true", help="print our answers; run no peer")
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {sorted(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device, kind = find_device()
    kind = f"{os.cpu_count()} CPU cores" if device == "cpu" else kind
    bench, names = Bench("workloads:WORKLOADS", device), options.workloads or list(WORKLOADS)
    print(kind, flush=True)
    if options.ours:
        sys.exit(print_ours(bench, names))

    print(HEADER, flush=True)
    rows = []
    for name in names:
        for row in bench.compare(name):
            rows.append(row)
            print(line(row), flush=True)
            if row["status"] == "failed":
                print(row["remark"], file=sys.stderr)
    save(rows, kind, options.out)
    sys.exit(any(row["status"] in BAD for row in rows))


main()
