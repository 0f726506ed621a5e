"""Shuffle the slots of a mix's batch, and have each part fill its own.

A backend gathers straight into the slots where it can. Any other part is read as usual, and its rows are then
copied to their slots on the host.
"""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from fastbuf._core import tracing
from fastbuf._core.core import Core
from fastbuf._core.source import Source
from fastbuf._delivery.handoff import Handoff, is_host
from fastbuf._delivery.leases import KeptMemory
from fastbuf._delivery.upload import HostHandoff, host_handoff
from fastbuf._read import picks, requests, undo
from fastbuf._read.protocol import GoalStep, MixTarget, ReadPlan, Share, Slots
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Positions, Window
from fastbuf._storage.derived import PART, RELABELED
from fastbuf._storage.layout import IDS
from fastbuf._storage.protocol import Columns
from fastbuf._storage.schema import Schema
from fastbuf._util.caches import BoundedCache
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape, is_on_gpu
from fastbuf.backends.cpu.mixing import scatter as scatter
from fastbuf.backends.cpu.mixing import shuffled
from fastbuf.backends.cpu.paged.collating import delivering as delivering
from fastbuf.batch import Batch, describe
from fastbuf.nesting import map_leaves, paired_leaves

_SHUFFLE_BYTES = 48  # for each row: its slot, its source and so on


class Part(NamedTuple):
    buffer: Any  # the caller's, which its sampler is given
    source: Source[Schema]
    sampler: object
    relabeling: Callable[[], GoalStep] | None  # for a `Hindsight`


class MixPlan(NamedTuple):
    """All that is prepared for mixed batches of one spec."""

    batch: BatchLayout
    handoff: Handoff
    target: MixTarget
    direct: dict[int, tuple[Core[Schema], object]]  # by part, what gathers straight into the slots
    copied: dict[
        int, tuple[ReadPlan, dict[int, int]]
    ]  # or else its plan, and its column for each of the mix's
    may_refuse: bool  # whether a part may still refuse after another has drawn


class HostMix:
    """The `MixTarget` that puts batches together on the host."""

    def __init__(self, handoff: HostHandoff, batch: BatchLayout) -> None:
        self._handoff = delivering(handoff, batch)

    def open(self, shape: Shape, first: Share, order: Array | None, out: Batch | None) -> Slots:
        memory = self._handoff.take(shape, out)
        return Slots(shape, memory[0], order, memory)

    def on_host(self, slots: Slots) -> AbstractContextManager[Columns]:
        return nullcontext(slots.memory)

    def finish(self, slots: Slots, out: Batch | None) -> Batch:
        return self._handoff.deliver(slots.owner, slots.shape, out)


class Mixer:
    """`sample` needs the locks of all parts."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self._on_gpu = {
            number: part.source
            for number, part in enumerate(parts)
            if isinstance(part.source, Core)
            and part.source.place.backend == "cupy"
            and not is_host(part.source.device)
        }
        self._lead = next(iter(self._on_gpu.values()), parts[0].source)  # whose plan lays the batch out
        self._adds = ("source", "relabeled") if any(part.relabeling for part in parts) else ("source",)
        # By default a batch has `has_next` only if every part's has.
        self._has_next_differs = len({"has_next" in part.source.batch.names for part in parts}) > 1
        self._mismatch = _mismatch(
            [part.source.batch for part in parts], all(part.source.layout.has_next for part in parts)
        )
        self._needs_host = next(filter(None, map(self._why_on_host, range(len(parts)))), None)
        self._has_cupy = any(part.source.place.backend == "cupy" for part in parts)
        self._stays_on_host = is_host(self._lead.device)
        self._plans: BoundedCache[MixPlan] = BoundedCache()
        self._kept = KeptMemory()

    def sample(
        self,
        shape: Shape,
        shares: list[Share],
        window: Window | None,
        fields: object,
        beta: float | None,
        n_step: object,
        out: Batch | None,
    ) -> Batch:
        tracing.refuse_redrawing()
        if self._needs_host and self._has_cupy:
            for part in self.parts:
                part.source.refuse_capture(f"A mix with {self._needs_host}")
        plan = self.plan(fields, window)
        if plan.may_refuse:
            return undo.all_or_nothing(self._fill, plan, shape, shares, beta, n_step, out)
        return self._fill(plan, shape, shares, beta, n_step, out)

    def _fill(
        self,
        plan: MixPlan,
        shape: Shape,
        shares: list[Share],
        beta: float | None,
        n_step: object,
        out: Batch | None,
    ) -> Batch:
        self._check(plan, shape, shares, n_step, out)
        order = self._shuffled(plan, shape, shares[0]) if self._needs_host else None
        copies, direct = [], []
        for share in shares:
            buffer, source, sampler, relabeling = self.parts[share.part]
            own_beta = beta if source.layout.priority and not sampler else None
            draw = (
                (*shape[:-1], share.rows),
                own_beta,
                sampler,
                n_step,
                relabeling() if relabeling else None,
            )
            if share.part in plan.direct:
                direct.append((share, buffer, draw))
            else:
                copies.append((share, source.sample(buffer, plan.copied[share.part][0], *draw)))
        slots = plan.target.open(shape, shares[0], order, out)
        if copies and order is not None:
            with plan.target.on_host(slots) as arrays:
                for share, rows in copies:
                    self._copy(plan, share, rows, arrays, shape, order)
        for share, buffer, draw in direct:
            core, prepared = plan.direct[share.part]
            core.store.reader.fill_part(
                prepared, core.request(buffer, plan.batch.window, *draw), share, slots
            )
        return plan.target.finish(slots, out)

    def _check(
        self, plan: MixPlan, shape: Shape, shares: list[Share], n_step: object, out: Batch | None
    ) -> None:
        """Refuse all that can be known before any part draws. For the rest, be ready to take draws back."""
        if out is not None:
            plan.handoff.data_of(out, shape)
        for share in shares:
            _, source, sampler, _ = self.parts[share.part]
            if source.seeding.due:
                source.settle_seed()
            if n_step is not None:
                source.read_n_step(n_step)
            if plan.may_refuse:
                if not source.has_rows():
                    raise inputs.empty_part(share.part)
                source.take_back_on_failure()
            if share.part in plan.direct:
                core, prepared = plan.direct[share.part]
                pick = picks.pick_of(sampler, core.layout, (*shape[:-1], share.rows)) if sampler else None
                if core.copy_flag:
                    core.refuse_stale()
                core.store.reader.check_part(prepared, share, pick)

    def _shuffled(self, plan: MixPlan, shape: Shape, first: Share) -> Array:
        """It follows from the generator of the first part that draws, so a mix has no state."""
        rows = math.prod(shape)
        nbytes = rows * (_SHUFFLE_BYTES + 2 * plan.batch.draw_size * self._stays_on_host)
        check_fits("A mix of so many rows", nbytes, "Ask for fewer at a time.")
        key, draws, _ = self.parts[first.part].source.generator()
        return shuffled(key, draws, first.rows * plan.batch.numbers, rows, shape[-1])

    def _copy(
        self, plan: MixPlan, share: Share, rows: Columns, arrays: Columns, shape: Shape, order: Array
    ) -> None:
        """Label a part's rows as the mix's, and put them in their slots."""
        own, columns = plan.copied[share.part]
        np.maximum(rows[IDS] * share.parts + share.part, -1, out=rows[IDS])  # padding keeps its -1
        rows[own.batch.extra + PART].fill(share.part)
        if not self.parts[share.part].relabeling:
            rows[own.batch.extra + RELABELED].fill(False)
        slots = order[: math.prod(shape)].reshape(-1, shape[-1])[:, share.first : share.first + share.rows]
        scatter(plan.batch, shape, arrays, slots.ravel(), {c: rows[theirs] for c, theirs in columns.items()})

    def plan(self, fields: object, window: Window | None) -> MixPlan:
        lead = self._lead
        if fields is None and self._mismatch:
            raise ValueError(self._mismatch)
        if fields is None and self._has_next_differs:
            left_out = ("has_next", "next_obs") if window and window.last_obs else ("has_next",)
            fields = [name for name in lead.batch.names if name not in left_out]
        plan = lead.plan(fields, window, self._adds)
        wanted = plan.batch.wanted or {}
        if self._mismatch:
            self._check_unasked(wanted, window)
        if self._has_next_differs and requests.lacks_has_next(wanted):
            plan = lead.plan(wanted | {"has_next": wanted["terminated"]}, window, self._adds)
        return self._plans.get(plan.batch) or self._plans.keep(plan.batch, self._new_plan(plan))

    def _new_plan(self, lead: ReadPlan) -> MixPlan:
        batch = lead.batch
        if self._mismatch:
            self._check_agreement(batch)
        if self._lead is not self.parts[0].source:  # whose order of keys a batch has, whichever part leads
            first = self.parts[0].source.plan(batch.wanted, batch.window, self._adds).batch
            batch = copy.copy(batch)
            batch.names = map_leaves(dict(paired_leaves(first.names, batch.names)).__getitem__, first.names)
            lead = next(iter(self._on_gpu.values())).store.reader.prepare(batch)
        time_last = batch.window and batch.window._replace(time_major=False)
        direct, copied = {}, {}
        for number, (_, source, _, _) in enumerate(self.parts):
            if number in self._on_gpu:
                core = self._on_gpu[number]
                own = core.plan(batch.wanted, batch.window, self._adds)
                direct[number] = core, core.store.reader.prepare_part(own, batch)
                continue
            own = source.plan(batch.wanted, time_last, self._adds, target="mix")
            columns = [paired_leaves(batch.names[name], own.batch.names[name]) for name in batch.names]
            copied[number] = own, {ours: theirs for pairs in columns for ours, theirs in pairs}
        if self._on_gpu:
            mixing = import_module("fastbuf.backends.cuda.mixing")
            target = mixing.DeviceMix(lead, {number: core.store for number, core in self._on_gpu.items()})
            return MixPlan(batch, lead.handoff, target, direct, copied, bool(self._needs_host))
        # On the host, `out` must not be written to while a part may still refuse. So all are direct, or none.
        for number, (_, source, sampler, _) in enumerate(self.parts):
            if not isinstance(source, Core) or source.place.backend != "numba" or sampler is not None:
                break
            if (prepared := source.store.reader.prepare_part(copied[number][0], batch)) is not None:
                direct[number] = source, prepared
        handoff = lead.handoff
        if not isinstance(handoff, HostHandoff):  # the lead's rows are on a GPU, and its batches on the host
            handoff = host_handoff(batch, self._kept, self._lead.place.output, "cpu")
        if len(direct) == len(self.parts):
            return MixPlan(batch, handoff, HostMix(handoff, batch), direct, {}, may_refuse=False)
        return MixPlan(batch, handoff, HostMix(handoff, batch), {}, copied, may_refuse=True)

    def _check_unasked(self, wanted: dict[str, Positions], window: Window | None) -> None:
        """Refuse a read with names that would come unasked, if some part cannot give them alike."""
        sources = [part.source for part in self.parts]
        for name in ("valid", "is_first") if window else ():
            if len({name in source.batch.names for source in sources}) > 1:
                raise ValueError(
                    f"A part of the mix has its own {name!r}, which replaces that of a sequence, and another "
                    "has not. Declare it in every part, or give it another name."
                )
        lacking = [not (source.layout.has_next or "has_next" in source.batch.names) for source in sources]
        asked = {name: positions for name, positions in wanted.items() if name != "has_next"}
        if self._has_next_differs and any(lacking) and requests.lacks_has_next(asked):
            raise ValueError(
                "terminated comes with has_next where a part marks placeholders, but part "
                f"{lacking.index(True)} of the mix is a Buffer without it. Declare it there, as "
                "Field((), 'bool', default=True)."
            )

    def _check_agreement(self, batch: BatchLayout) -> None:
        batches = []
        for number, part in enumerate(self.parts):
            try:
                batches.append(part.source.plan(batch.wanted, batch.window, self._adds).batch)
            except ValueError as error:
                raise ValueError(f"In part {number} of the mix, {error}") from None
        if mismatch := _mismatch(batches, False):
            raise ValueError(mismatch)

    def _why_on_host(self, number: int) -> str | None:
        """Why the GPU cannot draw for this part by itself, if it cannot."""
        part = self.parts[number]
        if number not in self._on_gpu:
            return "a part whose rows are on the host, or whose batches go there,"
        if part.relabeling:
            return "a Hindsight, whose functions run on the host,"
        if part.sampler is not None and not picks.is_described(part.sampler):
            return "a sampler that runs on the host"
        return None

    def update_priorities_on_gpu(self, parts: list[int], ids: object, priorities: object) -> bool:
        """Let these parts each pick their own from ids on the GPU. False if the host must split the ids."""
        cores = [part.source for part in map(self.parts.__getitem__, parts) if isinstance(part.source, Core)]
        if not (
            is_on_gpu(ids)
            and len(cores) == len(parts)
            and all(core.store.is_on_device(ids) for core in cores)
        ):
            return False
        for number, core in zip(parts, cores, strict=True):
            core.store.update_priorities(ids, priorities, number, len(self.parts))
            core.changed()
        return True


def _mismatch(batches: list[BatchLayout], has_next_apart: bool) -> str | None:
    """How the first of the parts' batches that differs from part 0's does so."""
    ours, *others = (map_leaves(batch.fields.__getitem__, batch.names) for batch in batches)
    for number, theirs in enumerate(others, 1):
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name) and not (has_next_apart and name == "has_next"):
                has = [describe(fields[name]) if name in fields else "missing" for fields in (ours, theirs)]
                return (
                    f"{name} is {has[0]} in part 0 of the mix, but {has[1]} in part {number}. Declare the "
                    "same shapes and dtypes in every part, or name those that they share with fields=[...]."
                )
    return None
