"""Copy whole episodes into a new buffer, a chunk at a time."""

import ctypes
from collections.abc import Iterator

import numpy as np

from fastbuf import arrays
from fastbuf._core import seeds
from fastbuf._core.columns import on_host
from fastbuf._core.core import Core
from fastbuf._core.episodes import table_of
from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.layout import FIRST_FIELD, IDS
from fastbuf._storage.protocol import Columns, pages_of
from fastbuf._storage.schema import Steps
from fastbuf._storage.structs import Head
from fastbuf._util import options
from fastbuf.arrays import Array
from fastbuf.fields import held_values

_CHUNK_BYTES = 1 << 22
_CHUNK_ROWS = 1 << 14


def subset(core: Core[Steps], first_ids: object, capacity: object = None) -> Core[Steps]:
    wanted = np.unique(inputs.read_integers("first_ids", first_ids))
    with core.lock:
        spans = table_of(core).spans(core)
        if len(unknown := np.setdiff1d(wanted, spans[0])):
            raise ValueError(
                f"id {unknown[0]} is not the oldest held step of an episode. Pass ids from "
                "buffer.episodes().first_id."
            )
        return _copy(core, spans, np.isin(spans[0], wanted), capacity)


def split(core: Core[Steps], fraction: object, seed: object) -> tuple[Core[Steps], Core[Steps]]:
    fraction, seed = options.real("fraction", fraction, 0.0, 1.0), options.seed(seed)
    with core.lock:
        spans = table_of(core).spans(core)
        count, both = len(spans[0]), 0 < fraction < 1
        if both and count < 2:
            raise ValueError(f"split needs an episode for each side, but {count} is held. Add more first.")
        random = np.random.default_rng(core.store.generator()[0] % 2**64 if seed is None else seed)
        in_part = random.permutation(count) < np.clip(round(fraction * count), both, count - both)
        return _copy(core, spans, ~in_part, None), _copy(core, spans, in_part, None)


def _copy(core: Core[Steps], spans: tuple[Array, ...], chosen: Array, capacity: object) -> Core[Steps]:
    firsts, lasts, envs, lengths, _ = (column[chosen] for column in spans)
    rows, s = max(int(lengths.sum()), 1), core.store.state()
    capacity = (
        rows if capacity is None else options.whole("capacity, which must hold them all,", capacity, rows)
    )
    new = Core(core.schema, capacity, core.num_envs, core.layout.priority, core.place)
    new.n_step, new.gamma, new.seeding.given = core.n_step, core.gamma, core.seeding.given
    (timesteps,) = on_host(core, firsts, "timestep")
    plan = core.plan([*core.schema.fields, "has_next"], target="host" if core.layout.varying else "backend")
    # The steps that an episode has lost need ids too, which are evicted from the start.
    lost = int(timesteps.max(initial=0))
    new.set_state(count=lost, oldest=lost, origin=lost - lost % capacity, flags_go_on=True)
    heads = np.empty(core.layout.envs, Head)
    core.store.read(s.heads.address, heads)
    most = max(min(_CHUNK_BYTES // plan.batch.draw_size, _CHUNK_ROWS), 1)
    for ids, runs in _chunks(core, firsts, lengths, most):
        batch = core.get(plan, ids, n_step=1)
        priorities = core.store.priorities(ids) if s.prioritized else None
        for episode, run in runs:
            env = int(envs[episode])
            if timesteps[episode] and ids[run.start] == firsts[episode]:
                resume(new, env, int(timesteps[episode]), batch, run.start)
            columns = [batch[column][run] for column in range(FIRST_FIELD, len(core.layout.inputs))]
            values = (None, None, None, None if priorities is None else priorities[run], *columns)
            new.store.add(values, run.stop - run.start, env)
            last = ids[run.stop - 1]
            if last == lasts[episode] and not (heads["open"][env] and heads["newest"][env] == last):
                new.store.end_episodes([env])
    new.max_assigned, new.seeding.forked = core.max_assigned, core.seeding.forked
    key = seeds.key_of(s.key % 2**64, len(firsts), int(firsts.sum()) % 2**64)
    new.set_state(key=key, beta=s.beta, max_priority=s.max_priority, flags_go_on=False)
    return new


def _chunks(
    core: Core[Steps], firsts: Array, lengths: Array, most: int
) -> Iterator[tuple[Array, list[tuple[int, slice]]]]:
    """The ids of these episodes, up to `most` at a time, and where each episode's lie among them."""

    def windows(starts: object, length: int) -> Array:
        window = Window(1 << (length - 1).bit_length(), "pad")  # rounded up, so that plans are few
        return np.array(core.get(core.plan([], window, target="host"), starts, n_step=1)[IDS])

    episode = 0
    while episode < len(firsts):
        longest = np.maximum.accumulate(lengths[episode : episode + most])
        if count := int((longest * np.arange(1, len(longest) + 1) <= most).sum()):
            ids = windows(firsts[episode : episode + count], int(longest[count - 1]))
            ends = [0, *lengths[episode : episode + count].cumsum().tolist()]
            yield ids[ids >= 0], [(episode + k, slice(*ends[k : k + 2])) for k in range(count)]
        else:  # one that is longer than a chunk
            ids = firsts[episode : episode + 1]
            for done in range(0, lengths[episode], most):
                ids = windows(ids[-1], most + 1)[: most + 1]
                size = int(min(most, lengths[episode] - done))
                yield ids[:size], [(episode, slice(0, size))]
        episode += count or 1


def resume(new: Core[Steps], env: int, timestep: int, batch: Columns, row: int) -> None:
    """Make an env's first step continue an episode whose beginning is gone, as it does in the source."""
    s, head = new.store.state(), Head(newest=timestep - 1, steps=timestep, started=True, open=True)
    new.store.write(s.heads.address + env * ctypes.sizeof(Head), np.frombuffer(bytes(head), np.uint8))
    for k, (leaf, framing) in enumerate(zip(new.layout.obs, new.layout.framings, strict=True)):
        obs = batch[leaf.column][row : row + 1]
        if not leaf.varies:
            obs = np.ascontiguousarray(framing.unwoven(arrays.as_array("obs", obs)))
            obs = held_values(new.layout.inputs[leaf.column].field, obs).reshape(-1).view(np.uint8)
        if k in new.layout.paged:
            obs = pages_of(new.store).put_heads(k, env, obs)
        new.store.write(s.head_obs.address + env * s.obs_size + leaf.obs_offset, obs)
    new.set_state(episodes=s.episodes + 1)
