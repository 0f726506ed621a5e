"""Steps with real stacks of frames, for the options that store those."""

import numpy as np
from support import make_replay

from fastbuf import Field


def frames_of(count, shape=(32, 40), noisy=0.0, seed=0):
    """Flat pictures with a few marks. A share of them is pure noise."""
    rng = np.random.default_rng(seed)
    frames = np.zeros((count, *shape), np.uint8)
    flat = frames.reshape(count, -1)
    flat[:] = np.arange(count)[:, None] % 251
    np.put_along_axis(
        flat, rng.integers(flat.shape[1], size=(count, 9)), rng.integers(256, size=(count, 9)), 1
    )
    noise = rng.random(count) < noisy
    frames[noise] = rng.integers(256, size=frames[noise].shape)
    return frames


def steps_of(frames, depth=4, axis=0, episode=50):
    """The arguments of `extend`. Frames are joined along `axis`, and each episode starts from unseen ones."""
    stacks = np.concatenate([frames[j : len(frames) - depth + 1 + j] for j in range(depth)], axis or 1)
    t = np.flatnonzero(np.arange(len(stacks) - 1) % (episode + depth + 1) < episode)
    ends = t % (episode + depth + 1) == episode - 1
    return {"obs": stacks[t], "action": t, "reward": t % 7, "next_obs": stacks[t + 1], "terminated": ends}


def filled(steps, capacity=None, backend="numba", depth=4, **options):
    buffer = make_replay(
        backend,
        capacity or len(steps["obs"]),
        Field(steps["obs"].shape[1:], "uint8"),
        frame_stack=depth,
        **options,
    )
    buffer.extend(**steps)
    return buffer
