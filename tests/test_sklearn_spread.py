"""The regressors' standard deviations and intervals."""

import pickle

import numpy as np
import pytest
from fixtures import load
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GroupKFold

import ovkjax as ovk
from ovkjax.sklearn import OVKClassifierCV, OVKRidge, OVKRidgeCV

pytestmark = pytest.mark.slow

NOISE = np.array([0.1, 300.0, 0.0])


def table(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-3, 3, (n, 1))
    return X, np.c_[np.sin(X), 1000 * np.cos(X), 7 + 0 * X] + NOISE * rng.normal(size=(n, 3))


def test_the_deviation_is_scikit_learns():
    (X, Y), new = table(40, 0), table(5, 1)[0]
    ridge = OVKRidge(ovk.RBF(1.0), lam=1e-3, intercept=False).fit(X, Y[:, 0])
    kernel = kernels.RBF(1.0) + kernels.WhiteKernel(0.04)
    peer = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, Y[:, 0])
    mean, deviation = peer.predict(new, return_std=True)
    amplitude = peer.alpha_ @ Y[:, 0] / 40
    np.testing.assert_allclose(ridge.predict(new, True), [mean, amplitude**0.5 * deviation], 1e-8)


def test_each_output_is_in_its_own_units():
    X, Y = table(300, 0)
    Y[:100, 0] = np.nan
    model, (new, truth) = OVKRidgeCV().fit(X, Y), table(2000, 1)
    state = set(vars(model))
    mean, deviation = model.predict(new, return_std=True)
    np.testing.assert_array_equal(mean, model.predict(new))
    np.testing.assert_allclose(np.median(deviation, 0), NOISE, rtol=0.2)
    low, high = model.predict_interval(new, coverage=0.8)
    np.testing.assert_allclose(
        np.mean((low <= truth) & (truth <= high), 0), [0.8, 0.8, 1], atol=0.07
    )
    assert set(vars(model)) == state
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(new, True)[1], deviation)


def test_intervals_hold_under_a_wrong_lambda_and_for_thin_and_new_tasks():
    def rows(n, seed):
        rng = np.random.default_rng(seed)
        x, task = rng.uniform(-3, 3, n), np.arange(n) % 2
        return np.c_[x, task], np.sin(x) + np.where(task, 1, 0.1) * rng.standard_t(3, n)

    (X, y), (new, truth) = rows(800, 0), rows(4000, 1)
    X[:3, 1] = 2
    model = OVKRidge(lam=0.1, task_column=1, unseen_task="average").fit(X, y)
    low, high = model.predict_interval(new)
    inside = ((low <= truth) & (truth <= high)).reshape(-1, 2)
    np.testing.assert_allclose(inside.mean(0), 0.9, atol=0.045)
    low, high = model.predict_interval([[0.0, 2], [0.0, 9]])
    assert np.isfinite(high - low).all()


def test_a_refit_has_its_own_spread_and_keeps_its_own_copy():
    X, Y = table(40, 0)
    y = Y[:, 0].copy()
    ridge = OVKRidge().fit(X, y)
    y *= 10
    before = ridge.predict(X, True)[1]
    np.testing.assert_allclose(ridge.fit(X, y).predict(X, True)[1], 10 * before)


def test_too_few_rows_and_bad_requests():
    X, Y = table(6, 0)
    ridge = OVKRidge().fit(X, Y[:, 0])
    with pytest.warns(UserWarning, match="needs 9 held-out rows"):
        assert np.isinf(ridge.predict_interval(X)).all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        ridge.predict_interval(X, 95)
    old = load("estimator_ridge_cv")
    with pytest.raises(ValueError, match="Call fit again"):
        old.predict(np.zeros((1, old.n_features_in_)), return_std=True)


def test_unlabelled_rows_count_in_the_deviation_as_they_do_in_the_fit():
    X, Y = table(440, 0)
    y = np.where(np.arange(440) < 40, Y[:, 0], np.nan)
    found = OVKRidge(ovk.RBF(1.0), lam=1e-3).fit(X, y).predict(X, True)
    same = OVKRidge(ovk.RBF(1.0), lam=11e-3).fit(X[:40], y[:40]).predict(X, True)
    np.testing.assert_allclose(found, same, 1e-6)


def test_a_band_follows_the_noise_and_stays_positive():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (4300, 1))
    y = (1 + 20 * x[:, 0]) * np.exp(0.4 * rng.normal(size=4300))
    low, high = OVKRidgeCV().fit(x[:300], y[:300]).predict_interval(x)
    inside = (low < y) & (y < high)
    assert 0.8 < inside[x[:, 0] < 0.2].mean() < 0.99
    assert 0.8 < inside[x[:, 0] > 0.8].mean() < 0.99
    assert low.min() > 0


def test_bands_and_probabilities_are_judged_on_the_given_groups():
    def grouped(count, seed):
        rng, group = np.random.default_rng(seed), np.arange(count).repeat(6)
        X = rng.normal(size=(count, 3))[group] + 0.01 * rng.normal(size=(len(group), 3))
        return X, rng.normal(size=count)[group] + 0.01 * rng.normal(size=len(group)), group

    (X, y, groups), (new, truth, _) = grouped(30, 0), grouped(200, 1)
    low, high = OVKRidgeCV(cv=GroupKFold(5)).fit(X, y, groups=groups).predict_interval(new)
    assert np.mean((low < truth) & (truth < high)) > 0.75
    coins = OVKClassifierCV(cv=GroupKFold(5)).fit(X, y > 0, groups=groups)
    assert coins.predict_proba(new).max(1).mean() < 0.7
