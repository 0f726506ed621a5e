"""`end_episode` with a mask."""

import numpy as np
import pytest
from support import held, listed, make_replay


def continued(backend, end, num_envs=4):
    """Which envs' second steps continue their first, with a call of `end(buffer)` in between."""
    buffer = make_replay(backend, 16, num_envs=num_envs, n_step=2)
    zeros = np.zeros(num_envs or ())
    buffer.add(zeros, zeros, zeros, zeros + 1, False)
    end(buffer)
    buffer.add(zeros + 1, zeros, zeros, zeros + 2, False)
    buffer.check()
    assert not held(buffer)["truncated"].any()
    return listed(held(buffer)["steps"][: num_envs or 1] - 1)


@pytest.mark.parametrize(
    ("env_ids", "where", "expected"),
    [
        (None, np.array([True, False, False, True]), [0, 1, 1, 0]),
        (None, [0, 1.0, 0, 0], [1, 0, 1, 1]),
        (None, np.array([[False], [False], [True], [False]]), [1, 1, 0, 1]),
        (None, True, [0, 0, 0, 0]),
        (None, False, [1, 1, 1, 1]),
        ([3, 0], [True, False], [1, 1, 1, 0]),
        ([2, 2, 1], [False, True, False], [1, 1, 0, 1]),
        ([1, 99], [True, False], [1, 0, 1, 1]),
        (2, True, [1, 1, 0, 1]),
        ([], [], [1, 1, 1, 1]),
    ],
)
def test_only_the_envs_in_the_mask_start_anew(backend, env_ids, where, expected):
    assert continued(backend, lambda buffer: buffer.end_episode(env_ids, where=where)) == expected


@pytest.mark.parametrize("where", [False, True])
def test_a_single_env(backend, where):
    assert continued(backend, lambda buffer: buffer.end_episode(where=where), None) == [not where]


@pytest.mark.parametrize(
    ("env_ids", "where", "message"),
    [
        (None, [True, True], "where has shape"),
        (None, [1, 1, 1, 2], "where is stored as bool"),
        ([0, 1], [True] * 4, "where has shape"),
        ([0, 4], [True, True], "env_ids holds 4"),
    ],
)
def test_a_bad_mask_ends_nothing(backend, env_ids, where, message):
    def end(buffer):
        with pytest.raises(ValueError, match=message):
            buffer.end_episode(env_ids, where=where)

    assert continued(backend, end) == [1, 1, 1, 1]


@pytest.mark.parametrize("env_ids", [None, [0, 1, 2, 3]])
def test_a_mask_may_be_a_tensor_on_the_gpu(backend, torch, to_cuda, env_ids):
    where = to_cuda(torch.tensor([1, 9, 0, 9, 0, 9, 1, 9]))[::2]
    assert continued(backend, lambda buffer: buffer.end_episode(env_ids, where=where)) == [0, 1, 1, 0]


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_mask_on_the_gpu_is_not_waited_for(request, cupy, with_ids):
    if request.config.getoption("--gpu"):
        pytest.skip("only the emulator counts syncs")
    import emulator

    where = cupy.asarray(np.array([False, True, True, False]))
    env_ids = cupy.asarray(np.array([2, 3, 0, 1])) if with_ids else None

    def end(buffer):
        with emulator.busy(), emulator.counts.during() as added:
            buffer.end_episode(env_ids, where=where)
        assert (added.syncs, added.launches) == (0, 1)

    assert continued("cupy", end) == ([0, 1, 1, 0] if with_ids else [1, 0, 0, 1])
