"""The forms that a GPU takes give the dense solve's answers. They run on any device."""

import re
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


@pytest.mark.parametrize("lams", [[1e-2], np.logspace(-3, 0, 10)])
def test_independent_tasks_are_factored_together(lams):
    case = make("masked", n=60, m=3).but(B=np.eye(3))
    kernel = case.kernel(ovk.OutputKernel.identity(3))
    data = case.data()._replace(_counts=None)  # so that no count of gaps suggests another route
    models = jax.vmap(lambda lam: ovk.fit(kernel, data, lam))(np.asarray(lams))
    assert models.info.route == ("task-cholesky" if len(lams) == 1 else "task-eigen")
    got = jax.vmap(lambda model: model.predict(case.new))(models)
    assert_close(got[0], case.but(lam=lams[0]).predict())


def test_the_neighbors_blocks_are_taken_together(device, monkeypatch):
    monkeypatch.setattr("ovkjax._solvers.limits.NEIGHBOR_ROWS", 500)
    case = make("complete", n=900, m=2).but(lengthscale=0.15, lam=1e-6)

    def fit():
        return ovk.fit(case.kernel(), case.data(), case.lam, solver=ovk.CG(rank=64))

    device(tile=2400)  # three of the eight blocks at once
    together = fit()
    device(**asdict(devices.cpu(2**34)))
    assert_close(together.predict(case.new), case.predict(), 1e-6)
    assert abs(together.info.iterations - fit().info.iterations) <= 1


@pytest.mark.parametrize("d", [3, 7, 40])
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


@pytest.mark.parametrize(("layout", "coupled"), [("masked", True), ("complete", False)])
@pytest.mark.parametrize(("inner", "outer"), [(2, 7), (7, 2)])
def test_nested_batches_run_in_chunks_that_fit_the_budget(layout, coupled, inner, outer, device):
    case = make(layout, n=20)
    case = case if coupled else case.but(B=np.eye(3))
    output = None if coupled else ovk.OutputKernel.identity(3)
    order = case.data()._weights.observed(3) if coupled else 20
    scales, lams = np.linspace(0.7, 1.3, outer * inner).reshape(outer, inner), np.full(inner, 0.02)

    def predict(scale, lam):
        kernel = case.but(lengthscale=scale).kernel(output)
        return ovk.fit(kernel, case.data(), lam).predict(case.new)

    def largest_batch():
        program = jax.jit(jax.vmap(jax.vmap(predict), (0, None))).lower(scales, lams)
        found = re.findall(rf"<((?:\d+x)*){order}x{order}xf64", program.as_text())
        return program, max(np.prod([int(n) for n in lead.split("x")[:-1]]) for lead in found)

    assert largest_batch()[1] == inner * outer
    device(budget=5 * 8 * (max(4 * order**2, 7 * 20**2) + 12 * 60) + 8)  # five members
    program, members = largest_batch()
    if coupled:  # otherwise the members' kernel matrices have that shape too
        assert 1 < members <= 5
    dense = [[case.but(lengthscale=s, lam=0.02).predict() for s in row] for row in scales]
    assert_close(program.compile()(scales, lams), np.array(dense))
