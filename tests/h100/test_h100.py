"""The main jobs, compiled for one H100 and for eight. `make h100` runs these."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from card import H100, compiled

import ovkjax as ovk

MILLION, MB = 10**6, 10**6
TILE = 4 * H100.tile**2
LAMS = np.logspace(-7, -1, 32)


def kernel(m, k=None):
    return ovk.Separable(k or ovk.RBF(1.0), ovk.OutputKernel.identity(m))


def product(k=None):
    return lambda X, V: ovk.gram(kernel(V.shape[1], k), ovk.dataset(X, V), memory=0).matvec(V)


def fit(X, Y, solver=None, k=None):
    return ovk.fit(kernel(Y.shape[1], k), ovk.dataset(X, Y), 1e-5, solver=solver)


def assert_stays_on_the_card(program):
    assert not re.search(r'custom_call_target="[^"]*(callback|lapack)', program.text)
    assert program.count("outfeed") == program.count("send") == 0


@pytest.mark.parametrize(
    ("d", "m", "k"),
    [(1, 1, None), (2, 2, None), (3, 3, None), (3, 4, None), (3, 4, ovk.Matern(1.0, nu=2.5))],
)
def test_a_narrow_product_keeps_no_tile(d, m, k):
    program = compiled(product(k), (200_000, d), (200_000, m))
    assert program.scratch < TILE / 10
    assert program.count("conditional") == 0


@pytest.mark.parametrize(("d", "k"), [(8, None), (100, ovk.Matern(1.0, nu=0.5))])
def test_a_wide_product_keeps_one_aligned_tile(d, k):
    program = compiled(product(k), (200_000, d), (200_000, 64))
    assert program.scratch < TILE + 3 * 4 * 200_000 * (d + 64)
    assert program.count("conditional") == 0
    sides = {int(side) for side in re.findall(r"f32\[(\d{4}),\1\]", program.text)}
    assert sides
    assert all(side % 128 == 0 for side in sides)


@pytest.mark.parametrize("algorithm", ["BF16_BF16_F32_X6", "TF32_TF32_F32_X3"])
def test_the_tensor_cores_are_an_option(algorithm):
    device = replace(H100, products=algorithm)
    program = compiled(product(), (20_000, 21), (20_000, 64), device=device)
    assert algorithm[:4].lower() in program.text.lower()


def test_a_stored_kernel_matrix_keeps_to_its_budget():
    n = int((H100.budget / 4) ** 0.5) - 128
    program = compiled(lambda X, Y: fit(X, Y, ovk.CG(rank=256)).coef, (n, 21), (n, 7))
    assert H100.budget * 0.99 < program.scratch < H100.budget * 1.15


def test_a_fit_to_a_million_rows_fits_on_one_card():
    program = compiled(fit, (MILLION, 3), (MILLION, 3))
    assert program.total < H100.budget
    assert_stays_on_the_card(program)


@pytest.mark.parametrize("n", [300, 1000])
def test_a_grid_of_lam_on_half_missing_outputs_keeps_to_the_budget(n):
    mask = np.random.default_rng(0).random((n, 4)) < 0.5
    coupled = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.mean_coupled(4, 1.0, 0.1))

    def job(X, Y, lams):
        data = ovk.dataset(X, Y, mask=mask)
        return jax.vmap(lambda lam: ovk.fit(coupled, data, lam).coef)(lams)

    assert compiled(job, (n, 3), (n, 4), (2000,)).total < H100.budget


CALLS = {
    "fit": lambda k, data: ovk.fit(k, data, 1e-3, solver=ovk.CG()).coef,
    "sweep": lambda k, data: ovk.sweep(k, data, LAMS, refit=False).errors,
    "learn": lambda k, data: ovk.learn_output_kernel(k, data, 1e-3).objective,
    "tune": lambda k, data: ovk.tune(k, data).objective,
    "posterior": lambda k, data: ovk.posterior(k, data, 1e-3).amplitude,
}


@pytest.mark.parametrize("call", CALLS)
def test_nested_batches_of_any_call_keep_to_the_budget(call):
    """One kernel matrix for each member would take 32 GB."""

    def job(X, Y, scales):
        def one(X, Y, scale):
            return CALLS[call](kernel(3, ovk.RBF(scale)), ovk.dataset(X, Y))

        return jax.vmap(jax.vmap(one, (None, None, 0)), (0, 0, None))(X, Y, scales)

    assert compiled(job, (100, 2000, 3), (100, 2000, 3), (20,)).total < H100.budget


def sweep(X, Y):
    options = {"cv": 2, "refit": False, "solver": ovk.CG(rank=1024)}
    return ovk.sweep(kernel(3), ovk.dataset(X, Y), LAMS, **options).errors


def gradient(X, Y):
    def error(lengthscale):
        model = fit(X, Y, ovk.CG(rank=1024), ovk.RBF(lengthscale))
        return jnp.mean((model.predict(X) - Y) ** 2)

    return jax.grad(error)(1.0)


@pytest.mark.parametrize("job", [lambda X, Y: fit(X, Y, ovk.CG(rank=1024)), sweep, gradient])
def test_eight_cards_each_need_about_an_eighth(job):
    one, eight = (compiled(job, (MILLION, 3), (MILLION, 3), cards=cards) for cards in (1, 8))
    assert one.total < H100.memory / 2
    # Each card has its own tiles, and a whole copy of the few columns that it multiplies.
    assert eight.scratch < one.scratch / 8 + 3 * TILE
    assert_stays_on_the_card(eight)


def test_predictions_are_split_over_the_cards():
    model = jax.eval_shape(fit, np.zeros((MILLION, 3), "f4"), np.zeros((MILLION, 3), "f4"))

    def predict(X, coef, new):
        given = {id(model.X): X, id(model.coef): coef}
        whole = jax.tree.map(lambda x: given.get(id(x), jnp.ones(x.shape, x.dtype)), model)
        return whole.predict(new)

    shapes = (MILLION, 3), (MILLION, 3), (100 * MILLION, 3)
    one, eight = (compiled(predict, *shapes, cards=cards) for cards in (1, 8))
    assert one.total < 5 * (4 * 3 * 100 * MILLION)  # the inputs, the result, and a copy of each
    assert eight.total < one.total / 8 + 100 * MB


def test_nystrom_streams_its_rows():
    def job(X, Y):
        return fit(X, Y, ovk.Nystrom(4096))

    n = 100 * MILLION
    one, eight = (compiled(job, (n, 3), (n, 2), cards=cards) for cards in (1, 8))
    assert one.scratch < 20 * 4 * n
    assert eight.scratch < one.scratch / 8 + 4 * n + 6 * TILE  # to draw centers takes all weights


@pytest.mark.parametrize("k", [ovk.RBF(1.0), ovk.Linear()])
def test_sums_over_tasks_are_deterministic(k):
    """A scatter that adds floats does so in the order in which its threads arrive."""

    def gradients(X, y, task):
        def error(F, lam):
            coupled = ovk.Separable(k, ovk.OutputKernel.from_factor(F, 0.1))
            data = ovk.dataset(X, y, task=task, num_tasks=50)
            model = ovk.fit(coupled, data, lam, solver=ovk.CG(rank=64), intercept=True)
            return jnp.sum(model.predict(X, task) ** 2)

        return jax.grad(error, (0, 1))(X[:50], y[:50])

    program = compiled(gradients, (20_000, 3), (20_000,), (20_000, np.int32))
    assert not re.search(r"f32\S* scatter\((?!.*unique_indices=true)", program.text)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_grid_of_a_hundred_million_cells_fits_on_one_card(gaps):
    def job(times, latitudes, longitudes, Y):
        X = ovk.cartesian(times, latitudes, longitudes)
        data = ovk.dataset(X, Y, mask=Y > 0 if gaps else None)
        return ovk.fit(kernel(1), data, 1e-8).predict(X)

    program = compiled(job, (400,), (500,), (500,), (100 * MILLION, 1))
    assert program.total < H100.memory / 4
    assert_stays_on_the_card(program)


def test_a_regular_series_takes_its_products_by_fft():
    X = ovk.cartesian(np.arange(MILLION, dtype=np.float32))

    def job(Y):
        data = ovk.dataset(X, Y, mask=Y > 0)
        return ovk.fit(kernel(4, ovk.Matern(50.0)), data, 1e-8).coef

    program = compiled(job, (MILLION, 4))
    assert "fft" in program.text
    assert program.total < 3000 * MB
    assert_stays_on_the_card(program)
