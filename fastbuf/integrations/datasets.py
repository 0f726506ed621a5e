"""`torch_dataset`: batches for a `DataLoader`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from fastbuf._core import seeds, source_of, workers
from fastbuf._core.source import Source
from fastbuf._read import requests
from fastbuf._storage.schema import Schema
from fastbuf._util import options as checks
from fastbuf._util.locks import holding, in_order
from fastbuf._util.untraced import eager
from fastbuf.mix import Mix, sources_of


class Batches(IterableDataset):  # type: ignore[misc]
    """What `torch_dataset` returns."""

    def __init__(self, source: Any, batch_size: Any, batches: int | None, options: dict[str, Any]) -> None:
        self.source, self._batch_size, self._batches, self._options = source, batch_size, batches, options

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        sample = self.source.sample_sequences if "length" in self._options else self.source.sample
        draw = partial(sample, self._batch_size, **self._options)
        # Ranks often share a seed. Buffers that have none differ anyway.
        if (rank := workers.rank()) and (cores := [c for c in _cores_of(self.source) if c.seeding.given]):
            draw = partial(holding, in_order(core.lock for core in cores), _draw_as, rank, cores, draw)
        return _Draws(draw, math.inf if self._batches is None else len(range(first, self._batches, step)))


@eager
class _Draws:
    """No generator, because a refused `next` would end one."""

    def __init__(self, draw: Callable[[], Any], count: float) -> None:
        self._draw, self._left = draw, count

    def __iter__(self) -> "_Draws":
        return self

    def __next__(self) -> Any:
        if not self._left:
            raise StopIteration
        batch = self._draw()
        self._left -= 1
        return batch


def _cores_of(source: object) -> list[Source[Schema]]:
    if isinstance(source, Mix):
        return sources_of(source)
    core = source_of(source) or source_of(getattr(source, "buffer", None))
    return [core] if core else []


def _draw_as(rank: int, cores: list[Source[Schema]], draw: Callable[[], Any]) -> Any:
    """Draw with keys of this rank's own. The buffers keep theirs, so any rank's checkpoint resumes on all."""
    keys = {core: core.generator().key for core in cores}
    try:
        for core, key in keys.items():
            core.set_state(key=seeds.key_of(key % 2**64, rank))
        return draw()
    finally:
        for core, key in keys.items():
            core.set_state(key=key)


class SomeBatches(Batches):
    """Lightning asks for a length if there is the method, so the endless kind has none."""

    def __len__(self) -> int:
        return self._batches or 0


def torch_dataset(source: Any, batch_size: Any, *, batches: int | None = None, **options: Any) -> Batches:
    """An `IterableDataset` of `source.sample(batch_size, **options)`, for `DataLoader(batch_size=None)`.

    Workers, and the ranks of a process group, draw different batches. Each worker has its own copy of the
    source, and raises `RuntimeError` once the original has changed.

    Args:
        source: A buffer, `Hindsight`, `Goals` or `Mix`.
        batches: The number in one pass, over all workers. By default it never ends.
        options: Those of `sample` or, with `length=`, of `sample_sequences`.
    """
    method = "sample_sequences" if "length" in options else "sample"
    if not callable(getattr(source, method, None)):
        raise TypeError(f"torch_dataset needs a buffer with {method}, but got a {type(source).__name__}")
    if options.get("out") is not None:
        raise ValueError(
            "torch_dataset cannot take out=, since it would overwrite a batch in use. Leave it out."
        )
    requests.read_shape(batch_size)
    if batches is None:
        return Batches(source, batch_size, None, options)
    return SomeBatches(source, batch_size, checks.whole("batches", batches, 0, 2**62), options)
