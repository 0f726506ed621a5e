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
_FIXED_OFFSET = offset_of(Shared, "pool_fixed")
_SMALLER_FIXED_POOL = "Pass prepare_capture a smaller pool=: one for each reset held is enough."


class PoolPages:
    """The host assumes that every row needs the pool, until the mirror shows how few did.

    Attributes:
        count: The pages in the pool.
        fixed: Whether no add needs the host, so that one may be captured.
        may_skip: Whether the pool has been fixed at a size that an add may exceed.

    Every method needs the device to be current.
    """

    def __init__(self, layout: Layout, memory: DeviceMemory, mirror: Mirror, address: int) -> None:
        self.count, self.fixed, self.may_skip = 0, not layout.obs, False
        self._layout, self._memory, self._mirror, self._address = layout, memory, mirror, address
        self._per_row = (1 + layout.stacked) * bool(layout.obs)
        self._most = self._pages_for(self._per_row * layout.capacity) if layout.obs else 0
        self._unseen = 0

    def _pages_for(self, entries: int) -> int:
        return -(-entries // self._layout.page_entries) + 1  # entries may start anywhere in a page

    def _suffice(self, more: int) -> bool:
        used = self._mirror.pool_end - self._mirror.pool_start
        return used + more <= (self.count - 1) * self._layout.page_entries or self.count >= self._most

    def _headroom(self, rows: int) -> int:
        layout = self._layout
        ahead = _ADDS_AHEAD * self._per_row * rows
        ring_entries = layout.ring_size // max(layout.obs_size, 1)
        if rows > layout.envs:  # a bulk extend, which had better wait than double the memory
            ahead = min(ahead, ring_entries // 16)
        return max(ahead, min(ring_entries // 128, 1024))

    def reserve(self, rows: int) -> bool:
        """Before an add. False if it may not fit, so that `grow_if_refused` must follow."""
        if self.count >= self._most or self.may_skip:
            return True
        mirror, more = self._mirror, self._per_row * rows
        if not (sure := self._suffice(more)):
            mirror.refresh()
            wanted = self._pages_for(mirror.pool_end - mirror.pool_start + self._headroom(rows))
            self.grow_to(min(wanted, self._most))
            sure = self._suffice(more)
        mirror.pool_end += more
        self._unseen += more
        if 4 * self._unseen >= self._headroom(rows):
            self._unseen = mirror.countdown = 0
        return sure

    def fix(self, entries: int) -> None:
        """Make room for this many entries, or as many as there can be, and grow no more."""
        self._mirror.refresh()
        wanted = min(self._pages_for(entries), self._most)
        self.grow_to(wanted, _SMALLER_FIXED_POOL)
        self.fixed, self.may_skip = True, self.count < self._most
        self._memory.write(self._address + _FIXED_OFFSET, bytes([True]))

    def grow_if_refused(self) -> bool:
        """Wait for the add, and make room for it if it changed nothing for want of pages."""
        self._mirror.refresh()
        return self.grow_to(self._mirror.s.pool.pages_needed)

    def grow_to(self, needed: int, fix: str = pool.SMALLER_POOL) -> bool:
        """The mirror must be fresh."""
        queue, size = self._mirror.s.pool, self._layout.page_size
        self.count = queue.pages.count
        if needed <= queue.pages.count:
            return False
        count = pool.pages_to_add(queue.pages.count, needed)
        self._memory.check_fits(pool.GROWN_BUFFER, count * size, fix)
        block = self._memory.empty(count * size)
        fresh = [Span[int](block + i * size, size) for i in range(count)]
        pages = self._memory.read(queue.pages.address, Span * queue.pages.count)
        circle = table(self._memory, pool.widened(pages, fresh, queue.end, queue.page_entries))
        self._memory.write(self._address + _PAGES_OFFSET, bytes(circle))
        self.count = circle.count
        return True
