"""`Fresh`: train on every new step soon."""

import math
from collections import deque
from typing import Any

import numpy as np

from fastbuf._core.picks import Uniform, check_priorities
from fastbuf.arrays import as_array

_CHUNK_ROWS = 1 << 16


class Fresh(Uniform):
    """Draws each env's new, non-overlapping sequences first, oldest first and each once, then uniformly.

    This is DreamerV3's online queue (Hafner et al., 2023). Unless `boundary="cross"`, windows start afresh
    with each episode: its remainder is a padded window, or with `"inside"` is left out. What is held at the
    first call counts as new. The queue is in this object, so use one for each buffer and length, and pickle
    it beside a checkpoint. It reads new rows on the host, and so waits for a GPU.
    """

    def __init__(self, *, ignore_priorities: bool = False) -> None:
        super().__init__(ignore_priorities=ignore_priorities)
        self._window: tuple[int, str] | None = None
        self._seen = 0  # the ids below this
        self._growing: dict[int, tuple[int, int]] = {}  # by env: the start of its next window, and its steps
        self._queue: deque[int] = deque()

    def __call__(self, buffer: Any, shape: tuple[int, ...], random: np.random.Generator) -> Any:
        choices = buffer.choices()
        if choices.length is None:
            raise ValueError("Fresh draws sequences. Call sample_sequences, or pass Recent for single rows.")
        if not choices.consecutive:
            raise ValueError(
                "Fresh queues windows in the order of their arrival, which shards do not share. Pass Recent, "
                "or mix it with uniform draws: Mix([(buffer, 0.5, Recent(n)), (buffer, 0.5)])."
            )
        check_priorities(self, buffer.priority)
        stats, window = buffer.stats(), (choices.length, choices.boundary)
        if self._window not in (None, window) or stats["added"] < self._seen:
            raise ValueError(
                "This Fresh has the queue of another buffer, length or boundary. Make a new one."
            )
        ids = as_array("ids", choices.draw(shape, random))
        buffer.check()
        self._window, oldest = window, stats["added"] - stats["size"]
        if self._seen < oldest:  # steps were evicted unseen
            self._seen, self._growing = oldest, {}
        while self._seen < stats["added"]:
            self._take_in(
                buffer, np.arange(self._seen, min(self._seen + _CHUNK_ROWS, stats["added"])), *window
            )
        queue, fresh = self._queue, 0
        while queue and fresh < math.prod(shape):
            if (start := queue.popleft()) >= oldest:
                ids.flat[fresh], fresh = start, fresh + 1
        while len(queue) > stats["size"]:  # so that it cannot outgrow the buffer
            queue.popleft()
        return ids

    def _take_in(self, buffer: Any, ids: Any, length: int, boundary: str) -> None:
        steps = buffer.get_sequences(ids, 1, fields=["env_id"])
        envs = as_array("env_id", steps["env_id"])[:, 0].tolist()
        by_episode = boundary != "cross" and "is_first" not in buffer.fields  # or it is the user's own field
        firsts = as_array("is_first", steps["is_first"])[:, 0].tolist() if by_episode else [False] * len(envs)
        for id_, env, is_first in zip(ids.tolist(), envs, firsts, strict=True):
            start, count = self._growing.pop(env, (id_, 0))
            if count and is_first:
                if boundary != "inside":
                    self._queue.append(start)
                start, count = id_, 0
            if count + 1 == length:
                self._queue.append(start)
            else:
                self._growing[env] = start, count + 1
            self._seen = id_ + 1
