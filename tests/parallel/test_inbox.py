"""An inbox and its writers within one process: what arrives, and what is refused."""

import sys

import numpy as np
import pytest
from support import add_step, assert_same, held, listed, make_buffer, make_replay, proportional

import fastbuf
from fastbuf import Field
from fastbuf.parallel import Inbox


def by_tag(buffer):
    """Every held transition, in the order of its `tag`, which does not depend on the order of arrival."""
    rows = held(buffer) | {"priority": np.array(listed(buffer.priorities(buffer.ids())))}
    del rows["ids"]
    order = np.argsort(rows["tag"])
    return fastbuf.nesting.map_leaves(lambda column: column[order], rows)


def with_every_option(backend):
    obs = {"pixels": Field((3, 2), "uint8"), "state": (Field((2,)), Field((), "float16"))}
    extras = {"tag": Field((), "int64"), "more": {"hint": Field((2,), "int16", default=-3)}}
    options = {"extras": extras, "frame_stack": {"pixels": 3}, "n_step": 3, "priority": proportional()}
    return make_replay(backend, 4096, obs, num_envs=6, **options)


class Steps:
    """Random steps that mostly continue each other, with unique tags."""

    def __init__(self, rng):
        self.rng, self.times, self.tags = rng, np.zeros(6, int), 0

    def obs(self, times):
        pixels = (times[:, None, None] + np.arange(3)[:, None] + np.zeros(2, int)) % 256
        return {"pixels": pixels.astype(np.uint8), "state": (np.stack([times, -times], 1) / 3, times % 7)}

    def at(self, times):
        rng, rows = self.rng, len(times)
        self.tags += rows
        flags = rng.random((2, rows)) < 0.08
        step = self.obs(times), rng.integers(9, size=rows), rng.random(rows), self.obs(times + 1), *flags
        options = {"tag": np.arange(self.tags - rows, self.tags)}
        if rng.random() < 0.3:  # below 1, so that rows without one get 1 in any order
            options["priority"] = rng.random(rows) if rng.random() < 0.5 else -rng.random()
        if rng.random() < 0.5:
            options["more"] = {"hint": rng.integers(99, size=(rows, 2))}
        return step, options


@pytest.mark.parametrize(("ring_size", "seed"), [(3, 0), (7, 1), (50, 2)])
def test_writers_fill_a_buffer_as_its_own_calls_do(backend, ring_size, seed):
    rng, direct, fed = np.random.default_rng(seed), with_every_option(backend), with_every_option(backend)
    steps, moved, waiting = Steps(rng), 0, 0
    with Inbox(fed, ring_size=ring_size, timeout=0) as inbox:
        writers = [inbox.writer(envs) for envs in ([4, 0, 2], [1, 5], [3])]
        for _ in range(150 if backend == "numba" else 50):
            if waiting + 3 > ring_size:
                moved, waiting = moved + inbox.drain(), 0
            writer = writers[rng.integers(3)]
            own, kind = np.array(writer.env_ids), rng.choice(["all", "all", "some", "extend", "end"])
            lanes = rng.permutation(len(own))[: rng.integers(1, len(own) + 1)]
            if kind == "end":
                writer.end_episode(lanes)
                direct.end_episode(own[lanes])
            elif kind == "extend":
                step, options = steps.at(steps.times[own[lanes[0]]] + np.arange(3))
                writer.extend(*step, env_id=lanes[0], **options)
                direct.extend(*step, env_id=own[lanes[0]], **options)
                steps.times[own[lanes[0]]] += 3
                waiting += 3
            else:
                envs = own if kind == "all" else own[lanes]
                step, options = steps.at(steps.times[envs])
                if rng.random() < 0.4:
                    options["where"] = rng.random(len(envs)) < 0.6
                assert writer.add(*step, env_ids=None if kind == "all" else lanes, **options) is None
                direct.add(*step, env_ids=envs, **options)
                steps.times[envs] += options.get("where", 1) + (rng.random(len(envs)) < 0.05)
                waiting += 1
        assert moved + inbox.drain() == len(direct)
    assert_same(by_tag(fed), by_tag(direct))
    assert {1, 2, 3} <= set(by_tag(fed)["steps"])
    for name in ("episodes", "breaks", "unshifted"):
        assert fed.stats()[name] == direct.stats()[name]


def test_records_arrive_in_order_with_their_priorities(backend):
    fields = {"x": Field((), "int64"), "y": {"z": Field((2,), default=5), "none": Field((0,), default=0)}}
    direct, fed = (make_buffer(backend, 16, fields, priority=proportional()) for _ in range(2))
    with Inbox(fed, ring_size=5, timeout=0) as inbox, inbox.writer() as writer:
        for i in range(0, 20, 5):
            for target in (direct, writer):
                target.add(x=i, y={"z": [i, 0.5]}, priority=i + 2)
                target.extend(x=[i + 1, i + 2], priority=[-0.5, 3])
                target.add(x=np.int8(i + 3))
            assert inbox.drain() == 4
    assert_same(held(fed), held(direct))
    assert listed(fed.priorities(fed.ids())) == listed(direct.priorities(direct.ids()))


def outcome(call):
    try:
        call()
    except (ValueError, TypeError) as error:
        return type(error), str(error).partition("\nA writer counts")[0]  # a note, on Python 3.10


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
)
@pytest.mark.filterwarnings("error")
def test_each_form_of_a_value_is_stored_or_refused_as_by_the_buffer(dtype):
    numbers = [True, 1, -1, 2, 256, 2**63, 2**70, 1.0, 0.5, 0.1, -0.0, 1e300, float("nan"), float("inf")]
    values = [*numbers, *(np.array(number)[()] for number in numbers), *([number] for number in numbers)]
    values += [np.float32(0.1), np.uint8(7), np.array([[1]], dtype), np.ones(2, dtype), np.array(1, ">i4")]
    values += [np.array([1e300]), np.array([0.1]), 2**24 + 1, 2**53 + 2**29 + 1]
    values += [None, "1", 1j, np.ma.masked_array([1], [True])]
    direct, fed = (make_buffer("numba", 99, {"x": Field((), dtype)}) for _ in range(2))
    with Inbox(fed) as inbox, inbox.writer() as writer:
        for value in values:
            assert outcome(lambda: writer.add(x=value)) == outcome(lambda: direct.add(x=value)), value  # noqa: B023
    assert_same(held(fed), held(direct))


def test_tensors_are_taken(torch):
    buffer = make_buffer("numba", 4, {"x": Field((2,))}, priority=proportional())
    with Inbox(buffer) as inbox:
        inbox.writer().add(x=torch.ones(2, requires_grad=True) * 3, priority=torch.tensor(2.0))
    assert listed(held(buffer)["x"]) == [[3, 3]]
    assert listed(buffer.priorities([0])) == [2]


GOOD = {"obs": np.zeros((2, 3), "f4"), "action": [1, 2], "reward": [0, 0], "next_obs": np.ones((2, 3), "f4")}


@pytest.mark.parametrize(
    "change",
    [
        {"obs": np.zeros((2, 4), "f4")},
        {"next_obs": np.zeros(3, "f4")},
        {"action": [1, 0.5]},
        {"action": None},
        {"reward": 1.0},
        {"terminated": 2},
        {"unknown": 1},
        {"priority": np.array([1, np.nan])},
        {"priority": np.array([1, np.inf], "f4")},
        {"priority": np.float32("inf")},
        {"where": [True] * 3},
        {"env_ids": [1, 1]},
        {"env_ids": [0, 2]},
        {"env_ids": [0.0, 1.0]},
    ],
    ids=str,
)
def test_a_bad_step_raises_in_the_writer_with_the_buffers_words_and_sends_nothing(change):
    direct = make_replay("numba", obs=Field((3,)), num_envs=2, priority=proportional())
    fed = make_replay("numba", obs=Field((3,)), num_envs=4, priority=proportional())
    bad = {**GOOD, "terminated": False, **change}
    with Inbox(fed) as inbox:
        writer = inbox.writer([2, 3])
        assert outcome(lambda: writer.add(**bad)) == outcome(lambda: direct.add(**bad)) != None  # noqa: E711
        assert inbox.drain() == 0
        writer.add(**GOOD, terminated=False)
        assert inbox.drain() == 2


def test_skipped_rows_are_not_checked_and_priorities_need_a_prioritized_buffer():
    buffer = make_replay("numba", num_envs=2, priority=proportional())
    with Inbox(buffer) as inbox:
        step = [0, 1], [4, 0.5], [0, 0], [1, 2], False
        writer = inbox.writer()
        writer.add(*step, where=[True, False], priority=np.array([2, np.nan]))
        writer.add(*step, where=[True, False], env_ids=[1, 99])
        with pytest.raises(ValueError, match="counts its envs from 0"):
            writer.end_episode([2])
    assert listed(held(buffer)["action"]) == [4, 4]
    with Inbox(make_buffer("numba")) as inbox, pytest.raises(ValueError, match="needs a prioritized buffer"):
        inbox.writer().add(x=1, priority=0.0)


def test_skipped_rows_may_be_none_as_in_gymnasiums_final_obs():
    buffer = make_replay("numba", obs=Field((2,)), num_envs=2)
    with Inbox(buffer) as inbox:
        final_obs = np.array([None, np.array([3, 4])], object)
        inbox.writer().add(np.zeros((2, 2)), [None, 1], (None, 2), final_obs, True, where=[False, True])
    rows = held(buffer)
    assert [listed(rows[name]) for name in ("action", "reward", "next_obs")] == [[1], [2], [[3, 4]]]


def test_steps_that_break_continuity_are_warned_of_on_arrival():
    with Inbox(make_replay("numba", 64, Field((2,)), n_step=2)) as inbox:
        writer, obs = inbox.writer(), np.zeros(2)
        for i in range(40):
            add_step(writer, obs + 2 * i, obs + 2 * i + 1)
        with pytest.warns(fastbuf.BufferWarning, match="break continuity"):
            inbox.drain()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_record_takes_a_writer_of_several_envs(mode):
    gym = pytest.importorskip("gymnasium")

    def play(buffer):
        envs = gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": mode})
        envs = fastbuf.record(envs, buffer)
        envs.reset(seed=0)
        for t in range(40):
            _, _, terminated, truncated, _ = envs.step(np.array([0, 1]), tag=[2 * t, 2 * t + 1])
            if mode == "Disabled" and (terminated | truncated).any():
                envs.reset(options={"reset_mask": terminated | truncated})

    options = {"extras": {"tag": Field()}, "n_step": 3, "priority": proportional()}
    direct, fed = (make_replay("numba", 99, Field((4,)), num_envs=n, **options) for n in (2, 5))
    play(direct)
    with Inbox(fed) as inbox:
        play(inbox.writer([4, 2]))
        with pytest.raises(ValueError, match="writer feeds 1, but the env has 2"):
            play(inbox.writer([0]))
    assert_same(by_tag(fed), by_tag(direct))
    assert held(fed)["terminated"].any()


@pytest.mark.parametrize("env_ids", [1, [1]], ids=str)
def test_record_takes_a_writer_of_one_env(env_ids):
    gym = pytest.importorskip("gymnasium")
    buffer = make_replay("numba", 99, Field((4,)), num_envs=2, n_step=9)
    with Inbox(buffer) as inbox:
        env = fastbuf.record(gym.make("CartPole-v1"), inbox.writer(env_ids))
        for _ in range(2):
            env.reset(seed=0)
            env.step(0)
            env.step(1)
    assert listed(held(buffer)["steps"]) == [2, 1, 2, 1]


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("envs", [1, 3])
def test_the_python_work_of_a_drain_does_not_grow_with_the_steps(envs):
    def calls(steps):
        with Inbox(make_replay("numba", 8192, num_envs=envs, priority=proportional())) as inbox:
            writer, ones = inbox.writer(), np.ones(envs)
            for t in range(steps):
                writer.add(t * ones, ones, ones, (t + 1) * ones, t % 5 == 0, where=t % 5 != 3, priority=1.0)
                if t % 5 == 0:
                    writer.end_episode()  # as record does on each reset
            return python_calls(inbox.drain)

    calls(20)
    assert calls(1000) < 1.5 * calls(20)


def test_when_more_arrives_than_the_buffer_holds_the_newest_steps_of_every_env_stay():
    buffer = make_replay("numba", 6, num_envs=2)
    with Inbox(buffer) as inbox:
        writer = inbox.writer()
        for t in range(20):
            writer.add([t, t], [0, 1], [0, 0], [t + 1, t + 1], False)
        assert inbox.drain() == 40
    assert sorted(held(buffer)["obs"]) == [17, 17, 18, 18, 19, 19]


@pytest.mark.parametrize("steps", [1, 6])  # which `drain` moves slot by slot, and env by env
def test_records_with_an_env_axis_arrive_as_their_envs_sequences(backend, steps):
    fields = {"x": Field((), "int64"), "is_first": Field((), "bool", default=False)}
    buffer = fastbuf.Buffer(99, fields, num_envs=4, priority=proportional(), backend=backend, output="numpy")
    with Inbox(buffer) as inbox, inbox.writer([3, 1]) as pair, inbox.writer(2) as single:
        assert (pair.env_ids, pair.num_envs, single.num_envs) == ([3, 1], 2, None)
        for t in range(steps):
            pair.add(x=[300 + t, 100 + t], is_first=[t == 0] * 2, priority=[3, 1])
            single.add(x=200 + t, priority=2)
        assert inbox.drain() == 3 * steps
        pair.add(x=[100 + steps], env_ids=[1], priority=1)
        pair.add(x=[300 + steps, 0], where=[True, False], priority=3)
        pair.extend(x=[101 + steps, 102 + steps], env_id=1, priority=1)
        with pytest.raises(ValueError, match="env_id"):
            pair.extend(x=[0], env_id=2)
        with pytest.raises(ValueError, match="already has a writer"):
            inbox.writer(3)
        assert inbox.drain() == 4
    x, envs = listed(buffer.column("x")), listed(buffer.column("env_id"))
    assert [value // 100 for value in x] == envs == listed(buffer.priorities(buffer.ids()))
    for env, count in ((1, steps + 3), (2, steps), (3, steps + 1)):
        window = buffer.get_sequences(x.index(100 * env), count, boundary="inside")
        assert window.x.tolist() == list(range(100 * env, 100 * env + count))
        assert window.is_first.tolist() == [env != 2] + [False] * (count - 1)
