"""The evidence by conjugate gradients, against the dense formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, dense_evidence, linear, make, rbf

import ovkjax as ovk
from ovkjax._solvers import limits
from ovkjax._tuning import search

KEYS = jax.random.split(jax.random.key(0), 200)
slow = pytest.mark.slow


def assert_unbiased(estimate, exact, arrays):
    """Over 200 keys, every mean is within four standard errors, plus the solve's tolerance."""
    each = jax.value_and_grad(estimate)
    draws = jax.jit(lambda arrays: jax.lax.map(lambda key: each(arrays, key), KEYS))(arrays)
    expected = jax.jit(jax.value_and_grad(exact))(arrays)
    assert np.std(draws[0]) > 1e-6  # or the preconditioner did all the work
    for found, right in zip(jax.tree.leaves(draws), jax.tree.leaves(expected), strict=True):
        # One direction stands for a large array, whose worst entry would stray by chance.
        if right.size > 9:
            direction = np.cos(np.arange(right.size)).reshape(right.shape)
            found, right = (np.tensordot(a, direction, right.ndim) for a in (found, right))
        assert np.all(np.abs(found.mean(0) - right) <= 4 * found.std(0) / len(KEYS) ** 0.5 + 1e-7)


@pytest.mark.parametrize(
    ("layout", "intercept", "m", "diagonal", "k"),
    [
        ("complete", "shared", 3, False, rbf),
        ("masked", True, 6, False, rbf),
        ("per-task", True, 3, True, rbf),
        pytest.param("complete", True, 3, False, rbf, marks=slow),
        pytest.param("complete", False, 3, True, rbf, marks=slow),
        pytest.param("masked", "shared", 6, False, rbf, marks=slow),
        pytest.param("masked", True, 3, True, rbf, marks=slow),
        pytest.param("masked", False, 3, False, rbf, marks=slow),
        pytest.param("per-task", "shared", 3, False, rbf, marks=slow),
        pytest.param("per-task", False, 3, False, linear, marks=slow),
    ],
)
@pytest.mark.grid(3)
def test_the_value_and_the_gradient_are_unbiased(layout, intercept, m, diagonal, k):
    case = make(layout, n=30, m=m).but(lam=np.geomspace(1e-3, 3e-2, m), k=k)
    case.w[4] = 0
    used = (case.mask * case.w[:, None]).ravel() > 0

    def estimate(arrays, key):
        c = case.but(**arrays)
        kernel = c.kernel(ovk.OutputKernel.from_diagonal(jnp.diag(c.B)) if diagonal else None)
        options = {"solver": ovk.CG(rank=4), "key": key, "probes": 4, "intercept": intercept}
        return ovk.objectives.evidence(kernel, c.data(), c.lam, **options)

    def exact(arrays):
        B = jnp.diag(jnp.diag(arrays["B"])) if diagonal else arrays["B"]
        return dense_evidence(case.but(**arrays | {"B": B}), intercept, used)

    assert_unbiased(estimate, exact, case.arrays())


@slow
def test_a_sum_with_a_field_kernel_is_unbiased():
    case = make("masked", n=20, m=2)

    def evidence(arrays, key=None, solver=None):
        kernel = ovk.CurlFree(ovk.RBF(arrays["field"])) + case.but(B=arrays["B"]).kernel()
        return ovk.objectives.evidence(kernel, case.data(), 1e-2, solver=solver, key=key)

    arrays = {"field": 0.8, "B": case.B}
    assert_unbiased(lambda a, key: evidence(a, key, ovk.CG(rank=4, memory=0)), evidence, arrays)


@pytest.mark.slow
def test_a_good_preconditioner_leaves_no_variance_in_float32():
    case = make("complete", n=300).but(lam=1e-3)
    exact = dense_evidence(case, True, case.mask.ravel())
    for key in KEYS[:3]:
        options = {"solver": ovk.CG(), "intercept": True, "key": key}
        value = ovk.objectives.evidence(case.kernel(), case.data(np.float32), case.lam, **options)
        assert value.dtype == np.float32
        assert_close(value, exact, 2e-4)


def test_failures_are_reported():
    case = make("complete", n=30)

    def evidence(lam, **options):
        return ovk.objectives.evidence(case.kernel(), case.data(), lam, **options)

    with pytest.warns(ovk.ConvergenceWarning, match="iterations"):
        assert np.isnan(evidence(1e-6, solver=ovk.CG(rank=1, max_iter=2)))
    with pytest.raises(ValueError, match="probes"):
        evidence(1e-2, solver=ovk.CG(), probes=0)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        jax.hessian(lambda lam: evidence(lam, solver=ovk.CG()))(1e-2)


@pytest.mark.slow
def test_float32_tuning_on_many_smooth_rows_stays_where_solves_converge():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 4)).astype(np.float32)
    truth = np.sin(X) @ rng.normal(size=(4, 6))
    data = ovk.dataset(X, np.float32(truth + 0.2 * rng.normal(size=truth.shape)))
    tuned = ovk.tune(ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(6)), data)
    assert tuned.converged
    assert np.std(tuned.model.predict(X) - truth) < 0.025


@pytest.mark.slow
def test_steps_on_all_rows_start_near_the_optimum_above_the_floor(monkeypatch):
    monkeypatch.setattr(limits, "REHEARSAL", 400)
    monkeypatch.setattr(search, "_MARGIN", 200)  # the floor of a hundred times the rows
    rng = np.random.default_rng(0)
    X, sizes = rng.uniform(-2, 2, (800, 2)), np.array([0.3, 0.3, 1, 1, 2, 2])
    Y = np.sin(X) @ rng.normal(size=(2, 6)) * sizes[None] + 0.3 * rng.normal(size=(800, 6))
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.from_diagonal(np.ones(6)))
    tuned = ovk.tune(kernel, ovk.dataset(np.float32(X), np.float32(Y)), solver=ovk.CG())
    assert tuned.converged
    assert tuned.history[0] - tuned.objective < 0.02
