"""Dreamer and DrQ: a row for each observation, with the reward that came with it.

DreamerV3 puts the action that follows an observation into its row. The others put the action that led to it,
and zeros into each episode's first row.
"""

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline.columns import Column
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.names import plain, role_of
from fastbuf.offline.steps import LoadOptions, Table

# What the agent or the replay buffer adds to the env's values.
_NOT_OBSERVED = ("reset", "id", "stepid", "consec", "logprob", "physics", "dyn", "enc", "dec", "log")


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    action, reward = source.column("action"), source.column("reward")
    if not (action and reward and action.shape) or any(role_of(key) == "next_obs" for key in source.keys):
        return None
    known = [key for key in source.keys if plain(key) in _NOT_OBSERVED or key.startswith("log_")]
    parts = source.observations([*known, *(request.extras or ())])
    observed = [source.column(key) for key in parts if role_of(key) == "obs"]
    roles = {"obs": one_or_dict(parts)} if parts and not observed else {}
    is_v3 = source.has("is_first", "is_last") and source.name("stepid", "reset")
    if request.format == "dreamerv3" or (is_v3 and not request.format):
        return Table(source.tree, "DreamerV3", roles, known, alignment="late_reward")
    name = "DrQ" if source.has("observation") and not source.has("is_first") else "Dreamer"
    if request.format:
        name = "DrQ" if request.format == "drq" else "Dreamer"
        return Table(source.tree, name, roles, known, alignment="dummy_row")
    marks, is_rlds = source.column("is_first", "discount"), source.has("observation", "is_last")
    if not marks or is_rlds or not all(c.is_one_for_each_of(action.rows) for c in (marks, reward)):
        return None
    if action.dtype.kind != "f" or any(request.alignment or (c and c.rows != action.rows) for c in observed):
        return None
    firsts = marks.whole() != 0 if source.has("is_first") else np.roll(marks.whole() == 0, 1)
    firsts[:1] = True
    # Others use these names too. If the values disagree, a table without an alignment is refused.
    agrees = not request.alignment and np.array_equal(_zero_rows(action) & _zero_rows(reward), firsts)
    return Table(source.tree, name, roles, known, alignment="dummy_row" if agrees else None)


def _zero_rows(column: Column) -> Array:
    blocks = (~block.reshape(len(block), -1).any(axis=1) for block in column.blocks())
    return np.concatenate([np.zeros(0, bool), *blocks])
