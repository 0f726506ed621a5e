"""Hand batches over: on the device without a copy, or on the host after one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastbuf.arrays import Shape
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.gpus import cupy_viewer
from fastbuf.backends.handoff import Handoff, capsule_reader
from fastbuf.backends.layout import IDS, Layout
from fastbuf.batch import Batch

# Beyond the columns that the caller sees, a block has the row of each draw's last step.
_HIDDEN_BYTES = 8


class InPlace(Handoff):
    """The data of a batch is one block from CuPy's pool, which reuses it in stream order once it is free."""

    def __init__(self, layout: Layout, names: dict[str, Any], output: str, device: Device) -> None:
        self._device = device
        super().__init__(layout, names, output, f"cuda:{device.index}")

    def _wrapper(self) -> Callable[[Any, Shape, int], Any]:
        to_cupy = cupy_viewer(self._device.cupy, self._layout)
        if self._torch is None:
            return to_cupy
        to_tensor = capsule_reader(self._torch)
        # No stream has to wait: the batch was filled on torch's own.
        return lambda block, shape, column: to_tensor(to_cupy(block, shape, column).__dlpack__(stream=-1))

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.ptr) + self._layout.block_offset(shape, column)

    def take(self, shape: Shape, out: Batch | None) -> Any:
        """A block to gather a batch into."""
        return _new_block(self._device, self._layout, shape) if out is None else self.data_of(out, shape)

    def deliver(self, block: Any, shape: Shape, out: Batch | None, check: Callable[[], None]) -> Batch:
        """The batch for a block that `take` gave, and that kernels have been launched to fill."""
        return self.batch(block, shape) if out is None else self.refilled(out)


class Download(Handoff):
    """The data of a batch is a copy of its block on the host."""

    def __init__(self, layout: Layout, names: dict[str, Any], output: str, device: Device) -> None:
        self._device = device
        super().__init__(layout, names, output, "cpu")

    def _wrapper(self) -> Callable[[Any, Shape, int], Any]:
        view = self._layout.block_view
        if self._torch is None:
            return view
        to_tensor = capsule_reader(self._torch)
        return lambda data, shape, column: to_tensor(view(data, shape, column).__dlpack__())

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.ctypes.data) + self._layout.block_offset(shape, column)

    def take(self, shape: Shape, out: Batch | None) -> Any:
        if out is not None:
            self.data_of(out, shape)
        return _new_block(self._device, self._layout, shape)

    def deliver(self, block: Any, shape: Shape, out: Batch | None, check: Callable[[], None]) -> Batch:
        data = np.empty(self._layout.block_offset(shape, -1), np.uint8)
        self._device.copy(data.ctypes.data, block.ptr, data.nbytes, "DeviceToHost")
        self._device.stream.synchronize()
        if (self._layout.block_view(data, shape, IDS) < 0).any():
            check()  # the host has waited anyway, so the error need not be late
        if out is None:
            return self.batch(data, shape)
        self.data_of(out, shape)[:] = data
        return self.refilled(out)


def _new_block(device: Device, layout: Layout, shape: Shape) -> Any:
    nbytes = layout.block_offset(shape, -1) + layout.block_rows(shape) * _HIDDEN_BYTES
    try:
        return device.cupy.cuda.alloc(max(nbytes, 1))
    except (MemoryError, OverflowError) as error:
        raise MemoryError(
            f"A batch of shape {shape} does not fit the GPU ({error}). Ask for fewer rows."
        ) from error
