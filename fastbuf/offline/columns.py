"""Arrays that are read a range of rows at a time, and the trees of names that they lie in."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NoReturn, TypeAlias

import numpy as np

from fastbuf import arrays
from fastbuf._core.export import TUPLE_PART as TUPLE_PART
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape, squeezed
from fastbuf.fields import MAX_DEPTH, MAX_LEAVES, Field
from fastbuf.nesting import leaves_of

CHUNK_BYTES = 1 << 23

# A source's names, and what lies at each: an array of any library, a group of them, or metadata.
Tree: TypeAlias = Mapping[Any, object]
# An observation or an action may be several columns, nested as its spec is. Their names nest likewise.
NestedColumns: TypeAlias = "Column | Mapping[Any, NestedColumns] | tuple[NestedColumns, ...]"
NestedNames: TypeAlias = "str | Mapping[Any, NestedNames] | tuple[NestedNames, ...]"

# Files have no tuples, so their parts get names. These are Minari's.
_TUPLE_PART = re.compile(TUPLE_PART.format(r"\d+"))
_PARTS = (Mapping, tuple, list, range)  # a tuple of only these and arrays is a group, not a column


@dataclass(frozen=True)
class Column:
    """One array of a source. `read(start, stop)` is fastest when it moves forward."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    array: Array | None = None  # the whole column, if its rows can be read in any order
    doubt: str = ""  # what the report says if the column is used
    no_number: str = ""  # of text from a CSV file, which may be damaged numbers: where it first is none
    from_csv: bool = False  # so its numbers may have been meant as text

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def field(self) -> Field:
        return Field(self.shape[1:], "str" if self.dtype == object else self.dtype)

    def blocks(self) -> Iterator[Array]:
        """All rows, a chunk at a time."""
        for start, stop in ranges(self.rows, self.row_bytes):
            yield self.read(start, stop)

    def is_one_for_each_of(self, rows: int) -> bool:
        return self.shape[:1] == (rows,) and not squeezed(self.shape[1:])

    def whole(self) -> Array:
        """All values along one axis. For flags, ids and lengths, which are small beside the rest."""
        size = math.prod(self.shape)
        check_fits(f"Reading {self.name!r}", 2 * size * self.dtype.itemsize, "Pass smaller sources.")
        return self.read(0, self.rows if self.shape else 1).reshape(-1)


class RoleColumns(dict[str, Column]):
    """The column for each role and each "extras/name". Of several it is the first, and `nested` has all."""

    def __init__(self, nested: Mapping[str, NestedColumns]) -> None:
        super().__init__({role: next(leaves_of(part)) for role, part in nested.items()})
        self.nested = nested
        self.rows = self["action"].rows


@dataclass(frozen=True)
class Deferred:
    """A column that is made only if it is used, because making it takes long or fails."""

    make: Callable[[], Column]


def refused(problem: str) -> Deferred:
    """Stands for a column that cannot be read, which matters only if it is needed."""

    def make() -> NoReturn:
        raise ValueError(problem)

    return Deferred(make)


def ranges(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Split `rows` into chunks."""
    step = max(1, CHUNK_BYTES // max(row_bytes, 1))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def columns_in(
    node: object, name: str, depth: int = 0, counter: Iterator[int] | None = None
) -> NestedColumns:
    """A part of a tree as a `Column`, or as dicts and tuples of them."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{name!r} nests deeper than {MAX_DEPTH} levels. Name the arrays in it with keys=.")
    inner, counter = children(node), counter or count(1)
    if inner is None:
        if next(counter) > MAX_LEAVES:
            raise ValueError(f"{name!r} is one of more than {MAX_LEAVES} arrays. Choose some with keys=.")
        return column_of(node, name)
    if not inner:
        raise ValueError(f"{name!r} is an empty group. Name the right column with keys=.")
    found = {key: columns_in(part, f"{name}/{key}", depth + 1, counter) for key, part in inner.items()}
    if all(isinstance(key, str) and _TUPLE_PART.fullmatch(key) for key in found):
        order = [TUPLE_PART.format(i) for i in range(len(found))]
        if set(order) == set(found):
            return tuple(found[key] for key in order)
    return found


def children(node: object) -> Tree | None:
    """What a group holds, or None for an array."""
    if isinstance(node, tuple) and all(isinstance(p, _PARTS) or getattr(p, "ndim", 0) for p in node):
        return {TUPLE_PART.format(i): part for i, part in enumerate(node)}
    if not isinstance(node, Mapping):
        return None
    if hasattr(node, "batch_size"):  # a TensorDict, which iterates over its rows
        return dict(node.items())
    return node


def column_of(value: Any, name: str) -> Column:
    """One array as a `Column`. It may hold text, or be a scalar, which reads as one row."""
    if isinstance(value, Column):
        return value
    if isinstance(value, Deferred):
        return value.make()
    dtype = getattr(value, "dtype", None)
    if hasattr(value, "iloc") and getattr(dtype, "kind", "") == "O":
        value = value.to_numpy(dtype=object)
    elif isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], str)):
        value = np.array(value, object)
    # HDF5 datasets and their like stay on disk until they are sliced.
    elif not isinstance(dtype, np.dtype) or hasattr(value, "iloc") or not hasattr(value, "__getitem__"):
        value = _as_array(value, name)
    if type(value) is np.ndarray and value.dtype == object and value.ndim == 1:
        return _of_cells(value, name)
    array = value if type(value) in (np.ndarray, np.memmap) else None
    dtype = value.dtype
    if arrays.is_read_as_float32(dtype):
        dtype, array = np.dtype(np.float32), None
    return Column(name, tuple(value.shape or ()), dtype, _slicer(value, name), array)


def readable(node: object, name: str) -> Column | None:
    """The node as a `Column`, or None if it is absent, a group or unreadable."""
    try:
        return column_of(node, name) if node is not None and children(node) is None else None
    except ValueError:
        return None


def of_numbers(column: Column) -> Column:
    if column.no_number:
        raise ValueError(
            f"{column.name!r} {column.no_number}, where numbers of one shape are needed. Repair that, or "
            "name another column with keys=."
        )
    if column.dtype.kind not in "biuf":
        raise _not_numbers(
            column.name, f"holds {'text or objects' if column.dtype == object else column.dtype}, not numbers"
        )
    return with_rows(column)


def with_rows(column: Column) -> Column:
    if not column.shape:
        raise ValueError(
            f"{column.name!r} is a scalar, not a row for each step. Name the right column with keys=."
        )
    return column


def _of_cells(cells: Array, name: str) -> Column:
    """A column from a DataFrame's objects, each of which is an array, a list, a number or a text."""

    def unpacked(cell: object) -> object:  # Parquet's nested lists come as object arrays of arrays
        if isinstance(cell, np.ndarray) and cell.dtype == object:
            return [unpacked(item) for item in cell]
        return cell

    def read(start: int, stop: int) -> Array:
        block = [unpacked(cell) for cell in cells[start:stop]]
        rows = _as_array(block, name)
        if start and rows.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"The rows of {name!r} differ in shape: {first.shape[1:]} and {rows.shape[1:]}. Pad them."
            )
        return rows

    if len(cells) > arrays.MAX_LIST_ITEMS:
        raise ValueError(
            f"{name!r} has more than {arrays.MAX_LIST_ITEMS:,} Python objects. Pass an array of numbers."
        )
    if len(cells) and isinstance(cells[0], str | bytes):
        return Column(name, cells.shape, cells.dtype, lambda start, stop: cells[start:stop])
    first = read(0, 1)
    dtypes = {read(*rows).dtype for rows in ranges(len(cells), first.nbytes)}
    return Column(name, (len(cells), *first.shape[1:]), np.result_type(first.dtype, *dtypes), read)


def _as_array(value: object, name: str) -> Array:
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
            rows = value[start:stop] if value.shape else np.reshape(value[()], 1)
        except OSError as error:
            raise ValueError(
                f"{name!r} cannot be read ({error}). The file is damaged, or its compression needs a plugin: "
                "try `import hdf5plugin` first."
            ) from None
        return np.asarray(rows) if rows.dtype.kind in "OSUT" else arrays.as_array(repr(name), rows)

    return read


class _Group(dict[str, object]):
    """A group that names with slashes imply. Unlike the caller's dicts, it may be added to."""


def is_hdf5(node: object) -> bool:
    """Whether this is an h5py group."""
    h5py = sys.modules.get("h5py")
    return h5py is not None and isinstance(node, h5py.Group)


def tree_of(source: Tree) -> Tree:
    """`source` with names such as "infos/qpos" put into groups, as in HDF5. Dots separate nothing."""
    if is_hdf5(source):  # it may hold too much to open
        return source
    source = {
        "/".join(map(str, name)) if isinstance(name, tuple) else name: node  # TensorDict's nested keys
        for name, node in (children(source) or {}).items()
    }
    tree: dict[str, Any] = {name: node for name, node in source.items() if "/" not in str(name)}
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


def find(tree: Tree, name: str) -> object:
    """What lies at a name such as "infos/qpos", or None."""
    if name in tree:
        return tree[name]
    node: object = tree
    for key in name.strip("/").split("/"):
        node = (children(node) or {}).get(key)
    return node


def leaves_in(node: object, name: str) -> Iterator[tuple[str, object]]:
    """The arrays in a part of a tree, with their whole names."""
    inner = children(node)
    if inner is None:
        yield name, node
    elif name.count("/") <= MAX_DEPTH:
        for key, part in inner.items():
            yield from leaves_in(part, f"{name}/{key}")


def has_rows(node: object) -> bool:
    """False for metadata that only shares a name with a column, such as `timeout=1000`."""
    if children(node) is not None:
        return True
    return not (node is None or np.isscalar(node) or getattr(node, "shape", None) == ())


def contents(tree: Tree) -> str:
    """A sentence that lists the names in a tree, down to those in its groups, with the shapes at hand."""
    nodes = [
        item
        for top, node in tree.items()
        for item in (
            [(f"{top}/{key}", part) for key, part in islice((children(node) or {}).items(), 41)]
            or [(top, node)]
        )
    ]
    shown = [
        repr(name) + (f" {tuple(node.shape or ())}" if hasattr(node, "shape") else "")
        for name, node in nodes[:40]
    ]
    return f"The data has {', '.join(shown) or 'no columns'}{' and more' * (len(nodes) > 40)}."
