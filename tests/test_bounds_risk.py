"""The effective dimension and Theorem 5, against dense matrices and the paper's formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf

import ovkjax as ovk
from ovkjax import bounds

GRID = np.array([1e-1, 1e-3])
STATED = {"source_norm": 1.5, "squared_noise_bound": 0.7}
C = 128 * np.log(8 / 0.05) ** 2
OUTPUTS = {
    "identity": np.eye(3),
    "repeated": np.eye(3) + 0.3,
    "singular": np.outer([1.0, 2, 0], [1.0, 2, 0]),
}
slow = pytest.mark.slow


def hat_trace(WG, shift, xp=np):
    return xp.trace(xp.linalg.solve(WG + shift * np.eye(len(WG)), WG))


def dense_dimension(case, lam=None):
    xp, G, W, _, _ = case.system()
    return hat_trace(W[:, None] * G, case.w.sum() * (case.lam if lam is None else lam), xp)


def plain():
    return make("complete", weighted=False)


@pytest.mark.parametrize("diagonal", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("k", [rbf, linear])
@pytest.mark.parametrize("layout", ["complete", "masked", "per-task"])
@pytest.mark.grid(2)
def test_effective_dimension_is_the_trace_of_the_hat_matrix(layout, k, diagonal):
    case, output = make(layout).but(k=k), None
    if diagonal:
        case, output = case.but(B=np.diag([2, 0.5, 0])), ovk.OutputKernel.from_diagonal([2, 0.5, 0])
    actual = bounds.effective_dimension(case.kernel(output), case.data(), GRID)
    assert_close(actual, np.array([dense_dimension(case, lam) for lam in GRID]))


@pytest.mark.parametrize(
    ("layout", "k"),
    [
        ("complete", rbf),
        pytest.param("per-task", linear, marks=slow),
        pytest.param("complete", linear, marks=slow),
        pytest.param("masked", rbf, marks=slow),
        pytest.param("masked", linear, marks=slow),
        pytest.param("per-task", rbf, marks=slow),
    ],
)
@pytest.mark.grid(2)
def test_gradient_with_repeated_eigenvalues_rows_and_zero_weights(layout, k):
    case = make(layout).but(k=k)
    case.X[1], case.w[2:4] = case.X[0], 0

    def ours(arrays):
        moved = case.but(**arrays)
        return bounds.effective_dimension(moved.kernel(), moved.data(), moved.lam)

    ours, dense = (
        jax.jit(jax.grad(ours)),
        jax.jit(jax.grad(lambda a: dense_dimension(case.but(**a)))),
    )
    for B in OUTPUTS.values():
        arrays = case.but(B=B).arrays()
        assert_close(ours(arrays), dense(arrays), 1e-6)


@slow
def test_second_derivative_is_right_in_lam_and_raises_in_the_kernel():
    case = make("complete")
    ours = jax.hessian(lambda lam: bounds.effective_dimension(case.kernel(), case.data(), lam))
    assert_close(
        ours(0.01), jax.jit(jax.hessian(lambda lam: dense_dimension(case.but(lam=lam))))(0.01)
    )
    for layout, output in [("complete", None), ("masked", ovk.OutputKernel.identity(3))]:
        case = make(layout)

        def of(scale, case=case, output=output):
            kernel = case.but(lengthscale=scale).kernel(output)
            return bounds.effective_dimension(kernel, case.data(), 0.01)

        for twice in (jax.hessian(of), jax.grad(jax.jit(jax.grad(of)))):
            with pytest.raises(NotImplementedError, match="first derivative only"):
                jax.eval_shape(twice, 1.3)


@pytest.mark.parametrize("summed", [False, True])
def test_weighted_outputs_and_sums_of_kernels(summed):
    case, v = plain(), np.array([0.2, 0.5, 0.3])
    kernel, G = case.kernel(), case.system()[1]
    if summed:
        other = case.but(k=linear, B=np.eye(3) + 0.3)
        kernel, G = kernel + other.kernel(), G + other.system()[1]
    risk = bounds.excess_risk(kernel, case.data()._replace(_task_weights=v), 0.01, **STATED)
    assert_close(risk.effective_dimension, hat_trace(np.tile(v, 24)[:, None] * G, 0.24))
    blocks = np.einsum("isit->ist", G.reshape(24, 3, 24, 3)) * np.sqrt(np.outer(v, v))
    assert_close(risk.kappa, np.linalg.norm(blocks, axis=(1, 2)).max())


def test_lam_below_the_precision_is_nan_with_a_warning():
    data = ovk.dataset(np.linspace(0, 1, 200, dtype=np.float32), np.zeros(200, np.float32))
    kernel = ovk.Separable(ovk.RBF(0.5), ovk.OutputKernel.identity(1))
    with pytest.warns(UserWarning, match="float32 precision"):
        N = bounds.effective_dimension(kernel, data, [1e-3, 1e-12])
    X = np.asarray(data.X, float)
    assert N.dtype == np.float32
    assert_close(N[0], hat_trace(rbf(X, X, 0.5), 0.2), 1e-3)
    assert np.isnan(N[1])


def test_a_spectrum_that_cannot_fit_is_refused():
    data = ovk.dataset(np.zeros(300_000), np.zeros(300_000))
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(1))
    with pytest.raises(ValueError, match=r"300,000 × 300,000.*estimate_effective_dimension"):
        bounds.effective_dimension(kernel, data, 0.1)
    with pytest.raises(ValueError, match="q = 4/3"):
        bounds.rademacher_schatten(kernel, data, 1.0, q=1)


@pytest.mark.parametrize(
    ("layout", "k"),
    [
        ("masked", rbf),
        pytest.param("complete", rbf, marks=slow),
        pytest.param("per-task", rbf, marks=slow),
        pytest.param("per-task", linear, marks=slow),
    ],
)
def test_stochastic_dimension_and_its_standard_error(layout, k):
    case = make(layout).but(k=k)
    case.w[0] = 0
    estimate = bounds.estimate_effective_dimension(
        case.kernel(), case.data(), GRID, draws=2000, solver=ovk.CG(memory=0)
    )
    _, G, W, _, _ = case.system()
    S = np.sqrt(np.outer(W, W)) * G
    for lam, value, error in zip(GRID, estimate.value, estimate.standard_error, strict=True):
        H = np.linalg.solve(S + case.w.sum() * lam * np.eye(len(S)), S)
        assert abs(value - np.trace(H)) < 4 * error
        assert_close(error, np.sqrt(2 * (np.sum(H**2) - np.sum(np.diag(H) ** 2)) / 2000), 0.15)


@slow
def test_stochastic_dimension_has_a_gradient_and_reports_failure():
    case = make("masked")

    def of(scale):
        kernel = case.but(lengthscale=scale).kernel()
        return bounds.estimate_effective_dimension(kernel, case.data(), 0.01).value

    assert_close(jax.grad(of)(1.3), (of(1.3001) - of(1.2999)) / 2e-4, 1e-4)
    case = make("complete", n=100)
    with pytest.warns(ovk.ConvergenceWarning):
        failed = bounds.estimate_effective_dimension(
            case.kernel(), case.data(), 1e-8, solver=ovk.CG(max_iter=1, rank=1)
        )
    assert np.isnan(failed.value)


def printed(n, lam, kappa, N, A, B, M=0.7):
    parts = A, kappa**2 * B / (n**2 * lam), kappa * A / (n * lam), kappa * M / (n**2 * lam)
    return C * np.array([*parts, M * N / n])


@pytest.mark.parametrize("c", [1, 1.6])
def test_theorem_5_term_by_term(c):
    case = plain()
    risk = bounds.excess_risk(case.kernel(), case.data(), 0.01, smoothness=c, **STATED)
    N, kappa = dense_dimension(case), np.linalg.norm(case.B)
    terms = printed(24, 0.01, kappa, N, 0.01**c * 2.25, 0.01 ** (c - 1) * 2.25)
    np.testing.assert_allclose(risk.terms, terms, rtol=1e-9)
    assert_close(risk.value, terms.sum())
    assert risk.min_samples == np.ceil(C * kappa * N / 0.02)
    assert (risk.enough_samples, risk.guaranteed, risk.vacuous) == (False, False, True)
    assert "needs more rows and the population's effective_dimension" in repr(risk)


def test_a_guarantee_needs_the_condition_and_the_populations_values():
    case = plain()

    def risk(lam=1e4, k=rbf, **known):
        return bounds.excess_risk(case.but(k=k).kernel(), case.data(), lam, **STATED, **known)

    assert risk().enough_samples
    assert not risk().guaranteed
    assert not risk(effective_dimension=bounds.Estimate(0.1, 0.01)).guaranteed
    assert not risk(1.0, effective_dimension=0.1).guaranteed
    assert not risk(k=linear, effective_dimension=0.1).guaranteed
    assert risk(k=linear, effective_dimension=0.1, kappa=50).guaranteed
    known = risk(effective_dimension=0.1, residual=0.2, reconstruction_error=0.3)
    assert known.guaranteed
    np.testing.assert_allclose(known.terms, printed(24, 1e4, np.linalg.norm(case.B), 1, 0.2, 0.3))


def test_padding_changes_nothing():
    case = plain()
    padded = case.but(w=(np.arange(24) < 20) * 1.0)
    risk = bounds.excess_risk(case.kernel(), padded.data(), 0.01, **STATED)
    N = hat_trace(np.kron(rbf(case.X[:20], case.X[:20], 1.3), case.B), 0.2)
    assert_close(risk.value, printed(20, 0.01, np.linalg.norm(case.B), N, 0.0225, 2.25).sum())


def test_gradient_of_theorem_5():
    case = plain()

    def ours(B, scale):
        kernel = case.but(B=B, lengthscale=scale).kernel()
        return bounds.excess_risk(kernel, case.data(), 0.01, **STATED).value

    def dense(B, scale):
        kappa, N = jnp.linalg.norm(B), dense_dimension(case.but(B=B, lengthscale=scale))
        return C * ((kappa**2 * 2.25 + kappa * 0.7) / 5.76 + (kappa * 2.25 + 0.7 * N) / 24)

    ours, dense = (jax.jit(jax.grad(f, (0, 1))) for f in (ours, dense))
    for B in OUTPUTS.values():
        assert_close(ours(B, 1.3), dense(B, 1.3))


@pytest.mark.parametrize("M", [0.7, 1e9])
def test_best_lam_beats_a_fine_grid(M):
    case = plain()
    data, stated = case.data(), {"source_norm": 1.5, "squared_noise_bound": M}
    kappa, lams = np.linalg.norm(case.B), np.geomspace(1, 1e9, 250_000)
    t = np.linalg.eigvalsh(case.system()[1]) / 24

    def population(lam):
        return 1e4 / lam**0.5

    sample = (t[:, None] / (t[:, None] + lams)).sum(0)
    for given, N in [(None, np.maximum(sample, 1)), (population, population(lams))]:
        best = bounds.minimize_excess_risk(case.kernel(), data, effective_dimension=given, **stated)
        values = printed(24, lams, kappa, N, 2.25 * lams, 2.25, M).sum(0)
        least = values[C * kappa * N / (2 * lams) <= 24].min()
        assert least * (1 - 1e-4) <= best.value <= least * (1 + 1e-12)
        assert best.enough_samples
        assert best.guaranteed == (given is not None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": make("masked", weighted=False).data()}, "every output"),
        ({"data": make("per-task", weighted=False).data()}, "every output"),
        ({"data": make("complete").data()}, "weights"),
        ({"lam": [0.1, 0.1, 0.1]}, "lam must be a scalar"),
        ({"delta": 1}, "delta"),
        ({"smoothness": 2.5}, "smoothness"),
        ({"source_norm": -1}, "source_norm"),
        ({"squared_noise_bound": np.nan}, "squared_noise_bound"),
        ({"kappa": 1e-3}, "kappa is below"),
    ],
)
def test_theorem_5_refuses(change, message):
    arguments = {"kernel": plain().kernel(), "data": plain().data(), "lam": 0.1, **STATED}
    with pytest.raises(ValueError, match=message):
        bounds.excess_risk(**arguments | change)


def test_traced_bad_input_is_nan_and_guarantees_nothing():
    case = plain()

    @jax.jit
    def risk(w=case.w, B=case.B, lam=1e4, delta=0.05):
        moved = case.but(w=w, B=B)
        known = {"effective_dimension": 1, "delta": delta}
        return bounds.excess_risk(moved.kernel(), moved.data(), lam, **STATED, **known)

    good = {"w": case.w, "B": case.B, "lam": 1e4, "delta": 0.05}
    assert risk(**good).guaranteed
    for bad in [{"w": 2 * case.w}, {"B": -case.B}, {"lam": -1.0}, {"delta": 2.0}]:
        result = risk(**good | bad)
        assert np.isnan(result.value)
        assert not result.guaranteed


def test_decay_of_known_spectra():
    data = ovk.dataset(np.arange(256), np.zeros(256))

    def decay(values):
        kernel = ovk.Separable(ovk.Precomputed(np.diag(values)), ovk.OutputKernel.identity(1))
        return bounds.spectral_decay(kernel, data, smoothness=1.5)

    i = np.arange(1.0, 257)
    fitted = decay(i**-2.4)
    assert_close([fitted.exponent, fitted.rate, fitted.lam_rate], [2.4, 3.6 / 4.6, 2.4 / 4.6])
    assert fitted.power_law
    assert "eigenvalues 2 to 32" in str(fitted)
    assert not decay(0.7**i).power_law
    assert not decay(i**-0.5).power_law
    with pytest.raises(ValueError, match="finite rank"):
        decay(1.0 * (i < 4))
