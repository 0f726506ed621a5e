"""Torch's streams, events and graphs. It shares the current device with CuPy, but not the current stream."""

import contextlib
import functools
import itertools
import threading
import weakref

import torch

from emulator import captures, contexts, queues, streams
from emulator.contexts import DEVICES, visiting
from emulator.errors import INVALID_HANDLE, CUDARuntimeError
from emulator.pools import GraphPool, heaps
from emulator.queues import Mark, call

_MODES = {"global": captures.GLOBAL, "thread_local": captures.THREAD_LOCAL, "relaxed": captures.RELAXED}
_graph_pools = weakref.WeakValueDictionary()
_pool_numbers = itertools.count(1)


def index_of(device):
    if isinstance(device, str | torch.device):
        if torch.device(device).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = torch.device(device).index
    return contexts.check_device(contexts.getDevice() if device is None else device)


class Stream:
    def __init__(self, device=None):
        self.device_index = index_of(device)
        with visiting(self.device_index):
            self.cuda_stream = streams.new_handle(contexts.bind(), blocking=False)

    @property
    def device(self):
        return torch.device("cuda", self.device_index)

    def __cuda_stream__(self):
        return (0, self.cuda_stream)

    def __eq__(self, other):
        return isinstance(other, Stream) and vars(self) == vars(other)

    def __hash__(self):
        return self.cuda_stream

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    @call
    def synchronize(self):
        queue_of(self).synchronize()


class ExternalStream(Stream):
    def __init__(self, stream_ptr, device=None):
        self.device_index, self.cuda_stream = index_of(device), stream_ptr


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._mark = None

    @call
    def record(self, stream=None):
        queue = queue_of(stream or current_stream())
        if self._mark and self._mark.queue.device != queue.device:
            raise RuntimeError("Event device does not match recording stream's device")
        self._mark = Mark(queue)

    @call
    def wait(self, stream=None):
        queue_of(stream or current_stream()).wait(self._mark)

    @call
    def query(self):
        return self._mark is None or queues.query(self._mark)

    @call
    def synchronize(self):
        if self._mark:
            queues.wait_for(self._mark)


def queue_of(stream):
    with visiting(stream.device_index):
        queue = streams.queue_of(stream.cuda_stream)
    if queue.device != stream.device_index:
        raise CUDARuntimeError(INVALID_HANDLE)
    return queue


def default_stream(device=None):
    return ExternalStream(0, device)


class _Current(threading.local):
    def __init__(self):
        self.streams = [default_stream(device) for device in range(DEVICES)]


_current = _Current()


def current_stream(device=None):
    return _current.streams[index_of(device)]


def raw_stream(device, /):
    if type(device) is not int:
        raise RuntimeError("invalid argument to getCurrentStream")
    return current_stream(device).cuda_stream


def set_stream(stream):
    if stream.device_index != contexts.getDevice():
        contexts.setDevice(stream.device_index)
    _current.streams[stream.device_index] = stream


@contextlib.contextmanager
def use_stream(stream):
    if stream is None:
        yield
        return
    index = stream.device_index
    outer, _current.streams[index] = _current.streams[index], stream
    try:
        with visiting(index):
            yield
    finally:
        _current.streams[index] = outer


def synchronize(device=None):
    with visiting(index_of(device)):
        streams.deviceSynchronize()


@call
def empty_cache():
    for device in range(DEVICES):
        heaps[device].torch_pool.empty()


@call
def is_current_stream_capturing():
    """Of the current device. Unlike CuPy, torch says yes for a capture that has been invalidated."""
    queue = streams.queue_of(current_stream().cuda_stream, contexts.getDevice())
    captures.check_legacy(queue)
    return queue.capture is not None


def graph_pool_handle():
    return (0, next(_pool_numbers))


class CUDAGraph:
    def __init__(self):
        self.reset()

    def reset(self):
        self._nodes = self._stream = self._pool = self._handle = None

    @call
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self._nodes is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._stream, self._handle = current_stream(), pool or graph_pool_handle()
        if not self._stream.cuda_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        capture = captures.Capture(queue_of(self._stream), _MODES[capture_error_mode])
        fresh = GraphPool(heaps[self._stream.device_index].torch_pool)
        self._pool = capture.pool = _graph_pools.setdefault(self._handle, fresh)

    @call
    def capture_end(self):
        if current_stream() != self._stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._nodes = captures.end(queue_of(self._stream))

    @call
    def replay(self):
        if self._nodes is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        queue = queue_of(current_stream(self._stream.device_index))
        streams.launch_graph(queue, self._nodes)

    def pool(self):
        return self._handle


@functools.cache
def _capture_stream():
    """Torch makes one, on the device that is current at the first capture."""
    return Stream()


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    stream = stream or _capture_stream()
    synchronize()
    empty_cache()
    with use_stream(stream):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
