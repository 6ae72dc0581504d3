"""Nyström's estimator is the exact fit with the kernel K(·, Z)K(Z, Z)⁻¹K(Z, ·)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, make, rbf
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

import ovkjax as ovk


def on_centers(Z):
    def k(X, Y, s):
        return rbf(X, Z, s) @ jnp.linalg.solve(rbf(Z, Z, s), rbf(Z, Y, s))

    return k


@pytest.mark.parametrize(
    ("layout", "intercept"), [("complete", "shared"), ("masked", False), ("per-task", True)]
)
def test_values_and_gradients(layout, intercept, device):
    device(tile=10)
    case = make(layout, n=70).but(lam=np.array([1e-2, 1e-3, 0.1]))
    case.w[0] = 0
    arrays = case.arrays() | {"Z": case.X[:6]}

    def ours(arrays):
        solver, c = ovk.Nystrom(arrays.pop("Z"), tol=1e-11), case.but(**arrays)
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=solver, intercept=intercept)
        return jnp.sum(jnp.sin(model.predict(c.new)))

    def dense(arrays):
        k = on_centers(arrays.pop("Z"))
        return jnp.sum(jnp.sin(case.but(**arrays, k=k).predict(intercept)))

    assert_close(*(jax.jit(jax.value_and_grad(f))(arrays) for f in (ours, dense)))


def test_it_is_scikit_learns_nystroem_with_ridge():
    case = make("complete", n=200, weighted=False).but(lam=1e-4)
    kernel = case.kernel(ovk.OutputKernel.identity(3))
    for dtype, tol in ((np.float64, 1e-7), (np.float32, 5e-3)):
        model = ovk.fit(kernel, case.data(dtype), case.lam, solver=ovk.Nystrom(12), intercept=True)
        features = Nystroem(gamma=0.5 / 1.3**2, n_components=12).fit(np.asarray(model.X, float))
        peer = Ridge(200 * case.lam).fit(features.transform(case.X), case.Y)
        assert_close(model.predict(case.new), peer.predict(features.transform(case.new)), tol)
        assert_close(model.rkhs_norm, np.linalg.norm(peer.coef_), 10 * tol)


@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
def test_every_row_as_a_center_gives_the_exact_sweep():
    case, lams = make("per-task").but(B=np.ones((3, 3))), np.array([1e-3, 0.1])
    case.X[1] = case.X[0]
    train, test = np.arange(18), np.arange(18, 24)
    path = ovk.sweep(case.kernel(), case.data(), lams, cv=[(train, test)], solver=ovk.Nystrom(99))
    scores = np.sum(
        [case.but(lam=x).held_out([(case.rows(train), case.rows(test))]) for x in lams], 2
    )
    assert_close(path.errors, scores[:, 0] / scores[:, 1])
    assert_close(path.model.predict(case.new), case.but(lam=float(path.lam)).predict())


def test_memory_does_not_grow_with_rows_times_centers():
    def loss(lengthscale, X, Y):
        kernel = ovk.Separable(ovk.RBF(lengthscale), ovk.OutputKernel.identity(2))
        model = ovk.fit(kernel, ovk.dataset(X, Y), 1e-5, solver=ovk.Nystrom(2000))
        return model.predict(X[:10]).sum()

    X, Y = (jax.ShapeDtypeStruct((10**6, k), np.float32) for k in (3, 2))
    compiled = jax.jit(jax.grad(loss)).lower(np.float32(1), X, Y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5e9  # K(X, Z) would take 8e9


def test_refusals():
    case, solver = make("complete"), ovk.Nystrom(5)
    kernel, data = case.kernel(), case.data()
    for call, message in [
        (lambda: ovk.Nystrom(0), "centers"),
        (lambda: ovk.fit(kernel, data, 1, solver=ovk.Nystrom(np.ones((2, 5)))), "5 columns"),
        (lambda: ovk.fit(kernel + kernel, data, 1, solver=solver), "one Separable"),
        (lambda: ovk.learn_output_kernel(kernel, data, 1, solver=solver), "duality gap"),
        (lambda: ovk.sweep(kernel, data, [1], cv="loo", solver=solver), "exact factorisation"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
