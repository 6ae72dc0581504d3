"""Run each side of a workload in a process of its own, and make a row of each result."""

import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from worker import SKIPPED

Row = dict[str, Any]
FIGURES = ("first", "steady", "memory", "scratch")
BAD = ("failed", "timed out")


class NoResult(Exception):
    """Its arguments are a status and the reason."""


def find_device(timeout: float | None = None) -> tuple[str, str]:
    """The platform and name of JAX's default device. A child asks, so that we hold none of it."""
    probe = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    answer = subprocess.check_output([sys.executable, "-c", probe], text=True, timeout=timeout)
    platform, kind = answer.strip().split(" ", 1)
    return platform, kind


@dataclass(frozen=True)
class Bench:
    """`table` names a dictionary of workloads, as "module:NAME", for the workers to import."""

    table: str
    device: str
    steady_seconds: float = 3.0

    def measure(self, name: str, label: str, seconds: float) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            worker, out = Path(__file__).with_name("worker.py"), f"{folder}/out.npz"
            arguments = worker, self.table, name, label, self.device, str(self.steady_seconds), out
            try:
                done = subprocess.run(
                    [sys.executable, *arguments], stderr=subprocess.PIPE, text=True, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                raise NoResult("timed out", f"no result in {max(seconds, 0):.0f} s") from None
            if done.returncode == SKIPPED:
                raise NoResult("skipped", done.stderr.strip().splitlines()[-1])
            if done.returncode:
                raise NoResult("failed", f"exit status {done.returncode}\n{done.stderr[-4000:]}")
            sys.stderr.write(done.stderr)
            return dict(np.load(out))

    def compare(self, name: str, deadline: float = np.inf) -> Iterator[Row]:
        """A ratio is the peer's time over ours. The deadline is on `time.monotonic`."""
        workload, ours = pkgutil.resolve_name(self.table)[name], None
        for label in workload.runners:
            row = {"workload": name, "runner": label, "status": "ok", "remark": ""}
            try:
                result = self.measure(name, label, min(workload.limit, deadline - time.monotonic()))
            except NoResult as reason:
                yield row | dict(zip(("status", "remark"), reason.args, strict=True))
                continue
            row |= {key: float(result[key]) for key in FIGURES if key in result}
            if label == "ovkjax":
                ours = result
                row["remark"] = f"{ours['iterations']} iterations" if "iterations" in ours else ""
            elif ours is not None:
                for key in ("first", "steady"):
                    theirs, own = (float(r[key] / r.get("flops", 1)) for r in (result, ours))
                    row[f"{key}_ratio"] = theirs / own
                try:
                    row["remark"] = workload.check(workload.data(), ours, result)
                except AssertionError as error:
                    row |= {"status": "failed", "remark": str(error)}
            yield row
