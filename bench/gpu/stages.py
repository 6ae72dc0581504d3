"""The stages of the run. Each yields rows with a name and a status, and stops at its deadline."""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jobs
from compare import Bench, Row, find_device

GRACE = 2  # seconds past its deadline in which a stage may report what it had no time for


@dataclass(frozen=True)
class Run:
    rehearse: bool
    deadline: float  # on `time.monotonic`


Stage = Callable[[Run], Iterator[Row]]


class OutOfTime(BaseException):
    """No `Exception`, so that the code which it interrupts does not swallow it."""


def _interrupt(*_: Any) -> None:
    raise OutOfTime


def within(stage: Stage, run: Run) -> Iterator[Row]:
    """A stage's rows, then one more if it broke or ran out of time."""
    signal.signal(signal.SIGALRM, _interrupt)
    with contextlib.closing(stage(run)) as rows:
        while True:
            try:
                # The alarm is off between rows, where it would interrupt the caller.
                signal.setitimer(
                    signal.ITIMER_REAL, max(run.deadline + GRACE - time.monotonic(), 1e-3)
                )
                row = next(rows, None)
            except OutOfTime:
                yield {"name": "the rest", "status": "timed out"}
                return
            except Exception:
                row = {"name": "the rest", "status": "failed", "remark": traceback.format_exc()}
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            if row is None:
                return
            yield row


def device(run: Run) -> Iterator[Row]:
    backend, kind = find_device()
    if backend != "gpu" and not run.rehearse:
        yield {"name": kind, "status": "failed", "remark": "JAX finds no GPU. Try --rehearse."}
        return
    remark = f"JAX {version('jax')}, Python {platform.python_version()}, {os.cpu_count()} cores"
    yield {"name": kind, "status": "ok", "remark": remark, "date": time.strftime("%F %T")}


def in_child(function: str, run: Run) -> Iterator[Row]:
    """The rows that "module:function" emits in a process of its own."""
    here = Path(__file__).parent
    command = [sys.executable, here / "child.py", function, str(int(run.rehearse))]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, cwd=here.parents[1], process_group=0
        )
        try:
            yield from map(json.loads, child.stdout)
            child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its workers, which hold the card
            child.wait()
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"exit status {child.returncode}\n{log.read()[-4000:]}")


def benchmark(run: Run) -> Iterator[Row]:
    if run.rehearse:
        bench = Bench("jobs:REHEARSAL", "cpu", steady_seconds=0)
    else:
        bench = Bench("jobs:CARD", "gpu", steady_seconds=0.5)
    for name in jobs.CARD:
        for row in bench.compare(name, run.deadline):
            yield {"name": f"{row.pop('workload')}, {row.pop('runner')}"} | row


# Most important first, each with its share of the time.
STAGES: dict[str, tuple[Stage, int]] = {
    "tests": (partial(in_child, "suite:run"), 20),
    "benchmark": (benchmark, 48),
    "calls": (partial(in_child, "calls:run"), 20),
    "options": (partial(in_child, "options:run"), 14),
    "crossover": (partial(in_child, "crossover:run"), 18),
    "factors": (partial(in_child, "factors:run"), 10),
}
