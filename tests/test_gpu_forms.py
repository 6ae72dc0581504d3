"""The forms that a GPU takes give the dense solve's answers. They run on any device."""

from dataclasses import asdict

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk
from ovkjax._base import devices

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _as_on_a_gpu(device):
    device(**asdict(devices.gpu(2**34)) | {"tile": 10, "alignment": 4})


@pytest.mark.parametrize(
    ("layout", "k", "solver"),
    [
        ("complete", rbf, ovk.CG(tol=1e-11, rank=6, memory=0)),
        ("masked", rbf, ovk.CG(tol=1e-11, rank=6)),
        ("per-task", rbf, ovk.CG(tol=1e-11, rank=6, memory=0)),
        ("per-task", linear, None),
    ],
)
def test_values_and_gradients(layout, k, solver):
    case = make(layout, n=37).but(k=k, lam=np.array([1e-2, 2e-2, 3e-2]))

    def ours(arrays):
        c = case.but(**arrays)
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=solver, intercept=True)
        return model.predict(c.new).sum()

    def dense(arrays):
        return case.but(**arrays).predict(True).sum()

    assert_close(*(jax.jit(jax.value_and_grad(f))(case.arrays()) for f in (ours, dense)))


@pytest.mark.parametrize("d", [3, 40])
def test_exact_distances_and_their_gradient(d):
    X = np.random.default_rng(0).normal(size=(12, d))

    def ours(s):
        return ovk.Matern(s, nu=0.5)(X[:5], X[5:]).sum()

    def dense(s):
        return jax.numpy.exp(-np.linalg.norm(X[:5, None] - X[None, 5:], axis=2) / s).sum()

    assert_close(jax.value_and_grad(ours)(2.0), jax.value_and_grad(dense)(2.0))


def test_coupled_tasks_that_are_empty_or_tiny():
    """Such a task's scale is infinite, which a product with a one-hot row would spread as NaN."""
    case = make("per-task", n=9, m=3)
    for kept in np.arange(9), np.flatnonzero(case.task != 2):
        part = case.but(w=np.where(np.isin(np.arange(9), kept), case.w, 0))
        model = ovk.fit(part.kernel(), part.data(), part.lam)
        assert_close(model.predict(part.new), part.predict())
