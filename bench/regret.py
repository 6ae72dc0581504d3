"""Time the default solver beside each one that a user could name, once they are compiled.

python bench/regret.py [WORKLOAD ...]

The regret is the default's time over the best. A solver counts only if it converges, and its answer
must be the default's. The exit status is 1 if an answer differs.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import ovkjax as ovk

jax.config.update("jax_enable_x64", True)  # float32 data are still computed in float32

SOLVERS = {
    "default": None,
    "Direct()": ovk.Direct(),
    "CG()": ovk.CG(),
    "CG(rank=32)": ovk.CG(rank=32),
}
GRID = np.logspace(-6, -1, 24)
APART = 1e-2
SECONDS = 0.5
Job = Callable[[ovk.Kernel, ovk.Dataset, Any], tuple[Any, Any]]  # to an answer, and its status


def table(
    n: int, m: int, d: int, missing: float = 0, per_task: bool = False, dtype: Any = np.float64
) -> ovk.Dataset:
    """Noisy outputs that mix four smooth functions. More inputs make a spectrum fall slowly."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    Y = np.sin(X @ rng.normal(size=(d, 4)) / d**0.5) @ rng.normal(size=(4, m)) / 2
    X, Y = X.astype(dtype), (Y + 0.1 * rng.normal(size=Y.shape)).astype(dtype)
    if per_task:
        task = np.arange(n) % m
        return ovk.dataset(X, Y[np.arange(n), task], task=task)
    return ovk.dataset(X, Y, mask=rng.random(Y.shape) >= missing)


def kernel_for(data: ovk.Dataset, name: str, coupled: bool) -> ovk.Kernel:
    m, scale = data.num_tasks, data.X.shape[1] ** 0.5
    factor = np.random.default_rng(1).normal(size=(m, 4)) / 2
    output = ovk.OutputKernel.from_factor(factor, 0.2) if coupled else ovk.OutputKernel.identity(m)
    if name == "field":
        return ovk.CurlFree(ovk.RBF(scale))
    if name == "sum":
        return ovk.Separable(ovk.RBF(scale), output) + ovk.Separable(ovk.Linear(), output)
    inputs = {"rbf": ovk.RBF(scale), "matern": ovk.Matern(scale, nu=1.5), "linear": ovk.Linear()}
    return ovk.Separable(inputs[name], output)


def fit(kernel: ovk.Kernel, data: ovk.Dataset, solver: Any, lam: Any = 1e-4) -> tuple[Any, Any]:
    model = ovk.fit(kernel, data, lam, solver=solver)
    return model.predict(data.X[:20]), model.info.converged


def sweep(kernel: ovk.Kernel, data: ovk.Dataset, solver: Any) -> tuple[Any, Any]:
    path = ovk.sweep(kernel, data, GRID, cv=3, solver=solver, refit=False)
    return path.errors, path.info.converged


def learn(kernel: ovk.Kernel, data: ovk.Dataset, solver: Any, lam: Any = 1e-3) -> tuple[Any, Any]:
    learned = ovk.learn_output_kernel(kernel, data, lam, solver=solver, progress=False)
    return learned.objective, learned.converged


def over_lams(job: Any, lams: np.ndarray) -> Job:
    return lambda kernel, data, solver: jax.vmap(partial(job, kernel, data, solver))(lams)


FITS, LEARNS = over_lams(fit, GRID[8:]), over_lams(learn, np.logspace(-3, -1, 8))
# The job, the kernel, whether its tasks are coupled, and the arguments of `table`.
WORKLOADS: dict[str, tuple[Job, str, bool, tuple[Any, ...]]] = {
    "fit-small": (fit, "rbf", False, (300, 4, 8)),
    "fit-smooth": (fit, "rbf", False, (1800, 4, 2)),
    "fit-rough": (fit, "matern", False, (3000, 4, 20)),
    "fit-wide": (fit, "rbf", True, (1200, 100, 8)),
    "fit-float32": (fit, "rbf", True, (4000, 4, 4, 0, False, np.float32)),
    "fit-gaps": (fit, "rbf", True, (800, 4, 8, 0.5)),
    "fit-gaps-wide": (fit, "rbf", True, (400, 30, 50, 0.7)),
    "fit-gaps-apart": (fit, "matern", False, (1500, 6, 4, 0.3)),
    "fit-per-task": (fit, "rbf", True, (2500, 10, 8, 0, True)),
    "fit-linear": (fit, "linear", True, (3000, 40, 20, 0, True)),
    "fit-sum": (fit, "sum", True, (600, 3, 4)),
    "fit-field": (fit, "field", False, (900, 2, 2)),
    "lams": (FITS, "rbf", False, (1000, 4, 8)),
    "lams-gaps": (FITS, "rbf", True, (400, 4, 4, 0.5)),
    "sweep-small": (sweep, "rbf", True, (600, 4, 8)),
    "sweep-smooth": (sweep, "rbf", False, (2100, 4, 2)),
    "sweep-rough": (sweep, "matern", False, (2700, 4, 20)),
    "sweep-linear": (sweep, "linear", True, (1200, 24, 20, 0, True)),
    "learn": (learn, "rbf", False, (1400, 10, 4)),
    "learn-gaps": (learn, "rbf", False, (300, 6, 4, 0.5)),
    "learn-linear": (LEARNS, "linear", False, (960, 24, 20, 0, True)),
}


def steady(call: Callable[[], Any]) -> float:
    """The least time of as many calls as fill `SECONDS`."""
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def regret(name: str) -> tuple[float, bool]:
    job, form, coupled, sizes = WORKLOADS[name]
    data = table(*sizes)
    kernel, times, answers = kernel_for(data, form, coupled), {}, {}
    for label, solver in SOLVERS.items():
        if form == "linear" and label == "CG(rank=32)":  # features take no such preconditioner
            continue
        call = partial(jax.jit(job), kernel, data, solver)
        answer, converged = call()
        if label == "default" or converged.all():
            answers[label], times[label] = np.asarray(answer), steady(call)
    size = np.abs(answers["default"]).max()
    same = all(np.abs(a - answers["default"]).max() <= APART * size for a in answers.values())
    ratio = times["default"] / min(times.values())
    cells = [f"{1e3 * times[label]:.1f}" if label in times else "" for label in SOLVERS]
    print(
        "",
        name,
        *cells,
        f"{ratio:.1f}" + " (answers differ)" * (not same),
        "",
        sep=" | ",
        flush=True,
    )
    jax.clear_caches()
    return ratio, same


def main() -> None:
    warnings.simplefilter("error")
    print("", "Workload", *(f"{label}, ms" for label in SOLVERS), "Regret", "", sep=" | ")
    ratios, same = zip(*map(regret, sys.argv[1:] or WORKLOADS), strict=True)
    print(f"The worst regret is {max(ratios):.1f}, and the median {np.median(ratios):.1f}.")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
