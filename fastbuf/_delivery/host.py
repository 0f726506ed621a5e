"""Hand batches over in the host memory that they were gathered into."""

from sys import getrefcount
from typing import Any

import numpy as np

from fastbuf._delivery.handoff import Handoff, Wrap, capsule_reader, from_capsule
from fastbuf._delivery.leases import UNSHARED, KeptMemory, Lease, aligned_offsets
from fastbuf._delivery.to_jax import empty_aligned
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Shape
from fastbuf.batch import Batch


class InPlace(Handoff):
    """The data of a batch is its `Lease`."""

    def __init__(self, layout: BatchLayout, kept: KeptMemory, output: str, device: Any = "cpu") -> None:
        """Only JAX takes another `device`, and makes the copy to it itself."""
        self._kept = kept
        super().__init__(layout, output, device)
        self._empty = empty_aligned if output == "jax" else np.empty
        if self._torch:
            self._from_capsule = from_capsule(self._torch)
            self._in_inference_mode = self._torch.is_inference_mode_enabled

    def _wrapper(self) -> Wrap:
        if self._torch is None:
            return lambda memory, shape, column: memory[0][column].view()
        to_tensor = capsule_reader(self._torch)
        return lambda memory, shape, column: to_tensor(memory[1][column].__dlpack__())

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        arrays, _, addresses = data
        if not addresses:
            addresses += [array.ctypes.data for array in arrays]
        return addresses[column]  # type: ignore[no-any-return]

    def take(self, shape: Shape, out: Batch | None) -> Lease:
        """Memory to gather a batch into."""
        if out is not None:
            return self.data_of(out, shape)  # type: ignore[no-any-return]
        layout = self._layout
        for idle in self._kept.blocks:  # as `idle` would, in two calls fewer
            counted = idle.counted
            if getrefcount(counted[0]) <= UNSHARED and idle.layout is layout and idle.shape == shape:  # noqa: SIM102
                if sum(map(getrefcount, counted)) == idle.unused:
                    return counted[0]  # type: ignore[no-any-return]
        layout.check_fits(shape)
        if block := self._kept.add(layout, shape, aligned_offsets(layout, shape)):
            return block.counted[0]  # type: ignore[no-any-return]
        arrays = tuple([self._empty(layout.shape_of(shape, c), f.dtype) for c, f in enumerate(layout.fields)])
        return arrays, arrays, []

    def deliver(self, memory: Lease, shape: Shape, out: Batch | None) -> Batch:
        """The batch for the memory that `take` gave, which is now filled."""
        if out is not None:
            return self.refilled(out)
        maker = self._maker
        if self._torch is None or self._halves or self._in_inference_mode():
            return maker.make(memory, shape)
        # What `make` would do, with two Python calls fewer for each field.
        read, views, wrapped = self._from_capsule, memory[1], {}
        for name, column in maker.plain:
            wrapped[name] = read(views[column].__dlpack__())
        return maker.make(memory, shape, wrapped)


class RawHostArrays(InPlace):
    """Gives the arrays themselves, for the package's own use."""

    def deliver(self, memory: Lease, shape: Shape, out: Batch | None) -> Any:
        return Lent(memory[0], memory)


class Lent(tuple[Any, ...]):
    """Arrays whose memory is not used again while this lives."""

    def __new__(cls, arrays: Columns, lease: Any) -> "Lent":
        self = tuple.__new__(cls, arrays)
        self.lease = lease  # type: ignore[attr-defined]
        return self
