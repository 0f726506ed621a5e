"""`Mix`: batches with exact shares from several buffers."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any, Protocol

import numpy as np

from fastbuf import _traced
from fastbuf._core import Core, core_of, source_of, tracing
from fastbuf._core.source import Source
from fastbuf._read import picks, requests
from fastbuf._read.protocol import Share
from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.schema import Schema, Steps
from fastbuf._util import options
from fastbuf._util.assigning import HasOptions
from fastbuf._util.host_memory import check_fits
from fastbuf._util.locks import holding, in_order
from fastbuf._util.untraced import eager, traceable
from fastbuf.arrays import Shape
from fastbuf.batch import Batch
from fastbuf.choices import Sampler
from fastbuf.goals import Goals
from fastbuf.hindsight import Hindsight, relabeling
from fastbuf.readable import Boundary, Fields, Size

MAX_PARTS = 1024
_USAGE = "Pass pairs of a buffer and its share, as in Mix([(online, 0.5), (offline, 0.5)])."


class Mixable(Protocol):
    """A buffer, a sharded buffer or a `Hindsight`."""

    def sample(self, batch_size: int, /) -> Batch: ...


@eager
class Mix(HasOptions):
    """Samples several buffers with the same `gamma` in exact shares: online and offline data, say.

    Args:
        parts: Pairs of a buffer (sharded or not) or a `Hindsight`, and its share, with a sampler as an
            optional third item. Shares are normalised, and rounded to whole rows by largest remainder.

    Parts must agree on the fields that a call reads, which by default are all of them.

    Rows are shuffled, and `batch.source` gives each row's part. Weights are those within a part. The id of
    a row is `id * len(parts) + source`.
    """

    _fixed = ("parts",)

    def __init__(
        self, parts: Iterable[tuple[Mixable, float] | tuple[Mixable, float, Sampler | None]]
    ) -> None:
        given, shares, samplers = _read_parts(parts)
        self._set_up(given, shares, samplers)
        # Pickles call this with fractions, and must open. What follows is checked at each call too.
        if not all(isinstance(share, Fraction) for share in shares):
            self._check_gamma()
            for source, sampler in zip(self._sources, samplers, strict=True):
                if isinstance(sampler, picks.Uniform):
                    picks.check_priorities(sampler, source.layout.priority)

    def _set_up(self, given: list[Any], shares: list[float], samplers: list[Sampler | None]) -> None:
        from fastbuf._core.mixing import Mixer, Part  # which needs Numba

        if not shares:
            raise ValueError(f"Mix needs a part with a share above 0. {_USAGE}")
        parts = []
        for each, sampler in zip(given, samplers, strict=True):
            buffer, step = (
                (each.buffer, partial(relabeling, each)) if isinstance(each, Hindsight) else (each, None)
            )
            parts.append(Part(buffer, core_of(buffer), sampler, step))
        self._given, self._mixer = given, Mixer(parts)
        self._sources = [part.source for part in parts]
        self._locks = in_order(source.lock for source in self._sources)
        self._tracing, self._handle = self._sources[0].tracing, tracing.handle_of_mix(self, self._mixer)
        self.shares = shares
        for number, source in enumerate(self._sources):
            _check_place(self._sources[0], source, number)
            if (most := 2**63 // source.id_bound()) < len(self._sources):
                raise ValueError(
                    f"The ids of part {number} are so large that those of a mix would overflow with more "
                    f"than {most} parts. Mix fewer, or sample that buffer alone."
                )
        self._discounted = [source for source in self._sources if isinstance(source.schema, Steps)]

    def _check_gamma(self) -> None:
        for source in self._discounted:
            if source.gamma != (first := self._discounted[0]).gamma:
                raise ValueError(
                    f"Part {self._sources.index(first)} of the mix has gamma={first.gamma}, but part "
                    f"{self._sources.index(source)} has gamma={source.gamma}, so one batch would hold two "
                    f"discounts. Give every part the same, as in buffer.gamma = {first.gamma}."
                )

    @property
    def shares(self) -> tuple[float, ...]:
        """Each part's fraction of a batch. They can be assigned at any time, and are normalised."""
        return tuple(share / sum(self._shares) for share in self._shares)

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        listed = options.is_iterable(shares) and not isinstance(shares, set | frozenset | Mapping)
        given = list(islice(shares, MAX_PARTS + 1)) if listed else []
        if len(given) != len(self._given):
            raise ValueError(
                f"shares must list a number for each of {len(self._given)} parts, but got "
                f"{options.brief(shares)}"
            )
        # As the decimals that were written, so that 0.1 of 30 rows is exactly 3.
        exact = [
            share
            if isinstance(share, Fraction) and share >= 0
            else Fraction(str(options.real("a share", share, 0)))
            for share in given
        ]
        if not any(exact):
            raise ValueError(f"Mix needs a part with a share above 0. {_USAGE}")
        scale = math.lcm(*(share.denominator for share in exact))
        for source in (
            self._sources if hasattr(self, "_shares") else ()
        ):  # a new mix leaves its parts as they are
            source.changed()
        self._shares = tuple([int(share * scale) for share in exact])

    @traceable
    def sample(
        self,
        batch_size: Size,
        *,
        beta: float | None = None,
        out: Batch | None = None,
        fields: Iterable[str] | None = None,
        n_step: int | None = None,
    ) -> Batch:
        """Draw as `buffer.sample` does, with exact shares in each minibatch. `beta` is for priorities.

        Raises:
            EmptyBufferError: A part with a share has nothing to draw.
        """
        if self._tracing():
            values = {"beta": beta, "n_step": n_step, "out": out}
            return _traced.read(Mix.sample, self, self._handle, values, batch_size=batch_size, fields=fields)
        shape = requests.read_shape(batch_size)
        return holding(self._locks, self._sample, shape, None, fields, beta, n_step, out)

    @traceable
    def sample_sequences(
        self,
        batch_size: Size,
        length: int,
        *,
        boundary: Boundary = "inside",
        stride: int = 1,
        before: int = 0,
        last_obs: bool = False,
        time_major: bool = False,
        fields: Fields = None,
        n_step: int = 1,
        beta: float | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw as `buffer.sample_sequences` does, with exact shares. Padding keeps the id -1."""
        window = (length, boundary, before, last_obs, time_major, stride)
        if self._tracing():
            values = {"beta": beta, "n_step": n_step, "out": out}
            return _traced.read(
                Mix.sample_sequences, self, self._handle, values, window, batch_size=batch_size, fields=fields
            )
        if any(isinstance(part, Hindsight) for part in self._given):
            raise ValueError("Hindsight relabels transitions, not sequences. Mix its buffer instead.")
        shape, n_step = requests.read_shape(batch_size), 1 if n_step is None else n_step
        windows = [source.read_window(*window) for source in self._sources]
        return holding(self._locks, self._sample, shape, windows[0], fields, beta, n_step, out)

    def _sample(
        self,
        shape: Shape,
        window: Window | None,
        fields: object,
        beta: float | None,
        n_step: object,
        out: Batch | None,
    ) -> Batch:
        self._check_gamma()
        if beta is not None:
            beta = options.real("beta", beta, 0.0, 1.0)
        return self._mixer.sample(shape, _divided(self._shares, shape[-1]), window, fields, beta, n_step, out)

    @traceable
    def update_priorities(self, ids: object, priorities: object) -> None:
        """Pass each priority to the part that its id came from. Uniform parts are skipped."""
        if self._tracing():
            _traced.write(Mix.update_priorities, self, self._handle, {"ids": ids, "priorities": priorities})
        else:
            holding(self._locks, self._update, ids, priorities)

    def _update(self, ids: object, priorities: object) -> None:
        # The part that accepts the least goes first, so that only the first can refuse a priority.
        limits = {
            n: source.layout.priority.limit
            for n, source in enumerate(self._sources)
            if source.layout.priority
        }
        prioritized, count = sorted(limits, key=limits.__getitem__), len(self._sources)
        if priorities is None:
            raise inputs.no_priorities()
        cores = [source for source in self._sources if isinstance(source, Core) and source.with_jax]
        if len(cores) == count:
            ids = tracing.full_ids(ids, cores)
        if self._mixer.update_priorities_on_gpu(prioritized, ids, priorities):
            return
        for source in self._sources:
            source.refuse_capture("A mix's update_priorities with ids or prioritized parts on the host")
        ids = inputs.read_integers("ids", ids)
        check_fits(f"Splitting {ids.size:,} ids", ids.nbytes * (count + 3), "Pass fewer at a time.")
        if (least := ids.min(initial=-1)) < -1:
            raise IndexError(f"id {least} was never issued. Pass the ids of a batch from this mix.")
        own_ids, sources = np.divmod(ids, count)
        by_part = [np.where(sources == number, own_ids, -1) for number in range(count)]
        for number, source in enumerate(self._sources):  # before any part changes
            if (last := source.unissued(by_part[number])) is not None:
                raise IndexError(
                    f"id {last * count + number} was never issued: it stands for id {last} of part {number}. "
                    "Pass the ids of a batch from this mix."
                )
        for number in prioritized:
            self._mixer.parts[number].buffer.update_priorities(by_part[number], priorities)

    def __reduce__(self) -> tuple[object, ...]:
        samplers = [part.sampler for part in self._mixer.parts]
        return Mix, (list(zip(self._given, map(Fraction, self._shares), samplers, strict=True)),)

    def __repr__(self) -> str:
        parts = [
            f"({given!r}, {share / sum(self._shares):g}{f', {part.sampler!r}' if part.sampler else ''})"
            for given, share, part in zip(self._given, self._shares, self._mixer.parts, strict=True)
        ]
        return f"Mix([{', '.join(parts)}])"


def sources_of(mix: Mix) -> list[Source[Schema]]:
    """Those of its parts."""
    return mix._sources


def _read_parts(given: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Their buffers, shares and samplers."""
    given = list(islice(given, MAX_PARTS + 1)) if options.is_iterable(given) else [given]
    for part in given:
        if isinstance(part, tuple | list) and part and isinstance(part[0], Goals):
            raise TypeError(
                "Goals cannot be a part of a mix, whose ids would not name its goals' steps. Sample each "
                "Goals, and join the batches' arrays with tree_map."
            )
        if not (
            isinstance(part, tuple | list)
            and len(part) in (2, 3)
            and (isinstance(part[0], Hindsight) or source_of(part[0]))
            and (len(part) == 2 or part[2] is None or callable(part[2]))
        ):
            raise TypeError(
                f"Mix got {options.brief(part)} as a part. {_USAGE} A sampler may follow a share."
            )
    if len(given) > MAX_PARTS:
        raise ValueError(f"A mix may have at most {MAX_PARTS:,} parts. Merge some of the buffers.")
    return [part[0] for part in given], [part[1] for part in given], [(*part, None)[2] for part in given]


def _check_place(first: Source[Schema], other: Source[Schema], number: int) -> None:
    ours, theirs = (f"{source.place.output} arrays on {source.device}" for source in (first, other))
    if ours != theirs:
        raise ValueError(
            f"Part 0 of the mix gives {ours}, but part {number} gives {theirs}. Pass the same output and "
            f"device to every part."
        )


@lru_cache(64)
def _divided(shares: tuple[int, ...], total: int) -> list[Share]:
    """The parts that get some of `total` rows, by largest remainder. The earlier part wins a tie."""
    exact = [divmod(share * total, sum(shares)) for share in shares]
    counts = [count for count, _ in exact]
    for number in sorted(range(len(shares)), key=lambda number: -exact[number][1])[: total - sum(counts)]:
        counts[number] += 1
    firsts = [0, *accumulate(counts)]
    return [Share(part, firsts[part], rows, len(counts)) for part, rows in enumerate(counts) if rows]
