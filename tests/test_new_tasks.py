"""Intercepts and variances for tasks, or positions, that were not fitted."""

import jax
import numpy as np
import pytest
from reference import assert_close, rbf

import ovkjax as ovk
from ovkjax._kernels.levels import levels_at

rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(24, 2)), rng.normal(size=(5, 2))
TRAITS = rng.uniform(-1, 1, (25, 2))
Y = np.sin(X[:, :1] + TRAITS[None, :, 0]) + 3 * TRAITS[None, :, 1]


def test_a_new_task_borrows_from_like_tasks_however_they_are_numbered():
    S, results = rbf(TRAITS, TRAITS, 1.0), []
    for ids in np.arange(25), rng.permutation(25):
        back = np.argsort(ids)
        output = ovk.OutputKernel.from_kernel(ovk.Precomputed(S[back][:, back]), ids[:22])
        model = ovk.fit(
            ovk.Separable(ovk.RBF(1.0), output), ovk.dataset(X, Y[:, :22]), 1e-4, intercept=True
        )
        results.append(model.predict(X, grid=ids[22:]))
    assert_close(*results)
    assert np.abs(results[0] - Y[:, 22:]).max() < 0.2
    assert_close(model.predict(X, grid=ids[:22]), model.predict(X))


def test_tasks_may_have_equal_features_or_no_rows():
    traits, gaps = np.r_[TRAITS[:-1], TRAITS[:1]], np.c_[Y[:, :-1], Y[:, 0] + 1]
    gaps[:, 5] = np.nan
    kernel = ovk.Separable(ovk.RBF(1.0), ovk.OutputKernel.from_kernel(ovk.RBF(1.0), traits))
    model = ovk.fit(kernel, ovk.dataset(X, gaps, num_tasks=25), 1e-4, intercept=True)
    assert np.abs(model.predict(X)[:, 5] - Y[:, 5]).max() < 0.3
    assert_close(model.predict(X, grid=traits[:1])[:, 0], model.predict(X)[:, [0, -1]].mean(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "gaps", "intercept", "centers"),
    [
        (["rbf"], False, True, 0),
        (["rbf"], False, "shared", 0),
        (["rbf", "linear"], True, True, 0),
        (["linear"], False, True, 0),
        (["linear"], True, False, 0),
        (["rbf", "rbf"], False, True, 6),
    ],
)
def test_variances_on_a_grid_are_the_dense_ones(inputs, gaps, intercept, centers):
    grid, at, lam, n = np.array([0, 0.4, 1, 1.5]), np.array([-0.3, 0.4, 0.7]), 1e-2, len(X)
    mask = np.random.default_rng(1).random((n, 4)) > 0.3 * gaps
    points, positions, kernel, G, missed = np.r_[X, NEW], np.r_[grid, at][:, None], 0, 0, 0
    for i, name in enumerate(inputs):
        output, B = (
            ovk.OutputKernel.from_kernel(ovk.RBF(0.5 + i), grid),
            rbf(positions, positions, 0.5 + i),
        )
        kernel += ovk.Separable(ovk.Linear() if name == "linear" else ovk.RBF(1.0 + i), output)
        whole = K = np.asarray(
            points @ points.T if name == "linear" else rbf(points, points, 1.0 + i)
        )
        if centers:
            K = K[:, :centers] @ np.linalg.solve(K[:centers, :centers], K[:centers])
        G, missed = G + np.kron(K, B), missed + np.outer(np.diag(whole - K)[n:], np.diag(B)[4:])
    options = {
        "intercept": intercept,
        "amplitude": 2.0,
        "solver": ovk.Nystrom(X[:centers]) if centers else None,
    }
    post = ovk.posterior(kernel, ovk.dataset(X, Y[:, :4], mask=mask), lam, **options)

    # The intercepts have a wide prior, and a new position's is interpolated from them.
    mix = np.stack([np.interp(positions[:, 0], grid, unit) for unit in np.eye(4)], 1)
    levels = {False: 0 * mix, True: mix, "shared": mix.sum(1, keepdims=True)}[intercept]
    G = G + 1e6 * np.kron(np.ones((n + 5, n + 5)), levels @ levels.T)
    index = np.arange(len(G)).reshape(n + 5, 7)
    seen, new = index[:n, :4][mask], index[n:, 4:].ravel()
    solved = np.linalg.solve(
        G[np.ix_(seen, seen)] + n * lam * np.eye(len(seen)), G[np.ix_(seen, new)]
    )
    want = (np.diag(G)[new] - np.sum(G[np.ix_(seen, new)] * solved, 0)).reshape(5, 3) + missed
    assert_close(post.variance(NEW, grid=at), 2 * want, 1e-5)
    assert_close(post.variance(NEW, grid=grid, noise=True), post.variance(NEW, noise=True), 1e-7)


def test_kriging_is_the_bordered_system_and_its_doubt_enters_the_variance():
    output = ovk.OutputKernel.from_kernel(ovk.RBF(1.0), TRAITS[:20])
    levels = levels_at([output._form], 3 * TRAITS[:20, 1], np.ones(20, bool), TRAITS[20:])
    K, ones = np.asarray(rbf(TRAITS, TRAITS[:20], 1.0)), np.ones((20, 1))
    system = np.block([[K[:20] + 1e-5 * np.eye(20), ones], [ones.T, np.zeros((1, 1))]])
    assert_close(levels.weights, np.linalg.solve(system, np.r_[K[20:].T, np.ones((1, 5))])[:20].T)

    def variance(lam, grid):
        kernel = ovk.Separable(ovk.RBF(1.0), output)
        return (
            ovk.posterior(kernel, ovk.dataset(X, Y[:, :20]), lam, intercept=True)
            .variance(NEW, grid=grid)
            .mean()
        )

    assert variance(1e-3, [[9.0, 9.0]]) > 1 > 100 * variance(1e-3, TRAITS[:1] + 0.01)
    with pytest.raises(NotImplementedError, match="on a grid"):
        jax.grad(variance)(1e-3, TRAITS[20:])
