"""Over scales, weights, masks and ranks, a result matches the dense solve or is flagged."""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from reference import LAYOUTS, linear, make, rbf

import ovkjax as ovk

N, M = 40, 5


def powers(low, high):
    return st.integers(low, high).map(lambda k: 10.0**k)


@st.composite
def cases(draw, layout, k, intercept, dtype):
    seed = draw(st.integers(0, 999))
    case, rng = make(layout, n=N, m=M, seed=seed), np.random.default_rng(seed)
    unit, spread = draw(powers(-3, 3)), draw(powers(0, 2))
    X = unit * (
        np.vstack([case.X, case.new]) * np.array([[1, spread]]) + draw(st.sampled_from([0, 30]))
    )
    X[: draw(st.integers(0, 5))] = X[0]
    Y = draw(powers(-12, 12)) * (case.Y + bool(intercept) * draw(st.sampled_from([0, 30])))
    w = draw(powers(-4, 4)) * case.w ** draw(st.sampled_from([0, 1, 8]))
    w[: draw(st.integers(0, 4))] = 0
    F = rng.normal(size=(M, draw(st.integers(1, M + 2))))
    lam = draw(powers(-9, 3)) * draw(powers(0, 1)) ** rng.normal(size=M)
    arrays = {"X": X[:N], "new": X[N:], "Y": Y, "w": w, "lam": lam, "B": F @ F.T}
    rounded = {name: array.astype(dtype).astype(float) for name, array in arrays.items()}
    return case.but(**rounded, k=k, lengthscale=unit * draw(powers(-1, 2)))


@pytest.mark.parametrize(
    ("layout", "k", "solver", "dtype", "intercept"),
    [
        pytest.param(
            *a, dtype, [False, True, "shared"][i % 3], marks=[] if i % 4 == 1 else pytest.mark.slow
        )
        for i, (a, dtype) in enumerate(
            ((layout, k, solver), dtype)
            for layout in LAYOUTS
            for k in (rbf, linear)
            for solver in (None, ovk.CG(rank=8))
            for dtype in (np.float32, np.float64)[:: 1 if solver else -1]
        )
    ],
)
def test_fit_is_right_or_flagged(layout, k, solver, dtype, intercept):
    @jax.jit
    def fit(kernel, data, lam, new):
        model = ovk.fit(kernel, data, lam, solver=solver, intercept=intercept)
        return model.info.converged, model.predict(new)

    outcomes = []

    @settings(
        max_examples=80, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )
    @given(cases(layout, k, intercept, dtype))
    def check(case):
        converged, predicted = fit(case.kernel(), case.data(dtype), case.lam, case.new)
        outcomes.append(bool(converged))
        _, G, W, shift, _ = case.system()
        if converged and np.sum(W * G.diagonal() / shift) < 1e11:  # or the reference is unsure
            expected = case.predict(intercept)
            size = max(np.abs(expected).max(), np.abs(case.Y).max())
            assert np.abs(predicted - expected).max() <= size * (
                2e-2 if dtype == np.float32 else 1e-4
            )

    check()
    assert np.mean(outcomes) > 0.25
