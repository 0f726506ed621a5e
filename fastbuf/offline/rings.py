"""A hand-written ring buffer that was saved whole, with the counters that say which rows are written."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastbuf.nesting import leaves_of
from fastbuf.offline import views
from fastbuf.offline.columns import Column, NestedNames, Tree, columns_in, find, readable
from fastbuf.offline.containers import hdf5
from fastbuf.offline.names import RING, plain
from fastbuf.offline.questions import Questions
from fastbuf.offline.roles import rows_of
from fastbuf.offline.steps import LoadOptions, Table

_CURSORS = {"ptr", "pointer", "cursor", "top", "insertindex", "nextidx", "memcntr", "memcounter"}
_NAMES = {
    "size": {"size", "crtsize", "currentsize", "cursize"},
    "full": {"full", "isfull"},
    "cursor": _CURSORS | {"pos", "position", "idx", "index", "ind"},  # alone, these may mean anything
}


def with_attributes(tree: Tree) -> Tree:
    """The tree, and the attributes of an HDF5 file that are named as counters."""
    attributes, spellings = hdf5.attributes(tree), set().union(*_NAMES.values())
    return {name: attributes[name] for name in attributes if plain(name) in spellings} | dict(tree.items())


def written(
    table: Table, found: Mapping[str, NestedNames], request: LoadOptions, questions: Questions
) -> Table:
    """The table with only the written rows, oldest first. A row may be a step or an episode."""
    tree, rows = table.tree, rows_of(table.tree, found["action"])
    keys = {role: name for role, name in request.keys.items() if role in RING}
    if not (names := _counters(tree, keys, rows)):
        return table
    counts = {role: _count(tree, name) for role, name in names.items()}
    cursor, said = counts.get("cursor"), " and ".join(f"{names[role]}={n:,}" for role, n in counts.items())
    size = counts.get("size", rows if counts.get("full", "size" in keys) else cursor)
    size, oldest = min(size or 0, rows), (cursor or 0) % max(rows, 1)
    spans = [(oldest, rows), (0, oldest)] if size == rows else [(0, size)]
    is_plain = size == rows and not oldest
    agree = "cursor" in counts and len(counts) > 1 and counts.get("size", size) in (rows, cursor)
    # Some rings call their capacity `size`, and then the rows at the end were never written.
    is_told = "size" in keys or (keys and counts.keys() & {"size", "full"})
    if not (is_told or is_plain or (agree and not (size == rows and _ends_in_zeros(tree, found)))):
        count, place = names.get("size", names.get("cursor")), names.get("cursor")
        questions.ask(
            f"It has {rows:,} rows and {said}, as a ring buffer would.",
            ({"keys": {"size": place or count, "cursor": None}}, "if only that many rows are written"),
            *[({"keys": {"size": None, "cursor": place}}, "if all are, and that is the oldest")]
            * bool(place),
            ({"keys": {"size": None, "cursor": None}}, "if all rows are steps, in their order"),
        )
    if is_plain or questions:
        return table

    def change(column: Column) -> Column:
        return views.sliced(column, spans) if column.rows == rows else column

    note = f"It is a ring of {rows:,} rows with {said}, so {size:,} are read, oldest first."
    return replace(table, tree=views.mapped(tree, change), notes=[*table.notes, note])


def _counters(tree: Tree, keys: Mapping[str, object], rows: int) -> dict[str, str]:
    """The names of the single numbers that are a ring's counters, by role."""
    found = {}
    for role, spellings in _NAMES.items():
        for name in (name for name in tree if isinstance(name, str) and plain(name) in spellings):
            one = readable(tree[name], name)
            if one and one.dtype.kind in "biuf" and one.shape in ((), (1,) * (rows > 1)):
                found[role] = name
    if len(found) == 1 and "size" not in found and plain(*found.values()) not in _CURSORS:
        found = {}
    if "size" in keys:
        found.pop("full", None)
    return {role: str(name) for role, name in (found | dict(keys)).items() if name is not None}


def _count(tree: Tree, name: str) -> int:
    column = readable(find(tree, name), name)
    is_one = column is not None and column.dtype.kind in "biuf" and column.shape in ((), (1,))
    if column is None or not is_one or not (count := float(column.whole()[0])).is_integer() or count < 0:
        raise ValueError(
            f"{name!r} is not one whole number, as a ring's counter is. Name another with keys=, or pass "
            "keys={'size': None, 'cursor': None} if this is no ring."
        )
    return int(count)


def _ends_in_zeros(tree: Tree, found: Mapping[str, NestedNames]) -> bool:
    names = leaves_of((found["obs"], found["action"]))
    columns = leaves_of(tuple(columns_in(find(tree, name), name) for name in names))
    return not any(np.any(column.read(column.rows - 1, column.rows)) for column in columns)
