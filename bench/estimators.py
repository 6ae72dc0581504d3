"""Accuracy and time of the tuned estimators with no settings, beside scikit-learn's models.

    python bench/estimators.py [--mulan] [--school] [--gaps] [--series] [--intervals]
                               [--landmine] [--digits] [--fashion] [--messy] [--time]

With no flag it runs them all. It exits with status 1 if a target is missed.
"""

import argparse
import gzip
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, train_test_split
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import ovkjax as ovk
from ovkjax import datasets
from ovkjax.sklearn import OVKClassifierCV, OVKRidgeCV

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


def _tuned(d: int) -> Any:
    return OVKRidgeCV()


@cache
def fits(name: str, make: Callable[[int], Any], lost: float) -> list[tuple[Any, ...]]:
    """For each fold of a Mulan set: the model, the training Y, and the test X and Y."""
    data = datasets.mulan(name)
    X = np.where(np.random.default_rng(0).random(data.X.shape) < lost, np.nan, data.X)
    folds = KFold(5, shuffle=True, random_state=0).split(X)
    return [(make(X.shape[1]).fit(X[a], data.Y[a]), data.Y[a], X[b], data.Y[b]) for a, b in folds]


@cache
def school_fits() -> list[tuple[Any, ...]]:
    data = datasets.school()
    X, y = np.c_[data.X, data.task], data.Y
    return [(OVKRidgeCV(task_column=-1).fit(X[a], y[a]), y[a], X[b], y[b]) for a, b in data.splits]


def mulan_table(models: dict[str, Callable[[int], Any]], lost: float) -> np.ndarray:
    def error(model: Any, known: np.ndarray, X: np.ndarray, Y: np.ndarray) -> float:
        squares = np.mean((model.predict(X) - Y) ** 2, 0)
        return np.sqrt(squares / np.mean((Y - known.mean(0)) ** 2, 0)).mean()

    print(f"{'':8}" + "".join(f"{name:>20}" for name in models))
    table: list[list[Any]] = []
    for name in MULAN:
        table.append([])
        print(f"{name:8}", end="")
        for make in models.values():
            start = time.perf_counter()
            table[-1].append(np.mean([error(*fold) for fold in fits(name, make, lost)]))
            print(f"{f'{table[-1][-1]:.3f} ({time.perf_counter() - start:.0f} s)':>20}", end="")
        print(flush=True)
    print(f"{'mean':8}" + "".join(f"{mean:20.4f}" for mean in np.mean(table, 0)))
    return np.mean(table, 0)


def mulan() -> bool:
    print("Mulan: each target's RMSE over that of the training mean, in five shuffled folds")
    models: dict[str, Callable[[int], Any]] = {
        "OVKRidgeCV": _tuned,
        "extra trees": lambda d: standardized(ExtraTreesRegressor(200, random_state=0)),
        "KernelRidge": kernel_ridge,
    }
    ours, *peers = mulan_table(models, 0)
    return verdict("0.495 or less, and below both peers", ours <= 0.495 and ours < min(peers))


def school() -> bool:
    print("School: percent of the test variance explained, in the ten published splits")
    data = datasets.school()
    dummies = OneHotEncoder(sparse_output=False).fit_transform(data.task[:, None])
    wide, y = np.c_[StandardScaler().fit_transform(data.X), dummies], data.Y
    ridge = RidgeCV(np.logspace(-2, 4, 13))
    peer = np.mean([ridge.fit(wide[a], y[a]).score(wide[b], y[b]) for a, b in data.splits])
    ours = np.mean([model.score(X, y) for model, _, X, y in school_fits()])
    print(f"OVKRidgeCV {ours:.2%}; RidgeCV with a column for each school {peer:.2%}")
    return verdict("38.3% or more", ours >= 0.383)


def gaps() -> bool:
    def errors(data: Any) -> tuple[np.ndarray, np.ndarray]:
        ((train, test),) = data.splits
        known = np.where(train, data.Y, np.nan)
        filled = OVKRidgeCV(verbose=True).fit(data.X, known).predict(data.X)
        hidden = np.where(test, data.Y, np.nan)[:, test.any(0)]
        return filled[:, test.any(0)] - hidden, np.nanmean(known, 0)[test.any(0)] - hidden

    jura = np.nanmean(abs(errors(datasets.jura())[0]))
    print(f"Jura: mean absolute error of the hidden cadmium {jura:.3f}")
    ours, baseline = (np.nanmean(part**2, 0) for part in errors(datasets.fx2007()))
    print(f"FX2007: squared error over that of the training mean {np.mean(ours / baseline):.3f}")
    return verdict("0.44 and 0.05 or less", jura <= 0.44 and np.mean(ours / baseline) <= 0.05)


def series() -> bool:
    print("Four related series of 5,000 rows, two with a gap of 200: RMSE in the gaps")
    rng, t = np.random.default_rng(0), np.arange(5000.0)

    def wander(width: float) -> np.ndarray:
        values = gaussian_filter1d(rng.normal(size=len(t)), width)
        return values / values.std()

    truth = np.outer(wander(15), [1, 0.8, -0.9, 0.6]) + 0.3 * np.transpose(
        [wander(150) for _ in range(4)]
    )
    hidden = np.zeros(truth.shape, bool)
    hidden[1000:1200, 0] = hidden[3000:3200, 2] = True
    Y = np.where(hidden, np.nan, truth + 0.1 * rng.normal(size=truth.shape))
    shared = ovk.Separable(ovk.Matern(20.0), ovk.OutputKernel(np.eye(4)))
    own = ovk.Separable(ovk.Matern(200.0), ovk.OutputKernel.from_diagonal(np.ones(4)))

    def by_hand() -> Any:
        with jax.enable_x64(True):
            return ovk.tune(shared + own, ovk.dataset(t, Y), intercept=True).model.predict(t)

    errors = []
    for fill in lambda: OVKRidgeCV(verbose=True).fit(t[:, None], Y).predict(t[:, None]), by_hand:
        start = time.perf_counter()
        errors.append(np.sqrt(np.mean((np.asarray(fill()) - truth)[hidden] ** 2)))
        print(f"{errors[-1]:.4f} in {time.perf_counter() - start:.0f} s", flush=True)
    return verdict("within 1.5 times a hand-built sum", errors[0] <= 1.5 * errors[1])


def intervals() -> bool:
    print("Intervals at 90%: the share of test entries held, and the width in deviations of y")

    def judge(model: Any, known: np.ndarray, X: np.ndarray, Y: np.ndarray) -> list[float]:
        low, high = model.predict_interval(X)
        return [np.mean((low <= Y) & (Y <= high)), np.mean((high - low) / known.std(0))]

    shares = []
    for name in ("Mulan", "School"):
        folds = [f for s in MULAN for f in fits(s, _tuned, 0)] if name == "Mulan" else school_fits()
        share, width = np.mean([judge(*fold) for fold in folds], 0)
        print(f"{name:8}{share:8.1%}{width:8.2f}", flush=True)
        shares.append(share)
    return verdict("87% to 94% on both", all(0.87 <= share <= 0.94 for share in shares))


def landmine() -> bool:
    print("Landmine: mean AUC over the fields, in three random halvings")
    data, scores = datasets.landmine(), []
    X, strata = np.c_[data.X, data.task], 2 * data.task + (data.Y > 0)
    for seed in range(3):
        a, b = train_test_split(
            np.arange(len(X)), test_size=0.5, stratify=strata, random_state=seed
        )
        model = OVKClassifierCV(task_column=-1).fit(X[a], data.Y[a])
        odds, fields = model.decision_function(X[b]), data.task[b, None] == np.unique(data.task)
        scores.append(np.mean([roc_auc_score(data.Y[b][at], odds[at]) for at in fields.T]))
        print(f"  {scores[-1]:.4f}  {model.summary_.splitlines()[0]}", flush=True)
    return verdict(f"{np.mean(scores):.4f} is 0.77 or more", np.mean(scores) >= 0.77)


def _fashion() -> tuple[np.ndarray, np.ndarray]:
    def read(part: str, header: int) -> np.ndarray:
        file = Path(os.environ["OVKJAX_DATA"], f"fashion_mnist/t10k-{part}-ubyte.gz")
        return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784)[:5000] / 255, read("labels-idx1", 8)[:5000]


def classes(name: str) -> bool:
    print(f"{name}: accuracy in three stratified shuffled folds")
    X, y = load_digits(return_X_y=True) if name == "digits" else _fashion()
    grid = {"C": [1, 10, 100], "gamma": np.array([0.3, 1, 3]) / (X.shape[1] * X.var())}
    models = OVKClassifierCV(), GridSearchCV(SVC(), grid, cv=3)
    folds = StratifiedKFold(3, shuffle=True, random_state=0).split(X, y)
    scores = [[model.fit(X[a], y[a]).score(X[b], y[b]) for model in models] for a, b in folds]
    ours, peer = np.mean(scores, 0)
    return verdict(f"{ours:.4f} is no worse than a grid-searched SVC's {peer:.4f}", ours >= peer)


def messy() -> bool:
    print("Mulan, with a tenth of X removed")
    boosted = partial(HistGradientBoostingRegressor, random_state=0)
    models = {"OVKRidgeCV": _tuned, "boosting": lambda d: MultiOutputRegressor(boosted())}
    ours, peer = mulan_table(models, 0.1)

    data = datasets.school()
    groups = {"year": (0, 3), "gender": (5, 7), "band": (7, 10), "ethnic": (10, 21)}
    groups |= {"intake": (21, 24), "denomination": (24, 27)}
    table = pd.DataFrame({"meals": data.X[:, 3], "top": data.X[:, 4], "school": data.task})
    for name, (start, stop) in groups.items():
        table[name] = [
            f"{name} {code:.0f}" for code in data.X[:, start:stop] @ np.arange(1, 1 + stop - start)
        ]
    typed, (a, b) = table.astype(dict.fromkeys([*groups, "school"], "category")), data.splits[0]
    pairs = (OVKRidgeCV(task_column="school"), table), (boosted(), typed)
    words, trees = (m.fit(X.iloc[a], data.Y[a]).score(X.iloc[b], data.Y[b]) for m, X in pairs)
    print(f"School's first split in words: OVKRidgeCV {words:.2%}; boosting {trees:.2%}")
    return verdict("no worse than boosting on either", ours <= peer and words >= trees)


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
    items: dict[str, Callable[[], bool]] = {
        item.__name__: item for item in (gaps, series, mulan, school, intervals, landmine, messy)
    }
    items |= {name: partial(classes, name) for name in ("digits", "fashion")} | {"time": timing}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in items:
        parser.add_argument(f"--{name}", action="store_true")
    chosen = [name for name, on in vars(parser.parse_args()).items() if on] or list(items)
    results = [items[name]() for name in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
