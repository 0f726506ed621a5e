"""One GPU as a buffer uses it: finding it, ordering work on its streams, and launching kernels."""

import operator
import re
import sys
import weakref
from collections.abc import Iterable
from itertools import starmap
from types import FrameType, ModuleType, TracebackType
from typing import Any

from fastbuf._delivery.gpus import CPU_WORKS
from fastbuf.backends.cuda.arguments import PHASED_BLOCK, SCAN_THREADS
from fastbuf.backends.cuda.source import OPTIONS, source

# A kernel, its grid, its block and its arguments.
Launch = tuple[Any, tuple[int], tuple[int], tuple[Any, ...]]

_WARP = 32
_BLOCK = 128
_MAX_BLOCKS = 1 << 20
# Up to this many rows, one block with barriers is quicker than a launch for each phase.
_ONE_BLOCK_ROWS = {"plan_add": 8192}
_ONE_BLOCK_WALKS = 2048  # for the other kernels, in which each row walks the tree

_modules: "weakref.WeakKeyDictionary[ModuleType, Any]" = weakref.WeakKeyDictionary()


class _ForeignStream:
    """A stream's address, as CuPy wants it from another library."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


class Device:
    """A context manager around each call. It makes the GPU current, and with it the stream to work on.

    That is torch's current stream if batches go to `torch`, and otherwise CuPy's.
    """

    def __init__(self, cupy: Any, index: int, torch: Any) -> None:
        self.cupy, self.index = cupy, index
        self.stream: Any = None
        self._torch = torch
        self._device = cupy.cuda.Device(index)
        self._torch_streams: dict[int, Any] = {}
        self._cupy_stream: Any = None
        self._joined: dict[int, Any] = {}
        self._borrowed: list[Any] = []
        self._depth = 0
        self._outermost: FrameType | None = None
        with self._device:
            self._event = cupy.cuda.Event(disable_timing=True)
            self.kernels = _load_kernels(cupy)

    def __enter__(self) -> None:
        self.enter(sys._getframe(1))

    def enter(self, caller: FrameType) -> None:
        """Begin a `with` block that is in this frame."""
        if self._depth and not _is_on_stack(self._outermost, caller):
            self._depth = 1  # Ctrl-C came just before an exit, which must not pin the stream for ever
            self.__exit__(None, None, None)
        if self._depth == 0:
            self._outermost = caller
            self._device.__enter__()
            self._cupy_stream = self.cupy.cuda.get_current_stream()
            stream = self._torch_stream(self._torch) if self._torch else self._cupy_stream
            if self.stream is not None and stream.ptr != self.stream.ptr:
                self._order(self.stream, stream)
            self.stream = stream
            stream.__enter__()
        self._depth += 1

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._outermost = None
            try:
                while self._joined:
                    self._order(self.stream, self._joined.popitem()[1])
                if self._borrowed:
                    self.stream.synchronize()
                    self._borrowed.clear()
            finally:
                self.stream.__exit__(kind, error, trace)
                self._cupy_stream.use()  # the exit forgets a stream that the caller chose in this way
                self._device.__exit__(kind, error, trace)

    def _torch_stream(self, torch: Any) -> Any:
        address = torch.cuda.current_stream(self.index).cuda_stream
        if address not in self._torch_streams:
            self._torch_streams[address] = self.cupy.cuda.Stream.from_external(_ForeignStream(address))
        return self._torch_streams[address]

    def _order(self, earlier: Any, later: Any) -> None:
        self._event.record(earlier)
        later.wait_event(self._event)

    def join_torch(self, torch: Any) -> None:
        """Before this call reads a tensor."""
        if self._torch is None:
            self._join(self._torch_stream(torch))

    def finish_on_exit(self, array: Any) -> None:
        """Make the host wait until this call has read `array`, and keep that alive until then."""
        self._borrowed.append(array)

    def join_cupy(self) -> None:
        """Before this call reads or returns a CuPy array."""
        self._join(self._cupy_stream)

    def _join(self, stream: Any) -> None:
        """Run this call after the work on another stream so far, and that stream's later work after it."""
        if stream.ptr != self.stream.ptr:
            self._order(stream, self.stream)
            self._joined[stream.ptr] = stream

    def copy(self, target: int, source: int, nbytes: int, direction: str) -> None:
        """Queue a copy "HostToDevice", "DeviceToHost" or "DeviceToDevice"."""
        runtime = self.cupy.cuda.runtime
        if nbytes:
            runtime.memcpyAsync(
                target, source, nbytes, getattr(runtime, f"memcpy{direction}"), self.stream.ptr
            )

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes:
            self.cupy.cuda.runtime.memsetAsync(address, 0, nbytes, self.stream.ptr)

    def spread(self, name: str, threads: int, *args: Any) -> Launch:
        """A launch with about this many threads, which share the work however many they are."""
        block = min(_BLOCK, _whole_warps(threads))
        return self.kernels[name], (min(max(-(-threads // block), 1), _MAX_BLOCKS),), (block,), args

    def phased(self, name: str, rows: int, phases: int, *args: Any) -> list[Launch]:
        """The launches of a kernel that works in phases: see `each_phase`."""
        kernel = self.kernels[name]
        if rows <= (_ONE_BLOCK_ROWS.get(name, _ONE_BLOCK_WALKS) if phases > 1 else _BLOCK):
            return [(kernel, (1,), (min(PHASED_BLOCK, _whole_warps(rows)),), (*args, 0, phases))]
        grid = -(-min(rows, SCAN_THREADS) // _BLOCK)
        return [(kernel, (grid,), (_BLOCK,), (*args, phase, phase + 1)) for phase in range(phases)]

    @staticmethod
    def run(launches: Iterable[Launch]) -> None:
        # The loop runs in C, so Ctrl-C cannot fall between two launches and leave half a step.
        list(starmap(operator.call, launches))


def _is_on_stack(wanted: FrameType | None, frame: FrameType | None) -> bool:
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


def _whole_warps(threads: int) -> int:
    return max(-(-threads // _WARP), 1) * _WARP


def _load_kernels(cupy: Any) -> dict[str, Any]:
    """Compile for the current GPU. CuPy keeps the result on disk."""
    try:
        if cupy not in _modules:
            _modules[cupy] = cupy.RawModule(code=source(), options=OPTIONS)
        return {name: _modules[cupy].get_function(name) for name in kernel_names()}
    except Exception as error:
        raise RuntimeError(
            f"CuPy could not compile fastbuf's kernels ({error}). Install fastbuf's cuda12 or cuda13 extra, "
            f"which brings NVRTC. {CPU_WORKS}"
        ) from error


def kernel_names() -> list[str]:
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(\w+\)\s+)?(\w+)\(", source())
