"""One loud output, a few heavy rows, an offset or float32 cannot hide a wrong answer."""

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk

pytestmark = pytest.mark.slow

EASY = make("complete", n=400, m=2, weighted=False).but(B=np.eye(2), lengthscale=1.0)


def assert_each_close(actual, expected, tol):
    assert_close(list(np.asarray(actual, float).T), list(expected.T), tol)


@pytest.mark.parametrize("coupling", [0, 0.5])
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_a_quiet_output_beside_a_loud_one(layout, coupling):
    units = np.array([[1e5, 1]])
    B = np.array([[1, coupling], [coupling, 1]]) * units * units.T
    case = make(layout, n=400, m=2)
    case = case.but(Y=case.Y * units, B=B, lam=units[0] ** 2 * np.array([1, 1e-4]), lengthscale=0.3)
    model = ovk.fit(case.kernel(), case.data(np.float32), case.lam, solver=ovk.CG(rank=32))
    assert_each_close(model.predict(case.new), case.predict(), 1e-3)


@pytest.mark.parametrize(("k", "solver"), [(rbf, ovk.CG(rank=8)), (rbf, None), (linear, None)])
def test_light_rows_beside_a_few_heavy_ones(k, solver):
    w = np.where(np.arange(400) < 1, 1e7, 1.0)
    case = EASY.but(w=w, lam=0.4 / w.sum(), k=k)
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver)
    assert_each_close(model.predict(case.new), case.predict(), 1e-6)


def test_the_variation_on_an_offset_without_an_intercept():
    case = EASY.but(Y=EASY.Y + 1e4, lam=1e-6, lengthscale=3.0, new=EASY.X[:20] / 2)
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=ovk.CG(rank=4, tol=1e-4))
    assert_each_close(model.predict(case.new) - 1e4, case.predict() - 1e4, 1e-3)


def test_a_small_residual_that_hides_a_task_is_explained():
    B = np.array([[1, 1e-6], [1e-6, 1]])
    case = EASY.but(Y=EASY.Y * [1, 1e-4] + [1e4, 0], B=B, lam=1e-5)
    with pytest.warns(ovk.ConvergenceWarning, match="own targets.*intercept=True"):
        model = ovk.fit(case.kernel(), case.data(np.float32), case.lam)
    assert model.info.residual < 1e-3


def test_nystrom_with_close_centers_in_float32_is_near():
    case, centers = EASY.but(lam=1e-4), EASY.X[:200]
    values, vectors = np.linalg.eigh(rbf(centers, centers, 1.0))
    whiten = vectors[:, values > 1e-11] / np.sqrt(values[values > 1e-11])[None]
    X, new = (rbf(rows, centers, 1.0) @ whiten for rows in (case.X, case.new))
    model = ovk.fit(case.kernel(), case.data(np.float32), case.lam, solver=ovk.Nystrom(centers))
    assert_each_close(model.predict(case.new), case.but(X=X, new=new, k=linear).predict(), 1e-2)


def test_a_float32_gradient_is_right_or_nan():
    @jax.jit
    @jax.grad
    def ours(lengthscale, lam):
        kernel = ovk.Separable(ovk.RBF(lengthscale), ovk.OutputKernel.identity(2))
        return (ovk.fit(kernel, EASY.data(np.float32), lam).predict(EASY.new) ** 2).sum()

    def dense(lengthscale, lam):
        return (EASY.but(lengthscale=lengthscale, lam=lam).predict() ** 2).sum()

    for lam in (1e-3, 1e-4, 2e-6, 1e-7):
        for at in (0.7, 1.0, 2.0):
            slope, expected = ours(at, lam), (dense(at + 1e-4, lam) - dense(at - 1e-4, lam)) / 2e-4
            assert (lam < 1e-4 and np.isnan(slope)) or abs(slope / expected - 1) < 0.02


@pytest.mark.parametrize("objective", [ovk.objectives.evidence, ovk.objectives.loo])
def test_an_objectives_float32_gradient_is_right_or_nan(objective):
    def slope(dtype):
        def value(lengthscale, lam):
            return objective(EASY.but(lengthscale=lengthscale).kernel(), EASY.data(dtype), lam)

        return jax.jit(jax.grad(value))

    single, double = slope(np.float32), slope(np.float64)
    for lam in (1e-3, 1e-5, 1e-6, 1e-7, 1e-8):
        found, expected = single(0.5, lam), double(0.5, lam)
        assert (lam < 1e-5 and np.isnan(found)) or abs(found / expected - 1) < 0.05


def test_school_in_float32_is_right_and_raises_no_alarm(real_data):
    table = ovk.datasets.school()
    train, test = table.splits[0]
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.mean_coupled(139, 1.0, 0.01))

    def predict(dtype, lam):
        X, y = table.X.astype(dtype), table.Y.astype(dtype)
        model = ovk.fit(kernel, ovk.dataset(X[train], y[train], task=table.task[train]), lam)
        return np.asarray(model.predict(X[test], table.task[test]), float)

    for lam in (1e-2, 1e-4):
        error = predict(np.float32, lam) - predict(np.float64, lam)
        assert np.sqrt(np.mean(error**2)) < 2e-3 * table.Y.std()
