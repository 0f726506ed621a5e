"""Turn whichever flags a dataset has into `terminated` and `truncated`."""

from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline.columns import Column, RoleColumns
from fastbuf.offline.names import FLAGS, plain
from fastbuf.offline.steps import LoadOptions

# A task may terminate on its last step by chance, but not every time.
_ENOUGH_TRUNCATIONS = 10


class Flags(NamedTuple):
    """A bool for each row."""

    terminated: Array
    truncated: Array
    any: Array  # also where the data says that an episode ends, but not how


def read_flags(
    columns: RoleColumns, ends: Array | None, dummies: Array | None, request: LoadOptions, inferred: list[str]
) -> Flags:
    """Flags on the rows that `dummies` marks are not read. What is worked out is added to `inferred`."""
    flags = {role: _for_each_step(columns, role, ends, dummies) for role in FLAGS if role in columns}
    name = {role: repr(columns[role].name) for role in flags}
    if "truncated" in flags and plain(name.get("mask", "")).endswith(("notdone", "notdones")):
        flags["done"], name["done"] = ~flags.pop("mask"), f"the opposite of {name['mask']}"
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
        terminated = np.zeros(columns.rows, bool)
    if done is not None and truncated is None and "truncated" not in request.keys:
        truncated = done & ~terminated
        inferred.append(f"A step is truncated where {name['done']} is set and it is not terminated.")
    if truncated is None:
        truncated = np.zeros(columns.rows, bool)

    is_guess = "terminated" in flags and "terminated" not in request.keys
    if is_guess and np.count_nonzero(truncated) >= _ENOUGH_TRUNCATIONS and terminated[truncated].all():
        inferred.append(
            f"{name['terminated']} is set on every truncated step, whose discount is therefore 0. If it "
            f"marks either ending, pass keys={{'done': {name['terminated']}}}."
        )
    return Flags(terminated, truncated, terminated | truncated | (False if done is None else done))


def check_meaning(columns: RoleColumns, request: LoadOptions) -> None:
    """Refuse flags that do not tell a terminal state from a time limit, unless `keys=` does."""
    present = {role for role in columns if role in FLAGS}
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


def _for_each_step(columns: RoleColumns, role: str, ends: Array | None, dummies: Array | None) -> Array:
    column, rows = columns[role], columns.rows
    if ends is None or (column.rows == rows and (column.rows != len(ends) or np.diff(ends, prepend=0).all())):
        return read_bools(column, role, dummies)
    if column.rows != len(ends):
        raise ValueError(
            f"{column.name!r} has {column.rows:,} rows, for {rows:,} steps in {len(ends):,} episodes. Name a "
            f"column with a row for each of either with keys={{{role!r}: ...}}."
        )
    flags, has_steps = np.full(rows, role == "mask"), np.diff(ends, prepend=0) > 0
    given = read_bools(column, role)
    flags[ends[has_steps] - 1] = given[has_steps]
    if column.rows == rows and (flags != given).any():
        raise ValueError(
            f"{column.name!r} may have a flag for each step or for each episode, since there are {rows:,} of "
            "both. Remove the empty episodes."
        )
    return flags


def read_bools(column: Column, role: str, dummies: Array | None = None) -> Array:
    flags, start = np.empty(column.rows, bool), 0
    for block in column.blocks():
        values = block.reshape(-1)
        if dummies is not None:
            values = np.where(dummies[start : start + len(values)], role == "mask", values)
        if values.dtype != bool and (bad := np.flatnonzero((values != 0) & (values != 1))).size:
            raise ValueError(
                f"{column.name!r} was taken for {role}, which is 0 or 1, but row {start + bad[0]:,} holds "
                f"{values[bad[0]]}. Name another column with keys={{{role!r}: ...}}, or none with None."
            )
        flags[start : start + len(values)] = values
        start += len(values)
    return flags
