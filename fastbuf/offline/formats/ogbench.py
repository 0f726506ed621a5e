"""OGBench: episodes of one length, whose `terminals` mark the time limit, and no rewards but a task's."""

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_NEEDED = {"observations", "actions", "terminals"}
_TASK = {"rewards", "masks"}
_STATE = {"qpos", "qvel", "button_states", "oracle_reps"}
_ROLES = {"truncated": "terminals"}
_TIME_LIMITS = (
    "All episodes have one length, so 'terminals' is taken for time limits, as in OGBench. If nothing can "
    "follow these steps, pass keys={'terminated': 'terminals'}."
)


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    keys = {*source.keys}
    if not _NEEDED <= keys <= _NEEDED | _TASK | _STATE | {"next_observations", "valids"}:
        return None
    terminals, actions = source.column("terminals"), source.column("actions")
    if len(keys & _TASK) == 1 or not (actions and actions.shape):
        return None
    if not terminals or not terminals.is_one_for_each_of(actions.rows):
        return None
    flags = terminals.whole() != 0
    if "valids" in keys:
        return _compact(source, flags)
    ends = np.flatnonzero(flags) + 1
    is_file = "next_observations" not in keys
    settled = {"terminated", "done", "reward"} if is_file else {"terminated", "done"}
    if request.alignment or settled & request.keys.keys() or not flags[-1:].any():
        return None
    if len(np.unique(np.diff(ends, prepend=0))) > 1 or ends[0] == 1 or not (len(ends) > 1 or keys & _STATE):
        return None
    if (masks := source.column("masks")) and (is_file or np.array_equal(masks.whole() == 0, flags)):
        return None  # they say that these are terminal states
    alignment = "final_row" if is_file else None
    return Table(source.tree, "OGBench", _ROLES, ends=ends, alignment=alignment, notes=[_TIME_LIMITS])


def _compact(source: DatasetTree, flags: Array) -> Table | None:
    """A row for each observation. `valids` is 0 on an episode's last, and `terminals` 1 on its last two."""
    valids, masks = source.column("valids"), source.column("masks")
    if not valids or not valids.is_one_for_each_of(len(flags)) or not len(flags):
        return None
    last = valids.whole() == 0
    if not last[-1] or not np.array_equal(flags, last | np.roll(last, -1)):
        return None
    # In the alignment "final_row" a step's flags are in the row after it.
    tree = {**source.tree, "terminals": last}
    if masks:
        tree["masks"] = np.roll((masks.whole() != 0) | last, 1)
    ends = np.flatnonzero(last) + 1
    return Table(tree, "OGBench", _ROLES, ["valids"], ends, alignment="final_row")
