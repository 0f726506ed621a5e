"""What sharding needs of a buffer beyond its public calls: flat columns, and the roots of its trees."""

import math
from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._core import core_of
from fastbuf._storage import inputs
from fastbuf._storage.layout import FIRST_FIELD, PRIORITY
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch
from fastbuf.fields import parts
from fastbuf.replay import ReplayBuffer


def of_batch(buffer: ReplayBuffer, batch: Batch) -> list[Array]:
    """The arrays of a batch, in the order of the arrays that `handoff(buffer).take` gives."""
    columns: list[Any] = [None] * len(core_of(buffer).batch.fields)
    _place(core_of(buffer).batch.names, batch, columns)
    return columns


def _place(numbers: Any, value: Any, columns: list[Any]) -> None:
    # Not a closure, whose reference to itself would keep the batch's memory from being reused.
    if isinstance(numbers, int):
        columns[numbers] = value
    else:
        for key, part in parts(numbers):
            _place(part, value[key], columns)


def handoff(model: ReplayBuffer) -> Any:
    """Turns arrays on the host into batches, in the model's output and on its device."""
    return core_of(model).kind().handoff


def read_priorities(model: ReplayBuffer, priorities: Any, shape: Shape) -> Array:
    """Checked as `update_priorities` checks them, and flat."""
    if priorities is None:
        raise TypeError("priorities must be a number, or an array in the shape of ids, but got None")
    converted: Array = inputs.convert(core_of(model).layout, (None, None, None, priorities), shape)[PRIORITY]
    return converted


def read_fields(model: ReplayBuffer, fields: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """Checked as `update` checks them, with one axis of rows, and None for the leaves that were left out."""
    model.update(np.full(shape, -1), **fields)
    given = (*[None] * FIRST_FIELD, *core_of(model).schema.changes(fields))
    converted = inputs.convert(core_of(model).layout, given, shape, partial=True)
    return {
        name: nesting.map_leaves(converted.__getitem__, core_of(model).batch.names[name]) for name in fields
    }


def least_mass(buffer: ReplayBuffer) -> float:
    """The least positive mass held. Infinity if there is none, or if weights do not depend on it."""
    if buffer.priority and buffer.priority.normalize == "buffer":
        return _root(buffer, "mins") or math.inf
    return math.inf


def largest_priority(buffer: ReplayBuffer) -> float:
    """The largest seen, or with `initial="held"` the largest held."""
    if buffer.priority and buffer.priority.initial == "held":
        return _root(buffer, "maxes")
    return float(buffer.stats()["max_priority"])


def _root(buffer: ReplayBuffer, tree: str) -> float:
    root = np.empty(1, np.float64)
    core_of(buffer).store.read(getattr(core_of(buffer).store.state().tree, tree).address, root)
    return float(root[0])
