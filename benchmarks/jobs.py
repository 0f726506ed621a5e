"""The calls that are timed. Each function turns a full buffer into a `Job`."""

from itertools import cycle, repeat

import numpy as np
import torch

from .check import check_batch
from .data import leaves, single_steps, trajectory
from .timing import Job


def add(buffer, form=lambda step: step, cached=False):
    """Add one step of every env. `form` changes the types in which the step comes.

    With `cached`, every contender gets two steps over and over, which then stay in the processor's cache, as
    a simulator's fresh output does. Otherwise it gets a whole episode's.
    """
    steps = single_steps(buffer.setup)
    if not cached:
        return Job(
            buffer.add, cycle([buffer.pack(form(step)) for step in steps]), lambda: check_sample(buffer)
        )
    there = steps[0]
    resets = there.terminated | there.truncated
    back = steps[1]._replace(next_obs=there.obs.copy(), terminated=resets, truncated=resets & False)
    # The step back is not the trajectory's, so what the buffer holds cannot be compared with that.
    return Job(buffer.add, cycle([buffer.pack(there), buffer.pack(back)]))


def as_python(step):
    """As classic control envs give it: Python numbers for everything but the observations."""
    return step.map(lambda value: value.item() if value.ndim == 0 else value)


def as_float64(step):
    """As MuJoCo envs give it: float64 observations and reward, and Python flags."""
    obs, next_obs = step.obs.astype(np.float64), step.next_obs.astype(np.float64)
    return as_python(step)._replace(obs=obs, next_obs=next_obs, reward=np.float64(step.reward))


def add_tensors(buffer):
    if buffer.takes_tensors:
        return add(buffer, lambda step: step.map(torch.as_tensor))

    def convert_and_add(step):
        buffer.add(buffer.pack(step._make(map(torch.Tensor.numpy, step))))

    steps = [step.map(torch.as_tensor) for step in single_steps(buffer.setup)]
    return Job(convert_and_add, cycle(steps), lambda: check_sample(buffer))


def extend(buffer, copies=1):
    """Add a whole episode in one call. Many `copies` of it do not stay in the processor's cache."""
    steps = trajectory(buffer.setup)
    packed = [buffer.pack_many(steps.map(np.copy)) for _ in range(copies)]
    return Job(buffer.extend, cycle(packed), lambda: check_sample(buffer))


def sample(buffer, size, reuse=False):
    """Sample a batch. With `reuse`, a contender that can refills the previous one."""
    draw = buffer.sample_again if reuse else buffer.sample
    use = touch_nested if isinstance(trajectory(buffer.setup).obs, dict) else touch

    def call(size):
        return use(draw(size))

    return Job(call, repeat(size), lambda: check_batch(buffer.setup, call(size), size))


def sample_prioritized(buffer, size, update=True):
    """Sample by priority, then set the priorities of the batch from a torch tensor."""
    errors = torch.randn(64, size, generator=torch.Generator().manual_seed(0)).abs()

    def call(error):
        batch, weight, ids = buffer.sample_prioritized(size)
        weight.data_ptr()
        if update:
            buffer.update_priorities(ids, error)
        return touch(batch), weight

    def check():
        batch, weight = call(errors[0])
        check_batch(buffer.setup, batch, size)
        assert weight.shape == (size,)
        assert ((weight > 0) & (weight <= 1.001)).all()

    return Job(call, cycle(errors.unbind()), check)


def copy(setup, size, source_bytes=0):
    """The limit for one thread: copy as many bytes as a batch has, in one piece, into memory kept for it.

    It reads the same bytes every time, unless `source_bytes` gives it more to move through.
    """
    step = trajectory(setup).at((0, 0))
    obs_bytes = sum(leaf.nbytes for leaf in leaves(step.obs))
    batch_bytes = size * (2 * obs_bytes + step.action.nbytes + 2 * step.reward.nbytes)
    sources = np.ones((max(1, source_bytes // batch_bytes), batch_bytes), np.uint8)
    target = np.empty(batch_bytes, np.uint8)
    return Job(lambda source: np.copyto(target, source), cycle(sources))


def check_sample(buffer, size=256):
    check_batch(buffer.setup, buffer.sample(size), size)


def touch(batch):
    # Asking for the address proves that a tensor exists. Reading from it would time torch instead.
    for tensor in batch:
        tensor.data_ptr()
    return batch


def touch_nested(batch):
    obs, action, reward, next_obs, discount = batch
    touch((*obs.values(), action, reward, *next_obs.values(), discount))
    return batch
