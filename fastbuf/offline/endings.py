"""Work out where episodes end, and how, from whichever flags a dataset has."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline.columns import Column
from fastbuf.offline.names import plain
from fastbuf.offline.steps import Request

ROLES = ("terminated", "truncated", "done", "mask", "start", "episode")


class Endings(NamedTuple):
    """A bool for each row."""

    terminated: Array
    truncated: Array
    last: Array  # of its episode, with or without a flag


def read_endings(columns: Mapping[str, Column], rows: int, request: Request, inferred: list[str]) -> Endings:
    """`columns` has those of `ROLES` that the data has. What is worked out is added to `inferred`."""
    _check_meaning(columns, request)
    flags = {role: _read_flags(column, role) for role, column in columns.items() if role != "episode"}
    name = {role: repr(column.name) for role, column in columns.items()}
    terminated, truncated, done = flags.get("terminated"), flags.get("truncated"), flags.get("done")

    if "mask" in flags and terminated is None:
        terminated = ~flags["mask"]
        inferred.append(f"A step is terminated where {name['mask']} is 0.")
    elif "mask" in flags and (differ := np.flatnonzero(flags["mask"] == terminated)).size:
        raise ValueError(
            f"{name['mask']} and {name['terminated']} disagree on whether row {differ[0]:,} is terminal. If "
            f"{name['terminated']} marks every end of an episode, pass "
            f"keys={{'done': {name['terminated']}}}. To ignore the other, pass keys={{'mask': None}}."
        )
    if done is not None and terminated is None and truncated is not None:
        if (truncated & ~done).any():
            terminated = done
            inferred.append(f"{name['done']} means terminated, since it leaves out {name['truncated']}.")
        else:
            terminated = done & ~truncated
            inferred.append(
                f"A step is terminated where {name['done']} is set and {name['truncated']} is not."
            )
    if terminated is None:
        terminated = np.zeros(rows, bool)
    if done is not None and truncated is None and "truncated" not in request.keys:
        truncated = done & ~terminated
        inferred.append(f"A step is truncated where {name['done']} is set and it is not terminated.")
    if truncated is None:
        truncated = np.zeros(rows, bool)

    last = terminated | truncated
    if done is not None:
        last |= done
    if "start" in flags:
        last[:-1] |= flags["start"][1:]
    if "episode" in columns:
        last[:-1] |= _changes(columns["episode"])
    if request.max_episode_steps:
        # In these layouts an episode has one more row than steps.
        limit = request.max_episode_steps + (request.alignment in ("final_row", "dummy_row"))
        timed_out = _at_limit(last, limit) & ~terminated
        truncated, last = truncated | timed_out, last | timed_out
    last[-1:] = True
    return Endings(terminated, truncated, last)


def _check_meaning(columns: Mapping[str, Column], request: Request) -> None:
    """Refuse flags that do not tell a terminal state from a time limit, unless `keys=` does."""
    present = {role for role in columns if role in ("terminated", "truncated", "done", "mask")}
    if "terminated" in request.keys:
        return
    # OGBench, the main user of final rows, has `terminals` for episodes that merely stop.
    lone_terminals = present == {"terminated"} and plain(columns["terminated"].name) == "terminals"
    if present == {"done"} or (lone_terminals and request.alignment == "final_row"):
        name = repr(columns[present.pop()].name)
        raise ValueError(
            f"{name} is the only flag, so it may mark terminal states, time limits or both. Pass "
            f"keys={{'terminated': {name}}} if nothing can follow these steps (discount 0), or "
            f"keys={{'truncated': {name}}} if they were cut short."
        )
    if not present or (present == {"truncated"} and "truncated" not in request.keys):
        raise ValueError(
            "No column says which steps are terminal. Name it with keys={'terminated': ...}, or pass "
            "keys={'terminated': None} if none is."
        )


def _read_flags(column: Column, role: str) -> Array:
    flags, start = np.empty(column.rows, bool), 0
    for block in column.blocks():
        values = block.reshape(-1)
        if values.dtype != bool and (bad := np.flatnonzero((values != 0) & (values != 1))).size:
            raise ValueError(
                f"{column.name!r} was taken for {role}, which is 0 or 1, but row {start + bad[0]:,} holds "
                f"{values[bad[0]]}. Name another column with keys={{{role!r}: ...}}, or none with None."
            )
        flags[start : start + len(values)] = values
        start += len(values)
    return flags


def _changes(column: Column) -> Array:
    """For each row but the last, whether the next has another value."""
    values = column.read(0, column.rows).reshape(-1)
    return np.asarray(values[1:] != values[:-1])


def _at_limit(last: Array, limit: int) -> Array:
    """Every `limit`-th row since the latest end."""
    row = np.arange(1, len(last) + 1)
    before = np.zeros_like(row)  # the rows of earlier episodes
    before[1:] = np.maximum.accumulate(row * last)[:-1]
    return np.asarray((row - before) % limit == 0)
