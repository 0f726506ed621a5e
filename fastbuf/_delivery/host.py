"""Hand batches over in the host memory that they were gathered into."""

from typing import Any, TypeAlias
from weakref import ref

import numpy as np

from fastbuf._delivery.handoff import Handoff, Wrap, capsule_reader, from_capsule
from fastbuf._delivery.leases import KeptMemory, aligned_offsets, column_keys
from fastbuf._delivery.to_jax import empty_aligned
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Shape
from fastbuf.batch import Batch

# The arrays to gather a batch into, then what `deliver` needs.
BatchArrays: TypeAlias = tuple[Columns, Any, Any]
_ndarray = np.ndarray


class InPlace(Handoff):
    """A batch keeps its `BatchArrays`: the arrays, the same by key for the caller, and their addresses."""

    def __init__(self, layout: BatchLayout, kept: KeptMemory, output: str, device: Any = "cpu") -> None:
        """Only JAX takes another `device`, and makes the copy to it itself."""
        self._kept, self._column_keys = kept, column_keys(layout)
        super().__init__(layout, output, device)
        self._empty = empty_aligned if output == "jax" else np.empty
        if self._torch:
            self._from_capsule = from_capsule(self._torch)
            self._in_inference_mode = self._torch.is_inference_mode_enabled

    def _wrapper(self) -> Wrap:
        keys = self._column_keys
        if self._torch is None:
            return lambda memory, shape, column: memory[1][keys[column]]
        to_tensor = capsule_reader(self._torch)
        return lambda memory, shape, column: to_tensor(memory[1][keys[column]].__dlpack__())

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        arrays, _, addresses = data
        if not addresses:
            addresses += [array.ctypes.data for array in arrays]
        return addresses[column]  # type: ignore[no-any-return]

    def take(self, shape: Shape, out: Batch | None) -> BatchArrays:
        """Memory to gather a batch into."""
        if out is not None:
            return self.data_of(out, shape)  # type: ignore[no-any-return]
        layout = self._layout
        for idle in self._kept.blocks:  # as `idle` and `lease` would, in two calls fewer
            if idle.holder() is None and idle.layout is layout and idle.shape == shape:
                idle.holder = ref(lease := _ndarray((), idle.record, idle.memory))
                return idle.arrays, lease, idle.addresses
        layout.check_fits(shape)
        if block := self._kept.add(layout, shape, aligned_offsets(layout, shape)):
            return block.arrays, block.lease(), block.addresses
        arrays = tuple([self._empty(layout.shape_of(shape, c), f.dtype) for c, f in enumerate(layout.fields)])
        # Views, because kernels trust the shapes of the arrays.
        return arrays, dict(zip(self._column_keys, map(np.ndarray.view, arrays), strict=True)), []

    def deliver(self, memory: BatchArrays, shape: Shape, out: Batch | None) -> Batch:
        """The batch for the memory that `take` gave, which is now filled."""
        if out is not None:
            return self.refilled(out)
        maker = self._maker
        if self._torch is None or self._halves or self._in_inference_mode():
            return maker.make(memory, shape)
        # What `make` would do, with two Python calls fewer for each field.
        read, columns, keys, wrapped = self._from_capsule, memory[1], self._column_keys, {}
        for name, column in maker.plain:
            wrapped[name] = read(columns[keys[column]].__dlpack__())
        return maker.make(memory, shape, wrapped)


class RawHostArrays(InPlace):
    """Gives the arrays themselves, for the package's own use."""

    def deliver(self, memory: BatchArrays, shape: Shape, out: Batch | None) -> Any:
        return Lent(memory[0], memory[1])


class Lent(tuple[Any, ...]):
    """Arrays whose memory is not used again while this lives."""

    def __new__(cls, arrays: Columns, lease: Any) -> "Lent":
        self = tuple.__new__(cls, arrays)
        self.lease = lease  # type: ignore[attr-defined]
        return self
