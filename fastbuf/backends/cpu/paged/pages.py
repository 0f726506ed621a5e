"""The memory of the paged leaves, which the host manages."""

import ctypes

import numpy as np

from fastbuf._storage.layout import CACHE_LINE, Layout
from fastbuf._storage.state import table
from fastbuf._storage.structs import FrameRef, Leaf, Span, State
from fastbuf._util import lz4
from fastbuf._util.host_memory import check_growth
from fastbuf._util.options import size_text
from fastbuf.arrays import Array
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.mapped import MappedMemory
from fastbuf.backends.cpu.paged.adding import LEAST_GROWTH, PAGE_HEADER
from fastbuf.backends.cpu.paged.shuffles import shuffles
from fastbuf.backends.cpu.paged.structs import Page, Paged, PagedLeaf, Queue

# The end of a page wastes half a frame, so a page has many. But a small buffer gets small pages.
_PAGE_BYTES = 1 << 18
_PAGE_ROWS = 32
_LEAST_PAGES = 256


class FramePages:
    """See `fastbuf._storage.protocol.Pages`. `bulk` is the memory that the ring is in."""

    def __init__(self, layout: Layout, s: State, memory: HostMemory, bulk: HostMemory | MappedMemory) -> None:
        self._bulk, self._in_memory, self._fixed = bulk, bulk is memory, layout.nbytes
        self.numbers = {k: number for number, k in enumerate(layout.paged)}
        leaves = [_new_leaf(layout, k, memory) for k in layout.paged]
        stack, frame = max(x.frames * x.frame for x in leaves), max(layout.paged.values())
        others = [
            Leaf(x.column, 0, 0, 0, x.next_column) if k in layout.paged else x
            for k, x in enumerate(layout.obs)
        ]
        self.struct = p = Paged(table(memory, leaves), table(memory, others))
        self.leaves, self.address = leaves, ctypes.addressof(p)
        p.first, p.second, p.packed = (Span(memory.empty(size), size) for size in (stack, stack, frame))
        p.planes = Span(memory.empty(8 * max(layout.stacks)), max(layout.stacks))
        if any(leaf.compressed for leaf in leaves):
            p.encode, p.decode = lz4.addresses()
        row = sum(layout.paged.values())
        rows = max(1, min(max(_PAGE_BYTES // row, _PAGE_ROWS), layout.capacity // _LEAST_PAGES))
        self._page_size = -(-(PAGE_HEADER + rows * row) // CACHE_LINE) * CACHE_LINE
        for queue in (p.rows, p.pool):
            queue.page, queue.page_capacity, queue.count = bulk.empty(self._page_size), rows * row, 1
            page = Page.from_address(queue.page)
            page.next, page.last = queue.page, -1
        head_obs = _view(s.head_obs.address, s.head_obs.count).reshape(layout.envs, -1)
        for k, leaf in zip(layout.paged, leaves, strict=True):
            refs = self._head_refs(leaf, 0, layout.envs).view(np.uint8).reshape(layout.envs, -1)
            head_obs[:, layout.obs[k].obs_offset :][:, : layout.obs[k].size] = refs

    @property
    def nbytes(self) -> int:
        pages = self.struct.rows.count + self.struct.pool.count
        return pages * self._page_size + sum(leaf.heads.count for leaf in self.leaves)

    def grow(self) -> None:
        """Add the pages that the last add lacked."""
        for queue in (self.struct.rows, self.struct.pool):
            if queue.missing:
                self._grow(queue, queue.missing)

    def _grow(self, queue: Queue, missing: int) -> None:
        """New pages go right after the one being written, which is where the oldest frames begin."""
        count, size = max(missing, queue.count // LEAST_GROWTH), self._page_size
        if self._in_memory:
            fix = "Its frames do not compress enough for this capacity. Lower it, or pass storage_dir."
            what, held = "With the frames that it holds, the buffer", self._fixed + self.nbytes
            check_growth(what, held, count * size, fix)
        block, current = self._bulk.empty(count * size), Page.from_address(queue.page)
        for address in range(block, block + count * size, size):
            page = Page.from_address(address)
            page.next, page.last = address + size, -1
        page.next = current.next
        current.next, queue.count, queue.missing = block, queue.count + count, 0

    def read(self, refs: Array) -> Array:
        pieces = [ctypes.string_at(address, size) for address, size in refs.reshape(-1, 2).tolist() if size]
        return np.frombuffer(b"".join(pieces), np.uint8)

    def append(self, pooled: bool, owners: Array, sizes: Array, data: Array) -> Array:
        queue, ends = self.struct.pool if pooled else self.struct.rows, sizes.cumsum(dtype=np.int64)
        starts, refs, first = ends - sizes, np.zeros((len(sizes), 2), np.int64), 0
        while first < len(sizes):
            stop = int(ends.searchsorted(starts[first] + queue.page_capacity - queue.used, "right"))
            page = Page.from_address(queue.page)
            if stop == first:
                if page.next == queue.page or Page.from_address(page.next).last >= 0:
                    self._grow(queue, 1)
                queue.page, queue.used = page.next, 0
                continue
            piece, address = data[starts[first] : ends[stop - 1]], queue.page + PAGE_HEADER + queue.used
            _view(address, len(piece))[:] = piece
            refs[first:stop, 0] = starts[first:stop] + (address - int(starts[first]))
            page.last = max(page.last, int(owners[stop - 1]))
            queue.used += len(piece)
            first = stop
        refs[:, 1] = sizes
        refs[sizes == 0] = 0
        return refs

    def put_heads(self, leaf: int, env: int, data: Array) -> Array:
        own = self.leaves[self.numbers[leaf]]
        size = own.frames * own.frame
        _view(own.heads.address, own.heads.count)[env * size :][: len(data)] = data
        return self._head_refs(own, env, len(data) // size)

    @staticmethod
    def _head_refs(leaf: PagedLeaf, env: int, count: int) -> Array:
        refs = np.empty(count * leaf.frames, FrameRef)
        frames = np.arange(env * leaf.frames, (env + count) * leaf.frames, dtype=np.int64)
        refs["address"] = leaf.heads.address + leaf.frame * frames
        refs["size"] = leaf.frame
        return refs.view(np.int64).reshape(-1, 2)


def _new_leaf(layout: Layout, k: int, memory: HostMemory) -> PagedLeaf:
    place, frame, (frames, _, compressed, *_) = layout.obs[k], layout.paged[k], layout.framings[k]
    if compressed and frame > lz4.MAX_BYTES:
        raise ValueError(f"compress takes frames of up to {size_text(lz4.MAX_BYTES)}. Split the observation.")
    size = layout.envs * frames * frame
    code = shuffles(frames, place.run, frame // place.run) if place.run else (0, 0)
    return PagedLeaf(place, frames, frame, compressed, Span(memory.zeros(size), size), *code)


# One type for all sizes: np.ctypeslib would make one for each, which ctypes keeps for good.
_Memory = ctypes.c_uint8 * 2**48


def _view(address: int, size: int) -> Array:
    return np.frombuffer(memoryview(_Memory.from_address(address)), np.uint8, size)
