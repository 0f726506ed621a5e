"""The CuPy backend's `Store`: it owns the device memory, and queues a few launches for each operation."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape
from fastbuf.backends import inputs
from fastbuf.backends.cuda import handoff
from fastbuf.backends.cuda.arguments import SCAN_TALLIES, AddPhase, Plan, Shared, Tally, UpdatePhase
from fastbuf.backends.cuda.device import Device, Launch
from fastbuf.backends.cuda.intake import Call, Intake, OnDevice
from fastbuf.backends.cuda.memory import DeviceMemory
from fastbuf.backends.cuda.mirror import Mirror, fault_count
from fastbuf.backends.cuda.pages import Pages
from fastbuf.backends.gpus import CPU_WORKS, device_index, import_cupy
from fastbuf.backends.handoff import import_output, is_host
from fastbuf.backends.layout import Layout
from fastbuf.backends.protocol import Columns, Counters
from fastbuf.backends.state import counters_of, new_state, table
from fastbuf.backends.structs import Span, State, offset_of
from fastbuf.batch import Batch

# Adds of up to this many rows, or one for each env, plan in memory that is kept.
_KEPT_PLANS = 1024


class Store:
    """See `fastbuf.backends.protocol.Store`."""

    def __init__(
        self, layout: Layout, key: int, names: dict[str, Any], output: str, device: Any, storage_dir: Any
    ) -> None:
        if storage_dir is not None:
            raise ValueError(
                "storage_dir needs backend='numba'. Add device='cuda' to get its batches on the GPU."
            )
        self._layout = layout
        self._cupy = cupy = import_cupy()
        index = device_index(cupy, device)
        to_host = output == "numpy" or is_host(device)
        torch = import_output("torch") if output == "torch" and not to_host else None
        if torch and not torch.cuda.is_available():
            raise RuntimeError(
                "This torch cannot use a GPU. Install a CUDA build, or pass output='cupy' or "
                f"device='cpu'. {CPU_WORKS}"
            )
        self._device = Device(cupy, index, torch)
        self._handoff = (handoff.Download if to_host else handoff.InPlace)(
            layout, names, output, self._device
        )
        self._memory = DeviceMemory(self._device)
        with self._device:
            self._allocate(key)
        self._levels = max(len(layout.tree_starts) - 1, 1)
        self._lane_bits = _lane_bits(max(leaf.size for leaf in layout.obs + layout.plain))
        self._stamp = 1

    def _allocate(self, key: int) -> None:
        layout, memory = self._layout, self._memory
        memory.check_fits(
            f"A buffer of capacity {layout.capacity:,}", self._fixed_bytes, inputs.SMALLER_BUFFER
        )
        shared = Shared(s=new_state(layout, key, memory, memory.empty(layout.ring_size)))
        shared.owners = Span(memory.zeros(8 * layout.capacity), layout.capacity)
        shared.tallies = Span(memory.empty(2 * SCAN_TALLIES * ctypes.sizeof(Tally)), 2 * SCAN_TALLIES)
        shared.block_offsets = table(memory, [ctypes.c_int64(offset) for offset in layout.block_offsets])
        # The fault counters follow the state, so that one copy brings both back.
        self._shared = memory.zeros(ctypes.sizeof(Shared) + 8 * fault_count(layout))
        shared.faults = Span(self._shared + ctypes.sizeof(Shared), fault_count(layout))
        memory.write(self._shared, bytes(shared))
        self._plans = memory.zeros(max(layout.envs, _KEPT_PLANS) * ctypes.sizeof(Plan))
        self._one_id = memory.empty(8)
        self._intake = Intake(layout, self._device, memory)
        self._mirror = Mirror(layout, self._device, self._shared, shared)
        self._pages = Pages(layout, memory, self._mirror, self._shared)

    @property
    def _fixed_bytes(self) -> int:
        return self._layout.nbytes + 8 * self._layout.capacity  # with the owners

    @property
    def nbytes(self) -> int:
        return self._fixed_bytes + self._mirror.s.pool.pages.count * self._layout.page_size

    def _begin(self) -> None:
        self._mirror.poll()
        self._mirror.raise_faults()

    def _run(self, launches: list[Launch]) -> None:
        self._device.run(launches)
        self._mirror.after_call()

    def _stamps(self, count: int) -> int:
        """The first of `count` numbers that are larger than any before."""
        self._stamp += count
        return self._stamp - count

    def add_one(self, values: Columns) -> int:
        with self._device:
            self._begin()
            call = self._intake.read(values, ())
            if call.unchecked:  # the id is an int, so the host has to know whether the row is added
                call = self._intake.read(inputs.unwrap(values), ())
            id_ = self.held().stop
            self._add(call, 1, 0, self._one_id)
            return id_ if call.where is None or call.where[0] else -1

    def add(self, values: Columns, rows: int, env: int) -> Any:
        with self._device:
            self._begin()
            call = self._intake.read(values, (rows,))
            ids = self._result((rows,), np.int64)
            if rows:
                self._add(call, rows, env, ids.data.ptr)
            return ids

    def _add(self, call: Call, rows: int, env: int, ids: int) -> None:
        device, mirror, plans = self._device, self._mirror, self._plans
        if rows > max(self._layout.envs, _KEPT_PLANS):
            call.keep.append(block := self._cupy.cuda.alloc(rows * ctypes.sizeof(Plan)))
            device.zero(plans := block.ptr, rows * ctypes.sizeof(Plan))
        args, threads = (self._shared, call.argument, plans, rows, env), rows << self._lane_bits
        sure = self._pages.reserve(rows)
        before, mirror.held = mirror.held, None
        while True:
            stamp = self._stamps(rows)
            launches = device.phased("plan_add", rows, AddPhase.COMMIT + self._levels, *args, stamp, ids)
            launches.append(device.spread("write_rows", threads, *args, self._lane_bits))
            if self._layout.obs or call.unchecked:
                launches.insert(0, device.spread("inspect_rows", threads, *args, stamp, self._lane_bits))
            self._run(launches)
            if sure or not self._pages.grow_if_refused():
                break
            mirror.held = None
        self._pages.after_add(rows)
        if before is not None and not call.unchecked:
            count = before.stop + (rows if call.where is None else int(np.count_nonzero(call.where)))
            mirror.held = range(max(before.start, count - self._layout.capacity), count)

    def _result(self, shape: Shape, dtype: Any) -> Any:
        """A CuPy array for a kernel to fill and the caller to use."""
        self._device.join_cupy()
        return self._cupy.empty(shape, dtype)

    def end_episodes(self, env_ids: Any) -> None:
        with self._device:
            self._begin()
            envs = self._intake.integers("env_ids", env_ids)
            if not isinstance(envs, OnDevice):
                inputs.check_envs(envs.reshape(-1), self._layout.envs, distinct=False)
                envs = np.unique(envs)
            if rows := math.prod(envs.shape):
                call = self._intake.read((None, envs, None, None), envs.shape, partial=True)
                self._run(
                    [
                        self._device.spread(
                            "end_episodes", rows, self._shared, call.argument, rows, self._stamps(1)
                        )
                    ]
                )

    def _with_ids(self, ids: Any, check: Any, others: Sequence[Any] = (None,)) -> tuple[Call, Shape]:
        """Read a call that names rows. `check` is for ids on the host. `others` start at the priority."""
        ids = self._intake.integers("ids", ids)
        if not isinstance(ids, OnDevice):
            check(ids, self.held())
        return self._intake.read((ids, None, None, *others), ids.shape, partial=True), ids.shape

    def update(self, ids: Any, fields: Sequence[Any]) -> None:
        device = self._device
        with device:
            self._begin()
            call, shape = self._with_ids(ids, inputs.check_issued, (None, *fields))
            if rows := math.prod(shape):
                args = (self._shared, call.argument, rows, self._stamps(rows))
                write = device.spread("update_fields", rows << self._lane_bits, *args, self._lane_bits)
                self._run([device.spread("claim_rows", rows, *args), write])

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        with self._device:
            self._begin()
            call, shape = self._with_ids(ids, inputs.check_issued, (priorities,))
            if rows := math.prod(shape):
                args = (self._shared, call.argument, rows, self._stamps(rows))
                self._run(
                    self._device.phased("update_priorities", rows, UpdatePhase.REFRESH + self._levels, *args)
                )

    def clear(self) -> None:
        with self._device:
            self._begin()
            before, self._mirror.held = self._mirror.held, None
            self._run(
                [self._device.spread("clear", max(self._layout.tree_nodes, self._layout.envs), self._shared)]
            )
            if before is not None:
                self._mirror.held = range(before.stop, before.stop)

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        with self._device:
            self._begin()
            block = self._handoff.take((rows,), out)
            if (held := self._mirror.held) is not None and not held:
                raise inputs.nothing_to_draw(held)
            self._fill(block, (rows,), "draw", (n_step, gamma), beta)
            return self._handoff.deliver(block, (rows,), out, self.check)

    def get(self, ids: Any, n_step: int, gamma: float) -> Batch:
        with self._device:
            self._begin()
            call, shape = self._with_ids(ids, inputs.check_held)
            block = self._handoff.take(shape, None)
            if math.prod(shape):
                self._fill(block, shape, "choose_given", (n_step, gamma, call.argument), 0.0)
            return self._handoff.deliver(block, shape, None, self.check)

    def _fill(self, block: Any, shape: Shape, chooser: str, choice: tuple[Any, ...], beta: float) -> None:
        device, rows = self._device, math.prod(shape)
        args = (self._shared, block.ptr, self._layout.block_rows(shape), rows)
        gather = device.spread(
            "gather", rows << self._lane_bits, *args, beta, int(chooser == "draw"), self._lane_bits
        )
        self._run([device.spread(chooser, rows, *args, *choice), gather])

    def held(self) -> range:
        if self._mirror.held is not None:
            return self._mirror.held
        with self._device:
            return self._mirror.refresh()

    def ids(self) -> Any:
        with self._device:
            held = self.held()
            self._device.join_cupy()
            return self._cupy.arange(held.start, held.stop, dtype=np.int64)

    def priorities(self, ids: Any) -> Any:
        with self._device:
            self._begin()
            call, shape = self._with_ids(ids, inputs.check_held)
            result = self._result(shape, np.float64)
            if rows := math.prod(shape):
                self._run(
                    [
                        self._device.spread(
                            "read_priorities", rows, self._shared, call.argument, rows, result.data.ptr
                        )
                    ]
                )
            return result

    def random_words(self) -> tuple[int, int]:
        with self._device:
            self._mirror.refresh()
            draws = self._mirror.s.draws + 1
            self._memory.write(self._shared + offset_of(Shared, "s.draws"), bytes(ctypes.c_int64(draws)))
            return self._mirror.s.key % 2**64, draws

    def counters(self, wait: bool = True) -> Counters:
        with self._device:
            if not wait:
                self._mirror.poll()
                self._mirror.request()
                return counters_of(self._mirror.s, math.nan)
            self._mirror.refresh()
            s = self._mirror.s
            return counters_of(
                s, self._memory.read(s.tree.sums.address, ctypes.c_double).value if s.prioritized else 0.0
            )

    def check(self) -> None:
        with self._device:
            self._mirror.refresh()
            self._mirror.raise_faults()

    def state(self) -> State:
        with self._device:
            self._mirror.refresh()
            return State.from_buffer_copy(self._mirror.s)

    def read(self, address: int, target: Array) -> None:
        with self._device:
            self._device.copy(target.ctypes.data, address, target.nbytes, "DeviceToHost")
            self._device.stream.synchronize()

    def write(self, address: int, source: Array) -> None:
        with self._device:
            self._device.copy(address, source.ctypes.data, source.nbytes, "HostToDevice")
            self._device.stream.synchronize()

    def reserve_pages(self, count: int) -> None:
        with self._device:
            self._mirror.refresh()
            self._pages.grow_to(count)

    def restore(self, s: State) -> None:
        with self._device:
            self._memory.write(self._shared + offset_of(Shared, "s"), bytes(s))
            self._mirror.refresh()


def _lane_bits(leaf_bytes: int) -> int:
    """The threads for each row, as a power of two: one for 16 bytes of a small leaf, or 64 of a large one."""
    words = -(-leaf_bytes // 16)
    return (max(min(words, 32), -(-words // 4), 1) - 1).bit_length()
