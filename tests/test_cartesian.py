"""Rows on a grid give what their plain rows give, and what a dense float64 solve does."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import Case, assert_close, rbf

import ovkjax as ovk
from ovkjax._data import finding
from ovkjax._gram import gridded
from ovkjax._gram.build import gram_of
from ovkjax._ridge import model as models

slow = pytest.mark.slow
B = np.array([[1.0, 0.6], [0.6, 2.0]])
AXES = np.linspace(0, 3, 7), np.linspace(2, -1, 6), np.array([0.0, 0.3, 1.1, 1.2])
OTHER = np.linspace(-0.75, 3.25, 9), np.linspace(1.4, 0.2, 3), np.array([0.1, 0.9])


@pytest.fixture(autouse=True, scope="module")
def _small_sizes():
    """The forms of large grids, at sizes that a dense solve can check."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gridded, "LONG", 10)
        patch.setattr(finding, "LONG", 10)
        patch.setattr(gridded, "_TRANSFORM", 1)
        patch.setattr(finding, "MANY_ROWS", 100)
        patch.setattr(models, "_FEW_ENTRIES", 0)
        jax.clear_caches()
        yield


def matern(X, Z, scale):
    xp = jnp if any(isinstance(a, jax.Array) for a in (X, Z, scale)) else np
    s = xp.sqrt(3 * ((X[:, None] - Z[None]) ** 2).sum(2) + 1e-300) / scale
    return (1 + s) * xp.exp(-s)


def on(columns, k):
    return lambda X, Z, scale: k(X[:, columns], Z[:, columns], scale)


# Each is the library's kernel and a dense one, as functions of a lengthscale.
KERNELS = {
    "rbf": (
        lambda s: ovk.RBF(s * np.array([1, 2, 0.5])),
        lambda X, Z, s: rbf(X, Z, s * np.array([1, 2, 0.5])),
    ),
    "columns": (
        lambda s: (
            2.0 * ovk.Columns(ovk.Matern(s) + ovk.RBF(2.0), 0) * ovk.Columns(ovk.RBF(s), [2, 1])
        ),
        lambda X, Z, s: (
            2 * (on([0], matern)(X, Z, s) + on([0], rbf)(X, Z, 2.0)) * on([1, 2], rbf)(X, Z, s)
        ),
    ),
    "sum": (
        lambda s: ovk.RBF(s) + 0.5 * ovk.Columns(ovk.Matern(s), 1) + ovk.Linear(3.0),
        lambda X, Z, s: rbf(X, Z, s) + 0.5 * on([1], matern)(X, Z, s) + X @ Z.T / 9,
    ),
    "round": (
        lambda s: ovk.Columns(ovk.Matern(s), [0, 1]) * ovk.Columns(ovk.RBF(s), 2),
        lambda X, Z, s: on([0, 1], matern)(X, Z, s) * on([2], rbf)(X, Z, s),
    ),
    "uneven": (ovk.Matern, matern),  # which no structure serves
}
FORMS = "whole", "shuffled", "gaps", "cells", "repeats", "weights", "per-task"


def problem(name, form):
    """The product, and the dense case."""
    rng, X = np.random.default_rng(len(name + form)), ovk.cartesian(*AXES)
    rows = {
        "shuffled": rng.permutation(len(X)),
        "cells": rng.permutation(len(X))[:130],
        "repeats": rng.integers(len(X), size=200),
    }
    X = X[rows[form]] if form in rows else X
    plain, n = np.asarray(X), len(X)
    Y = np.sin(plain @ rng.normal(size=(3, 2))) + 3 + 0.1 * rng.normal(size=(n, 2))
    task = rng.integers(2, size=n) if form == "per-task" else None
    mask = np.eye(2, dtype=bool)[task] if task is not None else np.ones(Y.shape, bool)
    mask = rng.random(Y.shape) > 0.2 if form == "gaps" else mask
    w = rng.uniform(0.2, 3, n) if form == "weights" else np.full(n, 2.0)
    new = rng.uniform(-1, 3, (5, 3))
    return X, Case(plain, Y, mask, task, w, B, new, 1.2, np.array([1e-3, 3e-3]), KERNELS[name][1])


def data_of(X, case):
    if case.task is None:
        return ovk.dataset(X, case.Y, mask=case.mask, weights=case.w)
    return ovk.dataset(X, (case.Y * case.mask).sum(1), task=case.task, weights=case.w)


def plain_data(case):
    return case.data()._replace(_grid=None)


def kernel_of(name, scale=1.2, B=B):
    return ovk.Separable(KERNELS[name][0](scale), ovk.OutputKernel(B))


def dense_posterior(case, intercept, at):
    """The evidence, and the covariance at these points for a unit amplitude."""
    _, G, W, shift, levels = case.system(intercept)
    seen = W > 0
    C = G[seen][:, seen] + np.diag(shift[seen] / W[seen])
    E, y = np.tile(levels, (len(case.X), 1))[seen], case.Y.ravel()[seen]
    system = np.block([[C, E], [E.T, np.zeros((E.shape[1],) * 2)]])
    count, y = len(y) - E.shape[1], np.r_[y, np.zeros(E.shape[1])]
    value = np.log(y @ np.linalg.solve(system, y) / count) + np.linalg.slogdet(system)[1] / count
    cross = np.hstack([case.between(at, np)[:, seen], np.tile(levels, (len(at), 1))])
    prior = np.kron(case.k(at, at, case.lengthscale), B)
    return value / 2, prior - cross @ np.linalg.solve(system, cross.T)


def grid_of(names, forms):
    intercepts = False, True, "shared"
    cases = [(name, form) for name in names for form in forms]
    return [
        pytest.param(*case, intercepts[i % 3], marks=[slow] * bool(i % 11))
        for i, case in enumerate(cases)
    ]


def test_the_rows_are_numpys():
    X, pairs = ovk.cartesian([0, 1], [[2.0, 3.0], [4.0, 5.0]], [6, 7, 8]), ([1, 0], [0, 0], [2, 2])
    rows = [[a, *b, c] for a in (0, 1) for b in ((2, 3), (4, 5)) for c in (6, 7, 8)]
    assert np.asarray(X).tolist() == rows
    assert (len(X), X.shape) == (12, (12, 4))
    assert np.asarray(ovk.cartesian(*X.axes, at=pairs)).tolist() == [rows[8], rows[2]]
    for index in slice(2, 9, 3), [8, -1], np.arange(12) % 5 == 0, 3, (slice(None), 1):
        np.testing.assert_array_equal(X[index], np.array(rows)[index])
    np.testing.assert_array_equal(jax.jit(lambda X: ovk.dataset(X, np.ones(12)).X)(X), rows)
    assert_close(ovk.RBF(3.0)(X), rbf(np.array(rows), np.array(rows), 3.0))


@pytest.mark.parametrize(("name", "form", "intercept"), grid_of(list(KERNELS)[:4], FORMS))
def test_a_fit_is_the_dense_one(name, form, intercept):
    X, case = problem(name, form)
    kernel, data = kernel_of(name), data_of(X, case)
    assert gram_of(kernel, data).structure.grid is not None
    direct = form in ("whole", "shuffled") and name in ("rbf", "columns")
    model = ovk.fit(
        kernel, data, case.lam, intercept=intercept, solver=None if direct else ovk.CG()
    )
    assert model.info.route == ("eigen" if direct else "cg")
    if name in ("rbf", "columns"):
        assert model.info.iterations <= 3
    np.testing.assert_array_equal(model.X, case.X)
    for new in case.new, ovk.cartesian(*OTHER), X[::3]:
        assert_close(model.predict(new), case.predict(intercept, np.asarray(new)))
    assert_close(model.predict(X, task=1), case.predict(intercept, case.X)[:, 1])


@slow
def test_kernels_that_no_structure_serves():
    X, case = problem("uneven", "gaps")
    assert_close(
        ovk.fit(kernel_of("uneven"), data_of(X, case), case.lam).predict(X), case.predict(at=case.X)
    )
    field, Y = ovk.CurlFree(ovk.RBF(1.0)), np.sin(case.X)
    both = ovk.dataset(X, Y), ovk.dataset(X, Y)._replace(_grid=None)
    assert_close(*(ovk.fit(field, data, 1e-3).predict(X) for data in both))


@slow
@pytest.mark.parametrize("form", ["whole", "gaps"])
def test_terms_with_their_own_outputs_and_a_trend(form):
    X, case = problem("rbf", form)
    kernel = kernel_of("rbf") + kernel_of("round", 0.7, np.diag([2.0, 0.1]))
    kernel += ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(2))
    model = ovk.fit(kernel, data_of(X, case), case.lam, solver=ovk.CG(), intercept=True)
    exact = ovk.fit(kernel, plain_data(case), case.lam, solver=ovk.Direct(), intercept=True)
    for new in case.new, ovk.cartesian(*OTHER):
        assert_close(*([m.predict(new) for m in (fit, *fit.terms)] for fit in (model, exact)), 1e-6)


@pytest.mark.parametrize(
    ("name", "form", "intercept"),
    [
        *grid_of(["columns", "round"], ["whole", "shuffled", "whole", "gaps", "repeats"]),
        pytest.param("sum", "cells", True, marks=slow),
    ],
)
def test_the_evidence_and_variances_are_the_dense_ones(name, form, intercept):
    X, case = problem(name, form)
    kernel, data, other = kernel_of(name), data_of(X, case), ovk.cartesian(*OTHER)
    value, covariance = dense_posterior(case, intercept, case.new)
    assert_close(ovk.objectives.evidence(kernel, data, case.lam, intercept=intercept), value)
    post = ovk.posterior(kernel, data, case.lam, intercept=intercept, amplitude=1.0)
    assert (type(post._variances).__name__ == "GridVariances") == (form in ("whole", "shuffled"))
    assert_close(post.covariance(case.new).reshape(10, 10), covariance)
    assert_close(post.variance(case.new).ravel(), covariance.diagonal())
    on_other = dense_posterior(case, intercept, np.asarray(other))[1].diagonal()
    assert_close(post.variance(other).ravel(), on_other)


@slow
@pytest.mark.parametrize(
    ("name", "form", "intercept"),
    grid_of(["columns", "round", "sum"], ["shuffled", "whole", "gaps"])[::2]
    + grid_of(["rbf"], ["whole"] * 3),
)
def test_gradients_are_those_of_the_plain_rows(name, form, intercept):
    """In the parameters, and in each row of X, which then leaves the grid."""
    X, case = problem(name, form)

    def scalars(scale, B, lam, rows, data):
        kernel, data = kernel_of(name, scale, B), data._replace(X=rows)
        model = ovk.fit(kernel, data, lam, intercept=intercept, solver=ovk.CG(tol=1e-11))
        value = ovk.objectives.evidence(kernel, data, lam, intercept=intercept)
        return jnp.sum(model.predict(ovk.cartesian(*OTHER)) ** 2) / 100 + value

    for moving in (0, 1, 2), (3,):
        slope = jax.jit(jax.grad(scalars, moving))
        both = data_of(X, case), plain_data(case)
        assert_close(*(slope(1.2, B, case.lam, case.X, data) for data in both), 1e-6)


@slow
@pytest.mark.parametrize("name", ["rbf", "round"])
def test_traced_axes_have_the_dense_gradient(name):
    _, case = problem(name, "whole")

    def ours(axes, other):
        data, kernel = data_of(ovk.cartesian(*axes), case), kernel_of(name)
        values = ovk.fit(kernel, data, case.lam).predict(ovk.cartesian(*other))
        return jnp.sum(values**2), ovk.objectives.evidence(kernel, data, case.lam)

    def rows(axes):
        return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 3)

    def dense(axes, other):
        moved = case.but(X=rows(axes))
        value = ovk.objectives.evidence(kernel_of(name), moved.data(), case.lam)
        return jnp.sum(moved.predict(at=rows(other)) ** 2), value

    assert_close(*(jax.jit(jax.jacrev(f, (0, 1)))(AXES, OTHER) for f in (ours, dense)), 1e-6)


@slow
@pytest.mark.parametrize("intercept", [False, True, "shared"])
def test_leave_one_out_and_second_derivatives(intercept):
    X, case = problem("rbf", "shuffled")

    def values(scale, data):
        objectives = ovk.objectives.loo, ovk.objectives.evidence
        return [f(kernel_of("rbf", scale), data, case.lam, intercept=intercept) for f in objectives]

    def bend(scale, data):
        return jax.hessian(lambda s: values(s, data)[1])(scale)

    for function in values, jax.jit(jax.jacfwd(values)), jax.jit(bend):
        assert_close(function(1.2, data_of(X, case)), function(1.2, plain_data(case)), 1e-6)


JOBS = {
    "folds": lambda k, d: ovk.sweep(k, d, [1e-6, 1e-3, 1.0], cv=3, solver=ovk.CG()).errors,
    "loo": lambda k, d: ovk.sweep(k, d, [1e-9, 1e-5, 1.0], cv="loo").errors,
    "batch": lambda k, d: jax.vmap(lambda lam: ovk.fit(k, d, lam).coef)(np.array([1e-3, 1e-2])),
    "huber": lambda k, d: ovk.fit(k, d, 1e-3, loss=ovk.losses.Huber(0.1), solver=ovk.CG()).coef,
    "quantile": lambda k, d: ovk.fit(
        k, d, 1e-3, loss=ovk.losses.Quantile(), solver=ovk.CG()
    ).predict(d.X),
    "learn": lambda k, d: ovk.learn_output_kernel(k, d, 1e-3, tol=1e-6).model.predict(d.X),
    "tune": lambda k, d: ovk.tune(k, d, intercept=True, tol=1e-6).objective,
    "probes": lambda k, d: ovk.objectives.evidence(k, d, 1e-3, solver=ovk.CG()),
    "nystrom": lambda k, d: ovk.fit(k, d, 1e-3, solver=ovk.Nystrom(d.X[::9])).predict(d.X),
    "sample": lambda k, d: ovk.posterior(k, d, 1e-3).sample(d.X[:9], jax.random.key(0)),
    "gram": lambda k, d: pickle.loads(pickle.dumps(ovk.gram(k, d))).matvec(d.Y),
    "bound": lambda k, d: ovk.bounds.effective_dimension(k, d, 1e-3),
}


@slow
@pytest.mark.parametrize("job", JOBS)
def test_every_job_gives_what_plain_rows_do(job):
    name = "round" if job in ("gram", "folds") else "rbf"
    X, case = problem(name, "whole")
    both = data_of(X, case), plain_data(case)
    assert_close(*(JOBS[job](kernel_of(name), data) for data in both), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(90,), (12, 9), (3, 4, 3, 3)])
def test_products_by_fft_are_exact_where_the_circulant_is_indefinite(shape):
    axes = [np.linspace(1, -1, side) + 5 for side in shape]
    X = ovk.cartesian(*axes)[np.random.default_rng(0).random(np.prod(shape)) < 0.9]
    kernel, plain = ovk.Separable(ovk.Matern(9.0), ovk.OutputKernel.identity(1)), np.asarray(X)
    data = ovk.dataset(X, np.sin(plain.sum(1)))
    assert gram_of(kernel, data).structure.grid.transformed
    assert_close(ovk.gram(kernel, data).matvec(data.Y), matern(plain, plain, 9.0) @ data.Y, 1e-12)


@slow
def test_a_series_is_predicted_on_any_lattice():
    days = pd.date_range("2026-01-01", periods=300, freq="h").delete([5, 6, 100])
    hours, y = (
        (days - days[0]).total_seconds().to_numpy()[:, None] / 3600,
        np.sin(np.arange(297) / 9),
    )
    case = Case(
        hours,
        y[:, None],
        np.ones((297, 1), bool),
        None,
        np.ones(297),
        np.eye(1),
        None,
        8.0,
        1e-4,
        matern,
    )
    kernel = ovk.Separable(ovk.Matern(8 * 3600.0), ovk.OutputKernel.identity(1))
    for dtype, tol in (np.float64, 1e-7), (np.float32, 2e-4):
        with jax.enable_x64(dtype == np.float64):
            model = ovk.fit(kernel, ovk.dataset(days, y), 1e-4, solver=ovk.CG())
            assert (model._grid.sizes, model._grid.even) == ((300,), (True,))
            for at in (
                np.arange(-20, 340.0),
                np.arange(0.25, 300, 1),
                np.arange(0, 300, 0.5),
                np.arange(300.0)[::-7],
            ):
                dates = days[0] + pd.to_timedelta(at, "h")
                traced = jax.jit(lambda model: model.predict(dates))(model)  # noqa: B023
                assert_close(
                    [model.predict(dates), traced], [case.predict(at=at[:, None])[:, 0]] * 2, tol
                )


@slow
def test_dates_lose_nothing_beside_a_traced_axis():
    times, y = pd.date_range("2026-01-01", periods=40, freq="7s"), np.sin(np.arange(120) / 9)
    kernel = ovk.Separable(ovk.RBF([20.0, 1.0]), ovk.OutputKernel.identity(1))

    def fitted(times, depths):
        X = ovk.cartesian(times, depths)
        return ovk.fit(kernel, ovk.dataset(X, y), 1e-3).predict(X)

    with jax.enable_x64(False):
        traced = jax.jit(lambda depths: fitted(times, depths))(np.arange(3.0))
    assert_close(traced, fitted(7.0 * np.arange(40), np.arange(3.0)), 1e-4)


def test_plain_rows_are_recognised_in_any_order():
    rng = np.random.default_rng(0)
    drugs, X = rng.normal(size=(12, 3)), np.asarray(ovk.cartesian(*AXES))
    pairs = np.asarray(ovk.cartesian(drugs, np.arange(20.0)))[:, [0, 3, 1, 2]]
    uneven = np.arange(200) + rng.uniform(0, 1e-4, 200)
    for rows, expected in [
        (X, (((0,), (1,), (2,)), (7, 6, 4), (True, True, False), True)),
        (rng.permutation(X)[:120], (((0,), (1,), (2,)), (7, 6, 4), (True, True, False), False)),
        (rng.permutation(pairs), (((0, 2, 3), (1,)), (12, 20), (False, True), True)),
        (
            np.c_[np.delete(np.arange(150.0), 7), np.ones(149)],
            (((0,), (1,)), (150, 1), (True, True), False),
        ),
        (rng.normal(size=(200, 2)), None),
        (uneven, None),
        (np.c_[np.arange(200.0), uneven], None),
        (rng.integers(30, size=(200, 2)), None),
    ]:
        grid = ovk.dataset(rows, np.zeros(len(rows)))._grid
        assert (grid and (grid.columns, grid.sizes, grid.even, grid.once)) == expected


@slow
def test_found_structure_stops_nothing():
    _, case = problem("round", "shuffled")
    kernel, traces = kernel_of("round"), []

    @jax.jit
    def fitted(data):
        traces.append(data._grid is not None)
        return ovk.fit(kernel, data, case.lam, solver=ovk.CG()).predict(case.new)

    def expected(rows):
        return case.but(X=rows).predict()

    data, other = case.data(), case.but(X=2 * case.X[::-1] + 1)
    assert_close([fitted(data), fitted(other.data())], [case.predict(), other.predict()])
    slope = jax.grad(lambda data: fitted(data).sum())(data).X
    assert_close(slope, jax.grad(lambda rows: expected(rows).sum())(case.X), 1e-6)
    # Rows that have left the grid, and axes that are no longer even.
    for rows in case.X + 0.01 * slope, case.X**3 / 9:
        moved = data._replace(X=jnp.asarray(rows))
        assert_close(fitted(moved), expected(rows))
        assert_close(ovk.fit(kernel, moved, case.lam).predict(case.new), expected(rows))
    assert traces == [True]

    fewer = case.but(X=case.X[:150], Y=case.Y[:150], mask=case.mask[:150], w=case.w[:150])
    for members in (case, other), (case, fewer):
        batch = ovk.stack([member.data() for member in members])
        assert_close(jax.vmap(fitted)(batch), np.stack([member.predict() for member in members]))


@slow
def test_a_saved_posterior_keeps_its_grid():
    X, case = problem("rbf", "shuffled")
    post, file = ovk.posterior(kernel_of("rbf"), data_of(X, case), case.lam), io.BytesIO()
    ovk.save(file, post)
    file.seek(0)
    for copy in ovk.load(file), pickle.loads(pickle.dumps(post)):
        assert jax.tree.structure(copy.model) == jax.tree.structure(post.model)
        assert_close(
            [copy.model.predict(X), copy.variance(X)],
            [post.model.predict(X), post.variance(X)],
            1e-12,
        )


@pytest.mark.slow
def test_a_million_cells_take_no_matrix_of_rows():
    X = ovk.cartesian(*[np.arange(100.0)] * 3)
    data = ovk.dataset(X, np.where(np.arange(10**6) % 9, 1.0, np.nan))
    lowered = jax.jit(lambda: ovk.fit(kernel_of("columns", B=np.eye(1)), data, 1e-7).coef)
    assert jax.eval_shape(
        lambda: ovk.fit(kernel_of("rbf", B=np.eye(1)), data, 1e-7)
    ).coef.shape == (10**6, 1)
    assert lowered.lower().compile().memory_analysis().temp_size_in_bytes < 40 * 8 * 10**6


def test_an_indefinite_factor_is_refused():
    table = np.eye(30)
    table[0, 29] = table[29, 0] = 1.5
    k = ovk.Columns(ovk.Precomputed(table), 0) * ovk.Columns(ovk.RBF(), 1)
    data = ovk.dataset(ovk.cartesian(np.arange(30), np.arange(0, 900.0, 3)), np.ones(9000))
    with pytest.raises((ValueError, ovk.ConvergenceWarning), match="semidefinite"):
        ovk.objectives.evidence(ovk.Separable(k, ovk.OutputKernel.identity(1)), data, 1e-6)


def test_bad_input_is_refused():
    axis = np.arange(3.0)
    for call, message in [
        (ovk.cartesian, "at least one axis"),
        (lambda: ovk.cartesian(axis, []), r"Axis 1 must have shape"),
        (lambda: ovk.cartesian(axis, [0, np.nan]), "Axis 1 holds NaN"),
        (lambda: ovk.cartesian(["a"], axis), "Axis 0 must hold real numbers"),
        (
            lambda: ovk.cartesian(axis, axis, at=([0], [3])),
            r"at\[1\] must hold whole numbers from 0 to 2",
        ),
        (lambda: ovk.cartesian(axis, axis, at=([-1], [0])), r"at\[0\] must hold"),
        (lambda: ovk.cartesian(axis, axis, at=([0.5], [0])), r"at\[0\] must hold"),
        (lambda: ovk.cartesian(axis, axis, at=([0, 1], [0])), "one shape"),
        (lambda: ovk.cartesian(axis, axis, at=np.eye(3, dtype=bool)), "np.nonzero"),
        (lambda: ovk.cartesian(axis, at=([True, False, True],)), "np.nonzero"),
        (lambda: ovk.cartesian(*[np.arange(1e5)] * 3), "GiB.*at="),
        (lambda: ovk.dataset(ovk.cartesian(axis, axis), np.eye(3)), r"\(9,\).*Y.reshape\(9, -1\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

    def fitted(at):
        data = ovk.dataset(ovk.cartesian(axis, axis, at=at), axis)
        return ovk.fit(kernel_of("uneven", B=np.eye(1)), data, 1.0).info.converged

    assert [bool(jax.jit(fitted)(np.array([[0, 1, 2], [0, 1, j]]))) for j in (2, 3, -1)] == [
        True,
        False,
        False,
    ]
