"""Theorem 1, against a dense computation and the true error, and the benchmark's claims."""

import pickle
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import assert_close, linear, rbf
from scipy import optimize, stats

import ovkjax as ovk
from ovkjax import bounds
from ovkjax.bounds import _norms
from ovkjax.bounds._sample import Sample
from ovkjax.bounds._schatten import frobenius

B = np.eye(3) * 0.05 + 1
SIZES = [150, 250, 200]


def draw(sizes=SIZES, seed=0, dtype=float):
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    y = rng.choice([-1.0, 1.0], len(task))
    X = y[:, None] * [1, 0] + 0.4 * rng.normal(size=(len(task), 2))
    return X.astype(dtype), y.astype(dtype), task


def fitted(k=ovk.RBF, B=B, lam=1e-2, dtype=float, **options):
    X, y, task = draw(dtype=dtype)
    data = ovk.dataset(X, y, task=task)
    return ovk.fit(ovk.Separable(k(1.3), ovk.OutputKernel(B)), data, lam, **options), data


@pytest.fixture(scope="module")
def pair():
    return fitted()


@pytest.fixture(scope="module")
def bench():
    return runpy.run_path(str(Path(__file__).parents[1] / "bench" / "bounds.py"))


def dense_certificate(model, k, fixed, candidates, delta):
    X, y, task = draw()
    K, C = k(X, X, 1.3), np.eye(3)[task] * np.asarray(model.coef)[:, None]
    margins = y * (K @ C @ B)[np.arange(600), task]
    s = np.sqrt(np.abs(np.linalg.eigvalsh(B @ C.T @ K @ C @ B)))
    w = 1 / (3 * np.array(SIZES)[task])
    Kw = np.outer(w, w) * K
    blocks = [Kw[task == t][:, task == t] for t in range(3)]
    spread = np.sqrt(sum(np.trace(b) ** 2 + np.sum(b**2) for b in blocks))
    classes = [
        (np.linalg.norm(s), np.trace(Kw)),
        (np.linalg.norm(s, 4 / 3), np.linalg.norm(Kw) + spread),
        (s.sum(), np.linalg.norm(Kw, 2) + spread),
    ] + fixed * [(np.sqrt(np.trace(C.T @ K @ C @ B)), np.diag(B)[task] @ np.diag(Kw))]
    tried = [
        (w @ np.clip(1 - margins * R * 3**0.5 / norm, 0, 1), 2 * R * np.sqrt(3 * squared))
        for norm, squared in classes
        for R in 2 ** (np.arange(-64, 64) / 4)
    ]
    h = 3 / np.sum(1 / np.array(SIZES))
    confidence = np.sqrt(9 * np.log(2 * len(tried) * candidates / delta) / (2 * 3 * h))
    return [*min(tried, key=sum), confidence], w @ (margins <= 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "fixed"), [(rbf, False), (rbf, True), pytest.param(linear, True, marks=pytest.mark.slow)]
)
def test_certificate_matches_dense_and_covers_the_true_error(k, fixed):
    model, data = fitted(ovk.RBF if k is rbf else ovk.Linear)
    result = bounds.certify(model, data, kernel_candidates=7, delta=0.1, fixed_coupling=fixed)
    terms, error = dense_certificate(model, k, fixed, 7, 0.1)
    assert_close([result.ramp_loss, result.complexity, result.confidence], terms, 1e-6)
    assert_close(result.error, error)
    assert sum(terms) <= result.value <= sum(terms) + 1e-6
    assert (result.coupled, result.vacuous) == (fixed, result.value >= 0.5)
    X, y, task = draw([5000] * 3, seed=1)
    assert np.mean(np.asarray(model.predict(X, task)) * y <= 0) < result.value
    assert "ramp_loss" in str(result)


def test_the_models_scale_does_not_matter_and_zero_is_vacuous(pair):
    model, data = pair

    def scaled(factor):
        return bounds.certify(model._replace(coef=factor * model.coef), data, kernel_candidates=1)

    assert_close([scaled(1e-13).value, scaled(1e13).value], [scaled(1).value] * 2)
    assert scaled(0).value > 1
    assert scaled(0).vacuous


@pytest.mark.slow
@pytest.mark.parametrize("k", [ovk.RBF, ovk.Linear])
@pytest.mark.parametrize("matrix", [B, np.ones((3, 3))], ids=["full", "singular"])
def test_float32_norms_stay_above_the_true_ones(k, matrix):
    model, _ = fitted(k, matrix, lam=1e-4, dtype=np.float32)
    X, C = np.asarray(model.X, float), np.eye(3)[model.task] * np.asarray(model.coef)[:, None]
    if k is ovk.RBF:
        M = C.T @ rbf(X, X, 1.3) @ C
        products, squared = matrix @ M @ matrix, np.sum(M * matrix)
    else:
        V = np.asarray(model._feature_weights, float)
        products, squared = V.T @ V, np.trace(V @ np.linalg.pinv(matrix) @ V.T)
    assert np.all(_norms.singular_values(model) ** 2 >= np.linalg.eigvalsh(products))
    assert 0.999 * squared <= _norms.coupled_norm(model)[0] ** 2 <= 1.5 * squared


def test_matrix_free_eigenvalue_is_an_upper_bound(pair, monkeypatch):
    monkeypatch.setattr(_norms, "_EXACT_ROWS", 0)
    (X, _, task), data = draw(), pair[1]
    w = 1 / (3 * np.array(SIZES)[task])

    @jax.jit
    def largest(scale):
        sample = Sample.of(ovk.Separable(ovk.RBF(scale), ovk.OutputKernel(B)), data)
        return _norms.largest_eigenvalue(sample, frobenius(sample)[0])

    for scale in (0.01, 0.1, 1.3):
        true = np.linalg.eigvalsh(np.outer(w, w) * rbf(X, X, scale))[-1]
        assert largest(scale) >= true
    assert_close(largest(1.3), true)


@pytest.mark.slow
def test_traced_certificate_has_a_gradient_and_is_nan_for_bad_labels(pair):
    model, data = pair

    def value(scale, Y=data.Y):
        kernel = ovk.Separable(ovk.RBF(scale), ovk.OutputKernel(B))
        moved = model._replace(kernel=kernel), data._replace(Y=Y)
        return bounds.certify(*moved, kernel_candidates=1).value

    assert_close(jax.grad(value)(1.3), (value(1.3 + 1e-6) - value(1.3 - 1e-6)) / 2e-6, 1e-5)
    assert np.isnan(jax.jit(value)(1.3, 2 * data.Y))


def test_refusals(pair):
    model, data = pair
    X, y, task = draw()
    table = np.tile(y[:, None], (1, 3))
    holes = np.where(np.arange(3) == task[:, None], np.nan, table)
    stacked = np.tile(X[:200], (3, 1)), np.tile(y[:200], 3)
    for bad, message in [
        (ovk.dataset(X, table), "share their inputs"),
        (ovk.dataset(X, holes), "share their inputs"),
        (ovk.dataset(*stacked, task=np.arange(600) // 200), "share their inputs"),
        (ovk.dataset(X, y, task=task % 2, num_tasks=3), "no rows"),
        (ovk.dataset(X, y, task=task, weights=1 + np.arange(600) % 2), "weights"),
        (ovk.dataset(X, y > 0, task=task), "labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            bounds.certify(model, bad, kernel_candidates=1)
    for bad, message in [
        (model._replace(intercept=model.intercept + 0.1), "intercept"),
        (model._replace(kernel=model.kernel + model.kernel), "Separable"),
        (model._replace(coef=model.coef * np.nan), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            bounds.certify(bad, data, kernel_candidates=1)
    with pytest.raises(ValueError, match="kernel_candidates"):
        bounds.certify(model, data, kernel_candidates=0)
    with pytest.raises(TypeError, match="kernel_candidates"):
        bounds.certify(model, data)


@pytest.mark.parametrize("step", [1, 0.1, 0.01])
def test_discrete_inputs_that_coincide_by_chance_are_accepted(pair, step):
    X, y, task = draw()
    data = ovk.dataset(np.round(X / step) * step, y, task=task)
    assert np.isfinite(bounds.certify(pair[0], data, kernel_candidates=1).value)


@pytest.mark.slow
@pytest.mark.parametrize(("b", "c"), [(2, 1), (2, 2)])
def test_excess_risk_falls_at_the_predicted_rate(bench, b, c):
    predicted, measured = bench["rates"](b, c)
    assert abs(measured - predicted) < 0.1
    assert abs(measured - b * c / (b * c + 1)) < 0.1


@pytest.mark.slow
def test_theorem_5_holds_where_its_condition_is_met(bench):
    risk, actual = bench["theorem_5"](repeats=2)
    assert risk.guaranteed
    assert not risk.vacuous
    assert max(actual) < risk.value


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
def test_fashion_mnist_certificate_is_not_vacuous(bench):
    _, result, error = bench["certificate"]("squared", lams=(1e-2,))
    assert error < result.value < 0.5


def dense_pac_bayes(model, k, fixed, candidates, delta):
    X, y, task = draw()
    K, C = k(X, X, 1.3), np.eye(3)[task] * np.asarray(model.coef)[:, None]
    margins = y * (K @ C @ B)[np.arange(600), task]
    squared = np.trace(C.T @ K @ C @ (B if fixed else B @ B))
    deviations = np.sqrt(np.diag(K) * (np.diag(B)[task] if fixed else 1))

    def bound(log_scale):
        scale = np.exp(log_scale)
        p = stats.norm.cdf(-scale * margins / deviations).mean()
        most = (scale**2 * squared / 2 + np.log(2 * 600**0.5 * candidates / delta)) / 600
        return 2 * optimize.brentq(
            lambda q: stats.entropy([p, 1 - p], [q, 1 - q]) - most, p, 1 - 1e-15
        )

    return optimize.minimize_scalar(bound, bounds=(-2, 2.5)).fun


@pytest.mark.parametrize(
    ("k", "dense", "fixed"),
    [(ovk.RBF, rbf, False), (ovk.RBF, rbf, True), (ovk.Linear, linear, False)],
)
def test_pac_bayes_matches_a_dense_computation(k, dense, fixed):
    model, data = fitted(k)
    found = bounds.pac_bayes(model, data, kernel_candidates=3, delta=0.1, fixed_coupling=fixed)
    wanted = dense_pac_bayes(model, dense, fixed, 3, 0.1)
    assert wanted <= found.value < wanted * 1.0005
    assert not found.vacuous
    assert pickle.loads(pickle.dumps(found)).value == found.value


@pytest.mark.slow
def test_pac_bayes_is_never_below_the_true_error_with_a_learned_coupling():
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(3))
    X, y, task = draw([20 * size for size in SIZES], seed=1000)
    for seed in range(12):
        rng, rows = np.random.default_rng(seed), draw(seed=seed)
        flips = [np.where(rng.random(len(t)) < 0.04 * seed, -1, 1) for t in (rows[1], y)]
        data = ovk.dataset(rows[0], rows[1] * flips[0], task=rows[2])
        model = ovk.learn_output_kernel(kernel, data, 10.0 ** -(1 + seed % 4)).model
        error = np.mean(np.sign(model.predict(X, task)) != y * flips[1])
        assert error < bounds.pac_bayes(model, data, kernel_candidates=1).value


def test_pac_bayes_has_a_gradient_and_shares_the_refusals(pair):
    model, data = pair

    @jax.jit
    def value(lam, data):
        return bounds.pac_bayes(ovk.fit(model.kernel, data, lam), data, kernel_candidates=1).value

    slope = (value(0.01001, data) - value(0.00999, data)) / 2e-5
    assert_close(jax.grad(value)(0.01, data), slope, 1e-4)
    X, y, task = draw()
    assert np.isnan(value(0.01, ovk.dataset(X, (y + 1) / 2, task=task)))
    with pytest.raises(ValueError, match="intercept"):
        bounds.pac_bayes(fitted(intercept=True)[0], data, kernel_candidates=1)


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
def test_pac_bayes_on_fashion_mnist(bench):
    _, result, error = bench["certificate"]("squared", (1e-3,), bounds.pac_bayes)
    assert error < result.value <= 0.28
