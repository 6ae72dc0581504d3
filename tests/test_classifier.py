"""The hinge and logistic losses, against scikit-learn and CVXPY."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, linear, make, rbf
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import ovkjax as ovk

LOSSES = {"hinge": lambda t: cp.pos(1 - t), "logistic": lambda t: cp.logistic(-t)}


def labelled(layout, **options):
    case = make(layout, **{"n": 40} | options)
    noisy = case.Y + np.random.default_rng(0).normal(0, 0.3, case.Y.shape)
    return case.but(Y=np.where(noisy > np.median(noisy, 0)[None], 1.0, -1.0))


def root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0))[None]


def convex_loss(case, loss, f):
    W = case.w[:, None] * case.mask / case.w.sum()
    return cp.sum(cp.multiply(W, LOSSES[loss](cp.multiply(case.Y, f))))


@pytest.mark.parametrize("loss", LOSSES)
def test_independent_tasks_agree_with_scikit_learn(loss):
    case = labelled("per-task", n=90).but(k=rbf if loss == "hinge" else linear, lengthscale=1.0)
    kernel = case.kernel(ovk.OutputKernel.identity(3))
    for lam in (1e-2, 1e-4):
        ours = ovk.fit(kernel, case.data(), lam, loss=loss, intercept=True).predict(case.new)
        C = 1 / (2 * case.w.sum() * lam)
        peer = (
            SVC(C=C, gamma=0.5, tol=1e-9) if loss == "hinge" else LogisticRegression(C=C, tol=1e-12)
        )
        for t, rows in enumerate(case.mask.T):
            peer.fit(case.X[rows], case.Y[rows, t], sample_weight=case.w[rows])
            assert_close(ours[:, t], peer.decision_function(case.new), 1e-4)


def test_a_class_with_next_to_no_weight():
    """With inputs that say nothing, the intercept is the logarithm of the weighted odds."""
    y = np.resize([1.0, -1.0], 20)
    data = ovk.dataset(np.zeros(20), y, weights=np.where(y > 0, 1e-7, 1))
    kernel = ovk.Separable(ovk.RBF(), ovk.OutputKernel.identity(1))
    model = ovk.fit(kernel, data, 1e-3, loss="logistic", intercept=True)
    assert_close(model.predict([0.0]).ravel(), np.log([1e-7]), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("layout", "k", "solver", "intercept"),
    [
        ("complete", linear, None, "shared"),
        ("masked", rbf, ovk.CG(rank=8), False),
        pytest.param("per-task", linear, ovk.CG(), False, marks=pytest.mark.slow),
        pytest.param("per-task", rbf, ovk.CG(rank=8), "shared", marks=pytest.mark.slow),
    ],
)
def test_coupled_tasks_agree_with_cvxpy(layout, k, solver, intercept, loss):
    case = labelled(layout).but(k=k)
    theta, level = cp.Variable((40, 3)), cp.Variable()
    f = root(k(case.X, case.X, 1.3)) @ theta @ root(case.B).T + (level if intercept else 0)
    cp.Problem(cp.Minimize(convex_loss(case, loss, f) + 1e-2 * cp.sum_squares(theta))).solve(
        "CLARABEL"
    )
    for dtype, tol in ((np.float64, 2e-4), (np.float32, 2e-3)):
        model = ovk.fit(
            case.kernel(), case.data(dtype), 1e-2, loss=loss, solver=solver, intercept=intercept
        )
        assert model.info.converged
        assert_close(model.predict(case.X), f.value, tol)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "k"), [("hinge", rbf), ("logistic", linear)])
def test_gradients_agree_with_differences(loss, k):
    case = labelled("masked").but(k=k)
    case.w[0] = 0
    arrays = {name: value for name, value in case.arrays().items() if name != "Y"}

    def value(arrays):
        c = case.but(**arrays)
        model = ovk.fit(c.kernel(), c.data(), c.lam, loss=loss, intercept=True)
        return jnp.sum(jnp.sin(model.predict(c.new)))

    both = jax.jit(jax.value_and_grad(value))
    grad, rng = both(arrays)[1], np.random.default_rng(0)
    for name, array in arrays.items():
        step = 1e-5 * np.abs(array).max() * rng.random(np.shape(array))
        step = step + step.T if name == "B" else step
        f0, f1, f2 = (both(arrays | {name: array + i * step})[0] for i in range(3))
        assert_close(np.sum(grad[name] * step), (4 * f1 - 3 * f0 - f2) / 2, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_learning_reaches_the_trace_norm_optimum(loss):
    case = labelled("per-task", n=60, d=4).but(k=linear, lengthscale=1.0)
    V, level = cp.Variable((4, 3)), cp.Variable((1, 3))
    total = convex_loss(case, loss, case.X @ V + np.ones((60, 1)) @ level)
    optimum = cp.Problem(cp.Minimize(total + 0.05 / 3 * cp.square(cp.normNuc(V)))).solve("CLARABEL")
    learned = ovk.learn_output_kernel(
        case.kernel(), case.data(), 0.05, loss=loss, intercept=True, tol=1e-5
    )
    assert learned.converged
    assert -1e-7 < learned.objective - optimum < learned.gap + 1e-7


@pytest.mark.filterwarnings("ignore:The best λ is at an edge")
def test_sweep_scores_the_loss():
    case, train, test = labelled("complete"), np.arange(30), np.arange(30, 40)
    path = ovk.sweep(
        case.kernel(), case.data(), [1e-2, 0.1], cv=[(train, test)], loss="logistic", refit=False
    )
    rest = case.but(w=case.w * (np.arange(40) < 30))
    model = ovk.fit(case.kernel(), rest.data(), 0.1 * case.w.sum() / rest.w.sum(), loss="logistic")
    losses = np.logaddexp(0, -case.Y * model.predict(case.X))[test].mean(1)
    assert_close(path.errors[1], np.average(losses, weights=case.w[test]))


def test_bad_labels():
    case = labelled("complete")
    zero_one = case.but(Y=(case.Y + 1) / 2)
    with pytest.raises(ValueError, match=r"labels of -1 and \+1.*holds 0"):
        ovk.fit(case.kernel(), zero_one.data(), 0.1, loss="hinge")
    model = jax.jit(lambda d: ovk.fit(case.kernel(), d, 0.1, loss="hinge"))(zero_one.data())
    assert not model.info.converged
    assert np.isnan(model.coef).all()
    case.Y[:, 1] = 1
    with pytest.raises(ValueError, match="task 1 are equal"):
        ovk.fit(case.kernel(), case.data(), 0.1, loss="logistic", intercept=True)
