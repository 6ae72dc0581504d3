"""Sums of linear kernels on groups of columns, and other sums whose tasks are independent."""

import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import SumCase, assert_close, dense_evidence, make, rbf

import ovkjax as ovk

LAM = np.array([1e-2, 1e-3, 0.1])
# One task has no use for the second band.
MIXES = np.array([1.0, 0.2, 3.0]), np.array([0.5, 0.0, 2.0])


def band(columns):
    def dense(A, Z, s):
        return A[:, columns] @ Z[:, columns].T / s**2

    return lambda s: ovk.Columns(ovk.Linear(s), columns), dense


def banded(layout, kind="narrow", **changes):
    inputs = band([0, 3]), (band([1, 2, 3]) if kind == "narrow" else (ovk.RBF, rbf))
    case = make(layout, n=60, d=4)
    case.w[0] = 0
    return SumCase(**vars(case), inputs=inputs, Bs=MIXES).but(X=case.X + 1, lam=LAM).but(**changes)


slow = partial(pytest.param, marks=pytest.mark.slow)
CASES = [
    ("masked", "narrow", True),
    ("masked", "wide", "shared"),
    slow("complete", "narrow", "shared"),
    slow("complete", "narrow", True),
    slow("per-task", "narrow", False),
    slow("complete", "wide", True),
    slow("masked", "wide", True),
    slow("few-missing", "wide", False),
]


@pytest.mark.parametrize(("layout", "kind", "intercept"), CASES)
@pytest.mark.grid(3)
def test_the_evidence_and_its_gradient(layout, kind, intercept):
    case = banded(layout, kind)
    used = (case.w[:, None] * case.mask > 0).ravel()

    def ours(arrays):
        c = case.but(**arrays)
        return ovk.objectives.evidence(c.kernel(), c.data(), c.lam, intercept=intercept)

    def dense(arrays):
        w = jnp.where(case.w > 0, arrays["w"], 0)
        return dense_evidence(case.but(**arrays | {"w": w}), intercept, used)

    results = [jax.jit(jax.value_and_grad(f))(case.arrays()) for f in (ours, dense)]
    for _, gradient in results:
        gradient["w"] = gradient["w"][1:]
    assert_close(*results)


@pytest.mark.parametrize(("layout", "kind", "intercept"), CASES)
@pytest.mark.grid(3)
def test_the_fit_and_leave_one_out(layout, kind, intercept):
    case = banded(layout, kind)
    model = ovk.fit(case.kernel(), case.data(), LAM, intercept=intercept)
    assert_close(model.predict(case.new), case.predict(intercept))
    if intercept != "shared":
        assert model.info.route == ("feature-each" if kind == "narrow" else "each-cholesky")
    squares, weights = case.loo(intercept)
    error = ovk.objectives.loo(case.kernel(), case.data(), LAM, intercept=intercept)
    assert_close(error, squares.sum() / weights.sum())


@pytest.mark.parametrize(
    ("objective", "layout", "kind", "intercept"),
    [
        slow("loo", "masked", "narrow", True),
        *(slow("loo", *case) for case in [("masked", "wide", True), ("per-task", "narrow", True)]),
        *(slow("loo", "complete", kind, "shared") for kind in ("narrow", "wide")),
        *(slow("holdout", "masked", kind, True) for kind in ("narrow", "wide")),
        *(slow("curvature", "masked", kind, True) for kind in ("narrow", "wide")),
    ],
)
@pytest.mark.grid(4)
def test_other_derivatives(objective, layout, kind, intercept):
    case = banded(layout, kind)

    def value(x, name=objective):
        if name == "curvature":
            return jax.grad(value)(x, "evidence")
        c = case.but(lengthscale=1.3 + x, Bs=(MIXES[0] + x, MIXES[1]), lam=LAM * jnp.exp(LAM * x))
        return getattr(ovk.objectives, name)(c.kernel(), case.data(), c.lam, intercept=intercept)

    both = jax.jit(jax.value_and_grad(value))
    assert_close(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, 1e-6)


@pytest.mark.parametrize("platform", ["cpu", slow("gpu")])
def test_many_rows_with_no_room_to_keep_the_factors(platform, device):
    device(platform=platform, budget=16 * 8 * 140**2)
    case = make("complete", n=140, m=17, d=4)
    mixes = tuple(np.random.default_rng(0).uniform(0.1, 2, (2, 17)))
    case = SumCase(**vars(case), inputs=(band([0]), (ovk.RBF, rbf)), Bs=mixes)
    Ks = np.stack([k(case.X, case.X, case.lengthscale) for _, k in case.inputs])

    def dense(mixes):
        noise = np.diag(case.w.sum() * case.lam / case.w)[None]
        covariances = jnp.einsum("jt,jab->tab", jnp.stack(mixes), Ks) + noise
        y = case.Y.T[:, :, None]
        solved = jax.lax.map(lambda pair: jnp.linalg.solve(*pair), (covariances, y))
        log_det = jax.lax.map(lambda C: jnp.linalg.slogdet(C)[1], covariances).sum()
        return (jnp.log(jnp.mean(y * solved)) + log_det / y.size) / 2

    def ours(mixes):
        return ovk.objectives.evidence(case.but(Bs=mixes).kernel(), case.data(), case.lam)

    assert_close(*(jax.jit(jax.value_and_grad(f))(mixes) for f in (ours, dense)))


@pytest.mark.parametrize("kind", ["identity", slow("coupled")])
def test_the_evidence_of_other_sums(kind):
    """Identical tasks share one factor, and coupled linear terms are still linear in n."""
    case = banded("complete", "wide" if kind == "identity" else "narrow", lam=1e-2)
    case = case.but(Bs=(np.ones(3),) * 2 if kind == "identity" else (case.B, MIXES[1]))
    used = (case.w[:, None] * case.mask > 0).ravel()

    def ours(s, lam):
        kernel = case.but(lengthscale=s).kernel()
        if kind == "identity":
            kernel = sum(ovk.Separable(k.input, ovk.OutputKernel.identity(3)) for k in kernel.terms)
        return ovk.objectives.evidence(kernel, case.data(), lam, intercept=True)

    def dense(s, lam):
        return dense_evidence(case.but(lengthscale=s, lam=lam), True, used)

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(1.3, 1e-2) for f in (ours, dense)))


@pytest.mark.parametrize("features", [100, 1000])
@pytest.mark.usefixtures("as_cpu")
def test_memory_does_not_grow_with_the_outputs_times_a_matrix(features):
    n, m = 1000, 5000

    def evidence(mixes, X, Y):
        bands = (ovk.Columns(ovk.Linear(), slice(j, None, 3)) for j in range(3))
        kernel = sum(map(ovk.Separable, bands, map(ovk.OutputKernel.from_diagonal, mixes)))
        return ovk.objectives.evidence(kernel, ovk.dataset(X, Y), 1.0)

    shapes = (jax.ShapeDtypeStruct(s, np.float32) for s in [(3, m), (n, 3 * features), (n, m)])
    compiled = jax.jit(jax.grad(evidence)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.6e9  # the factors take 1.8e9 or more


@pytest.mark.slow
@pytest.mark.parametrize("route", ["feature-cholesky", "cholesky", slow("nystrom")])
def test_primal_coef_is_the_weights_by_every_route(route):
    case = make("per-task", n=60 if route != "cholesky" else 6, d=4)
    scales = np.array([0.5, 1.0, 2.0, 4.0])
    first = 2.0 * ovk.Columns(ovk.Linear([1.0, 3.0]), [3, 0]) + ovk.Linear(scales)
    kernel = ovk.Separable(first, ovk.OutputKernel(case.B))
    kernel += ovk.Separable(ovk.Columns(ovk.Linear(), 1), ovk.OutputKernel.identity(3))
    solver = ovk.Nystrom(20) if route == "nystrom" else None
    model = ovk.fit(kernel, case.data(), 1e-2, solver=solver, intercept=True)
    assert model.info.route == route

    variances = scales**-2 + np.array([2 / 9, 0, 0, 2])
    inputs = (None, lambda A, Z, _: A * variances[None] @ Z.T), (None, band([1])[1])
    dense = SumCase(**vars(case), inputs=inputs, Bs=(case.B, np.ones(3))).but(lengthscale=1.0)
    level = dense.solve(True)[1][None]
    assert_close(model.primal_coef, dense.predict(True, at=np.eye(4)) - level)
    assert_close(case.new @ model.primal_coef + model.intercept[None], model.predict(case.new))
    assert_close(sum(term.primal_coef for term in model.terms), model.primal_coef)


def test_the_model_of_a_sum_in_feature_space():
    case = banded("masked")
    fit = partial(ovk.fit, case.kernel(), case.data(), intercept=True)
    model, C = fit(LAM), case.solve(True)[0]
    assert_close(model.rkhs_norm**2, C.ravel() @ case.system()[1] @ C.ravel())
    ovk.save(stream := io.BytesIO(), model)
    stream.seek(0)
    assert_close(ovk.load(stream).primal_coef, model.primal_coef)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    assert_close(batch.primal_coef[1], model.primal_coef)
    assert_close(batch.terms[1].primal_coef[0], model.terms[1].primal_coef)

    curved = model._replace(kernel=banded("masked", "wide").kernel(), _feature_weights=None)
    with pytest.raises(ValueError, match=r"(?s)every term to be linear.*RBF.*terms\[i\]"):
        _ = curved.primal_coef
