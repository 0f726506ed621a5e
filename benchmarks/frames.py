"""Compressed and channels-last frames, on real Atari frames: `python -m benchmarks.frames`.

The contenders of a row take turns, and each figure is the median of its turns.
"""

import argparse
import statistics
import time

import ale_py
import gymnasium as gym
import lz4.block
import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, TensorDictReplayBuffer

import fastbuf
from fastbuf import Field

GAMES = "Pong Breakout Seaquest MsPacman Qbert SpaceInvaders BeamRider Enduro BattleZone Riverraid"
ENVS = 8


def play(game, count):
    """Gray 84 x 84 frames and RGB screens under random play, and the seconds of one step of the emulator."""
    gym.register_envs(ale_py)
    env, gray, screens, seconds = gym.make(f"ALE/{game}-v5", obs_type="grayscale"), [], [], []
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(count):
        action, start = env.action_space.sample(), time.perf_counter()
        screen, _, terminated, truncated, _ = env.step(action)
        seconds.append(time.perf_counter() - start)
        gray.append(np.asarray(Image.fromarray(screen).resize((84, 84), Image.Resampling.BOX)))
        screens.append(env.unwrapped.ale.getScreenRGB())
        if terminated or truncated:
            env.reset()
    return np.array(gray), np.array(screens), statistics.median(seconds)


def photograph(count=500):
    """Bytes a step for 84 x 84 x 3 crops of the photograph that comes with Matplotlib."""
    photo = np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg")))
    corners = np.random.default_rng(0).integers(400, size=(count, 2))
    buffer = filled(np.array([photo[y : y + 84, x : x + 84] for y, x in corners]), 4, compress=True)
    return buffer.nbytes / len(buffer)


def stacks_of(frames, axis):
    return np.stack([frames[j : len(frames) - 3 + j] for j in range(4)], axis or 1)


def filled(obs, passes, **options):
    """A full buffer, in which each pass over the observations is an episode."""
    rows = len(obs) - 1
    buffer = fastbuf.ReplayBuffer(passes * rows, Field(obs.shape[1:], "uint8"), Field((), "int64"), **options)
    for _ in range(passes):
        buffer.extend(obs[:-1], np.zeros(rows), np.zeros(rows), obs[1:], np.arange(rows) == rows - 1)
    return buffer


def by_hand(obs):
    """LZ4 on whole stacks. Each is stored once, and decoded for obs and for next_obs."""
    packed, rng = [lz4.block.compress(stack) for stack in obs], np.random.default_rng(0)

    def sample(size):
        batch = np.empty((2, size, obs[0].size), np.uint8)
        for i, row in enumerate(rng.integers(len(obs) - 1, size=size).tolist()):
            for k in range(2):
                batch[k, i] = np.frombuffer(lz4.block.decompress(packed[row + k]), np.uint8)
        return torch.from_numpy(batch)

    return sample


def torchrl(obs):
    buffer, obs = TensorDictReplayBuffer(storage=CompressedListStorage(len(obs) - 1)), torch.from_numpy(obs)
    buffer.extend(TensorDict({"obs": obs[:-1], "next_obs": obs[1:]}, [len(obs) - 1]))
    return buffer.sample


def adder(obs, **options):
    buffer = fastbuf.ReplayBuffer(2000, Field(obs.shape[1:], "uint8"), Field(), num_envs=ENVS, **options)
    by_step = obs[: len(obs) // ENVS * ENVS].reshape(ENVS, -1, *obs.shape[1:]).swapaxes(0, 1).copy()
    zeros, t = np.zeros(ENVS, np.float32), 0

    def add():
        nonlocal t
        t = (t + 1) % (len(by_step) - 1)
        buffer.add(by_step[t], zeros, zeros, by_step[t + 1], False)

    return add


def in_turns(calls, turns=7, repeats=4):
    """The microseconds of each call."""
    times = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def measure(game, count, passes):
    gray, screens, step = play(game, count)
    first, last = stacks_of(gray, 0), stacks_of(gray, -1)
    kinds = {
        "plain": (first, {}),
        "compress": (first, {"compress": True}),
        "last": (last, {"frame_axis": -1}),
        "last, compress": (last, {"frame_axis": -1, "compress": True}),
    }
    buffers = {name: filled(obs, passes, frame_stack=4, **options) for name, (obs, options) in kinds.items()}
    rgb = filled(screens, 1, compress=True)
    row = {
        f"bytes a step: {name}": b.nbytes / len(b) for name, b in (buffers | {"RGB, compress": rgb}).items()
    }
    samplers = {name: buffer.sample for name, buffer in buffers.items()}
    samplers |= {"LZ4 by hand": by_hand(first), "TorchRL": torchrl(first[:300])}
    for size in (32, 256):
        row |= in_turns(
            {f"us, sample {size}: {n}": lambda f=f, size=size: f(size) for n, f in samplers.items()}, 5, 3
        )
    adders = {
        f"us, add of 8: {n}": adder(obs, frame_stack=4, **options) for n, (obs, options) in kinds.items()
    }
    return row | in_turns(adders, repeats=40) | {"us, 8 steps of ALE": ENVS * step * 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES.split())
    parser.add_argument("--frames", type=int, default=1500, help="that each game is played for")
    parser.add_argument("--passes", type=int, default=20, help="over those frames that fill a buffer")
    args = parser.parse_args()
    rows = [measure(game, args.frames, args.passes) for game in args.games]
    print("| | mean | least | most |\n|---|--:|--:|--:|")
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"| {name} | {statistics.mean(values):,.0f} | {min(values):,.0f} | {max(values):,.0f} |")
    print(f"| bytes a step: photograph, compress | {photograph():,.0f} | | |")
