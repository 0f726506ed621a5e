"""The Numba backend's `CpuReader`: choose ids, then gather them."""

import ctypes
import math
from typing import Any

import numpy as np

from fastbuf._delivery.handoff import is_host
from fastbuf._delivery.host import Destination, InPlace, RawHostArrays, Widening
from fastbuf._delivery.leases import KeptMemory
from fastbuf._delivery.upload import Upload, UploadToCupy, UploadToTorch
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.indexes import OF_TRACKS, Indexes, Key, ids_where
from fastbuf._storage.layout import (
    COPIED,
    ENV_ID,
    FIRST_GOAL,
    IDS,
    RETURN_TO_GO,
    REWARD,
    TIMESTEP,
    WEIGHT,
    Layout,
)
from fastbuf._storage.protocol import MANY_DRAWS, Choice, Columns, GoalRule, Pick, Relabeling
from fastbuf._storage.structs import Index, State, Tree
from fastbuf._util.host_memory import check_fits
from fastbuf._util.options import MAX_CAPACITY
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cpu import (
    finishing,
    gather,
    goals,
    helpers,
    hindsight,
    indexes,
    mixing,
    picking,
    placing,
    sampling,
    uneven,
)
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.jobs import JOB_WORDS
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.outputs import new_outputs
from fastbuf.backends.cpu.rewards import summing
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.batch import Batch

_Job = ctypes.c_int64 * JOB_WORDS
# Padding in steps of more bytes is not worth copying before it gets its zeros.
_LARGE_STEP_BYTES = 1024
# From this many steps on, copying a window in runs is quicker.
_LONG_WINDOW = 16


class CpuRead:
    """All that is prepared for one kind of batch.

    Attributes:
        outputs: The address of its `Outputs`.
        destination: What kernels gather for: the `handoff`, or a step on the way to it.
        shared_draws: From this many on, threads share the copying.
    """

    def __init__(self, batch: BatchLayout, handoff: InPlace | Upload, threads: bool) -> None:
        self.batch, self.handoff = batch, handoff
        self._memory = HostMemory()
        self._struct = new_outputs(batch, self._memory)
        self.outputs = ctypes.addressof(self._struct)
        self.shared_draws = max(2, LONG_CALL_BYTES // batch.draw_size) if threads else 2**63
        zeros = batch.may_pad and not self._struct.grid.edge
        by_entry = batch.uneven or (zeros and batch.draw_size > _LARGE_STEP_BYTES * batch.width)
        by_entry |= batch.width >= _LONG_WINDOW and not self._struct.grid.across
        self.fill = compiled(uneven.fill if by_entry else gather.fill)
        self.blanks = zeros and not by_entry
        wide = [
            c for c, field in enumerate(batch.fields) if field.bfloat16 and field.nbytes and not batch.narrow
        ]
        self.destination: Destination = Widening(handoff, wide) if wide else handoff
        filled = batch.positions[batch.extra :] if batch.extra else [0] * FIRST_GOAL
        self.derives, self.sums = bool(filled[ENV_ID] or filled[TIMESTEP]), bool(filled[RETURN_TO_GO])
        self.copied = batch.extra + COPIED if filled[COPIED] else IDS

    def fits_into(self, other: BatchLayout) -> bool:
        """Whether `Reader.fill_part` can gather these draws into such a batch."""
        alike = (self.batch.names, self.batch.fields) == (other.names, other.fields)
        return (
            alike
            and self.fill is compiled(gather.fill)
            and not (self.derives or self.sums)
            and self.destination is self.handoff
        )


class CpuReader:
    """See `fastbuf._storage.protocol.Reader`. `owners` are what keeps the store's memory alive."""

    def __init__(
        self, layout: Layout, s: State, intake: int, owners: Any, batch: BatchLayout, output: str, device: Any
    ) -> None:
        self._layout, self._s, self._owners = layout, s, owners
        self._state, self._intake = ctypes.addressof(s), intake
        self._output, self._device = output, device
        self._helpers = helpers.helper_count()
        self.kept = KeptMemory()
        self.plain = self.kind(batch)
        self.device = self.plain.handoff.device
        self.indexes = Indexes(layout, self._state, HostMemory, _write)

    def kind(self, batch: BatchLayout, raw: bool = False) -> CpuRead:
        kind = CpuRead(
            batch,
            RawHostArrays(batch, self.kept, "numpy") if raw else self._handoff(batch),
            self._helpers > 0,
        )
        if self._layout.vector_reward and batch.positions[REWARD]:
            kind.fill = summing(kind.fill)
        return kind

    def _handoff(self, batch: BatchLayout) -> InPlace | Upload:
        if self._output == "cupy":
            return UploadToCupy(batch, self.kept, self._device)
        if self._device is None or is_host(self._device):
            return InPlace(batch, self.kept, self._output)
        if self._output == "jax":
            return InPlace(batch, self.kept, "jax", self._device)
        if self._output == "numpy":
            raise ValueError(
                f"NumPy arrays cannot arrive on device={self._device!r}. Pass output='torch', or no device."
            )
        return UploadToTorch(batch, self.kept, self._device)

    def _held(self) -> range:
        return range(self._s.oldest, self._s.count)

    def _index(self, key: Key) -> int:
        """The address of an index that is up to date."""
        address = self.indexes.get(key).address
        compiled(indexes.catch_up)(self._state, self._intake, address)
        return address

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        shape, kind = (rows,), self.plain
        memory = kind.destination.take(shape, out)
        if rows < kind.shared_draws:
            drawn = kind.fill(
                self._state, self._intake, kind.outputs, memory[0], gather.DRAW, rows, n_step, gamma, beta, 0
            )
        else:
            drawn = self._fill(kind, memory[0], rows, gather.DRAW, rows, n_step, gamma, beta)
        if not drawn:
            raise inputs.nothing_to_draw(self._held())
        return kind.destination.deliver(memory, shape, out)

    def read(
        self,
        kind: CpuRead,
        choice: Choice,
        n_step: int,
        gamma: float,
        out: Batch | None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        shape, beta, ids, weights, pick = choice
        group, window = shape[-1] if shape else 0, kind.batch.window
        if pick and shape:
            ids = self.pick(window, shape, pick)
        if type(ids) is np.ndarray and not kind.batch.extra and weights is None and 0 < ids.size < 4096:
            ids = inputs.read_integers("ids", ids)  # the usual case, in one call
            memory = kind.destination.take(ids.shape, out)
            if compiled(placing.place_rows)(self._state, kind.outputs, memory[0], ids):
                self._fill(kind, memory[0], ids.size, gather.PLACED, group, n_step, gamma, beta)
                return kind.destination.deliver(memory, ids.shape, out)
        if shape is None or ids is not None:
            ids = self._accepted(kind, ids)
            shape = ids.shape
        memory = kind.destination.take(shape, out)
        arrays, draws = memory[0], math.prod(shape)
        if ids is None and not window and not goal_rule:
            if not self._fill(kind, arrays, draws, gather.DRAW, group, n_step, gamma, beta):
                raise inputs.nothing_to_draw(self._held())
        elif self._s.count == self._s.oldest and ids is not None:  # so there is nothing but padding
            for array in arrays:
                array.fill(0)
            arrays[IDS].fill(-1)
            arrays[WEIGHT].fill(1)
            return kind.destination.deliver(memory, shape, out)
        elif draws:
            if ids is None:
                ids, weights = self._drawn(kind, draws, group, beta)
            work = self._judged(goal_rule, ids, group, n_step) if type(goal_rule) is Relabeling else None
            tracks = (
                self._index(OF_TRACKS) if type(goal_rule) is GoalRule or (window and window.before) else 0
            )
            where = (self._state, kind.outputs, arrays)
            inner = shape[-1] if window and window.time_major and shape else 1
            compiled(placing.place)(*where, ids, weights, tracks, inner)
            if type(goal_rule) is GoalRule:
                compiled(goals.put_goals)(*where, tracks, group, *goal_rule)
            self._fill(kind, arrays, draws, gather.PLACED, group, n_step, gamma, beta)
            if type(goal_rule) is Relabeling:
                compiled(hindsight.relabel)(*where, work, goal_rule.achieved, goal_rule.desired, gamma)
        if kind.batch.extra:
            self._finish(kind, arrays)
        return kind.destination.deliver(memory, shape, out)

    def check_room(self, kind: CpuRead, shape: Shape) -> None:
        nbytes = math.prod(shape) * kind.batch.draw_size
        check_fits(f"A batch of shape {shape}", nbytes, "Ask for fewer rows at a time.")

    def _accepted(self, kind: CpuRead, given: Any) -> Array:
        ids = inputs.read_integers("ids", given).copy()  # or they might change once they are checked
        if ids.size >= MANY_DRAWS:  # checking a start walks its whole window
            self.check_room(kind, ids.shape)
        if (bad := compiled(placing.check)(self._state, kind.outputs, ids)) != placing.ACCEPTED:
            inputs.check_held(ids.reshape(-1)[bad : bad + 1], self._held())
            assert kind.batch.window
            raise inputs.not_a_start(f"id {ids.reshape(-1)[bad]}", kind.batch.window)
        return ids

    def _drawn(self, kind: CpuRead, draws: int, group: int, beta: float) -> tuple[Array, Array]:
        ids, weights, window = np.empty(draws, np.int64), np.empty(draws, np.float32), kind.batch.window
        index = (
            self._index((window.kind, window.length, self._s.prioritized)) if window and window.whole else 0
        )
        numbers = kind.batch.numbers
        if not compiled(sampling.choose)(
            self._state, self._intake, ids, weights, index, group, numbers, beta
        ):
            held = self._held()
            raise inputs.no_window(held, window) if window and index else inputs.nothing_to_draw(held)
        return ids, weights

    def _fill(
        self,
        kind: CpuRead,
        arrays: Columns,
        draws: int,
        task: int,
        group: int,
        n_step: int,
        gamma: float,
        beta: float,
    ) -> bool:
        job = self._offer(kind, n_step, gamma) if draws >= kind.shared_draws else None
        address = 0 if job is None else ctypes.addressof(job)
        return kind.fill(
            self._state, self._intake, kind.outputs, arrays, task, group, n_step, gamma, beta, address
        )

    def _offer(self, kind: CpuRead, n_step: int, gamma: float) -> Any:
        job = _Job()

        def assist() -> None:  # keeps the job and the memory alive, however late it runs
            kind.fill(
                self._state,
                self._intake,
                kind.outputs,
                None,
                gather.HELP,
                0,
                n_step,
                gamma,
                0.0,
                ctypes.addressof(job),
            )

        helpers.offer(assist, self._helpers)
        return job

    def _finish(self, kind: CpuRead, arrays: Columns) -> None:
        if kind.blanks:
            compiled(finishing.blank_padding)(kind.outputs, arrays)
        if kind.derives:
            compiled(finishing.derive)(self._state, kind.outputs, arrays)
        if kind.sums:
            order = arrays[kind.copied].reshape(-1).argsort(kind="stable")
            for item in range(self._layout.rewards.size // 4):
                rows, sums = np.full(self._layout.envs, -1, np.int64), np.empty(self._layout.envs)
                compiled(finishing.sum_returns)(self._state, kind.outputs, arrays, order, rows, sums, item)

    def _judged(self, how: Relabeling, ids: Array, group: int, n_step: int) -> Columns:
        """The arrays of a relabeling: see `hindsight`."""
        steps, field = ids.size * n_step, self._layout.gathered(how.achieved)
        check_fits(f"Relabeling {steps:,} steps", 2 * steps * field.nbytes, "Lower n_step or batch_size.")
        achieved, desired = (np.empty((steps, *field.shape), field.dtype) for _ in range(2))
        chosen = (ids, np.empty(ids.size, bool), np.empty(ids.size, np.int64))
        work = (*chosen, achieved.view(np.uint8), desired.view(np.uint8))
        tracks = self._index(OF_TRACKS)
        compiled(hindsight.choose_goals)(self._state, work, tracks, group, how.achieved, how.ratio, how.final)
        rewards, endings = how.judge(achieved, desired)
        rewards = inputs.convert_one(inputs.NEW_REWARDS, rewards, (steps,))
        if endings is None:
            return (*chosen, None, None, rewards, np.empty(0, bool))
        return (*chosen, None, None, rewards, inputs.convert_one(inputs.NEW_ENDINGS, endings, (steps,)))

    def can_draw(self) -> bool:
        s = self._s
        return (
            ctypes.c_double.from_address(s.tree.sums.address).value > 0
            if s.prioritized
            else s.count > s.oldest
        )

    def fill_part(
        self,
        kind: CpuRead,
        arrays: Columns,
        workspace: Array,
        share: tuple[int, int, int, int, int],
        n_step: int,
        gamma: float,
        beta: float,
    ) -> None:
        """Draw into a mix's batch, with a `kind` for that alone. For `share`, see `mixing.draw_part`."""
        where = (self._state, self._intake, kind.outputs, arrays)
        compiled(mixing.draw_part)(*where, workspace, *share, beta)
        self._fill(
            kind, arrays, len(workspace) // 4 // share[0] * share[2], gather.PLACED, 0, n_step, gamma, beta
        )

    def join(
        self, kind: CpuRead, shape: Shape, parts: Columns, plan: Columns, places: Array, out: Any
    ) -> Batch:
        """The batch of a mix, from raw batches of this backend. See `mixing.join`."""
        memory = kind.handoff.take(shape, out)
        compiled(mixing.join)(kind.outputs, memory[0], parts, plan, places)
        return kind.handoff.deliver(memory, shape, out)

    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Array:
        seed, newest, envs, distinct, per_env = how
        ids, tracks = np.empty(shape, np.int64), 0
        if per_env:
            envs = np.tile(
                np.arange(self._layout.envs).repeat(shape[-1] // self._layout.envs), (*shape[:-1], 1)
            )
        starts = self._index((window.kind, window.length, False)) if window and window.whole else 0
        if envs is not None:
            envs = inputs.read_integers("env_ids", envs)
            inputs.check_envs(envs, self._layout.envs, distinct=False)
            tracks = self._index(OF_TRACKS)
        if distinct or (starts and not newest and not tracks):
            table = np.empty(4 << (shape[-1] - 1).bit_length(), np.int64) if distinct else None
            failed = compiled(picking.pick_ranks)(
                self._state, self._intake, ids, starts, shape[-1], table, seed
            )
        else:
            failed = compiled(picking.pick)(
                self._state, ids, starts, tracks, envs, newest or MAX_CAPACITY, seed
            )
        if failed != picking.PICKED:
            raise inputs.nothing_to_pick(self._held(), window, shape, how, tracks and envs.flat[failed])
        return ids

    def start_tree(self, window: Window, weighted: bool) -> Tree:
        return Index.from_address(self._index((window.kind, window.length, weighted))).tree

    def starts(self, window: Window) -> Array:
        valid = Index.from_address(self._index((window.kind, window.length, self._s.prioritized))).valid
        flags = np.ctypeslib.as_array((ctypes.c_bool * valid.count).from_address(valid.address))
        return ids_where(flags, self._s.oldest)


def _write(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))
