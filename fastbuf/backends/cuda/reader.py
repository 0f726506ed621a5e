"""The CuPy backend's `CudaReader`: choose ids, then gather them."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.indexes import OF_TRACKS, Indexes, Key, ids_where
from fastbuf._storage.layout import ColumnSpec
from fastbuf._storage.protocol import Choice, GoalRule, Pick, Relabeling, Share
from fastbuf._storage.schema import ONLY_FIELDS
from fastbuf._storage.structs import Index, Tree, offset_of
from fastbuf._util.options import MAX_CAPACITY
from fastbuf.arrays import Array, Shape, check_shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import (
    GRID_BLOCK,
    PHASED_BLOCK,
    BatchMemory,
    DrawPhase,
    IndexPhase,
    Inputs,
    Shared,
    ShufflePhase,
)
from fastbuf.backends.cuda.columns import BatchColumns, Form
from fastbuf.backends.cuda.delivery import DeviceToCupy, DeviceToTorch, Download, FromDevice, RawDeviceArrays
from fastbuf.backends.cuda.intake import Call, OnDevice
from fastbuf.backends.cuda.launches import BoundedCache, Step
from fastbuf.backends.cuda.session import Session, queues, waits
from fastbuf.backends.cuda.tiling import lane_bits
from fastbuf.batch import Batch

# A thread follows all new rows of an env. This many at a time keep a launch short enough for any watchdog.
_PIECE_ROWS = 1 << 16
_WARM_UP = "Make the same call once before the capture."
_BUILT_IN = "Pass Recent, Distinct or PerEnv as the sampler, or call it before or after the capture."
_INT64 = np.dtype(np.int64)
_NO_INPUTS = Inputs()


class CudaRead(NamedTuple):
    """All that is prepared for one kind of batch."""

    batch: BatchLayout
    handoff: FromDevice


class CudaReader:
    """See `fastbuf._storage.protocol.Reader`."""

    def __init__(self, session: Session, batch: BatchLayout, output: str, to_host: bool) -> None:
        self.session, self._output = session, output
        device, priority = session.device, session.layout.priority
        self._handoff_class = Download if to_host else DeviceToTorch if device.torch else DeviceToCupy
        self.plain = self.kind(batch)
        self.device = self.plain.handoff.device
        self.indexes = Indexes(
            session.layout, session.shared, lambda: DeviceMemory(device), session.memory.write
        )
        self._samples: BoundedCache[tuple[Form, list[Step]]] = BoundedCache()
        self._beta = ctypes.c_double()
        self._beta_increment = priority.beta_increment if priority else 0.0

    @waits("The first batch of its kind", _WARM_UP)
    def kind(self, batch: BatchLayout, raw: bool = False) -> CudaRead:
        session = self.session
        handoff = (
            RawDeviceArrays(batch, "cupy", session)
            if raw
            else self._handoff_class(batch, self._output, session)
        )
        return CudaRead(batch, handoff)

    @waits("The first batch of its kind", _WARM_UP)
    def part_columns(self, batch: BatchLayout, within: BatchLayout) -> BatchColumns:
        return BatchColumns(self.session, batch, within)

    def _draw(self, form: Form, group: int, beta: float, index: int = 0) -> list[Step]:
        """The launches read beta from `self._beta`, since a caller may pass a new one each time."""
        session, draws = self.session, form.memory.draws
        args = (form.argument, group, index, session.kernels.argument(self._beta))
        weighed = beta and session.layout.priority
        if weighed and group < draws:
            chosen = session.phased("draw", draws, DrawPhase.WEIGH, *args)
            return chosen + session.spread("weigh_groups", min(draws // group, 1024) * GRID_BLOCK, *args)
        return session.phased("draw", draws, len(DrawPhase) if weighed else DrawPhase.WEIGH, *args)

    def _gather(self, form: Form, group: int, draws: bool, n_step: int, gamma: float) -> list[Step]:
        """If it `draws`, it chooses its rows itself, uniformly."""
        tile, tiles, slice_bits, threads = form.tiling
        args = (form.argument, group, int(draws), n_step, gamma, tile, slice_bits)
        return self.session.launch("gather", tiles << slice_bits, threads, *args)

    def _known_held(self) -> range | None:
        return None if self.session.device.capturing else self.session.mirror.held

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
            uniform = self.session.layout.priority is None
            steps = [] if uniform else self._draw(form, rows, beta)
            known = self._samples.keep(key, (form, steps + self._gather(form, rows, uniform, n_step, gamma)))
        form, steps = known
        block, address = handoff.take(form, out)
        if (held := self._known_held()) is not None and not held:
            raise inputs.nothing_to_draw(held)
        setup = [(setattr, form.memory, "address", address), (setattr, self._beta, "value", beta)]
        self._run_counted(setup + steps, 1, rows, 1)
        return handoff.deliver(block, form, out)

    @queues
    def read(
        self,
        kind: CudaRead,
        choice: Choice,
        n_step: int,
        gamma: float,
        out: Batch | None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        shape, given = choice.shape, None
        if shape is None or choice.ids is not None:
            given, shape = self.session.with_ids(choice.ids, functools.partial(self._check_ids, kind.batch))
        form = kind.handoff.form(shape)
        block, address = kind.handoff.take(form, out)
        if form.memory.draws:
            self._refuse_now(kind.batch.window, choice, bool(goal_rule))
            self._fill(
                form, [(setattr, form.memory, "address", address)], choice, n_step, gamma, given, goal_rule
            )
        return kind.handoff.deliver(block, form, out)

    @queues
    def check_room(self, kind: CudaRead, shape: Shape) -> None:
        # Only the allocator knows. Its pool keeps the block for the read.
        if not self.session.device.capturing:
            self.session.scratch.block(kind.handoff.form(shape).nbytes)

    @queues
    def check_part(self, batch: BatchLayout, share: Share) -> None:
        if (held := self._known_held()) is not None and not held:
            raise inputs.empty_part(share.source)
        self._refuse_now(batch.window, share.choice)

    @queues
    def fill_part(self, form: Form, setup: list[Step], share: Share) -> None:
        self._fill(form, setup, share.choice, share.n_step, share.gamma)

    def _keys(self, window: Window | None, choice: Choice, goals: bool) -> tuple[Key | None, Key | None]:
        """The indexes that a read needs: of starts, and of tracks."""
        pick, starts = choice.pick, None
        if window and window.whole and choice.shape and choice.ids is None:
            starts = window.kind, window.length, self.session.layout.priority is not None and not pick
        by_env = pick and (pick.per_env or pick.env_ids is not None)
        return starts, OF_TRACKS if goals or by_env or (window and window.before) else None

    def _refuse_now(self, window: Window | None, choice: Choice, goals: bool = False) -> None:
        """Raise what the host can know of a read, before anything is queued."""
        held, shape, pick = self._known_held(), choice.shape, choice.pick
        for key in self._keys(window, choice, goals):
            if key and not self.indexes.has(key):
                self.session.device.refuse_capture("The first batch of its kind", _WARM_UP)
                self.indexes.get(key)  # so that even a call that finds nothing prepares a capture
        if held is not None and shape and choice.ids is None:
            if not held:
                raise inputs.nothing_to_draw(held)
            if pick and pick.distinct and len(held) < shape[-1]:
                raise inputs.nothing_to_pick(held, window, shape, pick, None)

    def _fill(
        self,
        form: Form,
        setup: list[Step],
        choice: Choice,
        n_step: int,
        gamma: float,
        given: Call | None = None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> None:
        """Choose, place and gather. `setup` points the form at its block. `given` has the caller's ids."""
        session, batch, draws = self.session, form.columns.batch, form.memory.draws
        group, window = choice.shape[-1] if choice.shape else 0, batch.window
        starts, tracks = map(self._index, self._keys(window, choice, bool(goal_rule)))
        session.scratch.retain(form.columns.memory)
        keep: list[Any] = []
        if given:
            _weights, address = (None, 0) if choice.weights is None else session.intake.upload(choice.weights)
            steps = session.spread("choose_given", draws, form.argument, given.argument, address)
        elif choice.pick:
            steps = self._picking(form.argument, window, choice, starts, tracks, keep)
        elif window or goal_rule or session.layout.priority:
            steps = [
                (setattr, self._beta, "value", choice.beta),
                *self._draw(form, group, choice.beta, starts),
            ]
        else:
            steps = []
        draws_itself, relabel = not steps, list[Step]()
        if window:
            session.mirror.faults.window = window
            if given and window.whole and not given.unchecked:  # ids from the host are refused at once
                session.run(setup + steps)
                self._raise_now()
                steps = []
            steps += session.spread("place_windows", draws, form.argument, tracks)
        elif type(goal_rule) is GoalRule:
            steps += session.spread("put_goals", draws, form.argument, tracks, group, *goal_rule)
        elif type(goal_rule) is Relabeling:
            relabel, _kept = self._judged(goal_rule, form, setup + steps, tracks, n_step, gamma)
            steps = []
        steps = setup + steps + self._gather(form, group, draws_itself, n_step, gamma) + relabel
        self._run_counted(steps, group and draws // group, group and draws, batch.numbers)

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

    def _index(self, key: Key | None) -> int:
        """The address of an index that will be up to date when the launches so far have run. None gives 0."""
        if key is None:
            return 0
        session, capturing = self.session, self.session.device.capturing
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
            args = (phases, kept.address, address, most)
            if not unknown:
                steps = session.phased("catch_up", most, *args, 0) * -(-behind // most)
            else:
                steps = session.in_one_block("catch_up", most, *args, 1)
                # The usual piece, a step of each env, gets the whole GPU.
                if key == OF_TRACKS and session.layout.envs > PHASED_BLOCK:
                    steps = session.in_grids("catch_up", session.layout.envs, *args, 0) + steps
            session.run(steps)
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
        check = session.spread("check_verdicts", steps, goals, call.argument, steps, n_step)
        launches = (check if call.unchecked else []) + session.by_rows("relabel", draws, *args)
        return launches, (block, call, verdicts)

    def _verdict(self, column: ColumnSpec, value: Any, steps: int) -> Any:
        """What one of the caller's functions returned, checked under that function's name."""
        value = self.session.intake.locate(value)
        if isinstance(value, OnDevice):
            check_shape(column.name, value.shape, (steps,))
            return value
        return None if value is None else inputs.convert_one(column, value, (steps,))

    @queues
    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Any:
        session, choice, keep = self.session, Choice(shape, pick=how), list[Any]()
        session.device.refuse_capture("choices().draw, whose seed comes from the host,", _BUILT_IN)
        window = window and window._replace(before=0)
        self._refuse_now(window, choice)
        starts, tracks = map(self._index, self._keys(window, choice, False))
        ids = session.scratch.result(shape, _INT64)
        memory = BatchMemory(ids.data.ptr, draws=math.prod(shape))
        session.run(self._picking(session.kernels.argument(memory), window, choice, starts, tracks, keep))
        return ids

    def _picking(
        self, out: Any, window: Window | None, choice: Choice, starts: int, tracks: int, keep: list[Any]
    ) -> list[Step]:
        """The launches for `choice.pick`. What they use besides goes into `keep`."""
        session, shape, how = self.session, choice.shape, choice.pick
        assert shape
        assert how
        draws, args = math.prod(shape), (out, starts, how.seed)
        session.mirror.faults.pick = window, shape, how
        if how.distinct:
            block, table = session.scratch.block(8 * draws)
            keep.append(block)
            return session.phased("pick_ranks", draws, len(ShufflePhase), *args, table, shape[-1])
        envs, per_env = session.kernels.argument(_NO_INPUTS), how.per_env and shape[-1] // session.layout.envs
        if how.env_ids is not None:
            call, _ = session.with_ids(
                how.env_ids, lambda envs: inputs.check_envs(envs, session.layout.envs, False)
            )
            keep.append(call)
            envs = call.argument
        elif not per_env:
            if starts and not how.newest:
                return session.phased("pick_ranks", draws, 1, *args, 0, shape[-1])
            tracks = 0
        return session.spread("pick", draws, *args, tracks, envs, int(per_env), how.newest or MAX_CAPACITY)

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
