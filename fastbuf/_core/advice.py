"""Warnings about steps that are stored exactly, but are probably not what the caller meant."""

from typing import Any

import numpy as np

from fastbuf import arrays
from fastbuf._storage.layout import FIRST_OBS, TERMINATED, TRUNCATED, WHERE, Layout
from fastbuf._storage.protocol import Columns, Counters
from fastbuf.errors import warn

# Mistakes show from the first step, so every early call is reviewed, and later ones only now and then.
_EARLY_STEPS = 128
_REVIEW_INTERVAL = 256
_MAX_STRETCH = 16  # with many envs, 256 steps would be every call
_FEWEST_CALLS = 64  # between reviews, however many envs there are
_LONGEST_INTERVAL = 1 << 16
_ENOUGH_STEPS = 32
# An env may terminate on its last step by chance, but not every time.
_ENOUGH_TRUNCATIONS = 10


class Adviser:
    """Gives each of its warnings at most once."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._given: set[str] = set()
        self.silent = False
        self.early = True  # while this holds, reviews are worth waiting for a device's counters

    def review(self, inputs: Columns, counters: Counters, n_step: int, envs: int) -> int:
        """Look at a call that succeeded, and return how many steps to let pass before the next review."""
        if "reused" not in self._given and self._reuses_memory(inputs):
            self._warn(
                "reused",
                "obs and next_obs are the same array on a step that does not end, so the env has probably "
                "overwritten obs. Copy obs before calling env.step, or use fastbuf.record.",
            )
        if counters.added >= _ENOUGH_STEPS:
            if 2 * counters.unshifted > counters.added:
                self._warn(
                    "unshifted",
                    "In most steps next_obs is not obs shifted by one frame, so frame_stack saves no memory. "
                    "Frames must come oldest first, along the leading axis or, with frame_axis=-1, along the "
                    "last.",
                )
            if n_step > 1 and 2 * counters.breaks > counters.added:
                self._warn(
                    "breaks",
                    "Most steps break continuity: obs is not the env's previous next_obs, so "
                    f"n_step={n_step} returns stop after one step. Add each env's steps in order, under its "
                    "own env id, and preprocess obs and next_obs alike.",
                )
        if counters.double_endings == counters.truncations >= _ENOUGH_TRUNCATIONS:
            self._warn(
                "dones",
                "Every truncated step is terminated too, so terminated seems to include time-outs, and their "
                "discount is 0. Pass terminated=dones & ~truncated. If the task really ends at its time "
                "limit, leave truncated out.",
            )
        self.early = counters.added < _EARLY_STEPS
        # The counters are totals, so the more steps they hold, the more it takes to change a verdict.
        settled = min(counters.added // _MAX_STRETCH, _LONGEST_INTERVAL)
        return (
            0
            if self.early
            else max(_REVIEW_INTERVAL * min(envs, _MAX_STRETCH), _FEWEST_CALLS * envs, settled)
        )

    def _reuses_memory(self, inputs: Columns) -> bool:
        count = len(self._layout.obs)
        obs, next_obs = (
            inputs[FIRST_OBS : FIRST_OBS + count],
            inputs[FIRST_OBS + count : FIRST_OBS + 2 * count],
        )
        # Scalars cannot be overwritten, and one leaf alone may be a constant, such as a goal.
        pairs = [
            (a, b) for a, b in zip(obs, next_obs, strict=True) if getattr(a, "ndim", 0) or type(a) is list
        ]
        if not pairs or not all(_same_memory(a, b) for a, b in pairs):
            return False
        try:
            ends = _flags(inputs[TERMINATED], False) | _flags(inputs[TRUNCATED], False)
        except (TypeError, ValueError):  # the flags of skipped rows may be anything
            return False
        return bool((_flags(inputs[WHERE], True) & ~ends).any())

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message)


def _same_memory(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b) and a.ctypes.data == b.ctypes.data
    return a is b or (arrays.is_tensor(a) and arrays.is_tensor(b) and a.data_ptr() == b.data_ptr())


def _flags(value: Any, default: bool) -> Any:
    return arrays.as_array("a flag", default if value is None else value).reshape(-1) != 0
