"""A curl-free kernel against independent outputs on an indoor magnetic field.

    python bench/fields.py [--rules folds evidence other-runs] [--skip-large]

Part 1 trains on every 30th row of run 1 and tests on every 10th of run 5. Three rules choose
the settings, and none sees run 5:

    folds       five contiguous folds of the training rows
    evidence    that of the training rows, for an RBF
    other-runs  the error on every 30th row of runs 2-4

Part 2 fits all of runs 1-4 with the first rule's curl-free kernel and shift nλ, in a fresh
process whose peak memory is reported.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from speed.memory import host_peak

import ovkjax as ovk
from ovkjax import datasets

SCALARS: dict[str, Callable[[float], ovk.ScalarKernel]] = {
    "RBF": ovk.RBF,
    "Matern-5/2": lambda lengthscale: ovk.Matern(lengthscale, nu=2.5),
    "Matern-3/2": lambda lengthscale: ovk.Matern(lengthscale, nu=1.5),
}
LENGTHSCALES = np.geomspace(0.25, 4, 9)
LAMS = np.logspace(-6, -1, 11)

Build = Callable[[ovk.ScalarKernel], ovk.Kernel]


def rows(runs: Iterable[int], step: int) -> tuple[np.ndarray, np.ndarray]:
    table = datasets.magnetic()
    kept = np.isin(table.groups, list(runs))
    return table.X[kept][::step], table.Y[kept][::step, :2]


def rmse(predicted: Any, Y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted) - Y) ** 2)))


def independent(scalar: ovk.ScalarKernel) -> ovk.Kernel:
    return ovk.Separable(scalar, ovk.OutputKernel.identity(2))


def search(build: Build, errors_of: Callable[[ovk.Kernel], Any]) -> tuple[ovk.Kernel, float]:
    """The kernel and λ of least error, where `errors_of(kernel)` has one for each of LAMS."""
    candidates = list(itertools.product(SCALARS.values(), LENGTHSCALES))
    kernels = [build(scalar(lengthscale)) for scalar, lengthscale in candidates]
    errors = np.array([errors_of(kernel) for kernel in kernels])
    i, j = np.unravel_index(np.nanargmin(errors), errors.shape)
    if j in (0, len(LAMS) - 1) or candidates[i][1] in LENGTHSCALES[[0, -1]]:
        print("the next setting is at an edge of the grid")
    return kernels[i], float(LAMS[j])


def held_out(kernel: ovk.Kernel, data: ovk.Dataset, lams: np.ndarray, splits: Any) -> Any:
    with warnings.catch_warnings():
        # A poor lengthscale may want a λ beyond the grid. `search` checks the winner.
        warnings.filterwarnings("ignore", "The best λ is at an edge")
        return ovk.sweep(kernel, data, lams, cv=splits, intercept=True, refit=False).errors


def by_folds(build: Build, data: ovk.Dataset) -> tuple[ovk.Kernel, float]:
    index = np.arange(len(data.X))
    folds = [(np.setdiff1d(index, test), test) for test in np.array_split(index, 5)]
    return search(build, lambda kernel: held_out(kernel, data, LAMS, folds))


def by_evidence(build: Build, data: ovk.Dataset) -> tuple[ovk.Kernel, float]:
    tuned = ovk.tune(build(ovk.RBF(0.5)), data, 1e-3, intercept=True, progress=False)
    return tuned.kernel, float(tuned.lam)


def by_other_runs(build: Build, data: ovk.Dataset) -> tuple[ovk.Kernel, float]:
    X, Y = rows([2, 3, 4], 30)
    both, n = ovk.dataset(np.vstack([data.X, X]), np.vstack([data.Y, Y])), len(data.X)
    split = np.arange(n), np.arange(n, len(both.X))
    # A sweep's shift is λ times all its rows, and the final fit's is λ times the training rows.
    return search(build, lambda kernel: held_out(kernel, both, LAMS * n / len(both.X), [split]))


RULES = {"folds": by_folds, "evidence": by_evidence, "other-runs": by_other_runs}


def describe(scalar: Any) -> str:
    return f"Matern-{2 * scalar.nu:.0f}/2" if isinstance(scalar, ovk.Matern) else "RBF"


def compare(rule: str) -> dict[str, Any]:
    """Print both methods' errors, and return the curl-free one's settings."""
    data, (X, Y) = ovk.dataset(*rows([1], 30)), rows([5], 10)
    errors = []
    for method, build in [("independent", independent), ("curl-free", ovk.CurlFree)]:
        kernel, lam = RULES[rule](build, data)
        name, lengthscale = describe(kernel.input), float(kernel.input.lengthscale)
        errors.append(rmse(ovk.fit(kernel, data, lam, intercept=True).predict(X), Y))
        print(f"{rule}, {method}: RMSE {errors[-1]:.2f} ({name}, ℓ {lengthscale:.3g}, λ {lam:.1e})")
    print(f"{rule}: the error changes by {errors[1] / errors[0] - 1:+.1%}", flush=True)
    return {"name": name, "lengthscale": lengthscale, "shift": lam * len(data.X)}


def fit_large(name: str, lengthscale: float, shift: float) -> bool:
    """Whether the fit converged in under 2 GB. The shift nλ is the noise's variance."""
    data, (X, Y) = ovk.dataset(*rows([1, 2, 3, 4], 1)), rows([5], 10)
    kernel, start = ovk.CurlFree(SCALARS[name](lengthscale)), time.perf_counter()
    model = ovk.fit(kernel, data, shift / len(data.X), solver=ovk.CG(), intercept=True)
    error, info = rmse(model.predict(X), Y), model.info
    print(
        f"{data.Y.size:,} unknowns in {data.Y.dtype}: converged {bool(info.converged)}, "
        f"{int(info.iterations)} iterations, residual {float(info.residual):.1e}, "
        f"RMSE {error:.2f}, peak memory {host_peak() / 1e9:.2f} GB, "
        f"{time.perf_counter() - start:.0f} s"
    )
    return bool(info.converged) and host_peak() < 2e9


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--skip-large", action="store_true", help="leave out part 2")
    parser.add_argument("--settings", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.settings:
        return fit_large(**arguments.settings)
    jax.config.update("jax_enable_x64", True)
    settings = [compare(rule) for rule in arguments.rules]
    if arguments.skip_large:
        return True
    child = subprocess.run([sys.executable, __file__, "--settings", json.dumps(settings[0])])
    return child.returncode == 0


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
