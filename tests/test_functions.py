"""Draws that are functions."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, dense_posterior, make
from sklearn.metrics.pairwise import laplacian_kernel

import ovkjax as ovk

KEY = jax.random.key(0)
LAM = 1e-2 * np.array([[1.0, 0.9, -0.2], [0.9, 2.0, 0.3], [-0.2, 0.3, 0.5]])


def bend(W, X):
    return jnp.tanh(X @ W)


SCALES = np.array([0.8, 1.7])
KERNELS = {
    "rbf": ovk.RBF(SCALES),
    "matern-1/2": ovk.Matern(SCALES, 0.5),
    "matern-3/2": ovk.Matern(SCALES, 1.5),
    "matern-5/2": ovk.Matern(SCALES, 2.5),
    "rational": ovk.RationalQuadratic(SCALES, 0.4),
    "laplacian": ovk.Laplacian(SCALES),
    "periodic": ovk.Periodic(SCALES, np.array([2.0, 3.0])),
    "linear": ovk.Linear(SCALES),
    "sum": 0.5 * ovk.Linear() + 2.0 * ovk.Columns(ovk.Matern(), 1),
    "product": (ovk.RBF(2.0) + 0.3 * ovk.Matern()) * ovk.Columns(ovk.Periodic(1.0, 2.0), 0),
    "features": ovk.Features(
        ovk.Columns(ovk.RBF(), [0, 2]), bend, np.arange(6.0).reshape(2, 3) / 5
    ),
}


def assert_moments(values, mean, covariance):
    """Each within five standard errors, which are estimated from the draws."""
    values = np.asarray(values).reshape(len(values), -1) - np.reshape(mean, (1, -1))
    products, root = values[:, :, None] * values[:, None], len(values) ** 0.5
    covariance = np.reshape(covariance, products.shape[1:])
    assert np.all(abs(values.mean(0)) < 5 * values.std(0) / root)
    assert np.all(abs(products.mean(0) - covariance) < 5 * products.std(0) / root)
    np.testing.assert_allclose(np.mean(values**2, 0), np.diag(covariance), rtol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_draws_have_the_posteriors_moments_under_each_kernel(name):
    k = KERNELS[name]
    case = make("complete", n=12, m=2).but(k=lambda X, Z, _: np.asarray(k(X, Z)))
    post = ovk.posterior(ovk.Separable(k, ovk.OutputKernel(case.B)), case.data(), case.lam)
    covariance, amplitude = dense_posterior(case)
    values = post.draw(KEY, 6000, waves=64)(case.new)
    assert values.shape == (6000, 5, 2)
    assert_moments(values, case.predict(), amplitude * covariance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "intercept", "lam", "solver"),
    [
        ("masked", True, np.diag(LAM), None),
        ("per-task", "shared", 1e-2, None),
        ("complete", True, LAM, None),
        ("masked", False, LAM, ovk.CG()),
    ],
)
def test_draws_have_the_posteriors_moments_in_each_layout(layout, intercept, lam, solver):
    case = make(layout)
    kernel = case.kernel() + ovk.Separable(ovk.Linear(3.0), ovk.OutputKernel.identity(3))
    post = ovk.posterior(kernel, case.data(), lam, intercept=intercept, solver=solver)
    values = post.draw(KEY, 6000, waves=64)(case.new)
    assert_moments(values, post.model.predict(case.new), post.covariance(case.new))


@pytest.mark.slow
def test_under_nystrom_with_enough_centers():
    case = make("complete", n=200, d=1)
    post = ovk.posterior(case.kernel(), case.data(), 1e-3, solver=ovk.Nystrom(12), intercept=True)
    values = post.draw(KEY, 6000, waves=64)(case.new)
    assert_moments(values, post.model.predict(case.new), post.covariance(case.new))
    with pytest.raises(ValueError, match="Draw before saving"):
        pickle.loads(pickle.dumps(post)).draw(KEY)


@pytest.mark.slow
def test_each_draw_is_about_as_rough_as_it_should_be_between_precise_data():
    """Its variance there is 3e-5 of the prior's, and lies in frequencies that are as rare."""
    X = np.linspace(0, 4, 101)
    kernel = ovk.Separable(ovk.Matern(1.0), ovk.OutputKernel.identity(1))
    post, between = ovk.posterior(kernel, ovk.dataset(X, np.sin(X)), 1e-10), X[1:] - 0.02
    errors = post.draw(KEY, 100)(between)[..., 0] - post.model.predict(between)[None]
    shares = np.mean(errors**2 / post.variance(between)[None], 1)
    assert 0.5 < np.median(shares) < 1.2


@pytest.fixture(scope="module")
def drawn():
    case = make("masked")
    post = ovk.posterior(case.kernel(), case.data(), case.lam, intercept=True)
    return case, post, post.draw(KEY, 4)


def test_a_point_has_one_value_whatever_else_is_asked(drawn):
    case, _, f = drawn
    values = f(case.new)
    many = np.vstack([np.random.default_rng(0).normal(size=(1500, 2)), case.new])
    assert_close(f(many)[:, -5:], values, 1e-12)
    assert_close(f(case.new[2:3]), values[:, 2:3], 1e-12)
    task = np.array([2, 0, 1, 1, 0])
    assert_close(f(case.new, task=task), values[:, np.arange(5), task], 1e-12)
    assert f(case.new[:0]).shape == (4, 0, 3)
    assert np.ptp(values, axis=0).min() > 0


def test_it_passes_through_jit_vmap_scan_and_grad(drawn):
    case, post, f = drawn
    values, keys = f(case.new), jnp.stack([KEY, jax.random.key(1)])
    assert_close(jax.jit(lambda f, X: f(X))(f, case.new), values, 1e-12)
    batch = jax.jit(jax.vmap(lambda key: post.draw(key, 4)))(keys)
    assert_close(jax.lax.scan(lambda _, f: (None, f(case.new)), None, batch)[1][0], values, 1e-10)
    slope, step = jax.grad(lambda X: f(X).sum())(case.new), 1e-6 * np.array([[1.0, 0.0]])
    difference = (f(case.new + step) - f(case.new - step)).sum((0, 2)) / 2e-6
    assert_close(slope[:, 0], difference, 1e-6)


@pytest.mark.slow
def test_a_draw_has_a_derivative_in_the_kernel_the_data_and_lam():
    case = make("masked")

    def value(x):
        moved = case.but(lengthscale=x[0], B=case.B + x[1] * np.eye(3), Y=case.Y * x[2])
        post = ovk.posterior(moved.kernel(), moved.data(), x[3] * 1e-2, intercept=True)
        return jnp.sum(post.draw(KEY, 2, waves=32)(case.new) ** 2)

    x, compiled = jnp.array([1.1, 0.2, 0.9, 1.3]), jax.jit(value)
    expected = [(compiled(x + step) - compiled(x - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert_close(jax.jit(jax.grad(value))(x), np.array(expected), 1e-6)


def test_draws_and_their_posterior_are_saved_and_pickled(drawn):
    case, post, f = drawn

    def copies(thing):
        ovk.save(file := io.BytesIO(), thing)
        file.seek(0)
        return ovk.load(file), pickle.loads(pickle.dumps(thing))

    for copy in *copies(f), *(post.draw(KEY, 4) for post in copies(post)):
        assert_close(copy(case.new), f(case.new), 1e-10)


def test_draws_of_a_feature_map_load_with_a_template():
    case, file = make("complete"), io.BytesIO()
    kernel = ovk.Separable(KERNELS["features"] + ovk.Laplacian(), ovk.OutputKernel(case.B))
    f = ovk.posterior(kernel, case.data(), case.lam).draw(KEY, 2)
    ovk.save(file, f)
    file.seek(0)
    assert_close(ovk.load(file, template=kernel)(case.new), f(case.new), 1e-12)


@pytest.mark.slow
def test_dates_in_float32_and_a_task_that_was_never_seen():
    hours = np.arange(40.0)
    Y = np.c_[np.sin(hours / 5), hours * np.nan].astype(np.float32)
    kernel = ovk.Separable(ovk.RBF(5.0), ovk.OutputKernel.identity(2))
    with jax.enable_x64(False):
        post = ovk.posterior(
            kernel, ovk.dataset(1.7e9 + hours, Y, num_tasks=2), 1e-3, intercept=True
        )
        between = 1.7e9 + hours[:3] + 0.5
        far, variance = post.draw(KEY, 400)(between), post.variance(between)
    assert np.isnan(far[..., 1]).all()
    np.testing.assert_allclose(np.var(far[..., 0], 0), variance[:, 0], rtol=0.3)


def test_many_outputs_take_memory_in_proportion():
    X = np.linspace(0, 1, 50, dtype=np.float32)
    kernel = ovk.Separable(ovk.RBF(0.3), ovk.OutputKernel.identity(4096))
    data = ovk.dataset(X, np.ones((50, 4096), np.float32))
    whole = jax.jit(lambda data: ovk.posterior(kernel, data, 1e-3).draw(KEY, 16)(X))
    assert whole.lower(data).compile().memory_analysis().temp_size_in_bytes < 4e8


class Own(ovk.RBF):
    pass


@pytest.mark.parametrize(
    ("k", "named"),
    [
        (ovk.Polynomial(), "Polynomial"),
        (ovk.RBF() + ovk.Categorical(), "Categorical"),
        (ovk.RBF() * (ovk.Linear() + ovk.RBF()), "a product with Linear"),
        (Own(), "Own"),
        (None, "CurlFree"),
    ],
)
def test_other_kernels_are_refused_by_name(k, named):
    kernel = (
        ovk.CurlFree(ovk.RBF()) if k is None else ovk.Separable(k, ovk.OutputKernel.identity(2))
    )
    post = ovk.posterior(kernel, make("complete", m=2).data(), 1e-2)
    with pytest.raises(ValueError, match=f"cannot take {named}.*sample"):
        post.draw(KEY)


@pytest.mark.parametrize("d", [1, 3, 20])
def test_the_laplacian_kernel_is_scikit_learns(d):
    X, Z = np.random.default_rng(0).normal(size=(2, 9, d))
    scales = np.linspace(2, 5, d)[None]
    assert_close(ovk.Laplacian(scales[0])(X, Z), laplacian_kernel(X / scales, Z / scales, 1), 1e-12)
    slope = jax.grad(lambda s: ovk.Laplacian(s)(X).sum())(3.0)
    distances = np.abs(X[:, None] - X[None]).sum(2)
    assert_close(slope, np.sum(np.exp(-distances / 3) * distances) / 9)
    assert not jax.grad(lambda x: ovk.Laplacian()(x, X[:1])[0, 0])(X[:1]).any()
