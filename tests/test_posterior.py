"""Variances, covariances and samples against the dense bordered system and other libraries."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import LAYOUTS, SumCase, assert_close, dense_posterior, linear, make, rbf
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import ovkjax as ovk
from ovkjax._base.sharding import WHOLE
from ovkjax._solvers import limits
from ovkjax._solvers.precondition.pivoted import pivoted_cholesky

LAMS = np.array([0.003, 0.01, 0.05])


def diagonal(covariance):
    return covariance.__array_namespace__().einsum("atat->at", covariance)


def check(case, intercept=False, centers=None, kernel=None, tol=1e-8):
    solver = None if centers is None else ovk.Nystrom(centers, tol=1e-12)
    arguments = (kernel or case.kernel(), case.data(), case.lam)
    post = ovk.posterior(*arguments, intercept=intercept, solver=solver)
    unit, amplitude = dense_posterior(case, intercept, centers)
    assert_close(post.amplitude, amplitude, tol)
    assert_close(post.covariance(case.new), amplitude * unit, tol)
    assert_close(post.variance(case.new), amplitude * diagonal(unit), tol)
    assert post.looseness < 1e-9
    return post, amplitude * diagonal(unit)


def summed(layout, first=(ovk.RBF, rbf)):
    case = make(layout)
    second = (lambda scale: ovk.RBF(scale / 2), lambda X, Z, scale: rbf(X, Z, scale / 2))
    return SumCase(**vars(case), inputs=(first, second), Bs=(case.B, np.array([0.3, 0.1, 0.5])))


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True, "shared"])
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
@pytest.mark.parametrize("form", ["dual", "linear", "nystrom"])
def test_it_is_the_dense_posterior(form, layout, intercept):
    case = make(layout).but(lam=LAMS, k=linear if form == "linear" else rbf)
    check(case, intercept, case.X[:6] if form == "nystrom" else None)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chosen_tasks_and_new_observations(layout):
    case = make(layout).but(lam=LAMS)
    post, variances = check(case, True)
    task = np.array([2, 0, 1, 1, 0])
    assert_close(post.variance(case.new, task), variances[np.arange(5), task], 1e-8)
    noise = post.amplitude * case.w.sum() * LAMS[1]
    assert_close(post.variance(case.new, 1, noise=True), variances[:, 1] + noise, 1e-8)
    assert_close(post.model.predict(case.new), case.predict(True))
    assert post.variance(case.new[:0]).shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "per-task"])
@pytest.mark.parametrize("form", ["dual", "nystrom", "linear"])
def test_a_sum_of_kernels(form, layout):
    case = summed(layout)
    if form == "linear":
        case = case.but(inputs=((ovk.Linear, linear),) * 2)
    check(case, True, case.X[:5] if form == "nystrom" else None)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "masked"])
@pytest.mark.parametrize("k", [rbf, linear])
@pytest.mark.parametrize("B", ["identity", "diagonal", "singular"])
def test_structured_output_kernels(B, k, layout):
    v = np.array([1.0, 0.5, 2.0])
    dense, output = {
        "identity": (np.eye(3), ovk.OutputKernel.identity(3)),
        "diagonal": (np.diag(v), ovk.OutputKernel.from_diagonal(v)),
        "singular": (np.outer(v, v), ovk.OutputKernel(np.outer(v, v))),
    }[B]
    case = make(layout).but(B=dense, k=k)
    check(case, True, kernel=case.kernel(output))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_a_vector_field(layout):
    class Field(type(make(layout))):
        def between(self, at, xp):
            r = (at[:, None] - self.X[None]) / self.lengthscale
            blocks = np.eye(2)[None, None] - r[..., :, None] * r[..., None, :]
            blocks *= rbf(at, self.X, self.lengthscale)[..., None, None]
            return blocks.transpose(0, 2, 1, 3).reshape(2 * len(at), -1)

    case = Field(**vars(make(layout, m=2))).but(lengthscale=1.0)
    check(case, True, kernel=ovk.CurlFree(ovk.RBF(1.0)))


def test_it_is_scikit_learns_gaussian_process():
    case = make("complete", m=1)
    y, noise = case.Y[:, 0], 2.5 * case.w.sum() * case.lam / case.w
    peer = GaussianProcessRegressor(2.5 * kernels.RBF(1.3), alpha=noise, optimizer=None)
    mean, covariance = peer.fit(case.X, y).predict(case.new, return_cov=True)
    kernel = ovk.Separable(ovk.RBF(1.3), ovk.OutputKernel.identity(1))
    post = ovk.posterior(kernel, ovk.dataset(case.X, y, weights=case.w), case.lam, amplitude=2.5)
    assert_close(post.model.predict(case.new), mean, 1e-8)
    assert_close(post.variance(case.new), np.diag(covariance), 1e-8)
    assert_close(post.covariance(case.new)[:, 0, :, 0], covariance, 1e-8)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_samples_have_the_mean_and_covariance(dtype):
    case = make("masked")
    case = case.but(new=np.vstack([case.new, case.new[:1]]))  # so the covariance is singular
    post = ovk.posterior(case.kernel(), case.data(dtype), case.lam, intercept=True)
    draws = post.sample(case.new, jax.random.key(0), 100_000)
    assert draws.shape == (100_000, 6, 3)
    assert draws.dtype == dtype
    unit, amplitude = dense_posterior(case, True)
    deviations = np.sqrt(amplitude * diagonal(unit)).ravel()
    z = (np.asarray(draws) - case.predict(True)[None]).reshape(-1, 18) / deviations
    expected = amplitude * unit.reshape(18, 18) / np.outer(deviations, deviations)
    assert np.abs(z.mean(0)).max() < 5 / 100_000**0.5
    assert np.abs(z.T @ z / len(z) - expected).max() < 5 * (2 / 100_000) ** 0.5


@pytest.fixture
def ranks(monkeypatch):
    return lambda *ladder: monkeypatch.setattr(limits, "VARIANCE_RANKS", ladder)


def excess(case, post, intercept):
    exact = diagonal(dense_posterior(case, intercept)[0])
    return np.sqrt(post.variance(case.new) / post.amplitude / exact) - 1


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True, "shared"])
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_the_rank_grows_until_the_bound_is_tight(layout, intercept, ranks):
    ranks(32, 64, 128, 192)
    case = make(layout, n=500, m=2).but(lam=LAMS[:2] / 10, new=make(layout, n=60, seed=1).X * 1.5)
    post = ovk.posterior(case.kernel(), case.data(), case.lam, intercept=intercept, solver=ovk.CG())
    over = excess(case, post, intercept)
    assert 0 < over.min() + 1e-9
    assert 1e-7 < over.max() <= post.looseness < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_a_loose_bound_is_still_a_bound_and_says_so(layout, ranks, monkeypatch):
    ranks(32)
    monkeypatch.setattr(limits, "NEARBY", (2,))
    case = make(layout, n=300, m=2).but(lengthscale=0.4, lam=1e-3)
    with pytest.warns(ovk.ConvergenceWarning, match="too large, though never too small"):
        post = ovk.posterior(case.kernel(), case.data(), case.lam, intercept=True, solver=ovk.CG())
    over = excess(case, post, True)
    assert over.min() > 0
    assert 0.05 < over.max() < post.looseness


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_neighbors_tighten_a_bound_that_the_rank_leaves_loose(layout, ranks):
    ranks(32)
    case = make(layout, n=300, m=2).but(lengthscale=0.4, lam=1e-3)
    post = ovk.posterior(case.kernel(), case.data(), case.lam, intercept=True, solver=ovk.CG())
    over = excess(case, post, True)
    assert 0 < over.min() <= over.max() <= post.looseness < 0.05


@pytest.mark.slow
def test_the_bound_holds_under_jit(ranks):
    ranks(32, 96)
    case = make("complete", n=400).but(lam=1e-3)
    make_posterior = jax.jit(lambda *a: ovk.posterior(*a, solver=ovk.CG(), intercept=True))
    post = make_posterior(case.kernel(), case.data(), case.lam)
    over = excess(case, post, True)
    assert 0 < over.min() <= over.max() <= post.looseness < 0.02


def test_far_from_the_centers_the_variance_is_the_priors():
    case = make("complete", n=200)
    post = ovk.posterior(case.kernel(), case.data(), case.lam, solver=ovk.Nystrom(20))
    assert_close(post.variance(np.full((1, 2), 40.0))[0], post.amplitude * np.diag(case.B), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("k", [rbf, linear])
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_float32_is_close(layout, k):
    case = make(layout, n=200).but(k=k, lam=1e-3)
    post = ovk.posterior(case.kernel(), case.data(np.float32), case.lam, intercept=True)
    assert post.variance(case.new).dtype == np.float32
    assert np.abs(excess(case, post, True)).max() < 1e-3


def test_variances_lost_to_rounding_are_reported():
    case = make("complete", n=300, m=1).but(lengthscale=30.0, lam=2e-6)
    with pytest.warns(ovk.ConvergenceWarning) as caught:
        ovk.posterior(case.kernel(), case.data(np.float32), case.lam)
    assert any("Rounding may put the standard deviations off" in str(w.message) for w in caught)


@pytest.mark.slow
@pytest.mark.parametrize("k", [rbf, linear])
def test_a_task_with_no_entries(k):
    case = make("masked").but(k=k)
    case = case.but(mask=case.mask & np.array([True, True, False]))
    check(case)
    post = ovk.posterior(case.kernel(), case.data(), case.lam, intercept=True)
    variances, (unit, amplitude) = post.variance(case.new), dense_posterior(case, True)
    assert np.isposinf(variances[:, 2]).all()
    assert_close(variances[:, :2], amplitude * diagonal(unit)[:, :2], 1e-8)


def test_rows_of_weight_zero_are_absent():
    case = make("complete")
    padded = case.but(w=np.where(np.arange(24) < 18, case.w, 0))
    kept = case.but(X=case.X[:18], Y=case.Y[:18], w=case.w[:18], mask=case.mask[:18])
    post = ovk.posterior(case.kernel(), padded.data(), case.lam, intercept=True)
    unit, amplitude = dense_posterior(kept, True)
    assert_close(post.covariance(case.new), amplitude * unit, 1e-8)


def test_many_queries_are_tiled():
    case = make("masked")
    post = ovk.posterior(case.kernel(), case.data(), case.lam)
    many = np.tile(case.new, (1001, 1))
    assert_close(post.variance(many), np.tile(post.variance(case.new), (1001, 1)), 1e-12)


def test_a_batch_over_lambda():
    case = make("complete")

    def at(lam):
        return ovk.posterior(case.kernel(), case.data(), lam, intercept=True)

    batch = jax.jit(jax.vmap(at))(LAMS)
    variances = jax.vmap(lambda post: post.variance(case.new))(batch)
    for lam, actual in zip(LAMS, variances, strict=True):
        unit, amplitude = dense_posterior(case.but(lam=lam), True)
        assert_close(actual, amplitude * diagonal(unit), 1e-8)
    with pytest.raises(ValueError, match="batch"):
        batch.variance(case.new)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_an_acquisition_function_has_two_derivatives_in_x(layout):
    case = make(layout)
    post = ovk.posterior(case.kernel(), case.data(), case.lam, intercept="shared")

    def ours(x):
        return jnp.sqrt(post.variance(x[None], 1))[0]

    def dense(x):
        unit, amplitude = dense_posterior(case.but(X=jnp.asarray(case.X), new=x[None]), "shared")
        return jnp.sqrt(amplitude * unit[0, 1, 0, 1])

    for derivative in (jax.grad, jax.hessian):
        assert_close(*(jax.jit(derivative(f))(case.new[0]) for f in (ours, dense)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "intercept", "form"),
    [
        ("complete", True, "dual"),
        ("per-task", "shared", "dual"),
        ("masked", True, "linear"),
        ("complete", False, "nystrom"),
    ],
)
def test_derivatives_in_everything(layout, intercept, form):
    case = make(layout, n=12).but(lam=LAMS, k=linear if form == "linear" else rbf)
    case = case.but(new=case.new[:2])
    centers = case.X[:4] if form == "nystrom" else None
    probe = np.random.default_rng(1).normal(size=(2, 3, 2, 3))

    def ours(arrays):
        at, solver = case.but(**arrays), None if centers is None else ovk.Nystrom(centers)
        post = ovk.posterior(at.kernel(), at.data(), at.lam, intercept=intercept, solver=solver)
        if layout == "complete":
            return jnp.sum(post.covariance(at.new) * probe)
        return jnp.sum(post.variance(at.new) * diagonal(probe))

    def dense(arrays):
        unit, amplitude = dense_posterior(case.but(**arrays), intercept, centers)
        if layout == "complete":
            return amplitude * jnp.sum(unit * probe)
        return amplitude * jnp.sum(diagonal(unit) * diagonal(probe))

    arrays = case.arrays() | {"new": case.new}
    assert_close(*(jax.jit(jax.grad(f))(arrays) for f in (ours, dense)), 1e-6)


@pytest.mark.slow
def test_a_kernel_may_close_over_what_is_differentiated():
    case = make("complete", n=12, m=1)

    def ours(scale):
        k = ovk.Custom(lambda x, z: jnp.exp(-0.5 * jnp.sum((x - z) ** 2) / scale**2))
        kernel = ovk.Separable(k, ovk.OutputKernel(case.B))
        return ovk.posterior(kernel, case.data(), case.lam, amplitude=1).variance(case.new).sum()

    def dense(scale):
        return diagonal(dense_posterior(case.but(lengthscale=scale))[0]).sum()

    assert_close(jax.jit(jax.grad(ours))(1.3), jax.grad(dense)(1.3), 1e-6)


def test_derivatives_that_would_be_incomplete_are_refused():
    case = make("complete", n=12, m=1)
    post = ovk.posterior(case.kernel(), case.data(), case.lam)
    with pytest.raises(TypeError, match="own arrays have no derivative"):
        jax.grad(lambda post: post.variance(case.new).sum(), allow_int=True)(post)

    def slope(lam):
        post = ovk.posterior(case.kernel(), case.data(), lam)
        return jax.grad(lambda X: post.variance(X).sum())(case.new).sum()

    with pytest.raises(Exception, match="Differentiate in X last"):
        jax.grad(slope)(0.01)


def test_a_float64_posterior_keeps_its_precision_without_x64():
    case = make("complete").but(lam=1e-9, lengthscale=5.0)
    post = ovk.posterior(case.kernel(), case.data(), case.lam)
    expected = post.variance(case.new)
    with jax.enable_x64(False):
        actual = post.variance(case.new)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_refusals():
    case = make("complete")
    arguments = (case.kernel(), case.data(), case.lam)
    with pytest.raises(ValueError, match="Only the squared loss has a posterior"):
        ovk.posterior(*arguments, loss="hinge")
    with pytest.raises(ValueError, match="amplitude must be positive"):
        ovk.posterior(*arguments, amplitude=0)
    with pytest.raises(ValueError, match="amplitude is one number"):
        ovk.posterior(*arguments, amplitude=[1, 2, 3])
    with pytest.raises(ValueError, match="Pass amplitude="):
        ovk.posterior(case.kernel(), ovk.dataset(case.X[:1], case.Y[:1]), 0.1, intercept=True)
    post = ovk.posterior(*arguments)
    for ask in (post.covariance, lambda X: post.sample(X, jax.random.key(0), 1)):
        with pytest.raises(ValueError, match=r"The covariance.*fewer points"):
            ask(np.zeros((1_000_000, 2)))
    with pytest.raises(ValueError, match="3 columns"):
        post.variance(np.zeros((4, 3)))
    with pytest.raises(ValueError, match="num must be"):
        post.sample(case.new, jax.random.key(0), 0)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 256])
@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_float32_understates_nothing_when_the_spectrum_is_steep(layout, rank, ranks):
    ranks(rank or 1024)
    case = make(layout, n=900, m=1, d=6).but(lengthscale=8.0, lam=1e-5)
    case = case.but(new=make(layout, n=50, d=6, seed=1).X)
    post = ovk.posterior(case.kernel(), case.data(np.float32), case.lam, solver=ovk.CG())
    over = excess(case, post, False)
    assert 0 <= over.min() <= over.max() <= post.looseness


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ovkjax.ConvergenceWarning")  # some are at float32's limit
def test_exact_float32_variances_are_not_understated_whatever_the_draw():
    new = make("complete", n=50, d=6, seed=1).X
    for seed in range(6):
        case = make("complete", n=900, m=1, d=6, seed=seed).but(lengthscale=8.0, lam=1e-5, new=new)
        post = ovk.posterior(case.kernel(), case.data(np.float32), case.lam, solver=ovk.Direct())
        assert excess(case, post, False).min() >= 0


@pytest.mark.slow
def test_a_lifted_float32_factor_overshoots_far_less():
    X = np.random.default_rng(0).random((600, 2))
    K, ones = np.asarray(rbf(X, X, 0.16)), jnp.ones(600, "float32")

    def overshoot(below):
        def factor(key):
            matrix = ones, lambda index: jnp.float32(K)[:, index], ones
            return pivoted_cholesky(*matrix, ones[0] / 1e6, 512, WHOLE, key, below)[0]

        factors = np.float64(jax.lax.map(factor, jax.random.split(jax.random.key(0), 9)))
        return -np.median(np.linalg.eigvalsh(K - factors.mT @ factors)[:, 0])

    assert overshoot(True) < overshoot(False) / 3


def test_it_is_gpytorchs_multitask_model():
    """tests/fixtures/gpytorch.json is the output of bench/gpytorch_reference.py."""
    saved = json.loads((Path(__file__).parent / "fixtures" / "gpytorch.json").read_text())
    X, Y, new, F, v, noise, mean, covariance = map(np.array, saved.values())
    kernel = ovk.Separable(ovk.RBF(1.25), ovk.OutputKernel.from_factor(F, v))
    post = ovk.posterior(kernel, ovk.dataset(X, Y), noise / len(X), amplitude=1)
    assert_close(post.model.predict(new), mean, 1e-8)
    assert_close(post.covariance(new).reshape(covariance.shape), covariance, 1e-8)
