"""What is compared with what, and by which check."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import data
from checks import (
    against_float64,
    against_solves,
    higher_evidence,
    honest_bands,
    looseness,
    lower_error,
    members,
    residuals,
    right_rows,
    same,
    same_r2,
    tuned_scale,
    validation_error,
)


@dataclass(frozen=True)
class Workload:
    """`runners` maps labels to functions, ours first. `check` returns a remark, or raises."""

    data: Callable[[], Any]
    runners: dict[str, str]
    check: Callable[[Any, dict[str, Any], dict[str, Any]], str]
    steady: bool = False  # the headline is the median of later calls, and not the first call
    limit: float = 1800  # seconds for one side


def jitted(n: int, peers: dict[str, str], **batch: Any) -> Workload:
    """The limit is short because jaxlib 0.10 can deadlock on two batched LAPACK calls at once."""
    runners = {"ovkjax": "ours.jitted_fit"} | peers
    return Workload(partial(data.batch, n, **batch), runners, members, steady=True, limit=120)


CHOLESKY = {"JAX Cholesky": "plain.cholesky"}
BOTH_FACTORS = CHOLESKY | {"JAX eigh": "plain.eigh"}
BANDED = {"ovkjax": "ours.banded_ridge", "himalaya": "peers.himalaya_banded"}
COMPLETE = {"complete batch": "ours.jitted_complete"}


README = {"GPyTorch": "peers.gpytorch_readme"}

WORKLOADS = {
    "readme": Workload(data.readme, {"ovkjax": "tuning.readme"} | README, same("mean", tol=0.03)),
    "readme-again": Workload(
        data.readme, {"ovkjax": "tuning.readme_again"} | README, same("mean", tol=0.03)
    ),
    "sarcos-sweep": Workload(
        data.sarcos,
        {
            "ovkjax": "ours.sarcos_sweep",
            "himalaya": "peers.himalaya_sweep",
            "GridSearchCV": "peers.grid_search",
        },
        same("lam", "error", tol=1e-3),
    ),
    "sarcos-fit": Workload(
        data.sarcos,
        {"ovkjax": "ours.one_fit", "KernelRidge": "peers.kernel_ridge"},
        residuals,
        True,
    ),
    "magnetic-fit": Workload(
        data.magnetic, {"ovkjax": "ours.one_fit", "GPyTorch": "peers.gpytorch_fit"}, residuals
    ),
    "magnetic-sweep": Workload(
        data.magnetic,
        {"ovkjax": "ours.magnetic_sweep", "one fit": "ours.one_fit"},
        validation_error,
    ),
    "magnetic-gradient": Workload(
        data.magnetic,
        {"ovkjax": "ours.magnetic_gradient", "one fit": "ours.one_fit"},
        validation_error,
    ),
    "fashion-evidence": Workload(
        data.fashion,
        {"ovkjax": "ours.evidence_steps", "GPyTorch": "peers.gpytorch_evidence"},
        same("start", tol=1e-5),
    ),
    "fashion-masked": Workload(
        data.fashion, {"ovkjax": "ours.masked_fit", "GPyTorch": "peers.gpytorch_masked"}, residuals
    ),
    "learning-grid": Workload(
        data.linear_tasks,
        {"ovkjax": "ours.learning_grid", "CG()": "ours.learning_grid_by_cg"},
        same("objective", tol=2e-3),
    ),
    "wide-sweep": Workload(
        data.wide,
        {"ovkjax": "ours.wide_sweep", "himalaya": "peers.himalaya_sweep"},
        against_float64,
    ),
    "school-fit": Workload(
        data.school,
        {"ovkjax": "ours.school_fit", "Cholesky": "peers.dense_cholesky"},
        same("predicted", tol=1e-6),
        True,
    ),
    "winds-fit": Workload(
        data.winds,
        {"ovkjax": "ours.winds_fit", "Nystroem + Ridge": "peers.nystroem_ridge"},
        lower_error,
    ),
    "wind-grid": Workload(
        data.wind_grid,
        {"ovkjax": "ours.wind_grid", "JAX CG": "plain.three_factors"},
        same("predicted", tol=2e-3),
    ),
    "series": Workload(
        data.series,
        {"ovkjax": "ours.series", "a tenth of the rows": "ours.tenth_of_series"},
        partial(lower_error, factor=1.05),
    ),
    "sarcos-tune": Workload(
        data.sarcos_standard,
        {"ovkjax": "tuning.all_rows", "five GPyTorch steps": "peers.gpytorch_steps"},
        higher_evidence,
    ),
    "sarcos-tune-error": Workload(
        partial(data.sarcos_standard, 0.2),
        {"ovkjax": "tuning.all_rows", "tuned on 1,200": "tuning.some_rows"},
        lower_error,
    ),
    "magnetic-tune": Workload(
        data.magnetic, {"ovkjax": "tuning.one_lengthscale", "one fit": "ours.one_fit"}, tuned_scale
    ),
    "known-tune": Workload(
        data.known_process,
        {"ovkjax": "tuning.all_rows", "true kernel": "tuning.true_kernel"},
        partial(lower_error, factor=1.05),
    ),
    "satellite-tune": Workload(
        data.satellite,
        {"ovkjax": "tuning.satellite", "GPBoost": "peers.gpboost_field"},
        honest_bands,
    ),
    "winds-tune": Workload(
        data.wind_fields,
        {"ovkjax": "tuning.wind_fields", "one fit": "tuning.wind_fields_fit"},
        lower_error,
    ),
    "banded-narrow": Workload(partial(data.banded, 100, 100, 50), BANDED, same_r2),
    "banded-wide": Workload(partial(data.banded, 1000, 1000, 500), BANDED, same_r2),
    "tiled-product": Workload(
        partial(data.synthetic, 32_768, 64, 21),
        {"ovkjax": "ours.tiled_product", "jnp.matmul": "ours.large_matmul"},
        right_rows,
        True,
    ),
    **{f"small-{n}": jitted(n, CHOLESKY) for n in (200, 600, 1000, 1400)},
    "batch-sets": jitted(100, CHOLESKY, sets=20, scales=8),
    "batch-lams": jitted(600, BOTH_FACTORS, lams=16),
    "batch-all": jitted(100, BOTH_FACTORS, sets=20, scales=8, lams=16),
    "batch-masked": jitted(100, COMPLETE, sets=20, scales=8, lams=16, missing=1 / 3),
}

# One fit by the default solver, as n grows at m = 4, and as m grows at n = 4,000.
SCALING = {"n": (4_000, 8_000, 20_000, 40_000), "m": (40, 100, 200, 400)}
for axis, sizes in SCALING.items():
    for size in sizes:
        shape = {"n": 4_000, "m": 4, "d": 4} | {axis: size}
        WORKLOADS[f"{axis}-{size}"] = Workload(
            partial(data.synthetic, **shape), {"ovkjax": "ours.one_fit"}, residuals, True
        )
_VARIANCES = {"ovkjax": "variances.deviations", "one fit": "ours.one_fit"}
WORKLOADS["magnetic-variances"] = Workload(
    partial(data.for_variances, "magnetic", False),
    _VARIANCES | {"GPyTorch": "peers.gpytorch_variances"},
    against_solves,
)
for rows in ("magnetic", "sarcos"):
    WORKLOADS[f"{rows}-weighted-variances"] = Workload(
        partial(data.for_variances, rows, True), _VARIANCES, against_solves
    )
WORKLOADS["table-variances"] = Workload(
    data.sparse_table, {"ovkjax": "variances.of_table", "one fit": "variances.table_fit"}, looseness
)
WORKLOADS["fifty-fits"] = Workload(
    partial(data.synthetic, 5_000, 4, 4),
    {"ovkjax": "ours.fifty_fits", "KernelRidge": "peers.fifty_fits"},
    same("complete", "masked", tol=2e-3),
)
