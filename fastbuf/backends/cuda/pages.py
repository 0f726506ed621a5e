"""Keep the pool large enough for adds whose need for it only the device can know."""

from fastbuf._storage import pool
from fastbuf._storage.layout import Layout
from fastbuf._storage.state import table
from fastbuf._storage.structs import Span, offset_of
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import Shared
from fastbuf.backends.cuda.mirror import Mirror

# The host may run this many adds ahead of the device before it has to wait.
_ADDS_AHEAD = 8
_PAGES_OFFSET = offset_of(Shared, "s.pool.pages")


class Pages:
    """The host assumes that every row needs the pool, until the mirror shows how few did.

    Every method needs the device to be current.
    """

    def __init__(self, layout: Layout, memory: DeviceMemory, mirror: Mirror, address: int) -> None:
        self._layout, self._memory, self._mirror = layout, memory, mirror
        self._address = address + _PAGES_OFFSET
        self._per_row = (1 + layout.stacked) * bool(layout.obs)
        self._most = self._pages_for(self._per_row * layout.capacity) if layout.obs else 0
        self._unseen = 0

    def _pages_for(self, entries: int) -> int:
        return -(-entries // self._layout.page_entries) + 1  # entries may start anywhere in a page

    def _suffice(self, more: int) -> bool:
        queue = self._mirror.s.pool
        return queue.pages.count >= min(
            self._pages_for(self._mirror.pool_end + more - queue.start), self._most
        )

    def _headroom(self, rows: int) -> int:
        layout = self._layout
        ahead = _ADDS_AHEAD * self._per_row * rows
        ring_entries = layout.ring_size // max(layout.obs_size, 1)
        if rows > layout.envs:  # a bulk extend, which had better wait than double the memory
            ahead = min(ahead, ring_entries // 16)
        return max(ahead, min(ring_entries // 128, 1024))

    def reserve(self, rows: int) -> bool:
        """Before an add. False if it may not fit, so that `grow_if_refused` must follow."""
        if not self._suffice(self._per_row * rows):
            self._mirror.refresh()
            queue = self._mirror.s.pool
            self.grow_to(min(self._pages_for(queue.end - queue.start + self._headroom(rows)), self._most))
        sure = self._suffice(self._per_row * rows)
        self._mirror.pool_end += self._per_row * rows
        return sure

    def after_add(self, rows: int) -> None:
        self._unseen += self._per_row * rows
        if (
            self._unseen
            and 4 * self._unseen >= self._headroom(rows)
            and self._mirror.s.pool.pages.count < self._most
        ):
            self._unseen = 0
            self._mirror.request()

    def grow_if_refused(self) -> bool:
        """Wait for the add, and make room for it if it changed nothing for want of pages."""
        self._mirror.refresh()
        return self.grow_to(self._mirror.s.pool.pages_needed)

    def grow_to(self, needed: int) -> bool:
        """The mirror must be fresh."""
        queue, size = self._mirror.s.pool, self._layout.page_size
        if needed <= queue.pages.count:
            return False
        count = pool.pages_to_add(queue.pages.count, needed)
        self._memory.check_fits(pool.GROWN_BUFFER, count * size, pool.SMALLER_POOL)
        block = self._memory.empty(count * size)
        fresh = [Span[int](block + i * size, size) for i in range(count)]
        pages = self._memory.read(queue.pages.address, Span * queue.pages.count)
        circle = table(self._memory, pool.widened(pages, fresh, queue.end, queue.page_entries))
        self._memory.write(self._address, bytes(circle))
        queue.pages = circle
        return True
