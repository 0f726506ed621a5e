"""The memory of the paged leaves, which the host manages."""

import ctypes

import numpy as np

from fastbuf._storage import varying
from fastbuf._storage.layout import CACHE_LINE, REF_BYTES, Layout
from fastbuf._storage.state import table
from fastbuf._storage.structs import FrameRef, Leaf, Span, State
from fastbuf._util import lz4
from fastbuf._util.host_memory import check_growth
from fastbuf._util.options import size_text
from fastbuf.arrays import Array
from fastbuf.backends.cpu.allocation import HostMemory
from fastbuf.backends.cpu.lowering.jit import compiled
from fastbuf.backends.cpu.mapped import MappedMemory, give_back
from fastbuf.backends.cpu.paged import collating, queues
from fastbuf.backends.cpu.paged.adding import LEAST_GROWTH
from fastbuf.backends.cpu.paged.queues import Page, Queue
from fastbuf.backends.cpu.paged.shuffles import shuffles
from fastbuf.backends.cpu.paged.structs import Paged, PagedLeaf

# A page is a part of its queue, within these sizes. But a small buffer starts with smaller ones.
_LEAST_PAGE_BYTES, _MOST_PAGE_BYTES = 1 << 18, 1 << 24
_LEAST_PAGES = 256
# Free pages beyond this part of a queue are given back.
_SPARE_PART = 20


class FramePages:
    """See `fastbuf._storage.protocol.Pages`. `bulk` is the memory that the ring is in."""

    def __init__(self, layout: Layout, s: State, memory: HostMemory, bulk: HostMemory | MappedMemory) -> None:
        self._bulk, self._fixed = bulk, layout.nbytes
        # A page is freed only as a whole, so values that may get shorter need smaller ones.
        self._pages = _LEAST_PAGES if layout.varying else LEAST_GROWTH
        self.numbers = {k: number for number, k in enumerate(layout.paged)}
        in_obs = [k for k in layout.paged if k < len(layout.obs)]
        self._heads = {k: _new_heads(layout, k) for k in in_obs}
        self.leaves = leaves = [_new_leaf(layout, k, self._heads.get(k)) for k in layout.paged]
        others = [
            Leaf(x.column, 0, 0, 0, x.next_column) if k in layout.paged else x
            for k, x in enumerate(layout.obs + layout.plain)
        ]
        others_of = (table(memory, some) for some in (others[: len(layout.obs)], others[len(layout.obs) :]))
        self.struct = p = Paged(table(memory, leaves), len(in_obs), *others_of)
        self.address = ctypes.addressof(p)
        stack, frame = max(x.frames * x.frame for x in leaves), max(layout.paged.values())
        p.first, p.second, p.packed = (Span(memory.empty(size), size) for size in (stack, stack, frame))
        p.planes = Span(memory.empty(8 * (frames := max(x.frames for x in leaves))), frames)
        if layout.compressed:
            p.encode, p.decode = lz4.addresses()
        row = sum(size or CACHE_LINE for size in layout.paged.values())
        p.least_page = min(row * max(layout.capacity // _LEAST_PAGES, 1), _LEAST_PAGE_BYTES)
        for queue in (p.rows, p.pool):
            queue.page, queue.capacity = self._new_page(p.least_page), p.least_page
            Page.from_address(queue.page).next = queue.page
        head_obs = view(s.head_obs.address, s.head_obs.count).reshape(layout.envs, layout.obs_size)
        for k, heads in self._heads.items():
            refs = self._references(k, heads).reshape(layout.envs, -1)
            head_obs[:, layout.obs[k].obs_offset :][:, : layout.obs[k].size] = refs

    @property
    def nbytes(self) -> int:
        heads = (sum(map(len, x)) if x.dtype == object else x.nbytes for x in self._heads.values())
        return self.struct.rows.capacity + self.struct.pool.capacity + sum(heads)

    def grow(self) -> None:
        """Add the pages that the last add lacked."""
        for queue in (self.struct.rows, self.struct.pool):
            if queue.missing:
                self._grow(queue, queue.missing)

    def _grow(self, queue: Queue, missing: int) -> None:
        """New pages go right after the one being written, which is where the oldest values begin."""
        size = min(max((queue.capacity + missing) // self._pages, self.struct.least_page), _MOST_PAGE_BYTES)
        count = max(-(-missing // size), queue.capacity // LEAST_GROWTH // size)
        if isinstance(self._bulk, HostMemory):
            held = self._fixed + self.struct.rows.capacity + self.struct.pool.capacity
            fix = "Its frames do not compress enough" if self.struct.encode else "Its values are too large"
            fix += " for this capacity. Lower it, or pass storage_dir."
            check_growth("With what it holds, the buffer", held, count * size, fix)
        current = Page.from_address(queue.page)
        for _ in range(count):
            Page.from_address(address := self._new_page(size)).next = current.next
            current.next, queue.capacity = address, queue.capacity + size
        queue.missing = 0

    def _new_page(self, size: int) -> int:
        address = self._bulk.empty(size + ctypes.sizeof(Page)) + size
        page = Page.from_address(address)
        page.last, page.capacity = -1, size
        return address

    def trim(self, s: State) -> None:
        """Give back most free pages, so that memory follows values that get shorter. A file keeps its own."""
        if not isinstance(self._bulk, HostMemory):
            return
        for queue, oldest in ((self.struct.rows, s.oldest), (self.struct.pool, s.pool.start)):
            before = Page.from_address(queue.page)
            spare = max(queue.capacity // _SPARE_PART, 2 * self.struct.least_page)
            while (address := before.next) != queue.page and (
                page := Page.from_address(address)
            ).last < oldest:
                if page.capacity <= spare:
                    before, spare = page, spare - page.capacity
                else:
                    before.next, queue.capacity = page.next, queue.capacity - page.capacity
                    give_back(held := range(address - page.capacity, address))
                    self._bulk.free(held.start)

    def read(self, refs: Array) -> Array:
        data: Array = collating.concatenated(refs.view(np.uint8).reshape(-1, REF_BYTES).copy()).values
        return data

    def append(self, pooled: bool, owners: Array, refs: Array) -> None:
        queue = self.struct.pool if pooled else self.struct.rows
        page = Page.from_address(queue.page)
        missing = int(refs["size"].sum(dtype=np.int64)) - (page.capacity - queue.used)
        while page.next != queue.page and (page := Page.from_address(page.next)).last < 0:
            missing -= page.capacity
        if missing > 0:
            self._grow(queue, missing)
        compiled(queues.append_all)(ctypes.addressof(queue), refs.view(np.uint8), owners)

    def put_heads(self, leaf: int, env: int, data: Array) -> Array:
        data = data.reshape(-1, *self._heads[leaf].shape[1:])
        (heads := self._heads[leaf][env : env + len(data)])[:] = data
        return self._references(leaf, heads)

    def _references(self, leaf: int, heads: Array) -> Array:
        """To some of a leaf's heads, as bytes."""
        if heads.dtype == object:
            return collating.references(heads)
        own = self.leaves[self.numbers[leaf]]
        refs = np.zeros(len(heads) * own.frames, FrameRef)
        refs["address"] = heads.ctypes.data + own.frame * np.arange(len(refs), dtype=np.int64)
        refs["size"] = own.frame
        return refs.view(np.uint8)


def _new_heads(layout: Layout, k: int) -> Array:
    if frame := layout.paged[k]:
        return np.zeros((layout.envs, layout.stacks[k] * frame), np.uint8)
    heads = np.empty(layout.envs, object)
    heads[:] = [varying.EMPTY] * layout.envs
    return heads


def _new_leaf(layout: Layout, k: int, heads: Array | None) -> PagedLeaf:
    place, frame = (layout.obs + layout.plain)[k], layout.paged[k]
    if frame > lz4.MAX_BYTES:
        raise ValueError(
            f"compress and frame_axis=-1 take frames of up to {size_text(lz4.MAX_BYTES)}. Split the field."
        )
    code = shuffles(place.frames, place.run, frame // place.run) if place.run else (0, 0)
    own = Span[int]() if heads is None else Span[int](heads.ctypes.data, heads.nbytes)
    return PagedLeaf(place, place.frames, frame, k in layout.compressed, own, *code)


# One type for all sizes: np.ctypeslib would make one for each, which ctypes keeps for good.
_Memory = ctypes.c_uint8 * 2**48


def view(address: int, size: int) -> Array:
    return np.frombuffer(memoryview(_Memory.from_address(address)), np.uint8, size)
