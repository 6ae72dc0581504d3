"""Posterior standard deviations at new rows, and their errors."""

import warnings
from typing import Any

from ours import Call, independent

import ovkjax as ovk


def deviations(d: Any) -> Call:
    def call() -> dict[str, Any]:
        data = ovk.dataset(d.X, d.Y, weights=d.weights)
        post = ovk.posterior(independent(d), data, d.lam, amplitude=1.0, solver=ovk.CG(tol=d.tol))
        return {"deviations": post.variance(d.new)[:, 0] ** 0.5, "looseness": post.looseness}

    return call


def _of_table(d: Any) -> tuple[ovk.Separable, ovk.Dataset, float]:
    kernel = ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel.from_factor(d.W, 0.1))
    return kernel, ovk.dataset(d.X, d.Y), d.lam


def of_table(d: Any) -> Call:
    def call() -> dict[str, Any]:
        with warnings.catch_warnings():  # the check reports how loose they are
            warnings.filterwarnings("ignore", "The standard deviations may be")
            post = ovk.posterior(*_of_table(d))
        return {"deviations": post.variance(d.new, d.task) ** 0.5, "looseness": post.looseness}

    return call


def table_fit(d: Any) -> Call:
    return lambda: {"coef": ovk.fit(*_of_table(d)).coef}
