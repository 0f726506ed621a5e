"""`Buffer`: a ring of records."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from fastbuf import nesting
from fastbuf._storage import inputs
from fastbuf._storage.layout import FIRST_FIELD
from fastbuf.base import BaseBuffer, columns_of
from fastbuf.fields import read_named_specs
from fastbuf.priority import Prioritized


class Buffer(BaseBuffer):
    """Holds the newest `capacity` records, each with the same fields.

    Args:
        capacity: The number of records, below 2**31. A whole float such as `1e6` will do.
        fields: A dict of specs: `Field`s, Gymnasium spaces, or dicts and tuples of those.
        priority: `Prioritized(...)` to draw by priority, or None to draw uniformly.
        backend: Where the data lives: `"numba"` for host memory, or `"cupy"` for a GPU.
        output: What batches hold: `"torch"` tensors, or `"numpy"`, `"jax"` or `"cupy"` arrays.
        device: Where batches arrive. By default, where the data lives. It also picks the GPU of `"cupy"`.
        seed: Fixes the buffer's own random generator. No global generator is used.
        storage_dir: A folder for scratch files that hold the rows, for a buffer larger than memory.

    Raises:
        MemoryError: The buffer cannot fit this machine or container.
    """

    def __init__(
        self,
        capacity: float,
        fields: Mapping[str, Any],
        *,
        priority: Prioritized | None = None,
        backend: str = "numba",
        output: str = "torch",
        device: Any = None,
        seed: int | None = None,
        storage_dir: "str | PathLike[str] | None" = None,
    ) -> None:
        specs = read_named_specs("fields", fields)
        if not specs:
            raise ValueError("fields is empty. Declare at least one, such as {'x': fastbuf.Field((3,))}.")
        super().__init__(
            capacity, specs, columns_of(specs), priority, backend, output, device, seed, storage_dir
        )
        self._flatten = nesting.flattener(specs, "")

    def add(self, *, priority: Any = None, **fields: Any) -> int:
        """Copy one record in, evicting the oldest if the buffer is full, and return its id."""
        values = (None, None, None, priority, *self._flatten(fields))
        with self._lock:
            return self._store.add_one(values)

    def extend(self, *, priority: Any = None, **fields: Any) -> Any:
        """Add many records, given along a leading axis, as if one by one. Returns their ids."""
        values = (None, None, None, priority, *self._flatten(fields))
        rows = inputs.leading_length(self._layout, values, FIRST_FIELD)
        with self._lock:
            return self._store.add(values, rows, 0)
