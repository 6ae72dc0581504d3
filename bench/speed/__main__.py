"""Time ovkjax beside its peers, each in a process of its own, and check that they agree.

python bench/speed [--preset gpu] [--out DIR] [WORKLOAD ...]

Named workloads replace their own rows in DIR's table and plot, and leave the others.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from worker import SKIPPED
from workloads import SCALING, WORKLOADS

GPU_SECONDS = 450


def measure(name: str, label: str, device: str, deadline: float) -> dict[str, Any] | str:
    """The worker's results, or why there are none."""
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/out.npz"
        command = [
            sys.executable,
            str(Path(__file__).with_name("worker.py")),
            name,
            label,
            device,
            out,
        ]
        try:
            done = subprocess.run(command, timeout=min(max(deadline - time.time(), 0.01), 1e5))
        except subprocess.TimeoutExpired:
            return "skipped: out of time"
        if done.returncode:
            return "skipped: not installed" if done.returncode == SKIPPED else "FAILED"
        return dict(np.load(out))


def compare(name: str, device: str, gpu_preset: bool, deadline: float) -> list[dict[str, Any]]:
    workload, rows, ours = WORKLOADS[name], [], None
    for label in workload.runners:
        if gpu_preset and label in workload.cpu_only:
            continue
        result, row = measure(name, label, device, deadline), {"workload": name, "runner": label}
        if isinstance(result, str):
            row["remark"] = result
        else:
            row |= {key: float(result[key]) for key in ("first", "steady", "memory")}
            if label == "ovkjax":
                ours = result
                row["remark"] = f"{ours['iterations']} iterations" if "iterations" in ours else ""
            elif ours is not None:
                key = "steady" if workload.steady else "first"
                theirs, own = (float(r[key] / r.get("flops", 1)) for r in (result, ours))
                row["ratio"] = theirs / own
                try:
                    row["remark"] = workload.check(workload.data(), ours, result)
                except AssertionError as error:
                    row["remark"] = f"FAILED: {error}"
        rows.append(row)
        print(line(row), flush=True)
    return rows


def line(row: dict[str, Any]) -> str:
    row = row | ({"memory": row["memory"] / 1e9} if "memory" in row else {})
    figures = [f"{row[k]:.3g}" if k in row else "" for k in ("first", "steady", "memory", "ratio")]
    return (
        "| " + " | ".join([row["workload"], row["runner"], *figures, row.get("remark", "")]) + " |"
    )


def plot(rows: list[dict[str, Any]], device: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 5), layout="constrained")
    axes = figure.subplot_mosaic(
        [["ratio", "n steady", "m steady"], ["ratio", "n memory", "m memory"]]
    )
    compared = [row for row in rows if "ratio" in row][::-1]
    labels = [f"{row['workload']}: {row['runner']}" for row in compared]
    ratios = np.array([row["ratio"] for row in compared])
    axes["ratio"].bar_label(
        axes["ratio"].barh(labels, ratios - 1, left=1), [f" {r:.3g}× " for r in ratios]
    )
    axes["ratio"].set(xscale="log", xlim=(0.02, 5000), xlabel="their time over ours", title=device)
    axes["ratio"].axvline(1, color="black", linewidth=0.8)
    found = {row["workload"]: row for row in rows if "steady" in row}
    for axis, sizes in SCALING.items():
        sizes = [size for size in sizes if f"{axis}-{size}" in found]
        for key, unit, label in (("steady", 1, "seconds"), ("memory", 1e9, "peak GB")):
            ax = axes[f"{axis} {key}"]
            ax.plot(sizes, [found[f"{axis}-{size}"][key] / unit for size in sizes], "o-")
            ax.set_ylim(top=1.15 * ax.get_ylim()[1])
            ax.set(xlabel=axis, ylabel=label, xlim=0, ylim=0, title="one fit" * (key == "steady"))
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--preset", choices=["gpu"], help="no slow CPU peers, and under 8 minutes")
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {sorted(unknown)}")
    deadline = time.time() + (GPU_SECONDS if options.preset else np.inf)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    probe = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    device, kind = (
        subprocess.check_output([sys.executable, "-c", probe], text=True).strip().split(" ", 1)
    )
    kind = f"{os.cpu_count()} CPU cores" if device == "cpu" else kind

    header = (
        "| Workload | Runner | First call, s | Steady, s | Peak, GB | Ratio | Check |\n"
        + "|---" * 7
        + "|"
    )
    print(f"{kind}\n{header}", flush=True)
    names = options.workloads or WORKLOADS
    rows = [row for name in names for row in compare(name, device, bool(options.preset), deadline)]
    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / "speed.json"
    if record.exists() and (earlier := json.loads(record.read_text()))["device"] == kind:
        rows += [row for row in earlier["rows"] if row["workload"] not in names]
        rows.sort(key=lambda row: list(WORKLOADS).index(row["workload"]))
    record.write_text(json.dumps({"device": kind, "rows": rows}, indent=1))
    (options.out / "speed.md").write_text("\n".join([header, *map(line, rows), ""]))
    plot(rows, kind, options.out / "speed.png")
    sys.exit(any(row.get("remark", "").startswith("FAILED") for row in rows))


main()
