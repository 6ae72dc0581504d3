"""What `save` accepts, `load` returns."""

import bz2
import gzip
import io
import lzma
import zipfile

import fixtures
import pytest

import ovkjax as ovk
from ovkjax._io import streams


@pytest.fixture(scope="module")
def models():
    model = fixtures.load("masked_float32")
    return [model._replace(coef=model.coef + i) for i in range(3)]


def same(a, b):
    return (a.coef == b.coef).all() and (a.X == b.X).all()


@pytest.mark.parametrize("opener", [open, gzip.open, bz2.open, lzma.open])
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_models_come_back_in_turn(opener, mode, models, tmp_path):
    for part in [models] if mode == "wb" else [models[:1], models[1:]]:
        with opener(tmp_path / "m", mode) as file:
            for model in part:
                ovk.save(file, model)
    with opener(tmp_path / "m", "rb") as file:
        assert all(same(ovk.load(file), model) for model in models)
        with pytest.raises(ValueError, match="read to its end"):
            ovk.load(file)
    with pytest.raises(
        ValueError, match={open: "several", gzip.open: "gzip"}.get(opener, "not written")
    ):
        ovk.load(tmp_path / "m")


class Pipe(io.RawIOBase):
    """It cannot seek, and takes and gives a few bytes at a time."""

    def __init__(self):
        self.held = bytearray()

    def readable(self):
        return True

    writable = readable

    def write(self, data):
        self.held += data[:100]
        return len(data[:100])

    def read(self, size):
        data, self.held = bytes(self.held[: min(size, 7)]), self.held[min(size, 7) :]
        return data


def test_a_pipe_keeps_what_follows(models):
    pipe = Pipe()
    for model in models:
        ovk.save(pipe, model)
    pipe.write(b"rest")
    assert all(same(ovk.load(pipe), model) for model in models)
    assert pipe.read(4) == b"rest"
    with pytest.raises(ValueError, match="read to its end"):
        ovk.load(pipe)


def test_between_other_content_and_over_a_longer_one(models):
    stream = io.BytesIO(b"x" * 100_000)
    stream.seek(10)
    ovk.save(stream, models[1])
    end = stream.tell()
    stream.seek(10)
    assert same(ovk.load(stream), models[1])
    assert stream.tell() == end


def test_a_spent_stream_is_not_read_again(models):
    ovk.save(stream := io.BytesIO(), models[0])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"seek\(0\)"):
            ovk.load(stream)
        stream.seek(0)
        assert same(ovk.load(stream), models[0])


@pytest.mark.parametrize("kind", ["zip64", "sizes last"])
def test_other_forms_of_the_archive(kind, models, monkeypatch):
    """Large arrays take the first, and release 0.1.0 wrote the second to a pipe."""
    ovk.save(stream := io.BytesIO(), models[0])
    target = io.BytesIO()
    if kind == "zip64":
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    else:
        monkeypatch.setattr(target := Pipe(), "write", lambda b: target.held.extend(b) or len(b))
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(target, "w") as copy:
        for name in source.namelist():
            with copy.open(name, "w", force_zip64=kind == "zip64") as member:
                member.write(source.read(name))
    if kind == "zip64":
        whole = target.getvalue()
        target = io.BytesIO(whole * 2)
        assert streams.receive(target).getvalue() == whole
    assert same(ovk.load(target), models[0])


def test_the_wrong_mode(models, tmp_path):
    with open(tmp_path / "m", "wb") as file, pytest.raises(ValueError, match='mode "rb"'):
        ovk.load(file)
    with open(tmp_path / "m", "rb") as file, pytest.raises(ValueError, match='mode "wb"'):
        ovk.save(file, models[0])
