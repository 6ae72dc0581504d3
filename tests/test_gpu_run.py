"""The rehearsal of `python bench/gpu`, from a bare copy of the checkout."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


@pytest.fixture
def checkout(tmp_path):
    junk = shutil.ignore_patterns("__pycache__", "results")
    for folder in ("ovkjax", "bench", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=junk)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def run(checkout, *arguments):
    """The finished process, and the rows that it wrote by stage and name."""
    unset = ("OVKJAX_DATA", "PYTHON", "PYTEST", "XLA_FLAGS")
    env = {key: value for key, value in os.environ.items() if not key.startswith(unset)}
    env |= {"OUT": str(checkout / "out"), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "bench/gpu", *arguments]
    done = subprocess.run(
        command, cwd=checkout, env=env, capture_output=True, text=True, timeout=540
    )
    stages = {}
    for row in map(json.loads, (checkout / "out/gpu.jsonl").read_text().splitlines()):
        assert f"{row['stage']}: {row['name']}: {row['status']}" in done.stdout
        stages.setdefault(row["stage"], {})[row["name"]] = row
    return done, stages


def statuses(rows):
    return [row["status"] for row in rows.values()]


def test_the_rehearsal_gives_every_result(checkout):
    done, stages = run(checkout, "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(stages) == [
        "device",
        "tests",
        "benchmark",
        "calls",
        "options",
        "crossover",
        "factors",
        "summary",
    ]
    assert list(stages["device"]) == ["cpu"]
    assert set(statuses(stages["tests"])) == {"ok"}

    workloads = "small batch cg-stored cg-tiled sweep predict gradient nystrom"
    ours = {f"{name}, ovkjax" for name in workloads.split()}
    assert ours | {"cg-stored, GPyTorch"} < set(stages["benchmark"])
    for name, row in stages["benchmark"].items():
        if name.endswith("GPyTorch") and not importlib.util.find_spec("gpytorch"):
            assert row["status"] == "skipped"
        elif name in ours:
            assert row["steady"] > 0
        else:
            assert row["steady_ratio"] > 0
            assert row["remark"], "the answers were not compared"

    timed = {name: row for name, row in stages["options"].items() if "steady" in row}
    fields = {name.partition("=")[0] for name in timed}
    assert fields == {"tile", "fused_columns", "differences", "products", "symmetric"}
    assert max(row["error"] for row in timed.values()) < 1e-5
    assert [row["ratio"] > 0 for row in stages["crossover"].values()] == [True, True]


def test_a_failed_test_or_stage_is_recorded_and_the_rest_goes_on(checkout):
    with (checkout / "tests/conftest.py").open("a") as file:
        file.write("\n@pytest.fixture(autouse=True)\ndef _broken():\n    assert False\n")
    (checkout / "bench/gpu/options.py").write_text("import os\nos._exit(9)")
    (checkout / "bench/gpu/crossover.py").write_text(
        "from child import result\n"
        "def run(emit, rehearse):\n"
        "    for name in ('wrong', 'right'):\n"
        "        with result(emit, name):\n"
        "            assert name == 'right'\n"
    )
    done, stages = run(checkout, "--rehearse", "tests", "options", "crossover")
    assert done.returncode == 1
    assert set(statuses(stages["tests"])) == {"failed"}
    assert "exit status 9" in stages["options"]["the rest"]["remark"]
    assert statuses(stages["crossover"]) == ["failed", "ok"]


def test_a_stage_that_hangs_keeps_its_results_and_leaves_time_for_the_next(checkout):
    stage = "import time\ndef run(emit, rehearse):\n    emit({'name': 'first', 'status': 'ok'})\n"
    (checkout / "bench/gpu/options.py").write_text(stage + "    time.sleep(600)\n")
    (checkout / "bench/gpu/crossover.py").write_text(stage)
    done, stages = run(checkout, "--rehearse", "--seconds", "25", "options", "crossover")
    assert done.returncode == 3
    assert statuses(stages["options"]) == ["ok", "timed out"]
    assert statuses(stages["crossover"]) == ["ok"]
    assert stages["summary"]["cpu"]["seconds"] < 25


def test_without_a_card_the_full_run_is_refused(checkout):
    done, stages = run(checkout)
    assert done.returncode == 1
    assert list(stages) == ["device"]
    assert "--rehearse" in done.stdout
