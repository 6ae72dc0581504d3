"""A frame's columns are matched by name, and an array's by position."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_close

import ovkjax as ovk

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(40, 3)), columns=["age", "dose", "mass"])
Y = pd.DataFrame({"up": np.sin(X.age), "far": 9 * X.dose}) + rng.normal(0, 0.1, (40, 2))
KERNEL = ovk.Separable(ovk.RBF([1.0, 2.0, 4.0]), ovk.OutputKernel.identity(2))
MIXED, SWAPPED = X[["mass", "age", "dose"]], Y[["far", "up"]]


@pytest.fixture(scope="module")
def post():
    return ovk.posterior(KERNEL, ovk.dataset(X[:20], Y[:20]), 1e-2)


def test_new_rows_in_any_order(post):
    ovk.save(stream := io.BytesIO(), post)
    for one in post, ovk.load(io.BytesIO(stream.getvalue())), jax.jit(lambda p: p)(post):
        for call in one.model.predict, one.variance:
            for given in MIXED, X, pd.DataFrame(X.to_numpy()):
                assert_close(call(given), call(X.to_numpy()))
    assert_close(KERNEL.input(X, MIXED), KERNEL.input(X.to_numpy()))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (X.rename(columns={"age": "Age"}), "lacks 'age' and it has 'Age' besides"),
        (X[["age", "dose"]], "lacks 'mass'"),
        (X.assign(id=1), "has 'id' besides"),
        (X[["age", "dose", "mass", "age"]], "repeated"),
    ],
)
def test_other_names_are_refused(post, frame, message):
    with pytest.raises(ValueError, match=message):
        post.model.predict(frame)


def test_data_sets_and_their_parts_in_any_order(post):
    plain, mixed = ovk.dataset(X[20:], Y[20:]), ovk.dataset(MIXED[20:], SWAPPED[20:])
    assert_close(ovk.conformal(post, mixed).radius, ovk.conformal(post, plain).radius)
    both = ovk.stack([plain, mixed])
    assert np.array_equal(*both.X)
    assert np.array_equal(*both.Y)

    data = ovk.dataset(X, Y, mask=SWAPPED > 0, weights=SWAPPED**2)
    same = ovk.dataset(X, Y, mask=Y.to_numpy() > 0, weights=Y.to_numpy() ** 2)
    assert np.array_equal(data._entry_weights, same._entry_weights)
    centers = ovk.fit(KERNEL, plain, 1e-2, solver=ovk.Nystrom(MIXED[:5])).X
    assert np.array_equal(centers, X[:5])
