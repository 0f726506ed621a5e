"""Add chunks to a buffer, so that its episodes end exactly where the source's do."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from fastbuf import arrays
from fastbuf._core import core_of
from fastbuf.arrays import Array
from fastbuf.errors import BufferWarning
from fastbuf.fields import Field, Spec, held_values
from fastbuf.nesting import flatten, leaves_of, map_leaves
from fastbuf.offline.steps import StepChunk
from fastbuf.replay import ReplayBuffer


def fill(buffer: ReplayBuffer, chunks: Iterator[StepChunk]) -> None:
    core = core_of(buffer)
    obs = map_leaves(lambda column: core.layout.inputs[column].field, core.schema.names["obs"])
    for chunk in chunks:
        if not (rows := len(chunk.starts)):
            continue
        flagged = chunk.values["terminated"] | chunk.values["truncated"]
        # A flag inside one of the source's episodes does not end it. Then every start needs its own call.
        inside = (flagged[:-1] & ~chunk.starts[1:]).any()
        cuts = np.flatnonzero(chunk.starts) if inside else _hidden_starts(chunk, obs)
        # Only the next chunk tells whether the episode goes on after this one's last row.
        for start, stop in pairwise(sorted({0, *cuts.tolist(), rows - int(flagged[-1]), rows})):
            if chunk.starts[start]:
                buffer.end_episode()
            if going_on := bool(inside or start == rows - 1):
                core.set_state(flags_go_on=True)
            with warnings.catch_warnings():
                # Dropping last rows can cause this warning. `flags.py` checks the flags as they were given.
                warnings.filterwarnings("ignore", "Every truncated step is terminated", BufferWarning)
                buffer.extend(**map_leaves(partial(_rows, start, stop), chunk.values))
            if going_on:
                core.set_state(flags_go_on=False)
    buffer.end_episode()  # steps that are added later do not continue the dataset


def _rows(start: int, stop: int, values: Array) -> object:
    return values[start:stop].tolist() if values.dtype == object else values[start:stop]


def _hidden_starts(chunk: StepChunk, spec: Spec) -> Array:
    """The starts that `extend` cannot see for itself: no flag comes before, and the observations match.

    Only these split a chunk, since two calls for each episode would make short episodes slow.
    """
    values = chunk.values
    rows = np.flatnonzero(chunk.starts[1:] & ~(values["terminated"] | values["truncated"])[:-1]) + 1
    leaves = (flatten(spec, values[name], name) for name in ("obs", "next_obs"))
    for field, obs, next_obs in zip(leaves_of(spec), *leaves, strict=True):
        if obs is None or field.dtype.kind in "OU" or not len(rows):  # left to its default, or text
            continue
        first, before = (_as_stored(part, field) for part in (obs[rows], next_obs[rows - 1]))
        rows = rows[(first == before).all(axis=1)]
    return rows


def _as_stored(rows: Array, field: Field) -> Array:
    """The bytes that a buffer compares."""
    values = arrays.cast("obs", rows, field.dtype).reshape(len(rows), -1)
    return held_values(field, values).view(np.uint8)
