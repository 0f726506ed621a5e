"""Read the options of `sample_sequences`."""

from collections.abc import Iterable
from typing import Any

from fastbuf import options
from fastbuf.backends.layout import ACROSS, INSIDE
from fastbuf.backends.protocol import Window

_ALWAYS = ("ids", "weight", "valid", "is_first")


def read_window(length: Any, boundary: Any, capacity: int) -> Window:
    length = options.whole("length", length, 1)
    options.choice("boundary", boundary, ("inside", "pad", "cross"))
    if length > capacity:
        raise ValueError(
            f"length is {length:,}, but the buffer holds at most {capacity:,} steps. Ask for shorter "
            "sequences, "
            "or raise the capacity."
        )
    return Window(length, ACROSS if boundary == "cross" else INSIDE, whole=boundary != "pad" and length > 1)


def read_fields(fields: Any, names: Iterable[str]) -> frozenset[str]:
    """The names to copy: those in `fields`, or all if that is None."""
    known = [name for name in names if name not in _ALWAYS]
    if fields is None:
        return frozenset(known)
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list of names, such as ['obs', 'action'], but got {fields!r}")
    wanted = [name for name in fields if name not in _ALWAYS]
    for name in wanted:
        if name not in known:
            raise ValueError(f"fields names {name!r}, but a batch has only {known}. Name top-level fields.")
    return frozenset(wanted)
