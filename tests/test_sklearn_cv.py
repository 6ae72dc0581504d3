"""`OVKRidgeCV` on data whose structure is known."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_validate

import ovkjax as ovk
from ovkjax._auto import choose, members, validation
from ovkjax._auto.candidates import SHAPES, Candidate
from ovkjax._auto.rows import Rows
from ovkjax._auto.scaling import canonical
from ovkjax._auto.validation import Trials
from ovkjax._solvers import limits, plans
from ovkjax.sklearn import OVKRidgeCV

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
X, NEW = rng.uniform(-2, 2, (90, 3)), rng.uniform(-2, 2, (90, 3))


def unrelated(X):
    return np.c_[np.sin(2 * X[:, 0]), np.cos(2 * X[:, 1])]


Y = unrelated(X) + rng.normal(0, 0.1, (90, 2))


@pytest.fixture(scope="module")
def model():
    with jax.enable_x64(False):
        return OVKRidgeCV().fit(X, Y)


def test_finds_the_relevant_inputs_and_keeps_unrelated_outputs_apart(model):
    assert model.score(NEW, unrelated(NEW)) > 0.95
    assert model.lengthscale_[2] > 5 * model.lengthscale_[:2].max()
    assert model.coupling_ == "independent"
    assert "independent tasks" in model.summary_.splitlines()[0]
    assert len(model.candidates_) == len(model.errors_) > 3


def test_predictions_are_the_weighted_mean_of_dense_solves(model):
    expected, parts = np.zeros((90, 2)), model._members()
    for weight, units, fitted in parts:
        for t in range(2):
            Z, ones = units.inputs(X), np.ones((90, 1))
            K = sum(term.output.matrix[t, t] * term.input(Z) for term in fitted.kernel.terms)
            system = np.block([[K + 90 * fitted.lam * np.eye(90), ones], [ones.T, 0]])
            solution = np.linalg.solve(system, np.append(Y[:, t], 0))
            expected[:, t] += weight * (K @ solution[:-1] + solution[-1])
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-8)
    assert parts[0].model is model.model_
    assert parts[0].weight == max(part.weight for part in parts)
    assert model.lam_ == model.model_.lam


def test_state_is_plain_and_pickles(model):
    leaves = jax.tree.leaves(vars(model))
    assert all(isinstance(leaf, np.ndarray | str | float | int) for leaf in leaves)
    assert (pickle.loads(pickle.dumps(model)).predict(NEW) == model.predict(NEW)).all()


def test_units_and_row_order_do_not_matter(model):
    units = np.array([1e-9, 1e9])
    other = OVKRidgeCV().fit((X * [1e6, 1, 1e-6] + [1.7e9, 0, 0])[::-1], (Y * units)[::-1])
    predicted = other.predict(NEW * [1e6, 1, 1e-6] + [1.7e9, 0, 0]) / units
    np.testing.assert_allclose(predicted, model.predict(NEW), atol=1e-4)


def test_copies_of_rows_are_weights():
    copies = np.arange(90) % 3 + (np.arange(90) > 20)
    weighted = OVKRidgeCV().fit(X, Y, copies).predict(NEW)
    repeated = OVKRidgeCV().fit(X.repeat(copies, 0), Y.repeat(copies, 0)).predict(NEW)
    np.testing.assert_allclose(weighted, repeated, atol=1e-9)


def test_separate_measurements_that_agree_are_not_merged():
    levels = np.arange(40.0)[:, None]
    rows, places = canonical(Rows(levels % 2, (levels % 3 > 0) * 1.0, None, np.ones(40), 1))
    assert rows.size == 40
    assert (rows.X[places] == levels % 2).all()


def test_constant_inputs_and_outputs():
    fitted = OVKRidgeCV().fit(np.c_[X[:, :2], np.full(90, 0.1)], np.c_[Y, np.full(90, 0.3)])
    predicted = fitted.predict(NEW)
    assert fitted.lengthscale_[2] == np.inf
    assert r2_score(unrelated(NEW), predicted[:, :2]) > 0.95
    np.testing.assert_allclose(predicted[:, 2], 0.3, atol=1e-12)
    assert (OVKRidgeCV().fit(X[:1], [4.0]).predict(NEW) == 4).all()


def test_noise_is_not_fitted():
    noise = np.random.default_rng(1).normal(size=(90, 2))
    assert OVKRidgeCV().fit(X, noise).predict(NEW).std(0).max() < 0.3


def test_exact_data_are_fitted_without_a_warning():
    W = np.array([[1.0, 2], [0, -1], [3, 1]])
    np.testing.assert_allclose(OVKRidgeCV().fit(X, X @ W).predict(NEW), NEW @ W, atol=1e-3)


def test_a_coupling_fills_a_gap():
    rng, x = np.random.default_rng(1), np.linspace(0, 10, 64)[:, None]
    truth = np.sin(2 * x) * [1, -50]
    gappy = truth + rng.normal(size=truth.shape) * [0.2, 1]
    gappy[20:44, 0] = np.nan
    fitted = OVKRidgeCV().fit(x, gappy)
    assert fitted.coupling_ == "learned"
    assert "held-out entries" in fitted.summary_
    assert r2_score(truth[20:44, 0], fitted.predict(x)[20:44, 0]) > 0.95


def test_many_small_tasks_share_their_mean():
    rng, task = np.random.default_rng(2), np.arange(120) % 30
    x, offsets = rng.uniform(-2, 2, (2, 120)), rng.normal(size=30)
    train, test = (pd.DataFrame({"x": v, "site": [f"s{t}" for t in task]}) for v in x)
    truth = np.sin(2 * x) + offsets[task]
    fitted = OVKRidgeCV(task_column="site", unseen_task="average")
    fitted.fit(train, truth[0] + rng.normal(0, 0.1, 120))
    assert fitted.coupling_ == "mean"
    assert fitted.score(test, truth[1]) > 0.97
    new = fitted.predict(test.assign(site="new"))
    assert r2_score(np.sin(2 * x[1]) + offsets.mean(), new) > 0.95


def test_a_graph_that_knows_the_clusters_wins():
    rng, task, names = np.random.default_rng(3), np.arange(120) % 30, np.arange(100, 132)
    x, sign = rng.uniform(-2, 2, 120), 1 - 2 * (names % 2)
    graph = pd.DataFrame(np.equal.outer(sign, sign) * 1.0, names, names).iloc[::-1]
    y = sign[task] * np.sin(2 * x) + rng.normal(0, 0.1, 120)
    fitted = OVKRidgeCV(task_column=1, task_graph=graph).fit(np.c_[x, names[task]], y)
    assert fitted.coupling_ == "graph"
    assert fitted.score(np.c_[x, np.full(120, 131)], -np.sin(2 * x)) > 0.9


def test_large_tasks_keep_their_own_units():
    rng, task = np.random.default_rng(4), np.arange(120) % 2
    x = rng.uniform(-2, 2, 120)
    y = (np.sin(2 * x) + rng.normal(0, 0.1, 120)) * np.where(task, -1e4, 1) + 50 * task
    fitted = OVKRidgeCV(task_column=0).fit(np.c_[task, x], y)
    assert fitted.score(np.c_[0 * task, x], np.sin(2 * x)) > 0.98
    assert fitted.score(np.c_[0 * task + 1, x], 50 - 1e4 * np.sin(2 * x)) > 0.98


@pytest.mark.parametrize("cv", [3, GroupKFold(3), TimeSeriesSplit(3)])
def test_given_splits(cv):
    groups = np.arange(90) // 10 if isinstance(cv, GroupKFold) else None
    fitted = OVKRidgeCV(cv=cv).fit(X, Y, groups=groups)
    assert "on the given splits" in fitted.summary_
    assert fitted.score(NEW, unrelated(NEW)) > 0.95


def test_groups_reach_the_splitter_by_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"cv": GroupKFold(2), "params": {"groups": np.arange(90) // 10}}
        found = cross_validate(OVKRidgeCV(cv=GroupKFold(3)), X, Y, error_score="raise", **options)
        assert not OVKRidgeCV().get_metadata_routing().consumes("fit", ["groups"])
    assert found["test_score"].min() > 0.7


@pytest.mark.parametrize(
    ("layout", "route"), [("complete", "nystrom"), ("masked", "cg"), ("per-task", "cg")]
)
def test_large_data_are_compared_on_a_sample_and_tuned_on_all_rows(monkeypatch, layout, route):
    monkeypatch.setattr(validation, "_SAMPLE", 128)
    monkeypatch.setattr(validation, "_FEW_GAPS", 0)
    monkeypatch.setattr(choose, "_LIGHT", 1)
    monkeypatch.setattr(plans, "_is_exact_cheap", lambda sizes, _: sizes.rows < 300)
    monkeypatch.setattr(plans, "centers_of_table", lambda *_: 100 * (route == "nystrom"))
    monkeypatch.setattr(limits, "FEW_INPUTS", 0)
    rng = np.random.default_rng(5)
    x, task = rng.uniform(-2, 2, (500, 2)), np.arange(500) % 2
    truth = unrelated(x)
    y = truth + rng.normal(0, 0.1, truth.shape)
    if layout == "masked":
        y[rng.random(y.shape) < 0.3] = np.nan
    if layout == "per-task":
        x, y, truth = np.c_[x, task], y[np.arange(500), task], truth[np.arange(500), task]
    fitted = OVKRidgeCV(task_column=2 if layout == "per-task" else None).fit(x, y)
    assert fitted.model_.info.route.startswith(route)
    assert ", among" in fitted.summary_
    assert fitted.score(x, truth) > 0.98


def test_many_sparse_outputs_learn_their_coupling():
    rng = np.random.default_rng(6)
    x = rng.uniform(-2, 2, (150, 1))
    truth = np.c_[np.sin(3 * x), np.cos(2 * x)] @ rng.normal(size=(2, 20))
    y = np.where(rng.random(truth.shape) < 0.2, truth + rng.normal(0, 0.4, truth.shape), np.nan)
    fitted = OVKRidgeCV().fit(x, y)
    assert fitted.coupling_ == "learned"
    assert r2_score(truth, fitted.predict(x), multioutput="variance_weighted") > 0.95


def test_splits_that_hold_out_only_copies_are_set_aside(model):
    halves = [(np.arange(90), np.arange(90, 180))]
    fitted = OVKRidgeCV(cv=halves).fit(np.r_[X, X], np.r_[Y, Y])
    assert "cv was not used" in fitted.summary_
    assert (fitted.predict(NEW) == model.predict(NEW)).all()


def test_a_failed_solve_warns(monkeypatch):
    monkeypatch.setattr(members, "solver_for", lambda *_: ovk.CG(1e-300, 1, rank=1))
    with pytest.warns(ovk.ConvergenceWarning):
        OVKRidgeCV().fit(X, Y)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_an_interrupted_refit_leaves_the_old_model(model, monkeypatch, method):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = model.predict(NEW)
    monkeypatch.setattr(Candidate, "tuned", interrupt)
    with pytest.raises(KeyboardInterrupt):
        getattr(model, method)(NEW, Y)
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(pd.DataFrame({"other": X[:, 0]}), Y[:5])
    assert (model.predict(NEW) == before).all()


@pytest.mark.parametrize(("n", "gaps"), [(100, 0.3), (900, 0.3), (900, 0.01), (900, 0.001)])
def test_no_trial_fits_what_it_is_judged_on(n, gaps):
    entries = np.where(np.random.default_rng(0).random((n, 3)) < gaps, np.nan, 1)
    trials = Trials.of(Rows(np.zeros((n, 4)), entries, None, np.ones(n), 3), None)
    assert trials.masks
    for train, test in trials.masks:
        assert test.any()
        assert not (train & test).any()
        assert ((train | test) == trials.sample.observed).all()


@pytest.mark.parametrize("per_task", [False, True])
def test_a_row_left_out_is_predicted_as_a_refit_would(per_task):
    task, weights = np.arange(90) % 2 if per_task else None, 1 + np.arange(90) % 3.0
    rows = Rows(X, Y[:, :1] if per_task else Y, task, weights, 2)
    form = Candidate.first(rows, False, 1).coupled("learned", rows, None)
    form = form.in_shape(list(SHAPES)[3], 3)
    values = Trials.of(rows, None).values(rows, form.general, form.noise, True)
    for i in (0, 41):
        rest = rows._replace(weights=weights * (np.arange(90) != i))
        expected = members.fitted(form.kernel, rest, form.noise, True).predict(X[[i]])[0]
        np.testing.assert_allclose(values[i], expected[task[i]] if per_task else expected, 1e-7)


def test_bad_input():
    with pytest.raises(ValueError, match="no observed value for 1"):
        OVKRidgeCV().fit(X, Y * [1, np.nan])
    with pytest.raises(ValueError, match="groups needs a splitter"):
        OVKRidgeCV().fit(X, Y, groups=np.arange(90))
    with pytest.raises(ValueError, match="edge_weights"):
        OVKRidgeCV(task_graph=-np.ones((2, 2))).fit(X, Y)


@pytest.mark.parametrize("more", [10, 50], ids=["kept", "tuned again"])
def test_partial_fit_takes_a_spent_generator_of_splits_as_it_takes_their_list(more):
    pairs, new = list(TimeSeriesSplit(2).split(X)), (NEW[:more], unrelated(NEW[:more]))
    ours, listed = (OVKRidgeCV(cv=cv).fit(X, Y).partial_fit(*new) for cv in (iter(pairs), pairs))
    assert "the given splits" in ours.summary_
    np.testing.assert_allclose(ours.predict_interval(NEW), listed.predict_interval(NEW))


@pytest.mark.parametrize("inputs", [3, 20])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_that_is_tuned_is_the_one_that_is_named(shape, inputs):
    points = np.random.default_rng(0).normal(size=(30, inputs)).round(1)[np.r_[:30, 0]]
    rows = Rows(points, points[:, :1], None, np.ones(31), 1)
    named = Candidate.first(rows, False, 1).in_shape(shape, inputs)
    results = [
        jax.value_and_grad(lambda k: jax.numpy.sin(k(points, points)).sum(), allow_int=True)(
            k.input
        )
        for k in (named.kernel, named.general)
    ]
    (expected, slopes), (value, ours) = results
    np.testing.assert_allclose(value, expected, 1e-12)
    np.testing.assert_allclose(jax.tree.leaves(ours)[0], jax.tree.leaves(slopes)[0], 1e-9)
