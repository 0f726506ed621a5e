"""The writers that `Inbox.writer` hands out. They take what the buffer's own `add` and `extend` take."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from fastbuf import arrays
from fastbuf._core import aliasing
from fastbuf._storage import blocks, inputs
from fastbuf._storage.layout import ENV_IDS, FIRST_FIELD, FIRST_OBS, PRIORITY, WHERE
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf._storage.schema import Records, Steps
from fastbuf._util import options
from fastbuf.arrays import Array, Shape
from fastbuf.errors import add_note
from fastbuf.parallel.sender import Sender, Ticket


class _Writer(Sender):
    """It acts as a buffer with just its own envs, if it has any."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket)
        self._env_ids = ticket.env_ids

    @property
    def env_ids(self) -> list[int]:
        """The buffer's envs that this writer feeds, in the order of `add`'s rows."""
        return list(self._env_ids)

    @property
    def num_envs(self) -> int | None:
        """The length of the env axis, or None if there is none."""
        return self._shape[0] if self._shape else None

    def _add_some(self, values: Columns) -> None:
        if not self._shape:
            raise ValueError(
                "env_ids needs an env axis. Ask inbox.writer for a list of envs, or leave env_ids out."
            )
        envs = inputs.read_integers("env_ids", values[ENV_IDS])
        arrays.check_shape("env_ids", envs.shape, (envs.size,))
        with self._counted_from_zero(envs):
            converted = inputs.convert(self._layout, values, (envs.size,))
        rows = np.arange(envs.size) if converted[WHERE] is None else np.flatnonzero(converted[WHERE])
        self._send_some(converted[ENV_IDS][rows], converted, rows)

    def _send_block(self, values: Columns, first: int) -> None:
        for call in blocks.as_adds(self._layout, values, first, self.num_envs)[1]:
            self._send(None, call[PRIORITY], call[FIRST_FIELD:])

    @contextmanager
    def _counted_from_zero(self, envs: Array) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if (envs >= len(self._env_ids)).any():
                add_note(error, "A writer counts its envs from 0: its env i is writer.env_ids[i].")
            raise


class RecordWriter(_Writer):
    """Sends records to a `Buffer`. Ids are given out on arrival, so its calls return nothing.

    If the buffer has `num_envs`, its methods count this writer's envs from 0.
    """

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket)
        self._schema = Records(ticket.fields, linked=bool(ticket.env_ids))

    def add(self, *, priority: object = None, **fields: object) -> None:
        """Send what `Buffer.add` takes. Raises what `StepWriter.add` raises."""
        env_ids = where = None
        if self._env_ids:
            env_ids, where = fields.pop("env_ids", None), fields.pop("where", None)
        values = self._schema.values(fields, priority, env_ids, where)
        if env_ids is None:
            self._send(where, priority, values[FIRST_FIELD:])
        else:
            self._add_some(values)

    def extend(self, *, priority: object = None, **fields: object) -> None:
        """Send many records, given along a leading axis, as `Buffer.extend` takes them."""
        env_id = fields.pop("env_id", 0) if self._env_ids else 0
        values = self._schema.values(fields, priority)
        if env_id is None:
            return self._send_block(values, self._schema.first_given)
        lane = options.whole("env_id", env_id, 0, max(len(self._env_ids) - 1, 0))
        rows = inputs.leading_length(self._layout, values, self._schema.first_given)
        self._send_run(lane, inputs.convert(self._layout, values, (rows,)), rows)


class StepWriter(_Writer):
    """Sends the steps of some envs to a `ReplayBuffer`. Its calls return no ids: those come on arrival.

    It acts as a buffer with just those envs, so its methods count them from 0.
    """

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket)
        self._schema = Steps.of(ticket.fields)
        self._watches, self._probe = aliasing.WATCHED_CALLS, aliasing.NO_PROBE
        # A ring starts with has_next set in every slot, so that need not be sent until it has been given.
        self._sends_has_next, self._needs_checks = False, True
        self._aliased: aliasing.Aliased | None = None
        self.end_episode()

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
        """Send a step of each of this writer's envs, as `ReplayBuffer.add` takes them.

        Once this returns, the steps reach the buffer whatever happens to this process. If it refuses or
        times out, they were not sent.

        Raises:
            TimeoutError: The ring stayed full, or the samples-per-insert limit held, for `timeout` seconds.
            InboxClosedError: The learner has ended, or the inbox or this writer was closed.
        """
        if truncated is None:
            truncated = False
        values: Columns
        if self._schema.flat and not extras:
            values = (reward, terminated, truncated, obs, next_obs, action)
        else:
            step = self._schema.values(obs, action, reward, next_obs, terminated, truncated, extras)
            values = step[FIRST_FIELD:-1]
            if step[self._probe[0]] is step[self._probe[1]]:
                self._needs_checks = True
        if self._needs_checks or obs is next_obs or has_next is not None or env_ids is not None:
            self._add_checked((None, env_ids, where, priority, *values, has_next))
        else:
            self._send(where, priority, values)

    def _add_checked(self, call: Columns) -> None:
        env_ids = call[ENV_IDS]
        shape = self._shape if env_ids is None else (math.prod(arrays.shape_of("env_ids", env_ids)),)
        self._watches, self._probe = max(self._watches - 1, 0), aliasing.probe(self._layout, call)
        aliased = self._watch(call, lambda: [call], shape, EACH_ENV)
        if env_ids is None:
            self._send(call[WHERE], call[PRIORITY], call[FIRST_FIELD:])
        else:
            self._add_some(call)
        self._aliased = aliased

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
        """Send consecutive steps of one env, along a leading axis, or with `env_id=None` a block of all."""
        step = (obs, action, reward, next_obs, terminated, truncated)
        values = self._schema.values(*step, extras, priority, has_next=has_next)
        if env_id is None:
            aliased = self._watch(
                values,
                lambda: blocks.as_adds(self._layout, values, FIRST_OBS, self.num_envs)[1],
                self._shape,
                EACH_ENV,
            )
            self._send_block(values, FIRST_OBS)
        else:
            lane = options.whole("env_id", env_id, 0, len(self._env_ids) - 1)
            rows = inputs.leading_length(self._layout, values, FIRST_OBS)
            aliased = self._watch(values, lambda: [values], (rows,), lane)
            self._send_run(lane, inputs.convert(self._layout, values, (rows,)), rows)
        self._aliased = aliased

    def end_episode(self, env_ids: object = None) -> None:
        """Make the next step of these envs (by default, all of this writer's) start a new episode.

        That step carries the mark, so this never waits.
        """
        starts = np.full(len(self._env_ids), env_ids is None)
        if env_ids is not None:
            envs = inputs.read_integers("env_ids", env_ids).reshape(-1)
            with self._counted_from_zero(envs):
                inputs.check_envs(envs, len(starts), distinct=False)
            starts[envs] = True
        with self._lock:
            self._starts = starts if self._starts is None else starts | self._starts
            self._aliased = self._aliased and self._aliased.ended(starts)

    def _watch(
        self, values: Columns, calls: Callable[[], Iterable[Columns]], shape: Shape, env: int
    ) -> aliasing.Aliased | None:
        self._sends_has_next |= values[-1] is not None
        shared = aliasing.shared_leaves(self._layout, values)
        self._needs_checks = bool(self._watches or self._sends_has_next or shared or self._aliased)
        return aliasing.follow(self._layout, self._aliased, shared, calls(), shape, env) if shared else None
