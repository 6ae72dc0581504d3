"""`OVKRidgeCV()` on 18 public tables, beside an earlier release of it and default CatBoost.

    python bench/tables.py [--against COMMIT] [--only ours|earlier|catboost] [SET ...]

Each contender runs in a process of its own, one after the other, so its time includes compiling.
The error is each target's RMSE over that of the training mean, averaged over targets and folds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import KFold

ROOT = Path(__file__).parent.parent
MULAN = "slump", "edm", "jura", "atp1d", "oes97", "enb", "wq"
UCI = "machine", "yacht", "autompg", "housing", "stock", "pendulum", "concrete", "airfoil", "wine"
LARGE = "pumadyn32nm", "pol"


def folds(name: str) -> Iterator[tuple[np.ndarray, ...]]:
    """Five shuffled folds of Mulan; of UCI the first three published ones, or one if large."""
    if name in MULAN:
        from ovkjax import datasets

        table = datasets.mulan(name)
        X, Y = table.X, table.Y
        pairs = KFold(5, shuffle=True, random_state=0).split(X)
    else:
        file = np.load(Path(os.environ["OVKJAX_DATA"], f"uci/{name}.npz"))
        X, Y = file["X"].astype(float), file["Y"].astype(float).reshape(len(file["X"]), -1)
        tests = file["test_mask"].astype(bool).T[: 1 if name in LARGE else 3]
        pairs = ((~test, test) for test in tests)
    return ((X[a], Y[a], X[b], Y[b]) for a, b in pairs)


def estimator(who: str) -> Any:
    if who == "catboost":
        from catboost import CatBoostRegressor
        from sklearn.multioutput import MultiOutputRegressor

        return MultiOutputRegressor(CatBoostRegressor(verbose=0, allow_writing_files=False))
    from ovkjax.sklearn import OVKRidgeCV

    return OVKRidgeCV()


def work(who: str, names: list[str]) -> None:
    for name in names:
        errors, start = [], time.perf_counter()
        for X, Y, new, truth in folds(name):
            squares = np.mean((estimator(who).fit(X, Y).predict(new) - truth) ** 2, 0)
            errors.append(np.sqrt(squares / np.mean((truth - Y.mean(0)) ** 2, 0)).mean())
        print(json.dumps([name, np.mean(errors), time.perf_counter() - start]), flush=True)


def results(who: str, names: list[str], commit: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        if who == "earlier":
            source = subprocess.check_output(["git", "archive", commit, "ovkjax"], cwd=ROOT)
            subprocess.run(["tar", "x", "-C", folder], input=source, check=True)
        place = {"PYTHONPATH": folder if who == "earlier" else str(ROOT)}
        command = [sys.executable, __file__, "--work", who, *names]
        lines = subprocess.check_output(command, env=os.environ | place, text=True).splitlines()
    return np.array([json.loads(line)[1:] for line in lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=[*MULAN, *UCI, *LARGE])
    parser.add_argument("--against", default="40802fd", help="a commit; the default is 0.2.0")
    parser.add_argument("--only", choices=["ours", "earlier", "catboost"])
    parser.add_argument("--work", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        return work(given.work, given.sets)
    contenders = [given.only] if given.only else ["ours", "earlier", "catboost"]
    table = {who: results(who, given.sets, given.against) for who in contenders}
    print(f"{'':12}" + "".join(f"{who:>18}" for who in table))
    for name, row in zip(given.sets, zip(*table.values(), strict=True), strict=True):
        print(f"{name:12}" + "".join(f"{f'{error:.4f} ({s:.0f} s)':>18}" for error, s in row))
    for who in contenders[1:]:
        ratios, seconds = table["ours"][:, 0] / table[who][:, 0], table["ours"][:, 1].sum()
        print(
            f"Over {who}: error {np.exp(np.log(ratios).mean()):.3f}, at worst {ratios.max():.3f}; "
            f"time {seconds / table[who][:, 1].sum():.2f}"
        )


if __name__ == "__main__":
    main()
