"""Kernels and Gram operators, against scikit-learn and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import LAYOUTS, assert_close, make, rbf
from sklearn.gaussian_process import kernels as sk

import ovkjax as ovk

Output = ovk.OutputKernel
RNG = np.random.default_rng(0)


def pairs(d):
    each = np.linspace(1, 3, d)
    yield ovk.RBF(each), sk.RBF(each)
    for nu in (0.5, 1.5, 2.5):
        yield ovk.Matern(each, nu=nu), sk.Matern(each, nu=nu)
    yield ovk.RationalQuadratic(2.0, alpha=0.7), sk.RationalQuadratic(2.0, 0.7)
    yield ovk.Polynomial(3, offset=4.0), sk.DotProduct(2.0) ** 3
    yield (
        np.float64(2) * ovk.RBF(2.0) * ovk.Linear() + ovk.Matern(3.0) * 0.5,
        2 * sk.RBF(2.0) * sk.DotProduct(0) + 0.5 * sk.Matern(3.0),
    )
    if d == 1:
        yield ovk.Periodic(0.8, period=1.7), sk.ExpSineSquared(0.8, 1.7)


@pytest.mark.parametrize("d", [1, 9])
def test_scalar_kernels_are_scikit_learns(d):
    X = RNG.normal(size=(7, d))
    for ours, theirs in pairs(d):
        assert_close(ours(X, X[:4]), theirs(X, X[:4]), 1e-13)


@pytest.mark.parametrize("d", [1, 9])
def test_float32_far_from_zero_and_over_many_lengthscales(d):
    near = 500 + RNG.random((513, d))
    wide = np.repeat(RNG.uniform(0, 3000, (171, d)), 3, 0) + 0.1 * RNG.random((513, d))
    for X in (near.astype(np.float32), wide.astype(np.float32)):
        assert_close(ovk.RBF(0.3)(X), rbf(X.astype(float), X.astype(float), 0.3), 1e-5)
        assert_close(ovk.Matern(0.3, 0.5)(X), sk.Matern(0.3, nu=0.5)(X.astype(float)), 1e-5)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_derivatives_where_a_query_is_a_training_point(nu):
    X = RNG.normal(size=(4, 9))
    grad = jax.grad(lambda x: ovk.Matern(2.0, nu)(x[None], X).sum())(X[0])
    k, steps = sk.Matern(2.0, nu=nu), 1e-6 * np.eye(9)
    assert_close(grad, (k(X[:1] + steps, X) - k(X[:1] - steps, X)).sum(1) / 2e-6, 1e-6)
    if nu > 1:
        curvature = jax.hessian(lambda x: ovk.Matern(2.0, nu)(x[None], [0.0])[0, 0])(0.0)
        assert_close(curvature, -nu / (nu - 1) / 4)


@pytest.mark.slow
def test_custom_precomputed_and_feature_kernels_fit_like_the_rbf():
    case = make("masked")
    expected, everything = case.predict(), np.vstack([case.X, case.new])

    def predict(k, X=case.X, new=case.new):
        data = ovk.dataset(X, case.Y, mask=case.mask, weights=case.w)
        return ovk.fit(ovk.Separable(k, Output(case.B)), data, case.lam).predict(new)

    table = ovk.Precomputed(rbf(everything, everything, 1.3))
    assert_close(predict(table, np.arange(24), np.arange(24, 29)), expected)
    with pytest.raises(ValueError, match="indices from 0 to 28"):
        predict(table, np.arange(24), [29])
    dense = jax.value_and_grad(lambda s: case.but(lengthscale=s).predict().sum())(1.3)
    for kernel in (
        lambda s: ovk.Custom(lambda s, x, z: jnp.exp(-jnp.sum((x - z) ** 2) / (2 * s**2)), s),
        lambda s: ovk.Features(ovk.RBF(1.0), lambda p, X: X / p["s"], {"s": s}),
    ):
        assert_close(
            jax.jit(jax.value_and_grad(lambda s, k=kernel: predict(k(s)).sum()))(1.3), dense
        )


def test_output_constructors():
    edges = np.array([[9.0, 1, 0], [1, 0, 2], [0, 2, 0]])
    A = np.array([[1.0, -1, 0], [-1, 3, -2], [0, -2, 2]]) + 0.1 * np.eye(3)
    W = RNG.normal(size=(3, 2))
    for output, B in [
        (Output.identity(3), np.eye(3)),
        (Output(A), A),
        (Output.from_diagonal([1, 1e-20, 3]), np.diag([1, 1e-20, 3])),
        (Output.from_coupling(A), np.linalg.inv(A)),
        (Output.from_graph(edges, 0.1), np.linalg.inv(A)),
        (Output.from_factor(W, [1, 2, 3]), W @ W.T + np.diag([1, 2, 3])),
        (Output.mean_coupled(3, 2, 0.5), np.linalg.inv(2.5 * np.eye(3) - 2 / 3)),
    ]:
        assert_close(output.matrix, B, 1e-13)
        assert_close(output.coupling, np.linalg.inv(B), 1e-13)
    assert jax.tree.leaves(Output.identity(50_000)) == []


def test_a_singular_matrix_has_no_coupling():
    output = Output.from_factor(RNG.normal(size=(3, 2)))
    with pytest.raises(ValueError, match="singular"):
        _ = output.coupling
    assert np.isnan(jax.jit(lambda o: o.coupling)(output)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Output([[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: Output([[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: Output([[1, np.nan], [np.nan, 1]]), "NaN"),
        (lambda: Output(np.ones((2, 3))), "square"),
        (lambda: Output.from_coupling(np.ones((2, 2))), "positive definite"),
        (lambda: Output.from_graph([[0, -1], [-1, 0]], 1), "edge_weights.*negative"),
        (lambda: Output.from_graph([[0, 1], [1, 0]], 0), "eta"),
        (lambda: Output.from_factor(np.ones((2, 1)), [1, 1, 1]), "diagonal"),
        (lambda: Output.identity(0), "m must"),
        (lambda: ovk.RBF(0), "lengthscale"),
        (lambda: ovk.RBF([1, -1]), "lengthscale"),
        (lambda: ovk.RBF([1, 2, 3])(np.ones((4, 2))), "lengthscale.*2 inputs"),
        (lambda: ovk.Matern(nu=2), "nu"),
        (lambda: -1 * ovk.RBF(), "scale"),
        (lambda: ovk.Separable(ovk.RBF(), np.eye(2)), "OutputKernel"),
    ],
)
def test_bad_kernels(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("memory", [None, 0], ids=["stored", "tiled"])
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_gram_of_a_sum(layout, memory, device):
    device(tile=10)
    case = make(layout, n=23)
    kernel = case.kernel() + ovk.Separable(ovk.Linear(), Output.identity(3))
    G, used = case.system()[1] + np.kron(case.X @ case.X.T, np.eye(3)), case.mask.ravel()
    G = G * np.outer(used, used) if case.task is None else G[used][:, used]
    C = RNG.normal(size=(23, 3) if case.task is None else 23)
    operator = ovk.gram(kernel, case.data(), memory=memory)
    assert_close(operator.dense(), G)
    assert_close(operator.matvec(C), (G @ C.ravel()).reshape(C.shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "solver"), list(zip(LAYOUTS, [ovk.CG(rank=6), None] * 2, strict=True))
)
def test_fit_and_sweep_a_sum(layout, solver):
    case = make(layout).but(k=lambda X, Z, s: rbf(X, Z, s) + 3 * rbf(X, Z, 0.5))
    kernel = make(layout).kernel() + ovk.Separable(ovk.RBF(0.5), Output(3 * case.B))
    train, test = np.arange(18), np.arange(18, 24)
    path = ovk.sweep(
        kernel, case.data(), [case.lam], cv=[(train, test)], solver=solver, intercept=True
    )
    squares, weights = case.held_out([(case.rows(train), case.rows(test))], True)
    assert_close(path.errors[0], squares.sum() / weights.sum())
    assert_close(path.model.predict(case.new), case.predict(True))
