"""Kernels that are not separable, against autodiff Hessians and dense solves."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Case, assert_close, make

import ovkjax as ovk

slow = pytest.mark.slow


def radius(delta, lengthscale):
    return jnp.sqrt(jnp.sum((delta / lengthscale) ** 2))


def rbf(delta, lengthscale):
    return jnp.exp(-jnp.sum((delta / lengthscale) ** 2) / 2)


def matern32(delta, lengthscale):
    s = 3**0.5 * radius(delta, lengthscale)
    return (1 + s) * jnp.exp(-s)


def matern52(delta, lengthscale):
    s = 5**0.5 * radius(delta, lengthscale)
    return (1 + s + s**2 / 3) * jnp.exp(-s)


def quadratic(delta, lengthscale):
    return (1 + jnp.sum((delta / lengthscale) ** 2) / 1.4) ** -0.7


def periodic(delta, lengthscale):
    return jnp.exp(-2 * jnp.sum((jnp.sin(jnp.pi * delta / 2.5) / lengthscale) ** 2))


SCALARS = {
    "rbf": (ovk.RBF, rbf),
    "matern32": (lambda ell: ovk.Matern(ell, 1.5), matern32),
    "matern52": (lambda ell: ovk.Matern(ell, 2.5), matern52),
    "quadratic": (lambda ell: ovk.RationalQuadratic(ell, 0.7), quadratic),
    "periodic": (lambda ell: ovk.Periodic(ell, 2.5), periodic),
    "composite": (
        lambda ell: 2.0 * (ovk.Matern(ell, 2.5) + ovk.RBF(0.8)) * ovk.Periodic(ell, 2.5),
        lambda x, ell: 2 * (matern52(x, ell) + rbf(x, 0.8)) * periodic(x, ell),
    ),
}


def curl_free(k):
    return lambda x, z, ell: -jax.hessian(k)(x - z, ell)


def div_free(k):
    def block(x, z, ell):
        H = jax.hessian(k)(x - z, ell)
        return H - jnp.trace(H) * jnp.eye(len(x))

    return block


def helmholtz(x, z, ell):
    return 2 * curl_free(rbf)(x, z, ell) + div_free(quadratic)(x, z, ell)


def skew(ell, x, z):
    """A kernel whose blocks are not symmetric, so that a transposed one would show."""
    shifts = jnp.array([0.0, 0.7])
    gaps = (x - z)[None, None] + (shifts[:, None] - shifts[None])[..., None]
    return jnp.exp(-jnp.sum(gaps**2, 2) / (2 * ell**2))


KERNELS = {
    "helmholtz": (
        lambda ell: 2.0 * ovk.CurlFree(ovk.RBF(ell)) + ovk.DivFree(ovk.RationalQuadratic(ell, 0.7)),
        helmholtz,
    ),
    "custom": (
        lambda ell: 0.5 * ovk.CustomMatrix(skew, ell),
        lambda x, z, ell: skew(ell, x, z) / 2,
    ),
}


@jax.jit(static_argnums=0)
def dense(block, X, Z, ell):
    values = jax.vmap(jax.vmap(block, (None, 0, None)), (0, None, None))(X, Z, ell)
    return values.transpose(0, 2, 1, 3).reshape(len(X) * values.shape[2], -1)


@dataclass(frozen=True)
class BlockCase(Case):
    name: str = "helmholtz"

    def kernel(self):
        return KERNELS[self.name][0](self.lengthscale)

    def between(self, X, xp=None):
        return dense(KERNELS[self.name][1], X, self.X, self.lengthscale)

    def system(self, intercept=False):
        xp, _, *rest = super().system(intercept)
        return xp, xp.asarray(self.between(self.X)), *rest

    def predict(self, intercept=False, at=None):
        C, level = self.solve(intercept)
        values = self.between(self.new if at is None else at) @ C.ravel()
        return values.reshape(-1, len(level)) + level[None]


def problem(layout, name="helmholtz", d=2, **options):
    return BlockCase(**vars(make(layout, m=d, d=d, **options)), name=name)


@pytest.mark.parametrize(
    ("name", "d"),
    [(name, 2) for name in SCALARS if name != "composite"]
    + [pytest.param("composite", d, marks=slow) for d in (3, 5)],
)
def test_blocks_and_their_gradients_are_those_of_the_hessian(name, d):
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(2, d)), rng.uniform(0.8, 2, d)
    scalar, k = SCALARS[name]

    def ours(X, ell):
        data, fields = ovk.dataset(X, np.zeros((2, d))), (ovk.CurlFree, ovk.DivFree)
        return [ovk.gram(f(scalar(ell)), data, memory=0).dense()[:d, d:] for f in fields]

    def theirs(X, ell):
        return [field(k)(*X, ell) for field in (curl_free, div_free)]

    def with_derivative(f):
        return jax.jit(lambda *at: jax.jvp(f, at, arguments))(*arguments)

    assert_close(with_derivative(ours), with_derivative(theirs), 1e-11)


@pytest.mark.parametrize(("nu", "curvature"), [(1.5, 3), (2.5, 5 / 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matern_at_and_near_zero_distance(nu, curvature, dtype):
    @jax.jit
    def block(X, ell):
        data = ovk.dataset(X, jnp.zeros_like(X))
        return ovk.gram(ovk.CurlFree(ovk.Matern(ell, nu)), data).dense()[:2, 2:]

    gradients = jax.jit(jax.grad(lambda *at: block(*at)[0, 0], (0, 1)))
    for gap in [0, 1e-30, 1e-18, 1e-14, 1e-9]:
        X, ell = np.array([[gap, 0], [0, 0]], dtype), dtype(2)
        assert_close(block(X, ell), curvature / 4 * np.eye(2), 1e-6)
        in_X, in_ell = gradients(X, ell)
        assert np.isfinite(in_X).all()
        assert_close(in_ell, -curvature / 4, 1e-6)
    if nu == 2.5:  # K₀₀ = 5/(3ℓ²) - 25δ²/(2ℓ⁴) + O(δ³)
        X = np.array([[1e-6, 0], [0, 0]], dtype)
        assert_close(gradients(X, ell)[0][0, 0], -25e-6 / 16, 1e-5)


@pytest.mark.parametrize("d", [2, 5])
def test_div_free_keeps_small_entries_beside_a_short_lengthscale(d):
    ell, X = np.r_[1e-4, np.ones(d - 1)], np.zeros((1, d), np.float32)
    G = ovk.gram(ovk.DivFree(ovk.RBF(ell)), ovk.dataset(X, X)).dense()
    assert G.dtype == np.float32
    assert_close(G[0, 0], d - 1.0, 1e-6)


@pytest.fixture
def small_tiles(device):
    device(tile=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "name", "solver", "intercept"),
    [
        ("complete", "helmholtz", None, True),
        ("masked", "custom", ovk.CG(memory=0, rank=8), False),
        ("per-task", "custom", ovk.Direct(), "shared"),
        pytest.param("per-task", "helmholtz", ovk.CG(memory=0, rank=8), True, marks=slow),
        pytest.param("masked", "helmholtz", ovk.CG(rank=8), True, marks=slow),
    ],
)
def test_fit_is_the_dense_solve(layout, name, solver, intercept, small_tiles):
    case = problem(layout, name)
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver, intercept=intercept)
    assert_close(model.predict(case.new), case.predict(intercept))


@pytest.mark.parametrize(
    ("layout", "name", "d"),
    [("complete", "custom", 2), ("complete", "helmholtz", 5), ("per-task", "helmholtz", 5)],
)
def test_every_route_through_the_operator_agrees(layout, name, d, small_tiles):
    case = problem(layout, name, d, n=23)
    data, index = case.data(), np.flatnonzero(case.mask)
    G = np.asarray(case.between(case.X))[np.ix_(index, index)]
    few, many = np.array([7, 0, 3]), np.arange(len(G))[::-1]

    @jax.jit
    def routes(kernel, data):
        gram = ovk.gram(kernel, data, memory=0)._gram
        parts = [gram.submatrix(i, j) for i, j in [(None, few), (few, many), (many, many)]]
        return gram.matvec(data.Y).ravel(), gram.diagonal().ravel(), *parts

    expected = G @ np.ravel(data.Y), G.diagonal(), G[:, few], G[few][:, many], G[many][:, many]
    assert_close(routes(case.kernel(), data), expected, 1e-12)


@pytest.mark.parametrize(
    ("layout", "name", "solver"),
    [
        ("masked", "custom", None),
        pytest.param("masked", "helmholtz", None, marks=slow),
        pytest.param("complete", "helmholtz", ovk.CG(memory=0, rank=8, tol=1e-11), marks=slow),
    ],
)
def test_gradients_are_the_dense_ones(layout, name, solver, small_tiles):
    case = problem(layout, name)
    case.X[1], case.new[0] = case.X[0], case.X[2]

    def ours(arrays):
        at = case.but(**arrays)
        model = ovk.fit(at.kernel(), at.data(), at.lam, solver=solver, intercept=True)
        return jnp.sum(jnp.sin(model.predict(case.new)))

    def theirs(arrays):
        return jnp.sum(jnp.sin(case.but(**arrays).predict(True)))

    assert_close(*(jax.jit(jax.grad(f))(case.arrays()) for f in (ours, theirs)))


@pytest.mark.parametrize("d", [2, pytest.param(3, marks=slow), pytest.param(5, marks=slow)])
def test_terms_have_no_curl_or_no_divergence_and_sum_to_the_model(d):
    case = problem("complete", d=d)
    kernel = ovk.CurlFree(ovk.Matern(np.arange(1.0, d + 1), 2.5)) + ovk.DivFree(ovk.Matern(1.3))
    model = ovk.fit(kernel, case.data(), 1e-3, intercept=True)
    at = np.vstack([case.new, case.X[:2]])

    def derivative(f):
        return np.asarray(jax.jit(jax.vmap(jax.jacfwd(lambda x: f(x[None])[0])))(at))

    first, second = model.terms
    J = derivative(first.predict)
    assert_close(J, J.transpose(0, 2, 1), 1e-13)
    J = derivative(second.predict)
    assert abs(np.trace(J, axis1=1, axis2=2)).max() < 1e-13 * abs(J).max()
    assert_close(first.predict(at) + second.predict(at) + model.intercept[None], model.predict(at))
    assert_close(derivative(first.potential), first.predict(at), 1e-12)
    with pytest.raises(ValueError, match=r"DivFree term.*model\.terms"):
        model.potential(at)


def test_the_potential_includes_the_intercept():
    case = problem("per-task")
    model = ovk.fit(ovk.CurlFree(ovk.RBF(1.0)), case.data(), 1e-3, intercept=True)
    slope = jax.grad(lambda X: model.potential(X).sum())(case.new)
    assert_close(slope, model.predict(case.new), 1e-12)
    assert model.potential(np.zeros((0, 2))).shape == (0,)


@slow
def test_terms_of_a_sum_of_separable_kernels():
    case = make("complete")
    linear = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(3))
    model = ovk.fit(np.float64(3) * (case.kernel() + linear), case.data(), case.lam)
    C = np.asarray(model.coef)
    expected = 3 * case.k(case.new, case.X, 1.3) @ C @ case.B, 3 * case.new @ case.X.T @ C
    assert_close([term.predict(case.new) for term in model.terms], expected)
    assert_close(sum(term.rkhs_norm**2 for term in model.terms), model.rkhs_norm**2)


@slow
@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
@pytest.mark.parametrize("cv", ["loo", "split"])
def test_sweep_equals_refits(cv):
    case, lams = problem("masked"), np.array([1e-7, 1e-2, 1e2])
    halves = np.arange(16), np.arange(16, 24)
    splits, solver = ("loo", None) if cv == "loo" else ([halves], ovk.CG(rank=8, tol=1e-9))
    path = ovk.sweep(case.kernel(), case.data(), lams, cv=splits, solver=solver, refit=False)
    for lam, error in zip(lams, path.errors, strict=True):
        at = case.but(lam=lam)
        squares, weights = at.loo() if cv == "loo" else at.held_out([map(case.rows, halves)])
        assert_close(error, squares.sum() / weights.sum(), 1e-6)


@slow
def test_tune_learns_the_helmholtz_weight():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (60, 2))
    x, y = X.T
    Y = np.c_[np.cos(x) * np.sin(y), np.sin(x) * np.cos(y)] + 0.03 * rng.normal(size=X.shape)
    Y[::7, 0] = np.nan
    kernel = ovk.CurlFree(ovk.RBF(1.5)) + 1.0 * ovk.DivFree(ovk.RBF(1.5))
    tuned = ovk.tune(kernel, ovk.dataset(X, Y), 1e-3, fixed="lengthscale", progress=False)
    assert tuned.converged
    assert tuned.kernel.terms[1].input.scale < 1e-2


@slow
def test_a_product_costs_the_first_power_of_the_dimension():
    def flops(d):
        data = ovk.dataset(np.zeros((16, d)), np.zeros((16, d)))
        kernel = ovk.CurlFree(ovk.RBF(1.0) * ovk.Matern(1.0)) + ovk.DivFree(ovk.RBF(1.0))
        product = jax.jit(lambda data: ovk.gram(kernel, data, memory=0).matvec(data.Y))
        return product.lower(data).cost_analysis()["flops"]

    assert flops(64) < 4.5 * flops(16)


@pytest.mark.parametrize(
    ("make_kernel", "message"),
    [
        (lambda: ovk.CurlFree(ovk.Matern(1.0, 0.5)), "twice differentiable"),
        (lambda: ovk.DivFree(ovk.RBF() + 2.0 * ovk.Matern(1.0, 0.5)), "twice differentiable"),
        (lambda: ovk.CurlFree(ovk.RBF() * ovk.Linear()), "Linear is not known to be stationary"),
        (lambda: ovk.CurlFree(ovk.Features(ovk.RBF(), jnp.add, 1.0)), "stationary"),
        (lambda: ovk.CurlFree(jnp.dot), "scalar kernel"),
        (lambda: ovk.CurlFree(ovk.RBF(np.ones(3))), "lengthscale has shape"),
        (lambda: -1.0 * ovk.CurlFree(ovk.RBF()), "positive"),
        (lambda: ovk.CurlFree(ovk.RBF()) * ovk.RBF(), "only by a positive number"),
        (lambda: ovk.CustomMatrix(jnp.dot), r"\(m, m\) matrix.*ovk.Custom"),
        (lambda: ovk.CustomMatrix(lambda x, z: jnp.eye(3)), "3 tasks"),
    ],
)
def test_bad_kernels_are_refused(make_kernel, message):
    with pytest.raises(ValueError, match=message):
        ovk.fit(make_kernel(), problem("complete").data(), 1e-2)


def test_what_cannot_apply_is_refused():
    kernel, data = ovk.CurlFree(ovk.RBF()), problem("complete").data()
    with pytest.raises(ValueError, match="no single A"):
        ovk.learn_output_kernel(kernel, data, 1e-2)
    with pytest.raises(ValueError, match="independent tasks"):
        ovk.sweep(kernel, data, [1e-2, 1e-1], per_task=True)
    with pytest.raises(ValueError, match="at least two inputs"):
        ovk.fit(ovk.DivFree(ovk.RBF()), ovk.dataset([0.0], [1.0]), 1e-2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, z: skew(1.0, x, z), None),
        (lambda x, z: jnp.outer(x, z), None),
        (lambda x, z: rbf(x - z, 1.0) * jnp.array([[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda x, z: rbf(x - z, 1.0) * jnp.diag(jnp.array([1e9, -1e-9])), "semidefinite"),
        (lambda x, z: (1 + radius(x - z, 1.0)) * jnp.eye(2), "semidefinite"),
        (lambda x, z: curl_free(matern52)(x, z, 1.0), r"not finite at x = X\[0\], z = X\[0\]"),
    ],
)
def test_check_kernel(function, message):
    kernel, X = ovk.CustomMatrix(function), problem("complete").X
    if message is None:
        ovk.check_kernel(kernel, X)
        ovk.check_kernel(kernel, X.astype(np.float32))
        return
    with pytest.raises(ValueError, match=message):
        ovk.check_kernel(kernel, X)


@pytest.mark.parametrize(
    ("layout", "name"), [("complete", "helmholtz"), pytest.param("masked", "custom", marks=slow)]
)
def test_bounds(layout, name):
    case = problem(layout, name, weighted=False)
    _, G, W, shift, _ = case.system()
    dimension = np.trace(np.linalg.solve(W[:, None] * G + np.diag(shift), W[:, None] * G))
    assert_close(ovk.bounds.effective_dimension(case.kernel(), case.data(), case.lam), dimension)
    if layout == "complete":
        stated = {"source_norm": 1, "squared_noise_bound": 1}
        risk = ovk.bounds.excess_risk(case.kernel(), case.data(), case.lam, **stated)
        assert_close((risk.kappa, risk.effective_dimension), (np.linalg.norm(G[:2, :2]), dimension))
        assert "kappa" not in risk._sampled
    else:
        estimate = ovk.bounds.estimate_effective_dimension(case.kernel(), case.data(), case.lam)
        assert abs(estimate.value - dimension) < 4 * estimate.standard_error


@slow
def test_a_mesh_changes_nothing():
    case = problem("per-task")
    solver = ovk.CG(rank=8, mesh=jax.sharding.Mesh(np.array(jax.devices()), ("rows",)))
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver)
    assert_close(model.predict(case.new), case.predict())
