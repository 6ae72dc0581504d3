"""Maurer's Theorem 2, against dense matrices, every pattern of signs and the closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk
from ovkjax import bounds

R = 1.7
slow = pytest.mark.slow


def case_of(layout, k=rbf, **options):
    case = make(layout, weighted=False, **options).but(k=k)
    if layout != "per-task":
        return case
    task = np.maximum(case.task, np.arange(len(case.X)) % 2)  # unequal sizes
    return case.but(task=task, mask=np.eye(3, dtype=bool)[task])


def entries(case):
    """K̃ between the observed entries, and their tasks."""
    rows, task = np.nonzero(case.mask & (case.w > 0)[:, None])
    w = 1 / (len(case.B) * np.bincount(task)[task])
    return np.outer(w, w) * case.k(case.X[rows], case.X[rows], case.lengthscale), task


def dense_bound(case, q=None):
    (K, task), m = entries(case), len(case.B)
    xp = jnp if isinstance(K, jax.Array) else np
    if q is None or q == 2:
        squared = xp.sum(xp.diag(K) * (xp.diag(case.B)[task] if q is None else 1))
    else:
        blocks = [K[task == t][:, task == t] for t in range(m)]
        spread = xp.sqrt(sum(xp.trace(b) ** 2 + xp.sum(b**2) for b in blocks))
        order = np.inf if q == 1 else q / (q - 1) / 2
        squared = xp.linalg.norm(xp.linalg.eigvalsh(K), order) + spread
    return 2 * R * xp.sqrt(m * squared)


def bound(case, q=None, **options):
    if q is None:
        return bounds.rademacher(case.kernel(), case.data(), R, **options)
    return bounds.rademacher_schatten(case.kernel(), case.data(), R, q, **options)


@pytest.mark.parametrize(
    ("layout", "k"),
    [
        ("masked", rbf),
        pytest.param("per-task", linear, marks=slow),
        pytest.param("complete", rbf, marks=slow),
        pytest.param("masked", linear, marks=slow),
        pytest.param("per-task", rbf, marks=slow),
    ],
)
def test_sharp_forms_match_dense(layout, k):
    case = case_of(layout, k)
    case.w[:2] = 0
    for q in (None, 2, 4 / 3, 1.2, 1):
        assert_close(bound(case, q), dense_bound(case, q))


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_vmap_sweeps_q(dtype):
    case, proved, unproved = case_of("masked"), [1, 1.2, 4 / 3, 2], [0.5, 1.5, 2.5, np.nan]
    kernel, data, qs = case.kernel(), case.data(), np.array(proved + unproved, dtype)
    swept = jax.jit(jax.vmap(lambda q: bound(case, q)))(qs)
    assert_close(swept[:4], np.array([dense_bound(case, q) for q in proved]), 1e-6)
    assert np.isnan(swept[4:]).all()

    def expected(q):
        return bounds.expected_rademacher_schatten(np.full(8, 1 / 8), np.full(3, 24), R, q)

    def estimated(q):
        return bounds.estimate_rademacher(kernel, data, R, q=q, draws=4).value

    for function, valid in (expected, proved), (estimated, [*proved, 1.5]):
        swept = jax.vmap(function)(np.array([*valid, 2.5], dtype))
        assert_close(swept[:-1], np.array([function(q) for q in valid]), 1e-6)
        assert np.isnan(swept[-1])
    with pytest.raises(NotImplementedError, match="q has no derivative"):
        jax.grad(expected)(1.2)


def test_printed_forms():
    case = case_of("complete")
    covariance = np.linalg.eigvalsh(rbf(case.X, case.X, 1.3)) / 24
    factor = 2 * R / np.sqrt(24)
    assert_close(bound(case, sharp=False), factor * np.sqrt(np.trace(case.B) / 3))
    for q, order in [(4 / 3, 2), (1, np.inf)]:
        expected = factor * np.sqrt(np.linalg.norm(covariance, order) + np.sqrt(2 / 3))
        assert_close(bound(case, q, sharp=False), expected)


def test_graph_bounds_and_the_mean_coupling():
    data, factor = case_of("complete").data(), 2 * R / np.sqrt(24)

    def both(output):
        kernel = ovk.Separable(ovk.RBF(1.0), output)
        return [
            f(kernel, data, R, sharp=False) for f in (bounds.rademacher, bounds.rademacher_graph)
        ]

    def expected(second, third, eta=0.4):
        three = (1 / (second + eta) + 1 / (third + eta) + 1 / eta) / 3
        return [factor * np.sqrt(three), factor * np.sqrt(1 / second + 1 / (3 * eta))]

    path = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])  # its Laplacian's spectrum is 0, 1, 3
    assert_close(both(ovk.OutputKernel.from_graph(path, 0.4)), expected(1, 3))
    assert_close(both(ovk.OutputKernel.from_graph(np.full((3, 3), 2 / 3), 0.4)), expected(2, 2))
    assert_close(both(ovk.OutputKernel.mean_coupled(3, 2.0, 0.4)), expected(2, 2))
    with pytest.raises(ValueError, match="connected"):
        both(ovk.OutputKernel.from_graph(path * np.outer([1, 1, 0], [1, 1, 0]), 0.4))
    with pytest.raises(ValueError, match="from_graph"):
        both(ovk.OutputKernel(np.eye(3)))


def test_the_sphere():
    k, d, n, m = 40, 3, 50, 200
    sphere, sizes = np.full(k, 1 / k), np.full(m, n)

    def closed(p, m=m):
        power = 1 - 2 / p
        return 2 * R / np.sqrt(n) * np.sqrt((d / k) ** power + d**power * np.sqrt(3 / m))

    for p in (4, 7, np.inf):
        q = 1 / (1 - 1 / p)
        assert_close(bounds.expected_rademacher_rank(sphere, sizes, R, d, q=q).value, closed(p))
    radius = R * d**0.25
    assert_close(bounds.expected_rademacher_schatten(sphere, sizes, radius), closed(4))
    best, p = bounds.expected_rademacher_rank(sphere, sizes, R, d), 4 / np.linspace(1e-9, 1, 10**5)
    assert_close(best.value, closed(p).min())
    assert_close(1 / (1 - 1 / best.q), p[closed(p).argmin()], 1e-3)
    many = bounds.expected_rademacher_rank(sphere, np.full(10**6, n), R, d)
    assert many.q == 1
    assert_close(many.value, closed(np.inf, 10**6))
    assert bounds.expected_rademacher_rank(sphere, sizes, R, rank=k).q == 2
    with pytest.raises(ValueError, match="sum to at most 1"):
        bounds.expected_rademacher_schatten(2 * sphere, sizes, R)


def test_expected_form_holds_for_unequal_sizes():
    rng, sizes = np.random.default_rng(0), np.tile([2, 5, 30], 20)
    task = np.repeat(np.arange(60), sizes)
    X = rng.normal(size=(200, len(task), 8))  # symmetric, so the signs are drawn already
    X /= np.linalg.norm(X, axis=2, keepdims=True)
    norms = np.linalg.norm(np.eye(60)[task].T / (60 * sizes[:, None]) @ X, 2, axis=(1, 2))
    value = bounds.expected_rademacher_schatten(np.full(8, 1 / 8), sizes, R, q=1)
    assert 0.5 * value < 2 * R * np.sqrt(60) * norms.mean() < value


@slow
def test_best_exponent_and_its_gradient():
    case = make("complete", m=40, weighted=False).but(lengthscale=0.3)

    def best(scale):
        return bounds.rademacher_rank(case.but(lengthscale=scale).kernel(), case.data(), R, 2)

    found = best(0.3)
    assert 1 < found.q < 4 / 3
    for q in (1, found.q - 0.01, found.q + 0.01, 4 / 3, 2):
        assert found.value < dense_bound(case, float(q)) * 2 ** (1 / q - 0.5)
    assert_close(found.value, dense_bound(case, float(found.q)) * 2 ** (1 / found.q - 0.5))
    slope = (best(0.30001).value - best(0.29999).value) / 2e-5
    assert_close(jax.grad(lambda scale: best(scale).value)(0.3), slope, 1e-6)


@pytest.mark.parametrize("q", [None, 4 / 3, pytest.param(1.2, marks=slow), 1])
def test_gradients_with_repeated_rows(q):
    case = case_of("masked")
    case.X[1] = case.X[0]
    ours, dense = (
        jax.jit(jax.grad(lambda B, s, f=f: f(case.but(B=B, lengthscale=s), q), (0, 1)))
        for f in (bound, dense_bound)
    )
    for B in (np.eye(3), np.eye(3) + 0.3, np.ones((3, 3))):
        assert_close(ours(B, 1.3), dense(B, 1.3))


@slow
def test_second_derivative_of_the_tiled_bound():
    case = case_of("masked")
    K, task = entries(case.but(k=lambda X, Z, _: ((X[:, None] - Z[None]) ** 2).sum(-1)))
    w = 1 / (3 * np.bincount(task)[task])

    def dense(scale):
        squares = np.outer(w, w) ** 2 * jnp.exp(-K / np.outer(w, w) / scale**2)
        spread = np.sum(np.bincount(task, w**2) ** 2) + jnp.sum(squares * (task[:, None] == task))
        return 2 * R * jnp.sqrt(3 * (jnp.sqrt(squares.sum()) + jnp.sqrt(spread)))

    ours = jax.hessian(lambda scale: bound(case.but(lengthscale=scale), 4 / 3))
    assert_close(ours(1.3), jax.jit(jax.hessian(dense))(1.3))


def test_second_derivatives_raise_where_they_could_be_wrong():
    case, sizes = case_of("complete"), np.full(50, 9)

    def kernel(scale):
        return case.but(lengthscale=scale).kernel()

    for of in (
        lambda s: bounds.rademacher_schatten(kernel(s), case.data(), R, q=1),
        lambda s: bounds.estimate_rademacher(kernel(s), case.data(), R, q=1).value,
        lambda s: bounds.expected_rademacher_rank(s * np.full(9, 0.05), sizes, R, 2).value,
    ):
        with pytest.raises(NotImplementedError, match="first derivative only"):
            jax.eval_shape(jax.hessian(of), 1.3)


@pytest.mark.parametrize("options", [{}, {"q": 1.5}, {"q": 1}, {"rank": 2}], ids=str)
def test_monte_carlo_matches_every_pattern_of_signs(options):
    case = case_of("per-task", linear, n=10, d=4, seed=1)
    signs = np.array(list(itertools.product([-1, 1], repeat=10)))
    W = np.einsum("si,it,ip->stp", signs, case.mask / (3 * case.mask.sum(0)), case.X / 1.3)
    s = np.linalg.svd(W if options else np.linalg.cholesky(case.B).T @ W, compute_uv=False)
    order = {None: 2, 1.5: 3, 1: np.inf}[options.get("q")]
    suprema = 2 * R * np.sqrt(3) * np.linalg.norm(s[:, : options.get("rank")], order, axis=1)
    estimate = bounds.estimate_rademacher(case.kernel(), case.data(), R, draws=20_000, **options)
    assert abs(estimate.value - suprema.mean()) < 4 * estimate.standard_error
    assert_close(estimate.standard_error, suprema.std() / np.sqrt(20_000), 0.05)


def random_problem(family, layout, rng, n=48, m=8):
    """Its k(x, x) is at most 1, and half of them have tasks of equal size."""
    X, equal = rng.normal(size=(n, 6)) * rng.uniform(0, 1, (1, 6)), rng.random() < 0.5
    X /= np.linalg.norm(X, axis=1).max()
    task = np.arange(n) % m
    if not equal:
        task[m:] = rng.choice(m, n - m, p=rng.dirichlet(np.ones(m)))
    if layout == "per-task":
        data = ovk.dataset(X, np.zeros(n), task=task)
    else:
        own = np.eye(m, dtype=bool)[task]
        data = ovk.dataset(X, np.zeros((n, m)), mask=own | np.roll(own, 1, axis=1))
    k = family(1 + rng.random() if family is ovk.Linear else 10 ** rng.uniform(-2, 1))
    edges = rng.exponential(size=(m, m)) ** 3
    graph = ovk.OutputKernel.from_graph(edges + edges.T, 10 ** rng.uniform(-2, 1))
    free = ovk.OutputKernel.from_factor(rng.normal(size=(m, 3)) * rng.integers(0, 2, (m, 1)))
    return ovk.Separable(k, graph), ovk.Separable(k, free), data, equal


@slow
@pytest.mark.parametrize(("family", "layout"), [(ovk.Linear, "per-task"), (ovk.RBF, "masked")])
def test_complexity_is_below_sharp_is_below_printed(family, layout):
    def rank(*arguments, **options):
        return bounds.rademacher_rank(*arguments, **options).value

    rng = np.random.default_rng(0)
    for seed in range(25):
        graph, free, data, equal = random_problem(family, layout, rng)
        for kernel, function, options in [
            (free, bounds.rademacher, {}),
            (graph, bounds.rademacher, {}),
            (graph, bounds.rademacher_graph, {}),
            (free, bounds.rademacher_schatten, {"q": 4 / 3}),
            (free, bounds.rademacher_schatten, {"q": 1}),
            (free, rank, {"rank": 1}),
        ]:
            sharp = function(kernel, data, R, **options)
            drawn = bounds.estimate_rademacher(kernel, data, R, key=jax.random.key(seed), **options)
            assert drawn.value - 4 * drawn.standard_error <= sharp * (1 + 1e-12)
            if equal:
                assert sharp <= function(kernel, data, R, sharp=False, **options) * (1 + 1e-12)


def test_sums_of_kernels_have_the_first_bound_only():
    first, second = case_of("masked"), case_of("masked", linear).but(B=np.eye(3))
    kernel, data = first.kernel() + second.kernel(), first.data()
    expected = np.hypot(dense_bound(first), dense_bound(second))
    assert_close(bounds.rademacher(kernel, data, R), expected)
    with pytest.raises(ValueError, match="Separable"):
        bounds.rademacher_schatten(kernel, data, R)


def test_balanced_weights_change_nothing():
    case = case_of("per-task")
    data = ovk.dataset(case.X, np.zeros(24), task=case.task, weights="balanced")
    assert_close(bounds.rademacher(case.kernel(), data, R), dense_bound(case))


@slow
def test_float32_over_several_tiles():
    case = case_of("per-task", n=1500)
    K, task = entries(case)
    spread = sum(np.diag(K)[task == t].sum() ** 2 for t in range(3))
    spread += np.sum(K**2 * (task[:, None] == task))
    value = bounds.rademacher_schatten(case.kernel(), case.data(np.float32), R)
    assert value.dtype == np.float32
    assert_close(value, 2 * R * np.sqrt(3 * (np.linalg.norm(K) + np.sqrt(spread))), 1e-5)


@slow
def test_float32_sums_do_not_drift_over_many_rows():
    n = 1_000_000
    data = ovk.dataset(np.ones(n, np.float32), np.zeros(n, np.float32), task=np.arange(n) % 2)
    kernel = ovk.Separable(ovk.Linear(), ovk.OutputKernel.identity(2))
    assert_close(bounds.rademacher_schatten(kernel, data, R), 2 * R * np.sqrt(4 / n), 1e-4)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (make("complete"), {}, "weights must not differ"),
        (case_of("masked").but(mask=np.tile([True, True, False], (24, 1))), {}, "no rows"),
        (case_of("per-task"), {"sharp": False}, "equal size"),
        (case_of("complete", linear), {"sharp": False}, r"k\(x, x\) ≤ 1"),
        (case_of("complete"), {"q": 1.5}, "proved for q"),
        (case_of("complete"), {"q": 0.5}, "from 1 to 2"),
    ],
)
def test_refusals(case, options, message):
    with pytest.raises(ValueError, match=message):
        bound(case, **options)


def test_traced_bad_input_is_nan():
    case = case_of("complete")

    @jax.jit
    def values(w, scale, radius):
        moved = case.but(w=w, lengthscale=scale)
        functions = bounds.rademacher, bounds.rademacher_schatten
        return jnp.stack([f(moved.kernel(), moved.data(), radius) for f in functions])

    assert np.isfinite(values(case.w, 1.0, 1.0)).all()
    for bad in [(np.arange(24.0), 1.0, 1.0), (case.w, -1.0, 1.0), (case.w, 1.0, -1.0)]:
        assert np.isnan(values(*bad)).all()
