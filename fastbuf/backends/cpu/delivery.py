"""Hand batches over in the host arrays that they were gathered into."""

import math
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from fastbuf._delivery.batches import BatchLayout
from fastbuf._delivery.handoff import Handoff, Wrap, capsule_reader, from_capsule
from fastbuf._delivery.to_jax import empty_aligned
from fastbuf._storage.protocol import Columns
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Shape
from fastbuf.batch import Batch, LazyBatch

# Enough for a loop that prefetches a few batches, or alternates between sizes.
_MAX_KEPT = 6
_MAX_KEPT_BYTES = 1 << 29
# A field that was read once, for a log say, is wrapped in advance for at most this many batches.
_RELEARN_BATCHES = 256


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

    def __init__(self, layout: BatchLayout, output: str, device: Any = "cpu") -> None:
        """Only JAX takes another `device`, and makes the copy to it itself."""
        super().__init__(layout, output, device)
        self._empty = empty_aligned if output == "jax" else np.empty
        self._kept: list[_Kept] = []
        self._until_relearning = _RELEARN_BATCHES
        if self._torch:
            self._from_capsule = from_capsule(self._torch)
            self._in_inference_mode = self._torch.is_inference_mode_enabled

    def _wrapper(self) -> Wrap:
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

        nbytes = math.prod(shape) * self._layout.draw_size
        check_fits(f"A batch of shape {shape}", nbytes, "Ask for fewer rows at a time.")
        arrays = tuple([self._empty(shape + field.shape, field.dtype) for field in self._layout.fields])
        if nbytes <= _MAX_KEPT_BYTES:
            references = getrefcount(arrays) + 1  # counted as above, where `_Kept` holds one
            self._kept.append(_Kept(shape, arrays, nbytes, references, sum(map(getrefcount, arrays))))
            while len(self._kept) > _MAX_KEPT or sum(kept.nbytes for kept in self._kept) > _MAX_KEPT_BYTES:
                del self._kept[0]
        return arrays

    def deliver(self, arrays: Columns, shape: Shape, out: Batch | None) -> Batch:
        """The batch for arrays that `take` gave and that are now filled."""
        if out is not None:
            return self.refilled(out)
        batch: LazyBatch = self.batch(arrays, shape)
        if self._torch is not None and not self._in_inference_mode():
            # Wrap now what the caller read of recent batches, which spares each field three Python calls.
            read, wrapped = self._from_capsule, batch._wrapped
            for name, column in batch._read:
                wrapped[name] = read(arrays[column].__dlpack__())
            batch.__dict__ = wrapped.copy()
            self._until_relearning -= 1
            if self._until_relearning == 0:
                self._until_relearning, self._class._read = _RELEARN_BATCHES, ()
        return batch
