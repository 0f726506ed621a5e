"""The host memory that a buffer keeps for its batches, and lends to one batch at a time.

Fresh arrays cost an allocation each, and large ones page faults. So a block is used again, but only after
the death of its lease: an array that is made anew for each batch, and that is the base of every view which
the caller can reach. A tensor, a view of it or an autograd graph holds such a view through DLPack. Whatever
else may refer to a lease, such as a debugger, can only put off its death.
"""

import ctypes
import math
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np

from fastbuf._delivery.to_jax import ALIGNMENT, empty_aligned
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Array, Shape

# For each buffer, over all its kinds and sizes of batch, lent or not.
BUDGET = 256 << 20
# Enough for a loop that prefetches a few batches, or alternates between sizes.
MAX_BLOCKS = 12


def _nobody() -> None:
    return None


class Block:
    """Memory for one batch.

    Attributes:
        arrays: Its columns, for kernels to fill. They are never handed out.
        addresses: Where each column lies.
        holder: Returns None when nothing uses the memory any more.
        nbytes: What it takes of the budget.
        owner: Whatever the memory came from.
    """

    __slots__ = ("addresses", "arrays", "holder", "layout", "memory", "nbytes", "owner", "record", "shape")

    def __init__(
        self, layout: BatchLayout, shape: Shape, offsets: list[int], data: Array, nbytes: int, owner: Any
    ) -> None:
        self.layout, self.shape, self.nbytes, self.owner = layout, shape, nbytes, owner
        # With ctypes in between, NumPy makes the lease the base of its views, and not the array behind it.
        self.memory: Any = (ctypes.c_uint8 * len(data)).from_buffer(data.data)
        names = column_keys(layout)
        formats = [(field.dtype, layout.shape_of(shape, c)) for c, field in enumerate(layout.fields)]
        self.record = np.dtype({"names": names, "formats": formats, "offsets": offsets[:-1]})
        whole = np.ndarray((), self.record, data)
        self.arrays: Columns = tuple([whole[name] for name in names])
        self.addresses = [ctypes.addressof(self.memory) + offset for offset in offsets]
        self.holder: Callable[[], object] = _nobody

    def lease(self) -> Array:
        """One record with a field for each column, which is the quickest way to views of them."""
        lease = np.ndarray((), self.record, self.memory)
        self.holder = ref(lease)
        return lease


def column_keys(layout: BatchLayout) -> list[str]:
    """The name of each column in a lease."""
    return [str(column) for column in range(len(layout.fields))]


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
            if block.holder() is None and block.shape == shape and block.layout is layout:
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
        lent = [block for block in self.blocks if block.holder() is not None]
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
