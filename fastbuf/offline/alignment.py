"""Decide which rows are steps, and where each step's two observations lie."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import roles
from fastbuf.offline.columns import NestedNames, RoleColumns, has_rows, ranges
from fastbuf.offline.endings import Endings
from fastbuf.offline.names import EPISODE_MARKS, plain, role_of
from fastbuf.offline.questions import Answer, Code, Questions, key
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

# Datasets with these columns have a row for each observation, and differ in which step shares it.
_TELLTALES = {"discount", "discounts", "islast", "isfirst", "valids"}
_MARKS = {"truncated", "done", *EPISODE_MARKS}
_PROBE_BYTES = 1 << 11  # counted for a row, to read few at first: the first rewards usually settle it


class RowChoice(NamedTuple):
    """Which rows become steps. The arrays but `ends` have a bool for each row."""

    alignment: str | None  # None if next observations have a column
    keep: Array
    starts: Array
    terminated: Array
    truncated: Array
    has_next: Array
    ends: Array


def _answers(*alignments: str) -> list[Answer]:
    return [({"alignment": name}, f"if {ALIGNMENTS[name]}") for name in alignments]


def choose(
    table: Table,
    found: Mapping[str, NestedNames],
    request: LoadOptions,
    questions: Questions,
    inferred: list[str],
) -> str | None:
    """The alignment of the columns with these names, or None if they include next observations."""
    if "next_obs" in found:
        if request.alignment:
            raise ValueError(
                f"alignment= is for data without next observations, but {found['next_obs']!r} holds them. "
                "Leave it out, or ignore that column with keys={'next_obs': None}."
            )
        return None
    if "obs" not in found and any(role_of(str(name)) == "next_obs" for name in table.tree):
        return None
    has_both = "obs" in found and "action" in found
    obs, steps = (roles.rows_of(table.tree, found[role]) if has_both else 1 for role in ("obs", "action"))
    # "next_row" may have been passed for other episodes, which lack their final observation.
    if not steps or (table.alignment, request.alignment) == ("extra_obs", "next_row"):
        return "extra_obs"
    chosen = request.alignment or table.alignment or ("extra_obs" if obs > steps else "next_row")
    telltales = [
        name for name, node in table.tree.items() if plain(str(name)) in _TELLTALES and has_rows(node)
    ]
    if not (request.alignment or table.alignment):
        if telltales and chosen == "next_row":
            questions.ask(
                f"There are no next observations, and data with a column {telltales[0]!r} comes in more than "
                "one alignment.",
                *_answers("next_row", "final_row", "dummy_row", "late_reward"),
            )
        elif chosen == "next_row":
            inferred.append("next_obs is the next row's observation (alignment='next_row').")
        elif not table.format:
            inferred.append("Each episode has one more observation than steps (alignment='extra_obs').")
    is_marked = _MARKS & found.keys() or role_of(str(found.get("terminated"))) == "done"
    is_delimited = table.format or table.ends is not None or request.is_episode or chosen == "extra_obs"
    is_demo = request.listed and request.flags == "last"
    if not (is_marked or is_delimited or is_demo or request.max_episode_steps):
        flag = found.get("terminated")
        questions.ask(
            "Nothing marks time limits or episodes, so a reset could pass for a next observation.",
            (
                {"max_episode_steps": Code("math.inf")},
                "if only a flag or the end of a source ends an episode",
            ),
            ({"max_episode_steps": Code("N")}, "for a time limit of N steps"),
            key("truncated", flag or Code("NAME"), "if that column marks time limits"),
            key("episode", Code("NAME"), "for a column of ids, or likewise 'start', 'step' or 'ends'"),
        )
    return chosen


def check(
    chosen: str | None, columns: RoleColumns, episodes: int, request: LoadOptions, questions: Questions
) -> None:
    """Refuse a number of observations that does not fit."""
    obs, rows = columns["obs"], columns.rows
    fitting = {"next_row": (rows, rows + 1), "extra_obs": (rows + episodes,)}.get(chosen or "", (rows,))
    if obs.rows in fitting or (not rows and obs.rows <= max(episodes, 1)):
        return
    counts = f"{obs.name!r} has {obs.rows:,} rows for {rows:,} actions in {episodes:,} episodes"
    if obs.rows == rows + 1 and not request.alignment:
        questions.ask(f"{counts}.", ({"alignment": "next_row"}, "if only the last has its final observation"))
    elif request.alignment:
        raise ValueError(f"{counts}, which does not fit alignment={chosen!r}: {ALIGNMENTS[str(chosen)]}.")
    else:
        raise ValueError(
            f"{counts}: expected {rows:,}, or {rows + episodes:,} with each episode's final observation. Cut "
            "the columns to the same steps, or name others with keys=."
        )


def check_rewards(
    table: Table,
    chosen: str | None,
    columns: RoleColumns,
    endings: Endings,
    request: LoadOptions,
    questions: Questions,
) -> None:
    """Ask before dropping last rows that hold all the rewards, or any in RLDS, whose writers differ."""
    reward, is_rlds = columns.get("reward"), table.format == "RLDS"
    if reward is None or request.alignment or not (is_rlds or chosen == "next_row"):
        return
    dropped = endings.last if chosen == "final_row" else ~_next_rows(endings, columns["obs"].rows)[1]
    if (request.keep_last and chosen == "next_row") or not dropped.any():
        return
    is_lost = False
    for start, stop in ranges(reward.rows, _PROBE_BYTES):
        earns = np.nan_to_num(reward.read(start, stop)).reshape(stop - start, -1).any(axis=1)
        if not is_rlds and (earns & ~dropped[start:stop]).any():
            return
        is_lost |= bool((earns & dropped[start:stop]).any())
    if is_lost and (is_rlds or not dropped.all()):
        questions.ask(
            f"{reward.name!r} has {'a reward' if is_rlds else 'all its rewards'} in an episode's last row, "
            "which has no next observation.",
            ({"alignment": "next_row", "keep_last": True}, "if that row is a step, to keep it"),
            ({"alignment": "next_row"}, "to keep it only if it is terminated"),
            *_answers("late_reward", "final_row"),
        )


def _next_rows(endings: Endings, obs_rows: int) -> tuple[Array, Array]:
    """Under "next_row": the rows that have a next observation, and those that are steps."""
    has_next = ~endings.last
    if obs_rows > len(has_next):  # after a flag, the one further observation may come from a reset
        has_next[-1:] = ~(endings.terminated[-1:] | endings.truncated[-1:])
    return has_next, has_next | endings.terminated


def plan(
    alignment: str | None,
    endings: Endings,
    obs_rows: int,
    keep_last: bool,
    report: DatasetReport,
) -> RowChoice:
    """Apply an alignment, and report the rows that it drops."""
    terminated, truncated, last, ends = endings
    starts = np.roll(last, 1)
    keep = has_next = np.ones(len(last), bool)
    if alignment == "next_row":
        has_next, keep = _next_rows(endings, obs_rows)
        keep |= keep_last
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
    return RowChoice(alignment, keep, starts, terminated, truncated, has_next, ends)
