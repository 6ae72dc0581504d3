"""The search does not depend on units, origins or the sizes of terms, and finds periods."""

import warnings
from functools import partial

import jax
import numpy as np
import pytest

import ovkjax as ovk

pytestmark = pytest.mark.slow

N, ONE = 120, ovk.OutputKernel.identity(1)


def single(kernel):
    return ovk.Separable(kernel, ONE)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


# Each gives the true kernel for inputs that span `unit`, from a drawing of log-uniform numbers.
TERMS = {
    "trend": lambda draw, unit: draw(0.1, 100) / unit**2 * ovk.Linear(),
    "season": lambda draw, unit: draw(0.3, 3) * ovk.Periodic(draw(0.7, 2), unit / draw(3, 15)),
    "slow": lambda draw, unit: draw(0.3, 30) * ovk.RBF(unit * draw(0.15, 0.5)),
    "fast": lambda draw, unit: draw(0.1, 1) * ovk.RBF(unit * draw(0.015, 0.04)),
    "rough": lambda draw, unit: draw(0.3, 3) * ovk.Matern(unit * draw(0.05, 0.5)),
}
STARTS = {"trend": ovk.Linear(), "season": ovk.Periodic(1.0, 1.0), "rough": ovk.Matern()}
FORMS = ["season", "trend season", "trend rough", "slow fast", "slow season"]


def drawn(form, seed):
    """A draw of the process, at even or random times, with an odd unit and origin for both."""
    rng = np.random.default_rng([FORMS.index(form), seed])

    def draw(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    unit, noise = draw(1e-3, 1e6), draw(0.03, 0.3) ** 2
    x = unit * (np.linspace(0, 1, N) if seed % 2 else np.sort(rng.random(N)))
    kernel = sum(TERMS[name](draw, unit) for name in form.split())
    y = np.linalg.cholesky(kernel(x) + noise * np.eye(N)) @ rng.normal(size=N)
    x, y = x + unit * rng.choice([0, 200]), draw(1e-3, 1e3) * (y + rng.choice([0, 50]))
    return ovk.dataset(x, y), single(kernel), noise / N


def outcomes(form, seeds):
    """How many nats each run ends short of the true parameters, and whether it says so."""
    start = single(sum(1.0 * STARTS.get(name, ovk.RBF()) for name in form.split()))
    for seed in seeds:
        data, kernel, lam = drawn(form, seed)
        with warnings.catch_warnings(record=True, action="always") as told:
            tuned = ovk.tune(start, data, intercept=True)
        assert tuned.converged == (not told)
        true = ovk.objectives.evidence(kernel, data, lam, intercept=True)
        yield N * float(tuned.objective - true), bool(told)


def test_two_hundred_problems_reach_the_evidence_of_their_true_parameters():
    short, told = np.array([found for form in FORMS for found in outcomes(form, range(40))]).T
    reached = short < 0.5
    assert np.sum(reached & (told == 0)) >= 195
    assert np.all(reached | (told == 1))


def test_a_trend_in_calendar_years_has_the_slope_of_least_squares():
    x = 1990 + np.arange(90) / 4
    y = 3 - 0.7 * (x - 1990) + 0.4 * np.random.default_rng(1).normal(size=90)
    tuned = ovk.tune(single(ovk.Linear()), ovk.dataset(x, y), intercept=True)
    assert tuned.converged
    assert tuned.model.primal_coef.item() == pytest.approx(np.polyfit(x, y, 1)[0], rel=0.01)


@pytest.mark.parametrize("start", [7.7, 7.0, 300.0])
def test_a_period_is_found_in_float32(start):
    x = np.arange(280, dtype=np.float32)
    truth = np.sin(2 * np.pi * x / 7) + 0.5 * np.cos(4 * np.pi * x / 7)
    y = truth[:140] + 0.2 * np.random.default_rng(1).standard_normal(140, np.float32)
    tuned = ovk.tune(single(ovk.Periodic(1.0, start)), ovk.dataset(x[:140], y), intercept=True)
    assert tuned.converged
    assert rms(tuned.model.predict(x[140:]) - truth[140:]) < 0.15


def test_rows_recorded_twice_count_once():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, 60)
    y, kernel = np.sin(x) + 0.3 * rng.normal(size=60), single(ovk.RBF())
    once = ovk.tune(kernel, ovk.dataset(x, y))
    rows = rng.permutation(np.r_[0:60, 0:60])
    twice = ovk.tune(kernel, ovk.dataset(x[rows], y[rows]))
    np.testing.assert_allclose(twice.model.predict(x), once.model.predict(x), atol=1e-3)
    np.testing.assert_allclose(twice.lam, once.lam, rtol=1e-2)
    traced = jax.jit(lambda x, y: ovk.tune(kernel, ovk.dataset(x, y)).lam)(x[rows], y[rows])
    np.testing.assert_allclose(traced, once.lam, rtol=1e-2)


def test_ratings_that_agree_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    x = rng.integers(6, size=120).astype(float)
    data = ovk.dataset(x, np.round(np.sin(x) + 0.5 * rng.normal(size=120)))
    tuned = ovk.tune(single(ovk.RBF()), data)
    assert tuned.objective == pytest.approx(ovk.objectives.evidence(tuned.kernel, data, tuned.lam))


def test_a_cheap_and_a_dear_output_keep_a_short_and_a_long_term():
    def dear(x):
        return (6 * x - 2) ** 2 * np.sin(12 * x - 4)

    x, seen = np.linspace(0, 1, 25), [0, 9, 15, 24]
    Y = np.c_[0.5 * dear(x) + 10 * x - 10, np.full(25, np.nan)]
    Y[seen, 1] = dear(x[seen])
    Y += 0.05 * np.random.default_rng(0).normal(size=Y.shape)
    kernel = sum(ovk.Separable(ovk.RBF(), ovk.OutputKernel(np.eye(2))) for _ in range(2))
    tuned = ovk.tune(kernel, ovk.dataset(x, Y), intercept=True)
    assert rms(tuned.model.predict(x)[:, 1] - dear(x)) < 0.5


@pytest.mark.parametrize("traced", [False, True])
def test_a_pure_sinusoid_stays_where_float32_solves(traced):
    x = np.arange(150, dtype=np.float32)
    truth = 2 * np.sin(2 * np.pi * x / 40)
    y = truth + 0.3 * np.random.default_rng(0).normal(size=150).astype(np.float32)
    tune = partial(ovk.tune, single(ovk.Periodic(1.0, 40.0)), intercept=True)
    tuned = (jax.jit(tune) if traced else tune)(ovk.dataset(x, y))
    assert tuned.converged
    assert rms(tuned.model.predict(x) - truth) < 0.1


def test_the_posterior_of_a_float32_optimum_is_tight():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 8, 120).astype(np.float32)
    Y = np.c_[np.cos(x), 3 * np.cos(x), np.sin(x)] + 0.1 * rng.normal(size=(120, 3))
    data = ovk.dataset(x, np.float32(Y), mask=(x[:, None] < [9, 4.5, 9]))
    tuned = ovk.tune(ovk.Separable(ovk.RBF(), ovk.OutputKernel(np.eye(3))), data)
    assert ovk.posterior(tuned.kernel, data, tuned.lam).looseness < 0.05
