"""The Numba backend's `Store`: it owns the memory, and makes one compiled call for each operation.

A kernel first gets the inputs as the caller passed them. If it cannot read them all, or finds a bad value,
it declines and changes nothing. Only then does Python convert them, or find the words for what is wrong.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape
from fastbuf.backends import inputs, pool
from fastbuf.backends.cpu import gather, helpers, ring, update
from fastbuf.backends.cpu.handoff import InPlace
from fastbuf.backends.cpu.intake import new_intake
from fastbuf.backends.cpu.jit import compiled
from fastbuf.backends.cpu.mapped import MappedMemory
from fastbuf.backends.cpu.memory import HostMemory, check_fits
from fastbuf.backends.cpu.ring import DECLINED, NEEDS_PAGES
from fastbuf.backends.cpu.upload import ToCupy, ToTorch, Upload
from fastbuf.backends.handoff import is_host
from fastbuf.backends.layout import IDS, Layout
from fastbuf.backends.protocol import Columns, Counters
from fastbuf.backends.state import counters_of, new_state, table
from fastbuf.backends.structs import Head, Span, State
from fastbuf.batch import Batch

# Waking a thread takes about as long as copying a third of this.
_SHARED_COPY_BYTES = 1 << 20
_CHANGED = "An input changed while it was being read. Do not write to it from another thread."


class Store:
    """See `fastbuf.backends.protocol.Store`. Kernels get Python objects by address, as `id(...)`."""

    def __init__(
        self, layout: Layout, key: int, names: dict[str, Any], output: str, device: Any, storage_dir: Any
    ) -> None:
        resident = layout.nbytes - (0 if storage_dir is None else layout.ring_size)
        check_fits(f"A buffer of capacity {layout.capacity:,}", resident, inputs.SMALLER_BUFFER)
        self._handoff = _handoff(layout, names, output, device)
        self._layout = layout
        self._memory = HostMemory()
        self._bulk = self._memory if storage_dir is None else MappedMemory(storage_dir, self)  # ring and pool
        self._s = new_state(layout, key, self._memory, self._bulk.empty(layout.ring_size))
        self._intake_struct = new_intake(layout, self._memory)
        self._state, self._intake = ctypes.addressof(self._s), ctypes.addressof(self._intake_struct)
        self._one_id = np.empty(1, np.int64)
        self._helpers = helpers.helper_count()
        self._shared_rows = max(2, _SHARED_COPY_BYTES // layout.output_size) if self._helpers else 2**63
        self._add = compiled(ring.add)
        self._fill = compiled(gather.fill)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes + self._s.pool.pages.count * self._layout.page_size

    def add_one(self, values: Columns) -> int:
        id_ = self._add(self._state, self._intake, id(values), id(self._one_id), 1, 0)
        return id_ if id_ >= -1 else self._add_again(id_, values, self._one_id, (), 0)

    def add(self, values: Columns, rows: int, env: int) -> Array:
        ids = np.empty(rows, np.int64)
        result = self._add(self._state, self._intake, id(values), id(ids), rows, env)
        if result < -1:
            self._add_again(result, values, ids, (rows,), env)
        return ids

    def _add_again(self, result: int, values: Columns, ids: Array, shape: Shape, env: int) -> int:
        """Remove whatever kept the kernel from adding, one thing after the other."""
        given, declines = values, 0
        while result in (DECLINED, NEEDS_PAGES):
            if result == NEEDS_PAGES:
                self.reserve_pages(self._s.pool.pages_needed)
            elif (declines := declines + 1) == 1:
                values = inputs.unwrap(given)
            elif declines == 2:
                values = inputs.convert(self._layout, given, shape)
            else:
                raise RuntimeError(_CHANGED)
            result = self._add(self._state, self._intake, id(values), id(ids), len(ids), env)
        return result

    def reserve_pages(self, count: int) -> None:
        queue, size = self._s.pool, self._layout.page_size
        if count <= queue.pages.count:
            return
        count = pool.pages_to_add(queue.pages.count, count)
        if self._bulk is self._memory:
            check_fits(pool.GROWN_BUFFER, self.nbytes + count * size, pool.SMALLER_POOL)
        block = self._bulk.empty(count * size)
        fresh = [Span[int](block + i * size, size) for i in range(count)]
        pages = pool.widened(_items(queue.pages, Span), fresh, queue.end, queue.page_entries)
        queue.pages = table(self._memory, pages)  # one assignment, which Ctrl-C cannot split

    def end_episodes(self, env_ids: Any) -> None:
        envs = inputs.read_integers("env_ids", env_ids).reshape(-1)
        inputs.check_envs(envs, self._layout.envs, distinct=False)
        np.frombuffer(_items(self._s.heads, Head), Head)["open"][envs] = False

    def update(self, ids: Any, fields: Sequence[Any]) -> None:
        self._update(inputs.read_integers("ids", ids), (None, *fields))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._update(inputs.read_integers("ids", ids), (priorities,))

    def _update(self, ids: Array, given: Columns) -> None:
        """`given` holds the columns from the priority on."""
        run = compiled(update.update)
        values = (ids, None, None, *inputs.unwrap(given))
        if not run(self._state, self._intake, id(values), ids.size):
            inputs.check_issued(ids, self.held())
            values = inputs.convert(
                self._layout, (ids.reshape(-1), None, None, *given), ids.shape, partial=True
            )
            if not run(self._state, self._intake, id(values), ids.size):
                raise RuntimeError(_CHANGED)

    def clear(self) -> None:
        compiled(update.clear)(self._state)

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        shape = (rows,)
        arrays = self._handoff.take(shape, out)
        fill = self._fill if rows < self._shared_rows else self._fill_together
        if not fill(self._state, self._intake, id(arrays), gather.DRAW, n_step, gamma, beta, 0):
            raise inputs.nothing_to_draw(self.held())
        return self._handoff.deliver(arrays, shape, out)

    def get(self, ids: Any, n_step: int, gamma: float) -> Batch:
        ids = inputs.read_integers("ids", ids)
        arrays = self._handoff.take(ids.shape, None)
        arrays[IDS][...] = ids
        fill = self._fill if ids.size < self._shared_rows else self._fill_together
        if not fill(self._state, self._intake, id(arrays), gather.GIVEN, n_step, gamma, 0.0, 0):
            inputs.check_held(arrays[IDS], self.held())
        return self._handoff.deliver(arrays, ids.shape, None)

    def _fill_together(
        self, state: int, intake: int, arrays: int, task: int, n_step: int, gamma: float, beta: float, _: int
    ) -> bool:
        """`gather.fill`, with a job that other threads may join."""
        job = (ctypes.c_int64 * gather.JOB_WORDS)()

        def assist() -> None:  # keeps the job and the store alive, however late it runs
            self._fill(state, intake, 0, gather.HELP, n_step, gamma, beta, ctypes.addressof(job))

        helpers.offer(assist, self._helpers)
        return self._fill(state, intake, arrays, task, n_step, gamma, beta, ctypes.addressof(job))

    def held(self) -> range:
        return range(self._s.oldest, self._s.count)

    def ids(self) -> Array:
        return np.arange(self._s.oldest, self._s.count, dtype=np.int64)

    def priorities(self, ids: Any) -> Array:
        ids = inputs.read_integers("ids", ids)
        inputs.check_held(ids, self.held())
        priorities = np.frombuffer(_items(self._s.tree.priorities, ctypes.c_double), np.float64)
        return np.asarray(priorities[ids % self._layout.capacity])

    def random_words(self) -> tuple[int, int]:
        self._s.draws += 1
        return self._s.key % 2**64, self._s.draws

    def counters(self, wait: bool = True) -> Counters:
        s = self._s
        return counters_of(
            s, ctypes.c_double.from_address(s.tree.sums.address).value if s.prioritized else 0.0
        )

    def check(self) -> None:
        """Every call was checked at once."""

    def state(self) -> State:
        return State.from_buffer_copy(self._s)

    def read(self, address: int, target: Array) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def write(self, address: int, source: Array) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def restore(self, s: State) -> None:
        ctypes.memmove(self._state, bytes(s), ctypes.sizeof(State))


def _handoff(layout: Layout, names: dict[str, Any], output: str, device: Any) -> InPlace | Upload:
    if output == "cupy":
        return ToCupy(layout, names, device)
    if device is None or is_host(device):
        return InPlace(layout, names, output)
    if output == "numpy":
        raise ValueError(
            f"NumPy arrays cannot arrive on device={device!r}. Pass output='torch', or no device."
        )
    return ToTorch(layout, names, device)


def _items(span: Span[Any], item: Any) -> Any:
    """A span as a ctypes array over the same memory."""
    return (item * span.count).from_address(span.address)
