"""Hand a batch that is still being filled on a GPU from one thread's stream to another's."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from fastbuf.arrays import is_tensor
from fastbuf.batch import Batch
from fastbuf.ragged import Packed

T = TypeVar("T")


class Handover(Generic[T]):
    """Made by the thread that drew the batch, and taken by the one that uses it.

    The taker's stream must wait for the batch. And both libraries reuse a freed block at once on the stream
    that it was made for, while the taker's stream may still be reading it.
    """

    def __init__(self, batch: T) -> None:
        self._batch = batch
        self._tensors: dict[int, Any] = {}  # one for each block
        self._torch_streams: dict[Any, tuple[Any, Any]] = {}  # by device, with an event after the draw
        self._cupy_streams: dict[int, Any] = {}
        # JAX, whose ids are on the host too, orders its own work.
        if not isinstance(batch, Batch) or "ids" not in batch or _on_gpu(batch.ids):
            for array in filter(_on_gpu, _leaves(batch)):
                self._note(array)

    def _note(self, array: Any) -> None:
        if is_tensor(array):
            self._tensors[array.untyped_storage().data_ptr()] = array
            if array.device not in self._torch_streams:
                stream = sys.modules["torch"].cuda.current_stream(array.device)
                self._torch_streams[array.device] = stream, stream.record_event()
        else:
            index = array.device.id
            self._cupy_streams[index] = sys.modules["cupy"].cuda.get_current_stream(index)

    def take(self) -> T:
        """The batch, ready for this thread's current stream. If this raises, it can be taken again."""
        batch = self._batch
        for device, (theirs, drawn) in self._torch_streams.items():
            cuda = sys.modules["torch"].cuda
            if (ours := cuda.current_stream(device)) != theirs:
                _refuse_capture(cuda.is_current_stream_capturing())
                ours.wait_event(drawn)
                for tensor in self._tensors.values():
                    if tensor.device == device:
                        tensor.record_stream(ours)
        for index, theirs in self._cupy_streams.items():
            if (ours := sys.modules["cupy"].cuda.get_current_stream(index)).ptr != theirs.ptr:
                _refuse_capture(ours.is_capturing())
                batch = _copied(batch, index, theirs, ours)
        return batch


def _copied(batch: T, index: int, theirs: Any, ours: Any) -> T:
    """CuPy cannot be told of a block's second stream, so that stream gets arrays of its own."""
    cupy = sys.modules["cupy"]

    def copy(value: object) -> object:
        return value.copy() if isinstance(value, cupy.ndarray) and value.device.id == index else value

    with cupy.cuda.Device(index):
        event = cupy.cuda.Event(disable_timing=True)
        ours.wait_event(theirs.record(event))
        batch = _mapped(copy, batch)
        theirs.wait_event(ours.record(event))
    return batch


def _refuse_capture(capturing: bool) -> None:
    if capturing:
        raise RuntimeError(
            "A prefetched batch cannot be captured in a CUDA graph, whose replays would draw no new one. "
            "Close the prefetcher, and capture buffer.sample."
        )


def _on_gpu(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.is_cuda)
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Batch | dict | Packed):
        value = [part for _, part in value.items()]
    if isinstance(value, list | tuple):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _mapped(function: Callable[[object], object], value: object) -> Any:
    if isinstance(value, Batch):
        batch = Batch.map(value, lambda array: array)  # a copy that is time-major if this one is
        for name in value:
            setattr(batch, name, _mapped(function, value[name]))
        return batch
    if isinstance(value, Packed):
        return value.map(function)
    if isinstance(value, dict):
        return {name: _mapped(function, part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", type(value))  # of a named tuple
        return make([_mapped(function, part) for part in value])
    return function(value)
