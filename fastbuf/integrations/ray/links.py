"""The learner's side of its shards: calls, draws, routing by id, and what the shards last reported."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastbuf._storage import inputs
from fastbuf._util.locks import new_lock
from fastbuf.arrays import Array
from fastbuf.integrations.ray import draws
from fastbuf.integrations.ray.actors import Remote
from fastbuf.integrations.ray.errors import ShardLostWarning
from fastbuf.integrations.ray.numbering import unused_number
from fastbuf.integrations.ray.shard import Status, Update
from fastbuf.nesting import map_leaves

_MOST_WAITING_UPDATES = 16


class Links:
    """Updates wait here and travel with the next call to their shard, which halves the calls of a learner.

    Nobody can tell, because only the learner reads, and a shard applies them before it answers.
    """

    def __init__(self, remotes: list[Remote], timeout: float, resumed: bool) -> None:
        self.remotes, self.timeout, self._resumed = remotes, timeout, resumed
        self.statuses: dict[int, Status] = {}
        self.restarts = self.sampled = 0
        self.rounds = 0  # of draws. Each has random arrival times of its own.
        self.closed = False
        self._issued = np.array([unused_number(len(remotes)) if resumed else 0 for _ in remotes])
        self._updates: list[list[Update]] = [[] for _ in remotes]
        self._updates_lock = new_lock()  # their own, so that they need not wait for another thread's draw

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("The buffer is closed. Make a new one, or use ShardedReplayBuffer.load.")

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.ask(method, dict.fromkeys(range(len(self.remotes)), arguments))

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Call a method of some shards at once, each with its own arguments, and list the results."""
        self.check_open()
        top = sorted(((status.largest, shard) for shard, status in self.statuses.items()), reverse=True)[:2]
        tickets = {}
        for shard, own in arguments.items():
            elsewhere = next((largest for largest, other in top if other != shard), 0.0)
            with self._updates_lock:
                updates, self._updates[shard] = self._updates[shard], []
            news = (int(self._issued[shard]), elsewhere, updates)
            tickets[shard] = self.remotes[shard].send("ask", *news, method, *own)
        results = []
        for shard, ticket in tickets.items():
            status, result = self.remotes[shard].receive(ticket, self.timeout)
            self._note(shard, status)
            results.append(result)
        return results

    def _note(self, shard: int, status: Status) -> None:
        before = self.statuses.get(shard, status)
        self.statuses[shard], self._issued[shard] = status, status.issued
        if status.life != before.life:
            self.restarts += 1
            now = f"the {status.restored:,} rows of its last save" if status.restored else "no rows"
            warnings.warn(
                f"Shard {shard} was lost with {before.stats['size']:,} rows, and has restarted with {now}. "
                f"This is restart {self.restarts}. To lose less, call save() more often.",
                ShardLostWarning,
                stacklevel=2,
            )

    def draw(self, size: int, n_step: int, gamma: float) -> tuple[list[tuple[Array, draws.Drawn]], float]:
        """What the shards sent, with its places in the batch, and the least mass that weights go by."""
        statuses = self.statuses.values()
        parts, filled, least = [], 0, math.inf
        while rows := size - filled:
            deadline = draws.deadline(rows, sum(status.mass for status in statuses))
            answers = self.ask_all("draw", self.rounds, rows, deadline, n_step, gamma)
            if not any(status.mass for status in statuses):
                raise inputs.nothing_to_draw(range(sum(status.stats["size"] for status in statuses)))
            self.rounds += deadline > -math.inf
            if answers := [drawn for drawn in answers if drawn]:
                places = draws.places([drawn.times for drawn in answers], rows)
                parts += [(own + filled, drawn) for own, drawn in zip(places, answers, strict=True)]
                filled += sum(map(len, places))
                least = min(least, *(status.least for status in statuses))
        self.sampled += size
        return parts, least

    def route(self, ids: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each shard that has some of these flat ids, with their places in order, and their numbers.

        The padding id -1 goes nowhere.
        """
        numbers, shards = np.divmod(ids, len(self.remotes))
        # A resumed buffer cannot know what the saved run gave out afterwards. Its shards skip such ids.
        unknown = ids < -1 if self._resumed else (ids < -1) | (numbers >= self._issued[shards])
        if unknown.any():
            raise IndexError(f"id {ids[unknown][0]} was never issued by this buffer. Pass batch.ids.")
        shards[ids == -1] = -1
        order = shards.argsort(kind="stable")
        bounds = shards[order].searchsorted(np.arange(len(self.remotes) + 1)).tolist()
        for shard in range(len(self.remotes)):
            if len(places := order[bounds[shard] : bounds[shard + 1]]):
                yield shard, places, numbers[places]

    def fetch(self, method: str, ids: Array, *arguments: Any) -> list[tuple[Array, Any]]:
        """Ask the shards about rows that must be held. Lists the places of each one's ids, and its result."""
        if (ids == -1).any():
            raise IndexError("id -1 is not held: it is padding. Pass ids from buffer.ids().")
        routes = list(self.route(ids))
        results = self.ask(method, {shard: (numbers, *arguments) for shard, _, numbers in routes})
        return [(places, result) for (_, places, _), result in zip(routes, results, strict=True)]

    def update(self, ids: Array, values: Any) -> bool:
        """Queue copies of checked priorities, or of a dict of fields. True if it is time to send them."""
        self.check_open()
        with self._updates_lock:
            for shard, places, numbers in self.route(ids):
                self._updates[shard].append((numbers, _rows(values, places)))
            return max(map(len, self._updates)) >= _MOST_WAITING_UPDATES

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for remote in self.remotes:
                remote.stop()


def _rows(values: Any, places: Array) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[places], values)
