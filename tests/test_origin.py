"""Inputs far from zero lose nothing to float32, where the kernel ignores their origin."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, rbf

import ovkjax as ovk

SECONDS = np.arange(120.0)
NEW = np.array([3.5, 60.25, 118.0])
Y = np.c_[np.sin(SECONDS / 9), np.cos(SECONDS / 9)] + np.random.default_rng(0).normal(
    0, 0.1, (120, 2)
)
TWO = ovk.OutputKernel.identity(2)
KERNEL = ovk.Separable(ovk.RBF(10.0), TWO)


@pytest.fixture(autouse=True)
def _in_float32():
    with jax.enable_x64(False):
        yield


def dates(seconds):
    return np.datetime64("2024-05-01T12:00:00") + (1000 * seconds).astype("timedelta64[ms]")


def test_a_fit_to_dates_is_the_dense_one_and_stays_so():
    data = ovk.dataset(dates(SECONDS), Y)
    model = ovk.fit(KERNEL, data, 1e-3)
    K = rbf(SECONDS[:, None], SECONDS[:, None], 10.0)
    want = rbf(NEW[:, None], SECONDS[:, None], 10.0) @ np.linalg.solve(K + 0.12 * np.eye(120), Y)
    assert np.array_equal(model.X, data.X)
    assert abs(model.X.mean() - 1.7145648e9) < 1e4

    ovk.save(stream := io.BytesIO(), model)
    jitted = jax.jit(ovk.fit)(KERNEL, data, 1e-3)
    for copy in (
        model,
        jitted,
        ovk.load(io.BytesIO(stream.getvalue())),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(copy.predict(dates(NEW)), want, 1e-4)
    assert_close(jax.jit(lambda model: model.predict(dates(NEW)))(model), want, 1e-4)
    assert_close(KERNEL.input(dates(SECONDS)), K, 1e-6)


def own_objective(at):
    return lambda kernel, data, lam: jnp.log(
        jnp.mean((ovk.fit(kernel, data, lam).predict(at(NEW)) - 1) ** 2)
    )


def band(at):
    model = ovk.fit(KERNEL, ovk.dataset(at(SECONDS[::2]), Y[::2]), 1e-3)
    return ovk.conformal(model, ovk.dataset(at(SECONDS[1::2]), Y[1::2])).interval(at(NEW))


def batch(at):
    sets = [ovk.dataset(at(SECONDS[:50]), Y[:50]), ovk.dataset(SECONDS, Y)]
    return jax.vmap(lambda data: ovk.fit(KERNEL, data, 1e-3).rkhs_norm)(ovk.stack(sets))


def posterior(data, at, **options):
    post = ovk.posterior(KERNEL, data, 1e-3, intercept="shared", **options)
    return post.variance(at(NEW)), post.covariance(at(NEW)), post.sample(at(NEW), jax.random.key(0))


CALLS = {
    "sweep": lambda data, at: ovk.sweep(KERNEL, data, [1e-5, 1e-3, 1], cv="loo").model.predict(
        at(NEW)
    ),
    "tune": lambda data, at: ovk.tune(KERNEL, data).model.predict(at(NEW)),
    "own objective": lambda data, at: (
        ovk.tune(KERNEL, data, 1e-3, objective=own_objective(at), fixed="input", tol=0.9).objective
    ),
    "learn": lambda data, at: ovk.learn_output_kernel(KERNEL, data, 1e-3).model.predict(at(NEW)),
    "posterior": posterior,
    "centers": lambda data, at: posterior(data, at, solver=ovk.Nystrom(at(SECONDS[3::12]))),
    "evidence": lambda data, at: jax.grad(lambda lam: ovk.objectives.evidence(KERNEL, data, lam))(
        1e-3
    ),
    "gram": lambda data, at: ovk.gram(KERNEL, data).matvec(Y),
    "dimension": lambda data, at: ovk.bounds.effective_dimension(KERNEL, data, 1e-3),
    "band": lambda data, at: band(at),
    "stack": lambda data, at: batch(at),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_every_call_gives_what_it_does_near_zero(call):
    far, near = (CALLS[call](ovk.dataset(at(SECONDS), Y), at) for at in (dates, np.asarray))
    assert_close(far, near, 1e-3)


def test_only_the_columns_that_the_kernel_lets_move_are_centred():
    X, new = np.c_[SECONDS, 50 + np.sin(SECONDS)], np.c_[NEW, [49, 50, 51]]
    season = ovk.Periodic(1.0, period=17.0) * ovk.Matern(40.0)
    kernel = ovk.Separable(ovk.Columns(season, 0) + ovk.Columns(ovk.Linear(50.0), 1), TWO)
    shift = np.array([[1.7e9, 0]])
    far, near = (ovk.fit(kernel, ovk.dataset(X + s, Y), 1e-3).predict(new + s) for s in (shift, 0))
    with jax.enable_x64(True):
        exact = np.asarray(ovk.fit(kernel, ovk.dataset(X, Y), 1e-3).predict(new))
    assert_close((far, near), (exact, exact), 1e-3)


def test_steps_that_are_too_fine_for_their_span_warn():
    years_apart = dates(SECONDS + 2e8 * (SECONDS > 80))
    with pytest.warns(UserWarning, match="merged.*in steps"):
        ovk.fit(KERNEL, ovk.dataset(years_apart, Y), 1e-3)


def test_a_curve_along_dates():
    def results(at):
        output = ovk.OutputKernel.from_kernel(ovk.RBF(10.0), at(SECONDS[::10]))
        data = ovk.dataset([0.0, 1, 2], np.outer([1, 2, 4], Y[::10, 0]))
        post = ovk.posterior(ovk.Separable(ovk.RBF(1.0), output), data, 1e-2, intercept=True)
        return post.model.predict([0.5], grid=at(NEW)), post.variance([0.5], grid=at(NEW))

    assert_close(results(dates), results(np.asarray), 1e-4)


def test_a_kernel_that_needs_the_origin_warns():
    own = ovk.Separable(ovk.Custom(lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2))), TWO)
    with pytest.warns(UserWarning, match="merged"):
        ovk.fit(own, ovk.dataset(dates(SECONDS), Y), 1e-3)
