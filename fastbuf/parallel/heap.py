"""Values of varying length in a ring: their bytes lie in a circle, and a slot has the place of each."""

import numpy as np

from fastbuf._storage import varying
from fastbuf._storage.protocol import Columns
from fastbuf._util.options import size_text
from fastbuf.arrays import Array
from fastbuf.parallel.ring import READ, Ring


class HeapWriter:
    """The writer's side. Like positions of slots, those of bytes never wrap."""

    def __init__(self, ring: Ring, columns: tuple[int, ...]) -> None:
        self._ring, self._columns = ring, columns
        # Where the bytes of each slot start, or of the call that filled it. The spare one is the next slot's.
        self._starts = np.zeros(ring.slots + 1, np.int64)

    def sizes(self, converted: Columns, rows: Array, together: bool) -> Array:
        """0 and the running sum of the rows' bytes. Raises if one, or all `together`, could never be sent."""
        sizes = np.array([sum(len(converted[c][row]) for c in self._columns) for row in rows], np.int64)
        if (most := int(sizes.sum() if together else sizes.max(initial=0))) > len(self._ring.heap):
            raise ValueError(
                f"The values of varying length in one add take {size_text(most)}, but this writer has room "
                f"for {size_text(len(self._ring.heap))}. Pass a larger value_bytes to Inbox."
            )
        return np.append(0, sizes.cumsum())

    def has_room(self, position: int, nbytes: int) -> bool:
        starts = self._starts
        used = starts[position % len(starts)] - starts[self._ring.load(READ) % len(starts)]
        return bool(used + nbytes <= len(self._ring.heap))

    def put(self, position: int, count: int, converted: Columns, rows: Array) -> Columns:
        """Needs room. Copy in these rows' values for `count` slots, and return the call with their places."""
        starts, heap, call = self._starts, self._ring.heap, list(converted)
        start = end = int(starts[position % len(starts)])
        for column in self._columns:
            places = call[column] = np.zeros((len(converted[column]), 2), np.int64)
            for row in rows.tolist():
                data = np.frombuffer(converted[column][row], np.uint8)
                first = heap[end % len(heap) :][: len(data)]
                first[:], heap[: len(data) - len(first)] = data[: len(first)], data[len(first) :]
                places[row], end = (end % len(heap), len(data)), end + len(data)
        starts[np.arange(position + 1, position + count + 1) % len(starts)] = [start] * (count - 1) + [end]
        return tuple(call)


def take(heap: Array, places: Array) -> Array:
    """The learner's side: a column of the values at these places."""
    column = np.empty(len(places), object)
    for row, (start, size) in enumerate(places.tolist()):
        first = heap[start : start + size]
        column[row] = varying.Encoded(first.tobytes() + heap[: size - len(first)].tobytes())
    return column
