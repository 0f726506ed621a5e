"""Choose the steps of a batch of sequences, and blank those that are padding."""

from fastbuf._storage.layout import IDS, INSIDE, WEIGHT
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes, intake_at, read_outputs, tuple_items
from fastbuf.backends.cpu.lowering.intrinsics import as_flags, as_float32s, as_ints, part, prefetch, zero
from fastbuf.backends.cpu.rows import header_of, row_of, state_at
from fastbuf.backends.cpu.sampling import count_draws, draw


def choose_sequences(state: int, intake: int, arrays: int, address: int, kind: int, beta: float) -> bool:
    """Draw starts from the index at `address`, or from all rows if that is 0, and follow their links.

    Padding gets the id of its start for now, so that the gather needs to know nothing of it.
    """
    s, outputs = state_at(state), intake_at(intake).outputs
    read_outputs(intake_at(intake), arrays)
    ids, weights = as_ints(outputs[IDS]), as_float32s(outputs[WEIGHT])
    valid = as_flags(array_bytes(tuple_items(arrays)[len(outputs)], 1))
    is_first = as_flags(array_bytes(tuple_items(arrays)[len(outputs) + 1], 1))
    draws, length = len(weights), len(ids) // len(weights)
    tree = index_at(address).tree if address else s.tree
    if not draw(s, intake_at(intake), tree, part(ids, 0, draws), weights, beta):
        return False
    count_draws(s, draws, draws)

    for i in range(draws - 1, -1, -1):
        ids[i * length] = ids[i]
        valid[i * length] = True
        prefetch(s.rows, row_of(s, ids[i * length]) * s.row_size)
    # All sequences take a step before any takes the next, so that their cache misses overlap.
    for t in range(length):
        for at in range(t, len(ids), length):
            header = header_of(s, row_of(s, ids[at]))
            if t and kind == INSIDE and header.step == 0:
                valid[at] = False
            is_first[at] = valid[at] and header.step == 0
            if t + 1 < length:
                valid[at + 1] = valid[at] and header.next != 0
                ids[at + 1] = ids[at] + header.next if valid[at + 1] else ids[at - t]
                prefetch(s.rows, row_of(s, ids[at + 1]) * s.row_size)
    return True


def blank_padding(intake: int, arrays: int) -> bool:
    """Give the steps that are not valid zeros, and the id -1."""
    outputs = intake_at(intake).outputs
    read_outputs(intake_at(intake), arrays)
    valid = as_flags(array_bytes(tuple_items(arrays)[len(outputs)], 1))
    for column in range(WEIGHT + 1, len(outputs)):
        size = len(outputs[column]) // len(valid)
        for at in range(len(valid)):
            if not valid[at]:
                zero(part(outputs[column], at * size, size))
    for at in range(len(valid)):
        if not valid[at]:
            as_ints(outputs[IDS])[at] = -1
    return True
