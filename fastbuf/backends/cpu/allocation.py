"""Blocks of host memory."""

import ctypes

import numpy as np

from fastbuf._storage.layout import CACHE_LINE
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array


class HostMemory:
    """Blocks that start on a cache line and live as long as this object."""

    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}

    def empty(self, nbytes: int) -> int:
        # Pages become resident when first written. NumPy asks for huge ones, which spare random reads
        # most of their address translation.
        return self._keep(np.empty(nbytes + CACHE_LINE, np.uint8))

    def zeros(self, nbytes: int) -> int:
        return self._keep(np.zeros(nbytes + CACHE_LINE, np.uint8))

    def copy_of(self, data: bytes) -> int:
        address = self.empty(len(data))
        ctypes.memmove(address, data, len(data))
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def check_fits(self, what: str, nbytes: int, fix: str) -> None:
        check_fits(what, nbytes, fix)

    def _keep(self, block: Array) -> int:
        address: int = -(-block.ctypes.data // CACHE_LINE) * CACHE_LINE
        self._blocks[address] = block
        return address
