"""Device memory for one call, from a cache that reuses it in the order of the call's stream."""

import math
from typing import Any

import numpy as np

from fastbuf.arrays import Shape
from fastbuf.backends.cuda.allocation import empty_caches
from fastbuf.backends.cuda.device import Device

_ALIGNMENT = 16
_RESULTS_A_SLAB = 32
_MAX_SLAB_BYTES = 1 << 20


class Scratch:
    """That cache is torch's if the stream is, and then a graph that torch captures owns its blocks.

    Every method needs the device to be current.
    """

    def __init__(self, device: Device) -> None:
        self._device, cupy, torch = device, device.cupy, device.torch
        self._allocate = cupy.cuda.alloc
        self._full: type[BaseException] = cupy.cuda.memory.OutOfMemoryError
        if torch:
            self._allocate = torch.empty(0, dtype=torch.uint8, device=f"cuda:{device.index}").new_empty
            self._full = torch.cuda.OutOfMemoryError
        self._retained: dict[int, object] = {}
        self._slab: tuple[int, Any, int] = (0, None, 0)  # its stream, the rest of it, and how large that is

    def block(self, nbytes: int) -> tuple[Any, int]:
        """A tensor of bytes or a CuPy `MemoryPointer`, and its address."""
        device = self._device
        try:
            block = self._allocate(nbytes or 1)
        except (self._full, OverflowError, TypeError):  # the last two for sizes beyond int64
            block = self._again(nbytes)
        if device.torch:
            return block, block.data_ptr()
        self.retain(block)
        return block, block.ptr

    def _again(self, nbytes: int) -> Any:
        if not self._device.capturing:
            empty_caches(self._device)
        try:
            return self._allocate(nbytes or 1)
        except (self._full, OverflowError, TypeError) as error:
            raise too_large(error) from error

    def retain(self, owner: object) -> None:
        """If this call is being captured, keep memory that its replays use for as long as the buffer."""
        if self._device.capturing:
            self._retained[id(owner)] = owner

    def result(self, shape: Shape, dtype: np.dtype) -> Any:
        """A CuPy array for the call's launches to fill, and for the caller to use on CuPy's stream."""
        device, cupy = self._device, self._device.cupy
        if device.cupy_stream.ptr == device.stream.ptr and not device.capturing:
            return cupy.ndarray(shape, dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        if not device.capturing:
            device.precede(device.cupy_stream)
            return cupy.ndarray(shape, dtype, self._from_slab(-(-(nbytes or 1) // _ALIGNMENT) * _ALIGNMENT))
        block, address = self.block(nbytes)
        if device.torch:
            block = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, block, device.index), 0)
        return cupy.ndarray(shape, dtype, block)

    def _from_slab(self, nbytes: int) -> object:
        """Work on CuPy's stream may still use what its pool gives out. Wait for that once for many calls."""
        device = self._device
        stream, rest, size = self._slab
        if stream != device.cupy_stream.ptr or size < nbytes:
            size = max(nbytes, min(_RESULTS_A_SLAB * nbytes, _MAX_SLAB_BYTES))
            rest = device.cupy.cuda.alloc(size)
            device.order(device.cupy_stream, device.stream)
        self._slab = (device.cupy_stream.ptr, rest + nbytes if size > nbytes else None, size - nbytes)
        return rest


def too_large(error: BaseException) -> MemoryError:
    return MemoryError(f"This call does not fit the GPU ({error}). Pass fewer rows, or ask for fewer.")
