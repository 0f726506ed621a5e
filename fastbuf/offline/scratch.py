"""Keep arrays on disk, for sources that can be read only once and do not say how long they are."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import columns


class ScratchFile:
    """A temporary file, which stays in memory while it is small. `stack` removes it."""

    def __init__(self, stack: ExitStack) -> None:
        self._file = stack.enter_context(tempfile.SpooledTemporaryFile(columns.CHUNK_BYTES))  # noqa: SIM115

    def put(self, array: Array) -> Callable[[], Array]:
        """Returns the function that reads the array back."""
        offset, shape, dtype, size = self._file.seek(0, os.SEEK_END), array.shape, array.dtype, array.nbytes
        self._file.write(array.tobytes())

        def get() -> Array:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(size), dtype).reshape(shape)

        return get
