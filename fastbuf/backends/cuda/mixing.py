"""A mix whose batches are put together on a GPU, where its parts gather straight into their slots."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastbuf._read.protocol import Request, Share, Slots
from fastbuf._storage.protocol import Columns
from fastbuf._storage.structs import Span
from fastbuf._util.caches import BoundedCache
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cuda.arguments import PartSlots, ShufflePhase
from fastbuf.backends.cuda.columns import BatchColumns, Geometry
from fastbuf.backends.cuda.launches import Step
from fastbuf.backends.cuda.read import CudaPlan, CudaRead
from fastbuf.backends.cuda.session import queues
from fastbuf.batch import Batch

if TYPE_CHECKING:
    from fastbuf.backends.cuda.reader import CudaReader
    from fastbuf.backends.cuda.store import CudaStore

_SHUFFLE_BYTES = 12  # for each row: its slot, and two links of a `Shuffle`


class PartPlan(NamedTuple):
    plan: CudaPlan
    columns: BatchColumns  # where those of the plan lie in the mix's batch
    geometries: BoundedCache[Geometry]


class PartRead(CudaRead):
    """A read whose batch is its share of the slots."""

    def __init__(
        self, reader: CudaReader, part: PartPlan, request: Request, share: Share, slots: Slots
    ) -> None:
        super().__init__(reader, part.plan, request, None)
        self._part, self._share, self._slots = part, share, slots

    def _open(self, shape: Shape) -> tuple[Geometry, list[Step]]:
        part, share, slots = self._part, self._share, self._slots
        if (geometry := part.geometries.get(key := (slots.shape, share))) is None:
            geometry = part.geometries.keep(key, Geometry(part.columns, slots.shape, math.prod(shape)))
            geometry.memory.share = PartSlots(Span(0, math.prod(slots.shape)), slots.shape[-1], *share)
        memory = geometry.memory
        return geometry, [
            (setattr, memory, "address", slots.memory),
            (setattr, memory.share.order, "address", slots.order),
        ]

    def _close(self) -> None:
        pass


class DeviceMix:
    """See `MixTarget`. `lead` is a part's plan for the batch. `stores` are those of the parts on the GPU."""

    def __init__(self, lead: CudaPlan, stores: Mapping[int, CudaStore]) -> None:
        self._batch, self._handoff = lead
        self._sessions = {part: store.session for part, store in stores.items()}
        self.session = next(iter(self._sessions.values()))

    @queues
    def open(self, shape: Shape, first: Share, order: Array | None, out: Batch | None) -> Slots:
        geometry, rows = self._handoff.geometry(shape), math.prod(shape)
        # If the host takes part, a read may yet be refused, and must then leave `out` as it is.
        block, address = self._handoff.take(geometry, out if order is None else None)
        if order is None:
            shuffle, order_address = self.session.scratch.block(_SHUFFLE_BYTES * rows)
            own, args = self._sessions[first.part], (order_address, rows, shape[-1], first.rows)
            own.run(own.phased("shuffle_mix", rows, len(ShufflePhase), *args))
        else:
            shuffle, order_address = self.session.intake.upload((order[:rows] % shape[-1]).astype(np.int32))
        return Slots(shape, address, order_address, (block, shuffle))

    @contextmanager
    def on_host(self, slots: Slots) -> Iterator[Columns]:
        batch = self._batch
        block = np.zeros(batch.offset(slots.shape, -1), np.uint8)
        yield tuple([batch.view(block, slots.shape, column) for column in range(len(batch.fields))])
        self._upload(slots.memory, block)

    @queues
    def _upload(self, address: int, block: Array) -> None:
        # From pageable memory, so the driver has read it when this returns.
        self.session.device.copy(address, block.ctypes.data, block.nbytes, "HostToDevice")

    @queues
    def finish(self, slots: Slots, out: Batch | None) -> Batch:
        geometry, (block, _) = self._handoff.geometry(slots.shape), slots.owner
        if out is not None:
            block, address = self._handoff.take(geometry, out)
            if address != slots.memory:
                self.session.device.copy(
                    address, slots.memory, geometry.memory.chosen_offset, "DeviceToDevice"
                )
        return self._handoff.deliver(block, geometry, out)
