"""Columns that are made of other columns, or of a stream, without reading them yet."""

import math
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape
from fastbuf.fields import MAX_DEPTH
from fastbuf.offline.columns import Column, Deferred, Tree, children, column_of, has_rows, of_numbers


def mapped(tree: Tree, change: Callable[[Column], Column], prefix: str = "", depth: int = 0) -> Tree:
    """The same tree, in which each column is changed when it is used."""

    def view(node: object, name: str) -> object:
        if (inner := children(node)) is not None:
            return mapped(inner, change, f"{name}/", depth + 1) if depth <= MAX_DEPTH else node
        return Deferred(cache(lambda: change(column_of(node, name)))) if has_rows(node) else node

    return {key: view(node, f"{prefix}{key}") for key, node in tree.items()}


def joined(like: Column, lengths: Sequence[int], part: Callable[[int], Column]) -> Column:
    """Parts with these numbers of rows, one after another. Only the latest is kept open."""
    starts, part = [0, *accumulate(lengths)], lru_cache(maxsize=1)(part)

    def read(start: int, stop: int) -> Array:
        blocks = []
        while start < stop:
            number = bisect_right(starts, start) - 1
            first, end = starts[number], min(starts[number + 1], stop)
            blocks.append(part(number).read(start - first, end - first))
            start = end
        return _concatenated(blocks, like.shape, like.dtype)

    return replace(like, shape=(starts[-1], *like.shape[1:]), read=read, array=None)


def sliced(column: Column, spans: Sequence[Sequence[int]]) -> Column:
    """These ranges of rows, one after another."""

    def part(number: int) -> Column:
        first = spans[number][0]
        return replace(column, read=lambda start, stop: column.read(first + start, first + stop))

    return joined(column, [stop - start for start, stop in spans], part)


def gathered(column: Column, order: Array, axes: int = 1) -> Column:
    """The rows in another order, which counts along the first `axes` axes as if they were one."""
    array = cache(lambda: unpacked(column))

    def read(start: int, stop: int) -> Array:
        return np.asarray(array()[np.unravel_index(order[start:stop], column.shape[:axes])])

    return replace(column, shape=(len(order), *column.shape[axes:]), read=read, array=None)


def side_by_side(parts: Sequence[Column], name: str) -> Column:
    """One vector for each row, of all values that the parts have in it."""
    parts = [of_numbers(part) for part in parts]
    if short := next((part for part in parts if part.rows != parts[0].rows), None):
        raise ValueError(
            f"{short.name!r} has {short.rows:,} rows, but {parts[0].name!r} has {parts[0].rows:,}, so they "
            "make no vector. Name others with keys=."
        )
    widths = [math.prod(part.shape[1:]) for part in parts]

    def read(start: int, stop: int) -> Array:
        pairs = zip(parts, widths, strict=True)
        return np.concatenate([part.read(start, stop).reshape(stop - start, n) for part, n in pairs], axis=1)

    return Column(name, (parts[0].rows, sum(widths)), np.result_type(*{part.dtype for part in parts}), read)


def unpacked(column: Column) -> Array:
    """A column whose rows can be read in any order. A stream goes to a scratch file for that."""
    if column.array is not None:
        return column.array
    if column.dtype.kind not in "biuf" or not column.rows * column.row_bytes:
        return column.read(0, column.rows)
    with tempfile.TemporaryFile() as scratch:
        for block in column.blocks():
            scratch.write(block.astype(column.dtype, casting="safe", copy=False).tobytes())
        scratch.flush()
        return np.memmap(scratch, column.dtype, "r", shape=column.shape)


def streamed(
    name: str, shape: Shape, dtype: np.dtype[Any], blocks: Callable[[int], Iterator[Array]]
) -> Column:
    """`blocks(row)` yields all rows from that one on, in blocks of any size."""
    stream: Iterator[Array] = iter(())
    first, held = -1, _concatenated([], shape, dtype)

    def read(start: int, stop: int) -> Array:
        nonlocal stream, first, held
        if first < 0 or not first <= start <= first + len(held):
            stream, first, held = blocks(start), start, held[:0]
        parts = [held[start - first :]]
        missing = stop - start - len(parts[0])
        while missing > 0:
            block = next(stream, None)
            if block is None:
                raise ValueError(f"{name!r} is cut short. Copy or write the file again.")
            parts.append(block)
            missing -= len(block)
        first, held = start, _concatenated([part for part in parts if len(part)], shape, dtype)
        rows = held[: stop - start]
        if stop == shape[0]:  # a source may have thousands of columns, so one that is done holds nothing
            stream, first, held = iter(()), -1, _concatenated([], shape, dtype)
        return rows

    return Column(name, shape, dtype, read)


def _concatenated(blocks: list[Array], shape: Shape, dtype: np.dtype[Any]) -> Array:
    if len(blocks) == 1:
        return blocks[0]
    return np.concatenate(blocks) if blocks else np.empty((0, *shape[1:]), dtype)
