"""Plain CPU tensors over emulated memory: torch's caching allocator, and how queued work names a tensor."""

import ctypes

import numpy as np
import torch

from emulator.compiler import runtime
from emulator.errors import OUT_OF_MEMORY, CUDARuntimeError
from emulator.memory import check_range
from emulator.pools import PINNED, heaps, when_dropped
from emulator.queues import call
from emulator.torch_streams import current_stream, queue_of

_blocks = {}  # those in use, by address
_CPU = torch.device("cpu")
_empty = torch.empty  # as it is before the emulator replaces it


def _over(storage, dtype, offset, shape, strides):
    return _empty(0, dtype=dtype, device=_CPU).set_(storage, offset, shape, strides)


def _owned(like, address, size, *release):
    owner = (ctypes.c_char * size).from_address(address)
    if size:
        when_dropped(owner, *release)
    storage = torch.from_numpy(np.frombuffer(owner, np.uint8)).untyped_storage()
    return _over(storage, like.dtype, like.storage_offset(), like.shape, like.stride())


@call
def on_device(like, device):
    """An unset tensor for the current stream, with the strides and the storage offset of `like`."""
    size, queue = like.untyped_storage().nbytes(), queue_of(current_stream(device))
    if not size:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=_CPU)
    pool = (queue.capture and queue.capture.pool) or heaps[device].torch_pool
    try:
        block = pool.take(queue, size)
    except CUDARuntimeError as error:
        if error.status != OUT_OF_MEMORY:
            raise
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes.") from None
    _blocks[block.address] = block
    return _owned(like, block.address, size, _give_back, pool, block)


def _give_back(pool, block):
    del _blocks[block.address]
    pool.give_back(block)


@call
def record_stream(tensor, stream):
    """As in torch, this does nothing for memory that came from another library."""
    block = _blocks.get(tensor.untyped_storage().data_ptr())
    if block and queue_of(stream) is not block.queue:
        block.streams.add(queue_of(stream))


@call
def pinned(like):
    """An unset tensor in pinned memory. Queued copies keep it alive, as torch's host allocator does."""
    size, heap = like.untyped_storage().nbytes() or 1, heaps[PINNED]
    address = heap.take(size, relaxed=True)
    runtime().set_live(address, size, PINNED)
    return _owned(like, address, size, heap.forget, address, size)


def is_pinned(tensor):
    return not runtime().refuse(tensor.untyped_storage().data_ptr(), 1, PINNED)


class Place:
    """Where a tensor on a device lies. Like a kernel's argument, this does not keep the memory allocated."""

    def __init__(self, tensor, device):
        storage = tensor.untyped_storage()
        self._start, self._size, self._device = storage.data_ptr(), storage.nbytes(), device
        self._layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        self._negated = tensor.is_neg()
        reach = sum((length - 1) * stride for length, stride in zip(*self._layout[2:], strict=True)) + 1
        self._bytes = tensor.data_ptr(), reach * tensor.element_size() if tensor.numel() else 0

    def tensor(self, what):
        check_range(what, *self._bytes, self._device)
        storage = torch._C._construct_storage_from_data_pointer(self._start, _CPU, self._size)
        tensor = _over(storage, *self._layout)
        torch._C._set_neg(tensor, self._negated)
        return tensor

    def meta(self):
        dtype, _, shape, strides = self._layout
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
