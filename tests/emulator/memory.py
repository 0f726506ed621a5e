"""Raw, pinned and pooled memory."""

import collections
import contextlib
import operator
import weakref

from emulator import queues
from emulator.compiler import runtime
from emulator.counting import counts
from emulator.errors import OUT_OF_MEMORY, CUDARuntimeError, Fault, OutOfMemoryError
from emulator.queues import call
from emulator.streams import DEVICES, Device, current, queue_for_work

PINNED, ANY_DEVICE = -1, -2  # owners besides the devices, as in memory.h
_UNIT = 512  # CuPy's pool rounds up to this
_LARGE = 4 << 20  # the pool does not hold on to the real memory behind a larger block


class Heap:
    """The memory of one device, or the host's pinned memory."""

    def __init__(self, owner, total):
        self.owner, self.total, self.used = owner, total, 0
        self.pool = collections.defaultdict(list)  # free blocks by queue and size

    def take(self, size):
        if size > self.total - self.used:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        address = runtime().take_addresses(size)
        if not address:
            raise Fault("the emulator has used up its address space")
        counts.allocations += 1
        self.used += size
        return address

    def give_back(self, address, size):
        counts.syncs += 1
        queues.finish(None if self.owner == PINNED else self.owner)
        runtime().set_freed(address, size)
        runtime().discard(address, size)
        self.used -= size

    def take_pooled(self, queue, size):
        rounded = _rounded(size)
        if blocks := self.pool[queue, rounded]:
            address = blocks.pop()
            # Work that is already queued on this stream still sees the block as it was.
            queue.submit(runtime().set_live, address, size, self.owner)
            return address
        if rounded > self.total - self.used:
            self.empty_pool()
        try:
            address = self.take(rounded)
        except CUDARuntimeError:
            raise OutOfMemoryError(rounded, self.used) from None
        runtime().set_live(address, size, self.owner)
        return address

    def give_back_pooled(self, queue, address, size):
        queue.submit(runtime().set_freed, address, size)
        if size > _LARGE:
            queue.submit(runtime().discard, address, size)
        self.pool[queue, _rounded(size)].append(address)

    def empty_pool(self):
        for (_, size), blocks in self.pool.items():
            while blocks:
                self.give_back(blocks.pop(), size)


heaps = {owner: Heap(owner, 4 << 30) for owner in (PINNED, *range(DEVICES))}


@contextlib.contextmanager
def device_memory(size, device=0):
    """In this block the device has `size` bytes, all of them free at first."""
    outer, heaps[device] = heaps[device], Heap(device, size)
    try:
        yield
    finally:
        heaps[device] = outer


def _rounded(size):
    return -(-size // _UNIT) * _UNIT


def checked_size(size):
    if operator.index(size) < 0:
        raise OverflowError("can't convert negative value to size_t")
    return int(size)


def _when_dropped(owner, action, *arguments):
    weakref.finalize(owner, queues.clean_up, action, *arguments).atexit = False


@call
def _take_raw(memory, owner, size):
    memory.size, memory.ptr = checked_size(size), 0
    if size:
        memory.ptr = heaps[owner].take(memory.size)
        runtime().set_live(memory.ptr, memory.size, owner)
        _when_dropped(memory, heaps[owner].give_back, memory.ptr, memory.size)


class BaseMemory:
    ptr = size = device_id = 0


class Memory(BaseMemory):
    def __init__(self, size):
        self.device_id = current.device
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
    memory.size, memory.device_id = _rounded(checked_size(size)), current.device
    if size:
        heap, queue = heaps[current.device], queue_for_work()
        memory.ptr = heap.take_pooled(queue, int(size))
        _when_dropped(memory, heap.give_back_pooled, queue, memory.ptr, int(size))
    return MemoryPointer(memory, 0)


def device_of(address):
    """The device on which this address is in use, if any."""
    return next((device for device in range(DEVICES) if not runtime().refuse(address, 1, device)), None)


def check_range(what, address, size, owner):
    """Raise unless all these bytes are in use and belong to `owner`."""
    if size and (kind := runtime().refuse(address, size, owner)):
        raise Fault(f"{what}: {kind.decode()}: {size} bytes at {address:#x}")
