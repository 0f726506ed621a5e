"""Hand batches over: on the device without a copy, or on the host after one."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from fastbuf._delivery.batches import BatchLayout
from fastbuf._delivery.gpus import cupy_viewer
from fastbuf._delivery.handoff import Handoff, Wrap, capsule_reader
from fastbuf._storage.layout import IDS
from fastbuf._storage.state import table
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import BatchMemory, by_value
from fastbuf.backends.cuda.session import Session
from fastbuf.batch import Batch


class Block(NamedTuple):
    """The device memory that a batch is gathered into, and how kernels are told of it."""

    memory: Any
    argument: Array


class _FromDevice(Handoff):
    """Every method needs the device to be current."""

    def __init__(self, layout: BatchLayout, output: str, session: Session, device: str) -> None:
        self._session = session
        self._memory = DeviceMemory(session.device)
        self._offsets = table(self._memory, [ctypes.c_int64(offset) for offset in layout.offsets])
        super().__init__(layout, output, device)

    def _block(self, shape: Shape, memory: Any = None) -> Block:
        # After the columns that the caller sees comes the row of each entry's last step.
        size, hidden = self._layout.offset(shape, -1), math.prod(shape) * self._layout.fields[IDS].nbytes
        if memory is None:
            try:
                memory = self._session.device.cupy.cuda.alloc(max(size + hidden, 1))
            except (MemoryError, OverflowError) as error:
                raise MemoryError(
                    f"A batch of shape {shape} does not fit the GPU ({error}). Ask for fewer rows."
                ) from error
        columns = len(self._session.layout.outputs)
        outputs = BatchMemory(
            memory.ptr, self._layout.padded(shape), self._offsets, columns, memory.ptr + size
        )
        return Block(memory, by_value(outputs))


class InPlace(_FromDevice):
    """The data of a batch is one block from CuPy's pool, which reuses it in stream order once it is free."""

    def __init__(self, layout: BatchLayout, output: str, session: Session) -> None:
        super().__init__(layout, output, session, f"cuda:{session.device.index}")

    def _wrapper(self) -> Wrap:
        to_cupy = cupy_viewer(self._session.device.cupy, self._layout)
        if self._torch is None:
            return to_cupy
        to_tensor = capsule_reader(self._torch)
        # No stream has to wait: the batch was filled on torch's own.
        return lambda block, shape, column: to_tensor(to_cupy(block, shape, column).__dlpack__(stream=-1))

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.ptr) + self._layout.offset(shape, column)

    def take(self, shape: Shape, out: Batch | None) -> Block:
        """A block to gather a batch into."""
        return self._block(shape, None if out is None else self.data_of(out, shape))

    def deliver(self, block: Block, shape: Shape, out: Batch | None) -> Batch:
        """The batch for a block that `take` gave, and that kernels have been launched to fill."""
        if self._output == "jax":
            # CuPy orders an export after the stream that is current when a field is read, which may be
            # another one, or on another GPU.
            self._session.device.stream.synchronize()
        return self.batch(block.memory, shape) if out is None else self.refilled(out)


class Download(_FromDevice):
    """The data of a batch is a copy of its block on the host."""

    def __init__(self, layout: BatchLayout, output: str, session: Session) -> None:
        super().__init__(layout, output, session, "cpu")

    def _wrapper(self) -> Wrap:
        view = self._layout.view
        if self._torch is None:
            return view
        to_tensor = capsule_reader(self._torch)
        return lambda data, shape, column: to_tensor(view(data, shape, column).__dlpack__())

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.ctypes.data) + self._layout.offset(shape, column)

    def take(self, shape: Shape, out: Batch | None) -> Block:
        if out is not None:
            self.data_of(out, shape)
        return self._block(shape)

    def deliver(self, block: Block, shape: Shape, out: Batch | None) -> Batch:
        data, device = np.empty(self._layout.offset(shape, -1), np.uint8), self._session.device
        device.copy(data.ctypes.data, block.memory.ptr, data.nbytes, "DeviceToHost")
        device.stream.synchronize()
        if (self._layout.view(data, shape, IDS) < 0).any():
            self._session.check()  # the host has waited anyway, so the error need not be late
        if out is None:
            batch: Batch = self.batch(data, shape)
            return batch
        self.data_of(out, shape)[:] = data
        return self.refilled(out)
