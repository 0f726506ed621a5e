"""A table of a buffer's episodes. It lives on the host, and catches up with new rows when it is used."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastbuf._core.columns import on_host
from fastbuf._core.core import Core
from fastbuf._core.tracing import refuse_redrawing
from fastbuf._read.protocol import MANY_DRAWS
from fastbuf._storage.schema import Steps
from fastbuf._storage.structs import Head
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array
from fastbuf.errors import EmptyBufferError

_CHUNK_ROWS = 1 << 16
# The table's columns: the first id that was taken in and its timestep, the env, the last id and the steps.
_FIRST, _SKIPPED, _ENV, _LAST, _STEPS = range(5)


@dataclass(frozen=True, eq=False)
class Episodes:
    """NumPy columns with a row for each episode that has a step held, oldest first. `len` counts those.

    Attributes:
        first_id: Its oldest held step.
        env_id: Its env.
        length: The number of its steps that are held.
        reward: The sum of their rewards.
        terminated: The flag of its last step.
        truncated: Likewise.
        complete: Whether its first step is held and it has ended, with a flag or without.
    """

    first_id: Array
    env_id: Array
    length: Array
    reward: Array
    terminated: Array
    truncated: Array
    complete: Array

    def __len__(self) -> int:
        return len(self.first_id)


class EpisodeTable:
    """Every method needs the core's lock. Get one from `table_of`."""

    def __init__(self, envs: int, start: int) -> None:
        self.count = start  # the ids below it are taken in
        self._columns, self._size = np.empty((5, 16), np.int64), 0  # in the order of _FIRST
        self._latest = np.full(envs, -1)  # each env's row in the table
        self._headless = np.empty(0, np.int64)  # the rows of those whose first step was never seen
        self._unfit: tuple[object, int, Array] = (None, 0, self._headless)

    def take_in(self, envs: Array, timesteps: Array, oldest: int) -> None:
        """The rows from `count` on."""
        order = envs.argsort(kind="stable")
        envs, timesteps, ids = envs[order], timesteps[order], order + self.count
        begins = timesteps == 0
        begins[0] = True
        begins[1:] |= envs[1:] != envs[:-1]
        firsts = np.flatnonzero(begins)  # of each run of one episode's steps
        lasts = np.append(firsts[1:], len(ids)) - 1
        if self._size + len(firsts) > self._columns.shape[1]:
            self._make_room(len(firsts), oldest)
        rows = self._latest[envs[firsts]]
        new = np.flatnonzero((timesteps[firsts] == 0) | (rows < 0))
        new = new[ids[firsts[new]].argsort()]
        rows[new] = np.arange(self._size, self._size + len(new))
        self._columns[:_LAST, rows[new]] = ids[firsts[new]], timesteps[firsts[new]], envs[firsts[new]]
        self._columns[_LAST:, rows] = ids[lasts], timesteps[lasts] + 1
        self._headless = np.append(self._headless, rows[new][timesteps[firsts[new]] > 0])
        np.maximum.at(self._latest, envs[firsts], rows)
        self._size += len(new)
        self.count += len(ids)

    def _make_room(self, more: int, oldest: int) -> None:
        kept = self._columns[_LAST, : self._size] >= oldest
        moved = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)  # so that -1 stays
        columns = self._columns[:, : self._size][:, kept]
        self._size, self._latest = columns.shape[1], moved[self._latest]
        self._columns = np.empty((5, 2 * (self._size + more)), np.int64)
        self._columns[:, : self._size] = columns
        self._headless = np.flatnonzero(columns[_SKIPPED])

    def _incomplete(self, core: Core[Steps]) -> tuple[int, Array]:
        """The first row whose first id is held, and the later rows that are not complete all the same."""
        s, heads = core.store.state(), np.empty(len(self._latest) * ctypes.sizeof(Head), np.uint8)
        core.store.read(s.heads.address, heads)
        is_open = heads[Head.open.offset :: ctypes.sizeof(Head)]  # type: ignore[attr-defined]
        if (key := (s.oldest, s.count, is_open.tobytes())) != self._unfit[0]:
            start = int(self._columns[_FIRST, : self._size].searchsorted(s.oldest))
            rows = np.union1d(self._latest[is_open != 0], self._headless)
            self._unfit = key, start, rows[rows >= start]
        return self._unfit[1:]

    def draw(
        self, core: Core[Steps], shape: tuple[int, ...], replace: bool, check_length: Callable[[int], None]
    ) -> tuple[Array, int]:
        """The first ids of complete episodes, drawn uniformly, and the length of the longest.

        During a large draw, `check_length` gets the longest so far, and may refuse.
        """
        refuse_redrawing()
        start, unfit = self._incomplete(core)
        count, group = self._size - start - len(unfit), shape[-1]
        if not count:
            raise EmptyBufferError(
                "No complete episode is held. Add steps until one ends, call end_episode, or raise the "
                "capacity above an episode's length times num_envs. sample_sequences also reads episodes in "
                "progress."
            )
        if count < group and not replace:
            raise EmptyBufferError(
                f"{group:,} episodes were asked for, but only {count:,} complete ones are held. Ask for "
                f"fewer, or pass replace=True."
            )
        random = core.seeding.generator(*core.generator()[:2])
        check_fits("A draw of so many episodes", 32 * math.prod(shape), "Ask for fewer at a time.")
        ids, longest = np.empty(shape, np.int64), 0
        calls = ids.reshape(-1) if replace else ids.reshape(-1, group)
        step = MANY_DRAWS if replace else max(MANY_DRAWS // group, 1)
        for first in range(0, len(calls), step):
            rows = calls[first : first + step]
            for one_call in np.atleast_2d(rows):
                one_call[:] = random.choice(count, len(one_call), replace)
            rows += start
            if len(unfit):
                rows += (unfit - np.arange(len(unfit))).searchsorted(rows, "right")
            if (steps := int(self._columns[_STEPS][rows].max())) > longest and len(calls) > step:
                check_length(steps)
            rows[:], longest = self._columns[_FIRST][rows], max(longest, steps)
        return ids, longest

    def spans(self, core: Core[Steps]) -> tuple[Array, Array, Array, Array, Array]:
        """Of each episode with a step held, oldest first: first and last id, env, length, if complete."""
        (start, unfit), held = self._incomplete(core), core.store.held()
        complete = np.arange(self._size) >= start
        complete[unfit] = False
        rows = np.flatnonzero(self._columns[_LAST, : self._size] >= held.start)
        firsts, skipped, envs, lasts, steps = self._columns[:, rows]
        cut = np.flatnonzero(firsts < held.start)  # an env has at most one of these
        while len(cut):
            found, timesteps = on_host(core, held[: _CHUNK_ROWS // 16], "env_id", "timestep")
            found, places = np.unique(found, return_index=True)
            here = np.isin(envs[cut], found)
            places = places[found.searchsorted(envs[cut[here]])]
            firsts[cut[here]], skipped[cut[here]] = held.start + places, timesteps[places]
            cut, held = cut[~here], held[_CHUNK_ROWS // 16 :]
        order = firsts.argsort()
        return firsts[order], lasts[order], envs[order], (steps - skipped)[order], complete[rows][order]


def table_of(core: Core[Steps]) -> EpisodeTable:
    """The core's table, up to date. Needs the lock."""
    held = core.store.held()
    table, core.episodes = core.episodes, None  # one that Ctrl-C has left half done is built again
    if table is None or table.count < held.start:
        table = EpisodeTable(core.layout.envs, held.start)
    while table.count < held.stop:
        envs, timesteps = on_host(core, range(table.count, held.stop)[:_CHUNK_ROWS], "env_id", "timestep")
        table.take_in(envs, timesteps, held.start)
    core.episodes = table
    return table  # type: ignore[no-any-return]


def list_episodes(core: Core[Steps]) -> Episodes:
    with core.lock:
        firsts, lasts, envs, lengths, complete = table_of(core).spans(core)
        (rewards,) = on_host(core, firsts, "return_to_go")
        terminated, truncated = on_host(core, lasts, "terminated", "truncated")
    return Episodes(firsts, envs, lengths, rewards, terminated, truncated, complete)
