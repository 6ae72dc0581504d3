"""Tuning independent tasks that each have parameters of their own, as in banded ridge."""

import numpy as np
import pytest
from scipy.optimize import minimize

import ovkjax as ovk

pytestmark = pytest.mark.slow

M, BANDS = 6, [slice(0, 4), slice(4, 10)]


def problem():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 10))
    sizes = np.repeat(rng.uniform(0.5, 2, (2, M)), [4, 6], 0)
    Y = X @ (sizes * rng.normal(size=(10, M))) + rng.uniform(0.5, 2, (1, M)) * rng.normal(
        size=(60, M)
    )
    data = ovk.dataset(X, Y, mask=rng.random(Y.shape) > 0.2)
    outputs = map(ovk.OutputKernel.from_diagonal, np.ones((2, M)))
    return sum(map(ovk.Separable, (ovk.Columns(ovk.Linear(), b) for b in BANDS), outputs)), data


@pytest.mark.parametrize("lam", [None, 1e-2])
def test_banded_ridge_reaches_the_optimum_in_a_few_steps(lam):
    """The optimum is SciPy's, of a dense evidence. A scalar λ is a parameter that tasks share."""
    kernel, data = problem()
    X, Y, mask = map(np.asarray, (data.X, data.Y, data.mask))

    def dense(logs):
        mixes, noise = np.exp(logs[: 2 * M]).reshape(2, M), np.resize(np.exp(logs[2 * M :]), M)
        quadratic = log_det = 0
        for t, rows in enumerate(mask.T):
            F = X[rows] * np.repeat(np.sqrt(mixes[:, t]), [4, 6])
            C = F @ F.T + noise[t] * np.eye(len(F))
            quadratic += Y[rows, t] @ np.linalg.solve(C, Y[rows, t])
            log_det += np.linalg.slogdet(C)[1]
        return (np.log(quadratic / mask.sum()) + log_det / mask.sum()) / 2

    best = minimize(dense, np.zeros(2 * M + (M if lam is None else 1)), tol=1e-7).fun
    tuned = ovk.tune(kernel, data, lam)
    assert tuned.converged
    assert tuned.steps <= 12
    assert -1e-6 < (tuned.objective - best) * mask.sum() < 0.1  # nats
