"""Accuracy and time of `OVKRidgeCV()` with no settings, beside scikit-learn's models.

    python bench/estimators.py [--mulan] [--school] [--jura] [--intervals] [--time]

With no flag it runs them all. It exits with status 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ovkjax import datasets
from ovkjax.sklearn import OVKRidgeCV

MULAN = ("slump", "edm", "jura", "atp1d", "oes97", "enb", "wq")


def standardized(model: Any) -> Any:
    pipeline = make_pipeline(StandardScaler(), model)
    return TransformedTargetRegressor(pipeline, transformer=StandardScaler())


def kernel_ridge(d: int) -> Any:
    """An RBF `KernelRidge` on standardised data, tuned over 56 settings by five shuffled folds."""
    grid = {"alpha": np.logspace(-5, 1, 7), "gamma": np.logspace(-2.5, 1, 8) / d}
    folds = KFold(5, shuffle=True, random_state=0)
    model = KernelRidge(kernel="rbf")
    return standardized(GridSearchCV(model, grid, cv=folds, scoring="neg_mean_squared_error"))


def verdict(claim: str, holds: Any) -> bool:
    print(f"{'met' if holds else 'MISSED'}: {claim}\n", flush=True)
    return bool(holds)


def mulan() -> bool:
    print("Mulan: each target's RMSE over that of the training mean, in five shuffled folds")
    models: dict[str, Callable[[int], Any]] = {
        "OVKRidgeCV": lambda d: OVKRidgeCV(),
        "extra trees": lambda d: standardized(ExtraTreesRegressor(200, random_state=0)),
        "KernelRidge": kernel_ridge,
    }
    print(f"{'':8}" + "".join(f"{name:>20}" for name in models))
    table = []
    for name in MULAN:
        data = datasets.mulan(name)
        errors, seconds = np.zeros(len(models)), np.zeros(len(models))
        for train, test in KFold(5, shuffle=True, random_state=0).split(data.X):
            baseline = np.mean((data.Y[test] - data.Y[train].mean(0)) ** 2, 0)
            for i, make in enumerate(models.values()):
                start = time.perf_counter()
                model = make(data.X.shape[1]).fit(data.X[train], data.Y[train])
                squares = np.mean((model.predict(data.X[test]) - data.Y[test]) ** 2, 0)
                errors[i] += np.sqrt(squares / baseline).mean() / 5
                seconds[i] += time.perf_counter() - start
        table.append(errors)
        cells = (f"{e:.3f} ({s:.0f} s)" for e, s in zip(errors, seconds, strict=True))
        print(f"{name:8}" + "".join(f"{cell:>20}" for cell in cells), flush=True)
    ours, *peers = means = np.mean(table, 0)
    print(f"{'mean':8}" + "".join(f"{mean:20.4f}" for mean in means))
    return verdict("0.515 or less, and below both peers", ours <= 0.515 and ours < min(peers))


def school() -> bool:
    print("School: percent of the test variance explained, in the ten published splits")
    data = datasets.school()
    X = np.c_[data.X, data.task]
    dummies = OneHotEncoder(sparse_output=False).fit_transform(X[:, -1:])
    wide = np.c_[StandardScaler().fit_transform(data.X), dummies]
    scores = []
    for train, test in data.splits:
        start = time.perf_counter()
        model = OVKRidgeCV(task_column=-1).fit(X[train], data.Y[train])
        ours, seconds = model.score(X[test], data.Y[test]), time.perf_counter() - start
        peer = RidgeCV(np.logspace(-2, 4, 13)).fit(wide[train], data.Y[train])
        scores.append((100 * ours, 100 * peer.score(wide[test], data.Y[test])))
        chosen = model.summary_.splitlines()[0]
        print(
            f"  {scores[-1][0]:.2f} (peer {scores[-1][1]:.2f})  {seconds:.0f} s  {chosen}",
            flush=True,
        )
    ours, peer = np.mean(scores, 0)
    print(f"OVKRidgeCV {ours:.2f}; RidgeCV with a column for each school {peer:.2f}")
    return verdict("37 or more", ours >= 37)


def jura() -> bool:
    print("Jura: mean absolute error of cadmium at the 100 sites where it is hidden")
    data = datasets.jura()
    ((train, test),) = data.splits
    model = OVKRidgeCV(verbose=True).fit(data.X, np.where(train, data.Y, np.nan))
    ours = np.abs(model.predict(data.X) - data.Y)[test].mean()
    known = train[:, 0]
    peer = kernel_ridge(2).fit(data.X[known], data.Y[known, 0]).predict(data.X[~known])
    alone = np.abs(peer - data.Y[test]).mean()
    print(f"OVKRidgeCV {ours:.3f}; KernelRidge on cadmium alone {alone:.3f}")
    return verdict("0.50 or less", ours <= 0.5)


def intervals() -> bool:
    print("Intervals at 90%: the share of test entries held, and the width in deviations of y")

    def judge(model: Any, X: np.ndarray, Y: np.ndarray, train: Any, test: Any) -> list[float]:
        low, high = model.fit(X[train], Y[train]).predict_interval(X[test])
        held = np.mean((low <= Y[test]) & (Y[test] <= high))
        return [held, np.mean((high - low) / Y[train].std(0))]

    table = []
    for name in MULAN:
        data = datasets.mulan(name)
        folds = KFold(5, shuffle=True, random_state=0).split(data.X)
        table.append(np.mean([judge(OVKRidgeCV(), data.X, data.Y, *fold) for fold in folds], 0))
        print("{:8}{:8.1%}{:8.2f}".format(name, *table[-1]), flush=True)
    data = datasets.school()
    X, model = np.c_[data.X, data.task], OVKRidgeCV(task_column=-1)
    results = {"Mulan": table, "School": [judge(model, X, data.Y, *s) for s in data.splits]}
    for name, rows in results.items():
        print("{:8}{:8.1%}{:8.2f}".format(name, *np.mean(rows, 0)))
    shares = [np.mean(rows, 0)[0] for rows in results.values()]
    return verdict("87% to 94% on both", all(0.87 <= share <= 0.94 for share in shares))


_TIMED = """
import time
{before}
start = time.perf_counter()
{timed}
print(time.perf_counter() - start)
"""
_ROWS = """
import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from ovkjax.sklearn import OVKRidgeCV
rng = np.random.default_rng(0)
X = rng.normal(size=(300, 8))
Y = np.sin(X[:, :4]) @ rng.normal(size=(4, 3)) + 0.2 * rng.normal(size=(300, 3))
grid = {"alpha": np.logspace(-3, 1, 5), "gamma": np.logspace(-3, 0, 4)}
"""


def fresh(before: str, timed: str) -> float:
    """The median time of a statement in three new processes, which have compiled nothing."""
    command = [sys.executable, "-c", _TIMED.format(before=before, timed=timed)]
    return float(np.median([float(subprocess.check_output(command)) for _ in range(3)]))


def timing() -> bool:
    print("Time to fit and predict 300 rows, 8 inputs and 3 outputs, compilation included")
    ours = fresh(_ROWS, "OVKRidgeCV().fit(X, Y).predict(X)")
    peer = fresh(_ROWS, "GridSearchCV(KernelRidge(kernel='rbf'), grid).fit(X, Y).predict(X)")
    print(f"OVKRidgeCV {ours:.2f} s; 20-point GridSearchCV {peer:.2f} s; ratio {ours / peer:.1f}")
    base, extra = fresh("", "import jax"), fresh("import jax", "import ovkjax")
    print(f"import jax {base:.2f} s; import ovkjax adds {extra:.2f} s")
    return verdict("a ratio under 20", ours < 20 * peer)


def main() -> int:
    items = {"mulan": mulan, "school": school, "jura": jura, "intervals": intervals, "time": timing}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in items:
        parser.add_argument(f"--{name}", action="store_true")
    chosen = [name for name, on in vars(parser.parse_args()).items() if on] or list(items)
    results = [items[name]() for name in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
