"""Split conformal bands: the order statistic, and the coverage that it gives."""

import jax
import numpy as np
import pytest
from reference import assert_close, make

import ovkjax as ovk


@pytest.fixture(scope="module")
def post():
    case = make("complete", n=40)
    return ovk.posterior(case.kernel(), case.data(), case.lam, intercept=True)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_the_radius_is_an_order_statistic(layout, scaled, post):
    held = make(layout, n=90, seed=1)
    held = held.but(w=held.w * (np.arange(90) >= 3))

    def unit(X):
        return np.sqrt(post.variance(X, noise=True)) if scaled else np.ones((len(X), 3))

    scores = np.abs(held.Y - post.model.predict(held.X)) / unit(held.X)
    columns = [np.sort(scores[3:, t][held.mask[3:, t]]) for t in range(3)]
    radius = np.array([column[-(-(len(column) + 1) * 4 // 5) - 1] for column in columns])
    band = ovk.conformal(post if scaled else post.model, held.data(), 0.8)
    mean, half = post.model.predict(held.new), radius[None] * unit(held.new)
    assert_close(band.interval(held.new), (mean - half, mean + half))
    assert_close(band.interval(held.new, task=2)[1], (mean + half)[:, 2])


def test_it_covers_heavy_tailed_noise_at_the_stated_rate(post):
    """With 19 rows at 90% the rate is exactly 18 in 20, whatever the model."""
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(4000, 20, 2)), rng.standard_t(2, size=(4000, 20, 3))

    def covered(X, Y):
        low, high = ovk.conformal(post, ovk.dataset(X[:19], Y[:19])).interval(X[19:])
        return (low <= Y[19:]) & (Y[19:] <= high)

    rate = np.mean(jax.jit(jax.vmap(covered))(X, Y))
    assert abs(rate - 0.9) < 4 * (0.09 / 12_000) ** 0.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("coverage", "needed"), [(0.9, 9), (0.95, 19), (0.7, 3), (0.8, 4)])
def test_too_few_rows_give_an_infinite_band_and_say_how_many(coverage, needed, dtype, post):
    held = make("complete", n=needed)
    assert np.isfinite(ovk.conformal(post.model, held.data(), dtype(coverage)).radius).all()
    mask = held.mask.copy()
    mask[0, 1] = False
    with pytest.warns(UserWarning, match=f"needs {needed} held-out .* task 1 has {needed - 1}"):
        band = ovk.conformal(post.model, held.but(mask=mask).data(), dtype(coverage))
    low, high = band.interval(held.new)
    assert (np.isneginf(low) == np.isposinf(high)).all()
    assert (np.isposinf(high) == np.array([[False, True, False]])).all()


def test_one_flat_output():
    case = make("complete", m=1)
    data = ovk.dataset(case.X, case.Y[:, 0])
    band = ovk.conformal(ovk.posterior(case.kernel(), data, case.lam), data._replace(X=-data.X))
    assert [end.shape for end in band.interval(case.new)] == [(5,), (5,)]


def test_refusals(post):
    data = make("complete").data()
    for coverage in (0, 1, -0.1, np.nan):
        with pytest.raises(ValueError, match="strictly between 0 and 1"):
            ovk.conformal(post, data, coverage)
    with pytest.raises(ValueError, match=r"For 90%, pass 0\.9"):
        ovk.conformal(post, data, 90)
    with pytest.raises(ValueError, match="2 tasks, but the model has 3"):
        ovk.conformal(post, make("complete", m=2).data())
    with pytest.raises(TypeError, match="must be a Dataset"):
        ovk.conformal(post, (data.X, data.Y))
    assert np.isnan(jax.jit(ovk.conformal)(post, data, 1.5).radius).all()
