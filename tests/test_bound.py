"""Nyström's bound on the evidence, against dense float64 algebra."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from reference import assert_close, dense_evidence, make, rbf

import ovkjax as ovk
from ovkjax._evidence.bound import Bound
from ovkjax._ridge.arguments import read_lam, read_settings
from ovkjax._ridge.criterion import Case

pytestmark = pytest.mark.slow

EVALUATE = jax.jit(lambda *case: Bound()(Case(*case)))
LAMS = np.array([1e-2, 3e-3, 5e-2])
OUTPUTS = {
    "full": lambda B: ovk.OutputKernel((B + B.T) / 2),
    "diagonal": lambda B: ovk.OutputKernel.from_diagonal(B.diagonal()),
    "identity": lambda B: ovk.OutputKernel.identity(len(B)),
}


def bound(kernel, data, lam, centers, intercept=False, key=None):
    settings = read_settings(kernel, data, ovk.Nystrom(centers), intercept, "squared", key)
    value, info = EVALUATE(kernel, data, read_lam(lam, data), settings)
    return jnp.where(info.converged, value, jnp.nan)


def dense_bound(case, Z, intercept, used):
    def projected(X, _, lengthscale):
        across = case.k(X, Z, lengthscale)
        return across @ jnp.linalg.solve(case.k(Z, Z, lengthscale), across.T)

    sparse = case.but(k=projected)
    _, G, W, shift, levels = case.system(intercept)
    lost = (jnp.diagonal(G - sparse.system()[1]) * W / shift)[used].sum()
    return dense_evidence(sparse, intercept, used) + lost / (2 * (len(used) - levels.shape[1]))


def entries(case):
    return np.flatnonzero(case.w[:, None] * case.mask)


@pytest.mark.parametrize(
    ("layout", "output", "intercept", "lam"),
    [
        ("complete", "full", True, LAMS),
        ("complete", "singular", "shared", 1e-2),
        ("complete", "identity", False, 1e-2),
        ("masked", "singular", True, LAMS),
        ("masked", "diagonal", "shared", LAMS),
        ("per-task", "full", False, LAMS),
        ("per-task", "identity", True, 1e-2),
    ],
)
def test_value_and_every_gradient(layout, output, intercept, lam, device):
    device(tile=4)
    case = make(layout).but(lam=lam, lengthscale=np.array([1.3, 0.9]))
    case.w[3] = 0
    if output == "singular":
        case, output = case.but(B=np.outer(case.B[0], case.B[0])), "full"
    if layout == "masked" and intercept is True:
        case.mask[:, 1] = False
    used, Z = entries(case), np.random.default_rng(1).normal(size=(7, 2))
    shaped = {
        "full": lambda B: B,
        "diagonal": lambda B: B * np.eye(3),
        "identity": lambda B: np.eye(3),
    }

    def ours(arrays, Z):
        c = case.but(**arrays)
        data = c.data() if layout != "complete" else ovk.dataset(c.X, c.Y, weights=c.w)
        return bound(c.kernel(OUTPUTS[output](c.B)), data, c.lam, Z, intercept)

    def dense(arrays, Z):
        return dense_bound(
            case.but(**arrays | {"B": shaped[output](arrays["B"])}), Z, intercept, used
        )

    (value, slopes), expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(case.arrays(), Z) for f in (ours, dense)
    )
    for w in (slopes, expected[1]):  # a row of no weight has no derivative
        w[0]["w"] = np.delete(w[0]["w"], 3)
    assert_close((value, slopes), expected, 1e-8)


@pytest.mark.parametrize(
    ("layout", "intercept"), [("complete", False), ("masked", "shared"), ("per-task", True)]
)
def test_it_falls_to_the_exact_objective_as_centers_are_added(layout, intercept):
    for seed, lam in enumerate([LAMS, LAMS * 1e-3, LAMS * 1e3]):
        case = make(layout, seed=seed).but(lam=lam)
        exact = dense_evidence(case, intercept, entries(case))
        values = [  # repeated centers keep one shape, and must do no harm
            bound(case.kernel(), case.data(), lam, case.X[np.arange(24) % p], intercept)
            for p in (1, 5, 15, 24)
        ]
        assert np.all(np.diff(values) < 0)
        assert -1e-11 < values[-1] - exact < 1e-8


def test_drawn_centers_are_those_of_the_fit():
    case, key = make("complete"), jax.random.key(3)
    data = ovk.dataset(case.X, case.Y, weights=case.w)
    Z = np.asarray(ovk.fit(case.kernel(), data, 1.0, solver=ovk.Nystrom(6), key=key).X)
    scales = np.array([0.5, 2.0])
    values = jax.vmap(lambda s: bound(case.but(lengthscale=s).kernel(), data, 1e-2, 6, key=key))
    expected = [dense_bound(case.but(lengthscale=s), Z, False, entries(case)) for s in scales]
    assert_close(values(scales), np.array(expected), 1e-9)


@pytest.mark.parametrize(
    ("layout", "intercept", "terms"),
    [("complete", True, 1), ("masked", "shared", 2), ("per-task", False, 1), ("masked", True, 1)],
)
def test_its_model_is_the_nystrom_fit(layout, intercept, terms):
    case = make(layout)
    own = ovk.Separable(ovk.RBF(0.5), ovk.OutputKernel.from_diagonal(np.array([1.0, 2.0, 0.3])))
    kernel, data = case.kernel() + own if terms == 2 else case.kernel(), case.data()
    solver = ovk.Nystrom(case.X[:7], tol=1e-12)
    settings = read_settings(kernel, data, solver, intercept, "squared", None)
    ours = Bound().model(Case(kernel, data, read_lam(LAMS, data), settings), data)
    fitted = ovk.fit(kernel, data, LAMS, solver=solver, intercept=intercept)
    assert ours.info.converged
    assert_close((ours.coef, ours.intercept), (fitted.coef, fitted.intercept))
    assert_close(ours.predict(case.new), fitted.predict(case.new))


def test_second_derivatives_are_refused():
    case = make("complete")
    value = partial(bound, case.kernel(), case.data(), centers=5)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.eval_shape(jax.hessian(value), 1e-2)


def test_float32_with_little_noise_and_crowded_centers():
    """The reference lifts K(Z, Z) as float32 must, which is another Q and still a bound."""
    rng, n, p = np.random.default_rng(0), 6000, 400
    X = rng.uniform(-3, 3, (n, 2)).astype(np.float32)
    Y = (np.sin(X) + 50 + 0.02 * rng.normal(size=(n, 2))).astype(np.float32)

    def ours(logs):
        kernel = ovk.Separable(ovk.RBF(jnp.exp(logs[0])), ovk.OutputKernel.identity(2))
        return bound(kernel, ovk.dataset(X, Y), jnp.exp(logs[1]), X[:p], True)

    def dense(logs):
        x, y, shift = X.astype(float), Y.astype(float), n * jnp.exp(logs[1])
        K = rbf(x, x[:p], jnp.exp(logs[0]))
        lift = 2 * np.finfo(np.float32).eps * (K[:p].sum(1).max() + 4 * p**0.5)
        L = jnp.linalg.cholesky(K[:p] + lift * np.eye(p))
        F = jax.scipy.linalg.solve_triangular(L, K.T, lower=True).T
        lost = (n - jnp.sum(F**2)) / shift
        F, y = F - F.mean(0)[None], y - y.mean(0)[None]
        M, g = np.eye(p) + F.T @ F / shift, F.T @ y / shift
        quadratic = jnp.sum(y**2) / shift - jnp.sum(g * jnp.linalg.solve(M, g))
        log_det = jnp.linalg.slogdet(M)[1] + (n - 1) * jnp.log(shift) + np.log(n)
        return (jnp.log(quadratic / (2 * n - 2)) + (log_det + lost) / (n - 1)) / 2

    ours, dense = (jax.jit(jax.value_and_grad(f)) for f in (ours, dense))
    for point in np.log([[0.4, 1e-4], [1.5, 1e-7], [4.0, 1e-7]]):
        (value, slope), (expected, its) = ours(point.astype(np.float32)), dense(point)
        # The trace divides k(x, x) - ‖φ(x)‖², and so its rounding, by nλ.
        rounding = np.finfo(np.float32).eps * (1 + 1 / (n * np.exp(point[1])))
        assert value.dtype == np.float32
        np.testing.assert_allclose(value, expected, atol=10 * rounding)
        np.testing.assert_allclose(slope, its, atol=100 * rounding)
    assert np.isnan(ours(np.log([1.5, 1e-11]).astype(np.float32))[0])


@pytest.mark.parametrize(
    ("layout", "output", "intercept"),
    [
        ("complete", "full", "shared"),
        ("masked", "diagonal", True),
        ("per-task", "full", False),
    ],
)
def test_a_sum_of_kernels(layout, output, intercept):
    case = make(layout).but(lam=LAMS)
    used, data = entries(case), case.data()
    _, _, W, shift, levels = case.system(intercept)
    E, y, noise = np.tile(levels, (24, 1))[used], case.Y.ravel()[used], shift[used] / W[used]
    T = scipy.linalg.null_space(E.T) if E.size else np.eye(len(y))

    def terms(scales, B):
        outputs = OUTPUTS[output](B), ovk.OutputKernel.from_diagonal(np.array([1.0, 0.0, 0.3]))
        return list(zip(scales, outputs, strict=True))

    def ours(scales, B, Z):
        kernel = sum(ovk.Separable(ovk.RBF(s), out) for s, out in terms(scales, B))
        return bound(kernel, data, LAMS, Z, intercept)

    def dense(scales, B, Z):
        Q = lost = 0
        for s, out in terms(scales, B):
            K = rbf(case.X, Z, s)
            K = K @ jnp.linalg.solve(rbf(Z, Z, s), K.T)
            Q += jnp.kron(K, out.matrix)[used][:, used]
            lost += jnp.kron(1 - K.diagonal(), out.matrix.diagonal())[used]
        M, N = T.T @ (Q + np.diag(noise)) @ T, T.shape[1]
        log_det = jnp.linalg.slogdet(M)[1] + np.linalg.slogdet(E.T @ E)[1]
        quadratic = y @ T @ jnp.linalg.solve(M, T.T @ y)
        return (jnp.log(quadratic / N) + (log_det + jnp.sum(lost / noise)) / N) / 2

    point = np.array([1.3, 0.5]), case.B, case.new
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*point) for f in (ours, dense)), 1e-8)
