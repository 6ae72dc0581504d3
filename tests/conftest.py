import os
from importlib.metadata import version

# Compilation dominates these tests, and their arrays are tiny.
FLAGS = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
# Idle BLAS threads spin, and starve the other test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="module", autouse=True)
def _forget_compilations():
    yield
    jax.clear_caches()


@pytest.fixture
def real_data():
    if not os.path.isdir(os.environ.get("OVKJAX_DATA", "")):
        pytest.skip("OVKJAX_DATA does not point at the folder of public data sets")
