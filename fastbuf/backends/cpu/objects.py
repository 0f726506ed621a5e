"""Where CPython and NumPy keep what the kernels read of their objects, checked when this is imported."""

import ctypes
import platform
import sys
from collections.abc import Iterator

import numpy as np

from fastbuf._storage.structs import Byte, Int, Int32, Struct, struct

# What every object starts with, the last word of which is its type. Free-threaded builds have more of it.
HEADER = object.__basicsize__
BYTES_DATA = bytes.__basicsize__ - 1  # which counts the closing zero
TUPLE_ITEMS = tuple.__basicsize__
C_CONTIGUOUS = 1
SWAPPED = ord(">" if sys.byteorder == "little" else "<")


@struct
class ArrayBody(Struct):
    data: Int
    ndim: Int32
    shape: Int
    strides: Int
    base: Int
    dtype: Int
    flags: Int32


@struct
class DtypeBody(Struct):
    scalar_type: Int
    kind: Byte
    code: Byte
    byte_order: Byte


def check_layouts() -> None:
    """Refuse an interpreter or a NumPy whose objects the kernels would misread."""
    for what, as_expected in _findings():
        if not as_expected:
            raise ImportError(
                f"fastbuf's kernels read Python's and NumPy's C structs, but {what} are laid out differently "
                f"in {platform.python_implementation()} {platform.python_version()} with NumPy "
                f"{np.__version__}. Use a 64-bit CPython 3.10 to 3.14 with NumPy 1.26 or 2."
            )


def _findings() -> Iterator[tuple[str, bool]]:
    """Read known objects as the kernels do. Each read is safe only if the findings before it hold."""
    yield "objects", sys.implementation.name == "cpython" and ctypes.sizeof(ctypes.c_void_p) == 8
    owner = np.zeros((3, 5, 7), np.float32)
    arrays = (owner[1:], owner[0].T, owner.view(owner.dtype.newbyteorder()))
    yield "objects", all(_word(id(value) + HEADER - 8) == id(type(value)) for value in (owner, arrays, 0.5))
    yield "tuples", _word(id(arrays) + HEADER) == len(arrays)
    yield "tuples", _words(id(arrays) + TUPLE_ITEMS, len(arrays)) == tuple(map(id, arrays))
    yield "floats", ctypes.string_at(id(np.pi) + HEADER, 8) == np.float64(np.pi).tobytes()
    for code in "?bBhHiIlLqQefd":
        scalar = np.dtype(code).type(101)
        yield "NumPy's scalars", ctypes.string_at(id(scalar) + HEADER, scalar.itemsize) == scalar.tobytes()
    for array in arrays:
        body = ArrayBody.from_address(id(array) + HEADER)
        found = (body.data, body.ndim, body.base, body.dtype, bool(body.flags & C_CONTIGUOUS))
        known = (array.ctypes.data, array.ndim, id(owner), id(array.dtype), array.flags.c_contiguous)
        yield "arrays", found == known and _words(body.shape, array.ndim) == array.shape
        dtype = DtypeBody.from_address(id(array.dtype) + HEADER)
        yield "dtypes", dtype.scalar_type == id(array.dtype.type)
        yield "dtypes", (dtype.byte_order != SWAPPED) == array.dtype.isnative


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _words(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address))


check_layouts()
