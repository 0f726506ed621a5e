"""Decide which rows are steps, and where each step's two observations lie."""

from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import boundaries
from fastbuf.offline.columns import RoleColumns, has_rows
from fastbuf.offline.endings import Endings
from fastbuf.offline.names import plain
from fastbuf.offline.report import count_dropped
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import NO_STEP, NO_SUCCESSOR, DatasetReport

ALIGNMENTS = {
    "next_row": "a row holds an observation and the step taken from it (D4RL)",
    "extra_obs": "each episode has one more observation than steps",
    "final_row": "each episode's last row holds only its final observation (OGBench, RLDS)",
    "dummy_row": "a row holds a step and the observation after it, and an episode's first is a dummy (DrQ)",
    "late_reward": "a row holds an observation, its action, and the previous step's reward (DreamerV3)",
}
_CHOOSE = "Pass " + "; or ".join(f"alignment={name!r} if {text}" for name, text in ALIGNMENTS.items()) + "."

# Datasets with these columns have a row for each observation, and differ in which step shares it.
_TELLTALES = {"discount", "discounts", "islast", "isfirst", "valids"}


class RowChoice(NamedTuple):
    """Which rows become steps. The arrays but `ends` have a bool for each row."""

    alignment: str | None  # None if next observations have a column
    keep: Array
    starts: Array
    terminated: Array
    truncated: Array
    has_next: Array
    ends: Array


def choose(
    table: Table, columns: RoleColumns, ends: Endings, request: LoadOptions, inferred: list[str]
) -> str | None:
    """The alignment of these columns, or None if they include next observations."""
    obs = columns["obs"]
    rows, episodes = len(ends.last), len(ends.ends)
    lengths = {"next_row": (rows, rows + 1), "extra_obs": (rows + episodes,)}
    counts = f"{obs.name!r} has {obs.rows:,} rows for {rows:,} actions in {episodes:,} episodes"
    if "next_obs" in columns:
        if request.alignment:
            name = columns["next_obs"].name
            raise ValueError(
                f"alignment= is for data without next observations, but {name!r} holds them. "
                "Leave it out, or ignore that column with keys={'next_obs': None}."
            )
        return None
    if not rows and obs.rows <= max(episodes, 1):
        return "extra_obs"
    if request.alignment:
        if obs.rows not in lengths.get(request.alignment, (rows,)):
            raise ValueError(f"{counts}, which does not fit alignment={request.alignment!r}. {_CHOOSE}")
        return request.alignment
    if rows and obs.rows == rows + episodes:
        if not table.format:
            inferred.append("Each episode has one more observation than steps (alignment='extra_obs').")
        return "extra_obs"
    if obs.rows == rows + 1:
        raise ValueError(
            f"{counts}, so the alignment is unclear. If the observation after an ending is the next "
            "episode's first, pass alignment='next_row'. If all is one episode, which goes on after its "
            "flags, pass alignment='extra_obs'."
        )
    if obs.rows != rows:
        raise ValueError(
            f"{counts}: expected {rows:,}, or {rows + episodes:,} with each episode's final observation. Cut "
            "the columns to the same steps, or name others with keys=."
        )
    if telltales := [n for n, node in table.tree.items() if plain(str(n)) in _TELLTALES and has_rows(node)]:
        blank = boundaries.blank_rows(columns) if "mask" in columns else None
        if blank is not None and np.array_equal(blank, np.roll(ends.last, 1)):
            inferred.append(
                "Each episode's first row, and no other, has zeros for action and reward, so it is a dummy "
                "(alignment='dummy_row')."
            )
            return "dummy_row"
        raise ValueError(
            f"There are no next observations, and data with a column {telltales[0]!r} comes in more than one "
            f"alignment. {_CHOOSE}"
        )
    inferred.append("next_obs is the next row's observation (alignment='next_row').")
    marking = {"truncated", "done", "start", "episode", "ends", "lengths", "step"} & {*columns, *request.keys}
    if not (marking or request.max_episode_steps or table.ends is not None):
        inferred.append(
            "No column marks time limits, so episodes are taken to end only where they terminate. If that is "
            "wrong, pass max_episode_steps= or keys={'truncated': ...}."
        )
    return "next_row"


def plan(
    alignment: str | None, ends: Endings, obs_rows: int, keep_last: bool, report: DatasetReport
) -> RowChoice:
    """Apply an alignment, and report the rows that it drops."""
    terminated, truncated, last, _ = ends
    starts = np.roll(last, 1)
    keep = has_next = np.ones(len(last), bool)
    if alignment == "next_row":
        has_next = ~last
        if obs_rows > len(last):  # after a flag, the one further observation may come from a reset
            has_next[-1:] = ~(terminated[-1:] | truncated[-1:])
        keep = has_next | terminated | keep_last
        if not keep_last and (keep & ~has_next).any():
            report.inferred.append(
                "Terminated steps have no final observation. They are kept, since their discount is 0, and "
                "their next_obs is a placeholder that repeats obs."
            )
    elif alignment in ("final_row", "late_reward"):
        keep, terminated, truncated = ~last, np.roll(terminated, -1), np.roll(truncated, -1)
    elif alignment == "dummy_row":
        keep, starts = ~starts, np.roll(starts, 1)
    count_dropped(report, NO_SUCCESSOR if alignment == "next_row" else NO_STEP, len(keep) - int(keep.sum()))
    return RowChoice(alignment, keep, starts, terminated, truncated, has_next, ends.ends)
