"""Kernels and settings of the user's own that cannot be right are refused, with the cause."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, rbf

import ovkjax as ovk

N = 200
X = np.random.default_rng(0).normal(size=(N, 2))
Y, INDEX = np.sin(2 * X[:, 0]), np.arange(N)
K, ONE = rbf(X, X, 1.0), ovk.OutputKernel.identity(1)
DATA, ON_INDEX = ovk.dataset(X, Y), ovk.dataset(INDEX, Y)
REFUSAL = "not finite, symmetric and positive semidefinite"
SIGMOID = ovk.Custom(lambda x, z: jnp.tanh(0.1 * x @ z + 0.1))


class Own(ovk.RBF):
    def _profile(self, r2):
        return 1 - r2 / 10


@pytest.mark.parametrize(
    "kernel",
    [
        ovk.Separable(SIGMOID, ONE),
        ovk.Separable(Own(1.0), ONE),
        ovk.Separable(ovk.Custom(lambda x, z: 1 + x[0] * z[1]), ONE),
        ovk.Separable(ovk.Custom(lambda x, z: jnp.abs(x - z).max() < 0.15), ONE),
        ovk.Separable(ovk.Features(2.0 * SIGMOID, lambda _, X: 2 * X, None), ONE),
        ovk.Separable(ovk.RBF(), ONE) + ovk.CustomMatrix(lambda x, z: -jnp.eye(1) * (x @ z)),
        ovk.Separable(ovk.RBF(), ovk.OutputKernel.from_kernel(ovk.Precomputed([[-1.0]]), [0])),
    ],
    ids=["sigmoid", "subclass", "lopsided", "narrow", "nested", "blocks", "outputs"],
)
def test_every_entry_point_refuses_what_is_no_kernel(kernel):
    for call in (
        lambda: ovk.fit(kernel, DATA, 1.0),
        lambda: ovk.sweep(kernel, DATA, [1.0], cv="loo"),
        lambda: ovk.objectives.evidence(kernel, DATA, 1.0),
        lambda: ovk.bounds.rademacher(kernel, DATA, 1.0),
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            call()


def test_a_small_output_cannot_hide_behind_a_large_one():
    kernel = ovk.CustomMatrix(lambda x, z: jnp.diag(jnp.array([1e9, -1e-3]) * (1 + x @ z)))
    with pytest.raises(ValueError, match=REFUSAL):
        ovk.fit(kernel, ovk.dataset(X, X), 1.0)


def table(matrix):
    return ovk.Separable(ovk.Precomputed(matrix), ONE)


def test_traced_it_is_nan():
    fit = jax.jit(lambda matrix: ovk.fit(table(matrix), ON_INDEX, 1.0))
    bad, good = fit(K - 0.1 * np.eye(N)), fit(K)
    assert not bad.info.converged
    assert np.isnan(bad.coef).all()
    assert_close(good.coef[:, 0], np.linalg.solve(K + N * np.eye(N), Y))


def with_a_fault_that_a_sample_misses():
    for i in range(0, N, 2):
        faulty = K.copy()
        faulty[i, i] -= 0.2
        try:
            ovk.gram(table(faulty), ON_INDEX)
        except ValueError:
            continue
        assert np.linalg.eigvalsh(faulty)[0] < -0.01
        return faulty
    raise AssertionError


@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
def test_leave_one_out_checks_every_row_and_forgives_rounding():
    rounded, lams = K.astype(np.float32).astype(float), np.array([1e-2, 1e-3])
    inverses = [np.linalg.inv(rounded + N * lam * np.eye(N)) for lam in lams]
    path = ovk.sweep(table(rounded), ON_INDEX, lams, cv="loo", refit=False)
    assert_close(
        path.errors, np.array([np.mean((H @ Y / H.diagonal()) ** 2) for H in inverses]), 1e-5
    )
    with pytest.warns(ovk.ConvergenceWarning, match="positive semidefinite"):
        path = ovk.sweep(
            table(with_a_fault_that_a_sample_misses()), ON_INDEX, lams, cv="loo", refit=False
        )
    assert np.isnan(path.errors).all()


@pytest.mark.slow
def test_a_certificate_checks_every_row():
    data = ovk.dataset(INDEX, np.sign(Y), task=np.zeros(N, int))
    good, bad = (ovk.fit(table(M), data, 1e-2) for M in (K, with_a_fault_that_a_sample_misses()))
    with pytest.raises(ValueError, match=REFUSAL):
        ovk.bounds.certify(bad, data, kernel_candidates=1)
    certify = jax.jit(lambda model: ovk.bounds.certify(model, data, kernel_candidates=1))
    assert np.isnan(certify(bad).value)
    assert certify(bad).vacuous
    plain = ovk.dataset(X, np.sign(Y), task=np.zeros(N, int))
    model = ovk.fit(ovk.Separable(ovk.RBF(1.0), ONE), plain, 1e-2)
    assert_close(certify(good).value, ovk.bounds.certify(model, plain, kernel_candidates=1).value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, z: np.exp(-np.sum((x - z) ** 2)), "NumPy.*jax.numpy"),
        (lambda x, z: math.exp(-abs(x[0] - z[0])), "math module"),
        (lambda x, z: 1.0 if x[0] == z[0] else 0.0, "jnp.where"),
    ],
)
def test_a_function_that_jax_cannot_trace(function, message):
    mapped = ovk.Features(ovk.RBF(), lambda _, X: X * function(X[0], X[1]), None)
    for call in (
        lambda: ovk.Custom(function)(X),
        lambda: ovk.fit(ovk.CustomMatrix(function), DATA, 1.0),
        lambda: ovk.fit(ovk.Separable(mapped, ONE), DATA, 1.0),
    ):
        with pytest.raises(ValueError, match=message):
            call()


PLAIN = ovk.Separable(ovk.RBF(), ONE)
SETTINGS = {
    "nu": (lambda v: ovk.Matern(1.0, nu=v), 1.5),
    "degree": (lambda v: ovk.Polynomial(v), 2),
    "m": (lambda v: ovk.OutputKernel.identity(v), 2),
    "centers": (lambda v: ovk.Nystrom(v), 5),
    "tol": (lambda v: ovk.CG(tol=v), 1e-3),
    "max_iter": (lambda v: ovk.CG(max_iter=v), 10),
    "memory": (lambda v: ovk.CG(memory=v), 10),
    "num_tasks": (lambda v: ovk.dataset(X, Y, num_tasks=v), 1),
    "intercept": (lambda v: ovk.fit(PLAIN, DATA, 1.0, intercept=v), True),
    "cv": (lambda v: ovk.sweep(PLAIN, DATA, [1.0], cv=v), 3),
    "refit": (lambda v: ovk.sweep(PLAIN, DATA, [1.0], refit=v), True),
    "max_steps": (lambda v: ovk.tune(PLAIN, DATA, 1.0, max_steps=v), 3),
    "rank": (lambda v: ovk.bounds.rademacher_rank(PLAIN, DATA, 1.0, v), 1),
    "sharp": (lambda v: ovk.bounds.rademacher(PLAIN, DATA, 1.0, sharp=v), True),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_traced_setting(name):
    call, value = SETTINGS[name]
    with pytest.raises(ValueError, match=f"{name} is traced, but must be concrete"):
        jax.eval_shape(call, value)


def test_a_spent_generator_of_splits():
    splits = ((INDEX[i::2], INDEX[1 - i :: 2]) for i in range(2))
    list(splits)
    with pytest.raises(ValueError, match=r"generator.*exhausted"):
        ovk.sweep(PLAIN, DATA, [1.0], cv=splits)
