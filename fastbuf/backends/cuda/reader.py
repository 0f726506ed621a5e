"""The CuPy backend's `Reader`: the launches that choose and gather, and the indexes that they need."""

import ctypes
import math
from typing import Any

import numpy as np

from fastbuf._read.plan import run
from fastbuf._read.protocol import Request, Share, Slots
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, StartRule, Window
from fastbuf._storage.indexes import OF_TRACKS, Indexes, Key, ids_where
from fastbuf._storage.protocol import Pick
from fastbuf._storage.structs import Index, Tree
from fastbuf._util.caches import BoundedCache
from fastbuf._util.options import MAX_CAPACITY
from fastbuf.arrays import Shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import (
    GRID_BLOCK,
    PHASED_BLOCK,
    BatchMemory,
    DrawPhase,
    IndexPhase,
    Inputs,
    ShufflePhase,
)
from fastbuf.backends.cuda.columns import BatchColumns, Geometry
from fastbuf.backends.cuda.delivery import DeviceToCupy, DeviceToTorch, Download, RawDeviceArrays
from fastbuf.backends.cuda.launches import Step
from fastbuf.backends.cuda.mixing import PartPlan, PartRead
from fastbuf.backends.cuda.read import CudaPlan, CudaRead
from fastbuf.backends.cuda.session import Session, queues, waits
from fastbuf.batch import Batch

# A thread follows all new rows of an env. This many at a time keep a launch short enough for any watchdog.
_PIECE_ROWS = 1 << 16
_WARM_UP = "Make the same call once before the capture."
_BUILT_IN = "Pass Recent, Decay, Distinct or PerEnv as the sampler, or call it before or after the capture."
_INT64 = np.dtype(np.int64)
_NO_INPUTS = Inputs()


class CudaReader:
    """See `fastbuf._read.protocol.Reader`.

    Attributes:
        beta: Where launches read that from, since a caller may pass a new one to each call.
    """

    def __init__(self, session: Session, batch: BatchLayout, output: str, to_host: bool) -> None:
        self.session, self._output = session, output
        device, priority = session.device, session.layout.priority
        self._handoff_class = Download if to_host else DeviceToTorch if device.torch else DeviceToCupy
        self.plain = self.prepare(batch)
        self.indexes = Indexes(
            session.layout, session.shared, lambda: DeviceMemory(device), session.memory.write
        )
        self._samples: BoundedCache[tuple[Geometry, list[Step]]] = BoundedCache()
        self.beta = ctypes.c_double()
        self._beta_increment = priority.beta_increment if priority else 0.0

    def prepare(self, batch: BatchLayout) -> CudaPlan:
        return self._for_caller(batch) if batch.target == "caller" else self._for_package(batch)

    @waits("The first batch of its kind", _WARM_UP)
    def _for_caller(self, batch: BatchLayout) -> CudaPlan:
        return CudaPlan(batch, self._handoff_class(batch, self._output, self.session))

    @waits("Reading whole columns or episodes")
    def _for_package(self, batch: BatchLayout) -> CudaPlan:
        if batch.target == "backend":
            return CudaPlan(batch, RawDeviceArrays(batch, "cupy", self.session))
        return CudaPlan(batch, Download(batch, "numpy", self.session))

    @queues
    def read(self, plan: CudaPlan, request: Request, out: Batch | None) -> Any:
        return run(CudaRead(self, plan, request, out), request)

    @queues
    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch:
        handoff, key = self.plain.handoff, (rows, n_step, gamma, not beta, self.session.device.stream.ptr)
        if (known := self._samples.get(key)) is None:
            geometry, uniform = handoff.geometry((rows,)), self.session.layout.priority is None
            steps = [] if uniform else self.drawing(geometry, rows, beta)
            steps += self.gathering(geometry, rows, uniform, n_step, gamma)
            known = self._samples.keep(key, (geometry, steps))
        geometry, steps = known
        block, address = handoff.take(geometry, out)
        if (held := self._known_held()) is not None and not held:
            raise inputs.nothing_to_draw(held)
        setup = [(setattr, geometry.memory, "address", address), (setattr, self.beta, "value", beta)]
        self.run_counted(setup + steps, 1, rows, 1)
        return handoff.deliver(block, geometry, out)

    @queues
    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Any:
        session, keep = self.session, list[object]()
        session.device.refuse_capture("choices().draw, whose seed comes from the host,", _BUILT_IN)
        window = window and window._replace(before=0)
        starts, tracks = self.ready(window, Request(shape, 1, 1.0, pick=how))
        ids = session.scratch.result(shape, _INT64)
        memory = BatchMemory(ids.data.ptr, draws=math.prod(shape))
        session.run(self.picking(session.kernels.argument(memory), window, shape, how, starts, tracks, keep))
        return ids

    @queues
    def check_fits(self, plan: CudaPlan, shape: Shape) -> None:
        # Only the allocator knows. Its pool keeps the block for the read.
        if not self.session.device.capturing:
            self.session.scratch.block(plan.handoff.geometry(shape).nbytes)

    # The parts of a mix

    @waits("The first batch of its kind", _WARM_UP)
    def prepare_part(self, plan: CudaPlan, within: BatchLayout) -> PartPlan:
        return PartPlan(plan, BatchColumns(self.session, plan.batch, within), BoundedCache())

    @queues
    def check_part(self, part: PartPlan, share: Share, pick: Pick | None) -> None:
        if (held := self._known_held()) is not None and not held:
            raise inputs.empty_part(share.part)
        self._refuse_now(part.plan.batch.window, Request((share.rows,), 1, 1.0, pick=pick))

    @queues
    def fill_part(self, part: PartPlan, request: Request, share: Share, slots: Slots) -> None:
        run(PartRead(self, part, request, share, slots), request)

    # Launches

    def drawing(self, geometry: Geometry, group: int, beta: float, starts: int = 0) -> list[Step]:
        session, draws = self.session, geometry.memory.draws
        args = (geometry.argument, group, starts, session.kernels.argument(self.beta))
        weighed = beta and session.layout.priority
        if weighed and group < draws:
            chosen = session.phased("draw", draws, DrawPhase.WEIGH, *args)
            return chosen + session.spread("weigh_groups", min(draws // group, 1024) * GRID_BLOCK, *args)
        return session.phased("draw", draws, len(DrawPhase) if weighed else DrawPhase.WEIGH, *args)

    def picking(
        self,
        out: object,
        window: Window | None,
        shape: Shape,
        how: Pick,
        starts: int,
        tracks: int,
        keep: list[object],
    ) -> list[Step]:
        """What these launches use besides goes into `keep`."""
        session = self.session
        draws, args = math.prod(shape), (out, starts, how.seed)
        session.mirror.faults.pick = window, shape, how
        if how.half_life:
            return session.spread("pick_decayed", draws, *args, how.half_life)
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

    def gathering(self, geometry: Geometry, group: int, draws: bool, n_step: int, gamma: float) -> list[Step]:
        """If it `draws`, it chooses its rows itself, uniformly."""
        tile, tiles, slice_bits, threads = geometry.tiling
        args = (geometry.argument, group, int(draws), n_step, gamma, tile, slice_bits)
        return self.session.launch("gather", tiles << slice_bits, threads, *args)

    def run_counted(self, steps: list[Step], calls: int, draws: int, numbers: int) -> None:
        """Run steps whose gather counts draws, and count on the host as that does on the device."""
        mirror = self.session.mirror
        before, mirror.counted = mirror.counted, None
        self.session.run(steps)
        if before is not None:
            beta, used, sampled = before
            for _ in range(calls if self._beta_increment else 0):
                beta = min(beta + self._beta_increment, 1.0)
            mirror.counted = beta, used + draws * numbers, sampled + draws

    # Indexes

    def ready(self, window: Window | None, request: Request) -> tuple[int, int]:
        """Raise what the host can know of a read. Or else give the indexes of starts and of tracks, or 0."""
        self._refuse_now(window, request)
        starts, tracks = self._keys(window, request)
        return self._index(starts), self._index(tracks)

    def _known_held(self) -> range | None:
        return None if self.session.device.capturing else self.session.mirror.held

    def _keys(self, window: Window | None, request: Request) -> tuple[Key | None, Key | None]:
        """The indexes that a read needs: of starts, and of tracks."""
        pick, starts = request.pick, None
        if window and window.rule and request.shape and request.ids is None:
            starts = *window.rule, self.session.layout.priority is not None and not pick
        by_env = pick and (pick.per_env or pick.env_ids is not None)
        return starts, OF_TRACKS if request.step or by_env or (window and window.before) else None

    def _refuse_now(self, window: Window | None, request: Request) -> None:
        held, shape, pick = self._known_held(), request.shape, request.pick
        for key in self._keys(window, request):
            if key and not self.indexes.has(key):
                self.session.device.refuse_capture("The first batch of its kind", _WARM_UP)
                self.indexes.get(key)  # so that even a call that finds nothing prepares a capture
        if held is not None and shape and request.ids is None:
            if not held:
                raise inputs.nothing_to_draw(held)
            if pick and pick.distinct and len(held) < shape[-1]:
                raise inputs.nothing_to_pick(held, window, shape, pick, None)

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

    @waits("Counting starts")
    def start_tree(self, rule: StartRule, weighted: bool) -> Tree:
        index: Index = self.session.memory.read(self._index((*rule, weighted)), Index)
        return index.tree

    @waits("starts()")
    def starts(self, rule: StartRule) -> Any:
        session = self.session
        key = *rule, session.layout.priority is not None
        valid = session.memory.read(self._index(key), Index).valid
        flags = session.memory.read(valid.address, ctypes.c_bool * valid.count)
        return session.device.cupy.asarray(ids_where(np.frombuffer(flags, bool), session.held().start))
