"""The Numba backend's `Store`: it owns the memory, and makes one compiled call for each operation."""

import ctypes
from typing import Any

import numpy as np

from fastbuf.arrays import Array
from fastbuf.backends import pool
from fastbuf.backends.cpu import gather, helpers, ring, update
from fastbuf.backends.cpu.intake import new_intake
from fastbuf.backends.cpu.jit import compiled
from fastbuf.backends.cpu.memory import HostMemory, check_fits
from fastbuf.backends.cpu.outputs import Outputs
from fastbuf.backends.cpu.ring import DECLINED, NEEDS_PAGES
from fastbuf.backends.layout import IDS, Layout
from fastbuf.backends.protocol import Columns, Counters
from fastbuf.backends.state import counters_of, new_state, table
from fastbuf.backends.structs import Head, Span

# Waking a thread takes about as long as copying a third of this.
_SHARED_COPY_BYTES = 1 << 20


class Store:
    """See `fastbuf.backends.protocol.Store`. Kernels get Python objects by address, as `id(...)`."""

    def __init__(self, layout: Layout, key: int) -> None:
        check_fits(
            f"A buffer of capacity {layout.capacity:,}",
            layout.nbytes,
            "Lower the capacity, store smaller dtypes (uint8 for pixels), or pass frame_stack for stacked frames.",
        )
        self._layout = layout
        self._memory = HostMemory()
        self._s = new_state(layout, key, self._memory)
        self._intake_struct = new_intake(layout, self._memory)
        self._state, self._intake = ctypes.addressof(self._s), ctypes.addressof(self._intake_struct)
        self._one_id = np.empty(1, np.int64)
        self._helpers = helpers.helper_count()
        self._shared_rows = max(2, _SHARED_COPY_BYTES // layout.output_size) if self._helpers else 2**63
        self.outputs = Outputs(layout).take
        self._add = compiled(ring.add)
        self._fill = compiled(gather.fill)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes + self._s.pool.pages.count * self._page_size

    @property
    def _page_size(self) -> int:
        return self._layout.page_entries * self._layout.obs_size

    def add_one(self, inputs: Columns) -> int | None:
        while (
            id_ := self._add(self._state, self._intake, id(inputs), id(self._one_id), 1, 0)
        ) == NEEDS_PAGES:
            self._grow_pool()
        return None if id_ == DECLINED else id_

    def add(self, inputs: Columns, rows: int, env: int) -> Array | None:
        ids = np.empty(rows, np.int64)
        while (result := self._add(self._state, self._intake, id(inputs), id(ids), rows, env)) == NEEDS_PAGES:
            self._grow_pool()
        return None if result == DECLINED else ids

    def _grow_pool(self) -> None:
        queue, size = self._s.pool, self._page_size
        count = pool.pages_to_add(queue.pages.count, queue.pages_needed)
        check_fits(
            "With the observations that it cannot share between steps, the buffer",
            self.nbytes + count * size,
            "Lower the capacity, or check that each obs is the previous next_obs and that stacks shift.",
        )
        block = self._memory.empty(count * size)
        fresh = [Span[int](block + i * size, size) for i in range(count)]
        pages = pool.widened(_items(queue.pages, Span), fresh, queue.end, queue.page_entries)
        queue.pages = table(self._memory, pages)  # one assignment, which Ctrl-C cannot split

    def end_episodes(self, envs: Array) -> None:
        np.frombuffer(_items(self._s.heads, Head), Head)["open"][envs] = False

    def update(self, inputs: Columns, rows: int) -> bool:
        return compiled(update.update)(self._state, self._intake, id(inputs), rows)

    def clear(self) -> None:
        compiled(update.clear)(self._state)

    def sample(self, outputs: Columns, rows: int, n_step: int, gamma: float, beta: float) -> bool:
        if rows >= self._shared_rows:
            return self._fill_together(outputs, gather.DRAW, n_step, gamma, beta)
        return self._fill(self._state, self._intake, id(outputs), gather.DRAW, n_step, gamma, beta, 0)

    def get(self, outputs: Columns, ids: Array, n_step: int, gamma: float) -> bool:
        outputs[IDS][...] = ids
        if ids.size >= self._shared_rows:
            return self._fill_together(outputs, gather.GIVEN, n_step, gamma, 0.0)
        return self._fill(self._state, self._intake, id(outputs), gather.GIVEN, n_step, gamma, 0.0, 0)

    def _fill_together(self, outputs: Columns, task: int, n_step: int, gamma: float, beta: float) -> bool:
        job = (ctypes.c_int64 * gather.JOB_WORDS)()

        def assist() -> (
            None
        ):  # holds the job and the store, but not the outputs, which could then not be reused
            self._fill(self._state, self._intake, 0, gather.HELP, n_step, gamma, beta, ctypes.addressof(job))

        helpers.offer(assist, self._helpers)
        return self._fill(
            self._state, self._intake, id(outputs), task, n_step, gamma, beta, ctypes.addressof(job)
        )

    def ids(self) -> Array:
        return np.arange(self._s.oldest, self._s.count, dtype=np.int64)

    def priorities(self, ids: Array) -> Array:
        priorities = np.frombuffer(_items(self._s.tree.priorities, ctypes.c_double), np.float64)
        return np.asarray(priorities[ids % self._layout.capacity])

    def random_words(self) -> tuple[int, int]:
        self._s.draws += 1
        return self._s.key % 2**64, self._s.draws

    def counters(self) -> Counters:
        s = self._s
        return counters_of(
            s, ctypes.c_double.from_address(s.tree.sums.address).value if s.prioritized else 0.0
        )


def _items(span: Span[Any], item: Any) -> Any:
    """A span as a ctypes array over the same memory."""
    return (item * span.count).from_address(span.address)
