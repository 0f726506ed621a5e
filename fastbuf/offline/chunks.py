"""Read the steps that a plan has chosen, a few megabytes at a time."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from fastbuf import arrays
from fastbuf.arrays import Array
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline.alignment import RowChoice
from fastbuf.offline.columns import Column, NestedColumns, ranges
from fastbuf.offline.names import INFO_GROUPS, plain
from fastbuf.offline.steps import LoadOptions, StepChunk

HAS_NEXT = "has_next"
_INDEX_BYTES = 32  # what choosing a row's observations takes, beside the row itself


def read_chunks(
    columns: Mapping[str, NestedColumns], plan: RowChoice, cast: Collection[str], request: LoadOptions
) -> Iterator[StepChunk]:
    """`columns` is by field. `cast` names the fields whose dtype was chosen, and not taken from the column.

    Dropped rows are read too, so that a stream only moves forward and reaches its checksum.
    """
    rows = len(plan.keep)
    row_bytes = _INDEX_BYTES + sum(column.row_bytes for column in leaves_of(columns))
    if plan.alignment:
        row_bytes += sum(column.row_bytes for column in leaves_of(columns["obs"]))

    def value(name: str, steps: _Rows, here: _Rows, after: _Rows, column: Column) -> Array:
        chosen = steps
        if name == "reward" and plan.alignment == "late_reward":
            chosen = after
        elif column.rows != rows:  # an extra with a row for each observation
            # Of infos, the first came from the reset, and each other from a step.
            chosen = after if plain(column.name.partition("/")[0]) in INFO_GROUPS else here
        return chosen.of(chosen.block(name in cast, column))

    for start, stop in ranges(rows, row_bytes):
        keep = plan.keep[start:stop]
        steps = _Rows(start, stop, None if keep.all() else np.flatnonzero(keep))
        here = after = steps  # the rows of the observations, and of the next observations
        if plan.alignment:
            index = np.arange(start, stop) - (plan.alignment == "dummy_row")
            if plan.alignment == "extra_obs":
                index += np.searchsorted(plan.ends, index, "right")
            first = max(int(index[0]), 0)
            here = _Rows(first, int(index[-1]) + 2, index[keep] - first)
            after = _Rows(first, here.stop, (index + plan.has_next[start:stop])[keep] - first)

        values = {}
        for name, part in columns.items():
            if name == "obs" and plan.alignment:
                blocks = map_leaves(partial(here.block, name in cast), part)
                values["obs"], values["next_obs"] = map_leaves(here.of, blocks), map_leaves(after.of, blocks)
            else:
                values[name] = map_leaves(partial(value, name, steps, here, after), part)
        starts = plan.starts[start:stop][keep]
        values.setdefault("reward", np.zeros((len(starts), *request.reward_shape), np.float32))
        values["terminated"] = plan.terminated[start:stop][keep]
        values["truncated"] = plan.truncated[start:stop][keep]
        known = plan.has_next[start:stop][keep]
        if HAS_NEXT in values:  # the source's own marks
            known = known & arrays.cast(HAS_NEXT, values[HAS_NEXT], known.dtype).reshape(known.shape)
        if not known.all() or HAS_NEXT in values:
            values[HAS_NEXT] = known
        yield StepChunk(values, starts)


class _Rows(NamedTuple):
    """A range of rows to read, and those of it to take, or None for all."""

    start: int
    stop: int
    taken: Array | None

    def block(self, cast: bool, column: Column) -> Array:
        block = column.read(self.start, min(self.stop, column.rows))
        if not cast and not np.can_cast(block.dtype, column.dtype):
            raise ValueError(
                f"{column.name!r} is {column.dtype} at first and {block.dtype} later. Choose its dtype with "
                "observation_space=, action_space= or extras=."
            )
        return block

    def of(self, block: Array) -> Array:
        return block if self.taken is None else block.take(self.taken, axis=0)
