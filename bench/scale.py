"""The main jobs at ten times their usual rows and outputs, under a cap on memory.

    python bench/scale.py [JOB ...]

Each job runs once in a process of its own, in float32, so its time includes compiling.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ovkjax as ovk

CAP = 6 * 2**30
LAM, LAMS = 1e-5, np.logspace(-7, -2, 32)


def problem(n: int, m: int, missing: float = 0) -> tuple[Any, Any]:
    """Outputs that mix five smooth functions of three inputs, and a kernel with their true B."""
    rng = np.random.default_rng(0)
    X, mix = rng.uniform(-2, 2, (n, 3)), rng.normal(size=(5, m)) / 5**0.5
    Y = np.sin(X @ rng.normal(size=(3, 5))) @ mix + 0.3 * rng.normal(size=(n, m))
    data = ovk.dataset(X, np.where(rng.random(Y.shape) < missing, np.nan, Y))
    return ovk.Separable(ovk.RBF(np.ones(3)), ovk.OutputKernel.from_factor(mix.T, 0.05)), data


def variances() -> Any:
    kernel, data = problem(20_000, 40)
    post = ovk.posterior(kernel, data, LAM)
    post.variance(data.X[:1000]).block_until_ready()
    return post.model


JOBS: dict[str, Callable[[], Any]] = {
    "fit": lambda: ovk.fit(*problem(20_000, 40), LAM),
    "gaps": lambda: ovk.fit(*problem(10_000, 100, 0.5), LAM),
    "sweep": lambda: ovk.sweep(*problem(20_000, 40), LAMS).model,
    "learn": lambda: ovk.learn_output_kernel(*problem(20_000, 40), LAM, progress=False).model,
    "posterior": variances,
    "tune": lambda: ovk.tune(*problem(10_000, 30), progress=True).model,
}


def work(name: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    start = time.perf_counter()
    info = JOBS[name]().info
    ending = f"{info.route}, {info.iterations} passes, converged: {info.converged}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name:10}{time.perf_counter() - start:6.0f} s{peak:6.1f} GB  {ending}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2])
    else:
        for job in sys.argv[1:] or JOBS:
            subprocess.run([sys.executable, __file__, "--work", job], check=False)
