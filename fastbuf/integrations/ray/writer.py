"""`ShardWriter`: how an actor's steps reach their shards."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from typing_extensions import Self

from fastbuf._core import aliasing, core_of
from fastbuf._core.columns import stored_on_host
from fastbuf._storage import blocks, inputs
from fastbuf._storage.layout import FIRST_OBS
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._util import options
from fastbuf.arrays import Array
from fastbuf.integrations.ray import chunks
from fastbuf.integrations.ray.actors import Remote
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.nesting import map_leaves
from fastbuf.replay import ReplayBuffer

_STEPS_PER_ENV = 64
_POLL_SECONDS = 0.01


class ShardWriter:
    """Collects the steps of some envs, and sends them in chunks. Made by `ShardedReplayBuffer.writer`.

    Pass it to a Ray task or actor. Each copy starts with no steps, and with a new episode in every env.
    """

    def __init__(
        self,
        recipe: Recipe,
        remotes: Mapping[int, Remote],
        env_ids: object,
        chunk_size: int | None,
        max_in_flight: int,
        timeout: float,
        n_step: int,
    ) -> None:
        envs = inputs.read_integers("env_ids", env_ids).copy()
        if envs.ndim > 1 or not envs.size:
            raise ValueError(f"env_ids must be an env or a list of envs, but got {env_ids!r}")
        self._envs, self._num_envs = envs.reshape(-1), len(envs) if envs.ndim else None
        inputs.check_envs(self._envs, recipe.num_envs, distinct=True)
        self._shards = recipe.shard_of(self._envs)
        self._remotes = {shard: remotes[shard] for shard in np.unique(self._shards).tolist()}
        default_size = _STEPS_PER_ENV * envs.size
        self._chunk_size = options.whole("chunk_size", default_size if chunk_size is None else chunk_size, 1)
        self._max_in_flight = options.whole("max_in_flight", max_in_flight, 1)
        self._recipe, self._timeout, self._n_step = recipe, timeout, n_step
        self._arguments = (recipe, self._remotes, envs, chunk_size, max_in_flight, timeout, n_step)

        self._name = secrets.randbits(63)
        self._sent = dict.fromkeys(self._remotes, 0)
        # Tickets, each with its chunk, which is kept in case it has to be sent again.
        self._in_flight: dict[int, deque[tuple[Any, chunks.ShardChunk]]] = {s: deque() for s in self._remotes}
        self._staging: ReplayBuffer | None = None
        self._all = np.arange(envs.size)
        # For each call: its ids in staging, its envs, whether it had priorities, and which envs had ended.
        self._adds: list[tuple[Any, Array, bool, Array | None]] = []
        self._rows = 0
        self._ended: Array | None = None  # the envs whose next step must start an episode
        self._closed = False
        self._lock = threading.RLock()  # not a `new_lock`, since that of staging is taken under it

    @property
    def num_envs(self) -> int | None:
        """The length of the env axis of `add`, or None if there is none."""
        return self._num_envs

    @property
    def env_ids(self) -> list[int]:
        """The envs of the whole buffer that this writer feeds."""
        return list(self._envs.tolist())

    @property
    def fields(self) -> dict[str, Any]:
        """What a step holds, as nested dicts and tuples of `Field`."""
        return map_leaves(lambda field: field, self._recipe.fields)  # type: ignore[no-any-return]

    def _opened(self) -> ReplayBuffer:
        """Steps wait in a small buffer, which checks and copies them exactly as a large one does."""
        if self._closed:
            raise ValueError("The writer is closed. Get a new one from buffer.writer(...).")
        if self._staging is None:
            capacity = self._chunk_size + 4 * len(self._envs)  # with room for adds whose warning raised
            self._staging = self._recipe.buffer(
                capacity, num_envs=self._num_envs, n_step=self._n_step, compress=False
            )
        return self._staging

    def add(
        self,
        obs: object,
        action: object,
        reward: object,
        next_obs: object,
        terminated: object,
        truncated: object = None,
        *,
        env_ids: object = None,
        where: object = None,
        priority: object = None,
        has_next: object = None,
        **extras: object,
    ) -> None:
        """As `ReplayBuffer.add`, but rows have no ids yet. `env_ids` count this writer's envs from 0.

        Raises:
            TimeoutError, ShardLostError: An earlier chunk got no answer. This step was not added.
        """
        with self._lock:
            staging = self._opened()
            if self._rows + len(self._envs) >= self._chunk_size:
                self._wait(self._max_in_flight - 1)  # first, so that an error here changes nothing
            step = (obs, action, reward, next_obs, terminated, truncated)
            ids = staging.add(
                *step, env_ids=env_ids, where=where, priority=priority, has_next=has_next, **extras
            )
            envs = self._all if env_ids is None else inputs.read_integers("env_ids", env_ids).flatten()
            if self._num_envs is None:
                envs = envs[: int(ids >= 0)]
            elif where is not None:
                ids, envs = ids[ids >= 0], envs[ids >= 0]
            self._note(staging, ids, envs, priority is not None)

    def extend(
        self,
        obs: object,
        action: object,
        reward: object,
        next_obs: object,
        terminated: object,
        truncated: object = None,
        *,
        env_id: int | None = 0,
        priority: object = None,
        has_next: object = None,
        **extras: object,
    ) -> None:
        """As `ReplayBuffer.extend`, for this writer's envs. If it raises, no step of one env was added.

        A block of all envs goes out as its calls of `add` would, so a `TimeoutError` may come between two.
        """
        with self._lock:
            staging = self._opened()
            core = core_of(staging)
            values = core.schema.values(
                obs, action, reward, next_obs, terminated, truncated, extras, priority, has_next=has_next
            )
            shared = aliasing.shared_leaves(core.layout, values)
            if env_id is None:
                if shared:  # before the first call is added
                    (_, envs), calls = blocks.as_adds(core.layout, values, FIRST_OBS, self._num_envs)
                    aliasing.follow(core.layout, core.aliased, shared, calls, (envs,), EACH_ENV)
                for call in blocks.as_adds(core.layout, values, FIRST_OBS, self._num_envs)[1]:
                    if self._rows + len(self._envs) >= self._chunk_size:
                        self._wait(self._max_in_flight - 1)
                    self._note(staging, core.add(call), self._all, priority is not None)
                return
            env = options.whole("env_id", env_id, 0, len(self._envs) - 1)
            rows = inputs.leading_length(core.layout, values, FIRST_OBS)
            columns = inputs.convert(core.layout, values, (rows,))
            aliased = (
                aliasing.follow(core.layout, core.aliased, shared, [columns], (rows,), env)
                if shared
                else None
            )
            if self._rows + rows >= self._chunk_size:
                self._wait(self._max_in_flight - 1)  # only now, so that a timeout cannot split the steps
            first = 0
            while count := min(rows - first, self._chunk_size - self._rows):
                piece = tuple([None if c is None else c[first : first + count] for c in columns])
                ids = core.add_unwatched(piece, count, env)
                self._note(staging, ids, np.full(count, env), priority is not None, run=True)
                first += count
            core.aliased = aliased
            core.count(rows, 1)

    def _note(self, staging: ReplayBuffer, ids: Any, envs: Array, given: bool, run: bool = False) -> None:
        """Remember rows that are now in staging: one of each env, or a `run` of one env."""
        ended = None
        if self._ended is not None:
            ended, self._ended[envs] = self._ended[envs], False
            self._ended = self._ended if self._ended.any() else None
            if run:
                ended[1:] = False
        if len(envs):
            self._adds.append((ids, envs, given, ended))
            self._rows += len(envs)
        if self._rows >= self._chunk_size:
            self._send(staging)

    def end_episode(self, env_ids: object = None) -> None:
        """Make the next step of these of the writer's envs (by default, all) start a new episode."""
        with self._lock:
            self._opened().end_episode(env_ids)
            if self._ended is None:
                self._ended = np.zeros(len(self._envs), bool)
            self._ended[self._all if env_ids is None else inputs.read_integers("env_ids", env_ids)] = True

    def flush(self) -> None:
        """Send what has been added, and wait until the shards have stored it."""
        with self._lock:
            if self._adds:
                self._wait(self._max_in_flight - 1)
                self._send(self._opened())
            self._wait(0)

    def close(self) -> None:
        """Flush, and refuse further steps. Without this or `flush`, the last steps may never arrive."""
        with self._lock:
            self.flush()
            self._closed, self._staging = True, None

    def _wait(self, most: int) -> None:
        for shard, tickets in self._in_flight.items():
            while len(tickets) > most:
                try:
                    self._await(shard, tickets)
                except Exception as error:
                    if not isinstance(error, TimeoutError):  # a chunk that is only late still counts
                        tickets.popleft()
                    raise
                tickets.popleft()

    def _await(self, shard: int, tickets: deque[tuple[Any, chunks.ShardChunk]]) -> None:
        """Wait for the answer to the oldest chunk, and then until the shard is no longer behind."""
        remote, deadline = self._remotes[shard], time.monotonic() + self._timeout
        while (behind := remote.receive(tickets[0][0], self._timeout)) is not False:
            oldest = tickets[0][1]
            if behind is None:  # it came too early, and so did all that followed it
                for place, (_, chunk) in enumerate(list(tickets)):
                    tickets[place] = remote.send("write", chunk, oldest.number), chunk
                continue
            tickets[0] = remote.send("is_behind"), oldest
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Shard {shard} has waited {self._timeout:g} s for a sampler of the learner's to return. "
                    "Make the sampler quicker, or pass a longer timeout."
                )
            time.sleep(_POLL_SECONDS)

    def _send(self, staging: ReplayBuffer) -> None:
        all_ids, all_envs, all_given, all_ended = zip(*self._adds, strict=True)
        ids = np.concatenate(all_ids, axis=None)
        envs, counts = np.concatenate(all_envs), np.array([len(part) for part in all_envs])
        given, ended = np.repeat(all_given, counts), np.zeros(len(ids), bool)
        for stop, marks in zip(counts.cumsum().tolist(), all_ended, strict=True):
            if marks is not None:
                ended[stop - len(marks) : stop] = marks

        order = envs.argsort(kind="stable")
        ready = {}
        for shard in self._remotes:
            if len(rows := order[self._shards[envs[order]] == shard]):
                ready[shard] = self._chunk(staging, shard, ids[rows], envs[rows], given[rows], ended[rows])
        # If sending fails, the numbers show the shards that steps are missing.
        self._adds, self._rows = [], 0
        for shard in ready:
            self._sent[shard] += 1
        for shard, chunk in ready.items():
            tickets = self._in_flight[shard]
            oldest = tickets[0][1] if tickets else chunk
            tickets.append((self._remotes[shard].send("write", chunk, oldest.number), chunk))

    def _chunk(
        self, staging: ReplayBuffer, shard: int, ids: Array, envs: Array, given: Array, ended: Array
    ) -> chunks.ShardChunk:
        recipe = self._recipe
        in_shard = self._envs - recipe.envs_of(shard).start
        return chunks.ShardChunk(
            self._name,
            self._sent[shard],
            in_shard[self._shards == shard].tolist(),
            ids.argsort().astype(np.int32),
            in_shard[envs].astype(np.int32),
            ended,
            *chunks.pack(
                stored_on_host(core_of(staging), ids, [*recipe.fields, "has_next"]),
                recipe.fields,
                recipe.framings,
            ),
            np.where(given, staging.priorities(ids), np.nan) if recipe.priority else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"ShardWriter(env_ids={self.env_ids}, shards={list(self._remotes)})"
