"""The functions of `cupy.cuda.runtime`."""

import ctypes
import operator

from emulator.compiler import runtime
from emulator.counting import counts
from emulator.errors import INVALID_VALUE, CUDARuntimeError
from emulator.memory import ANY_DEVICE, PINNED, check_range, checked_size, heaps
from emulator.queues import call
from emulator.streams import DEVICES, check_device, current, queue_for_work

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
    queue.submit(_copy, dst, target_owner, src, source_owner, size)
    if _PAGEABLE in (target_owner, source_owner):
        queue.synchronize()


def _fill(address, value, size, device):
    check_range("memsetAsync", address, size, device)
    ctypes.memset(address, value, size)


@call
def memsetAsync(ptr, value, size, stream):
    queue = queue_for_work(operator.index(stream))
    counts.on_device += 1
    queue.submit(_fill, operator.index(ptr), operator.index(value), checked_size(size), queue.device)


def memGetInfo():
    heap = heaps[current.device]
    return heap.total - heap.used, heap.total


def getDeviceCount():
    return DEVICES


def getDevice():
    return current.device


def setDevice(device):
    current.device = check_device(device)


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
