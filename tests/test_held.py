"""Models and kernels as JAX's users hold them: rounded, batched, closed over, and debugged."""

import pickle

import fixtures.pickled
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, make, rbf

import ovkjax as ovk

pytestmark = pytest.mark.slow

CASE = make("complete")


def test_a_float64_model_with_x64_off():
    case = CASE.but(lam=1e-10, lengthscale=4.0)
    model = ovk.fit(case.kernel(), case.data(), case.lam)
    stored, expected, norm = pickle.dumps(model), case.predict(), float(model.rkhs_norm)
    with jax.enable_x64(False):
        for held in model, pickle.loads(stored), jax.tree.map(np.asarray, model):
            assert held.predict(case.new).dtype == np.float32
            assert_close(held.predict(case.new), expected, 1e-5)
            assert_close(held.rkhs_norm, norm, 1e-6)
        for rounded in (
            lambda: jax.jit(lambda m: m.predict(case.new))(model),
            lambda: jax.jit(model.predict)(case.new),
            lambda: jax.device_put(jax.device_get(model)).predict(case.new),
        ):
            with pytest.warns(UserWarning, match="fitted in float64"):
                rounded()
    assert jax.tree.structure(pickle.loads(stored)) == jax.tree.structure(model)


def test_an_old_pickle_that_jax_has_rounded():
    with jax.enable_x64(False):
        names = "per_task", "masked_float32"
        double, single = (
            fixtures.pickled.unpickle(n, fixtures.pickled.RELEASES[0])[0] for n in names
        )
        single.predict(single.X)
        with pytest.warns(UserWarning, match="fitted in float64"):
            double.predict(double.X)


OUTPUTS = {
    "matrix": lambda s: ovk.OutputKernel(s * CASE.B),
    "diagonal": lambda s: ovk.OutputKernel.from_diagonal(s * CASE.B.diagonal()),
    "coupling": lambda s: ovk.OutputKernel.from_coupling(s * CASE.B),
    "factor": lambda s: ovk.OutputKernel.from_factor(CASE.B[:, :2], s),
    "graph": lambda s: ovk.OutputKernel.from_graph(abs(CASE.B), s),
    "mean": lambda s: ovk.OutputKernel.mean_coupled(3, 1.0, s),
    "kernel": lambda s: ovk.OutputKernel.from_kernel(ovk.RBF(s), np.arange(3.0)),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_batch_of_output_kernels(name):
    scales = np.linspace(0.5, 1, 6)
    batch = jax.jit(jax.vmap(jax.vmap(OUTPUTS[name])))(scales.reshape(2, 3))
    each = np.reshape([OUTPUTS[name](s).matrix for s in scales], (2, 3, 3, 3))
    assert batch.num_tasks == 3
    assert_close(jax.jit(lambda b: (b.matrix, b.coupling))(batch), (each, np.linalg.inv(each)))
    with pytest.raises(ValueError, match="batch of kernels"):
        ovk.fit(CASE.kernel(batch), CASE.data(), 1e-2)


def test_a_batch_of_models():
    cases = [CASE.but(B=CASE.B + i) for i in range(2)]
    fit = jax.vmap(lambda B: ovk.fit(CASE.but(B=B).kernel(), CASE.data(), CASE.lam))
    models, K = fit(np.stack([case.B for case in cases])), rbf(CASE.X, CASE.X, CASE.lengthscale)
    for i, case in enumerate(cases):
        C = case.solve()[0]
        values = np.linalg.eigvalsh(case.B @ C.T @ K @ C @ case.B)[::-1] ** 0.5
        assert_close(models.rkhs_norm[i], np.trace(C.T @ K @ C @ case.B) ** 0.5)
        assert_close(models.singular_values[i], values)
        assert_close(models.kernel.output.matrix[i], case.B)


def test_a_batch_of_data_sets():
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), CASE.data())
    with pytest.raises(ValueError, match="batch of data sets"):
        ovk.fit(CASE.kernel(), batch, 1e-2)


def gauss(x, z, s):
    return jnp.exp(-0.5 * jnp.sum((x - z) ** 2) / s**2)


CLOSURES = {
    "features": lambda s: ovk.Features(ovk.RBF(1.0), lambda _, X: X / s, None),
    "custom": lambda s: 0.5 * ovk.Custom(lambda p, x, z: p * gauss(x, z, s), 2.0),
    "matrix": lambda s: ovk.CustomMatrix(lambda x, z: gauss(x, z, s) * CASE.B),
}


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        ("features", None),
        ("custom", ovk.CG(memory=0)),
        ("matrix", None),
    ],
)
def test_a_function_that_closes_over_a_tracer(name, solver):
    data = CASE.data()

    def ours(s):
        k = CLOSURES[name](s)
        kernel = k if name == "matrix" else ovk.Separable(k, ovk.OutputKernel(CASE.B))
        return ovk.fit(kernel, data, CASE.lam, solver=solver).predict(CASE.new).var()

    def dense(s):
        return CASE.but(lengthscale=s).predict().var()

    assert_close(jax.grad(ours)(1.3), (dense(1.3 + 1e-5) - dense(1.3 - 1e-5)) / 2e-5, 1e-6)
    assert_close(jax.vmap(ours)(np.array([1.0, 2.0])), np.array([dense(1.0), dense(2.0)]))


@pytest.mark.parametrize(
    "solver", [None, ovk.CG(), ovk.Nystrom(CASE.X)], ids=["direct", "cg", "nystrom"]
)
@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
def test_a_healthy_run_under_debug_nans(solver):
    case = make("masked")
    data = ovk.dataset(case.X, np.where(case.mask, case.Y, np.nan), weights=case.w)
    with jax.debug_nans(True):
        path = ovk.sweep(case.kernel(), data, [1e-6, 1e-2, 1e2], cv=2, solver=solver)
        predicted = path.model.predict(case.new)
    assert_close(predicted, case.but(lam=float(path.lam)).predict(), 1e-6)


def test_learning_under_debug_nans():
    with jax.debug_nans(True):
        assert ovk.learn_output_kernel(CASE.kernel(), CASE.data(), 1e-2, progress=False).converged
