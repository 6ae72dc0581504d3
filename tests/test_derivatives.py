"""Second derivatives, and derivatives at an optimum, against dense formulas and differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import KERNELS, LAYOUTS, assert_close, dense_evidence, dense_loo, linear, make, rbf

import ovkjax as ovk
from ovkjax._optimize import optimum
from ovkjax._optimize.optimum import at_optimum
from ovkjax._solvers.exact.dense import CholeskyInverse
from ovkjax._solvers.exact.inverse import ExactInverse

slow = pytest.mark.slow
OUTPUTS = np.eye(3), np.eye(3) + 0.3, np.ones((3, 3))  # repeated eigenvalues, and a singular B


def cases(*quick):
    every = [(a, b, k) for k in (rbf, linear) for a in LAYOUTS for b in (False, "shared", True)]
    return [pytest.param(*case, marks=[] if case in quick else slow) for case in every]


def awkward(layout, k=rbf):
    """With a repeated row, a row of no weight, and a λ for each task."""
    case = make(layout, n=15).but(k=k, lam=np.array([1e-2, 1e-3, 0.1]))
    case.X[1], case.w[4] = case.X[0], 0
    return case


def direction(arrays, seed=1):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=np.shape(x)) * np.mean(np.abs(x)) for name, x in arrays.items()}


def forward_over_reverse(f):
    return lambda x, v: jax.jvp(jax.grad(f), (x,), (v,))[1]


def reverse_over_reverse(f):
    return lambda x, v: jax.vjp(jax.grad(f), x)[1](v)[0]


def compare_curvature(case, ours, dense, intercept, mode=forward_over_reverse, output=None):
    def value(arrays):
        c = case.but(**arrays)
        return ours(c.kernel(output and output(c.B)), c.data(), c.lam, intercept=intercept)

    actual = jax.jit(mode(value))
    expected = jax.jit(forward_over_reverse(lambda arrays: dense(case.but(**arrays))))
    for B in (case.B, *OUTPUTS):
        for lam in (case.lam, np.full(3, 1e-2)):
            arrays = case.arrays() | {"B": B, "lam": lam}
            assert_close(actual(arrays, direction(arrays)), expected(arrays, direction(arrays)))


def evidence_of(case, intercept):
    used = (case.mask * case.w[:, None]).ravel() > 0
    return lambda c: dense_evidence(c, intercept, used)


@pytest.mark.parametrize(
    ("layout", "intercept", "k"),
    cases(("few-missing", True, rbf), ("masked", "shared", rbf), ("per-task", True, linear)),
)
@pytest.mark.grid(10)
def test_the_evidences_curvature(layout, intercept, k):
    case = awkward(layout, k)
    mode = reverse_over_reverse if intercept == "shared" else forward_over_reverse
    compare_curvature(case, ovk.objectives.evidence, evidence_of(case, intercept), intercept, mode)


@slow
@pytest.mark.parametrize("layout", ["few-missing", "masked"])
@pytest.mark.grid(2)
def test_the_evidences_curvature_with_independent_tasks(layout, monkeypatch):
    """The Cholesky route takes the rule that needs only solves."""
    monkeypatch.setattr(CholeskyInverse, "log_determinant_near", ExactInverse.log_determinant_near)
    jax.clear_caches()
    case = awkward(layout)
    dense = evidence_of(case, True)
    compare_curvature(
        case,
        ovk.objectives.evidence,
        lambda c: dense(c.but(B=jnp.diag(jnp.diag(c.B)))),
        True,
        output=lambda B: ovk.OutputKernel.from_diagonal(jnp.diag(B)),
    )
    compare_curvature(case, ovk.objectives.evidence, dense, True)
    jax.clear_caches()


@pytest.mark.slow
def test_the_evidences_hessian_and_no_more():
    case = make("complete", n=8)

    def at(logs):
        return case.but(lengthscale=jnp.exp(logs[0]), lam=jnp.exp(logs[1]))

    def value(logs):
        return ovk.objectives.evidence(at(logs).kernel(), case.data(), at(logs).lam)

    logs, dense = np.array([0.2, -4.0]), evidence_of(case, False)
    expected = jax.jit(jax.hessian(lambda logs: dense(at(logs))))(logs)
    assert_close(jax.hessian(value)(logs), expected)
    with pytest.raises(NotImplementedError, match="third derivatives"):
        jax.eval_shape(jax.jacfwd(jax.hessian(value)), logs)


@pytest.mark.parametrize(("layout", "intercept", "k"), cases())
@pytest.mark.grid(11)
def test_leave_one_outs_curvature(layout, intercept, k):
    mode = reverse_over_reverse if intercept == "shared" else forward_over_reverse
    dense = partial(dense_loo, intercept=intercept)
    compare_curvature(awkward(layout, k), ovk.objectives.loo, dense, intercept, mode)


@pytest.mark.parametrize("diagonal", [False, pytest.param(True, marks=slow)])
def test_leave_one_outs_slope_at_every_gap_between_eigenvalues(diagonal):
    """In forward mode, with a row of no weight, which is held."""
    case = awkward("few-missing").but(lam=1e-2)
    case.w[case.w > 0] = 1
    form = (lambda B: jnp.diag(jnp.diag(B))) if diagonal else (lambda B: B)

    def ours(arrays):
        c = case.but(**arrays)
        output = ovk.OutputKernel.from_diagonal(jnp.diag(c.B)) if diagonal else None
        return ovk.objectives.loo(c.kernel(output), c.data(), c.lam)

    def dense(arrays):
        return dense_loo(case.but(**arrays | {"B": form(arrays["B"])}), False)

    slopes = [jax.jit(lambda x, v, f=f: jax.jvp(f, (x,), (v,))) for f in (ours, dense)]
    twins = np.r_[case.X[:5] + 20, case.X[5:10], case.X[5:10] + 10]
    for gap in [0, *np.logspace(-12, -2, 11)]:
        X = twins + gap * np.random.default_rng(0).normal(size=twins.shape)
        arrays = {"X": X, "B": np.eye(3) + 0.3 + gap * case.B, "lam": case.lam}
        assert_close(*(slope(arrays, direction(arrays)) for slope in slopes), 1e-8)


@slow
@pytest.mark.parametrize("objective", ["evidence", "loo"])
@pytest.mark.parametrize(
    ("layout", "intercept", "route"),
    [("complete", "shared", "each-cholesky"), ("masked", True, "each-thin")],
)
@pytest.mark.grid(4)
def test_curvature_where_each_task_has_its_own_mix(objective, layout, intercept, route, device):
    device(tile=16)  # so that the solves go in several batches
    k = linear if route == "each-thin" else rbf
    case = make(layout, n=40).but(k=k)

    def kernel(p):
        outputs = map(ovk.OutputKernel.from_diagonal, (p[:3], p[3:6]))
        return ovk.Separable(KERNELS[k](p[6]), next(outputs)) + case.kernel(next(outputs))

    def value(p):
        return getattr(ovk.objectives, objective)(kernel(p), case.data(), p[7], intercept=intercept)

    p = np.array([1, 0.5, 2, 0.3, 0.1, 1, 0.7, 1e-2])
    path = ovk.sweep(kernel(p), case.data(), [1e-2], cv="loo", intercept=intercept, refit=False)
    assert path.info.route == route
    v, slope = direction({"p": p})["p"] * p, jax.jit(jax.value_and_grad(value))
    (up, slope_up), (down, slope_down) = slope(p + 1e-5 * v), slope(p - 1e-5 * v)
    assert_close(slope(p)[1] @ v, (up - down) / 2e-5)
    assert_close(jax.jit(forward_over_reverse(value))(p, v), (slope_up - slope_down) / 2e-5, 1e-6)


@slow
@pytest.mark.parametrize("objective", [ovk.objectives.evidence, ovk.objectives.loo])
@pytest.mark.parametrize(("layout", "k"), [("few-missing", rbf), ("per-task", linear)])
@pytest.mark.grid(4)
def test_curvature_of_a_batch(objective, layout, k):
    case, lams = make(layout, n=15).but(k=k), np.array([1e-2, 0.1])

    def total(t):
        kernel = case.but(lengthscale=t).kernel()
        return jax.vmap(lambda lam: objective(kernel, case.data(), t * lam))(lams).sum()

    values = [total(1 + step) for step in (-1e-3, 0, 1e-3)]
    assert_close(jax.jit(jax.hessian(total))(1.0), np.diff(values, 2)[0] / 1e-6, 1e-4)


def nearest(A):
    """The matrix of rank two or less, and of unit trace, that is positive and nearest to A."""
    values, vectors = jnp.linalg.eigh(A)
    top = values[-2:] - (values[-2:].sum() - 1) / 2
    return vectors[:, -2:] * top[None] @ vectors[:, -2:].T


def matrix_of(params):
    L = params["factor"]
    return L @ L.T / jnp.sum(L**2)


def nearest_by_factor(A, error=0.0, converged=True):
    """Its factor can turn and scale freely, and has a column of zeros."""
    values, vectors = jnp.linalg.eigh(nearest(jax.lax.stop_gradient(A)))
    noise = np.random.default_rng(0).normal(size=A.shape).astype(A.dtype)
    params = {"factor": vectors * jnp.sqrt(jnp.abs(values))[None] + error * noise}
    gradient = jax.grad(lambda params, inputs: jnp.sum((matrix_of(params) - inputs["A"]) ** 2))
    return matrix_of(at_optimum(gradient, params, {"A": (A + A.T) / 2, "count": 3}, converged))


TARGET = np.array([[0.9, 0.2, 0.1], [0.2, 0.6, -0.1], [0.1, -0.1, -0.5]])


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_derivative_at_an_optimum_with_flat_directions(jacobian, dtype):
    errors = np.array([0, 1e-8, 1e-5, 1e-3, 1e-2, 0], dtype)
    batch = jax.jit(jax.vmap(jacobian(nearest_by_factor), (None, 0, 0)))
    *actual, unconverged = batch(TARGET.astype(dtype), errors, np.arange(6) < 5)
    expected = jax.jacfwd(nearest)(TARGET)
    for one, error in zip(actual, errors, strict=False):
        assert_close(one, expected, 10 * error + np.finfo(dtype).eps ** 0.5)
    assert np.isnan(unconverged).all()


def test_a_weak_curvature_is_not_taken_for_a_flat_direction():
    curvatures = np.array([1.0, 1e-5, 0.0])

    def solution(x):  # what is left of the gradient is a hundred times the weak curvature
        return at_optimum(lambda p, x: curvatures * (p - x), x + 1e-3, x, True)

    assert_close(jax.jacrev(solution)(np.ones(3))[:2], np.eye(3)[:2])
    assert np.isnan(jax.grad(lambda x: solution(x)[2])(np.ones(3))).any()


def test_an_optimums_failed_solve_gives_nan(monkeypatch):
    monkeypatch.setattr(optimum, "MOST_PRODUCTS", 2)
    assert np.isnan(jax.jit(jax.grad(lambda A: nearest_by_factor(A)[0, 1]))(TARGET)).all()


def test_an_optimum_costs_nothing_until_it_is_differentiated():
    def gradient(params, inputs):
        raise AssertionError

    assert jax.jit(lambda x: at_optimum(gradient, 2 * x, x, True))(1.0) == 2
