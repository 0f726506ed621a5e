"""The learner's end of a ring: move its rows into the buffer, each exactly once, and watch its writer."""

import copy
import weakref
from itertools import pairwise
from time import monotonic

import numpy as np

from fastbuf._core import core_of
from fastbuf._storage.layout import FIRST_FIELD, TERMINATED, TRUNCATED
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf.arrays import Array, Shape
from fastbuf.buffer import Buffer
from fastbuf.parallel.heap import take
from fastbuf.parallel.lifelines import lifeline
from fastbuf.parallel.ring import (
    CLAIMED,
    FINAL,
    GATE,
    HAS_PRIORITY,
    READ,
    SEALED,
    SEALING,
    STARTS_EPISODE,
    WRITTEN,
    Ring,
    offsets,
    slot_size,
)
from fastbuf.parallel.segment import Segment
from fastbuf.parallel.sender import Ticket, end_with_inbox
from fastbuf.parallel.writers import RecordWriter, StepWriter
from fastbuf.replay import ReplayBuffer

# Gathering an env's rows out of slots this large costs more than a call for each slot.
_LARGE_SLOT_BYTES = 1 << 17


class Feed:
    """One writer, as the inbox sees it. Any method may be interrupted, and then called again."""

    def __init__(
        self,
        buffer: Buffer | ReplayBuffer,
        env_ids: tuple[int, ...],
        slots: int,
        heap_bytes: int,
        refused: list[float],
    ) -> None:
        """The priorities of steps that are left out are appended to `refused`."""
        self._buffer, self.env_ids, self._envs = buffer, env_ids, np.array(env_ids, np.int64)
        self._core = core_of(buffer)
        self.lanes = len(env_ids) or 1
        self._segment = Segment.create(offsets(self._core.layout, slots, self.lanes)[-1] + heap_bytes)
        self._ring = Ring(self._segment.map(), self._core.layout, slots, self.lanes)
        if self._core.layout.has_next:
            self._ring.columns[-1].fill(True)
        self._large = slot_size(self._core.layout, self.lanes) >= _LARGE_SLOT_BYTES
        self._read = 0
        self._priority = self._core.layout.priority  # as the writer knows it
        self._refused = refused
        self.sealed = False
        self._final: int | None = None

    def writer(self, shape: Shape, timeout: float | None) -> StepWriter | RecordWriter:
        """Make the one writer of this ring."""
        learner, self._presence = lifeline(private=True)
        self._copies, underway = lifeline(private=False)
        layout, fields, slots = copy.copy(self._core.layout), self._buffer.fields, self._ring.slots
        layout.envs = len(self.env_ids)  # the writer checks env ids against its own
        ticket = Ticket(layout, fields, self.env_ids, shape, slots, timeout, self._segment, learner, underway)
        writer = StepWriter(ticket) if isinstance(self._buffer, ReplayBuffer) else RecordWriter(ticket)
        self._writer, self._underway = weakref.ref(writer), weakref.ref(underway)
        return writer

    @property
    def pid(self) -> int:
        """The process that the writer belongs to, or 0 before its first step."""
        return self._ring.load(CLAIMED)

    def alive(self, patience: float | None = None) -> bool:
        """Whether a process holds the writer.

        An unused writer's copy in this process counts too, unless it was passed on `patience` seconds ago.
        """
        if self.sealed:
            return False
        if not self.pid:
            own = self._underway()
            if patience is not None and own and own.sent_at and monotonic() - own.sent_at >= patience:
                own.let_go()
            if not self._copies.broken():
                return True
        if not self.pid:  # read again, because a writer's first step also breaks that lifeline
            return False
        self._copies.close()
        return self._segment.is_locked()

    def finished(self) -> bool:
        """Whether the writer has surely sent its last step."""
        return not self.alive() and (self.sealed or bool(self.pid) or not self._copies.doubtful)

    def seal(self) -> None:
        """Fix the last position that will be read. The writer raises for any step beyond it."""
        self.sealed = True
        if self._final is None:
            self._ring.store(GATE, SEALING)
            self._final = self._ring.load(WRITTEN)
        self._ring.store(FINAL, self._final)
        self._ring.store(GATE, SEALED)

    def pause(self) -> int:
        """Stop the writer after its current call, and return the most rows that wait in the ring."""
        self._ring.store(GATE, 0)
        return (self._ring.load(WRITTEN) - self._read) * self.lanes

    def allow(self, slots: int | None = None) -> None:
        """Let the writer fill the ring, or at most that many more slots."""
        ring = self._ring
        gate = self._read + ring.slots
        ring.store(READ, self._read)
        ring.store(GATE, gate if slots is None else min(gate, ring.load(WRITTEN) + slots))

    def move(self) -> int:
        """Add the rows that have arrived to the buffer, and return how many they were."""
        if self.sealed:
            self.seal()
        ring, rows = self._ring, 0
        written = ring.load(WRITTEN) if self._final is None else self._final
        # If more has arrived than the buffer holds, what stays must be the newest steps of every env.
        newest = written - max(self._buffer.capacity // self.lanes, 1)
        while self._read < written:
            start = self._read % ring.slots
            count = min((newest if self._read < newest else written) - self._read, ring.slots - start)
            if self._core.layout.priority is not self._priority:
                count = self._skip_overflowing(start, count)
            if self.lanes > 1 and (count <= self.lanes or self._large):
                rows += sum(self._move_slot(slot) for slot in range(start, start + count))
            else:
                rows += sum(self._move_lane(lane, start, start + count) for lane in range(self.lanes))
            self._read += count
        return rows

    def _skip_overflowing(self, start: int, count: int) -> int:
        """Leave out the first slot's steps whose priority is too large for a newer alpha.

        Returns how many slots can be moved before the next such step.
        """
        marks, priorities = self._ring.marks[start:][:count], self._ring.priorities[start:][:count]
        bad = (marks & HAS_PRIORITY != 0) & (abs(priorities) > self._core.priority_options("priority=").limit)
        if bad[0].any():
            if self.env_ids:  # otherwise an n-step return could span the missing step
                self._core.end_episodes(self._envs[bad[0]], None)
            self._refused += abs(priorities[0, bad[0]]).tolist()
            marks[0, bad[0]], bad[0] = 0, False
        return int(bad.any(axis=1).argmax()) or count

    def _move_slot(self, slot: int) -> int:
        ring = self._ring
        marks = ring.marks[slot]
        bits, present = np.bitwise_or.reduce(marks), marks != 0
        if not bits:
            return 0
        priority = ring.priorities[slot] if bits & HAS_PRIORITY else None
        values = (None, self._envs, present, priority, *[column[slot] for column in ring.columns])
        starts = self._envs[marks & STARTS_EPISODE != 0] if bits & STARTS_EPISODE else None
        return self._add(slot, values, self.lanes, EACH_ENV, starts)

    def _move_lane(self, lane: int, start: int, stop: int) -> int:
        """One call adds a whole run of an env's steps. Only what such a call cannot express ends a run."""
        marks = self._ring.marks[start:stop, lane]
        first = int(marks[0])
        if first and not first & STARTS_EPISODE and marks.tobytes().count(first) == len(marks):
            return self._add_run(slice(start, stop), lane, first)
        slots = np.flatnonzero(marks)
        marks, slots = marks[slots], slots + start
        edges = marks[1:] & STARTS_EPISODE != 0
        if edges.any():  # after a flag, the episode has ended anyway
            for flag in (TERMINATED, TRUNCATED):
                edges &= ~self._ring.columns[flag - FIRST_FIELD][slots[:-1], lane]
        edges |= (marks[1:] ^ marks[:-1]) & HAS_PRIORITY != 0
        rows = 0
        for a, b in pairwise([0, *(np.flatnonzero(edges) + 1), len(slots)] if len(slots) else []):
            unbroken = slots[b - 1] - slots[a] == b - 1 - a
            run = slice(slots[a], slots[b - 1] + 1) if unbroken else slots[a:b]
            rows += self._add_run(run, lane, marks[a])
        return rows

    def _add_run(self, slots: slice | Array, lane: int, mark: int) -> int:
        ring, place = self._ring, (slots, lane)
        priority = np.ascontiguousarray(ring.priorities[place]) if mark & HAS_PRIORITY else None
        columns = [np.ascontiguousarray(column[place]) for column in ring.columns]
        env = self.env_ids[lane] if self.env_ids else 0
        starts = self._envs[lane : lane + 1] if mark & STARTS_EPISODE else None
        return self._add(place, (None, None, None, priority, *columns), len(columns[0]), env, starts)

    def _add(
        self,
        place: int | tuple[slice | Array, int],
        values: Columns,
        rows: int,
        env: int,
        starts: Array | None,
    ) -> int:
        """Add rows, and clear their marks if and only if the buffer took them."""
        core, marks = self._core, self._ring.marks
        if varying := core.layout.varying:
            present = (marks[place] != 0)[:, None]  # other lanes have the places of older values
            values = tuple(
                [take(self._ring.heap, x * present) if c in varying else x for c, x in enumerate(values)]
            )
        with core.lock:
            if starts is not None:
                core.end_episodes(starts, None)
            before = core.held().stop
            try:
                core.add_unwatched(values, rows, env)
                marks[place] = 0
            except BaseException:
                if core.held().stop != before:  # Ctrl-C came just after the add
                    marks[place] = 0
                raise
            added = core.held().stop - before
        core.count(added, self.lanes)
        return added

    def end_episodes(self) -> None:
        if isinstance(self._buffer, ReplayBuffer) and self._read:
            self._buffer.end_episode(self._envs)

    def release(self) -> None:
        """Give back the memory and descriptors, also those of the writer's copy in this process."""
        self.__dict__.pop("_ring", None)
        if (writer := self._writer()) is not None:
            end_with_inbox(writer)
        for held in (self._segment, self._presence, self._copies):
            held.close()
