"""The staging ring between one writer and the learner: where its bytes lie, and who may touch them when.

A slot holds one `add`, with a lane for each of the writer's envs. Positions count slots, and never wrap. The
writer fills the slot at `WRITTEN` if that is below `GATE`, and then raises `WRITTEN`. The learner empties the
slots below `WRITTEN`, and then raises `READ` and `GATE`. Each word has one author, so neither side ever holds
anything that the other needs, and a slot that was not finished is never seen.
"""

import ctypes
import math
import mmap
from collections.abc import Iterator
from time import monotonic, sleep

import numpy as np

from fastbuf._storage.layout import FIRST_FIELD, Layout
from fastbuf.arrays import Array
from fastbuf.fields import Field
from fastbuf.parallel.atomics import atomics

# The places of the shared words. The writer's and the learner's lie on different cache lines.
WRITTEN, CLAIMED = 0, 1
GATE, READ, FINAL = 16, 17, 18
_ALIGNMENT = 256

# In place of a position in GATE: the learner is fixing, or has fixed, the FINAL position that it will read.
SEALING, SEALED = -1, -2

# The bits of a row's mark, which is 0 if there is no row or the buffer has it.
PRESENT, STARTS_EPISODE, HAS_PRIORITY = 1, 2, 4

DEFAULT_BYTES = 1 << 23
_PLACE = Field((2,), "int64")  # the start and size of a value in the heap
_FEWEST_SLOTS, _MOST_SLOTS = 4, 1 << 14
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5e-5, 4e-3


class InboxClosedError(RuntimeError):
    """No more steps can be sent: the learner has ended, or the inbox or this writer was closed."""


def _fields(layout: Layout) -> list[Field]:
    """The ring's arrays: marks, priorities, and one for each of the buffer's fields."""
    priorities = Field(() if layout.priority else (0,), "float64")
    own = [_PLACE if column.field.stands_for else column.field for column in layout.inputs[FIRST_FIELD:]]
    return [Field((), "uint8"), priorities, *own]


def slot_size(layout: Layout, lanes: int) -> int:
    return lanes * sum(field.nbytes for field in _fields(layout))


def default_slots(layout: Layout, lanes: int) -> int:
    return min(max(DEFAULT_BYTES // slot_size(layout, lanes), _FEWEST_SLOTS), _MOST_SLOTS)


def offsets(layout: Layout, slots: int, lanes: int) -> list[int]:
    """Where each array starts, and last where they end. Any further bytes are the heap."""
    starts = [_ALIGNMENT]
    for field in _fields(layout):
        starts.append(starts[-1] + -(-slots * lanes * field.nbytes // _ALIGNMENT) * _ALIGNMENT)
    return starts


class Ring:
    """One process's view of a ring. Each array has the shape `(slots, lanes, ...)`."""

    def __init__(self, memory: mmap.mmap, layout: Layout, slots: int, lanes: int) -> None:
        self.slots, self.lanes = slots, lanes
        starts = offsets(layout, slots, lanes)
        self.heap = np.frombuffer(memory, np.uint8)[starts[-1] :]
        arrays: list[Array] = [
            np.ndarray((slots, lanes, *field.shape), field.dtype.type, memory, offset)
            for field, offset in zip(_fields(layout), starts, strict=False)
        ]
        self.marks, self.priorities, *self.columns = arrays
        # Plain reads, which are sound only for the words that this side writes itself.
        self.own_words = memoryview(memory)[:_ALIGNMENT].cast("q")
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.atomics = atomics()

    def load(self, word: int) -> int:
        return self.atomics.load(self.address + 8 * word)

    def store(self, word: int, value: int) -> None:
        self.atomics.store(self.address + 8 * word, value)


def attempts(timeout: float | None) -> Iterator[None]:
    """Yield at once, and then after ever longer pauses until the time is up.

    Both sides poll, because a process could be killed while it holds a semaphore or a condition.
    """
    deadline, pause = math.inf if timeout is None else monotonic() + timeout, _SHORTEST_PAUSE
    yield
    while (left := deadline - monotonic()) > 0:
        sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield
