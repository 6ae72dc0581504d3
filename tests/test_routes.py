"""The route that each kind of problem takes. A wrong one is still correct, and only slower."""

from unittest import mock

import jax
import numpy as np
import pytest

import ovkjax as ovk
from ovkjax._base import devices
from ovkjax._gram.operators import Structure
from ovkjax._ridge.problem import Problem
from ovkjax._solvers import plans, policy
from ovkjax._solvers.options import Options
from ovkjax._solvers.sizes import Sizes


def route_of(function, *arguments):
    """The first route that `function` settles on. It is traced up to there, and never run."""

    class Found(Exception):
        pass

    def pose(gram, weights, intercept, route, *_):
        raise Found(route.method.name)

    with (
        devices.assume(devices.cpu(2**34)),
        mock.patch.object(Problem, "pose", pose),
        pytest.raises(Found) as found,
    ):
        jax.eval_shape(function, *arguments)
    return str(found.value)


# kernel: "linear:p" has p features, and "bands:p" has them in two terms.
# layout: a number is a count of missing entries. The library rounds counts up, by under a quarter.
# n: the rows that are fitted. A sweep holds out 50 more, and has 10 values of λ.
TABLE = """
# kernel    layout    B         n     m    call      solver   route

# Cholesky factors of K: one if B is the identity, else one a task, up to one of 2,048 rows in all
rbf         complete  identity  2048  30   fit       default  task-cholesky
rbf         complete  identity  2049  30   fit       default  cg
rbf         complete  coupled   1500  3    fit       default  task-cholesky
rbf         complete  coupled   1501  3    fit       default  cg
rbf         complete  coupled   1500  9    fit       default  task-cholesky
rbf         few       identity  1000  4    fit       default  task-cholesky
rbf         third     identity  1290  4    fit       default  task-cholesky
rbf         third     identity  1291  4    fit       default  cg
rbf         third     identity  500   4    sweep     default  task-eigen
rbf         mostly    identity  500   4    fit       default  cholesky

# K's eigendecomposition, where it replaces ten of those, up to 1,500 rows or six a column solved
rbf         complete  coupled   1500  10   fit       default  eigen
rbf         complete  coupled   1501  10   fit       default  cg
rbf         complete  coupled   1800  300  fit       default  eigen
rbf         complete  coupled   1801  300  fit       default  cg
rbf         complete  coupled   1500  3    sweep     default  eigen
rbf         complete  coupled   1501  3    sweep     default  cg
rbf         complete  coupled   3000  50   sweep     default  eigen
rbf         complete  coupled   3001  50   sweep     default  cg
# With far more independent outputs than held-out rows, the columns are those rows and 8 probes
rbf         complete  identity  3480  500  sweep     default  eigen
rbf         complete  identity  3481  500  sweep     default  cg
rbf         complete  identity  3481  100  sweep     default  eigen
rbf         complete  coupled   3481  500  sweep     default  eigen

# It also serves up to 16√n missing entries, if they are a quarter of all at most
rbf         few       coupled   1500  3    fit       default  eigen
rbf         few       coupled   1501  3    fit       default  cg-joint
rbf         few       coupled   1500  3    sweep     default  eigen
rbf         512       coupled   1024  8    fit       default  eigen
rbf         513       coupled   1024  8    fit       default  cg
rbf         128       coupled   128   4    sweep-loo default  eigen
rbf         129       coupled   128   4    sweep-loo default  cholesky
# For one solve, a Cholesky factor may be cheaper than that border
rbf         128       coupled   128   4    fit       default  cholesky
rbf         47        coupled   97    2    evidence  default  cholesky

# Cholesky on up to 2,048 observed entries, or 1,000 for a grid
rbf         third     coupled   896   3    fit       default  cholesky
rbf         third     coupled   1025  3    fit       default  cg-joint
rbf         third     coupled   390   3    sweep     default  cholesky
rbf         third     coupled   501   3    sweep     default  cg-joint
rbf         mostly    coupled   896   20   fit       default  cholesky
rbf         mostly    coupled   1025  20   fit       default  cg
rbf         mostly    identity  390   20   sweep     default  cholesky
rbf         mostly    identity  501   20   sweep     default  cg
rbf         per-task  coupled   2048  3    fit       default  cholesky
rbf         per-task  coupled   2049  3    fit       default  cg-joint
rbf         per-task  identity  2049  50   fit       default  cg-joint
rbf         per-task  coupled   1000  50   sweep     default  cholesky
rbf         per-task  coupled   1001  50   sweep     default  cg-joint
sum         complete  coupled   512   4    fit       default  cholesky
sum         complete  coupled   513   4    fit       default  cg-joint
sum         complete  coupled   250   4    sweep     default  cholesky
sum         complete  coupled   251   4    sweep     default  cg-joint
sum         mostly    coupled   896   20   fit       default  cholesky
field       complete  -         1024  2    fit       default  cholesky
field       complete  -         1025  2    fit       default  cg-joint
field       complete  -         500   2    sweep     default  cholesky
field       complete  -         501   2    sweep     default  cg-joint
field       per-task  -         2000  2    fit       default  cholesky

# Feature space, with fewer features than rows: direct up to 1,000 features times tasks, or 256 for
# a grid
linear:99   complete  coupled   100   3    fit       default  feature-cholesky
linear:100  complete  coupled   100   3    fit       default  task-cholesky
linear:100  per-task  coupled   100   3    fit       default  cholesky
linear:1600 complete  coupled   1600  3    fit       default  cg
linear:20   complete  coupled   5000  50   fit       default  feature-cholesky
linear:20   complete  coupled   5000  51   fit       default  feature-cg
linear:20   complete  identity  5000  51   fit       default  feature-cg
linear:16   third     coupled   5000  16   sweep     default  feature-cholesky
linear:16   mostly    coupled   5000  17   sweep     default  feature-cg
linear:20   per-task  coupled   5000  50   fit       default  feature-cholesky
linear:20   per-task  coupled   5000  51   fit       default  feature-cg
# Unless a covariance for each task would not fit in memory: 2 MB against 32 GB
linear:500  per-task  identity  4000  1    fit       default  feature-cholesky
linear:1000 per-task  identity  4000  4000 fit       default  cg-joint

# A sum with independent tasks has a factor for each: up to those orders, or four times as large for
# more than four tasks
sum         complete  identity  2048  4    fit       default  each-cholesky
sum         complete  identity  2049  4    fit       default  cg-joint
sum         third     identity  1000  4    sweep     default  each-cholesky
sum         third     identity  1001  4    sweep     default  cg-joint
sum         complete  identity  8192  5    fit       default  each-cholesky
sum         complete  identity  8193  5    fit       default  cg-joint
sum         mostly    identity  500   4    fit       default  cholesky
sum         per-task  identity  500   4    fit       default  cholesky
sum         third     identity  9000  4    evidence  default  each-cholesky
bands:300   complete  diagonal  1000  100  fit       default  feature-each
bands:300   third     diagonal  1000  100  sweep     default  feature-each
bands:30    per-task  diagonal  1000  100  fit       default  feature-each
bands:300   third     diagonal  1000  4000 fit       default  each-thin
bands:300   complete  diagonal  1000  100  evidence  default  each-thin
bands:30    third     diagonal  100   3    loo       default  each-thin
bands:2500  complete  diagonal  1000  100  fit       default  each-cholesky
bands:2500  complete  diagonal  1000  100  loo       default  each-cholesky
bands:30    complete  coupled   1000  3    fit       default  feature-cholesky
bands:30    complete  coupled   1000  100  fit       default  feature-cg
bands:30    complete  coupled   1000  3    evidence  default  thin
# So does the evidence of one term with gaps, where the other routes would be dear
rbf         third     identity  1000  20   evidence  default  each-cholesky
rbf         third     identity  100   20   evidence  default  cholesky
linear:30   third     identity  1000  100  evidence  default  each-thin

# Leave-one-out and the evidence are exact at any size
rbf         complete  coupled   3000  3    loo       default  eigen
rbf         complete  identity  3000  3    evidence  default  eigen
rbf         complete  coupled   3000  3    sweep-loo default  eigen
rbf         513       coupled   1024  8    loo       default  eigen
rbf         third     coupled   1500  3    loo       default  cholesky
rbf         mostly    identity  1500  20   evidence  default  cholesky
rbf         per-task  coupled   3000  3    sweep-loo direct   cholesky
sum         complete  coupled   1000  3    evidence  default  cholesky
field       complete  -         1500  2    loo       default  cholesky
# They are thin where 2·entries·(features·tasks)² is at most the cube of what else is factored
linear:10   complete  coupled   73    3    loo       default  eigen
linear:10   complete  coupled   74    3    loo       default  thin
linear:10   per-task  coupled   42    3    evidence  default  cholesky
linear:10   per-task  coupled   43    3    evidence  default  thin
linear:10   complete  identity  1000  100  evidence  default  eigen
linear:10   third     coupled   1000  3    sweep-loo default  thin
linear:100  complete  coupled   100   3    loo       default  eigen

# Direct, at any size
rbf         complete  coupled   3000  3    fit       direct   task-cholesky
rbf         513       coupled   1024  8    fit       direct   eigen
rbf         third     coupled   1500  3    sweep     direct   cholesky
rbf         per-task  coupled   3000  3    fit       direct   cholesky
sum         complete  coupled   1000  3    fit       direct   cholesky
field       few       -         1500  2    fit       direct   cholesky
linear:20   complete  coupled   5000  51   fit       direct   feature-cholesky

# CG, at any size: K's factor, unless up to four coupled tasks have gaps or G is not K ⊗ B
rbf         complete  coupled   100   3    fit       cg       cg
rbf         complete  coupled   100   3    sweep     cg       cg
rbf         few       coupled   100   4    fit       cg       cg-joint
rbf         few       coupled   100   5    fit       cg       cg
rbf         third     coupled   100   4    sweep     cg       cg-joint
rbf         third     identity  100   4    fit       cg       cg
rbf         per-task  identity  100   5    fit       cg       cg-joint
sum         complete  identity  100   5    fit       cg       cg-joint
field       complete  -         100   2    fit       cg       cg-joint
linear:10   complete  coupled   100   3    fit       cg       feature-cg
linear:10   per-task  coupled   100   3    sweep     cg       feature-cg
linear:100  complete  coupled   100   3    fit       cg       cg

# Nyström, when asked for and never otherwise
rbf         complete  coupled   100   3    fit       nystrom  nystrom
rbf         third     identity  5000  3    sweep     nystrom  nystrom
rbf         complete  identity  5000  500  sweep     nystrom  nystrom
rbf         per-task  coupled   5000  50   fit       nystrom  nystrom
sum         complete  identity  100   3    fit       nystrom  nystrom
linear:10   complete  coupled   100   3    fit       nystrom  nystrom
rbf         complete  coupled   50000 3    fit       default  cg
"""
ROWS = [line.split() for line in TABLE.splitlines() if line and line[0] != "#"]
SOLVERS = {"default": None, "direct": ovk.Direct(), "cg": ovk.CG(), "nystrom": ovk.Nystrom(20)}
LAMS = np.logspace(-4, 0, 10)


def make_kernel(kind, B, m):
    if kind == "field":
        return ovk.CurlFree(ovk.RBF(1.0))
    output = ovk.OutputKernel.identity(m) if B == "identity" else ovk.OutputKernel(np.eye(m) + 1)
    output = ovk.OutputKernel.from_diagonal(np.ones(m)) if B == "diagonal" else output
    if kind == "bands":
        halves = (ovk.Columns(ovk.Linear(), slice(j, None, 2)) for j in range(2))
        return sum(ovk.Separable(half, output) for half in halves)
    kernel = ovk.Separable(ovk.Linear() if kind == "linear" else ovk.RBF(1.0), output)
    return kernel + ovk.Separable(ovk.Matern(1.0), output) if kind == "sum" else kernel


def make_data(layout, n, m, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    if layout == "per-task":
        return ovk.dataset(X, np.ones(n), task=np.arange(n) % m)
    counts = {"complete": 0, "few": 5, "third": n * m // 3, "mostly": 9 * n * m // 10}
    mask = rng.permutation(n * m).reshape(n, m) >= int(counts.get(layout, layout))
    return ovk.dataset(X, np.ones((n, m)), mask=None if mask.all() else mask)


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=[pytest.mark.slow] * (row[0] == "bands:300")) for row in ROWS],
    ids="-".join,
)
def test_route(row):
    kind, layout, B, n, m, call, solver, expected = row
    (kind, _, features), n, m, solver = kind.partition(":"), int(n), int(m), SOLVERS[solver]
    rows = np.arange(n + 50 * (call == "sweep"))

    def sweep(cv):
        return lambda *pair: ovk.sweep(*pair, LAMS, cv=cv, refit=False, solver=solver)

    calls = {
        "fit": lambda *pair: ovk.fit(*pair, 1e-2, solver=solver),
        "sweep": sweep([(rows[:n], rows[n:])]),
        "sweep-loo": sweep("loo"),
        "loo": lambda *pair: ovk.objectives.loo(*pair, 1e-2),
        "evidence": lambda *pair: ovk.objectives.evidence(*pair, 1e-2),
    }
    data = make_data(layout, len(rows), m, int(features or 2))
    assert route_of(calls[call], make_kernel(kind, B, m), data) == expected


def sizes(n, m=3, **more):
    shape = {"rows": n, "tasks": m, "width": m, "itemsize": 4, "missing": 0, "observed": n * m}
    return Sizes(**shape, structure=Structure(kronecker=True))._replace(**more)


@pytest.mark.parametrize(
    ("problem", "on_cpu", "on_gpu"),
    [
        (sizes(1000, solves=32), "eigen", "eigen"),
        (sizes(1400, solves=32), "eigen", "cg"),
        (sizes(3000, 1, structure=Structure()), "cg-joint", "cholesky"),
        (sizes(10**6), "cg", "cg"),
        (
            sizes(10**6, 15, structure=Structure(True, features=100)),
            "feature-cg",
            "feature-cholesky",
        ),
    ],
)
def test_the_policy_answers_for_a_device_that_is_not_there(problem, on_cpu, on_gpu):
    for device, name in (devices.cpu(2**34), on_cpu), (devices.gpu(60 * 2**30), on_gpu):
        assert policy.choose(problem, Options(), device).method.name == name


def test_accelerators_are_told_apart():
    def described(platform, stats):
        return devices.describe(mock.Mock(platform=platform, memory_stats=lambda: stats))

    assert described("gpu", {"bytes_limit": 2**36}) == devices.gpu(2**36)
    assert described("gpu", None) == described("gpu", {}) == devices.gpu(2**34)
    assert described("tpu", {"bytes_limit": 2**34}).fused_columns == 0
    with pytest.raises(ValueError, match=r"cannot run on Apple's Metal.*JAX_PLATFORMS=cpu"):
        described("METAL", None)


def test_a_gpu_has_limits_of_its_own():
    large, gpu = sizes(30_000, purpose="inverse"), devices.gpu(60 * 2**30)
    assert policy.choose(large, Options(), devices.cpu(60 * 2**30)).method.name == "eigen"
    with pytest.raises(ValueError, match="on a GPU stops at 23,000 rows"):
        policy.choose(large, Options(), gpu)
    alone, eight = (policy.method_for(sizes(10**6, devices=k), Options(), gpu) for k in (1, 8))
    assert 4 * 10**6 * alone.rank <= gpu.budget / 4 < 4 * 10**6 * eight.rank


@pytest.mark.slow
def test_a_result_names_its_route():
    kernel, data = make_kernel("rbf", "coupled", 3), make_data("complete", 30, 3, 2)

    def fit(solver, lam=0.1):
        return ovk.fit(kernel, data, lam, solver=solver)

    assert fit(ovk.Nystrom(5)).info.route == "nystrom"
    assert ovk.sweep(kernel, data, [0.1], cv="loo").info.route == "eigen"
    assert jax.vmap(lambda lam: fit(ovk.CG(), lam))(np.ones(2)).info.route == "cg"
    either = jax.jit(lambda c: jax.lax.cond(c, lambda: fit(ovk.CG()), lambda: fit(ovk.Direct())))
    assert either(True).info.route == "cg" != either(False).info.route
    with pytest.raises(ValueError, match="return the result from jit"):
        jax.jit(lambda: fit(None).info.route)()


BANDS = Structure(independent=True, terms=3)


@pytest.mark.parametrize(
    ("problem", "inputs", "parameters", "expected"),
    [
        (sizes(2000, 2, missing=1400, observed=2600), 2, 8, "neighbors"),
        (sizes(256, 13, missing=224, observed=3104), 1, 196, ""),  # an exact step is a few eighs
        (sizes(400, 13, missing=2600, observed=2600), 1, 196, ""),
        (sizes(1000, 100, structure=BANDS), 3, 400, "neighbors"),
        (sizes(1000, 100, structure=BANDS), 2500, 400, ""),
    ],
)
def test_neighbours_rehearse_an_exact_tuning_only_if_their_steps_are_cheaper(
    problem, inputs, parameters, expected
):
    device = devices.cpu(2**34)
    assert plans.for_evidence(problem, Options(), device) == "direct"
    assert plans.rehearsal(problem, "direct", device, inputs, parameters) == expected
