"""Stream the arrays of an .npz file. `numpy.load` would read each one whole."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fastbuf.arrays import Array, Shape
from fastbuf.offline.columns import Column, Deferred, refused

# zipfile raises RuntimeError for encrypted members, and a subclass of it for unknown compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, TokenError)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Give every way in which an archive can be broken one error."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(_damaged(what, error)) from None


def _damaged(what: str, cause: object) -> str:
    return f"{what} is damaged or cut short ({cause}). Copy or write the file again."


def members(archive: zipfile.ZipFile) -> dict[str, Column | Deferred]:
    """The arrays in an archive, by name."""
    return {
        info.filename.removesuffix(".npy"): _NpyMember(archive, info).column()
        for info in archive.infolist()
        if info.filename.endswith(".npy") and not info.filename.startswith("__MACOSX/")
    }


class _NpyMember:
    """One array, of which only the header has been read."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self._archive, self._info = archive, info
        self._name = repr(info.filename.removesuffix(".npy"))
        with reading(self._name), archive.open(info) as stream:
            old = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0(stream) if old else npy.read_array_header_2_0(stream)
            self._start = stream.tell()
        self.shape: Shape = header[0]
        self._by_column, self.dtype = header[1:]

    def column(self) -> Column | Deferred:
        if self.dtype.hasobject:
            return refused(
                f"{self._name} holds pickled objects, and unpickling can run any code. Save plain arrays, "
                "under names such as 'observations/pixels' for a dict. If you trust the file, load it "
                "yourself and pass a dict of arrays."
            )
        size, stored = math.prod(self.shape) * self.dtype.itemsize, self._info.file_size - self._start
        if size != stored or min(self.shape, default=0) < 0:
            return refused(
                _damaged(self._name, f"shape {self.shape} needs {size:,} bytes, and it has {stored:,}")
            )

        name = self._info.filename.removesuffix(".npy")
        if self._by_column and size:
            array = cache(self._transposed)
            return Column(name, self.shape, self.dtype, lambda a, b: np.ascontiguousarray(array()[a:b]))
        return Column(name, self.shape, self.dtype, self._in_order())

    def _open(self) -> IO[bytes]:
        stream = self._archive.open(self._info)
        stream.read(self._start)
        return stream

    def _in_order(self) -> Callable[[int, int], Array]:
        """Reads from a stream of its own, which it drops after the last row: there may be thousands."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        stream, position, last_row = None, 0, b""

        def read(start: int, stop: int) -> Array:
            nonlocal stream, position, last_row
            # Chunks of observations overlap by a row, and seeking back would inflate the member anew.
            data = last_row if start == position - 1 and stop > start else b""
            with reading(self._name):
                stream = stream or self._open()
                if not data and start != position:
                    stream.seek(self._start + start * row_bytes)
                data += stream.read((stop - start) * row_bytes - len(data))
                position, last_row = stop, data[len(data) - row_bytes :]
                if (stop,) >= self.shape[:1]:
                    stream.close()
                    stream, position, last_row = None, 0, b""
                return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

        return read

    def _transposed(self) -> Array:
        """In Fortran order each row is spread over the whole member, so it is unpacked to a scratch file."""
        with tempfile.TemporaryFile() as scratch:
            with reading(self._name), self._open() as stream:
                shutil.copyfileobj(stream, scratch)
            scratch.flush()
            return np.memmap(scratch, self.dtype, "r", shape=self.shape, order="F")
