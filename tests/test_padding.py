"""Eager calls are padded to a few sizes, which no result shows."""

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make

import ovkjax as ovk
from ovkjax._base import programs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The best λ is at an edge")]


@pytest.mark.parametrize(
    ("layout", "changes", "solver"),
    [
        ("complete", {}, None),
        ("masked", {}, ovk.CG(tol=1e-11)),
        ("per-task", {}, None),
        ("masked", {"k": linear}, None),
    ],
)
def test_new_sizes_compile_nothing(layout, changes, solver):
    for n in (33, 47, 64):
        traces, case = programs._traces, make(layout, n=n, seed=n).but(**changes)
        model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver, intercept=True)
        assert len(model.X) == len(model.coef) == n
        assert_close(model.predict(case.X[: n // 3]), case.predict(True, case.X[: n // 3]))
        assert_close(model.intercept, case.solve(True)[1])
        assert n == 33 or programs._traces == traces


@pytest.mark.parametrize("cv", [3, "loo"])
def test_a_sweep_is_what_it_is_under_jit(cv):
    for n in (37, 50):
        traces, case = programs._traces, make("complete", n=n)

        def sweep(case=case):
            return ovk.sweep(case.kernel(), case.data(), [1e-3, 1e-1], cv=cv, intercept=True)

        eager = sweep()
        assert n == 37 or programs._traces == traces
        traced = jax.jit(sweep)()
        assert_close(eager.task_errors, traced.task_errors)
        assert_close(eager.model.coef, traced.model.coef)


def test_padding_keeps_the_route():
    # At 2,048 rows, three coupled tasks would take conjugate gradients.
    X = np.random.default_rng(0).normal(size=(1030, 3))
    kernel, data = ovk.Separable(ovk.RBF(), ovk.OutputKernel(np.eye(3) + 1)), ovk.dataset(X, X)
    assert ovk.fit(kernel, data, 1e-3).info.route == "task-cholesky"


def test_a_classifier_is_what_it_is_under_jit():
    case = make("masked", n=37)
    data = case.but(Y=np.sign(case.Y)).data()

    def fit():
        return ovk.fit(case.kernel(), data, 1e-2, loss="logistic", intercept=True).coef

    assert_close(fit(), jax.jit(fit)(), 1e-7)


@pytest.mark.parametrize(("n", "d"), [(1, 2), (10, 20), (40, 50), (40, 35), (40, 40)])
def test_padding_does_not_make_wide_linear_data_look_tall(n, d):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(n, d)), rng.normal(size=(n, 2))
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(2))
    data = ovk.dataset(X.astype(np.float32), Y.astype(np.float32))
    model = ovk.fit(kernel, data, 1e-7)
    weights = np.linalg.solve(X.T @ X + n * 1e-7 * np.eye(d), X.T @ Y)
    assert_close(model.predict(np.eye(d)), weights, 2e-3)
    assert_close(model.rkhs_norm, np.linalg.norm(weights), 2e-3)
    for cv in [5, "loo"] * (n > 1):

        def sweep(cv=cv):
            return ovk.sweep(kernel, data, [1e-3], cv=cv)

        eager, traced = sweep(), jax.jit(sweep)()
        assert eager.info.route == traced.info.route
        assert eager.model.info.route == traced.model.info.route
