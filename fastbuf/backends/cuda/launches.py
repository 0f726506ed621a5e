"""The compiled kernels, and the shapes in which they are launched."""

import ctypes
import operator
import re
import weakref
from collections.abc import Iterable
from itertools import starmap
from types import ModuleType
from typing import Any

from fastbuf._delivery.gpus import CPU_WORKS
from fastbuf.backends.cuda.arguments import GRID_BLOCK, PHASED_BLOCK, PHASED_BLOCKS
from fastbuf.backends.cuda.source import OPTIONS, source
from fastbuf.backends.cuda.tiling import WARP

# A function and its arguments: a launch, or what must go with one.
Step = tuple[Any, ...]

_MAX_BLOCKS = 1 << 20
# Up to this many rows that each walk the tree, one block with barriers saves a launch for each phase.
_ONE_BLOCK_WALKS = 2048

_modules: "weakref.WeakKeyDictionary[ModuleType, Any]" = weakref.WeakKeyDictionary()


class Kernels:
    """Those of the current GPU. CuPy keeps the compiled code on disk."""

    def __init__(self, cupy: Any) -> None:
        self._pointer = cupy.cuda.function.CPointer
        try:
            if cupy not in _modules:
                _modules[cupy] = cupy.RawModule(code=source(), options=OPTIONS)
            self._functions = {name: _modules[cupy].get_function(name).kernel for name in kernel_names()}
        except Exception as error:
            raise RuntimeError(
                f"CuPy could not compile fastbuf's kernels ({error}). Install fastbuf's cuda12 or cuda13 "
                f"extra, which brings NVRTC. {CPU_WORKS}"
            ) from error

    def argument(self, value: Any) -> Any:
        """An argument that passes what a ctypes object holds at each launch. Keep that object alive."""
        return self._pointer(ctypes.addressof(value))

    def launch(self, name: str, blocks: int, threads: int, args: tuple[Any, ...], stream: Any) -> list[Step]:
        return [(self._functions[name], (blocks,), (threads,), args, 0, stream)]

    def spread(self, name: str, threads: int, args: tuple[Any, ...], stream: Any) -> list[Step]:
        """A launch with about this many threads, which share the work however many they are."""
        block = min(GRID_BLOCK, _whole_warps(threads))
        grid = min(max(-(-threads // block), 1), _MAX_BLOCKS)
        return self.launch(name, grid, block, args, stream)

    def phased(self, name: str, rows: int, phases: range, args: tuple[Any, ...], stream: Any) -> list[Step]:
        """The launches of a kernel that works in phases: see `each_phase`."""
        if rows <= (_ONE_BLOCK_WALKS if len(phases) > 1 else GRID_BLOCK):
            return self.in_one_block(name, rows, phases, args, stream)
        return self.in_grids(name, rows, phases, args, stream)

    def in_grids(self, name: str, rows: int, phases: range, args: tuple[Any, ...], stream: Any) -> list[Step]:
        kernel, grid = self._functions[name], min(-(-rows // GRID_BLOCK), PHASED_BLOCKS)
        return [(kernel, (grid,), (GRID_BLOCK,), (*args, phase, phase + 1), 0, stream) for phase in phases]

    def in_one_block(
        self, name: str, rows: int, phases: range, args: tuple[Any, ...], stream: Any
    ) -> list[Step]:
        block = min(PHASED_BLOCK, _whole_warps(rows))
        return [(self._functions[name], (1,), (block,), (*args, phases.start, phases.stop), 0, stream)]


def run(steps: Iterable[Step]) -> None:
    # The loop runs in C. So Ctrl-C cannot leave half an add, and no signal handler that uses the buffer can
    # come between setting an argument and the launch that reads it.
    list(starmap(operator.call, steps))


def _whole_warps(threads: int) -> int:
    return max(-(-threads // WARP), 1) * WARP


def kernel_names() -> list[str]:
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\([\w, ]+\)\s+)?(\w+)\(", source())
