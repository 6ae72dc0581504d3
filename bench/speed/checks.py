"""Checks of the two sides' answers. Each returns a remark, or raises `AssertionError`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from peers import gram
from scipy.spatial.distance import cdist
from sklearn.metrics import r2_score

_CHECKED = 100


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


def lower_error(d: Any, ours: dict[str, Any], theirs: dict[str, Any], factor: float = 1) -> str:
    remark = f"test errors {ours['error']:#.4g} and {theirs['error']:#.4g}"
    assert ours["error"] <= factor * theirs["error"], remark
    return remark


def higher_evidence(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """GPyTorch's loss keeps the constant that ours drops."""
    own = ours["objective"] + (1 + np.log(2 * np.pi)) / 2
    remark = f"minus the log evidence for each entry: {own:.3f} and {theirs['loss']:.3f}"
    assert own <= theirs["loss"], remark
    return remark


def tuned_scale(d: Any, ours: dict[str, Any], single: dict[str, Any]) -> str:
    error = np.mean((fitted(d, single["coef"], d.new) - d.new_Y) ** 2)
    return f"lengthscale {ours['scale']:.3g}; test errors {ours['error']:.3g} and {error:.3g}"


def same_r2(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    own, other = (r2_score(d.new_Y, side["predicted"]) for side in (ours, theirs))
    remark = f"mean test R² {own:.4f} and {other:.4f}"
    assert own >= other - 1e-3, remark
    return remark


def right_rows(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    return same("rows", tol=1e-4)(d, ours, {"rows": fitted(d, d.Y, d.X[:50])})


def member(d: Any, index: tuple[int, ...], masked: bool) -> np.ndarray:
    """The predictions of one member of a batch, in float64, by a solve for each output."""
    sets, scales = d.X.ndim - 2, d.X.ndim - 2 + d.scale.ndim
    X, Y, new = (array[index[:sets]].astype(float) for array in (d.X, d.Y, d.new))
    mask = d.mask[index[:sets]] if masked else np.ones(Y.shape, bool)
    one = type(d)(X=X, scale=float(d.scale[index[sets:scales]]))
    system = gram(one) + len(X) * float(d.lam[index[scales:]]) * np.eye(len(X))
    coef = np.zeros(Y.shape)
    for t, rows in enumerate(mask.T):
        coef[rows, t] = np.linalg.solve(system[np.ix_(rows, rows)], Y[rows, t])
    return gram(one, new) @ coef


def members(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Some members against float64, and all against each other where both solve one problem."""
    assert np.all(ours["converged"]), f"{np.sum(~ours['converged'])} of our fits did not converge"
    shape, masked = ours["predicted"].shape[:-2], hasattr(d, "mask")
    picks = np.random.default_rng(0).permutation(math.prod(shape))[:16]
    indices, sizes = [np.unravel_index(pick, shape) for pick in picks], []
    for side, its_masked in ((ours, masked), (theirs, False)):
        exact = np.stack([member(d, index, its_masked) for index in indices])
        found = np.stack([side["predicted"][index] for index in indices])
        sizes.append(np.abs(found - exact).max() / np.abs(exact).max())
    remark = "within {:.0e} and {:.0e} of float64".format(*sizes)
    assert np.max(sizes) <= 1e-3, f"only {remark}"
    return remark if masked else f"{same('predicted', tol=2e-3)(d, ours, theirs)}; {remark}"


def against_solves(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """The exact variance at each of a hundred rows is a float64 solve to a residual of 1e-7."""
    # Not at the top: every side imports this module, and a peer must not pay for JAX.
    import jax

    import ovkjax as ovk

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


def honest_bands(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    errors = [side["predicted"] - d.new_Y for side in (ours, theirs)]
    sizes = [np.sqrt(np.mean(error**2)) for error in errors]
    held = [
        np.mean(e**2 < 1.96**2 * s["variance"]) for e, s in zip(errors, (ours, theirs), strict=True)
    ]
    remark = "RMSE {:.3f} and {:.3f}; the 95% bands hold {:.1%} and {:.1%}".format(*sizes, *held)
    assert sizes[0] <= 1.55, remark
    assert 0.92 <= held[0] <= 0.99, remark
    return remark


def looseness(d: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    assert np.all(ours["deviations"] > 0)
    return f"looseness {ours['looseness']:.1%}"
