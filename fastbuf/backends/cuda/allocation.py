"""Device memory that lives as long as a buffer."""

import ctypes
import sys
from typing import Any

from fastbuf._delivery.gpus import CPU_WORKS
from fastbuf._util.options import size_text
from fastbuf.backends.cuda.device import Device


class DeviceMemory:
    """Blocks straight from the driver, not from CuPy's pool.

    So they return to the driver, and to torch, when the buffer goes; and freeing them waits for any kernel
    that is still running. Every method needs the device to be current.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[object] = []

    def check_fits(self, what: str, nbytes: int, fix: str) -> None:
        runtime = self._device.cupy.cuda.runtime
        if nbytes > runtime.memGetInfo()[0]:
            empty_caches(self._device)
            if nbytes > runtime.memGetInfo()[0]:
                raise self._too_large(what, nbytes, fix)

    def _too_large(self, what: str, nbytes: int, fix: str) -> MemoryError:
        free, total = self._device.cupy.cuda.runtime.memGetInfo()
        return MemoryError(
            f"{what} needs {size_text(nbytes)} of GPU memory, but cuda:{self._device.index} has "
            f"{size_text(free)} free of {size_text(total)}. {fix} {CPU_WORKS}"
        )

    def empty(self, nbytes: int) -> int:
        if nbytes == 0:
            return 0
        cuda = self._device.cupy.cuda
        try:
            block = cuda.Memory(nbytes)
        except (MemoryError, cuda.runtime.CUDARuntimeError):
            empty_caches(self._device)
            try:
                block = cuda.Memory(nbytes)
            except (MemoryError, cuda.runtime.CUDARuntimeError) as error:
                raise self._too_large("A part of the buffer", nbytes, "Lower the capacity.") from error
        self._blocks.append(block)
        return int(block.ptr)

    def zeros(self, nbytes: int) -> int:
        address = self.empty(nbytes)
        self._device.zero(address, nbytes)
        return address

    def copy_of(self, data: bytes) -> int:
        address = self.empty(len(data))
        self.write(address, data)
        return address

    def write(self, address: int, data: bytes) -> None:
        """Copy from the host, and wait for it."""
        held = ctypes.create_string_buffer(data, len(data))
        self._device.copy(address, ctypes.addressof(held), len(data), "HostToDevice")
        self._device.stream.synchronize()

    def read(self, address: int, item: Any) -> Any:
        """Wait for earlier work, and return a copy of the ctypes object of this type at `address`."""
        value = item()
        self._device.copy(ctypes.addressof(value), address, ctypes.sizeof(value), "DeviceToHost")
        self._device.stream.synchronize()
        return value


def empty_caches(device: Device) -> None:
    """Give the driver the memory that CuPy and torch hold and do not use."""
    device.cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
