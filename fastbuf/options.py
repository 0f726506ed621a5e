"""Checks for the scalar options of constructors and calls."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

MAX_CAPACITY = 2**31 - 1


def whole(name: str, value: Any, low: int, high: int = MAX_CAPACITY) -> int:
    """Return `value` as an int in [low, high]. Whole floats such as 1e6 pass."""
    if type(value) is int and low <= value <= high:
        return value
    problem = f"{name} must be a whole number from {low:,} to {high:,}, but got {value!r}"
    if isinstance(value, bool | np.bool_):
        raise TypeError(problem)
    if isinstance(value, float | np.floating):
        if not float(value).is_integer():
            raise ValueError(problem)
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(problem) from None
    if not low <= number <= high:
        raise ValueError(problem)
    return number


def real(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high]."""
    if type(value) is float and low <= value <= high and value != math.inf:
        return value
    bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    problem = f"{name} must be a finite number {bounds}, but got {value!r}"
    if getattr(value, "shape", None) == ():  # schedules often yield 0-d arrays and tensors
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(problem)
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(problem) from None
    if not (low <= number <= high and math.isfinite(number)):
        raise ValueError(problem)
    return number


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Return `value`, which must be one of the `allowed` strings."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, but got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Strings such as "False" are refused, not taken for True."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but got {value!r}")
    return bool(value)


def size_text(nbytes: float) -> str:
    """A byte count for people to read."""
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.0f} {unit}" if unit == "bytes" else f"{nbytes:,.1f} {unit}"
