"""What the compiled programs hold: traces, factorisations, memory and precision."""

import re

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk

pytestmark = pytest.mark.slow


def test_new_values_and_padding_need_no_new_trace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def predict(kernel, data, lam, new):
        return ovk.fit(kernel, data, lam).predict(new)

    for seed, lam in enumerate([1e-2, 0.5]):
        case = make("few-missing", seed=seed).but(lam=lam, lengthscale=1 + seed)
        case.w[: 5 * seed], case.mask[0, :seed] = 0, False
        assert_close(predict(case.kernel(), case.data(), lam, case.new), case.predict())


@pytest.mark.parametrize(
    ("layout", "solver"),
    [
        ("complete", None),
        ("few-missing", None),
        *((x, ovk.CG(rank=7)) for x in ("complete", "masked", "per-task")),
    ],
)
def test_vmap_over_lam_factors_once(layout, solver):
    case = make(layout, m=5)
    run = jax.vmap(lambda lam: ovk.fit(case.kernel(), case.data(), lam, solver=solver))
    program = jax.jit(run).lower(jnp.ones(11)).as_text()
    factored, shared = ("7x7", "7x24") if solver else ("24x24", "24x24")
    assert re.search(rf"syevd.*<{factored}xf64>", program)
    assert not re.search(rf"<11x(\d+x)?({shared}|24x24)x", program)


def test_learning_with_complete_outputs_touches_the_kernel_matrix_in_no_step():
    case = make("complete", n=37)

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "while" and "_evaluate" in str(equation):
                yield str(equation.params["body_jaxpr"])
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from loops(inner)

    for call in (ovk.learn_output_kernel, lambda *a, **k: ovk.tune(*a, fixed="input", **k)):
        program = jax.make_jaxpr(
            lambda lam, f=call: f(case.kernel(), case.data(), lam, intercept=True)
        )(0.1)
        (body,) = loops(program.jaxpr)
        used = body[body.index("let") :]
        assert "[37,3]" in used
        assert not re.search(r"\[37,37\] = ", used)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.usefixtures("as_cpu")
def test_a_million_predictions_take_a_tile():
    case = make("complete", n=1200)
    model = jax.eval_shape(lambda: ovk.fit(case.kernel(), case.data(), case.lam))
    X = jax.ShapeDtypeStruct((10**6, 2), float)
    assert temporary_bytes(lambda m, X: m.predict(X), model, X) < 80e6


@pytest.mark.usefixtures("as_cpu")
def test_a_tiled_fit_and_its_gradient_hold_no_kernel_matrix():
    def loss(lengthscale, X, Y):
        kernel = ovk.Separable(ovk.RBF(lengthscale), ovk.OutputKernel.identity(3))
        return jnp.sum(ovk.fit(kernel, ovk.dataset(X, Y), 1e-5).predict(X) ** 2)

    X, Y = (jax.ShapeDtypeStruct((35_000, k), np.float32) for k in (2, 3))
    assert temporary_bytes(jax.value_and_grad(loss), np.float32(0.3), X, Y) < 0.8e9


def network(W, X):
    return jnp.tanh(X @ W)


@pytest.mark.parametrize(
    ("layout", "solver", "cv"),
    [
        ("complete", None, "loo"),
        ("masked", ovk.CG(memory=0), 3),
        ("complete", ovk.CG(), 3),
        ("complete", None, 3),
        ("few-missing", None, "loo"),
        ("per-task", ovk.CG(), 3),
        ("per-task", None, "loo"),
        ("linear", None, 3),
    ],
)
def test_export_for_cuda_has_full_precision_and_no_callback(layout, solver, cv):
    case = make("per-task").but(k=linear) if layout == "linear" else make(layout, m=5)
    deep = ovk.Features(case.kernel().input, network, np.ones((2, 8), np.float32))
    kernel = ovk.Separable(deep, ovk.OutputKernel.from_coupling(case.B))
    leaves, structure = jax.tree.flatten(kernel)

    def loss(leaves, lams):
        kernel, data = structure.unflatten(leaves), case.data(np.float32)
        path = ovk.sweep(kernel, data, lams, cv=cv, solver=solver, intercept=True)
        model = ovk.fit(kernel, data, lams[0], solver=solver)
        return path.errors.sum() + (path.model.predict(case.new) + model.predict(case.new)).sum()

    with jax.enable_x64(False):
        exported = jax.export.export(jax.jit(jax.value_and_grad(loss, (0, 1))), platforms=["cuda"])
        program = exported(leaves, jnp.array([1e-3, 1e-2])).mlir_module()
    products = [line for line in program.splitlines() if re.search(r"\.(dot|convolution)", line)]
    assert len(products) > 10
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert not re.search(r"custom_call @\w*callback", program)


def test_float32_data_stay_float32_under_strict_promotion():
    case = make("masked", m=5)
    kernel, data = case.kernel(), case.but(Y=np.sign(case.Y)).data(np.float32)

    def everything(lam):
        return (
            ovk.sweep(kernel, data, lam[None], cv=2, solver=ovk.CG(), intercept=True),
            ovk.fit(kernel, data, lam, loss="hinge"),
            ovk.learn_output_kernel(kernel, data, lam),
            ovk.tune(kernel, data, lam),
        )

    with jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(everything, np.float64(0.1))
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(results)} == {"float32", "int32", "bool"}


@pytest.mark.parametrize(
    ("layout", "k", "solver", "cv"),
    [
        ("few-missing", rbf, None, "loo"),
        ("masked", rbf, None, "loo"),
        ("masked", rbf, ovk.CG(rank=4), 2),
        ("complete", rbf, ovk.CG(basis=32), 2),
        ("per-task", linear, ovk.CG(), 2),
        ("per-task", linear, None, "loo"),
        ("per-task", rbf, ovk.Nystrom(6), 2),
    ],
)
def test_no_lapack_call_is_batched(layout, k, solver, cv):
    """Two at once can deadlock a CPU with two cores."""
    case = make(layout, n=40, m=5).but(k=k)

    def error(lengthscale, A):
        kernel = case.but(lengthscale=lengthscale).kernel(ovk.OutputKernel.from_coupling(A))
        path = ovk.sweep(kernel, case.data(), [1e-2, 1.0], cv=cv, solver=solver, intercept=True)
        return path.errors.sum() + ovk.penalties.schatten_norm(kernel.output, 1.5)

    batched = jax.jit(jax.vmap(jax.value_and_grad(error, (0, 1))))
    program = batched.lower(np.ones(3), np.stack([case.B] * 3)).as_text()
    shapes = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]+)xf64>", program)
    assert shapes
    assert [shape for shape in shapes if shape.count("x") > 1] == []


def test_concrete_arguments_inside_any_transformation():
    case = make("complete")
    kernel, data = case.kernel(), case.data()

    def scaled(s):
        return s * ovk.fit(kernel, data, case.lam).coef.sum()

    for run in (scaled, jax.jit(scaled), jax.grad(scaled), jax.checkpoint(scaled)):
        assert_close(run(1.0), case.solve()[0].sum())
    assert_close(jax.lax.map(scaled, np.ones(1))[0], case.solve()[0].sum())
    with jax.ensure_compile_time_eval():
        assert_close(scaled(1.0), case.solve()[0].sum())
