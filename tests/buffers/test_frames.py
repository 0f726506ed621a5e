"""Observations and frames are stored once, and come back as they went in."""

import numpy as np
import pytest
from support import add_step, assert_same, held, listed, make_replay

from fastbuf import Field


def stacks(frames, depth):
    """Return every run of `depth` consecutive frames."""
    return np.stack([frames[start : start + depth] for start in range(len(frames) - depth + 1)])


def add_episode(buffer, observations):
    steps = len(observations) - 1
    terminated = np.arange(steps) == steps - 1
    buffer.extend(observations[:-1], np.zeros(steps), np.zeros(steps), observations[1:], terminated)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def test_frames_do_not_leak_between_episodes_or_change_later(backend):
    buffer = make_replay(backend, 3, Field((4,), "uint8"), frame_stack=4)
    add_step(buffer, [0, 0, 0, 1], [0, 0, 1, 2], terminated=True)
    add_step(buffer, [0, 0, 0, 5], [0, 0, 5, 6], terminated=True)
    reads = [buffer.get(1)]
    add_step(buffer, [0, 0, 0, 8], [0, 0, 8, 9])
    reads.append(buffer.get(1))
    add_step(buffer, [0, 0, 8, 9], [0, 8, 9, 10])
    reads.append(buffer.get(1))
    assert [(listed(step.obs), listed(step.next_obs)) for step in reads] == [([0, 0, 0, 5], [0, 0, 5, 6])] * 3


def test_stacking_invents_no_rows_and_no_terminals(backend):
    buffer = make_replay(backend, 16, Field((4,), "uint8"), frame_stack=4)
    add_episode(buffer, stacks(np.arange(12), 4))
    assert listed(held(buffer)["terminated"]) == [False] * 7 + [True]


@pytest.mark.parametrize("padding", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("shape", [(4, 3, 5), (12, 5)], ids=["stacked", "concatenated"])
def test_stacks_come_back_under_any_padding(backend, shape, padding):
    buffer = make_replay(backend, 13, Field(shape, "uint8"), frame_stack=4)
    episodes = []
    for length in [6, 1, 2, 9]:
        frames = np.pad(pixels(length + 1, 3, 5, seed=length), [(3, 0), (0, 0), (0, 0)], padding)
        episodes.append(stacks(frames, 4).reshape(-1, *shape))
        add_episode(buffer, episodes[-1])
    batch = held(buffer)
    assert_same(batch["obs"], np.concatenate([episode[:-1] for episode in episodes])[-13:])
    assert_same(batch["next_obs"], np.concatenate([episode[1:] for episode in episodes])[-13:])
    assert buffer.stats()["unshifted"] == 0


def test_each_leaf_has_its_own_depth(backend):
    spec = {"pixels": Field((4, 2), "uint8"), "depth": Field((2, 3), "uint8"), "state": Field((4,), "uint8")}
    buffer = make_replay(backend, obs=spec, frame_stack={"pixels": 4, "depth": 2})
    seen = {"pixels": stacks(pixels(9, 2), 4), "depth": stacks(pixels(7, 3), 2), "state": pixels(6, 4)}
    obs, next_obs = ({name: seen[name][part] for name in seen} for part in [slice(-1), slice(1, None)])
    buffer.extend(obs, np.zeros(5), np.zeros(5), next_obs, False)
    assert_same(held(buffer)["obs"], obs)
    assert_same(held(buffer)["next_obs"], next_obs)
    assert (buffer.stats()["unshifted"], buffer.stats()["pooled"]) == (0, 0)


def test_a_stack_that_does_not_shift_is_exact_and_still_continues(backend):
    buffer = make_replay(backend, obs=Field((3,), "uint8"), frame_stack=3, n_step=3)
    observations = np.array([[1, 2, 3], [2, 3, 4], [7, 8, 9], [8, 9, 10]], np.uint8)
    add_episode(buffer, observations)
    assert_same(held(buffer)["obs"], observations[:-1])
    assert_same(held(buffer, n_step=1)["next_obs"], observations[1:])
    assert listed(held(buffer)["steps"]) == [3, 2, 1]
    assert buffer.stats()["unshifted"] == 1


@pytest.mark.parametrize("frame_stack", [None, 4])
def test_a_step_costs_one_frame_and_a_reset_one_observation(backend, frame_stack):
    depth, frame_bytes, capacity = frame_stack or 1, 4096, 2000
    buffer = make_replay(backend, capacity, Field((depth, frame_bytes), "uint8"), frame_stack=frame_stack)
    for seed in range(4):
        add_episode(buffer, stacks(pixels(500 + depth, frame_bytes, seed=seed), depth))
    assert buffer.stats()["pooled"] == 3
    assert 1.0 <= buffer.nbytes / (capacity * frame_bytes) < 1.25


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
def test_the_worst_data_stays_exact_and_its_memory_is_reused(backend):
    """Every step resets and no stack shifts, in observations large enough to need many allocations."""
    buffer = make_replay(backend, 40, Field((2, 20_000), "uint8"), frame_stack=2)
    data, sizes = pixels(2, 30, 2, 20_000), []
    for turn in range(12):
        obs, next_obs = data + np.uint8(turn)
        buffer.extend(obs, np.zeros(30), np.zeros(30), next_obs, False)
        batch = held(buffer)
        assert_same((batch["obs"][-30:], batch["next_obs"][-30:]), (obs, next_obs))
        if turn:
            older = batch["obs"][:10], batch["next_obs"][:10]
            assert_same(older, (obs[20:] - np.uint8(1), next_obs[20:] - np.uint8(1)))
        sizes.append(buffer.nbytes)
    assert buffer.stats()["pooled"] <= 2 * 40
    assert sizes[-1] <= 1.25 * sizes[3]


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
@pytest.mark.parametrize(
    ("frames", "size"), [(300, 1), (2, 9001), (3, 20_000)], ids=["deep", "large", "aligned"]
)
def test_very_deep_and_very_large_stacks_come_back_whole(backend, frames, size):
    """A GPU finds deep stacks in several passes, and shares large frames among blocks."""
    rng = np.random.default_rng(0)
    buffer = make_replay(backend, frames + 5, Field((frames, size), "int32"), frame_stack=frames)
    obs, steps = rng.integers(99, size=(frames, size), dtype=np.int32), []
    for t in range(frames + 9):
        next_obs = np.concatenate([obs[1:], rng.integers(99, size=(1, size), dtype=np.int32)])
        buffer.add(obs, 0, 0, next_obs, t == frames + 6)
        steps.append((obs, next_obs))
        obs = -next_obs if t == frames + 6 else next_obs
    for ids in ([4], [5, frames // 2 + 4, frames + 6, frames + 7, frames + 8]):
        batch = buffer.get(ids)
        assert_same(
            (batch.obs, batch.next_obs), tuple(np.stack([steps[i][k] for i in ids]) for k in range(2))
        )
