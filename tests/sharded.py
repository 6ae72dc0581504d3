"""Run by test_sharding.py, in processes of their own: sharded fits against the dense solve."""

import re
import sys

import jax

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2 if len(sys.argv) > 1 else 4)
if len(sys.argv) > 1:
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[1]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )

import numpy as np  # noqa: E402
from reference import assert_close, make  # noqa: E402
from test_nystrom import on_centers  # noqa: E402

import ovkjax as ovk  # noqa: E402

mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
Z = make("complete").X[:6]
for layout, solver in [
    ("complete", ovk.CG(tol=1e-11, rank=6, mesh=mesh)),
    ("per-task", ovk.CG(tol=1e-11, rank=6, memory=0, mesh=mesh)),
    ("masked", ovk.Nystrom(Z, tol=1e-11, mesh=mesh)),
]:
    case = make(layout, n=37)
    exact = case.but(k=on_centers(Z)) if isinstance(solver, ovk.Nystrom) else case

    def ours(arrays, case=case, solver=solver):
        c = case.but(**arrays)
        return (
            ovk.fit(c.kernel(), c.data(), c.lam, solver=solver, intercept=True).predict(c.new).sum()
        )

    def dense(arrays, case=exact):
        return case.but(**arrays).predict(True).sum()

    compiled = jax.jit(jax.value_and_grad(ours)).lower(case.arrays()).compile()
    assert re.search(r"f64\[(1,)?10,(37|6)\]", compiled.as_text()), "a device's share of K"
    assert not re.search(r"f64\[(\d+,)?(37|40|4,10),37\]", compiled.as_text()), "the whole of K"
    assert_close(compiled(case.arrays()), jax.jit(jax.value_and_grad(dense))(case.arrays()))

# Eagerly, over a grid, from an input that is itself spread over the devices.
case, lams = make("complete", n=36), np.array([1e-9, 1e-3, 10])
rows = jax.NamedSharding(mesh, jax.P(("a", "b")))
X = jax.make_array_from_callback(case.X.shape, rows, lambda index: case.X[index])
data = ovk.dataset(X, case.Y, weights=case.w)
path = ovk.sweep(case.kernel(), data, lams, cv=3, solver=ovk.CG(mesh=mesh))
assert_close(path.model.predict(case.new), case.but(lam=1e-3).predict())
print("agreed")
