import os
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from unittest import mock

# Idle BLAS threads spin, and starve the other test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Or each worker would claim three quarters of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from ovkjax._base import devices

collect_ignore = ["h100"]  # `make h100` installs the compiler that those need

# The tests' time is compilation, which these flags cut to a third. XLA reads them once, and
# subprocesses never see them. XLA_FLAGS, even if empty, takes their place.
_HASTY = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_HASTY += " --xla_cpu_parallel_codegen_split_count=1"
_HASTY += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
if "XLA_FLAGS" not in os.environ:
    with mock.patch.dict(os.environ, XLA_FLAGS=_HASTY):
        jax.numpy.ones(2).block_until_ready()

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--as-gpu", action="store_true", help="trace in the forms that a GPU takes")


@pytest.fixture(scope="session", autouse=True)
def _forms(request):
    wanted = request.config.getoption("--as-gpu")
    with devices.assume(devices.gpu(devices.current().memory)) if wanted else nullcontext():
        yield


@pytest.fixture
def as_cpu():
    """For a test of the CPU's own sizes and limits."""
    with devices.assume(devices.cpu(devices.current().memory)):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Thin each `grid(k)`, whose combinations repeat each other, to one slow case in k."""
    if any("[" in argument for argument in config.args):  # cases that are named all run
        return
    seen = Counter()

    def kept(item):
        grid = item.get_closest_marker("grid")
        if not grid or not item.get_closest_marker("slow"):
            return True
        name = item.nodeid.partition("[")[0]
        seen[name] += 1
        # Each test starts at its own place, so that tests of one grid cover more of it.
        return (seen[name] + len(name)) % grid.args[0] == 0

    items[:] = filter(kept, items)


@pytest.fixture(scope="module", autouse=True)
def _forget_compilations():
    yield
    jax.clear_caches()


@pytest.fixture
def device():
    """Call it to change the device's description for the rest of the test."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(
            devices.assume(replace(devices.current(), **changes))
        )


@pytest.fixture
def compiled(tmp_path_factory):
    """From a call to the text of each program that it hands to the compiler."""

    def programs(call):
        folder = tmp_path_factory.mktemp("programs")
        jax.config.update("jax_dump_ir_to", str(folder))
        try:
            call()
        finally:
            jax.config.update("jax_dump_ir_to", "")
        return [file.read_text() for file in sorted(folder.glob("*.mlir"))]

    return programs


@pytest.fixture
def real_data():
    if not os.path.isdir(os.environ.get("OVKJAX_DATA", "")):
        pytest.skip("OVKJAX_DATA does not point at the folder of public data sets")
