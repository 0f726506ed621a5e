"""The memory of each device, and the caches that CuPy and torch keep of it."""

import collections
import contextlib
import weakref

from emulator import captures, queues
from emulator.compiler import runtime
from emulator.contexts import DEVICES
from emulator.counting import counts
from emulator.errors import OUT_OF_MEMORY, CUDARuntimeError, Fault

PINNED, ANY_DEVICE = -1, -2  # owners besides the devices, as in memory.h
_UNIT = 512  # both libraries round up to this
_LARGE = 4 << 20  # a pool does not hold on to the real memory behind a larger block


def rounded(size):
    return -(-size // _UNIT) * _UNIT


def when_dropped(owner, action, *arguments):
    weakref.finalize(owner, queues.clean_up, action, *arguments).atexit = False


def _addresses(size):
    address = runtime().take_addresses(size)
    if not address:
        raise Fault("the emulator has used up its address space")
    return address


class Heap:
    """What the driver hands out: the memory of one device, or the host's pinned memory."""

    def __init__(self, owner, total):
        self.owner, self.total, self.used = owner, total, 0
        self.cupy_pool, self.torch_pool = Pool(self), Pool(self, relaxed=True)

    def take(self, size, relaxed=False):
        if not relaxed:
            captures.check_unsafe("an allocation from the driver")
        if size > self.total - self.used:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        counts.allocations += 1
        self.used += size
        return _addresses(size)

    def give_back(self, address, size):
        captures.check_unsafe("memory going back to the driver")
        counts.syncs += 1
        queues.finish(None if self.owner == PINNED else self.owner)
        self.forget(address, size)

    def forget(self, address, size):
        runtime().set_freed(address, size)
        runtime().discard(address, size)
        self.used -= size


class Block:
    """Memory from a pool. `streams` are those besides its own that must be done with it before its reuse."""

    def __init__(self, address, size, queue):
        self.address, self.size, self.queue, self.streams = address, size, queue, set()
        self.captures_before = captures.begun - len(captures.active)


class Pool:
    """A cache that hands a block out again at once, but only for the stream that it was taken for.

    Torch's is `relaxed`: it may ask the driver during a capture.
    """

    def __init__(self, heap, relaxed=False):
        self.heap, self._relaxed = heap, relaxed
        self._free = collections.defaultdict(list)  # addresses by queue and size
        self._waiting = []  # blocks, each with the marks that other streams must pass first

    def take(self, queue, size):
        self._collect()
        if addresses := self._free[queue, rounded(size)]:
            # Work that is already queued on this stream still sees the block as it was.
            queue.schedule(runtime().set_live, addresses[-1], size, self.heap.owner)
            return Block(addresses.pop(), size, queue)
        if rounded(size) > self.heap.total - self.heap.used and not captures.active:
            self.empty()
        address = self.heap.take(rounded(size), self._relaxed)
        runtime().set_live(address, size, self.heap.owner)
        return Block(address, size, queue)

    def give_back(self, block):
        self._waiting.append((block, [(queue, queue.position()) for queue in block.streams]))
        self._collect()

    def _collect(self):
        waiting, self._waiting = self._waiting, []
        for block, marks in waiting:
            if all(queue.finished >= position for queue, position in marks):
                self._release(block)
            else:
                self._waiting.append((block, marks))

    def _release(self, block):
        address, size = block.address, block.size
        seen_by_a_graph = captures.begun > block.captures_before
        block.queue.schedule(runtime().set_freed, address, size)
        if size > _LARGE or seen_by_a_graph:
            block.queue.schedule(runtime().discard, address, size)
        if seen_by_a_graph:  # it moves, so that a replay faults even once the block has a new owner
            address = _addresses(rounded(size))
        self._free[block.queue, rounded(size)].append(address)

    def empty(self, only=None):
        self._collect()
        for (queue, size), addresses in list(self._free.items()):
            while addresses and only in (None, queue):
                self.heap.give_back(addresses[-1], size)
                addresses.pop()

    def adopt(self, blocks):
        for block in blocks:
            self.give_back(block)


class GraphPool:
    """Where torch allocates during a capture. Its blocks stay reserved for as long as a graph uses it.

    Each replay goes through the allocations and frees of the capture again.
    """

    def __init__(self, shared):
        self._shared, self._free = shared, []
        when_dropped(self, shared.adopt, self._free)

    def take(self, queue, size):
        fits = [b for b in self._free if (b.queue, b.size) == (queue, size) and not b.streams]
        if fits:
            self._free.remove(block := fits[-1])
        else:
            block = Block(self._shared.heap.take(rounded(size), relaxed=True), size, queue)
        runtime().set_live(block.address, size, queue.device)
        queue.capture.note(runtime().set_live, block.address, size, queue.device)
        return block

    def give_back(self, block):
        capture = block.queue.capture
        if capture and capture.pool is self and not block.streams:
            capture.note(runtime().set_freed, block.address, block.size)
        self._free.append(block)


heaps = {owner: Heap(owner, 4 << 30) for owner in (PINNED, *range(DEVICES))}


@contextlib.contextmanager
def device_memory(size, device=0):
    """In this block the device has `size` bytes, all of them free at first."""
    outer, heaps[device] = heaps[device], Heap(device, size)
    try:
        yield
    finally:
        heaps[device] = outer
