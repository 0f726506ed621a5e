"""The Numba backend's primitives for reading. Each is a call of a kernel or two."""

import ctypes
import math
from time import perf_counter
from typing import Any

import numpy as np

from fastbuf._delivery.leases import KeptMemory
from fastbuf._delivery.upload import host_handoff
from fastbuf._read.picks import envs_in_blocks
from fastbuf._read.plan import run
from fastbuf._read.protocol import MANY_DRAWS, Judge, Request, Share, Slots
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, StartRule, Window
from fastbuf._storage.indexes import OF_TRACKS, Indexes, Key, ids_where
from fastbuf._storage.layout import IDS, WEIGHT, Layout
from fastbuf._storage.protocol import Columns, Pick
from fastbuf._storage.structs import Index, State, Tree
from fastbuf._util.host_memory import check_fits
from fastbuf._util.options import MAX_CAPACITY
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cpu import (
    decay,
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
)
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.jobs import JOB_WORDS
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.plans import CpuPlan
from fastbuf.batch import Batch

_Job = ctypes.c_int64 * JOB_WORDS


class CpuRead:
    """See `fastbuf._read.protocol.Read`. Plain rows that the caller names are placed as they are checked."""

    __slots__ = (
        "_ids",
        "_memory",
        "_out",
        "_plan",
        "_reader",
        "_request",
        "_shape",
        "_weights",
        "_work",
        "draws",
    )

    def __init__(self, reader: "CpuReader", plan: CpuPlan, request: Request, out: Batch | None) -> None:
        self._reader, self._plan, self._request, self._out = reader, plan, request, out
        self._ids: Any = None  # those that are chosen and not yet placed
        self._weights = request.weights

    def _take(self, shape: Shape) -> None:
        self._memory = self._plan.destination.take(shape, self._out)
        self._shape, self.draws = shape, math.prod(shape)

    def accept(self) -> None:
        self._accept(inputs.read_integers("ids", self._request.ids))

    def pick(self, how: Pick) -> None:
        assert self._request.shape
        self._accept(self._reader.pick(self._plan.batch.window, self._request.shape, how))

    def _accept(self, ids: Array) -> None:
        reader, plan = self._reader, self._plan
        if not plan.batch.extra and self._weights is None and ids.size < 4096:  # the usual case, in one call
            self._take(ids.shape)
            if compiled(placing.place_rows)(reader.state, plan.outputs, self._memory[0], ids):
                return
        self._ids = ids = ids.copy()  # or they might change once they are checked
        if ids.size >= MANY_DRAWS:  # checking a start walks its whole window
            plan.batch.check_fits(ids.shape)
        if (bad := compiled(placing.check)(reader.state, plan.outputs, ids)) != placing.ACCEPTED:
            inputs.check_held(ids.reshape(-1)[bad : bad + 1], reader.held())
            assert plan.batch.window
            raise inputs.not_a_start(f"id {ids.reshape(-1)[bad]}", plan.batch.window)
        self._take(ids.shape)
        if reader.s.count == reader.s.oldest:  # so there is nothing but padding
            for array in self._memory[0]:
                array.fill(0)
            self._memory[0][IDS].fill(-1)
            self._memory[0][WEIGHT].fill(1)
            self.draws = 0

    def draw(self) -> None:
        reader, batch, shape = self._reader, self._plan.batch, self._request.shape
        assert shape
        self._take(shape)
        window = batch.window
        self._ids, self._weights = np.empty(self.draws, np.int64), np.empty(self.draws, np.float32)
        starts = reader.index((*rule, reader.s.prioritized)) if window and (rule := window.rule) else 0
        chosen = (self._ids, self._weights, starts, shape[-1], batch.numbers, self._request.beta)
        if not compiled(sampling.choose)(reader.state, reader.intake, *chosen):
            held = reader.held()
            raise inputs.no_window(held, window) if window and starts else inputs.nothing_to_draw(held)

    def add_goals(self, current: float, future: float, discount: float) -> None:
        reader = self._reader
        where = (reader.state, self._plan.outputs, self._memory[0], self._ids, reader.index(OF_TRACKS))
        compiled(goals.put_goals)(*where, self._shape[-1], current, future, discount)

    def judge_goals(self, achieved: int, ratio: float, final: bool, judge: Judge) -> None:
        reader, steps = self._reader, self.draws * self._request.n_step
        field, judge = reader.layout.gathered(achieved), reader.with_values(achieved, steps, judge)
        check_fits(f"Relabeling {steps:,} steps", 2 * steps * field.nbytes, "Lower n_step or batch_size.")
        shape = (steps, *field.shape)
        reached, wanted = np.empty(shape, field.dtype), np.empty(shape, field.dtype)
        chosen = (self._ids, np.empty(self.draws, bool), np.empty(self.draws, np.int64))
        work, tracks = (*chosen, reached.view(np.uint8), wanted.view(np.uint8)), reader.index(OF_TRACKS)
        compiled(hindsight.choose_goals)(reader.state, work, tracks, self._shape[-1], achieved, ratio, final)
        rewards, endings = judge(reached, wanted)
        rewards = inputs.convert_one(inputs.NEW_REWARDS, rewards, (steps,))
        endings = (
            np.empty(0, bool)
            if endings is None
            else inputs.convert_one(inputs.NEW_ENDINGS, endings, (steps,))
        )
        self._work = (*chosen, None, None, rewards, endings)

    def place(self) -> None:
        if self._ids is None:
            return
        reader, plan, window = self._reader, self._plan, self._plan.batch.window
        tracks = reader.index(OF_TRACKS) if window and window.before else 0
        inner = self._shape[-1] if window and window.time_major and self._shape else 1
        compiled(placing.place)(
            reader.state, plan.outputs, self._memory[0], self._ids, self._weights, tracks, inner
        )

    def gather(self) -> None:
        request = self._request
        group = request.shape[-1] if request.shape else 0
        self._reader.fill(
            self._plan,
            self._memory[0],
            self.draws,
            gather.PLACED,
            group,
            request.n_step,
            request.gamma,
            request.beta,
        )

    def relabel(self, achieved: int, desired: int) -> None:
        where = (self._reader.state, self._plan.outputs, self._memory[0])
        compiled(hindsight.relabel)(*where, self._work, achieved, desired, self._request.gamma)

    def finish(self) -> Batch:
        reader, plan, arrays = self._reader, self._plan, self._memory[0]
        if plan.blanks and self.draws:
            compiled(finishing.blank_padding)(plan.outputs, arrays)
        if plan.derives and self.draws:
            compiled(finishing.derive)(reader.state, plan.outputs, arrays)
        if plan.sums and self.draws:
            order, envs = arrays[plan.copied].reshape(-1).argsort(kind="stable"), reader.layout.envs
            for item in range(reader.layout.rewards.size // 4):
                rows, sums = np.full(envs, -1, np.int64), np.empty(envs)
                compiled(finishing.sum_returns)(reader.state, plan.outputs, arrays, order, rows, sums, item)
        return plan.destination.deliver(self._memory, self._shape, self._out)


class CpuReader:
    """See `fastbuf._read.protocol.Reader`. `owners` are what keeps the store's memory alive.

    Attributes:
        state: The address of the store's state, `s`.
    """

    def __init__(
        self,
        layout: Layout,
        s: State,
        intake: int,
        owners: object,
        batch: BatchLayout,
        output: str,
        device: object,
    ) -> None:
        self.layout, self.s, self._owners = layout, s, owners
        self.state, self.intake = ctypes.addressof(s), intake
        self._output, self._device = output, device
        self._helpers = helpers.helper_count()
        self.kept = KeptMemory()
        self.plain = self.prepare(batch)
        self.indexes = Indexes(layout, self.state, HostMemory, _write)

    def prepare(self, batch: BatchLayout) -> CpuPlan:
        handoff = host_handoff(batch, self.kept, self._output, self._device)
        return CpuPlan(self.layout, batch, handoff, self._helpers > 0)

    def held(self) -> range:
        return range(self.s.oldest, self.s.count)

    def index(self, key: Key) -> int:
        """The address of an index that is up to date."""
        address = self.indexes.get(key).address
        compiled(indexes.catch_up)(self.state, self.intake, address)
        return address

    def with_values(self, leaf: int, steps: int, judge: Judge) -> Judge:
        """`judge`, for what kernels give for so many steps of a leaf."""
        return judge

    def read(self, plan: CpuPlan, request: Request, out: Batch | None) -> Any:
        shape, n_step, gamma, beta, ids, _, pick, _ = request
        if plan.batch.extra or not shape or ids is not None or pick:
            return run(CpuRead(self, plan, request, out), request)
        memory = plan.destination.take(shape, out)  # for stored fields alone, one kernel does every step
        self.fill(plan, memory[0], math.prod(shape), gather.DRAW, shape[-1], n_step, gamma, beta)
        return plan.destination.deliver(memory, shape, out)

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        shape, plan = (rows,), self.plain
        memory = plan.destination.take(shape, out)
        if rows >= plan.shared_draws:
            self.fill(plan, memory[0], rows, gather.DRAW, rows, n_step, gamma, beta)
        elif not plan.fill(
            self.state, self.intake, plan.outputs, memory[0], gather.DRAW, rows, n_step, gamma, beta, 0
        ):
            raise inputs.nothing_to_draw(self.held())
        return plan.destination.deliver(memory, shape, out)

    def fill(
        self,
        plan: CpuPlan,
        arrays: Columns,
        draws: int,
        task: int,
        group: int,
        n_step: int,
        gamma: float,
        beta: float,
    ) -> None:
        """`gather.fill`, which other threads help with if the batch is large."""
        shares = draws >= plan.shared_draws
        if on_trial := shares and draws < 2 * plan.shared_draws:
            shares, start = plan.trials.shares(), perf_counter()
        job = self._offer(plan, n_step, gamma) if shares else None
        address = 0 if job is None else ctypes.addressof(job)
        if not plan.fill(
            self.state, self.intake, plan.outputs, arrays, task, group, n_step, gamma, beta, address
        ):
            raise inputs.nothing_to_draw(self.held())
        if on_trial:
            plan.trials.note((perf_counter() - start) / draws)

    def _offer(self, plan: CpuPlan, n_step: int, gamma: float) -> "ctypes.Array[ctypes.c_int64]":
        job = _Job()

        def assist() -> None:  # keeps the job and the memory alive, however late it runs
            address = ctypes.addressof(job)
            plan.fill(
                self.state, self.intake, plan.outputs, None, gather.HELP, 0, n_step, gamma, 0.0, address
            )

        helpers.offer(assist, self._helpers)
        return job

    def check_fits(self, plan: CpuPlan, shape: Shape) -> None:
        plan.batch.check_fits(shape)

    def prepare_part(self, plan: CpuPlan, within: BatchLayout) -> CpuPlan | None:
        """A plan of its own, since `draw_part` leaves it pointing at the mix's slots."""
        return self.prepare(plan.batch) if plan.fits_into(within) else None

    def check_part(self, part: CpuPlan, share: Share, pick: Pick | None) -> None:
        s = self.s
        if s.count == s.oldest:
            raise inputs.empty_part(share.part)
        if s.prioritized and not ctypes.c_double.from_address(s.tree.sums.address).value > 0:
            raise inputs.nothing_to_draw(self.held())

    def fill_part(self, part: CpuPlan, request: Request, share: Share, slots: Slots) -> None:
        where = (self.state, self.intake, part.outputs, slots.memory, slots.order)
        draws = compiled(mixing.draw_part)(*where, slots.shape[-1], *share, request.beta)
        self.fill(part, slots.memory, draws, gather.PLACED, 0, request.n_step, request.gamma, request.beta)

    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Array:
        seed, newest, envs, distinct, per_env, half_life = how
        ids = np.empty(shape, np.int64)
        if per_env:
            envs = envs_in_blocks(shape, self.layout.envs)
        elif envs is not None:
            envs = inputs.read_integers("env_ids", envs)
            inputs.check_envs(envs, self.layout.envs, distinct=False)
        starts = self.index((*rule, False)) if window and (rule := window.rule) else 0
        tracks = 0 if envs is None else self.index(OF_TRACKS)
        if half_life:
            failed = compiled(decay.pick_decayed)(self.state, ids, starts, half_life, seed)
        elif distinct or (starts and not newest and not tracks):
            table = picking.shuffle_table(shape[-1]) if distinct else None
            failed = compiled(picking.pick_ranks)(
                self.state, self.intake, ids, starts, shape[-1], table, seed
            )
        else:
            failed = compiled(picking.pick)(
                self.state, ids, starts, tracks, envs, newest or MAX_CAPACITY, seed
            )
        if failed != picking.PICKED:
            raise inputs.nothing_to_pick(self.held(), window, shape, how, tracks and envs.flat[failed])
        return ids

    def start_tree(self, rule: StartRule, weighted: bool) -> Tree:
        return Index.from_address(self.index((*rule, weighted))).tree

    def starts(self, rule: StartRule) -> Array:
        valid = Index.from_address(self.index((*rule, self.s.prioritized))).valid
        flags = np.ctypeslib.as_array((ctypes.c_bool * valid.count).from_address(valid.address))
        return ids_where(flags, self.s.oldest)


def _write(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))
