"""TorchRL."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data

from ..data import ALPHA, BETA
from . import Unavailable
from .base import ColumnContender


class Adapter(ColumnContender):
    takes_tensors = True

    def __init__(self, setup):
        super().__init__(setup)
        # NumPy asks for huge pages and torch does not, so this storage is quicker than LazyTensorStorage.
        tensors = {name: torch.from_numpy(array) for name, array in self.empty_arrays().items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        # TensorDictReplayBuffer does the same and more, and is slower.
        self.buffer = data.ReplayBuffer(
            storage=data.TensorStorage(TensorDict(tensors, batch_size=[setup.capacity])),
            sampler=_prioritized_sampler(setup) if setup.prioritized else data.RandomSampler(),
        )
        self.store = self.buffer.add if setup.num_envs == 1 else self.buffer.extend

    def pack(self, step):
        columns = super().pack(step)
        tensors = {name: torch.as_tensor(value, dtype=self.dtypes[name]) for name, value in columns.items()}
        return TensorDict(tensors, batch_size=tensors["reward"].shape)

    def add(self, packed):
        self.store(packed)

    def extend(self, packed):
        self.buffer.extend(packed)

    def sample(self, size):
        return self.batch(self.buffer.sample(size))

    def sample_prioritized(self, size):
        columns, info = self.buffer.sample(size, return_info=True)
        return self.batch(columns), info["priority_weight"], info["index"]

    def update_priorities(self, ids, error):
        self.buffer.update_priority(ids, error)


class SequenceAdapter(Adapter):
    def empty_arrays(self):
        return super().empty_arrays() | {"done": np.zeros(self.setup.capacity, bool)}

    def pack(self, step):
        return super().pack(step).set("done", torch.as_tensor(step.terminated | step.truncated))

    def sequence_sampler(self, size, length, static):
        storage = self.buffer.storage
        # Giving it the ends once is its quickest way, but only right while nothing is added.
        ends = {"ends": storage[:]["done"]} if static else {"end_key": "done"}
        sampler = data.SliceSampler(
            slice_len=length, cache_values=True, truncated_key=None, init_key=None, **ends
        )
        self.buffer.set_sampler(sampler)

        def call():
            # Views of a flat batch are quicker than its own `output_layout="batch_time"`.
            batch = self.batch(self.buffer.sample(size * length))
            return [tensor.view(size, length, *tensor.shape[1:]) for tensor in batch]

        return call


def _prioritized_sampler(setup):
    try:
        import torchrl._torchrl  # noqa: F401
    except ImportError as error:
        raise Unavailable(f"its C++ extension does not load with torch {torch.__version__}") from error
    return data.PrioritizedSampler(setup.capacity, ALPHA, BETA)
