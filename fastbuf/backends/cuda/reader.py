"""The CuPy backend's `Reader`: choose ids, then gather them."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.indexes import OF_TRACKS, Indexes, Key, ids_where
from fastbuf._storage.layout import Column
from fastbuf._storage.protocol import Choice, GoalRule, Pick, Relabeling
from fastbuf._storage.schema import ONLY_FIELDS
from fastbuf._storage.structs import Index, Tree, offset_of
from fastbuf._util.options import MAX_CAPACITY
from fastbuf.arrays import Array, Shape, check_shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import GRID_BLOCK, DrawPhase, IndexPhase, Inputs, Shared
from fastbuf.backends.cuda.delivery import Bare, Download, Form, FromDevice, ToCupy, ToTorch
from fastbuf.backends.cuda.intake import OnDevice
from fastbuf.backends.cuda.launches import Recent, Step
from fastbuf.backends.cuda.session import Session, lane_bits, queues, waits
from fastbuf.batch import Batch

# A thread follows all new rows of an env. This many at a time keep a launch short enough for any watchdog.
_PIECE_ROWS = 1 << 16
_WARM_UP = "Make the same call once before the capture."
_INT64 = np.dtype(np.int64)
_NO_INPUTS = Inputs()


class Kind(NamedTuple):
    """All that is prepared for one kind of batch."""

    batch: BatchLayout
    handoff: FromDevice
    lane_bits: int


class Reader:
    """See `fastbuf._storage.protocol.Reader`."""

    def __init__(self, session: Session, batch: BatchLayout, output: str, to_host: bool) -> None:
        self.session, self._output = session, output
        device, priority = session.device, session.layout.priority
        self._handoff_class = Download if to_host else ToTorch if device.torch else ToCupy
        self.plain = self.kind(batch)
        self.device = self.plain.handoff.device
        self.indexes = Indexes(
            session.layout, session.shared, lambda: DeviceMemory(device), session.memory.write
        )
        self._samples: Recent[tuple[Form, list[Step]]] = Recent()
        self._beta = ctypes.c_double()
        self._beta_increment = priority.beta_increment if priority else 0.0

    @waits("The first batch of its kind", _WARM_UP)
    def kind(self, batch: BatchLayout, bare: bool = False) -> Kind:
        session = self.session
        handoff = Bare(batch, "cupy", session) if bare else self._handoff_class(batch, self._output, session)
        copied = zip(batch.fields, batch.positions, strict=True)
        return Kind(batch, handoff, lane_bits(max(field.nbytes // count for field, count in copied if count)))

    def _draw(self, form: Form, beta: float, index: int = 0) -> list[Step]:
        """The launches read beta from `self._beta`, since a caller may pass a new one each time."""
        session, draws, group = self.session, form.memory.draws, form.shape[-1]
        args = (form.argument, group, index, session.kernels.argument(self._beta))
        weighed = beta and session.layout.priority
        if weighed and group < draws:
            chosen = session.phased("draw", draws, DrawPhase.WEIGH, *args)
            return chosen + session.spread("weigh_groups", min(draws // group, 1024) * GRID_BLOCK, *args)
        return session.phased("draw", draws, len(DrawPhase) if weighed else DrawPhase.WEIGH, *args)

    def _gather(self, kind: Kind, form: Form, group: int, n_step: int, gamma: float) -> list[Step]:
        threads = form.memory.draws * kind.batch.width << kind.lane_bits
        return self.session.spread("gather", threads, form.argument, group, n_step, gamma, kind.lane_bits)

    def _known_held(self) -> range | None:
        return None if self.session.device.capturing else self.session.mirror.held

    def _refuse_if_empty(self) -> None:
        if (held := self._known_held()) is not None and not held:
            raise inputs.nothing_to_draw(held)

    def _run_counted(self, steps: list[Step], calls: int, draws: int, numbers: int) -> None:
        """Run steps whose gather counts draws, and count on the host as that does on the device."""
        mirror = self.session.mirror
        before, mirror.counted = mirror.counted, None
        self.session.run(steps)
        if before is not None:
            beta = before[0]
            for _ in range(calls if self._beta_increment else 0):
                beta = min(beta + self._beta_increment, 1.0)
            mirror.counted = beta, before[1] + draws * numbers, before[2] + draws

    @queues
    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        handoff, key = self.plain.handoff, (rows, n_step, gamma, not beta, self.session.device.stream.ptr)
        if (known := self._samples.get(key)) is None:
            form = handoff.form((rows,))
            steps = self._draw(form, beta) + self._gather(self.plain, form, rows, n_step, gamma)
            known = self._samples.keep(key, (form, steps))
        form, steps = known
        block, aim = handoff.take(form, out)
        self._refuse_if_empty()
        self._run_counted([aim, (setattr, self._beta, "value", beta), *steps], 1, rows, 1)
        return handoff.deliver(block, form, out)

    @queues
    def read(
        self,
        kind: Kind,
        choice: Choice,
        n_step: int,
        gamma: float,
        out: Batch | None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        session, batch, (shape, beta, ids, weights) = self.session, kind.batch, choice
        group, window, call = shape[-1] if shape else 0, batch.window, None
        if shape is None or ids is not None:
            call, shape = session.with_ids(ids, functools.partial(self._check_ids, batch))
        form, draws = kind.handoff.form(shape), math.prod(shape)
        block, aim = kind.handoff.take(form, out)
        if not draws:
            return kind.handoff.deliver(block, form, out)
        tracks = self._index(OF_TRACKS) if goal_rule or (window and window.before) else 0
        if call:
            _kept, address = (None, 0) if weights is None else session.intake.upload(weights)
            steps = [aim, *session.spread("choose_given", draws, form.argument, call.argument, address)]
        else:
            starts = self._index(self._key_of(window)) if window and window.whole else 0
            steps = [aim, (setattr, self._beta, "value", beta), *self._draw(form, beta, starts)]
            self._refuse_if_empty()
        session.scratch.retain(kind.handoff.tables)
        relabel: list[Step] = []
        if window:
            session.mirror.faults.window = window
            if call and window.whole and not call.unchecked:  # ids from the host are refused at once
                session.run(steps)
                self._raise_now()
                steps = [aim]
            steps += session.spread("place_windows", draws, form.argument, tracks)
        elif type(goal_rule) is GoalRule:
            steps += session.by_rows("put_goals", draws, form.argument, tracks, group, *goal_rule)
        elif type(goal_rule) is Relabeling:
            relabel, _kept = self._judged(goal_rule, form, steps, tracks, n_step, gamma)
            steps = [aim]
        steps += self._gather(kind, form, group, n_step, gamma) + relabel
        self._run_counted(steps, group and draws // group, group and draws, batch.numbers)
        return kind.handoff.deliver(block, form, out)

    def _check_ids(self, batch: BatchLayout, ids: Array) -> None:
        inputs.check_held(ids[ids != -1] if batch.may_pad and not batch.window else ids, self.session.held())

    def _raise_now(self) -> None:
        """Wait, and raise the fault of a choice that no gather will follow."""
        try:
            self.session.check()
        except Exception:
            self.session.memory.write(self.session.shared + offset_of(Shared, "refused"), bytes(8))
            raise

    def _key_of(self, window: Window) -> Key:
        return window.kind, window.length, self.session.layout.priority is not None

    def _index(self, key: Key) -> int:
        """The address of an index that will be up to date when the launches so far have run."""
        session, capturing = self.session, self.session.device.capturing
        if not self.indexes.has(key):
            session.device.refuse_capture("The first batch of its kind", _WARM_UP)
        kept, capacity = self.indexes.get(key), session.layout.capacity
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
            phases = len(IndexPhase) + (0 if key == OF_TRACKS else session.levels)
            args = ("catch_up", most, phases, kept.address, address, most, int(unknown))
            session.run(
                session.in_one_block(*args) if unknown else session.phased(*args) * -(-behind // most)
            )
        if not capturing:
            kept.changes = session.changes
        return kept.address

    def _judged(
        self, how: Relabeling, form: Form, choose: list[Step], tracks: int, n_step: int, gamma: float
    ) -> tuple[list[Step], Any]:
        """Choose ids and goals, and ask the caller's functions. Returns what relabels, and its memory."""
        session, draws = self.session, form.memory.draws
        field, steps = session.layout.outputs[session.layout.obs[how.achieved].column], draws * n_step
        bits, (block, goals) = lane_bits(field.nbytes), session.scratch.block(8 * draws)

        def choose_and_judge() -> tuple[Any, Any]:
            achieved, desired = (
                session.device.cupy.empty((steps, *field.shape), field.dtype) for _ in range(2)
            )
            args = (form.argument, tracks, form.shape[-1], goals, achieved.data.ptr, desired.data.ptr)
            options = (how.achieved, n_step, how.ratio, int(how.final), bits)
            session.run(choose + session.spread("choose_goals", draws << bits, *args, *options))
            return how.judge(achieved, desired)

        rewards, endings = session.device.as_cupys_stream(choose_and_judge)
        session.device.begin()  # the caller's functions may have read the buffer, on any stream
        verdicts = (
            self._verdict(inputs.NEW_REWARDS, rewards, steps),
            self._verdict(inputs.NEW_ENDINGS, endings, steps),
        )
        call = session.intake.read((*ONLY_FIELDS, *verdicts), (steps,), partial=True)
        args = (form.argument, goals, call.argument, how.achieved, how.desired, n_step, gamma)
        return session.by_rows("relabel", draws, *args), (block, call, verdicts)

    def _verdict(self, column: Column, value: Any, steps: int) -> Any:
        """What one of the caller's functions returned, checked under that function's name."""
        value = self.session.intake.locate(value)
        if isinstance(value, OnDevice):
            check_shape(column.name, value.shape, (steps,))
            return value
        return None if value is None else inputs.convert_one(column, value, (steps,))

    @queues
    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Any:
        session, draws, held = self.session, math.prod(shape), self._known_held()
        session.device.refuse_capture("A sampler")
        if held is not None and len(held) < (shape[-1] if how.distinct else 1):
            raise inputs.nothing_to_pick(held, window, shape, how, None)
        envs, tracks = session.kernels.argument(_NO_INPUTS), 0
        if how.env_ids is not None:
            call, _ = session.with_ids(
                how.env_ids, lambda envs: inputs.check_envs(envs, session.layout.envs, False)
            )
            envs, tracks = call.argument, self._index(OF_TRACKS)
        starts = self._index((window.kind, window.length, False)) if window and window.whole else 0
        ids = session.scratch.result(shape, _INT64)
        session.mirror.faults.pick = window, shape, how
        args = (draws, ids.data.ptr, draws, starts)
        if how.distinct or (starts and not how.newest and not tracks):
            session.run(session.spread("pick_ranks", *args, shape[-1], int(how.distinct), how.seed))
        else:
            session.run(session.spread("pick", *args, tracks, envs, how.newest or MAX_CAPACITY, how.seed))
        return ids

    @waits("Counting starts")
    def start_tree(self, window: Window, weighted: bool) -> Tree:
        index: Index = self.session.memory.read(self._index((window.kind, window.length, weighted)), Index)
        return index.tree

    @waits("starts()")
    def starts(self, window: Window) -> Any:
        session = self.session
        valid = session.memory.read(self._index(self._key_of(window)), Index).valid
        flags = session.memory.read(valid.address, ctypes.c_bool * valid.count)
        return session.device.cupy.asarray(ids_where(np.frombuffer(flags, bool), session.held().start))
