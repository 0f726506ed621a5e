"""Draw from the parts of a mix, and shuffle their rows into one batch."""

import math
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from fastbuf._core.core import AS_DELIVERED, Core
from fastbuf._delivery.handoff import is_host
from fastbuf._delivery.merging import JaxMerger, Merger, copy_into
from fastbuf._read import picks, requests
from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.layout import PART
from fastbuf._storage.protocol import OWN_BETA, Share
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch, BatchMaker
from fastbuf.nesting import paired_leaves

_KEPT_PLANS = 16
_SHUFFLE_BYTES = 48  # for each row: its place, its source and so on


class Part(NamedTuple):
    buffer: Any
    core: Core[Any]
    relabeling: Any  # for a `Hindsight`, a function that gives its `Relabeling`
    sampler: Any


class _Plan:
    """How the host makes one kind of mixed batch.

    If all parts are on the CPU, they gather `direct`ly into it, or else a kernel joins their raw batches.
    Otherwise the output's library does.
    """

    def __init__(self, parts: list[Part], kind: Any) -> None:
        batch, window = kind.batch, kind.batch.window
        self.time_major = bool(window and window.time_major)
        self.in_kernel = not self.time_major and all(part.core.place.backend == "numba" for part in parts)
        window = window and window._replace(time_major=False)
        self.kinds = [
            part.core.kind(
                batch.wanted,
                window,
                ("relabeled",) * bool(part.relabeling),
                raw=self.in_kernel and AS_DELIVERED,
            )
            for part in parts
        ]
        self.direct: list[Any] = []  # each part's kind for that
        if self.in_kernel and not window and not any(part.relabeling or part.sampler for part in parts):
            kinds = [part.core.kind(batch.wanted, adds=("source",), raw=AS_DELIVERED) for part in parts]
            self.direct = kinds if all(own.fits_into(batch) for own in kinds) else []
        self.row_bytes = _SHUFFLE_BYTES + 2 * batch.draw_size * is_host(kind.handoff.device)
        self.names = list(batch.names)
        self.columns = np.full((len(batch.fields), len(parts)), -2, np.int64)  # see `joining.join`
        for number, own in enumerate(self.kinds):
            for name, columns in batch.names.items():
                for column, theirs in paired_leaves(columns, own.batch.names.get(name, -1)):
                    self.columns[column, number] = theirs
        self.columns[batch.extra + PART] = -2
        output = parts[0].core.place.output
        self.library, self.merger = import_module(output), JaxMerger if output == "jax" else Merger
        form = (output, kind.handoff.device, batch.names, batch.fields, self.time_major, "mixed")
        columns = {name: column for column, name in enumerate(self.names)}
        self.maker = BatchMaker(columns, self.merger.field, form, output != "jax", self.time_major)


def _host_needed(part: Part) -> str | None:
    """Why this part cannot gather straight into a batch on its GPU, if it cannot."""
    place = part.core.place
    if place.backend != "cupy" or not part.core.reads_picks:
        return "a part whose rows are on the host"
    if place.output not in ("torch", "cupy") or is_host(place.device):
        return "batches that go to the host or to JAX"
    if part.relabeling:
        return "a Hindsight, whose functions run on the host,"
    if part.sampler is not None and not picks.is_described(part.sampler):
        return "a sampler that runs on the host"
    return None


class Mixer:
    """`sample` needs the locks of all parts."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self._first = parts, parts[0].core
        self._adds = ("source", "relabeled") if any(part.relabeling for part in parts) else ("source",)
        self._plans: dict[Any, Any] = {}
        # By default a batch has `has_next` only if every part's has.
        shown = {"has_next" in part.core.batch.names for part in parts}
        self._fields = (
            None if len(shown) == 1 else [name for name in self._first.batch.names if name != "has_next"]
        )
        self._needs_host = next(filter(None, map(_host_needed, parts)), None)

    def sample(
        self,
        shape: Shape,
        counts: list[int],
        window: Window | None,
        fields: Any,
        beta: Any,
        n_step: Any,
        out: Any,
    ) -> Batch:
        """`counts` has each part's rows in one call."""
        if self._needs_host:
            for number, part in enumerate(self.parts):
                part.core.store.refuse_capture(f"A mix with {self._needs_host}")
                if counts[number] and not part.core.has_rows():
                    raise inputs.empty_part(number)
        if fields is None and self._fields:
            fields = [name for name in self._fields if name != "next_obs" or not (window and window.last_obs)]
        kind = self._first.kind(fields, window, self._adds)
        if self._fields and requests.lacks_has_next(wanted := kind.batch.wanted):
            kind = self._first.kind(wanted | {"has_next": wanted["terminated"]}, window, self._adds)
        if (plan := self._plans.get(kind)) is None:
            plan = _Plan(self.parts, kind) if self._needs_host else self._device_mix(kind)
            if len(self._plans) == _KEPT_PLANS:
                self._plans.clear()
            self._plans[kind] = plan
        if not isinstance(plan, _Plan):
            return plan.sample(shape, self._shares(shape, counts, beta, n_step), out)  # type: ignore[no-any-return]
        rows = math.prod(shape)
        check_fits("A mix of so many rows", rows * plan.row_bytes, "Ask for fewer at a time.")
        if out is not None:
            self._check_out(kind, plan, shape, out)
        places = self._shuffled(plan, shape, counts)
        if (
            plan.direct
            and (batch := self._gather(kind, plan, shape, counts, places, beta, n_step, out)) is not None
        ):
            return batch
        batches = self._draw(plan, shape[:-1], counts, beta, n_step)
        if plan.in_kernel:
            tables = (np.array(counts, np.int64), plan.columns, np.empty(shape[-1], np.int64))
            parts = tuple([batches.get(number) for number in range(len(counts))])
            return self._first.store.reader.join(kind, shape, parts, tables, places[:rows], out)  # type: ignore[attr-defined, no-any-return]
        order = places[:rows].reshape(shape).argsort()
        merger = plan.merger(plan.names, batches, counts, order, plan.library, plan.time_major)
        batch = plan.maker.make(merger, shape)
        if out is None:
            return batch
        plan.maker.reset(out)
        return copy_into(out, batch)

    def _gather(
        self,
        kind: Any,
        plan: _Plan,
        shape: Shape,
        counts: list[int],
        places: Array,
        beta: Any,
        n_step: Any,
        out: Any,
    ) -> Batch | None:
        """Let each part draw into its places. None if one has nothing to draw, for `_draw` to say so."""
        readers: list[Any] = [part.core.store.reader for part in self.parts]
        for part, reader, count in zip(self.parts, readers, counts, strict=True):
            if count and not reader.can_draw():
                return None
            n_step = None if n_step is None else part.core.read_n_step(n_step)
        memory, first, beta = kind.handoff.take(shape, out), 0, OWN_BETA if beta is None else beta
        for number, count in enumerate(counts):
            if count:
                core, share = self.parts[number].core, (shape[-1], first, count, number, len(counts))
                readers[number].fill_part(
                    plan.direct[number], memory[0], places, share, n_step or core.n_step, core.gamma, beta
                )
                first += count
        return kind.handoff.deliver(memory, shape, out)  # type: ignore[no-any-return]

    def _device_mix(self, kind: Any) -> Any:
        from fastbuf.backends.cuda.mixing import DeviceMix

        kinds = [part.core.kind(kind.batch.wanted, kind.batch.window, self._adds) for part in self.parts]
        readers: list[Any] = [part.core.store.reader for part in self.parts]
        return DeviceMix(kind.handoff, readers, [own.batch for own in kinds])

    def _shares(self, shape: Shape, counts: list[int], beta: Any, n_step: Any) -> list[Share]:
        """What each part with rows is to draw."""
        shares = []
        for number, (buffer, core, _, sampler) in enumerate(self.parts):
            if rows := counts[number]:
                weighed = core.layout.priority and not sampler
                choice = core.choose(buffer, None, (*shape[:-1], rows), beta if weighed else None, sampler)
                steps = core.n_step if n_step is None else core.read_n_step(n_step)
                shares.append(Share(number, rows, choice, min(steps, core.layout.capacity), core.gamma))
        return shares

    def _shuffled(self, plan: _Plan, shape: Shape, counts: list[int]) -> Array:
        """See `joining.shuffled`. It follows from the first part that draws, so a mix has no state."""
        drawing = [number for number, count in enumerate(counts) if count]
        (key, draws, _), *_ = [self.parts[n].core.generator() for n in drawing]  # each settles its seed
        stride = counts[drawing[0]] * plan.kinds[drawing[0]].batch.numbers
        joining = import_module("fastbuf.backends.cpu.mixing")
        return joining.shuffled(key, draws, stride, math.prod(shape), shape[-1])  # type: ignore[no-any-return]

    def _check_out(self, kind: Any, plan: _Plan, shape: Shape, out: Any) -> None:
        if plan.in_kernel or plan.merger is JaxMerger:  # which is always refused
            kind.handoff.data_of(out, shape)
        elif (had := plan.maker.contents(out)[1]) != shape:
            raise ValueError(f"out has shape {had}, but this call's is {shape}. Pass a batch that size.")

    def _draw(self, plan: _Plan, calls: Shape, counts: list[int], beta: Any, n_step: Any) -> dict[int, Any]:
        """A batch from each part. If one refuses, the draws of the others are taken back."""
        batches, betas = {}, {}
        try:
            for number, (buffer, core, relabeling, sampler) in enumerate(self.parts):
                if counts[number]:
                    betas[number], weighed = core.store.beta, core.layout.priority and not sampler
                    shape, rule = (*calls, counts[number]), relabeling and relabeling()
                    batches[number] = core.sample(
                        buffer,
                        plan.kinds[number],
                        shape,
                        beta if weighed else None,
                        sampler,
                        n_step,
                        None,
                        rule,
                    )
        except Exception:
            for number in reversed(batches):
                numbers = plan.kinds[number].batch.numbers
                self.parts[number].core.take_back(math.prod(calls) * counts[number], numbers, betas[number])
            raise
        return batches
