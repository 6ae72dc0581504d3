"""Run by test_sharding.py on four CPU devices: arrays and meshes that the caller has placed."""

import re

import jax

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)

import numpy as np  # noqa: E402
import pytest  # noqa: E402
from jax import P  # noqa: E402
from jax.sharding import AxisType  # noqa: E402
from reference import assert_close, linear, make  # noqa: E402

import ovkjax as ovk  # noqa: E402

BOTH = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])


def mesh_of(kind, name="data"):
    return jax.make_mesh((4,), (name,), axis_types=(kind,))


def split(mesh, *arrays):
    return jax.device_put(arrays, jax.NamedSharding(mesh, P(mesh.axis_names)))


def predict(case, X, Y, mask, task, new, **options):
    if case.task is None:
        data = ovk.dataset(X, Y, mask=mask, weights=case.w)
    else:
        data = ovk.dataset(X, (Y * mask).sum(1), task=task, weights=case.w, num_tasks=3)
    return ovk.fit(case.kernel(), data, case.lam, intercept=True, **options).predict(new)


@BOTH
@pytest.mark.parametrize(
    ("layout", "solver", "jitted"),
    [
        ("complete", ovk.CG(rank=8), True),
        ("complete", None, False),
        ("masked", ovk.CG(rank=8, memory=0), False),
        ("per-task", ovk.CG(rank=8), False),
    ],
)
def test_rows_split_by_the_caller(kind, layout, solver, jitted):
    case, mesh = make(layout, n=36), mesh_of(kind)
    task = np.zeros(36, int) if case.task is None else case.task
    arrays = split(mesh, case.X, case.Y, case.mask, task, case.X[:8] + 0.1)

    def run(*arrays):
        return predict(case, *arrays, solver=solver)

    expected = case.predict(True, case.X[:8] + 0.1)
    assert_close((jax.jit(run) if jitted else run)(*arrays), expected)
    with jax.set_mesh(mesh):
        assert_close((jax.jit(run) if jitted else run)(*arrays), expected)


@pytest.mark.parametrize(("kind", "name"), [(AxisType.Explicit, "data"), (AxisType.Auto, "rows")])
def test_no_device_holds_the_whole_kernel_matrix_or_preconditioner(kind, name):
    case = make("complete", n=52)

    def run(X, Y):
        model = ovk.fit(case.kernel(), ovk.dataset(X, Y), case.lam, solver=ovk.CG(rank=7))
        return model.predict(X)

    text = jax.jit(run).lower(*split(mesh_of(kind, name), case.X, case.Y)).compile().as_text()
    assert "f64[13,52]" in text
    assert "f64[7,13]" in text
    assert not re.search(r"f64\[(52|7),52\]", text)


@BOTH
def test_other_entry_points_under_a_mesh(kind):
    case, mesh = make("complete", n=36), mesh_of(kind)

    def results(X, Y):
        data = ovk.dataset(X, Y)
        path = ovk.sweep(case.kernel(), data, [1e-9, 1e-3, 10], cv=3, solver=ovk.CG(rank=8))
        learned = ovk.learn_output_kernel(case.kernel(), data, 1e-2, progress=False)
        slope = jax.grad(lambda lam: ovk.objectives.evidence(case.kernel(), data, lam))(1e-2)
        hinge = ovk.fit(case.kernel(), ovk.dataset(X, 2.0 * (Y > 0) - 1), 1e-2, loss="hinge")
        on_centers = ovk.fit(case.kernel(), data, 1e-2, solver=ovk.Nystrom(9))
        predicted = hinge.predict(case.new), on_centers.predict(case.new)
        product = ovk.gram(case.kernel(), data).matvec(Y)
        return path.errors[1:], learned.objective, slope, predicted, product

    expected = results(case.X, case.Y)
    with jax.set_mesh(mesh):
        assert_close(results(*split(mesh, case.X, case.Y)), expected, 1e-6)


@BOTH
def test_the_solvers_mesh_under_the_callers(kind):
    case, mesh = make("complete", n=37), mesh_of(kind)
    with jax.set_mesh(mesh):
        model = ovk.fit(case.kernel(), case.data(), case.lam, solver=ovk.CG(rank=8, mesh=mesh))
        assert_close(model.predict(case.new), case.predict())


@BOTH
def test_a_grid_whose_axis_is_split(kind):
    case, lams = make("complete"), np.logspace(-3, 0, 8)
    run = jax.vmap(lambda lam: ovk.fit(case.kernel(), case.data(), lam).predict(case.new))
    expected = np.stack([case.but(lam=lam).predict() for lam in lams])
    with jax.set_mesh(mesh := mesh_of(kind)):
        assert_close(jax.jit(run)(*split(mesh, lams)), expected)


@pytest.mark.parametrize(
    ("layout", "changes", "solver"),
    [
        ("complete", {}, ovk.CG(rank=8)),
        ("few-missing", {}, None),
        ("masked", {}, None),
        ("per-task", {"k": linear}, None),
    ],
)
def test_fits_and_their_gradient_inside_shard_map(layout, changes, solver):
    case, lams = make(layout).but(**changes), np.logspace(-3, 0, 8)

    def ours(lam, s):
        kernel = case.but(lengthscale=s).kernel()
        return ovk.fit(kernel, case.data(), lam, solver=solver).predict(case.new).sum()

    def dense(lam, s):
        return case.but(lam=lam, lengthscale=s).predict().sum()

    specs = {"mesh": mesh_of(AxisType.Auto), "in_specs": (P("data"), P()), "out_specs": P("data")}
    each = jax.shard_map(jax.vmap(ours, (0, None)), **specs)
    for found, expected in zip(
        *(
            jax.jit(jax.value_and_grad(lambda *a, f=f: f(*a).sum(), (0, 1)))(lams, 1.3)
            for f in (each, jax.vmap(dense, (0, None)))
        ),
        strict=True,
    ):
        assert_close(found, expected)


def test_sweeps_and_learning_inside_shard_map():
    case, scales = make("complete", n=70), np.array([0.5, 1.0, 1.5, 2.0])

    def run(s):
        kernel, data = case.but(lengthscale=s).kernel(), case.data()
        solver = ovk.CG(rank=8, basis=32)
        return (
            ovk.sweep(kernel, data, [1e-6, 1e-2, 1e3], cv=2, solver=solver, refit=False).errors[1:],
            ovk.learn_output_kernel(kernel, data, 1e-2, tol=1e-7).objective,
            ovk.tune(kernel, data, 1e-2, fixed=["input", "output"], tol=1e-7).objective,
            ovk.fit(kernel, case.but(Y=np.sign(case.Y)).data(), 1e-2, loss="logistic").coef,
        )

    specs = {"mesh": mesh_of(AxisType.Auto), "in_specs": P("data"), "out_specs": P("data")}
    found = jax.jit(jax.shard_map(jax.vmap(run), **specs))(scales)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[2], found), run(1.5), 1e-6)


@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
def test_kernels_that_are_not_separable(layout):
    case = make(layout, n=37, m=2)

    def run(lengthscale, solver):
        kernel = ovk.CurlFree(ovk.RBF(lengthscale)) + case.kernel()
        return ovk.fit(kernel, case.data(), case.lam, solver=solver).predict(case.new).sum()

    both = jax.jit(jax.value_and_grad(run))
    solver = ovk.CG(tol=1e-11, rank=8, mesh=mesh_of(AxisType.Explicit))
    assert_close(both(1.1, solver), both(1.1, ovk.Direct()))


def test_arrays_stay_on_their_device():
    case, device = make("masked"), jax.devices()[2]
    X, Y, mask = jax.device_put((case.X, np.where(case.mask, case.Y, 0), case.mask), device)
    data = ovk.dataset(X, Y, mask=mask, weights=case.w)
    X.delete()  # as donating it would
    X = data.X
    model = ovk.fit(case.kernel(), data, case.lam)
    assert model.coef.devices() == model.predict(case.new).devices() == {device}
    assert_close(model.predict(case.new), case.predict())
    # They are still checked, inside jit too.
    with pytest.raises(ValueError, match="X holds NaN"):
        ovk.dataset(X * np.nan, Y)
    gaps = jax.device_put(np.where(case.mask, case.Y, np.nan), device)
    assert_close(jax.jit(lambda: ovk.dataset(X, gaps).mask)(), case.mask)
    with pytest.warns(UserWarning, match="1 of the 3 tasks have no rows, the first being task 1"):
        ovk.dataset(X[:2], Y[:2, 0], task=jax.device_put(np.array([0, 2]), device))


def test_arrays_on_different_devices_are_brought_together():
    case, mesh = make("complete", n=36, weighted=False), mesh_of(AxisType.Explicit)
    kernel, expected = case.kernel(), case.predict()

    def on(array, i):
        return jax.device_put(array, jax.devices()[i])

    data, (rows,) = ovk.dataset(on(case.X, 1), on(case.Y, 2)), split(mesh, case.X)
    for own, solver in (data, None), (data, ovk.CG(mesh=mesh)), (ovk.dataset(rows, case.Y), None):
        assert_close(
            ovk.fit(kernel, own, case.lam, solver=solver).predict(on(case.new, 3)), expected
        )
    assert_close(ovk.RBF()(on(case.X, 1), on(case.X, 2)), ovk.RBF()(case.X))
    slope = jax.grad(lambda lam: ovk.fit(kernel, data, lam).coef.sum())
    assert_close(slope(on(0.1, 0)), slope(0.1))
    ovk.check_kernel(kernel, rows)
    (task,) = split(mesh, np.arange(4) % 3)
    found = ovk.fit(kernel, case.data(), case.lam).predict(case.X[:4], task)
    assert_close(found, case.predict(at=case.X[:4])[np.arange(4), np.arange(4) % 3])


def test_new_sizes_compile_nothing_on_another_device():
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if "backend_compile" in event else None
    )
    device = jax.devices()[1]
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(2))
    for n in (50, 41):
        X = np.random.default_rng(0).normal(size=(n, 2))
        data, new = jax.device_put((ovk.dataset(X, np.sin(X)), X[: n // 4]), device)
        compilations.clear()
        post = ovk.posterior(kernel, data, 1e-2)
        results = post.model.coef, post.model.predict(new), post.variance(new)
        assert all(result.devices() == {device} for result in results)
        assert bool(compilations) == (n == 50)
