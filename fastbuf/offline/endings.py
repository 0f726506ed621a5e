"""Work out where episodes end, from flags and from the boundaries that the source itself draws."""

from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import boundaries
from fastbuf.offline.columns import RoleColumns
from fastbuf.offline.episodes import EpisodeMarks
from fastbuf.offline.flags import Flags
from fastbuf.offline.steps import LoadOptions

FLAG_MODES = ("all", "last")
ROW_FOR_EACH_OBS = ("final_row", "dummy_row", "late_reward")

_IF_SUCCESS = (
    "If they only mark success, pass flags='last' to count them on an episode's last step alone. "
    "flags='all' keeps them without this note."
)


class Endings(NamedTuple):
    """A bool for each row."""

    terminated: Array
    truncated: Array
    last: Array  # a reset follows. A flag alone may not mean that.


def settle(
    columns: RoleColumns, flags: Flags, marks: EpisodeMarks, request: LoadOptions, inferred: list[str]
) -> Endings:
    """Flags end episodes, unless the source marks all of those itself."""
    terminated, truncated, flagged = flags
    last = marks.last
    if request.flags == "last":
        last = last if marks.complete else last | _ends_of_demos(columns, flagged, request, inferred)
        terminated, truncated = terminated & last, truncated & last
    elif marks.complete:
        if request.flags is None and (flagged & ~last).any():
            inferred.append(f"Flags are set in the middle of episodes, and cut n-step returns. {_IF_SUCCESS}")
    else:
        twice = np.flatnonzero(terminated & ~last & np.roll(terminated, -1))
        if request.flags is None and len(twice) and boundaries.may_go_on(columns, int(twice[0])):
            inferred.append(f"Flags stay set for several steps, and each ends an episode. {_IF_SUCCESS}")
        last = last | flagged
    return Endings(terminated, truncated, last)


def _ends_of_demos(columns: RoleColumns, flagged: Array, request: LoadOptions, inferred: list[str]) -> Array:
    """The last rows for `flags="last"`, in a table that does not delimit its episodes."""
    if "next_obs" in columns:
        return boundaries.jumps(columns)
    if request.listed:
        inferred.append("For flags='last', each source is taken to be one episode.")
        return np.zeros_like(flagged)
    inferred.append("For flags='last', an episode is taken to end where a run of flags does.")
    return flagged & boundaries.changes(flagged)


def with_time_limit(columns: RoleColumns, endings: Endings, request: LoadOptions) -> Endings:
    if not request.has_time_limit:
        return endings
    terminated, truncated, last = endings
    limit = int(request.max_episode_steps or 0) + (request.alignment in ROW_FOR_EACH_OBS)
    at_limit, jumps = _at_limit(last, limit), boundaries.jumps(columns)
    # Observations that never continue are noisy, and cannot contradict the count.
    if not jumps.all() and (_at_limit(last | jumps, limit) != at_limit).any():
        row = np.flatnonzero(jumps & ~last & ~at_limit)[0]
        raise ValueError(
            f"The observation after row {row:,} is not that row's next observation, though nothing ends an "
            "episode there, so steps cannot be counted. Name a column that marks episodes with keys=, or "
            "leave out max_episode_steps: such a jump ends an episode anyway."
        )
    return Endings(terminated, truncated | at_limit & ~terminated, last | at_limit & ~terminated)


def _at_limit(last: Array, limit: int) -> Array:
    """Every `limit`-th row since the latest end."""
    row = np.arange(1, len(last) + 1)
    before = np.zeros_like(row)  # the rows of earlier episodes
    before[1:] = np.maximum.accumulate(row * last)[:-1]
    return np.asarray((row - before) % limit == 0)
