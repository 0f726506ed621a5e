"""Cut many steps of several envs into the adds that they stand for."""

from collections.abc import Iterator

import numpy as np

from fastbuf import arrays
from fastbuf._storage import inputs
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf._util import options
from fastbuf.arrays import Array


def as_adds(
    layout: Layout, values: Columns, first: int, envs: int | None, on_gpu: bool = False
) -> tuple[tuple[int, int], Iterator[Columns]]:
    """A block's `(T, num_envs)`, and each call's values, all checked first. `on_gpu` keeps arrays there."""
    if envs is None:
        raise ValueError(
            "env_id=None takes a block with an env axis. Make the buffer with num_envs=..., or leave env_id "
            "out."
        )
    given = zip(layout.inputs[first:], values[first:], strict=True)
    lengths = (inputs.leading_shape(column, value, 2) for column, value in given if value is not None)
    if not (leading := next(lengths, ())):
        raise ValueError(
            f"extend with env_id=None takes arrays of shape (T, {envs}, ...). Use add for one step."
        )
    shape = (leading[0], envs)
    options.whole("the number of rows", shape[0] * envs, 0)
    resident = {column for column, value in enumerate(values) if on_gpu and arrays.is_on_gpu(value)}
    for column in resident:
        expected = layout.inputs[column]
        arrays.check_shape(expected.name, tuple(values[column].shape), shape + expected.field.shape)
    converted = inputs.convert(layout, values, shape, skip=resident)
    block = [
        value if value is None or tuple(value.shape) == whole else value.reshape(whole)
        for value, whole in zip(
            converted, (shape + column.field.shape for column in layout.inputs), strict=True
        )
    ]
    return shape, (tuple([None if value is None else value[t] for value in block]) for t in range(shape[0]))


def as_runs(envs: Array, starts: Array) -> Iterator[tuple[slice, int]]:
    """Cut rows into those that one add can take, with its env: steps of one episode, or envs in rising order.

    `starts` marks the rows before which an episode must be ended.
    """
    goes_on = np.append((envs[1:] == envs[:-1]) & ~starts[1:], False)
    ends = np.flatnonzero(np.append(envs[1:] <= envs[:-1], True)), np.flatnonzero(~goes_on)
    start = 0
    while start < len(envs):
        lasts = ends[int(goes_on[start])]
        stop = int(lasts[lasts.searchsorted(start)]) + 1
        yield slice(start, stop), int(envs[start]) if goes_on[start] else EACH_ENV
        start = stop
