"""Devices, streams and events, and which of them is current in each Python thread."""

import itertools
import operator
import threading

from emulator import queues
from emulator.counting import counts
from emulator.errors import INVALID_DEVICE, INVALID_HANDLE, CUDARuntimeError
from emulator.queues import Queue, call

DEVICES = 2
LEGACY_STREAM = 1  # CUDA's other name for the null stream

_null_queues = [Queue(device, null=True) for device in range(DEVICES)]
_queues = {}
_handles = itertools.count(0x1000, 0x10)


def queue_of(handle, device):
    """The queue behind a stream's handle. The null stream is a different one on each device."""
    if operator.index(handle) in (0, LEGACY_STREAM):
        return _null_queues[device]
    if handle not in _queues:
        raise CUDARuntimeError(INVALID_HANDLE)
    return _queues[handle]


def queue_for_work(handle=None):
    """The queue of a stream, by default the current one, which must belong to the current device."""
    queue = queue_of(get_current_stream().ptr if handle is None else handle, current.device)
    if queue.device != current.device:
        raise CUDARuntimeError(INVALID_HANDLE)
    return queue


def check_device(device):
    if not 0 <= device < DEVICES:
        raise CUDARuntimeError(INVALID_DEVICE)
    return device


class Device:
    def __init__(self, device=None):
        self.id = current.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        check_device(self.id)
        current.outer_devices.append(current.device)
        current.device = self.id
        return self

    def __exit__(self, *exception):
        current.device = current.outer_devices.pop()

    @call
    def synchronize(self):
        counts.syncs += 1
        queues.finish(check_device(self.id))


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._queue = _null_queues[current.device]
        self._position = 0  # so an event that was never recorded is done

    @call
    def record(self, stream=None):
        queue = queue_of((stream or get_current_stream()).ptr, current.device)
        if queue.device != self._queue.device:
            raise CUDARuntimeError(INVALID_HANDLE)
        queue.submit(int)  # nothing, but even an idle stream takes time to get here
        self._queue, self._position = queue, queue.submitted

    @property
    @call
    def done(self):
        return self._queue.finished >= self._position

    @call
    def synchronize(self):
        counts.syncs += 1
        self._queue.run(self._position)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_handles), current.device)
        if not null:
            _queues[self.ptr] = Queue(self.device_id, blocking=not non_blocking)

    @classmethod
    def from_external(cls, obj):
        if not hasattr(obj, "__cuda_stream__"):
            raise TypeError(f"{type(obj).__name__} does not implement the CUDA stream protocol")
        match obj.__cuda_stream__():
            case tuple((0, int(handle))):
                stream = cls(null=True)
                stream.ptr, stream.device_id = handle, current.device
                return stream
        raise TypeError("__cuda_stream__() must return (0, handle)")

    def __cuda_stream__(self):
        return (0, self.ptr)

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        if queue_of(self.ptr, current.device).device != current.device:
            raise RuntimeError(f"The stream was not created on the current device ({current.device})")
        stack = current.streams[current.device]
        stack.append(self)
        current.entered.append(current.device)
        return self.use()

    def __exit__(self, *exception):
        """As in CuPy, this goes back to the enclosing block's stream, whatever `use` has chosen."""
        device = current.entered.pop()
        current.streams[device].pop()
        current.in_use[device] = current.streams[device][-1]

    def use(self):
        current.in_use[current.device] = self
        return self

    @call
    def wait_event(self, event):
        queue_of(self.ptr, current.device).submit(event._queue.run, event._position)

    @call
    def synchronize(self):
        queue_of(self.ptr, current.device).synchronize()


Stream.null = Stream(null=True)


class _Current(threading.local):
    def __init__(self):
        self.device = 0
        self.outer_devices = []
        self.streams = [[Stream.null] for _ in range(DEVICES)]
        self.in_use = [Stream.null] * DEVICES
        self.entered = []


current = _Current()


def get_current_stream(device_id=-1):
    return current.in_use[current.device if device_id == -1 else device_id]
