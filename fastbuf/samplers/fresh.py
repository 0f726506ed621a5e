"""`Fresh`: train on every new step soon."""

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbuf._core import core_of
from fastbuf._read import undo
from fastbuf._read.picks import Uniform, check_priorities
from fastbuf.arrays import Array, as_array

_CHUNK_ROWS = 1 << 16


class Fresh(Uniform):
    """Draws each env's new, non-overlapping sequences first, oldest first and each once, then uniformly.

    This is DreamerV3's online queue (Hafner et al., 2023). Unless `boundary="cross"`, windows start afresh
    with each episode: its remainder is a padded window if that start counts. What is held at the first call
    counts as new. The queue is in this object, so each buffer and length needs its own. Pickle it beside a
    checkpoint. It reads new rows on the host, and so waits for a GPU.
    """

    _buffer: "weakref.ref[Any] | None" = None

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
        if choices.stride > 1:
            raise ValueError("Fresh lays its sequences end to end, whatever the stride. Leave stride out.")
        if not choices.consecutive:
            raise ValueError(
                "Fresh queues windows in the order of their arrival, which shards do not share. Pass Recent, "
                "or mix it with uniform draws: Mix([(buffer, 0.5, Recent(n)), (buffer, 0.5)])."
            )
        check_priorities(self, buffer.priority)
        if core_of(buffer).copy_flag:
            raise RuntimeError(
                "Each DataLoader worker has its own copy of this Fresh, so all would draw the same new "
                "sequences. Use DataLoader(dataset, batch_size=None, num_workers=0)."
            )
        stats, window = buffer.stats(), (choices.length, choices.boundary)
        other = (owner := self._buffer and self._buffer()) is not None and owner is not buffer
        if other or self._window not in (None, window) or stats["added"] < self._seen:
            raise ValueError(
                "This Fresh has the queue of another buffer, length or boundary. Make a new one: Fresh(). "
                "For a copy of its buffer, copy it too: copy.deepcopy(fresh)."
            )
        ids = as_array("ids", choices.draw(shape, random))
        buffer.check()
        oldest, stop = stats["added"] - stats["size"], stats["added"]
        # A window that has lost its start begins again with its env's next step.
        growing = {env: begun for env, begun in self._growing.items() if begun[0] >= oldest}
        arrived: list[int] = []
        for first in range(max(self._seen, oldest), stop, _CHUNK_ROWS):
            new = np.arange(first, min(first + _CHUNK_ROWS, stop), dtype=np.int64)
            arrived += _completed(buffer, new, growing, *window)

        queue, taken, fresh = self._queue, list[int](), 0
        before, queued = (self._buffer, self._window, self._seen, self._growing), len(queue)

        def take_back() -> None:
            queue.extendleft(reversed(taken))
            while len(queue) > queued:
                queue.pop()
            self._buffer, self._window, self._seen, self._growing = before

        undo.on_failure(take_back)
        self._buffer, self._window, self._seen, self._growing = weakref.ref(buffer), window, stop, growing
        queue += arrived
        while queue and fresh < ids.size:
            taken.append(start := queue.popleft())
            if start >= oldest:
                ids.flat[fresh], fresh = start, fresh + 1
        while len(queue) > stats["size"] and queue[0] < oldest:  # so that it cannot outgrow the buffer
            taken.append(queue.popleft())
        return ids

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to the first buffer that it draws from."""
        state = {name: value for name, value in vars(self).items() if name != "_buffer"}
        return state | {"_queue": self._queue.copy()}


def _completed(
    buffer: Any, ids: Array, growing: dict[int, tuple[int, int]], length: int, boundary: str
) -> Iterator[int]:
    """The starts of the windows that these new steps complete. It updates `growing`."""
    steps = buffer.get_sequences(ids, 1, fields=["env_id"])
    envs = as_array("env_id", steps["env_id"])[:, 0].tolist()
    by_episode = boundary != "cross" and "is_first" not in buffer.fields  # or it is the user's own field
    firsts = as_array("is_first", steps["is_first"])[:, 0].tolist() if by_episode else [False] * len(envs)
    for id_, env, is_first in zip(ids.tolist(), envs, firsts, strict=True):
        start, count = growing.pop(env, (id_, 0))
        if count and is_first:
            if boundary != "inside" and (boundary != "absorb" or _terminates(buffer, start, count)):
                yield start
            start, count = id_, 0
        if count + 1 == length:
            yield start
        else:
            growing[env] = start, count + 1


def _terminates(buffer: Any, start: int, steps: int) -> bool:
    last = buffer.get_sequences(start, steps, fields=["terminated"])["terminated"]
    return bool(as_array("terminated", last)[-1])
