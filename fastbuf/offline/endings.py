"""Work out where episodes end, from flags and from the boundaries that the source itself draws."""

from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.nesting import map_leaves
from fastbuf.offline import boundaries, episodes, views
from fastbuf.offline.columns import RoleColumns
from fastbuf.offline.episodes import EpisodeMarks
from fastbuf.offline.flags import Flags, read_flags
from fastbuf.offline.questions import Questions
from fastbuf.offline.steps import LoadOptions, Table

FLAG_MODES = ("all", "last")
_ROW_FOR_EACH_OBS = ("final_row", "dummy_row", "late_reward")

_IF_SUCCESS = (
    "If they only mark success, pass flags='last' to count them on an episode's last step alone. "
    "flags='all' keeps them without this note."
)


class Endings(NamedTuple):
    """The arrays but `ends` have a bool for each row."""

    terminated: Array
    truncated: Array
    last: Array  # a reset follows. A flag alone may not mean that.
    ends: Array  # the same as cumulative steps, with empty episodes if those have an observation


def read(
    table: Table,
    columns: RoleColumns,
    alignment: str | None,
    request: LoadOptions,
    questions: Questions,
    inferred: list[str],
) -> tuple[RoleColumns, Endings]:
    """The columns with each episode's rows together, and the endings in that order."""
    ends, spare = boundaries.declared_ends(columns), columns["obs"].rows - columns.rows
    ends = table.ends if ends is None else ends
    dummies = _dummies(alignment, columns, request, questions)
    flags = read_flags(columns, ends, dummies, request, questions, inferred)
    if ends is None and columns.rows and (ids := columns.get("episode", columns.get("env"))):
        marks = episodes.from_ids(columns, flags.any & (request.flags is None), questions)
        if (order := marks.order) is not None:
            if spare:
                raise ValueError("Episodes take turns, and have further observations. Sort the rows by id.")
            columns = RoleColumns(map_leaves(lambda column: views.gathered(column, order), columns.nested))
            flags, dummies = Flags(*(flag[order] for flag in flags)), dummies[order]
            inferred.append(f"Episodes are interleaved, so rows are grouped by {ids.name!r}, in their order.")
        if "episode" in columns and not (table.format or request.flags):
            marks = episodes.check_ids(columns, flags.any, marks, questions)
    else:
        marks = episodes.from_marks(columns, ends, table.seams)
    if not marks.complete:
        # One further observation stands for one episode, in which flags may stay set but not be cleared.
        marks = EpisodeMarks(marks.last | np.roll(dummies, -1), alignment == "extra_obs" and spare == 1)
        is_told = request.alignment or request.flags == "last"
        if marks.complete and not is_told and (flags.any[:-1] & ~flags.any[1:]).any():
            questions.ask(
                f"{columns['obs'].name!r} has one more row than the steps, which have a flag in their midst.",
                ({"alignment": "next_row"}, "if the observation after a flag is the next episode's first"),
                ({"alignment": "extra_obs"}, "if all is one episode, which goes on after its flags"),
            )
    terminated, truncated, last = _settle(columns, flags, marks, request, inferred)
    if request.has_time_limit:
        limit = int(request.max_episode_steps or 0) + (alignment in _ROW_FOR_EACH_OBS)
        timed_out = _timed_out(columns, last, limit) & ~terminated
        truncated, last = truncated | timed_out, last | timed_out
    if ends is None or spare != len(ends):
        ends = np.flatnonzero(last) + 1
    return columns, Endings(terminated, truncated, last, ends)


def _dummies(
    alignment: str | None, columns: RoleColumns, request: LoadOptions, questions: Questions
) -> Array:
    """A bool for each row. In the alignment "dummy_row", a reward of NaN marks an episode's first."""
    reward = columns.get("reward")
    if reward and reward.dtype.kind == "f" and reward.rows:
        if alignment == "dummy_row":
            return np.concatenate([np.isnan(b).reshape(len(b), -1).all(axis=1) for b in reward.blocks()])
        if alignment == "next_row" and not request.alignment and np.isnan(reward.read(0, 1)).all():
            questions.ask(
                f"The first row of {reward.name!r} is NaN.",
                ({"alignment": "next_row"}, "if that is a step's reward"),
                ({"alignment": "dummy_row"}, "if each episode's first row holds only an observation"),
            )
    return np.zeros(columns.rows, bool)


def _settle(
    columns: RoleColumns, flags: Flags, marks: EpisodeMarks, request: LoadOptions, inferred: list[str]
) -> tuple[Array, Array, Array]:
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
    return terminated, truncated, last


def _ends_of_demos(columns: RoleColumns, flagged: Array, request: LoadOptions, inferred: list[str]) -> Array:
    """The last rows for `flags="last"`, in a table that does not delimit its episodes."""
    if "next_obs" in columns:
        return boundaries.jumps(columns)
    if request.listed:
        inferred.append("For flags='last', each source is taken to be one episode.")
        return np.zeros_like(flagged)
    inferred.append("For flags='last', an episode is taken to end where a run of flags does.")
    return flagged & boundaries.changes(flagged)


def _timed_out(columns: RoleColumns, last: Array, limit: int) -> Array:
    at_limit, jumps = _at_limit(last, limit), boundaries.jumps(columns)
    # Observations that never continue are noisy, and cannot contradict the count.
    if not jumps.all() and (_at_limit(last | jumps, limit) != at_limit).any():
        row = np.flatnonzero(jumps & ~last & ~at_limit)[0]
        raise ValueError(
            f"The observation after row {row:,} is not that row's next observation, though nothing ends an "
            "episode there, so steps cannot be counted. Name a column that marks episodes with keys=, or "
            "leave out max_episode_steps: such a jump ends an episode anyway."
        )
    return at_limit


def _at_limit(last: Array, limit: int) -> Array:
    """Every `limit`-th row since the latest end."""
    row = np.arange(1, len(last) + 1)
    before = np.zeros_like(row)  # the rows of earlier episodes
    before[1:] = np.maximum.accumulate(row * last)[:-1]
    return np.asarray((row - before) % limit == 0)
