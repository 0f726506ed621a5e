"""Keep arrays on disk, for sources that can be read only once and do not say how long they are."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape, squeezed
from fastbuf.offline import columns, names, views
from fastbuf.offline.columns import Column, Deferred


class ScratchFile:
    """A temporary file, which stays in memory while it is small. `stack` removes it."""

    def __init__(self, stack: ExitStack) -> None:
        self._file = stack.enter_context(tempfile.SpooledTemporaryFile(columns.CHUNK_BYTES))  # noqa: SIM115

    def put(self, array: Array) -> Callable[[], Array]:
        """Returns the function that reads the array back."""
        data = json.dumps(array.tolist()).encode() if array.dtype == object else array.tobytes()
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        return partial(self._get, offset, len(data), array.shape, array.dtype)

    def _get(self, offset: int, size: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        self._file.seek(offset)
        data = self._file.read(size)
        values = np.array(json.loads(data), dtype) if dtype.hasobject else np.frombuffer(data, dtype)
        return values.reshape(shape)


class ScratchColumn:
    """The rows of one name, in blocks. If they make no column, that matters only once it is needed."""

    def __init__(self, name: str, scratch: ScratchFile, from_csv: bool = False) -> None:
        self.name, self.rows, self.problem = name, 0, ""
        self._scratch, self._no_number, self._from_csv = scratch, "", from_csv
        self._shape: Shape | None = None
        self._blocks: list[tuple[int, np.dtype[Any], Callable[[], Array]]] = []

    def append(self, block: Array, no_number: str = "") -> None:
        """`no_number` says where a block that should be numbers is not."""
        self._no_number = self._no_number or no_number
        self._shape = block.shape[1:] if self._shape is None else self._shape
        if self._blocks and (block.dtype.kind in "biuf") != (self._blocks[0][1].kind in "biuf"):
            self.refuse(self._no_number or f"changes between text and numbers by row {self.rows:,}")
        elif squeezed(block.shape[1:]) != squeezed(self._shape):
            self.refuse(f"has the shape {block.shape[1:]} in row {self.rows:,}, and {self._shape} before")
        if not self.problem:
            get = self._scratch.put(block.reshape(len(block), *self._shape))
            self._blocks.append((len(block), block.dtype, get))
        self.rows += len(block)

    def skip(self, rows: int) -> None:
        """Rows that lack this name."""
        if rows and names.is_sparse(self.name):
            self.append(np.zeros(rows, bool))
        elif rows:
            self.refuse(f"is missing in row {self.rows:,}")

    def refuse(self, problem: str) -> None:
        self.problem = (
            self.problem or f"{self.name!r} {problem}. Repair that, or name another column with keys=."
        )

    def column(self) -> Column | Deferred:
        if self.problem:
            return columns.refused(self.problem)
        if self._shape is None:
            return columns.column_of(np.empty(0), self.name)
        lengths, dtypes, getters = zip(*self._blocks, strict=True)
        like = Column(self.name, (0, *self._shape), np.result_type(*set(dtypes)), getters[0])

        def part(number: int) -> Column:
            block = getters[number]()
            return replace(like, read=lambda start, stop: block[start:stop])

        return replace(views.joined(like, lengths, part), no_number=self._no_number, from_csv=self._from_csv)
