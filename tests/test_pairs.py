"""Drug and target affinities (Davis and others, 2011), beside the published figures."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import ovkjax as ovk

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(real_data):
    return Path(os.environ["OVKJAX_DATA"]) / "davis"


def tables(folder):
    names = "drug-drug*", "target-target*", "drug-target*"
    return (np.loadtxt(next(folder.glob(name))) for name in names)


def of_pairs(drugs, targets):
    product = ovk.Columns(ovk.Precomputed(drugs), [0]) * ovk.Columns(ovk.Precomputed(targets), [1])
    return ovk.Separable(product, ovk.OutputKernel.identity(1))


def test_new_drugs_on_new_targets_have_rlscores_concordance(folder):
    drugs, targets, Kd = tables(folder)
    splits = np.load(folder / "rlscore_splits.npz")
    known = splits["BD_train_drugs"], splits["D_train_targets"]
    new = [np.setdiff1d(np.arange(size), side) for size, side in zip(Kd.shape, known, strict=True)]
    y = Kd[np.ix_(*known)].ravel()
    kernel = of_pairs(drugs @ drugs.T, targets @ targets.T)
    model = ovk.fit(kernel, ovk.dataset(ovk.cartesian(*known), y), 2.0**32 / len(y))
    predicted = np.asarray(model.predict(ovk.cartesian(*new)))

    truth = Kd[np.ix_(*new)].ravel()
    ordered = np.sign(truth[:, None] - truth[None])
    agreement = ordered * np.sign(predicted[:, None] - predicted[None])
    assert (1 + agreement.sum() / abs(ordered).sum()) / 2 == pytest.approx(0.687180, abs=5e-7)


def test_missing_pairs_are_predicted_as_well_as_by_deepdta(folder):
    drugs, targets, Kd = tables(folder)
    scale = np.sqrt(np.diag(targets))
    kernel = of_pairs(drugs, targets / np.outer(scale, scale))
    folds = json.loads((folder / "train_fold_setting1.txt").read_text())
    train, test = (
        np.concatenate(folds[:4]),
        json.loads((folder / "test_fold_setting1.txt").read_text()),
    )
    X, y = ovk.cartesian(*map(np.arange, Kd.shape)), -np.log10(Kd / 1e9).ravel()
    lams = np.logspace(-2, 1, 7) / len(train)
    path = ovk.sweep(kernel, ovk.dataset(X[train], y[train]), lams, cv=5, intercept=True)
    error = np.mean((np.asarray(path.model.predict(X[np.array(test)])) - y[test]) ** 2)
    assert error <= 0.261
