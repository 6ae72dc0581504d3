"""The manual's table of what works with what is complete and true."""

import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf
from scipy.special import entr

import ovkjax as ovk

LAYOUTS, INTERCEPTS = ["complete", "masked", "per-task"], [False, True, "shared"]
LOSSES, SOLVERS = ["squared", "hinge", "logistic"], ["Direct", "CG", "Nystrom"]
B, GRID, LAM = np.array([[1.0, 0.6], [0.6, 2.0]]), np.array([[0.0], [0.7]]), 1e-2


def read_table():
    manual = (Path(__file__).parents[1] / "docs/solvers.md").read_text()
    table = {}
    for line in re.findall(r"(?m)^\| ((?:Fit|Leave-one-out|Evidence|Learn) .*) \|$", manual):
        group, kinds, losses, *cells = line.split(" | ")
        for key in itertools.product([group], kinds.split(", "), losses.split(", "), SOLVERS):
            assert key not in table
            table[key] = cells[SOLVERS.index(key[3])]
    return table


TABLE = read_table()


def delayed(x, z):
    lags = jnp.array([0.0, 0.5])
    offsets = (x - z)[None, None] - (lags[:, None] - lags[None])[:, :, None]
    return jnp.exp(-jnp.sum(offsets**2, 2) / 2)


def dense_delayed(X):
    points = (X[:, None] - np.array([0.0, 0.5])[None, :, None]).reshape(-1, 2)
    return rbf(points, points, 1.0)


def dense_curl_free(X):
    delta = X[:, None] - X[None]
    blocks = rbf(X, X, 1.0)[..., None, None] * (np.eye(2) - delta[..., None] * delta[:, :, None])
    return blocks.transpose(0, 2, 1, 3).reshape(2 * len(X), -1)


SMOOTH, STRAIGHT = (ovk.Separable(k, ovk.OutputKernel(B)) for k in (ovk.RBF(1.0), ovk.Linear()))
CURVES = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.from_kernel(ovk.RBF(1.0), GRID))
KERNELS = {
    "rbf": ("separable", SMOOTH, lambda X: np.kron(rbf(X, X, 1.0), B)),
    "linear": ("separable", STRAIGHT, lambda X: np.kron(linear(X, X, 1.0), B)),
    "curves": ("separable", CURVES, lambda X: np.kron(rbf(X, X, 1.0), rbf(GRID, GRID, 1.0))),
    "sum": ("sum", SMOOTH + STRAIGHT, lambda X: np.kron(rbf(X, X, 1.0) + linear(X, X, 1.0), B)),
    "field": ("other", ovk.CurlFree(ovk.RBF(1.0)), dense_curl_free),
    "custom": ("other", ovk.CustomMatrix(delayed), dense_delayed),
}

TRACE = ovk.penalties.TraceInverse()
CALLS = {
    "fit": ("Fit", ovk.fit, LAM, {}),
    "folds": ("Fit", ovk.sweep, [LAM, 1.0], {"cv": 2}),
    "holdout": ("Fit", ovk.tune, LAM, {"objective": "holdout", "cv": 2}),
    "sweep-loo": ("Leave-one-out", ovk.sweep, [LAM, 1.0], {"cv": "loo"}),
    "tune-loo": ("Leave-one-out", ovk.tune, LAM, {"objective": "loo"}),
    "evidence": ("Evidence", ovk.tune, LAM, {}),
    "learn": ("Learn", ovk.learn_output_kernel, LAM, {}),
    "relearn": ("Learn", ovk.sweep, [LAM, 1.0], {"cv": 2, "penalty": TRACE}),
}


def labelled(layout):
    case = make(layout, n=20, m=2)
    return case.but(Y=np.where(np.sin(2 * case.X) > 0.2, 1.0, -1.0))


def solver_named(name, case):
    return ovk.Nystrom(case.X) if name == "Nystrom" else getattr(ovk, name)()


def test_the_table_has_every_cell():
    assert len(TABLE) == 4 * 3 * len(LOSSES) * len(SOLVERS)


def check_cell(call, name, layout, solver, loss, intercept):
    (group, function, lam, options), (kind, kernel, _) = CALLS[call], KERNELS[name]
    case, cell = labelled(layout), TABLE[group, kind, loss, solver]
    options = options | {"solver": solver_named(solver, case), "loss": loss, "intercept": intercept}

    def run():
        result = function(kernel, case.data(), lam, **options)
        return getattr(result, "model", result).predict(case.new)

    if cell == "yes":
        assert jax.eval_shape(run).shape == (5, 2)
    else:
        with pytest.raises(ValueError, match="CG" if cell == "no" else cell[4:].strip("`")):
            run()


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.grid(5)
def test_every_fit_is_offered_or_refused(name, layout):
    for rest in itertools.product(SOLVERS, LOSSES, INTERCEPTS):
        check_cell("fit", name, layout, *rest)


@pytest.mark.parametrize("offered", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.grid(3)
def test_every_call_is_offered_or_refused(call, offered):
    names = enumerate(["rbf", "linear", "sum", "field"])
    for (i, name), (j, solver), (k, loss) in itertools.product(
        names, enumerate(SOLVERS), enumerate(LOSSES)
    ):
        if (TABLE[CALLS[call][0], KERNELS[name][0], loss, solver] == "yes") == offered:
            layout, intercept = LAYOUTS[(i + j + k) % 3], INTERCEPTS[(i + 2 * j + 2 * k) % 3]
            check_cell(call, name, layout, solver, loss, intercept)


def covering():
    """Each kernel meets each layout with each solver, and each loss with each intercept."""
    for (i, name), (j, layout), (k, solver) in itertools.product(
        enumerate(KERNELS), enumerate(LAYOUTS), enumerate(SOLVERS)
    ):
        loss = "squared" if solver == "Nystrom" else LOSSES[(i + j + k) % 3]
        if TABLE["Fit", KERNELS[name][0], loss, solver] == "yes":
            marks = [] if (i % 3, i % 2) == (j, k) else pytest.mark.slow
            yield pytest.param(name, layout, solver, loss, INTERCEPTS[(j + 2 * k) % 3], marks=marks)


@pytest.mark.parametrize(("name", "layout", "solver", "loss", "intercept"), list(covering()))
@pytest.mark.grid(5)
def test_what_is_offered_is_the_optimum(name, layout, solver, loss, intercept):
    """By a dense duality gap, which is zero only there."""
    case, (_, kernel, dense) = labelled(layout), KERNELS[name]
    model = ovk.fit(
        kernel, case.data(), LAM, solver=solver_named(solver, case), loss=loss, intercept=intercept
    )
    f, y, W = np.asarray(model.predict(case.X)), case.Y, case.w[:, None] * case.mask
    shift = case.w.sum() * LAM
    if solver == "Nystrom":  # its coefficients are on the centers
        coef = W * (y - f) / shift
    else:
        coef = np.asarray(model.coef).reshape(20, -1) * case.mask
    values = (dense(case.X) @ coef.ravel()).reshape(f.shape)
    assert_close(values + np.asarray(model.intercept)[None], f, 1e-5)
    constraint = {False: model.intercept, True: coef.sum(0), "shared": coef.sum()}[intercept]
    assert np.abs(constraint).max() < 1e-6
    assert intercept != "shared" or np.ptp(model.intercept) == 0

    alpha, t = 2 * shift * coef * y / np.where(W > 0, W, 1), y * f
    if loss != "squared":
        assert np.abs(alpha - 0.5).max() < 0.5 + 1e-5
        alpha = np.clip(alpha, 0, 1)
    primal, dual = {
        "squared": ((1 - t) ** 2, alpha - alpha**2 / 4),
        "hinge": (np.maximum(1 - t, 0), alpha),
        "logistic": (np.logaddexp(0, -t), entr(alpha) + entr(1 - alpha)),
    }[loss]
    assert abs(np.sum(W * (primal - dual + alpha * t))) < 1e-6 * W.sum()
