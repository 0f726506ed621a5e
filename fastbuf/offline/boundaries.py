"""Read where episodes end from ends, lengths, ids and observations."""

from collections.abc import Iterable

import numpy as np

from fastbuf.arrays import Array
from fastbuf.nesting import paired_leaves
from fastbuf.offline.columns import Column, RoleColumns, ranges

_OR_NONE = "Name another with keys=, or none with keys={{{!r}: None}}"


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
        fix = f"Pass keys={{{other!r}: {column.name!r}}} instead" if other else _OR_NONE.format(role)
        raise ValueError(
            f"{role} is {meaning}, but {column.name!r} has {column.rows:,} rows, which end in "
            f"{column.whole()[-3:].tolist()}. {fix}. If the recording was interrupted, cut the columns to "
            "whole episodes."
        )
    return None


def changes(ids: Array) -> Array:
    """For each row, whether the next has another value or there is none."""
    return np.append(ids[1:] != ids[:-1], True)[: len(ids)]


def jumps(columns: RoleColumns) -> Array:
    """The same for observations: the next row's is not this row's next observation, if that is given."""
    jump: Array = np.arange(columns.rows) == columns.rows - 1
    for obs, next_obs in _pairs(columns):
        for start, stop in ranges(columns.rows - 1, 2 * obs.row_bytes):
            jump[start:stop] |= _differ(obs.read(start + 1, stop + 1), next_obs.read(start, stop))
    return jump


def may_go_on(columns: RoleColumns, row: int) -> bool:
    """The opposite of `jumps` for one row."""
    return not any(_differ(a.read(row + 1, row + 2), b.read(row, row + 1))[0] for a, b in _pairs(columns))


def _pairs(columns: RoleColumns) -> Iterable[tuple[Column, Column]]:
    return paired_leaves(columns.nested["obs"], columns.nested["next_obs"]) if "next_obs" in columns else ()


def _differ(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":  # one was saved with fewer digits
        a, b = (rows.astype(min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)) for rows in (a, b))
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    return np.asarray(((a != b) & ((a == a) | (b == b))).any(axis=1))  # NaN continues NaN
