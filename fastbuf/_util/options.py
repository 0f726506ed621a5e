"""Checks for the scalar options of constructors and calls."""

import contextlib
import math
import operator
import os
import reprlib
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

import numpy as np

MAX_CAPACITY = 2**31 - 1


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxlong, self.maxother = 2, 80, 80, 80

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 256 else f"a number of {x.bit_length():,} bits"

    def repr_instance(self, x: object, level: int) -> str:
        if isinstance(x, np.ndarray) and x.size > self.maxlist:
            return f"an array of shape {x.shape}"
        return super().repr_instance(x, level)


brief = _Brief().repr
"""`repr` for messages: short and quick, however large or deep the value."""


def whole(name: str, value: Any, low: int, high: int = MAX_CAPACITY) -> int:
    """Return `value` as an int in [low, high]. Whole floats such as 1e6 pass."""
    if type(value) is int and low <= value <= high:
        return value
    number = None
    is_float = isinstance(value, float | np.floating)
    if is_float and float(value).is_integer():
        number = int(value)
    elif not isinstance(value, bool | np.bool_):
        with contextlib.suppress(TypeError, RuntimeError):
            number = operator.index(value)
    if number is not None and low <= number <= high:
        return number
    error = ValueError if is_float or number is not None else TypeError
    raise error(f"{name} must be a whole number from {low:,} to {high:,}, but got {brief(value)}")


def seed(value: object) -> int | None:
    """Return a `seed` option as an int, or None."""
    return None if value is None else whole("seed", value, 0, 2**128 - 1)


def real(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high]."""
    if type(value) is float and low <= value <= high and value != math.inf:
        return value
    number = value
    # Schedules often yield 0-d arrays and tensors.
    if getattr(value, "ndim", None) == 0 and not getattr(value, "mask", False):
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            number = value.item()
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    with contextlib.suppress(OverflowError):
        if is_number and low <= float(number) <= high and math.isfinite(number):
            return float(number)
    bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    error = ValueError if is_number else TypeError
    raise error(f"{name} must be a finite number {bounds}, but got {brief(value)}")


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    """Return `value`, which must be one of the `allowed` strings."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, but got {brief(value)}")
    return value


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Strings such as "False" are refused, not taken for True."""
    if value is True or value is False:
        return value
    is_whole = isinstance(value, int | np.bool_ | np.integer) and not isinstance(value, np.timedelta64)
    if not is_whole or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but got {brief(value)}")
    return bool(value)


def is_iterable(value: object) -> bool:
    """Whether `value` could be a list of names or parts. Arrays of numbers only seem so."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, Iterable) and not hasattr(value, "ndim")


def check_device(device: object) -> None:
    """Refuse what no library would take for a device. Each library then checks its own."""
    if isinstance(device, int | np.integer):
        whole("device", device, 0)
    elif not (device is None or isinstance(device, str) or "device" in type(device).__name__.lower()):
        raise TypeError(
            "device must be a name such as 'cpu' or 'cuda:0', a GPU's number, a library's own device or "
            f"None, but got {brief(device)}"
        )


def check_path(name: str, path: str) -> None:
    """Refuse text that the system cannot take for a path."""
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(path):
            return
    raise ValueError(f"{name} holds a character that no path may have: {brief(path)}")


def size_text(nbytes: float) -> str:
    """A byte count for people to read."""
    if nbytes >= 2**80:
        return f"about 10**{math.log10(nbytes):.0f} bytes"
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.0f} {unit}" if unit == "bytes" else f"{nbytes:,.1f} {unit}"
