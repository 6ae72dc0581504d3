"""The container: a ZIP archive of a JSON header and NumPy arrays, each with its checksum."""

import contextlib
import io
import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from . import streams

FORMAT, VERSION = "ovkjax", 3
_HEADER = "header.json"
# `save` compresses nothing. An archive that was packed again may inflate to so many times its size,
# and so many bytes more.
_INFLATION, _SMALL = 20, 2**22

File = str | os.PathLike[str] | IO[bytes]
Arrays = dict[str, np.ndarray]

_OTHERS = {
    b"\x80": "it looks like a pickle, which is never opened",
    b"\x1f\x8b": "if it was saved through gzip.open, load it through gzip.open",
}
# zipfile reports a damaged field as whatever following it leads to.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    KeyError,
    RuntimeError,
    ValueError,
    OverflowError,
)


def describe(file: File) -> str:
    return repr(os.fspath(file)) if isinstance(file, str | os.PathLike) else "The file"


def damaged(file: File, detail: object) -> ValueError:
    return ValueError(
        f"{describe(file)} is truncated or corrupted ({detail}). Copy or save it again."
    )


def newer(file: File, detail: str) -> ValueError:
    return ValueError(f"{describe(file)} is from a newer ovkjax: {detail}. Upgrade ovkjax.")


def _is_path(file: File, method: str) -> bool:
    if isinstance(file, str | os.PathLike):
        return True
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise ValueError(f"file must be a path or an open binary file; got {type(file).__name__}.")
    if not getattr(file, {"read": "readable", "write": "writable"}[method], lambda: True)():
        raise ValueError(f'file is not open to {method}: open it with mode "{method[0]}b".')
    return False


def write(file: File, content: dict[str, Any], arrays: Arrays) -> None:
    header = json.dumps({"format": FORMAT, "version": VERSION} | content, indent=1, allow_nan=False)
    target: Any = _replacing(file) if _is_path(file, "write") else _sending(file)
    # A bare ZipInfo has a fixed date, so equal models make equal files.
    with target as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        for name, array in arrays.items():
            large = array.nbytes > 2**30
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=large) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextlib.contextmanager
def _sending(stream: Any) -> Iterator[IO[bytes]]:
    yield (content := io.BytesIO())
    streams.send(stream, content)


@contextlib.contextmanager
def _replacing(path: Any) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"{describe(path)} is not a regular file. Name one, or pass an open file.")
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"Cannot save to {describe(path)}: its folder does not exist.")
    draft = os.path.join(folder, f".ovkjax-{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as stream:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def read(file: File) -> tuple[dict[str, Any], "Members"]:
    """A stream's next archive, or a path's only one."""
    source: Any = file
    if not _is_path(file, "read"):
        with _reading(file):
            content = streams.receive(source)
        return _read(file, content)
    with open(source, "rb") as stream, _reading(file):
        content = streams.receive(stream)
        more = stream.read(4) == streams.MEMBER
    if more:
        raise ValueError(
            f"{describe(file)} holds several models. Open it, and call load on the open file once "
            "for each."
        )
    return _read(file, content)


def _read(file: File, stream: IO[bytes]) -> tuple[dict[str, Any], "Members"]:
    stream.seek(0)
    start = stream.read(30 + len(_HEADER))
    ours = start[30:] == _HEADER.encode()  # where ZIP puts the first member's name
    foreign = f"{describe(file)} was not written by ovk.save"
    if not start:
        raise ValueError(
            f"{describe(file)} has been read to its end, or else is truncated or corrupted. To "
            "read a stream again, or after saving to it, call its seek(0) first."
        )
    if not ours and not streams.MEMBER.startswith(start[:4]):
        hint = next((f": {text}" for magic, text in _OTHERS.items() if start.startswith(magic)), "")
        raise ValueError(f"{foreign}{hint}.")
    with _reading(file):
        archive = zipfile.ZipFile(stream)
        members = Members(archive, stream.seek(0, io.SEEK_END))
        named = ours or _HEADER in archive.namelist()
        header = json.loads(members.content(_HEADER)) if named else None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{foreign}: it is a ZIP archive with no ovkjax header.")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise damaged(file, f"its format version is {version!r}")
    if version > VERSION:
        raise newer(file, f"its format is version {version}, and this one reads up to {VERSION}")
    return header, members


class Members:
    """The arrays of an archive. Each is read when it is first asked for, and only then."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self.archive, self.room = archive, _INFLATION * size + _SMALL
        self.arrays: Arrays = {}

    def content(self, name: str) -> bytes:
        info = self.archive.getinfo(name)
        self.room -= info.file_size
        if self.room < 0 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(
                f"{name} is compressed, and claims {info.file_size:,} bytes. If you trust it, "
                "store the archive's members uncompressed"
            )
        with self.archive.open(info) as member:
            return member.read(info.file_size + 1)  # the end is where the checksum is verified

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            try:
                self.arrays[name] = _array(self.content(name))
            except _DAMAGE as error:
                raise ValueError(error) from error
        return self.arrays[name]


def _array(content: bytes) -> np.ndarray:
    """NumPy would allocate whatever the header declares."""
    stream, npy = io.BytesIO(content), np.lib.format
    first = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError(f"an array of shape {shape} has {len(content) - stream.tell():,} bytes")
    return npy.read_array(io.BytesIO(content), allow_pickle=False)


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise damaged(file, error) from error
