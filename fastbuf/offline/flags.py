"""Turn whichever flags a dataset has into `terminated` and `truncated`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline.columns import Column, NestedNames, RoleColumns
from fastbuf.offline.names import FLAGS, plain
from fastbuf.offline.questions import NAME, Questions, key
from fastbuf.offline.steps import LoadOptions

# A task may terminate on its last step by chance, but not every time.
_ENOUGH_TRUNCATIONS = 10


class Flags(NamedTuple):
    """A bool for each row."""

    terminated: Array
    truncated: Array
    any: Array  # also where the data says that an episode ends, but not how


def read_flags(
    columns: RoleColumns,
    ends: Array | None,
    dummies: Array,
    request: LoadOptions,
    questions: Questions,
    inferred: list[str],
) -> Flags:
    """Flags on the rows that `dummies` marks are not read. What is worked out is added to `inferred`."""
    flags = {role: _for_each_step(columns, role, ends, dummies) for role in FLAGS if role in columns}
    name = {role: columns[role].name for role in flags}
    if "truncated" in flags and plain(name.get("mask", "")).endswith(("notdone", "notdones")):
        flags["done"], name["done"] = ~flags.pop("mask"), name["mask"]
    never = np.zeros(columns.rows, bool)
    terminated, truncated, done = (flags.get(role, never) for role in ("terminated", "truncated", "done"))

    if "mask" in flags and "terminated" not in flags:
        terminated = ~flags["mask"]
        inferred.append(f"A step is terminated where {name['mask']!r} is 0.")
    elif "mask" in flags and (differ := np.flatnonzero(flags["mask"] == terminated)).size:
        questions.ask(
            f"{name['mask']!r} and {name['terminated']!r} disagree on whether row {differ[0]:,} is terminal.",
            key("done", name["terminated"], "if that marks every end of an episode"),
            key("mask", None, f"to ignore {name['mask']!r}"),
        )
    elif flags.keys() == {"done", "truncated"}:
        terminated = done & ~truncated
        inferred.append(
            f"A step is terminated where {name['done']!r} ends it and {name['truncated']!r} is 0."
        )
        if "done" not in request.keys and (truncated & ~done).any() and (truncated & done).any():
            _ask_what_done_is(name, questions)
    if "done" in flags and "truncated" not in {*flags, *request.keys}:
        truncated = done & ~terminated
        inferred.append(f"A step is truncated where {name['done']!r} is set and it is not terminated.")

    is_guess = "terminated" in flags and "terminated" not in request.keys
    if is_guess and np.count_nonzero(truncated) >= _ENOUGH_TRUNCATIONS and terminated[truncated].all():
        inferred.append(
            f"{name['terminated']!r} is set on every truncated step, whose discount is therefore 0. If it "
            f"marks either ending, pass keys={{'done': {name['terminated']!r}}}."
        )
    return Flags(terminated, truncated, terminated | truncated | done)


def _ask_what_done_is(name: dict[str, str], questions: Questions) -> None:
    problem = f"{name['done']!r} ends some of the steps that {name['truncated']!r} marks, and not others."
    if "mask" in name:
        raise ValueError(f"{problem} Give the data a column 'terminals'.")
    questions.ask(
        problem,
        key("done", name["done"], "if no truncated step is terminated"),
        key("terminated", name["done"], "if it marks terminal states alone"),
    )


def check_meaning(found: Mapping[str, NestedNames], request: LoadOptions, questions: Questions) -> None:
    """Ask about flags that do not tell a terminal state from a time limit, unless `keys=` does."""
    present = {role: name for role, name in found.items() if role in FLAGS}
    if "terminated" in request.keys:
        return
    # OGBench, the main user of final rows, has `terminals` for episodes that merely stop.
    lone_terminals = len(present) == 1 and plain(str(present.get("terminated"))) == "terminals"
    if present.keys() == {"done"} or (lone_terminals and request.alignment == "final_row"):
        (name,) = present.values()
        questions.ask(
            f"{name!r} is the only flag, so it may mark terminal states, time limits or both.",
            key("terminated", name, "if nothing can follow these steps (discount 0)"),
            key("truncated", name, "if they were cut short"),
        )
    elif not present or (present.keys() == {"truncated"} and "truncated" not in request.keys):
        questions.ask(
            "No column says which steps are terminal.",
            key("terminated", None, "if none is"),
            key("terminated", NAME, "with the name of one that does"),
        )


def _for_each_step(columns: RoleColumns, role: str, ends: Array | None, dummies: Array) -> Array:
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
        if dummies is not None and (skipped := dummies[start : start + len(values)]).any():
            values = np.where(skipped, role == "mask", values)
        if values.dtype != bool and (bad := np.flatnonzero((values != 0) & (values != 1))).size:
            raise ValueError(
                f"{column.name!r} was taken for {role}, which is 0 or 1, but row {start + bad[0]:,} holds "
                f"{values[bad[0]]}. Name another column with keys={{{role!r}: ...}}, or none with None."
            )
        flags[start : start + len(values)] = values
        start += len(values)
    return flags
