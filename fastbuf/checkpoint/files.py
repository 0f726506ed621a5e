"""Open a checkpoint's file by its path."""

import contextlib
from collections.abc import Iterator
from os import PathLike
from typing import Any

from fastbuf._core import attach
from fastbuf._core.source import Place
from fastbuf._delivery import gpus
from fastbuf._delivery.handoff import is_host
from fastbuf._util import options
from fastbuf.buffer import Buffer
from fastbuf.checkpoint import restore
from fastbuf.checkpoint.loading import FileReader
from fastbuf.checkpoint.progress import with_progress
from fastbuf.checkpoint.saving import read_path
from fastbuf.errors import CheckpointError
from fastbuf.replay import ReplayBuffer


def load(
    path: str | PathLike[str],
    *,
    backend: str = "numba",
    output: str | None = None,
    device: object = None,
    capacity: float | None = None,
    frame_stack: object = None,
    frame_axis: object = None,
    compress: object = None,
    store_as: object = None,
    storage_dir: str | PathLike[str] | None = None,
    progress: bool = False,
) -> Any:
    """Resume the `Buffer` or `ReplayBuffer` that `save` wrote, with its ids, generator and open episodes.

    Args:
        path: The checkpoint. Nothing in it is run, and all of it is checked.
        backend: Where the data is to live, wherever it lived before.
        output: What batches hold. By default as saved, but `"numpy"` for `"cupy"` where there is no GPU
            or `device` is the host.
        device: Where batches arrive. By default, where the data lives.
        capacity: By default as saved. A smaller one keeps the newest rows.
        frame_stack: The option of a `ReplayBuffer`, to convert its observations, or 1 for no stacks. By
            default as saved. A new one needs room for the saved rows too, in host memory or `storage_dir`.
        frame_axis: Likewise.
        compress: Likewise, but it needs no more room.
        store_as: As `frame_stack`, with `"float32"` to round no further steps.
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
        place = Place(backend, output, device, storage_dir)
        with with_progress(reader, "Loading", progress) as source:
            given = {"frame_stack": frame_stack, "frame_axis": frame_axis}
            given |= {"compress": compress, "store_as": store_as}
            core = restore.converted(source, m.capacity if capacity is None else capacity, place, given)
    return attach(object.__new__(ReplayBuffer if m.has_steps else Buffer), core)


@contextlib.contextmanager
def opened(path: str | PathLike[str]) -> Iterator[FileReader]:
    """A reader whose errors name the file."""
    with open(path := read_path(path), "rb") as file:
        try:
            yield FileReader(file)
        except CheckpointError as error:
            error.args = (f"{path}: {error}",)
            raise


def _has_gpu() -> bool:
    try:
        gpus.device_index(gpus.import_cupy(), None)
    except (ImportError, RuntimeError):
        return False
    return True
