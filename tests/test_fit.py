"""Fits against the dense solve, in values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import LAYOUTS, assert_close, linear, make, rbf
from sklearn.kernel_ridge import KernelRidge

import ovkjax as ovk

# A small rank, or the preconditioner would be exact on problems this small.
SOLVERS = {"cg": ovk.CG(tol=1e-11, rank=6), "direct": ovk.Direct()}


@pytest.mark.parametrize("intercept", [False, True, "shared"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values(layout, solver, intercept):
    case = make(layout, m=5).but(lam=np.array([1e-2, 1e-3, 0.1, 1e-4, 1e-2]))
    case.w[3] = 0
    model = ovk.fit(
        case.kernel(), case.data(), case.lam, solver=SOLVERS[solver], intercept=intercept
    )
    C, level = case.solve(intercept)
    assert model.info.converged
    assert_close(model.coef, C if case.task is None else C.sum(1))
    assert_close(model.intercept, level)
    assert_close(model.predict(case.new), case.predict(intercept))


@pytest.mark.slow
@pytest.mark.parametrize("k", [rbf, linear])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_derivatives_in_every_array_under_jit_and_vmap(layout, solver, k):
    intercept = [True, "shared", False, True][LAYOUTS.index(layout)]
    case = make(layout).but(k=k)
    case.w[3] = 0
    case.X[1] = case.X[0]
    lams = jnp.array([1e-3, 0.1])

    def ours(arrays):
        c = case.but(**arrays)
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=SOLVERS[solver], intercept=intercept)
        return jnp.sum(jnp.sin(model.predict(c.new)))

    def dense(arrays):
        return jnp.sum(jnp.sin(case.but(**arrays).predict(intercept)))

    def derivatives(f):
        def at(arrays, lam):
            arrays = arrays | {"lam": lam}
            return jax.value_and_grad(f)(arrays), jax.jvp(f, (arrays,), (direction,))[1]

        return jax.jit(jax.vmap(at, (None, 0)))(case.arrays(), lams)

    rng = np.random.default_rng(1)
    direction = jax.tree.map(lambda a: rng.normal(size=np.shape(a)), case.arrays())
    assert_close(derivatives(ours), derivatives(dense))


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
def test_gradients_at_repeated_and_zero_eigenvalues(solver):
    case = make("complete")
    for k in (rbf, linear):

        def ours(B, k=k):
            c = case.but(B=B, k=k)
            return ovk.fit(c.kernel(), c.data(), c.lam, solver=SOLVERS[solver]).predict(c.new)

        actual = jax.jit(jax.grad(lambda B, f=ours: jnp.sum(f(B) ** 2)))
        expected = jax.jit(jax.grad(lambda B, k=k: jnp.sum(case.but(B=B, k=k).predict() ** 2)))
        for B in (np.eye(3), np.eye(3) + 0.3, np.ones((3, 3)), np.diag([1.0, 0, 2])):
            assert_close(actual(B), expected(B))


@pytest.mark.slow
def test_second_derivatives_through_tiles(device):
    device(tile=10)
    case = make("masked", n=23)
    solver = ovk.CG(tol=1e-12, memory=0, rank=6)

    def ours(p):
        c = case.but(lengthscale=p[0], lam=p[1])
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=solver, intercept=True)
        return jnp.sum(model.predict(c.new) ** 2)

    def dense(p):
        return jnp.sum(case.but(lengthscale=p[0], lam=p[1]).predict(True) ** 2)

    p = jnp.array([1.1, 0.02])
    assert_close(jax.jit(jax.hessian(ours))(p), jax.jit(jax.hessian(dense))(p))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_identity_is_kernel_ridge(layout, solver):
    case = make(layout)
    kernel = case.kernel(ovk.OutputKernel.identity(3))
    ours = ovk.fit(kernel, case.data(), case.lam, solver=SOLVERS[solver]).predict(case.new)
    peer = KernelRidge(alpha=case.w.sum() * case.lam, kernel="rbf", gamma=0.5 / case.lengthscale**2)
    for t, rows in enumerate(case.mask.T):
        peer.fit(case.X[rows], case.Y[rows, t], sample_weight=case.w[rows])
        assert_close(ours[:, t], peer.predict(case.new))
