"""Steps on their way from a writer to a shard. As in a buffer, each frame is there only once."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbuf import terms
from fastbuf.arrays import Array
from fastbuf.fields import Field
from fastbuf.frames import Framing
from fastbuf.nesting import leaves_of, map_leaves


class Tape(NamedTuple):
    """One leaf or term of `obs` and `next_obs`: frames as bytes, and where among them each stack starts."""

    frames: Array
    starts: Array  # a row for obs, and one for next_obs


class ShardChunk(NamedTuple):
    """Steps sorted by env. Envs are counted from the shard's first."""

    writer: int  # differs between any two writers, copies included
    number: int  # counts the writer's chunks to this shard
    envs: list[int]  # all that the writer has on this shard
    order: Array  # the rows, as they were added
    env_ids: Array
    ended: Array  # whether `end_episode` came before a row
    tapes: list[Tape]
    others: dict[str, Any]
    priorities: Array | None  # NaN where none was given


def pack(
    steps: dict[str, Any], fields: dict[str, Any], framings: Sequence[Framing]
) -> tuple[list[Tape], dict[str, Any]]:
    """The tapes and the other fields of single steps."""
    leaves = zip(leaves_of(steps["obs"]), leaves_of(steps["next_obs"]), framings, strict=True)
    others = {name: steps[name] for name in fields if name not in ("obs", "next_obs")}
    if not steps["has_next"].all():
        others["has_next"] = steps["has_next"]
    return [
        _record(*sides)
        for obs, next_obs, framing in leaves
        for sides in zip(_stacks(obs, framing), _stacks(next_obs, framing), strict=True)
    ], others


def unpack(
    chunk: ShardChunk, fields: dict[str, Any], framings: Sequence[Framing], rows: Array
) -> dict[str, Any]:
    """Some of a chunk's steps, as the arguments of `add` or `extend`."""
    steps: dict[str, Any] = map_leaves(lambda column: column[rows], chunk.others)
    for side, name in enumerate(("obs", "next_obs")):
        play = partial(_played, iter(chunk.tapes), iter(framings), side, rows)
        steps[name] = map_leaves(play, fields[name])
    return steps


def _stacks(obs: Array, framing: Framing) -> list[Array]:
    """A leaf's stack, or one for each of its terms, by row and frame."""
    if framing.terms:
        return [np.ascontiguousarray(term) for term in terms.split(framing.terms, obs)]
    if framing.last:
        return [np.stack(np.split(obs, framing.frames, -1), 1)]
    return [obs.reshape(len(obs), framing.frames, obs[:1].size // framing.frames)]


def _played(
    tapes: Iterator[Tape], framings: Iterator[Framing], side: int, rows: Array, field: Field
) -> Array:
    """The next leaf, from its tapes."""
    framing = next(framings)
    stacks = [
        tape.frames.take(tape.starts[side, rows, None] + np.arange(depth), axis=0)
        for depth, tape in zip(
            framing.terms.steps if framing.terms else [framing.frames], tapes, strict=False
        )
    ]
    count = len(data := stacks[0])
    if field.varies:
        return data.reshape(count)
    if framing.last:
        frames = np.ndarray((count, framing.frames, *framing.frame_shape(field.shape)), field.dtype, data)
        return np.concatenate(list(frames.swapaxes(0, 1)), -1)
    if framing.terms:
        data = np.concatenate([s.view(np.uint8).reshape(count, s[:1].nbytes) for s in stacks], axis=1)
    return np.ndarray((count, *field.shape), field.dtype, data)


def _record(obs: Array, next_obs: Array) -> Tape:
    """A step puts on the tape its obs, unless that is already at the end, and the new frames of next_obs."""
    depth = obs.shape[1]
    rows, frame = len(obs), obs[:1].nbytes // depth
    word = math.gcd(frame, 8)  # bytes are compared, not numbers: -0.0 is not 0.0, and NaN equals itself
    if obs.dtype != object:  # values of varying length are bytes already
        obs, next_obs = (np.ndarray((rows, depth, frame // word), f"u{word}", x) for x in (obs, next_obs))
    fresh = np.ones(rows, bool)
    fresh[1:] = (obs[1:] != next_obs[:-1]).any((1, 2))
    unshifted = (obs[:, 1:] != next_obs[:, :-1]).any((1, 2))

    new_frames = np.where(unshifted, depth, 1)
    ends = (fresh * depth + new_frames).cumsum()
    starts = np.stack([ends - new_frames - depth, ends - depth])
    frames = np.empty((ends[-1], obs.shape[2]), obs.dtype)
    frames[ends - 1] = next_obs[:, -1]
    frames[starts[0, fresh, None] + np.arange(depth)] = obs[fresh]
    frames[starts[1, unshifted, None] + np.arange(depth)] = next_obs[unshifted]
    return Tape(frames, starts.astype(np.int32))
