"""Stream the arrays of an .npz file. `numpy.load` would read each one whole."""

import math
import zipfile
from functools import cache

import numpy as np
from numpy.lib import format as npy

from fastbuf.arrays import Array, Shape
from fastbuf.offline import views
from fastbuf.offline.columns import Column, Deferred, refused
from fastbuf.offline.containers import damaged, reading


def members(archive: zipfile.ZipFile) -> dict[str, Column | Deferred]:
    """The arrays in an archive, by name."""
    return {
        info.filename.removesuffix(".npy"): _member(archive, info)
        for info in archive.infolist()
        if info.filename.endswith(".npy") and not info.filename.startswith("__MACOSX/")
    }


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Column | Deferred:
    """One array, of which only the header is read."""
    name = info.filename.removesuffix(".npy")
    with reading(repr(name)), archive.open(info) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, by_column, dtype = npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)
        header_bytes = file.tell()
    if dtype.hasobject:
        return refused(
            f"{name!r} holds pickled objects, and unpickling can run any code. Save plain arrays, under "
            "names such as 'observations/pixels' for a dict. If you trust the file, load it yourself and "
            "pass a dict of arrays."
        )
    size, stored = math.prod(shape) * dtype.itemsize, info.file_size - header_bytes
    if size != stored or min(shape, default=0) < 0:
        return refused(damaged(repr(name), f"shape {shape} needs {size:,} bytes, and it has {stored:,}"))

    def in_order(shape: Shape) -> Column:
        """Reads from a stream of its own, which it drops after the last row: there may be thousands."""
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        stream, position, last_row = None, 0, b""

        def read(start: int, stop: int) -> Array:
            nonlocal stream, position, last_row
            # Chunks of observations overlap by a row, and seeking back would inflate the member anew.
            data = last_row if start == position - 1 and stop > start else b""
            with reading(repr(name)):
                if stream is None:
                    stream = archive.open(info)
                    stream.read(header_bytes)  # seeking would turn the checksum off
                if not data and start != position:
                    stream.seek(header_bytes + start * row_bytes)
                data += stream.read((stop - start) * row_bytes - len(data))
                position, last_row = stop, data[len(data) - row_bytes :]
                if (stop,) >= shape[:1]:
                    stream.close()
                    stream, position, last_row = None, 0, b""
                return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

        return Column(name, shape, dtype, read)

    if not (by_column and size):
        return in_order(shape)
    # In Fortran order each row is spread over the whole member, so it is unpacked to a scratch file.
    array = cache(lambda: views.unpacked(in_order((math.prod(shape),))).reshape(shape, order="F"))
    return Column(name, shape, dtype, lambda start, stop: np.ascontiguousarray(array()[start:stop]))
