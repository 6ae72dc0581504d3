"""The table and the plot."""

from pathlib import Path

import numpy as np
from compare import Row
from workloads import SCALING, WORKLOADS

# Each figure's heading and unit.
COLUMNS = {
    "first": ("First call, s", 1),
    "steady": ("Steady, s", 1),
    "memory": ("Peak, GB", 1e9),
    "scratch": ("Scratch, MB", 1e6),
    "first_ratio": ("First ratio", 1),
    "steady_ratio": ("Steady ratio", 1),
}
HEADINGS = ["Workload", "Runner", *(heading for heading, _ in COLUMNS.values()), "Check"]
HEADER = f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|"


def line(row: Row) -> str:
    figures = [f"{row[key] / unit:.3g}" if key in row else "" for key, (_, unit) in COLUMNS.items()]
    remark = row["remark"].partition("\n")[0]
    check = remark if row["status"] == "ok" else f"{row['status'].upper()}: {remark}"
    return f"| {' | '.join([row['workload'], row['runner'], *figures, check])} |"


def headline(row: Row) -> float:
    return row["steady_ratio" if WORKLOADS[row["workload"]].steady else "first_ratio"]


def plot(rows: list[Row], device: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 7), layout="constrained")
    axes = figure.subplot_mosaic(
        [["ratio", "n steady", "m steady"], ["ratio", "n memory", "m memory"]]
    )
    compared = [row for row in rows if "first_ratio" in row][::-1]
    labels = [f"{row['workload']}: {row['runner']}" for row in compared]
    ratios = np.array([headline(row) for row in compared])
    axes["ratio"].bar_label(
        axes["ratio"].barh(labels, ratios - 1, left=1), [f" {r:.3g}× " for r in ratios]
    )
    axes["ratio"].set(xscale="log", xlim=(1e-4, 1e4), xlabel="their time over ours", title=device)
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
