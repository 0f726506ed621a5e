"""`save` and `load`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from os import PathLike
from typing import Any

from fastbuf._delivery import gpus
from fastbuf._delivery.handoff import is_host
from fastbuf._util import options
from fastbuf.base import BaseBuffer
from fastbuf.checkpoint import atomic, restore, writer
from fastbuf.checkpoint.loading import Reader
from fastbuf.checkpoint.progress import shown
from fastbuf.checkpoint.snapshot import frozen
from fastbuf.errors import CheckpointError


def save(
    buffer: BaseBuffer, path: "str | PathLike[str]", *, compress: bool = False, progress: bool = False
) -> None:
    """See `BaseBuffer.save`."""
    compress, progress = options.flag("compress", compress), options.flag("progress", progress)
    path = _read_path(path)
    target = os.path.realpath(path)  # a symlink stays, and the file behind it is replaced
    try:
        # The buffer is free again before the wait for the disk.
        with (
            atomic.replacing(target) as file,
            tempfile.TemporaryFile(dir=os.path.dirname(target))
            if compress
            else contextlib.nullcontext() as spool,
            frozen(buffer) as snapshot,
            shown(snapshot, "Saving", progress) as source,
        ):
            writer.write(file, source, spool)
    except OSError as error:
        raise OSError(
            error.errno,
            f"The checkpoint was not saved ({error.strerror or error}), and any earlier one is intact. Save "
            "to a file in a writable folder that has room for it",
            path,
        ) from error


def load(
    path: "str | PathLike[str]",
    *,
    backend: str = "numba",
    output: str | None = None,
    device: Any = None,
    capacity: float | None = None,
    storage_dir: "str | PathLike[str] | None" = None,
    progress: bool = False,
) -> Any:
    """Resume the `Buffer` or `ReplayBuffer` that `save` wrote, with its ids, generator and open episodes.

    Args:
        path: The checkpoint. Nothing in it is run, and all of it is checked.
        backend: Where the data is to live, wherever it lived before.
        output: What batches hold. By default as saved, but `"numpy"` for `"cupy"` where there is no GPU.
        device: Where batches arrive. By default, where the data lives.
        capacity: By default as saved. A smaller one keeps the newest rows.
        storage_dir: A folder for scratch files that hold the rows, for a buffer larger than memory.
        progress: Show a progress bar.

    Raises:
        CheckpointError: The file is damaged, is not a checkpoint, or needs a newer fastbuf.
        MemoryError: The buffer does not fit. Pass a smaller `capacity`, or a `storage_dir`.
    """
    progress = options.flag("progress", progress)
    with opened(path) as reader:
        m = reader.manifest
        if output is None:
            output = "numpy" if m.output == "cupy" and (is_host(device) or not _has_gpu()) else m.output
        place = {"backend": backend, "output": output, "device": device, "storage_dir": storage_dir}
        with shown(reader, "Loading", progress) as source:
            buffer = restore.new_buffer(m, None, m.capacity if capacity is None else capacity, **place)
            restore.fill(buffer, source)
    return buffer


@contextlib.contextmanager
def opened(path: "str | PathLike[str]") -> Iterator[Reader]:
    """A reader whose errors name the file."""
    with open(path := _read_path(path), "rb") as file:
        try:
            yield Reader(file)
        except CheckpointError as error:
            error.args = (f"{path}: {error}",)
            raise


def _read_path(path: Any) -> str:
    if not isinstance(path, str | bytes | PathLike):
        raise TypeError(
            f"path must be a string or a Path, but got a {type(path).__name__}. For bytes in memory, pickle "
            "the buffer."
        )
    options.check_path("path", os.fsdecode(path))
    return os.fsdecode(path)


def _has_gpu() -> bool:
    try:
        gpus.device_index(gpus.import_cupy(), None)
    except (ImportError, RuntimeError):
        return False
    return True
