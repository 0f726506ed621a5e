"""The CuPy backend's `Reader`: every way of getting a batch out."""

import ctypes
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
from fastbuf.backends.cuda.delivery import Download, Form, FromDevice, ToCupy, ToTorch
from fastbuf.backends.cuda.intake import OnDevice
from fastbuf.backends.cuda.launches import Recent, Step
from fastbuf.backends.cuda.session import Session, lane_bits, queues, waits
from fastbuf.batch import Batch

# With several envs, a thread follows all new rows of one. This many at a time outlast no watchdog.
_PIECE_ROWS = 1 << 16
_TRANSITIONS = Window(0, INSIDE, whole=False)
_WARM_UP = "Make the same call once before the capture."


class Reader:
    """See `fastbuf._storage.protocol.Reader`."""

    def __init__(self, session: Session, batch: BatchLayout, output: str, to_host: bool) -> None:
        self.session, self._output = session, output
        device, priority = session.device, session.layout.priority
        self._handoff_class = Download if to_host else ToTorch if device.torch else ToCupy
        self._handoff: FromDevice = self._handoff_class(batch, output, session)
        self.device = self._handoff.device
        self.indexes = Indexes(
            session.layout, session.shared, lambda: DeviceMemory(device), session.memory.write
        )
        self._samples: Recent[tuple[Form, list[Step]]] = Recent()
        self._beta = ctypes.c_double()
        self._beta_increment = priority.beta_increment if priority else 0.0

    @waits("The first batch of its kind", _WARM_UP)
    def handoff(self, batch: BatchLayout) -> FromDevice:
        return self._handoff_class(batch, self._output, self.session)

    def _draw(
        self, form: Form, n_step: int, gamma: float, beta: float, window: Window, index: int = 0
    ) -> list[Step]:
        """The launches read beta from `self._beta`, since a caller may pass a new one each time."""
        session, (rows,) = self.session, form.shape
        phases = len(DrawPhase) if beta and session.layout.priority else DrawPhase.CHOOSE + 1
        choice = (index, window.length, window.kind, n_step, gamma, session.kernels.argument(self._beta))
        return session.phased("draw", rows, phases, form.argument, rows, *choice)

    def _gather(self, form: Form, rows: int, draws: int, numbers: int) -> list[Step]:
        """Copy `rows` rows, and count `draws` that used this many random `numbers`."""
        return self.session.by_rows("gather", rows, form.argument, rows, draws, numbers)

    def _refuse_if_empty(self) -> None:
        held = self.session.mirror.held
        if held is not None and not held and not self.session.device.capturing:
            raise inputs.nothing_to_draw(held)

    def _run_counted(self, steps: list[Step]) -> None:
        """Run steps whose gather counts a draw, and raise the host's beta as that does the device's."""
        mirror = self.session.mirror
        before, mirror.beta = mirror.beta, None
        self.session.run(steps)
        if before is not None:
            beta = before + self._beta_increment
            mirror.beta = beta if beta < 1.0 else 1.0

    @queues
    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        handoff, key = self._handoff, (rows, n_step, gamma, not beta, self.session.device.stream.ptr)
        if (known := self._samples.get(key)) is None:
            form = handoff.form((rows,))
            steps = self._draw(form, n_step, gamma, beta, _TRANSITIONS) + self._gather(form, rows, rows, rows)
            known = self._samples.keep(key, (form, steps))
        form, steps = known
        block, aim = handoff.take(form, out)
        self._refuse_if_empty()
        self._run_counted([aim, (setattr, self._beta, "value", beta), *steps])
        return handoff.deliver(block, form, out)

    @queues
    def get(self, ids: Any, n_step: int, gamma: float) -> Batch:
        session = self.session
        call, shape = session.with_ids(ids, inputs.check_held)
        form = self._handoff.form(shape)
        block, aim = self._handoff.take(form, None)
        if rows := math.prod(shape):
            choose = session.spread("choose_given", rows, form.argument, rows, call.argument, n_step, gamma)
            session.run([aim, *choose, *self._gather(form, rows, 0, 0)])
        return self._handoff.deliver(block, form, None)

    def _index(self, kind: int, length: int = 0) -> int:
        """The address of an index that will be up to date when the launches so far have run."""
        session, capturing = self.session, self.session.device.capturing
        if not self.indexes.has(kind, length):
            session.device.refuse_capture("The first batch of its kind", _WARM_UP)
        kept, capacity = self.indexes.get(kind, length), session.layout.capacity
        kept.pinned |= capturing
        # A graph cannot know how many rows are new at each replay, and after its adds neither can the host.
        unknown = capturing or (session.mirror.replays_add and kept.changes is not None)
        if unknown:
            behind = capacity
        else:
            behind = len(session.held()) if kept.changes is None else session.changes - kept.changes
        if behind := min(behind, capacity):
            most = min(behind, _PIECE_ROWS)
            _enabled, address = session.scratch.block(8 * most)
            phases = len(IndexPhase) + (0 if kind == JUMPS else session.levels)
            args = ("catch_up", most, phases, kept.address, address, most, int(unknown))
            session.run(
                session.in_one_block(*args) if unknown else session.phased(*args) * -(-behind // most)
            )
        if not capturing:
            kept.changes = session.changes
        return kept.address

    @queues
    def sample_sequences(self, handoff: Any, rows: int, window: Window, gamma: float, beta: float) -> Batch:
        form = handoff.form((rows,))
        block, aim = handoff.take(form, None)
        index = self._index(window.kind, window.length) if window.whole else 0
        self._refuse_if_empty()
        self.session.scratch.retain(handoff.tables)
        self.session.mirror.faults.window = window
        draw = [aim, (setattr, self._beta, "value", beta), *self._draw(form, 1, gamma, beta, window, index)]
        self._run_counted(draw + self._gather(form, rows * window.length, rows, rows))
        batch: Batch = handoff.deliver(block, form, None)
        return batch

    @queues
    def sample_relabeled(
        self, handoff: Any, rows: int, how: Relabeling, n_step: int, gamma: float, beta: float
    ) -> Batch:
        session, steps = self.session, rows * n_step
        session.device.refuse_capture("Hindsight")
        field = session.layout.outputs[session.layout.obs[how.achieved].column]
        bits, form = lane_bits(field.nbytes), handoff.form((rows,))
        block, aim = handoff.take(form, None)
        self._refuse_if_empty()
        _goals, goals = session.scratch.block(8 * rows)

        def choose_and_judge() -> tuple[Any, Any]:
            achieved, desired = (
                session.device.cupy.empty((steps, *field.shape), field.dtype) for _ in range(2)
            )
            args = (form.argument, rows, self._index(JUMPS), goals, achieved.data.ptr, desired.data.ptr)
            options = (how.achieved, n_step, how.ratio, int(how.final), bits)
            draw = self._draw(form, n_step, gamma, beta, _TRANSITIONS)
            choose = session.spread("choose_goals", rows << bits, *args, *options)
            session.run([aim, (setattr, self._beta, "value", beta), *draw, *choose])
            return how.judge(achieved, desired)

        rewards, endings = session.device.as_cupys_stream(choose_and_judge)
        session.device.begin()  # the caller's functions may have read the buffer, on any stream
        verdicts = (
            self._verdict(inputs.NEW_REWARDS, rewards, steps),
            self._verdict(inputs.NEW_ENDINGS, endings, steps),
        )
        call = session.intake.read((None, None, None, None, *verdicts), (steps,), partial=True)
        goal_args = (form.argument, rows, goals, how.achieved, how.desired, bits)
        self._run_counted(
            [
                aim,
                *session.spread("reward_again", rows, form.argument, rows, call.argument, n_step, gamma),
                *self._gather(form, rows, rows, 3 * rows),
                *session.spread("put_goals", rows << bits, *goal_args),
            ]
        )
        batch: Batch = handoff.deliver(block, form, None)
        return batch

    def _verdict(self, column: Column, value: Any, steps: int) -> Any:
        """What one of the caller's functions returned, checked under that function's name."""
        value = self.session.intake.locate(value)
        if isinstance(value, OnDevice):
            check_shape(column.name, value.shape, (steps,))
            return value
        return None if value is None else inputs.convert_one(column, value, (steps,))
