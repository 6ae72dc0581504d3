"""Posterior standard deviations at new rows, and their errors."""

from typing import Any

from ours import Call, independent

import ovkjax as ovk


def deviations(d: Any) -> Call:
    def call() -> dict[str, Any]:
        data = ovk.dataset(d.X, d.Y, weights=d.weights)
        post = ovk.posterior(independent(d), data, d.lam, amplitude=1.0, solver=ovk.CG(tol=d.tol))
        return {"deviations": post.variance(d.new)[:, 0] ** 0.5, "looseness": post.looseness}

    return call
