"""A table of a buffer's episodes. It lives on the host, and catches up with new rows when it is used."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastbuf._core.columns import on_host
from fastbuf._core.core import Core
from fastbuf._core.tracing import refuse_redrawing
from fastbuf._read.protocol import MANY_DRAWS
from fastbuf._storage.schema import Steps
from fastbuf._storage.structs import EpisodeRow
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array
from fastbuf.errors import EmptyBufferError

_CHUNK_ROWS = 1 << 16
_FIRST, _SKIPPED, _ENV, _LAST, _STEPS = range(len(EpisodeRow.members))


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
        from fastbuf.backends.cpu import episodes, picking  # which need Numba
        from fastbuf.backends.cpu.lowering.jit import compiled

        self._take_in, self._draw = compiled(episodes.take_in), compiled(episodes.draw)
        self._shuffle_table = picking.shuffle_table
        self.oldest = self.count = start  # the ids below `count` are taken in
        self._rows, self._size = np.empty((16, len(EpisodeRow.members)), np.int64), 0  # by their first ids
        self._latest = np.full(envs, -1)  # each env's row in the table
        self._headless = np.empty(0, np.int64)  # the rows of those whose first step was never seen
        self._unfit: tuple[object, int, Array] = (None, 0, self._headless)

    def take_in(self, envs: Array, timesteps: Array) -> None:
        """The rows from `count` on."""
        most = len(envs) - int(np.count_nonzero(timesteps)) + min(len(envs), len(self._latest))
        if self._size + most > len(self._rows):
            self._make_room(most)
        size = self._take_in(self._rows, self._size, self._latest, envs, timesteps, self.count)
        if len(headless := self._rows[self._size : size, _SKIPPED].nonzero()[0]):
            self._headless = np.append(self._headless, self._size + headless)
        self._size, self.count = size, self.count + len(envs)

    def _make_room(self, more: int) -> None:
        kept = self._rows[: self._size, _LAST] >= self.oldest
        moved = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)  # so that -1 stays
        rows = self._rows[: self._size][kept]
        self._size, self._latest = len(rows), moved[self._latest]
        self._rows = np.empty((2 * (self._size + more), rows.shape[1]), np.int64)
        self._rows[: self._size] = rows
        self._headless = np.flatnonzero(rows[:, _SKIPPED])

    def _incomplete(self, core: Core[Steps]) -> tuple[int, Array]:
        """The first row whose first id is held, and the later rows that are not complete all the same."""
        is_open = core.store.open_envs()
        if (key := (self.oldest, self.count, is_open.tobytes())) != self._unfit[0]:
            start = bisect_left(self._rows[: self._size, _FIRST], self.oldest)
            rows = np.concatenate([self._latest[is_open], self._headless])
            rows = rows[rows >= start]
            self._unfit = key, start, np.unique(rows) if len(rows) > 1 else rows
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
        (key, number, _), size = core.generator(), math.prod(shape)
        if size >= MANY_DRAWS:
            nbytes = 32 * size + (0 if replace else 64 * group)
            check_fits("A draw of so many episodes", nbytes, "Ask for fewer at a time.")
        ids = np.empty(shape, np.int64)
        moved = None if replace else self._shuffle_table(group)
        if size <= MANY_DRAWS:
            return ids, self._draw(self._rows, start, count, unfit, ids, group, moved, key, number)
        longest, step = 0, MANY_DRAWS if replace else max(MANY_DRAWS // group, 1) * group
        for first in range(0, size, step):
            some = ids.reshape(-1)[first : first + step]
            steps = self._draw(self._rows, start, count, unfit, some, group, moved, key, number + first)
            if steps > longest:
                check_length(longest := steps)
        return ids, longest

    def spans(self, core: Core[Steps]) -> tuple[Array, Array, Array, Array, Array]:
        """Of each episode with a step held, oldest first: first and last id, env, length, if complete."""
        (start, unfit), held = self._incomplete(core), core.store.held()
        complete = np.arange(self._size) >= start
        complete[unfit] = False
        rows = np.flatnonzero(self._rows[: self._size, _LAST] >= held.start)
        firsts, skipped, envs, lasts, steps = self._rows[rows].T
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
    table.oldest = held.start
    while table.count < held.stop:
        envs, timesteps = on_host(core, range(table.count, held.stop)[:_CHUNK_ROWS], "env_id", "timestep")
        table.take_in(envs, timesteps)
    core.episodes = table
    return table  # type: ignore[no-any-return]


def list_episodes(core: Core[Steps]) -> Episodes:
    with core.lock:
        firsts, lasts, envs, lengths, complete = table_of(core).spans(core)
        (rewards,) = on_host(core, firsts, "return_to_go")
        terminated, truncated = on_host(core, lasts, "terminated", "truncated")
    return Episodes(firsts, envs, lengths, rewards, terminated, truncated, complete)
