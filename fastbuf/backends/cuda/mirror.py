"""What the host knows of a buffer's state on the device, mostly without waiting for it."""

import ctypes
import struct

from fastbuf._storage.layout import Layout
from fastbuf._storage.structs import State, offset_of
from fastbuf.backends.cuda.arguments import Shared
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.faults import Faults, fault_count

# Faults are looked for after this many calls.
_POLL_CALLS = 8
_FAULTS_OFFSET = ctypes.sizeof(Shared)
_pool_range = struct.Struct(f"{offset_of(State, 'pool.start')}xqq").unpack_from


class Mirror:
    """A copy of the state and the fault counters that follow it, refreshed in the background.

    Attributes:
        held: The ids held after all calls so far, or None if only the device knows.
        counted: Likewise, beta, the random numbers used and the rows sampled.
        pool_start: A lower bound on the start of the pool.
        pool_end: An upper bound on its end after all calls so far.
        countdown: The calls until a new copy is due.
        has_news: Whether `take_news` has anything to do.
        replayed: Whether a graph may use the buffer, at any time and on any stream.
        replays_add: Whether one may also change which rows are held.

    Every method needs the device to be current.
    """

    def __init__(self, layout: Layout, device: Device, address: int, shared: Shared) -> None:
        self.held: range | None = range(0)
        self.counted: tuple[float, int, int] | None = shared.s.beta, 0, 0
        self.key = shared.s.key
        self.pool_start = self.pool_end = 0
        self.countdown = _POLL_CALLS
        self.has_news = self.replayed = self.replays_add = False
        self.faults = Faults(layout)
        self._device, self._address = device, address
        self._data = bytes(shared) + bytes(8 * fault_count(layout))
        self._pinned = device.cupy.cuda.PinnedMemory(len(self._data))
        self._landing = (ctypes.c_char * len(self._data)).from_address(self._pinned.ptr)
        self._arrived = device.cupy.cuda.Event(disable_timing=True)
        self._requested_at: int | None = None  # `pool_end` when the copy in flight was asked for

    @property
    def s(self) -> State:
        """The state as of the latest copy that has arrived."""
        return State.from_buffer_copy(self._data)

    def request(self) -> None:
        """Ask for a new copy, unless one is on its way."""
        if self._requested_at is None:
            self._device.copy(self._pinned.ptr, self._address, len(self._data), "DeviceToHost")
            self._arrived.record(self._device.stream)
            self._requested_at, self.countdown, self.has_news = self.pool_end, _POLL_CALLS, True

    def poll(self) -> None:
        """Take in the copy that was asked for, if it has arrived."""
        if self._requested_at is not None and self._arrived.done:
            self._data = self._landing.raw
            start, end = _pool_range(self._data)
            since, self._requested_at = self.pool_end - self._requested_at, None
            self.pool_start, self.pool_end = start, end + since

    def take_news(self) -> None:
        """Poll, and raise the first fault that has arrived and was not raised yet."""
        self.poll()
        counts = self._data[_FAULTS_OFFSET:]
        if counts != self.faults.reported:
            self.counted = None  # a draw that found nothing was not counted
            self.faults.report(counts, self.s)
        self.has_news = self._requested_at is not None

    def refresh(self) -> range:
        """Wait until everything is known, and return the ids held."""
        if self.replayed:
            self._device.cupy.cuda.runtime.deviceSynchronize()
        self._requested_at = None  # a copy in flight lands before the new one
        self.request()
        self._arrived.synchronize()
        self.poll()
        s = self.s
        held = range(s.oldest, s.count)
        self.held, self.key = None if self.replays_add else held, s.key
        self.counted = None if self.replayed else (s.beta, s.draws, s.sampled)
        return held
