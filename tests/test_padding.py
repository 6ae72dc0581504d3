"""Eager calls are padded to a few sizes, which no result shows."""

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make

import ovkjax as ovk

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
def test_new_sizes_compile_nothing(layout, changes, solver, compiled):
    def check(n):
        case = make(layout, n=n, seed=n).but(**changes)
        model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver, intercept=True)
        found[n] = case, model, model.predict(case.X[: n // 3])

    found = {}
    check(33)
    assert compiled(lambda: [check(47), check(64)]) == []
    for n, (case, model, predicted) in found.items():
        assert len(model.X) == len(model.coef) == n
        assert_close(predicted, case.predict(True, case.X[: n // 3]))
        assert_close(model.intercept, case.solve(True)[1])


def sweep(cv):
    def call(kernel, data, new):
        path = ovk.sweep(kernel, data, [1e-3, 1e-1], cv=cv, intercept=True)
        return path.task_errors, path.model.coef

    return call


def tune(**options):
    def call(kernel, data, new):
        tuned = ovk.tune(kernel, data, intercept=True, tol=1e-9, **options)
        return tuned.objective, tuned.model.coef, tuned.model.predict(new), tuned.converged

    return call


def learn(kernel, data, new):
    learned = ovk.learn_output_kernel(kernel, data, 1e-2, tol=1e-9)
    return learned.objective, learned.model.coef


def posterior(intercept):
    def call(kernel, data, new):
        post = ovk.posterior(kernel, data, 1e-2, intercept=intercept)
        return post.model.coef, post.amplitude, post.variance(new)

    return call


@pytest.mark.parametrize(
    ("call", "layout", "tol"),
    [
        (sweep(3), "complete", 1e-8),
        (sweep("loo"), "complete", 1e-8),
        (tune(), "per-task", 1e-5),
        (tune(fixed="input"), "complete", 1e-5),
        (learn, "complete", 1e-5),
        (posterior("shared"), "complete", 1e-8),
        (posterior(True), "per-task", 1e-8),
    ],
)
def test_a_call_on_other_rows_compiles_nothing_and_is_what_it_is_under_jit(
    call, layout, tol, compiled
):
    first, second = ((c.kernel(), c.data(), c.new[:k]) for c, k in sized(layout))
    call(*first)
    assert compiled(lambda: call(*second)) == []
    assert_close(call(*second), jax.jit(call)(*second), tol)


def sized(layout):
    return (make(layout, n=57, m=2), 3), (make(layout, n=50, m=2), 2)


def test_the_readmes_job_on_three_rows_fewer_compiles_nothing(compiled):
    def job(n):
        X = np.linspace(0, 10, n)
        Y = np.c_[np.sin(X), -2 * np.sin(X)] + 0.1 * np.random.default_rng(0).normal(size=(n, 2))
        Y[50:, 1] = np.nan
        data = ovk.dataset(X, Y)
        tuned = ovk.tune(ovk.Separable(ovk.RBF(), ovk.OutputKernel(np.eye(2))), data)
        post = ovk.posterior(tuned.kernel, data, tuned.lam)
        mean, deviation = map(np.asarray, (post.model.predict([8.0]), post.variance([8.0])))
        assert (abs(mean - np.sin(8) * np.array([1, -2])) < 3 * deviation**0.5).all()

    job(100)
    assert compiled(lambda: job(97)) == []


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
