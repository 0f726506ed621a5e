"""Find an env's steps by their place among its steps, in constant time however uneven the envs are.

The hash table's first choice of slot is `place * envs + env`, so envs that keep pace never collide.
"""

from fastbuf._storage.structs import Index, State
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.rows import has_next, header_of, row_of

_SCRAMBLE = 0x1E3779B97F4A7C15


@kernel
def _env_of(index: Index, key: int) -> int:
    return key & ((1 << index.env_bits) - 1)


@kernel
def _first_slot(index: Index, key: int) -> int:
    return ((key >> index.env_bits) * len(index.seen) + _env_of(index, key)) & (len(index.slots) - 1)


@kernel
def _next_slot(index: Index, key: int, slot: int) -> int:
    return (slot + ((key * _SCRAMBLE) >> 32 | 1)) & (len(index.slots) - 1)


@kernel
def row_at(s: State, index: Index, key: int) -> int:
    """The row of a step that is held."""
    if len(index.slots) == 0:
        return row_of(s, (key >> index.env_bits) - 1)
    slot = _first_slot(index, key)
    while index.slots[slot] == 0 or index.tracks[index.slots[slot] - 1].key != key:
        slot = _next_slot(index, key, slot)
    return index.slots[slot] - 1


@kernel
def likely_row(s: State, index: Index, row: int, steps: int) -> int:
    """Where `hop` leads if all envs keep pace. Otherwise just some row."""
    guess = row + steps * len(index.seen)
    guess += s.capacity * ((guess < 0) - (guess >= s.capacity))
    return guess if 0 <= guess < s.capacity else row


@kernel
def keeps_pace(s: State, index: Index) -> bool:
    """Whether `likely_row` is right for all held steps."""
    return len(index.slots) == 0 or index.stray <= s.oldest


@kernel
def hop(s: State, index: Index, row: int, steps: int) -> int:
    """The row of the same env's held step that is so many later, or earlier if negative."""
    guess = likely_row(s, index, row, steps)
    if keeps_pace(s, index):
        return guess
    key = index.tracks[row].key + (steps << index.env_bits)
    return guess if index.tracks[guess].key == key else row_at(s, index, key)


@kernel
def steps_before(index: Index, row: int) -> int:
    """How many earlier steps of its env are held."""
    key = index.tracks[row].key
    return (key >> index.env_bits) - 1 - index.gone[_env_of(index, key)]


@kernel
def steps_after(index: Index, row: int) -> int:
    """How many later steps of its episode are stored."""
    track = index.tracks[row]
    return (
        track.later
        if track.later >= 0
        else index.seen[_env_of(index, track.key)] - (track.key >> index.env_bits)
    )


@kernel
def ends_on_placeholder(s: State, index: Index, row: int) -> bool:
    """Whether the next_obs of its episode's last stored step is one."""
    return s.placeholders > 0 and not has_next(header_of(s, hop(s, index, row, steps_after(index, row))))


@kernel
def follow_tracks(s: State, index: Index) -> None:
    """Catch up."""
    if len(index.slots):
        for id_ in range(index.oldest, min(s.oldest, index.count)):
            track = index.tracks[id_ % s.capacity]
            index.gone[_env_of(index, track.key)] = track.key >> index.env_bits
            index.slots[track.slot] = 0
    else:  # the places of a single env follow from its ids
        index.gone[0], index.seen[0] = s.oldest, max(index.count, s.oldest)
    for id_ in range(max(index.count, s.oldest), s.count):
        row = row_of(s, id_)
        header, track = header_of(s, row), index.tracks[row]
        index.seen[header.env] += 1
        track.key, track.later = index.seen[header.env] << index.env_bits | header.env, -1
        if len(index.slots):
            slot = _first_slot(index, track.key)
            while index.slots[slot]:
                slot = _next_slot(index, track.key, slot)
            index.slots[slot], track.slot = row + 1, slot
            before = id_ - len(index.seen)
            if steps_before(index, row) and (
                before < s.oldest or index.tracks[row_of(s, before)].key != track.key - (1 << index.env_bits)
            ):
                index.stray = id_
        if header.step == 0 and steps_before(index, row):  # so the episode before is over
            length = header_of(s, hop(s, index, row, -1)).step + 1
            for later in range(min(length, steps_before(index, row))):
                row = hop(s, index, row, -1)
                index.tracks[row].later = later
