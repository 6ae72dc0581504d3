"""Outputs that are functions, against a dense solve and under refinement of the grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk

GRID = np.array([0.0, 0.9, 0.15, 0.4, 1.0])
WEIGHTS = np.array([0.075, 0.3, 0.2, 0.375, 0.05])
BETWEEN = np.array([0.3, 0.95, 0.4])


def curve_kernel(scalar, width=0.4, grid=GRID):
    return ovk.Separable(scalar, ovk.OutputKernel.from_kernel(ovk.RBF(width), grid))


def data_of(case, weights=WEIGHTS):
    options = {"weights": case.w, "num_tasks": len(GRID), "task_weights": weights}
    if case.task is None:
        return ovk.dataset(case.X, case.Y, mask=case.mask, **options)
    return ovk.dataset(case.X, case.Y[np.arange(len(case.X)), case.task], task=case.task, **options)


def expected(case, at, intercept=False, width=0.4, weights=WEIGHTS):
    """A weight on a task's loss divides its λ."""
    C, level = case.but(B=rbf(GRID[:, None], GRID[:, None], width), lam=case.lam / weights).solve(
        intercept
    )
    values = case.k(case.new, case.X, case.lengthscale) @ C @ rbf(GRID[:, None], at[:, None], width)
    seen = np.flatnonzero(case.mask.any(0))
    seen = seen[np.argsort(GRID[seen])]
    return values + jnp.interp(at, GRID[seen], level[seen])[None]


def test_quadrature_is_the_trapezoid_rule():
    assert_close(ovk.quadrature(GRID), WEIGHTS, 1e-15)
    assert_close(jax.jit(ovk.quadrature)(GRID), WEIGHTS, 1e-15)
    assert np.isnan(jax.jit(ovk.quadrature)(np.zeros(5))).all()


@pytest.mark.parametrize(
    ("layout", "k", "solver", "intercept"),
    [
        ("complete", rbf, None, True),
        ("per-task", rbf, None, "shared"),
        pytest.param("complete", linear, None, True, marks=pytest.mark.slow),
        pytest.param("few-missing", rbf, None, False, marks=pytest.mark.slow),
        pytest.param("masked", rbf, ovk.CG(rank=8), True, marks=pytest.mark.slow),
    ],
)
def test_fit_on_and_off_the_grid_is_the_dense_solve(layout, k, solver, intercept):
    case = make(layout, m=5).but(k=k)
    kernel = curve_kernel(case.kernel().input)
    model = ovk.fit(kernel, data_of(case), case.lam, solver=solver, intercept=intercept)
    assert_close(model.predict(case.new), expected(case, GRID, intercept))
    assert_close(model.predict(case.new, grid=BETWEEN), expected(case, BETWEEN, intercept))


def test_a_position_never_observed_takes_its_neighbours_intercept():
    case = make("complete", m=5)
    case = case.but(Y=case.Y + 100 * GRID[None], mask=case.mask & (GRID != 0.15)[None])
    model = ovk.fit(curve_kernel(ovk.RBF(1.3)), data_of(case), case.lam, intercept=True)
    assert_close(model.predict(case.new), expected(case, GRID, True))
    at = np.array([-0.5, 0.1, 1.5])
    assert_close(model.predict(case.new, grid=at), expected(case, at, True))


@pytest.mark.slow
def test_positions_in_a_plane_and_sums_of_terms():
    case, rng = make("complete", m=5), np.random.default_rng(1)
    grid = rng.normal(size=(5, 2))
    kernel = curve_kernel(ovk.RBF(1.3), 1.0, grid) + curve_kernel(ovk.Linear(), 2.0, grid)
    model = ovk.fit(kernel, case.data(), case.lam, intercept=True)
    at, C = grid[::-1] + 0.01, np.asarray(model.coef)
    values = rbf(case.new, case.X, 1.3) @ C @ rbf(grid, at, 1.0)
    values += case.new @ case.X.T @ C @ rbf(grid, at, 2.0)
    levels = model.predict(case.new, grid=at) - values
    assert_close(levels, np.broadcast_to(levels[:1], levels.shape))
    assert_close(model.predict(case.new, grid=grid[::-1]), model.predict(case.new)[:, ::-1])


@pytest.mark.slow
def test_gradients_are_the_dense_ones():
    case = make("complete", m=5)

    def ours(Y, width, weights, at):
        kernel, data = curve_kernel(ovk.RBF(1.3), width), data_of(case.but(Y=Y), weights)
        model = ovk.fit(kernel, data, case.lam, intercept=True)
        return jnp.sum(jnp.sin(model.predict(case.new, grid=at)))

    def theirs(Y, width, weights, at):
        return jnp.sum(jnp.sin(expected(case.but(Y=Y), at, True, width, weights)))

    arguments = case.Y, 0.4, WEIGHTS, BETWEEN[:2]
    assert_close(*(jax.jit(jax.grad(f, (0, 1, 2, 3)))(*arguments) for f in (ours, theirs)))


@pytest.mark.slow
def test_sweep_scores_the_l2_loss():
    case, lams = make("masked", m=5), np.array([1e-8, 1e-3, 1e2])
    path = ovk.sweep(curve_kernel(ovk.RBF(1.3)), data_of(case), lams, cv="loo", refit=False)
    B = rbf(GRID[:, None], GRID[:, None], 0.4)
    squares, weights = case.but(B=B, lam=lams[1] / WEIGHTS).loo()
    assert_close(path.errors[1], squares @ WEIGHTS / (weights @ WEIGHTS))


@pytest.mark.slow
def test_tune_recovers_the_lengthscale_along_the_curve():
    rng = np.random.default_rng(0)
    X, grid = rng.uniform(0, 8, (40, 1)), np.linspace(0, 1, 20)[:, None] ** 1.5
    left, right = (
        np.linalg.cholesky(K + 1e-9 * np.eye(len(K)))
        for K in (rbf(X, X, 0.5), rbf(grid, grid, 0.2))
    )
    weights = ovk.quadrature(grid)
    Y = left @ rng.normal(size=(40, 20)) @ right.T + 0.01 * rng.normal(size=(40, 20)) / weights**0.5
    kernel, data = curve_kernel(ovk.RBF(0.5), 0.6, grid), ovk.dataset(X, Y, task_weights=weights)
    tuned = ovk.tune(kernel, data, 1e-4, fixed="input", progress=False)
    found = tuned.kernel.output.parameters
    assert abs(found["kernel"].lengthscale / 0.2 - 1) < 0.1
    assert_close(found["grid"], grid, 0)


def test_task_weights_multiply_balanced_ones():
    case = make("masked", m=5)
    plain, weighted = (
        ovk.dataset(case.X, case.Y, mask=case.mask, weights="balanced", task_weights=weights)
        for weights in (None, WEIGHTS)
    )
    assert_close(weighted._weights.dense(5), plain._weights.dense(5) * WEIGHTS[None])


def test_bad_input_is_refused():
    case = make("complete", m=5)
    model = ovk.fit(curve_kernel(ovk.RBF(1.3)), data_of(case), case.lam, intercept=True)
    plain, moved = case.kernel(), curve_kernel(ovk.RBF(), grid=GRID + 1)

    def off_grid(kernel):
        return model._replace(kernel=kernel).predict(case.new, grid=BETWEEN)

    for call, message in [
        (lambda: ovk.quadrature([0.0]), "two or more"),
        (lambda: ovk.quadrature([0.0, 1.0, 0.0]), "repeats"),
        (lambda: ovk.quadrature([0.0, np.nan]), "NaN"),
        (lambda: ovk.OutputKernel.from_kernel(np.eye(5), GRID), "scalar kernel"),
        (lambda: data_of(case, WEIGHTS[:4]), r"task_weights must have shape \(5,\)"),
        (lambda: data_of(case, GRID), "task_weights must be positive"),
        (lambda: model.predict(case.new, task=0, grid=BETWEEN), "not both"),
        (lambda: model.predict(case.new, grid=np.zeros((3, 2))), "coordinates"),
        (lambda: model.predict(case.new, grid=[np.inf]), "grid holds NaN or inf"),
        (lambda: off_grid(model.kernel + plain), "from_kernel"),
        (lambda: off_grid(model.kernel + moved), "share one grid"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    anchored = ovk.OutputKernel.from_kernel(ovk.Linear(), GRID + 1.7e9)
    with pytest.warns(UserWarning, match="Casting grid to float32"):
        ovk.gram(ovk.Separable(ovk.Linear(), anchored), case.data(np.float32))


def test_bounds_measure_outputs_in_l2():
    case = make("complete", m=5, weighted=False)
    kernel, data = curve_kernel(ovk.RBF(1.3)), data_of(case)
    B = np.sqrt(np.outer(WEIGHTS, WEIGHTS)) * rbf(GRID[:, None], GRID[:, None], 0.4)
    t = np.linalg.eigvalsh(np.kron(rbf(case.X, case.X, 1.3), B)) / len(case.X)
    dimension = np.sum(t / (t + case.lam))
    assert_close(ovk.bounds.effective_dimension(kernel, data, case.lam), dimension)
    risk = ovk.bounds.excess_risk(kernel, data, case.lam, source_norm=1, squared_noise_bound=1)
    assert_close((risk.kappa, risk.effective_dimension), (np.linalg.norm(B), dimension))


@pytest.mark.slow
def test_refining_the_grid_converges_at_the_trapezoid_rules_rate():
    x = np.linspace(-1, 1, 20)[:, None]

    def solve(t, weights):
        kernel = curve_kernel(ovk.RBF(0.7), 0.2, t)
        data = ovk.dataset(x, np.sin(2 * np.pi * t + x) + x * t**2, task_weights=weights)
        values = ovk.fit(kernel, data, 1e-3).predict(x[::3] / 2, grid=GRID)
        return values, ovk.bounds.effective_dimension(kernel, data, 1e-3)

    # Gauss-Legendre nodes give the limit to rounding, by another rule.
    nodes, weights = np.polynomial.legendre.leggauss(65)
    limit = solve((nodes + 1) / 2, weights / 2)
    coarse, fine = (
        solve(t, ovk.quadrature(t)) for t in (np.linspace(0, 1, m) ** 2 for m in (65, 257))
    )
    for a, b, exact in zip(coarse, fine, limit, strict=True):
        assert 12 < abs(a - exact).max() / abs(b - exact).max() < 20


@pytest.mark.slow
def test_nystrom_on_every_row_is_the_exact_fit():
    case = make("per-task", m=5)
    task = np.where(case.task == 2, 3, case.task)
    case = case.but(task=task, mask=np.eye(5, dtype=bool)[task], lengthscale=0.6)
    kernel, solver = curve_kernel(ovk.RBF(0.6)), ovk.Nystrom(case.X)
    model = ovk.fit(kernel, data_of(case), case.lam, solver=solver, intercept=True)
    assert_close(model.predict(case.new), expected(case, GRID, True))
    assert_close(model.predict(case.new, grid=BETWEEN), expected(case, BETWEEN, True))
