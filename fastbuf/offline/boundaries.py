"""Where episodes end according to anything but flags: ends, lengths, ids, counters and observations."""

import numpy as np

from fastbuf.arrays import Array
from fastbuf.nesting import leaves_of, paired_leaves
from fastbuf.offline.columns import Column, RoleColumns, ranges

_PROBES = 8


def as_ends(column: Column, role: str, rows: int) -> Array | None:
    """The cumulative ends that a column of ends, lengths or first rows stands for, if it fits `rows`."""
    if column.dtype.kind not in "iuf" or not column.shape or not column.is_one_for_each_of(column.rows):
        return None
    values = column.whole()
    if not ((values >= 0) & (values <= rows) & (values == np.floor(values))).all():
        return None
    ends = values.astype(np.int64)
    if role == "lengths":
        ends = np.cumsum(ends)
    elif role == "start":
        ends = np.append(ends[1:], rows) if len(ends) and not ends[0] else ends[:0]
    elif len(ends) == rows > 1 and ends[-1] == 1:
        return None  # a flag
    return ends if (ends[-1] if len(ends) else 0) == rows and (np.diff(ends) >= 0).all() else None


def declared_ends(columns: RoleColumns) -> Array | None:
    """The ends that a column with a row for each episode gives."""
    rows = columns.rows
    meanings = {
        "ends": f"the number of steps up to each episode's end, rising to {rows:,}",
        "lengths": f"each episode's number of steps, which add up to {rows:,}",
        "start": f"a flag for each of {rows:,} steps, or each episode's first row",
    }
    for role, meaning in meanings.items():
        if role not in columns or (role == "start" and columns[role].rows == rows):
            continue
        column = columns[role]
        if (ends := as_ends(column, role, rows)) is not None:
            return ends
        other = next((other for other in meanings if as_ends(column, other, rows) is not None), None)
        fix = f"Pass keys={{{other!r}: {column.name!r}}} instead" if other else "Name another with keys="
        raise ValueError(
            f"{role} is {meaning}, but {column.name!r} has {column.rows:,} rows, which end in "
            f"{column.whole()[-3:].tolist()}. {fix}. If the recording was interrupted, cut the columns to "
            "whole episodes."
        )
    return None


def last_rows(ends: Array, rows: int) -> Array:
    """A bool for each row: whether it is its episode's last."""
    last = np.zeros(rows, bool)
    last[ends[ends > 0] - 1] = True
    return last


def changes(ids: Array) -> Array:
    """For each row, whether the next has another value or there is none."""
    return np.append(ids[1:] != ids[:-1], True)[: len(ids)]


def restarts(counter: Array) -> Array:
    """The same for a clock or a count of steps: it goes back, or skips where it usually counts by one."""
    steps = np.diff(counter.astype(np.float64))
    breaks = steps != 1 if 2 * np.count_nonzero(steps == 1) > np.count_nonzero(steps > 0) else steps <= 0
    return np.append(breaks, True)[: len(counter)]


def jumps(columns: RoleColumns) -> Array:
    """The same for observations: the next row's is not this row's next observation."""
    rows = columns.rows
    jump: Array = np.arange(rows) == rows - 1
    for obs, next_obs in paired_leaves(columns.nested["obs"], columns.nested["next_obs"]):
        for start, stop in ranges(rows - 1, 2 * obs.row_bytes):
            jump[start:stop] |= _differ(obs.read(start + 1, stop + 1), next_obs.read(start, stop))
    return jump


def some_continue(columns: RoleColumns, before: Array, after: Array) -> bool:
    """Whether, among the first of these pairs of rows, the second starts where the first has led."""
    pairs = list(paired_leaves(columns.nested["obs"], columns.nested["next_obs"]))
    return any(
        not any(_differ(obs.read(b, b + 1), next_obs.read(a, a + 1))[0] for obs, next_obs in pairs)
        for a, b in zip(before[:_PROBES].tolist(), after[:_PROBES].tolist(), strict=True)
    )


def _differ(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":  # one was saved with fewer digits
        a, b = (rows.astype(min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)) for rows in (a, b))
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    return np.asarray(((a != b) & ((a == a) | (b == b))).any(axis=1))  # NaN continues NaN


def nan_starts(columns: RoleColumns) -> Array | None:
    """The rows with a NaN for a reward, if the very first is one: these may be TD-MPC2's dummies."""
    reward = columns.get("reward")
    if reward is None or reward.dtype.kind != "f" or not reward.rows or not np.isnan(reward.read(0, 1)).all():
        return None
    return np.concatenate([np.isnan(block).reshape(len(block), -1).all(axis=1) for block in reward.blocks()])


def blank_rows(columns: RoleColumns) -> Array | None:
    """The rows with zeros for action and reward, if the very first is one: these may be DrQ's dummies."""
    actions = list(leaves_of(columns.nested["action"]))
    if not columns.rows or any(action.dtype.kind != "f" for action in actions):
        return None  # 0 is an ordinary discrete action
    both = [*actions, *leaves_of(columns.get("reward", ()))]
    if any(column.rows != columns.rows or column.read(0, 1).any() for column in both):
        return None
    blank = np.ones(columns.rows, bool)
    for column in both:
        blank &= np.concatenate([~block.reshape(len(block), -1).any(axis=1) for block in column.blocks()])
    return blank
