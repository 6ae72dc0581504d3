"""The plain penalty functions, and a model's norms."""

import jax
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk
from ovkjax import penalties


def dense_norm(matrix, q):
    return np.linalg.norm(np.linalg.svd(matrix)[1], q)


@pytest.mark.parametrize("q", [1, 4 / 3, 2, 5, np.inf])
def test_schatten_norm_and_its_gradient(q):
    both = jax.value_and_grad(lambda M: penalties.schatten_norm(M, q))
    step = 1e-6 * np.random.default_rng(0).normal(size=(3, 3))
    for M in (1e6 * step, np.eye(3) + 0.3, *([np.eye(3)] if q < np.inf else [])):
        value, grad = both(M)
        assert_close(value, dense_norm(M, q))
        assert_close(
            np.sum(grad * step), (dense_norm(M + step, q) - dense_norm(M - step, q)) / 2, 1e-6
        )
    assert_close(both(np.zeros((3, 3))), (0.0, np.zeros((3, 3))))
    assert_close(both(np.ones((3, 3)))[1], np.ones((3, 3)) / 3)


def test_penalties_take_an_output_kernel():
    A = np.eye(3) + 0.3
    output, b = ovk.OutputKernel.from_coupling(A), 1 / np.linalg.eigvalsh(A)
    assert_close(penalties.trace_inverse(output), b.sum())
    assert_close(penalties.TraceInverse()(output), b.mean())
    assert_close(penalties.Schatten(4 / 3)(output), np.sqrt(np.mean(b**2)))
    grad = jax.grad(lambda A: penalties.trace_inverse(ovk.OutputKernel.from_coupling(A)))(A)
    assert_close(grad, -np.linalg.inv(A @ A))
    with pytest.raises(ValueError, match="OutputKernel"):
        penalties.trace_inverse(A)


def test_graph_regularizer_is_a_sum_over_edges():
    V, edges = (
        np.random.default_rng(0).normal(size=(3, 5)),
        np.array([[0, 1, 0], [1, 0, 2], [0, 2, 0]]),
    )
    expected = np.sum(edges * ((V[:, None] - V[None]) ** 2).sum(-1)) / 6 + 0.1 * np.sum(V**2) / 3
    assert_close(penalties.graph_regularizer(V, ovk.OutputKernel.from_graph(edges, 0.1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "k"), [("masked", rbf), ("per-task", rbf), ("per-task", linear)]
)
def test_a_models_norms(layout, k):
    case = make(layout, d=4).but(k=k)

    def ours(B):
        model = ovk.fit(case.but(B=B).kernel(), case.data(), case.lam)
        regularizer = penalties.graph_regularizer(model, model.kernel.output)
        return jax.numpy.r_[model.rkhs_norm**2, 3 * regularizer, model.singular_values**2]

    def dense(B):
        C, B = case.but(B=B).solve()[0], (B + B.T) / 2
        M = C.T @ k(case.X, case.X, 1.3) @ C
        return jax.numpy.r_[
            (B * M).sum(), (B * M).sum(), jax.numpy.linalg.eigvalsh(B @ M @ B)[::-1]
        ]

    assert_close(
        *(jax.jit(lambda B, f=f: jax.jvp(f, (B,), (B**2,)))(case.B) for f in (ours, dense))
    )
