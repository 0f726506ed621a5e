"""Write a checkpoint's file."""

import os
import tempfile
from contextlib import nullcontext
from os import PathLike
from typing import Any

from fastbuf._core import Core
from fastbuf._util import options
from fastbuf.checkpoint import atomic, writer
from fastbuf.checkpoint.progress import with_progress
from fastbuf.checkpoint.snapshot import frozen


def save(
    core: Core[Any], path: str | PathLike[str], *, compress: bool = False, progress: bool = False
) -> None:
    """See `BaseBuffer.save`."""
    compress, progress = options.flag("compress", compress), options.flag("progress", progress)
    path = read_path(path)
    target = os.path.realpath(path)  # a symlink stays, and the file behind it is replaced
    try:
        # In this order, the buffer's lock is released before the wait for the disk.
        with (
            atomic.replacing(target) as file,
            tempfile.TemporaryFile(dir=os.path.dirname(target)) if compress else nullcontext() as spool,
            frozen(core) as snapshot,
            with_progress(snapshot, "Saving", progress) as source,
        ):
            writer.write(file, source, spool)
    except OSError as error:
        raise OSError(
            error.errno,
            f"The checkpoint was not saved ({error.strerror or error}), and any earlier one is intact. Save "
            "to a file in a writable folder that has room for it",
            path,
        ) from error


def read_path(path: object) -> str:
    if not isinstance(path, str | bytes | PathLike):
        raise TypeError(
            f"path must be a string or a Path, but got a {type(path).__name__}. For bytes in memory, pickle "
            "the buffer."
        )
    options.check_path("path", os.fsdecode(path))
    return os.fsdecode(path)
