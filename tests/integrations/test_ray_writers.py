"""How steps reach their shards, on shards in this process. Ray is not needed."""

import pickle
from collections import deque
from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
from ray_support import LocalBuffer, numbered_buffer, walk
from support import assert_same

import fastbuf
from fastbuf import Field
from fastbuf.integrations.ray import ShardLostError


def test_chunks_go_out_when_full_and_only_so_many_are_in_flight():
    buffer = numbered_buffer(LocalBuffer)
    writer, calls, waiting = buffer.writer(0, chunk_size=2, max_in_flight=3), buffer.process(0).calls, []
    for i in range(11):
        writer.add(i, i, 1, i + 1, False)
        waiting.append(len(calls))
    assert waiting == [0, 1, 1, 2, 2, 3, 3, 3, 3, 3, 3]
    assert len(buffer) == 10
    writer.close()
    batch = buffer.get(buffer.ids(), n_step=20)
    assert batch.action.tolist() == list(range(11))
    assert batch.steps.tolist() == list(range(11, 0, -1))
    with pytest.raises(ValueError, match="closed"):
        writer.add(0, 0, 0, 0, False)
    writer.close()


def test_a_slow_shard_times_out_and_loses_nothing():
    buffer = numbered_buffer(LocalBuffer)
    writer = buffer.writer(0, chunk_size=1, max_in_flight=1)
    writer.add(0, 0, 1, 1, False)
    buffer.process(0).stalled = True
    for _ in range(2):
        with pytest.raises(TimeoutError):
            writer.add(1, 99, 1, 2, False)
    buffer.process(0).stalled = False
    walk(writer, [1])
    batch = buffer.get(buffer.ids(), n_step=3)
    assert (batch.action.tolist(), batch.steps.tolist()) == ([0, 1], [2, 1])


def test_writers_raise_once_the_shards_are_gone():
    with numbered_buffer(LocalBuffer) as buffer:
        writer = buffer.writer(0)
    with pytest.raises(ShardLostError):
        walk(writer, [0])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"obs": [1, 2, 3]}, "obs has shape"),
        ({"action": [0.5, 1]}, "cannot hold 0.5"),
        ({"priority": [1, np.inf]}, "priority must be finite"),
        ({"env_ids": [0, 2]}, "envs 0 to 1"),
        ({"other": 1}, "other is not a field"),
    ],
)
def test_a_bad_step_raises_in_the_writer_and_changes_nothing(bad, words):
    buffer = numbered_buffer(LocalBuffer, num_envs=4, n_step=2)
    step = {"obs": [0, 0], "action": [0, 0], "reward": [1, 1], "next_obs": [0, 0], "terminated": False}
    with buffer.writer([1, 2]) as writer:
        writer.add(**step)
        writer.end_episode([1])
        with pytest.raises(ValueError, match=words):
            writer.add(**step | bad)
        with pytest.raises(ValueError, match="envs 0 to 1"):
            writer.end_episode([0, 2])
        writer.add(**step)
    assert buffer.get(buffer.ids()).steps.tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize("env_ids", [[], [0, 0], [2], -1, [[0, 1]]])
def test_bad_envs_are_refused(env_ids):
    with pytest.raises(ValueError, match="env_ids"):
        numbered_buffer(LocalBuffer).writer(env_ids)


def test_a_copy_starts_empty_and_with_a_new_episode():
    buffer = numbered_buffer(LocalBuffer, n_step=9)
    writer = buffer.writer(0)
    writer.add(0, 0, 1, 1, False)
    copy = pickle.loads(pickle.dumps(writer))
    walk(writer, [1])
    walk(copy, [2])
    walk(copy, [3])
    assert buffer.get(buffer.ids()).steps.tolist() == [2, 1, 2, 1]


def test_a_skipped_row_of_a_single_env():
    buffer = numbered_buffer(LocalBuffer, n_step=9)
    writer = buffer.writer(0)
    writer.add(0, 0, 1, 1, False)
    writer.add(7, 7, 7, 7, True, where=False)
    walk(writer, [1], where=True)
    assert buffer.get(buffer.ids()).steps.tolist() == [2, 1]


def test_each_frame_is_sent_once():
    frames = np.random.default_rng(0).integers(256, size=(68, 84, 84), dtype=np.uint8)
    stack, action = Field((4, 84, 84), "uint8"), Field((), "int64")
    buffer = LocalBuffer(100, stack, action, num_envs=1, shards=1, frame_stack=4, output="numpy")
    with buffer.writer(0) as writer:
        for t in range(64):
            writer.add(frames[t : t + 4], t, 0, frames[t + 1 : t + 5], False)
    assert len(pickle.dumps(buffer.process(0).log[-1])) < 1.01 * frames.nbytes
    assert_same(buffer.get(buffer.ids()).next_obs, np.stack([frames[t + 1 : t + 5] for t in range(64)]))


def test_the_writer_warns_of_likely_mistakes():
    writer = numbered_buffer(LocalBuffer, n_step=3).writer(0, chunk_size=4)
    with pytest.warns(fastbuf.BufferWarning, match="break continuity") as caught:
        walk(writer, range(0, 100, 2))
    assert len(caught) == 1


def test_record_takes_a_writer():
    envs = gym.make_vec("CartPole-v1", 3)
    spaces, options = (
        (envs.single_observation_space, envs.single_action_space),
        {"n_step": 3, "output": "numpy"},
    )
    buffer = LocalBuffer(900, *spaces, num_envs=3, shards=2, **options)
    big = fastbuf.ReplayBuffer(900, *spaces, num_envs=3, **options)
    with buffer.writer(chunk_size=20) as writer:
        envs = fastbuf.record(fastbuf.record(envs, big), writer)
        envs.reset(seed=0)
        for action in np.random.default_rng(0).integers(2, size=(80, 3)):
            envs.step(action)
    ours, theirs = (each.ids()[each.get(each.ids()).obs[:, 0].argsort()] for each in (buffer, big))
    assert_same(buffer.get(ours), dict(big.get(theirs).items()) | {"ids": ours})
    assert big.stats()["episodes"] > 6


def assert_one_episode(buffer, steps):
    batch = buffer.get(buffer.ids(), n_step=steps)
    assert (batch.action.tolist(), batch.steps.tolist()) == ([*range(steps)], [*range(steps, 0, -1)])


@pytest.mark.parametrize("order", [*permutations(range(4)), (1, 0, 1, 3, 2, 0), (0, 1, 2, 3, 1)], ids=str)
def test_chunks_may_arrive_in_any_order_and_twice(order):
    buffer = numbered_buffer(LocalBuffer, 200)
    writer, process = buffer.writer(0, chunk_size=10), buffer.process(0)
    for i in range(40):
        writer.add(i, i, 1, i + 1, False)
    process.calls = deque([process.calls[place] for place in order])
    writer.flush()
    assert_one_episode(buffer, 40)


def test_after_one_late_chunk_the_others_are_sent_once_again():
    buffer = numbered_buffer(LocalBuffer, 200)
    writer, process = buffer.writer(0, chunk_size=1), buffer.process(0)
    before = len(process.log)
    for i in range(100):
        writer.add(i, i, 1, i + 1, False)
        if i == 1:
            process.calls.reverse()
    writer.flush()
    assert len(process.log) - before <= 104
    assert_one_episode(buffer, 100)


def test_a_chunk_that_is_repeated_after_another_writers_is_not_added_again():
    buffer = numbered_buffer(LocalBuffer)
    walk(buffer.writer(0), [0])
    repeated = buffer.process(0).log[-1]
    walk(buffer.writer(0), [1])
    buffer.process(0).calls.append(repeated)
    assert buffer.column("action").tolist() == [0, 1]


@pytest.mark.parametrize("bad", [0, 2, 4])
def test_a_priority_that_a_newer_alpha_cannot_take_costs_only_its_step(bad):
    buffer = numbered_buffer(LocalBuffer)
    writer = buffer.writer(0)
    buffer.alpha = 10
    for i in range(5):
        writer.add(0, i, 1, 0, False, priority=-1e35 if i == bad else 1)
    with pytest.raises(ValueError, match=r"Left out 1 .* priority 1e\+35"):
        writer.flush()
    writer.add(0, 5, 1, 0, False)
    writer.flush()
    batch = buffer.get(buffer.ids(), n_step=9)
    assert batch.action.tolist() == [i for i in range(6) if i != bad]
    assert batch.steps.tolist() == [*range(bad, 0, -1), *range(5 - bad, 0, -1)]
