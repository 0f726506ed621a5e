"""TorchRL."""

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


def _prioritized_sampler(setup):
    try:
        import torchrl._torchrl  # noqa: F401
    except ImportError as error:
        raise Unavailable(f"its C++ extension does not load with torch {torch.__version__}") from error
    return data.PrioritizedSampler(setup.capacity, ALPHA, BETA)
