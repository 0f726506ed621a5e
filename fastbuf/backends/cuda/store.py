"""The CuPy backend's `CudaStore`: it queues a few launches for each change, and waits for none."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbuf._delivery.gpus import CPU_WORKS, device_index, import_cupy
from fastbuf._delivery.handoff import import_output, is_host
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import ENV_IDS, Layout
from fastbuf._storage.protocol import Columns, Counters, Generator
from fastbuf._storage.state import counters_of
from fastbuf._storage.structs import Head, Span, State
from fastbuf._util.options import size_text
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda.arguments import ADD_BLOCKS, AddCall, Kind, Plan, Tally, UpdatePhase
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.intake import Call, OnDevice
from fastbuf.backends.cuda.launches import Step
from fastbuf.backends.cuda.pages import PoolPages
from fastbuf.backends.cuda.reader import CudaReader
from fastbuf.backends.cuda.session import Session, queues, waits
from fastbuf.backends.cuda.tiling import lane_bits, tiling

# Adds of up to this many rows, or one for each env, plan in memory that is kept.
_KEPT_PLANS = 1024
# Kernels count the bytes within one value in 32 bits.
_MAX_LEAF_BYTES = 2**31 - 1
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_READING = "Reading a buffer's state, as len, beta, stats and save do,"
_FIX_POOL = (
    'Call prepare_capture(pool="worst") before the capture, or to save memory prepare_capture(pool=n), '
    "with n at least the number of resets held. Or add outside the graph."
)
_WRITING = "Writing a buffer's state from the host"


class CudaStore:
    """See `fastbuf._storage.protocol.Store`."""

    def __init__(
        self, layout: Layout, key: int, batch: BatchLayout, output: str, device: object, storage_dir: Any
    ) -> None:
        if storage_dir is not None:
            raise ValueError("storage_dir needs backend='numba'. Add device='cuda' for batches on the GPU.")
        if layout.varying:
            raise ValueError(
                f"{layout.inputs[layout.varying[0]].name} varies in length, which needs backend='numba': the "
                "host would have to wait for each batch's size. Add device='cuda' for batches on the GPU."
            )
        if layout.paged:
            raise ValueError(
                "compress needs backend='numba', because LZ4 runs on the CPU. Add device='cuda' for batches "
                "on the GPU, or pass compress=False."
            )
        for leaf in layout.obs + layout.plain:
            if leaf.size > _MAX_LEAF_BYTES:
                raise ValueError(
                    f"One value of {layout.inputs[leaf.column].name} takes {size_text(leaf.size)}, but on a "
                    f"GPU it must stay below 2 GiB. Split it into several fields. {CPU_WORKS}"
                )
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
        self._stays_on_gpu = not to_host and output != "jax"
        self._device.within(self._allocate, key, batch, output, to_host)

    def _allocate(self, key: int, batch: BatchLayout, output: str, to_host: bool) -> None:
        self._device.begin()
        self._device.refuse_capture("Making a buffer")
        self.session = session = Session(self._layout, key, self._device)
        self._mirror = session.mirror
        self._pages = PoolPages(self._layout, session.memory, session.mirror, session.shared)
        self._plans = session.memory.empty(max(self._layout.envs, _KEPT_PLANS) * ctypes.sizeof(Plan))
        self._kept, self._pooled = (session.memory.empty(ADD_BLOCKS * ctypes.sizeof(Tally)) for _ in range(2))
        self._lanes = sum(1 << lane_bits(leaf.size) for leaf in self._layout.obs + self._layout.plain)
        self._one_id = session.memory.empty(8)
        self.reader = CudaReader(session, batch, output, to_host)

    @property
    def nbytes(self) -> int:
        return self.session.nbytes + self._pages.count * self._layout.page_size + self.reader.indexes.nbytes

    @property
    def batch_nbytes(self) -> int:
        return 0  # batches come from torch's or CuPy's own cache

    @property
    def changes(self) -> int:
        return self.session.changes

    @property
    def beta(self) -> float:
        self.refuse_capture(_READING)
        return self.state().beta if self._mirror.counted is None else self._mirror.counted[0]

    @beta.setter
    def beta(self, beta: float) -> None:
        self._set_beta(beta)

    @queues
    def _set_beta(self, beta: float) -> None:
        before, self._mirror.counted = self._mirror.counted, None
        self.session.run(self.session.spread("set_beta", 1, beta))
        self._mirror.counted = before and (beta, *before[1:])

    @queues
    def add_one(self, values: Columns) -> int:
        self._device.refuse_capture(
            "An add that returns its id as an int", "Make the buffer with num_envs=1, or call extend."
        )
        call = self.session.intake.read(values, ())
        if call.unchecked:  # the id is an int, so the host has to know whether the row is added
            call = self.session.intake.read(inputs.unwrap(values, math.inf), ())
        id_ = self.session.held().stop
        self._plan_add(call, 1, 0)
        self._add(call, call.steps, 1, self._one_id)
        if self._pages.may_skip:
            return id_ if self.session.held().stop > id_ else -1
        return id_ if call.where is None or call.where[0] else -1

    @queues
    def add(self, values: Columns, rows: int, env: int) -> Any:
        session = self.session
        if self._device.capturing and not self._pages.fixed:
            self._device.refuse_capture("An add that may have to grow the pool", _FIX_POOL)
        call, key, addresses = session.repeats.find(values, rows, env)
        if call is None:
            call = session.intake.read(values, (rows,))
            self._plan_add(call, rows, env)
            session.repeats.keep(key, call)
        # Once it is kept, a signal handler's call may point it elsewhere.
        steps = call.steps if key is None or call.keep else [(call.set_addresses, addresses), *call.steps]
        ids = session.scratch.result((rows,), _INT64)
        if rows:
            self._add(call, steps, rows, ids.data.ptr)
        return ids

    def _plan_add(self, call: Call, rows: int, env: int) -> None:
        session, linked = self.session, bool(self._layout.obs)
        counted = call.unchecked or call.where is not None
        tile, tiles, slice_bits, threads = tiling(rows, self._lanes)
        tiles_a_block = max(-(-tiles // ADD_BLOCKS), 1)
        blocks, plans = -(-tiles // tiles_a_block), self._plans
        if (linked or counted) and rows > max(self._layout.envs, _KEPT_PLANS):
            block, plans = session.scratch.block(rows * ctypes.sizeof(Plan))
            call.keep.append(block)
        add = AddCall(rows, env, tile=tile, share=tile * tiles_a_block, slice_bits=slice_bits)
        add.plans, add.kept, add.pooled = (
            Span(plans, rows),
            Span(self._kept, blocks),
            Span(self._pooled, blocks),
        )
        add.linked, add.counted = linked, counted
        call.ids, args = add.ids, (call.argument, session.kernels.argument(add))  # which keeps `add` alive
        named = counted and call.struct.direct[ENV_IDS].kind != Kind.ABSENT
        call.steps = [
            *(session.spread("claim_envs", rows, call.argument, rows) if named else []),
            *(session.launch("count_rows", blocks, threads, *args) if counted else []),
            *(session.launch("plan_rows", blocks, threads, *args) if linked else []),
            *session.launch("write_rows", blocks << slice_bits, threads, *args),
        ]

    def _add(self, call: Call, steps: list[Step], rows: int, ids: int) -> None:
        mirror, pages = self._mirror, self._pages
        sure = pages.reserve(rows)
        before = self._change_held(rows)
        steps = [(setattr, call.ids, "address", ids), *steps]
        self.session.run(steps)
        while not sure and pages.grow_if_refused():
            mirror.held = None
            self.session.run(steps)
        if before is not None and not call.unchecked and not pages.may_skip:
            count = before.stop + (rows if call.where is None else int(np.count_nonzero(call.where)))
            oldest = count - self._layout.capacity
            mirror.held = range(oldest if oldest > before.start else before.start, count)

    def _change_held(self, changes: int) -> range | None:
        """Forget the ids held. Returns them, if the host may work out from them what the launches leave."""
        mirror = self._mirror
        self.session.changes += changes
        before, mirror.held = mirror.held, None
        if self._device.capturing:
            mirror.replays_add = True
            return None
        return before

    @queues
    def end_episodes(self, env_ids: object, where: object = None) -> None:
        session = self.session
        envs = None if env_ids is None else session.intake.integers("env_ids", env_ids)
        where = session.intake.locate(where)
        if isinstance(envs, np.ndarray) and not isinstance(where, OnDevice):
            envs, where = np.unique(inputs.read_envs(self._layout, envs, where)), None
        shape = (self._layout.envs,) if envs is None else envs.shape
        if rows := math.prod(shape):
            call = session.intake.read((None, envs, where, None), shape, partial=True)
            session.run(session.spread("end_episodes", rows, call.argument, rows))

    def open_envs(self) -> Array:
        heads = np.empty(self._layout.envs * ctypes.sizeof(Head), np.uint8)
        self.read(self.state().heads.address, heads)
        return heads.view(Head)["open"]

    @queues
    def is_on_device(self, value: object) -> bool:
        return isinstance(self.session.intake.locate(value), OnDevice)

    def _check_issued(self, ids: Array) -> None:
        inputs.check_issued(ids, self.session.held())

    @queues
    def update(self, ids: object, fields: Sequence[object]) -> None:
        session = self.session
        call, shape = session.with_ids(ids, self._check_issued, (None, *fields))
        if rows := math.prod(shape):
            args = (call.argument, rows)
            session.run(
                session.spread("claim_rows", rows, *args) + session.by_rows("update_fields", rows, *args)
            )

    @queues
    def update_priorities(self, ids: object, priorities: object, part: int = 0, parts: int = 0) -> None:
        session = self.session
        call, key, addresses = session.repeats.find((ids, None, None, priorities), part, parts)
        if call is not None:
            session.run([(call.set_addresses, addresses), *call.steps])
            return
        call, shape = session.with_ids(ids, self._check_issued, (priorities,))
        call.struct.source, call.struct.parts = part, parts
        if rows := math.prod(shape):
            phases = UpdatePhase.REFRESH + session.levels
            call.steps = session.phased("update_priorities", rows, phases, call.argument, rows)
            session.run(call.steps)
            session.repeats.keep(key, call)

    @queues
    def clear(self) -> None:
        session, layout = self.session, self._layout
        before = self._change_held(1)
        session.run(session.spread("clear", max(layout.tree_nodes if layout.priority else 0, layout.envs)))
        if before is not None:
            self._mirror.held = range(before.stop, before.stop)

    @waits(_READING)
    def held(self) -> range:
        return self.session.held()

    @waits("ids()")
    def ids(self) -> Any:
        held = self.session.held()
        return self._device.cupy.arange(held.start, held.stop, dtype=np.int64)

    @queues
    def empty(self, shape: Shape, dtype: np.dtype[np.generic]) -> Any:
        return self._device.cupy.empty(shape, dtype)

    @queues
    def put(self, target: Any, row: int, source: Any) -> None:
        self._device.join_other_library()
        start = target.data.ptr + row * (target.nbytes // len(target))
        self._device.copy(start, source.data.ptr, source.nbytes, "DeviceToDevice")
        self.session.run([])

    @queues
    def priorities(self, ids: object) -> Any:
        session = self.session
        call, shape = session.with_ids(ids, lambda ids: inputs.check_held(ids, session.held()))
        result = session.scratch.result(shape, _FLOAT64)
        if rows := math.prod(shape):
            session.run(session.spread("read_priorities", rows, call.argument, rows, result.data.ptr))
        return result

    def generator(self) -> Generator:
        self.refuse_capture("A sampler or a shuffle that runs on the host")
        if self._mirror.counted is None:
            s = self.state()
            return Generator(s.key, s.draws, s.sampled)
        return Generator(self._mirror.key, *self._mirror.counted[1:])

    @waits("Assigning alpha")
    def set_alpha(self, alpha: float, limit: float) -> None:
        session = self.session
        session.run(session.phased("set_alpha", self._layout.capacity, 2 + session.levels, alpha, limit))

    @waits(_READING)
    def counters(self, wait: bool = True) -> Counters:
        if not wait:
            self._mirror.poll()
            self._mirror.request()  # for the next review
            return counters_of(self._mirror.s, math.nan)
        s, total = self.state(), np.zeros(1)
        if s.prioritized:
            self.read(s.tree.sums.address, total)
        return counters_of(s, float(total[0]))

    @waits("Waiting for late errors, as check and save do,")
    def check(self) -> None:
        self.session.check()

    @waits("prepare_capture")
    def prepare_capture(self, pool: int | None) -> None:
        if not self._stays_on_gpu:
            raise ValueError(
                "A CUDA graph cannot wait for batches that go to the host or to JAX. Make the buffer with "
                "output='torch' or 'cupy', on a GPU."
            )
        self.session.check()
        if pool is not None:
            self._pages.fix(pool)
        self.session.prepared = True

    def refuse_capture(self, what: str) -> None:
        self._device.within(self._device.begin)
        self._device.refuse_capture(what)

    @waits(_READING)
    def state(self) -> State:
        self._mirror.refresh()
        return self._mirror.s

    @waits(_READING)
    def read(self, address: int, target: Array) -> None:
        self._device.copy(target.ctypes.data, address, target.nbytes, "DeviceToHost")
        self._device.stream.synchronize()

    @waits(_WRITING)
    def write(self, address: int, source: Array) -> None:
        self._device.copy(address, source.ctypes.data, source.nbytes, "HostToDevice")
        self._device.stream.synchronize()

    @waits(_WRITING)
    def reserve_pages(self, count: int) -> None:
        self._mirror.refresh()
        self._pages.grow_to(count)

    @waits(_WRITING)
    def restore(self, s: State) -> None:
        self.session.memory.write(self.session.shared, bytes(s))
        self._mirror.refresh()
