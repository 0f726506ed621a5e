"""bfloat16, which NumPy lacks: the upper half of a float32, held here as the bits of an int16."""

import numpy as np
from numpy.typing import NDArray

NAN = 0x7FC0
LARGEST = 2.0**128 - 2.0**120
# The least float32 that rounds to infinity.
OVERFLOW = 2.0**128 - 2.0**119


def narrowed(values: NDArray[np.float32]) -> NDArray[np.int16]:
    """From float32, rounded to nearest, with ties to even."""
    bits = values.reshape(-1).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    halves = np.where(np.isnan(values.reshape(-1)), bits >> 16 & 0x8000 | NAN, rounded)
    return halves.astype(np.uint16).view(np.int16).reshape(values.shape)


def widened(halves: NDArray[np.int16]) -> NDArray[np.float32]:
    return (halves.reshape(-1).view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(halves.shape)
