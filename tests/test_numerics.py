"""Solves that are hard, fail, or are badly scaled: each is right, or says that it is not."""

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk

pytestmark = pytest.mark.slow


def test_one_iteration_reports_its_true_residual():
    case = make("complete", n=200, weighted=False).but(lengthscale=0.3, lam=1e-7)
    with pytest.warns(ovk.ConvergenceWarning, match="max_iter"):
        model = ovk.fit(case.kernel(), case.data(), case.lam, solver=ovk.CG(max_iter=1))
    residual = case.Y - model.predict(case.X) - 200 * case.lam * model.coef
    assert not model.info.converged
    assert model.info.iterations == 1
    assert_close(model.info.residual, np.linalg.norm(residual) / np.linalg.norm(case.Y))


@pytest.mark.parametrize("solver", [None, ovk.CG(rank=6)])
def test_results_and_gradients_scale_with_y_and_the_loss_in_float32(solver):
    case = make("masked")
    case.Y[:, 1] = 0

    @jax.jit
    def run(y_unit, loss_unit):
        def loss(lengthscale):
            c = case.but(Y=y_unit * case.Y.astype(np.float32), lengthscale=lengthscale)
            model = ovk.fit(c.kernel(), c.data(np.float32), c.lam, solver=solver)
            return loss_unit * model.predict(c.new).sum(), model.info.converged

        return jax.value_and_grad(loss, has_aux=True)(np.float32(1.3))

    expected = np.array(jax.value_and_grad(lambda s: case.but(lengthscale=s).predict().sum())(1.3))
    for units in [(1e-13, 1), (1e13, 1), (1, 1e-13), (1, 1e13), (0, 1), (1, 0)]:
        (value, converged), grad = run(*np.float32(units))
        assert converged
        assert value.dtype == np.float32
        assert_close(np.array([value, grad], float), np.prod(units) * expected, 1e-3)


def test_independent_outputs_in_different_units_are_each_accurate():
    case = make("complete", n=60).but(B=np.eye(3), lam=1e-4)
    case = case.but(Y=case.Y * np.array([[1e-12, 1e12, 0]]))
    kernel = case.kernel(ovk.OutputKernel.identity(3))
    model = ovk.fit(kernel, case.data(), case.lam, solver=ovk.CG(rank=6))
    assert_close(list(model.predict(case.new).T), list(case.predict().T))


@pytest.mark.usefixtures("as_cpu")
def test_the_default_solver_switches_without_a_jump():
    case = make("complete", n=1501, m=3).but(lam=1e-5)
    case.w[-1] = 0
    fewer = case.but(**{name: getattr(case, name)[:-1] for name in ("X", "Y", "mask", "w")})
    above, below = (ovk.fit(c.kernel(), c.data(), c.lam) for c in (case, fewer))
    assert below.info.iterations == 0 < above.info.iterations
    assert_close(above.predict(case.new), below.predict(case.new), 1e-6)


@pytest.mark.parametrize("solver", [None, ovk.CG()])
def test_interpolation_needs_float64(solver):
    X = np.linspace(0, 1, 200)[:, None]
    case = make("complete", n=200, m=1, weighted=False)
    case = case.but(X=X, Y=np.sin(40 * X), new=X[:-1] + 0.002, lengthscale=0.05, lam=1e-12)
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver)
    assert_close(model.predict(case.new), case.predict(), 1e-6)
    with pytest.warns(ovk.ConvergenceWarning, match="float32 precision"):
        ovk.fit(case.kernel(), case.data(np.float32), case.lam, solver=solver)


@pytest.mark.parametrize("solver", [None, ovk.CG()])
@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_a_linear_kernel_in_float32_at_small_lam(layout, solver):
    case = make(layout, n=150, d=4).but(k=linear, lam=1e-8)
    units = np.array([[1e-2, 1, 1, 1e2]])
    case = case.but(X=case.X * units, new=case.new * units)
    model = ovk.fit(case.kernel(), case.data(np.float32), case.lam, solver=solver, intercept=True)
    assert_close(model.predict(case.new), case.predict(True), 1e-3)


def test_a_large_mean_moves_only_the_intercept_in_float32():
    case = make("masked")
    data = case.but(Y=case.Y + 1000).data(np.float32)
    model = ovk.fit(case.kernel(), data, case.lam, solver=ovk.CG(rank=6), intercept=True)
    assert_close(model.predict(case.new) - 1000, case.predict(True), 1e-3)


def test_a_gradient_whose_solve_fails_is_nan():
    case = make("complete", n=200).but(lengthscale=0.3, lam=1e-7)

    def loss(Y):
        c = case.but(Y=Y)
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=ovk.CG(max_iter=2))
        return model.predict(c.new).sum(), model.info.converged

    grad, converged = jax.jit(jax.grad(loss, has_aux=True))(np.zeros((200, 3)))
    assert converged
    assert np.isnan(grad).all()


def test_forward_mode_with_a_status():
    case = make("complete")

    def predict(lam):
        model = ovk.fit(case.kernel(), case.data(), lam)
        return model.predict(case.new), model.info

    jacobian, info = jax.jacfwd(predict, has_aux=True)(1e-2)
    assert info.converged
    assert_close(jacobian, jax.jacfwd(lambda lam: case.but(lam=lam).predict())(1e-2))


def test_a_direct_solve_that_cannot_fit_is_refused():
    data = ovk.dataset(np.zeros(500_000), np.zeros(500_000))
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(1))
    with pytest.raises(ValueError, match=r"500,000 × 500,000.*GiB.*ovk\.CG"):
        ovk.fit(kernel, data, 1e-3, solver=ovk.Direct())


def test_sarcos_takes_few_passes(real_data):
    from ovkjax.datasets import sarcos

    table = sarcos()
    X = (table.X - table.X.mean(0)) / table.X.std(0)
    kernel = ovk.Separable(ovk.RBF(6.0), ovk.OutputKernel.identity(7))
    model = ovk.fit(kernel, ovk.dataset(X, table.Y), 1e-6, solver=ovk.CG(tol=1e-4))
    residual = table.Y - model.predict(X) - len(X) * 1e-6 * model.coef
    assert np.linalg.norm(residual) <= 1e-4 * np.linalg.norm(table.Y)
    assert model.info.iterations < 30


def test_a_fit_that_the_rounding_of_a_singular_b_decides_is_flagged():
    case = make("complete").but(k=linear, lam=1e-9)
    kernel = case.kernel(ovk.OutputKernel.from_factor([[1.0], [0.3], [-0.7]]))
    with pytest.warns(ovk.ConvergenceWarning, match="float32 precision"):
        ovk.fit(kernel, case.data(np.float32), case.lam)


def test_strongly_coupled_masked_tasks_take_few_passes():
    case = make("masked", n=300, m=12).but(B=np.ones((12, 12)) + 1e-4 * np.eye(12), lam=1e-4)
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=ovk.CG(tol=1e-8, rank=96))
    assert_close(model.predict(case.new), case.predict(), 1e-6)
    assert model.info.iterations < 10


@pytest.mark.parametrize(("layout", "n", "k"), [("complete", 7, rbf), ("per-task", 3, linear)])
def test_gradients_with_an_intercept_near_interpolation_in_float32(layout, n, k):
    case = make(layout, n=n).but(lengthscale=0.5, lam=1e-9, k=k)

    def ours(Y):
        c = case.but(Y=Y)
        return ovk.fit(c.kernel(), c.data(np.float32), c.lam, intercept=True).predict(c.new).sum()

    expected = jax.grad(lambda Y: case.but(Y=Y).predict(True).sum())(case.Y)
    assert_close(jax.grad(ours)(case.Y), expected, 1e-3)


def test_the_gradient_in_a_tiny_lam_by_conjugate_gradients():
    case = make("complete", n=33, m=1).but(lengthscale=10.0)

    def ours(lam):
        model = ovk.fit(case.kernel(), case.data(), lam, solver=ovk.CG(rank=2))
        return model.predict(case.new)[0, 0]

    expected = jax.grad(lambda lam: case.but(lam=lam).predict()[0, 0])(1e-9)
    assert_close(jax.grad(ours)(1e-9), expected, 1e-4)


@pytest.mark.parametrize("lam", [1.0, 1e-3, 1e-7])
def test_small_coupled_tasks_in_feature_space_take_few_steps_at_any_lam(lam):
    output = ovk.OutputKernel.mean_coupled(30, 1.0, 0.01)
    case = make("per-task", n=90, m=30, d=5).but(k=linear, lam=lam, B=np.asarray(output.matrix))
    model = ovk.fit(case.kernel(), case.data(), lam, solver=ovk.CG())
    assert_close(model.predict(case.new), case.predict(), 1e-5)
    assert model.info.iterations < 40


def test_a_task_without_rows_is_not_left_to_rounding():
    case = make("masked", n=7, m=7).but(k=linear, lengthscale=1e-2, lam=1e-5)
    case.mask[:, 4], case.mask[:, :4], case.mask[:, 5:] = False, True, True
    for dtype, tol in ((np.float32, 1e-3), (np.float64, 1e-5)):
        model = ovk.fit(case.kernel(), case.data(dtype), case.lam)
        assert_close(model.predict(case.new)[:, 4], case.predict()[:, 4], tol)


@pytest.mark.parametrize("n", [601, 1203])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-3)])
def test_an_inverse_by_halves_gives_the_residuals_of_rows_left_out(n, dtype, tolerance):
    rng = np.random.default_rng(0)
    X, task, B = rng.uniform(0, 5, (n, 2)), rng.integers(0, 2, n), np.array([[1, 0.5], [0.5, 1]])
    y, lam = np.sin(X.sum(1)) + task + 0.1 * rng.normal(size=n), 1e-4
    C = np.exp(-0.5 * np.sum((X[:, None] - X[None]) ** 2, 2)) * B[task][:, task]
    constants = np.eye(2)[task]
    H = np.linalg.inv(np.block([[C + n * lam * np.eye(n), constants], [constants.T, 0 * B]]))
    expected = H[:n, :n] @ y / H.diagonal()[:n]
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel(B))
    data = ovk.dataset(X.astype(dtype), y.astype(dtype), task=task)
    found = ovk.objectives.loo(kernel, data, lam, intercept=True)
    np.testing.assert_allclose(found, np.mean(expected**2), tolerance)


@pytest.mark.parametrize("m", [1, 2])
def test_an_intercept_does_not_break_the_float32_preconditioner_of_a_long_kernel(m):
    """The constant is K's largest direction, and the shift is a millionth of that."""
    rng = np.random.default_rng(0)
    X = ovk.cartesian(*(np.linspace(0, 4, size, dtype=np.float32) for size in (12, 40, 50)))
    truth = 8 * np.sin(np.asarray(X)[:, :m]) + np.cos(np.asarray(X)[:, 2:])
    Y = np.float32(truth + 0.3 * rng.normal(size=truth.shape))
    data = ovk.dataset(X, Y, mask=rng.random(Y.shape) < 0.85)
    kernel = ovk.Separable(ovk.RBF(1.15), ovk.OutputKernel.identity(m))
    solver = ovk.CG(max_iter=30, rank=1024)
    model = ovk.fit(kernel, data, 0.005 / len(X), solver=solver, intercept=True)
    assert model.info.converged
    assert np.std(model.predict(X) - truth) < 0.04
