"""Warnings about steps that are stored exactly, but are probably not what the caller meant."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastbuf._core import histories
from fastbuf._storage.schema import Schema
from fastbuf.errors import warn

if TYPE_CHECKING:
    from fastbuf._core.core import Core

# Mistakes show from the first step, so every early call is reviewed, and later ones only now and then.
_EARLY_STEPS = 128
_REVIEW_INTERVAL = 256
_MAX_STRETCH = 16  # with many envs, 256 steps would be every call
_FEWEST_CALLS = 64  # between reviews, however many envs there are
_LONGEST_INTERVAL = 1 << 16
_ENOUGH_STEPS = 32
# An env may terminate on its last step by chance, but not every time.
_ENOUGH_TRUNCATIONS = 10

_UNSHIFTED = "In most steps next_obs is not obs shifted by one frame, so frame_stack saves no memory."
_FRAME_ORDER = "Frames must come oldest first, along the leading axis or, with frame_axis=-1, along the last."


class Adviser:
    """Gives each of its warnings at most once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.silent = False
        self.early = True  # while this holds, reviews are worth waiting for a device's counters

    def review(self, core: Core[Schema], envs: int) -> int:
        """Return how many steps to let pass before the next review."""
        counters, n_step = core.counters(wait=self.early), core.n_step
        self.review_stacks(core, counters.added, counters.unshifted)
        if counters.added >= _ENOUGH_STEPS and n_step > 1 and 2 * counters.breaks > counters.added:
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

    def review_stacks(self, core: Core[Schema], steps: int, unshifted: int) -> None:
        if steps >= _ENOUGH_STEPS and 2 * unshifted > steps and "unshifted" not in self._given:
            self._warn("unshifted", f"{_UNSHIFTED} {histories.likely_cause(core) or _FRAME_ORDER}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message)
