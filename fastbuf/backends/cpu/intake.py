"""Read a call's arguments straight from the Python objects, checking types and shapes on the way.

Doing this in Python, or through Numba's dispatcher, would cost several times the rest of an `add`. Only the
usual types are read here: C-contiguous NumPy arrays and Python and NumPy scalars. The rest are declined, and
come back converted. `objects.py` says where the values lie in those objects.
"""

import ctypes
import math

import numpy as np

from fastbuf._storage.layout import ENV_IDS, FIRST_FIELD, IDS, Layout
from fastbuf._storage.state import Memory, table
from fastbuf._storage.structs import Bytes, Flag, Float, Int, Span, Struct, struct
from fastbuf.arrays import EXACT_INTEGERS, squeezed
from fastbuf.backends.cpu.lowering.halves import narrow
from fastbuf.backends.cpu.lowering.intrinsics import (
    address_of,
    as_flags,
    as_float32s,
    as_floats,
    as_int32s,
    as_ints,
    block_of_ints,
    bytes_at,
    ints_at,
    part,
    python_int,
)
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.lowering.pointers import struct_at
from fastbuf.backends.cpu.objects import C_CONTIGUOUS, HEADER, SWAPPED, TUPLE_ITEMS, ArrayBody, DtypeBody
from fastbuf.fields import SPACE_TOLERANCE, as_held, held_name, held_values, is_halved

# The types that are cast here. NumPy casts the others.
_CAST_TYPES = (np.float32, np.float64, np.int64, np.int32, np.uint8, np.bool_)
FLOAT32, FLOAT64, INT64, INT32, UINT8, BOOL = range(len(_CAST_TYPES))
OTHER, BFLOAT16, FLOAT16 = -1, len(_CAST_TYPES), len(_CAST_TYPES) + 1  # these two are rounded from float32
_ITEM_SIZES = tuple(np.dtype(scalar_type).itemsize for scalar_type in _CAST_TYPES)

# Larger casts are left to NumPy, whose overhead no longer counts by then.
_SCRATCH_BYTES = 1 << 20
# The tree nodes of this many rows stay in the first-level cache.
_TREE_CHUNK = 256
_STAGING_BYTES = 4096


@struct
class HostInput(Struct):
    """One input of the current call, in its column's dtype."""

    data: Bytes
    stride: Int  # bytes from one row's value to the next, or 0 if one value serves all
    given: Flag
    tensor: Int  # the torch tensor that `array` describes, if the call says that any is described
    array: ArrayBody


@struct
class Expected(Struct):
    """What one input column takes."""

    scalar_type: Int
    type_code: Int  # its place in `_CAST_TYPES`, or OTHER, BFLOAT16 or FLOAT16
    shape: Span[Int]  # without axes of length 1
    items: Int
    size: Int
    tolerance: Float  # a cast to float32 must err by less. Only an overflow errs by infinity.
    default: Bytes
    has_default: Flag
    broadcast: Flag


@struct
class Intake(Struct):
    """What a buffer expects, and where the arrays of the current call are."""

    expected: Span[Expected]
    sources: Span[HostInput]
    scratch: Bytes
    scratch_used: Int
    nodes: Span[Int]  # with `numbers`, scratch for the part of a batch that is on its way through the tree
    numbers: Span[Float]
    staging: Bytes  # where a few rows are put together on their way to the ring
    # The addresses of Python objects, which differ from one process to the next.
    cast_types: Span[Int]
    ndarray: Int
    float_type: Int
    int_type: Int
    none: Int
    true: Int
    false: Int


def new_intake(layout: Layout, memory: Memory) -> Intake:
    def ints(values: tuple[int, ...]) -> Span[int]:
        return table(memory, [ctypes.c_int64(value) for value in values])

    expected = []
    for column in layout.inputs:
        field = column.field
        default = field.default_bytes()
        type_code = _CAST_TYPES.index(field.dtype.type) if field.dtype.type in _CAST_TYPES else OTHER
        if is_halved(field):
            default = held_values(field, np.frombuffer(default, np.float32)).tobytes()
            type_code = BFLOAT16 if held_name(field) == "bfloat16" else FLOAT16
        expected.append(
            Expected(
                scalar_type=0 if is_halved(field) else id(field.dtype.type),
                type_code=type_code,
                shape=ints(squeezed(field.shape)),
                items=math.prod(field.shape),
                size=as_held(field).nbytes,
                tolerance=SPACE_TOLERANCE if field.from_float64 else math.inf,
                default=Span(memory.copy_of(default), len(default)),
                has_default=field.default is not None,
                broadcast=column.broadcast,
            )
        )
    scratch = _SCRATCH_BYTES + layout.envs * sum(layout.halved)  # so that no add of all envs needs more
    return Intake(
        expected=table(memory, expected),
        sources=table(memory, [HostInput()] * len(expected)),
        scratch=Span(memory.empty(scratch), scratch),
        nodes=Span(memory.empty(8 * _TREE_CHUNK), _TREE_CHUNK),
        numbers=Span(memory.empty(8 * _TREE_CHUNK), _TREE_CHUNK),
        staging=Span(memory.empty(_STAGING_BYTES), _STAGING_BYTES),
        cast_types=ints(tuple(map(id, _CAST_TYPES))),
        ndarray=id(np.ndarray),
        float_type=id(float),
        int_type=id(int),
        none=id(None),
        true=id(True),
        false=id(False),
    )


intake_at = struct_at(Intake)
_array_at = struct_at(ArrayBody)
_dtype_at = struct_at(DtypeBody)


@kernel
def type_of(address: int) -> int:
    return ints_at(address + HEADER - 8, 1)[0]


@kernel
def tuple_items(address: int) -> Span[int]:
    return ints_at(address + TUPLE_ITEMS, ints_at(address + HEADER, 1)[0])


@kernel
def _size(array: ArrayBody) -> int:
    shape, size = ints_at(array.shape, array.ndim), 1
    for axis in range(len(shape)):
        size *= shape[axis]
    return size


@kernel
def array_address(address: int) -> int:
    """Where an array's memory starts."""
    data: int = _array_at(address + HEADER).data
    return data


@kernel
def array_bytes(address: int, item_size: int) -> Bytes:
    """The memory of a contiguous array that the store made itself."""
    array = _array_at(address + HEADER)
    return bytes_at(array.data, _size(array) * item_size)


@kernel
def count_items(intake: Intake, address: int, column: int, described: bool) -> int:
    """The number of elements in one input of a tuple, or -1 if that is no array."""
    value, source = tuple_items(address)[column], intake.sources[column]
    if described and value == source.tensor:
        return _size(source.array)
    return _size(_array_at(value + HEADER)) if type_of(value) == intake.ndarray else -1


@kernel
def read_inputs(intake: Intake, address: int, rows: int, partial: bool, described: bool) -> bool:
    """Point `intake.sources` at the values in a tuple, or decline. A `partial` call may leave out fields."""
    values = tuple_items(address)
    intake.scratch_used = 0
    for column in range(len(intake.sources)):
        expected, source = intake.expected[column], intake.sources[column]
        source.given = column < len(values) and values[column] != intake.none
        if not described:
            source.tensor = 0
        if source.given:
            if not _read_value(intake, values[column], expected, source, rows, column in (IDS, ENV_IDS)):
                return False
        elif column >= FIRST_FIELD and not partial:
            if not expected.has_default:
                return False
            source.data = expected.default
            source.stride = 0
    return True


@inlined
def _read_value(
    intake: Intake, value: int, expected: Expected, source: HostInput, rows: int, is_id: bool
) -> bool:
    scalar_type = type_of(value)
    if scalar_type == intake.ndarray or value == source.tensor:
        array = source.array if value == source.tensor else _array_at(value + HEADER)
        dtype = _dtype_at(array.dtype + HEADER)
        if not array.flags & C_CONTIGUOUS or dtype.byte_order == SWAPPED:
            return False
        if not _shape_fits(ints_at(array.shape, array.ndim), rows, expected.shape):
            return False
        scalar_type, data = dtype.scalar_type, array.data
        source.stride = expected.size
    elif expected.items == 1 and (rows == 1 or expected.broadcast):
        data = value + HEADER  # where Python floats and NumPy scalars keep their value
        rows = 1
        source.stride = 0
    else:
        return False

    if scalar_type == expected.scalar_type:
        source.data = bytes_at(data, rows * expected.size)
        return True
    return _read_cast(intake, value, scalar_type, data, expected, source, rows, is_id)


@kernel
def _read_cast(
    intake: Intake,
    value: int,
    scalar_type: int,
    data: int,
    expected: Expected,
    source: HostInput,
    rows: int,
    is_id: bool,
) -> bool:
    if expected.type_code == OTHER or intake.scratch_used + rows * expected.size > len(intake.scratch):
        return False
    source.data = part(intake.scratch, intake.scratch_used, rows * expected.size)
    intake.scratch_used += (rows * expected.size + 7) & -8
    if scalar_type == intake.int_type:
        number = python_int(value)
        return abs(number) < EXACT_INTEGERS and _put(source.data, expected, 0, number)
    if value == intake.true or value == intake.false:
        return not is_id and _put(source.data, expected, 0, 1.0 if value == intake.true else 0.0)
    type_code = FLOAT64 if scalar_type == intake.float_type else OTHER
    for known in range(len(intake.cast_types)):
        if scalar_type == intake.cast_types[known]:
            type_code = known
    if type_code == OTHER or (is_id and type_code != INT32):
        return False
    items = rows * expected.items
    return _cast(source.data, expected, bytes_at(data, items * _ITEM_SIZES[type_code]), type_code, items)


@kernel
def _shape_fits(shape: Span[int], rows: int, expected: Span[int]) -> bool:
    """Whether `shape` is `(rows, *expected)`, axes of length 1 aside."""
    place = 0 if rows == 1 else -1  # -1 stands for the axis of rows
    for axis in range(len(shape)):
        if shape[axis] != 1:
            if place == len(expected) or shape[axis] != (rows if place < 0 else expected[place]):
                return False
            place += 1
    return place == len(expected)


@kernel
def _cast(target: Bytes, expected: Expected, source: Bytes, type_code: int, items: int) -> bool:
    """Cast as NumPy would. Decline a value that the column might not keep."""
    if type_code == FLOAT64 and expected.type_code == FLOAT32:
        lost, tolerance = False, expected.tolerance
        for i in range(items):
            number = as_floats(source)[i]
            as_float32s(target)[i] = number
            lost |= _error(number) >= tolerance
        return not lost
    if type_code == FLOAT32 and expected.type_code >= BFLOAT16:
        return _narrowed(target, source, expected)
    for i in range(items):
        if type_code == FLOAT32:
            number = as_float32s(source)[i]
        elif type_code == FLOAT64:
            number = as_floats(source)[i]
        elif type_code == INT64:
            number = float(as_ints(source)[i])
            if abs(number) >= EXACT_INTEGERS:
                return False
        elif type_code == INT32:
            number = float(as_int32s(source)[i])
        elif type_code == UINT8:
            number = float(source[i])
        else:
            number = 1.0 if as_flags(source)[i] else 0.0
        if not _put(target, expected, i, number):
            return False
    return True


@kernel
def _narrowed(target: Bytes, singles: Bytes, expected: Expected) -> bool:
    """Kept apart, so that its loops are compiled once."""
    return narrow(target, singles, expected.type_code == BFLOAT16)


@kernel
def _error(number: float) -> float:
    """How far float32 moves a number. For an infinity or NaN that is NaN, which reaches no tolerance."""
    return abs(number - float(np.float32(number)))


@kernel
def _put(target: Bytes, expected: Expected, i: int, number: float) -> bool:
    type_code = expected.type_code
    if type_code == FLOAT32:
        as_float32s(target)[i] = number
        return not _error(number) >= expected.tolerance
    if type_code == FLOAT64:
        as_floats(target)[i] = number
        return True
    if type_code >= BFLOAT16:
        single = bytes_at(address_of(block_of_ints()), 4)
        as_float32s(single)[0] = number
        return _narrowed(part(target, 2 * i, 2), single, expected) and _error(number) != math.inf
    if not abs(number) < EXACT_INTEGERS:
        return False
    whole = int(number)
    if type_code == INT64:
        as_ints(target)[i] = whole
    elif type_code == INT32:
        as_int32s(target)[i] = whole
        whole = as_int32s(target)[i]
    else:
        whole &= 1 if type_code == BOOL else 0xFF
        target[i] = whole
    return whole == number


@kernel
def value_of(source: HostInput, i: int, size: int) -> Bytes:
    """The bytes that an input gives for its row i."""
    return part(source.data, i * source.stride, size)


@kernel
def flag_of(source: HostInput, i: int) -> bool:
    flag: bool = as_flags(value_of(source, i, 1))[0]
    return flag


@kernel
def priority_of(source: HostInput, i: int) -> float:
    priority: float = as_floats(value_of(source, i, 8))[0]
    return abs(priority)
