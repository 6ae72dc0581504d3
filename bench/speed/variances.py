"""Posterior standard deviations at new rows, and their errors."""

from typing import Any

import jax
import numpy as np
from ours import Call, independent
from scipy.spatial.distance import cdist

import ovkjax as ovk

_CHECKED = 100


def deviations(d: Any) -> Call:
    def call() -> dict[str, Any]:
        data = ovk.dataset(d.X, d.Y, weights=d.weights)
        post = ovk.posterior(independent(d), data, d.lam, amplitude=1.0, solver=ovk.CG(tol=d.tol))
        return {"deviations": post.variance(d.new)[:, 0] ** 0.5, "looseness": post.looseness}

    return call


def against_solves(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """The exact variance at each of a hundred rows is a float64 solve to a residual of 1e-7."""
    rows = np.linspace(0, len(d.new) - 1, _CHECKED).astype(int)
    X = d.X.astype(float)
    g = np.exp(-cdist(X, d.new[rows], "sqeuclidean") / (2 * d.scale**2))
    with jax.enable_x64(True):
        kernel = ovk.Separable(ovk.RBF(d.scale), ovk.OutputKernel.identity(_CHECKED))
        model = ovk.fit(kernel, ovk.dataset(X, g, weights=d.weights), d.lam, solver=ovk.CG(1e-7))
    exact = np.sqrt(1 - np.sum(g * np.asarray(model.coef), 0))
    own, *other = (s["deviations"][rows] / exact - 1 for s in (ours, theirs) if "deviations" in s)
    remark = " and ".join(f"{e.min():+.2%} to {e.max():+.2%}" for e in (own, *other))
    assert -1e-9 <= own.min() <= own.max() <= 0.02, remark  # float64 meets the solve to rounding
    return f"errors of the deviations {remark}; looseness {ours['looseness']:.2%}"
