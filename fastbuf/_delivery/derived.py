"""Keep an array that was computed from a batch's flags in step when `sample(out=batch)` refills them."""

import weakref
from typing import Any

import numpy as np

from fastbuf.arrays import is_tensor

# For each derived array that is alive: its weak reference, the address of `terminated`, and both flags.
# The address also finds those that came from a slice of the batch, or from any other view of its memory.
watched: dict[int, tuple[Any, int, Any, Any]] = {}


def done(terminated: Any, truncated: Any) -> Any:
    """Either flag, as an array of their library. They are torch, NumPy or CuPy arrays."""
    result = _either(terminated, truncated)
    if isinstance(terminated, np.ndarray):
        result = np.asarray(result)
    address = address_of(terminated)
    key, forget = id(result), watched.pop
    watched[key] = (weakref.ref(result, lambda _: forget(key, None)), address, terminated, truncated)
    return result


def address_of(array: Any) -> int:
    if is_tensor(array):
        return int(array.data_ptr())
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def refresh(start: int, nbytes: int) -> None:
    """Compute again what came from the `terminated` in this memory."""
    for reference, address, terminated, truncated in watched.copy().values():
        if start <= address < start + nbytes and (result := reference()) is not None:
            result[...] = _either(terminated, truncated)


def _either(terminated: Any, truncated: Any) -> Any:
    return (terminated != 0) | (truncated != 0)
