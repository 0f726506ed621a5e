"""Read a checkpoint's file, which may hold anything."""

import contextlib
import errno
import os
import struct
import zipfile
import zlib
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np

from fastbuf import nesting
from fastbuf._storage.varying import MAX_VALUE_BYTES
from fastbuf.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, Chunk, damaged, decode
from fastbuf.checkpoint.specs import StoredField
from fastbuf.checkpoint.writer import LOCAL_HEADER, LOCAL_SIGNATURE, npy_header
from fastbuf.errors import CheckpointError
from fastbuf.fields import Field, dtype_name

# The most that each allowed method can shrink data by.
_MAX_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_NPY_START = struct.Struct("<8sH")  # the magic string with the version, and the length of the header's text
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,
)


class FileReader:
    """A `CheckpointSource` that reads an open file.

    Once it is made, the file is known to be large enough for every array that its manifest promises. Each
    array's checksum is compared when its last chunk is read.
    """

    def __init__(self, file: IO[bytes], objects: list[Hashable] | None = None) -> None:
        self.size = file.seek(0, os.SEEK_END)
        _check_start(file)
        with _as_damage("it is truncated, or its table of contents is corrupt"):
            self._zip = zipfile.ZipFile(file)
        self._check_sizes()
        self._members = {MANIFEST: self._open(MANIFEST)}
        if (size := self._zip.getinfo(MANIFEST).file_size) > MAX_MANIFEST_BYTES:
            raise damaged(f"its manifest claims {size:,} bytes")
        self.manifest = decode(self._read(MANIFEST, size), objects or [])
        for table in self.manifest.tables.values():
            for name, (length, item) in table.members().items():
                self._open_array(name, length, item)
        if len(self._zip.infolist()) != len(self._members):
            raise damaged("it has members that its manifest does not list")
        self.compressed = any(info.compress_type != zipfile.ZIP_STORED for info in self._zip.infolist())
        self._read_defaults()

    def _check_sizes(self) -> None:
        members = self._zip.infolist()
        for info in members:
            if info.compress_type not in _MAX_RATIOS:
                raise damaged(f"{info.filename!r} has an unknown kind of compression")
            if info.file_size > info.compress_size * _MAX_RATIOS[info.compress_type]:
                raise damaged(f"{info.filename!r} claims more data than it can hold")
            if not 0 <= info.header_offset < self.size:
                raise damaged(f"{info.filename!r} lies outside the file")
        if sum(info.compress_size for info in members) > self.size:
            raise damaged("its members claim more data than the file has")

    def _open(self, member: str) -> IO[bytes]:
        try:
            info = self._zip.getinfo(member)
        except KeyError:
            raise damaged(f"{member} is missing") from None
        with _as_damage(f"{member} is corrupt"):
            return self._zip.open(info)

    def _open_array(self, name: str, length: int, item: Field) -> None:
        """The header is compared with the one expected, not parsed."""
        self._members[name] = self._open(f"{name}.npy")
        magic, text_size = _NPY_START.unpack(self._read(name, _NPY_START.size))
        header = npy_header(length, item)
        if (
            not header.startswith(magic)
            or self._read(name, text_size).rstrip() != header[_NPY_START.size :].rstrip()
            or self._zip.getinfo(f"{name}.npy").file_size
            != _NPY_START.size + text_size + length * item.nbytes
        ):
            raise damaged(f"{name} is not the {item.dtype} array of shape {(length, *item.shape)} expected")

    def _read(self, name: str, size: int) -> bytes:
        with _as_damage(f"{name} fails its checksum, or cannot be decoded"):
            data = self._members[name].read(size)
        if len(data) != size:
            raise damaged(f"{name} is truncated")
        return data

    def _read_defaults(self) -> None:
        arrays = {name: array for chunk in self.chunks("defaults") for name, array in chunk.arrays.items()}

        def with_default(leaf: StoredField) -> StoredField:
            if leaf.default is None:
                return leaf
            shape, values = leaf.field.shape, arrays[f"defaults/{leaf.name}"]
            default = values.reshape(shape) if leaf.default == "array" else values[0] if values.size else 0
            return replace(leaf, field=Field(shape, dtype_name(leaf.field), default))

        self.manifest = replace(self.manifest, fields=nesting.map_leaves(with_default, self.manifest.fields))

    def chunks(self, table: str, only: Collection[str] | None = None) -> Iterator[Chunk]:
        stored = self.manifest.tables[table]
        fields = {name: field for name, field in stored.arrays.items() if only is None or name in only}
        streams = [stream for stream in stored.streams if stream.sizes in fields]
        left = {stream.name: stream.nbytes for stream in streams}
        for rows in stored.spans():
            arrays = {
                n: np.frombuffer(self._read(n, len(rows) * f.nbytes), f.dtype) for n, f in fields.items()
            }
            for _, sizes, _, frame in streams:
                if not 0 <= arrays[sizes].min() <= arrays[sizes].max() <= (frame or MAX_VALUE_BYTES):
                    raise damaged(f"{sizes} has a size that no {'frame' if frame else 'value'} can have")
            for chunk in Chunk(rows, arrays).cut([arrays[s.sizes] for s in streams if not s.frame]):
                for name, sizes, _, _ in streams:
                    nbytes = int(chunk.arrays[sizes].sum(dtype=np.int64))
                    chunk.arrays[name] = np.frombuffer(self._read(name, nbytes), np.uint8)
                    left[name] -= nbytes
                yield chunk
        for name in filter(left.get, left):
            raise damaged(f"{name} has more bytes than its frames or values")


def _check_start(file: IO[bytes]) -> None:
    """Tell another program's file from a checkpoint that has lost its end."""
    file.seek(0)
    start = file.read(LOCAL_HEADER.size + len(MANIFEST))
    signature, name = start[: len(LOCAL_SIGNATURE)], start[LOCAL_HEADER.size :]
    if not (LOCAL_SIGNATURE.startswith(signature) and MANIFEST.encode().startswith(name)):
        raise CheckpointError(
            f"This is not a fastbuf checkpoint: it is not a ZIP file that starts with {MANIFEST}. Pass a "
            "file that buffer.save wrote, or read other data with fastbuf.load_dataset."
        )
    if len(name) < len(MANIFEST):
        raise damaged(f"it is truncated to {len(start)} bytes")


@contextlib.contextmanager
def _as_damage(cause: str) -> Iterator[None]:
    """Turn what `zipfile` raises for bad data into a `CheckpointError`. A failing disk stays an `OSError`."""
    try:
        yield
    except _ZIP_ERRORS as error:
        raise damaged(cause) from error
    except OSError as error:
        if error.errno != errno.EINVAL:  # a seek to an absurd offset
            raise
        raise damaged(cause) from error
