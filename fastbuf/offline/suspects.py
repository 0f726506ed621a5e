"""Name the unread columns that look like flags or boundaries, and disagree with the episodes as read."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

import numpy as np

from fastbuf.arrays import Array
from fastbuf.nesting import leaves_of
from fastbuf.offline import boundaries, views
from fastbuf.offline.columns import Column, NestedNames, children, has_rows, readable
from fastbuf.offline.endings import Endings
from fastbuf.offline.names import role_of
from fastbuf.offline.steps import LoadOptions, Table


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_STARTS = _set("first start begin init new reset")
_ENDINGS = _set(
    "done donefloat terminal terminated terminate termination truncated truncation timeout timed limit "
    "timelimit finished finish final ended end over last boundary boundarie absorbing dead valid mask alive "
    "cont continue discount nonterminal notdone eoe"
)
_OUTCOMES = _set("succes fail failure")  # as `_words` leaves them
_EPISODES = _set("episode ep traj trajectory trajectorie demo rollout trial run env worker seq sequence game")
_COUNTERS = _set("step timestep t time timestamp frame")
_NUMBERS = _set("id index idx indice number num no count name key uuid elapsed in of")
_OFFSETS = _set("length len size offset split indice ptr") | _STARTS | _ENDINGS


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition("/")[2])
    return frozenset(word.lower().removesuffix("s") for word in words)


def suspects(
    table: Table, found: Mapping[str, NestedNames], ends: Endings, order: Array | None, request: LoadOptions
) -> Iterator[str]:
    """A sentence for each. `found` has the names that are read, and `order` is that of reordered rows."""
    rows, used = len(ends.last), {name.strip("/") for name in leaves_of(found)}
    for name, node in _unread(table, used) if rows else ():
        words, role = _words(name), role_of(name.rpartition("/")[2])
        # Beside terminal states that are known, a success is a statistic.
        may_end = words & _OUTCOMES and "terminated" not in found and not ends.terminated.any()
        if not (may_end or words & (_EPISODES | _COUNTERS | _OFFSETS)) or not has_rows(node):
            continue
        if request.keys.get(role or "", name) is None:  # the caller has ruled it out
            continue
        column = readable(node, name)
        if column is None:
            doubt = "cannot be read, but may mark endings" if role and children(node) is None else None
        elif column.is_one_for_each_of(rows):
            values = (column if order is None else views.gathered(column, order)).whole()
            doubt = _of_steps(name, values, ends)
        else:
            doubt = _of_episodes(column, ends)
        if doubt:
            yield f"{name!r} was not read. It {doubt}."


def _unread(table: Table, used: Collection[str]) -> Iterator[tuple[str, object]]:
    """Down to the columns in groups such as `infos` and `meta`."""
    skipped = {*used, *table.known}
    for top, node in table.tree.items():
        if not isinstance(top, str) or top in skipped or role_of(top) in ("obs", "next_obs"):
            continue
        if (inner := children(node)) is None:
            yield top, node
        else:
            names = ((key, f"{top}/{key}") for key in inner)
            yield from ((name, inner[key]) for key, name in names if name not in skipped)


def _of_steps(name: str, values: Array, ends: Endings) -> str | None:
    words, is_number = _words(name), values.dtype.kind in "biuf"
    if words & (_STARTS | _ENDINGS | _OUTCOMES) and is_number and np.isin(values, (0, 1)).all():
        flag = values != 0
        if flag.all() or not flag.any():
            return None
        either, firsts = ends.terminated | ends.truncated, np.roll(ends.last, 1)
        # A flag on last rows that no other flag marks would tell how those episodes end.
        last = ends.last if either[:-1][ends.last[:-1]].all() else either
        for same in (ends.terminated, ends.truncated, either, last, firsts):
            if np.array_equal(flag, same) or np.array_equal(flag, ~same):
                return None
        if words & _STARTS and flag[0]:
            return f"looks like a flag. If it marks first steps, pass keys={{'start': {name!r}}}"
        if 2 * np.count_nonzero(flag) > len(flag) and not words & _OUTCOMES:
            return f"looks like a flag. If it is 0 on terminal steps, pass keys={{'mask': {name!r}}}"
        return (
            f"looks like a flag. Pass keys={{'terminated': {name!r}}} if it marks terminal steps, or "
            f"keys={{'truncated': {name!r}}} for time limits"
        )
    if words & _COUNTERS and words <= _COUNTERS | _EPISODES | _NUMBERS and is_number:
        inside = boundaries.restarts(values) & ~ends.last
        if inside.any() and values.min() < values.max():
            return (
                f"starts again or skips within episodes. If those end there, pass keys={{'step': {name!r}}}"
            )
        return None
    is_id = words & _EPISODES and words <= _EPISODES | _NUMBERS
    if is_id and (boundaries.changes(values) & ~ends.last).any():
        return f"changes within episodes. If it tells them apart, pass keys={{'episode': {name!r}}}"
    return None


def _of_episodes(column: Column, ends: Endings) -> str | None:
    name, words, rows = column.name, _words(column.name), len(ends.last)
    if not words & (_EPISODES | _OFFSETS) or not column.is_one_for_each_of(column.rows):
        return None
    for role in ("start", "ends", "lengths"):
        if (given := boundaries.as_ends(column, role, rows)) is not None:
            if not (boundaries.last_rows(given, rows) & ~ends.last).any():
                return None
            return (
                f"fits the steps as the bounds of episodes. If it is that, pass keys={{{role!r}: {name!r}}}"
            )
    if words & _OFFSETS and (words & _EPISODES or role_of(name.rpartition("/")[2])):
        return (
            "may mark episodes, but does not fit the steps. If it does mark them, give cumulative "
            "ends that do with keys={'ends': ...}"
            if words & _EPISODES
            else "looks like a flag, but has no row for each step"
        )
    return None
