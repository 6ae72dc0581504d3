"""`OVKClassifierCV` where the true probabilities are known, and class weights."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold

import ovkjax as ovk
from ovkjax.sklearn import OVKClassifier, OVKClassifierCV

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
X, NEW = rng.uniform(-2, 2, (2, 250, 1))
DRAWS = rng.random((250, 3))


def chances(X):
    return softmax(2 * np.c_[np.sin(2 * X), X, 0 * X], 1)


CLASSES = np.array(["a", "b", "c"])[np.argmax(DRAWS[:, :1] < chances(X).cumsum(1), 1)]


def test_several_classes_are_calibrated():
    fitted = OVKClassifierCV().fit(X, CLASSES)
    found = fitted.predict_proba(NEW)
    assert abs(found - chances(NEW)).mean() < 0.07
    np.testing.assert_array_equal(fitted.predict(NEW), fitted.classes_[found.argmax(1)])


def test_two_classes_are_calibrated_and_weights_multiply_the_odds():
    plain = OVKClassifierCV().fit(X, CLASSES == "b")
    assert abs(plain.predict_proba(NEW)[:, 1] - chances(NEW)[:, 1]).mean() < 0.07
    weighted = OVKClassifierCV(class_weight={True: 5.0}).fit(X, CLASSES == "b")
    change = weighted.decision_function(NEW) - plain.decision_function(NEW)
    np.testing.assert_allclose(change, np.log(5))


def test_a_rare_label_is_found():
    Y = (expit(np.c_[3 * X, 1.5 * X - 4, -3 * X]) > DRAWS).astype(int)
    fitted = OVKClassifierCV().fit(X, Y)
    assert fitted.predict_proba(X)[:, 1].max() < 0.5
    assert f1_score(Y[:, 1], fitted.predict(X)[:, 1]) > 0.15
    assert fitted.thresholds_[0] == fitted.thresholds_[2] == 0.5


@pytest.mark.parametrize("y", [CLASSES == "b", CLASSES], ids=["two", "three"])
def test_tasks_borrow_from_each_other(y):
    task = np.arange(250) % 10
    fitted = OVKClassifierCV(task_column=1).fit(np.c_[X, task], y)
    assert fitted.coupling_ == "mean"
    assert abs(fitted.predict_proba(np.c_[NEW, task])[:, 1] - chances(NEW)[:, 1]).mean() < 0.1


@pytest.mark.parametrize("weight", ["balanced", {0: 1.0, 1: 4.0}])
def test_class_weights_agree_with_logistic_regression(weight):
    Y = np.c_[CLASSES == "a", CLASSES == "b"].astype(int)
    for y in Y.T:
        peer = LogisticRegression(C=1.0, class_weight=weight, tol=1e-10).fit(X, y)
        total = 250 if weight == "balanced" else np.sum(np.where(y, 4, 1))
        ours = OVKClassifier(ovk.Linear(), lam=0.5 / total, class_weight=weight).fit(X, y)
        np.testing.assert_allclose(ours.predict_proba(NEW), peer.predict_proba(NEW), atol=1e-5)
    ours.set_params(lam=1e-9)
    alone = ours.fit(X, Y[:, 1]).predict_proba(NEW)[:, 1]
    np.testing.assert_allclose(ours.fit(X, Y).predict_proba(NEW)[:, 1], alone, atol=1e-5)


@pytest.mark.parametrize("weight", ["even", {"a": -1.0}, [1, 2, 3]])
def test_bad_class_weights(weight):
    with pytest.raises(ValueError, match="class_weight"):
        OVKClassifier(class_weight=weight).fit(X, CLASSES)


def test_a_lower_squared_error_does_not_buy_more_mistakes():
    """On digits a lengthscale for each pixel has the lower error, and nearly twice the mistakes."""
    X, y = load_digits(return_X_y=True)
    train, test = next(StratifiedKFold(3, shuffle=True, random_state=0).split(X, y))
    fitted = OVKClassifierCV().fit(X[train], y[train])
    assert np.mean(fitted.predict(X[test]) == y[test]) > 0.985
