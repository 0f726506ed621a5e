"""`paused`, which every recording wrapper has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from fastbuf.integrations.gymnasium.values import SomeEnv, layers_of
from fastbuf.integrations.recording import Writer


class Pausable:
    """Counts a wrapper's open pauses. In one, its `step` must still follow the env, and skip only the add."""

    buffer: Writer
    _pauses = 0

    def __getstate__(self) -> dict[str, object]:
        # No block would ever end the pause of a copy.
        return {name: value for name, value in vars(self).items() if name != "_pauses"}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """End the open episodes and store nothing inside the block, as when evaluating on the training env.

        Inside, `step` needs no extras and ignores those given. Afterwards, recording goes on from the env's
        latest observation, as a new episode. Blocks may nest, and they also pause a `record` further in.
        """
        recorders = [layer for layer in layers_of(cast("SomeEnv", self)) if isinstance(layer, Pausable)]
        for recorder in recorders:
            recorder.buffer.end_episode()
        for recorder in recorders:
            recorder._count_pause(1)
        try:
            yield
        finally:
            for recorder in recorders:
                recorder._count_pause(-1)

    def _count_pause(self, change: int) -> None:
        self._pauses += change
