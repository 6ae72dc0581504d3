"""Learning the output kernel, against CVXPY and dense formulas."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, linear, make
from scipy.optimize import approx_fprime

import ovkjax as ovk
from ovkjax.penalties import Rank, Schatten, TraceInverse

CG = ovk.CG(tol=1e-11, rank=6)


def learn(case, output=None, **options):
    kernel = case.kernel(output or ovk.OutputKernel.identity(case.Y.shape[1]))
    return ovk.learn_output_kernel(kernel, case.data(), case.lam, **options)


def dense_objective(case, B, intercept=False):
    return case.lam * np.sum(case.but(B=np.asarray(B)).solve(intercept)[0] * case.Y)


def alternated(case, r, intercept=False):
    """The best B, by the alternating step."""
    m, K = case.Y.shape[1], case.k(case.X, case.X, case.lengthscale)
    B = np.eye(m)
    for _ in range(400):
        C = case.but(B=B).solve(intercept)[0]
        values, vectors = np.linalg.eigh(B @ C.T @ K @ C @ B)
        values = np.maximum(values, 0) ** (1 / (r + 1))
        B = vectors * (values / np.mean(values**r) ** (1 / r)) @ vectors.T
    return B


def alternate(case, r, intercept=False):
    """An upper bound on min J, and a tight one."""
    return dense_objective(case, alternated(case, r, intercept), intercept)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_trace_inverse_reaches_the_trace_norm_optimum(layout):
    case = make(layout, n=40, m=4, d=5).but(k=linear, lengthscale=1.0, lam=0.05)
    V, W = cp.Variable((5, 4)), np.sqrt(case.w[:, None] * case.mask / case.w.sum())
    loss = cp.sum_squares(cp.multiply(W, case.X @ V - case.Y))
    problem = cp.Problem(cp.Minimize(loss + case.lam / 4 * cp.square(cp.normNuc(V))))
    optimum = problem.solve("CLARABEL")
    learned = learn(case, penalty=TraceInverse(), tol=1e-8)
    assert learned.converged
    assert_close(learned.objective, np.float64(optimum), 1e-6)
    assert_close(learned.model.singular_values, np.linalg.svd(V.value)[1], 1e-3)
    assert_close(learned.model.rkhs_norm, learned.model.singular_values.sum() / 2, 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ovkjax.ConvergenceWarning")
@pytest.mark.parametrize(
    ("layout", "q", "solver", "intercept"),
    [
        ("complete", 1, None, True),
        ("masked", 4 / 3, CG, False),
        pytest.param("few-missing", 1.1, None, "shared", marks=pytest.mark.slow),
        pytest.param("per-task", 1.8, CG, True, marks=pytest.mark.slow),
    ],
)
def test_the_gap_bounds_the_true_one(layout, q, solver, intercept):
    case, r = make(layout), q / (2 - q)
    least = alternate(case, r, intercept)
    for steps in (2, 100):
        options = {"solver": solver, "intercept": intercept, "tol": 1e-7, "max_steps": steps}
        learned = learn(case, penalty=Schatten(q), **options)
        B = learned.kernel.output.matrix
        assert_close(np.mean(np.linalg.eigvalsh(B).clip(0) ** r), 1.0)
        assert_close(learned.objective, dense_objective(case, B, intercept))
        assert_close(learned.model.predict(case.new), case.but(B=B).predict(intercept))
        assert learned.gap >= learned.objective - least - 1e-14
        assert learned.converged == (steps == 100)
        assert len(learned.history) == learned.steps
        assert learned.history[-1] == learned.objective


def test_q_of_two_is_independent_tasks():
    learned = learn(make("complete"), penalty=Schatten(2))
    assert learned.converged
    assert_close(learned.kernel.output.matrix, np.eye(3))


def test_rank_is_reduced_rank_regression():
    # With complete outputs the best projector is known: the top eigenvectors of Yᵀ(hat matrix)Y.
    case = make("complete", m=5, weighted=False)
    K = case.k(case.X, case.X, 1.3) * 5 / 2
    top = np.linalg.eigh(case.Y.T @ K @ np.linalg.solve(K + 24e-2 * np.eye(24), case.Y))[1][:, -2:]
    learned = learn(case, penalty=Rank(2), tol=1e-7)
    assert learned.converged
    assert np.isnan(learned.gap)
    assert_close(learned.kernel.output.matrix, 2.5 * top @ top.T, 1e-6)


@pytest.mark.parametrize("factor", [np.eye(3), np.zeros((3, 3)), np.eye(3)[:, :1] * np.ones(3)])
def test_correlations_are_found_from_any_start(factor):
    case = make("complete")
    case = case.but(Y=case.Y[:, :1] * np.array([[1, -1, 1]]))
    B = learn(case, ovk.OutputKernel.from_factor(factor), tol=1e-6).kernel.output.matrix
    assert_close(B, np.outer([1, -1, 1], [1, -1, 1]), 1e-3)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
@pytest.mark.slow
def test_any_optimizer_over_a_grid_under_vmap(optimizer):
    case, lams = make("complete"), jnp.array([1e-2, 0.1])
    learned = jax.vmap(lambda lam: learn(case.but(lam=lam), optimizer=optimizer))(lams)
    assert learned.converged.all()
    assert_close(learned.objective, np.array([alternate(case.but(lam=x), 1) for x in lams]), 1e-3)


def test_a_step_that_goes_non_finite_keeps_the_best():
    case = make("complete")
    blows_up = optax.sgd(lambda step: jnp.where(step < 2, 0.1, jnp.nan))
    with pytest.warns(ovk.ConvergenceWarning, match="non-finite"):
        learned = learn(case, optimizer=blows_up)
    assert not learned.converged
    assert learned.steps == 4
    assert_close(learned.objective, dense_objective(case, learned.kernel.output.matrix))
    assert learned.objective < dense_objective(case, np.eye(3))


@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
def test_sweep_relearns_in_each_split():
    case, lams = make("complete"), np.array([1e-3, 1e-1])
    cv = [(np.arange(18), np.arange(18, 24)), (np.arange(6, 24), np.arange(6))]
    path = ovk.sweep(case.kernel(), case.data(), lams, cv=cv, penalty=TraceInverse(), tol=1e-8)
    for lam, error in zip(lams, path.errors, strict=True):
        totals = 0
        for train, test in cv:
            w = case.w * case.rows(train)[:, 0]
            B = learn(
                case.but(w=w, lam=lam * case.w.sum() / w.sum()), tol=1e-8
            ).kernel.output.matrix
            split = case.rows(train), case.rows(test)
            totals += np.sum(case.but(B=np.asarray(B), lam=lam).held_out([split]), 1)
        assert_close(error, totals[0] / totals[1], 1e-5)
    best = learn(case.but(lam=path.lam), tol=1e-8)
    assert_close(path.model.predict(case.new), best.model.predict(case.new), 1e-5)


def results(case, **options):
    learned = learn(case, **options)
    return learned.model.predict(case.new), learned.kernel.output.matrix, learned.objective


def dense_results(case, near, rank, penalty=None, intercept=False, **_):
    """At the B of this rank at which J is stationary, to rounding, by Gauss-Newton steps."""
    m, K = len(near), case.k(case.X, case.X, case.lengthscale)

    def stationarity(flat):
        U, s, _ = np.linalg.svd(L := flat.reshape(m, rank), full_matrices=False)
        r = 1 if isinstance(penalty, Rank) else (penalty or TraceInverse())._r
        b = np.ones(rank) if isinstance(penalty, Rank) else s**2
        B = U * (b / (np.sum(b**r) / m) ** (1 / r))[None] @ U.T
        C = case.but(B=B).solve(intercept)[0]
        M = C.T @ K @ C / np.sum(B * (C.T @ K @ C))
        held = (
            U @ U.T @ M
            if isinstance(penalty, Rank)
            else U * np.diag(U.T @ B @ U) ** (r - 1) @ U.T / m
        )
        return ((M - held) @ L).ravel(), B

    values, vectors = np.linalg.eigh(near)
    flat = (vectors[:, -rank:] * np.sqrt(values[-rank:])).ravel()
    for _ in range(12):
        slopes = approx_fprime(flat, lambda x: stationarity(x)[0])
        flat -= np.linalg.lstsq(slopes, stationarity(flat)[0], rcond=1e-5)[0]
    B = stationarity(flat)[1]
    return case.but(B=B).predict(intercept), B, dense_objective(case, B, intercept)


def central(f, step):
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), f(step), f(-step))


def compare_with_differences(case, names, rank, reverse=False, **options):
    """Along one direction in all the named arrays, for each result, at a B of this rank."""
    rng, arrays = np.random.default_rng(1), {name: getattr(case, name) for name in names}
    way = {name: rng.normal(size=np.shape(x)) * np.mean(np.abs(x)) for name, x in arrays.items()}

    def moved(t):
        return case.but(**{name: arrays[name] + t * way[name] for name in names})

    def ours(t):
        found = results(moved(t), tol=1e-12, max_steps=500, **options)
        return found, found[1]

    actual, B = jax.jit((jax.jacrev if reverse else jax.jacfwd)(ours, has_aux=True))(0.0)
    assert np.linalg.matrix_rank(B, 1e-5) == rank
    expected = central(lambda t: dense_results(moved(t), np.asarray(B), rank, **options), 1e-5)
    assert_close(actual, expected, 1e-5)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("layout", "penalty", "lam", "rank", "options"),
    [
        ("complete", TraceInverse(), 0.3, 1, {"intercept": True, "reverse": True}),
        pytest.param("per-task", Schatten(4 / 3), 1e-2, 3, {"solver": CG}, marks=slow),
        pytest.param("complete", TraceInverse(), 1e-4, 3, {}, marks=slow),
        pytest.param("complete", TraceInverse(), 0.1, 2, {"solver": CG}, marks=slow),
        pytest.param("masked", TraceInverse(), 3.0, 1, {"solver": CG, "reverse": True}, marks=slow),
        pytest.param("masked", Schatten(1.1), 1e-2, 3, {"intercept": True}, marks=slow),
        pytest.param("few-missing", Rank(2), 1e-2, 2, {"intercept": "shared"}, marks=slow),
        pytest.param("per-task", Rank(1), 1e-2, 1, {"reverse": True}, marks=slow),
    ],
)
@pytest.mark.grid(3)
def test_derivatives_equal_finite_differences(layout, penalty, lam, rank, options):
    names = "lam", "lengthscale", "X", "Y", "w"
    compare_with_differences(make(layout).but(lam=lam), names, rank, penalty=penalty, **options)


@slow
@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_derivatives_in_feature_space(layout):
    case = make(layout, n=40, d=2).but(k=linear)
    compare_with_differences(case, ("lam", "X", "Y"), 2, reverse=True, intercept=True)


@slow
def test_derivatives_with_a_subspace_of_rows():
    solver = ovk.CG(tol=1e-11, rank=6, basis=64)
    compare_with_differences(make("complete", n=64), ("lam", "lengthscale", "Y"), 3, solver=solver)


@slow
def test_derivatives_at_a_singular_b_under_a_schatten_norm():
    case = make("complete")
    case.Y[:, 2] = case.Y[:, 0] - case.Y[:, 1]
    compare_with_differences(case, ("lam", "lengthscale", "X"), 2, penalty=Schatten(1.2))


@slow
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_derivatives_of_a_classifier(loss):
    case = make("complete")
    case = case.but(Y=np.sign(case.Y - 0.5))

    @jax.jit
    def at(t):
        return results(case.but(lam=1e-2 * (1 + t), lengthscale=1.3 - t), loss=loss, tol=1e-7)

    assert_close(jax.jacrev(at)(0.0), central(at, 1e-3), 1e-3)


@slow
@pytest.mark.parametrize("penalty", [Schatten(2), Rank(3)])
def test_derivatives_where_only_the_identity_is_allowed(penalty):
    case = make("complete")
    ours = jax.grad(lambda lam: results(case.but(lam=lam), penalty=penalty)[0].sum())
    assert_close(ours(0.1), jax.grad(lambda x: case.but(lam=x, B=np.eye(3)).predict().sum())(0.1))


@pytest.mark.slow
def test_an_eager_gradient_at_the_default_tolerance_and_of_an_unfinished_run():
    case = make("complete")

    def total(lam, **options):
        return results(case.but(lam=lam), **options)[0].sum()

    def dense(lam):
        return case.but(lam=lam, B=alternated(case.but(lam=lam), 1)).predict().sum()

    assert_close(jax.grad(total)(1e-3), (dense(1.001e-3) - dense(0.999e-3)) / 2e-6, 1e-2)
    with pytest.warns(ovk.ConvergenceWarning, match="non-finite"):
        assert np.isnan(jax.grad(total)(1e-3, optimizer=optax.sgd(np.nan)))


def test_refusals():
    case = make("complete")
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.eval_shape(jax.hessian(lambda lam: learn(case.but(lam=lam)).objective), 0.1)
    with pytest.raises(ValueError, match="lam must be a scalar"):
        learn(case.but(lam=np.ones(3)))
    with pytest.raises(ValueError, match="one Separable"):
        ovk.learn_output_kernel(case.kernel() + case.kernel(), case.data(), 0.1)
    with pytest.raises(ValueError, match="exceeds"):
        learn(case, penalty=Rank(4))
    with pytest.raises(ValueError, match="from 1 to 2"):
        Schatten(3)
