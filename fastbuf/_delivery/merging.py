"""Join the batches of a mix's parts, in whichever library holds them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from fastbuf._delivery.handoff import capsule_reader
from fastbuf.arrays import Array, Shape, is_tensor
from fastbuf.batch import Batch


class Merger:
    """The data behind a mixed batch. A field is joined and shuffled when it is first read.

    Nothing that it keeps is ever handed out, so writing to one field cannot change another.
    """

    def __init__(
        self, names: list[str], batches: dict[int, Batch], counts: list[int], order: Array, library: Any
    ) -> None:
        self._names, self._batches, self._counts, self._library = names, batches, counts, library
        self._like = next(iter(batches.values())).weight
        self._to_tensor = None
        if is_tensor(self._like) and self._like.is_cpu:
            # NumPy is quicker at this, and no mode of torch that is on at the first read can affect it.
            self._to_tensor, self._library, self._like = capsule_reader(library), np, None
        self._sources = np.repeat(np.arange(len(counts)), counts)[order]
        self._host_order, self._order = order, self._moved(order)

    def field(self, shape: Shape, column: int) -> Any:
        name = self._names[column]
        if name == "source":
            return self._handed(self._moved(self._sources.copy()))
        with self._context():
            parts = [
                batch[name] if name in batch else self._moved(np.zeros(self._counts[number], bool))
                for number, batch in self._batches.items()
            ]
            return self._ids(parts) if name == "ids" else self._join(parts)

    def _ids(self, parts: list[Any]) -> Any:
        scaled = self._library.multiply(self._shuffled(parts), len(self._counts))
        return self._handed(self._library.add(scaled, self._moved(self._sources)))

    def _context(self) -> AbstractContextManager[Any]:
        """What new arrays are made under."""
        if self._library is np:
            return nullcontext()
        return _plain_torch(self._library, self._like) if is_tensor(self._like) else self._like.device

    def _moved(self, array: Array) -> Any:
        """A host array as an array of the library that joins."""
        if self._library is np:
            return array
        with self._context():
            if is_tensor(self._like):
                return self._library.from_numpy(array).to(self._like.device, non_blocking=self._like.is_cuda)
            return self._library.asarray(array)

    def _handed(self, array: Any) -> Any:
        return array if self._to_tensor is None else self._to_tensor(array.__dlpack__())

    def _join(self, values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: self._join([value[key] for value in values]) for key in values[0]}
        if isinstance(values[0], tuple):
            return tuple(self._join(list(parts)) for parts in zip(*values, strict=True))
        return self._handed(self._shuffled(values))

    def _shuffled(self, arrays: list[Any]) -> Any:
        if self._to_tensor:
            arrays = [np.from_dlpack(array) for array in arrays]
        joined = self._library.concatenate(arrays)
        return joined[self._order] if is_tensor(joined) else self._library.take(joined, self._order, axis=0)


@contextmanager
def _plain_torch(torch: Any, like: Any) -> Iterator[None]:
    casting = like.is_cuda and torch.is_autocast_enabled()  # which refuses to join the other half type
    with torch.inference_mode(False), torch.autocast("cuda", enabled=False) if casting else nullcontext():
        yield


class JaxMerger(Merger):
    """Its `library` is `jax`. Ids are NumPy arrays."""

    def _ids(self, parts: list[Any]) -> Any:
        return np.concatenate(parts)[self._host_order] * len(self._counts) + self._sources

    def _context(self) -> AbstractContextManager[Any]:
        # A field that is first read under `jit` must not be a tracer.
        return self._library.ensure_compile_time_eval()  # type: ignore[no-any-return]

    def _moved(self, array: Array) -> Any:
        with self._context():
            return self._library.device_put(array, self._like.device)

    def _shuffled(self, arrays: list[Any]) -> Any:
        with self._library.enable_x64(True):  # so that float64 is not rounded
            return self._library.numpy.concatenate(arrays)[self._order]
