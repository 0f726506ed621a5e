"""Add chunks to a buffer, so that its episodes end exactly where the source's do."""

import warnings
from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter

import numpy as np

from fastbuf import arrays
from fastbuf._util import bfloat16
from fastbuf.arrays import Array
from fastbuf.errors import BufferWarning
from fastbuf.fields import Field, Spec
from fastbuf.nesting import flatten, leaves_of, map_leaves
from fastbuf.offline.steps import Chunk
from fastbuf.replay import ReplayBuffer


def fill(buffer: ReplayBuffer, chunks: Iterator[Chunk]) -> None:
    obs = buffer.fields["obs"]
    for chunk in chunks:
        if not len(chunk.starts):
            continue
        for start, stop in pairwise([0, *_hidden_starts(chunk, obs).tolist(), len(chunk.starts)]):
            if chunk.starts[start]:
                buffer.end_episode()
            with warnings.catch_warnings():
                # Dropped and kept last rows make that so. `flags.py` looks at the flags as they were given.
                warnings.filterwarnings("ignore", "Every truncated step is terminated", BufferWarning)
                buffer.extend(**map_leaves(itemgetter(slice(start, stop)), chunk.values))
    buffer.end_episode()  # steps that are added later do not continue the dataset


def _hidden_starts(chunk: Chunk, spec: Spec) -> Array:
    """The starts that `extend` cannot see for itself: no flag comes before, and the observations match.

    Only these split a chunk, since two calls for each episode would make short episodes slow.
    """
    values = chunk.values
    rows = np.flatnonzero(chunk.starts[1:] & ~(values["terminated"] | values["truncated"])[:-1]) + 1
    leaves = (flatten(spec, values[name], name) for name in ("obs", "next_obs"))
    for field, obs, next_obs in zip(leaves_of(spec), *leaves, strict=True):
        if obs is None or not len(rows):  # left to its default
            continue
        first, before = (_as_stored(part, field) for part in (obs[rows], next_obs[rows - 1]))
        rows = rows[(first == before).all(axis=1)]
    return rows


def _as_stored(rows: Array, field: Field) -> Array:
    """The bytes that a buffer compares."""
    values = arrays.cast("obs", rows, field.dtype).reshape(len(rows), -1)
    return (bfloat16.narrowed(values) if field.bfloat16 else values).view(np.uint8)
