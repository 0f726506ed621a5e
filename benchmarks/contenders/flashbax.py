"""Flashbax on JAX's CPU backend: jitted, with the state donated, and blocked until ready."""

from functools import partial

import flashbax
import jax
import numpy as np
import torch

from ..data import ALPHA, BETA
from .base import ColumnContender

jax.config.update("jax_platforms", "cpu")
# Every call is waited for, so handing it to another thread would only cost time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class Adapter(ColumnContender):
    def __init__(self, setup):
        super().__init__(setup)
        # Its flat buffer pairs each step with the following one instead of storing `next_obs`.
        self.stored = {name: space for name, space in self.spaces.items() if not name.startswith("next_")}
        self.key = jax.random.key(0)
        example = {name: np.zeros(space.shape, space.dtype) for name, space in self.stored.items()}
        buffer = self._functions()
        self.state = jax.jit(buffer.init)(example)
        self._add = jax.jit(buffer.add, donate_argnums=0)
        self._extend = jax.jit(self._functions(sequences=True).add, donate_argnums=0)
        self._sample = jax.jit(self._draw, static_argnums=2)
        if setup.prioritized:
            self._update = jax.jit(buffer.set_priorities, donate_argnums=0)

    def _functions(self, size=1, sequences=False):
        make = flashbax.make_flat_buffer
        if self.setup.prioritized:
            make = partial(flashbax.make_prioritised_flat_buffer, priority_exponent=ALPHA)
        envs = self.setup.num_envs if sequences or self.setup.num_envs > 1 else None
        return make(
            self.setup.capacity, self.setup.num_envs, size, add_sequences=sequences, add_batch_size=envs
        )

    def _draw(self, state, key, size):
        key, draw_key = jax.random.split(key)
        drawn = self._functions(size).sample(state, draw_key)
        first, second = drawn.experience.first, drawn.experience.second
        columns = first | {f"next_{name}": second[name] for name in second if name.startswith("obs")}
        if not self.setup.prioritized:
            return key, columns, None
        weight = drawn.probabilities**-BETA
        return key, columns | {"weight": weight / weight.max()}, drawn.indices

    def pack(self, step):
        columns = super().pack(step)
        return {name: np.asarray(columns[name], space.dtype) for name, space in self.stored.items()}

    def pack_many(self, steps):
        return self.pack(steps.map(lambda array: array.swapaxes(0, 1)))

    def add(self, packed):
        self._keep(self._add(self.state, packed))

    def extend(self, packed):
        self._keep(self._extend(self.state, packed))

    def sample(self, size):
        return self.batch(self._tensors(size)[0])

    def sample_prioritized(self, size):
        columns, ids = self._tensors(size)
        return self.batch(columns), columns["weight"], ids

    def update_priorities(self, ids, error):
        self._keep(self._update(self.state, ids, error.numpy()))

    def _keep(self, state):
        state.current_index.block_until_ready()  # the results of a call become ready together
        self.state = state

    def _tensors(self, size):
        self.key, arrays, ids = self._sample(self.state, self.key, size)
        # `asarray` waits for the array and does not copy it. It is quicker than DLPack.
        return {name: torch.from_numpy(np.asarray(array)) for name, array in arrays.items()}, ids


class SequenceAdapter(Adapter):
    """Its trajectory buffer, whose windows may cross the end of an episode, which spares it some work."""

    def __init__(self, setup):
        super().__init__(setup)
        self._add = self._extend  # one step is a sequence of length 1

    def _functions(self, size=1, sequences=True, length=1):
        return flashbax.make_trajectory_buffer(
            add_batch_size=self.setup.num_envs,
            sample_batch_size=size,
            sample_sequence_length=length,
            period=1,
            min_length_time_axis=length,
            max_length_time_axis=self.setup.length,
        )

    def pack(self, step):
        return self.pack_many(step.map(lambda value: value[None, None]))

    def pack_many(self, steps):
        return super().pack(steps.map(lambda array: array.swapaxes(0, 1)))

    def sequence_sampler(self, size, length, static):
        # One step more supplies `next_obs`, as a view, so each observation is copied only once.
        sample = self._functions(size, length=length + 1).sample

        @jax.jit
        def draw(state, key):
            key, draw_key = jax.random.split(key)
            return key, sample(state, draw_key).experience

        def call():
            self.key, arrays = draw(self.state, self.key)
            arrays = {name: np.asarray(array) for name, array in arrays.items()}
            columns = {name: torch.from_numpy(array[:, :-1]) for name, array in arrays.items()}
            return self.batch(columns | {"next_obs": torch.from_numpy(arrays["obs"][:, 1:])})

        return call
