"""Arrays for batches, reused once nobody holds them: fresh ones cost an allocation each, and page faults."""

import math
from sys import getrefcount
from typing import NamedTuple

import numpy as np

from fastbuf.arrays import Shape
from fastbuf.backends.cpu.memory import check_fits
from fastbuf.backends.layout import Layout
from fastbuf.backends.protocol import Columns

# Enough for a loop that prefetches a few batches, or alternates between sizes.
_MAX_KEPT = 6
_MAX_KEPT_BYTES = 1 << 29


class _Kept(NamedTuple):
    shape: Shape
    arrays: Columns
    nbytes: int
    references: int  # while nobody else holds any


class Outputs:
    """Hands out a tuple of arrays for each batch.

    A batch holds the tuple. A NumPy view, a tensor, a view of that tensor or an autograd graph that saved it
    holds one array, as its base or through DLPack. So reference counts tell exactly when all are free.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._kept: list[_Kept] = []

    def take(self, shape: Shape) -> Columns:
        for kept_shape, arrays, _, references in self._kept:
            if kept_shape == shape and sum(map(getrefcount, arrays), getrefcount(arrays)) == references:
                return arrays

        nbytes = math.prod(shape) * self._layout.output_size
        check_fits(f"A batch of shape {shape}", nbytes, "Ask for fewer rows at a time.")
        arrays = tuple([np.empty(shape + field.shape, field.dtype) for field in self._layout.outputs])
        if nbytes <= _MAX_KEPT_BYTES:
            # Counted as above, plus the reference that `_Kept` is about to hold.
            references = sum(map(getrefcount, arrays), getrefcount(arrays)) + 1
            self._kept.append(_Kept(shape, arrays, nbytes, references))
            while len(self._kept) > _MAX_KEPT or sum(kept.nbytes for kept in self._kept) > _MAX_KEPT_BYTES:
                del self._kept[0]
        return arrays
