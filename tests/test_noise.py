"""A matrix λ, against dense float64 algebra."""

import io
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf
from scipy import optimize, stats

import ovkjax as ovk

LAM = 1e-2 * np.array([[1.0, 0.9, -0.2], [0.9, 2.0, 0.3], [-0.2, 0.3, 0.5]])
GAPS = ["complete", "few-missing", "masked"]
INTERCEPTS = [False, True, "shared"]


def noisy(layout, **changes):
    return make(layout).but(**{"lam": LAM} | changes)


def parts(case, intercept, task_weights=None):
    """G and the noise's covariance on the observed entries, the intercepts' columns, and y."""
    (n, m), used = case.Y.shape, np.flatnonzero(case.mask.ravel())
    lam = (case.lam + case.lam.T) / 2
    if task_weights is not None:
        lam = lam / np.sqrt(np.outer(task_weights, task_weights))
    S = jnp.kron(jnp.diag(1 / case.w), case.w.sum() * lam)
    levels = {False: np.zeros((m, 0)), "shared": np.ones((m, 1)), True: np.eye(m)}[intercept]
    return case.between(case.X, jnp), S, used, levels, np.tile(levels, (n, 1))[used]


def dense(case, intercept, task_weights=None):
    """The mean and covariance at new inputs, log p(y) as a function of the amplitude, the best
    amplitude, and the imputed table."""
    G, S, used, levels, E = parts(case, intercept, task_weights)
    (k, m), g, y = (len(case.new), len(levels)), E.shape[1], case.Y.ravel()[used]
    C = (G + S)[used][:, used]
    bordered = jnp.block([[C, E], [E.T, np.zeros((g, g))]])
    x = jnp.linalg.solve(bordered, jnp.concatenate([y, np.zeros(g)]))
    cross = jnp.hstack([case.between(case.new, jnp)[:, used], np.tile(levels, (k, 1))])
    prior = case.but(X=case.new).between(case.new, jnp)
    covariance = prior - cross @ jnp.linalg.solve(bordered, cross.T)
    log_det = jnp.linalg.slogdet(C)[1] + jnp.linalg.slogdet(E.T @ jnp.linalg.solve(C, E))[1]
    quadratic, N = y @ x[: len(y)], len(y) - g
    imputed = (G + S)[:, used] @ x[: len(y)] + np.tile(levels, (len(case.X), 1)) @ x[len(y) :]
    return {
        "mean": (cross @ x).reshape(k, m),
        "covariance": covariance.reshape(k, m, k, m),
        "likelihood": lambda a: -(quadratic / a + log_det + N * jnp.log(2 * np.pi * a)) / 2,
        "evidence": (jnp.log(quadratic / N) + log_det / N) / 2,
        "amplitude": quadratic / N,
        "imputed": imputed.reshape(case.Y.shape),
    }


def undivided(case, intercept, at):
    """Predictions from (WG + I ⊗ nΛ)c = Wy, which is smooth at a weight of zero."""
    G, _, used, levels, E = parts(case, intercept)
    W, g = jnp.repeat(case.w, len(levels))[used, None], E.shape[1]
    S = jnp.kron(np.eye(len(case.X)), case.w.sum() * (case.lam + case.lam.T) / 2)[used][:, used]
    matrix = jnp.block([[W * G[used][:, used] + S, W * E], [E.T, np.zeros((g, g))]])
    x = jnp.linalg.solve(matrix, jnp.concatenate([W[:, 0] * case.Y.ravel()[used], np.zeros(g)]))
    cross = jnp.hstack([case.between(at, jnp)[:, used], np.tile(levels, (len(at), 1))])
    return (cross @ x).reshape(len(at), -1)


def held_out(case, intercept, folds):
    def squares(test):
        w = jnp.where(test, 0, case.w)
        rest = case.but(w=w, lam=case.lam * case.w.sum() / w.sum())
        errors = undivided(rest, intercept, case.X) - case.Y
        return jnp.sum((test * case.w)[:, None] * case.mask * errors**2)

    return jax.vmap(squares)(folds).sum() / jnp.sum(case.w[:, None] * case.mask)


def gradients(function, case):
    return jax.jit(jax.value_and_grad(lambda arrays: function(case.but(**arrays))))(case.arrays())


def data_of(case):
    mask = None if case.mask.all() else case.mask
    return ovk.dataset(case.X, case.Y, mask=mask, weights=case.w)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", INTERCEPTS)
@pytest.mark.parametrize("layout", GAPS)
def test_the_fit_its_posterior_and_its_gaps_equal_dense(layout, intercept):
    case = noisy(layout)
    data, expected = case.data(), dense(case, intercept)
    post = ovk.posterior(case.kernel(), data, LAM, intercept=intercept)
    covariance = expected["amplitude"] * expected["covariance"]
    assert_close(post.model.predict(case.new), expected["mean"])
    assert_close(post.model.lam, LAM)
    assert_close(post.model.impute(data), expected["imputed"])
    assert_close(post.amplitude, expected["amplitude"])
    assert_close(post.covariance(case.new), covariance)
    variance = np.einsum("atat->at", covariance)
    noise = expected["amplitude"] * case.w.sum() * np.diag(LAM)
    assert_close(post.variance(case.new, noise=True), variance + noise[None])
    assert_close(post.variance(case.new, task=1), variance[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, ovk.CG(tol=1e-11), ovk.Direct()], ids=repr)
@pytest.mark.parametrize("k", [rbf, linear])
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_every_solver_and_a_linear_kernel(layout, k, solver):
    case = noisy(layout, k=k)
    post = ovk.posterior(case.kernel(), case.data(), LAM, intercept=True, solver=solver)
    expected = dense(case, True)
    assert_close(post.model.predict(case.new), expected["mean"])
    assert_close(post.covariance(case.new), expected["amplitude"] * expected["covariance"], 1e-6)
    coef = post.model.coef.ravel()
    assert_close(post.model.rkhs_norm**2, coef @ case.between(case.X, np) @ coef)


@pytest.mark.slow
def test_nystrom_on_all_the_rows_is_exact():
    case = noisy("complete", lengthscale=0.6)
    given = case.kernel(), case.data(), LAM
    options, expected = {"solver": ovk.Nystrom(case.X), "intercept": True}, dense(case, True)
    post = ovk.posterior(*given, **options)
    assert_close(post.model.predict(case.new), expected["mean"], 1e-5)
    assert_close(post.covariance(case.new), expected["amplitude"] * expected["covariance"], 1e-5)
    found = ovk.objectives.log_likelihood(*given, 0.7, **options)
    assert_close(found, expected["likelihood"](0.7), 1e-5)


@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_a_tasks_weight_divides_its_variance(layout):
    case, weights = noisy(layout), np.array([0.5, 1, 3])
    data = ovk.dataset(case.X, case.Y, mask=case.mask, weights=case.w, task_weights=weights)
    expected = dense(case, True, np.asarray(data._task_weights))
    model = ovk.fit(case.kernel(), data, LAM, intercept=True)
    assert_close(model.predict(case.new), expected["mean"])
    assert_close(model.impute(data), expected["imputed"])


@pytest.mark.slow
@pytest.mark.parametrize("lam", [LAM, 1e-2 * np.eye(3)], ids=["full", "repeated"])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_gradients_of_the_fit_equal_dense_at_a_zero_weight_too(layout, intercept, lam):
    case = noisy(layout, lam=lam)
    case = case.but(w=np.where(np.arange(24) % 7, case.w, 0))

    def ours(case):
        model = ovk.fit(case.kernel(), data_of(case), case.lam, intercept=intercept)
        return jnp.sum(jnp.sin(model.predict(case.new)))

    expected = gradients(lambda c: jnp.sum(jnp.sin(undivided(c, intercept, c.new))), case)
    assert_close(gradients(ours, case), expected)


FOLDS = np.arange(24)[None] % 3 == np.arange(3)[:, None]
SPLITS = [(np.flatnonzero(~fold), np.flatnonzero(fold)) for fold in FOLDS]
OBJECTIVES = {
    "evidence": (ovk.objectives.evidence, lambda c, i: dense(c, i)["evidence"]),
    "likelihood": (
        partial(ovk.objectives.log_likelihood, amplitude=0.3),
        lambda c, i: dense(c, i)["likelihood"](0.3),
    ),
    "loo": (ovk.objectives.loo, lambda c, i: held_out(c, i, np.eye(24, dtype=bool))),
    "holdout": (partial(ovk.objectives.holdout, cv=SPLITS), lambda c, i: held_out(c, i, FOLDS)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(
    ("layout", "intercept"),
    [
        ("complete", True),
        ("masked", True),
        ("complete", "shared"),
        ("few-missing", False),
    ],
)
def test_objectives_and_their_gradients_equal_dense(layout, intercept, name):
    case, (ours, theirs) = noisy(layout), OBJECTIVES[name]
    found = gradients(lambda c: ours(c.kernel(), data_of(c), c.lam, intercept=intercept), case)
    assert_close(found, gradients(lambda c: theirs(c, intercept), case))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "intercept"), [("complete", True), ("masked", True)])
def test_gradients_of_a_variance_equal_dense(layout, intercept):
    def ours(case):
        post = ovk.posterior(case.kernel(), data_of(case), case.lam, intercept=intercept)
        return jnp.sum(jnp.log(post.variance(case.new)))

    def theirs(case):
        found = dense(case, intercept)
        return jnp.sum(jnp.log(found["amplitude"] * jnp.einsum("atat->at", found["covariance"])))

    assert_close(gradients(ours, noisy(layout)), gradients(theirs, noisy(layout)), 1e-6)


@pytest.mark.parametrize("lam", [0.02, np.diag(LAM), LAM], ids=["scalar", "vector", "matrix"])
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_the_likelihood_is_scipys(layout, lam):
    case = noisy(layout, lam=lam if np.ndim(lam) == 2 else np.diag(lam * np.ones(3)))
    G, S, used, _, _ = parts(case, False)
    normal = stats.multivariate_normal(cov=2.5 * np.asarray(G + S)[used][:, used])
    found = ovk.objectives.log_likelihood(case.kernel(), case.data(), lam, 2.5)
    assert_close(found, normal.logpdf(case.Y.ravel()[used]))


@pytest.mark.slow
def test_the_likelihood_has_second_derivatives_and_takes_zeros():
    case = noisy("masked")

    def ours(x, Y=case.Y):
        kernel, data = case.but(lengthscale=x[0]).kernel(), data_of(case.but(Y=Y))
        return ovk.objectives.log_likelihood(kernel, data, x[1] * LAM, x[2], intercept=True)

    def theirs(x, Y=case.Y):
        return dense(case.but(lengthscale=x[0], lam=x[1] * LAM, Y=Y), True)["likelihood"](x[2])

    x = jnp.array([1.2, 0.8, 0.4])
    assert_close(jax.jit(jax.hessian(ours))(x), jax.jit(jax.hessian(theirs))(x))
    assert_close(ours(x, 0 * case.Y), theirs(x, 0 * case.Y))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_the_estimated_likelihood_and_its_gradient_are_near(layout):
    def value(x, **options):
        case = noisy(layout, lengthscale=x[0])
        lam = LAM * (x[1] + (1 - x[1]) * np.eye(3))
        return ovk.objectives.log_likelihood(case.kernel(), case.data(), lam, x[2], **options)

    x = jnp.array([1.2, 0.8, 0.05])
    estimate = jax.jit(jax.value_and_grad(partial(value, solver=ovk.CG(), probes=2000)))(x)
    exact = jax.jit(jax.value_and_grad(value))(x)
    np.testing.assert_allclose(np.hstack(estimate), np.hstack(exact), rtol=0.01, atol=0.3)


def test_a_complete_table_is_solved_as_a_kronecker_product():
    case = make("complete", n=300, m=12)
    lam = 1e-2 * (np.eye(12) + 0.5)
    model = ovk.fit(case.kernel(), case.data(), lam, intercept=True)
    assert model.info.route == "eigen"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "dtype"), [("complete", float), ("masked", float), ("masked", np.float32)]
)
def test_low_rank_variances_are_tight_and_never_understated(layout, dtype):
    case = make(layout, n=500).but(lam=LAM / 10, lengthscale=2.0)
    data = case.data(dtype)
    post = ovk.posterior(case.kernel(), data, case.lam, intercept=True, solver=ovk.CG())
    exact = np.einsum("atat->at", dense(case, True)["covariance"])
    ratio = np.sqrt(post.variance(case.new) / post.amplitude / exact)
    assert ratio.min() > 1 - 1e-9
    assert ratio.max() < 1 + post.looseness + 1e-9 < 1.05


def test_independent_tasks_with_correlated_noise_are_sampled_jointly():
    case = noisy("masked", B=np.eye(3), lam=1e-2 * (0.1 * np.eye(3) + 0.9))
    post = ovk.posterior(case.kernel(ovk.OutputKernel.identity(3)), case.data(), case.lam)
    drawn = np.asarray(post.sample(case.X[:1], jax.random.key(0), 40_000))[:, 0]
    assert_close(np.cov(drawn.T), post.covariance(case.X[:1])[0, :, 0], 0.03)


def test_variances_between_sampled_outputs():
    case, places = noisy("complete"), np.array([0.0, 1.0, 2.0])
    kernel = ovk.Separable(ovk.RBF(1.3), ovk.OutputKernel.from_kernel(ovk.RBF(1.0), places))
    post = ovk.posterior(kernel, case.data(), LAM, intercept=True)
    assert_close(post.variance(case.new, grid=places), post.variance(case.new), 1e-6)


@pytest.mark.slow
def test_a_grid_a_sum_and_a_start():
    X = ovk.cartesian(np.linspace(0, 3, 9), np.linspace(0, 2, 7))
    case = make("complete", n=63, weighted=False).but(X=np.asarray(X), lam=LAM)
    post = ovk.posterior(case.kernel(), ovk.dataset(X, case.Y), LAM, intercept=True)
    expected = dense(case, True)
    assert_close(post.covariance(case.new), expected["amplitude"] * expected["covariance"])
    halves = 0.5 * case.kernel() + 0.5 * case.kernel()
    options = {"intercept": True, "solver": ovk.CG(tol=1e-9, rank=1), "start": post.model}
    again = ovk.fit(halves, case.data(), LAM, **options)
    assert_close(again.predict(case.new), expected["mean"])
    assert again.info.iterations <= 1


def traits(n=150, hidden=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 40)) / 40**0.5
    genetic, residual = np.array([[1, 0.6], [0.6, 1]]), np.array([[1, -0.6], [-0.6, 1]])
    Y = X @ rng.multivariate_normal([0, 0], genetic, 40)
    Y += rng.multivariate_normal([3, -1], residual, n)
    return X, np.where(rng.random(Y.shape) < hidden, np.nan, Y)


def correlation(matrix):
    return matrix[0, 1] / np.sqrt(matrix[0, 0] * matrix[1, 1])


def most_likely(X, Y):
    """The genetic and residual correlations, and the evidence, by SciPy on dense algebra."""
    case = make("complete", len(X), 2, X.shape[1], weighted=False)
    case = case.but(X=X, Y=np.nan_to_num(Y), mask=np.isfinite(Y), k=linear, lengthscale=1.0)

    def matrices(x):
        roots = jnp.tril(x.reshape(2, 2, 2))
        return {"B": roots[0] @ roots[0].T, "lam": roots[1] @ roots[1].T / len(X)}

    both = jax.jit(jax.value_and_grad(lambda x: dense(case.but(**matrices(x)), True)["evidence"]))
    start = np.tile(np.eye(2).ravel(), 2)
    best = optimize.minimize(both, start, jac=True, method="BFGS", options={"gtol": 1e-7})
    return *map(correlation, matrices(best.x).values()), best.fun


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "dtype", "traced"),
    [
        (0, np.float64, False),
        (0.25, np.float32, False),
        (0, np.float32, True),
    ],
)
def test_tune_recovers_opposite_correlations_as_maximum_likelihood_does(hidden, dtype, traced):
    X, Y = traits(hidden=hidden)
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel(np.eye(2)))
    tune = partial(ovk.tune, kernel, intercept=True)
    data = ovk.dataset(X.astype(dtype), Y.astype(dtype))
    tuned = (jax.jit(tune) if traced else tune)(data, 1e-3 * np.eye(2))
    genetic, residual, evidence = most_likely(X, Y)
    assert genetic > 0 > residual
    assert tuned.converged
    assert abs(correlation(tuned.kernel.output.matrix) - genetic) < 0.02
    assert abs(correlation(tuned.lam) - residual) < 0.01
    assert abs(tuned.objective - evidence) < 1e-4
    assert_close(tuned.model.lam, tuned.lam)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({}, 0.2),
        ({"solver": ovk.CG()}, 0.2),
        ({"solver": ovk.Nystrom(np.linspace(0, 6, 12))}, 0),
        ({"objective": "loo"}, 0),
        ({"fixed": "lam"}, 0),
        ({"penalty": ovk.penalties.TraceInverse()}, 0),
    ],
    ids=lambda value: "".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_tune_with_a_matrix_by_every_criterion(options, hidden):
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(0, 6, 400), 0.09 * np.array([[1, -0.7], [-0.7, 1]])
    F = np.c_[np.sin(2 * X), np.sin(2 * X + 1)]
    Y = F + rng.multivariate_normal([0, 0], noise, 400)
    data = ovk.dataset(X, np.where(rng.random(Y.shape) < hidden, np.nan, Y))
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel(np.eye(2)))
    # A penalty holds λ's size.
    start = noise / 400 if "fixed" in options else np.diag(np.diag(noise)) / 400
    tuned = ovk.tune(kernel, data, start, intercept=True, **options)
    assert tuned.converged
    assert np.mean((tuned.model.predict(X) - F) ** 2) < 0.005
    if "objective" not in options and "penalty" not in options:  # the others estimate it
        assert abs(correlation(tuned.lam) + 0.7) < 0.06
    if "fixed" in options:
        assert_close(tuned.lam, start)


CALLS = [ovk.fit, ovk.posterior, ovk.tune, ovk.objectives.evidence, ovk.objectives.log_likelihood]


@pytest.mark.parametrize("call", [*CALLS, ovk.objectives.loo, ovk.objectives.holdout])
def test_what_a_matrix_cannot_go_with_is_named(call):
    case = noisy("complete")
    kernel, data = case.kernel(), case.data()
    for lam in np.ones((3, 3)), 2 - np.eye(3), -np.eye(3), np.diag([1.0, 0, 1]):
        with pytest.raises(ValueError, match="positive definite"):
            call(kernel, data, lam)
    with pytest.raises(ValueError, match="symmetric"):
        call(kernel, data, np.triu(LAM))
    with pytest.raises(ValueError, match="NaN"):
        call(kernel, data, LAM * np.nan)
    with pytest.raises(ValueError, match=r"a matrix, \(3, 3\)"):
        call(kernel, data, np.eye(2))
    with pytest.raises(ValueError, match="per-task layout"):
        call(kernel, make("per-task").data(), LAM)
    with pytest.raises(ValueError, match="entry weights"):
        call(kernel, ovk.dataset(case.X, case.Y, weights=np.abs(case.Y)), LAM)


def test_other_refusals():
    case = noisy("masked")
    kernel, data = case.kernel(), case.data()
    with pytest.raises(ValueError, match="squared loss, not huber"):
        ovk.fit(kernel, data, LAM, loss=ovk.losses.Huber(1.0))
    with pytest.raises(ValueError, match="Nystrom needs a Y without gaps"):
        ovk.fit(kernel, data, LAM, solver=ovk.Nystrom(5))
    with pytest.raises(ValueError, match="grid of shape"):
        ovk.sweep(kernel, data, LAM[None] ** 2)
    with pytest.raises(ValueError, match="amplitude must be positive"):
        ovk.objectives.log_likelihood(kernel, data, LAM, 0.0)
    model = ovk.fit(kernel, data, LAM)
    with pytest.raises(ValueError, match="other rows"):
        model.impute(case.but(X=case.X + 1).data())
    with pytest.raises(ValueError, match="other gaps"):
        model.impute(case.but(mask=~case.mask).data())
    with pytest.raises(ValueError, match="fitted"):
        ovk.conformal(model, data)


@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_a_batch_of_matrices_flags_the_one_that_is_no_covariance(layout):
    case = noisy(layout)
    models = jax.jit(jax.vmap(partial(ovk.fit, case.kernel(), case.data())))(
        np.stack([LAM, 2 - np.eye(3)])
    )
    found = jax.vmap(lambda model: model.predict(case.new))(models)
    assert models.info.converged.tolist() == [True, False]
    assert_close(found[0], dense(case, False)["mean"])
    assert np.isnan(found[1]).all()


def test_outputs_in_very_different_units_in_float32():
    units = np.array([1e-4, 1, 1e4])
    for layout in "complete", "masked":
        case = noisy(layout)
        scaled = case.but(Y=case.Y * units[None], B=case.B * np.outer(units, units))
        lam = LAM * np.outer(units, units)
        model = ovk.fit(scaled.kernel(), scaled.data(np.float32), lam, intercept=True)
        assert_close(model.predict(case.new) / units[None], dense(case, True)["mean"], 1e-4)


def test_without_a_matrix_or_a_weight_a_gap_takes_f():
    case = noisy("masked")
    case = case.but(w=np.r_[0, case.w[1:]], mask=np.r_[[[True, False, False]], case.mask[1:]])
    data = case.data()
    plain, full = (ovk.fit(case.kernel(), data, lam) for lam in (1e-2, LAM))
    assert_close(plain.impute(data), np.where(case.mask, case.Y, plain.predict(case.X)))
    assert_close(full.impute(data)[0], np.r_[case.Y[0, 0], full.predict(case.X)[0, 1:]])
    assert_close(jax.jit(ovk.Model.impute)(full, data), full.impute(data))
    flat = ovk.dataset([0.0, 1, 2], [1, np.nan, 1])
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(1))
    assert ovk.fit(kernel, flat, np.eye(1)).impute(flat).shape == (3,)


@pytest.mark.parametrize("layout", ["complete", "masked"])
def test_it_is_saved_and_pickled(layout):
    case, file = noisy(layout), io.BytesIO()
    post = ovk.posterior(case.kernel(), case.data(), LAM, intercept=True)
    ovk.save(file, post)
    file.seek(0)
    for copy in ovk.load(file), pickle.loads(pickle.dumps(post)):
        assert_close(copy.variance(case.new), post.variance(case.new), 1e-12)
        assert_close(copy.model.impute(case.data()), post.model.impute(case.data()), 1e-12)
