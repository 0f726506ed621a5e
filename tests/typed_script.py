"""A user's program. `test_install.py` runs it, and checks it with strict mypy."""

from typing import assert_type

import gymnasium as gym

import fastbuf
from fastbuf.classic import TransitionMemory, Transitions

envs = gym.make_vec("CartPole-v1", 2)
buffer = fastbuf.ReplayBuffer.from_env(envs, 1e3, n_step=3, priority=fastbuf.Prioritized(normalize="buffer"))
assert_type(buffer, fastbuf.ReplayBuffer)
envs = fastbuf.record(envs, buffer)
envs.reset(seed=0)
for _ in range(50):
    envs.step(envs.action_space.sample())

batch = assert_type(buffer.sample(32), fastbuf.Batch)
buffer.update_priorities(batch.ids, batch.reward + batch["discount"])
buffer.n_step = assert_type(len(buffer), int)
assert_type(fastbuf.Mix([(buffer, 1.0)]).sample(4), fastbuf.Batch)
assert_type(fastbuf.load_dataset(buffer.to_dict()), fastbuf.ReplayBuffer)

memory = TransitionMemory(1, 1)
memory.add_transition([0], [0], [1], 0, False)
assert_type(memory.sample(1), Transitions)


def mistakes() -> None:
    """Strict mypy reports any of these comments that hides no error."""
    buffer.sample("32")  # type: ignore[arg-type]
    buffer.sample_sequences(4, 4, boundary="wrap")  # type: ignore[arg-type]
    fastbuf.Prioritised()  # type: ignore[attr-defined]
