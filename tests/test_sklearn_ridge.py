"""`OVKRidge`, against scikit-learn's models and dense solves."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_close
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ovkjax as ovk
from ovkjax.sklearn import OVKRidge

rng = np.random.default_rng(0)
N = 30
X, NEW = rng.normal(size=(N, 2)), rng.normal(size=(7, 2))
Y = np.sin(X @ rng.normal(size=(2, 3))) + rng.normal(0, 0.1, (N, 3))
TASK = np.arange(N) % 3
y = Y[np.arange(N), TASK]
NAMES = np.array(["ash", "birch", "cedar"])
FRAME = pd.DataFrame({"u": X[:, 0], "site": NAMES[TASK], "v": X[:, 1]})
EDGES = np.array([[0, 2.0, 0], [2, 0, 0.5], [0, 0.5, 0]])
GRAPH = pd.DataFrame(EDGES, NAMES, NAMES)


def ours(**settings):
    return OVKRidge(**{"kernel": ovk.RBF(1.0), "lam": 0.01, "intercept": False} | settings)


def theirs(n=N):
    return KernelRidge(kernel="rbf", gamma=0.5, alpha=0.01 * n)


def dense(B):
    """Every task's values at X, from the per-task rows."""
    K = rbf_kernel(X, gamma=0.5)
    coef = np.linalg.solve(K * B[np.ix_(TASK, TASK)] + 0.01 * N * np.eye(N), y)
    return K @ (coef[:, None] * B[TASK])


def close(a, b, tol=1e-9):
    np.testing.assert_allclose(a, b, rtol=0, atol=tol)


def test_weighted_fit_equals_kernel_ridge_in_float64_with_the_flag_off():
    weights = np.arange(N) % 4
    with jax.enable_x64(False):
        model = ours().fit(X, Y, weights)
        predicted = pickle.loads(pickle.dumps(model)).predict(NEW)
        assert not jax.config.jax_enable_x64
    assert type(predicted) is np.ndarray
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(model.model_))
    close(predicted, theirs(weights.sum()).fit(X, Y, weights).predict(NEW))


def test_float32_stays_float32():
    predicted = ours().fit(X.astype("f4"), Y.astype("f4")).predict(NEW)
    assert predicted.dtype == np.float32
    close(predicted, theirs().fit(X, Y).predict(NEW), 1e-4)


def test_linear_kernel_with_an_intercept_equals_ridge():
    predicted = OVKRidge(ovk.Linear(), lam=0.1).fit(X, y + 1000).predict(NEW)
    close(predicted, Ridge(alpha=0.1 * N).fit(X, y + 1000).predict(NEW))


def test_default_kernel_follows_the_units_and_ignores_a_constant_column():
    expected = theirs().set_params(gamma=0.5 / X.var(0).sum()).fit(X, Y).predict(X)
    wide = np.c_[1e6 * X, np.full(N, 7.0)]
    close(ours(kernel=None).fit(wide, Y).predict(wide), expected)


def test_gaps_in_fit_and_score():
    gappy = pd.DataFrame(Y, columns=NAMES).astype("Float64")
    gappy.iloc[::4, 1] = pd.NA
    seen = np.arange(N) % 4 > 0
    model = ours().fit(X, gappy)
    predicted = model.predict(X)
    close(predicted[:, 1], theirs().fit(X[seen], Y[seen, 1]).predict(X))
    each = [r2_score(Y[r, t], predicted[r, t]) for t, r in enumerate([..., seen, ...])]
    close(model.score(X, gappy), np.mean(each))
    close(model.score(X, gappy[NAMES[::-1]]), np.mean(each))
    close(model.score(X, np.ma.masked_array(Y, gappy.isna())), np.mean(each))
    with pytest.raises(ValueError, match="lacks the columns ash"):
        model.score(X, gappy.rename(columns={"ash": "elm"}))


def test_pipeline_grid_search_and_cross_val_predict():
    folds = cross_val_predict(make_pipeline(StandardScaler(), ours()), X, Y, cv=3)
    close(folds, cross_val_predict(make_pipeline(StandardScaler(), theirs(20)), X, Y, cv=3))
    search = GridSearchCV(ours(), {"kernel": [ovk.RBF(0.5), ovk.RBF(2.0)]}, cv=3).fit(X, Y)
    peer = GridSearchCV(theirs(20), {"gamma": [2, 0.125]}, cv=3).fit(X, Y)
    close(search.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"])


@pytest.mark.parametrize(
    "labels",
    [
        NAMES,
        [30, -4, 7],
        [0.5, 2.5, 1.5],
        [2**62, 2**62 + 1, 2**62 + 2],
        ["1", 2, (1, 2)],
        pd.to_datetime(["2020-01-03", "2020-01-01", "2020-01-02"]),
        pd.to_datetime(["2020-01-03", "2020-01-01", "2020-01-02"], utc=True),
        pd.Categorical(["z", "x", "y"], ["unused", "x", "y", "z"]),
    ],
)
def test_task_labels_of_any_type(labels):
    frame = FRAME.assign(site=pd.Series(labels).iloc[TASK].reset_index(drop=True))
    model = ours(task_column="site", output="mean", eta=0.5).fit(frame, y)
    expected = dense(np.linalg.inv(1.5 * np.eye(3) - 1 / 3))[np.arange(N), TASK]
    close(model.predict(frame), expected)
    close(model.predict(frame.iloc[[4]]), expected[[4]])
    assert len(model.tasks_) == 3


def test_task_column_in_arrays_lists_and_pipelines():
    expected = dense(np.eye(3))[np.arange(N), TASK]
    for table in (np.c_[X, TASK], FRAME[["u", "v", "site"]].to_numpy().tolist()):
        close(ours(task_column=-1).fit(table, y).predict(table), expected)
    folds = cross_val_predict(make_pipeline(ours(task_column="site")), FRAME, y, cv=3)
    rows = np.flatnonzero(TASK[10:] == 0) + 10
    close(folds[:10:3], theirs(20).fit(X[rows], y[rows]).predict(X[:10:3]))


def test_unseen_task():
    query = FRAME.assign(site=["elm", *FRAME.site[1:]])
    model = ours(task_column="site").fit(FRAME, y)
    with pytest.raises(ValueError, match=r'not seen in training: elm.*unseen_task="average"'):
        model.predict(query)
    values = dense(np.eye(3))
    expected = np.r_[values[0].mean(), values[np.arange(N), TASK][1:]]
    close(model.set_params(unseen_task="average").predict(query), expected)


def test_a_task_with_no_weight_is_unseen():
    model = ours(task_column="site").fit(FRAME, y, TASK > 0)
    assert list(model.tasks_) == ["birch", "cedar"]


def test_graph_is_matched_by_name():
    B = np.linalg.inv(np.diag(EDGES.sum(1) + 0.1) - EDGES)
    jumbled = GRAPH.iloc[[2, 0, 1], [1, 2, 0]]
    for graph in (jumbled, EDGES):
        model = ours(task_column="site", task_graph=graph).fit(FRAME, y)
        close(model.predict(FRAME), dense(B)[np.arange(N), TASK])
    order = [1, 0, 2]
    model = ours(task_graph=jumbled).fit(X, pd.DataFrame(Y, columns=NAMES).iloc[:, order])
    G = np.kron(rbf_kernel(X, gamma=0.5), B)
    expected = (G @ np.linalg.solve(G + 0.01 * N * np.eye(3 * N), Y.ravel())).reshape(N, 3)
    close(model.predict(X), expected[:, order])


def test_graph_predicts_a_task_without_rows():
    rows, B = TASK > 0, np.linalg.inv(np.diag(EDGES.sum(1) + 0.1) - EDGES)
    model = ours(task_column="site", task_graph=GRAPH).fit(FRAME[rows], y[rows])
    G = rbf_kernel(X, gamma=0.5) * B[np.ix_(TASK, TASK)]
    coef = np.linalg.solve(G[np.ix_(rows, rows)] + 0.2 * np.eye(20), y[rows])
    close(model.predict(FRAME), G[:, rows] @ coef)


@pytest.mark.slow
def test_penalty_and_whole_kernels_equal_the_pure_functions():
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(3))
    learned = ovk.learn_output_kernel(kernel, ovk.dataset(X, Y), 0.01)
    model = ours(output=ovk.penalties.TraceInverse()).fit(X, Y)
    close(model.predict(NEW), learned.model.predict(NEW), 1e-7)
    close(ours(kernel=learned.kernel).fit(X, Y).predict(NEW), learned.model.predict(NEW), 1e-7)


def test_a_failed_solve_warns():
    with pytest.warns(ovk.ConvergenceWarning, match="did not converge"):
        ours(lam=1e-8, solver=ovk.CG(max_iter=1, rank=1)).fit(X, Y)


@pytest.mark.parametrize(
    ("settings", "table", "target", "message"),
    [
        ({"task_column": "nope"}, FRAME, y, "no such column"),
        ({"task_column": "site"}, X, y, "no column names"),
        ({"task_column": 3}, FRAME, y, "position among 3"),
        ({"task_column": "site"}, FRAME.assign(site=[None, *FRAME.site[1:]]), y, "missing values"),
        ({"task_column": 2}, np.c_[X, np.where(TASK, TASK, np.nan)], y, "missing values"),
        ({"task_column": 1, "task_graph": GRAPH.iloc[:2, :2]}, FRAME, y, "name the tasks cedar"),
        ({"task_column": 1, "task_graph": GRAPH.iloc[:2]}, FRAME, y, "each task once"),
        ({"task_graph": GRAPH}, X, Y, "does not name the tasks 0, 1, 2"),
        ({"task_graph": GRAPH}, X, pd.DataFrame(Y[:, :2], columns=NAMES[:2]), "names cedar"),
        ({"task_graph": EDGES}, X, Y[:, :2], "have 2 tasks"),
        ({"task_graph": EDGES, "output": "mean"}, X, Y, "give one"),
        ({"output": "learn"}, X, Y, "output must be"),
        ({"kernel": "rbf"}, X, Y, "kernel must be"),
        ({"unseen_task": "mean"}, X, Y, "unseen_task must be"),
        ({"lam": 0}, X, Y, "lam must be positive"),
        ({}, X, Y * np.nan, "no observed value"),
        ({}, X, Y + np.inf, "infinity"),
    ],
)
def test_bad_input(settings, table, target, message):
    with pytest.raises(ValueError, match=message):
        ours(**settings).fit(table, target)


def test_a_failed_refit_leaves_the_old_model():
    model = ours().fit(X, Y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="lam"):
        model.set_params(lam=-1).fit(X, Y[:, :2])
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_search_over_a_kernels_own_argument():
    X = np.random.default_rng(0).normal(size=(32, 2))
    y, scales = np.sin(2 * X[:, 0]), [0.1, 1.0, 30.0]
    inner = GridSearchCV(OVKRidge(ovk.RBF()), {"kernel__lengthscale": scales}, cv=2).fit(X, y)
    whole = GridSearchCV(OVKRidge(), {"kernel": [*map(ovk.RBF, scales)]}, cv=2).fit(X, y)
    assert_close(*(search.cv_results_["mean_test_score"] for search in (inner, whole)))
    with pytest.raises(ValueError, match="no argument 'gamma'"):
        OVKRidge(ovk.RBF()).set_params(kernel__gamma=1.0)


def test_a_labelled_lam_is_matched_by_name():
    X = np.random.default_rng(0).normal(size=(32, 2))
    Y = pd.DataFrame(np.sin(X), columns=["b", "a"])
    named = OVKRidge(lam=pd.Series({"a": 1e-4, "b": 10.0}), output="independent").fit(X, Y)
    assert_close(named.predict(X), OVKRidge(lam=[10.0, 1e-4]).fit(X, Y).predict(X))
    with pytest.raises(ValueError, match="does not name the tasks b"):
        OVKRidge(lam={"a": 1.0, "c": 1.0}).fit(X, Y)
