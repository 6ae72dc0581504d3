"""Small direct solves, alone and in every kind of batch."""

import re

import jax
import numpy as np
import pytest
from reference import assert_close, make, rbf

import ovkjax as ovk

pytestmark = pytest.mark.slow

LAMS = np.logspace(-4, 0, 12)


def independent(case):
    return case.but(B=np.eye(3)), ovk.OutputKernel.identity(3)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(
    ("layout", "coupled", "count", "route"),
    [
        ("complete", False, 2, "task-cholesky"),
        ("complete", False, 12, "eigen"),
        ("complete", True, 4, "eigen"),
        ("masked", False, 2, "task-cholesky"),
        ("masked", False, 12, "task-eigen"),
        ("masked", True, 12, "cholesky"),
    ],
)
def test_batches_of_lam_and_lengthscales_in_either_order(layout, coupled, count, route, intercept):
    case, output = (make(layout), None) if coupled else independent(make(layout))
    case.w[:2], lams, scales = 0, LAMS[:count], np.array([0.7, 1.3])

    def one(scale, lam):
        kernel = case.but(lengthscale=scale).kernel(output)
        model = ovk.fit(kernel, case.data(), lam, intercept=intercept)
        return model.predict(case.new), model.info

    if intercept:
        run = jax.vmap(jax.vmap(one, (None, 0)), (0, None))
    else:
        run = jax.vmap(jax.vmap(one, (0, None)), (None, 0), 1)
    predicted, info = jax.jit(run)(scales, lams)
    assert info.route == route
    assert info.converged.all()
    dense = [[case.but(lengthscale=s, lam=x).predict(intercept) for x in lams] for s in scales]
    assert_close(predicted, np.array(dense))


def test_gradients_in_a_batch_that_shares_eigenvectors():
    case, output = independent(make("masked"))

    def ours(s, lam):
        kernel = case.but(lengthscale=s).kernel(output)
        return ovk.fit(kernel, case.data(), lam, intercept=True).predict(case.new).sum()

    def dense(s, lam):
        return case.but(lengthscale=s, lam=lam).predict(True).sum()

    both = (jax.jit(jax.vmap(jax.grad(f, (0, 1)), (None, 0)))(1.1, LAMS) for f in (ours, dense))
    assert_close(*both, 1e-7)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU factors a batch in chunks")
def test_a_batch_of_masked_problems_holds_one_dense_system():
    case = make("masked", n=20)

    def coef(X, mask, lam):
        return ovk.fit(case.kernel(), ovk.dataset(X, case.Y, mask=mask), lam).coef

    run = jax.jit(jax.vmap(jax.vmap(coef, (None, None, 0)), (0, 0, None)))
    text = run.lower(np.zeros((7, 20, 2)), np.ones((7, 20, 3), bool), LAMS).as_text()
    assert "<60x60xf64>" in text
    assert not re.search(r"\dx60x60xf64", text)


def test_one_lam_takes_one_cholesky_factor_and_no_eigendecomposition():
    case, output = independent(make("complete"))
    program = jax.jit(lambda lam: ovk.fit(case.kernel(output), case.data(), lam)).lower(0.1)
    assert len(re.findall("potrf|stablehlo.cholesky", program.as_text())) == 1
    assert "syevd" not in program.as_text()


def test_smooth_targets_at_a_lam_that_rounding_outweighs():
    """A plain Cholesky factor is NaN at all three. At the last two the factor is that of a far
    larger λ, which still fits the rows, but is off from the exact fit just beyond them, and so
    warns."""
    X, beyond = np.linspace(0, 1, 200, dtype=np.float32), np.array([[-0.1], [1.1]])
    kernel, y = ovk.Separable(ovk.RBF(0.2), ovk.OutputKernel.identity(1)), np.sin(6 * X)
    data, rows = ovk.dataset(X, y), X[:, None].astype(float)
    assert_close(ovk.fit(kernel, data, 1e-8).predict(X), y, 1e-3)
    for lam in (1e-9, 1e-13):
        with pytest.warns(ovk.ConvergenceWarning, match="float32 precision"):
            model = ovk.fit(kernel, data, lam)
        assert_close(model.predict(X), y, 1e-3)
        coef = np.linalg.solve(rbf(rows, rows, 0.2) + 200 * lam * np.eye(200), y)
        assert np.abs(model.predict(beyond) - rbf(beyond, rows, 0.2) @ coef).max() > 1e-2


def test_export_with_a_batch_of_any_size():
    case = make("complete")
    run = jax.vmap(lambda lam: ovk.fit(case.kernel(), case.data(), lam).predict(case.new))
    exported = jax.export.export(jax.jit(run))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), float)
    )
    assert_close(exported.call(LAMS[:2])[1], case.but(lam=LAMS[1]).predict())


@pytest.mark.parametrize("layout", ["masked", "complete"])
def test_the_gradient_of_a_batch_that_runs_in_turn(layout):
    case = make(layout)

    def ours(lam):
        return ovk.fit(case.kernel(), case.data(), lam).predict(case.new).sum()

    def dense(lam):
        return case.but(lam=lam).predict().sum()

    slopes = (jax.grad(lambda x, f=f: jax.vmap(f)(x).sum())(LAMS[:2]) for f in (ours, dense))
    assert_close(*slopes, 1e-7)
