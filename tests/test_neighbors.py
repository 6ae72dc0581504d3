"""Kernels that are short beside the data, where the preconditioner regresses on neighbours."""

import jax
import numpy as np
import pytest
from reference import assert_close, make

import ovkjax as ovk
from ovkjax._solvers import limits

pytestmark = pytest.mark.slow


@pytest.fixture
def small_data_count_as_large(monkeypatch):
    monkeypatch.setattr(limits, "NEIGHBOR_ROWS", 500)


def short(layout):
    return make(layout, n=900, m=2).but(lengthscale=0.15, lam=1e-6)


@pytest.mark.usefixtures("small_data_count_as_large")
@pytest.mark.parametrize(("layout", "intercept"), [("complete", True), ("per-task", False)])
def test_an_eager_fit_takes_a_fraction_of_the_passes(layout, intercept):
    case = short(layout)

    def fit(data):
        return ovk.fit(case.kernel(), data, case.lam, solver=ovk.CG(rank=64), intercept=intercept)

    model, low_rank = fit(case.data()), jax.jit(fit)(case.data())
    assert_close(model.predict(case.new), case.predict(intercept), 1e-6)
    assert 3 * model.info.iterations < low_rank.info.iterations


@pytest.mark.usefixtures("small_data_count_as_large")
@pytest.mark.parametrize(("layout", "intercept"), [("complete", True), ("masked", False)])
def test_the_estimated_evidence_is_unbiased(layout, intercept):
    case = short(layout)

    def evidence(lengthscale, **options):
        kernel = case.but(lengthscale=lengthscale).kernel()
        return ovk.objectives.evidence(kernel, case.data(), 1e-4, intercept=intercept, **options)

    @jax.jit
    def estimate(key):
        solver = ovk.CG(rank=32, tol=1e-6)
        return jax.value_and_grad(evidence)(case.lengthscale, solver=solver, key=key, probes=4)

    found = np.array([estimate(key) for key in jax.random.split(jax.random.key(0), 16)])
    exact = np.array(jax.value_and_grad(evidence)(case.lengthscale))
    assert np.all(np.abs(found.mean(0) - exact) <= found.std(0, ddof=1) + 1e-6)  # 4 standard errors
