"""CuPy's devices, streams, events and graphs, and which stream is current in each Python thread."""

import itertools
import operator
import threading
import weakref

from emulator import captures, queues
from emulator.contexts import DEVICES, bind, getDevice, setDevice
from emulator.counting import counts
from emulator.errors import INVALID_HANDLE, UNSUPPORTED, CUDARuntimeError
from emulator.queues import Mark, Queue, call

LEGACY_STREAM = 1  # CUDA's other name for the null stream

_null_queues = [Queue(device, null=True) for device in range(DEVICES)]
_queues = {}
_handles = itertools.count(0x1000, 0x10)


def new_handle(device, *, blocking):
    handle = next(_handles)
    _queues[handle] = Queue(device, blocking=blocking)
    return handle


def queue_of(handle, device=None):
    """The queue behind a stream's handle. The null stream is a different one on each device."""
    device = bind() if device is None else device
    if operator.index(handle) in (0, LEGACY_STREAM):
        return _null_queues[device]
    if handle not in _queues:
        raise CUDARuntimeError(INVALID_HANDLE)
    return _queues[handle]


def queue_for_work(handle=None):
    """The queue of a stream, by default the current one, which must belong to the current device."""
    queue = queue_of(get_current_stream().ptr if handle is None else handle)
    if queue.device != getDevice():
        raise CUDARuntimeError(INVALID_HANDLE)
    return queue


@call
def deviceSynchronize():
    captures.check_device_wait(bind())
    counts.syncs += 1
    queues.finish(getDevice())


@call
def streamSynchronize(stream):
    queue_of(stream).synchronize()


@call
def streamIsCapturing(stream):
    queue = queue_of(stream)
    captures.check_legacy(queue)
    if queue.capture and queue.capture.failure:
        raise RuntimeError(f"the stream was capturing, but {queue.capture.failure} invalidated the capture")
    return queue.capture is not None


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        outer = getDevice()
        if self.id != outer:
            setDevice(self.id)
        current.outer_devices.append(outer)
        return self

    def __exit__(self, *exception):
        setDevice(current.outer_devices.pop())

    def use(self):
        setDevice(self.id)
        return self

    def synchronize(self):
        with self:
            deviceSynchronize()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device, self._mark = bind(), None

    @call
    def record(self, stream=None):
        queue = queue_of((get_current_stream() if stream is None else stream).ptr)
        if queue.device != self._device:
            raise CUDARuntimeError(INVALID_HANDLE)
        self._mark = Mark(queue)

    @property
    @call
    def done(self):
        bind()
        try:
            return queues.query(self._mark)
        except CUDARuntimeError:  # CuPy only compares the status with success
            return False

    @call
    def synchronize(self):
        bind()
        queues.wait_for(self._mark)


class Graph:
    def __init__(self, *arguments, **keywords):
        raise NotImplementedError("a graph comes from a stream's end_capture()")

    @call
    def launch(self, stream=None):
        launch_graph(queue_of((get_current_stream() if stream is None else stream).ptr), self._nodes)


def launch_graph(queue, nodes):
    if queue.capture:
        queue.capture.refuse(UNSUPPORTED, "a replay")
    counts.launches += 1
    queue.submit(captures.replay, nodes)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = 0, -1
        if not null:
            self.device_id = bind()
            self.ptr = new_handle(self.device_id, blocking=not non_blocking)
            weakref.finalize(self, _queues.pop, self.ptr)  # its work still runs, but the handle is void

    @classmethod
    def from_external(cls, obj):
        if not hasattr(obj, "__cuda_stream__"):
            raise TypeError(f"{type(obj).__name__} does not implement the CUDA stream protocol")
        match obj.__cuda_stream__():
            case tuple((0, int(handle))):
                stream = cls(null=True)
                stream.ptr, stream._owner = handle, obj
                return stream
        raise TypeError("__cuda_stream__() must return (0, handle)")

    def __cuda_stream__(self):
        return (0, self.ptr)

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        self.use()
        current.streams[getDevice()].append(self)
        current.entered.append(getDevice())
        return self

    def __exit__(self, *exception):
        """As in CuPy, this goes back to the enclosing block's stream, whatever `use` has chosen."""
        stack = current.streams[current.entered.pop()]
        stack.pop()
        current.in_use[getDevice() if stack[-1].device_id == -1 else stack[-1].device_id] = stack[-1]

    def use(self):
        if queue_of(self.ptr, getDevice()).device != getDevice():
            raise RuntimeError(f"The stream was not created on the current device ({getDevice()})")
        current.in_use[getDevice()] = self
        return self

    def record(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    @call
    def wait_event(self, event):
        queue_of(self.ptr).wait(event._mark)

    def synchronize(self):
        streamSynchronize(self.ptr)

    def is_capturing(self):
        return streamIsCapturing(self.ptr)

    @call
    def begin_capture(self, mode=None):
        if self.ptr in (0, LEGACY_STREAM):
            raise RuntimeError("cannot capture on the default (legacy) stream")
        captures.Capture(queue_of(self.ptr), captures.RELAXED if mode is None else mode)

    @call
    def end_capture(self):
        graph = Graph.__new__(Graph)
        graph._nodes = captures.end(queue_of(self.ptr))
        return graph


Stream.null = Stream(null=True)


class _Current(threading.local):
    def __init__(self):
        self.outer_devices = []
        self.streams = [[Stream.null] for _ in range(DEVICES)]
        self.in_use = [Stream.null] * DEVICES
        self.entered = []


current = _Current()


def get_current_stream(device_id=-1):
    return current.in_use[getDevice() if device_id == -1 else device_id]
