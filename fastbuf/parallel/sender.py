"""The writer's end of a ring: claim it, wait for free slots, publish slots."""

import math
import os
import threading
import weakref
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
from typing_extensions import Self

from fastbuf import nesting
from fastbuf._storage import inputs
from fastbuf._storage.layout import WHERE, Layout
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Array, Shape
from fastbuf.errors import add_note
from fastbuf.fields import Spec
from fastbuf.parallel import lifelines
from fastbuf.parallel.heap import HeapWriter
from fastbuf.parallel.packing import Packer
from fastbuf.parallel.ring import (
    CLAIMED,
    FINAL,
    GATE,
    READ,
    SEALING,
    STARTS_EPISODE,
    WRITTEN,
    InboxClosedError,
    Ring,
    attempts,
)
from fastbuf.parallel.segment import Segment

# Asking whether the learner lives costs as much as several adds, so a busy writer asks only this often.
_CHECK_SECONDS = 0.002

INBOX_CLOSED = "The inbox was closed, or has replaced this writer. Stop this actor."
_WRITER_CLOSED = "This writer is closed. Ask the inbox for a new one."
_LEARNER_ENDED = "The learner's process has ended, or has dropped its inbox. Stop this actor."
_IN_USE = (
    "This writer has already been used, in another process or through another copy. Give each actor, and "
    "each replacement, a new one from inbox.writer(...)."
)

_senders: "weakref.WeakSet[Sender]" = weakref.WeakSet()


@dataclass(frozen=True)
class Ticket:
    """All that travels to an actor."""

    layout: Layout
    fields: dict[str, Spec]
    env_ids: tuple[int, ...]  # one for each lane; empty for records
    shape: Shape  # the env axis of add's arguments, if they have one
    slots: int
    timeout: float | None
    segment: Segment
    learner: lifelines.Watcher
    underway: lifelines.Holder  # stands for the writer until its first step


class Sender:
    """The base of both writer classes. A writer belongs to the process that first adds."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket: Ticket | None = ticket
        self._layout, self._fields, self._timeout = ticket.layout, ticket.fields, ticket.timeout
        self._lock = threading.RLock()
        self._open: tuple[Ring, Packer] | None = None
        self._heap: HeapWriter | None = None
        self._shape, self._refusal = ticket.shape, _WRITER_CLOSED
        self._gate, self._check_at = 0, 0.0
        self._starts: Array | None = None  # the lanes whose next row starts an episode, if any
        _senders.add(self)

    @property
    def fields(self) -> dict[str, Any]:
        """What a row holds, as nested dicts and tuples of `Field`."""
        return nesting.map_leaves(lambda field: field, self._fields)  # type: ignore[no-any-return]

    def _send(self, where: object, priority: object, values: Columns) -> None:
        """Send a row for each lane."""
        if self._layout.varying:
            return self._send_varying(where, priority, values)
        with self._lock:
            ends = self._open
            if ends is None or ends[0].own_words[WRITTEN] >= self._gate or monotonic() > self._check_at:
                ends = self._wait(1)
            ring, packer = ends
            position = ring.own_words[WRITTEN]
            packer.fill(position % ring.slots, where, priority, values)
            self._publish(ring, position, 1)

    def _send_varying(self, where: object, priority: object, values: Columns) -> None:
        call = (None, None, where, priority, *values, None)[: len(self._layout.inputs)]  # has_next may lack
        converted = inputs.convert(self._layout, call, self._shape)
        lanes = np.arange(math.prod(self._shape)) if where is None else np.flatnonzero(converted[WHERE])
        self._send_some(lanes, converted, lanes)

    def _send_some(self, lanes: Array, converted: Columns, rows: Array) -> None:
        """Send those `rows` of a checked call, one for each of these lanes."""
        with self._lock:
            nbytes = int(self._sizes(converted, rows, together=True)[-1])
            ring, packer = self._wait(1, nbytes)
            position = ring.own_words[WRITTEN]
            placed = self._heap.put(position, 1, converted, rows) if self._heap else converted
            packer.scatter(position % ring.slots, lanes, placed, rows)
            self._publish(ring, position, 1)

    def _sizes(self, converted: Columns, rows: Array, together: bool) -> Array:
        """0, and the running sum of the bytes that these rows need of the heap."""
        if self._layout.varying:
            self._wait(0)  # which claims the ring, and so makes the heap
        if self._heap:
            return self._heap.sizes(converted, rows, together)
        return np.broadcast_to(0, len(rows) + 1)

    def _send_run(self, lane: int, converted: Columns, rows: int) -> None:
        """Send the rows of a checked call through one lane: all or none, if the ring can hold them."""
        with self._lock:
            sent = 0
            try:
                ring, _ = self._wait(0)
                slots, sizes = ring.slots, self._sizes(converted, np.arange(rows), together=False)
                while sent < rows:
                    count = min(rows - sent, slots)
                    if self._heap:
                        count = min(
                            count, int(sizes.searchsorted(sizes[sent] + len(ring.heap), "right")) - 1 - sent
                        )
                    ring, packer = self._wait(count, int(sizes[sent + count] - sizes[sent]))
                    position = ring.own_words[WRITTEN]
                    part = tuple([None if x is None else x[sent : sent + count] for x in converted])
                    if self._heap:
                        part = self._heap.put(position, count, part, np.arange(count))
                    start = position % slots
                    head = min(count, slots - start)
                    packer.scatter(slice(start, start + head), lane, part, slice(head))
                    if head < count:
                        packer.scatter(slice(count - head), lane, part, slice(head, count))
                    self._publish(ring, position, count)
                    sent += count
            except (TimeoutError, InboxClosedError) as error:
                if sent:
                    add_note(error, f"The first {sent:,} of these {rows:,} rows were sent before that.")
                raise

    def _publish(self, ring: Ring, position: int, count: int) -> None:
        if (starts := self._starts) is not None:
            marks = ring.marks[position % ring.slots]
            absent = marks == 0
            marks[starts & ~absent] |= STARTS_EPISODE
            starts = starts & absent
            starts = starts if starts.any() else None
        # `Feed.seal` stores GATE and then loads WRITTEN, so at least one side sees the other's store.
        self._gate = self._exchange(ring.address + 8 * WRITTEN, position + count, ring.address + 8 * GATE)
        self._starts = starts
        if self._gate < 0 and position + count > self._final(ring):
            raise self._end(INBOX_CLOSED)

    def _final(self, ring: Ring) -> int:
        for _ in attempts(self._timeout if self._timeout is None else max(self._timeout, 1.0)):
            if ring.load(GATE) != SEALING:
                return ring.load(FINAL)
            if self._ticket is None or self._ticket.learner.broken():
                break
        return -1

    def _wait(self, count: int, nbytes: int = 0) -> tuple[Ring, Packer]:
        """Return when `count` slots, and so many bytes of the heap, may be written."""
        if (ticket := self._ticket) is None:
            raise InboxClosedError(self._refusal)
        ring, _ = ends = self._open or self._claim(ticket)
        position = ring.own_words[WRITTEN]
        for _attempt in attempts(self._timeout):
            gone = False
            if (now := monotonic()) > self._check_at:
                gone, self._check_at = ticket.learner.broken(), now + _CHECK_SECONDS
            self._gate = ring.load(GATE)
            if gone or self._gate < 0:
                raise self._end(INBOX_CLOSED if self._gate < 0 else _LEARNER_ENDED)
            full = position + count > ring.load(READ) + ring.slots
            crowded = self._heap is not None and not self._heap.has_room(position, nbytes)
            if not count or (position < self._gate and not (full or crowded)):
                return ends
        cause, fix = "samples_per_insert holds it back", "sample and call inbox.drain(), or raise slack"
        if full or crowded:
            cause = f"its ring of {ring.slots:,} adds is full" if full else "its room for values is full"
            fix = f"call inbox.drain() more often, or raise {'ring_size' if full else 'value_bytes'}"
        raise TimeoutError(
            f"This writer waited {self._timeout:g} s, and {cause}. The step was not sent. In the learner, "
            f"{fix} or timeout."
        )

    def _claim(self, ticket: Ticket) -> tuple[Ring, Packer]:
        segment = ticket.segment
        if not segment.lock():
            raise RuntimeError(_IN_USE)
        try:
            ring = Ring(segment.map(), ticket.layout, ticket.slots, len(ticket.env_ids) or 1)
            packer = Packer(ring, ticket.layout, ticket.shape)
            if ring.load(CLAIMED):
                raise RuntimeError(_IN_USE)
        except BaseException:
            segment.unlock()
            raise
        self._unlock = weakref.finalize(self, segment.unlock)
        self._unlock.atexit = False  # another exit handler may still add
        self._exchange = ring.atomics.store_then_load
        ring.store(CLAIMED, os.getpid())
        self._heap = HeapWriter(ring, self._layout.varying) if self._layout.varying else None
        self._open = ring, packer
        ticket.underway.close()
        lifelines.let_go_of_inherited()
        return self._open

    def _end(self, refusal: str) -> InboxClosedError:
        with self._lock:
            if self._ticket is not None:
                self._refusal = refusal
            self.close()
        return InboxClosedError(self._refusal)

    def close(self) -> None:
        """Free this writer's envs for another. What it has sent still arrives. Exiting does the same."""
        with self._lock:
            ticket, self._ticket = self._ticket, None
            if self._open is not None:
                self._open = self._heap = None
                self._unlock()
            if ticket is not None:
                ticket.underway.close()
                ticket.learner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        if self._ticket is None:
            raise InboxClosedError(self._refusal)
        if self._open is not None:
            raise RuntimeError(_IN_USE)
        return type(self), (self._ticket,)


def _in_child() -> None:
    for sender in list(_senders):
        sender._lock, sender._open, sender._heap = threading.RLock(), None, None  # the parent has the claim


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


def end_with_inbox(writer: Sender) -> None:
    """End a copy of a writer that is in the learner's process."""
    writer._end(INBOX_CLOSED)
