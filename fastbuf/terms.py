"""`Terms`: the layout of a flat observation whose parts each have a history."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fastbuf._util import options
from fastbuf.arrays import Array

MAX_TERMS = 1024


@dataclass(frozen=True, init=False, repr=False)
class Terms:
    """For `frame_stack`: a flat observation is terms side by side, each with its history, as in `AAABBBCCC`.

    Each history comes oldest first. Every reading is then stored once.

    Args:
        widths: The size of each term for one step, in the order of the observation.
        steps: The length of every history, or one for each term. 1 means no history.
    """

    widths: tuple[int, ...]
    steps: tuple[int, ...]

    def __init__(self, widths: Iterable[int], steps: int | Iterable[int]) -> None:
        widths = _counts("widths", widths, "each of widths")
        each = steps if options.is_iterable(steps) else [steps] * len(widths)
        steps = _counts("steps", each, "each of steps (1 for a term without history)")
        if len(steps) != len(widths):
            raise ValueError(
                f"Terms has {len(widths)} widths, but {len(steps)} steps. Pass one, or one for each term."
            )
        vars(self).update(widths=widths, steps=steps)

    def __repr__(self) -> str:
        return (
            f"Terms({list(self.widths)}, {list(self.steps) if len(set(self.steps)) > 1 else self.steps[0]})"
        )


def sizes_of(terms: Terms) -> list[int]:
    """Of each term with its history."""
    return [width * steps for width, steps in zip(terms.widths, terms.steps, strict=True)]


def split(terms: Terms, rows: Array) -> list[Array]:
    """Views of each term in some observations, by row, step and item."""
    pieces = np.split(rows.reshape(len(rows), sum(sizes_of(terms))), np.cumsum(sizes_of(terms))[:-1], axis=1)
    shapes = zip(terms.steps, terms.widths, strict=True)
    return [piece.reshape(len(rows), *shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _counts(name: str, given: Any, item: str) -> tuple[int, ...]:
    if isinstance(given, str | bytes | Mapping | Set) or not options.is_iterable(given):
        raise TypeError(f"{name} must be a list with a number for each term, but got {options.brief(given)}")
    counts = tuple([options.whole(item, count, 1) for count in islice(given, MAX_TERMS + 1)])
    if not 0 < len(counts) <= MAX_TERMS:
        raise ValueError(f"{name} must list 1 to {MAX_TERMS:,} terms. Join neighbours that have no history.")
    return counts
