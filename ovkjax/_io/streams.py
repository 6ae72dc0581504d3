"""One archive at a time on a stream, which may hold others and may not seek.

`zipfile` looks for an archive from the end of its file, and seeks back as it writes. So archives
are built and opened in memory, and their ends found from the records' own lengths (PKWARE's
APPNOTE.TXT, section 4.3).
"""

import io
import struct
from typing import IO

MEMBER = b"PK\x03\x04"
_END = b"PK\x05\x06"
# For each kind of record, its fixed part, of which only the lengths of what follows are unpacked.
_RECORDS = {b"PK\x01\x02": "<24x3H12x", b"PK\x06\x06": "<Q", b"PK\x06\x07": "<16x", _END: "<16xH"}
_SIZE_FOLLOWS, _SIZE_IN_EXTRA = 0x08, 2**32 - 1
# A damaged length must not be allocated at once.
_CHUNK = 2**24


def send(stream: IO[bytes], content: io.BytesIO) -> None:
    content.seek(0)
    while chunk := content.read(_CHUNK):
        written = stream.write(chunk)  # an unbuffered stream may take only a part
        if written is not None:
            content.seek(written - len(chunk), io.SEEK_CUR)
    if hasattr(stream, "flush"):
        stream.flush()


def receive(stream: IO[bytes]) -> io.BytesIO:
    """The next archive, and not a byte more. Of anything else, enough to tell what it is."""
    content = io.BytesIO()

    def copy(size: float) -> None:
        while size > 0 and (chunk := stream.read(int(min(size, _CHUNK)))):
            size -= content.write(chunk)

    def take(size: int) -> bytes:
        start = content.tell()
        copy(size)
        content.seek(start)
        return content.read()

    if (kind := take(4)) != MEMBER:
        copy(64)
        return content
    try:
        while kind == MEMBER:
            flags, size, name, extra = struct.unpack("<2xH10xI4x2H", take(26))
            if flags & _SIZE_FOLLOWS:
                break
            fields = take(name + extra)[name:]
            copy(struct.unpack_from("<12xQ", fields)[0] if size == _SIZE_IN_EXTRA else size)
            kind = take(4)
        while layout := _RECORDS.get(kind):
            copy(sum(struct.unpack(layout, take(struct.calcsize(layout)))))
            if kind == _END:
                return content
            kind = take(4)
    except struct.error:
        pass
    # It is damaged, or was written without seeking: `zipfile` must judge from its end.
    copy(float("inf"))
    return content
