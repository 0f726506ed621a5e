"""Bring a call's host arrays to the device, in one copy that the host does not wait for."""

import ctypes
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType

import numpy as np

from fastbuf.arrays import Array
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.scratch import Scratch

_ALIGNMENT = 16
_LEAST_SLOT_BYTES = 1 << 12
# Pinned memory is scarce. Larger calls copy straight from their arrays, and wait.
_MAX_SLOT_BYTES = 1 << 26
# If the device is so far behind that this much is in flight, the host waits for it.
_MAX_SLOTS = 64
_MAX_PINNED_BYTES = 1 << 28


class _Slot:
    def __init__(self, cupy: ModuleType, nbytes: int) -> None:
        nbytes = max(_LEAST_SLOT_BYTES, 1 << (nbytes - 1).bit_length())
        self.memory = cupy.cuda.PinnedMemory(nbytes)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.memory.ptr))
        self.copied = cupy.cuda.Event(disable_timing=True)


class Staging:
    """A ring of pinned slots. Each is written again only after its copy has run."""

    def __init__(self, device: Device, scratch: Scratch) -> None:
        self._device, self._scratch = device, scratch
        self._slots: deque[_Slot] = deque()

    def upload(self, arrays: Sequence[Array]) -> tuple[object, list[int]]:
        """Start copying contiguous arrays, which the caller may change as soon as this returns.

        Returns their block, to keep until the launch, and the address of each.
        """
        device = self._device
        *offsets, nbytes = accumulate([x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays], initial=0)
        block, address = self._scratch.block(nbytes)
        if nbytes > _MAX_SLOT_BYTES:
            for array, offset in zip(arrays, offsets, strict=True):
                device.copy(address + offset, array.ctypes.data, array.nbytes, "HostToDevice")
            device.stream.synchronize()
        else:
            slot = self._free_slot(nbytes)
            for array, offset in zip(arrays, offsets, strict=True):
                slot.bytes[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
            device.copy(address, slot.memory.ptr, nbytes, "HostToDevice")
            slot.copied.record(device.stream)
            self._slots.append(slot)
        return block, [address + offset for offset in offsets]

    def _free_slot(self, nbytes: int) -> _Slot:
        slots = self._slots
        if slots and not slots[0].copied.done:
            pinned = sum(len(slot.bytes) for slot in slots)
            if len(slots) < _MAX_SLOTS and pinned + nbytes <= _MAX_PINNED_BYTES:
                return _Slot(self._device.cupy, nbytes)
            slots[0].copied.synchronize()
        if slots and len((slot := slots.popleft()).bytes) >= nbytes:
            return slot
        return _Slot(self._device.cupy, nbytes)
