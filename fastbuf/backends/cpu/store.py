"""The Numba backend's `CpuStore`: it owns the memory, and makes one compiled call for each operation.

A kernel first gets the inputs as the caller passed them. If it cannot read them all, or finds a bad value,
it declines and changes nothing. Only then does Python convert them, or find the words for what is wrong.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from fastbuf._storage import inputs, pool
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import ENV_IDS, IDS, WHERE, Layout
from fastbuf._storage.protocol import EACH_ENV, Columns, Counters, Generator
from fastbuf._storage.state import counters_of, new_state, table
from fastbuf._storage.structs import Head, Span, State
from fastbuf._util.host_memory import check_fits, check_growth
from fastbuf._util.untraced import refuse_recording
from fastbuf.arrays import Array, Shape, is_tensor
from fastbuf.backends.cpu import helpers, ring, sharing, update
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.intake import new_intake
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.mapped import MappedMemory
from fastbuf.backends.cpu.reader import CpuReader
from fastbuf.backends.cpu.ring import DECLINED, NEEDS_PAGES
from fastbuf.backends.cpu.tensors import tensor_describer

_CHANGED = "An input changed while it was being read. Do not write to it from another thread."


class CpuStore:
    """See `fastbuf._storage.protocol.Store`."""

    def __init__(
        self, layout: Layout, key: int, batch: BatchLayout, output: str, device: object, storage_dir: Any
    ) -> None:
        resident = layout.nbytes - (0 if storage_dir is None else layout.ring_size)
        check_fits(f"A buffer of capacity {layout.capacity:,}", resident, inputs.SMALLER_BUFFER)
        self._layout = layout
        self._memory = HostMemory()
        self._bulk = self._memory if storage_dir is None else MappedMemory(storage_dir, self)  # ring and pool
        self._s = new_state(layout, key, self._memory, self._bulk.empty(layout.ring_size))
        self._intake_struct = new_intake(layout, self._memory)
        self._state, self._intake = ctypes.addressof(self._s), ctypes.addressof(self._intake_struct)
        self._open = np.frombuffer(_items(self._s.heads, Head), Head)["open"]
        self._one_id = np.empty(1, np.int64)
        self.reader = self._reader_class(layout)(
            layout,
            self._s,
            self._intake,
            (self._memory, self._bulk, self._intake_struct),
            batch,
            output,
            device,
        )
        self._describe: Callable[[Columns], bool] | None = None
        self._add = self._adder()
        self._helpers, self._trials = helpers.helper_count(), helpers.Trials()
        shares = self._helpers and not layout.paged and layout.envs <= layout.capacity
        self._shared_rows = (
            layout.envs if shares and layout.envs * layout.obs_size >= ring.LONG_CALL_BYTES else -1
        )

    def _reader_class(self, layout: Layout) -> Callable[..., CpuReader]:
        return CpuReader

    def _adder(self) -> Callable[..., int]:
        return compiled(ring.add)

    @property
    def nbytes(self) -> int:
        return (
            self._layout.nbytes
            + self._s.pool.pages.count * self._layout.page_size
            + self.reader.indexes.nbytes
        )

    @property
    def batch_nbytes(self) -> int:
        return self.reader.kept.nbytes

    @property
    def changes(self) -> tuple[int, int]:
        return self._s.oldest, self._s.count

    @property
    def beta(self) -> float:
        return self._s.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._s.beta = beta

    def add_one(self, values: Columns) -> int:
        id_ = self._add(self._state, self._intake, values, self._one_id, 1, 0, False)
        return id_ if id_ >= -1 else self._add_again(id_, values, self._one_id, (), 0, self._add)

    def add(self, values: Columns, rows: int, env: int) -> Array:
        ids = np.empty(rows, np.int64)
        run, start = self._add, 0.0
        if rows == self._shared_rows and env == EACH_ENV and values[ENV_IDS] is values[WHERE] is None:
            run, start = self._add_together if self._trials.shares() else run, perf_counter()
        if (result := run(self._state, self._intake, values, ids, rows, env, False)) < -1:
            self._add_again(result, values, ids, (rows,), env, run)
        if start:
            self._trials.note(perf_counter() - start)
        return ids

    def _add_together(
        self, state: int, intake: int, values: Columns, ids: Array, rows: int, env: int, described: bool
    ) -> int:
        """As `_add`, with the help of other threads."""
        run, words, reader = compiled(sharing.add), (ctypes.c_int64 * sharing.WORDS)(), self.reader

        def assist() -> None:  # keeps the words and the memory alive, however late it runs
            run(ctypes.addressof(words), reader.state, reader.intake, None, None, rows, False)

        helpers.offer(assist, self._helpers)
        return run(ctypes.addressof(words), state, intake, values, ids, rows, described)

    def _add_again(
        self, result: int, given: Columns, ids: Array, shape: Shape, env: int, run: Callable[..., int]
    ) -> int:
        """Remove whatever kept the kernel from adding, by the quickest remedy that works."""
        refuse_recording()  # every tensor comes this way
        values, described, declines = given, False, 0
        while result in (DECLINED, NEEDS_PAGES):
            if result == NEEDS_PAGES:
                self.reserve_pages(self._s.pool.pages_needed)
            elif not described and declines == 0 and (self._describe or self._first_tensors)(given):
                described = True
            elif (declines := declines + 1) <= 2:
                values = inputs.unwrap(given) if declines == 1 else inputs.convert(self._layout, given, shape)
                described = False
            else:
                raise RuntimeError(_CHANGED)
            args = (self._state, self._intake, values, ids, len(ids), env, described)
            result = self._rounding(len(ids), run, args) if declines > 1 else run(*args)
        return result

    def _rounding(self, rows: int, run: Callable[..., int], args: tuple[Any, ...]) -> int:
        """Call a kernel on converted inputs. Only it can round them to two bytes, so it gets room for all."""
        if not self._layout.halved:
            return run(*args)
        size = sum(rows * nbytes + 8 for nbytes in self._layout.halved)
        room, usual = np.empty(size, np.uint8), Span[int].from_buffer_copy(self._intake_struct.scratch)
        try:
            self._intake_struct.scratch = Span(room.ctypes.data, size)
            return run(*args)
        finally:
            self._intake_struct.scratch = usual

    def _first_tensors(self, values: Columns) -> bool:
        """Let the kernel read any tensors among the values. False if there are none that it can."""
        if not any(map(is_tensor, values)):
            return False
        self._describe = tensor_describer(self._intake, self._memory) or (lambda values: False)
        return self._describe(values)

    def reserve_pages(self, count: int) -> None:
        queue, size = self._s.pool, self._layout.page_size
        if count <= queue.pages.count:
            return
        count = pool.pages_to_add(queue.pages.count, count)
        if self._bulk is self._memory:
            check_growth(pool.GROWN_BUFFER, self.nbytes, count * size, pool.SMALLER_POOL)
        block = self._bulk.empty(count * size)
        fresh = [Span[int](block + i * size, size) for i in range(count)]
        pages = pool.widened(_items(queue.pages, Span), fresh, queue.end, queue.page_entries)
        queue.pages = table(self._memory, pages)  # one assignment, which Ctrl-C cannot split

    def end_episodes(self, env_ids: object, where: object = None) -> None:
        if env_ids is None and where is None:
            return self._open.fill(False)
        self._open[inputs.read_envs(self._layout, env_ids, where)] = False

    def open_envs(self) -> Array:
        return self._open

    def update(self, ids: object, fields: Sequence[object]) -> None:
        self._update((ids, None, None, None, *fields))

    def update_priorities(self, ids: object, priorities: object, part: int = 0, parts: int = 0) -> None:
        self._update((ids, None, None, priorities))

    def _update(self, given: Columns) -> None:
        run = compiled(update.update)
        if run(self._state, self._intake, given, (self._describe or self._first_tensors)(given)):
            return
        ids = inputs.read_integers("ids", given[IDS])
        inputs.check_issued(ids, self.held())
        values = inputs.convert(self._layout, (ids.reshape(-1), *given[1:]), ids.shape, partial=True)
        if not self._rounding(ids.size, run, (self._state, self._intake, values, False)):
            raise RuntimeError(_CHANGED)

    def clear(self) -> None:
        compiled(update.clear)(self._state)
        self.reader.kept.clear()

    def held(self) -> range:
        return range(self._s.oldest, self._s.count)

    def ids(self) -> Array:
        return np.arange(self._s.oldest, self._s.count, dtype=np.int64)

    def empty(self, shape: Shape, dtype: np.dtype[np.generic]) -> Array:
        check_fits(
            f"An array of shape {shape}", math.prod(shape) * dtype.itemsize, "Read it in parts, with get."
        )
        return np.empty(shape, dtype)

    def put(self, target: Array, row: int, source: Array) -> None:
        target[row : row + len(source)] = source

    def priorities(self, ids: object) -> Array:
        ids = inputs.read_integers("ids", ids)
        inputs.check_held(ids, self.held())
        priorities = np.frombuffer(_items(self._s.tree.priorities, ctypes.c_double), np.float64)
        return np.asarray(priorities[ids % self._layout.capacity])

    def generator(self) -> Generator:
        return Generator(self._s.key, self._s.draws, self._s.sampled)

    def set_alpha(self, alpha: float, limit: float) -> None:
        compiled(update.set_alpha)(self._state, alpha, limit)

    def counters(self, wait: bool = True) -> Counters:
        s = self._s
        return counters_of(
            s, ctypes.c_double.from_address(s.tree.sums.address).value if s.prioritized else 0.0
        )

    def check(self) -> None:
        """Every call was checked at once."""

    def refuse_capture(self, what: str) -> None:
        pass

    def is_on_device(self, value: object) -> bool:
        return False

    def prepare_capture(self, pool: int | None) -> None:
        raise ValueError(
            "A CUDA graph replays only work on the GPU, and this buffer works on the CPU. Make it with "
            "backend='cupy', or call it outside the graph and refill one batch with sample(out=batch)."
        )

    def state(self) -> State:
        return State.from_buffer_copy(self._s)

    def read(self, address: int, target: Array) -> None:
        if isinstance(self._bulk, MappedMemory):
            self._bulk.read_ahead(address, target.nbytes)
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def write(self, address: int, source: Array) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def restore(self, s: State) -> None:
        ctypes.memmove(self._state, bytes(s), ctypes.sizeof(State))


def _items(span: Span[Any], item: Any) -> Any:
    """A span as a ctypes array over the same memory."""
    return (item * span.count).from_address(span.address)
