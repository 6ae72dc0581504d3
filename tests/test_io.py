"""Saving and loading: old files, round trips, the registry, and every way to be refused."""

import dataclasses
import enum
import importlib
import io
import json
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import zipfile
from typing import NamedTuple

import fixtures
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import FOLDER, MODELS, NEW, VALUES, X, Y, with_functions

import ovkjax as ovk
from ovkjax._base.pytree import Node
from ovkjax._io import archive, registry
from ovkjax._io.codec import Decoder, Encoder
from ovkjax._io.values import KINDS
from ovkjax._kernels.base import Parametric
from ovkjax._solvers.options import Solver


@pytest.fixture
def model():
    return fixtures.load("masked_float32")


def saved(model):
    ovk.save(stream := io.BytesIO(), model)
    stream.seek(0)
    return stream


def edited(name, change):
    """A fixture with another header, and valid checksums."""
    header, members = archive.read(FOLDER / f"{name}.ovk")
    arrays = {member: members[member] for member in members.archive.namelist()[1:]}
    change(header)
    archive.write(stream := io.BytesIO(), header, arrays)
    stream.seek(0)
    return stream


def as_saved(thing):
    """A posterior is saved without the arguments that its derivatives need."""
    if isinstance(thing, ovk.Band):
        return thing._replace(model=as_saved(thing.model))
    return thing._replace(_source=None) if isinstance(thing, ovk.Posterior) else thing


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_files_of_earlier_releases_predict_the_same(name):
    expected = np.array(json.loads((FOLDER / f"{name}.json").read_text()))
    predicted = np.asarray(fixtures.predict(name, fixtures.load(name)))
    assert predicted.shape == expected.shape
    if expected.dtype.kind == "f":
        single = name in ("masked_float32", "version_3")
        np.testing.assert_allclose(predicted, expected, atol=1e-5 if single else 1e-9)
    else:
        np.testing.assert_array_equal(predicted, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_new_fit_comes_back_whole(name):
    before = MODELS[name]()
    after = fixtures.load(name, saved(before))
    assert type(after) is type(before)
    assert vars(after).keys() == vars(before).keys()
    assert_same(getattr(after, "model_", after), as_saved(getattr(before, "model_", before)))
    if hasattr(before, "model_"):
        assert repr(sorted(vars(after).items())) == repr(sorted(vars(before).items()))
    assert_same(fixtures.predict(name, after), fixtures.predict(name, before))


def test_labels_and_settings_come_back():
    header, arrays = archive.read(FOLDER / "values.ovk")
    encoder = Encoder([])
    fresh = json.loads(json.dumps(encoder.encode(VALUES), allow_nan=False))
    for decoder, content in [(arrays, header["content"]), (encoder.arrays, fresh)]:
        for after, before in zip(Decoder(decoder, []).decode(content), VALUES, strict=True):
            assert (type(after), repr(after), str(after)) == (
                type(before),
                repr(before),
                str(before),
            )


def test_the_registry_has_every_class_and_field():
    for module in pkgutil.walk_packages(ovk.__path__, "ovkjax."):
        importlib.import_module(module.name)

    def family(cls):
        own = [sub for sub in cls.__subclasses__() if sub.__module__.startswith("ovkjax.")]
        return {cls}.union(*map(family, own))

    classes = family(Parametric) | family(ovk.penalties.Penalty) | family(Solver)
    # Bases that are never instances, the default solver, and the wrapper of the output forms.
    exempt = {"Parametric", "ScalarKernel", "_Pair", "Radial", "Kernel", "BlockKernel", "Field"}
    exempt |= {"Form", "Penalty", "Solver", "OutputKernel"}
    exempt |= {"Loss", "Huber", "Quantile", "Custom", "_Swept"}  # a model keeps its loss's name
    exempt |= {"Squared", "OnLabels", "Hinge", "Logistic"}
    exempt |= {"_EntryKernel", "_Squared", "_AnyShape", "One"}  # made in a computation, never kept
    assert {cls.__name__ for cls in classes - set(registry.TAGS)} == exempt
    assert [field.name for field in dataclasses.fields(ovk.OutputKernel)] == ["_form"]
    for tag, entry in registry.NODES.items():
        assert sorted(entry.keys.values()) == sorted(
            f.name
            for f in dataclasses.fields(entry.cls)
            if f.name != "_source"  # for derivatives
        ), tag

    entries = {entry.cls.__name__: entry for entry in registry.estimators().values()}
    assert set(entries) == set(ovk.sklearn.__all__)
    for entry in entries.values():
        assert set(entry.cls().get_params()) <= set(entry.keys.values())


def test_every_tag_has_a_fixture_and_is_documented():
    headers = "".join(json.dumps(archive.read(file)[0]) for file in FOLDER.glob("*.ovk"))
    tags = {"array", *registry.NODES, *registry.estimators(), *KINDS}
    assert set(re.findall(r'"type": "([^"]+)"', headers)) == tags
    assert {file.stem for file in FOLDER.glob("*.ovk")} == {*MODELS, "values"}
    page = (FOLDER.parents[1] / "docs" / "format.md").read_text()
    keys = {key for entry in registry.NODES.values() for key in entry.keys}
    assert [word for word in tags | keys if f"`{word}`" not in page] == []


def test_a_file_needs_only_json_and_numpy(model, tmp_path):
    ovk.save(tmp_path / "m", model)
    assert os.listdir(tmp_path) == ["m"]
    assert (tmp_path / "m").read_bytes() == saved(model).getvalue()
    with np.load(tmp_path / "m", allow_pickle=False) as members:
        header = json.loads(members["header.json"])
        np.testing.assert_array_equal(members[header["content"]["coef"]["member"]], model.coef)


def test_a_failed_solve_is_still_one(model):
    failed = model._replace(coef=model.coef * np.nan, info=model.info._replace(converged=np.False_))
    assert_same(ovk.load(saved(failed)), failed)


def test_truncated_files(model):
    whole = saved(model).getvalue()
    for size in [*range(0, len(whole), 37), len(whole) - 1]:
        with pytest.raises(ValueError, match="truncated or corrupted"):
            ovk.load(io.BytesIO(whole[:size]))


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_a_damaged_byte_is_refused_or_changes_nothing(model, stride):
    whole, messages = saved(model).getvalue(), []
    places = range(0, len(whole), stride)
    for place in places:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        try:
            loaded = ovk.load(io.BytesIO(damaged))
        except ValueError as error:
            messages.append(str(error))
        else:
            assert_same(loaded, model)
    assert len(messages) > len(places) / 2
    assert all("truncated or corrupted" in message for message in messages)


def test_foreign_files(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    (tmp_path / "b").write_bytes(pickle.dumps([1]))
    (tmp_path / "c").write_text("x,y\n")
    with zipfile.ZipFile(tmp_path / "d", "w") as other:
        other.writestr("header.json", '{"format": "other", "version": 1}')
    for name, hint in {"a.npz": "ZIP", "b": "pickle", "c": "", "d": "ZIP"}.items():
        with pytest.raises(ValueError, match=f"{name}' was not written by ovk.save.*{hint}"):
            ovk.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        ovk.load(tmp_path / "absent")


def test_a_pickled_member_is_not_opened(model):
    old, stream = zipfile.ZipFile(saved(model)), io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        for name in old.namelist()[:-1]:
            file.writestr(name, old.read(name))
        with file.open(old.namelist()[-1], "w") as member:
            np.save(member, np.array([{}]))
    stream.seek(0)
    with pytest.raises(ValueError, match="allow_pickle"):
        ovk.load(stream)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h.update(version=archive.VERSION + 1), "newer.*Upgrade"),
        (lambda h: h["content"]["kernel"].update(type="kernel.next"), "newer.*kernel.next"),
        (lambda h: h["content"].update(warp=1), "newer.*warp"),
        (lambda h: h.update(version="1"), "corrupted"),
        (lambda h: h["content"].pop("center_weights"), "corrupted.*center_weights"),
        (lambda h: h["content"].update(coef=h["content"]["lam"]), "corrupted"),
        (lambda h: h.update(content=3), "corrupted"),
    ],
)
def test_headers_that_cannot_be_honoured(change, message):
    with pytest.raises(ValueError, match=message):
        ovk.load(edited("masked_float32", change))


def test_float64_is_never_rounded():
    expected = json.loads((FOLDER / "estimator_ridge_cv.json").read_text())
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match=r"float64 model.*jax_enable_x64"):
            fixtures.load("sum")
        assert fixtures.load("masked_float32").coef.dtype == np.float32
        estimator = fixtures.load("estimator_ridge_cv")
        np.testing.assert_allclose(estimator.predict(NEW), expected, atol=1e-9)


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    def full_disk(stream, *_, **__):
        stream.write(b"half")
        raise OSError("No space left on device")

    (file := tmp_path / "m.ovk").write_bytes(b"old")
    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(OSError, match="No space"):
        ovk.save(file, model)
    assert (os.listdir(tmp_path), file.read_bytes()) == (["m.ovk"], b"old")


def test_saving_again_keeps_links_and_permissions(model, tmp_path):
    (file := tmp_path / "m.ovk").touch(0o600)
    (link := tmp_path / "latest").symlink_to(file)
    ovk.save(link, model)
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert_same(ovk.load(str(file)), model)


def test_what_cannot_be_saved(model, tmp_path):
    class Mine(ovk.RBF):
        pass

    class Result(Node):
        model: ovk.Model

    own = model._replace(kernel=ovk.Separable(Mine(1.0), model.kernel.output))
    ragged = fixtures.load("batch")._replace(X=model.X)
    for thing, message in [
        (own, r"Mine is a class of your own.*ovk\.Custom"),
        (ragged, "out_axes"),
        (Result(model), r"Pass its \.model"),
        (model.kernel, "must be an ovk.Model"),
    ]:
        with pytest.raises(ValueError, match=message):
            ovk.save(tmp_path / "m", thing)
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda m: ovk.save(tmp_path / "m", m))(model)
    with pytest.raises(ValueError, match="not a regular file"):
        ovk.save(tmp_path, model)
    with pytest.raises(ValueError, match="binary"):
        ovk.save(io.StringIO(), model)
    with pytest.raises(FileNotFoundError, match="folder"):
        ovk.save(tmp_path / "absent" / "m", model)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, r"ovk\.Features with your function network.*template="),
        (with_functions().terms[0], r"ovk\.CustomMatrix with your function outer"),
        (
            ovk.Features(ovk.RBF(), fixtures.network, {"W": 1.0}),
            r"layers/0.*template's has \['W'\]",
        ),
        (with_functions(apply=lambda p, X: X @ p["layers"][0]), "other values"),
        (with_functions(apply=lambda p, X: p["absent"]), "fails on the saved parameters"),
        (with_functions(function=lambda r, x, z: fixtures.laplace(1.01 * r, x, z)), "other values"),
        (fixtures.network, "template must be"),
    ],
)
def test_a_wrong_template_is_refused(template, message):
    with pytest.raises(ValueError, match=message):
        ovk.load(FOLDER / "functions.ovk", template=template)


def test_a_template_gives_the_params_their_classes(model):
    class Params(NamedTuple):
        rate: float

    def narrow(params, x, z):
        return fixtures.laplace(params.rate, x, z)

    def kernel(rate, function=narrow):
        return ovk.Separable(ovk.Custom(function, Params(np.float32(rate))), model.kernel.output)

    batch = jax.tree.map(
        lambda *a: np.stack(a), *(model._replace(kernel=kernel(r)) for r in (90, 2))
    )
    assert_same(ovk.load(saved(batch), template=kernel(1)), batch)
    # Between the training rows both functions are zero.
    wrong = kernel(1, lambda params, x, z: jnp.square(narrow(params, x, z)))
    with pytest.raises(ValueError, match="other values"):
        ovk.load(saved(batch), template=wrong)


def test_estimators_refuse_or_warn_of_what_a_file_cannot_hold():
    from sklearn.base import clone
    from sklearn.pipeline import make_pipeline

    estimator = fixtures.load("estimator_ridge_cv")
    for thing, message in [
        (clone(estimator), "not fitted"),
        (make_pipeline(estimator), "Pipeline"),
    ]:
        with pytest.raises(ValueError, match=message):
            saved(thing)
    with pytest.warns(UserWarning, match=r"set_params\(cv="):
        loaded = ovk.load(saved(estimator.set_params(cv=iter([]))))
    np.testing.assert_array_equal(loaded.predict(NEW), estimator.predict(NEW))
    with pytest.raises(ValueError, match="not saved"):
        loaded.fit(X, Y)
    estimator.set_params(cv=None).note = "mine"
    with pytest.warns(UserWarning, match="note"):
        saved(estimator)
    del estimator.note
    estimator.tasks_ = np.array(list(enum.Enum("Color", "red blue")))
    with pytest.raises(ValueError, match=r"Color.*strings or numbers"):
        saved(estimator)


@pytest.mark.slow
def test_an_estimator_with_a_function_can_be_fitted_again():
    from ovkjax.sklearn import OVKRidge

    with jax.enable_x64(False):
        ridge = OVKRidge(ovk.Custom(fixtures.laplace, 0.7)).fit(X, Y)
        loaded = ovk.load(saved(ridge), template=OVKRidge(ovk.Custom(fixtures.laplace, 9.0)))
        np.testing.assert_array_equal(loaded.predict(NEW), ridge.predict(NEW))
        np.testing.assert_array_equal(loaded.fit(X, Y).predict(NEW), ridge.predict(NEW))


@pytest.mark.slow
def test_a_new_process_loads_without_the_heavy_imports(model, tmp_path):
    expected = model.predict(NEW)
    ovk.save(tmp_path / "m.ovk", model)
    code = (
        f"import sys, ovkjax as ovk; print(ovk.load(sys.argv[1]).predict({NEW.tolist()}).tolist());"
        "assert not {'sklearn', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.ovk"])
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "route"), [("sum", "unknown"), ("batch", "unknown"), ("version_2", "cg")]
)
def test_the_route_is_saved_since_version_2(name, route):
    assert archive.read(FOLDER / f"{name}.ovk")[0]["version"] == 1 + (route != "unknown")
    loaded = fixtures.load(name)
    assert loaded.info.route == route
    assert loaded.info.residual.shape == np.shape(loaded.info._route)
