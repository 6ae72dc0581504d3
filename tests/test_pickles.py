"""What an earlier release pickled opens whole, wherever the private classes have moved since."""

import copyreg
import inspect
import io
import pickle
import pkgutil
import re

import jax
import numpy as np
import pytest
from fixtures import FOLDER, NEW, X, Y, load, predict
from fixtures.pickled import (
    FITTED,
    KERNEL,
    OTHERS,
    PENALTIES,
    PUBLIC,
    RECIPES,
    RELEASES,
    UNFITTED,
    UNRELEASED,
    UNRELEASED_TAGS,
    record,
    training,
    unpickle,
)
from sklearn.base import clone

import ovkjax as ovk
from ovkjax._io.registry import PICKLED

ESTIMATORS = [name for name in FITTED if name.startswith("estimator")] + list(UNFITTED)
PINNED = [(file.stem, release) for release in RELEASES for file in (FOLDER / release).glob("*.pkl")]
PINNED.sort()
FILES = [pair for pair in PINNED if pair[0] in FITTED and pair[1] != RELEASES[0]]
PYTREES = [pair for pair in PINNED if pair[0] not in (*ESTIMATORS, *OTHERS)]


def assert_equal(actual, expected, where, tol=1e-8):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, where
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol, err_msg=where)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=where)


def assert_as_recorded(name, thing, recorded):
    """A later release may hold more, never less."""
    found = record(name, thing)
    if name == "batch":  # release 0.1.0 recorded the size of the batch
        recorded = recorded | {".held.kernel.output.num_tasks": 2}
    single = name in ("masked_float32", "version_3")
    for path, expected in recorded.items():
        assert_equal(found[path], expected, path, 1e-5 if single else 1e-8)
    assert repr(thing)


def test_the_last_release_has_pinned_every_recipe():
    assert {name for name, release in PINNED if release == RELEASES[-1]} == set(
        RECIPES
    ) - UNRELEASED


@pytest.mark.parametrize(("name", "release"), PINNED)
def test_it_holds_and_computes_the_same(name, release):
    thing, recorded = unpickle(name, release)
    assert_as_recorded(name, thing, recorded)
    assert_as_recorded(name, pickle.loads(pickle.dumps(thing)), recorded)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "release"), PYTREES)
def test_it_is_a_pytree(name, release):
    thing, recorded = unpickle(name, release)
    for copy in jax.tree.map(lambda leaf: leaf, thing), jax.jit(lambda tree: tree)(thing):
        assert type(copy) is type(thing)
        assert_as_recorded(name, copy, recorded)


@pytest.mark.parametrize(("name", "release"), FILES)
def test_a_releases_file_holds_what_its_pickle_does(name, release):
    file = FOLDER / release / f"{name}.ovk"
    assert_as_recorded(name, load(name, file), unpickle(name, release)[1])


@pytest.mark.parametrize(("name", "release"), [pair for pair in PINNED if pair[0] in FITTED])
def test_it_can_be_saved(name, release):
    thing, recorded = unpickle(name, release)
    ovk.save(stream := io.BytesIO(), thing)
    stream.seek(0)
    assert_as_recorded(name, load(name, stream), recorded)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[pytest.mark.slow]
            * bool(re.search("_cv|learned|class|spread|table|calib|average", name)),
        )
        for name in ESTIMATORS
    ],
)
def test_an_estimator_can_be_cloned_and_fitted(name):
    # Against a new one, since a later release may search or stop otherwise.
    expected = RECIPES[name]()
    expected = expected.fit(*training(name)) if name in UNFITTED else expected
    for estimator, _ in (unpickle(*pair) for pair in PINNED if pair[0] == name):
        for refitted in clone(estimator), estimator:
            refitted.fit(*training(name))
            assert_equal(predict(name, refitted), predict(name, expected), name)


def test_a_pinned_estimator_is_an_average():
    assert unpickle("estimator_average")[0]._others


@pytest.mark.slow
@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_learns(name):
    def learn(penalty):
        data = ovk.dataset(X, Y)
        return ovk.learn_output_kernel(KERNEL, data, 1e-2, penalty=penalty, progress=False).model

    expected = learn(RECIPES[name]()).predict(NEW)
    for penalty, _ in (unpickle(*pair) for pair in PINNED if pair[0] == name):
        assert_equal(learn(penalty).predict(NEW), expected, name)


def test_every_public_class_and_every_tag_is_in_some_pickle():
    held = set()

    class Census(pickle.Pickler):
        def reducer_override(self, thing):
            held.update(type(thing).__mro__)
            return NotImplemented

    Census(io.BytesIO()).dump([unpickle(name)[0] for name in set(RECIPES) - UNRELEASED])
    names = re.findall(r"^ovkjax(?:\.[a-z]+)?\.[A-Z]\w*", PUBLIC, re.MULTILINE)
    classes = set(filter(inspect.isclass, map(pkgutil.resolve_name, names)))
    classes |= {entry.cls for entry in PICKLED.values()}
    assert ovk.Model in classes
    assert classes - held == {PICKLED[tag].cls for tag in UNRELEASED_TAGS}


@pytest.mark.parametrize("name", sorted({name for name, _ in PYTREES}))
def test_a_new_pickle_names_one_function_and_no_class(name):
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(unpickle(name)[0]))).load()
    ours = {path for path in named if path.startswith("ovkjax")}
    # A module's kernel holds the function that applies it, which pickle can only name.
    assert ours - {"ovkjax._kernels.networks.each_row"} == {"ovkjax._io.pickles.restore"}


def test_a_pickle_from_a_newer_release_is_refused():
    restore, (tag, version, content, _) = copyreg.dispatch_table[ovk.RBF](ovk.RBF())
    for newer in (tag, version + 1, content), ("new", version, {}), (tag, version, {"new": 1}):
        with pytest.raises(ValueError, match="Upgrade ovkjax"):
            restore(*newer)
