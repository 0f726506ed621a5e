"""Bring a call's host arrays to the device, in one copy that the host does not wait for."""

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbuf.arrays import Array
from fastbuf.backends.cuda.device import Device

_ALIGNMENT = 16
_LEAST_SLOT_BYTES = 1 << 12
# Pinned memory is scarce. Larger calls copy straight from their arrays, and wait.
_MAX_SLOT_BYTES = 1 << 26
# If the device is so far behind that this much is in flight, the host waits for it.
_MAX_SLOTS = 64
_MAX_PINNED_BYTES = 1 << 28


class _Slot:
    def __init__(self, cupy: Any, nbytes: int) -> None:
        self.memory = cupy.cuda.PinnedMemory(nbytes)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.memory.ptr))
        self.copied = cupy.cuda.Event(disable_timing=True)


class Staging:
    """A ring of pinned slots. Each is written again only after its copy has run."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots: deque[_Slot] = deque()

    @staticmethod
    def offsets(sizes: Sequence[int]) -> list[int]:
        """Where arrays of these sizes go in a block, and last the size of the block."""
        offsets = [0]
        for size in sizes:
            offsets.append(offsets[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
        return offsets

    def upload(self, address: int, arrays: Sequence[Array], offsets: Sequence[int]) -> None:
        """Copy contiguous arrays to a block. The caller may change them as soon as this returns."""
        device, nbytes = self._device, offsets[-1]
        if nbytes > _MAX_SLOT_BYTES:
            for array, offset in zip(arrays, offsets, strict=False):
                device.copy(address + offset, array.ctypes.data, array.nbytes, "HostToDevice")
            device.stream.synchronize()
            return
        slot = self._free_slot(nbytes)
        for array, offset in zip(arrays, offsets, strict=False):
            slot.bytes[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        device.copy(address, slot.memory.ptr, nbytes, "HostToDevice")
        slot.copied.record(device.stream)
        self._slots.append(slot)

    def _free_slot(self, nbytes: int) -> _Slot:
        slots = self._slots
        if slots and not slots[0].copied.done:
            if (
                len(slots) < _MAX_SLOTS
                and sum(len(slot.bytes) for slot in slots) + nbytes <= _MAX_PINNED_BYTES
            ):
                return self._new_slot(nbytes)
            slots[0].copied.synchronize()
        if slots and len((slot := slots.popleft()).bytes) >= nbytes:
            return slot
        return self._new_slot(nbytes)

    def _new_slot(self, nbytes: int) -> _Slot:
        return _Slot(self._device.cupy, max(_LEAST_SLOT_BYTES, 1 << (nbytes - 1).bit_length()))
