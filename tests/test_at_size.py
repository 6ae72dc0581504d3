"""Tuning and variances where no pass over K can be afforded: by each entry's neighbours."""

import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, make

import ovkjax as ovk
from ovkjax._evidence.neighbors import NeighborEvidence
from ovkjax._optimize import loop
from ovkjax._ridge.arguments import read_settings
from ovkjax._ridge.criterion import Case
from ovkjax._solvers import limits, nearest, plans
from ovkjax._uncertainty.nearby import NearVariances

pytestmark = pytest.mark.slow

ONE = ovk.OutputKernel.identity(1)


def by_neighbors(kernel, data, lam, intercept=False, **sizes):
    settings = read_settings(kernel, data, None, intercept, "squared", None)
    return jax.jit(lambda c: NeighborEvidence(**sizes)(c)[0])(Case(kernel, data, lam, settings))


@pytest.mark.parametrize(
    ("layout", "intercept"),
    [("complete", False), ("masked", True), ("per-task", "shared"), ("per-task", True)],
)
def test_with_every_entry_as_a_neighbour_it_is_the_exact_evidence(layout, intercept):
    case = make(layout, n=20)
    data = case.data()

    def ours(lengthscale, B, lam):
        kernel = case.but(lengthscale=lengthscale, B=B).kernel()
        return by_neighbors(kernel, data, lam, intercept, count=100)

    def exact(lengthscale, B, lam):
        kernel = case.but(lengthscale=lengthscale, B=B).kernel()
        return ovk.objectives.evidence(kernel, data, lam, intercept=intercept)

    point = tuple(map(jnp.asarray, (case.lengthscale, case.B, np.array([1e-2, 3e-2, 2e-3]))))
    (value, slopes), (wanted, true) = (
        jax.value_and_grad(f, (0, 1, 2))(*point) for f in (ours, exact)
    )
    assert_close(value, wanted)
    assert_close(slopes[1] + slopes[1].T, true[1] + true[1].T)
    for i in (0, 2):
        assert_close(slopes[i], true[i])


def test_a_sum_with_a_field_kernel_has_its_exact_evidence_too():
    rng = np.random.default_rng(0)
    data = ovk.dataset(rng.normal(size=(15, 2)), rng.normal(size=(15, 2)), weights=rng.random(15))
    kernel = ovk.CurlFree(ovk.RBF(1.0)) + ovk.Separable(ovk.Matern(), ovk.OutputKernel(np.eye(2)))
    exact = ovk.objectives.evidence(kernel, data, 1e-2)
    assert_close(by_neighbors(kernel, data, jnp.asarray(1e-2), count=50), exact)


def test_a_sample_of_terms_from_a_catalog_in_runs_is_near_the_exact_evidence(monkeypatch):
    monkeypatch.setattr(nearest, "_RUNS", 128)
    rng = np.random.default_rng(0)
    X, kernel = rng.random((2000, 2)), ovk.Separable(ovk.Matern(0.1, nu=0.5), ONE)
    y = np.linalg.cholesky(kernel.input(X) + 0.01 * np.eye(2000)) @ rng.normal(size=2000)
    data, lam = ovk.dataset(X, y), jnp.asarray(0.01 / 2000)
    exact = ovk.objectives.evidence(kernel, data, lam)
    assert abs(by_neighbors(kernel, data, lam) - exact) < 2e-3
    assert abs(by_neighbors(kernel, data, lam, terms=1000) - exact) < 0.05


def waves(n, fast):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, n)
    truth = np.sin(x / 2) + fast * np.sin(15 * x)
    return ovk.dataset(x, truth + 0.1 * rng.normal(size=n)), truth


@pytest.fixture
def beyond_passes(monkeypatch):
    monkeypatch.setattr(plans, "for_evidence", lambda *_: "neighbors")


@pytest.fixture
def beyond_a_fit(beyond_passes, monkeypatch):
    monkeypatch.setattr(plans, "centers_of_model", lambda *_: 16)


@pytest.mark.usefixtures("beyond_passes")
def test_the_model_is_exact_while_that_is_in_reach():
    data, truth = waves(800, fast=1)
    tuned = ovk.tune(ovk.Separable(ovk.RBF(), ONE), data)
    assert (tuned.evidence, bool(tuned.converged)) == ("neighbors", True)
    assert_close(tuned.model.coef, ovk.fit(tuned.kernel, data, tuned.lam).coef, 1e-6)
    assert np.std(tuned.model.predict(data.X) - truth) < 0.05


@pytest.mark.usefixtures("beyond_a_fit")
def test_beyond_that_it_has_centers_if_they_lose_little():
    data, truth = waves(800, fast=0)
    tuned = ovk.tune(ovk.Separable(ovk.Matern(), ONE), data)
    assert tuned.converged
    assert tuned.model.X.shape == (16, 1)
    assert np.std(tuned.model.predict(data.X) - truth) < 0.03
    with pytest.warns(
        ovk.ConvergenceWarning, match=r"16 centers miss.*is 0\.\d.*is 0\.0.*more centers"
    ):
        assert not ovk.tune(ovk.Separable(ovk.Matern(), ONE), waves(800, fast=1)[0]).converged


def test_given_centers_that_miss_the_signal_are_not_converged_under_jit_either():
    def converged(data):
        return ovk.tune(ovk.Separable(ovk.RBF(), ONE), data, solver=ovk.Nystrom(12)).converged

    found = [bool(jax.jit(converged)(waves(500, fast)[0])) for fast in (0, 1)]
    assert found == [True, False]


@pytest.mark.usefixtures("beyond_passes")
def test_pure_noise_is_not_converged():
    rng = np.random.default_rng(0)
    with pytest.warns(ovk.ConvergenceWarning, match="better than noise"):
        ovk.tune(ovk.Separable(ovk.RBF(), ONE), ovk.dataset(*rng.normal(size=(2, 800))))


def test_a_yearly_and_a_daily_cycle_are_both_kept_in_101_000_hours():
    hours = np.arange(101_000, dtype=np.float32)
    truth = 3 * np.sin(2 * np.pi * hours / 8766) + np.sin(2 * np.pi * hours / 24)
    y = truth + 0.1 * np.random.default_rng(0).standard_normal(len(hours), np.float32)
    cycles = 1.0 * ovk.Periodic(1.0, 1.0) + 1.0 * ovk.Periodic(1.0, 1.0)
    tuned = ovk.tune(ovk.Separable(cycles, ONE), ovk.dataset(hours, y))
    assert (tuned.evidence, bool(tuned.converged)) == ("neighbors", True)
    assert np.var(tuned.model.predict(hours) - truth) < 1e-3 * np.var(truth)


def test_wide_gaps_in_a_raster_turn_the_fit_to_neighbours():
    cells = ovk.cartesian(np.arange(110.0), np.arange(110.0))
    X = np.asarray(cells)
    hidden = np.hypot(*(X % 55 - 27).T) < 18
    y = np.where(hidden, np.nan, np.random.default_rng(0).normal(size=len(X)))
    k = ovk.Matern(3.0) + 10.0 * ovk.Matern(100.0, nu=0.5)
    model = ovk.fit(ovk.Separable(k, ONE), ovk.dataset(cells, y), 1e-3 / len(X))
    assert model.info.iterations < limits.FILLED_PASSES + 40
    rows = np.flatnonzero(~hidden)[::50]
    coef = np.asarray(model.coef)[:, 0]
    assert_close(np.asarray(k(X[rows], X)) @ coef + 1e-3 * coef[rows], y[rows], 1e-6)


@pytest.mark.parametrize(("m", "intercept"), [(1, False), (2, True)])
def test_variances_from_neighbours_are_never_understated(m, intercept, monkeypatch):
    monkeypatch.setattr(plans, "for_variances", lambda *_, **__: (64,))
    monkeypatch.setattr(nearest, "_RUNS", 256)
    rng = np.random.default_rng(0)
    X, new = rng.random((900, 2)), rng.uniform(-0.1, 1.1, (40, 2))
    Y = np.where(rng.random((900, m)) < 0.3, np.nan, rng.normal(size=(900, m)))
    Y[np.hypot(*(X - 0.5).T) < 0.2] = np.nan
    kernel = ovk.Separable(ovk.Matern(0.08), ovk.OutputKernel(0.3 * np.eye(m) + 0.7))
    data, options = ovk.dataset(X, Y), {"intercept": intercept, "amplitude": 1.0}
    post = ovk.posterior(kernel, data, 1e-5, **options)
    assert isinstance(post._variances, NearVariances)

    # A flat prior on each intercept is the limit of a wide one.
    points = np.vstack([X, new])
    G = np.kron(kernel.input(points), kernel.output.matrix)
    G += 1e6 * intercept * np.kron(np.ones((940, 940)), np.eye(m))
    seen, asked = np.flatnonzero(~np.isnan(Y)), np.arange(900 * m, 940 * m)
    cross = G[np.ix_(seen, asked)]
    noisy = G[np.ix_(seen, seen)] + 900e-5 * np.eye(len(seen))
    exact = G[np.ix_(asked, asked)] - cross.T @ np.linalg.solve(noisy, cross)

    variance = post.variance(new)
    excess = np.sqrt(np.ravel(variance) / np.diag(exact)) - 1
    assert -1e-6 < excess.min() < excess.max() <= post.looseness + 0.005 < 0.055
    covariance = np.reshape(post.covariance(new), exact.shape)
    assert_close(np.diag(covariance), np.ravel(variance))
    assert np.linalg.eigvalsh(covariance - exact).min() > -1e-6
    assert np.isfinite(post.sample(new[:5], jax.random.key(0))).all()

    def total(point):
        return post.variance(point[None]).sum()

    step = np.array([1e-7, 0])
    slope = (total(new[0] + step) - total(new[0] - step)) / 2e-7
    assert_close(jax.grad(total)(new[0])[0], slope, 1e-4)
    ovk.save(file := io.BytesIO(), post)
    file.seek(0)
    assert_close(ovk.load(file).variance(new), variance)


@pytest.mark.parametrize("call", [ovk.tune, ovk.learn_output_kernel])
def test_an_interrupt_carries_the_best_so_far(call, monkeypatch):
    case, step = make("masked"), loop._step
    with warnings.catch_warnings(action="ignore"):
        brief = call(case.kernel(), case.data(), 1e-2, max_steps=3, tol=1e-9)

    def interrupted(objective, run, schedule):
        if run.steps == 3:
            raise KeyboardInterrupt
        return step(objective, run, schedule)

    monkeypatch.setattr(loop, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        call(case.kernel(), case.data(), 1e-2, tol=1e-9)
    assert_close(caught.value.kernel.output.matrix, brief.kernel.output.matrix)
    if call is ovk.tune:
        assert_close(caught.value.lam, brief.lam)


def test_neighbours_among_many_inputs_are_gathered_a_few_at_a_time(as_cpu):
    def slope(kernel, X, Y):
        data = ovk.dataset(X, Y)
        return jax.grad(lambda kernel: by_neighbors(kernel, data, jnp.float32(1e-3)))(kernel)

    kernel = ovk.Separable(ovk.RBF(np.ones(1000, np.float32)), ovk.OutputKernel.identity(40))
    X, Y = (jax.ShapeDtypeStruct((2000, width), np.float32) for width in (1000, 40))
    assert jax.jit(slope).lower(kernel, X, Y).compile().memory_analysis().temp_size_in_bytes < 3e8
