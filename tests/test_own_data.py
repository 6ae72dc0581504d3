"""A weight for each entry, several targets a task, batches of data sets, and warm starts."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Case, assert_close, dense_posterior, linear, make, rbf

import ovkjax as ovk


def weighted(layout, **options):
    """The case has the entries' weights over their rows' as its mask."""
    case = make(layout, **options)
    W = np.random.default_rng(1).lognormal(size=case.Y.shape)
    rows = np.mean(W, 1, where=case.mask | ~case.mask.any(1, keepdims=True))
    data = ovk.dataset(case.X, np.where(case.mask, case.Y, np.nan), weights=W)
    return case.but(w=rows, mask=case.mask * W / rows[:, None]), data


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "few-missing", "masked"])
@pytest.mark.parametrize(("k", "solver"), [(rbf, None), (rbf, ovk.CG()), (linear, None)])
@pytest.mark.parametrize("coupled", [True, False])
def test_a_weight_for_each_entry(layout, k, solver, coupled):
    case, data = weighted(layout, n=70, m=6)
    case = case.but(k=k, B=case.B if coupled else np.eye(6))
    kernel = case.kernel(None if coupled else ovk.OutputKernel.identity(6))
    model = ovk.fit(kernel, data, case.lam, solver=solver, intercept=True)
    assert_close(model.predict(case.new), case.predict(True), 1e-6)


def test_entry_weights_in_validation_and_the_posterior():
    case, data = weighted("few-missing")
    unit, amplitude = dense_posterior(case)
    post = ovk.posterior(case.kernel(), data, case.lam)
    assert_close(post.covariance(case.new), amplitude * unit)

    def held_out(rows):
        rest = case.but(mask=case.mask * ~case.rows(rows))
        weights = case.w[:, None] * case.mask * case.rows(rows)
        return np.sum(weights * (rest.predict(at=case.X) - case.Y) ** 2), weights.sum()

    split = [(np.arange(8, 24), np.arange(8))]
    error = ovk.objectives.holdout(case.kernel(), data, case.lam, cv=split)
    assert_close(error, np.divide(*held_out(np.arange(8))))
    each = np.sum([held_out([i]) for i in range(24)], 0)
    assert_close(ovk.objectives.loo(case.kernel(), data, case.lam), each[0] / each[1])


@pytest.mark.slow
def test_several_targets_for_each_task():
    case, targets = make("per-task"), np.array([[1.0, 0.6], [0.6, 2.0]])
    Y = np.where(np.eye(24, 2), np.nan, case.Y[:, :2])
    data = ovk.dataset(case.X, Y, task=case.task, weights=case.w)
    output = ovk.OutputKernel.kron(ovk.OutputKernel(case.B), ovk.OutputKernel(targets))
    mask = np.repeat(case.mask, 2, 1) & np.tile(~np.isnan(Y), 3)
    wide = Case(
        case.X, np.tile(case.Y[:, :2], 3), mask, None, case.w, np.kron(case.B, targets), case.new
    )
    post, task = ovk.posterior(case.kernel(output), data, case.lam, intercept=True), [2, 0, 1, 1, 0]
    expected = wide.predict(True).reshape(5, 3, 2)[np.arange(5), task]
    assert_close(post.model.predict(case.new, task), expected)
    assert_close(post.variance(case.new, 1), post.variance(case.new)[:, 2:4])
    band = ovk.conformal(post, ovk.dataset(-case.X, Y, task=case.task), 0.5)
    assert_close(band.interval(case.new, 2)[0], band.interval(case.new)[0][:, 4:])
    assert sorted(ovk.unconstrain(output)[0]) == ["targets.matrix", "tasks.matrix"]
    with pytest.raises(ValueError, match="task"):
        post.model.predict(case.new, 3)


@pytest.mark.parametrize("layouts", [("complete", "masked", "few-missing"), ("per-task",) * 3])
def test_each_member_of_a_stack_fits_as_it_does_alone(layouts):
    cases = [make(layout, n=12 + 7 * i, seed=i) for i, layout in enumerate(layouts)]
    kernel, new = cases[0].kernel(), cases[0].new
    batch = ovk.stack([case.data() for case in cases])
    models = jax.vmap(lambda data: ovk.fit(kernel, data, 0.01, intercept=True))(batch)
    ovk.save(file := io.BytesIO(), models)
    for i, case in enumerate(cases):
        file.seek(0)
        model = jax.tree.map(lambda leaf, i=i: leaf[i], ovk.load(file))
        assert_close(model.predict(new), case.but(B=cases[0].B).predict(True, new))


def test_what_cannot_be_stacked():
    with pytest.raises(ValueError, match="1 differs from the first in the number of outputs"):
        ovk.stack([make("complete", m=m).data() for m in (2, 3)])
    with pytest.raises(ValueError, match="list of data sets"):
        ovk.stack([])


def first(case, n):
    task = None if case.task is None else case.task[:n]
    return case.but(X=case.X[:n], Y=case.Y[:n], w=case.w[:n], mask=case.mask[:n], task=task)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", "per-task"])
def test_a_warm_start_saves_passes(layout):
    case = make(layout, n=630, d=8).but(lam=1e-3, lengthscale=2.0)

    def fit(case, start=None):
        options = {"solver": ovk.CG(tol=1e-5, rank=32), "intercept": True, "start": start}
        return ovk.fit(case.kernel(), case.data(), case.lam, **options)

    cold, warm = fit(case), fit(case, fit(first(case, 600)))
    assert_close(warm.predict(case.new), case.predict(True), 1e-3)
    assert warm.info.iterations < cold.info.iterations
    assert fit(case, cold).info.iterations <= 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"loss": ovk.losses.Huber(0.1)}, {"solver": ovk.Nystrom(12)}])
def test_a_start_changes_no_result(options):
    case = make("complete", n=60)
    arguments, options = (case.kernel(), case.data(), case.lam), options | {"intercept": True}
    cold = ovk.fit(*arguments, **options)
    fewer = ovk.dataset(case.X[:50], case.Y[:50, :2] + 3)
    other = ovk.fit(ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(2)), fewer, 0.1)
    assert_close(
        ovk.fit(*arguments, start=other, **options).predict(case.new), cold.predict(case.new), 1e-6
    )
    assert ovk.fit(*arguments, start=cold, **options).info.iterations <= 1


def test_a_start_on_other_rows_is_refused():
    case = make("complete")
    model = ovk.fit(case.kernel(), case.data(), 0.1)
    X = np.where(case.rows(5), 9, case.X)
    with pytest.raises(ValueError, match="first rows of data, but row 5 differs"):
        ovk.fit(case.kernel(), case.but(X=X).data(), 0.1, start=model)
    with pytest.raises(ValueError, match="has 24 and data only 20"):
        ovk.fit(case.kernel(), first(case, 20).data(), 0.1, start=model)


@pytest.mark.slow
def test_a_model_is_a_good_citizen():
    case, lams = make("masked"), np.array([0.1, 0.03, 0.01])

    def fit(lam, start=None):
        return ovk.fit(case.kernel(), case.data(), lam, solver=ovk.CG(), start=start)

    def step(model, lam):
        return jax.lax.cond(lam < 0.05, lambda: fit(lam, model), lambda: model), None

    model, _ = jax.lax.scan(step, fit(1.0), lams)
    assert_close(model.predict(case.new), case.predict(), 1e-6)
    assert jax.eval_shape(fit, 0.1).coef.shape == (24, 3)
    rebuilt = eqx.combine(*eqx.partition(model, eqx.is_inexact_array))
    assert_close(eqx.filter_jit(ovk.Model.predict)(rebuilt, case.new), case.predict(), 1e-6)
    exported = jax.export.export(jax.jit(lambda lam: fit(lam).predict(case.new)))(jnp.asarray(0.01))
    assert_close(exported.call(jnp.asarray(0.01)), case.predict(), 1e-6)
