"""`Inbox`: actor processes feed one learner's buffer."""

import math
import os
import threading
import weakref
from time import monotonic
from typing import Any, Generic, NoReturn, TypeVar, overload

from typing_extensions import Self

from fastbuf._core import core_of
from fastbuf._storage import inputs
from fastbuf._util import options
from fastbuf.arrays import Shape
from fastbuf.buffer import Buffer
from fastbuf.parallel import segment
from fastbuf.parallel.feed import Feed
from fastbuf.parallel.refusals import left_out
from fastbuf.parallel.ring import DEFAULT_BYTES, InboxClosedError, attempts, default_slots, offsets
from fastbuf.parallel.writers import RecordWriter, StepWriter
from fastbuf.replay import ReplayBuffer

B = TypeVar("B", bound=Buffer | ReplayBuffer)

_SWEEP_SECONDS = 0.05  # how often a drain looks for writers that have ended
_DYING_SECONDS = 0.25  # how long a process that was just killed may take to end
_SENDING_SECONDS = 1.0  # how long another thread may take from pickling a writer to starting its process
_MAX_STEPS = 2**62

_inboxes: "weakref.WeakSet[Inbox[Any]]" = weakref.WeakSet()


class Inbox(Generic[B]):
    """Hands out writers for actor processes, and moves what they send into `buffer`.

    Each writer has a ring in shared memory. Only the learner touches the buffer, so nothing that
    happens to an actor can harm it. Any thread of the learner may call any method.

    Args:
        buffer: A `Buffer` or `ReplayBuffer`, on either backend.
        ring_size: How many calls of `add` a writer may be ahead of `drain`. By default, as many as fit in
            8 MiB, from 4 to 16,384.
        value_bytes: How many bytes of values of varying length a writer may be ahead, and so may send in
            one `add`. By default 8 MiB.
        timeout: The seconds that a writer or `drain` waits before it raises `TimeoutError`, or None.
        warmup: `drain` waits until the buffer has had this many steps.
        samples_per_insert: The rows to be sampled for each step after the warm-up. `drain` waits while the
            learner is ahead of that, and writers wait while they are.
        slack: How many steps all writers together may be ahead of `samples_per_insert`.

    Raises:
        MemoryError: There is not enough shared memory for even one writer.
    """

    def __init__(
        self,
        buffer: B,
        *,
        ring_size: int | None = None,
        value_bytes: int = DEFAULT_BYTES,
        timeout: float | None = 300.0,
        warmup: int = 0,
        samples_per_insert: float | None = None,
        slack: int = 1000,
    ) -> None:
        if not isinstance(buffer, Buffer | ReplayBuffer):
            cls = type(buffer)  # with its module, since many classes are called ReplayBuffer
            raise TypeError(
                "Inbox needs a fastbuf.Buffer or fastbuf.ReplayBuffer, but got a "
                f"{cls.__module__}.{cls.__name__}. Pass the buffer that the steps are to be stored in."
            )
        self.buffer: B = buffer
        self._core = core_of(buffer)
        self._ring_size = None if ring_size is None else options.whole("ring_size", ring_size, 1)
        value_bytes = options.whole("value_bytes", value_bytes, 1, _MAX_STEPS)
        self._heap_bytes = value_bytes if self._core.layout.varying else 0
        self._timeout = None if timeout is None else options.real("timeout", timeout, 0.0)
        self._slack = options.whole("slack", slack, 1, _MAX_STEPS)
        warmup = options.whole("warmup", warmup, 0, _MAX_STEPS)
        self._ratio = None
        if samples_per_insert is not None:
            self._ratio = options.real("samples_per_insert", samples_per_insert, 0.0)
            if not self._ratio:
                raise ValueError("samples_per_insert must be above 0. For no limit, pass None.")
            warmup = max(warmup, 1)
        segment.check_space(offsets(self._core.layout, self._slots(1), 1)[-1] + self._heap_bytes)
        stats = buffer.stats()
        self._sampled_before: int = stats["sampled"]
        self._warm_at: int = stats["added"] + max(warmup - stats["size"], 0)
        self._paced = warmup > 0
        self._feeds: list[Feed] = []  # oldest first, so that a replacement's steps follow its predecessor's
        self._lock = threading.RLock()
        self._closed = self._inherited = False
        self._sweep_at = 0.0
        self._unreported = 0  # steps moved since `drain` last returned
        self._refused: list[float] = []  # the priorities of steps that were left out, until they are reported
        _inboxes.add(self)

    def _slots(self, lanes: int) -> int:
        return self._ring_size or default_slots(self._core.layout, lanes)

    @overload
    def writer(self: "Inbox[ReplayBuffer]", env_ids: object = None) -> StepWriter: ...

    @overload
    def writer(self: "Inbox[Buffer]", env_ids: object = None) -> RecordWriter: ...

    def writer(self, env_ids: object = None) -> StepWriter | RecordWriter:
        """A writer to pass to one actor. The first step of each of its envs starts a new episode.

        Args:
            env_ids: Unless this is a `Buffer` without `num_envs`, the envs that the writer feeds: a list, or
                one id for a writer whose arguments have no env axis. By default, all.

        Raises:
            ValueError: One of these envs has a writer that is neither closed nor dead.
            MemoryError: There is not enough shared memory for its ring.
        """
        envs, shape = self._read_envs(env_ids)
        with self._lock:
            self._check_open()
            wanted = set(envs)
            earlier = [feed for feed in self._feeds if not wanted.isdisjoint(feed.env_ids)]
            for feed in earlier:
                if all(feed.alive(patience=0) for _ in attempts(_DYING_SECONDS)):
                    whose = f"in process {feed.pid}" if feed.pid else "that has not sent a step yet"
                    raise ValueError(
                        f"env {min(wanted.intersection(feed.env_ids))} already has a writer {whose}. Close "
                        "that writer or end its process first, or give each actor env_ids of its own."
                    )
            # Their rings are emptied and freed first, so that a replacement needs no further memory.
            for feed in earlier:
                feed.seal()
            self._move(earlier)
            feed = Feed(self.buffer, envs, self._slots(len(envs) or 1), self._heap_bytes, self._refused)
            writer = feed.writer(shape, self._timeout)
            self._feeds.append(feed)
            self._open_gates()
        return writer

    def _read_envs(self, env_ids: object) -> tuple[tuple[int, ...], Shape]:
        num_envs = self._core.num_envs
        if not self._core.layout.envs:
            if env_ids is not None:
                raise ValueError(
                    "A Buffer has no envs without num_envs. Call inbox.writer() with no env_ids."
                )
            return (), ()
        if env_ids is None:
            return tuple(range(num_envs or 1)), () if num_envs is None else (num_envs,)
        envs = inputs.read_integers("env_ids", env_ids)
        if envs.ndim > 1 or not envs.size:
            raise ValueError(f"env_ids has shape {envs.shape}. Pass one id, or a list of at least one.")
        inputs.check_envs(envs.reshape(-1), num_envs or 1, distinct=True)
        return tuple(envs.reshape(-1).tolist()), envs.shape

    def drain(self, *, wait: bool = True) -> int:
        """Move the steps that have arrived into the buffer, and return how many they were.

        With `warmup` or `samples_per_insert`, go on until the learner may sample, or no writer is left. If
        this is interrupted or the buffer refuses, the remaining steps stay for the next call.

        Args:
            wait: False to return at once in any case.

        Raises:
            TimeoutError: The writers did not send enough within `timeout` seconds.
            ValueError: Steps were left out, since their priorities are too large for an `alpha` that was
                assigned after their writer was made. All others have been moved.
        """
        wait, deserted = options.flag("wait", wait), False
        for _ in attempts(self._timeout):
            with self._lock:
                self._check_open()
                self._collect()
                owed = self._open_gates()
                self._raise_if_refused()
                if owed <= 0 or not wait or deserted:
                    moved, self._unreported = self._unreported, 0
                    return moved
                deserted = not self.live_writers
        if deserted:
            return self.drain(wait=False)
        raise TimeoutError(
            f"The learner waited {self._timeout:g} s for {math.ceil(owed):,} more steps, as warmup or "
            "samples_per_insert asks. Check that the actors are running, or raise timeout."
        )

    @property
    def live_writers(self) -> int:
        """How many writers are neither closed nor dead. Once it is 0, the next `drain` gets the rest."""
        with self._lock:
            return sum(feed.alive(_SENDING_SECONDS) for feed in self._feeds)

    def _collect(self) -> None:
        if (now := monotonic()) > self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            for feed in self._feeds:
                if feed.finished():
                    feed.seal()
        self._move(self._feeds.copy())

    def _move(self, feeds: list[Feed]) -> None:
        """Move their steps into the buffer, and drop those feeds that will have no more."""
        for feed in feeds:
            self._unreported += feed.move()
            if feed.sealed:
                feed.end_episodes()
                self._feeds.remove(feed)
                feed.release()

    def _raise_if_refused(self) -> None:
        if self._refused:
            error = left_out(self._core.priority_options("priority="), self._refused)
            self._refused.clear()
            raise error

    def _open_gates(self) -> float:
        """Tell each writer how far it may go. Returns how many steps the learner is still owed."""
        feeds, owed = [feed for feed in self._feeds if not feed.sealed], 0.0
        if self._paced:
            counters = self._core.counters()
            owed = self._warm_at - counters.added
            if self._ratio is not None:
                owed += (counters.sampled - self._sampled_before) / self._ratio
                # Shares are dealt anew each time, so an idle writer cannot sit on what the others need.
                credit = min(owed + self._slack - sum([feed.pause() for feed in feeds]), _MAX_STEPS)
                for feed in feeds:
                    feed.allow(max(math.ceil(credit / (len(feeds) * feed.lanes)), 0))
                return owed
            self._paced = owed > 0
        for feed in feeds:
            feed.allow()
        return owed

    def _check_open(self) -> None:
        if self._inherited:
            raise RuntimeError("An inbox works only in the process that made it. Pass actors its writers.")
        if self._closed:
            raise InboxClosedError("This inbox is closed. Make a new one.")

    def close(self) -> None:
        """Make the writers raise from now on, move every step that they have sent, and free the rings.

        If the buffer refuses, the steps are kept, and another `close` tries again.
        """
        with self._lock:
            self._closed = True
            for feed in self._feeds:
                feed.seal()
            self._collect()
            self._raise_if_refused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An inbox stays in the learner's process. Pass each actor an inbox.writer(...).")


def _in_child() -> None:
    # A child must not take steps that the learner is owed, nor keep the memory of other actors' rings.
    for inbox in list(_inboxes):
        inbox._inherited, inbox._feeds, inbox._lock = True, [], threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
