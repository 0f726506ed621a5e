"""Refusals of what people often try. Each test then does what the message says."""

import re

import numpy as np
import pytest
from support import held, listed, make_buffer, make_replay

import fastbuf
from fastbuf import Field


def message_of(kind, call):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


def rollout():
    """Four steps of three envs."""
    obs = np.arange(4)[:, None] + 10 * np.arange(3)
    pairs = np.stack([obs, -obs], axis=-1)
    return pairs, obs, np.ones((4, 3)), pairs + np.array([1, -1]), np.zeros((4, 3), bool)


@pytest.mark.parametrize(("num_envs", "time_first"), [(3, True), (3, False), (None, True), (2, True)])
def test_extend_of_a_block(backend, num_envs, time_first):
    block = [array if time_first else array.swapaxes(0, 1) for array in rollout()]
    buffer = make_replay(backend, 16, Field((2,)), num_envs=num_envs, n_step=4)
    message = message_of(ValueError, lambda: buffer.extend(*block))
    assert len(buffer) == 0
    if wanted := re.search(r"num_envs=(\d+)", message):
        buffer = make_replay(backend, 16, Field((2,)), num_envs=int(wanted[1]), n_step=4)
    assert "env_id=None" in message
    buffer.extend(
        *(array.swapaxes(0, 1) if "swapaxes(0, 1)" in message else array for array in block), env_id=None
    )
    assert listed(held(buffer)["action"]) == [0, 10, 20, 1, 11, 21, 2, 12, 22, 3, 13, 23]
    assert listed(held(buffer)["steps"]) == [4] * 3 + [3] * 3 + [2] * 3 + [1] * 3


def test_extend_of_a_block_of_records(backend):
    buffer, block = make_buffer(backend, 16, {"x": Field((2,))}), rollout()[0]
    assert "reshape(-1, 2)" in message_of(ValueError, lambda: buffer.extend(x=block))
    buffer.extend(x=block.reshape(-1, 2))
    assert listed(held(buffer)["x"][:4, 0]) == [0, 10, 20, 1]


@pytest.mark.parametrize("rows", [(), (2,), (3,)])
def test_a_vector_reward(backend, rows):
    zeros, rewards = np.zeros(rows), np.broadcast_to([1, 2, 4], (*rows, 3))
    options = {"num_envs": rows[0] if rows else None}
    buffer = make_replay(backend, **options)
    message = message_of(ValueError, lambda: buffer.add(zeros, zeros, rewards, zeros + 1, False))
    assert "reward_space=Field((3,))" in message
    buffer = make_replay(backend, reward_space=Field((3,)), **options)
    buffer.add(zeros, zeros, rewards, zeros + 1, False)
    assert listed(buffer.get(0).reward) == [1, 2, 4]


def test_a_step_of_many_envs_without_num_envs(backend):
    step = [array[0] for array in rollout()]
    assert "num_envs=3" in message_of(ValueError, lambda: make_replay(backend, obs=Field((2,))).add(*step))
    assert listed(make_replay(backend, obs=Field((2,)), num_envs=3).add(*step)) == [0, 1, 2]


class Agents:
    """The spaces of a PettingZoo env."""

    possible_agents = ("red", "blue")

    def observation_space(self, agent):
        return Field((2,))

    def action_space(self, agent):
        return Field((), "int64")


def test_from_env_of_many_agents(backend):
    env = Agents()
    message = message_of(TypeError, lambda: fastbuf.ReplayBuffer.from_env(env, 8))
    call = re.search(r"ReplayBuffer\(.*possible_agents\)\)", message)[0]

    def make(*arguments, **options):
        return fastbuf.ReplayBuffer(*arguments, backend=backend, output="numpy", n_step=2, **options)

    buffer = eval(call, {"ReplayBuffer": make, "env": env, "capacity": 8, "agent": "red"})
    buffer.add([[0, 0], [5, 5]], [0, 1], [0, 0], [[1, 1], [6, 6]], [True, False], env_ids=[0, 1])
    buffer.add([[6, 6]], [1], [0], [[7, 7]], [False], env_ids=[env.possible_agents.index("blue")])
    assert listed(held(buffer)["next_obs"][:, 0]) == [1, 7, 7]


def test_get_of_padded_ids(backend):
    buffer = make_replay(backend)
    buffer.extend([5, 6], [0, 0], [0, 0], [6, 7], [False, True])
    windows = buffer.sample_sequences(4, 3, boundary="pad")
    ids = windows.ids
    assert "ids[ids >= 0]" in message_of(IndexError, lambda: buffer.get(ids))
    assert listed(buffer.get(ids[ids >= 0]).obs) == listed(windows.obs[windows.valid])
