"""The contenders of test_gpu.py: buffers that keep their rows on a torch device.

Each takes a step as `Steps` of tensors on the device or of NumPy arrays, and returns what the others in
`contenders` return, as tensors on the device. After `prepare_capture()`, a CUDA graph can replay its calls.
`nbytes` is the memory that it holds.
"""

from typing import NamedTuple

import torch

import fastbuf

from .contenders import Unavailable
from .data import ALPHA, BETA, GAMMA, leaves

NAMES = ("obs", "action", "reward", "next_obs", "discount")


class Fastbuf:
    def __init__(self, setup, device):
        self.buffer = fastbuf.ReplayBuffer(
            setup.capacity,
            setup.obs_space,
            setup.action_space,
            num_envs=setup.num_envs,
            frame_stack=setup.frame_stack,
            store_as=setup.store_as,
            n_step=setup.n_step,
            gamma=GAMMA,
            priority=fastbuf.Prioritized(ALPHA, BETA) if setup.prioritized else None,
            backend="cupy" if device.type == "cuda" else "numba",
            device=str(device),
            seed=0,
        )
        self.update_priorities = self.buffer.update_priorities
        self.resets = 2 * setup.capacity // setup.episode_length  # twice as many as are held

    @property
    def nbytes(self):
        return self.buffer.nbytes

    def prepare_capture(self, adds=True):
        self.buffer.prepare_capture(pool=self.resets if adds else None)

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
    """The ring that people write by hand, as FastTD3 does: a tensor for each field, no checks, no waiting.

    Time is the outer axis, so that an add is one contiguous copy a field. It draws as if it were full.
    """

    def __init__(self, setup, device):
        self.setup, self.device = setup, device
        self.tensors, self.position, self.next_rows = None, 0, None
        self.keys = sorted(setup.obs_space) if isinstance(setup.obs_space, dict) else None
        self.zero, self.gamma = (torch.full((), value, device=device) for value in (0.0, GAMMA))
        self.ahead = torch.arange(setup.n_step, device=device)[:, None] * setup.num_envs
        if setup.prioritized:
            # Sums of a million float32 drift, but they are what people use, and the quickest.
            self.mass = torch.zeros(setup.capacity, device=device)
            self.largest = torch.ones((), device=device)

    @property
    def nbytes(self):
        return sum(tensor.nbytes for tensor in self.tensors) + (
            self.mass.nbytes if self.setup.prioritized else 0
        )

    def prepare_capture(self, adds=True):
        """Move the position to the device, as a graph would freeze a Python number."""
        self.next_rows = torch.arange(self.setup.num_envs, device=self.device) + self.position
        self.position = self.next_rows[0]

    def add(self, step):
        obs, action, reward, next_obs, terminated = (_to(self.device, value) for value in step[:5])
        columns = [obs, action, reward, next_obs, torch.where(terminated, self.zero, self.gamma)]
        if self.keys:
            columns = [leaf for value in columns for leaf in leaves(value)]
        if self.setup.n_step > 1:  # the factor of the next reward, which is 0 after a time limit too
            columns.append(torch.where(_to(self.device, step.truncated), self.zero, columns[-1]))
        if self.tensors is None:
            self.tensors = [value.new_empty((self.setup.capacity, *value.shape[1:])) for value in columns]
        pairs = list(zip(self.tensors, columns, strict=True))
        if self.setup.prioritized:
            pairs.append((self.mass, self.largest.expand(self.setup.num_envs)))
        if self.next_rows is None:
            rows = slice(self.position, self.position + self.setup.num_envs)  # the capacity is a multiple
            for tensor, value in pairs:
                tensor[rows] = value
            self.position = rows.stop % self.setup.capacity
        else:
            for tensor, value in pairs:
                tensor.index_copy_(0, self.next_rows, value)
            self.next_rows.add_(self.setup.num_envs).remainder_(self.setup.capacity)

    def sample(self, size):
        # Counted from the oldest row, and short of the newest steps, a return never wraps round the ring.
        starts = self.setup.capacity - (self.setup.n_step - 1) * self.setup.num_envs
        rows = torch.randint(starts, (size,), device=self.device)
        return self.read(rows if self.setup.n_step == 1 else rows + self.position)

    def sample_prioritized(self, size):
        sums = self.mass.cumsum(0)
        rows = torch.searchsorted(sums, torch.rand(size, device=self.device) * sums[-1])
        weight = self.mass[rows] ** -BETA
        return self.read(rows), weight / weight.max(), rows

    def update_priorities(self, rows, error):
        mass = (error.abs() + 1e-6) ** ALPHA
        self.mass[rows] = mass
        self.largest.clamp_(min=mass.max())

    def read(self, rows):
        if self.setup.n_step == 1:
            columns = [tensor.index_select(0, rows) for tensor in self.tensors]
            return self._nested(columns) if self.keys else columns
        obs, action, reward, next_obs, discount, onward = self.tensors
        window = (rows + self.ahead) % self.setup.capacity  # (n_step, size)
        rewards, factors = reward[window], onward[window[:-1]].cumprod(0)
        further = factors.count_nonzero(0)
        first, last = window[0], window.gather(0, further[None])[0]
        return [
            obs.index_select(0, first),
            action.index_select(0, first),
            rewards[0] + (factors * rewards[1:]).sum(0),
            next_obs.index_select(0, last),
            self.gamma**further * discount[last],
        ]

    def _nested(self, columns):
        count = len(self.keys)
        obs, next_obs = (
            dict(zip(self.keys, part, strict=True)) for part in (columns[:count], columns[count + 2 : -1])
        )
        return [obs, *columns[count : count + 2], next_obs, columns[-1]]


class TorchRL:
    """The buffer that LeanRL uses, which it calls outside its graphs."""

    def __init__(self, setup, device):
        try:
            from tensordict import TensorDict
            from torchrl import data
        except ModuleNotFoundError as error:
            raise Unavailable(f"{error.name} is not installed") from error
        if setup.n_step > 1:
            raise Unavailable("it sums returns when it adds, not when it samples")
        self.device, self.container = device, TensorDict
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(setup.capacity, device=device),
            sampler=_torchrl_priorities(setup, device) if setup.prioritized else data.RandomSampler(),
        )
        self.update_priorities = self.buffer.update_priority

    @property
    def nbytes(self):
        return self.buffer[:].bytes()

    def add(self, step):
        *values, terminated = (_to(self.device, value) for value in step[:5])
        columns = dict(zip(NAMES, (*values, GAMMA * ~terminated), strict=True))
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


def _to(device, value):
    if isinstance(value, torch.Tensor | dict):
        return value
    # Safe from ordinary memory, which the driver has copied by the time the call returns.
    return torch.from_numpy(value).to(device, non_blocking=True)


def captured(function):
    """Call `function` once to warm up, and capture it. Return the graph, and the result that replays fill."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


class Contender(NamedTuple):
    make: type
    captured: bool = False
    compiled: bool = False


CONTENDERS = {
    "fastbuf": Contender(Fastbuf),
    "fastbuf captured": Contender(Fastbuf, captured=True),
    "torch": Contender(Torch),
    "torch captured": Contender(Torch, captured=True),
    "torch compiled": Contender(Torch, captured=True, compiled=True),
    "TorchRL": Contender(TorchRL),
}
