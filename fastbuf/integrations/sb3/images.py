"""Reorder each image once.

`VecTransposeImage` gives channels-first views of channels-last memory, and reordering one costs more than the
rest of an add. A step's `obs` is nearly always the `next_obs` that was reordered a step earlier.
"""

from typing import Any

import numpy as np

from fastbuf.arrays import Array

_CHANNELS_LAST = (0, 2, 3, 1)


class Images:
    """Makes transposed images contiguous, and passes on all else as it is."""

    def __init__(self) -> None:
        self._latest: dict[str | None, tuple[object, Array]] = {}  # next_obs as it came, and reordered

    def contiguous(self, obs: Any, next_obs: Any, key: str | None = None) -> tuple[Any, Any]:
        if isinstance(obs, dict) and isinstance(next_obs, dict):
            obs, next_obs = dict(obs), dict(next_obs)
            for name in obs.keys() & next_obs.keys():
                obs[name], next_obs[name] = self.contiguous(obs[name], next_obs[name], name)
        # One array for both is left as it is, for the buffer to notice.
        elif obs is not next_obs and (content := _content(next_obs)):
            if key in self._latest and self._latest[key][0] == _content(obs):
                obs = self._latest[key][1]
            next_obs = next_obs.copy()
            self._latest[key] = content, next_obs
        return obs, next_obs


def _content(value: object) -> tuple[object, ...] | None:
    """All that defines a batch of transposed images, or None for anything else."""
    if type(value) is not np.ndarray or value.ndim != len(_CHANNELS_LAST) or value.flags.c_contiguous:
        return None
    memory = value.transpose(_CHANNELS_LAST)
    return (value.shape, value.dtype, memory.tobytes()) if memory.flags.c_contiguous else None
