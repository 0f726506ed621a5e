"""CuPy's raw, pinned and pooled memory."""

import operator

from emulator.compiler import runtime
from emulator.contexts import DEVICES, bind, getDevice
from emulator.errors import OUT_OF_MEMORY, CUDARuntimeError, Fault, OutOfMemoryError
from emulator.pools import PINNED, heaps, rounded, when_dropped
from emulator.queues import call
from emulator.streams import Device, queue_for_work, queue_of


def checked_size(size):
    if operator.index(size) < 0:
        raise OverflowError("can't convert negative value to size_t")
    return int(size)


@call
def _take_raw(memory, owner, size):
    memory.size, memory.ptr = checked_size(size), 0
    if size:
        bind()
        memory.ptr = heaps[owner].take(memory.size)
        runtime().set_live(memory.ptr, memory.size, owner)
        when_dropped(memory, heaps[owner].give_back, memory.ptr, memory.size)


class BaseMemory:
    ptr = size = device_id = 0


class Memory(BaseMemory):
    def __init__(self, size):
        self.device_id = getDevice()
        _take_raw(self, self.device_id, size)


class PinnedMemory:
    def __init__(self, size, flags=0):
        _take_raw(self, PINNED, size)


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0:
            device_id = device_of(ptr)
        if device_id is None:
            raise Fault(f"{ptr:#x} is not the address of device memory")
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        if not isinstance(mem, BaseMemory):
            raise TypeError(f"Argument 'mem' has incorrect type {type(mem).__name__}")
        if offset and not mem.ptr:  # CuPy asserts the same
            raise AssertionError("an empty allocation takes no offset")
        self.mem, self.ptr, self.device_id = mem, mem.ptr + operator.index(offset), mem.device_id

    @property
    def device(self):
        return Device(self.device_id)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


@call
def alloc(size):
    memory = BaseMemory()
    memory.size, memory.device_id = rounded(checked_size(size)), getDevice()
    if size:
        heap = heaps[memory.device_id]
        try:
            block = heap.cupy_pool.take(queue_for_work(), int(size))
        except CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            raise OutOfMemoryError(memory.size, heap.used) from None
        memory.ptr = block.address
        when_dropped(memory, heap.cupy_pool.give_back, block)
    return MemoryPointer(memory, 0)


class MemoryPool:
    @call
    def free_all_blocks(self, stream=None):
        """Of the current device only."""
        heaps[getDevice()].cupy_pool.empty(stream and queue_of(stream.ptr))


def get_default_memory_pool():
    return MemoryPool()


def device_of(address):
    """The device on which this address is in use, if any."""
    return next((device for device in range(DEVICES) if not runtime().refuse(address, 1, device)), None)


def check_range(what, address, size, owner):
    """Raise unless all these bytes are in use and belong to `owner`."""
    if size and (kind := runtime().refuse(address, size, owner)):
        raise Fault(f"{what}: {kind.decode()}: {size} bytes at {address:#x}")
