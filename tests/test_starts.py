"""Tuning from poor starts or from none, against scikit-learn's optimum from a good start."""

import warnings

import jax
import numpy as np
import pytest
from reference import assert_close, dense_evidence, make
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import ovkjax as ovk

pytestmark = pytest.mark.slow

Output = ovk.OutputKernel
N = 150
# The inputs' units, the signal, and lengthscales near the best.
SIGNALS = {
    "smooth": ([1, 1], lambda U: np.sin(4 * U[:, 0]) * np.cos(3 * U[:, 1]), [0.5, 0.5]),
    "many cycles": ([300, 1], lambda U: np.sin(120 * U[:, 0]), [4, 100]),
    "badly scaled": ([1e3, 1e-4], lambda U: np.sin(6 * U[:, 0]) + np.sin(9 * U[:, 1]), [4e2, 3e-5]),
}


def r2(found, truth):
    return np.min(1 - np.mean((found - truth) ** 2, 0) / np.var(truth, 0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", SIGNALS)
def test_fifty_starts_far_off_reach_the_best_evidence_or_say_so(name, dtype):
    rng, (units, signal, near) = np.random.default_rng(0), SIGNALS[name]
    U = rng.uniform(size=(N, 2))
    X, y = U * units, signal(U) + 0.1 * rng.normal(size=N)
    prior = 1.0 * kernels.RBF(near, (1e-8, 1e8)) + kernels.WhiteKernel(0.01)
    with warnings.catch_warnings(action="ignore"):  # an input that does not matter has no optimum
        gp = GaussianProcessRegressor(prior, alpha=0).fit(X, y)
    best = -gp.log_marginal_likelihood_value_ / N - (1 + np.log(2 * np.pi)) / 2
    data, reached = ovk.dataset(X.astype(dtype), y.astype(dtype)), 0
    for off in 10 ** rng.uniform(-4, 4, (50, 3)):
        kernel = ovk.Separable(ovk.RBF(near * off[:2]), Output.identity(1))
        with warnings.catch_warnings(record=True, action="always") as told:
            tuned = ovk.tune(kernel, data, 1e-4 * off[2])
        there = N * (tuned.objective - best) < 0.2
        assert tuned.converged == (not told)
        assert there or told
        reached += there and not told
    assert reached >= 45


def in_units(units, n=100):
    rng = np.random.default_rng(0)
    X, new = rng.uniform(0, 6, (n, 1)), np.linspace(0.2, 5.8, 60)[:, None]

    def f(X):
        return np.c_[np.sin(2 * X), np.cos(2 * X)] * units

    return ovk.dataset(X, f(X) + 0.1 * rng.normal(size=(n, 2)) * units), new, f(new)


@pytest.mark.parametrize("output", [Output(np.eye(2)), Output.identity(2)])
def test_outputs_in_different_units_are_each_fitted(output):
    data, new, truth = in_units([1, 1e4])
    kernel = ovk.Separable(ovk.RBF(1.0), output)
    for lam in (None, np.full(2, 1e-3)):
        tuned = ovk.tune(kernel, data, lam)
        assert tuned.converged
        assert r2(tuned.model.predict(new), truth) > 0.99
        assert_close(tuned.objective, ovk.objectives.evidence(tuned.kernel, data, tuned.lam))
        assert_close(tuned.history[-1], tuned.objective)


def test_one_lam_for_outputs_in_different_units_warns_and_names_the_remedy():
    kernel = ovk.Separable(ovk.RBF(1.0), Output(np.eye(2)))
    for unit in (30, 1e4):
        with pytest.warns(ovk.ConvergenceWarning, match="different units.*one for each task"):
            tuned = ovk.tune(kernel, in_units([1, unit])[0], 1e-3)
        assert tuned.lam.shape == ()
        assert not tuned.converged
    assert ovk.tune(kernel, in_units([1, 3])[0], 1e-3).converged


def test_a_task_with_few_rows_takes_its_noise_from_the_others():
    rng = np.random.default_rng(0)
    x, task = rng.uniform(0, 6, 124), np.repeat([0, 1, 2], [60, 60, 4])
    f = np.choose(task, [np.sin(2 * x), 1e3 * np.cos(2 * x), np.sin(2 * x + 1)])
    y = f + rng.normal(size=124) * np.array([0.02, 200, 0.02])[task]
    tuned = ovk.tune(ovk.Separable(ovk.RBF(), Output.identity(3)), ovk.dataset(x, y, task=task))
    assert tuned.converged
    assert tuned.lam[0] < 1e-1 * tuned.lam[1]
    assert_close(tuned.lam[2], np.sqrt(tuned.lam[0] * tuned.lam[1]), 1e-3)
    assert r2(tuned.model.predict(x[:60], task=task[:60]), f[:60]) > 0.999


def test_many_cycles_in_large_data_are_found_from_near_neighbours():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 1600)
    data = ovk.dataset(x, np.sin(1000 * x) + 0.1 * rng.normal(size=1600))
    tuned = ovk.tune(ovk.Separable(ovk.RBF(x.std()), Output.identity(1)), data)
    new = rng.uniform(0, 1, 500)
    assert tuned.converged
    assert r2(tuned.model.predict(new), np.sin(1000 * new)) > 0.9


def test_pure_noise_is_not_converged_in_a_batch_either():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(100, 1)), rng.normal(size=(100, 2))
    kernel = ovk.Separable(ovk.RBF(1.0), Output(np.eye(2)))
    with pytest.warns(ovk.ConvergenceWarning, match="better than noise"):
        assert not ovk.tune(kernel, ovk.dataset(X, noise), 1e-3).converged
    signal = np.c_[np.sin(3 * X), X] + 0.1 * noise
    batch = jax.vmap(lambda Y: ovk.tune(kernel, ovk.dataset(X, Y)))(np.stack([noise, signal]))
    assert batch.converged.tolist() == [False, True]


@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_few_steps_reach_a_stationary_point_of_the_dense_evidence(layout):
    case = make(layout, n=90).but(lengthscale=np.ones(2), B=np.eye(3))
    tuned = ovk.tune(case.kernel(), case.data(), intercept=True)
    assert tuned.converged
    assert tuned.steps <= 25

    def evidence(lengthscale, lam):
        there = case.but(lengthscale=lengthscale, lam=lam, B=tuned.kernel.output.matrix)
        return dense_evidence(there, True, case.mask.ravel())

    best = tuned.kernel.input.lengthscale, tuned.lam
    value, slopes = jax.value_and_grad(evidence, (0, 1))(*best)
    assert_close(tuned.objective, value)
    assert max(np.abs(slope * at).max() for slope, at in zip(slopes, best, strict=True)) < 2e-4


def test_easy_float32_runs_never_warn():
    kernel = ovk.Separable(ovk.RBF(np.ones(3)), Output(np.eye(3)))
    for seed, noise in enumerate([0.1] * 8 + [0.3, 0.03, 0.01, 0]):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(300, 3))
        Y = np.sin(X) @ rng.normal(size=(3, 3)) + noise * rng.normal(size=(300, 3))
        tuned = ovk.tune(kernel, ovk.dataset(np.float32(X), np.float32(Y)), 1e-3)
        assert tuned.converged
        assert r2(tuned.model.predict(X), Y) > 1 - 10 * noise**2 - 1e-3
