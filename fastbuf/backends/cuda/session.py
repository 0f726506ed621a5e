"""A buffer's state on the device, and what every call on it needs."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from fastbuf._storage import inputs
from fastbuf._storage.layout import Layout
from fastbuf._storage.state import new_state, zeros
from fastbuf._storage.structs import Span
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import SCAN_TALLIES, Shared, Tally
from fastbuf.backends.cuda.device import Device, Launch
from fastbuf.backends.cuda.intake import Call, Intake, OnDevice
from fastbuf.backends.cuda.mirror import Mirror, fault_count


class Session:
    """As a context manager, it makes the device current and raises any late error of an earlier call.

    Attributes:
        shared: The address of the `Shared` struct.
        levels: The levels of a tree above its leaves.
        lane_bits: The threads that share a row, as a power of two.
        changes: A bound on the rows added so far, which also grows with each `clear`.
    """

    def __init__(self, layout: Layout, key: int, device: Device) -> None:
        self.layout, self.device = layout, device
        self.levels = len(layout.tree_starts) - 1
        self.lane_bits = lane_bits(max(leaf.size for leaf in layout.obs + layout.plain))
        self.changes = 0
        self.nbytes = layout.nbytes + 8 * layout.capacity  # with the owners
        self.memory = memory = DeviceMemory(device)
        with device:
            memory.check_fits(f"A buffer of capacity {layout.capacity:,}", self.nbytes, inputs.SMALLER_BUFFER)
            shared = Shared(s=new_state(layout, key, memory, memory.empty(layout.ring_size)))
            shared.owners = zeros(memory, layout.capacity, ctypes.c_int64)
            shared.tallies = zeros(memory, 2 * SCAN_TALLIES, Tally)
            # The fault counters follow the state, so that one copy brings both back.
            self.shared = memory.zeros(ctypes.sizeof(Shared) + 8 * fault_count(layout))
            shared.faults = Span(self.shared + ctypes.sizeof(Shared), fault_count(layout))
            memory.write(self.shared, bytes(shared))
            self.intake = Intake(layout, device, memory)
            self.mirror = Mirror(layout, device, self.shared, shared)

    def __enter__(self) -> None:
        self.mirror.poll()
        self.mirror.raise_faults()
        self.device.enter(sys._getframe(1))

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.device.__exit__(kind, error, trace)
        if error is not None and isinstance(error, self.device.cupy.cuda.memory.OutOfMemoryError):
            raise MemoryError(f"This call does not fit the GPU ({error}). Pass fewer rows.") from error

    def spread(self, name: str, threads: int, *args: Any) -> list[Launch]:
        return [self.device.spread(name, threads, self.shared, *args)]

    def by_rows(self, name: str, rows: int, *args: Any) -> list[Launch]:
        """The launch of a kernel that gives each row its lanes."""
        return self.spread(name, rows << self.lane_bits, *args, self.lane_bits)

    def phased(self, name: str, rows: int, phases: int, *args: Any) -> list[Launch]:
        return self.device.phased(name, rows, phases, self.shared, *args)

    def run(self, launches: list[Launch]) -> None:
        self.device.run(launches)
        self.mirror.after_call()

    def held(self) -> range:
        if self.mirror.held is not None:
            return self.mirror.held
        with self.device:
            return self.mirror.refresh()

    def check(self) -> None:
        with self.device:
            self.mirror.refresh()
        self.mirror.raise_faults()

    def with_ids(
        self, ids: Any, check: Callable[[Array, range], None], others: Sequence[Any] = (None,)
    ) -> tuple[Call, Shape]:
        """Read a call that names rows. `check` is for ids on the host. `others` start at the priority."""
        ids = self.intake.integers("ids", ids)
        if not isinstance(ids, OnDevice):
            check(ids, self.held())
        return self.intake.read((ids, None, None, *others), ids.shape, partial=True), ids.shape

    def result(self, shape: Shape, dtype: Any) -> Any:
        """A CuPy array for a kernel to fill and the caller to use."""
        self.device.join_cupy()
        return self.device.cupy.empty(shape, dtype)


def lane_bits(leaf_bytes: int) -> int:
    """A thread for every 16 bytes of a small leaf, or every 64 of a large one."""
    words = -(-leaf_bytes // 16)
    return (max(min(words, 32), -(-words // 4), 1) - 1).bit_length()
