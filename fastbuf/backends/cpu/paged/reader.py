"""The `PagedReader` of a buffer with paged leaves."""

import ctypes
import math
from typing import Any

import numpy as np

from fastbuf._read.protocol import Judge
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Columns
from fastbuf._storage.structs import State
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cpu import helpers
from fastbuf.backends.cpu.jobs import JOB_WORDS
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.paged import expanding
from fastbuf.backends.cpu.paged.collating import joined
from fastbuf.backends.cpu.paged.pages import FramePages
from fastbuf.backends.cpu.plans import CpuPlan, Destination
from fastbuf.backends.cpu.reader import CpuReader
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.batch import Batch

_Job = ctypes.c_int64 * JOB_WORDS


class Expander:
    def __init__(self, pages: FramePages, owners: object) -> None:
        self.pages, self._owners, self._helpers = pages, owners, helpers.helper_count()
        self._expand = compiled(expanding.expand)
        self._scratch = [expanding.scratch_bytes(leaf) for leaf in pages.leaves]

    def expand(self, number: int, columns: Columns, draws: int, inner: int) -> None:
        """See `expanding.expand`."""
        job, _spare = _Job(), [joined(refs.view(np.uint8)) for refs in columns[::2]]

        def work(helps: bool = True) -> None:  # it keeps all that it needs, however late it runs
            scratch = np.empty(self._scratch[number], np.uint8)
            args = (columns, draws, inner, scratch, ctypes.addressof(job), helps)
            self._expand(self.pages.address, number, *args)

        if self._helpers and columns[1].nbytes * len(columns) >= 2 * LONG_CALL_BYTES:
            helpers.offer(work, self._helpers)
        work(False)


class Expanding:
    """Gives the kernels room for references, and expands them before the batch goes out."""

    def __init__(self, inner: Destination, batch: BatchLayout, expander: Expander) -> None:
        self._inner, self._expander = inner, expander
        self._time_major = bool(batch.window and batch.window.time_major)
        # For each leaf that is wanted: its number, and its columns, each with the bytes of a draw's
        # references.
        self._leaves = []
        for number, leaf in enumerate(expander.pages.leaves):
            columns = [] if leaf.place.varies else batch.columns_of(leaf.place)
            if sizes := [(c, batch.positions[c] * leaf.place.size) for c in columns]:
                self._leaves.append((number, sizes))

    def take(self, shape: Shape, out: Batch | None) -> Any:
        memory, draws = self._inner.take(shape, out), math.prod(shape)
        arrays, work = list(memory[0]), []
        for number, sizes in self._leaves if draws else ():
            pairs: list[Array] = []
            for column, size in sizes:
                pairs += np.empty(draws * size, np.uint8), arrays[column]
                arrays[column] = pairs[-2].view(pairs[-1].dtype)  # since kernels count in its items
            work.append((number, tuple(pairs), draws, shape[-1] if self._time_major and shape else 1))
        return tuple(arrays), memory, work

    def deliver(self, memory: Any, shape: Shape, out: Batch | None) -> Any:
        for task in memory[2]:
            self._expander.expand(*task)
        return self._inner.deliver(memory[1], shape, out)


class PagedReader(CpuReader):
    def __init__(
        self, pages: FramePages, layout: Layout, s: State, intake: int, owners: object, *more: Any
    ) -> None:
        self._expander = Expander(pages, owners)
        super().__init__(layout, s, intake, owners, *more)

    def prepare(self, batch: BatchLayout) -> CpuPlan:
        plan = super().prepare(batch)
        if any(self.layout.paged.values()):  # there are frames
            plan.destination, plan.in_place = Expanding(plan.destination, batch, self._expander), False
        plan.shared_draws = max(plan.shared_draws, LONG_CALL_BYTES // (self.s.row_size * batch.width))
        return plan

    def with_values(self, leaf: int, steps: int, judge: Judge) -> Judge:
        if (number := self._expander.pages.numbers.get(leaf)) is None:
            return judge
        field = self.layout.outputs[self.layout.obs[leaf].column]
        check_fits(f"Relabeling {steps:,} steps", 2 * steps * field.nbytes, "Lower n_step or batch_size.")

        def expand_and_judge(achieved: Array, desired: Array) -> tuple[object, object]:
            goals = [np.empty((steps, *field.shape), field.dtype) for _ in range(2)]
            self._expander.expand(number, (achieved, goals[0], desired, goals[1]), steps, 1)
            return judge(*goals)

        return expand_and_judge
