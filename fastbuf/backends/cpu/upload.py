"""Hand batches that were gathered on the host to another device, in one copy."""

import math
from typing import Any

import numpy as np

from fastbuf._delivery.batches import BatchLayout
from fastbuf._delivery.gpus import cupy_viewer, device_index, import_cupy
from fastbuf._delivery.handoff import Handoff, Wrap, import_output
from fastbuf._storage.protocol import Columns
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Shape
from fastbuf.batch import Batch


class Upload(Handoff):
    """The data of a batch is one block on the device. A subclass knows the library that holds it."""

    def take(self, shape: Shape, out: Batch | None) -> Columns:
        """Arrays to gather a batch into, all within one block on the host."""
        if out is not None:
            self.data_of(out, shape)
        nbytes = self._layout.offset(shape, -1)
        check_fits(f"A batch of shape {shape}", nbytes, "Ask for fewer rows at a time.")
        self._staged, block = self._host_block(nbytes)
        return tuple([self._layout.view(block, shape, c) for c in range(len(self._layout.fields))])

    def deliver(self, arrays: Columns, shape: Shape, out: Batch | None) -> Batch:
        staged, self._staged = self._staged, None
        block = self._send(staged, None if out is None else self.data_of(out, shape))
        return self.batch(block, shape) if out is None else self.refilled(out)

    def _host_block(self, nbytes: int) -> tuple[Any, Any]:
        """Host memory as `_send` wants it, and as a NumPy array."""
        raise NotImplementedError

    def _send(self, staged: Any, block: Any) -> Any:
        """Copy host memory to `block`, or to a new one if that is None, and return the block."""
        raise NotImplementedError


class ToTorch(Upload):
    """To a GPU the copy is from pinned memory and asynchronous. Torch reuses that memory only after it."""

    def __init__(self, layout: BatchLayout, device: Any) -> None:
        torch = import_output("torch")
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"torch cannot use device={device!r} ({error}). Pass one that it can, or None."
            ) from error
        self._pinned = self._device.type == "cuda"
        super().__init__(layout, "torch", str(self._device))

    def _wrapper(self) -> Wrap:
        layout, torch = self._layout, self._torch
        dtypes = [getattr(torch, field.dtype.name) for field in layout.fields]

        def to_tensor(block: Any, shape: Shape, column: int) -> Any:
            field, start = layout.fields[column], layout.offset(shape, column)
            with torch.inference_mode(False):
                part = block[start : start + math.prod(shape) * field.nbytes]
                # `data` has its own version counter, so changing one field does not spoil another's graph.
                return part.view(dtypes[column]).view(shape + field.shape).data

        return to_tensor

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.data_ptr()) + self._layout.offset(shape, column)

    def _host_block(self, nbytes: int) -> tuple[Any, Any]:
        staged = self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=self._pinned)
        return staged, staged.numpy()

    def _send(self, staged: Any, block: Any) -> Any:
        with self._torch.inference_mode(False):
            if block is None:
                block = self._torch.empty(len(staged), dtype=staged.dtype, device=self._device)
            return block.copy_(staged, non_blocking=self._pinned)


class ToCupy(Upload):
    """The copy runs on CuPy's current stream."""

    def __init__(self, layout: BatchLayout, device: Any) -> None:
        self._cupy = import_cupy()
        self._device = self._cupy.cuda.Device(device_index(self._cupy, device))
        super().__init__(layout, "cupy", f"cuda:{self._device.id}")

    def _wrapper(self) -> Wrap:
        return cupy_viewer(self._cupy, self._layout)

    def _host_block(self, nbytes: int) -> tuple[Any, Any]:
        staged = np.empty(nbytes, np.uint8)
        return staged, staged

    def _send(self, staged: Any, block: Any) -> Any:
        cuda = self._cupy.cuda
        with self._device:
            if block is None:
                block = cuda.alloc(max(staged.nbytes, 1))
            if staged.nbytes:  # from pageable memory, so the driver has read it when this returns
                stream = cuda.get_current_stream().ptr
                cuda.runtime.memcpyAsync(
                    block.ptr, staged.ctypes.data, staged.nbytes, cuda.runtime.memcpyHostToDevice, stream
                )
        return block
