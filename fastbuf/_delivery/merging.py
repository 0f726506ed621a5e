"""Join the batches of a mix's parts, in whichever library holds them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape, is_tensor
from fastbuf.batch import Batch


class Merger:
    """The data behind a mixed batch. A field is joined and shuffled when it is first read."""

    def __init__(
        self, names: list[str], batches: dict[int, Batch], counts: list[int], order: Array, library: Any
    ) -> None:
        self._names, self._batches, self._counts, self._library = names, batches, counts, library
        self._like = next(iter(batches.values())).weight
        self._sources = np.repeat(np.arange(len(counts)), counts)[order]
        self._host_order, self._order = order, self._moved(order)

    def field(self, shape: Shape, column: int) -> Any:
        name = self._names[column]
        if name == "source":
            return self._moved(self._sources)
        with self._context():
            parts = [
                batch[name] if name in batch else self._moved(np.zeros(self._counts[number], bool))
                for number, batch in self._batches.items()
            ]
            return self._ids(parts) if name == "ids" else self._join(parts)

    def _ids(self, parts: list[Any]) -> Any:
        scaled = self._library.multiply(self._join(parts), len(self._counts))
        return self._library.add(scaled, self._moved(self._sources))

    def _context(self) -> AbstractContextManager[Any]:
        """What new arrays are made under."""
        if is_tensor(self._like):
            return self._library.inference_mode(False)  # type: ignore[no-any-return]
        return nullcontext() if self._library is np else self._like.device

    def _moved(self, array: Array) -> Any:
        """A host array as an array like the batches'."""
        with self._context():
            if is_tensor(self._like):
                return self._library.from_numpy(array).to(self._like.device, non_blocking=self._like.is_cuda)
            return self._library.asarray(array)

    def _join(self, values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: self._join([value[key] for value in values]) for key in values[0]}
        if isinstance(values[0], tuple):
            return tuple(self._join(list(parts)) for parts in zip(*values, strict=True))
        return self._shuffled(values)

    def _shuffled(self, arrays: list[Any]) -> Any:
        joined = self._library.concatenate(arrays)
        return joined[self._order] if is_tensor(joined) else self._library.take(joined, self._order, axis=0)


class JaxMerger(Merger):
    """Its `library` is `jax`. Ids are NumPy arrays."""

    def _ids(self, parts: list[Any]) -> Any:
        return np.concatenate(parts)[self._host_order] * len(self._counts) + self._sources

    def _context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _moved(self, array: Array) -> Any:
        return self._library.device_put(array, self._like.device)

    def _shuffled(self, arrays: list[Any]) -> Any:
        with self._library.enable_x64(True):  # so that float64 is not rounded
            return self._library.numpy.concatenate(arrays)[self._order]
