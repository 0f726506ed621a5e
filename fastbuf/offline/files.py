"""Open a file as a tree of arrays. Its content says what it is, whatever its name."""

import os
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, Any

from fastbuf._util.extras import require
from fastbuf._util.options import check_path
from fastbuf.offline import npz

_HDF5 = b"\x89HDF\r\n\x1a\n"
# Holds the compressed chunks that two reads share. The default of 1 MiB would inflate them twice.
_HDF5_CACHE_BYTES = 1 << 24

_UNPACK = "is compressed as a whole. Unpack it first."
_OTHER_FORMATS = {
    b"\x80": (
        "is a pickle, and unpickling can run any code. If you trust it, load it yourself (an SB3 buffer with "
        "stable_baselines3.common.save_util.load_from_pkl) and pass the result."
    ),
    b"\x93NUMPY": "is one .npy array. Pass a dict of them: {'obs': numpy.load(path, mmap_mode='r'), ...}.",
    b"\x1f\x8b": _UNPACK,
    b"BZh": _UNPACK,
    b"\xfd7zXZ": _UNPACK,
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


def open_file(source: Any, stack: ExitStack) -> tuple[str, Mapping[Any, Any]]:
    """The name and the arrays of a path, or of a binary file object. `stack` closes what is opened."""
    if hasattr(source, "read"):
        name, file = str(getattr(source, "name", "a file object")), source
    else:
        check_path("source", os.fsdecode(source))
        source = name = os.path.expanduser(os.fsdecode(source))
        file = stack.enter_context(_open_path(name))
    file.seek(0)
    start = file.read(32)
    if not isinstance(start, bytes):
        raise TypeError(f"{name} is open as text. Open it with mode 'rb', or pass its path.")
    if start.startswith(b"PK"):
        with npz.reading(name):
            archive = stack.enter_context(zipfile.ZipFile(file))
        if archive.namelist()[:1] == ["manifest.json"]:
            raise ValueError(f"{name} is a checkpoint. Open it with fastbuf.load.")
        if found := npz.members(archive, stack):
            return name, found
        raise ValueError(
            f"{name} is a zip archive without arrays. If torch.save wrote it, pass what torch.load returns."
        )
    if _is_hdf5(file):
        return name, stack.enter_context(_open_hdf5(source, name))
    for magic, problem in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"{name} {problem}")
    got = f"starts with {start[:16]!r}" if start else "is empty"
    raise ValueError(
        f"{name} is neither HDF5 nor .npz: it {got}. Read it yourself and pass a dict of arrays."
    )


def _open_path(path: str) -> IO[bytes]:
    minari = "For a Minari dataset, pass minari.load_dataset(its id)."
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Pass a list of the files in it, in order. {minari}")
    try:
        return open(path, "rb")
    except FileNotFoundError as error:
        error.add_note(f"Nothing is downloaded. {minari}")
        raise


def _is_hdf5(file: IO[bytes]) -> bool:
    offset, size = 0, file.seek(0, os.SEEK_END)
    while offset < size:  # a user block of 512 bytes, or a power of two above, may come first
        file.seek(offset)
        if file.read(len(_HDF5)) == _HDF5:
            return True
        offset = max(512, 2 * offset)
    return False


def _open_hdf5(source: Any, name: str) -> Any:
    h5py = require("h5py", f"The HDF5 file {name}", "hdf5")
    try:
        return h5py.File(source, "r", rdcc_nbytes=_HDF5_CACHE_BYTES)
    except OSError as error:
        raise ValueError(
            f"{name} cannot be opened ({error}). It is damaged, cut short or still being written."
        ) from None
