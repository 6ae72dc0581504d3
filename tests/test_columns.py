"""A kernel on some columns is its base on those columns of X."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, make, rbf

import ovkjax as ovk
from ovkjax.bounds._kappa import has_constant_diagonal

X = np.random.default_rng(0).normal(size=(6, 4))
ONE = ovk.OutputKernel.identity(1)


@pytest.mark.parametrize(
    ("columns", "meant"),
    [
        ([3, 0], [3, 0]),
        ((1, -2), [1, 2]),
        (np.array([-2, -1]), [2, 3]),
        (jnp.array([0, 2]), [0, 2]),
        (range(1, 3), [1, 2]),
        (slice(2, None), [2, 3]),
        (slice(None, None, -2), [3, 1]),
        (np.int32(2), [2]),
    ],
    ids=str,
)
def test_columns_are_read_as_numpy_reads_them(columns, meant):
    lengthscale = np.array([0.7, 2.0])[: len(meant)]
    kernel = ovk.Columns(ovk.RBF(lengthscale), columns)
    assert_close(kernel(X), rbf(X[:, meant], X[:, meant], lengthscale))
    assert jax.tree.structure(pickle.loads(pickle.dumps(kernel))) == jax.tree.structure(kernel)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([], "empty"),
        (range(0), "empty"),
        (slice(4, None), "selects none of X's 4"),
        ([1, 1], "repeats column 1"),
        ([3, -1], "repeats column 3"),
        ([4], "holds 4, but X has only 4"),
        ([-5], "holds -5"),
        ([0.5], "whole-number"),
        ([[0, 1]], "whole-number"),
        (None, "whole-number"),
        ("age", "get_indexer"),
        (np.array([True, False, True, False]), "flatnonzero"),
        (slice(0, 2, 0), "zero step"),
        (slice("a", "b"), "whole numbers"),
    ],
    ids=str,
)
def test_bad_columns_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        ovk.fit(ovk.Separable(ovk.Columns(ovk.RBF(), columns), ONE), ovk.dataset(X, X[:, 0]), 1.0)


def test_other_refusals():
    for call, message in [
        (lambda: ovk.Columns([0], ovk.RBF()), "base must be a scalar kernel"),
        (lambda: jax.jit(lambda c: ovk.Columns(ovk.RBF(), c))(np.arange(2)), "concrete"),
        (lambda: ovk.Columns(ovk.RBF(np.ones(4)), [0, 1])(X), "there are 2 inputs"),
        (lambda: ovk.Columns(ovk.Precomputed(np.eye(2)), 0)(X), "indices from 0 to 1"),
        (lambda: ovk.CurlFree(ovk.Columns(ovk.Linear(), 0)), "stationary"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_fit_and_its_gradient_with_sums_products_and_nesting():
    case = make("masked", d=4)

    def ours(s):
        inner = ovk.Columns(ovk.Columns(ovk.RBF(s), [0, 2]), slice(1, None))
        k = inner * ovk.Columns(ovk.RBF(2 * s), 0) + 0.5 * ovk.Columns(ovk.Linear(), [2])
        model = ovk.fit(ovk.Separable(k, ovk.OutputKernel(case.B)), case.data(), case.lam)
        return jnp.sum(model.predict(case.new))

    def k(A, Z, s):
        product = rbf(A[:, [1, 3]], Z[:, [1, 3]], s) * rbf(A[:, :1], Z[:, :1], 2 * s)
        return product + 0.5 * np.outer(A[:, 2], Z[:, 2])

    def dense(s):
        return jnp.sum(case.but(k=k, lengthscale=s).predict())

    assert_close(*(jax.jit(jax.value_and_grad(f))(1.3) for f in (ours, dense)))


def test_a_field_is_the_hessian_of_the_kernel():
    k = ovk.Columns(ovk.RBF(0.8), [2, 0]) * ovk.Columns(ovk.RBF(1.5), 1) + ovk.Columns(ovk.RBF(), 3)

    def minus(delta):
        scaled = delta[:3] / np.array([0.8, 1.5, 0.8])
        return -jnp.exp(-0.5 * jnp.sum(scaled**2)) - jnp.exp(-0.5 * delta[3] ** 2)

    blocks = jax.jit(jax.vmap(jax.vmap(jax.hessian(minus))))(X[:, None] - X[None])
    G = ovk.gram(ovk.CurlFree(k), ovk.dataset(X, X)).dense()
    assert_close(G, blocks.transpose(0, 2, 1, 3).reshape(24, 24))


def test_names_printing_and_bounds():
    kernel = ovk.Separable(ovk.Columns(ovk.RBF(2.0), range(20)), ONE)
    assert list(ovk.unconstrain(kernel)[0]) == ["input.base.lengthscale"]
    assert repr(kernel.input) == "Columns(RBF(lengthscale=2), [0, 1, ..., 19])"
    assert has_constant_diagonal(kernel)
    assert not has_constant_diagonal(ovk.Columns(ovk.Linear(), 0))


def test_a_saved_function_is_probed_on_its_own_columns():
    deep = ovk.Features(ovk.RBF(), lambda W, X: jnp.tanh(X @ W), np.ones((2, 3)))
    kernel = ovk.Separable(ovk.Columns(deep, slice(-2, None)), ONE)
    model = ovk.fit(kernel, ovk.dataset(X, X[:, 0]), 0.1)
    ovk.save(stream := io.BytesIO(), model)
    stream.seek(0)
    assert_close(ovk.load(stream, template=kernel).predict(X), model.predict(X))
