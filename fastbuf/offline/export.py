"""Turn a `ReplayBuffer` into columns under D4RL's names."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbuf import arrays
from fastbuf._storage.protocol import Store
from fastbuf._storage.structs import Header
from fastbuf.arrays import Array
from fastbuf.fields import parts
from fastbuf.nesting import map_leaves
from fastbuf.offline.columns import TUPLE_PART, each, ranges
from fastbuf.offline.names import EXTRAS_GROUP
from fastbuf.replay import ReplayBuffer

_D4RL_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def to_dict(buffer: ReplayBuffer) -> dict[str, Any]:
    """Single steps, oldest first, and one env after another so that every episode is contiguous."""
    specs = buffer.fields
    with buffer._lock:
        buffer.check()
        held = buffer._store.held()
        envs, firsts = _read_headers(buffer._store, held)
        order = np.argsort(envs, kind="stable")
        columns = map_leaves(lambda field: np.empty((len(held), *field.shape), field.dtype), specs)
        for start, stop in ranges(len(held), sum(field.nbytes for field in each(specs))):
            batch = buffer.get(held.start + order[start:stop], n_step=1)
            for name in specs:
                for column, value in zip(each(columns[name]), each(batch[name]), strict=True):
                    column[start:stop] = arrays.as_array(name, value)

    names = _D4RL_NAMES | {name: f"{EXTRAS_GROUP}/{name}" for name in specs if name not in _D4RL_NAMES}
    table = dict(item for name, label in names.items() for item in _flat(label, columns[name]))
    starts = firsts[order] | (np.diff(envs[order], prepend=-1) != 0)
    # D4RL has no way to mark these, and setting `timeouts` would change the data.
    if (starts[1:] & ~(columns["terminated"] | columns["truncated"])[:-1]).any():
        table["episode_starts"] = starts
    return table


def _read_headers(store: Store, held: range) -> tuple[Array, Array]:
    """For each held id, its env and whether it starts an episode."""
    s = store.state()
    envs, firsts = np.empty(len(held), np.int32), np.empty(len(held), bool)
    oldest = held.start % s.capacity
    before_wrap = min(len(held), s.capacity - oldest)
    for done, row, count in ((0, oldest, before_wrap), (before_wrap, 0, len(held) - before_wrap)):
        for start, stop in ranges(count, s.row_size):
            block = np.empty((stop - start) * s.row_size, np.uint8)
            store.read(s.rows.address + (row + start) * s.row_size, block)
            headers: Array = np.ndarray(stop - start, np.dtype(Header), block, strides=(s.row_size,))
            envs[done + start : done + stop] = headers["env"]
            firsts[done + start : done + stop] = headers["step"] == 0
    return envs, firsts


def _flat(name: str, nested: Any) -> Iterator[tuple[str, Any]]:
    """Names such as "observations/pixels", which `numpy.savez` and h5py take as they are."""
    if isinstance(nested, tuple):
        for index, part in parts(nested):
            yield from _flat(f"{name}/{TUPLE_PART.format(index)}", part)
    elif isinstance(nested, dict) and all(isinstance(key, str) and key and "/" not in key for key in nested):
        for key, part in parts(nested):
            yield from _flat(f"{name}/{key}", part)
    else:
        yield name, nested  # an array, or a dict whose keys would not survive as names
