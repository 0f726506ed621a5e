"""Write a checkpoint as a ZIP of NPY arrays.

`zipfile` writes one member after the other, which would take a pass over the ring for each field. Here all
arrays of a table grow side by side, each at its final place in the file.
"""

import io
import struct
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED

import numpy as np

from fastbuf.checkpoint.manifest import MANIFEST, CheckpointSource, Chunk, encode
from fastbuf.checkpoint.overlap import background
from fastbuf.fields import Field

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_SIGNATURE = b"PK\x03\x04"

_ZIP64 = 45  # the version of ZIP that has 64-bit sizes, which are always used
_SEE_ZIP64 = 0xFFFFFFFF
_EPOCH = (0, 0x21)  # 1980-01-01, so that equal buffers give equal files
_LAST_BLOCK = b"\x03\x00"  # ends a deflate stream


def npy_header(length: int, item: Field) -> bytes:
    header = io.BytesIO()
    description = {"descr": item.dtype.str, "fortran_order": False, "shape": (length, *item.shape)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


@dataclass
class _ZipEntry:
    name: bytes
    size: int
    method: int = ZIP_STORED
    offset: int = 0  # of its header
    written: int = 0  # after compression
    crc: int = 0
    pieces: list[tuple[int, int]] = field(default_factory=list)  # where it lies in the spool

    @property
    def start(self) -> int:
        """Where its data starts."""
        return self.offset + LOCAL_HEADER.size + len(self.name) + 20

    def _common(self, extra: int) -> tuple[int, ...]:
        return _ZIP64, 0, self.method, *_EPOCH, self.crc, _SEE_ZIP64, _SEE_ZIP64, len(self.name), extra

    def local_header(self) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.written)
        return LOCAL_HEADER.pack(LOCAL_SIGNATURE, *self._common(len(extra))) + self.name + extra

    def directory_entry(self) -> bytes:
        extra = struct.pack("<2H3Q", 1, 24, self.size, self.written, self.offset)
        values = (_ZIP64, *self._common(len(extra)), 0, 0, 0, 0, _SEE_ZIP64)
        return struct.pack("<4s6H3I5H2I", b"PK\x01\x02", *values) + self.name + extra


def write(
    file: IO[bytes],
    source: CheckpointSource,
    spool: IO[bytes] | None = None,
    objects: list[Hashable] | None = None,
) -> None:
    """With a `spool`, deflate the arrays. They wait there until their sizes, and so places, are known."""
    headers = {MANIFEST: encode(source.manifest, objects)}
    members = {MANIFEST: _ZipEntry(MANIFEST.encode(), len(headers[MANIFEST]))}
    for table in source.manifest.tables.values():
        for name, (length, item) in table.members().items():
            headers[name] = npy_header(length, item)
            size = len(headers[name]) + length * item.nbytes
            members[name] = _ZipEntry(f"{name}.npy".encode(), size, ZIP_DEFLATED if spool else ZIP_STORED)

    end = 0
    for member in members.values():
        member.offset = end
        end = member.start + member.size

    def append(name: str, data: bytes | memoryview) -> None:
        member = members[name]
        member.crc = zlib.crc32(data, member.crc)
        if spool and member.method == ZIP_DEFLATED:
            deflater = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
            data = deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)  # so that pieces can be joined
            member.pieces.append((spool.tell(), len(data)))
            spool.write(data)
        else:
            file.seek(member.start + member.written)
            file.write(data)
        member.written += len(data)

    def append_chunk(chunk: Chunk) -> None:
        for name, array in chunk.arrays.items():
            append(name, array.view(np.uint8).data)

    for name, header in headers.items():
        append(name, header)
    with background() as start:
        for name in source.manifest.tables:
            for chunk in source.chunks(name):  # in this thread, which holds the buffer's lock
                start(chunk.nbytes, append_chunk, chunk)

    end = 0
    for member in members.values():
        member.offset = end
        if spool and member.method == ZIP_DEFLATED:
            file.seek(member.start)
            for position, size in member.pieces:
                spool.seek(position)
                file.write(spool.read(size))
            member.written += file.write(_LAST_BLOCK)
        file.seek(member.offset)
        file.write(member.local_header())
        end = member.start + member.written
    file.seek(end)
    file.write(_directory(list(members.values()), end))


def _directory(members: list[_ZipEntry], offset: int) -> bytes:
    """The central directory, which starts at `offset`, and the three records that end a 64-bit ZIP."""
    entries, count = b"".join(member.directory_entry() for member in members), len(members)
    return (
        entries
        + struct.pack(
            "<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(entries), offset
        )
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + len(entries), 1)
        + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    )
