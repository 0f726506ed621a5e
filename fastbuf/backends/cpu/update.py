"""Change rows that are already held: overwrite their fields or priorities, or evict them all."""

from fastbuf._storage.layout import IDS, PRIORITY, REWARD
from fastbuf._storage.structs import Index, Span, State
from fastbuf.backends.cpu.intake import (
    HostInput,
    Intake,
    count_items,
    intake_at,
    priority_of,
    read_inputs,
    value_of,
)
from fastbuf.backends.cpu.lowering.intrinsics import as_float32s, as_ints, copy, part, prefetch
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.paged.queues import as_refs, encoded, transfer
from fastbuf.backends.cpu.rows import header_of, row_bytes, row_of, state_at
from fastbuf.backends.cpu.tree import mass_of, masses, refresh_leaves, refresh_range


def update(state: int, intake: int, inputs: Object, described: bool) -> bool:
    """Write the given columns to the given ids, in order, so that the last duplicate wins."""
    s, sources = state_at(state), intake_at(intake).sources
    rows = count_items(intake_at(intake), inputs, IDS, described)
    if rows < 0 or not read_inputs(intake_at(intake), inputs, rows, True, described):
        return False
    ids, priority = as_ints(sources[IDS].data), sources[PRIORITY]
    stale = 0
    for i in range(rows):
        if not -1 <= ids[i] < s.count:
            return False
        if priority.given and not (s.prioritized and priority_of(priority, i) <= s.priority_limit):
            return False
        stale += 0 <= ids[i] < s.oldest
    s.stale_updates += stale
    if priority.given:
        _update_priorities(s, intake_at(intake), ids, priority)
        for k in range(len(s.indexes)):
            if s.indexes[k].weighted:
                _update_starts(s, intake_at(intake), s.indexes[k], ids)
    else:
        _update_fields(s, sources, ids)
    return True


@kernel
def _update_fields(s: State, sources: Span[HostInput], ids: Span[int]) -> None:
    for i in range(len(ids)):
        if ids[i] < s.oldest:
            continue
        row = row_of(s, ids[i])
        for k in range(len(s.plain)):
            leaf = s.plain[k]
            source, target = sources[leaf.column], part(row_bytes(s, row), leaf.offset, leaf.size)
            if source.given and leaf.varies:  # the store has compared the sizes
                transfer(as_refs(target)[0], encoded(value_of(source, i, 8)), True)
            elif source.given:
                copy(target, value_of(source, i, leaf.size))
        if len(s.obs) and sources[REWARD].given:
            header_of(s, row).reward = as_float32s(value_of(sources[REWARD], i, 4))[0]


@kernel
def _update_priorities(s: State, intake: Intake, ids: Span[int], source: HostInput) -> None:
    tree, leaves, largest = s.tree, masses(s.tree), 0.0
    for first in range(0, len(ids), len(intake.nodes)):
        held, stop = 0, min(first + len(intake.nodes), len(ids))
        for i in range(first, stop):  # the masses are worked out while their places arrive
            if ids[i] >= s.oldest:
                row = row_of(s, ids[i])
                prefetch(tree.priorities, row)
                prefetch(leaves, row)
                intake.nodes[held] = row
                intake.numbers[i - first] = mass_of(s, priority_of(source, i))
                held += 1
        for i in range(first, stop):
            if ids[i] >= s.oldest:
                row, priority = row_of(s, ids[i]), priority_of(source, i)
                tree.priorities[row], leaves[row] = priority, intake.numbers[i - first]
                largest = max(largest, priority)
        refresh_leaves(tree, part(intake.nodes, 0, held))
    if largest > s.max_priority:
        for i in range(len(ids)):  # read back, because a duplicate that lost was never stored
            if ids[i] >= s.oldest:
                s.max_priority = max(s.max_priority, tree.priorities[row_of(s, ids[i])])


@kernel
def _update_starts(s: State, intake: Intake, index: Index, ids: Span[int]) -> None:
    """Copy the new masses of those rows that start a window."""
    waiting = 0
    for i in range(len(ids)):
        if ids[i] >= s.oldest and index.valid[row_of(s, ids[i])]:
            row = intake.nodes[waiting] = row_of(s, ids[i])
            masses(index.tree)[row] = masses(s.tree)[row]
            waiting += 1
        if waiting == len(intake.nodes) or i == len(ids) - 1:
            refresh_leaves(index.tree, part(intake.nodes, 0, waiting))
            waiting = 0


def set_alpha(state: int, alpha: float, limit: float) -> bool:
    """Work out the mass of every held row anew."""
    s = state_at(state)
    s.alpha, s.priority_limit = alpha, limit
    for id_ in range(s.oldest, s.count):
        masses(s.tree)[row_of(s, id_)] = mass_of(s, s.tree.priorities[row_of(s, id_)])
    refresh_range(s.tree, 0, s.capacity - 1)
    for k in range(len(s.indexes)):
        index = s.indexes[k]
        if index.weighted:
            for row in range(s.capacity):
                masses(index.tree)[row] = masses(s.tree)[row] if index.valid[row] else 0.0
            refresh_range(index.tree, 0, s.capacity - 1)
    return True


def clear(state: int) -> bool:
    """Evict every row and end every episode."""
    s = state_at(state)
    if s.prioritized and s.count > s.oldest:
        first, last = row_of(s, s.oldest), row_of(s, s.count - 1)
        if first > last:
            first, last = 0, s.capacity - 1
        for row in range(first, last + 1):
            s.tree.priorities[row] = 0.0
            masses(s.tree)[row] = 0.0
        refresh_range(s.tree, first, last)
    for env in range(len(s.heads)):
        s.heads[env].open = False
    s.oldest = s.count
    s.origin = s.oldest - s.oldest % s.capacity
    s.pool.start = s.pool.end
    return True
