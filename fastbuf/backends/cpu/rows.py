"""Find things in the ring, the heads and the pool."""

import ctypes

from fastbuf._storage.layout import CACHE_LINE, IS_PLACEHOLDER, IS_TRUNCATED
from fastbuf._storage.structs import Bytes, Header, Leaf, Span, State
from fastbuf.backends.cpu.lowering.intrinsics import as_float32s, part, prefetch
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.lowering.pointers import struct_at, viewer

HEADER_SIZE = ctypes.sizeof(Header)
PREFETCHED_BYTES = 512

state_at = struct_at(State)
_as_headers = viewer(Header)


@kernel
def row_of(s: State, id_: int) -> int:
    """The row of a held id."""
    row = id_ - s.origin
    return row - s.capacity if row >= s.capacity else row


@kernel
def id_of(s: State, row: int) -> int:
    """The id that a held row has."""
    id_ = s.origin + row
    return id_ + s.capacity if id_ < s.oldest else id_


@kernel
def row_after(s: State, row: int, distance: int) -> int:
    row += distance
    return row - s.capacity if row >= s.capacity else row


@kernel
def bytes_from(data: Bytes, offset: int) -> Bytes:
    return part(data, offset, len(data) - offset)


@kernel
def row_bytes(s: State, row: int) -> Bytes:
    return part(s.rows, row * s.row_size, s.row_size)


@kernel
def header_of(s: State, row: int) -> Header:
    return header_at(s.rows, row * s.row_size)


@kernel
def header_at(ring: Bytes, offset: int) -> Header:
    header: Header = _as_headers(part(ring, offset, HEADER_SIZE))[0]
    return header


@kernel
def following(s: State, row: int, across: bool) -> int:
    """The row of the env's next step, or -1 if there is none or, unless `across`, it starts an episode."""
    if header_of(s, row).next == 0:
        return -1
    row = row_after(s, row, header_of(s, row).next)
    return row if across or header_of(s, row).step else -1


@kernel
def is_truncated(header: Header) -> bool:
    return header.marks & IS_TRUNCATED != 0


@kernel
def has_next(header: Header) -> bool:
    return header.marks & IS_PLACEHOLDER == 0


@inlined
def return_goes_on(header: Header, later: Header) -> bool:
    """Whether a return takes in the env's next step. A placeholder's helps only if it is terminated."""
    if not header.terminated | header.marks | later.marks:  # as for most steps
        return later.step != 0
    return later.step > 0 and not (header.terminated | header.marks) and (later.terminated or has_next(later))


@kernel
def prefetch_row(s: State, row: int, size: int) -> None:
    """Ask for the first bytes of a row. The hardware follows on by itself in a long one."""
    prefetch_bytes(s.rows, row * s.row_size, min(size, PREFETCHED_BYTES))


@kernel
def prefetch_bytes(ring: Bytes, start: int, size: int) -> None:
    offset, stop = start & -CACHE_LINE, start + size
    while offset < stop:
        prefetch(ring, offset)
        offset += CACHE_LINE


@kernel
def head_obs(s: State, env: int) -> Bytes:
    """The next_obs of an env's newest step."""
    return part(s.head_obs, env * s.obs_size, s.obs_size)


@kernel
def pool_entry(s: State, position: int) -> Bytes:
    page = s.pool.pages[position // s.pool.page_entries % len(s.pool.pages)]
    return part(page, position % s.pool.page_entries * s.obs_size, s.obs_size)


@kernel
def history_of(leaf: Leaf, k: int) -> tuple[int, int, int]:
    """The start, width and steps of a leaf's term k. A plain stack is one term."""
    if len(leaf.terms):
        return leaf.terms[k].start, leaf.terms[k].width, leaf.terms[k].steps
    return 0, leaf.frame, leaf.frames


@kernel
def rewards_of(s: State, row: int) -> Span[float]:
    rewards: Span[float] = as_float32s(part(row_bytes(s, row), s.rewards.offset, s.rewards.size))
    return rewards
