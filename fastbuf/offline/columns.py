"""Arrays that are read a range of rows at a time, and the trees of names that they lie in."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from fastbuf import arrays
from fastbuf.arrays import Array, Shape
from fastbuf.fields import MAX_DEPTH, MAX_LEAVES, Field, parts
from fastbuf.offline.npz import Member

CHUNK_BYTES = 1 << 23

# Files have no tuples, so their parts get names. These are Minari's.
TUPLE_PART = "_index_{}"
_TUPLE_PART = re.compile(TUPLE_PART.format(r"\d+"))
_PARTS = (Mapping, tuple, list, range)  # with arrays, what makes a tuple a group and not a column


@dataclass(frozen=True)
class Column:
    """One array of a source. `read(start, stop)` is fastest when it moves forward."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def field(self) -> Field:
        return Field(self.shape[1:], self.dtype)

    def blocks(self) -> Iterator[Array]:
        """All rows, a chunk at a time."""
        for start, stop in ranges(self.rows, self.row_bytes):
            yield self.read(start, stop)


def ranges(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Split `rows` into chunks."""
    step = max(1, CHUNK_BYTES // max(row_bytes, 1))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def columns_in(node: Any, name: str, depth: int = 0, counter: Iterator[int] | None = None) -> Any:
    """A part of a tree as a `Column`, or as dicts and tuples of them."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{name!r} nests deeper than {MAX_DEPTH} levels. Name the arrays in it with keys=.")
    inner, counter = children(node), counter or count(1)
    if inner is None:
        if next(counter) > MAX_LEAVES:
            raise ValueError(f"{name!r} is one of more than {MAX_LEAVES} arrays. Choose some with keys=.")
        return _column(node, name)
    if not inner:
        raise ValueError(f"{name!r} is an empty group. Name the right column with keys=.")
    found = {key: columns_in(part, f"{name}/{key}", depth + 1, counter) for key, part in inner.items()}
    if all(isinstance(key, str) and _TUPLE_PART.fullmatch(key) for key in found):
        order = [TUPLE_PART.format(i) for i in range(len(found))]
        if set(order) == set(found):
            return tuple(found[key] for key in order)
    return found


def children(node: Any) -> Mapping[Any, Any] | None:
    """What a group holds, or None for an array."""
    if isinstance(node, tuple) and all(isinstance(p, _PARTS) or getattr(p, "ndim", 0) for p in node):
        return {TUPLE_PART.format(i): part for i, part in enumerate(node)}
    return node if isinstance(node, Mapping) else None


def _column(value: Any, name: str) -> Column:
    if isinstance(value, Column):
        return value
    if isinstance(value, Member):
        column = Column(name, value.shape, value.dtype, value.reader())
    else:
        # HDF5 datasets and their like stay on disk until they are sliced.
        if not isinstance(getattr(value, "dtype", None), np.dtype) or hasattr(value, "iloc"):
            value = _as_array(value, name)
        column = Column(name, tuple(value.shape or ()), value.dtype, _slicer(value, name))
    if column.dtype.kind not in "biuf":
        raise _not_numbers(name, f"holds {column.dtype}, not numbers")
    if not column.shape:
        raise ValueError(f"{name!r} is a scalar, not a row for each step. Name the right column with keys=.")
    return column


def _as_array(value: Any, name: str) -> Array:
    try:
        return arrays.as_array(repr(name), value)
    except TypeError:
        raise _not_numbers(name, "does not hold numbers") from None


def _not_numbers(name: str, problem: str) -> ValueError:
    return ValueError(
        f"{name!r} {problem}. Convert it to an array with a row for each step, or choose the columns to read "
        "with keys=, as in keys={'obs': {'image': 'observations/image'}}."
    )


def _slicer(value: Any, name: str) -> Callable[[int, int], Array]:
    def read(start: int, stop: int) -> Array:
        try:
            rows = value[start:stop]
        except OSError as error:
            raise ValueError(
                f"{name!r} cannot be read ({error}). The file is damaged, or its compression needs a plugin: "
                "try `import hdf5plugin` first."
            ) from None
        return arrays.as_array(repr(name), rows)

    return read


def each(nested: Any) -> Iterator[Any]:
    """The leaves of nested dicts and tuples."""
    if isinstance(nested, dict | tuple):
        for _, part in parts(nested):
            yield from each(part)
    else:
        yield nested


class _Group(dict[Any, Any]):
    """A group that names with slashes imply. Unlike the caller's dicts, it may be added to."""


def tree_of(source: Mapping[Any, Any]) -> dict[Any, Any]:
    """`source` with names such as "infos/qpos" put into groups, as in HDF5. Dots separate nothing."""
    tree = {name: node for name, node in source.items() if "/" not in str(name)}
    for name in source:
        if "/" not in str(name):
            continue
        *groups, last = str(name).strip("/").split("/")
        group = tree
        for key in groups:
            group = group.setdefault(key, _Group())
            if not isinstance(group, _Group):
                break
        if (groups and not isinstance(group, _Group)) or last in group:
            group, last = tree, name  # its place is taken, so it keeps its whole name
        group[last] = source[name]
    return tree


def find(tree: Mapping[Any, Any], name: str) -> Any:
    """What lies at a name such as "infos/qpos", or None."""
    if name in tree:
        return tree[name]
    node: Any = tree
    for key in name.strip("/").split("/"):
        node = (children(node) or {}).get(key)
    return node
