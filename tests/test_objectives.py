"""Evidence and leave-one-out against dense formulas, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import LAYOUTS, assert_close, dense_evidence, dense_loo, linear, make, rbf
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import ovkjax as ovk


def compare(case, ours, dense, intercept, output=None, weights=()):
    def value(arrays):
        c = case.but(**arrays)
        return ours(c.kernel(output and output(c.B)), c.data(), c.lam, intercept=intercept)

    actual = jax.jit(jax.value_and_grad(value))
    expected = jax.jit(jax.value_and_grad(lambda arrays: dense(case.but(**arrays))))
    for B in (case.B, np.eye(3), np.eye(3) + 0.3, np.ones((3, 3))):
        for lam in (np.array([1e-2, 1e-3, 0.1]), np.full(3, 1e-2)):
            for w in (case.w, *weights):
                arrays = case.arrays() | {"B": B, "lam": lam, "w": w}
                assert_close(actual(arrays), expected(arrays))


CASES = [
    pytest.param(layout, intercept, k, marks=[] if (i + j) % 3 == quick else pytest.mark.slow)
    for quick, k in enumerate([linear, rbf])
    for i, layout in enumerate(LAYOUTS)
    for j, intercept in enumerate([False, "shared", True])
]


@pytest.mark.parametrize(("layout", "intercept", "k"), CASES)
@pytest.mark.grid(5)
def test_evidence(layout, intercept, k):
    case = make(layout, n=15).but(k=k)
    case.X[1], case.w[4] = case.X[0], 0
    used = (case.mask * case.w[:, None]).ravel() > 0
    compare(case, ovk.objectives.evidence, lambda c: dense_evidence(c, intercept, used), intercept)


@pytest.mark.parametrize(("layout", "intercept", "k"), CASES)
@pytest.mark.grid(5)
def test_loo(layout, intercept, k):
    case = make(layout, n=15).but(k=k)
    case.X[1], case.w[4] = case.X[0], 0
    dense, weights = lambda c: dense_loo(c, intercept), [case.w + 1e-20, case.w + 1e-9, case.w + 1]
    compare(case, ovk.objectives.loo, dense, intercept, weights=weights)


@pytest.mark.slow
def test_evidence_with_independent_tasks_and_an_empty_one():
    case = make("complete", n=8, m=3)
    case.mask[0, 0] = False
    diagonal = lambda c: c.but(B=jnp.diag(jnp.diag(c.B)))  # noqa: E731
    compare(
        case,
        ovk.objectives.evidence,
        lambda c: dense_evidence(diagonal(c), True, case.mask.ravel()),
        True,
        lambda B: ovk.OutputKernel.from_diagonal(jnp.diag(B)),
    )
    case = make("complete", n=8, m=5)
    case.mask[:, 2] = False
    ours = ovk.objectives.evidence(case.kernel(), case.data(), case.lam, intercept=True)
    assert_close(ours, dense_evidence(case, True, case.mask.ravel()))


def test_evidence_is_scikit_learns_likelihood_at_the_best_amplitude():
    case = make("complete", m=1, weighted=False).but(B=np.eye(1))
    y, shape = case.Y[:, 0], kernels.RBF(1.3) + kernels.WhiteKernel(24 * case.lam)
    amplitude = y @ np.linalg.solve(shape(case.X), y) / 24
    gp = GaussianProcessRegressor(amplitude * shape, alpha=0, optimizer=None).fit(case.X, y)
    expected = -gp.log_marginal_likelihood_value_ / 24 - (1 + np.log(2 * np.pi)) / 2
    assert_close(ovk.objectives.evidence(case.kernel(), case.data(), case.lam), expected)


@pytest.mark.parametrize("objective", [ovk.objectives.evidence, ovk.objectives.loo])
def test_an_objective_with_nothing_to_judge_is_refused(objective):
    case = make("per-task", n=3, m=3)
    with pytest.raises(ValueError, match="not defined"):
        objective(case.kernel(), case.data(), case.lam, intercept=True)
