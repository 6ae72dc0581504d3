"""A caller's `vmap` runs in chunks that fit the budget, and gives what the whole batch gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, make

import ovkjax as ovk
from ovkjax._base.chunks import in_chunks

N = 23


def most_matrices(program):
    """The most N × N matrices in one array."""
    found = re.findall(rf"<((?:\d+x)*){N}x{N}xf64", program.as_text())
    return max(np.prod([int(n) for n in lead.split("x")[:-1]]) for lead in found)


def toy(x, shared, room=4):
    def function(x, shared):
        return jnp.sin(x * shared[:, None] * shared[None]).sum(), shared**2

    return in_chunks(function, (x, shared), lambda varies: 1 if varies[1] else room)


@pytest.mark.parametrize("shape", [(3,), (11,), (2, 2), (7, 3), (2, 9)])
def test_a_batch_of_any_shape_is_cut_to_the_room(shape):
    x, shared = np.random.default_rng(0).random(shape), np.linspace(0, 1, N)
    batch = toy
    for _ in shape:  # the second result does not vary, which `out_axes` demands
        batch = jax.vmap(batch, (0, None), (0, None))
    program = jax.jit(batch).lower(x, shared)
    assert 1 < most_matrices(program) <= 4
    sums, squares = program.compile()(x, shared)
    assert_close(sums, np.sin(x[..., None] * np.outer(shared, shared).ravel()).sum(-1))
    assert_close(squares, shared**2)


def test_the_room_depends_on_what_varies_even_in_a_closure():
    x, shared = np.linspace(1, 2, 3), np.random.default_rng(0).random((3, N))

    def hidden(x, shared):
        return in_chunks(
            lambda x: jnp.outer(x * shared, shared).sum(), (x,), lambda v: 1 if v[0] else 9
        )

    assert most_matrices(jax.jit(jax.vmap(toy)).lower(x, shared)) == 1
    program = jax.jit(jax.vmap(hidden, (None, 0))).lower(2.0, shared)
    assert most_matrices(program) == 1
    assert_close(program.compile()(2.0, shared), 2 * shared.sum(1) ** 2)


def test_derivatives_pass_through_in_either_order():
    x, shared = np.linspace(1, 2, 9), np.linspace(0, 1, N)
    outer = np.outer(shared, shared).ravel()
    exact = np.cos(x[:, None] * outer[None]) @ outer
    assert_close(jax.vmap(jax.grad(lambda x: toy(x, shared)[0]))(x), exact)
    assert_close(
        jax.jit(jax.grad(lambda x: jax.vmap(lambda x: toy(x, shared)[0])(x).sum()))(x), exact
    )


JOBS = {
    "fit": lambda k, d: ovk.fit(k, d, 0.02, solver=ovk.CG(rank=8)).coef,
    "sweep": lambda k, d: ovk.sweep(k, d, [0.01], cv="loo").errors,
    "learn": lambda k, d: ovk.learn_output_kernel(k, d, 0.02).objective,
    "tune": lambda k, d: ovk.tune(k, d, 0.02, fixed=("input", "output")).objective,
    "posterior": lambda k, d: ovk.posterior(k, d, 0.02).amplitude,
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_every_call_keeps_a_batch_within_the_budget(job, device):
    case, scales = make("complete", n=N), np.linspace(0.7, 1.3, 7)

    def one(scale):
        return JOBS[job](case.but(lengthscale=scale).kernel(), case.data())

    expected = one(scales[-1])
    device(budget=25 * 8 * N**2)
    program = jax.jit(jax.vmap(one)).lower(scales)
    assert "7x23x23x" not in program.as_text() or job == "posterior"  # whose result holds them
    assert re.search(rf"<[123]x{N}x{N}xf64", program.as_text())
    assert_close(program.compile()(scales)[-1], expected, 1e-5)
