"""Dates, durations, masks and nullable types are the same numbers at every entry point."""

import datetime as dt
import io
import json
import pickle
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_close, rbf

import ovkjax as ovk
from ovkjax._base.checks import read
from ovkjax.sklearn import OVKClassifier, OVKRidge

DAY = 86400.0
DAYS = pd.date_range("2021-03-01", periods=20)
SECONDS = 1614556800 + DAY * np.arange(20)
WAVE, OTHER = np.sin(np.arange(20) / 3), np.arange(20.0) % 3
SCALE = np.array([3 * DAY, 2.0])
KERNEL = ovk.Separable(ovk.RBF(SCALE), ovk.OutputKernel.identity(1))
K = rbf(*[np.c_[SECONDS, OTHER]] * 2, SCALE)
FITTED = K @ np.linalg.solve(K + 20 * 1e-3 * np.eye(20), WAVE)
TOKYO = DAYS.tz_localize("UTC").tz_convert(dt.timezone(dt.timedelta(hours=9)))
SPANS = DAYS - pd.Timestamp(0)

TIMES = {
    **{unit: DAYS.to_numpy().astype(f"M8[{unit}]") for unit in ("D", "h", "s", "ns")},
    "index": DAYS.as_unit("ms"),
    "zone": pd.Series(TOKYO.as_unit("ns")),
    "timestamps": list(TOKYO),
    "datetimes": TOKYO.to_pydatetime(),
    "dates": DAYS.date,
    "periods": DAYS.to_period("D"),
    "categories": pd.Series(TOKYO, dtype="category"),
    "durations": SPANS.to_numpy().astype("m8[D]"),
    "series of durations": pd.Series(SPANS.as_unit("us")),
    "timedeltas": list(SPANS.to_pytimedelta()),
}


@pytest.mark.parametrize("name", TIMES)
def test_an_instant_is_its_seconds(name):
    times, both = TIMES[name], np.c_[SECONDS, OTHER]
    np.testing.assert_array_equal(read(times, "X"), SECONDS)
    frame = pd.DataFrame({"day": times, "other": pd.array(OTHER, "Int64")})
    rows = [[time, int(other)] for time, other in zip(times, OTHER, strict=True)]
    for table in frame, frame.to_numpy(), rows:
        np.testing.assert_array_equal(read(table, "X"), both)


def test_fractions_of_a_second_do_not_depend_on_the_unit():
    counts = np.random.default_rng(0).integers(-(2**41), 2**41, 1000)
    values = [read(counts.astype("M8[ms]").astype(f"M8[{u}]"), "X") for u in ("ms", "us", "ns")]
    np.testing.assert_allclose(values[0], counts / 1000, rtol=1e-15)
    np.testing.assert_array_equal(values[1:], [values[0]] * 2)


HOLE = np.arange(20) == 5
MISSING = {
    "NaT": DAYS.where(~HOLE),
    "NaT with a zone": pd.Series(TOKYO.where(~HOLE)),
    "NaT among objects": list(TOKYO.where(~HOLE)),
    "None": np.where(HOLE, None, DAYS.date),
    "no duration": SPANS.where(~HOLE).to_numpy(),
    "masked dates": np.ma.array(DAYS.to_numpy(), mask=HOLE),
    "masked integers": np.ma.masked_equal(np.where(HOLE, -9999, SECONDS).astype(int), -9999),
    "masked rows": list(np.ma.array(SECONDS[:, None], mask=HOLE)),
    "nullable": pd.Series(SECONDS, dtype="Int64").mask(HOLE),
    "NA among objects": pd.Series(SECONDS, dtype="Float64").mask(HOLE).astype(object).to_numpy(),
}


@pytest.mark.parametrize("name", MISSING)
def test_missing_is_missing(name):
    holed = MISSING[name]
    np.testing.assert_array_equal(read(holed, "X").ravel(), np.where(HOLE, np.nan, SECONDS))
    np.testing.assert_array_equal(ovk.dataset(OTHER, holed).mask[:, 0], ~HOLE)
    for call in lambda: ovk.dataset(holed, WAVE), lambda: ovk.Nystrom(holed):
        with pytest.raises(ValueError, match="missing"):
            call()
    if np.ndim(holed) == 1:
        holed = holed[:, None] if isinstance(holed, np.ndarray) else pd.DataFrame({"t": holed})
    with pytest.raises(ValueError, match="NaN"):
        OVKRidge().fit(holed, WAVE)


def test_what_is_not_a_number():
    with pytest.raises(ValueError, match="rectangular array of numbers"):
        ovk.dataset(np.arange(20).astype("m8[M]"), WAVE)  # months have no fixed length
    with pytest.raises(ValueError, match=r"dates or durations.*np\.unique"):
        ovk.dataset(OTHER, WAVE, task=DAYS)
    with pytest.raises(ValueError, match="masked"):
        OVKRidge(task_column=1).fit(np.ma.masked_equal(np.c_[WAVE, OTHER], 2), WAVE)
    with pytest.raises(ValueError, match="sample_weight contains NaN"):
        OVKRidge().fit(OTHER[:, None], WAVE, np.ma.array(np.ones(20), mask=HOLE))


def frame(times):
    return pd.DataFrame({"day": times, "other": OTHER})


def test_every_entry_point_reads_alike():
    train, again = frame(DAYS.as_unit("s")), frame(TOKYO.as_unit("ns"))
    data = ovk.dataset(train, WAVE)
    assert_close(ovk.fit(KERNEL, data, 1e-3).predict(again), FITTED)
    assert_close(ovk.fit(KERNEL, data, 1e-3, solver=ovk.Nystrom(again)).predict(again), FITTED)
    assert_close(KERNEL.input(train, again), K)
    assert ovk.RBF(pd.Timedelta(days=3)).lengthscale == 3 * DAY
    for task in {}, {"task": "a"}:
        column = "task" if task else None
        estimator = OVKRidge(KERNEL.input, lam=1e-3, intercept=False, task_column=column)
        estimator.fit(train.assign(**task), WAVE)
        ovk.save(stream := io.BytesIO(), estimator)
        stream.seek(0)
        assert_close(ovk.load(stream).predict(again.assign(**task)), FITTED)
    classifier = OVKClassifier(KERNEL.input, lam=1e-4).fit(train, WAVE > 0)
    np.testing.assert_array_equal(classifier.predict(again), WAVE > 0)


def as_released(thing, how):
    """Without what release 0.1.0 did not record."""
    if how == "pickle":
        old = object.__new__(type(thing))
        state = {k: v for k, v in vars(thing).items() if k not in ("_times_in_seconds", "_float64")}
        old.__setstate__(state)
        return old
    ovk.save(stream := io.BytesIO(), thing)
    with zipfile.ZipFile(stream) as new, zipfile.ZipFile(older := io.BytesIO(), "w") as old:
        header = json.loads(new.read("header.json"))
        del header["content"]["times_in_seconds"]
        old.writestr("header.json", json.dumps(header))
        for name in new.namelist()[1:]:
            old.writestr(name, new.read(name))
    older.seek(0)
    return ovk.load(older)


@pytest.mark.parametrize("how", ["pickle", "file"])
def test_an_old_model_still_reads_counts_of_its_own_unit(how):
    k, counts = ovk.RBF(SCALE * [1e6, 1]), frame(SECONDS * 1e6)
    model = ovk.fit(ovk.Separable(k, KERNEL.output), ovk.dataset(counts, WAVE), 1e-3)
    for thing in model, OVKRidge(k, lam=1e-3, intercept=False).fit(counts, WAVE):
        old = as_released(thing, how)
        ovk.save(stream := io.BytesIO(), old)
        stream.seek(0)
        for copy in old, ovk.load(stream), pickle.loads(pickle.dumps(old)):
            assert_close(copy.predict(frame(TOKYO.as_unit("us"))), FITTED)
            with pytest.warns(UserWarning, match="unit that it was fitted with"):
                copy.predict(frame(TOKYO.as_unit("s")))


def test_an_old_model_of_other_inputs_has_the_structure_of_a_new_one():
    model = ovk.fit(KERNEL, ovk.dataset(np.c_[WAVE, WAVE], WAVE), 1e-3)
    assert jax.tree.structure(as_released(model, "file")) == jax.tree.structure(model)


@pytest.mark.slow
def test_pandas_is_not_needed():
    code = (
        "import sys, datetime; sys.modules['pandas'] = None; import ovkjax as ovk; "
        "assert ovk.RBF([datetime.timedelta(1)]).lengthscale[0] == 86400"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_targets_that_float32_would_blur():
    far, task = np.c_[WAVE, 5e6 + WAVE], np.tile([0, 1], 20)
    with jax.enable_x64(False):
        for Y, options in (far, {}), (far.ravel(), {"task": task}):
            with pytest.warns(UserWarning, match=r"near 5e\+06.*Subtract their mean"):
                ovk.dataset(np.arange(len(Y)), Y, **options)
        ovk.dataset(OTHER, np.c_[300 + WAVE, np.full(20, 0.1), 0.1 + WAVE - WAVE])
        ovk.dataset(OTHER, np.where(HOLE, 1e9 + 0.5, WAVE), mask=~HOLE)
