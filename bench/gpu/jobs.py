"""The benchmark's workloads, most important first, at a card's sizes and at a rehearsal's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import data
import numpy as np
from checks import fitted, members, same
from workloads import BOTH_FACTORS, CHOLESKY, Workload

SECONDS_A_SIDE = 60  # so that one side that hangs leaves time for the other workloads


def problem(n: int, new: int = 1000, d: int = 8) -> data.Data:
    """Three smooth outputs with noise, in float32, at n rows to fit and `new` to validate."""
    whole = data.synthetic(n + new, 3, d)
    rows = {"X": whole.X[:n], "Y": whole.Y[:n], "new": whole.X[n:], "new_Y": whole.Y[n:]}
    fields = {
        "lams": np.logspace(-5, -1, 32),
        "tol": 1e-3,
        "centers": whole.X[: min(n // 10, 2000)],
    }
    return data.Data(**rows, **fields, scale=whole.scale / 2, lam=whole.lam)


def spread_rows(n: int) -> np.ndarray:
    """Rows from every tile. On the host, all rows in float64 would take longer than the fit."""
    return np.linspace(0, n - 1, 200).astype(int)


def residuals(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Estimated from a sample of the rows, so our bound is twice the tolerance."""
    rows, sizes = spread_rows(len(d.X)), []
    for coef in (ours["coef"], theirs["coef"]):
        residual = d.Y[rows] - fitted(d, coef, d.X[rows]) - len(d.X) * d.lam * coef[rows]
        sizes.append(np.linalg.norm(residual) / np.linalg.norm(d.Y[rows]))
    remark = "true residuals {:.0e} and {:.0e}".format(*sizes)
    assert sizes[0] <= 2 * d.tol, remark
    assert sizes[1] <= 10 * d.tol, remark
    return remark


def same_errors(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Each λ's error by its own size, since the best is far below the worst."""
    worst = np.abs(ours["errors"] / theirs["errors"] - 1).max()
    assert worst <= 1e-2, f"errors differ by {worst:.1e}"
    return f"errors within {worst:.0e}"


def table(rehearse: bool) -> dict[str, Workload]:
    def size(card: int, rehearsal: int) -> int:
        return rehearsal if rehearse else card

    def job(make: Callable[[], Any], ours: str, peers: dict[str, str], check: Any) -> Workload:
        return Workload(make, {"ovkjax": ours} | peers, check, steady=True, limit=SECONDS_A_SIDE)

    axes = {"sets": size(20, 2), "scales": size(8, 2), "lams": size(16, 2)}
    return {
        "small": job(partial(data.batch, size(1000, 50)), "ours.jitted_fit", CHOLESKY, members),
        "batch": job(
            partial(data.batch, size(100, 20), **axes), "ours.jitted_fit", BOTH_FACTORS, members
        ),
        "cg-stored": job(
            partial(problem, size(40_000, 1000)),
            "with_ovkjax.stored_fit",
            {"GPyTorch": "peers.gpytorch_fit", "JAX Cholesky": "by_hand.cholesky_fit"},
            residuals,
        ),
        "cg-tiled": job(
            partial(problem, size(100_000, 1200), d=3),
            "with_ovkjax.tiled_fit",
            {"JAX CG without a preconditioner": "by_hand.tiled_fit"},
            residuals,
        ),
        "sweep": job(
            partial(problem, size(10_000, 200)),
            "with_ovkjax.sweep",
            {"JAX eigh": "by_hand.sweep"},
            same_errors,
        ),
        "predict": job(
            partial(problem, size(4000, 200), size(1_000_000, 3000)),
            "with_ovkjax.predict",
            {"JAX by blocks": "by_hand.predict"},
            same("predicted", tol=5e-3),
        ),
        "gradient": job(
            partial(problem, size(10_000, 200)),
            "with_ovkjax.gradient",
            {"JAX Cholesky": "by_hand.gradient"},
            same("error", "slope", tol=2e-2),
        ),
        "nystrom": job(
            partial(problem, size(1_000_000, 1000)),
            "with_ovkjax.nystrom",
            {"JAX normal equations": "by_hand.nystrom"},
            same("error", tol=2e-2),
        ),
    }


CARD, REHEARSAL = table(rehearse=False), table(rehearse=True)
