"""Dreamer and DrQ: a row for each observation, with the reward that came with it.

DreamerV3 puts the action that follows an observation into its row. The others put the action that led to it,
and zeros into each episode's first row.
"""

import numpy as np

from fastbuf.offline import boundaries
from fastbuf.offline.columns import RoleColumns
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.names import plain, role_of
from fastbuf.offline.steps import LoadOptions, Table

# What the agent or the replay buffer adds to the env's values.
_NOT_OBSERVED = ("reset", "id", "stepid", "consec", "logprob", "physics", "dyn", "enc", "dec", "log")


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    if not source.has("action", "reward") or any(role_of(key) == "next_obs" for key in source.keys):
        return None
    if source.has("is_first", "is_last") and source.name("stepid", "reset"):
        name, alignment = "DreamerV3", "late_reward"
    elif source.name("is_first", "discount") and _starts_with_zeros(source):
        name = "DrQ" if source.has("observation") and not source.has("is_first") else "Dreamer"
        alignment = "dummy_row"
    else:
        return None
    known = [key for key in source.keys if plain(key) in _NOT_OBSERVED or key.startswith("log_")]
    roles = {}
    parts = source.observations([*known, *(request.extras or ())])
    if parts and not any(role_of(key) == "obs" for key in parts):
        roles["obs"] = one_or_dict(parts)
    return Table(source.tree, name, roles, known, alignment=alignment)


def _starts_with_zeros(source: DatasetTree) -> bool:
    """Whether exactly the first row of each episode has zeros for action and reward."""
    action, reward = source.column("action"), source.column("reward")
    marks = source.column("is_first", "discount")
    if not (action and action.shape and reward and reward.shape):
        return False
    if not marks or not marks.is_one_for_each_of(action.rows):
        return False
    blank = boundaries.blank_rows(RoleColumns({"action": action, "reward": reward}))
    if blank is None:
        return False
    firsts = marks.whole() != 0 if source.has("is_first") else np.roll(marks.whole() == 0, 1)
    firsts[0] = True
    return np.array_equal(blank, firsts)
