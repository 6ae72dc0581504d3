"""`OVKClassifier`, against scikit-learn's linear models."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

import ovkjax as ovk
from ovkjax.sklearn import OVKClassifier

rng = np.random.default_rng(0)
N = 60
X = rng.normal(size=(N, 2))
SCORES = X @ rng.normal(size=(2, 3)) + rng.normal(size=(N, 3))
CLASSES = np.array(["ash", "birch", "cedar"])[SCORES.argmax(1)]
LABELS = (SCORES > 0).astype(int)
C = 1 / (2 * N * 0.01)


def ours(**settings):
    return OVKClassifier(ovk.Linear(), lam=0.01, **settings)


def logistic():
    return LogisticRegression(C=C, tol=1e-12, solver="newton-cholesky")


def close(a, b, tol=1e-6):
    np.testing.assert_allclose(a, b, rtol=0, atol=tol)


def test_multiclass_equals_one_against_the_rest():
    model, peer = ours().fit(X, CLASSES), OneVsRestClassifier(logistic()).fit(X, CLASSES)
    close(model.predict_proba(X), peer.predict_proba(X))
    assert (model.predict(X) == peer.predict(X)).all()
    assert model.score(X, CLASSES) == peer.score(X, CLASSES)


def test_multilabel_with_gaps():
    gappy = LABELS.astype(float)
    gappy[::3, 0] = np.nan
    model = ours().fit(X, gappy)
    for t, rows in enumerate(~np.isnan(gappy).T):
        peer = logistic().fit(X[rows], LABELS[rows, t])
        close(model.predict_proba(X)[:, t], peer.predict_proba(X)[:, 1])
    right = model.predict(X) == LABELS
    right[::3, 0] = True
    assert model.score(X, gappy) == pytest.approx(right.all(1).mean())


def test_multilabel_keeps_the_coding_of_y():
    signs = ours().fit(X, 2 * LABELS - 1).predict(X)
    flags = ours().fit(X, LABELS > 0).predict(X)
    assert flags.dtype == bool
    assert (signs == 2 * flags - 1).all()


def test_binary_per_task_with_unlabelled_rows():
    task = np.arange(N) % 2
    frame = pd.DataFrame(X, columns=["u", "v"]).assign(field=np.array(["n", "s"])[task])
    y = np.array(["no", "yes"], object)[LABELS[np.arange(N), task]]
    y[:4] = None
    model = ours(task_column="field").fit(frame, y)
    for t in range(2):
        rows = np.arange(4 + t, N, 2)
        peer = logistic().fit(X[rows], y[rows])
        close(model.predict_proba(frame)[rows], peer.predict_proba(X[rows]))
    assert model.score(frame, list(y)) == pytest.approx(np.mean(model.predict(frame)[4:] == y[4:]))


@pytest.mark.parametrize(
    ("loss", "peer"),
    [("hinge", SVC(C=C, kernel="linear", tol=1e-9)), ("squared", RidgeClassifier(alpha=0.01 * N))],
)
def test_other_losses(loss, peer):
    model = ours(loss=loss).fit(X, LABELS[:, 0])
    close(model.decision_function(X), peer.fit(X, LABELS[:, 0]).decision_function(X), 1e-4)
    assert not hasattr(model, "predict_proba")


@pytest.mark.parametrize(
    ("settings", "table", "y", "message"),
    [
        ({}, X, np.ones(N), "only one class"),
        ({}, X, SCORES[:, 0], "Unknown label type"),
        ({}, X, 2 * LABELS, "must hold 0 and 1"),
        ({"loss": "zero-one"}, X, CLASSES, "loss must be"),
        ({"task_column": 2}, np.c_[X, LABELS[:, 0]], LABELS[:, 0], 'intercept="shared"'),
    ],
)
def test_bad_input(settings, table, y, message):
    with pytest.raises(ValueError, match=message):
        ours(**settings).fit(table, y)
