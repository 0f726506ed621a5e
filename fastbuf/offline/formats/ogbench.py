"""OGBench: episodes of one length, whose `terminals` mark the time limit, and no rewards but a task's."""

import numpy as np

from fastbuf.offline.flags import read_bools
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.names import FLAGS
from fastbuf.offline.steps import LoadOptions, Table

_NEEDED = {"observations", "actions", "terminals"}
_TASK = {"rewards", "masks"}
_TELLING = {"qpos", "qvel", "button_states", "oracle_reps", "valids"}


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    keys = {*source.keys}
    is_settled = request.alignment or request.keys.keys() & {"reward", *FLAGS}
    is_ours = keys & _TELLING and keys <= _NEEDED | _TASK | _TELLING | {"next_observations"}
    if not (request.format or (is_ours and len(keys & _TASK) != 1 and not is_settled)):
        return None
    if not keys >= _NEEDED or not (terminals := source.column("terminals")):
        return None
    if not terminals.shape or not terminals.is_one_for_each_of(terminals.rows):
        return None
    last = flags = read_bools(terminals, "truncated")
    if valids := source.column("valids"):  # 0 on an episode's last row, and `terminals` is 1 on its last two
        last = ~read_bools(valids, "mask")
    ends = np.flatnonzero(last) + 1
    is_even = last[-1:].any() and len(np.unique(np.diff(ends, prepend=0))) == 1
    agree = not valids or np.array_equal(flags, last | np.roll(last, -1))
    if not (request.format or (is_even and agree)):
        raise ValueError(
            "The columns are OGBench's, but 'terminals' does not end episodes of one length as it does "
            "there. Pass format='ogbench' if it marks time limits all the same, or format='d4rl' if not."
        )
    tree, is_regular = {**source.tree, "terminals": last}, "next_observations" in keys
    if not is_regular and (masks := source.column("masks")):  # "final_row" has a step's flags in the next row
        tree["masks"] = np.roll(read_bools(masks, "mask") | last, 1)
    ends = np.union1d(ends, [len(last)])
    alignment = None if is_regular else "final_row"
    return Table(tree, "OGBench", {"truncated": "terminals"}, ["valids"], ends, alignment=alignment)
