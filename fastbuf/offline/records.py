"""Turn single transitions, each a dict or the like, into columns."""

import dataclasses
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from fastbuf import arrays
from fastbuf.arrays import Array, Shape, squeezed
from fastbuf.nesting import leaves_of
from fastbuf.offline import columns
from fastbuf.offline.columns import Column, Deferred, Tree, children, find, leaves_in
from fastbuf.offline.names import FLAGS, is_sparse, role_of
from fastbuf.offline.scratch import ScratchColumn, ScratchFile
from fastbuf.offline.steps import LoadOptions

_OBJECT_BYTES = 128  # what a small array takes beside its values


def as_mapping(item: object) -> Tree | None:
    """The named values of a dict, a named tuple or a dataclass."""
    if isinstance(item, tuple):
        return dict(item._asdict()) if hasattr(item, "_asdict") else None
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return children(item)


def is_transition(item: object, request: LoadOptions) -> bool:
    """Whether this is one step, and not columns of steps."""
    record = as_mapping(item)
    if record is None or columns.is_hdf5(item):
        return False
    shapes = {role: _shapes(record, role, request) for role in ("obs", "action", "reward", "next_obs")}
    if shapes["reward"] and request.reward_shape:
        longest = max(shapes["reward"], key=len)
        return len(longest) <= len(request.reward_shape) and longest != (0,)  # [] is an episode without steps
    if shapes["reward"]:
        if squeezed(longest := max(shapes["reward"], key=len)) or not longest:
            return not longest
        # One reward in an array: an episode of one step has one action, and at most two observations.
        fitting = {
            "action": [(1,)],
            "next_obs": [(1,)],
            "obs": [(1,)] if shapes["next_obs"] else [(1,), (2,)],
        }
        return any(
            found and all(s[:1] not in fitting[role] for s in found)
            for role, found in shapes.items()
            if role in fitting
        )
    if hasattr(item, "batch_size"):
        return not item.batch_size and _shape(find(record, "next/reward")) == (1,)
    flags = [shape for role in (*FLAGS, "episode") for shape in _shapes(record, role, request)]
    has_step_values = bool(shapes["next_obs"]) or "frame_index" in record
    is_text = any(isinstance(node, str) and role_of(str(name)) == "action" for name, node in record.items())
    is_single = shapes["action"] == [()] or (is_text and not shapes["action"])
    return is_single or (has_step_values and bool(flags) and not any(flags))


def _shapes(record: Tree, role: str, request: LoadOptions) -> list[Shape]:
    """The shapes of the record's values that may play this role."""
    guessed = tuple(name for name in record if isinstance(name, str) and role_of(name) == role)
    nodes = (find(record, name) for name in leaves_of(request.keys.get(role) or guessed))
    firsts = (next((leaf for _, leaf in leaves_in(node, "")), None) for node in nodes)
    depth = len(request.reward_shape) if role == "reward" else 0
    return [shape for node in firsts if (shape := _shape(node, depth)) is not None]


def _shape(value: object, depth: int = 0) -> Shape | None:
    """`depth` says how far to look into the first items of lists."""
    if value is None or isinstance(value, str | bytes):
        return None
    if isinstance(value, list | tuple):
        return (len(value), *((_shape(value[0], depth - 1) or ()) if value and depth else ()))
    return tuple(getattr(value, "shape", ()))


def unzipped(tree: Tree) -> Tree:
    """Turn the tuples of rows that `zip(*transitions)` gives into lists. Other tuples stay groups."""
    if type(tree) is not dict:
        return tree
    rewards = (node for name, node in tree.items() if role_of(str(name)) == "reward")
    if not (steps := next((len(node) for node in rewards if type(node) is tuple), 0)):
        return tree
    return {name: list(n) if type(n) is tuple and len(n) == steps else n for name, n in tree.items()}


def as_columns(transitions: Iterable[object], stack: ExitStack) -> dict[str, Column | Deferred]:
    """A column for each array, under names such as "obs/pixels". `stack` removes their scratch file."""
    scratch = ScratchFile(stack)
    leaves: dict[str, _Leaf] = {}
    held = 0
    for number, item in enumerate(transitions):
        record = as_mapping(item)
        if record is None:
            raise TypeError(
                f"Transition {number:,} is a {type(item).__name__}, and the first is not. Pass dicts."
            )
        values = dict(leaf for key, node in record.items() for leaf in leaves_in(node, str(key)))
        for name in values:
            if name not in leaves:
                leaves[name] = _Leaf(name, scratch, number)
        for name, leaf in leaves.items():
            held += leaf.add(values.get(name))
        if held >= columns.CHUNK_BYTES:
            held = 0
            for leaf in leaves.values():
                leaf.flush()
    return {name: leaf.column() for name, leaf in leaves.items()}


class _Leaf:
    """Gathers the values of one name into blocks."""

    def __init__(self, name: str, scratch: ScratchFile, rows: int) -> None:
        self._column, self._is_sparse = ScratchColumn(name, scratch), is_sparse(name)
        self._column.skip(rows)
        self._waiting: list[Array] = []

    def add(self, value: object) -> int:
        """Append the next transition's value, and return the bytes that it holds until `flush`."""
        column, waiting = self._column, self._waiting
        if column.problem:
            return 0
        value = False if value is None and self._is_sparse else value
        dtype = object if isinstance(value, str) else None
        try:
            # A copy, because a generator may yield the same array again with other values.
            array = np.array(arrays.as_array(column.name, value) if dtype is None else value, dtype)
        except (TypeError, ValueError):
            problem = "is missing" if value is None else "holds no numbers"
            column.refuse(f"{problem} in row {column.rows + len(waiting):,}")
            return 0
        if waiting and (array.shape, array.dtype.hasobject) != (waiting[0].shape, waiting[0].dtype.hasobject):
            self.flush()
        self._waiting.append(array)
        return array.nbytes + _OBJECT_BYTES

    def flush(self) -> None:
        if self._waiting:
            self._column.append(
                np.stack(self._waiting) if self._waiting[0].dtype == object else np.array(self._waiting)
            )
        self._waiting = []

    def column(self) -> Column | Deferred:
        self.flush()
        return self._column.column()
