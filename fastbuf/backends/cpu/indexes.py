"""Bring an index up to date with the ring. The cost is in proportion to the rows added since last time."""

from fastbuf._storage.layout import ABSORBED, ACROSS, TRACKS
from fastbuf._storage.structs import Index, State
from fastbuf.backends.cpu.intake import Intake, intake_at
from fastbuf.backends.cpu.lowering.intrinsics import part
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.lowering.pointers import struct_at
from fastbuf.backends.cpu.rows import following, header_of, row_of, state_at
from fastbuf.backends.cpu.tracks import follow_tracks
from fastbuf.backends.cpu.tree import masses, refresh_leaves, refresh_range

index_at = struct_at(Index)


def catch_up(state: int, intake: int, address: int) -> bool:
    s, index = state_at(state), index_at(address)
    if index.kind == TRACKS:
        follow_tracks(s, index)
    else:
        _forget_evicted(s, index)
        _enable_starts(s, intake_at(intake), index)
    index.count = s.count
    index.oldest = s.oldest
    return True


@kernel
def _forget_evicted(s: State, index: Index) -> None:
    first, stop = index.oldest, min(s.oldest, index.count)
    while first < stop:  # twice if they wrap
        low = first % s.capacity
        count = min(stop - first, s.capacity - low)
        for row in range(low, low + count):
            index.valid[row] = False
            masses(index.tree)[row] = 0.0
        refresh_range(index.tree, low, low + count - 1)
        first += count


@kernel
def _enable_starts(s: State, intake: Intake, index: Index) -> None:
    """Each new step completes one window, and an absorbing one all that lead to it.

    Their starts are then valid until they are evicted.
    """
    length, waiting = index.width, 0
    for id_ in range(max(index.count, s.oldest), s.count):
        last = row_of(s, id_)
        header = header_of(s, last)
        recent, seen = part(index.recent, header.env * length, length), index.seen[header.env]
        recent[seen % length] = id_ + 1
        index.seen[header.env] = seen + 1
        absorbs = index.kind == ABSORBED and header.terminated and following(s, last, False) < 0
        most = min(length - 1, seen if index.kind == ACROSS else min(seen, header.step))
        for back in range(0 if absorbs else length - 1, most + 1):
            start = recent[(seen - back) % length] - 1
            if start < s.oldest:
                break
            row = row_of(s, start)
            if index.stride == 1 or header_of(s, row).step % index.stride == 0:
                index.valid[row] = True
                masses(index.tree)[row] = masses(s.tree)[row] if index.weighted else 1.0
                intake.nodes[waiting] = row
                waiting += 1
            if waiting == len(intake.nodes):
                refresh_leaves(index.tree, intake.nodes)
                waiting = 0
        if len(index.tally):
            start = recent[(seen + 1) % length] - 1
            index.completed[header.env] += start >= s.oldest and index.valid[row_of(s, start)]
            index.tally[last] = index.completed[header.env]
    if waiting:
        refresh_leaves(index.tree, part(intake.nodes, 0, waiting))
