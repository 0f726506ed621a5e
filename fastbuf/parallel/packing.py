"""Check the values of a call and copy them into a ring. Slots that are not yet published are scratch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._storage import inputs
from fastbuf._storage.layout import FIRST_FIELD, PRIORITY, WHERE, ColumnSpec, Layout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import EXACT_INTEGERS, HALF_LIMITS, SHORT_DOT, Array, Shape, surely_below
from fastbuf.fields import ALWAYS_TOLERATED, is_halved
from fastbuf.parallel.ring import HAS_PRIORITY, PRESENT, Ring

_FLOATS = frozenset({float, np.float64, np.float32})
_REALS = _FLOATS | {int}
_INTEGERS = frozenset({int, *(np.dtype(code).type for code in "bBhHiIlLqQ")})
_FLAGS = frozenset({bool, np.bool_})
_BOOL, _FLOAT32, _FLOAT64 = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.float64)


def _scalar_route(column: ColumnSpec, array: Array) -> tuple[frozenset[type], frozenset[type], Any]:
    """The types of scalar that a slot takes as they are, those that it takes if small, and where they go."""
    dtype, none = array.dtype, frozenset[type]()
    if math.prod(array.shape[1:]) != 1:
        return _FLAGS if column.broadcast and dtype == _BOOL else none, none, array
    if dtype == np.float16:
        return none, none, array
    # A memoryview takes a scalar faster than an array does, and refuses integers that are out of range.
    numbers = array.reshape(-1).data
    if dtype.kind == "f":
        return none, _REALS, numbers
    return _FLAGS if dtype == _BOOL else _INTEGERS, none, numbers


class Packer:
    """Values of the usual types are copied as they are. The rest take the buffer's own conversions."""

    def __init__(self, ring: Ring, layout: Layout, shape: Shape) -> None:
        """`shape` is the env axis of `add`'s arguments, or () if they have none."""
        self._ring, self._layout, self._shape = ring, layout, shape
        self._columns = layout.inputs[FIRST_FIELD:]
        self._routes = []  # plain tuples, which `fill` unpacks faster than named ones
        for index, array in enumerate(ring.columns, FIRST_FIELD):
            shapes = (array.shape[1:],) if ring.lanes > 1 else (array.shape[2:], array.shape[1:])
            column = layout.inputs[index]
            # The ring holds float32 that is yet to be rounded, but a value too large must be refused here.
            same = None if is_halved(column.field) else array.dtype
            # No column that is float32 or float64 in the ring refuses a value below this size.
            small = ALWAYS_TOLERATED if column.field.from_float64 else float(EXACT_INTEGERS)
            if column.field.store_as == "float16":
                small = HALF_LIMITS["float16"][0]
            self._routes.append((array, same, shapes, *_scalar_route(column, array), small, index))
        self._marks: Any = ring.marks if ring.lanes > 1 else ring.marks.reshape(-1).data
        self._limit = layout.priority.limit if layout.priority else -1.0

    def fill(self, slot: int, where: Any, priority: object, values: Sequence[Any]) -> None:
        """One row for each lane."""
        mark = PRESENT
        if where is not None and not (
            type(where) is np.ndarray and where.dtype is _BOOL and where.shape == (self._ring.lanes,)
        ):
            where = inputs.convert_one(self._layout.inputs[WHERE], where, self._shape)
        if priority is not None:
            self._fill_priority(slot, where, priority)
            mark |= HAS_PRIORITY
        for value, (array, same, shapes, scalars, reals, numbers, small, index) in zip(values, self._routes):  # noqa: B905
            cls = type(value)
            if cls is np.ndarray:
                dtype = value.dtype
                if dtype is same and value.shape in shapes:
                    array[slot] = value
                    continue
                if (
                    (dtype is _FLOAT64 or dtype is _FLOAT32)  # envs give the former
                    and array.dtype is _FLOAT32
                    and value.shape in shapes
                    and _put_small(array, slot, value, small)
                ):
                    continue
            elif cls in scalars or (cls in reals and abs(value) < small):
                try:
                    numbers[slot] = value
                    continue
                except (ValueError, OverflowError):
                    pass  # the conversion will say why
            array[slot] = self._convert(index, value, where)
        if where is None:
            self._marks[slot] = mark
        else:
            self._ring.marks[slot] = np.where(where, mark, 0)

    def _convert(self, index: int, value: object, where: Array | None) -> object:
        column = self._layout.inputs[index]
        if value is None:
            return _default(column)
        if where is None:
            return inputs.convert_one(column, value, self._shape)
        # Only a whole call's conversion lets the skipped rows of a list be None.
        call: list[object] = [None] * (index + 1)
        call[WHERE], call[index] = where, value
        return inputs.convert(self._layout, tuple(call), self._shape, partial=True)[index]

    def _fill_priority(self, slot: int, where: Array | None, priority: Any) -> None:
        cls = type(priority)
        if cls in _FLOATS:
            usable = abs(float(priority)) <= self._limit
        else:
            usable = (
                cls is np.ndarray
                and (priority.dtype is _FLOAT32 or priority.dtype is _FLOAT64)
                and priority.shape == (self._ring.lanes,)
                and float(np.abs(priority).max()) <= self._limit
            )
        if not usable:
            priority = inputs.convert(self._layout, (None, None, where, priority), self._shape)[PRIORITY]
        self._ring.priorities[slot] = priority

    def scatter(
        self, slots: int | slice, lanes: int | Array, converted: Columns, rows: slice | Array
    ) -> None:
        """Put those `rows` of a converted call at these places, and leave the slots' other lanes empty."""
        ring, priority = self._ring, converted[PRIORITY]
        for column, array, value in zip(self._columns, ring.columns, converted[FIRST_FIELD:], strict=True):
            array[slots, lanes] = _default(column) if value is None else value[rows]
        if priority is not None:
            ring.priorities[slots, lanes] = priority[rows]
        ring.marks[slots] = 0
        ring.marks[slots, lanes] = PRESENT if priority is None else PRESENT | HAS_PRIORITY


def _put_small(array: Array, slot: int, floats: Array, small: float) -> bool:
    """Copy floats to a slot of float32. False if a finite one may not be below `small` in size."""
    try:
        if floats.size <= SHORT_DOT:
            if not surely_below(floats, small):
                return False
            array[slot] = floats
        else:
            with np.errstate(all="ignore", over="raise"):
                array[slot] = floats
                # It overflows for just those values, and is quicker than min and max.
                np.multiply(array[slot], np.float32(2.0**128 / small))
    except (FloatingPointError, RuntimeWarning):  # also an underflow, if NumPy was told to mind that
        return False
    return True


def _default(column: ColumnSpec) -> Array:
    if column.field.default is None:
        raise nesting.missing(column.name)
    return column.field.default
