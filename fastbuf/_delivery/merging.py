"""Join the batches of a mix's parts, in whichever library holds them."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from fastbuf._delivery import derived
from fastbuf._delivery.handoff import capsule_reader
from fastbuf.arrays import Array, Shape, is_tensor
from fastbuf.batch import Batch
from fastbuf.nesting import leaves_of


class Merger:
    """The data behind a mixed batch. A field is joined and shuffled when it is first read.

    Nothing that it keeps is ever handed out, so writing to one field cannot change another.
    """

    def __init__(
        self,
        names: list[str],
        batches: dict[int, Batch],
        counts: list[int],
        order: Array,
        library: Any,
        time_major: bool,
    ) -> None:
        """`order` has the batch's shape, and along its last axis the places of one call's `counts` rows."""
        self._names, self._batches, self._counts, self._library = names, batches, counts, library
        self._axes, self._time_major = order.ndim, time_major
        self._like = next(iter(batches.values())).weight
        self._to_tensor, self._torch = None, library
        if is_tensor(self._like) and self._like.is_cpu:
            # NumPy is quicker at this, and no mode of torch that is on at the first read can affect it.
            self._to_tensor, self._library, self._like = capsule_reader(library), np, None
        self._sources = sources = np.repeat(np.arange(len(counts), dtype=np.int64), counts)[order]
        # All calls' rows of one part come before those of the next.
        calls = np.arange(order.size // order.shape[-1]).reshape(*order.shape[:-1], 1)
        starts = np.cumsum([0, *counts])[sources]
        self._host_order = order + starts * (calls.size - 1) + calls * np.array(counts)[sources]
        self._order = self._moved(self._host_order)

    def field(self, shape: Shape, column: int) -> Any:
        name = self._names[column]
        if name == "source":
            return self._handed(self._moved(self._sources.copy()))
        with self._context():
            parts = [
                batch[name] if name in batch else self._moved(np.zeros(batch.ids.shape, bool))
                for batch in self._batches.values()
            ]
            if name == "ids":
                return self._handed(self._turned(self._ids(parts)))
            return self._join(parts, turn=name != "weight")

    def _ids(self, parts: list[Any]) -> Any:
        library, ids = self._library, self._shuffled(parts)
        mixed = library.add(library.multiply(ids, len(self._counts)), self._moved(self._sources_for(ids)))
        return mixed if ids.ndim == self._axes else library.where(library.not_equal(ids, -1), mixed, -1)

    def _sources_for(self, ids: Any) -> Array:
        return self._sources if ids.ndim == self._axes else self._sources[..., None]

    def _turned(self, array: Any) -> Any:
        """With time first, if it is wanted so."""
        if not self._time_major:
            return array
        array = array.swapaxes(self._axes - 1, self._axes)
        return array.contiguous() if is_tensor(array) else array.copy()

    def _flat(self, arrays: list[Any]) -> list[Any]:
        axes = self._axes
        return [array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:]) for array in arrays]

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

    def _join(self, values: list[Any], turn: bool = True) -> Any:
        if isinstance(values[0], dict):
            return {key: self._join([value[key] for value in values]) for key in values[0]}
        if isinstance(values[0], tuple):
            return tuple(self._join(list(parts)) for parts in zip(*values, strict=True))
        if self._to_tensor and values[0].dtype == (torch := self._torch).bfloat16:  # which NumPy lacks
            with torch.inference_mode(False):
                return self._join([value.view(torch.int16) for value in values]).view(torch.bfloat16)
        return self._handed(self._turned(self._shuffled(values)) if turn else self._shuffled(values))

    def _shuffled(self, arrays: list[Any]) -> Any:
        if self._to_tensor:
            arrays = [np.from_dlpack(array) for array in arrays]
        joined = self._library.concatenate(self._flat(arrays))
        return joined[self._order] if is_tensor(joined) else self._library.take(joined, self._order, axis=0)


@contextmanager
def _plain_torch(torch: Any, like: Any) -> Iterator[None]:
    casting = like.is_cuda and torch.is_autocast_enabled()  # which refuses to join the other half type
    with torch.inference_mode(False), torch.autocast("cuda", enabled=False) if casting else nullcontext():
        yield


class JaxMerger(Merger):
    """Its `library` is `jax`. Ids are NumPy arrays."""

    def _ids(self, parts: list[Any]) -> Any:
        ids = np.concatenate(self._flat(parts))[self._host_order]
        return np.where(ids < 0, -1, ids * len(self._counts) + self._sources_for(ids))

    def _context(self) -> AbstractContextManager[Any]:
        # A field that is first read under `jit` must not be a tracer.
        return self._library.ensure_compile_time_eval()  # type: ignore[no-any-return]

    def _moved(self, array: Array) -> Any:
        with self._context():
            return self._library.device_put(array, self._like.device)

    def _shuffled(self, arrays: list[Any]) -> Any:
        with self._library.enable_x64(True):  # so that float64 is not rounded
            return self._library.numpy.concatenate(self._flat(arrays))[self._order]


def copy_into(out: Batch, batch: Batch) -> Batch:
    """Refill a mixed batch from a new one of its kind."""
    for name in batch:
        for target, source in zip(leaves_of(out[name]), leaves_of(batch[name]), strict=True):
            (target.detach() if is_tensor(target) else target)[...] = source
    if derived.watched and "terminated" in out and not isinstance(out.terminated, dict | tuple):
        derived.refresh(derived.address_of(out.terminated), math.prod(out.terminated.shape))
    return out
