"""The functions of `cupy.cuda.runtime`."""

import ctypes
import operator

from emulator import captures
from emulator.compiler import runtime
from emulator.contexts import DEVICES, bind, check_device
from emulator.counting import counts
from emulator.errors import INVALID_VALUE, UNSUPPORTED, CUDARuntimeError
from emulator.memory import check_range, checked_size
from emulator.pools import ANY_DEVICE, PINNED, heaps
from emulator.queues import call
from emulator.streams import queue_for_work

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
_PAGEABLE = None


def _copy(target, target_owner, source, source_owner, size):
    if target_owner is not _PAGEABLE:
        check_range("target of memcpyAsync", target, size, target_owner)
    if source_owner is not _PAGEABLE:
        check_range("source of memcpyAsync", source, size, source_owner)
    ctypes.memmove(target, source, size)


def _host_owner(address):
    if address < 1 << 16:  # null, or an offset from it
        raise CUDARuntimeError(INVALID_VALUE)
    return PINNED if runtime().is_emulated(address) else _PAGEABLE


@call
def memcpyAsync(dst, src, size, kind, stream):
    queue = queue_for_work(operator.index(stream))
    dst, src, size = operator.index(dst), operator.index(src), checked_size(size)
    if not size:
        return
    if kind == HOST_TO_DEVICE:
        counts.to_device += 1
        target_owner, source_owner = queue.device, _host_owner(src)
    elif kind == DEVICE_TO_HOST:
        counts.from_device += 1
        target_owner, source_owner = _host_owner(dst), queue.device
    elif kind == DEVICE_TO_DEVICE:
        counts.on_device += 1
        target_owner = source_owner = ANY_DEVICE
    else:
        raise CUDARuntimeError(INVALID_VALUE)
    if _PAGEABLE in (target_owner, source_owner):
        check_pageable(queue)
    if source_owner is _PAGEABLE:
        # The driver takes the bytes at once. It may have to wait for that, but nothing can rely on it.
        counts.syncs += 1
        src = ctypes.string_at(src, size)
    queue.submit(_copy, dst, target_owner, src, source_owner, size)
    if target_owner is _PAGEABLE:
        queue.synchronize()


def check_pageable(queue):
    if queue.capture:
        queue.capture.refuse(UNSUPPORTED, "a copy to or from pageable memory")
    captures.check_legacy(queue)


def _fill(address, value, size, device):
    check_range("memsetAsync", address, size, device)
    ctypes.memset(address, value, size)


@call
def memsetAsync(ptr, value, size, stream):
    queue = queue_for_work(operator.index(stream))
    counts.on_device += 1
    queue.submit(_fill, operator.index(ptr), operator.index(value), checked_size(size), queue.device)


def memGetInfo():
    heap = heaps[bind()]
    return heap.total - heap.used, heap.total


def getDeviceCount():
    return DEVICES


def getDeviceProperties(device):
    return {
        "name": b"Emulated GPU",
        "totalGlobalMem": heaps[check_device(device)].total,
        "major": 8,
        "minor": 0,
        "multiProcessorCount": 4,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiProcessor": 2048,
        "warpSize": 32,
    }


def runtimeGetVersion():
    return 13000


def driverGetVersion():
    return 13000
