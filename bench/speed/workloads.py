"""What is compared with what, and how the answers are checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import data
import numpy as np
from peers import gram


@dataclass(frozen=True)
class Workload:
    """`runners` maps labels to functions, ours first. `check` returns a remark, or raises."""

    data: Callable[[], Any]
    runners: dict[str, str]
    check: Callable[[Any, dict[str, Any], dict[str, Any]], str]
    steady: bool = False  # compare later calls, and not the first, which compiles
    cpu_only: tuple[str, ...] = ()


def same(*names: str, tol: float) -> Callable[..., str]:
    def check(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
        worst = max(np.abs(ours[k] - theirs[k]).max() / np.abs(theirs[k]).max() for k in names)
        assert worst <= tol, f"{names} differ by {worst:.1e}"
        return f"{' and '.join(names)} within {worst:.0e}"

    return check


def fitted(d: Any, coef: np.ndarray, X: np.ndarray) -> np.ndarray:
    """In float64, by blocks."""
    wide = type(d)(X=d.X.astype(float), scale=d.scale)
    values = np.vstack([gram(wide, block.astype(float)) @ coef for block in np.array_split(X, 40)])
    return values @ d.B if hasattr(d, "B") else values


def residuals(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    mask, sizes = getattr(d, "mask", 1), []
    for coef in (ours["coef"], theirs["coef"]):
        residual = mask * (d.Y - fitted(d, coef, d.X) - len(d.X) * d.lam * coef)
        sizes.append(np.linalg.norm(residual) / np.linalg.norm(mask * d.Y))
    tol = getattr(d, "tol", 1e-6)
    assert sizes[0] <= tol, f"our true residual is {sizes[0]:.1e}"
    assert sizes[1] <= 10 * tol, f"the peer's true residual is {sizes[1]:.1e}"
    return "true residuals {:.0e} and {:.0e}".format(*sizes)


def validation_error(d: Any, ours: dict[str, Any], single: dict[str, Any]) -> str:
    error = np.mean((fitted(d, single["coef"], d.new) - d.new_Y) ** 2)
    return same("error", tol=1e-2)(d, ours, {"error": error})


def against_float64(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Both sides' best errors, on every twentieth output, against real refits in float64."""
    K, Y = gram(type(d)(X=d.X.astype(float), scale=d.scale)), d.Y[:, ::20].astype(float)
    errors = np.zeros((len(d.lams), Y.shape[1]))
    for train, test in d.cv:
        for row, lam in zip(errors, d.lams, strict=True):
            system = K[np.ix_(train, train)] + len(K) * lam * np.eye(len(train))
            predicted = K[np.ix_(test, train)] @ np.linalg.solve(system, Y[train])
            row += np.sum((predicted - Y[test]) ** 2, 0) / len(K)
    sizes = [np.abs(side["errors"][::20] / errors.min(0) - 1).max() for side in (ours, theirs)]
    assert sizes[0] <= 1e-3, f"our errors are off by {sizes[0]:.1e}"
    return "errors within {:.0e} and {:.0e} of float64".format(*sizes)


def lower_error(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    assert ours["error"] <= theirs["error"], f"test errors {ours['error']} and {theirs['error']}"
    return f"test errors {ours['error']:.3f} and {theirs['error']:.3f}"


def right_rows(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    return same("rows", tol=1e-4)(d, ours, {"rows": fitted(d, d.Y, d.X[:50])})


WORKLOADS = {
    "sarcos-sweep": Workload(
        data.sarcos,
        {
            "ovkjax": "ours.sarcos_sweep",
            "himalaya": "peers.himalaya_sweep",
            "GridSearchCV": "peers.grid_search",
        },
        same("lam", "error", tol=1e-3),
        cpu_only=("GridSearchCV",),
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
        cpu_only=("Nystroem + Ridge",),
    ),
    "tiled-product": Workload(
        partial(data.synthetic, 32_768, 64, 21),
        {"ovkjax": "ours.tiled_product", "jnp.matmul": "ours.large_matmul"},
        right_rows,
        True,
    ),
}

# One fit by the default solver, as n grows at m = 4, and as m grows at n = 4,000.
SCALING = {"n": (4_000, 8_000, 20_000, 40_000), "m": (40, 100, 200, 400)}
for axis, sizes in SCALING.items():
    for size in sizes:
        shape = {"n": 4_000, "m": 4, "d": 4} | {axis: size}
        WORKLOADS[f"{axis}-{size}"] = Workload(
            partial(data.synthetic, **shape), {"ovkjax": "ours.one_fit"}, residuals, True
        )
WORKLOADS["fifty-fits"] = Workload(
    partial(data.synthetic, 5_000, 4, 4),
    {"ovkjax": "ours.fifty_fits"},
    residuals,
    False,
    ("ovkjax",),
)
