"""`Mix`: batches with exact shares from several buffers."""

import math
from collections.abc import Iterable
from fractions import Fraction
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np

from fastbuf._delivery.handoff import is_host
from fastbuf._delivery.merging import JaxMerger, Merger
from fastbuf._storage import inputs
from fastbuf._util import options
from fastbuf._util.host_memory import check_fits
from fastbuf._util.locks import holding
from fastbuf.arrays import is_tensor
from fastbuf.base import BaseBuffer
from fastbuf.batch import Batch, BatchMaker, describe
from fastbuf.errors import EmptyBufferError
from fastbuf.hindsight import NUMBERS_A_DRAW, Hindsight
from fastbuf.nesting import map_leaves

MAX_PARTS = 1024
_SHUFFLE_BYTES = 24  # for each row: a random number, its place and its source


class Mix:
    """Samples several buffers with matching fields in exact shares, such as online and offline data.

    Args:
        parts: Pairs of a buffer, or a `Hindsight`, and its share. Shares are normalised, and rounded to
            whole rows by largest remainder.

    Rows are shuffled, and `batch.source` gives each row's part. Weights are those within a part. The id of
    a row is `id * len(parts) + source`.
    """

    def __init__(self, parts: Iterable[tuple[BaseBuffer | Hindsight, float]]) -> None:
        self._parts, self._shares = _read_parts(parts)
        self._buffers = [part.buffer if isinstance(part, Hindsight) else part for part in self._parts]
        first = self._buffers[0]
        for number, buffer in enumerate(self._buffers):
            _check_match(first, buffer, number)
        # The shuffle follows from the parts' seeds, and takes a number for each row that they have given.
        # So a mix of resumed buffers goes on as the old one would have.
        states = [buffer._store.state() for buffer in self._buffers]
        self._random = np.random.PCG64([state.key % 2**64 for state in states])
        self._random.advance(
            sum({id(b): s.sampled for b, s in zip(self._buffers, states, strict=True)}.values())
        )
        self._library = import_module(first.output)
        self._merger = JaxMerger if first.output == "jax" else Merger
        self._row_bytes = _SHUFFLE_BYTES + (first._batch.draw_size if is_host(first.device) else 0)
        self._names = [*first._batch.names, "source"]
        if any(isinstance(part, Hindsight) for part in self._parts):
            self._names.append("relabeled")
        columns = {name: column for column, name in enumerate(self._names)}
        self._batch = BatchMaker(columns, self._merger.field, early=first.output != "jax").make

    def sample(self, batch_size: int, *, beta: float | None = None) -> Batch:
        """Draw `batch_size` rows. `beta` goes to the prioritized parts.

        Raises:
            EmptyBufferError: A part with a share has nothing to draw.
        """
        batch_size = options.whole("batch_size", batch_size, 1)
        if beta is not None:
            beta = options.real("beta", beta, 0.0, 1.0)
        counts = _largest_remainder(self._shares, batch_size)
        check_fits(f"A mix of {batch_size:,} rows", batch_size * self._row_bytes, "Ask for fewer at a time.")
        with holding(buffer._lock for buffer in self._buffers):
            for number, buffer in enumerate(self._buffers):
                if self._shares[number] and not len(buffer):
                    raise EmptyBufferError(
                        f"Part {number} of the mix is empty. Add to it, or sample the others."
                    )
            batches = self._draw(counts, beta)
            order = np.argsort(self._random.random_raw(batch_size))
        return self._batch(self._merger(self._names, batches, counts, order, self._library), (batch_size,))

    def _draw(self, counts: list[int], beta: float | None) -> dict[int, Batch]:
        """A batch from each part. If one refuses, the draws of the others are taken back."""
        batches, betas = {}, [buffer._store.beta for buffer in self._buffers]
        try:
            for number, (part, buffer) in enumerate(zip(self._parts, self._buffers, strict=True)):
                if counts[number]:
                    batches[number] = part.sample(counts[number], beta=beta if buffer.priority else None)
        except Exception:
            for number in batches:
                numbers = NUMBERS_A_DRAW if isinstance(self._parts[number], Hindsight) else 1
                self._buffers[number]._take_back(counts[number], numbers * counts[number], betas[number])
            raise
        return batches

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Pass each priority to the part that its id came from. Uniform parts are skipped."""
        count = len(self._parts)
        library: Any
        on_host = not (getattr(ids, "is_cuda", False) or hasattr(ids, "__cuda_array_interface__"))
        if on_host:
            ids, library = inputs.read_integers("ids", ids), np
            check_fits(f"Splitting {ids.size:,} ids", ids.nbytes * (count + 3), "Pass fewer at a time.")
        else:
            library = import_module("torch" if is_tensor(ids) else "cupy")
            inputs.check_ids_shape("ids", tuple(ids.shape))
            if "int" not in str(ids.dtype):
                raise inputs.not_integers("ids", ids.dtype)
        own_ids, sources = library.floor_divide(ids, count), library.remainder(ids, count)
        # Each part gets all rows, with the padding id in place of the others': no part needs a sync.
        by_part = [library.where(library.not_equal(sources, number), -1, own_ids) for number in range(count)]
        with holding(buffer._lock for buffer in self._buffers):
            if on_host:  # before any part changes
                if (least := ids.min(initial=-1)) < -1:
                    raise IndexError(f"id {least} was never issued. Pass the ids of a batch from this mix.")
                for number, buffer in enumerate(self._buffers):
                    if (last := by_part[number].max(initial=-1)) >= buffer._store.held().stop:
                        raise IndexError(
                            f"id {last * count + number} was never issued: it stands for id {last} of part "
                            f"{number}. Pass the ids of a batch from this mix."
                        )
            # The part that accepts the least goes first, so that only the first can refuse a priority.
            limits = {number: b.priority.limit for number, b in enumerate(self._buffers) if b.priority}
            for number in sorted(limits, key=limits.__getitem__):
                self._buffers[number].update_priorities(by_part[number], priorities)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (list(zip(self._parts, self._shares, strict=True)),)

    def __repr__(self) -> str:
        pairs = zip(self._parts, self._shares, strict=True)
        return f"Mix([{', '.join(f'({part!r}, {float(share):g})' for part, share in pairs)}])"


def _read_parts(pairs: Any) -> tuple[list[BaseBuffer | Hindsight], list[Fraction]]:
    usage = "Pass pairs of a buffer and its share, as in Mix([(online, 0.5), (offline, 0.5)])."
    pairs = list(islice(pairs, MAX_PARTS + 1)) if options.is_iterable(pairs) else [pairs]
    for pair in pairs:
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], BaseBuffer | Hindsight)
        ):
            raise TypeError(f"Mix got {options.brief(pair)} as a part. {usage}")
    if len(pairs) > MAX_PARTS:
        raise ValueError(f"A mix may have at most {MAX_PARTS:,} parts. Merge some of the buffers.")
    # As the decimals that were written, so that 0.1 of 30 rows is exactly 3.
    shares = [
        share
        if isinstance(share, Fraction) and share >= 0
        else Fraction(str(options.real("a share", share, 0)))
        for _, share in pairs
    ]
    if not any(shares):
        raise ValueError(f"Mix needs a part with a share above 0. {usage}")
    total = sum(shares)
    return [part for part, _ in pairs], [share / total for share in shares]


def _check_match(first: BaseBuffer, other: BaseBuffer, number: int) -> None:
    ours, theirs = (
        map_leaves(buffer._batch.fields.__getitem__, buffer._batch.names) for buffer in (first, other)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            has = [describe(fields[name]) if name in fields else "missing" for fields in (ours, theirs)]
            raise ValueError(
                f"{name} is {has[0]} in part 0 of the mix, but {has[1]} in part {number}. Declare the same "
                "fields, shapes and dtypes in every part."
            )
    if (first.output, first.device) != (other.output, other.device):
        raise ValueError(
            f"Part 0 of the mix gives {first.output} arrays on {first.device}, but part {number} gives "
            f"{other.output} arrays on {other.device}. Pass the same output and device to every part."
        )


def _largest_remainder(shares: list[Fraction], total: int) -> list[int]:
    """Whole numbers that add up to `total`. Of equal remainders, the earlier part's wins."""
    scale = math.lcm(*(share.denominator for share in shares))
    exact = [divmod(share.numerator * (scale // share.denominator) * total, scale) for share in shares]
    counts = [count for count, _ in exact]
    for number in sorted(range(len(shares)), key=lambda number: -exact[number][1])[: total - sum(counts)]:
        counts[number] += 1
    return counts
