"""Bring together the rows of episodes that were recorded side by side."""

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import boundaries, flags
from fastbuf.offline.columns import RoleColumns
from fastbuf.offline.steps import LoadOptions


def order_by_id(columns: RoleColumns, request: LoadOptions, inferred: list[str]) -> Array | None:
    """The order of rows that makes each episode contiguous, or None to leave them as they are.

    An id also comes back where files that each count from 0 were concatenated. To join those rows would
    invent a step, so there must be a sign that the episode goes on.
    """
    column = columns["episode"]
    ids = column.whole()
    lasts = np.flatnonzero(boundaries.changes(ids))  # of each run of equal ids
    firsts = np.append(0, lasts[:-1] + 1)[: len(lasts)]
    _, earliest, number = np.unique(ids[lasts], return_index=True, return_inverse=True)
    if len(earliest) == len(lasts):
        return None
    runs = np.argsort(earliest[number], kind="stable")
    same = number[runs[1:]] == number[runs[:-1]]
    before, after = lasts[runs[:-1]][same], firsts[runs[1:]][same]
    is_open = ~flags.read_flags(columns, None, boundaries.nan_starts(columns), request, []).any[before]
    if not is_open.any():
        return None
    if "next_obs" in columns:
        goes_on = boundaries.some_continue(columns, before[is_open], after[is_open])
    elif columns["obs"].rows != len(ids):
        goes_on = False
    elif "step" in columns:
        steps = columns["step"].whole()
        goes_on = bool((steps[after] > steps[before])[is_open].any())
    else:
        goes_on = 2 * len(lasts) > len(ids)  # the rows take turns
    if not goes_on:
        inferred.append(
            f"Ids in {column.name!r} come back after others, with no sign that the episode goes on, so each "
            "run of an id is an episode. If they belong together, sort the rows by id and time."
        )
        return None
    inferred.append(f"Episodes are interleaved, so rows are grouped by {column.name!r}, in their order.")
    return np.argsort(np.repeat(earliest[number], lasts + 1 - firsts), kind="stable")
