"""Cycles, gaps, several targets for each task, and rows or tasks that come later."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import ovkjax as ovk
from ovkjax._auto.rows import Rows
from ovkjax._auto.validation import Trials
from ovkjax.sklearn import OVKRidge, OVKRidgeCV

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
x, SITE = rng.uniform(-2, 2, 120), np.array(list("bcdefg"))[np.arange(120) % 6]
TABLE = pd.DataFrame({"x": x, "site": SITE})
TRUTH = np.c_[np.sin(2 * x) + 0.1 * (np.arange(120) % 6), 1e3 * np.cos(x)]
Y = pd.DataFrame(TRUTH + rng.normal(size=(120, 2)) * [0.05, 100], columns=["height", "mass"])


def test_outputs_with_many_cycles_beside_slow_ones():
    own = np.random.default_rng(1)
    x = own.uniform(0, 1, (200, 1))
    truth = np.c_[np.sin(3 * x), np.sin(90 * x), x**2]
    fitted = OVKRidgeCV().fit(x[:150], truth[:150] + 0.1 * own.normal(size=(150, 3)))
    assert r2_score(truth[150:], fitted.predict(x[150:]), multioutput="raw_values").min() > 0.95


def test_a_long_gap_is_judged_as_a_long_gap():
    t = np.arange(200.0)[:, None]
    entries = t * [1, 1, 1]
    entries[20:50, 1] = np.nan
    masks = Trials.of(Rows(t, entries, None, np.ones(200), 3), None).masks
    assert len(masks) == 3
    for train, test in masks:
        assert test.sum(0).tolist() == [0, 30, 0]
        assert np.ptp(t[test[:, 1]]) == 29
        assert not (train & test).any()


@pytest.mark.parametrize("small", [False, True])
def test_tasks_in_other_units_are_each_fitted(small):
    task = np.arange(120) % 10 if small else np.repeat([0, 1, 2], [54, 54, 12])
    unit = np.where(task % 2, 1e3, 1)
    y = unit * (np.sin(2 * x) + 0.05 * rng.normal(size=120))
    predicted = OVKRidgeCV(task_column=1).fit(np.c_[x, task], y).predict(np.c_[x, task])
    assert r2_score(np.sin(2 * x), predicted / unit) > 0.99


def test_several_targets_with_given_settings_are_separate_fits():
    ridge = OVKRidge(ovk.RBF(1.0), output="mean", task_column="site", unseen_task="average")
    new = TABLE.assign(site=np.where(x > 1, "z", SITE))
    expected = np.transpose([ridge.fit(TABLE, Y[name]).predict(new) for name in Y])
    np.testing.assert_allclose(ridge.fit(TABLE, Y).predict(new), expected, rtol=1e-6, atol=1e-6)
    assert ridge.score(TABLE, Y[["mass", "height"]]) == ridge.score(TABLE, Y)


def test_several_targets_are_tuned_and_grow():
    fitted = OVKRidgeCV(task_column="site", cv=3).fit(TABLE, Y.where(rng.random(Y.shape) > 0.1))
    assert fitted.coupling_ == "mean"
    assert r2_score(TRUTH, fitted.predict(TABLE), multioutput="raw_values").min() > 0.97
    low, high = fitted.predict_interval(TABLE)
    assert np.all(np.mean((low < Y) & (high > Y), 0) > 0.8)
    fitted.partial_fit(TABLE[:3].assign(site="a"), Y[:3])
    predicted = fitted.predict(TABLE.assign(site="a"))
    assert r2_score(TRUTH, predicted, multioutput="raw_values").min() > 0.8


def test_partial_fit_with_given_settings_is_a_fit_to_all_rows():
    ridge, late = OVKRidge(output="mean", task_column="site"), (SITE == "c") | (x > 1)
    expected = ridge.fit(TABLE, Y["height"]).predict(TABLE)
    ridge.fit(TABLE[~late], Y["height"][~late]).partial_fit(TABLE[late], Y["height"][late])
    np.testing.assert_allclose(ridge.predict(TABLE), expected, atol=1e-8)
    with pytest.raises(ValueError, match="inconsistent"):
        ridge.partial_fit(TABLE.assign(site="new"), [1.0])
    assert list(ridge.tasks_) == list("bcdefg")


def test_partial_fit_keeps_the_kernel_and_a_new_task_borrows():
    fitted = OVKRidgeCV(task_column="site").partial_fit(TABLE, Y["height"])
    kernel, before = repr(fitted.model_.kernel.input), fitted.predict(TABLE)
    few = pd.DataFrame({"x": [-1.0, 0.0, 1.0], "site": "a"})
    fitted.partial_fit(few, np.sin(2 * few.x) + 0.4)
    fitted.partial_fit(few.assign(site="h"), 1e4 * np.sin(2 * few.x))
    assert list(fitted.tasks_) == list("abcdefgh")
    assert repr(fitted.model_.kernel.input) == kernel
    assert fitted.score(TABLE.assign(site="a"), np.sin(2 * x) + 0.4) > 0.95
    np.testing.assert_allclose(fitted.predict(TABLE), before, atol=0.1)


def test_partial_fit_takes_a_new_column_of_y():
    fitted = OVKRidgeCV().fit(TABLE[["x"]][:60], Y[:60])
    before = fitted.predict(TABLE[["x"]], return_std=True)[1]
    fitted.partial_fit(TABLE[["x"]][60:], Y[60:].assign(width=2 * Y.height)[["width", "mass"]])
    assert list(fitted.tasks_) == ["height", "mass", "width"]
    assert fitted.score(TABLE[["x"]], np.c_[TRUTH, 2 * TRUTH[:, 0]]) > 0.9
    assert np.all(fitted.predict(TABLE[["x"]], return_std=True)[1][:, :2] < 1.3 * before)


def test_partial_fit_tunes_again_once_its_data_are_outgrown():
    X, y = np.c_[x, x[::-1]], np.sin(2 * x) + x[::-1]
    fitted = OVKRidgeCV().partial_fit(X[:1], y[:1]).partial_fit(X[1:], y[1:])
    np.testing.assert_allclose(fitted.predict(X), OVKRidgeCV().fit(X, y).predict(X))
    fitted.fit(X * [1, 0], np.sin(2 * x)).partial_fit(X[:30], y[:30])
    assert fitted.score(X[30:], y[30:]) > 0.9
    with pytest.warns(UserWarning, match="y holds -9999"):
        fitted.partial_fit(X[30:32], [-9999, y[31]])
    assert fitted.score(X[30:], y[30:]) > 0.9
