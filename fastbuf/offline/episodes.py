"""Find the episodes that a source marks by anything but flags, and bring each one's rows together."""

from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import boundaries
from fastbuf.offline.boundaries import changes
from fastbuf.offline.columns import Column, RoleColumns
from fastbuf.offline.flags import read_bools
from fastbuf.offline.questions import Answer, Code, Questions


class EpisodeMarks(NamedTuple):
    """`last` has a bool for each row, in the new order."""

    last: Array  # a reset follows this row
    complete: bool  # every episode's end is marked, so that a flag may lie inside one
    order: Array | None = None


def from_marks(columns: RoleColumns, ends: Array | None, seams: Array | None) -> EpisodeMarks:
    """For rows that are in order. `ends` are those of episodes, and `seams` those of envs."""
    known = np.concatenate([[columns.rows], *(part for part in (ends, seams) if part is not None)])
    last = np.zeros(columns.rows, bool)
    last[known[known > 0] - 1] = True
    for role in columns.keys() & {"episode", "segment"}:
        last |= changes(_ids(columns[role]))
    return EpisodeMarks(_with_restarts(columns, last, slice(None)), ends is not None or "segment" in columns)


def from_ids(columns: RoleColumns, flagged: Array, questions: Questions) -> EpisodeMarks:
    """For rows of several envs or episodes that may take turns. Episodes keep the order of their starts."""
    if "env" not in columns:  # usually no id comes back, and nothing needs sorting
        runs = (values := _ids(columns["episode"]))[changes(values)]
        if len(np.unique(runs)) == len(runs):
            return from_marks(columns, None, None)._replace(complete=True)
    roles = [role for role in ("episode", "env") if role in columns]
    ids = [np.unique(_ids(columns[role]), return_inverse=True)[1] for role in roles]
    order = np.lexsort(ids)
    last = np.any([changes(numbers[order]) for numbers in ids], axis=0)
    if "segment" in columns:
        last |= changes(_ids(columns["segment"])[order])
    last = _with_restarts(columns, last, order)
    if "episode" in columns:
        place = np.argsort(np.argsort(ids[1], kind="stable"))[order] if "env" in columns else order
        paused = np.append(np.diff(place) != 1, False) & ~last  # the id comes back after others
        _check_paused(columns, paused, flagged[order], questions)
        last |= paused & flagged[order]  # then it names a new episode
    complete = bool(columns.keys() & {"episode", "segment"})
    firsts = np.roll(last if complete else last | flagged[order], 1)
    by_start = np.argsort(order[firsts][np.cumsum(firsts) - 1], kind="stable")
    order = order[by_start]
    return EpisodeMarks(last[by_start], complete, order if (np.diff(order) != 1).any() else None)


def _ids(column: Column) -> Array:
    ids = column.whole()
    if (blank := np.flatnonzero(ids == "" if ids.dtype.kind in "OU" else ids != ids)).size:
        raise ValueError(
            f"{column.name!r} has no id in row {blank[0]:,}. Give every row one, or name another column "
            "with keys=."
        )
    if ids.dtype == np.float64 and (np.abs(ids) >= 2**53).any():
        raise ValueError(
            f"{column.name!r} has ids too large to tell apart as floats. Number them from 0, or start each "
            "with a letter."
        )
    if column.from_csv and ids.dtype.kind == "f" and (ids % 1).any():
        raise ValueError(
            f"{column.name!r} has ids with a fraction, and as numbers 1.1 and 1.10 would be one episode. "
            "Number them from 0, or start each with a letter."
        )
    return ids


def _check_paused(columns: RoleColumns, paused: Array, flagged: Array, questions: Questions) -> None:
    """Ids also come back in joined files that each count from 0. To link those rows would invent a step."""
    name = columns["episode"].name
    if (paused & ~flagged).any() and not columns.keys() & {"next_obs", "step", "start"}:
        questions.ask(
            f"Ids in {name!r} come back after others, and nothing shows whether the episode goes on.",
            _as_env(columns, "if it does, up to a flag or the id's last row"),
            ({"keys": {"segment": name, "episode": None}}, "if each run of an id is an episode"),
        )
    elif (paused & flagged & np.roll(flagged, -1)).any():
        _ask_about_flags(columns, f"Ids in {name!r} come back with a flag after a flag.", questions)


def check_ids(
    columns: RoleColumns, flagged: Array, marks: EpisodeMarks, questions: Questions
) -> EpisodeMarks:
    """An id may really name an env, which shows where a flag is cleared again and the observations go on."""
    inside = flagged & ~marks.last
    last = marks.last | inside & boundaries.jumps(columns) if inside.any() else marks.last
    if (flagged & ~last & ~np.roll(flagged, -1)).any():
        _ask_about_flags(columns, f"An id in {columns['episode'].name!r} goes on after a flag.", questions)
    return marks._replace(last=last)


def _ask_about_flags(columns: RoleColumns, problem: str, questions: Questions) -> None:
    questions.ask(
        problem,
        _as_env(columns, "if a reset follows each flag, and no other row but an id's last"),
        ({"flags": "last"}, "if the episode goes on, and only its last flag counts"),
        ({"flags": "all"}, "if it goes on, and all count"),
    )


def _as_env(columns: RoleColumns, when: str) -> Answer:
    keys = {"keys": {"env": columns["episode"].name, "episode": None}}
    is_marked = columns.keys() & {"next_obs", "truncated", "done", "start", "step"}
    return keys if is_marked else {**keys, "max_episode_steps": Code("math.inf")}, when


def _with_restarts(columns: RoleColumns, last: Array, order: Array | slice) -> Array:
    if "start" in columns and columns["start"].rows == columns.rows:
        last[:-1] |= read_bools(columns["start"], "start")[order][1:]
    if "step" in columns:
        last[:-1] |= _restarts(columns["step"].name, columns["step"].whole()[order], ~last[:-1])
    return last


def _restarts(name: str, values: Array, inside: Array) -> Array:
    """Integers count steps, and must rise by one. Floats are a clock, which must only rise."""
    is_clock = values.dtype.kind == "f"
    rises = np.diff(values.astype(np.float64 if is_clock else np.int64))
    if (inside & (rises > 1)).any() and (inside & (rises == 1)).any() == is_clock:
        rule = "rises by one, and sometimes by more" if is_clock else "never rises by one"
        raise ValueError(
            f"{name!r} holds {values.dtype}, but {rule}. Convert it to integers from 0 if it counts steps, "
            "so that a gap ends an episode. If it is a clock, convert it to floats in another unit, or leave "
            "it out with keys={'step': None}."
        )
    return np.asarray(~(rises > 0) if is_clock else rises != 1)
