"""Turn a `ReplayBuffer` into columns under D4RL's names."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbuf import arrays
from fastbuf._core.core import Core
from fastbuf._storage.layout import ENV_ID, HAS_NEXT, TIMESTEP
from fastbuf._storage.schema import Steps
from fastbuf.fields import parts
from fastbuf.nesting import leaves_of, map_leaves

EXTRAS_GROUP = "extras"
TUPLE_PART = "_index_{}"  # as Minari names them
_D4RL_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def to_dict(core: Core[Steps]) -> dict[str, Any]:
    """Single steps, oldest first, and one env after another so that every episode is contiguous."""
    with core.lock:
        core.store.check()
        specs = core.schema.fields | {"has_next": HAS_NEXT.field}
        kind = core.kind(list(specs), raw=True)
        numbers = list(leaves_of({name: kind.batch.names[name] for name in specs}))
        held = core.held()
        envs, timesteps = core.on_host(held, ENV_ID, TIMESTEP)
        order, firsts = np.argsort(envs, kind="stable"), timesteps == 0
        columns = map_leaves(lambda field: np.empty((len(held), *field.shape), field.dtype), specs)
        for place, batch in core.chunks(kind, held.start + order):
            for column, number in zip(leaves_of(columns), numbers, strict=True):
                column[place] = arrays.as_array("a column", batch[number])

    names = _D4RL_NAMES | {name: f"{EXTRAS_GROUP}/{name}" for name in core.schema.extras}
    if not columns["has_next"].all():
        names.setdefault("has_next", "has_next")
    table = dict(item for name, label in names.items() for item in _flat(label, columns[name]))
    starts = firsts[order] | (np.diff(envs[order], prepend=-1) != 0)
    flagged = (columns["terminated"] | columns["truncated"])[:-1]
    # D4RL has no way to mark these, and changing the flags would change the data.
    if (flagged & ~starts[1:]).any():
        table["episode_ends"] = np.append(np.flatnonzero(starts)[1:], len(starts))
    elif (starts[1:] & ~flagged).any():
        table["episode_starts"] = starts
    return table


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
