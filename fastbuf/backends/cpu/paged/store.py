"""The `PagedStore` of a buffer with paged leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastbuf._storage import inputs
from fastbuf._storage.layout import Layout
from fastbuf._util.host_memory import check_fits
from fastbuf.backends.cpu import store
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.paged import adding
from fastbuf.backends.cpu.paged.pages import FramePages
from fastbuf.backends.cpu.paged.reader import PagedReader


class PagedStore(store.CpuStore):
    def _reader_class(self, layout: Layout) -> Callable[..., Any]:
        # Of compressed frames, nothing is known yet.
        plain = sum(size for k, size in layout.paged.items() if not layout.framings[k].compressed)
        heads = layout.envs * sum(size * layout.stacks[k] for k, size in layout.paged.items())
        rows = layout.nbytes + layout.capacity * plain if self._bulk is self._memory else 0
        check_fits(f"A buffer of capacity {layout.capacity:,}", heads + rows, inputs.SMALLER_BUFFER)
        self.pages = FramePages(layout, self._s, self._memory, self._bulk)
        return partial(PagedReader, self.pages)

    def _adder(self) -> Callable[..., int]:
        return partial(compiled(adding.add), self.pages.address)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.pages.nbytes

    def reserve_pages(self, count: int) -> None:
        super().reserve_pages(count)
        self.pages.grow()
