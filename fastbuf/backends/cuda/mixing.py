"""A mix of buffers on one GPU: shuffle there, and let each part gather straight into its slots."""

import math
from collections.abc import Sequence
from typing import Any

from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.protocol import Share
from fastbuf._storage.structs import Span
from fastbuf.arrays import Shape
from fastbuf.backends.cuda.arguments import PartSlots, ShufflePhase
from fastbuf.backends.cuda.columns import BatchColumns, Form
from fastbuf.backends.cuda.delivery import FromDevice
from fastbuf.backends.cuda.launches import BoundedCache
from fastbuf.backends.cuda.reader import CudaReader
from fastbuf.backends.cuda.session import queues
from fastbuf.batch import Batch

_SHUFFLE_BYTES = 12  # for each row: its slot, and two links of a `Shuffle`


class DeviceMix:
    """Makes one kind of mixed batch. `handoff` is the first part's for it, and `batches` are each part's."""

    def __init__(
        self, handoff: FromDevice, readers: Sequence[CudaReader], batches: Sequence[BatchLayout]
    ) -> None:
        self.session, self._handoff, self._readers = readers[0].session, handoff, readers
        self._columns: list[BatchColumns] = [
            reader.part_columns(batch, handoff.columns.batch)
            for reader, batch in zip(readers, batches, strict=True)
        ]
        self._forms: BoundedCache[list[Form]] = BoundedCache()

    @queues
    def sample(self, shape: Shape, shares: Sequence[Share], out: Batch | None) -> Batch:
        """It waits for nothing. Whatever the host can refuse, it refuses before any part draws."""
        for share in shares:
            self._readers[share.source].check_part(self._columns[share.source].batch, share)
        form, rows = self._handoff.form(shape), math.prod(shape)
        block, address = self._handoff.take(form, out)
        _order, order = self.session.scratch.block(_SHUFFLE_BYTES * rows)
        first = self._readers[shares[0].source].session
        first.run(
            first.phased("shuffle_mix", rows, len(ShufflePhase), order, rows, shape[-1], shares[0].rows)
        )
        for share, own in zip(shares, self._part_forms(shape, shares), strict=True):
            setup = [
                (setattr, own.memory, "address", address),
                (setattr, own.memory.share.order, "address", order),
            ]
            self._readers[share.source].fill_part(own, setup, share)
        return self._handoff.deliver(block, form, out)

    def _part_forms(self, shape: Shape, shares: Sequence[Share]) -> list[Form]:
        key = (shape, *[(share.source, share.rows) for share in shares])
        if (forms := self._forms.get(key)) is None:
            forms, first, rows = [], 0, math.prod(shape)
            for share in shares:
                form = Form(self._columns[share.source], shape, rows // shape[-1] * share.rows)
                order = Span[Any](0, rows)
                form.memory.share = PartSlots(
                    order, shape[-1], first, share.rows, share.source, len(self._readers)
                )
                forms.append(form)
                first += share.rows
            self._forms.keep(key, forms)
        return forms
