"""Turn whatever a caller passes into a NumPy array, without changing a value unnoticed."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# Every integer below this size survives a trip through float64.
EXACT_INTEGERS = 2**53
_MAX_LIST_DEPTH = 32


def is_tensor(value: Any) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(name: str, value: Any) -> Array:
    """`value` as an array of real numbers on the host, sharing its memory where that is possible.

    Integers that NumPy could only hold rounded come back as Python objects.
    """
    try:
        array = _read(value, 0)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ValueError(
            f"{name} cannot be read as an array ({error}). Pass a dense array, or lists of equal length."
        ) from None
    kind = array.dtype.kind
    if (
        kind == "f"
        and isinstance(value, list | tuple)
        and (np.abs(array) >= np.float64(EXACT_INTEGERS)).any()
    ):
        return np.array(_items(value, 0), dtype=object)
    if kind in "biuf":
        return array
    if kind == "O" and all(isinstance(item, int | float | np.integer | np.floating) for item in array.flat):
        return array
    if kind == "V" and np.can_cast(array.dtype, np.float32):  # JAX's bfloat16 and its kin
        return array.astype(np.float32)
    got = f"an array of {array.dtype}" if array.ndim else f"a {type(value).__name__}"
    raise TypeError(f"{name} must hold real numbers or bools, but got {got}. Convert it to numbers first.")


def contiguous(value: Any) -> Array:
    """`value` as a C-contiguous array of whatever dtype it has."""
    return np.asarray(_read(value, 0), order="C")


def _read(value: Any, depth: int) -> Array:
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        try:
            return value.numpy(force=True)  # type: ignore[no-any-return]
        except TypeError:
            if not value.is_floating_point():
                raise
            return value.float().numpy(force=True)  # type: ignore[no-any-return]  # NumPy has no bfloat16
    if isinstance(value, np.ndarray) and np.any(getattr(value, "_mask", False)):
        raise ValueError("it has masked entries")
    if isinstance(value, list | tuple):
        try:
            return np.asarray(value)
        except (TypeError, RuntimeError):  # tensors inside, with grad or on a device
            return np.asarray([_read(item, _deeper(depth)) for item in value])
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return np.asarray(value.get())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _items(value: Any, depth: int) -> Any:
    """Nested lists of Python numbers, each as exact as it was given."""
    if isinstance(value, list | tuple):
        return [_items(item, _deeper(depth)) for item in value]
    return _read(value, depth).tolist()


def _deeper(depth: int) -> int:
    if depth >= _MAX_LIST_DEPTH:
        raise ValueError(f"its lists nest deeper than {_MAX_LIST_DEPTH}")
    return depth + 1


def squeezed(shape: Shape) -> Shape:
    """`shape` without its axes of length 1."""
    return tuple([length for length in shape if length != 1])


def check_shape(name: str, shape: Shape, expected: Shape) -> None:
    """Refuse a shape that differs from the expected one by more than axes of length 1."""
    if shape != expected and squeezed(shape) != squeezed(expected):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but {expected} is expected. Pass that shape: axes of "
            "length 1 are ignored, and nothing is broadcast."
        )


def cast(name: str, array: Array, dtype: np.dtype[Any], rows: Array | None = None) -> Array:
    """`array` as a C-contiguous array of `dtype`. A cast to an integer or bool must keep every value.

    `rows` is a mask over the leading axis: the values that it leaves out are not checked.
    """
    if array.dtype.type is dtype.type and array.dtype.isnative:
        return np.asarray(array, order="C")
    if dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        if rows is not None:
            array = array.copy()
            array[~rows] = 0
        _check_kept(name, array, dtype)
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            # The view settles aliases such as longlong, which astype takes for equal and leaves alone.
            return array.astype(dtype, order="C").view(dtype)
    except OverflowError:
        raise ValueError(f"{name} holds an integer too large for {dtype}. Scale it down.") from None


def _check_kept(name: str, array: Array, dtype: np.dtype[Any]) -> None:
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
                f"{name} is stored as {dtype}, which cannot hold {value!r}. Pass whole values from {low} to "
                f"{high}, or declare a dtype that holds it."
            )
