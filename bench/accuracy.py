"""Accuracy on public data. Every setting is chosen on training rows.

python bench/accuracy.py [convex] [school] [jura] [fx2007] [landmine] [wheat]
"""

import os
import sys
import warnings
from collections import defaultdict
from typing import Any

import cvxpy as cp
import jax
import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import ovkjax as ovk
from ovkjax import datasets
from ovkjax.penalties import Schatten, TraceInverse

Output = ovk.OutputKernel


def report(name: str, values: Any, digits: int = 3) -> None:
    values = np.atleast_1d(values)
    spread = f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else ""
    print(f"  {name:<44}{values.mean():.{digits}f}{spread}", flush=True)


def with_bias(X: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Inputs standardised on the training rows, and a constant, which the tasks can share."""
    X = X[:, X[train].std(0) > 0]
    return np.c_[(X - X[train].mean(0)) / X[train].std(0), np.ones(len(X))]


def convex() -> None:
    """The learned objective against CVXPY's, and the reported gap against the true one."""
    rng, n, d, m, lam = np.random.default_rng(0), 60, 6, 4, 0.1
    X, mask = rng.normal(size=(n, d)), rng.random((n, m)) < 0.6
    Y = X @ rng.normal(size=(d, 2)) @ rng.normal(size=(2, m)) + rng.normal(size=(n, m))
    kernel, data = ovk.Separable(ovk.Linear(), Output.identity(m)), ovk.dataset(X, Y, mask=mask)
    for q in (1, 1.2, 4 / 3, 1.6, 2):
        # ‖V‖_q is the least tr(T^q)^(1/q) with [[S, V], [Vᵀ, T]] positive and S alike.
        Z = cp.Variable((d + m, d + m), PSD=True)
        V = Z[:d, d:]
        spectra = [_eigenvalue_bound(block) for block in (Z[:d, :d], Z[d:, d:])]
        norm = sum(cp.pnorm(values, q) for values, _ in spectra) / 2
        loss = cp.sum_squares(cp.multiply(mask, X @ V - Y)) / n
        total = loss + lam * m ** (1 - 2 / q) * cp.square(norm)
        constraints = [c for _, some in spectra for c in some]
        optimum = cp.Problem(cp.Minimize(total), constraints).solve("CLARABEL")
        with warnings.catch_warnings(action="ignore", category=ovk.ConvergenceWarning):
            runs = [
                ovk.learn_output_kernel(
                    kernel, data, lam, penalty=Schatten(q), tol=tol, progress=False
                )
                for tol in (0.1, 1e-3, 1e-8)
            ]
        errors = [float(run.objective) - optimum for run in runs]
        gaps = ", ".join(f"{r.gap:.1e} ≥ {e:.1e}" for r, e in zip(runs, errors, strict=True))
        print(f"  q = {q:.2f}: relative error {errors[-1] / optimum:+.1e}; gap and true gap {gaps}")


def _eigenvalue_bound(matrix: Any) -> tuple[Any, list[Any]]:
    """A vector that majorises the eigenvalues, so that its norms bound theirs."""
    values = cp.Variable(matrix.shape[0])
    sums = [cp.lambda_sum_largest(matrix, k) <= cp.sum(values[:k]) for k in range(1, values.size)]
    return values, [*sums, cp.trace(matrix) <= cp.sum(values), cp.diff(values) <= 0]


def school() -> None:
    """Explained test variance, in percent, over the ten splits."""
    table, scores = datasets.school(), defaultdict(list)
    m, shared = table.task.max() + 1, {"intercept": "shared", "cv": 5}
    alone = ovk.Separable(ovk.Linear(), Output.identity(m))
    for train, test in table.splits:
        X, y = with_bias(table.X, train), table.Y[test]
        data = ovk.dataset(X[train], table.Y[train], task=table.task[train])
        pooled = ovk.dataset(X[train], table.Y[train])
        one = ovk.Separable(ovk.Linear(), Output.identity(1))
        mean = ovk.Separable(ovk.Linear(), Output.mean_coupled(m, c=1.0, eta=0.01))
        models = {
            "independent": ovk.sweep(alone, data, np.logspace(-4, -1, 13), **shared).model,
            "pooled": ovk.sweep(one, pooled, np.logspace(-6, 0, 13), **shared).model,
            "coupled to the mean": ovk.tune(
                mean, data, 1e-2, objective="holdout", fixed="c", progress=False, **shared
            ).model,
            "trace norm": ovk.sweep(
                alone, data, np.logspace(-2, 0, 7), penalty=TraceInverse(), **shared
            ).model,
        }
        for name, model in models.items():
            predicted = model.predict(X[test], None if name == "pooled" else table.task[test])
            scores[name].append(100 * (1 - np.mean((predicted - y) ** 2) / y.var()))
    for name, values in scores.items():
        report(name, values, 1)


def impute(kernel: ovk.Kernel, X: np.ndarray, Y: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Standardise the outputs, tune by evidence with a noise level a task, and predict."""
    Y = np.where(train, Y, np.nan)
    mean, std = np.nanmean(Y, 0), np.nanstd(Y, 0)
    lam = np.full(Y.shape[1], 0.1 / len(X))
    tuned = ovk.tune(kernel, ovk.dataset(X, (Y - mean) / std), lam, progress=False, max_steps=2000)
    return mean + std * np.asarray(tuned.model.predict(X))


def jura() -> None:
    """Mean absolute error of cadmium at the last 100 sites."""
    table = datasets.jura()
    (train, test), X, Y = table.splits[0], table.X, table.Y
    rbf, free = ovk.RBF([1.0, 1.0]), Output(np.eye(3))
    near, far = (ovk.Separable(ovk.Matern([s, s], nu=0.5), free) for s in (0.2, 2.0))
    for name, predicted in {
        "independent, RBF": lambda: impute(ovk.Separable(rbf, Output.identity(3)), X, Y, train),
        "one RBF term": lambda: impute(ovk.Separable(rbf, free), X, Y, train),
        "log outputs, two Matérn-½ terms": lambda: np.exp(impute(near + far, X, np.log(Y), train)),
    }.items():
        report(name, np.abs(predicted() - Y)[test].mean())


def fx2007() -> None:
    """Mean squared error over that of the training mean, averaged over three currencies."""
    table = datasets.fx2007()
    (train, test), Y = table.splits[0], table.Y
    kernel = ovk.Separable(ovk.Matern(50.0, nu=0.5), Output(np.eye(13)))
    predicted, mean = impute(kernel, table.X, Y, train), np.mean(Y, 0, where=train)
    errors = [np.sum((p - Y) ** 2, 0, where=test)[test.any(0)] for p in (predicted, mean)]
    report("Matérn-½, free B", np.mean(errors[0] / errors[1]))


def landmine() -> None:
    """Mean AUC over the tasks, for ten random halves of each task. Logistic loss."""
    table, scores = datasets.landmine(), defaultdict(list)
    m, rows = table.task.max() + 1, np.arange(len(table.X))
    options = {"loss": "logistic", "intercept": "shared", "cv": 3}
    for seed in range(10):
        strata = 2 * table.task + (table.Y > 0)
        train, test = train_test_split(rows, test_size=0.5, random_state=seed, stratify=strata)
        X, y, task = with_bias(table.X, train), table.Y[test], table.task[test]
        data = ovk.dataset(X[train], table.Y[train], task=table.task[train])
        alone = ovk.Separable(ovk.Linear(), Output.identity(m))
        mean = ovk.Separable(ovk.Linear(), Output.mean_coupled(m, c=1.0, eta=0.1))
        models = {
            "independent": ovk.sweep(alone, data, np.logspace(-6, -2, 9), **options).model,
            "coupled to the mean": ovk.tune(
                mean, data, 1e-3, objective="holdout", fixed="c", progress=False, **options
            ).model,
        }
        for name, model in models.items():
            f = np.asarray(model.predict(X[test], task))
            scores[name].append(
                np.mean([roc_auc_score(y[task == t], f[task == t]) for t in range(m)])
            )
    for name, values in scores.items():
        report(name, values)


def wheat() -> None:
    """Correlation with the hidden yields in each of three environments, over 20 partitions."""
    table, scores = np.load(f"{os.environ['OVKJAX_DATA']}/wheat/wheat.npz"), defaultdict(list)
    X, Y = table["X"].astype(float), table["Y"][:, 1:]
    X = (X - X.mean(0)) / X.std(0) / X.shape[1] ** 0.5
    kernel = ovk.Separable(ovk.Linear(), Output(np.eye(3)))
    for seed in range(20):
        lines = np.random.default_rng(seed).permutation(len(X))[:540].reshape(3, 180)
        hidden = np.stack([np.isin(np.arange(len(X)), own) for own in lines], 1)
        data = ovk.dataset(X, Y, mask=~hidden)
        for name, lam in {"a λ for each": None, "a matrix λ": 1e-3 * np.eye(3)}.items():
            tuned = ovk.tune(kernel, data, lam, intercept=True, progress=False)
            filled = np.asarray(tuned.model.impute(data))
            for t, own in enumerate(lines):
                found = np.corrcoef(filled[own, t], Y[own, t])[0, 1]
                scores[f"{name}, environment {t + 2}"].append(found)
    for name, values in scores.items():
        report(name, values)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    tasks = {task.__name__: task for task in (convex, school, jura, fx2007, landmine, wheat)}
    for name in sys.argv[1:] or tasks:
        print(f"{name}: {tasks[name].__doc__}", flush=True)
        tasks[name]()
