"""Capture a CUDA graph as a user of torch or CuPy would, for the self-check and the tests."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

T = TypeVar("T")


@contextmanager
def _uncollected() -> Iterator[None]:
    """Garbage may hold device memory, and freeing that spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CupyGraphs:
    """Every method needs its GPU to be current."""

    output = "cupy"

    def __init__(self) -> None:
        self._cupy = import_module("cupy")

    def put(self, values: ArrayLike) -> Any:
        return self._cupy.asarray(np.array(values, order="C"))

    def refill(self, array: Any, values: ArrayLike) -> None:
        array.set(np.asarray(values, array.dtype))

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays the graph, and the result that it fills."""
        with _uncollected(), self._cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                result = function()
            finally:
                graph = stream.end_capture()
        return graph.launch, result


class TorchGraphs:
    """As `CupyGraphs`."""

    output = "torch"

    def __init__(self) -> None:
        self._torch = import_module("torch")

    def put(self, values: ArrayLike) -> Any:
        return self._torch.from_numpy(np.array(values)).cuda()

    def refill(self, array: Any, values: ArrayLike) -> None:
        array.copy_(self._torch.from_numpy(np.array(values)))

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        cuda = self._torch.cuda
        graph = cuda.CUDAGraph()
        # Torch's own stream is on the GPU of its first capture.
        with _uncollected(), cuda.graph(graph, stream=cuda.Stream()):
            result = function()
        return graph.replay, result
