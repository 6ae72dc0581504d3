"""Draws have the posterior's covariance, no noise of their own, and memory like their result's."""

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk

KEY = jax.random.key(0)


@pytest.mark.parametrize("gaps", [False, True])
def test_draws_at_close_points_are_as_smooth_as_exact_ones_in_float32(gaps):
    x, z = np.linspace(0.1, 9.9, 30)[:, None], np.linspace(0, 10, 600)[:, None]
    Y = np.c_[np.sin(x), np.where(gaps & (x > 5), np.nan, x)].astype(np.float32)
    kernel = ovk.Separable(ovk.RBF(2.0), ovk.OutputKernel.identity(2))
    post = ovk.posterior(kernel, ovk.dataset(x.astype(np.float32), Y), 5e-5, amplitude=1.0)
    draws = np.asarray(post.sample(z, KEY, 500), float)[:, :, 0] - post.model.predict(z)[None, :, 0]
    k = np.asarray(rbf(x, z, 2.0))
    C = rbf(z, z, 2.0) - k.T @ np.linalg.solve(rbf(x, x, 2.0) + 1.5e-3 * np.eye(30), k)
    assert np.mean(draws**2) == pytest.approx(np.diag(C).mean(), rel=0.1)
    steps = np.mean(np.diag(np.diff(np.diff(C, axis=0), axis=1)))
    assert np.mean(np.diff(draws, axis=1) ** 2) == pytest.approx(steps, rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "k", "coupled", "options"),
    [
        ("complete", rbf, True, {"intercept": "shared"}),
        ("masked", rbf, True, {}),
        ("per-task", rbf, False, {"intercept": True}),
        ("complete", linear, True, {"intercept": True}),
        ("masked", rbf, False, {"solver": ovk.Nystrom(5), "intercept": True}),
        ("complete", rbf, True, {"solver": ovk.Nystrom(5)}),
    ],
)
def test_every_form_draws_from_its_covariance_and_has_its_slope(layout, k, coupled, options):
    case = make(layout).but(k=k, lam=np.array([0.01, 0.03, 0.1]))
    kernel = case.kernel(None if coupled else ovk.OutputKernel.from_diagonal([1.0, 0.2, 3.0]))
    post, new = ovk.posterior(kernel, case.data(), case.lam, **options), case.new[:2]
    draws = np.asarray(post.sample(new, KEY, 40_000) - post.model.predict(new)[None]).reshape(-1, 6)
    C = np.asarray(post.covariance(new)).reshape(6, 6)
    assert (
        np.abs((draws.T @ draws / len(draws) - C) / np.sqrt(np.outer(*[np.diag(C)] * 2))).max()
        < 0.025
    )

    def draw(shift):
        return post.sample(new + shift, KEY)

    assert_close(jax.jacfwd(draw)(0.0), (draw(1e-5) - draw(-1e-5)) / 2e-5, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("k", [ovk.RBF(3.0), ovk.Linear()])
def test_many_outputs_need_no_matrix_between_them_all(k):
    X = np.random.default_rng(0).normal(size=(40, 3))

    def scratch(call, m):
        def job(Y):
            kernel = ovk.Separable(k, ovk.OutputKernel.identity(m))
            return call(ovk.posterior(kernel, ovk.dataset(X, Y), 1e-3))

        return jax.jit(job).lower(np.zeros((40, m))).compile().memory_analysis().temp_size_in_bytes

    assert scratch(lambda post: post.sample(X[:20], KEY), 4096) < 20 * 8 * 40 * 4096
    assert scratch(lambda post: post.covariance(X[:1]), 1024) < 4 * 8 * 1024**2
