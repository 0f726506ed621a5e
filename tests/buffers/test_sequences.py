"""Sequences by example. The state machine covers how they combine with everything else."""

from itertools import product

import numpy as np
import pytest
from support import assert_same, host, listed, make_replay, proportional

from fastbuf import Buffer, EmptyBufferError, Field, Mix, load_dataset
from fastbuf._storage.indexes import MAX_INDEXES
from fastbuf.samplers import Fresh, Recent


def add_episode(buffer, first, length, ends=True, **options):
    obs = np.arange(first, first + length)
    return buffer.extend(obs, obs, obs, obs + 1, (obs == obs[-1]) & ends, **options)


def windows(buffer, length, size=300, **options):
    return {tuple(row) for row in listed(buffer.sample_sequences(size, length, **options).obs)}


def test_the_three_boundaries_over_a_wrapped_ring(backend):
    buffer = make_replay(backend, 6)
    add_episode(buffer, 0, 4)
    add_episode(buffer, 10, 4)
    inside = {(10, 11, 12), (11, 12, 13)}
    assert windows(buffer, 3) == inside
    assert windows(buffer, 3, boundary="cross") == inside | {(2, 3, 10), (3, 10, 11)}
    assert windows(buffer, 3, boundary="pad") == inside | {(2, 3, 0), (3, 0, 0), (12, 13, 0), (13, 0, 0)}


def test_only_a_termination_absorbs(backend):
    buffer, obs = make_replay(backend, 12), np.arange(20, 23)
    add_episode(buffer, 1, 4)
    buffer.extend(obs, obs, obs, obs + 1, False, obs == 22)
    add_episode(buffer, 30, 2, ends=False)
    before = {(1, 2, 3), (2, 3, 4), (3, 4, 0), (4, 0, 0), (20, 21, 22)}
    assert windows(buffer, 3, boundary="absorb") == before
    assert listed(buffer.get_sequences([2], 3, boundary="absorb").valid) == [[True, True, False]]
    for cut in (5, 8):
        with pytest.raises(ValueError, match=r"terminate it.*starts\(3, boundary='absorb'\)"):
            buffer.get_sequences([cut], 3, boundary="absorb")
    add_episode(buffer, 32, 1)
    assert windows(buffer, 3, boundary="absorb") == before | {(30, 31, 32), (31, 32, 0), (32, 0, 0)}


def test_a_termination_within_a_datasets_episode_does_not_absorb(backend):
    obs = np.arange(1.0, 6)
    data = {"observations": obs, "next_observations": obs + 1, "actions": obs, "rewards": obs}
    data |= {"terminals": obs == 4, "timeouts": obs == 5, "episode_id": obs * 0}
    buffer = load_dataset(data, flags="all", backend=backend, output="numpy")
    assert listed(buffer.episodes().length) == [5]
    assert listed(buffer.starts(3, boundary="absorb")) == [0, 1, 2]


def test_a_long_absorbing_window_opens_all_its_starts_at_once(backend):
    buffer = make_replay(backend, 3000, priority=proportional())
    add_episode(buffer, 0, 2500, priority=np.arange(2500) % 1200 == 7)
    batch = buffer.sample_sequences(60, 2900, boundary="absorb", fields={"obs": 1})
    assert set(listed(batch.obs[:, 0])) == {7, 1207, 2407}


def test_a_stride_counts_from_the_episodes_first_step_also_once_that_is_evicted(backend):
    buffer = make_replay(backend, 11, priority=proportional())
    add_episode(buffer, 0, 8)
    add_episode(buffer, 10, 4)
    assert windows(buffer, 3, stride=3) == {(3, 4, 5), (10, 11, 12)}
    assert windows(buffer, 3, stride=3, boundary="cross") == {(3, 4, 5), (6, 7, 10), (10, 11, 12)}
    buffer.update_priorities(buffer.ids(), 5)  # which opens no other start
    assert windows(buffer, 3, stride=3, boundary="pad") == {(3, 4, 5), (6, 7, 0), (10, 11, 12), (13, 0, 0)}
    mix = Mix([(buffer, 1), (buffer, 1, Recent(3, ignore_priorities=True))])
    batch = host(mix.sample_sequences(200, 2, stride=3, boundary="absorb"))
    assert [set(batch["obs"][batch["source"] == part, 0]) for part in (0, 1)] == [{3, 6, 10, 13}, {13}]


def test_records_have_a_stride_but_no_terminations(backend):
    buffer = Buffer(10, {"obs": Field()}, num_envs=2, backend=backend, output="numpy")
    for t in range(7):
        buffer.add(obs=[t, 10 + t])
    assert windows(buffer, 2, stride=2) == {(2, 3), (4, 5), (12, 13), (14, 15)}
    with pytest.raises(ValueError, match="needs the terminations"):
        buffer.sample_sequences(1, 2, boundary="absorb")


def test_a_window_is_single_steps_with_the_final_observation(backend):
    buffer = make_replay(backend, n_step=3)
    add_episode(buffer, 1, 2)
    add_episode(buffer, 7, 1, ends=False)
    batch = {
        name: values[0].tolist()
        for name, values in host(buffer.sample_sequences(1, 3, boundary="cross")).items()
    }
    assert (batch["reward"], batch["next_obs"], batch["discount"]) == ([1, 2, 7], [2, 3, 8], [0.5, 0, 0.5])
    assert (batch["is_first"], batch["valid"], batch["weight"]) == ([True, False, True], [True] * 3, 1)


def test_recurrent_state_is_written_back_through_padded_ids(backend):
    buffer = make_replay(backend, extras={"state": Field((2,), default=0)})
    add_episode(buffer, 1, 3)
    batch = buffer.sample_sequences(30, 4, boundary="pad", fields=["obs"])
    assert batch.keys() == ["obs", "ids", "weight", "valid", "is_first"]
    buffer.update(batch.ids, state=np.stack([batch.obs, -batch.obs], axis=-1))
    assert listed(buffer.get([0, 1, 2]).state) == [[1, -1], [2, -2], [3, -3]]
    assert buffer.stats()["stale_updates"] == 0


def test_each_start_gets_its_exact_share_and_weight(backend):
    buffer = make_replay(backend, 50, priority=proportional(beta=1.0, normalize="buffer"))
    add_episode(buffer, 0, 4, priority=[1, 9, 50, 0.01])
    buffer.sample_sequences(1, 3)  # the index exists before the rest changes
    add_episode(buffer, 10, 4, priority=[3, 0, 50, 0.01])
    buffer.update_priorities([1, 2], [4, 99])
    batch = host(buffer.sample_sequences(8000, 3))
    starts, counts = np.unique(batch["ids"][:, 0], return_counts=True)
    assert starts.tolist() == [0, 1, 4]
    np.testing.assert_allclose(counts / 8000, [1 / 8, 4 / 8, 3 / 8], atol=0.02)
    np.testing.assert_allclose(batch["weight"], 1 / np.array([1, 4, 0, 0, 3])[batch["ids"][:, 0]], rtol=1e-6)


def test_one_window_among_many_rows_is_found_every_time(backend):
    rows = 1_000_000 if backend == "numba" else 70_000  # more than a GPU takes in at a time
    buffer, steps = make_replay(backend, rows), np.arange(rows)
    ends = (steps != rows - 900) & (steps != rows - 899)
    buffer.extend(steps, steps, steps, steps + 1, ends)
    assert windows(buffer, 3) == {(rows - 900, rows - 899, rows - 898)}


def test_more_lengths_than_are_kept(backend):
    buffer = make_replay(backend, 30, priority=proportional())
    add_episode(buffer, 0, 20)
    sizes = []
    for length in [*range(2, MAX_INDEXES + 6), 2]:
        start = length % 5
        buffer.update_priorities(buffer.ids(), np.arange(20) == start)
        assert windows(buffer, length, 5) == {tuple(range(start, start + length))}
        sizes.append(buffer.nbytes)
    assert sizes[0] < sizes[MAX_INDEXES - 1] <= sizes[-1] < 1.1 * sizes[MAX_INDEXES - 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"length": 5}, EmptyBufferError, "No episode has 5 steps.*boundary='pad' or 'cross'"),
        ({"length": 8, "boundary": "cross"}, EmptyBufferError, "No env has 8 steps.*lower the length"),
        ({"length": 10, "boundary": "pad"}, ValueError, "at most 9 steps"),
        ({"stride": 0}, ValueError, "stride"),
        ({"stride": 2, "sampler": lambda *_: np.ones(4, int)}, ValueError, r"starts\(2, .*stride=2\)"),
        ({"stride": 2, "sampler": Fresh(ignore_priorities=True)}, ValueError, "Leave stride out"),
        ({"length": 0}, ValueError, "length"),
        ({"boundary": "wrap"}, ValueError, "'inside' or 'pad' or 'cross'"),
        ({"fields": ["state"]}, ValueError, "'state'.*'obs'"),
        ({"fields": "obs"}, TypeError, "list of names"),
        ({"beta": 2}, ValueError, "beta"),
        ({"batch_size": 2**31 - 1, "length": 9, "boundary": "pad"}, MemoryError, "fewer rows"),
    ],
)
def test_a_refused_call_says_what_to_change_and_changes_nothing(backend, options, error, message):
    buffer, twin = (make_replay(backend, 9, priority=proportional(beta_increment=0.1)) for _ in range(2))
    for each in (buffer, twin):
        add_episode(each, 0, 4, priority=[1, 2, 3, 4])
        add_episode(each, 10, 3)
    with pytest.raises(error, match=message):
        buffer.sample_sequences(**{"batch_size": 4, "length": 2, **options})
    assert_same(buffer.sample_sequences(20, 2), twin.sample_sequences(20, 2))
    assert buffer.beta == twin.beta == 0.5


def test_a_rule_that_no_start_meets_is_named():
    buffer = make_replay("numba", 3)
    add_episode(buffer, 0, 5, ends=False)
    with pytest.raises(EmptyBufferError, match=r"timestep is a multiple of 5 .*lower the stride"):
        buffer.sample_sequences(1, 3, boundary="pad", stride=5)
    with pytest.raises(EmptyBufferError, match=r"3 steps, or a termination, .* multiple of 3"):
        buffer.sample_sequences(1, 3, boundary="absorb", stride=3)


@pytest.mark.parametrize("boundary", ["pad", "edge"])
@pytest.mark.parametrize("last_obs", [False, True])
def test_a_length_for_a_field_only_cuts_it(backend, boundary, last_obs):
    buffer, options = make_replay(backend, 8), {"boundary": boundary, "last_obs": last_obs}
    add_episode(buffer, 1, 3)
    add_episode(buffer, 10, 5)
    for length, before in [(2, 0), (4, 0), (2, 1)]:
        whole = host(buffer.get_sequences(np.arange(8), length, before=before, **options))
        for obs, action in product(range(1, before + length + 1), repeat=2):
            fields = {"obs": obs, "action": action}
            cut = buffer.get_sequences(np.arange(8), length, before=before, fields=fields, **options)
            assert_same(cut.obs, whole["obs"][:, : obs + last_obs])
            assert_same(cut.action, whole["action"][:, :action])
