"""Turn whatever a caller passes into a NumPy array, without changing a value unnoticed."""

import math
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from fastbuf._util import bfloat16
from fastbuf._util.host_memory import check_fits
from fastbuf._util.options import brief

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# Every integer below this size survives a trip through float64.
EXACT_INTEGERS = 2**53
MAX_AXES = 16
MAX_LIST_DEPTH = 32
MAX_LIST_ITEMS = 2**28
# NumPy limits the other lengths of an empty array too.
MAX_EMPTY_EXTENT = 2**24
# Up to this many elements, converting a value is harmless even if it is then refused.
FEW_ELEMENTS = 2**20
# BLAS starts threads for longer dot products.
SHORT_DOT = 8192

_FLOAT32 = np.dtype(np.float32)
_NUMBERS = {bool, int, float}
# The types that cannot mark a value as missing.
_UNMASKED = {*_NUMBERS, *np.sctypeDict.values(), np.ndarray, range, str, bytes}
_LISTS = {list, tuple}

# For each dtype of two bytes: its largest value, and the least float32 that rounds to infinity.
HALF_LIMITS = {"float16": (65504.0, 65520.0), "bfloat16": (bfloat16.LARGEST, bfloat16.OVERFLOW)}


def is_on_gpu(value: object) -> bool:
    return bool(value.is_cuda) if is_tensor(value) else hasattr(value, "__cuda_array_interface__")


def is_tensor(value: object) -> TypeGuard["Tensor"]:
    """Whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def shape_of(name: str, value: object) -> Shape:
    """The shape that `as_array` would give, without converting anything large."""
    if type(value) is np.ndarray:
        return tuple(value.shape)
    try:
        if is_tensor(value):
            _check_plain(value)
        if (hasattr(value, "__array__") or hasattr(value, "__dlpack__")) and hasattr(value, "shape"):
            return tuple(value.shape)
        lengths, inner, _ = _outline(value)
    except Exception as error:
        raise _unreadable(name, error) from None
    return as_array(name, value).shape if inner is None else lengths + inner


def _outline(value: object) -> tuple[Shape, Shape | None, object]:
    """Follow first items down: the lengths of the lists, the shape of their items if known, and one item.

    A range, or lists that repeat one list, can stand for more than any machine holds.
    """
    lengths: Shape = ()
    while isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview):
        _deeper(len(lengths))
        lengths += (len(value),)
        value = value[0] if lengths[-1] else 0
    if math.prod(length or 1 for length in lengths) > MAX_LIST_ITEMS:
        raise ValueError(f"a list or range may have {MAX_LIST_ITEMS:,} items, but its shape is {lengths}")
    if is_tensor(value):
        _check_plain(value)
    shape = () if type(value) in _NUMBERS else getattr(value, "shape", None)
    return lengths, tuple(shape) if lengths and isinstance(shape, tuple) else None, value


def _unreadable(name: str, error: Exception) -> Exception:
    cause = str(error)[:300] or type(error).__name__
    if isinstance(error, MemoryError):
        return MemoryError(f"{name} is too large to read. {cause}")
    return ValueError(
        f"{name} cannot be read as an array ({cause}). Pass a dense array, or lists of equal length."
    )


def is_read_as_float32(dtype: np.dtype) -> bool:
    """JAX's bfloat16 and its kin, which NumPy does not know as numbers."""
    return dtype.kind == "V" and np.can_cast(dtype, np.float32)


def as_array(name: str, value: object) -> Array:
    """`value` as an array of real numbers on the host, sharing its memory where that is possible.

    Integers that NumPy could only hold rounded come back as Python objects.
    """
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        array = _read(value, 0)
        kind = array.dtype.kind
        if kind == "f" and isinstance(value, list | tuple):
            return _unrounded(value, array)
        if kind == "O" and array.size > MAX_LIST_ITEMS:
            raise ValueError(f"it has more than {MAX_LIST_ITEMS:,} Python objects")
        if is_read_as_float32(array.dtype):
            _check_copy(array.size, 4)
            return array.astype(np.float32)
    except Exception as error:  # the value's own methods may raise anything
        raise _unreadable(name, error) from None
    if kind in "biuf":
        return array
    if kind == "O" and all(isinstance(item, int | float | np.integer | np.floating) for item in array.flat):
        return array
    got = f"an array of {array.dtype}" if array.ndim else f"a {type(value).__name__}"
    raise TypeError(f"{name} must hold real numbers or bools, but got {got}. Convert it to numbers first.")


def _unrounded(value: Sequence[object], floats: Array) -> Array:
    """The floats that NumPy made of lists, or Python objects if it may have rounded an integer."""
    if (np.abs(floats) >= np.float64(EXACT_INTEGERS)).any():
        exact = np.array(_items(value, 0), dtype=object)
        if any(type(item) is int and abs(item) >= EXACT_INTEGERS for item in exact.flat):
            return exact
    return floats


def contiguous(value: Any, most: float = math.inf) -> Any:
    """`value` as a C-contiguous array of any dtype, unless that means copying more than `most` elements."""
    if type(value) is not np.ndarray:
        if _is_plain_list(value):
            return _read_lists(value, 0)
        if isinstance(value, Sequence) and math.prod(shape_of("", value)) > most:
            return value
        value = _read(value, 0)
    return np.asarray(value, order="C") if value.size <= most else value


def _is_plain_list(value: object) -> TypeGuard[list[object]]:
    """Whether this is one of the usual lists, which cannot be absurd: of numbers, or of a few rows."""
    if type(value) is not list or not value:
        return False
    first = value[0]
    if type(first) in _NUMBERS:
        return True
    if type(first) is list and first and type(first[0]) in _NUMBERS:
        size = len(first)
    elif type(first) is np.ndarray:
        size = first.size
    else:
        return False
    return len(value) * size <= FEW_ELEMENTS and len(set(map(type, value))) == 1


def _check_even(value: Sequence[object], shape: Shape) -> None:
    """NumPy would unpack a huge range before it found that its siblings are shorter."""
    level: list[Any] = [value]
    for length in shape[1:]:
        level = [item for items in level if not isinstance(items, range) for item in items]
        level = [item for item in level if isinstance(item, Sequence)]
        if any(len(item) != length for item in level):
            raise ValueError("its lists differ in length")


def _check_copy(elements: int, item_size: int) -> None:
    if elements > FEW_ELEMENTS:
        check_fits(f"A copy of its {elements:,} elements", elements * item_size, "Pass less at a time.")


def _check_plain(tensor: "Tensor") -> None:
    if tensor.is_nested:
        raise ValueError("it is a nested tensor: call to_padded_tensor(0)")
    if tensor.is_quantized:
        raise ValueError("it is a quantized tensor: call dequantize()")


def _read(value: Any, depth: int) -> Array:
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        _check_plain(value)
        if not value.is_cpu:
            _check_copy(value.numel(), value.element_size())
        try:
            return value.numpy(force=True)  # type: ignore[no-any-return]
        except TypeError:
            if not value.is_floating_point():
                raise
            _check_copy(value.numel(), 4)
            return value.float().numpy(force=True)  # type: ignore[no-any-return]  # NumPy has no bfloat16
    if type(value) in _NUMBERS:
        return np.asarray(value)
    if isinstance(value, Sequence):
        return _read_lists(value, depth)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        _check_copy(math.prod(value.shape), value.dtype.itemsize)
        return np.asarray(value.get())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    if _has_nulls(value):
        raise ValueError("it has missing values: fill them or drop their rows")
    array = np.asanyarray(value)  # `__array__` may give a masked array, as netCDF's does
    if type(array) is not np.ndarray and np.any(getattr(array, "mask", False)):
        raise ValueError("it has masked entries: choose their value with filled(0)")
    return np.asarray(array)


def _has_nulls(value: Any) -> bool:
    """Whether a column or table of Arrow or pandas has missing values, which NumPy would take for NaN."""
    if hasattr(value, "null_count"):  # a method in Polars
        return bool(np.asarray(value.null_count() if callable(value.null_count) else value.null_count).any())
    if hasattr(value, "itercolumns"):
        return any(map(_has_nulls, value.itercolumns()))
    if (pandas := sys.modules.get("pandas")) is None:
        return False
    if isinstance(value, pandas.DataFrame):
        return any(_has_nulls(column) for _, column in value.items())
    return getattr(getattr(value, "dtype", None), "na_value", None) is pandas.NA and bool(value.isna().any())


def _read_lists(value: Sequence[object], depth: int) -> Array:
    if not _is_plain_list(value):
        lengths, inner, item = _outline(value)
        _check_copy(math.prod(lengths + (inner or ())), getattr(item, "itemsize", 8))
        _check_even(value, lengths + (inner or ()))
    if isinstance(value, range) and max(map(abs, (value.start, value.stop, value.step))) < EXACT_INTEGERS:
        return np.arange(value.start, value.stop, value.step, dtype=np.int64)  # without an object for each
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # tensors inside, with grad or on a device
        return np.asarray([_read(item, _deeper(depth)) for item in value])
    if not isinstance(value, range | str | bytes | bytearray | memoryview):
        _check_items(value, depth)
    return array


def _check_items(level: Sequence[object], depth: int) -> None:
    """NumPy drops the masks of what it finds in lists. It has read these, so their size is harmless."""
    while not (types := set(map(type, level))) <= _UNMASKED:
        rows: Iterable[Any] = level
        if not types <= _LISTS:
            rows = [item for item in level if type(item) in _LISTS]
            for item in level:
                if type(item) not in _UNMASKED and type(item) not in _LISTS and not is_tensor(item):
                    _read(item, _deeper(depth))
        level = list(chain.from_iterable(rows))


def _items(value: object, depth: int) -> object:
    """Nested lists of Python numbers, each as exact as it was given."""
    if isinstance(value, list | tuple):
        return [_items(item, _deeper(depth)) for item in value]
    return _read(value, depth).tolist()


def _deeper(depth: int) -> int:
    if depth >= MAX_LIST_DEPTH:
        raise ValueError(f"its lists nest deeper than {MAX_LIST_DEPTH} levels, or contain themselves")
    return depth + 1


def squeezed(shape: Shape) -> Shape:
    """`shape` without its axes of length 1."""
    return tuple([length for length in shape if length != 1])


def check_axes(name: str, shape: Shape) -> None:
    """Refuse a shape that could not be part of a batch's, however much memory there is."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"{name} may have at most {MAX_AXES} axes. Merge some.")
    if 0 in shape and math.prod(length or 1 for length in shape) > MAX_EMPTY_EXTENT:
        raise ValueError(
            f"{name} has an axis of length 0, so the others may multiply to {MAX_EMPTY_EXTENT:,}, but got "
            f"{tuple(shape)}. Shorten them."
        )


def check_shape(name: str, shape: Shape, expected: Shape) -> None:
    """Refuse a shape that differs from the expected one by more than axes of length 1."""
    if shape != expected and squeezed(shape) != squeezed(expected):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but {expected} is expected. Pass that shape: axes of "
            f"length 1 are ignored, and nothing is broadcast.{_reward_advice(name, shape, expected)}"
        )


def _reward_advice(name: str, shape: Shape, expected: Shape) -> str:
    """The reward is a step's first value to be checked, and its shape is seldom declared."""
    if name != "reward" or len(expected) > 1 or not shape or squeezed(shape[:-1]) != squeezed(expected):
        return ""
    envs = (
        "" if expected else f" If they belong to {shape[-1]} envs, pass num_envs={shape[-1]} to the buffer."
    )
    return (
        f" For {shape[-1]} rewards in a step, make the buffer with reward_space=Field(({shape[-1]},)).{envs}"
    )


def cast(name: str, array: Array, dtype: np.dtype, rows: Array | None = None) -> Array:
    """`array` as a C-contiguous array of `dtype`.

    A cast to an integer or bool must keep every value, and one to a float must keep finite values finite.
    `rows` is a mask over the leading axis: the values that it leaves out are not checked.
    """
    if array.dtype.type is dtype.type and array.dtype.isnative:
        return np.asarray(array, order="C")
    if dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        array = only_rows(array, rows)
        _check_kept(name, array, dtype)
    result, overflowed = _converted(name, array, dtype)
    if overflowed:
        suspects = only_rows(array, rows)[np.isinf(result)]
        _check_infinite(name, suspects[suspects != 0], dtype.name, float(np.finfo(dtype).max))
    return result


def cast_for_half(name: str, array: Array, half: str, rows: Array | None = None) -> Array:
    """As `cast` to float32, for values that must stay finite when a kernel rounds them on to `half`."""
    largest, overflow = HALF_LIMITS[half]
    result = np.asarray(array, order="C") if array.dtype is _FLOAT32 else _converted(name, array, _FLOAT32)[0]
    if not surely_below(result, overflow):
        result = only_rows(result, rows)  # the kernel rounds skipped rows too
        _check_infinite(name, array[np.abs(result) >= overflow], half, largest)
    return result


def only_rows(array: Array, rows: Array | None) -> Array:
    """`array` with zeros in the rows that a mask leaves out."""
    if rows is not None:
        array = array.copy()
        array[~rows] = 0
    return array


def surely_below(floats: Array, limit: float) -> bool:
    """A quick test that every value is smaller than `limit` in size. False proves nothing."""
    if floats.size <= SHORT_DOT:
        return float(np.vdot(floats, floats)) < limit * limit
    return -limit < float(floats.min()) and float(floats.max()) < limit


def _converted(name: str, array: Array, dtype: np.dtype) -> tuple[Array, bool]:
    """The array in `dtype`, and whether that overflowed. The processor's flag tells, without a search."""
    flags = []
    try:
        with np.errstate(all="ignore", over="call", call=lambda *flag: flags.append(flag)):
            # The view settles aliases such as longlong, which astype takes for equal and leaves alone.
            return array.astype(dtype, order="C").view(dtype), bool(flags)
    except OverflowError:
        raise ValueError(f"{name} holds an integer too large for {dtype}. Scale it down.") from None


def _check_infinite(name: str, values: Array, dtype: str, largest: float) -> None:
    """Refuse values that are to be stored as infinities, unless they were passed as such."""
    if (finite := values[np.abs(values) != math.inf]).size:
        shown = brief(finite[0]) if type(finite[0]) is int else str(finite[0])
        raise ValueError(
            f"{name} is stored as {dtype}, which cannot hold {shown}: it would become infinite. Scale the "
            f"values, clip them with np.clip(x, -{largest}, {largest}), or declare a dtype that holds them."
        )


def _check_kept(name: str, array: Array, dtype: np.dtype) -> None:
    if array.size == 0:
        return
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    flat = array.reshape(-1)
    if flat.dtype.kind == "O":
        suspects = [item.item() if isinstance(item, np.generic) else item for item in flat]
    else:
        # As Python numbers, which compare exactly where NumPy would round the bound to a float.
        suspects = [flat.min().item(), flat.max().item()]
        if flat.dtype.kind == "f":
            suspects += flat[flat != np.trunc(flat)][:1].tolist()
    for value in suspects:
        if not low <= value <= high or value != int(value):
            raise ValueError(
                f"{name} is stored as {dtype}, which cannot hold {brief(value)}. Pass whole values from "
                f"{low} to {high}, or declare a dtype that holds it."
            )
