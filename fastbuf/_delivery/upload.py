"""Hand batches that were gathered on the host to another device, in one copy."""

import math
from typing import Any, TypeAlias

import numpy as np

from fastbuf._delivery.gpus import cupy_viewer, device_index, import_cupy
from fastbuf._delivery.handoff import Handoff, Wrap, import_output, is_host
from fastbuf._delivery.host import InPlace, RawHostArrays
from fastbuf._delivery.leases import Block, KeptMemory
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch
from fastbuf.fields import dtype_name
from fastbuf.nesting import leaves_of

# The arrays to gather into, their bytes, and any kept block with its lease.
Staged: TypeAlias = tuple[Columns, Any, Any]


class Upload(Handoff):
    """The data of a batch is one block on the device. A subclass knows the library that holds it."""

    def __init__(self, layout: BatchLayout, kept: KeptMemory, output: str, device: str) -> None:
        self._kept = kept
        super().__init__(layout, output, device)

    def take(self, shape: Shape, out: Batch | None) -> Staged:
        """Arrays to gather a batch into, all within one block on the host, and that block's bytes."""
        if self._capturing():
            raise RuntimeError(
                "A CUDA graph would replay only the upload of this batch, and never draw a new one. Call the "
                "buffer outside the graph and refill one batch with sample(out=batch), or use backend='cupy'."
            )
        if out is not None:
            self.data_of(out, shape)
        layout = self._layout
        block = self._kept.idle(layout, shape)
        if block is None:
            offsets = [layout.offset(shape, column) for column in range(len(layout.offsets))]
            layout.check_fits(shape)
            block = self._new_block(shape, offsets)
        if block is not None:
            return block.counted[0][0], block.owner, (block, block.counted[0])
        staged = np.empty(offsets[-1], np.uint8)
        return tuple([layout.view(staged, shape, c) for c in range(len(layout.fields))]), staged, (None, None)

    def deliver(self, memory: Staged, shape: Shape, out: Batch | None) -> Batch:
        _, staged, (block, _) = memory
        data = self._send(staged, block, None if out is None else self.data_of(out, shape))
        return self.batch(data, shape) if out is None else self.refilled(out)

    def _new_block(self, shape: Shape, offsets: list[int]) -> Block | None:
        return self._kept.add(self._layout, shape, offsets)

    def _capturing(self) -> bool:
        """Whether the copy would be recorded in a CUDA graph."""
        raise NotImplementedError

    def _send(self, staged: Any, block: Block | None, target: Any) -> Any:
        """Copy host memory to `target`, or to new memory if that is None, and return where it went."""
        raise NotImplementedError


class UploadToTorch(Upload):
    """To a GPU the copy is from pinned memory and asynchronous, and holds its block until it is done."""

    def __init__(self, layout: BatchLayout, kept: KeptMemory, device: object) -> None:
        torch = import_output("torch")
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"torch cannot use device={device!r} ({error}). Pass one that it can, or None."
            ) from error
        self._is_gpu = self._device.type == "cuda"
        self._check_dtypes(torch, layout)
        super().__init__(layout, kept, "torch", str(self._device))

    def _check_dtypes(self, torch: Any, layout: BatchLayout) -> None:
        """A batch travels as bytes, so a dtype that the device lacks would show only when a field is read."""
        for name, columns in layout.names.items():
            for field in (layout.fields[column] for column in leaves_of(columns)):
                try:
                    torch.empty(0, dtype=getattr(torch, dtype_name(field)), device=self._device)
                except (TypeError, RuntimeError) as error:
                    raise ValueError(
                        f"{name} has {dtype_name(field)} values, which torch cannot hold on {self._device} "
                        f"({error}). Declare it as Field({field.shape}, 'float32'), or pass device='cpu'."
                    ) from error

    def _wrapper(self) -> Wrap:
        layout, torch = self._layout, self._torch
        dtypes = [getattr(torch, field.dtype.name) for field in layout.fields]

        def to_tensor(block: Any, shape: Shape, column: int) -> Any:
            field, start = layout.fields[column], layout.offset(shape, column)
            with torch.inference_mode(False):
                part = block[start : start + math.prod(shape) * field.nbytes]
                # `data` has its own version counter, so changing one field does not spoil another's graph.
                return part.view(dtypes[column]).view(layout.shape_of(shape, column)).data

        return to_tensor

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.data_ptr()) + self._layout.offset(shape, column)

    def _capturing(self) -> bool:
        return self._is_gpu and bool(self._torch.cuda.is_current_stream_capturing())

    def _new_block(self, shape: Shape, offsets: list[int]) -> Block | None:
        if not self._is_gpu or not offsets[-1]:
            return super()._new_block(shape, offsets)
        nbytes = 1 << (offsets[-1] - 1).bit_length()  # as torch rounds pinned memory
        if not self._kept.make_room(self._layout, shape, nbytes):
            return None
        pinned = self._torch.empty(offsets[-1], dtype=self._torch.uint8, device="cpu", pin_memory=True)
        self._kept.blocks.append(block := Block(self._layout, shape, offsets, pinned.numpy(), nbytes, pinned))
        return block

    def _send(self, staged: Any, block: Block | None, target: Any) -> Any:
        torch = self._torch
        with torch.inference_mode(False):
            if target is None:
                target = torch.empty(len(staged), dtype=torch.uint8, device=self._device)
            if block is None or isinstance(staged, np.ndarray):
                # CUDA has read pageable memory when the call returns. Other devices promise no such thing.
                return target.copy_(torch.from_numpy(staged), non_blocking=self._is_gpu)
            target.copy_(staged, non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()
        block.busy = lambda: not copied.query()
        return target


class UploadToCupy(Upload):
    """The copy runs on CuPy's current stream."""

    def __init__(self, layout: BatchLayout, kept: KeptMemory, device: object) -> None:
        self._cupy = import_cupy()
        self._device = self._cupy.cuda.Device(device_index(self._cupy, device))
        super().__init__(layout, kept, "cupy", f"cuda:{self._device.id}")

    def _wrapper(self) -> Wrap:
        return cupy_viewer(self._cupy, self._layout)

    def _address(self, data: Any, shape: Shape, column: int) -> int:
        return int(data.ptr) + self._layout.offset(shape, column)

    def send(self, array: Array) -> Any:
        with self._device:
            return self._cupy.asarray(array)

    def _capturing(self) -> bool:
        with self._device:
            return bool(self._cupy.cuda.get_current_stream().is_capturing())

    def _send(self, staged: Any, block: Block | None, target: Any) -> Any:
        cuda = self._cupy.cuda
        with self._device:
            if target is None:
                target = cuda.alloc(max(staged.nbytes, 1))
            if staged.nbytes:  # from pageable memory, so the driver has read it when this returns
                stream = cuda.get_current_stream().ptr
                cuda.runtime.memcpyAsync(
                    target.ptr, staged.ctypes.data, staged.nbytes, cuda.runtime.memcpyHostToDevice, stream
                )
        return target


HostHandoff: TypeAlias = InPlace | Upload


def host_handoff(batch: BatchLayout, kept: KeptMemory, output: str, device: object) -> HostHandoff:
    """What takes batches that are put together on the host to where they are wanted."""
    if batch.target != "caller":
        return RawHostArrays(batch, kept, "numpy")
    if output == "cupy":
        return UploadToCupy(batch, kept, device)
    if device is None or is_host(device):
        return InPlace(batch, kept, output)
    if output == "jax":
        return InPlace(batch, kept, "jax", device)
    if output == "numpy":
        raise ValueError(
            f"NumPy arrays cannot arrive on device={device!r}. Pass output='torch', or no device."
        )
    return UploadToTorch(batch, kept, device)
