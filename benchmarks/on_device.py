"""The contenders of test_gpu.py: buffers that keep their rows on a torch device.

Each takes a step as `Steps` of tensors on the device or of NumPy arrays, and returns what the others in
`contenders` return, as tensors on the device.
"""

import torch

import fastbuf

from .contenders import Unavailable
from .data import ALPHA, BETA, GAMMA

NAMES = ("obs", "action", "reward", "next_obs", "discount")


class Fastbuf:
    def __init__(self, setup, device):
        self.buffer = fastbuf.ReplayBuffer(
            setup.capacity,
            setup.obs_space,
            setup.action_space,
            num_envs=setup.num_envs,
            frame_stack=setup.frame_stack,
            gamma=GAMMA,
            priority=fastbuf.Prioritized(ALPHA, BETA) if setup.prioritized else None,
            backend="cupy" if device.type == "cuda" else "numba",
            device=str(device),
            seed=0,
        )
        self.update_priorities = self.buffer.update_priorities

    def add(self, step):
        self.buffer.add(*step)

    def sample(self, size):
        batch = self.buffer.sample(size)
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount

    def sample_prioritized(self, size):
        batch = self.buffer.sample(size)
        return (
            (batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount),
            batch.weight,
            batch.ids,
        )


class Torch:
    """The buffer that people write by hand: a tensor for each field, no checks, and no waiting."""

    def __init__(self, setup, device):
        self.setup, self.device = setup, device
        self.tensors, self.position = None, 0
        if setup.prioritized:
            # Sums of a million float32 drift, but they are what people use, and the quickest.
            self.mass = torch.zeros(setup.capacity, device=device)
            self.largest = torch.ones((), device=device)

    def add(self, step):
        columns = _columns(step, self.device)
        if self.tensors is None:
            self.tensors = [value.new_empty((self.setup.capacity, *value.shape[1:])) for value in columns]
        rows = slice(self.position, self.position + self.setup.num_envs)  # the capacity is a multiple
        for tensor, value in zip(self.tensors, columns, strict=True):
            tensor[rows] = value
        if self.setup.prioritized:
            self.mass[rows] = self.largest
        self.position = rows.stop % self.setup.capacity

    def sample(self, size):
        return self._read(torch.randint(self.setup.capacity, (size,), device=self.device))

    def sample_prioritized(self, size):
        sums = self.mass.cumsum(0)
        rows = torch.searchsorted(sums, torch.rand(size, device=self.device) * sums[-1])
        weight = self.mass[rows] ** -BETA
        return self._read(rows), weight / weight.max(), rows

    def update_priorities(self, rows, error):
        mass = (error.abs() + 1e-6) ** ALPHA
        self.mass[rows] = mass
        self.largest = torch.maximum(self.largest, mass.max())

    def _read(self, rows):
        return [tensor.index_select(0, rows) for tensor in self.tensors]


class TorchRL:
    def __init__(self, setup, device):
        try:
            from tensordict import TensorDict
            from torchrl import data
        except ModuleNotFoundError as error:
            raise Unavailable(f"{error.name} is not installed") from error
        self.device, self.container = device, TensorDict
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(setup.capacity, device=device),
            sampler=_torchrl_priorities(setup, device) if setup.prioritized else data.RandomSampler(),
        )
        self.update_priorities = self.buffer.update_priority

    def add(self, step):
        columns = dict(zip(NAMES, _columns(step, self.device), strict=True))
        self.buffer.extend(self.container(columns, batch_size=[len(step.reward)]))

    def sample(self, size):
        columns = self.buffer.sample(size)
        return [columns[name] for name in NAMES]

    def sample_prioritized(self, size):
        columns, info = self.buffer.sample(size, return_info=True)
        return [columns[name] for name in NAMES], info["priority_weight"].to(self.device), info["index"]


def _torchrl_priorities(setup, device):
    from torchrl import data

    try:
        from torchrl import _torchrl
    except ImportError as error:
        raise Unavailable(f"its C++ extension does not load with torch {torch.__version__}") from error
    # Only its CUDA wheels can keep the tree on the device.
    tree_device = device if hasattr(_torchrl, "CudaSumSegmentTreeFp32") else "cpu"
    return data.PrioritizedSampler(setup.capacity, ALPHA, BETA, device=tree_device)


def _columns(step, device):
    obs, action, reward, next_obs, terminated = (_to(device, value) for value in step[:5])
    return obs, action, reward, next_obs, GAMMA * ~terminated


def _to(device, value):
    if isinstance(value, torch.Tensor):
        return value
    # Safe from ordinary memory, which the driver has copied by the time the call returns.
    return torch.from_numpy(value).to(device, non_blocking=True)


CONTENDERS = {"fastbuf": Fastbuf, "torch": Torch, "TorchRL": TorchRL}
