"""In float32, a kernel's units change a bound only as they must."""

import jax
import numpy as np
import pytest

import ovkjax as ovk
from ovkjax import bounds

X = np.random.default_rng(0).normal(size=(80, 2)).astype(np.float32)
LABELS = ovk.dataset(X, np.sign(X[:, 0]), task=np.arange(80) % 2)
DATA = ovk.dataset(X, X)
B = np.array([[1.0, 0.3], [0.3, 0.5]], np.float32)


def of_risk(kernel, unit, root):
    stated = {"source_norm": 1 / root, "squared_noise_bound": 1.0}
    risk = bounds.excess_risk(kernel, DATA, 1e-2 * unit, **stated)
    best = bounds.minimize_excess_risk(kernel, DATA, **stated)
    smooth = bounds.excess_risk(
        kernel, DATA, 1e-2 * unit, smoothness=2, **stated | {"source_norm": 1 / unit}
    )
    return risk.terms, risk.min_samples, risk.kappa / unit, best.value, smooth.terms


def of_complexity(kernel, unit, root):
    estimate = bounds.estimate_rademacher(kernel, LABELS, 1.0, draws=4)
    each = (
        bounds.rademacher(kernel, LABELS, 1.0),
        bounds.rademacher_schatten(kernel, LABELS, 1.0),
        bounds.rademacher_rank(kernel, LABELS, 1.0, 1).value,
        estimate.value,
        estimate.standard_error,
    )
    return [value / root for value in each]


def of_model(kernel, unit, root):
    model = ovk.fit(kernel, LABELS, 1e-2 * unit)
    return model.rkhs_norm * root, bounds.spectral_decay(kernel, DATA).exponent


@pytest.mark.parametrize(
    ("results", "scaled"),
    [(of_risk, "output"), (of_risk, "sum"), (of_complexity, "input"), (of_model, "input")],
)
def test_units(results, scaled):
    @jax.jit
    def at(unit, root):
        k, output = ovk.Matern(1.0, nu=0.5), ovk.OutputKernel(B)
        if scaled == "input":
            return results(ovk.Separable(unit * k, output), unit, root)
        kernel = ovk.Separable(k, ovk.OutputKernel(unit * B))
        return results(kernel + kernel if scaled == "sum" else kernel, unit, root)

    expected = at(np.float32(1), np.float32(1))
    for unit in 1e-25, 1e25:
        for got, want in zip(at(np.float32(unit), np.float32(unit**0.5)), expected, strict=True):
            assert got.dtype == np.float32
            np.testing.assert_allclose(got, want, rtol=1e-3, equal_nan=False)
