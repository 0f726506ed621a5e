"""Hand batches over in the host arrays that they were gathered into."""

import math
from collections.abc import Callable
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from fastbuf.arrays import Shape
from fastbuf.backends.cpu.memory import check_fits
from fastbuf.backends.handoff import Handoff, capsule_reader
from fastbuf.backends.layout import Layout
from fastbuf.backends.protocol import Columns
from fastbuf.batch import Batch

# Enough for a loop that prefetches a few batches, or alternates between sizes.
_MAX_KEPT = 6
_MAX_KEPT_BYTES = 1 << 29


class _Kept(NamedTuple):
    shape: Shape
    arrays: Columns
    nbytes: int
    # The reference counts while nobody else holds any: the tuple's, and the sum of its arrays'.
    tuple_references: int
    array_references: int


class InPlace(Handoff):
    """The data of a batch is a tuple of arrays, which is used again once nobody holds any of it.

    Fresh arrays cost an allocation each, and large ones page faults. A batch holds the tuple. A NumPy view,
    a tensor, a view of that tensor or an autograd graph that saved it holds one array, as its base or
    through DLPack. So reference counts tell exactly when all are free.
    """

    def __init__(self, layout: Layout, names: dict[str, Any], output: str) -> None:
        super().__init__(layout, names, output, "cpu")
        self._kept: list[_Kept] = []

    def _wrapper(self) -> Callable[[Any, Shape, int], Any]:
        if self._torch is None:
            return lambda arrays, shape, column: arrays[column].view()
        to_tensor = capsule_reader(self._torch)
        return lambda arrays, shape, column: to_tensor(arrays[column].__dlpack__())

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data[column].ctypes.data)

    def take(self, shape: Shape, out: Batch | None) -> Columns:
        """Arrays to gather a batch into."""
        if out is not None:
            return self.data_of(out, shape)  # type: ignore[no-any-return]
        for kept_shape, arrays, _, tuple_references, array_references in self._kept:
            if (
                getrefcount(arrays) == tuple_references
                and kept_shape == shape
                and sum(map(getrefcount, arrays)) == array_references
            ):
                return arrays

        nbytes = math.prod(shape) * self._layout.output_size
        check_fits(f"A batch of shape {shape}", nbytes, "Ask for fewer rows at a time.")
        arrays = tuple([np.empty(shape + field.shape, field.dtype) for field in self._layout.outputs])
        if nbytes <= _MAX_KEPT_BYTES:
            references = getrefcount(arrays) + 1  # counted as above, where `_Kept` holds one
            self._kept.append(_Kept(shape, arrays, nbytes, references, sum(map(getrefcount, arrays))))
            while len(self._kept) > _MAX_KEPT or sum(kept.nbytes for kept in self._kept) > _MAX_KEPT_BYTES:
                del self._kept[0]
        return arrays

    def deliver(self, arrays: Columns, shape: Shape, out: Batch | None) -> Batch:
        """The batch for arrays that `take` gave and that are now filled."""
        return self.batch(arrays, shape) if out is None else self.refilled(out)
