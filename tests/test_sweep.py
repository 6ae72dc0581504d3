"""Cross-validation against real refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import LAYOUTS, assert_close, linear, make
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_predict

import ovkjax as ovk
from ovkjax._data.splits import Folds

LAMS = np.array([1e-5, 1e-3, 10.0])
CG = ovk.CG(tol=1e-11, rank=6)
pytestmark = pytest.mark.filterwarnings("ignore:The best λ is at an edge")


def check(path, scores):
    squares, weights = np.swapaxes(scores, 0, 1)
    assert path.info.converged.all()
    assert_close(path.errors, squares.sum(1) / weights.sum(1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(path.task_errors, squares / weights, rtol=1e-6)


def run(case, cv, **options):
    return ovk.sweep(case.kernel(), case.data(), LAMS, cv=cv, **{"refit": False} | options)


def refits(case, splits, intercept=False):
    return [case.but(lam=lam).held_out(splits, intercept) for lam in LAMS]


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True, "shared"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_leave_one_out(layout, intercept):
    case = make(layout)
    case.w[2] = 0
    case = case.but(Y=case.Y + 1000 * bool(intercept))
    path = run(case, "loo", intercept=intercept, refit=True)
    check(path, [case.but(lam=lam).loo(intercept) for lam in LAMS])
    assert path.lam == LAMS[np.argmin(path.errors)]
    assert_close(path.model.predict(case.new), case.but(lam=float(path.lam)).predict(intercept))


@pytest.mark.parametrize("layout", ["few-missing", "per-task"])
def test_leave_one_out_skips_the_only_row_of_a_task(layout):
    case = make("complete", n=12, m=6)
    if layout == "per-task":
        task = np.array([0, 0, 0, 1, 1, 1, 1, 1, 2, 3, 3, 3])
        case = case.but(task=task, mask=np.eye(6, dtype=bool)[task])
    else:
        case = make("complete", n=8, m=9)
        case.mask[1:, 2] = case.mask[:, 4] = False
    check(run(case, "loo", intercept=True), [case.but(lam=lam).loo(True) for lam in LAMS])


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, CG], ids=["direct", "cg"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_folds(layout, solver):
    case = make(layout, n=26)
    folds = Folds(4).stacked(case.data())
    tests = [rows[copies > 0] for rows, copies in zip(folds.test, folds.test_copies, strict=True)]
    assert sorted(np.concatenate(tests)) == list(range(26))
    if case.task is not None:
        sizes = np.array([np.bincount(case.task[rows], minlength=3) for rows in tests])
        assert np.ptp(sizes, axis=0).max() <= 1
    splits = [(~case.rows(rows), case.rows(rows)) for rows in tests]
    check(run(case, 4, solver=solver, intercept=True), refits(case, splits, True))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_leave_one_out_of_a_linear_kernel_on_many_rows_is_ridge_cv(dtype, tol):
    case, lams = make("complete", n=60_000, d=5, weighted=False), np.array([1e-3, 1e-2, 1.0])
    case.X[:, 4] = case.X[:, 3]
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(3))
    path = ovk.sweep(kernel, case.data(dtype), lams, cv="loo", intercept=True)
    ridge = RidgeCV(60_000 * lams, store_cv_results=True).fit(case.X, case.Y)
    assert_close(path.task_errors, ridge.cv_results_.mean(0).T, tol)


def test_n_folds_are_leave_one_out():
    case = make("masked", n=12)
    check(run(case, 12), [case.but(lam=lam).loo() for lam in LAMS])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [make("complete"), make("masked"), make("per-task").but(k=linear)], ids=lambda c: ""
)
def test_time_series_splits(case):
    cv = TimeSeriesSplit(3, gap=2, test_size=4)
    splits = [(case.rows(train), case.rows(test)) for train, test in cv.split(case.X)]
    check(run(case, cv, intercept="shared"), refits(case, splits, "shared"))


@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_splits_of_entries_under_jit(layout):
    case = make(layout)
    draws = np.random.default_rng(0).random((2, *case.Y.shape))
    splits = [(u > 0.2, u < 0.15) for u in draws]
    path = jax.jit(lambda k, d: ovk.sweep(k, d, LAMS, cv=splits, refit=False))
    check(path(case.kernel(), case.data()), refits(case, splits))


def test_folds_equal_scikit_learn_at_a_fixed_alpha():
    case = make("complete", weighted=False).but(B=np.eye(3))
    cv = list(KFold(3).split(case.X))
    peers = [KernelRidge(alpha=24 * lam, kernel="rbf", gamma=0.5 / 1.3**2) for lam in LAMS]
    errors = [np.mean((cross_val_predict(p, case.X, case.Y, cv=cv) - case.Y) ** 2) for p in peers]
    assert_close(run(case, cv).errors, np.array(errors))


def test_a_lam_for_each_task():
    case = make("complete").but(B=np.diag([1.0, 2.0, 0.5]))
    case.Y[:, 0] = np.random.default_rng(0).normal(size=24)
    path = run(case, "loo", per_task=True, refit=True)
    best = LAMS[np.argmin([case.but(lam=lam).loo()[0] for lam in LAMS], 0)]
    assert len(set(best)) > 1
    assert_close(path.lam, best)
    assert_close(path.model.predict(case.new), case.but(lam=best).predict())
    with pytest.raises(ValueError, match="independent tasks"):
        run(make("complete"), 3, per_task=True)


@pytest.mark.parametrize("cv", ["loo", 3])
def test_padding_changes_no_error(cv):
    case, more = make("per-task"), make("per-task", n=6, seed=1)
    both = {
        k: np.concatenate([getattr(more, k), getattr(case, k)]) for k in ("X", "Y", "mask", "task")
    }
    padded = case.but(**both, w=np.r_[np.zeros(6), case.w])
    assert_close(run(padded, cv, intercept=True).errors, run(case, cv, intercept=True).errors)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, CG], ids=["direct", "cg"])
def test_gradient_of_the_errors(solver):
    case = make("complete")
    cv = list(KFold(2).split(case.X))
    splits = [(case.rows(train), case.rows(test)) for train, test in cv]

    def ours(arrays):
        c = case.but(**arrays)
        lams = c.lam * jnp.array([1, 5.0])
        return ovk.sweep(c.kernel(), c.data(), lams, cv=cv, solver=solver, refit=False).errors[1]

    def dense(arrays):
        squares, weights = case.but(**arrays | {"lam": 5 * arrays["lam"]}).held_out(splits)
        return squares.sum() / weights.sum()

    assert_close(*(jax.jit(jax.grad(f))(case.arrays()) for f in (ours, dense)))


def test_a_failed_lam_is_never_chosen_and_an_edge_warns():
    case = make("masked")
    with (
        pytest.warns(ovk.ConvergenceWarning, match="2 of 3 values"),
        pytest.warns(UserWarning, match="edge of the grid"),
    ):
        path = run(case, 3, solver=ovk.CG(max_iter=4, rank=1, tol=1e-4))
    assert path.info.converged.tolist() == [False, False, True]
    assert np.isnan(path.errors[:2]).all()
    assert path.lam == 10
    assert path.at_edge


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_an_edge_at_which_the_error_has_levelled_off_is_no_cause_to_warn():
    X = np.random.default_rng(0).normal(size=(40, 2))
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(1))
    data = ovk.dataset(X, 5 * X[:, 0] + 0.1 * np.sin(40 * X[:, 1]))
    noise = ovk.dataset(X, np.resize([1.0, -1.0], 40))
    assert ovk.sweep(kernel, noise, [1e2, 1e4, 1e6, 1e8], cv="loo").at_edge
    with pytest.warns(UserWarning, match="It is the least"):  # level, but ever less so
        ovk.sweep(kernel, data, [1e6, 1e7, 1e8, 1e9], cv="loo")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "between 2"),
        ({"cv": 25}, "between 2"),
        ({"cv": "kfold"}, "cv must be"),
        ({"cv": [([0, 1], [24])]}, "outside"),
        ({"cv": [([0, 1], [])]}, "empty"),
        ({"cv": [([0.5], [2.0])]}, "row indices"),
        ({"cv": "loo", "solver": CG}, "exact factorisation"),
        ({"cv": "loo", "penalty": ovk.penalties.TraceInverse()}, "every row"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        run(make("complete"), **options)


@pytest.mark.slow
@pytest.mark.parametrize("m", [8, 40], ids=["in batches", "one at a time"])
def test_no_passes_are_spent_below_a_lam_that_failed(m, as_cpu):
    rng = np.random.default_rng(0)
    X, Y = rng.uniform(-2, 2, (200, 3)), rng.normal(size=(200, m))
    data, lams = ovk.dataset(X, Y), rng.permutation(np.logspace(-9, 0, 18))
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.mean_coupled(m, 1.0, 1.0))
    solver = ovk.CG(rank=32, basis=0, max_iter=25)
    with pytest.warns(ovk.ConvergenceWarning, match="after all 25 iterations"):
        path = ovk.sweep(kernel, data, lams, cv=2, solver=solver, refit=False)
    exact = ovk.sweep(kernel, data, lams, cv=2, solver=ovk.Direct(), refit=False)
    good = np.asarray(path.info.converged)
    assert np.array_equal(good, lams >= lams[good].min())
    assert np.array_equal(good, np.isfinite(path.errors))
    assert_close(path.errors[good], exact.errors[good], 1e-5)
    # The least all report one solve.
    assert len(set(np.asarray(path.info.residual)[lams < 1e-7])) == 1


@pytest.mark.slow
def test_a_grid_in_several_batches_has_the_direct_gradients_under_vmap(as_cpu):
    rng = np.random.default_rng(0)
    data = ovk.dataset(rng.normal(size=(40, 2)), rng.normal(size=(40, 12)))
    output, lams = ovk.OutputKernel.mean_coupled(12, 1.0, 1.0), jnp.array([1e-2, 1, 1e-3, 0.1, 3])

    def errors(solver, lengthscale, lams):
        kernel = ovk.Separable(ovk.RBF(lengthscale), output)
        return ovk.sweep(kernel, data, lams, cv=2, solver=solver, refit=False).errors

    def slopes(solver):
        jacobian = jax.jacrev(lambda *free: errors(solver, *free), (0, 1))
        return jax.jit(jax.vmap(jacobian, (0, None)))(jnp.array([0.7, 1.5]), lams)

    assert_close(slopes(CG), slopes(ovk.Direct()))
