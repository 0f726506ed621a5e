"""The columns of a batch, and how they lie in one block when the batch crosses to or from a device."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fastbuf._storage.layout import FIRST_OBS, WEIGHT
from fastbuf.arrays import Array, Shape
from fastbuf.fields import Field, repeated
from fastbuf.nesting import map_leaves

# Room for a multiple of this many rows keeps every column of a block aligned for the widest moves.
_ALIGNED_ROWS = 16
_FLAG = Field((), "bool")


class BatchLayout:
    """A kind of batch.

    Attributes:
        fields: Each column's value for one draw. Kernels skip a column of size 0.
        names: The column, or nested columns, behind each name that the caller sees.
    """

    def __init__(self, fields: Sequence[Field], names: dict[str, Any]) -> None:
        self.fields, self.names = tuple(fields), names
        self.offsets = [0, *accumulate(field.nbytes for field in fields)]
        self.draw_size = self.offsets[-1]

    def of_sequences(self, length: int, wanted: Collection[str]) -> "BatchLayout":
        """The batch of `length` steps to a draw, with two more columns: `valid` and `is_first`."""
        count = len(self.fields)
        names = {name: self.names[name] for name in self.names if name in wanted or name in ("ids", "weight")}
        copied = set(range(FIRST_OBS))  # the columns before the observations are small, and always filled
        map_leaves(copied.add, names)
        fields = [
            repeated(field, length) if column in copied or column >= count else Field((0,), field.dtype)
            for column, field in enumerate((*self.fields, _FLAG, _FLAG))
        ]
        fields[WEIGHT] = self.fields[WEIGHT]
        return BatchLayout(fields, names | {"valid": count, "is_first": count + 1})

    def with_relabeled(self) -> "BatchLayout":
        """The batch with one more column: `relabeled`."""
        return BatchLayout((*self.fields, _FLAG), self.names | {"relabeled": len(self.fields)})

    @staticmethod
    def padded(shape: Shape) -> int:
        """The draws that each column of a block has room for."""
        return -(-math.prod(shape) // _ALIGNED_ROWS) * _ALIGNED_ROWS

    def offset(self, shape: Shape, column: int) -> int:
        """Where a column starts in a block. Column -1 gives the size of the block."""
        return self.padded(shape) * self.offsets[column]

    def view(self, block: Array, shape: Shape, column: int) -> Array:
        """A column of a block on the host."""
        field = self.fields[column]
        return np.ndarray(shape + field.shape, field.dtype, block, self.offset(shape, column))
