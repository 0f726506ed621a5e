"""One pass over a buffer's rows."""

import math

import numpy as np

from fastbuf._core.core import Core
from fastbuf._core.tracing import refuse_redrawing
from fastbuf._read.protocol import ReadPlan
from fastbuf._storage.schema import Schema
from fastbuf._util.untraced import eager
from fastbuf.arrays import Shape
from fastbuf.batch import Batch


@eager
class Epoch:
    """What `BaseBuffer.epoch` returns. It is no generator, because a refused `next` would end one."""

    def __init__(
        self,
        core: Core[Schema],
        plan: ReadPlan,
        shape: Shape,
        shuffle: bool,
        drop_last: bool,
        n_step: int | None,
    ) -> None:
        self._core, self._plan, self._shape = core, plan, shape
        self._drop_last, self._n_step = drop_last, n_step
        refuse_redrawing()
        with core.lock:
            held = core.held()
            seed = core.random_words() if shuffle else None
        self._order = np.arange(held.start, held.stop, dtype=np.int64)
        if seed is not None:
            np.random.default_rng(seed).shuffle(self._order)

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> Batch:
        core, shape = self._core, self._shape
        core.refuse_tracing()
        refuse_redrawing()
        with core.lock:
            order, oldest = self._order, core.held().start
            window = rows = math.prod(shape)
            while len(held := np.flatnonzero(order[:window] >= oldest)) < rows and window < len(order):
                window *= 2
            if len(held) < (rows if self._drop_last else 1):
                self._order = np.empty(0, np.int64)
                raise StopIteration
            if len(held) < rows:
                group = min(len(held), shape[-1])
                shape = (*[1] * (len(shape) - 2), len(held) // group, group)[-len(shape) :]
            held = held[: math.prod(shape)]
            batch: Batch = core.get(self._plan, order[held].reshape(shape), self._n_step)
            self._order = order[held[-1] + 1 :]
        return batch
