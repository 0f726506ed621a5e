"""The CuPy backend's `Reader`: every way of getting a batch out."""

import math
from typing import Any

from fastbuf._delivery.batches import BatchLayout
from fastbuf._storage import inputs
from fastbuf._storage.indexes import Indexes
from fastbuf._storage.layout import INSIDE, JUMPS, Column
from fastbuf._storage.protocol import Relabeling, Window
from fastbuf.arrays import check_shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import DrawPhase, IndexPhase
from fastbuf.backends.cuda.delivery import Block, Download, InPlace
from fastbuf.backends.cuda.device import Launch
from fastbuf.backends.cuda.intake import OnDevice
from fastbuf.backends.cuda.session import Session, lane_bits
from fastbuf.batch import Batch

# A thread follows all new rows of an env. This many at a time keep a launch short enough for any watchdog.
_PIECE_ROWS = 1 << 16
_TRANSITIONS = Window(0, INSIDE, whole=False)


class Reader:
    """See `fastbuf._storage.protocol.Reader`."""

    def __init__(self, session: Session, batch: BatchLayout, output: str, to_host: bool) -> None:
        self._session, self._output = session, output
        self._handoff_class = Download if to_host else InPlace
        self._handoff = self.handoff(batch)
        self.device = self._handoff.device
        device = session.device
        self.indexes = Indexes(
            session.layout, session.shared, lambda: DeviceMemory(device), session.memory.write
        )

    def handoff(self, batch: BatchLayout) -> InPlace | Download:
        with self._session.device:
            return self._handoff_class(batch, self._output, self._session)

    def _draw(
        self, block: Block, rows: int, n_step: int, gamma: float, beta: float, window: Window, index: int = 0
    ) -> list[Launch]:
        session = self._session
        if (held := session.mirror.held) is not None and not held:
            raise inputs.nothing_to_draw(held)
        phases = len(DrawPhase) if beta and session.layout.priority else DrawPhase.CHOOSE + 1
        choice = (index, window.length, window.kind, n_step, gamma, float(beta))
        return session.phased("draw", rows, phases, block.argument, rows, *choice)

    def _gather(self, block: Block, rows: int, draws: int, numbers: int) -> list[Launch]:
        """Copy `rows` rows, and count `draws` that used this many random `numbers`."""
        return self._session.by_rows("gather", rows, block.argument, rows, draws, numbers)

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        with self._session:
            block = self._handoff.take((rows,), out)
            draw = self._draw(block, rows, n_step, gamma, beta, _TRANSITIONS)
            self._session.run(draw + self._gather(block, rows, rows, rows))
            return self._handoff.deliver(block, (rows,), out)

    def get(self, ids: Any, n_step: int, gamma: float) -> Batch:
        session = self._session
        with session:
            call, shape = session.with_ids(ids, inputs.check_held)
            block = self._handoff.take(shape, None)
            if rows := math.prod(shape):
                choose = session.spread(
                    "choose_given", rows, block.argument, rows, call.argument, n_step, gamma
                )
                session.run(choose + self._gather(block, rows, 0, 0))
            return self._handoff.deliver(block, shape, None)

    def _index(self, kind: int, length: int = 0) -> int:
        """The address of an index that will be up to date when the launches so far have run."""
        session, kept = self._session, self.indexes.get(kind, length)
        behind = len(session.held()) if kept.changes is None else session.changes - kept.changes
        if behind := min(behind, session.layout.capacity):
            most = min(behind, _PIECE_ROWS)
            enabled = session.device.cupy.cuda.alloc(8 * most)
            phases = len(IndexPhase) + (0 if kind == JUMPS else session.levels)
            session.run(
                session.phased("catch_up", most, phases, kept.address, enabled.ptr, most) * -(-behind // most)
            )
        kept.changes = session.changes
        return kept.address

    def sample_sequences(self, handoff: Any, rows: int, window: Window, gamma: float, beta: float) -> Batch:
        with self._session:
            block = handoff.take((rows,), None)
            index = self._index(window.kind, window.length) if window.whole else 0
            self._session.mirror.window = window
            draw = self._draw(block, rows, 1, gamma, beta, window, index)
            self._session.run(draw + self._gather(block, rows * window.length, rows, rows))
            batch: Batch = handoff.deliver(block, (rows,), None)
            return batch

    def sample_relabeled(
        self, handoff: Any, rows: int, how: Relabeling, n_step: int, gamma: float, beta: float
    ) -> Batch:
        session, steps = self._session, rows * n_step
        field = session.layout.outputs[session.layout.obs[how.achieved].column]
        bits = lane_bits(field.nbytes)
        with session:
            block = handoff.take((rows,), None)
            draw = self._draw(block, rows, n_step, gamma, beta, _TRANSITIONS)
            goals = session.device.cupy.cuda.alloc(8 * rows)
            achieved, desired = (
                session.device.cupy.empty((steps, *field.shape), field.dtype) for _ in range(2)
            )
            args = (block.argument, rows, self._index(JUMPS), goals.ptr, achieved.data.ptr, desired.data.ptr)
            options = (how.achieved, n_step, how.ratio, int(how.final), bits)
            session.run(draw + session.spread("choose_goals", rows << bits, *args, *options))

            # The caller's functions run with this call's device and stream as CuPy's current ones.
            rewards, endings = how.judge(achieved, desired)
            verdicts = (
                self._verdict(inputs.NEW_REWARDS, rewards, steps),
                self._verdict(inputs.NEW_ENDINGS, endings, steps),
            )
            call = session.intake.read((None, None, None, None, *verdicts), (steps,), partial=True)
            session.run(
                session.spread("reward_again", rows, block.argument, rows, call.argument, n_step, gamma)
                + self._gather(block, rows, rows, 3 * rows)
                + session.spread(
                    "put_goals",
                    rows << bits,
                    block.argument,
                    rows,
                    goals.ptr,
                    how.achieved,
                    how.desired,
                    bits,
                )
            )
            batch: Batch = handoff.deliver(block, (rows,), None)
            return batch

    def _verdict(self, column: Column, value: Any, steps: int) -> Any:
        """What one of the caller's functions returned, checked under that function's name."""
        value = self._session.intake.locate(value)
        if isinstance(value, OnDevice):
            check_shape(column.name, value.shape, (steps,))
            return value
        return None if value is None else inputs.convert_one(column, value, (steps,))
