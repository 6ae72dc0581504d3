"""`OVKRidgeCV` on tables as people keep them."""

import copy
import io
from contextlib import nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics import r2_score

import ovkjax as ovk
from ovkjax._auto import cleaning, units
from ovkjax._auto.rows import Rows
from ovkjax._auto.scaling import canonical
from ovkjax.sklearn import OVKClassifier, OVKRidge, OVKRidgeCV
from ovkjax.sklearn._inputs import read_X, read_y

rng = np.random.default_rng(0)
N = 90
SIZE, KIND = rng.normal(size=N).round(3), rng.choice(["oak", "elm", "ash"], N)
DAY = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, N), "D")
TABLE = pd.DataFrame({"size": SIZE, "kind": KIND, "day": DAY, "wet": SIZE > 0})
TRUTH = np.sin(2 * SIZE) + 2 * (KIND == "elm")
y = TRUTH + 0.1 * rng.normal(size=N)


def read(table):
    return read_X(OVKRidgeCV(), table, reset=True)[0]


@pytest.fixture(scope="module")
def model():
    return OVKRidgeCV().fit(TABLE, y)


def test_a_table_is_read_as_numbers_and_indicators():
    seconds = (DAY - pd.Timestamp(0)).total_seconds()
    indicators = KIND[:, None] == np.array([["ash", "elm", "oak"]])
    np.testing.assert_array_equal(read(TABLE), np.c_[SIZE, 0 * SIZE, seconds, SIZE > 0, indicators])


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.astype(str),
        lambda t: t.astype(object).to_numpy(),
        lambda t: t.to_numpy().tolist(),
        lambda t: t.convert_dtypes(),
        lambda t: t.astype({"kind": "category"}),
        lambda t: t.assign(kind=np.where(t.index % 2, " " + t.kind.str.upper(), t.kind)),
        lambda t: t.assign(day=t.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        lambda t: t.assign(day=t.day.dt.date),
        lambda t: pd.read_csv(io.StringIO(t.to_csv(index=False))),
    ],
)
def test_other_spellings_are_the_same_table(change):
    np.testing.assert_array_equal(read(change(TABLE)), read(TABLE))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas], ids=["polars", "arrow"])
def test_other_libraries_tables_are_the_same(convert):
    digits = pd.Categorical(np.array(["1", "2", "3"])[np.arange(N) % 3])
    table = TABLE.assign(code=digits, count=pd.array([None, *range(1, N)]))
    assert read(table).shape[1] == 6 + 3 + 3
    np.testing.assert_array_equal(read(convert(table)), read(table))
    np.testing.assert_array_equal(read_y(convert(table[["size"]]), N)[:, 0], SIZE)


@pytest.mark.parametrize(
    "cells",
    [
        ["1,5", "2", "2,25"],
        ["1,234.5", "12,000"],
        ["12%", "7.5 %"],
        ["$3.50", "$12"],
        ["31/01/2024", "01/02/2024"],
        ["3.1.24", "4.1.24"],
        ["31 Jan 2024", "1 February 2024"],
        ["Jan 31, 2024", "Mar-24"],
        ["8:30", "9:15 pm"],
    ],
    ids=str,
)
def test_numbers_and_dates_in_another_spelling_are_named(cells):
    column = pd.DataFrame({"a": cells * 10})
    with pytest.raises(ValueError, match="'a' of X looks like numbers or dates"):
        read(column)
    assert read(column.astype("category")).shape[1] == 1 + len(cells)


@pytest.mark.parametrize(
    "cells", [["18-25", "26-40"], ["3A", "4B"], ["May", "June"], ["1st", "2nd"]]
)
def test_categories_with_digits_stay_categories(cells):
    assert read(pd.DataFrame({"a": cells * 10})).shape[1] == 3


def test_labels_are_the_values_that_were_given():
    big = 2**56 + np.arange(N) % 2
    assert read(pd.DataFrame({"a": pd.Categorical(big)})).shape[1] == 3
    ridge = OVKRidge(task_column="id").fit(pd.DataFrame({"x": SIZE, "id": big}), y)
    assert ridge.tasks_.tolist() == [2**56, 2**56 + 1]
    with pytest.raises(ValueError, match="not seen in training"):
        ridge.predict(pd.DataFrame({"x": [0.0], "id": [2**56 + 2]}))
    with pytest.warns(UserWarning, match="tasks 1 and '1' differ only"):
        ridge.fit(pd.DataFrame({"x": SIZE, "id": [1, "1"] * (N // 2)}), y)


@pytest.mark.parametrize(
    ("others", "odd", "is_code"),
    [
        ([1, 2, 3, 4, 5], -9999, True),
        ([1, 2, 3, 4, 5], 99, True),
        ([-100, 250, 400], -9999, True),
        ([280.1, 300.4], 9.96921e36, True),
        ([0.1, 4], -999.9, True),
        ([1, 20, 45], 2318.4, False),
        ([5, 99, 450], 999, False),
        ([0], 999, False),
    ],
)
def test_only_what_looks_like_a_code_is_missing(others, odd, is_code):
    X = np.array([odd, *others * 8], float)[:, None]
    with pytest.warns(UserWarning, match="like a code") if is_code else nullcontext():
        tamed = cleaning.tamed(X, cleaning.usable_ranges(X, ["x"]))
    assert np.isnan(tamed[:, 0]).tolist() == [is_code] + [False] * (len(X) - 1)


@pytest.mark.slow
def test_a_column_of_numbers_that_is_empty_at_predict_is_named(model):
    with pytest.warns(UserWarning, match="'size' of X is mostly empty"):
        model.predict(TABLE.assign(size=np.nan))


def test_words_for_a_missing_number():
    cells = ["1.5", "NA", "", None, "n/a", 2, np.nan, pd.NA]
    expected = [1.5, *[np.nan] * 4, 2, np.nan, np.nan]
    np.testing.assert_array_equal(read(pd.DataFrame({"a": cells}))[:, 0], expected)


def test_durations_as_text():
    spans = pd.Series(pd.to_timedelta([9600, -3600, 3 * 86400, 90000.25, None], "s"))
    seconds = spans.dt.total_seconds()
    written = pd.read_csv(io.StringIO(spans.to_csv()), index_col=0)
    np.testing.assert_array_equal(read(written)[:, 0], seconds)
    cells = ["2:40:00", "-1 day, 23:00:00", "3 days", "25:00:00.25", ""]
    np.testing.assert_array_equal(read(pd.DataFrame({"a": cells}))[:, 0], seconds)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("day", lambda t: t.day.dt.day, "'day' of X held dates or durations at fit"),
        ("size", lambda t: t.day.astype(str), "'size' of X held plain numbers at fit"),
        ("kind", lambda t: t.kind.str[0], "'kind' of X has 90 values that fit did not see"),
    ],
)
def test_a_column_that_changed_its_kind_is_named(column, change, message):
    estimator = OVKRidgeCV()
    read_X(estimator, TABLE, reset=True)
    read_X(estimator, TABLE.astype(str).assign(size=np.nan), reset=False)
    with pytest.warns(UserWarning, match=message):
        read_X(estimator, TABLE.assign(**{column: change}), reset=False)


def test_a_time_of_two_parts_is_not_guessed():
    laps = pd.DataFrame({"lap": ["59:30", *(f"1:0{i}:00" for i in range(9))]})
    with pytest.warns(UserWarning, match="'lap' .* such as '59:30'"):
        assert np.isnan(read(laps)[0, 0])


def test_words_in_y():
    Y = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": ["4", "-", "n/a"]})
    np.testing.assert_array_equal(read_y(Y, 3), [[1, 4], [2, np.nan], [3, np.nan]])
    np.testing.assert_array_equal(read_y(Y.b, 3), [4, np.nan, np.nan])
    with pytest.raises(ValueError, match=r"Column 'b' of y must hold numbers.*'high'"):
        read_y(Y.assign(b="high"), 3)


@pytest.mark.slow
def test_task_labels_as_people_write_them():
    X, ridge = TABLE[["size", "kind"]], OVKRidge(task_column="kind")
    expected = ridge.fit(X, y).predict(X)
    messy = X.assign(kind=np.where(X.index % 2, X.kind.str.upper() + " ", X.kind))
    np.testing.assert_array_equal(ridge.predict(messy), expected)
    assert list(ridge.partial_fit(messy[:4], y[:4]).tasks_) == ["ash", "elm", "oak"]
    blank = pd.concat([X, pd.DataFrame({"size": [0.0], "kind": [None]})])
    np.testing.assert_allclose(ridge.fit(blank, [*y, np.nan]).predict(X), expected, atol=1e-6)
    with pytest.raises(ValueError, match="1 of them, first at position 90"):
        ridge.predict(blank)
    with pytest.warns(UserWarning, match="tasks 'ASH ' and 'ash' differ only"):
        ridge.fit(messy, y)


@pytest.mark.parametrize(("odd", "message"), [("Elm ", "differ only"), ("n/a", "as a class")])
def test_classes_that_look_like_slips(odd, message):
    with pytest.warns(UserWarning, match=message):
        OVKClassifier()._read(SIZE[:, None], [odd, *KIND[1:]], None)


@pytest.mark.slow
def test_a_new_category_in_more_rows_is_reported(model):
    with pytest.warns(UserWarning, match="'kind' of X has 2 values .* such as 'yew'"):
        copy.copy(model).partial_fit(TABLE[:2].assign(kind="yew"), y[:2])


def test_what_cannot_be_used_is_named():
    with pytest.warns(UserWarning, match="Column 'id' of X is ignored"):
        assert not read(pd.DataFrame({"id": [f"p{i}" for i in range(N)]})).any()
    with pytest.warns(UserWarning, match="Column 'mass' .* such as '12 kg'"):
        assert np.isnan(read(pd.DataFrame({"mass": ["12 kg", *map(str, SIZE)]}))[0, 0])


@pytest.mark.slow
def test_categories_and_names(model):
    assert r2_score(TRUTH, model.predict(TABLE)) > 0.98
    assert np.isnan(model.lengthscale_).tolist() == [False, True, False, False]
    shuffled = TABLE.assign(note="extra").iloc[:, ::-1]
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(TABLE))
    with pytest.raises(ValueError, match="kind"):
        model.predict(TABLE.drop(columns="kind"))


@pytest.mark.slow
def test_an_unseen_category_and_a_gap_lie_among_the_known(model):
    oak, elm, new = (model.predict(TABLE.assign(kind=k)) for k in ("oak", "elm", "fir"))
    with pytest.warns(UserWarning, match="'kind' of X has 90 values that fit did not see"):
        gap = model.predict(TABLE.assign(kind=None))
    assert np.all((oak < new) & (new < elm))
    np.testing.assert_array_equal(new, gap)


def test_a_saved_model_reads_tables_too(model, tmp_path):
    ovk.save(tmp_path / "model.ovk", model)
    holed = TABLE.assign(size=TABLE["size"].where(TABLE.index % 3 > 0))
    np.testing.assert_array_equal(
        ovk.load(tmp_path / "model.ovk").predict(holed), model.predict(holed)
    )


def test_an_input_far_from_all_training_rows_is_reported(model):
    with pytest.warns(UserWarning, match="Column 'size' of X holds -9999"):
        model.predict(TABLE.assign(size=-9999.0))


@pytest.mark.slow
@pytest.mark.parametrize("by_task", [False, True])
def test_a_code_among_the_targets_is_not_scored(by_task):
    table, Y = pd.DataFrame({"size": SIZE}), np.c_[y, -y]
    if by_task:
        table["site"] = np.arange(N) % 2
    ridge = OVKRidgeCV(task_column="site" if by_task else None).fit(table, Y)
    few, coded = slice(5), np.eye(5, 2, -1, dtype=bool)
    with pytest.warns(UserWarning, match="y holds -9999"):
        score = ridge.score(table[few], np.where(coded, -9999, Y[few]))
    assert score == ridge.score(table[few], np.where(coded, np.nan, Y[few]))
    assert score != ridge.score(table[few], Y[few])


def test_a_wild_cell_is_a_missing_one():
    first = np.arange(N) == 0
    with pytest.warns(UserWarning, match="holds -9999") as told:
        wild = OVKRidgeCV().fit(
            TABLE.assign(size=np.where(first, -9999, SIZE)), np.where(first[::-1], -9999, y)
        )
    assert [str(w.message).split(" holds")[0] for w in told] == ["y", "Column 'size' of X"]
    holed = TABLE.assign(size=np.where(first, np.nan, SIZE))
    clean = OVKRidgeCV().fit(holed, np.where(first[::-1], np.nan, y))
    np.testing.assert_allclose(wild.predict(TABLE), clean.predict(TABLE), atol=1e-6)
    assert r2_score(TRUTH, clean.predict(TABLE)) > 0.95


@pytest.mark.parametrize("law", ["lognormal", "standard_t", "poisson", "exponential"])
def test_long_tails_are_not_wild(law):
    draws = getattr(np.random.default_rng(1), law)(2, size=(300, 100))
    assert np.isinf(cleaning.usable_ranges(draws.astype(float), ["x"] * 100)).all()


def test_a_column_that_is_constant_but_for_rounding():
    level = (0.1 + SIZE).astype("f4") - SIZE.astype("f4")
    X = np.c_[level, 1.7e9 + np.arange(N) % 5]
    with pytest.warns(UserWarning, match="level is .* but for rounding"):
        ranges = cleaning.usable_ranges(X, ["level", "time"])
    np.testing.assert_array_equal(cleaning.tamed(X, ranges), X * [0, 1])


def test_gaps_take_nearly_their_conditional_mean():
    rng = np.random.default_rng(2)
    X = rng.multivariate_normal([5, -3], [[4, 1.8], [1.8, 1]], 2000)
    gaps = np.c_[rng.random(2000) < 0.1, np.zeros(2000, bool)]
    holed = np.where(gaps, np.nan, X)
    filling = cleaning.Filling.of(Rows(holed, X[:, 1:], None, np.ones(2000), 1))
    assert r2_score(5 + 1.8 * (X[gaps[:, 0], 1] + 3), filling.filled(holed)[gaps]) > 0.98
    assert filling.filled(holed).shape == X.shape
    telling = cleaning.Filling.of(Rows(holed, X[:, 1:] + 2 * gaps[:, :1], None, np.ones(2000), 1))
    np.testing.assert_array_equal(telling.filled(holed)[:, 2], gaps[:, 0])


def test_rows_recorded_twice_with_rounding_are_one():
    X, Y = rng.normal(size=(2, 200, 2))
    rows, places = canonical(
        Rows(np.r_[X, X.round(3)], np.r_[Y, Y.round(3)], None, np.ones(400), 2)
    )
    assert rows.size == 200
    np.testing.assert_array_equal(places[:200], places[200:])
    assert canonical(Rows(X, Y, None, np.ones(200), 2))[0].size == 200


def test_a_warp_has_an_inverse_everywhere():
    values = np.linspace(-50, 50, 101)[:, None] * [1, 1]
    warp = np.array([[1, 0], [0.5, 0], [2, 0], [np.cosh(2), 0]])
    bent = units.warped(values, warp)
    np.testing.assert_allclose(units.unwarped(bent, warp), values, atol=1e-12)
    np.testing.assert_allclose(bent[52], [np.arcsinh(2), 2])


@pytest.mark.slow
def test_skewed_columns_are_transformed_and_bands_follow():
    z, noise = np.random.default_rng(3).normal(size=(2, 1090, 1))
    X, y = np.exp(2 * z), np.exp(1.5 * np.sin(2 * z) + z / 2 + 0.2 * noise)[:, 0]
    X = np.minimum(X, 100)
    fitted = OVKRidgeCV().fit(X[:N], y[:N])
    assert "asinh of targets" in fitted.summary_.splitlines()[0]
    plain = GaussianProcessRegressor(kernels.Matern() + kernels.WhiteKernel(), normalize_y=True)
    assert fitted.score(X[N:], y[N:]) > plain.fit(X[:N], y[:N]).score(X[N:], y[N:])
    low, high = fitted.predict_interval(X[N:])
    assert 0.8 < np.mean((low < y[N:]) & (y[N:] < high)) < 0.97


def test_a_sparse_matrix_is_its_dense_one():
    X = np.c_[SIZE, SIZE > 1]
    fitted = OVKRidge().fit(sparse.csr_array(X), y)
    np.testing.assert_array_equal(
        fitted.predict(sparse.coo_matrix(X)), OVKRidge().fit(X, y).predict(X)
    )
