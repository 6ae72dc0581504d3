"""Seeded hard problems, and their dense float64 solutions."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

import ovkjax as ovk

ROWS, TASKS, INPUTS, NEW, CENTERS = 150, 3, 4, 60, 40
TOLERANCES = {"float32": 1e-2, "float64": 1e-5}
KERNELS = {
    "rbf": [ovk.RBF],
    "matern": [lambda s: ovk.Matern(s, nu=1.5)],
    "linear": [ovk.Linear],
    "sum": [ovk.RBF, ovk.Linear],
}
METHODS = [
    *itertools.product(("rbf", "linear"), ("default", "cg")),
    ("matern", "cg"),
    ("rbf", "nystrom"),
    ("sum", "default"),
]
LEVELS = {False: np.zeros((TASKS, 0)), True: np.eye(TASKS), "shared": np.ones((TASKS, 1))}
LAYOUTS = "complete", "masked", "per-task"
TRAITS = "loud units offset heavy graded repeats collinear inputs singular lams small".split()  # noqa: SIM905


class Setting(NamedTuple):
    """What takes a compilation of its own."""

    kernel: str
    solver: str
    layout: str
    dtype: str
    intercept: bool | str
    coupled: bool


class Problem(NamedTuple):
    X: Any
    new: Any
    Y: Any
    w: Any
    B: Any
    lam: Any
    lengthscale: Any
    mask: Any


def settings() -> list[Setting]:
    grid = itertools.product(METHODS, LAYOUTS, TOLERANCES)
    return [
        Setting(*method, layout, dtype, (False, True, False, True, "shared")[i % 5], i % 7 % 3 != 2)
        for i, (method, layout, dtype) in enumerate(grid)
    ]


def draw(setting: Setting, seed: int, among: list[str] = TRAITS) -> tuple[Problem, list[str]]:
    """A smooth problem with up to three traits that make it hard, rounded to the precision."""
    rng = np.random.default_rng(seed)
    traits = [str(trait) for trait in rng.choice(among, rng.integers(4), replace=False)]
    single = setting.dtype == "float32"

    def power(low: float, high: float, *shape: int) -> Any:
        return 10 ** rng.uniform(low, high, shape)

    X = rng.normal(size=(ROWS + NEW, INPUTS)) * np.array([[1, 1, 0.3, 0.1]])
    Y = np.sin(X[:ROWS] @ rng.normal(size=(INPUTS, TASKS))) + X[:ROWS, :1] / 2
    Y += 0.1 * rng.normal(size=Y.shape)
    F = rng.normal(size=(TASKS, 1 if "singular" in traits else 2 * TASKS))
    B = F @ F.T / F.shape[1] if setting.coupled else np.diag(power(-1, 0, TASKS))
    w, lam = np.ones(ROWS), np.full(TASKS, power(-7 if single else -10, -1))
    task = rng.permutation(np.arange(ROWS) % TASKS)
    mask = {
        "complete": np.ones(Y.shape, bool),
        "masked": rng.random(Y.shape).argsort(1) < 2,
        "per-task": np.eye(TASKS, dtype=bool)[task],
    }[setting.layout]
    if "small" in traits and setting.layout != "complete":  # the last task keeps a few rows
        moved = np.flatnonzero(mask[:, -1])[rng.integers(2, 7) :]
        mask[moved] = np.arange(TASKS)[None] < mask[0].sum()
    if "offset" in traits:
        Y += power(1, 5 if single else 8) * (rng.random((1, TASKS)) < 0.7)
    if "loud" in traits:
        Y[:, 0] *= power(2, 6)
    if "units" in traits:
        units = power(-4, 4, TASKS)
        Y, B = Y * units[None], B * np.outer(units, units)
        lam *= units**2
    if "heavy" in traits:
        w[: rng.integers(1, 6)] = power(3, 7)
    if "graded" in traits:
        w *= np.exp(rng.uniform(1, 4) * X[:ROWS, 0])
    if "repeats" in traits:
        X[1:ROWS:2] = X[:ROWS:2] + power(-8, -2) * rng.normal(size=(ROWS // 2, INPUTS))
    if "collinear" in traits:  # within each task, one input is constant, and one follows another
        X[:ROWS, 2], X[ROWS:, 2] = task, rng.integers(TASKS, size=NEW)
        X[:, 3] = X[:, 0] + power(-5, -1) * X[:, 3]
    if "inputs" in traits:
        X = (X + power(0, 2)) * power(-1, 1.5, 1, INPUTS)
    if "lams" in traits:
        lam *= power(0, 4, TASKS)
    lam *= np.median(w) / w.mean()
    arrays = X[:ROWS], X[ROWS:], Y, w, B, lam, power(-0.3, 0.7)
    return Problem(*(np.asarray(a, setting.dtype) for a in arrays), mask), traits


def between(kernel: str, X: Any, Z: Any) -> Any:
    if kernel == "sum":
        return between("rbf", X, Z) + between("linear", X, Z)
    if kernel == "linear":
        return X @ Z.T
    r = cdist(X, Z)
    return np.exp(-(r**2) / 2) if kernel == "rbf" else (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)


def root(matrix: Any) -> Any:
    """F with FFᵀ = matrix, whatever the units of its rows."""
    unit = np.sqrt(np.diag(matrix))
    values, vectors = np.linalg.eigh(matrix / np.outer(unit, unit))
    return unit[:, None] * vectors * np.sqrt(np.maximum(values, 0))[None]


def design(setting: Setting, problem: Problem) -> tuple[Any, int]:
    """Explicit features of the training entries and then the new ones, and how many are
    penalised."""
    X, new, _, _, B, _, lengthscale = (np.asarray(a, float) for a in problem[:-1])
    Z = np.vstack([X, new]) / lengthscale
    if setting.solver == "nystrom":
        K = between(setting.kernel, Z, Z[:CENTERS])
        values, vectors = np.linalg.eigh(K[:CENTERS])
        kept = values > 1e-14 * values[-1]
        features = K @ vectors[:, kept] / np.sqrt(values[kept])[None]
    elif setting.kernel == "sum":
        features = np.hstack([root(between("rbf", Z, Z)), Z])
    else:
        features = Z if setting.kernel == "linear" else root(between(setting.kernel, Z, Z))
    penalised = np.kron(features, root(B))
    return np.hstack([penalised, np.tile(LEVELS[setting.intercept], (len(Z), 1))]), penalised.shape[
        1
    ]


def dense(setting: Setting, problem: Problem) -> tuple[Any, Any]:
    """Predictions and their variances by least squares, which squares no condition number."""
    (features, penalised), seen = design(setting, problem), problem.mask.ravel()
    Y, w, lam = (np.asarray(a, float) for a in (problem.Y, problem.w, problem.lam))
    offset = np.median(Y, 0, keepdims=True) * (setting.intercept is True)  # or it costs digits
    Y = Y - offset
    scale = np.sqrt(w[:, None] / (w.sum() * lam[None])).ravel()[seen]
    table = scale[:, None] * np.c_[features[: Y.size][seen], Y.ravel()[seen]]
    table = np.vstack([table, np.eye(penalised, table.shape[1])])
    R, new = (
        np.linalg.qr(table[np.argsort(-np.abs(table[:, :-1]).max(1))], mode="r"),
        features[Y.size :],
    )
    whitened = solve_triangular(R[:-1, :-1], new.T, trans="T")
    variances = np.sum(whitened**2, 0).reshape(NEW, TASKS)
    if setting.solver == "nystrom":  # with what the centers miss of the prior
        variances += problem.B.diagonal()[None] - np.sum(new[:, :penalised] ** 2, 1).reshape(
            NEW, TASKS
        )
    return (new @ solve_triangular(R[:-1, :-1], R[:-1, -1])).reshape(NEW, TASKS) + offset, variances


def arguments(setting: Setting, p: Problem) -> tuple[Any, Any, dict[str, Any]]:
    """ovkjax's kernel, data and options."""
    if setting.layout == "per-task":
        y, task = (p.Y * p.mask).sum(1), p.mask.argmax(1)
        data = ovk.dataset(p.X, y, task=task, weights=p.w, num_tasks=TASKS)
    else:
        data = ovk.dataset(
            p.X, p.Y, mask=None if setting.layout == "complete" else p.mask, weights=p.w
        )
    diagonal = ovk.OutputKernel.from_diagonal(p.B.diagonal())
    output = ovk.OutputKernel(p.B) if setting.coupled else diagonal
    kernel = sum(ovk.Separable(k(p.lengthscale), output) for k in KERNELS[setting.kernel])
    solvers = {"cg": ovk.CG(rank=64), "nystrom": ovk.Nystrom(p.X[:CENTERS])}
    return kernel, data, {"solver": solvers.get(setting.solver), "intercept": setting.intercept}


def error(problem: Problem, got: Any, want: Any) -> float:
    """The worst task's root mean square, over the spread of its targets or of its predictions.
    The spacing of numbers as large as the predictions is forgiven."""
    spread = np.maximum(np.std(problem.Y.astype(float), 0, where=problem.mask), want.std(0))
    off = np.maximum(np.abs(got - want) - np.abs(np.spacing(want.astype(got.dtype))), 0)
    return float(np.max(np.sqrt(np.mean(off**2, 0)) / np.where(spread > 0, spread, np.inf)))
