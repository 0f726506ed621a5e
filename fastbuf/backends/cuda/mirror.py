"""What the host knows of a buffer's state on the device, mostly without waiting for it."""

import ctypes

from fastbuf._storage import inputs
from fastbuf._storage.layout import ENV_IDS, IDS, INSIDE, PRIORITY, Layout
from fastbuf._storage.protocol import Window
from fastbuf.backends.cuda.arguments import Fault, Shared
from fastbuf.backends.cuda.device import Device
from fastbuf.errors import EmptyBufferError

# While faults are possible, they are looked for after this many calls.
_POLL_CALLS = 8


def fault_count(layout: Layout) -> int:
    return Fault.BAD_VALUE + len(layout.inputs)


class Mirror:
    """A copy of the state and the fault counters that follow it, refreshed in the background.

    Attributes:
        s: The state as of the latest copy that has arrived.
        held: The ids held after all calls so far, or None if only the device knows.
        pool_end: A bound on the end of the pool after all calls so far.
        window: The latest that was asked for, for the error if none is found.

    Every method needs the device to be current.
    """

    def __init__(self, layout: Layout, device: Device, address: int, shared: Shared) -> None:
        self.s = shared.s
        self.held: range | None = range(0)
        self.pool_end = 0
        self.window = Window(1, INSIDE, whole=True)
        self._layout, self._device, self._address = layout, device, address
        self._size = ctypes.sizeof(Shared) + 8 * fault_count(layout)
        self._pinned = device.cupy.cuda.PinnedMemory(self._size)
        self._arrived = device.cupy.cuda.Event(disable_timing=True)
        self._requested_at: int | None = None  # `pool_end` when the copy in flight was asked for
        self._faults = self._reported = [0] * fault_count(layout)
        self._calls = 0

    def request(self) -> None:
        """Ask for a new copy, unless one is on its way."""
        if self._requested_at is None:
            self._device.copy(self._pinned.ptr, self._address, self._size, "DeviceToHost")
            self._arrived.record(self._device.stream)
            self._requested_at, self._calls = self.pool_end, 0

    def after_call(self) -> None:
        self._calls += 1
        if self._calls >= _POLL_CALLS:
            self.request()

    def poll(self) -> None:
        """Take in the copy that was asked for, if it has arrived."""
        if self._requested_at is not None and self._arrived.done:
            data = ctypes.string_at(self._pinned.ptr, self._size)
            since, self._requested_at = self.pool_end - self._requested_at, None
            self.s = Shared.from_buffer_copy(data).s
            self._faults = memoryview(data)[ctypes.sizeof(Shared) :].cast("q").tolist()
            self.pool_end = self.s.pool.end + since

    def refresh(self) -> range:
        """Wait until everything is known, and return the ids held."""
        self._requested_at = None  # a copy in flight lands before the new one
        self.request()
        self._arrived.synchronize()
        self.poll()
        self.held = range(self.s.oldest, self.s.count)
        return self.held

    def raise_faults(self) -> None:
        """Raise the first fault that has arrived and was not raised yet."""
        if self._faults != self._reported:
            fault = next(f for f, count in enumerate(self._faults) if count != self._reported[f])
            self._reported = [*self._faults[: fault + 1], *self._reported[fault + 1 :]]
            raise self._error(fault)

    def _error(self, fault: int) -> Exception:
        column = fault - Fault.BAD_VALUE
        late = "An earlier call was given device"
        intact = "The buffer is intact, and this call has done nothing."
        if fault in (Fault.NOTHING_TO_DRAW, Fault.NO_WINDOW):
            held = range(self.s.oldest, self.s.count)
            cause = (
                inputs.no_window(held, self.window)
                if fault == Fault.NO_WINDOW
                else inputs.nothing_to_draw(held)
            )
            return EmptyBufferError(f"A draw found nothing, and gave ids of -1. {cause}")
        if fault == Fault.NOT_HELD:
            return IndexError(
                f"{late} ids that were not held, and gave zeros. Pass ids from buffer.ids(). {intact}"
            )
        if column == IDS:
            return IndexError(
                f"{late} ids that were never issued, and skipped them. Pass batch.ids. {intact}"
            )
        name, field = self._layout.inputs[column].name, self._layout.inputs[column].field
        if column == ENV_IDS:
            fault_text = f"that were repeated or not from 0 to {self._layout.envs - 1}"
            fix = "Name each env at most once."
        elif column == PRIORITY:
            fault_text, fix = (
                "that were NaN, infinite or too large",
                "Check the loss for divergence, or clip it.",
            )
        else:
            fault_text, fix = (
                f"that {field.dtype} cannot hold",
                "Pass whole values in range, or a wider dtype.",
            )
        return ValueError(f"{late} values for {name} {fault_text}, and skipped those rows. {fix} {intact}")
