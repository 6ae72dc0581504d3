"""Awkward and bad input."""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_close, make

import ovkjax as ovk


def separable(m, k=None):
    return ovk.Separable(k or ovk.RBF(1.3), ovk.OutputKernel.identity(m))


def read_only(a):
    a = np.asfortranarray(a)
    a.flags.writeable = False
    return a


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(np.int64),
        lambda a: a.astype(">f8"),
        np.ndarray.tolist,
        read_only,
        pd.DataFrame,
        lambda a: pd.DataFrame(a).astype("Int64"),
        np.ma.masked_array,
    ],
)
def test_any_array_of_the_same_numbers(form):
    case = make("complete", weighted=False).but(lengthscale=80.0)
    X, Y = (np.clip(np.round(128 + 60 * a), 0, 255) for a in (case.X, case.Y))
    model = ovk.fit(case.kernel(), ovk.dataset(form(X), form(Y)), case.lam)
    assert_close(model.predict(form(X)), case.but(X=X, Y=Y).predict(at=X))


def test_booleans():
    case = make("complete", weighted=False)
    X, Y = case.X > 0, case.Y > 0
    expected = case.but(X=1.0 * X, Y=1.0 * Y).predict()
    assert_close(ovk.fit(case.kernel(), ovk.dataset(X, Y), case.lam).predict(case.new), expected)


def test_every_way_to_say_missing():
    case = make("complete", weighted=False)
    case.mask[0, 0] = case.mask[3] = case.mask[:, 2] = False
    case = case.but(Y=np.round(10 * case.Y))
    holes, expected = np.where(case.mask, case.Y, np.nan), case.predict(True)
    masked = np.ma.masked_array(case.Y.astype(int), ~case.mask)
    for Y in (holes, masked, pd.DataFrame(holes).astype("Float64")):
        with pytest.warns(UserWarning, match="no rows, the first being task 2"):
            data = ovk.dataset(case.X, Y)
        assert_close(
            ovk.fit(case.kernel(), data, case.lam, intercept=True).predict(case.new), expected
        )

    def ours(Y):
        data = ovk.dataset(case.X, Y, mask=case.mask, num_tasks=3)
        return ovk.fit(case.kernel(), data, case.lam, intercept=True).predict(case.new).sum()

    dense = jax.grad(lambda Y: case.but(Y=Y).predict(True).sum())(case.Y)
    assert_close(jax.jit(jax.grad(ours))(holes), dense)


def test_the_caller_may_reuse_its_arrays():
    X = np.ones((64, 2))
    data, kernel = ovk.dataset(X, X), ovk.RBF(X[0])
    X[:] = 5
    assert (np.asarray(data.X) == 1).all()
    assert (kernel.lengthscale == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(("n", "m", "d"), [(4, 4, 4), (5, 1, 1), (1, 3, 2)])
def test_no_axis_is_confused(n, m, d):
    case = make("complete", n=n, m=m, d=d).but(lam=np.linspace(0.01, 0.1, m))
    case = case.but(lengthscale=np.linspace(1, 2, d))
    for solver in (None, ovk.CG()):
        model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver, intercept=True)
        assert_close(model.predict(case.new), case.predict(True))


def test_vectors_predict_vectors():
    case = make("complete", m=1, d=1, weighted=False)
    model = ovk.fit(case.kernel(), ovk.dataset(case.X[:, 0], case.Y[:, 0]), case.lam)
    assert_close(model.predict(case.new[:, 0]), case.predict()[:, 0])
    assert model.predict(np.zeros(0)).shape == (0,)


@pytest.mark.parametrize("solver", [None, ovk.CG(rank=2)])
def test_ragged_tasks_counted_from_one(solver):
    task = np.array([1, 1, 1, 2, 2, 2, 2, 2, 3])
    case = make("complete", n=9, m=4, weighted=False).but(mask=np.eye(4, dtype=bool)[task])
    with pytest.warns(UserWarning, match="Task ids start at 0"):
        data = ovk.dataset(case.X, case.Y[case.mask], task=task)
    model = ovk.fit(case.kernel(), data, case.lam, solver=solver, intercept=True)
    ids = np.array([0, 1, 2, 3, 1])
    assert_close(model.predict(case.new, task=ids), case.predict(True)[np.arange(5), ids])
    assert_close(model.predict(case.new, task=2), case.predict(True)[:, 2])
    assert_close(model.intercept[0], model.intercept[1:].mean())
    for bad in (4, -1, 0.5):
        ids = np.array([0, 1, 2, 3, bad])
        with pytest.raises(ValueError, match="task must hold"):
            model.predict(case.new, task=ids)
        traced = jax.jit(lambda t: model.predict(case.new, task=t))(ids)
        assert np.isnan(traced).tolist() == [False] * 4 + [True]


def test_integer_weights_repeat_rows():
    case = make("masked").but(w=np.arange(24) % 4)
    X, Y, mask = (np.repeat(a, case.w, 0) for a in (case.X, case.Y, case.mask))
    repeated = ovk.fit(case.kernel(), ovk.dataset(X, Y, mask=mask), case.lam, intercept=True)
    weighted = ovk.fit(case.kernel(), case.data(), case.lam, intercept=True)
    assert_close(weighted.predict(case.new), repeated.predict(case.new))


def test_balanced_tasks_count_equally():
    task = np.repeat([0, 1, 2], [3, 7, 14])
    case = make("complete").but(mask=np.eye(3, dtype=bool)[task], w=8 / np.bincount(task)[task])
    data = ovk.dataset(case.X, case.Y[case.mask], task=task, weights="balanced")
    assert_close(ovk.fit(case.kernel(), data, case.lam).predict(case.new), case.predict())
    # With shared inputs the loss sums over the tasks' means, where that one averages them.
    data = ovk.dataset(case.X, case.Y, mask=case.mask, weights="balanced")
    assert_close(ovk.fit(case.kernel(), data, 3 * case.lam).predict(case.new), case.predict())


def test_time_stamps_of_any_type_are_told_apart_without_float64():
    stamps = 1.7e9 + 10.0 * np.arange(100)
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
    with jax.enable_x64(False):
        for X in (stamps, stamps.astype(int), stamps.astype(np.int32)):
            data = ovk.dataset(X, np.ones(100))
            assert data.X.dtype == np.float32
            assert_close(ovk.gram(kernel, data).dense(), np.eye(100))


X, Y = np.ones((4, 2)), np.ones((4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ovk.dataset(X * np.nan, Y), "X holds NaN"),
        (lambda: ovk.dataset(X * np.inf, Y), "X holds NaN or inf"),
        (lambda: ovk.dataset(X, Y * np.inf), "Y holds inf"),
        (lambda: ovk.dataset(X, Y * np.nan), "no observed entry"),
        (lambda: ovk.dataset(X[:0], Y[:0]), "no rows"),
        (lambda: ovk.dataset(X, Y[:3]), "Y must have shape"),
        (lambda: ovk.dataset(X * 1j, Y), "X must hold real"),
        (lambda: ovk.dataset([[1], [1, 2]], Y), "X must be a rectangular"),
        (lambda: ovk.dataset(X, Y, mask=Y.T), "mask"),
        (lambda: ovk.dataset(X, Y, task=[0, 0, 1]), "task"),
        (lambda: ovk.dataset(X, Y[:, 0], task=list("aabb")), "np.unique"),
        (lambda: ovk.dataset(X, Y[:, 0], task=[0, 1, 2, 3], num_tasks=3), "from 0 to 2"),
        (lambda: ovk.dataset(X, Y, weights=[1, 1, 1, -1]), "weights"),
        (lambda: ovk.dataset(X, Y, weights=np.zeros(4)), "weights"),
        (lambda: ovk.fit(separable(3), ovk.dataset(X, Y), 0), "lam must be positive"),
        (lambda: ovk.fit(separable(3), ovk.dataset(X, Y), [1, 2]), "sweep"),
        (lambda: ovk.fit(separable(2), ovk.dataset(X, Y), 1), "2 tasks, but data has 3"),
        (lambda: ovk.fit(ovk.RBF(), ovk.dataset(X, Y), 1), "operator-valued"),
        (lambda: ovk.fit(separable(3), (X, Y), 1), "ovk.dataset"),
        (lambda: ovk.fit(ovk.dataset(X, Y), separable(3), 1), "swapped"),
        (lambda: ovk.save(separable(3), "model.ovk"), "swapped"),
        (lambda: ovk.RBF() * ovk.OutputKernel.identity(3), "ovk.Separable"),
        (lambda: ovk.OutputKernel(3), "identity"),
        (lambda: ovk.Periodic(12.0), "period="),
        (lambda: ovk.fit(separable(3), ovk.dataset(X, Y), 1, solver="cg"), "solver"),
        (lambda: ovk.fit(separable(3), ovk.dataset(X, Y), 1).predict(Y), "3 columns"),
        (lambda: ovk.fit(separable(3), ovk.dataset(X, Y), 1).predict(X * np.nan), "X holds NaN"),
    ],
)
def test_bad_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("solver", [None, ovk.CG()])
def test_bad_traced_input_is_no_answer(solver):
    case = make("complete")

    @jax.jit
    def run(arrays):
        c = case.but(**arrays)
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=solver)
        return model.info.converged, model.predict(c.new)

    def spoiled(array, value):
        array = np.array(array)
        array.flat[0] = value
        return array

    assert run(case.arrays())[0]
    for name, values in {
        "X": [np.nan, np.inf],
        "Y": [np.nan, np.inf],
        "w": [-0.1],
        "B": [-1e-3, np.nan],
        "lam": [0, -1e-3, np.inf],
        "lengthscale": [0, -1],
    }.items():
        for value in values:
            converged, predicted = run(case.arrays() | {name: spoiled(getattr(case, name), value)})
            assert not converged, (name, value)
            assert np.isnan(predicted).all(), (name, value)


def test_a_model_survives_pickling_and_copying(tmp_path):
    case = make("per-task")
    model = ovk.fit(case.kernel(), case.data(), case.lam, intercept=True)
    assert_close(model.predict(case.new), case.predict(True))
    assert_close(copy.deepcopy(model).predict(case.new), case.predict(True))
    (tmp_path / "model").write_bytes(pickle.dumps((model, case.new)))
    program = (
        "import jax, numpy, pickle; jax.config.update('jax_enable_x64', True); "
        f"model, X = pickle.load(open({str(tmp_path / 'model')!r}, 'rb')); "
        f"numpy.save({str(tmp_path / 'out')!r}, model.predict(X))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_close(np.load(tmp_path / "out.npy"), case.predict(True))
