"""Over shapes, masks, weights, dtypes and scales, a result matches the dense solve or says so."""

import itertools

import jax
import numpy as np
import pytest
from reference import LAYOUTS, dense_evidence, linear, make, rbf

import ovkjax as ovk

SHAPES = [(40, 5), (7, 7), (33, 1), (12, 20), (25, 2)]


def draw(seed, layout, k, intercept, dtype, shape):
    N, M = shape
    case, rng = make(layout, n=N, m=M, seed=seed), np.random.default_rng(seed)

    def power(low, high):
        return 10.0 ** rng.integers(low, high + 1)

    unit, spread = power(-3, 3), power(0, 2)
    X = unit * (np.vstack([case.X, case.new]) * np.array([[1, spread]]) + rng.choice([0, 30]))
    X[: rng.integers(6)] = X[0]
    Y = power(-12, 12) * (case.Y + bool(intercept) * rng.choice([0, 30]))
    w = power(-4, 4) * case.w ** rng.choice([0, 1, 8])
    w[: rng.integers(5)] = 0
    w[np.flatnonzero(case.mask.any(1))[-2:]] = w.max()
    # With so few digits, rounding leaves a singular B singular.
    F = np.round(64 * rng.normal(size=(M, rng.integers(1, M + 3)))) / 64
    lam = power(-9, 3) * power(0, 1) ** rng.normal(size=M)
    arrays = {"X": X[:N], "new": X[N:], "Y": Y, "w": w, "lam": lam, "B": F @ F.T}
    rounded = {name: array.astype(dtype).astype(float) for name, array in arrays.items()}
    return case.but(**rounded, k=k, lengthscale=unit * power(-1, 2))


def settings_for(solvers, every):
    """All layouts, kernels, dtypes and solvers, with shapes and intercepts in turn."""
    grid = itertools.product(LAYOUTS, (rbf, linear), (np.float32, np.float64), solvers)
    return pytest.mark.parametrize(
        ("layout", "k", "dtype", "solver", "intercept", "shape"),
        [
            pytest.param(
                *one,
                [False, True, "shared"][i % 3],
                SHAPES[i % 5] if one[0] != "per-task" else (40, SHAPES[i % 5][1]),
                marks=[] if i % every == 0 else pytest.mark.slow,
            )
            for i, one in enumerate(grid)
        ],
    )


def condition(case):
    """Of I + √(W/nλ) G √(W/nλ). No subset of the entries, and no intercept, makes it worse."""
    _, G, W, shift, _ = case.system()
    root = np.sqrt(W / shift)
    values = np.linalg.eigvalsh(root[:, None] * G * root[None])
    return (1 + values[-1]) / (1 + max(values[0], 0))


def holds(run, agrees, *setting, one_lam=False, iterates=False):
    """`run` returns a status and a result. If the status is good, the result `agrees`.

    It must be good if the problem is easy: a stable solve leaves a relative residual of about the
    condition number times eps, and that is within what `converged` needs. With `one_lam`, `run`
    gives the first task's λ to all. If it `iterates`, the entries' roundings add up over its
    passes.
    """
    outcomes, easy, dtype = [], [], setting[3]
    accepted, share = (1e-3, 0.3) if dtype == np.float32 else (1e-6, 0.75)

    for seed in range(60):
        case = draw(seed, *setting)
        good, result = run(case.kernel(), case.data(dtype), case.lam, case.new)
        outcomes.append(bool(good))
        rounding = condition(case.but(lam=case.lam[0]) if one_lam else case) * np.finfo(dtype).eps
        easy.append(rounding <= accepted)
        rounding *= case.mask.sum() ** 0.5 if iterates else 1
        assert good or rounding > accepted, (
            f"Unconverged, though rounding explains only {rounding:.1e}"
        )
        _, G, W, shift, _ = case.system()
        if good and np.sum(W * G.diagonal() / shift) < 1e11:  # or the reference is unsure
            # An intercept that only rows of zero weight would fix is not there.
            case = case.but(mask=case.mask & (case.w > 0)[:, None])
            agrees(case, np.asarray(result, float), 2e-2 if dtype == np.float32 else 1e-4)

    assert np.mean(easy) >= share, "Too few of the problems drawn had to converge"
    assert np.mean(outcomes) > 0.25


BOTH = None, ovk.CG(rank=8)


@settings_for(BOTH, every=7)
@pytest.mark.grid(5)
def test_fit(layout, k, dtype, solver, intercept, shape):
    @jax.jit
    def run(kernel, data, lam, new):
        model = ovk.fit(kernel, data, lam, solver=solver, intercept=intercept)
        return model.info.converged, model.predict(new)

    def agrees(case, predicted, tol):
        expected = case.predict(intercept)
        size = max(np.abs(expected).max(), np.abs(case.Y).max())
        assert np.abs(predicted - expected).max() <= tol * size

    holds(run, agrees, layout, k, intercept, dtype, shape)


@settings_for(BOTH, every=13)
@pytest.mark.grid(7)
def test_gradient_in_the_targets(layout, k, dtype, solver, intercept, shape):
    """Predictions are linear in Y, so the gradient times Y is the prediction."""

    @jax.jit
    def run(kernel, data, lam, new):
        def first(Y):
            given = jax.tree.map(lambda leaf: Y if leaf is data.Y else leaf, data)
            model = ovk.fit(kernel, given, lam, solver=solver, intercept=intercept)
            return model.predict(new)[0, 0], model.info.converged

        grad, converged = jax.grad(first, has_aux=True)(data.Y)
        total = (grad * data.Y).sum()
        return converged & ~jax.numpy.isnan(total), total

    def agrees(case, total, tol):
        expected = case.predict(intercept)
        assert abs(total - expected[0, 0]) <= tol * max(
            np.abs(expected).max(), np.abs(case.Y).max()
        )

    holds(run, agrees, layout, k, intercept, dtype, shape)


def errors_agree(squares, weights, error, case, tol):
    expected = np.sqrt(squares.sum() / weights.sum())
    assert abs(np.sqrt(error) - expected) <= tol * max(expected, np.abs(case.Y).max())


@settings_for(BOTH, every=11)
@pytest.mark.grid(7)
def test_sweep(layout, k, dtype, solver, intercept, shape):
    rows = np.arange(shape[0])
    splits = [(rows[rows % 2 != f], rows[f::2]) for f in range(2)]

    @jax.jit
    def run(kernel, data, lam, new):
        options = {"solver": solver, "intercept": intercept, "refit": False}
        path = ovk.sweep(kernel, data, lam[0] * np.array([1, 100]), cv=splits, **options)
        return path.info.converged[0], path.errors[0]

    def agrees(case, error, tol):
        masks = [(case.rows(train), case.rows(test)) for train, test in splits]
        errors_agree(*case.but(lam=case.lam[0]).held_out(masks, intercept), error, case, tol)

    setting = layout, k, intercept, dtype, shape
    holds(run, agrees, *setting, one_lam=True, iterates=solver is not None)


@settings_for([None], every=7)
@pytest.mark.grid(5)
def test_leave_one_out(layout, k, dtype, solver, intercept, shape):
    @jax.jit
    def run(kernel, data, lam, new):
        error = ovk.objectives.loo(kernel, data, lam, intercept=intercept)
        return ~jax.numpy.isnan(error), error

    def agrees(case, error, tol):
        errors_agree(*case.loo(intercept), error, case, tol)

    holds(run, agrees, layout, k, intercept, dtype, shape)


@settings_for([None], every=9)
@pytest.mark.grid(5)
def test_evidence(layout, k, dtype, solver, intercept, shape):
    @jax.jit
    def run(kernel, data, lam, new):
        value = ovk.objectives.evidence(kernel, data, lam, intercept=intercept)
        return ~jax.numpy.isnan(value), value

    def agrees(case, value, tol):
        assert abs(value - dense_evidence(case, intercept, case.mask.ravel())) <= tol

    holds(run, agrees, layout, k, intercept, dtype, shape)


@settings_for([None], every=9)
@pytest.mark.grid(5)
def test_effective_dimension(layout, k, dtype, solver, intercept, shape):
    @jax.jit
    def run(kernel, data, lam, new):
        value = ovk.bounds.effective_dimension(kernel, data, lam[0])
        return ~jax.numpy.isnan(value), value

    def agrees(case, value, tol):
        _, G, W, shift, _ = case.but(lam=case.lam[0]).system()
        expected = np.trace(np.linalg.solve(W[:, None] * G + np.diag(shift), W[:, None] * G))
        assert abs(value - expected) <= tol * max(expected, 1)

    holds(run, agrees, layout, k, intercept, dtype, shape, one_lam=True)
