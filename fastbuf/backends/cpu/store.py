"""The Numba backend's `Store`: it owns the memory, and makes one compiled call for each operation.

A kernel first gets the inputs as the caller passed them. If it cannot read them all, or finds a bad value,
it declines and changes nothing. Only then does Python convert them, or find the words for what is wrong.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape, is_tensor
from fastbuf.backends import inputs, pool
from fastbuf.backends.cpu import gather, helpers, ring, update
from fastbuf.backends.cpu.handoff import InPlace
from fastbuf.backends.cpu.intake import new_intake
from fastbuf.backends.cpu.jit import compiled
from fastbuf.backends.cpu.mapped import MappedMemory
from fastbuf.backends.cpu.memory import HostMemory, check_fits
from fastbuf.backends.cpu.ring import DECLINED, LONG_CALL_BYTES, NEEDS_PAGES
from fastbuf.backends.cpu.tensors import tensor_describer
from fastbuf.backends.cpu.upload import ToCupy, ToTorch, Upload
from fastbuf.backends.handoff import is_host
from fastbuf.backends.layout import IDS, Layout
from fastbuf.backends.protocol import Columns, Counters
from fastbuf.backends.state import counters_of, new_state, table
from fastbuf.backends.structs import Head, Span, State
from fastbuf.batch import Batch

_Job = ctypes.c_int64 * gather.JOB_WORDS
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
        self._one_id_address = id(self._one_id)
        self._helpers = helpers.helper_count()
        self._shared_rows = max(2, LONG_CALL_BYTES // layout.output_size) if self._helpers else 2**63
        self._describe: Callable[[Columns], bool] | None = None
        self._add = compiled(ring.add)
        self._fill = compiled(gather.fill)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes + self._s.pool.pages.count * self._layout.page_size

    def add_one(self, values: Columns) -> int:
        id_ = self._add(self._state, self._intake, id(values), self._one_id_address, 1, 0, False)
        return id_ if id_ >= -1 else self._add_again(id_, values, self._one_id, (), 0)

    def add(self, values: Columns, rows: int, env: int) -> Array:
        ids = np.empty(rows, np.int64)
        result = self._add(self._state, self._intake, id(values), id(ids), rows, env, False)
        if result < -1:
            self._add_again(result, values, ids, (rows,), env)
        return ids

    def _add_again(self, result: int, given: Columns, ids: Array, shape: Shape, env: int) -> int:
        """Remove whatever kept the kernel from adding, by the quickest remedy that works."""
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
            result = self._add(self._state, self._intake, id(values), id(ids), len(ids), env, described)
        return result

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
        self._update((ids, None, None, None, *fields))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._update((ids, None, None, priorities))

    def _update(self, given: Columns) -> None:
        run = compiled(update.update)
        if run(self._state, self._intake, id(given), (self._describe or self._first_tensors)(given)):
            return
        ids = inputs.read_integers("ids", given[IDS])
        inputs.check_issued(ids, self.held())
        values = inputs.convert(self._layout, (ids.reshape(-1), *given[1:]), ids.shape, partial=True)
        if not run(self._state, self._intake, id(values), False):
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
        job = _Job()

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
