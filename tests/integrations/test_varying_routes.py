"""Values of varying length through `record`, inboxes and shards give what `add` gives."""

import copy
import multiprocessing

import numpy as np
import pytest
from ray_support import LocalBuffer
from support import assert_same, assert_same_state, held, host, make_buffer, make_replay

import fastbuf
from fastbuf import Field, Mix
from fastbuf.parallel import Inbox

gym = pytest.importorskip("gymnasium")
spaces = gym.spaces

OBS = spaces.Dict(
    graph=spaces.Graph(spaces.Box(0, 1, (2,), np.float64), spaces.Discrete(3)),
    pair=spaces.Tuple([spaces.Text(6, min_length=0), spaces.Discrete(5)]),
    points=spaces.Sequence(spaces.Box(0, 1, (3,)), stack=True),
    tokens=spaces.Sequence(spaces.Discrete(9)),
)
ACTION = spaces.Sequence(spaces.Discrete(4), stack=True)


class Varying(gym.Env):
    """It keeps its own steps, and ends an episode after 1 to 4."""

    def __init__(self, seed=0, space=OBS):
        self.observation_space, self.action_space, self.steps = copy.deepcopy(space), ACTION, []
        self.observation_space.seed(seed)
        self.rng = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.obs, self.left = self.observation_space.sample(), self.rng.integers(1, 5)
        return self.obs, {}

    def step(self, action):
        before, self.obs, self.left = self.obs, self.observation_space.sample(), self.left - 1
        self.steps.append((before, action, 1.0, self.obs, self.left == 0))
        return self.obs, 1.0, bool(self.left == 0), False, {}


def played(seed, count):
    env = Varying(seed)
    while len(env.steps) < count:
        env.reset()
        while not env.step(np.arange(len(env.steps) % 3))[2]:
            pass
    return env.steps[:count]


def columns(steps):
    """As a vector env batches them."""
    obs, action, reward, next_obs, ended = zip(*steps, strict=True)
    obs, next_obs = (
        gym.vector.utils.concatenate(OBS, side, gym.vector.utils.create_empty_array(OBS, len(steps)))
        for side in (obs, next_obs)
    )
    return obs, action, reward, next_obs, ended


def test_spaces_become_fields():
    fields = make_replay("numba", 4, OBS, ACTION).fields
    assert fields["obs"]["pair"] == (Field((), "str"), Field((), "int64"))
    assert (fields["obs"]["points"], fields["action"]) == (Field((None, 3)), Field((None,), "int64"))
    assert (fields["obs"]["graph"].nodes, fields["obs"]["graph"].edges) == (
        Field((None, 2)),
        fields["action"],
    )
    for space in (spaces.Sequence(OBS), spaces.Sequence(spaces.Text(3))):
        with pytest.raises(ValueError, match="The items of obs must be arrays of one shape"):
            make_replay("numba", 4, space)


@pytest.mark.parametrize("space", [OBS, OBS["graph"], OBS["tokens"]], ids=["dict", "graph", "tokens"])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_record_stores_each_envs_own_steps(mode, space):
    subs = [Varying(seed, space) for seed in range(3 if mode else 1)]
    env = gym.vector.SyncVectorEnv([lambda x=x: x for x in subs], autoreset_mode=mode) if mode else subs[0]
    buffer = fastbuf.ReplayBuffer.from_env(env, 100, extras={"note": Field((), "str")}, output="numpy")
    env = fastbuf.record(env, buffer)
    env.reset()
    for _ in range(14):
        if env.step(env.action_space.sample(), note=["a"] * 3 if mode else "a")[2] is True:
            env.reset()
    for number, sub in enumerate(subs):
        own = make_replay("numba", 100, space, ACTION, extras={"note": Field((), "str")}, gamma=0.99)
        for step in sub.steps:
            own.add(*step, note="a")
        ids = buffer.ids()[buffer.column("env_id") == number]
        assert_same(buffer.get(ids), held(own) | {"ids": ids})
    assert buffer.stats()["breaks"] == 0


def test_record_refuses_a_buffer_for_another_space():
    with pytest.raises(ValueError, match=r"obs: the buffer has Field\(\(None, 2\)"):
        fastbuf.record(Varying(space=OBS["graph"]), make_replay("numba", 4, Field((None, 2)), ACTION))


def test_an_inbox_passes_them_on_however_they_are_sent():
    fed, direct = (make_replay("numba", 400, OBS, ACTION, num_envs=2) for _ in range(2))
    first, second = iter(played(0, 200)), iter(played(1, 200))
    with Inbox(fed, ring_size=5, value_bytes=9001) as inbox, inbox.writer() as writer:
        for turn in range(20):
            both, run = columns([next(first), next(second)]), columns([next(second), next(second)])
            calls = [("add", both, {"where": [turn % 3 > 0, True]}), ("extend", run, {"env_id": 1})]
            for method, step, options in [*calls, ("add", columns([next(first)]), {"env_ids": [0]})]:
                for each in (writer, direct):
                    getattr(each, method)(*step, **options)
                inbox.drain()
    assert_same_state(fed, direct)


def send_texts(writer):
    with writer:
        writer.extend(text=[str(n) * (n % 20) for n in range(300)])
        for n in range(300, 600):
            writer.add(text=str(n) * (n % 20))


def test_a_writer_in_another_process_waits_for_room():
    buffer = make_buffer("numba", 600, {"text": Field((), "str")})
    with Inbox(buffer, value_bytes=500, warmup=600, timeout=60) as inbox:
        process = multiprocessing.get_context("spawn").Process(target=send_texts, args=(inbox.writer(),))
        process.start()
        inbox.drain()
        process.join()
    assert buffer.column("text").strings() == [str(n) * (n % 20) for n in range(600)]


def test_a_writer_refuses_what_has_no_room():
    buffer = make_buffer("numba", 8, {"text": Field((), "str")})
    with Inbox(buffer, value_bytes=10, timeout=0) as inbox, inbox.writer() as writer:
        with pytest.raises(ValueError, match="Pass a larger value_bytes"):
            writer.extend(text=["fits", "is far too long"])
        writer.add(text="seven 7")
        with pytest.raises(TimeoutError, match="raise value_bytes"):
            writer.add(text="four")
        inbox.drain()
        writer.add(text="ten ten 10")
    assert buffer.column("text").strings() == ["seven 7", "ten ten 10"]


def test_shards_give_what_one_buffer_gives():
    one = make_replay("numba", 100, OBS, ACTION, num_envs=2, n_step=2)
    options = {"num_envs": 2, "shards": 2, "n_step": 2, "gamma": 0.5, "output": "numpy", "seed": 0}
    with LocalBuffer(100, OBS, ACTION, **options) as sharded:
        with sharded.writer([0, 1], chunk_size=7) as writer:
            for both in zip(played(0, 15), played(1, 15), strict=True):
                for each in (writer, one):
                    each.add(*columns(both))

        def assert_as(batch, expected):
            assert_same(batch, host(expected) | {"ids": batch.ids})

        # Each shard has one env, so their ids take turns just as those of the one buffer do.
        own = dict(zip(sharded.ids().tolist(), [*range(0, 30, 2), *range(1, 30, 2)], strict=True))
        local = np.vectorize(own.get)
        assert_as(batch := sharded.sample((2, 9)), one.get(local(batch.ids)))
        assert_as(sharded.get([-1, batch.ids[0, 0]], pad=True), one.get([-1, own[batch.ids[0, 0]]], pad=True))
        batch = sharded.sample_sequences(5, 3, boundary="pad", time_major=True)
        assert_as(batch, one.get_sequences(local(batch.ids[0]), 3, boundary="pad", time_major=True))
        for name in ("obs", "obs/graph", "action"):
            expected = one.get(local(sharded.ids()))
            assert_same(sharded.column(name), expected.obs["graph"] if "/" in name else expected[name])
        batch = Mix([(sharded, 1), (one, 1)]).sample(12)
        ids = [own[i // 2] if i % 2 == 0 else i // 2 for i in batch.ids]
        assert_same(batch.next_obs, one.get(ids).next_obs)
        with pytest.raises(ValueError, match="action varies in length"):
            sharded.update(sharded.ids()[:1], action=[[1]])
