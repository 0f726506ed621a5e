"""Work out where episodes end, from flags and from the boundaries that the source itself draws."""

from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import boundaries
from fastbuf.offline.columns import RoleColumns
from fastbuf.offline.flags import Flags, read_bools
from fastbuf.offline.steps import LoadOptions

FLAG_MODES = ("all", "last")
ROW_FOR_EACH_OBS = ("final_row", "dummy_row", "late_reward")

_IF_SUCCESS = (
    "If they only mark success, pass flags='last' to count them on an episode's last step alone. "
    "flags='all' keeps them without this note."
)


class Endings(NamedTuple):
    """A bool for each row, and the same endings as cumulative steps, empty episodes included."""

    terminated: Array
    truncated: Array
    last: Array  # a reset follows. A flag alone may not mean that.
    ends: Array


def marks(columns: RoleColumns, seams: Array | None) -> Array:
    """The rows that are known to be last, by anything that need not mark every episode."""
    rows = columns.rows
    last = boundaries.last_rows(np.append([] if seams is None else seams, rows).astype(int), rows)
    if "start" in columns and columns["start"].rows == rows:
        last[:-1] |= read_bools(columns["start"], "start")[1:]
    if "step" in columns:
        last |= boundaries.restarts(columns["step"].whole())
    return last


def delimited(columns: RoleColumns, ends: Array | None) -> Array | None:
    """Each episode's last row, if the source has a group, an end or an id for each."""
    last = None if ends is None else boundaries.last_rows(ends, columns.rows)
    if "episode" in columns:
        last = boundaries.changes(columns["episode"].whole()) | (False if last is None else last)
    return last


def settle(
    columns: RoleColumns,
    flags: Flags,
    marked: Array,
    own: Array | None,
    ends: Array | None,
    request: LoadOptions,
    inferred: list[str],
) -> Endings:
    """`marked` is from `marks`, `own` from `delimited`, and `ends` are those that the source declares."""
    terminated, truncated, flagged = flags
    spare = columns["obs"].rows - len(marked)  # observations beyond one for each step
    certain = ends is not None
    if own is None and spare == 1 and _is_one_episode(flagged, request):
        own, certain = marked, True
    if request.flags == "last":
        own = _guess_episodes(columns, flagged, request, inferred) if own is None else own
        terminated, truncated, flagged = (flag & (own | marked) for flag in flags)
    last = marked if own is None else marked | own

    if (inside := flagged & ~last).any():
        stay_set = 2 * np.count_nonzero(inside[:-1] & flagged[1:]) > np.count_nonzero(inside)
        if request.flags is None and own is not None:
            inferred.append(f"Flags are set in the middle of episodes, and cut n-step returns. {_IF_SUCCESS}")
        elif request.flags is None and stay_set and _go_on(columns, inside, flagged):
            inferred.append(f"Flags stay set for several steps, and each ends an episode. {_IF_SUCCESS}")
        # Ids may name envs and not episodes, and then a reset follows each flag.
        if own is None or (spare == np.count_nonzero(last | inside) if spare else not (certain or stay_set)):
            last = last | inside
    if request.max_episode_steps:
        limit = request.max_episode_steps + (request.alignment in ROW_FOR_EACH_OBS)
        restarts = boundaries.jumps(columns) if "next_obs" in columns else last
        # Observations that never continue are noisy or shuffled, and say nothing.
        timed_out = _at_limit(last if restarts.all() else last | restarts, limit) & ~terminated
        truncated, last = truncated | timed_out, last | timed_out
    if ends is None or spare != len(ends):
        ends = np.flatnonzero(last) + 1
    return Endings(terminated, truncated, last, ends)


def _is_one_episode(flagged: Array, request: LoadOptions) -> bool:
    """Of a table with one more observation than steps."""
    if request.alignment:
        return request.alignment == "extra_obs"
    return request.flags == "last" or not (flagged[:-1] & ~flagged[1:]).any()


def _guess_episodes(columns: RoleColumns, flagged: Array, request: LoadOptions, inferred: list[str]) -> Array:
    """The last rows for `flags="last"`, in a table that does not delimit its episodes."""
    if "next_obs" in columns:
        return boundaries.jumps(columns)
    if request.listed:
        inferred.append("For flags='last', each source is taken to be one episode.")
        return np.zeros_like(flagged)
    inferred.append("For flags='last', an episode is taken to end where a run of flags does.")
    return flagged & boundaries.changes(flagged)


def _go_on(columns: RoleColumns, inside: Array, flagged: Array) -> bool:
    """False if these flags evidently end episodes of one step."""
    if "next_obs" not in columns:
        return not flagged.all()
    rows = np.flatnonzero(inside[:-1] & flagged[1:])
    return boundaries.some_continue(columns, rows, rows + 1)


def _at_limit(last: Array, limit: int) -> Array:
    """Every `limit`-th row since the latest end."""
    row = np.arange(1, len(last) + 1)
    before = np.zeros_like(row)  # the rows of earlier episodes
    before[1:] = np.maximum.accumulate(row * last)[:-1]
    return np.asarray((row - before) % limit == 0)
