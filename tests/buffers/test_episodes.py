"""Episodes, splits and goals. The state machine checks their contents; these check the rest."""

import copy

import numpy as np
import pytest
from support import add_step, assert_same, held, host, listed, make_replay, played, proportional
from test_frequencies import fits

import fastbuf
from fastbuf import EmptyBufferError, Field, Goals
from fastbuf._core import episodes, subsets
from fastbuf.samplers import PerEnv


@pytest.mark.parametrize("replace", [False, True])
def test_complete_episodes_are_equally_likely_whatever_their_length(backend, replace):
    buffer = played(backend, 70)
    table = buffer.episodes()
    assert 0 < table.complete.sum() < len(table)
    batch = host(buffer.sample_episodes((500, 4), replace=replace, fields=[]))
    rows = table.first_id.searchsorted(batch["ids"][..., 0])
    assert fits(rows.ravel(), table.complete)
    assert_same(batch["lengths"], table.length[rows])
    assert all(len(set(call)) == 4 for call in rows) != replace


@pytest.mark.parametrize("replace", [False, True])
def test_a_shaped_draw_of_episodes_is_that_of_single_calls_however_it_is_cut(backend, replace, monkeypatch):
    monkeypatch.setattr(episodes, "MANY_DRAWS", 7)
    buffer, twin, options = played(backend, 70), played(backend, 70), {"replace": replace, "max_length": 1}
    calls = [listed(twin.sample_episodes(3, **options).ids) for _ in range(9)]
    assert listed(buffer.sample_episodes((9, 3), **options).ids) == calls
    assert len(set(map(str, calls))) > 5


def test_impossible_requests_say_what_to_change(backend):
    buffer = make_replay(backend)
    assert len(buffer.episodes()) == 0
    add_step(buffer, 0, 1)
    for call, error, words in [
        (lambda: buffer.sample_episodes(1), EmptyBufferError, "end_episode"),
        (lambda: buffer.end_episode() or buffer.sample_episodes(2), EmptyBufferError, "replace=True"),
        (lambda: buffer.split(0.5), ValueError, "an episode for each side"),
        (lambda: buffer.subset([1]), ValueError, "first_id"),
        (lambda: Goals(buffer, current=0.5), ValueError, "add up to 1"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert buffer.stats()["sampled"] == 0


@pytest.mark.parametrize("time_major", [False, True])
def test_episodes_refill_out_if_it_has_room(backend, time_major):
    buffer, options = played(backend), {"time_major": time_major, "last_obs": True, "replace": True}
    out = buffer.sample_episodes(2, max_length=3, **options)
    for _ in range(20):
        assert buffer.sample_episodes(2, max_length=3, out=out, **options) is out
        starts, length = (out.ids[0], len(out.ids)) if time_major else (out.ids[:, 0], out.ids.shape[1])
        expected = buffer.get_sequences(starts, length, time_major=time_major, last_obs=True)
        assert_same(out, host(expected) | {"lengths": expected.valid.sum(1 - time_major)})
    with pytest.raises(ValueError, match="max_length=3"):
        buffer.sample_episodes(50, out=buffer.sample_episodes(50, max_length=3, **options), **options)


def episodes_in(buffer):
    return {tuple(obs) for obs in listed(buffer.column("obs")[:, :2])}


@pytest.mark.parametrize("chunk", [4, 1000], ids=["longer than a chunk", "shorter"])
def test_split_parts_whole_episodes_and_changes_nothing(backend, chunk, monkeypatch):
    monkeypatch.setattr(subsets, "_CHUNK_ROWS", chunk)
    buffer = played(backend, 90, n_step=3, priority=proportional())
    twin = copy.deepcopy(buffer)
    rest, part = buffer.split(0.25, seed=3)
    assert len(episodes_in(part)) == len(part.episodes()) == round(len(buffer.episodes()) / 4)
    assert (episodes_in(rest) & episodes_in(part), len(rest) + len(part)) == (set(), 90)
    for side in (rest, part):
        rows = held(side)  # an action is the id in the source
        assert_same(rows, host(buffer.get(rows["action"])) | {"ids": rows["ids"]})
        assert (side.capacity, side.backend, side.priority) == (len(side), backend, buffer.priority)
    assert episodes_in(twin.split(0.25, 3)[1]) == episodes_in(part) != episodes_in(twin.split(0.25, 4)[1])
    assert episodes_in(buffer.split(0.25)[1]) == episodes_in(twin.split(0.25)[1])
    assert_same(twin.split(0.25, 3)[0].sample(9), rest.sample(9))
    assert_same(buffer.sample(9), twin.sample(9))


def test_split_gives_each_side_an_episode_unless_asked_for_none(backend):
    buffer = played(backend, 30)
    count = len(buffer.episodes())
    sizes = [[len(side.episodes()) for side in buffer.split(share)] for share in (0, 1e-9, 0.9999, 1)]
    assert sizes == [[count, 0], [count - 1, 1], [1, count - 1], [0, count]]


def test_a_subset_goes_on_as_a_buffer(backend, tmp_path):
    buffer = make_replay(backend, 4)
    for t in range(7):
        add_step(buffer, t, t + 1)
    part = buffer.subset(buffer.episodes().first_id, capacity=6)
    for t in range(7, 10):
        add_step(part, t, t + 1)
    part.save(tmp_path / "file")
    for each in (part, fastbuf.load(tmp_path / "file", backend=backend)):
        assert listed(each.column("timestep")) == listed(each.column("obs")) == [4, 5, 6, 7, 8, 9]
        assert listed(each.get_sequences(each.ids()[1:2], 4, before=2).obs) == [[0, 4, 5, 6, 7, 8]]


def one_episode(backend, length):
    buffer = make_replay(backend, length)
    buffer.extend(np.arange(length), np.zeros(length), np.zeros(length), np.arange(length) + 1, False)
    return buffer


@pytest.mark.parametrize("discount", [None, 0.6])
def test_goals_come_as_often_as_they_should(backend, discount):
    goals = Goals(one_episode(backend, 8), current=0.2, future=0.5, random=0.3, discount=discount)
    batch = host(goals.sample(12_000, fields=["obs"]))
    steps, offsets = batch["goal_steps"], batch["goal"] - batch["obs"]
    assert fits(np.sign(steps) + 1, [0.3, 0.2, 0.5])
    assert listed(offsets[steps >= 0]) == listed(steps[steps >= 0])
    assert fits((8 * batch["ids"] + batch["goal_ids"])[steps < 0], np.ones(64))
    masses = [1] * 6 if discount is None else [*(0.4 * 0.6 ** np.arange(5)), 0.6**5]
    assert fits(steps[(batch["ids"] == 2) & (steps > 0)] - 1, masses)


def test_both_backends_draw_the_same_episodes_and_goals(cupy):
    def draws(buffer):
        rules = [Goals(buffer, current=0.2, future=0.5, random=0.3, discount=d) for d in (None, 0.7)]
        return buffer.sample_episodes(5), *(goals.sample((2, 40)) for goals in rules)

    assert_same(draws(played("cupy")), draws(played("numba")))


@pytest.mark.parametrize("pace", [(1, 0.03, 0.5, 0.9, 0.2), (1,) + (0.02,) * 63], ids=["few envs", "many"])
def test_history_and_goals_are_right_however_uneven_the_envs(backend, pace):
    """The envs drift apart by more than the ring, so they meet in the slots of the index of tracks."""
    envs, rng = len(pace), np.random.default_rng(0)
    buffer, steps = make_replay(backend, 256, Field((2,), "int32"), num_envs=envs), np.zeros(envs, int)
    for _ in range(300 if backend == "numba" else 40):
        for env in np.flatnonzero(rng.random(envs) < pace):
            t = steps[env] + np.arange(rng.integers(1, 40 * pace[env] + 2))
            obs = np.stack([0 * t + env, t], axis=1)
            buffer.extend(obs, t, t, obs + np.array([0, 1]), t % 50 == 49, env_id=env)
            steps[env] += len(t)
        rows = held(buffer)
        known = dict(zip(map(tuple, listed(rows["obs"])), listed(rows["ids"]), strict=True))
        windows = buffer.get_sequences(rows["ids"][::5], 1, boundary="cross", before=4, fields=[])
        assert listed(windows.ids) == [
            [known.get((env, t - back), -1) for back in range(4, -1, -1)] for env, t in list(known)[::5]
        ]
        batch = Goals(buffer).sample(40, fields=["obs"])
        assert listed(batch.goal - batch.obs) == [[0, k] for k in batch.goal_steps]
        assert listed((batch.goal[:, 1] - 1) // 50) == listed(batch.obs[:, 1] // 50)
        if len({env for env, _ in known}) == envs:
            assert listed(buffer.sample(envs, sampler=PerEnv()).obs[:, 0]) == list(range(envs))
    assert steps[0] - steps[1] > 512
