"""The loops over a table of episodes, which lies on the host whatever the backend."""

from fastbuf._storage.structs import EpisodeRow, Span
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.intrinsics import as_ints, multiply_high, part
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.lowering.pointers import viewer
from fastbuf.backends.cpu.picking import shuffle_in
from fastbuf.backends.cpu.sampling import split_mix

_as_rows = viewer(EpisodeRow)


@kernel
def _ints(array: int) -> Span[int]:
    ints: Span[int] = as_ints(array_bytes(array, 8))
    return ints


def take_in(table: Object, size: int, latest: Object, envs: Object, timesteps: Object, first: int) -> int:
    """Take in the steps from id `first` on, and return the table's new size. `latest` is each env's row."""
    rows, own, env_of, timestep_of = _as_rows(_ints(table)), _ints(latest), _ints(envs), _ints(timesteps)
    for i in range(len(env_of)):
        env, timestep = env_of[i], timestep_of[i]
        if timestep == 0 or own[env] < 0:
            rows[size].first, rows[size].skipped, rows[size].env = first + i, timestep, env
            own[env], size = size, size + 1
        rows[own[env]].last, rows[own[env]].steps = first + i, timestep + 1
    return size


def draw(
    table: Object,
    start: int,
    count: int,
    unfit: Object,
    array: Object,
    group: int,
    moved: Object,
    key: int,
    number: int,
) -> int:
    """Fill an array with the first ids of episodes, and return the length of the longest.

    They are among the `count` rows from `start` on that the sorted `unfit` does not list. With room for the
    items that a shuffle has `moved`, none comes twice in a `group`.
    """
    rows, skips, ids, longest = _as_rows(_ints(table)), _ints(unfit), _ints(array), 0
    for first in range(0, len(ids) if moved else 0, group):
        shuffle_in(part(ids, first, group), count, _ints(moved), split_mix(key, number + first))
    for i in range(len(ids)):
        ids[i] = start + (ids[i] if moved else multiply_high(split_mix(key, number + i), count))
        low, high = 0, len(skips)  # how many unfit rows come before it
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if skips[middle] - middle <= ids[i] else (low, middle)
        ids[i] += low
    for i in range(len(ids)):  # a loop of its own, so that the cache misses overlap
        ids[i], longest = rows[ids[i]].first, max(longest, rows[ids[i]].steps)
    return longest
