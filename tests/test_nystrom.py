"""Nyström's estimator is the exact fit with the kernel K(·, Z)K(Z, Z)⁻¹K(Z, ·)."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import SumCase, assert_close, make, rbf
from scipy.special import entr
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

import ovkjax as ovk
from ovkjax._gram.nystrom import Streamed
from ovkjax._ridge.arguments import read_settings


def on_centers(Z):
    def k(X, Y, s):
        return rbf(X, Z, s) @ jnp.linalg.solve(rbf(Z, Z, s), rbf(Z, Y, s))

    return k


@pytest.mark.slow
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


@pytest.mark.slow
def test_it_is_scikit_learns_nystroem_with_ridge():
    case = make("complete", n=200, weighted=False).but(lam=1e-4)
    kernel = case.kernel(ovk.OutputKernel.identity(3))
    # Two of the twelve centers are too close for float32, which says so.
    for dtype, p, tol in ((np.float64, 12, 1e-7), (np.float32, 8, 5e-3)):
        model = ovk.fit(kernel, case.data(dtype), case.lam, solver=ovk.Nystrom(p), intercept=True)
        features = Nystroem(gamma=0.5 / 1.3**2, n_components=p).fit(np.asarray(model.X, float))
        peer = Ridge(200 * case.lam).fit(features.transform(case.X), case.Y)
        assert_close(model.predict(case.new), peer.predict(features.transform(case.new)), tol)
        assert_close(model.rkhs_norm, np.linalg.norm(peer.coef_), 10 * tol)


@pytest.mark.slow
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


def summed(layout, outputs, n=70):
    """Two terms on six centers: the case, whose dense kernel is Nyström's, and the solver."""
    case = make(layout, n=n)
    Bs = {
        "coupled": (case.B, np.ones((3, 3))),
        "diagonal": (np.array([1.0, 0.1, 2.0]), np.array([0.0, 3.0, 0.5])),
    }[outputs]
    Z = case.X[:6]
    inputs = (
        (ovk.RBF, on_centers(Z)),
        (lambda s: ovk.RBF(s / 2), lambda A, C, s: on_centers(Z)(A, C, s / 2)),
    )
    return SumCase(**vars(case), inputs=inputs, Bs=Bs), ovk.Nystrom(Z, tol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "outputs", "intercept"),
    [
        pytest.param("masked", "coupled", True, marks=pytest.mark.slow),
        ("per-task", "diagonal", "shared"),
    ],
)
def test_a_sum_has_each_terms_features_side_by_side(layout, outputs, intercept, device):
    device(tile=10)
    case, solver = summed(layout, outputs)
    case = case.but(lam=np.array([1e-2, 1e-3, 0.1]))

    def ours(arrays):
        c = case.but(**arrays)
        model = ovk.fit(c.kernel(), c.data(), c.lam, solver=solver, intercept=intercept)
        return jnp.sum(jnp.sin(model.predict(c.new))), model.info.iterations

    def dense(arrays):
        return jnp.sum(jnp.sin(case.but(**arrays).predict(intercept)))

    arrays = {name: getattr(case, name) for name in ("Y", "w", "Bs", "lengthscale", "lam")}
    (value, steps), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(arrays)
    assert_close((value, gradient), jax.jit(jax.value_and_grad(dense))(arrays))
    assert steps <= 4  # so few rows are all in the preconditioner's sample


@pytest.mark.slow
@pytest.mark.parametrize("room", ["for all the factors", "for none"])
def test_a_sum_too_large_to_factor_whole(room, device, monkeypatch):
    monkeypatch.setattr("ovkjax._solvers.limits.MOST_JOINT", 0)
    device(budget=2**20 if room == "for all the factors" else 2**10)
    case, solver = summed("complete", "coupled", n=200)
    case = case.but(Bs=(case.B, np.eye(3) + 1), lam=1e-4)
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver)
    assert_close(model.predict(case.new), case.predict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
def test_the_model_of_a_sum():
    case, solver = summed("complete", "coupled")
    train, test, lams = np.arange(50), np.arange(50, 70), np.array([1e-3, 0.1])
    path = ovk.sweep(case.kernel(), case.data(), lams, cv=[(train, test)], solver=solver)
    splits = [(case.rows(train), case.rows(test))]
    scores = np.sum([case.but(lam=x).held_out(splits) for x in lams], 2)
    assert_close(path.errors, scores[:, 0] / scores[:, 1])

    model, case = path.model, case.but(lam=float(path.lam))
    C = case.solve()[0]
    assert model.coef.shape == (2, 6, 3)
    assert_close(model.rkhs_norm**2, C.ravel() @ case.system()[1] @ C.ravel())
    for term, (_, k), B in zip(model.terms, case.inputs, case.Bs, strict=True):
        assert_close(term.predict(case.new), k(case.new, case.X, case.lengthscale) @ C @ B)
    ovk.save(stream := io.BytesIO(), model)
    stream.seek(0)
    assert_close(ovk.load(stream).predict(case.new), case.predict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "layout", "terms", "intercept"),
    [
        ("hinge", "masked", 2, True),
        pytest.param("logistic", "per-task", 1, False, marks=pytest.mark.slow),
    ],
)
def test_other_losses_reach_the_optimum_of_the_dense_problem(loss, layout, terms, intercept):
    case, solver = summed(layout, "coupled", n=150)
    case = case.but(
        Y=np.sign(case.Y - 0.5), lam=1e-3, inputs=case.inputs[:terms], Bs=case.Bs[:terms]
    )
    options = {"loss": loss, "intercept": intercept}
    model = ovk.fit(case.kernel(), case.data(), case.lam, solver=solver, **options)
    # The exact fit with the dense matrix of Nyström's kernel, and its duality gap.
    tables = (ovk.Precomputed(k(case.X, case.X, case.lengthscale)) for _, k in case.inputs)
    kernel = sum(map(ovk.Separable, tables, map(ovk.OutputKernel, case.Bs)))
    exact = ovk.fit(kernel, case.but(X=np.arange(150.0)).data(), case.lam, **options)
    y, W, shift = case.Y, case.w[:, None] * case.mask, case.w.sum() * case.lam
    C = np.asarray(exact.coef).reshape(150, -1) * case.mask
    alpha = np.clip(2 * shift * C * y / np.where(W > 0, W, 1), 0, 1)
    t = y * np.asarray(model.predict(case.X))
    losses, duals = {
        "hinge": (np.maximum(1 - t, 0), alpha),
        "logistic": (np.logaddexp(0, -t), entr(alpha) + entr(1 - alpha)),
    }[loss]
    upper = np.sum(W * losses) + shift * model.rkhs_norm**2
    assert_close(upper, np.sum(W * duals) - shift * C.ravel() @ case.system()[1] @ C.ravel())
    assert_close(model.predict(case.X), exact.predict(np.arange(150)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_gradients_of_other_losses(loss):
    case, solver = summed("masked", "coupled")
    case = case.but(Y=np.sign(case.Y - 0.5))

    def held_out(x):
        c = case.but(lengthscale=1.3 + x, lam=1e-3 * jnp.exp(x), Bs=(case.B + x, case.Bs[1]))
        options = {"solver": solver, "loss": loss, "intercept": True}
        return ovk.objectives.holdout(c.kernel(), case.data(), c.lam, 2, **options)

    both = jax.jit(jax.value_and_grad(held_out))
    assert_close(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, 1e-4)


@pytest.mark.slow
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
    matrix = ovk.CustomMatrix(lambda x, z: jnp.eye(3))
    for call, message in [
        (lambda: ovk.Nystrom(0), "centers"),
        (lambda: ovk.fit(kernel, data, 1, solver=ovk.Nystrom(np.ones((2, 5)))), "5 columns"),
        (lambda: ovk.fit(kernel + matrix, data, 1, solver=solver), "Separable kernels and"),
        (lambda: ovk.learn_output_kernel(kernel, data, 1, solver=solver), "duality gap"),
        (lambda: ovk.sweep(kernel, data, [1], cv="loo", solver=solver), "exact factorisation"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_float32_with_close_centers_is_accurate_and_says_so():
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(400, 2)), rng.normal(size=(50, 2))
    y = np.sin(2 * X[:, :1]) + 0.1 * rng.normal(size=(400, 1))
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))
    single, double = (
        ovk.fit(kernel, ovk.dataset(X.astype(t), y.astype(t)), 1e-4, solver=ovk.Nystrom(X[:200]))
        for t in (np.float32, np.float64)
    )
    assert single.info.converged
    expected = double.predict(new)
    assert np.linalg.norm(single.predict(new) - expected) < 1e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_the_centred_product_is_symmetric_however_the_mean_is_rounded(layout):
    """Otherwise conjugate gradients run to `max_iter` on many rows in float32."""
    case, rng = make(layout), np.random.default_rng(0)
    kernel, data = case.kernel(), case.data()
    settings = read_settings(kernel, data, ovk.Nystrom(7), True, "squared", None)
    moments = (
        settings.gram(kernel, data).features().moments(data._weights, True, settings.key, False)
    )
    u, v, error = rng.normal(size=(3, 7, 3))
    product = jax.jit(moments._replace(mean=moments.mean + 1e-3 * error).covariance_times)
    assert_close(np.sum(u * product(v)), np.sum(v * product(u)), 1e-10)


@pytest.mark.slow
def test_a_loose_fit_is_not_corrected_beyond_its_tolerance(monkeypatch):
    passes, one_pass = [], Streamed.one_pass

    def counted(*arguments):
        jax.debug.callback(lambda: passes.append(1))
        return one_pass(*arguments)

    monkeypatch.setattr(Streamed, "one_pass", counted)
    X = np.random.default_rng(0).normal(size=(3001, 3))
    kernel = ovk.Separable(ovk.RBF(0.7), ovk.OutputKernel.identity(3))
    data, exact = ovk.dataset(X, np.sin(2 * X)), ovk.Nystrom(X[:90])
    loose = ovk.fit(kernel, data, 1e-3, solver=ovk.Nystrom(X[:90], tol=1e-2))
    assert loose.info.converged
    assert loose.info.iterations < len(passes) <= loose.info.iterations + 3
    assert_close(loose.predict(X), ovk.fit(kernel, data, 1e-3, solver=exact).predict(X), 3e-2)
