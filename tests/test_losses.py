"""Huber, quantile and users' own losses, against CVXPY and scikit-learn."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf
from sklearn.linear_model import PoissonRegressor

import ovkjax as ovk
from ovkjax.losses import Custom, Huber, Quantile

POISSON = Custom(lambda y, f: jnp.exp(f) - y * f)
PAIRS = {
    "huber": (Huber(0.1), lambda r: cp.huber(r, 0.1)),
    "quantile": (Quantile(0.8), lambda r: cp.maximum(0.8 * r, -0.2 * r)),
}


def by_cvxpy(case, loss, intercept):
    """The fitted values on the rows."""
    _, G, W, shift, levels = case.system(intercept)
    values, vectors = np.linalg.eigh(G)
    root, v = vectors * np.sqrt(np.maximum(values, 0)), cp.Variable(len(G))
    f = root @ v
    if intercept:
        f += np.tile(levels, (len(case.X), 1)) @ cp.Variable(levels.shape[1])
    problem = cp.Problem(cp.Minimize(W @ loss(case.Y.ravel() - f) + shift[0] * cp.sum_squares(v)))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    return f.value.reshape(case.Y.shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    ("layout", "k", "intercept", "solver"),
    [
        ("complete", rbf, False, None),
        ("masked", rbf, True, ovk.CG()),
        ("per-task", linear, "shared", None),
    ],
)
def test_it_is_cvxpys_minimum(name, layout, k, intercept, solver):
    case, (ours, theirs) = make(layout, n=30).but(k=k), PAIRS[name]
    model = ovk.fit(
        case.kernel(), case.data(), case.lam, loss=ours, intercept=intercept, solver=solver
    )
    assert model.loss == name
    assert_close(model.predict(case.X), by_cvxpy(case, theirs, intercept), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-5, 1e6])
def test_the_units_of_y_do_not_matter(unit, dtype):
    case = make("masked", n=60)
    far = case.but(Y=unit * (case.Y + 5))
    for near, loss, lam in (
        (Huber(0.1), Huber(0.1 * unit), 1e-2),
        (*[Quantile(0.8)] * 2, 1e-2 / unit),
    ):
        expected = ovk.fit(case.kernel(), case.data(), 1e-2, loss=near, intercept=True)
        model = ovk.fit(case.kernel(), far.data(dtype), lam, loss=loss, intercept=True)
        tol = 1e-6 if dtype == np.float64 else 5e-3
        assert_close(model.predict(case.new) / unit - 5, expected.predict(case.new), tol)


@pytest.mark.parametrize("rate", [1, 1000])
def test_it_is_scikit_learns_poisson_regression(rate):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = rng.poisson(rate * np.exp(X @ [0.5, -0.3, 0.1])).astype(float)
    peer = PoissonRegressor(alpha=2 * 0.01, tol=1e-12, solver="newton-cholesky").fit(X, y)
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(1))
    model = ovk.fit(kernel, ovk.dataset(X, y), 0.01, loss=POISSON, intercept=True)
    assert_close(jnp.exp(model.predict(X)), peer.predict(X), 1e-7)


def test_a_gap_is_never_shown_to_a_loss():
    case = make("masked")
    logarithmic = Custom(lambda y, f: (jnp.log(y) - f) ** 2)
    data = case.but(Y=np.exp(case.Y)).data()
    assert_close(
        ovk.fit(case.kernel(), data, case.lam, loss=logarithmic).predict(case.new), case.predict()
    )
    assert np.isfinite(ovk.objectives.holdout(case.kernel(), data, 0.1, cv=2, loss=logarithmic))


@pytest.mark.slow
def test_huber_shrugs_off_wild_targets():
    rng = np.random.default_rng(0)
    X, new = rng.uniform(-3, 3, (400, 1)), rng.uniform(-3, 3, (4000, 1))
    y, truth = (np.sin(2 * x[:, 0]) + 0.2 * rng.normal(size=len(x)) for x in (X, new))
    wild = np.where(np.arange(400) % 20 == 0, y + 30 * rng.normal(size=400), y)
    kernel = ovk.Separable(ovk.RBF(0.7), ovk.OutputKernel.identity(1))

    def error(y, loss):
        path = ovk.sweep(kernel, ovk.dataset(X, y), np.logspace(-7, 1, 9), cv=3, loss=loss)
        return np.mean((path.model.predict(new) - truth) ** 2)

    clean = error(y, "squared")
    assert error(wild, Huber(0.27)) < 1.15 * clean < error(wild, "squared") / 3


def test_quantiles_under_vmap():
    case, taus = make("complete", n=300, m=1, weighted=False), np.array([0.1, 0.5, 0.9])

    def below(tau):
        model = ovk.fit(case.kernel(), case.data(), 1e-2, loss=Quantile(tau), intercept=True)
        return jnp.mean(case.Y < model.predict(case.X)), model.info.converged

    shares, converged = jax.jit(jax.vmap(below))(taus)
    assert converged.all()
    np.testing.assert_allclose(shares, taus, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [Huber, Quantile, lambda _: POISSON])
def test_derivatives_equal_finite_differences(loss):
    case = make("masked", n=15, m=2)
    direction = np.random.default_rng(1).normal(size=case.Y.shape)

    @jax.jit
    def value(p):
        at = case.but(lengthscale=p[0], lam=p[1], Y=np.abs(case.Y) + p[2] * direction)
        model = ovk.fit(at.kernel(), at.data(), at.lam, loss=loss(p[3]), intercept=True)
        return jnp.sum(jnp.sin(model.predict(case.new)))

    p = np.array([1.3, 0.02, 0.0, 0.23])
    expected = [(value(p + 1e-5 * e) - value(p - 1e-5 * e)) / 2e-5 for e in np.eye(4)]
    np.testing.assert_allclose(jax.grad(value)(p), expected, rtol=2e-3, atol=1e-4)


def test_a_loss_that_is_not_convex_is_refused_or_flagged():
    case, cauchy = make("complete"), Custom(lambda y, f: jnp.log1p((y - f) ** 2 / 0.01))
    with pytest.raises(ValueError, match="not convex"):
        ovk.fit(case.kernel(), case.data(), 0.1, loss=cauchy)
    flag = jax.jit(lambda data: ovk.fit(case.kernel(), data, 0.1, loss=cauchy).info.converged)
    assert not flag(case.data())


def test_refusals():
    case = make("complete")
    arguments = case.kernel(), case.data(), 0.1
    for make_loss, message in [
        (lambda: Huber(0), "delta must be positive"),
        (lambda: Quantile(90), "between 0 and 1"),
        (lambda: Custom(lambda y, f: jnp.array([y, f])), "must return a scalar"),
        (lambda: lambda y, f: y - f, r"Wrap a function in ovk\.losses\.Custom"),
    ]:
        with pytest.raises(ValueError, match=message):
            ovk.fit(*arguments, loss=make_loss())
    with pytest.raises(ValueError, match="holdout"):
        ovk.learn_output_kernel(*arguments, loss=Huber())
    with pytest.raises(ValueError, match="only for the squared loss"):
        ovk.tune(*arguments, loss=Huber())
