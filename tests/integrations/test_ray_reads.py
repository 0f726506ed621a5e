"""The options of reads, windows, samplers and mixes, on shards in this process and against one big buffer."""

import pickle
import threading
from itertools import islice
from operator import itemgetter

import numpy as np
import pytest
from ray_support import (
    NESTED,
    NUMBER,
    OBS,
    LocalBuffer,
    assert_draws_as,
    assert_same_batch,
    assert_same_rows,
    assert_windows_as,
    feed_big,
    filled,
    fits,
    ids_by_action,
    in_big,
    numbered_buffer,
    walk,
)
from support import assert_same, host, proportional, term_steps

import fastbuf
from fastbuf import EmptyBufferError, Field, Mix, Prioritized, Terms
from fastbuf.integrations.ray import ShardLostWarning, numbering, shard
from fastbuf.nesting import map_leaves
from fastbuf.parallel import prefetch
from fastbuf.samplers import Decay, Distinct, Fresh, PerEnv, Recent

DERIVED = ["env_id", "timestep", "return_to_go"]


def uneven(**options):
    """Return two shards with the actions 0 to 9 and 100 to 129, in one episode each."""
    buffer = numbered_buffer(LocalBuffer, **options)
    walk(buffer.writer(0), range(10))
    walk(buffer.writer(1), range(100, 130))
    return buffer


def assert_uniform(drawn, among):
    assert set(drawn.flat) == set(among)
    assert fits(np.searchsorted(among, drawn.reshape(-1)), np.ones(len(among)))


def test_get_takes_the_options_of_one_buffer(backend):
    buffer, big = filled(Prioritized(), backend)
    ids = ids_by_action(buffer)[::-1][:60].reshape(5, 12)
    padded = np.where(ids % 4, ids, -1)
    for some, options in [
        (ids, {"fields": ["obs", *DERIVED], "n_step": 2}),
        (ids[0, 0], {"fields": []}),
        (padded, {"pad": True}),
        (padded, {"pad": True, "fields": ["reward", *DERIVED]}),
        (np.array([-1]), {"pad": True}),
    ]:
        expected = big.get(in_big(buffer, big, some), **options)
        assert_same_batch(buffer, big, buffer.get(some, **options), expected)
        out = buffer.get(np.full_like(some, ids[1, 1]), **options)
        assert buffer.get(some, out=out, **options) is out
        assert_same_batch(buffer, big, out, expected)
    held = in_big(buffer, big, buffer.ids())
    for name in ("obs", "reward", *DERIVED):
        assert_same(buffer.column(name), map_leaves(lambda leaf: leaf[held], big.column(name)))


def test_a_shaped_batch_counts_as_so_many_calls(backend):
    buffer = numbered_buffer(
        LocalBuffer, priority=proportional(beta=0.1, beta_increment=0.1), backend=backend
    )
    for action in range(1, 21):
        walk(buffer.writer(action % 2), [action], priority=action)
    for beta, betas in ((None, np.arange(1, 7).reshape(2, 3, 1) / 10), (0.5, 0.5)):
        batch = buffer.sample((2, 3, 4), fields=["action"], beta=beta)
        assert set(batch) == {"action", "ids", "weight"}
        expected = (batch.action.min(-1, keepdims=True) / batch.action) ** betas
        np.testing.assert_allclose(batch.weight, expected, rtol=1e-6)
        assert buffer.beta == pytest.approx(1 if beta else 0.7)
    assert buffer.stats()["sampled"] == 48
    assert fits(buffer.sample((50, 100)).action.reshape(-1) - 1, np.arange(1.0, 21))


def test_only_the_wanted_fields_and_positions_travel(monkeypatch):
    buffer = LocalBuffer(100, Field((10_000,), "uint8"), NUMBER, num_envs=2, shards=2, output="numpy", seed=0)
    frames, sizes = np.zeros((21, 10_000), np.uint8), []
    for env in range(2):
        with buffer.writer(env) as writer:
            writer.extend(frames[:-1], range(20), np.ones(20), frames[1:], False)
        host_ = buffer.process(env).host

        def call(message, call=host_.call):
            sizes.append(len(pickle.dumps(answer := call(message))))
            return answer

        monkeypatch.setattr(host_, "call", call)

    def frames_sent(read):
        sizes.clear()
        read()
        return sum(sizes) // 10_000

    ids = buffer.ids()[::4]
    assert frames_sent(lambda: buffer.get(ids)) == 20
    assert frames_sent(lambda: buffer.sample(16, fields=["reward"])) == 0
    assert frames_sent(lambda: buffer.column("reward")) == 0
    assert frames_sent(lambda: buffer.get_sequences(ids, 5, fields={"obs": 2, "action": 5})) == 20
    assert frames_sent(lambda: buffer.get_sequences(ids, 5, last_obs=True)) == 60


WINDOWS = [
    {"boundary": "inside", "before": 2, "last_obs": True, "n_step": 2},
    {"boundary": "cross", "fields": ["action", *DERIVED]},
    {"boundary": "pad", "before": 1, "fields": {"obs": 2, "env_id": 3, "action": 4}},
    {"boundary": "edge", "before": 3, "fields": ["next_obs", *DERIVED]},
    {"boundary": "absorb", "last_obs": True},
]


@pytest.mark.parametrize("options", WINDOWS, ids=lambda options: options["boundary"])
@pytest.mark.parametrize("priority", [None, Prioritized(), Prioritized(normalize="buffer", floor=0.1)])
def test_windows_are_drawn_as_from_one_buffer(priority, options):
    assert_windows_as(*filled(priority), 4, **options)


@pytest.mark.parametrize("boundary", ["pad", "absorb"])
def test_a_stride_holds_on_every_shard(boundary):
    assert_windows_as(*filled(Prioritized()), 4, stride=3, boundary=boundary)
    buffer = filled(None)[0]
    for sampler in (Recent(200), Distinct()):
        batch = buffer.sample_sequences(8, 4, stride=3, boundary=boundary, sampler=sampler, fields=DERIVED)
        assert not (batch.timestep[:, 0] % 3).any()


def test_windows_follow_the_priorities_of_their_starts(backend):
    buffer, big = filled(Prioritized(normalize="buffer"), backend)
    assert_windows_as(buffer, big, 4, size=2000, **WINDOWS[0])
    # The least mass, and the largest, are those of rows that start no window.
    priorities = np.where(np.isin(ids_by_action(big), big.starts(4)), np.linspace(9, 1, len(big)), 0)
    priorities[-1] = 1e6
    for each in (buffer, big):
        each.update_priorities(ids_by_action(each), priorities)
    assert_windows_as(buffer, big, 4, size=2000, **WINDOWS[0])


@pytest.mark.parametrize("options", WINDOWS, ids=lambda options: options["boundary"])
def test_time_comes_first_in_any_shape(options):
    buffer, big = filled(None)
    options = options | {"time_major": True}
    batch = buffer.sample_sequences((2, 5), 4, **options)
    starts = batch.ids[:, options.get("before", 0)].copy()
    for ids in (starts, starts[0], starts[0, 0], starts[0, :0]):
        expected = big.get_sequences(in_big(buffer, big, ids), 4, **options)
        assert_same_batch(buffer, big, buffer.get_sequences(ids, 4, **options), expected)
    assert_same(batch, buffer.get_sequences(starts, 4, **options))
    assert buffer.sample_sequences((2, 5), 4, out=batch, **options) is batch
    assert_same(batch, buffer.get_sequences(batch.ids[:, options.get("before", 0)], 4, **options))


def test_a_batch_of_windows_is_one_call_to_each_shard():
    buffer = uneven()
    buffer.sample_sequences(32, 5)
    before = len(log := buffer.process(0).log)
    for _ in range(50):
        buffer.update_priorities(buffer.sample_sequences(32, 5).ids[:, 0], 1)
    assert 50 <= len(log) - before <= 54


def test_built_in_samplers(backend):
    buffer = uneven(backend=backend)
    rows, starts = [*range(10), *range(100, 130)], [*range(7), *range(100, 127)]

    def both(sampler, shape):
        windows = buffer.sample_sequences(shape, 4, sampler=sampler, fields=["action"])
        return buffer.sample(shape, sampler=sampler, fields=["action"]).action, windows.action[..., 0]

    for drawn, among in zip(both(Distinct(ignore_priorities=True), (100, 30)), (rows, starts), strict=True):
        assert all(len(set(minibatch)) == 30 for minibatch in drawn)
        assert_uniform(drawn, among)
    assert_uniform(both(Distinct(ignore_priorities=True), (500, 2))[0][:, 1], rows)
    for drawn, among in zip(both(PerEnv(ignore_priorities=True), (10, 200)), (rows, starts), strict=True):
        assert_uniform(drawn[:, :100], [action for action in among if action < 100])
        assert_uniform(drawn[:, 100:], [action for action in among if action >= 100])
    for newest, firsts in ((12, (4, 124)), (30, (0, 110)), (10**6, (0, 100))):
        for drawn, among in zip(
            both(Recent(newest, ignore_priorities=True), 2000), (rows, starts), strict=True
        ):
            assert_uniform(drawn, [action for action in among if action >= firsts[action >= 100]])


@pytest.mark.parametrize("added", [90, 100, 130, 200, 215])
def test_recent_starts_are_counted_in_a_ring_that_has_wrapped(added):
    buffer = numbered_buffer(LocalBuffer, 200, priority=None)
    for env, episode in enumerate((4, 50)):
        steps = np.arange(added)
        with buffer.writer(env) as writer:
            writer.extend(
                steps, steps + 1000 * env, np.ones(added), steps + 1, steps % episode == episode - 1
            )
    starts = buffer.get(buffer.starts(3)).action
    for each in (17, 70, 100):
        drawn = buffer.sample_sequences(3000, 3, sampler=Recent(2 * each, ignore_priorities=True)).action[
            :, 0
        ]
        assert_uniform(drawn, starts[starts % 1000 >= added - each])
        share = np.mean(starts[starts % 1000 >= added - each] < 1000)
        assert np.mean(drawn < 1000) == pytest.approx(share, abs=0.035)


def test_a_sampler_sees_rows_that_stay_until_they_are_gathered():
    buffer = numbered_buffer(LocalBuffer, 8, priority=Prioritized(beta=0, beta_increment=0.25))
    walk(writer := buffer.writer(0), range(4))

    def oldest(given, shape, random):
        assert given is buffer
        ids = given.ids()
        walk(writer, range(4, 12))  # as an actor may at any time
        assert given.column("action").tolist() == [0, 1, 2, 3]
        return ids.reshape(shape), np.full(shape, 0.5)

    batch = buffer.sample((2, 2), sampler=oldest)
    assert (batch.action.tolist(), batch.weight.tolist()) == ([[0, 1], [2, 3]], [[0.5, 0.5]] * 2)
    assert buffer.column("action").tolist() == [8, 9, 10, 11]
    assert (buffer.beta, buffer.stats()["sampled"]) == (0.5, 4)


def test_writers_wait_while_a_slow_sampler_holds_a_shard(monkeypatch):
    monkeypatch.setattr(shard, "_MOST_DEFERRED", 3)
    buffer, sent = numbered_buffer(LocalBuffer, timeout=0.05), []
    walk(writer := buffer.writer(0, chunk_size=1, max_in_flight=1), [0])

    def slow(given, shape, random):
        ids = given.ids()
        with pytest.raises(TimeoutError, match="sampler"):  # noqa: PT012
            for i in range(1, 50):
                writer.add(i, i, 1, i + 1, False)
                sent.append(i)
        return ids

    buffer.sample(1, sampler=slow)
    walk(writer, [5])
    assert (sent, buffer.column("action").tolist()) == ([1, 2, 3, 4], [0, 1, 2, 3, 4, 5])


def test_the_error_of_a_chunk_that_was_put_off_reaches_the_learner(monkeypatch):
    buffer = uneven()

    def full(*_, **__):
        raise MemoryError("no room")

    def sampler(given, shape, random):
        ids = given.ids()[:1]
        walk(buffer.writer(0), [10])
        return ids

    monkeypatch.setattr(buffer.process(0).host._shard._core.store, "add", full)
    buffer.sample(1, sampler=sampler)
    with pytest.raises(MemoryError, match="no room"):
        len(buffer)
    assert len(buffer) == 40


def failing(buffer, shape, random):
    buffer.ids()
    raise ValueError("of my own")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b: b.sample(2, fields=["other"]), ValueError, "fields names 'other'"),
        (lambda b: b.column("other"), ValueError, "no field 'other'"),
        (lambda b: b.get([-1]), IndexError, "pad=True"),
        (lambda b: b.get_sequences([-1], 2), IndexError, "id -1 is not held"),
        (lambda b: b.get_sequences([1, 59], 2, boundary="inside"), ValueError, "id 59 does not start 2"),
        (lambda b: b.sample_sequences(2, 31), EmptyBufferError, "No episode has 31 steps"),
        (lambda b: b.sample_sequences(2, 51), ValueError, "the smallest holds 50"),
        (
            lambda b: b.sample_sequences(2, 2, sampler=Fresh(ignore_priorities=True)),
            ValueError,
            "shards do not share",
        ),
        (
            lambda b: b.sample_sequences(2, 31, sampler=PerEnv(ignore_priorities=True)),
            EmptyBufferError,
            "Env 0 has no start",
        ),
        (
            lambda b: b.sample_sequences(2, 9, sampler=Recent(8, ignore_priorities=True)),
            EmptyBufferError,
            "newest 8 rows hold no",
        ),
        (lambda b: b.sample(41, sampler=Distinct(ignore_priorities=True)), EmptyBufferError, "fewer than 41"),
        (lambda b: b.sample(1, sampler=lambda *_: [999]), IndexError, "id 999 was never issued"),
        (lambda b: b.sample(2, sampler=lambda *_: [0]), ValueError, "sampler's ids have shape"),
        (lambda b: b.sample(2, sampler=failing), ValueError, "of my own"),
        (
            lambda b: b.sample(2, sampler=Recent(3, ignore_priorities=True), beta=1),
            ValueError,
            "Leave beta out",
        ),
        (lambda b: setattr(b, "alpha", -1), ValueError, "alpha"),
        (lambda b: setattr(b, "max_priority", -1), ValueError, "max_priority"),
        (lambda b: b.seed(-1), ValueError, "seed"),
        (lambda b: Mix([(b, 1), (b, 1), (b, 1, failing)]).sample(9), ValueError, "of my own"),
        (lambda b: Mix([(b, 1), (b, 1)]).update_priorities([0, 41], 5), IndexError, "id 41 was never issued"),
        (lambda b: fastbuf.Goals(b), TypeError, "ReplayBuffer"),
    ],
)
def test_a_refused_read_changes_nothing(call, error, words):
    buffer, twin = (uneven(priority=Prioritized(beta_increment=0.1)) for _ in range(2))
    assert len(buffer) == len(twin) == 40
    with pytest.raises(error, match=words):
        call(buffer)
    for each in (buffer, twin):
        walk(each.writer(0), [10])
    assert buffer.stats() | {"nbytes": 0} == twin.stats() | {"nbytes": 0}
    assert_same(buffer.priorities(buffer.ids()), twin.priorities(twin.ids()))
    for sampler in (None, Distinct(ignore_priorities=True)):
        assert_same(buffer.sample(20, sampler=sampler), twin.sample(20, sampler=sampler))


def test_an_env_without_rows_is_named_as_the_caller_knows_it(backend):
    buffer = numbered_buffer(LocalBuffer, num_envs=4, backend=backend)
    with pytest.raises(EmptyBufferError, match="is empty"):
        buffer.sample(4, sampler=Distinct(ignore_priorities=True))
    for env in range(3):
        walk(buffer.writer(env), [env])
    with pytest.raises(EmptyBufferError, match="Env 3 has no row"):
        buffer.sample(4, sampler=PerEnv(ignore_priorities=True))
    assert buffer.choices().draw((3,), np.random.default_rng(0), env_ids=[2, 0, 1]).tolist() == [1, 0, 2]


def draws_of(buffer):
    len(buffer)  # so that the learner knows the total
    return [
        buffer.sample(20, sampler=sampler).action.tolist()
        for sampler in (None, Distinct(ignore_priorities=True), Distinct(ignore_priorities=True))
    ]


def test_seeds_and_saves_fix_the_draws(tmp_path):
    buffer = uneven(checkpoint_dir=tmp_path)
    first = draws_of(buffer)
    assert first[1] != first[2]
    buffer.seed(5)
    assert draws_of(buffer) == draws_of(uneven(seed=5)) != first
    buffer.save()
    loaded = LocalBuffer.load(tmp_path)
    assert draws_of(loaded) == draws_of(buffer)
    assert loaded.stats()["sampled"] == buffer.stats()["sampled"] == 180
    buffer.seed()
    loaded.seed()
    assert draws_of(loaded) != draws_of(buffer)
    with pytest.raises(AttributeError, match=r"Call buffer.seed\(n\)"):
        buffer.seed = 3


def test_alpha_reaches_every_shard_and_outlasts_restarts_and_saves(tmp_path):
    buffer, big = filled(Prioritized(normalize="buffer"))
    buffer.alpha = big.alpha = 0.2
    assert (buffer.alpha, buffer.priority) == (0.2, big.priority)
    assert_draws_as(buffer, big, batches=3)

    buffer = numbered_buffer(LocalBuffer, checkpoint_dir=tmp_path)
    walk(buffer.writer(1), [0], priority=1e100)
    buffer.save()
    with pytest.raises(ValueError, match="would overflow"):
        buffer.alpha = 4
    assert (buffer.alpha, buffer.stats()["total_mass"]) == (1, 1e100)
    buffer.alpha = 0.5
    buffer.process(1).restart()
    with pytest.warns(ShardLostWarning):
        assert buffer.stats()["total_mass"] == pytest.approx(1e50)
    buffer.save()
    assert LocalBuffer.load(tmp_path).alpha == 0.5


@pytest.mark.parametrize("assigned", [0.25, 0])
def test_an_assigned_max_priority_is_that_of_new_rows_in_every_shard(assigned):
    buffer = numbered_buffer(LocalBuffer)
    walk(buffer.writer(0), [0], priority=50)
    assert (len(buffer), buffer.max_priority) == (1, 50)
    buffer.max_priority = assigned
    for env in range(2):
        walk(buffer.writer(env), [1])
    assert (buffer.max_priority, buffer.priorities(buffer.ids()).tolist()) == (
        assigned,
        [50, *[assigned] * 2],
    )


@pytest.mark.parametrize(
    ("priority", "names"),
    [
        (None, "alpha max_priority compress capacity num_envs shards backend timeout device"),
        (Prioritized(initial="held"), "max_priority eps"),
    ],
)
def test_an_assignment_that_would_have_no_effect_is_refused(priority, names):
    buffer = numbered_buffer(LocalBuffer, priority=priority)
    assert hasattr(buffer, "alpha") == hasattr(buffer, "max_priority") == bool(priority)
    for name in [*names.split(), "n_steps"]:
        before = getattr(buffer, name, None)
        with pytest.raises(AttributeError, match=name):
            setattr(buffer, name, 5)
        assert getattr(buffer, name, None) == before


@pytest.mark.parametrize("time_major", [False, True])
def test_shards_are_a_part_of_a_mix(backend, time_major):
    buffer, _ = filled(Prioritized())
    other = fastbuf.ReplayBuffer(99, OBS, NUMBER, **NESTED, backend=backend, output="numpy", num_envs=1)
    with pytest.raises(EmptyBufferError, match="Part 1"):
        Mix(
            [(buffer, 1), (LocalBuffer(9, OBS, NUMBER, **NESTED, num_envs=1, shards=1, output="numpy"), 1)]
        ).sample(2)
    feed_big(other, [0], 30, 9)
    for parts in ([buffer, other], [other, buffer]):
        mix, ours = Mix([(part, 3 if part is buffer else 1) for part in parts]), parts.index(buffer)
        batch = host(mix.sample((2, 20), fields=["obs", "reward", "env_id"]))
        own = batch.pop("source") == ours
        assert own.sum(1).tolist() == [15, 15]
        rows = map_leaves(itemgetter(own), batch)
        expected = host(buffer.get(rows["ids"] // 2, fields=["obs", "reward", "env_id"]))
        assert_same(rows, expected | {"ids": rows["ids"], "weight": rows["weight"]})

        batch = mix.sample_sequences(8, 3, boundary="pad", time_major=time_major)
        ids, actions = (array.T if time_major else array for array in (batch.ids, batch.action))
        own = batch.source == ours
        assert own.sum() == 6
        assert_same(actions[own], buffer.get_sequences(ids[own, 0] // 2, 3).action)
        mix.update_priorities(ids[:, 0], 70 + ours)
        assert set(buffer.ids()[buffer.priorities(buffer.ids()) == 70 + ours]) == set(ids[own, 0] // 2)


@pytest.mark.with_torch
@pytest.mark.parametrize("output", ["torch", "jax"])
def test_windows_and_mixes_arrive_in_other_libraries(output):
    pytest.importorskip(output)
    buffer, big = filled(Prioritized(), output=output)
    for source in (buffer, Mix([(buffer, 1)]), Mix([(buffer, 1, Distinct(ignore_priorities=True))])):
        batch = source.sample_sequences(6, 3, before=1, time_major=True)
        assert type(batch.reward).__module__.startswith(output)
        expected = big.get_sequences(in_big(buffer, big, batch.ids[1]), 3, before=1, time_major=True)
        assert_same(host(batch.obs), expected.obs)
        source.update_priorities(batch.ids[1], batch.weight)


def test_the_ids_of_a_loaded_buffer_fit_a_mix(tmp_path, monkeypatch):
    numbered_buffer(LocalBuffer, checkpoint_dir=tmp_path).save()
    monkeypatch.setattr(numbering.secrets, "randbelow", lambda bound: bound - 1)
    buffer = LocalBuffer.load(tmp_path)
    walk(buffer.writer(1), [7])
    mix = Mix([(buffer, 1)] * 16)
    batch = mix.sample(16)
    assert set(batch.ids // 16) == set(buffer.ids())
    mix.update_priorities(batch.ids, 3)
    assert buffer.priorities(buffer.ids()).tolist() == [3]
    with pytest.raises(ValueError, match="more than 16 parts"):
        Mix([(buffer, 1)] * 17)


def test_prefetch():
    buffer = uneven()
    with prefetch(
        buffer, (2, 4), length=3, sampler=PerEnv(ignore_priorities=True), fields=["env_id"]
    ) as batches:
        assert next(batches).env_id[..., 0].tolist() == [[0, 0, 1, 1]] * 2
    with prefetch(buffer, 8) as batches:
        batch = next(batches)
        assert_same(batch.action, buffer.get(batch.ids).action)


def test_an_update_of_fields_does_not_wait_for_another_threads_draw():
    buffer = uneven()
    ids = buffer.ids()[:1]
    with buffer._core.lock:
        thread = threading.Thread(target=buffer.update, args=(ids,), kwargs={"reward": [4]})
        thread.start()
        thread.join(20)
        assert not thread.is_alive()
    assert buffer.get(ids).reward.tolist() == [4]


def test_from_env():
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 4)
    buffer = LocalBuffer.from_env(envs, 100, shards=2, output="numpy")
    assert (buffer.num_envs, buffer.fields) == (
        4,
        fastbuf.ReplayBuffer.from_env(envs, 9, output="numpy").fields,
    )
    assert (
        LocalBuffer.from_env(gym.make("CartPole-v1"), 100, num_envs=6, shards=2, output="numpy").num_envs == 6
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 100])
@pytest.mark.parametrize("envs", [3, [0, 3]])
def test_extend_adds_what_one_buffers_does(envs, chunk_size):
    options = {"num_envs": 4, "priority": Prioritized(), "extras": {"note": Field(default=7)}, "n_step": 50}
    buffer = LocalBuffer(400, NUMBER, NUMBER, shards=2, output="numpy", **options)
    big = fastbuf.ReplayBuffer(400, NUMBER, NUMBER, output="numpy", **options)
    writer, own = buffer.writer(envs, chunk_size=chunk_size), np.size(envs) - 1
    for first, stop, more in [
        (0, 20, {"priority": 0.5}),
        (20, 20, {}),
        (20, 23, {"note": [1, 2, 3]}),
        (23, 50, {}),
    ]:
        steps = np.arange(first, stop)
        for each, env in ((writer, own), (big, 3)):
            if first == 23:
                each.end_episode()
            each.extend(steps, steps, steps / 2, steps + 1, steps == 9, env_id=env, **more)
    steps = np.arange(30)
    with pytest.raises(ValueError, match="priority must be finite"):  # in the last of many chunks
        writer.extend(steps, steps, steps, steps + 1, False, priority=[*steps[1:], np.nan])
    with pytest.raises(ValueError, match="env_id"):
        writer.extend(steps, steps, steps, steps + 1, False, env_id=own + 1)
    writer.add(*np.broadcast_arrays(50, 50, 1, 51, False, envs)[:5], where=np.equal(envs, 3))
    big.add([50], [50], [1], [51], [False], env_ids=[3])
    writer.close()
    assert_same_rows(buffer, big)


def test_extend_that_times_out_adds_nothing():
    buffer, steps = numbered_buffer(LocalBuffer), np.arange(10)
    writer = buffer.writer(0, chunk_size=2, max_in_flight=1)
    buffer.process(0).stalled = True
    writer.extend(steps, steps, steps, steps + 1, False)
    with pytest.raises(TimeoutError):
        writer.extend(steps + 10, steps + 10, steps, steps + 11, False)
    buffer.process(0).stalled = False
    writer.close()
    assert buffer.column("action").tolist() == list(range(10))


@pytest.mark.parametrize("length", [1, 8])
def test_decay_ages_a_shards_rows_in_proportion_to_its_envs(length):
    batch = uneven().sample_sequences(20_000, length, sampler=Decay(12, ignore_priorities=True))
    first, second = np.arange(11 - length), np.arange(100, 131 - length)
    ages = 2 * np.concatenate([9 - first, 129 - second])
    assert fits(np.concatenate([first, second]).searchsorted(host(batch.action)[:, 0]), 0.5 ** (ages / 12))


@pytest.mark.parametrize("store_as", [None, "float16"])
def test_shards_take_terms_and_give_leaves_and_positions(backend, store_as, tmp_path):
    terms, flat = Terms([3, 1, 2], [3, 1, 2]), Field((14,))
    spaces = (200, {"policy": flat, "time": Field()}, Field((), "int64"))
    options = {"num_envs": 4, "frame_stack": {"policy": terms}, "store_as": store_as, "output": "numpy"}
    buffer = LocalBuffer(*spaces, shards=2, backend=backend, checkpoint_dir=tmp_path, **options)
    big, writer = fastbuf.ReplayBuffer(*spaces, **options), buffer.writer(range(4))
    for t, (obs, _, reward, next_obs, ended) in enumerate(islice(term_steps(terms, 4), 30)):
        obs, next_obs = ({"policy": x, "time": np.full(4, t + k)} for k, x in enumerate([obs, next_obs]))
        for each in (writer, big):
            each.add(obs, 4 * t + np.arange(4), reward, next_obs, ended)
    writer.flush()
    buffer.save()
    fields = {"obs/policy": [1, -1], "next_obs": [0], "env_id": [2, -1], "action": None}
    read = {"before": 1, "boundary": "pad", "fields": fields}
    for each in (buffer, LocalBuffer.load(tmp_path, backend=backend)):
        batch = host(each.sample_sequences(40, 3, **read))
        expected = host(big.get_sequences(batch["action"][:, 1], 3, **read))
        assert_same(batch, expected | {"ids": batch["ids"]})
        assert each.stats()["pooled"] == big.stats()["pooled"]
        assert_same(each.column("obs/time")[each.column("action").argsort()], big.column("obs/time"))


def test_a_shard_ages_rows_in_the_order_of_their_adds():
    buffer = LocalBuffer(4000, Field(), Field((), "int64"), num_envs=8, shards=2, output="numpy", seed=0)
    with buffer.writer(range(8)) as writer:
        for t in range(256):
            writer.add(np.full(8, t), 8 * t + np.arange(8), np.zeros(8), np.full(8, t + 1), False)
    assert_uniform(buffer.sample(5000, sampler=Recent(96)).action, np.arange(2048 - 96, 2048))
    ages = 255 - buffer.sample(20_000, sampler=Decay(16)).action // 8
    assert fits(np.minimum(ages, 15), np.append(0.5 ** (np.arange(15) / 2), 0.5**7.5 / (1 - 0.5**0.5)))
