"""The CuPy backend's `Store`: it queues a few launches for each change, and waits for none."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbuf._delivery.batches import BatchLayout
from fastbuf._delivery.gpus import CPU_WORKS, device_index, import_cupy
from fastbuf._delivery.handoff import import_output, is_host
from fastbuf._storage import inputs
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Columns, Counters
from fastbuf._storage.state import counters_of
from fastbuf._storage.structs import State, offset_of
from fastbuf.arrays import Array
from fastbuf.backends.cuda.arguments import AddPhase, Plan, UpdatePhase
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.intake import Call, OnDevice
from fastbuf.backends.cuda.pages import Pages
from fastbuf.backends.cuda.reader import Reader
from fastbuf.backends.cuda.session import Session

# Adds of up to this many rows, or one for each env, plan in memory that is kept.
_KEPT_PLANS = 1024


class Store:
    """See `fastbuf._storage.protocol.Store`."""

    def __init__(
        self, layout: Layout, key: int, batch: BatchLayout, output: str, device: Any, storage_dir: Any
    ) -> None:
        if storage_dir is not None:
            raise ValueError("storage_dir needs backend='numba'. Add device='cuda' for batches on the GPU.")
        cupy = import_cupy()
        index = device_index(cupy, device)
        to_host = output == "numpy" or is_host(device)
        torch = import_output("torch") if output == "torch" and not to_host else None
        if torch and not torch.cuda.is_available():
            raise RuntimeError(
                "This torch cannot use a GPU. Install a CUDA build, or pass output='cupy' or "
                f"device='cpu'. {CPU_WORKS}"
            )
        self._layout, self._device = layout, Device(cupy, index, torch)
        self._session = session = Session(layout, key, self._device)
        self._mirror = session.mirror
        self._pages = Pages(layout, session.memory, session.mirror, session.shared)
        with self._device:
            self._plans = session.memory.zeros(max(layout.envs, _KEPT_PLANS) * ctypes.sizeof(Plan))
            self._one_id = session.memory.empty(8)
        self._stamp = 1
        self.reader = Reader(session, batch, output, to_host)

    @property
    def nbytes(self) -> int:
        pool = self._mirror.s.pool.pages.count * self._layout.page_size
        return self._session.nbytes + pool + self.reader.indexes.nbytes

    @property
    def changes(self) -> int:
        return self._session.changes

    @property
    def beta(self) -> float:
        return self.state().beta

    @beta.setter
    def beta(self, beta: float) -> None:
        with self._device:
            self._session.run(self._session.spread("set_beta", 1, beta))

    def _stamps(self, count: int) -> int:
        """The first of `count` numbers that are larger than any before."""
        self._stamp += count
        return self._stamp - count

    def add_one(self, values: Columns) -> int:
        with self._session:
            call = self._session.intake.read(values, ())
            if call.unchecked:  # the id is an int, so the host has to know whether the row is added
                call = self._session.intake.read(inputs.unwrap(values, math.inf), ())
            id_ = self.held().stop
            self._add(call, 1, 0, self._one_id)
            return id_ if call.where is None or call.where[0] else -1

    def add(self, values: Columns, rows: int, env: int) -> Any:
        with self._session:
            call = self._session.intake.read(values, (rows,))
            ids = self._session.result((rows,), np.int64)
            if rows:
                self._add(call, rows, env, ids.data.ptr)
            return ids

    def _add(self, call: Call, rows: int, env: int, ids: int) -> None:
        session, mirror, plans = self._session, self._mirror, self._plans
        if rows > max(self._layout.envs, _KEPT_PLANS):
            call.keep.append(block := self._device.cupy.cuda.alloc(rows * ctypes.sizeof(Plan)))
            self._device.zero(plans := block.ptr, rows * ctypes.sizeof(Plan))
        args = (call.argument, plans, rows, env)
        phases = AddPhase.COMMIT + (session.levels if self._layout.priority else 1)
        sure, before = self._pages.reserve(rows), mirror.held
        session.changes += rows
        while True:
            mirror.held, stamp = None, self._stamps(rows)
            inspect = session.by_rows("inspect_rows", rows, *args, stamp)
            session.run(
                (inspect if self._layout.obs or call.unchecked else [])
                + session.phased("plan_add", rows, phases, *args, stamp, ids)
                + session.by_rows("write_rows", rows, *args)
            )
            if sure or not self._pages.grow_if_refused():
                break
        self._pages.after_add(rows)
        if before is not None and not call.unchecked:
            count = before.stop + (rows if call.where is None else int(np.count_nonzero(call.where)))
            mirror.held = range(max(before.start, count - self._layout.capacity), count)

    def end_episodes(self, env_ids: Any, where: Any = None) -> None:
        session = self._session
        with session:
            envs = None if env_ids is None else session.intake.integers("env_ids", env_ids)
            where = session.intake.locate(where)
            if isinstance(envs, np.ndarray) and not isinstance(where, OnDevice):
                envs, where = np.unique(inputs.read_envs(self._layout, envs, where)), None
            shape = (self._layout.envs,) if envs is None else envs.shape
            if rows := math.prod(shape):
                call = session.intake.read((None, envs, where, None), shape, partial=True)
                session.run(session.spread("end_episodes", rows, call.argument, rows, self._stamps(1)))

    def update(self, ids: Any, fields: Sequence[Any]) -> None:
        session = self._session
        with session:
            call, shape = session.with_ids(ids, inputs.check_issued, (None, *fields))
            if rows := math.prod(shape):
                args = (call.argument, rows, self._stamps(rows))
                session.run(
                    session.spread("claim_rows", rows, *args) + session.by_rows("update_fields", rows, *args)
                )

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        session = self._session
        with session:
            call, shape = session.with_ids(ids, inputs.check_issued, (priorities,))
            if rows := math.prod(shape):
                phases, stamp = UpdatePhase.REFRESH + session.levels, self._stamps(rows)
                session.run(session.phased("update_priorities", rows, phases, call.argument, rows, stamp))

    def clear(self) -> None:
        session, layout = self._session, self._layout
        with session:
            before, self._mirror.held = self._mirror.held, None
            session.changes += 1
            session.run(
                session.spread("clear", max(layout.tree_nodes if layout.priority else 0, layout.envs))
            )
            if before is not None:
                self._mirror.held = range(before.stop, before.stop)

    def held(self) -> range:
        return self._session.held()

    def ids(self) -> Any:
        with self._device:
            held = self.held()
            self._device.join_cupy()
            return self._device.cupy.arange(held.start, held.stop, dtype=np.int64)

    def priorities(self, ids: Any) -> Any:
        session = self._session
        with session:
            call, shape = session.with_ids(ids, inputs.check_held)
            result = session.result(shape, np.float64)
            if rows := math.prod(shape):
                session.run(session.spread("read_priorities", rows, call.argument, rows, result.data.ptr))
            return result

    def random_words(self) -> tuple[int, int]:
        s = self.state()
        self.write(self._session.shared + offset_of(State, "draws"), np.array([s.draws + 1], np.int64))
        return s.key % 2**64, s.draws + 1

    def counters(self, wait: bool = True) -> Counters:
        if not wait:
            with self._device:
                self._mirror.poll()
                self._mirror.request()
            return counters_of(self._mirror.s, math.nan)
        s, total = self.state(), np.zeros(1)
        if s.prioritized:
            self.read(s.tree.sums.address, total)
        return counters_of(s, float(total[0]))

    def check(self) -> None:
        self._session.check()

    def refuse_capture(self, what: str) -> None:
        pass

    def prepare_capture(self, pool: int | None) -> None:
        raise ValueError("This version cannot be captured.")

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
            self._session.memory.write(self._session.shared, bytes(s))
            self._mirror.refresh()
