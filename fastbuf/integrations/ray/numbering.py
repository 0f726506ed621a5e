"""The ids of a shard's rows. The id that callers see is `number * shards + shard`.

A buffer that is loaded from a checkpoint gives its next row the local id that a lost row had. So a row also
has a number, and each run of a shard numbers its new rows from a place that no earlier run has reached.
"""

import secrets
from collections.abc import Iterable

import numpy as np

from fastbuf.arrays import Array

# More rows than one shard will ever take: half a year at a million a second.
ROOM = 2**44
# Ids stay below this, so that a mix of 16 parts can still put its own into 64 bits.
_ID_BOUND = 2**59


def unused_number(shards: int) -> int:
    """Where to go on after `load`. Nothing tells how far the saved run went, or who else has loaded it."""
    return ROOM + secrets.randbelow(_ID_BOUND // shards - 3 * ROOM)


class Numbering:
    """`spans` has the first local id and the first number of each run that may still have rows."""

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        self.spans = [(local, number) for local, number in spans]

    def begin(self, local: int, number: int, oldest: int) -> None:
        """Number the rows from this local id on anew, and forget the runs with no rows from `oldest` on."""
        self.spans = [(first, n) for first, stop, n in self._bounded(local) if stop > max(first, oldest)]
        self.spans.append((local, number))

    def _bounded(self, added: int) -> list[tuple[int, int, int]]:
        stops = [*(first for first, _ in self.spans[1:]), added]
        return [(first, stop, number) for (first, number), stop in zip(self.spans, stops, strict=False)]

    def next_number(self, added: int) -> int:
        first, number = self.spans[-1]
        return number + added - first

    def numbers(self, local: Array) -> Array:
        """The numbers of held rows."""
        firsts, numbers = np.array(self.spans).T
        shifted: Array = local + (numbers - firsts)[np.searchsorted(firsts, local, "right") - 1]
        return shifted

    def local(self, numbers: Array, held: range) -> Array:
        """The local ids of these numbers, and -1 for rows that were evicted or lost."""
        local = np.full(len(numbers), -1, np.int64)
        for first, stop, number in self._bounded(held.stop):
            shift = number - first
            inside = (numbers >= max(first, held.start) + shift) & (numbers < stop + shift)
            local[inside] = numbers[inside] - shift
        return local
