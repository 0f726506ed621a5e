"""No goal or bootstrap uses a next_obs that is not known, on any route. The state machine has the rest."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, held, host, listed, make_replay

import fastbuf
from fastbuf import Field, Goals, Hindsight
from fastbuf.checkpoint.info import describe
from fastbuf.parallel import Inbox

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.DatasetWarning")

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Three episodes of three steps with no final observation: one terminates, one times out, and one is cut off.
T = np.arange(9.0)
LAST = T % 3 == 2
COLUMNS = {"observations": T, "actions": T, "rewards": np.ones(9), "terminals": T == 2, "timeouts": T == 5}


def load(source, **options):
    return fastbuf.load_dataset(source, **{"output": "numpy", "gamma": 0.5, "seed": 0, **options})


def steps(wrap=lambda x: x):
    return wrap(T), T, np.ones(9), wrap(np.where(LAST, -1, T + 1)), T == 2, T == 5


def marks(buffer):
    return held(
        buffer, n_step=3, fields=["reward", "discount", "steps", "terminated", "truncated", "has_next"]
    )


def test_returns_stop_before_a_placeholder_unless_its_step_is_terminated(backend):
    buffer = load(COLUMNS, keep_last=True, n_step=3, backend=backend)
    got = held(buffer)
    assert listed(got["steps"]) == [3, 2, 1, 2, 1, 1, 2, 1, 1]
    assert listed(got["discount"]) == [0, 0, 0, 0.25, 0.5, 0, 0.25, 0.5, 0]
    assert listed(got["next_obs"][[3, 4, 6, 7]]) == [5, 5, 8, 8]
    assert listed(got["terminated"]) == listed(T < 3)
    assert listed(got["has_next"]) == listed(got["discount"] > 0)
    batch = host(buffer.sample(50))
    assert listed(batch["has_next"]) == listed(got["has_next"][batch["ids"]])


@pytest.mark.parametrize("discount", [None, 0.99])
@pytest.mark.parametrize("keep_last", [False, True])
def test_no_future_goal_is_a_placeholder(backend, keep_last, discount):
    batch = host(Goals(load(COLUMNS, keep_last=keep_last, backend=backend), discount=discount).sample(900))
    assert listed(batch["goal"]) == listed(batch["obs"] + batch["goal_steps"])
    assert listed(batch["goal"] // 3) == listed(batch["obs"] // 3)
    assert listed(batch["goal_steps"] == 0) == listed(batch["obs"] % 3 == 2)  # a last row has only its own
    if discount is None:
        assert 0.4 < np.mean(batch["goal_steps"][batch["obs"] % 3 == 0] == 1) < 0.6


@pytest.mark.parametrize("strategy", ["future", "final"])
def test_no_hindsight_goal_or_reward_comes_from_a_placeholder(backend, strategy):
    buffer = make_replay(backend, 9, {"achieved_goal": Field(), "desired_goal": Field()}, Field(), n_step=3)
    buffer.extend(*steps(lambda x: {"achieved_goal": x, "desired_goal": 0 * x + 99}), has_next=~LAST)
    options = {
        "strategy": strategy,
        "ratio": 1,
        "terminated_fn": lambda achieved, desired: host(achieved) > 99,
    }
    hindsight = Hindsight(buffer, lambda achieved, desired: 1000.0 * (host(achieved) < 0), **options)
    batch = host(hindsight.sample(300, fields=["obs", "next_obs", "reward", "has_next"]))
    new = batch["relabeled"]
    assert listed(new) == listed(batch["has_next"]) == listed(~LAST[batch["ids"]])
    assert set(batch["obs"]["desired_goal"][new]) == (
        {1, 2, 4, 5, 7, 8} if strategy == "future" else {2, 5, 8}
    )
    assert (set(batch["next_obs"]["achieved_goal"][new]), batch["reward"][new].any()) == ({2, 5, 8}, False)


def through_an_inbox(buffer):
    new = make_replay(buffer.backend, 9, action=Field())
    with Inbox(new) as inbox:
        writer = inbox.writer(0)
        writer.extend(*(column[:4] for column in steps()), has_next=~LAST[:4])
        for t in range(4, 9):
            writer.add(*(column[t] for column in steps()), **({"has_next": False} if LAST[t] else {}))
        inbox.drain()
    return new


def test_a_writer_leaves_no_mark_in_a_slot_that_it_uses_again():
    buffer, expected = make_replay("numba", 200), np.arange(200) != 20
    with Inbox(buffer, ring_size=64) as inbox:
        writer = inbox.writer(0)
        for t, known in enumerate(expected):
            writer.add(t, 0, 0, t + 1, False, has_next=None if known else False)
            if t % 50 == 49:
                inbox.drain()
    assert listed(buffer.column("has_next")) == listed(expected)


ROUTES = {
    "pickle": lambda buffer: pickle.loads(pickle.dumps(buffer)),
    "to_dict": lambda buffer: load(buffer.to_dict(), backend=buffer.backend),
    "subset": lambda buffer: buffer.subset([0, 3, 6]),
    "inbox": through_an_inbox,
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_marks_are_carried(backend, route):
    buffer = make_replay(backend, 9, action=Field())
    buffer.extend(*steps(), has_next=~LAST)
    assert listed(buffer.column("has_next")) == listed(~LAST)
    copy = ROUTES[route](buffer)
    assert_same(marks(copy), marks(buffer))
    assert "has_next" not in copy.sample(1)
    assert host(Goals(copy).sample(99).goal).min() >= 0


def test_has_next_is_a_flag_that_cannot_change(backend):
    with pytest.raises(ValueError, match="another name"):
        make_replay(backend, extras={"has_next": Field()})
    buffer = make_replay(backend, extras={"has_next": Field((), "bool"), "cost": Field()})
    with pytest.raises(ValueError, match="has_next"):
        buffer.add(0, 0, 0, 1, False, has_next=0.5, cost=1)
    buffer.add(0, 0, 0, 1, False, has_next=False, cost=2)
    with pytest.raises(ValueError, match="cannot be updated"):
        buffer.update([0], has_next=True)
    assert [listed(buffer.sample(1)[name]) for name in ("has_next", "cost", "discount")] == [
        [False],
        [2],
        [0],
    ]


@pytest.mark.parametrize("keep_last", [True, False], ids=["by has_next", "by discount"])
def test_torchrl_does_not_bootstrap_from_a_placeholder(backend, torch, keep_last):
    pytest.importorskip("tensordict")
    buffer = load(COLUMNS, keep_last=True, backend=backend)
    buffer = buffer if keep_last else make_replay(backend, 9, action=Field())
    if not keep_last:
        buffer.extend(*steps(), has_next=~LAST)
    batch = buffer.sample(40)
    data = batch.to_tensordict()
    for _ in range(2):
        assert (
            listed(data["next", "terminated"][:, 0])
            == listed(LAST[batch.ids])
            == listed(data["next", "done"][:, 0])
        )
        assert listed(batch.terminated) == listed(batch.ids == 2)
        buffer.sample(40, out=batch)
    padded = buffer.get_sequences([3], 4).to_tensordict()
    assert listed(padded["next", "terminated"].flatten()) == [False, False, True, False]


@pytest.mark.parametrize("order", [1, -1])
def test_has_next_comes_with_terminated_unless_discount_does(backend, order):
    offline = load(COLUMNS, keep_last=True, observation_space=Field(), action_space=Field(), backend=backend)
    online = make_replay(backend, action=Field())
    online.add(1, 0, 0, 2, False)
    for source in (offline, fastbuf.Mix([(offline, 1), (online, 1)][::order])):
        batch = host(source.sample(60, fields=["obs", "terminated"]))
        assert listed(batch["has_next"]) == listed(batch["obs"] % 3 != 2)
        assert "has_next" not in source.sample(2, fields=["terminated", "discount"])
    assert offline.sample_sequences(4, 2, fields={"terminated": 1, "discount": 2}).has_next.shape == (4, 1)
    assert "has_next" not in online.sample(1, fields=["terminated"])


@pytest.mark.parametrize("order", [1, -1])
def test_a_dataset_with_its_last_rows_mixes_with_an_online_buffer(backend, order):
    offline = load(COLUMNS, keep_last=True, observation_space=Field(), action_space=Field(), backend=backend)
    online = make_replay(backend, action=Field())
    online.add(50, 0, 0, 51, False)
    mix = fastbuf.Mix([(offline, 1), (online, 1)][::order])
    assert set(mix.sample(4)) == {*online.sample(1), "source"}
    assert "has_next" not in mix.sample_sequences(4, 1, last_obs=True)
    batch = host(mix.sample(60, fields=["obs", "has_next"]))
    assert listed(batch["has_next"]) == listed((batch["obs"] == 50) | (batch["obs"] % 3 != 2))


def success_demos():
    t = np.arange(6.0)
    demo = {"obs": t, "next_obs": t + 1, "actions": t, "rewards": np.ones(6), "dones": (t >= 3) * 1}
    return {"data": {"demo_0": demo, "demo_1": demo}}


@pytest.mark.parametrize("route", ["as loaded", "pickle", "to_dict", "subset", "row by row"])
def test_a_flag_inside_a_demo_stops_returns_but_not_sequences(backend, route, monkeypatch):
    if route == "row by row":
        monkeypatch.setattr(
            "fastbuf.offline.chunks.ranges", lambda rows, _: [(i, i + 1) for i in range(rows)]
        )
    buffer = load(success_demos(), backend=backend)
    buffer = buffer.subset([0, 6]) if route == "subset" else ROUTES.get(route, lambda same: same)(buffer)
    assert listed(buffer.episodes().length) == [6, 6]
    assert listed(buffer.column("terminated")) == ([False] * 3 + [True] * 3) * 2
    assert listed(marks(buffer)["steps"]) == [3, 3, 2, 1, 1, 1] * 2
    assert listed(buffer.starts(6)) == [0, 6]
    for length in (6, 12):  # long windows are copied in runs
        fields = {"discount": length, "obs": 1}
        assert listed(buffer.get_sequences([0], length, fields=fields).discount[0, :6]) == [0.5] * 3 + [0] * 3
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.add(0, 0, 0, 1, True), buffer.add(1, 0, 0, 2, False)  # later flags end episodes as ever
    assert listed(buffer.column("timestep")[-2:]) == [0, 0]


def version_3():
    return load(
        [COLUMNS | {"next_observations": steps()[3], "has_next": ~LAST}, success_demos()], capacity=20
    )


def test_the_version_3_file_opens_whole(backend):
    buffer = fastbuf.load(FIXTURES / "checkpoint_v3.npz", backend=backend)
    assert_same(marks(buffer), marks(version_3()))
    assert (listed(buffer.episodes().length), listed(buffer.column("has_next")).count(False)) == (
        [2, 3, 3, 6, 6],
        3,
    )
    assert "all correct" in describe(FIXTURES / "checkpoint_v3.npz", verify=True)


def test_the_extra_of_an_earlier_keep_last_becomes_the_marks(backend):
    buffer = fastbuf.load(FIXTURES / "checkpoint_v1_keep_last.npz", backend=backend)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert listed(held(each)["has_next"]) == listed(~LAST)
        batch = host(Goals(each).sample(200))
        assert listed(batch["goal"]) == listed(batch["obs"] + batch["goal_steps"])


def test_any_other_earlier_extra_of_that_name_opens_under_another(backend):
    buffer = fastbuf.load(FIXTURES / "checkpoint_v2_own_has_next.npz", backend=backend)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert listed(held(each)["has_next_"]) == listed(T)
        assert host(each.column("has_next")).all()


def test_a_column_of_returns_to_go_reads_each_row_a_fixed_number_of_times(backend, monkeypatch):
    buffer, rewards = make_replay(backend, 3000, num_envs=2), np.random.default_rng(0).normal(size=2000)
    t = np.arange(2000.0)
    rewards[1999] = np.nan
    buffer.extend(t, 0 * t, rewards, t + 1, t == 1996, env_id=1)
    read, kinds = (reader := fastbuf._core.core_of(buffer).store.reader).read, []
    monkeypatch.setattr(
        reader, "read", lambda plan, *rest: kinds.append(plan.batch.names) or read(plan, *rest)
    )
    got = host(buffer.column("return_to_go"))
    assert not any("return_to_go" in names for names in kinds)  # which walks the episode from each row
    np.testing.assert_allclose(
        got[:1997], np.float32(rewards)[1996::-1].astype(float).cumsum()[::-1], rtol=2e-7
    )
    assert np.isnan(got[1997:]).all()
