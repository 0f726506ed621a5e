"""Keep an array that was computed from a batch's flags in step when `sample(out=batch)` refills them."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastbuf.arrays import is_tensor


class _Watch(NamedTuple):
    result: weakref.ref[Any]
    # Of `terminated`. An address also finds what came from a slice of the batch, or any other view of it.
    address: int
    compute: Callable[[], object]


watched: dict[int, _Watch] = {}  # by the id of each live derived array


def kept_up(terminated: object, compute: Callable[[], Any]) -> Any:
    """The result of a function of a batch's torch, NumPy or CuPy arrays, of which `terminated` is one."""
    result = np.asarray(compute()) if isinstance(terminated, np.ndarray) else compute()
    key, forget = id(result), watched.pop
    watched[key] = _Watch(weakref.ref(result, lambda _: forget(key, None)), address_of(terminated), compute)
    return result


def address_of(array: Any) -> int:
    if is_tensor(array):
        return int(array.data_ptr())
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def refresh(start: int, nbytes: int) -> None:
    """Compute again what came from the `terminated` in this memory."""
    for reference, address, compute in watched.copy().values():
        if start <= address < start + nbytes and (result := reference()) is not None:
            result[...] = compute()
