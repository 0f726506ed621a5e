"""The learner's side of its shards: calls, draws, routing by id, and what the shards last reported."""

import math
import secrets
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf.arrays import Array
from fastbuf.integrations.ray import draws
from fastbuf.integrations.ray.actors import Remote
from fastbuf.integrations.ray.errors import ShardLostError, ShardLostWarning
from fastbuf.integrations.ray.numbering import unused_number
from fastbuf.integrations.ray.shard import LearnerState, Status, Update
from fastbuf.nesting import map_leaves

_MOST_WAITING_UPDATES = 16
_KEPT_TOTALS = 64


class ShardLinks:
    """Updates wait here and travel with the next call to their shard, which halves the calls of a learner.

    Nobody can tell, because only the learner reads, and a shard applies them before it answers.
    """

    def __init__(self, remotes: list[Remote], timeout: float, resumed: bool) -> None:
        self.remotes, self.timeout, self._resumed = remotes, timeout, resumed
        self.statuses: dict[int, Status] = {}
        self.restarts = 0
        self.alpha: float | None = None
        self.rounds = 0  # of draws. Each has random arrival times of its own.
        self.closed = False
        self._issued = np.array([unused_number(len(remotes)) if resumed else 0 for _ in remotes])
        self._updates: list[list[Update]] = [[] for _ in remotes]
        # Their own, so that they need not wait for another thread's draw. `ShardedCore.lock` says why it is
        # not a `new_lock`.
        self._updates_lock = threading.RLock()
        self._hold = self._holds = self._cleared = 0
        self._asked: dict[int, Any] = {}  # by shard, the ticket of a call that has no answer yet
        self._releases: dict[int, Any] = {}  # likewise
        self._start_totals: dict[object, float] = {}  # the last known, for each kind of window

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("The buffer is closed. Make a new one, or use ShardedReplayBuffer.load.")

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.ask(method, dict.fromkeys(range(len(self.remotes)), arguments))

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Call a method of some shards at once, each with its own arguments, and list the results."""
        self.check_open()
        self._catch_up()
        if method == "clear":
            self._cleared = 1 + secrets.randbits(62)
        top = sorted(((status.largest, shard) for shard, status in self.statuses.items()), reverse=True)[:2]
        for shard, own in arguments.items():
            elsewhere = next((largest for largest, other in top if other != shard), 0.0)
            with self._updates_lock:
                updates, self._updates[shard] = self._updates[shard], []
            learner = LearnerState(
                int(self._issued[shard]), elsewhere, self.alpha, self._cleared, self._hold, updates
            )
            self._asked[shard] = self.remotes[shard].send("ask", learner, method, *own)
        results = []
        for shard in arguments:
            status, result = self._receive(self._asked, shard)
            self._note(shard, status)
            results.append(result)
        return results

    def _catch_up(self) -> None:
        """Wait for the calls that an error left open, or their updates could be lost, or undo later ones."""
        for shard in list(self._asked):
            try:
                status, _ = self._receive(self._asked, shard)
            except (TimeoutError, ShardLostError):
                raise
            except Exception:  # its caller has had an error already
                continue
            self._note(shard, status)
        for shard in list(self._releases):  # for the errors of chunks that were put off
            self._receive(self._releases, shard)

    def _receive(self, tickets: dict[int, Any], shard: int) -> Any:
        """The answer to a shard's ticket, which stays only if it is late."""
        try:
            answer = self.remotes[shard].receive(tickets[shard], self.timeout)
        except Exception as error:
            if not isinstance(error, TimeoutError):
                del tickets[shard]
            raise
        del tickets[shard]
        return answer

    def _note(self, shard: int, status: Status) -> None:
        before = self.statuses.get(shard, status)
        self.statuses[shard], self._issued[shard] = status, status.issued
        if status.run != before.run:
            self.restarts += 1
            now = f"the {status.restored:,} rows of its last save" if status.restored else "no rows"
            warnings.warn(
                f"Shard {shard} was lost with {before.stats['size']:,} rows, and has restarted with {now}. "
                f"This is restart {self.restarts}. To lose less, call save() more often.",
                ShardLostWarning,
                stacklevel=2,
            )

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Each shard keeps its rows as they are, from the first call that it gets meanwhile.

        Otherwise a writer could evict a row between a sampler's choice and the gather.
        """
        if self._hold:
            yield
            return
        self._holds += 1
        try:
            self._hold = self._holds
            yield
        finally:
            self._hold = 0
            if not self.closed:
                for shard, remote in enumerate(self.remotes):
                    if shard not in self._releases:  # or it has been asked nothing since the last
                        self._releases[shard] = remote.send("release")

    def sizes(self) -> list[int]:
        """As the shards last reported them."""
        return [self.statuses[shard].stats["size"] for shard in range(len(self.remotes))]

    def draw(
        self, seed: int, size: int, request: draws.ReadRequest
    ) -> tuple[list[tuple[Array, draws.Drawn]], float]:
        """What the shards sent, with its places in the batch, and the least mass that weights go by."""
        window = request.window if request.window and request.window.rule else None
        parts, filled, least, total = [], 0, math.inf, self._last_total(window)
        while rows := size - filled:
            deadline = draws.deadline(rows, total)
            answers = self.ask_all("draw", seed, self.rounds, rows, deadline, request)
            if not (total := sum(drawn.totals.mass for drawn in answers)):
                held = range(sum(self.sizes()))
                raise inputs.no_window(held, window) if window else inputs.nothing_to_draw(held)
            self.rounds += deadline > -math.inf
            if arrived := [drawn for drawn in answers if len(drawn.times)]:
                places = draws.places([drawn.times for drawn in arrived], rows)
                parts += [(own + filled, drawn) for own, drawn in zip(places, arrived, strict=True)]
                filled += sum(map(len, places))
                least = min(least, *(drawn.totals.least for drawn in answers))
        if window:
            if len(self._start_totals) == _KEPT_TOTALS:
                self._start_totals.clear()
            self._start_totals[window.rule] = total
        return parts, least

    def _last_total(self, window: Window | None) -> float:
        if window:
            return self._start_totals.get(window.rule, 0.0)
        return sum(status.mass for status in self.statuses.values())

    def unissued(self, ids: Array) -> int | None:
        """One of these ids that no row has ever had."""
        numbers, shards = np.divmod(ids, len(self.remotes))
        # A resumed buffer cannot know what the saved run gave out afterwards. Its shards skip such ids.
        unknown = ids < -1 if self._resumed else (ids < -1) | (numbers >= self._issued[shards])
        return int(ids[unknown][0]) if unknown.any() else None

    def route(self, ids: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each shard that has some of these flat ids, with their places in order, and their numbers.

        The padding id -1 goes nowhere.
        """
        numbers, shards = np.divmod(ids, len(self.remotes))
        if (unknown := self.unissued(ids)) is not None:
            raise IndexError(f"id {unknown} was never issued by this buffer. Pass batch.ids.")
        shards[ids == -1] = -1
        order = shards.argsort(kind="stable")
        bounds = shards[order].searchsorted(np.arange(len(self.remotes) + 1)).tolist()
        for shard in range(len(self.remotes)):
            if len(places := order[bounds[shard] : bounds[shard + 1]]):
                yield shard, places, numbers[places]

    def fetch(self, method: str, ids: Array, *arguments: Any) -> list[tuple[Array, Any]]:
        """Ask the shards about rows that must be held. Lists the places of each one's ids, and its result."""
        if (ids == -1).any():
            raise IndexError(
                "id -1 is not held: it is padding. Leave it out, as in ids[ids >= 0], or for zeros pass "
                "pad=True to get."
            )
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
