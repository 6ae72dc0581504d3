"""Several devices, and several processes. The device count is fixed when JAX starts."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).with_name("sharded.py"))


def run_together(*argument_lists):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, SCRIPT, *a], **options) for a in argument_lists]
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0, output
            assert "agreed" in output
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_four_devices():
    run_together([])


def test_what_the_caller_has_placed():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        Path(__file__).with_name("placed.py"),
    ]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout


def test_two_processes_over_loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    run_together(["0", port], ["1", port])
