"""The `PagedStore` of a buffer with paged leaves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbuf._storage import inputs
from fastbuf._storage.layout import FIRST_FIELD, REF_BYTES, Layout
from fastbuf._storage.protocol import Columns
from fastbuf._storage.schema import ONLY_FIELDS
from fastbuf._storage.structs import FrameRef, Leaf
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cpu import store
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.paged import adding
from fastbuf.backends.cpu.paged.pages import FramePages, view
from fastbuf.backends.cpu.paged.reader import PagedReader


class PagedStore(store.CpuStore):
    def _reader_class(self, layout: Layout) -> Callable[..., Any]:
        # Of compressed frames and of values that vary, nothing is known yet.
        plain = sum(size for k, size in layout.paged.items() if k not in layout.compressed)
        heads = layout.envs * sum(layout.paged.get(k, 0) * frames for k, frames in enumerate(layout.stacks))
        rows = layout.nbytes + layout.capacity * plain if self._bulk is self._memory else 0
        check_fits(f"A buffer of capacity {layout.capacity:,}", heads + rows, inputs.SMALLER_BUFFER)
        self.pages = FramePages(layout, self._s, self._memory, self._bulk)
        return partial(PagedReader, self.pages)

    def _adder(self) -> Callable[..., int]:
        return partial(compiled(adding.add), self.pages.address)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.pages.nbytes

    def add_one(self, values: Columns) -> int:
        return int(self._add_varying(values, (), 0)[0]) if self._layout.varying else super().add_one(values)

    def add(self, values: Columns, rows: int, env: int) -> Array:
        return (
            self._add_varying(values, (rows,), env)
            if self._layout.varying
            else super().add(values, rows, env)
        )

    def _add_varying(self, values: Columns, shape: Shape, env: int) -> Array:
        """The kernel trusts such values, and swaps some with the heads. So it gets arrays of our own."""
        values = inputs.convert_varying(self._layout, values, shape)
        ids = super().add(values, shape[0], env) if shape else np.array([super().add_one(values)])
        self.pages.trim(self._s)
        return ids

    def update(self, ids: object, fields: Sequence[object]) -> None:
        layout, ids = self._layout, inputs.read_integers("ids", ids).copy()
        inputs.check_issued(ids, self.held())
        values = inputs.convert_varying(layout, (*ONLY_FIELDS, *fields), ids.shape)
        for k, leaf in enumerate(layout.plain, len(layout.obs)):
            if k in layout.paged and values[leaf.column] is not None:
                self._check_update(leaf, ids.reshape(-1), values[leaf.column])
        super().update(ids, values[FIRST_FIELD:])

    def _check_update(self, leaf: Leaf, ids: Array, values: Array) -> None:
        """Values lie back to back in the order of their adds, so only one of the same size has room."""
        name, s = self._layout.inputs[leaf.column].name, self._s
        if not leaf.varies:
            raise ValueError(
                f"{name} is compressed, so a new value might not fit where the old one lies. Leave it out of "
                "compress, or add the changed record as a new one."
            )
        held = ids >= s.oldest
        ring = view(s.rows.address, s.rows.count).reshape(s.capacity, s.row_size)
        refs = ring[ids[held] % s.capacity, leaf.offset : leaf.offset + REF_BYTES].reshape(-1).view(FrameRef)
        if (changed := refs["size"] != np.array([len(value) for value in values[held]], np.int64)).any():
            raise ValueError(
                f"update cannot change a length, but the new {name} of id {ids[held][changed][0]} takes more "
                "or fewer bytes than the old. Keep its length, or add the changed row as a new one."
            )

    def reserve_pages(self, count: int) -> None:
        super().reserve_pages(count)
        self.pages.grow()
