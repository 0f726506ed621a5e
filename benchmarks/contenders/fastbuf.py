"""fastbuf, through its public API with every check on."""

import fastbuf

from ..data import ALPHA, BETA, GAMMA, goal_reward, single_steps
from .base import Contender


class Adapter(Contender):
    takes_tensors = True

    def __init__(self, setup, **options):
        super().__init__(setup)
        self.previous = None
        self.buffer = fastbuf.ReplayBuffer(
            setup.capacity,
            setup.obs_space,
            setup.action_space,
            num_envs=setup.num_envs if setup.num_envs > 1 else None,
            frame_stack=setup.frame_stack,
            n_step=setup.n_step,
            gamma=GAMMA,
            priority=fastbuf.Prioritized(ALPHA, BETA) if setup.prioritized else None,
            seed=0,
            **options,
        )

    def fill(self):
        if self.setup.num_envs == 1:
            super().fill()
            return
        # `extend` would lay each env's steps side by side, which is kinder to the cache than real use.
        steps = single_steps(self.setup)
        for time in range(-self.setup.length, 0):
            self.add(steps[time % len(steps)])

    def pack(self, step):
        return tuple(step)

    def pack_many(self, steps):
        return tuple(steps.merge_axes())

    def add(self, packed):
        self.buffer.add(*packed)

    def extend(self, packed):
        self.buffer.extend(*packed)

    def record(self, env):
        return fastbuf.record(env, self.buffer)

    def sample(self, size):
        return five_fields(self.buffer.sample(size))

    def sample_again(self, size):
        self.previous = self.buffer.sample(size, out=self.previous)
        return five_fields(self.previous)

    def sample_prioritized(self, size):
        batch = self.buffer.sample(size)
        return five_fields(batch), batch.weight, batch.ids

    def update_priorities(self, ids, error):
        self.buffer.update_priorities(ids, error)


class SequenceAdapter(Adapter):
    def sequence_sampler(self, size, length, static):
        return lambda: five_fields(self.buffer.sample_sequences(size, length))


class HindsightAdapter(Adapter):
    def __init__(self, setup):
        super().__init__(setup)
        self.hindsight = fastbuf.Hindsight(
            self.buffer, goal_reward, terminated_fn="stored", strategy="future", ratio=0.8
        )

    def sample_hindsight(self, size):
        return five_fields(self.hindsight.sample(size))


def five_fields(batch):
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount
