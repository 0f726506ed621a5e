"""Open a file as a tree of arrays. Its content says what it is, whatever its name."""

import codecs
import re
import zipfile
from contextlib import ExitStack
from typing import IO

from fastbuf.offline.columns import Tree
from fastbuf.offline.containers import IS_POINTER, LFS, arrow, hdf5, logs, npz, reading, zarr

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
    LFS: IS_POINTER,
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "is text in UTF-16. Save it as UTF-8."),
}


def open_file(source: str | IO[bytes], name: str, stack: ExitStack) -> Tree:
    """The arrays of a path, or of a binary file object. `stack` closes what is opened."""
    file = stack.enter_context(_open_path(source)) if isinstance(source, str) else source
    file.seek(0)
    start = file.read(512)
    if not isinstance(start, bytes):
        raise TypeError(f"{name} is open as text. Open it with mode 'rb', or pass its path.")
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return _open_zip(source, file, name, stack)
    if start.startswith(arrow.PARQUET):
        return arrow.parquet([source], name)
    if start.startswith(arrow.IPC):
        return arrow.ipc(source, name, start)
    if hdf5.is_file(file):
        return hdf5.open_file(source, name, stack)
    for magic, problem in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"{name} {problem}")
    if re.match(rb"\s*\[\s*[\[{]", start):
        raise ValueError(f"{name} is one JSON list, and not JSON Lines. Pass what json.load returns.")
    if start and b"\0" not in start:
        return logs.tree(file, name, stack)
    got = f"starts with {start[:16]!r}" if start else "is empty"
    raise ValueError(
        f"{name} is neither HDF5 nor .npz: it {got}. Nor is it zarr, Parquet, Arrow or text. Read it "
        "yourself and pass a dict of arrays or a DataFrame."
    )


def _open_path(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except FileNotFoundError as error:
        error.strerror = (
            "Nothing is downloaded. For a Minari dataset, pass minari.load_dataset(its id). For one on a "
            f"hub, pass the folder that you have downloaded it to. {error.strerror}"
        )
        raise


def _open_zip(source: str | IO[bytes], file: IO[bytes], name: str, stack: ExitStack) -> Tree:
    with reading(name):
        archive = stack.enter_context(zipfile.ZipFile(file))
    if archive.namelist()[:1] == ["manifest.json"]:
        raise ValueError(f"{name} is a checkpoint. Open it with fastbuf.load.")
    if found := npz.members(archive):
        return found
    if zarr.is_in(archive.namelist()):
        if not isinstance(source, str):
            raise TypeError(f"{name} is a zipped zarr store, which is opened by its path. Pass that.")
        return zarr.open_zip(source, archive.namelist(), stack)
    raise ValueError(
        f"{name} is a zip archive without arrays. If torch.save wrote it, pass what torch.load returns. If "
        "it holds a dataset's files, unpack it."
    )
