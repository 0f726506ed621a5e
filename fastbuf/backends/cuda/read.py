"""One read on the GPU. Its steps only list launches, and `finish` queues them all at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from fastbuf._read.protocol import Judge, Request
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import ColumnSpec
from fastbuf._storage.protocol import Pick
from fastbuf._storage.schema import ONLY_FIELDS
from fastbuf._storage.structs import offset_of
from fastbuf.arrays import Array, Shape, check_shape
from fastbuf.backends.cuda.arguments import Shared
from fastbuf.backends.cuda.columns import Geometry
from fastbuf.backends.cuda.delivery import FromDevice
from fastbuf.backends.cuda.intake import OnDevice
from fastbuf.backends.cuda.launches import Step
from fastbuf.backends.cuda.tiling import lane_bits
from fastbuf.batch import Batch

if TYPE_CHECKING:
    from fastbuf.backends.cuda.reader import CudaReader


class CudaPlan(NamedTuple):
    """See `ReadPlan`."""

    batch: BatchLayout
    handoff: FromDevice


class CudaRead:
    """See `fastbuf._read.protocol.Read`. Plain uniform draws are left to the gather."""

    def __init__(self, reader: CudaReader, plan: CudaPlan, request: Request, out: Batch | None) -> None:
        self._reader, self._session = reader, reader.session
        self._plan, self._request, self._out = plan, request, out
        self._group = request.shape[-1] if request.shape else 0
        self._steps: list[Step] = []
        self._keep: list[object] = []  # what the launches use, until they are queued
        self._gather_draws = False

    def _open(self, shape: Shape) -> tuple[Geometry, list[Step]]:
        """Take the batch's memory. The steps point the geometry at it, and come before any launch."""
        geometry = self._plan.handoff.geometry(shape)
        self._block, address = self._plan.handoff.take(geometry, self._out)
        return geometry, [(setattr, geometry.memory, "address", address)]

    def _close(self) -> Any:
        return self._plan.handoff.deliver(self._block, self._geometry, self._out)

    def _begin(self, shape: Shape) -> None:
        self._geometry, self._setup = self._open(shape)
        self.draws, self._batch = self._geometry.memory.draws, self._geometry.argument
        if self.draws:
            self._starts, self._tracks = self._reader.ready(self._plan.batch.window, self._request)
            self._session.scratch.retain(self._geometry.columns.memory)

    def _run_so_far(self, more: list[Step]) -> None:
        steps, self._steps = self._steps, []
        self._session.run(self._setup + steps + more)

    def accept(self) -> None:
        session, window, weights = self._session, self._plan.batch.window, self._request.weights
        given, shape = session.with_ids(self._request.ids, self._check_ids)
        self._begin(shape)
        if not self.draws:
            return
        block, address = (None, 0) if weights is None else session.intake.upload(weights)
        self._keep += given, block
        self._steps += session.spread("choose_given", self.draws, self._batch, given.argument, address)
        if window and window.rule and not given.unchecked:  # ids from the host are refused at once
            session.mirror.faults.window = window
            self._run_so_far([])
            try:
                session.check()
            except Exception:  # no gather will follow, which would clear this
                session.memory.write(session.shared + offset_of(Shared, "refused"), bytes(8))
                raise

    def _check_ids(self, ids: Array) -> None:
        batch = self._plan.batch
        inputs.check_held(ids[ids != -1] if batch.may_pad and not batch.window else ids, self._session.held())

    def pick(self, how: Pick) -> None:
        shape, window = self._request.shape, self._plan.batch.window
        assert shape
        self._begin(shape)
        self._steps += self._reader.picking(
            self._batch, window, shape, how, self._starts, self._tracks, self._keep
        )

    def draw(self) -> None:
        batch, request = self._plan.batch, self._request
        assert request.shape
        self._begin(request.shape)
        self._gather_draws = not (batch.window or batch.has_goals or self._session.layout.priority)
        if not self._gather_draws:
            self._steps.append((setattr, self._reader.beta, "value", request.beta))
            self._steps += self._reader.drawing(self._geometry, self._group, request.beta, self._starts)

    def add_goals(self, current: float, future: float, discount: float) -> None:
        args = (self._batch, self._tracks, self._group, current, future, discount)
        self._steps += self._session.spread("put_goals", self.draws, *args)

    def judge_goals(self, achieved: int, ratio: float, final: bool, judge: Judge) -> None:
        session, n_step = self._session, self._request.n_step
        field, steps = session.layout.outputs[session.layout.obs[achieved].column], self.draws * n_step
        bits, (block, self._goals) = lane_bits(field.nbytes), session.scratch.block(8 * self.draws)

        def choose_and_judge() -> tuple[object, object]:
            pairs = [session.device.cupy.empty((steps, *field.shape), field.dtype) for _ in range(2)]
            args = (self._batch, self._tracks, self._group, self._goals, *[side.data.ptr for side in pairs])
            options = (achieved, n_step, ratio, int(final), bits)
            self._run_so_far(session.spread("choose_goals", self.draws << bits, *args, *options))
            return judge(*pairs)

        rewards, endings = session.device.as_cupys_stream(choose_and_judge)
        session.device.begin()  # the caller's functions may have read the buffer, on any stream
        rewards = self._verdict(inputs.NEW_REWARDS, rewards, steps)
        endings = self._verdict(inputs.NEW_ENDINGS, endings, steps)
        self._verdicts = session.intake.read((*ONLY_FIELDS, rewards, endings), (steps,), partial=True)
        self._keep += block, rewards, endings

    def _verdict(self, column: ColumnSpec, value: object, steps: int) -> object:
        """What one of the caller's functions returned, checked under that function's name."""
        value = self._session.intake.locate(value)
        if isinstance(value, OnDevice):
            check_shape(column.name, value.shape, (steps,))
            return value
        return None if value is None else inputs.convert_one(column, value, (steps,))

    def place(self) -> None:
        if window := self._plan.batch.window:
            self._session.mirror.faults.window = window
            self._steps += self._session.spread("place_windows", self.draws, self._batch, self._tracks)

    def gather(self) -> None:
        n_step, gamma = self._request.n_step, self._request.gamma
        self._steps += self._reader.gathering(self._geometry, self._group, self._gather_draws, n_step, gamma)

    def relabel(self, achieved: int, desired: int) -> None:
        session, call, n_step = self._session, self._verdicts, self._request.n_step
        if call.unchecked:
            steps = self.draws * n_step
            self._steps += session.spread("check_verdicts", steps, self._goals, call.argument, steps, n_step)
        args = (self._batch, self._goals, call.argument, achieved, desired, n_step, self._request.gamma)
        self._steps += session.by_rows("relabel", self.draws, *args)

    def finish(self) -> Any:
        if self.draws:
            calls, draws = (self.draws // self._group, self.draws) if self._group else (0, 0)
            self._reader.run_counted(self._setup + self._steps, calls, draws, self._plan.batch.numbers)
        return self._close()
