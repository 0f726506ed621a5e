"""Turn a `ReplayBuffer` into columns under D4RL's names."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbuf._core.columns import by_episode, stored_on_host
from fastbuf._core.core import Core
from fastbuf._storage.schema import Steps
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array
from fastbuf.fields import parts
from fastbuf.nesting import map_leaves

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
    for column in (core.layout.inputs[c] for c in core.layout.varying):
        if not (column.field.stands_for and column.field.stands_for.is_text):
            raise ValueError(
                f"to_dict gives arrays with a row for each step, but {column.name} varies in length. Read it "
                "with buffer.column(...), or keep the buffer with buffer.save(...)."
            )
    with core.lock:
        core.check()
        ids, starts = by_episode(core, core.held())
        columns = stored_on_host(core, ids, [*core.schema.fields, "has_next"])

    columns = map_leaves(lambda column: _texts(column) if column.dtype == object else column, columns)
    names = _D4RL_NAMES | {name: f"{EXTRAS_GROUP}/{name}" for name in core.schema.extras}
    if not columns["has_next"].all():
        names.setdefault("has_next", "has_next")
    table = dict(item for name, label in names.items() for item in _flat(label, columns[name]))
    flagged = (columns["terminated"] | columns["truncated"])[:-1]
    # D4RL has no way to mark these, and changing the flags would change the data.
    if (flagged & ~starts[1:]).any():
        table["episode_ends"] = np.append(np.flatnonzero(starts)[1:], len(starts))
    elif (starts[1:] & ~flagged).any():
        table["episode_starts"] = starts
    return table


def _texts(column: Array) -> Array:
    """As NumPy's strings, which need no pickle."""
    if any(text.endswith(b"\0") for text in column):
        raise ValueError(
            "NumPy's strings would drop the NUL that ends a text. Use buffer.column(...) or save."
        )
    widest = max(map(len, column), default=0)
    check_fits("A column of texts, each as wide as the longest,", 4 * widest * len(column), "Use column().")
    return np.array([text.decode() for text in column], str)


def _flat(name: str, nested: object) -> Iterator[tuple[str, object]]:
    """Names such as "observations/pixels", which `numpy.savez` and h5py take as they are."""
    if isinstance(nested, tuple):
        for index, part in parts(nested):
            yield from _flat(f"{name}/{TUPLE_PART.format(index)}", part)
    elif isinstance(nested, dict) and all(isinstance(key, str) and key and "/" not in key for key in nested):
        for key, part in parts(nested):
            yield from _flat(f"{name}/{key}", part)
    else:
        yield name, nested  # an array, or a dict whose keys would not survive as names
