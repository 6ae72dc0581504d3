"""The routes that share work between many λ, or many outputs, give the same answers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk
from ovkjax._base.sharding import WHOLE
from ovkjax._solvers.precondition.pivoted import inner_products, pivoted_cholesky

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The best λ is at an edge")]
LAMS = np.array([1e-6, 1e-3, 1e3])


def errors(case, train, test, intercept):
    split = [(case.rows(train), case.rows(test))]
    scores = np.array([case.but(lam=lam).held_out(split, intercept) for lam in LAMS])
    return scores[:, 0] / scores[:, 1]


@pytest.mark.parametrize(("basis", "intercept"), [(256, True), (32, False)])
def test_a_subspace_of_rows_solves_or_starts_every_lam(basis, intercept):
    train, test = np.arange(170), np.arange(170, 200)
    solver = ovk.CG(tol=1e-9, max_iter=2000, basis=basis, rank=8)  # the least λ takes about 1,000
    # At the long lengthscale K has low numerical rank, and the space runs out.
    for lengthscale in (0.7, 30.0):
        case = make("complete", n=200).but(lengthscale=lengthscale)
        case.w[:3], case.Y[:, 2] = 0, case.Y[:, 0]
        options = {"cv": [(train, test)], "solver": solver, "intercept": intercept, "refit": False}
        path = ovk.sweep(case.kernel(), case.data(), LAMS, **options)
        assert_close(path.task_errors, errors(case, train, test, intercept), 1e-6)
        assert (path.info.residual <= 1e-9).all()
        # Every λ counts the shared passes. One that the space did not solve has taken more.
        alone = np.ptp(path.info.iterations) > 0
        assert not alone if basis == 256 else alone or lengthscale > 1


@pytest.mark.parametrize("basis", [256, 32])
def test_learning_in_a_subspace_of_rows_under_vmap(basis):
    case = make("complete", n=200).but(lengthscale=0.5)

    def learn(lam, solver):
        options = {"solver": solver, "intercept": True, "tol": 1e-6}
        return ovk.learn_output_kernel(case.kernel(), case.data(), lam, **options)

    grid = jax.jit(jax.vmap(lambda lam: learn(lam, ovk.CG(basis=basis))))
    lams = np.array([1e-4, 1e-3, 1e-2])
    assert set(re.findall(r"<((?:\d+x)*)1x\d\d+x200x", grid.lower(lams).as_text())) == {""}
    learned = grid(lams)
    assert learned.converged.all()
    assert_close(learned.objective, np.array([learn(x, None).objective for x in lams]), 2e-6)


@pytest.mark.parametrize("intercept", [False, True])
def test_many_outputs(intercept, device, monkeypatch):
    device(tile=6)
    monkeypatch.setattr("ovkjax._solvers.limits.LEAST_BLOCK", 1)
    case, train, test = (
        make("complete", n=14, m=25).but(B=np.eye(25)),
        np.arange(10),
        np.arange(10, 14),
    )

    def run(lengthscale):
        kernel = case.but(lengthscale=lengthscale).kernel(ovk.OutputKernel.identity(25))
        path = ovk.sweep(
            kernel, case.data(), LAMS, cv=[(train, test)], per_task=True, intercept=intercept
        )
        return path.errors[1] + path.model.predict(case.new).sum(), path

    grad, path = jax.jit(jax.grad(run, has_aux=True))(1.3)
    assert_close(path.task_errors, errors(case, train, test, intercept))
    chosen = case.but(lam=np.asarray(path.lam))
    assert_close(path.model.predict(case.new), chosen.predict(intercept))

    def dense(s):
        split = [(case.rows(train), case.rows(test))]
        squares, weights = case.but(lengthscale=s, lam=LAMS[1]).held_out(split, intercept)
        return squares.sum() / weights.sum() + chosen.but(lengthscale=s).predict(intercept).sum()

    assert_close(grad, jax.jit(jax.grad(dense))(1.3))


def test_many_outputs_of_a_linear_kernel_in_float32():
    case = make("complete", n=14, m=25).but(B=np.eye(25), k=linear)
    kernel, train, test = (
        case.kernel(ovk.OutputKernel.identity(25)),
        np.arange(10),
        np.arange(10, 14),
    )
    path = ovk.sweep(kernel, case.data(np.float32), LAMS, cv=[(train, test)], refit=False)
    assert_close(path.task_errors, errors(case, train, test, False), 1e-4)


@pytest.mark.parametrize(
    ("layout", "identity", "intercept"),
    [
        ("complete", True, True),
        ("complete", False, "shared"),
        ("masked", True, False),
        ("per-task", False, True),
    ],
)
def test_one_subspace_solves_a_grid(layout, identity, intercept, monkeypatch):
    monkeypatch.setattr("ovkjax._solvers.limits.SUBSPACE_FROM", 0)
    train, test, lams = np.arange(260), np.arange(260, 300), np.logspace(-5, 0, 16)
    split = [(train, test)]
    # A slowly falling spectrum, and one so fast that the preconditioner is exact.
    for lengthscale in (0.4, 30.0):
        case = make(layout, n=300).but(lengthscale=lengthscale)
        case = case.but(B=np.eye(3)) if identity else case
        kernel = case.kernel(ovk.OutputKernel.identity(3) if identity else None)
        path, apart = (
            ovk.sweep(
                kernel,
                case.data(),
                lams[::-1],
                cv=split,
                solver=ovk.CG(tol=1e-8, memory=0, basis=basis),
                intercept=intercept,
                refit=False,
            )
            for basis in (None, 0)
        )
        masks = [(case.rows(train), case.rows(test))]
        scores = np.array([case.but(lam=lam).held_out(masks, intercept) for lam in lams[::-5]])
        assert_close(path.task_errors[::5], scores[:, 0] / scores[:, 1], 1e-6)
        assert path.info.converged.all()
        # A pass has four vectors in it. Where the space fills up, a λ iterates on alone.
        shared, alone = path.info.iterations.min(), np.ptp(path.info.iterations)
        assert (alone > 0) == (layout == "per-task" and lengthscale < 1)
        assert 4 * shared <= apart.info.iterations.sum() + len(lams)


def test_the_trace_sets_the_preconditioners_rank():
    X = np.random.default_rng(0).uniform(size=(900, 2))

    def factor(lengthscale, shift):
        K = rbf(X, X, lengthscale)
        options = jnp.ones(900), np.float64(shift), 800, WHOLE, jax.random.key(0)
        F, rank, _ = pivoted_cholesky(jnp.ones(900), lambda j: jnp.asarray(K)[:, j], *options)
        assert not F[rank:].any()
        assert np.trace(K - F.T @ F) <= 0.1 * shift
        assert np.linalg.eigvalsh(K - F.T @ F)[0] > -1e-8
        assert_close(inner_products(F, rank), F @ F.T)
        return int(rank)

    assert factor(1.0, 1e-3) == 64 < factor(0.08, 1.0) < factor(0.08, 1e-3) < 800


@pytest.mark.parametrize("n", [21, 30, 47])
def test_half_of_the_tiles_give_the_whole_product(n, device):
    device(tile=10, symmetric=True)
    case = make("complete", n=n)
    product = ovk.gram(case.kernel(), case.data(), memory=0).matvec(case.Y)
    assert_close(product, rbf(case.X, case.X, case.lengthscale) @ case.Y @ case.B)


def test_a_subspace_leaves_a_lam_that_rounding_stalls_to_iterate_alone():
    case, rows = make("complete", n=1500, weighted=False).but(B=np.eye(3)), np.arange(1500)
    kernel, lams = case.kernel(ovk.OutputKernel.identity(3)), np.logspace(-6, 0, 32)
    options = {"cv": [(rows[:1200], rows[1200:])], "solver": ovk.CG(memory=0), "refit": False}
    path = ovk.sweep(kernel, case.data(np.float32), lams[2:], **options)
    assert path.info.iterations.min() <= 8
    assert_close(path.errors, ovk.sweep(kernel, case.data(), lams[2:], **options).errors, 1e-2)


def test_both_halves_of_a_precomputed_matrix_have_their_gradient(device):
    device(tile=10, symmetric=True)
    V = np.random.default_rng(0).normal(size=(2, 31))
    data = ovk.dataset(np.arange(31), V[0])

    def form(K):
        kernel = ovk.Separable(ovk.Precomputed(K), ovk.OutputKernel.identity(1))
        return V[0] @ ovk.gram(kernel, data, memory=0).matvec(V[1])

    assert_close(jax.grad(form)(np.eye(31)), np.outer(*V))
