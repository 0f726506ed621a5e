"""HDF5 files. Groups of episodes go through h5py's low-level calls, which open a small array faster."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from fastbuf._util.extras import require
from fastbuf.arrays import Array
from fastbuf.offline.columns import Column, Tree, column_of, is_hdf5

_MAGIC = b"\x89HDF\r\n\x1a\n"
# Holds the compressed chunks that two reads share. The default of 1 MiB would inflate them twice.
_CACHE_BYTES = 1 << 24


def is_file(file: IO[bytes]) -> bool:
    offset, size = 0, file.seek(0, os.SEEK_END)
    while offset < size:  # a user block of 512 bytes, or a power of two above, may come first
        file.seek(offset)
        if file.read(len(_MAGIC)) == _MAGIC:
            return True
        offset = max(512, 2 * offset)
    return False


def open_file(source: str | IO[bytes], name: str, stack: ExitStack) -> Tree:
    h5py = require("h5py", f"The HDF5 file {name}", "hdf5")
    try:
        tree: Tree = stack.enter_context(h5py.File(source, "r", rdcc_nbytes=_CACHE_BYTES))
        return tree
    except OSError as error:
        raise ValueError(
            f"{name} cannot be opened ({error}). It is damaged, cut short or still being written."
        ) from None


def attributes(node: Any) -> Mapping[str, Any]:
    """The attributes of an HDF5 group. Anything else has none."""
    return node.attrs if is_hdf5(node) else {}


def names(group: Any, path: str) -> list[str]:
    """What the group at `path` holds."""
    found: list[bytes] = []
    group.id.links.iterate(found.append, obj_name=path.encode() or b".")
    return [name.decode() for name in found]


def has_group(group: Any, path: str) -> bool:
    try:
        sys.modules["h5py"].h5g.open(group.id, path.encode())
    except (KeyError, ValueError):
        return False
    return True


def column(group: Any, path: str, name: str) -> Column | None:
    """The array at `path`, if there is one."""
    h5py = sys.modules["h5py"]
    try:
        dataset = h5py.h5d.open(group.id, path.encode())
    except KeyError:
        return None
    shape, dtype = dataset.shape or (), dataset.dtype

    def read(start: int, stop: int) -> Array:
        if (stop - start,) == shape[:1] and dtype.kind in "biuf":
            rows = np.empty(shape, dtype)
            try:
                dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, rows)
                return rows
            except OSError:
                pass  # the high-level read below fails too, and says why
        return column_of(h5py.Dataset(dataset), path).read(start, stop)

    return Column(name, shape, dtype, read)
