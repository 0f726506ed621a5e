"""TD-MPC2: `obs`, `action` and `reward`, with NaN in each episode's first row. An axis may count episodes."""

import numpy as np

from fastbuf.offline.formats import torchrl
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_LONGEST_EPISODE_BYTES = 1 << 24  # of its rewards. A file may declare any size.


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    obs, reward = source.name("obs"), source.column("reward")
    if not obs or not source.has("action") or not reward or source.has("next_obs"):
        return None
    if reward.dtype.kind != "f" or not reward.shape or 0 in reward.shape:
        return None
    if reward.row_bytes > _LONGEST_EPISODE_BYTES or not np.isnan(reward.read(0, 1).flat[0]):
        return None
    table = Table(source.tree, "TD-MPC2")
    if len(reward.shape) > 1 + len(request.reward_shape) and reward.shape[1] > 1:
        return torchrl.folded(table, torchrl.lanes(reward.shape[:2], 1), 2)
    return table
