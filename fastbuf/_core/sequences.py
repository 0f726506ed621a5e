"""Read the options of `sample_sequences`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from fastbuf._storage.layout import ACROSS, INSIDE
from fastbuf._storage.protocol import Window
from fastbuf._util import options
from fastbuf.fields import MAX_LEAVES

_ALWAYS = ("ids", "weight", "valid", "is_first")
_MAX_NAMES = 2 * MAX_LEAVES  # more than any batch has


def read_window(length: Any, boundary: Any, capacity: int) -> Window:
    length = options.whole("length", length, 1)
    options.choice("boundary", boundary, ("inside", "pad", "cross"))
    if length > capacity:
        raise ValueError(
            f"length is {length:,}, but the buffer holds at most {capacity:,} steps. Ask for shorter "
            "sequences, or raise the capacity."
        )
    return Window(length, ACROSS if boundary == "cross" else INSIDE, whole=boundary != "pad" and length > 1)


def read_fields(fields: Any, names: Iterable[str]) -> frozenset[str]:
    """The names to copy: those in `fields`, or all if that is None."""
    known = [name for name in names if name not in _ALWAYS]
    if fields is None:
        return frozenset(known)
    usage = "fields must be a list of names, such as ['obs', 'action']"
    if isinstance(fields, str) or not options.is_iterable(fields):
        raise TypeError(f"{usage}, but got {options.brief(fields)}")
    wanted = list(islice(fields, _MAX_NAMES + 1))
    if len(wanted) > _MAX_NAMES:
        raise ValueError(f"{usage}, but got more than {_MAX_NAMES:,} items")
    for name in wanted:
        if not isinstance(name, str) or (name not in known and name not in _ALWAYS):
            raise ValueError(
                f"fields names {options.brief(name)}, but a batch has only {known}. Name top-level fields."
            )
    return frozenset(wanted).difference(_ALWAYS)
