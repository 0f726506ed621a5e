"""Growth of the pool's circle of pages, which the host manages for every backend."""

from collections.abc import Sequence
from typing import TypeVar

Page = TypeVar("Page")

# The parts of the error for a pool that cannot grow.
GROWN_BUFFER = "With the observations that it cannot share between steps, the buffer"
SMALLER_POOL = "Lower the capacity, or check that each obs is the previous next_obs and that stacks shift."


def pages_to_add(held: int, needed: int) -> int:
    """Grow by at least an eighth: rare enough to cost nothing, and little enough to waste nothing."""
    return max(needed - held, held // 8)


def widened(pages: Sequence[Page], fresh: Sequence[Page], end: int, page_entries: int) -> list[Page]:
    """A larger circle in which every entry before position `end` is still in its page.

    Page number p, which holds the positions from `p * page_entries`, is `circle[p % len(circle)]`.
    """
    first = (end - 1) // page_entries - len(pages) + 1
    in_order = [*(pages[p % len(pages)] for p in range(first, first + len(pages))), *fresh]
    return [in_order[(slot - first) % len(in_order)] for slot in range(len(in_order))]
