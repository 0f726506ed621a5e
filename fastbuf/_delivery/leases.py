"""The host memory that a buffer keeps for its batches, and lends to one batch at a time.

Fresh arrays cost an allocation each, and large ones page faults. So a block is used again, but only when
nothing else refers to its lease or to its views. A batch holds the lease. Every array that the caller can
reach has one of the views as its base, and a tensor or an autograd graph holds one through DLPack. Whatever
else may refer to them, such as a debugger, can only put off the reuse.
"""

import ctypes
import math
from collections import deque
from collections.abc import Callable
from sys import getrefcount
from typing import Any, TypeAlias

import numpy as np

from fastbuf._delivery.to_jax import ALIGNMENT, empty_aligned
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Array, Shape

# For each buffer, over all its kinds and sizes of batch, lent or not.
BUDGET = 256 << 20
# Enough for a loop that prefetches a few batches, or alternates between sizes.
MAX_BLOCKS = 12

# A batch's columns for kernels to fill, the views that count their holders, and their addresses.
Lease: TypeAlias = tuple[Columns, Any, Any]
# The references to an item that one tuple alone holds. A real block could be counted under a debugger.
UNSHARED = sum(map(getrefcount, (object(),)))


class Block:
    """Memory for one batch.

    Attributes:
        counted: Its lease, and then the views.
        unused: The references that these have in all while the block is not lent.
        busy: Tells whether a device still reads it.
        nbytes: What it takes of the budget.
        owner: Whatever the memory came from.
    """

    __slots__ = ("busy", "counted", "layout", "nbytes", "owner", "shape", "unused")

    def __init__(
        self, layout: BatchLayout, shape: Shape, offsets: list[int], data: Array, nbytes: int, owner: Any
    ) -> None:
        self.layout, self.shape, self.nbytes, self.owner = layout, shape, nbytes, owner
        # With ctypes in between, NumPy makes a view the base of its own views, and not the array behind it.
        memory: Any = (ctypes.c_uint8 * len(data)).from_buffer(data.data)
        forms = [
            (layout.shape_of(shape, c), f.dtype, memory, offsets[c]) for c, f in enumerate(layout.fields)
        ]
        views = tuple([np.ndarray(*form) for form in forms])
        arrays = tuple(map(np.ndarray.view, views))  # untouched by what a caller does to a base
        addresses = [ctypes.addressof(memory) + offset for offset in offsets]
        self.counted: tuple[Any, ...] = ((arrays, views, addresses), *views)
        self.unused = UNSHARED + (UNSHARED + 2) * len(views)  # also in `views`, and as a base
        self.busy: Callable[[], bool] = lambda: False

    def is_lent(self) -> bool:
        return sum(map(getrefcount, self.counted)) != self.unused or self.busy()


class KeptMemory:
    """The blocks of one buffer. The buffer's lock guards it."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._missed: deque[tuple[int, Shape]] = deque(maxlen=MAX_BLOCKS)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def clear(self) -> None:
        """Let go of every block. One that is lent lives on as its batch's own."""
        self.blocks.clear()
        self._missed.clear()

    def idle(self, layout: BatchLayout, shape: Shape) -> Block | None:
        for block in self.blocks:
            if block.layout is layout and block.shape == shape and not block.is_lent():
                return block
        return None

    def make_room(self, layout: BatchLayout, shape: Shape, nbytes: int) -> bool:
        """Whether to add a block of this size, after dropping idle ones if need be.

        A lent block is never dropped for a new one. A caller who keeps one small field of every batch
        therefore ties up the budget and no more: later batches get separate arrays.
        """
        if (id(layout), shape) not in self._missed:  # a size that is asked for once is not worth keeping
            self._missed.append((id(layout), shape))
            return False
        lent = [block for block in self.blocks if block.is_lent()]
        if not nbytes or len(lent) >= MAX_BLOCKS or sum(block.nbytes for block in lent) + nbytes > BUDGET:
            return False
        while len(self.blocks) >= MAX_BLOCKS or self.nbytes + nbytes > BUDGET:
            self.blocks.remove(next(block for block in self.blocks if block not in lent))
        return True

    def add(self, layout: BatchLayout, shape: Shape, offsets: list[int]) -> Block | None:
        """A new block of ordinary memory, if there is room. The last offset is its size."""
        if not self.make_room(layout, shape, offsets[-1]):
            return None
        data = empty_aligned((offsets[-1],), np.dtype(np.uint8))
        self.blocks.append(block := Block(layout, shape, offsets, data, len(data), data))
        return block


def aligned_offsets(layout: BatchLayout, shape: Shape) -> list[int]:
    """Where each column of a block starts so that it begins a cache line, and where the last one ends."""
    offsets, rows = [0], math.prod(shape)
    for field in layout.fields:
        offsets.append(offsets[-1] + -(-rows * field.nbytes // ALIGNMENT) * ALIGNMENT)
    return offsets
