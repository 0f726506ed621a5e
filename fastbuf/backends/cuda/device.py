"""One GPU as a buffer uses it: its context, the stream to work on, and the order between streams."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, TypeVar

from fastbuf.backends.cuda.launches import Step

T = TypeVar("T")

OUTSIDE = "Do that before or after the capture."

# The handles up to this one name the default stream, which cannot be captured.
_LEGACY_STREAM = 1


class _ForeignStream:
    """A stream's address, as CuPy wants it from another library."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


class Device:
    """Each call on a buffer runs in this GPU's `context`, and starts with `begin`.

    That sets all that the call needs and nothing that it must undo, so Ctrl-C can fall anywhere.

    Attributes:
        torch: That module if batches go to it on the GPU, and otherwise None.
        stream: The call's stream: the current one of `torch`, or without it CuPy's.
        cupy_stream: CuPy's current stream.
        capturing: Whether the call's work goes into a CUDA graph.
        afterwards: What must follow the call's launches.
    """

    def __init__(self, cupy: ModuleType, index: int, torch: Any) -> None:
        self.cupy, self.index, self.torch = cupy, index, torch
        self.current_context = cupy.cuda.driver.ctxGetCurrent
        self.context = _context_of(cupy, index)
        self.stream = self.cupy_stream = self._last = cupy.cuda.Stream.null
        self.capturing = False
        self.afterwards: list[Step] = []
        self._current_cupy_stream = cupy.cuda.get_current_stream
        self._is_capturing = cupy.cuda.runtime.streamIsCapturing
        self._torch_address = torch._C._cuda_getCurrentRawStream if torch else _torch_address
        self._event = self.within(cupy.cuda.Event, disable_timing=True)

    def within(self, function: Callable[..., T], *args: object, **options: object) -> T:
        """Call in this GPU's context. `cupy.cuda.Device` would leave a new thread with one on GPU 0."""
        previous, make_current = self.current_context(), self.cupy.cuda.driver.ctxSetCurrent
        try:
            make_current(self.context)
            return function(*args, **options)
        finally:
            make_current(previous)

    def begin(self) -> None:
        """Find the call's stream, and order it after that of the call before."""
        self.afterwards = []
        self.cupy_stream = self._current_cupy_stream(self.index)
        own, other = self.cupy_stream.ptr, self._torch_address(self.index)
        if self.torch:
            own, other = other, own
        self.capturing = own > _LEGACY_STREAM and self._is_capturing(own)
        if other > _LEGACY_STREAM and other != own and not self.capturing and self._is_capturing(other):
            theirs, ours = ("CuPy", "torch") if self.torch else ("torch", "CuPy")
            raise RuntimeError(
                f"{theirs} is capturing a CUDA graph, which would miss this call: the buffer works on "
                f"{ours}'s stream. Make it with output={theirs.lower()!r}, and leave its batches on the GPU."
            )
        if own != self.stream.ptr or self.stream is not self._last:
            self._switch(self._external(own) if self.torch else self.cupy_stream)

    def _switch(self, stream: Any) -> None:
        if not self.capturing:  # a graph's work runs wherever it is replayed
            if (last := self._last.ptr) != stream.ptr:
                if last > _LEGACY_STREAM and self._is_capturing(last):
                    raise RuntimeError(
                        "The stream that last used this buffer is capturing a CUDA graph, so this call "
                        "cannot wait for it. Make the call on that stream, or after the capture."
                    )
                self.order(self._last, stream)
            self._last = stream
        self.stream = stream

    def _external(self, address: int) -> Any:
        return self.cupy.cuda.Stream.from_external(_ForeignStream(address))

    def refuse_capture(self, what: str, fix: str = OUTSIDE) -> None:
        if self.capturing:
            raise RuntimeError(f"{what} cannot be captured in a CUDA graph. {fix}")

    def order(self, earlier: Any, later: Any) -> None:
        """Make later work on one stream wait for the work so far on another."""
        self._event.record(earlier)
        later.wait_event(self._event)

    def precede(self, stream: Any) -> None:
        """Make later work on another stream wait for this call's launches."""
        self.afterwards += [(self._event.record, self.stream), (stream.wait_event, self._event)]

    def join_other_library(self) -> None:
        """Before this call reads its arrays, which its stream has filled and may then overwrite."""
        other = self.cupy_stream if self.torch else self._external(self._torch_address(self.index))
        if other.ptr != self.stream.ptr and not self.capturing:
            self.order(other, self.stream)
            self.precede(other)

    def as_cupys_stream(self, function: Callable[..., T], *args: object) -> T:
        """Call with this call's stream as CuPy's current one."""
        previous = self.cupy_stream
        try:
            with self.stream:
                self.cupy_stream = self.stream
                return function(*args)
        finally:
            previous.use()  # leaving the block forgets a stream that the caller chose in this way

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


def _torch_address(index: int) -> int:
    """Torch's current stream, without importing or starting torch."""
    torch = sys.modules.get("torch")
    return torch._C._cuda_getCurrentRawStream(index) if torch and torch.cuda.is_initialized() else 0


def _context_of(cupy: ModuleType, index: int) -> int:
    """The context that CuPy and torch share on a GPU. Another thread asks, so this one keeps its GPU."""

    def ask() -> int:
        cupy.cuda.runtime.setDevice(index)
        return int(cupy.cuda.driver.ctxGetCurrent())

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(ask).result()
