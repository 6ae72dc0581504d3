"""Tuning, against scikit-learn's Gaussian process and SciPy's optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, dense_evidence, make, rbf
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import ovkjax as ovk

Output, slow = ovk.OutputKernel, pytest.mark.slow
PATH = np.array([[0, 1.0, 0], [1, 0, 2], [0, 2, 0]])
OUTPUTS = {
    "identity": Output.identity(3),
    "diagonal": Output.from_diagonal([1.0, 2.0, 0.0]),
    "full": Output(np.diag([1, 100, 1e4]) + 0.5),
    "singular": Output(np.ones((3, 3))),
    "coupling": Output.from_coupling(np.eye(3) + 0.5),
    "factor": Output.from_factor([[1.0], [2.0], [-1.0]], [0.1, 0.2, 0.3]),
    "graph": Output.from_graph(PATH, 0.1),
    "mean": Output.mean_coupled(3, 2.0, 0.1),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_unconstrain_returns_and_stays_valid(name):
    kernel = ovk.Separable(2.0 * ovk.Matern([1.0, 3.0]) + ovk.Periodic(period=1.0), OUTPUTS[name])
    params, rebuild = ovk.unconstrain(kernel)
    assert_close(rebuild(params), kernel)
    moved = rebuild(
        jax.tree.map(lambda p: p - 3 * np.cos(np.arange(p.size)).reshape(p.shape), params)
    )
    assert jax.tree.structure(moved) == jax.tree.structure(kernel)
    assert all(np.all(holds) for holds, _ in moved._conditions())
    if name == "graph":
        assert (np.asarray(moved.output.parameters["edge_weights"] > 0) == (PATH > 0)).all()


def test_fixed_names():
    kernel = ovk.Separable(ovk.RBF(), OUTPUTS["mean"]) + ovk.Separable(ovk.RBF(), OUTPUTS["full"])
    params, _ = ovk.unconstrain(kernel, fixed=["0.input", "eta", "1.output"])
    assert sorted(params) == ["0.output.c", "1.input.lengthscale"]
    with pytest.raises(ValueError, match=r"'length'.*0\.input\.lengthscale"):
        ovk.unconstrain(kernel, fixed="length")


def test_evidence_finds_scikit_learns_optimum_in_any_units():
    case = make("complete", n=40, m=1, weighted=False)
    gp = GaussianProcessRegressor(1.0 * kernels.RBF([1.3, 1.3]) + kernels.WhiteKernel(0.1), alpha=0)
    best = gp.fit(case.X, case.Y).kernel_
    kernel = ovk.Separable(ovk.RBF([1.3, 1.3]), Output.identity(1))
    for unit in (1, 100):
        tuned = ovk.tune(kernel, case.but(Y=unit * case.Y).data(), 1e-2, tol=1e-7)
        assert tuned.converged
        assert_close(tuned.kernel.input.lengthscale, best.k1.k2.length_scale, 1e-3)
        assert_close(40 * tuned.lam, best.k2.noise_level / best.k1.k1.constant_value, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["loo", "holdout"])
def test_validation_errors_reach_scipys_optimum_in_any_units(objective):
    case, train, test = make("per-task", n=30, m=2), np.arange(20), np.arange(20, 30)
    options = {"cv": [(train, test)], "solver": ovk.CG(memory=0)} if objective == "holdout" else {}

    def error(p):
        c = case.but(lengthscale=np.exp(p[0]), lam=np.exp(p[1]))
        squares, weights = c.held_out([(c.rows(train), c.rows(test))]) if options else c.loo()
        return squares.sum() / weights.sum()

    best = minimize(error, np.log([1.3, 1e-2]), method="Nelder-Mead", tol=1e-7)
    for unit in (1, 100):
        data = case.but(Y=unit * case.Y).data()
        tuned = ovk.tune(case.kernel(), data, 1e-2, objective=objective, fixed="output", **options)
        assert_close(tuned.objective, best.fun * unit**2, 1e-6)
        assert_close(np.log([tuned.kernel.input.lengthscale, tuned.lam]), best.x, 1e-3)
        assert_close(tuned.kernel.output.matrix, case.B)


@pytest.mark.slow
@pytest.mark.parametrize("output", [Output(np.eye(3)), Output.from_factor(np.zeros((3, 1)), 1.0)])
def test_correlations_are_found_in_the_eigenbasis_of_a_fixed_input(output):
    case = make("complete", n=40)
    noise = np.random.default_rng(0).normal(0, 0.1, (40, 3))
    case = case.but(Y=case.Y[:, :1] * np.array([[1, -1, 1]]) + noise)
    case.w[0] = 0
    tuned = ovk.tune(
        case.kernel(output), case.data(), np.full(3, 1e-2), fixed="input", intercept=True
    )
    B = tuned.kernel.output.matrix
    assert B[0, 1] < -0.9 * np.sqrt(B[0, 0] * B[1, 1])
    assert tuned.kernel.input.lengthscale == 1.3
    at_best = ovk.objectives.evidence(tuned.kernel, case.data(), tuned.lam, intercept=True)
    assert_close(tuned.objective, at_best)
    best = case.but(B=np.asarray(B), lam=np.asarray(tuned.lam))
    assert_close(tuned.model.predict(case.new), best.predict(True))


@pytest.mark.slow
def test_a_penalty_on_a_sum_of_kernels_under_jit():
    case = make("masked")
    kernel = case.kernel(OUTPUTS["mean"]) + ovk.Separable(ovk.Linear(), OUTPUTS["factor"])

    def penalty(output):
        return 0.02 * ovk.penalties.TraceInverse()(output)

    def total(k):
        evidence = ovk.objectives.evidence(k, case.data(), 1e-2)
        return evidence + sum(penalty(term.output) for term in k.terms)

    tuned = jax.jit(lambda k: ovk.tune(k, case.data(), 1e-2, penalty=penalty))(kernel)
    assert tuned.converged
    assert tuned.lam == 1e-2
    params, rebuild = ovk.unconstrain(tuned.kernel)
    grad = jax.jit(jax.grad(lambda p: total(rebuild(p))))(params)
    assert max(np.abs(g).max() for g in jax.tree.leaves(grad)) < 1e-3


def test_a_deep_kernel_trains_in_a_loop_of_ones_own():
    case = make("complete", n=40)
    weights = np.random.default_rng(0).normal(size=(2, 4))
    deep = ovk.Features(ovk.RBF(1.0), lambda W, X: jnp.tanh(X @ W), weights)
    params, rebuild = ovk.unconstrain(ovk.Separable(deep, Output.identity(3)))
    optimizer, data = optax.adam(0.05), case.data()

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(lambda p: ovk.objectives.evidence(rebuild(p), data, 1e-3))(
            params
        )
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(params, updates), state, value

    params, state, first = step(params, optimizer.init(params))
    for _ in range(50):
        params, state, last = step(params, state)
    assert last < first - 0.1
    assert np.abs(rebuild(params).input.params - weights).max() > 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "mll"}, "objective must be"),
        ({"cv": 3}, "only to"),
        ({"objective": "loo", "solver": ovk.CG()}, "exact factorisation"),
        ({"fixed": ["input", "output", "lam"]}, "nothing to tune"),
        ({"fixed": "output", "penalty": ovk.penalties.TraceInverse()}, "no free parameters"),
        ({"optimizer": "adam"}, "optax"),
    ],
)
def test_bad_arguments(options, message):
    case = make("complete")
    with pytest.raises(ValueError, match=message):
        ovk.tune(case.kernel(), case.data(), 1e-2, **options)


@pytest.mark.slow
def test_a_lengthscale_with_no_gradient_finds_the_same_optimum():
    case = make("complete", n=40, m=1)
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.identity(1))

    def tuned(unit, **options):
        return ovk.tune(kernel, case.but(X=unit * case.X).data(), 1e-2, **options)

    units = np.array([1e4, 1e-6, 3])
    batch = jax.vmap(lambda unit: tuned(unit, tol=1e-8))(units)
    assert batch.converged.all()
    best = tuned(1, tol=1e-8).kernel.input.lengthscale
    assert_close(batch.kernel.input.lengthscale / units, np.full(3, best), 1e-5)
    assert tuned(1e4, fixed="lengthscale").converged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "rank"),
    [("evidence", 1), pytest.param("evidence", 2, marks=slow), pytest.param("loo", 0, marks=slow)],
)
def test_derivatives_through_the_optimum_equal_finite_differences(objective, rank):
    case, rng = make("complete", n=40, m=2), np.random.default_rng(1)
    signal = np.sin(case.X) if rank != 1 else np.sin(case.X[:, :1] + case.X[:, 1:]) * [[1, -2]]
    # The noise has no smooth part, which B would take for a second signal.
    rough = np.linalg.eigh(rbf(case.X, case.X, 1.0))[1][:, :24]
    # Leave-one-out would interpolate such noise, and find no optimum.
    noise = rough @ rng.normal(size=(24, 2)) if rank else rng.normal(size=(40, 2))
    case = case.but(Y=signal + 0.1 * noise, lengthscale=np.ones(2))
    change = {
        "X": rng.normal(size=(40, 2)),
        "Y": rng.normal(size=(40, 2)),
        "w": rng.normal(size=40),
    }

    def results(t):
        moved = case.but(**{name: getattr(case, name) + t * v for name, v in change.items()})
        kernel = moved.kernel(None if rank else Output.identity(2))
        lam = None if rank else 1e-2
        tuned = ovk.tune(kernel, moved.data(), lam, objective=objective, tol=1e-10, intercept=True)
        B, lengthscale = tuned.kernel.output.matrix, tuned.kernel.input.lengthscale
        return tuned.model.predict(case.new), lengthscale, B / tuned.lam.mean(), tuned.objective

    along = jax.jit(lambda t: jax.jvp(results, (t,), (1.0,)))
    found, slopes = along(0.0)
    spectrum = np.linalg.eigvalsh(found[2])
    assert (spectrum[0] < 1e-8 * spectrum[1]) == (rank == 1)
    expected = jax.tree.map(lambda a, b: (a - b) / 2e-5, along(1e-5)[0], along(-1e-5)[0])
    assert_close(slopes, expected, 1e-4)
    if rank == 2:
        assert_close(jax.grad(lambda t: results(t)[0].sum())(0.0), expected[0].sum(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["complete", pytest.param("per-task", marks=slow)])
def test_the_estimated_evidence_ends_near_the_exact_optimum(layout):
    case = make(layout, n=240).but(lengthscale=np.ones(2))
    kernel, data = case.kernel(), case.data()
    exact = ovk.tune(kernel, data, intercept=True)
    tuned = ovk.tune(kernel, data, intercept=True, solver=ovk.CG(rank=16, memory=0))
    assert tuned.converged
    assert tuned.model.info.route.startswith("cg")
    assert tuned.steps <= 12
    there = dense_evidence(
        case.but(
            lengthscale=tuned.kernel.input.lengthscale, B=tuned.kernel.output.matrix, lam=tuned.lam
        ),
        True,
        case.mask.ravel(),
    )
    assert case.mask.sum() * (there - exact.objective) < 4  # nats, for ten parameters
    assert abs(tuned.objective - there) < 0.02
    with pytest.raises(NotImplementedError, match="Direct"):
        jax.grad(lambda Y: ovk.tune(kernel, case.but(Y=Y).data(), solver=ovk.CG()).lam[0])(case.Y)


@pytest.mark.slow
def test_nystroms_bound_on_all_the_rows_ends_at_the_exact_optimum():
    case = make("complete", n=40, m=2)
    kernel, data = case.kernel(Output.identity(2)), case.data()
    exact = ovk.tune(kernel, data, tol=1e-6)
    tuned = ovk.tune(kernel, data, tol=1e-6, solver=ovk.Nystrom(case.X))
    assert tuned.model.info.route == "nystrom"
    assert_close(tuned.objective, exact.objective, 1e-5)
    assert_close((tuned.kernel, tuned.lam), (exact.kernel, exact.lam), 1e-2)


@pytest.mark.slow
def test_an_optimizer_that_accumulates_and_a_hunt_for_nans():
    case = make("complete")
    optimizer = optax.MultiSteps(optax.adam(0.1), 2)
    with pytest.warns(ovk.ConvergenceWarning, match="all 20 steps"):
        tuned = ovk.tune(case.kernel(), case.data(), 1e-2, optimizer=optimizer, max_steps=20)
    assert_close(tuned.history[0], ovk.objectives.evidence(case.kernel(), case.data(), 1e-2))
    assert tuned.objective < tuned.history[2]
    with jax.debug_nans(True):
        assert ovk.tune(case.kernel(), case.data(), 1e-2).converged
