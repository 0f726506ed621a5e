"""Each likely mistake in the caller's loop is reported once, and healthy data is not reported at all."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from support import add_step, make_replay

from fastbuf import BufferWarning, Field


@contextmanager
def recorded():
    """Collect every BufferWarning's text. Python's own filter would hide repeats."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BufferWarning)
        yield messages
    for warning in caught:
        if warning.category is BufferWarning:
            assert warning.filename == __file__, "a warning must point at the caller's line"
            messages.append(str(warning.message))


def extend(buffer, obs, next_obs, terminated=False):
    buffer.extend(obs, np.zeros(len(obs)), np.zeros(len(obs)), next_obs, terminated)


def stacks(count):
    """Return stacks of four frames of shape (4,), each of which is filled with its own number."""
    return (np.arange(count)[:, None, None] + np.arange(4)[:, None] + np.zeros(4)).astype(np.float32)


def test_it_is_a_user_warning():
    assert issubclass(BufferWarning, UserWarning)


def test_stacks_with_channels_last(backend):
    buffer = make_replay(backend, obs=Field((4, 4)), frame_stack=4)
    observations = stacks(600).swapaxes(1, 2)
    with recorded() as early:
        extend(buffer, observations[:31], observations[1:32])
    with recorded() as messages:
        buffer.add(observations[31], 0, 0, observations[32], False)
    with recorded() as later:
        add_step(buffer, observations[32], observations[33])
        extend(buffer, observations[33:-1], observations[34:])
    assert (len(early), len(messages), len(later)) == (0, 1, 0)
    assert "frame_stack" in messages[0]


@pytest.mark.parametrize(("n_step", "count"), [(1, 0), (3, 1)])
def test_steps_that_do_not_continue_matter_only_with_n_step(backend, n_step, count):
    buffer = make_replay(backend, n_step=n_step)
    with recorded() as messages:
        for length in [40, 40, 600]:
            extend(buffer, np.zeros(length), np.ones(length))
    assert ["n_step" in message for message in messages] == [True] * count


def test_a_fault_that_starts_late_is_still_reported(backend):
    buffer = make_replay(backend, n_step=3)
    with recorded() as messages:
        extend(buffer, np.arange(200), np.arange(1, 201))
        for _ in range(8):
            extend(buffer, np.zeros(100), np.ones(100))
    assert len(messages) == 1


def test_the_same_array_is_fine_on_a_step_that_ends_or_is_skipped(backend):
    buffer = make_replay(backend, obs=Field((2,)))
    memory = np.zeros(2, np.float32)
    with recorded() as messages:
        add_step(buffer, memory, memory, terminated=True)
        add_step(buffer, memory, memory, truncated=True)
        add_step(buffer, memory, memory, where=False)
    assert messages == []


@pytest.mark.parametrize("state", [3, np.int64(3)])
def test_standing_still_is_fine(backend, state):
    # A grid world hands back the same immutable number when the agent walks into a wall.
    scalars, arrays = make_replay(backend, obs=Field((), "int64")), make_replay(backend, obs=Field((2,)))
    with recorded() as messages:
        add_step(scalars, state, state)
        add_step(arrays, np.zeros(2, np.float32), np.zeros(2, np.float32))
    assert messages == []


def test_short_episodes_and_occasional_surprises_are_fine(backend):
    buffer = make_replay(backend, obs=Field((4, 4)), frame_stack=4, n_step=3)
    observations = stacks(1000)
    with recorded() as messages:
        extend(buffer, observations[0:400:2], observations[1:400:2], terminated=True)
        for start in range(400, 560, 4):  # one step in three follows a reset without a flag
            extend(buffer, observations[start : start + 3], observations[start + 1 : start + 4])
        jumpy = observations[560:][np.arange(440) % 5 != 0]  # one stack in four does not shift
        extend(buffer, jumpy[:-1], jumpy[1:])
    assert messages == []
    assert min(buffer.stats()["breaks"], buffer.stats()["unshifted"]) > 32


def feed(buffer, call, terminated, truncated):
    """Add flags of shape (steps, 2) for two envs, step by step or in chunks."""
    obs = np.arange(len(terminated) + 1, dtype=np.float32)[:, None].repeat(2, 1)
    columns = obs[:-1], obs[1:], obs[1:], obs[1:].copy(), terminated, truncated
    if call == "add":
        for t in range(len(terminated)):
            buffer.add(*(column[t] for column in columns))
    else:
        for t in range(0, len(terminated), 100):
            for env in range(2):
                buffer.extend(*(column[t : t + 100, env] for column in columns), env_id=env)


def endings():
    """Falls, and time-outs that are too rare to be seen by a look at some of the calls."""
    time = np.arange(1, 1201)[:, None] + [0, 7]
    return time % 31 == 5, time % 93 == 0


@pytest.mark.parametrize("call", ["add", "extend"])
def test_time_outs_passed_as_terminations(backend, call):
    buffer, (fell, timed_out) = make_replay(backend, num_envs=2), endings()
    with recorded() as messages:
        feed(buffer, call, fell | timed_out, timed_out)
    assert ["terminated=dones & ~truncated" in message for message in messages] == [True]


@pytest.mark.parametrize("call", ["add", "extend"])
def test_flags_may_coincide_now_and_then(backend, call):
    buffer, (fell, timed_out) = make_replay(backend, num_envs=2), endings()
    count = timed_out.cumsum().reshape(timed_out.shape)
    with recorded() as messages:
        feed(buffer, call, fell | (timed_out & (count % 10 != 0)), timed_out)  # nine times in ten
    assert messages == []


def test_time_outs_in_skipped_rows_do_not_count(backend):
    buffer, flags = make_replay(backend, num_envs=12), np.arange(12) > 0
    with recorded() as messages:
        buffer.add(np.zeros(12), np.zeros(12), np.zeros(12), np.ones(12), flags, flags, where=~flags)
    assert messages == []


def test_time_outs_are_noticed_without_waiting_for_the_gpu(request, torch, to_cuda):
    if request.config.getoption("--gpu"):
        pytest.skip("only the emulator counts waits")
    from emulator import counts

    buffer = make_replay("cupy", 64, num_envs=64, output="torch")
    obs, next_obs, action = to_cuda(torch.zeros(64)), to_cuda(torch.ones(64)), to_cuda(torch.arange(64))
    flags = to_cuda(torch.arange(64) == 5)
    for _ in range(4):
        buffer.add(obs, action, obs, next_obs, True, flags)
    with recorded() as messages, counts.during() as added:
        for _ in range(200):
            buffer.add(obs, action, obs, next_obs, True, flags)
    assert (len(messages), added.syncs) == (1, 0)
