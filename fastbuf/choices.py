"""`Choices`: what a sampler may choose among."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fastbuf import arrays
from fastbuf._core.source import Source
from fastbuf._read import picks, requests
from fastbuf._storage.protocol import Pick
from fastbuf._storage.schema import Schema
from fastbuf._util import options
from fastbuf._util.untraced import eager
from fastbuf.arrays import Shape

# From a buffer, a shape and a generator to ids of that shape, or to such ids and their weights.
Sampler: TypeAlias = Callable[[Any, Shape, np.random.Generator], Any]


@eager
class Choices:
    """The held rows or, for a sampler that `sample_sequences` has called, the starts that count.

    Attributes:
        length: That of the sequences, or None.
        boundary: Likewise.
        stride: Likewise.
        consecutive: Whether ids count rows in the order they were added. Those of a sharded buffer do not.
    """

    def __init__(self, source: Source[Schema]) -> None:
        with source.lock:
            self._source, self._window = source, source.window
        self.consecutive = source.consecutive
        self.length = self._window.length if self._window else None
        self.boundary = self._window.boundary if self._window else None
        self.stride = self._window.stride if self._window else None

    def draw(
        self,
        shape: Shape,
        random: np.random.Generator,
        *,
        newest: int | None = None,
        env_ids: object = None,
        distinct: bool = False,
        half_life: float | None = None,
    ) -> Any:
        """Ids drawn uniformly, as an array of the backend. It scans nothing, and does not wait for a GPU.

        At most one of the options may be given.

        Args:
            newest: Draw among so many of the newest rows.
            env_ids: The env to draw from, for each entry. An array on the host is broadcast to `shape`.
            distinct: Draw no id twice along the last axis.
            half_life: Draw newer rows more often, as `samplers.Decay` does.

        Raises:
            EmptyBufferError: There is nothing to draw, or not enough.
        """
        shape, source = requests.read_shape(shape, "shape"), self._source
        if sum(x is not None for x in (newest, env_ids, half_life)) + options.flag("distinct", distinct) > 1:
            raise ValueError(
                "draw takes only one of newest, env_ids, distinct and half_life. Leave the others out."
            )
        if not isinstance(random, np.random.Generator):
            raise TypeError(f"random must be the sampler's NumPy Generator, but got {options.brief(random)}")
        newest = 0 if newest is None else options.whole("newest", newest, 1, 2**63)
        half_life = 0.0 if half_life is None else picks.read_half_life(half_life)
        picks.check(Pick(newest=newest, env_ids=env_ids), source.layout, shape)
        if env_ids is not None and (got := arrays.shape_of("env_ids", env_ids)) != shape:
            if len(got) > len(shape) or any(
                n not in (1, m) for n, m in zip(got[::-1], shape[::-1], strict=False)
            ):
                raise ValueError(f"env_ids has shape {got}, which cannot be broadcast to {shape}")
            env_ids = np.broadcast_to(arrays.as_array("env_ids", env_ids), shape)
        seed = random.bit_generator.random_raw() >> 1
        how = Pick(seed, min(newest, source.layout.capacity), env_ids, bool(distinct), half_life=half_life)
        with source.lock:
            return source.pick(self._window, shape, how)
