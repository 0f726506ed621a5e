"""A buffer's state on the device, and what every call on it needs."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from fastbuf._storage import inputs
from fastbuf._storage.layout import Layout
from fastbuf._storage.state import new_state, zeros
from fastbuf._storage.structs import Span
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda import launches
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import PHASED_BLOCKS, Shared
from fastbuf.backends.cuda.device import OUTSIDE, Device
from fastbuf.backends.cuda.faults import fault_count
from fastbuf.backends.cuda.intake import Call, DeviceIntake, OnDevice
from fastbuf.backends.cuda.launches import Kernels, Step
from fastbuf.backends.cuda.mirror import Mirror
from fastbuf.backends.cuda.repeats import Repeats
from fastbuf.backends.cuda.scratch import Scratch, too_large
from fastbuf.backends.cuda.tiling import lane_bits

Method = TypeVar("Method", bound=Callable[..., Any])


class Session:
    """Every method, the constructor included, needs a call to have begun on the device.

    Attributes:
        shared: The address of the `Shared` struct.
        levels: The levels of a tree above its leaves.
        lane_bits: The threads that share a row, as a power of two.
        changes: A bound on the rows added so far, replays apart, which also grows with each `clear`.
        prepared: Whether calls may be captured.
    """

    def __init__(self, layout: Layout, key: int, device: Device) -> None:
        self.layout, self.device = layout, device
        self.levels = len(layout.tree_starts) - 1
        self.lane_bits = lane_bits(max(leaf.size for leaf in layout.obs + layout.plain))
        self.changes = 0
        self.prepared = False
        self.nbytes = layout.nbytes + 8 * layout.capacity  # with the owners
        self.kernels = Kernels(device.cupy)
        self.memory = memory = DeviceMemory(device)
        memory.check_fits(f"A buffer of capacity {layout.capacity:,}", self.nbytes, inputs.SMALLER_BUFFER)
        shared = Shared(s=new_state(layout, key, memory, memory.empty(layout.ring_size)), next_stamp=1)
        shared.owners = zeros(memory, layout.capacity, ctypes.c_int64)
        shared.lightest = zeros(memory, PHASED_BLOCKS, ctypes.c_double)
        # The fault counters follow the state, so that one copy brings both back.
        self.shared = memory.zeros(ctypes.sizeof(Shared) + 8 * fault_count(layout))
        shared.faults = Span(self.shared + ctypes.sizeof(Shared), fault_count(layout))
        memory.write(self.shared, bytes(shared))
        self.scratch = Scratch(device)
        self.intake = DeviceIntake(layout, device, self.kernels, memory, self.scratch)
        self.repeats = Repeats(device, self.intake)
        self.mirror = Mirror(layout, device, self.shared, shared)

    def join_capture(self) -> None:
        if not self.prepared:
            raise RuntimeError(
                "This buffer is not ready for a CUDA graph. Call buffer.prepare_capture() before the capture."
            )
        self.mirror.replayed, self.mirror.counted = True, None

    def launch(self, name: str, blocks: int, threads: int, *args: Any) -> list[Step]:
        return self.kernels.launch(name, blocks, threads, (self.shared, *args), self.device.stream)

    def spread(self, name: str, threads: int, *args: Any) -> list[Step]:
        return self.kernels.spread(name, threads, (self.shared, *args), self.device.stream)

    def by_rows(self, name: str, rows: int, *args: Any) -> list[Step]:
        """The launch of a kernel that gives each row its lanes."""
        return self.spread(name, rows << self.lane_bits, *args, self.lane_bits)

    def phased(self, name: str, rows: int, phases: int, *args: Any) -> list[Step]:
        return self.kernels.phased(name, rows, range(phases), (self.shared, *args), self.device.stream)

    def in_grids(self, name: str, rows: int, phases: int, *args: Any) -> list[Step]:
        return self.kernels.in_grids(name, rows, range(phases), (self.shared, *args), self.device.stream)

    def in_one_block(self, name: str, rows: int, phases: int, *args: Any) -> list[Step]:
        return self.kernels.in_one_block(name, rows, range(phases), (self.shared, *args), self.device.stream)

    def run(self, steps: list[Step]) -> None:
        device, mirror = self.device, self.mirror
        launches.run(steps + device.afterwards)
        mirror.countdown -= 1
        if mirror.countdown <= 0 and not device.capturing:
            mirror.request()

    def held(self) -> range:
        return self.mirror.refresh() if self.mirror.held is None else self.mirror.held

    def check(self) -> None:
        self.mirror.refresh()
        self.mirror.take_news()

    def with_ids(
        self, ids: Any, check: Callable[[Array], None], others: Sequence[Any] = (None,)
    ) -> tuple[Call, Shape]:
        """Read a call that names rows. `check` is for ids on the host. `others` start at the priority."""
        ids = self.intake.integers("ids", ids)
        if not isinstance(ids, OnDevice):
            check(ids)
        return self.intake.read((ids, None, None, *others), ids.shape, partial=True), ids.shape


def queues(method: Method) -> Method:
    """For a method of an object with a `session`, whose work a graph may capture.

    Outside a capture, it first raises any late error of an earlier call.
    """

    @functools.wraps(method)
    def call(self: Any, *args: Any, **options: Any) -> Any:
        session = self.session
        device = session.device
        if device.current_context() != device.context:
            return device.within(call, self, *args, **options)
        device.begin()
        if device.capturing:
            session.join_capture()
        elif session.mirror.has_news:
            session.mirror.take_news()
        try:
            return method(self, *args, **options)
        except device.cupy.cuda.memory.OutOfMemoryError as error:
            raise too_large(error) from error

    return cast(Method, call)


def waits(what: str, fix: str = OUTSIDE) -> Callable[[Method], Method]:
    """For a method of an object with a `session`, which may wait for the GPU and so cannot be captured."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **options: Any) -> Any:
            device = self.session.device
            if device.current_context() != device.context:
                return device.within(call, self, *args, **options)
            device.begin()
            device.refuse_capture(what, fix)
            return method(self, *args, **options)

        return cast(Method, call)

    return decorate
