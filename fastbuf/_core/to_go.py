"""The `return_to_go` of all rows at once. To walk each row's episode, as a read does, is quadratic."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastbuf import arrays
from fastbuf._storage.layout import ENV_ID, REWARD, TIMESTEP
from fastbuf.arrays import Array

if TYPE_CHECKING:
    from fastbuf._core.core import Core


def returns_to_go(core: Core[Any], held: range) -> Array:
    """Needs the lock."""
    envs, timesteps = core.on_host(held, ENV_ID, TIMESTEP)
    order, shape = envs.argsort(kind="stable"), core.layout.outputs[REWARD].shape
    sums = np.empty((len(held), *shape))
    for place, batch in core.chunks(core.kind(["reward"], raw=True), held.start + order):
        sums[place] = arrays.as_array("reward", batch[REWARD])
    episodes = np.cumsum((timesteps[order] == 0) | (np.diff(envs[order], prepend=-1) != 0))
    # After each pass, a row has the sum of twice as many steps. Differences of one long sum would lose
    # digits, and carry a NaN into other episodes.
    reach = 1
    with np.errstate(all="ignore"):
        while (same := episodes[reach:] == episodes[:-reach]).any():
            np.add(sums[:-reach], sums[reach:], out=sums[:-reach], where=same.reshape(-1, *[1] * len(shape)))
            reach *= 2
        result = np.empty(sums.shape, np.float32)
        result[order] = sums
    return result
