"""The Numba backend's `Reader`: every way of getting a batch out."""

import ctypes
from typing import Any

import numpy as np

from fastbuf._delivery.batches import BatchLayout
from fastbuf._delivery.handoff import is_host
from fastbuf._storage import inputs
from fastbuf._storage.indexes import Indexes
from fastbuf._storage.layout import IDS, JUMPS, Layout
from fastbuf._storage.protocol import Columns, Relabeling, Window
from fastbuf._storage.structs import State
from fastbuf._util.host_memory import check_fits
from fastbuf.backends.cpu import gather, helpers, hindsight, indexes, sequences
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.delivery import InPlace
from fastbuf.backends.cpu.leases import KeptMemory
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.upload import ToCupy, ToTorch, Upload
from fastbuf.batch import Batch

_Job = ctypes.c_int64 * gather.JOB_WORDS


class Reader:
    """See `fastbuf._storage.protocol.Reader`. `owners` are what keeps the store's memory alive."""

    def __init__(
        self, layout: Layout, s: State, intake: int, owners: Any, batch: BatchLayout, output: str, device: Any
    ) -> None:
        self._layout, self._s, self._owners = layout, s, owners
        self._state, self._intake = ctypes.addressof(s), intake
        self._output, self._device = output, device
        self.kept = KeptMemory()
        self._handoff = self.handoff(batch)
        self.device = self._handoff.device
        self.indexes = Indexes(layout, self._state, HostMemory, _write)
        self._helpers = helpers.helper_count()
        self._shared_rows = max(2, LONG_CALL_BYTES // batch.draw_size) if self._helpers else 2**63
        self._fill = compiled(gather.fill)

    def handoff(self, batch: BatchLayout) -> InPlace | Upload:
        if self._output == "cupy":
            return ToCupy(batch, self.kept, self._device)
        if self._device is None or is_host(self._device):
            return InPlace(batch, self.kept, self._output)
        if self._output == "jax":
            return InPlace(batch, self.kept, "jax", self._device)
        if self._output == "numpy":
            raise ValueError(
                f"NumPy arrays cannot arrive on device={self._device!r}. Pass output='torch', or no device."
            )
        return ToTorch(batch, self.kept, self._device)

    def _held(self) -> range:
        return range(self._s.oldest, self._s.count)

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        shape = (rows,)
        room = self._handoff.take(shape, out)
        fill = self._fill if rows < self._shared_rows else self._fill_together
        if not fill(self._state, self._intake, id(room[0]), gather.DRAW, n_step, gamma, beta, 0):
            raise inputs.nothing_to_draw(self._held())
        return self._handoff.deliver(room, shape, out)

    def get(self, ids: Any, n_step: int, gamma: float) -> Batch:
        ids = inputs.read_integers("ids", ids)
        room = self._handoff.take(ids.shape, None)
        arrays = room[0]
        arrays[IDS][...] = ids
        self._fill_chosen(arrays, gather.GIVEN, n_step, gamma)
        return self._handoff.deliver(room, ids.shape, None)

    def _fill_chosen(self, arrays: Columns, task: int, n_step: int, gamma: float) -> None:
        fill = self._fill if arrays[IDS].size < self._shared_rows else self._fill_together
        if not fill(self._state, self._intake, id(arrays), task, n_step, gamma, 0.0, 0):
            inputs.check_held(arrays[IDS], self._held())

    def _fill_together(
        self, state: int, intake: int, arrays: int, task: int, n_step: int, gamma: float, beta: float, _: int
    ) -> bool:
        """`gather.fill`, with a job that other threads may join."""
        job = _Job()

        def assist() -> None:  # keeps the job and the memory alive, however late it runs
            self._fill(state, intake, 0, gather.HELP, n_step, gamma, beta, ctypes.addressof(job))

        helpers.offer(assist, self._helpers)
        return self._fill(state, intake, arrays, task, n_step, gamma, beta, ctypes.addressof(job))

    def _index(self, kind: int, length: int = 0) -> int:
        """The address of an index that is up to date."""
        address = self.indexes.get(kind, length).address
        compiled(indexes.catch_up)(self._state, self._intake, address)
        return address

    def sample_sequences(self, handoff: Any, rows: int, window: Window, gamma: float, beta: float) -> Batch:
        room = handoff.take((rows,), None)
        arrays = room[0]
        index = self._index(window.kind, window.length) if window.whole else 0
        if not compiled(sequences.choose_sequences)(
            self._state, self._intake, id(arrays), index, window.kind, beta
        ):
            raise inputs.no_window(self._held(), window) if index else inputs.nothing_to_draw(self._held())
        self._fill_chosen(arrays, gather.CHOSEN, 1, gamma)
        if not window.whole:
            compiled(sequences.blank_padding)(self._intake, id(arrays))
        batch: Batch = handoff.deliver(room, (rows,), None)
        return batch

    def sample_relabeled(
        self, handoff: Any, rows: int, how: Relabeling, n_step: int, gamma: float, beta: float
    ) -> Batch:
        room = handoff.take((rows,), None)
        arrays, steps = room[0], rows * n_step
        field = self._layout.outputs[self._layout.obs[how.achieved].column]
        check_fits(f"Relabeling {steps:,} steps", 2 * steps * field.nbytes, "Lower n_step or batch_size.")
        goals = np.empty(rows, np.int64)
        achieved, desired = (np.empty((steps, *field.shape), field.dtype) for _ in range(2))
        work: Columns = (goals, achieved.view(np.uint8), desired.view(np.uint8))
        where = (self._state, self._intake, id(arrays))
        choose = compiled(hindsight.choose_goals)
        if not choose(*where, id(work), self._index(JUMPS), how.achieved, how.ratio, how.final, beta):
            raise inputs.nothing_to_draw(self._held())

        rewards, endings = how.judge(achieved, desired)
        rewards = inputs.convert_one(inputs.NEW_REWARDS, rewards, (steps,))
        endings = (
            np.empty(0, bool)
            if endings is None
            else inputs.convert_one(inputs.NEW_ENDINGS, endings, (steps,))
        )
        work = (goals, None, None, rewards, endings)
        self._fill_chosen(arrays, gather.CHOSEN, n_step, gamma)
        compiled(hindsight.relabel)(*where, id(work), how.achieved, how.desired, gamma)
        batch: Batch = handoff.deliver(room, (rows,), None)
        return batch


def _write(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))
