"""`sampler=`: the built-in ones, one's own, and bad ones."""

import copy
import importlib
import pickle
import re
from functools import partial
from operator import itemgetter

import numpy as np
import pytest
from model import map_leaves
from support import assert_same, held, host, listed, make_buffer, make_replay, played, proportional
from test_frequencies import fits
from test_hindsight import GOALS, reached, walk

import fastbuf
from fastbuf import EmptyBufferError, Field, Goals, Hindsight, Mix
from fastbuf._core import core_of
from fastbuf.parallel import prefetch
from fastbuf.samplers import Distinct, Fresh, PerEnv, Recent

ANYWAY = {"ignore_priorities": True}
BUILT_IN = pytest.mark.parametrize(
    "sampler", [Recent(30, **ANYWAY), Distinct(**ANYWAY), PerEnv(**ANYWAY)], ids=repr
)
LENGTHS = pytest.mark.parametrize("length", [None, 3], ids=["rows", "sequences"])


def drawn(buffer, shape, sampler, length=None):
    if length is None:
        return host(buffer.sample(shape, sampler=sampler, fields=[]).ids)
    return host(buffer.sample_sequences(shape, length, sampler=sampler, fields=[]).ids)[..., 0]


def is_uniform(ids, among):
    return set(ids.flat) == set(among) and fits(np.searchsorted(among, ids.ravel()), np.ones(len(among)))


@LENGTHS
def test_draws_are_uniform_whatever_the_priorities(backend, length):
    buffer = played(backend, 60, priority=proportional())
    buffer.update_priorities(buffer.ids(), np.arange(60))
    ids, choices = host(buffer.ids()), host(buffer.starts(length or 1))
    recent = Recent(25, **ANYWAY)
    assert is_uniform(drawn(buffer, 3000, recent, length), choices[choices >= ids[-25]])
    recent.newest = 10**12
    assert is_uniform(drawn(buffer, 3000, recent, length), choices)
    blocks, envs = (
        drawn(buffer, 3000, PerEnv(**ANYWAY), length).reshape(3, -1),
        host(buffer.get(choices).obs)[:, 0],
    )
    for env, block in enumerate(blocks):
        assert is_uniform(block, choices[envs == env])
    calls = drawn(buffer, (1000, 8), Distinct(**ANYWAY), length)
    assert {len(set(call)) for call in calls} == {8}
    assert [is_uniform(calls[:, place], choices) for place in (0, 7)] == [True, True]
    assert sorted(drawn(buffer, len(choices), Distinct(**ANYWAY), length)) == listed(choices)


@pytest.mark.parametrize("make", [partial(Recent, 30), Distinct, PerEnv, Fresh], ids=["r", "d", "p", "f"])
def test_priorities_are_ignored_only_when_asked(backend, make):
    buffer, twin = (played(backend, priority=proportional(beta_increment=0.1)) for _ in range(2))
    sampler, allowed = make(), make(**ANYWAY)
    mix = Mix([(buffer, 1), (buffer, 1, changed := make(**ANYWAY))])
    changed.ignore_priorities = False
    calls = [
        lambda: buffer.sample_sequences(6, 2, sampler=sampler),
        lambda: buffer.sample_sequences(6, 2, sampler=lambda *given: sampler(*given)),
        lambda: Mix([(buffer, 1, sampler)]),
        lambda: mix.sample_sequences(6, 2),
        lambda: pickle.loads(pickle.dumps(mix)).sample_sequences(6, 2),
    ]
    if make is not Fresh:
        calls += [lambda: buffer.sample(6, sampler=sampler), lambda: Goals(buffer).sample(6, sampler=sampler)]
    pickle.loads(pickle.dumps(mix))
    for call in calls:
        with pytest.raises(ValueError, match=re.escape(f"pass {allowed!r}")):
            call()
    assert "ignore_priorities=True" in repr(allowed)
    assert_same(drawn(buffer, 6, copy.deepcopy(allowed), 2), drawn(twin, 6, allowed, 2))
    with pytest.raises(TypeError, match="ignore_priorities"):
        make(ignore_priorities="False")


def rare_starts(backend, envs):
    """Yield one buffer as it wraps. Env 0 has few starts of three steps, and any other has many."""
    buffer, rng = make_replay(backend, 512, num_envs=envs), np.random.default_rng(1)
    for turn in range(7):
        for env in range(envs):
            t = np.arange(90 + 7 * env + 20 * turn)
            ends = (t < 40) | (t > 43) if env == 0 else (t == t[-1]) | (rng.random(len(t)) < 0.3)
            buffer.extend(t, t, t, t + 1, ends, env_id=env)
        yield buffer


@pytest.mark.parametrize("envs", [1, 2])
def test_rare_starts_are_drawn_uniformly(backend, envs):
    for buffer in rare_starts(backend, envs):
        starts, ids = host(buffer.starts(3)), host(buffer.ids())
        own = starts[host(buffer.get(starts, fields=["env_id"]).env_id) == 0]
        assert is_uniform(drawn(buffer, 400 * envs, PerEnv(), 3)[:400], own)
        if envs == 1:
            for newest in (len(ids), ids[-1] - own[-2] + 1):
                assert is_uniform(drawn(buffer, 400, Recent(newest), 3), own[own > ids[-1] - newest])
            with pytest.raises(EmptyBufferError):
                drawn(buffer, 1, Recent(ids[-1] - own[-1]), 3)


@pytest.mark.parametrize(("boundary", "stride"), [("absorb", 1), ("absorb", 2), ("pad", 50), ("cross", 50)])
def test_rare_starts_of_an_env_are_found_up_to_its_oldest_and_newest_step(backend, boundary, stride):
    buffer, options = make_replay(backend, 500, num_envs=2), {"boundary": boundary, "stride": stride}
    for _ in range(4):
        t = np.arange(4)
        buffer.extend(t, t, t, t + 1, t == 3, env_id=1)
        t = np.arange(206)  # only the ends of these terminate
        cut = (t > 2) & (t < 203) if boundary == "absorb" else t < 0
        buffer.extend(t, t, t, t + 1, (t == 2) | (t == 205), cut, env_id=0)
        starts = host(buffer.starts(4, **options))
        ids = host(buffer.sample_sequences(1200, 4, sampler=PerEnv(), fields=[], **options).ids)[:600, 0]
        assert is_uniform(ids, starts[host(buffer.get(starts, fields=["env_id"]).env_id) == 0])


@pytest.mark.parametrize("envs", [1, 2])
def test_both_backends_draw_the_same_rare_starts(cupy, envs):
    for pair in zip(rare_starts("cupy", envs), rare_starts("numba", envs), strict=True):
        for sampler in (PerEnv(), Recent(400)):
            assert_same(*(drawn(buffer, 60, sampler, 3) for buffer in pair))


def test_a_draw_that_cannot_fit_is_refused_before_ids_are_chosen(backend, monkeypatch):
    buffer, t = make_replay(backend, 2000, Field(512)), np.arange(2000)
    buffer.extend(np.zeros((2000, 512)), t, t, np.zeros((2000, 512)), t % 1000 == 999)
    calls, reader = [], type(core_of(buffer).store.reader)
    buffer.episodes()
    monkeypatch.setattr(reader, "read", lambda *_: calls.append("read"))
    for sampler in (Recent(2000), lambda *_: calls.append("sampler")):
        with pytest.raises(MemoryError, match="fewer"):
            buffer.sample_sequences(10**7, 900, sampler=sampler)
    for shape, replace in [(10**7, True), ((5 * 10**6, 2), False)]:
        with pytest.raises(MemoryError, match="fewer"):
            buffer.sample_episodes(shape, replace=replace)
    assert not calls


def test_a_large_draw_of_episodes_is_uniform():
    buffer = played("numba")
    table = buffer.episodes()
    for shape, replace in [((3, 12_000), True), ((5000, 4), False)]:
        firsts = buffer.sample_episodes(shape, replace=replace, fields=iter(["action"])).action[..., 0]
        assert is_uniform(firsts, table.first_id[table.complete])
    assert {len(set(call)) for call in firsts} == {4}


def test_envs_may_fall_out_of_step_and_back_into_it(backend):
    buffer, times = make_replay(backend, 12, num_envs=3), np.zeros(3, int)
    calls = [[0]] + [[0, 1, 2]] * 5 + [[0, 2]] + [[0, 1, 2]] * 5 + [[2, 1, 0]] * 5
    for env in np.concatenate(calls):  # so each step is once the oldest
        obs = 100 * env + times[env]
        buffer.add([obs], [0], [0], [obs + 1], False, env_ids=[env])
        times[env] += 1
        if times.all():
            ids = host(buffer.ids())
            held = host(buffer.get(ids).obs)
            for own, block in enumerate(drawn(buffer, 300, PerEnv()).reshape(3, -1)):
                assert set(block) == set(ids[held // 100 == own])
            history = host(buffer.sample_sequences(100, 1, before=4, boundary="pad", fields=["obs"]))
            expected = history["obs"][:, -1:] + np.arange(-4, 1)
            assert_same(history["valid"], np.isin(expected, held))
            assert listed(history["obs"][history["valid"]]) == listed(expected[history["valid"]])


def test_distinct_draws_every_order_equally_often(backend):
    buffer = make_buffer(backend)
    buffer.extend(x=np.zeros(5))
    orders, found = np.unique(drawn(buffer, (3000, 3), Distinct()), axis=0, return_inverse=True)
    assert len(orders) == 5 * 4 * 3
    assert fits(found.ravel(), np.ones(60))


@BUILT_IN
@LENGTHS
def test_both_backends_draw_the_same_ids(cupy, sampler, length):
    ours, theirs = played("cupy"), played("numba")
    for shape in (12, (3, 6), 30):
        assert_same(drawn(ours, shape, sampler, length), drawn(theirs, shape, sampler, length))


@BUILT_IN
@LENGTHS
def test_built_in_samplers_do_not_wait_for_the_gpu(request, cupy, sampler, length):
    if request.config.getoption("--gpu"):
        pytest.skip("only the emulator counts")
    buffer = played("cupy", output="cupy", priority=proportional(beta_increment=0.01))
    buffer.prepare_capture(pool="worst")  # so that adds have all the room they need
    step = [cupy.asarray(np.ones(shape, np.int32)) for shape in [(3, 3), 3, 3, (3, 3)]]
    where = cupy.asarray(np.array([True, False, True]))

    def train():
        buffer.add(*step, False, where=where)  # only the device now knows how many rows there are
        if length:
            return buffer.sample_sequences(6, length, sampler=sampler)
        return buffer.sample(6, sampler=sampler)

    train(), train()
    with importlib.import_module("emulator.counting").counts.during() as counts:
        train(), train()
    assert counts.syncs == 0 < counts.launches


def by_reward(buffer, shape, random):
    rewards = host(buffer.column("reward"))
    places = random.choice(len(rewards), shape, p=rewards / rewards.sum())
    return host(buffer.ids())[places], 1 / rewards[places]


@pytest.mark.parametrize("sampler", [Recent(30), Distinct(), PerEnv(), by_reward], ids=["r", "d", "p", "own"])
def test_draws_follow_the_seed_and_go_on_after_a_checkpoint(backend, sampler, tmp_path):
    buffer, before = played(backend), played(backend)
    first = drawn(buffer, 12, sampler)
    assert_same(drawn(before, 12, sampler), first)
    assert listed(drawn(played(backend, seed=1), 12, sampler)) != listed(first)
    buffer.save(tmp_path / "file")
    second = drawn(buffer, 12, sampler)
    assert listed(second) != listed(first)
    assert_same(drawn(fastbuf.load(tmp_path / "file", backend=backend), 12, sampler), second)
    assert buffer.stats()["sampled"] == 24


def test_a_sampler_may_weigh_and_may_use_the_buffers_own_rule(backend):
    buffer = played(backend, priority=proportional())
    batch = host(buffer.sample((2, 5), sampler=by_reward, n_step=1))
    assert_same(batch["weight"], 1 / batch["reward"])
    buffer.update_priorities(buffer.ids(), host(buffer.ids()) == 77)
    assert listed(drawn(buffer, 3, lambda b, shape, _: b.sample(shape, fields=[]).ids)) == [77] * 3


def test_a_sampler_may_return_tensors(backend, torch):
    def sampler(buffer, shape, random):
        return torch.full(shape, 77, dtype=torch.int32), torch.ones(shape, requires_grad=True).double() / 4

    batch = played(backend).sample(2, sampler=sampler)
    assert (listed(batch.action), listed(batch.weight)) == ([77, 77], [0.25, 0.25])


def raising(*_):
    raise ZeroDivisionError("its own words")


def returning(value):
    return lambda *_: value


GOOD = [100, 101]
BAD = {
    "short": (returning([100]), ValueError, r"shape \(1,\), but \(2,\)"),
    "a column": (returning(np.array([GOOD]).T), ValueError, r"shape \(2, 1\)"),
    "a number": (returning(100), ValueError, r"shape \(\)"),
    "nothing": (returning(None), TypeError, "returned None"),
    "floats": (returning(np.array([100.5, 1])), TypeError, "integers"),
    "a mask": (returning(np.ones(2, bool)), TypeError, "integers"),
    "evicted": (returning([100, 0]), IndexError, "id 0 "),
    "not yet added": (returning([100, 999]), IndexError, "id 999 "),
    "padding": (returning([100, -1]), IndexError, "-1"),
    "NaN": (returning((GOOD, [1, np.nan])), ValueError, "finite"),
    "too large": (returning((GOOD, [1, 1e300])), ValueError, "finite"),
    "negative": (returning((GOOD, [1, -1])), ValueError, "negative"),
    "one weight": (returning((GOOD, [1])), ValueError, "weights have shape"),
    "three items": (returning((GOOD, GOOD, GOOD)), ValueError, "shape"),
    "raises": (raising, ZeroDivisionError, "its own words"),
    "a class": (Distinct, TypeError, r"Distinct\(\)"),
    "a name": ("recent", TypeError, "fastbuf.samplers"),
}


@pytest.mark.parametrize("read", ["rows", "windows", "goals"])
def test_a_bad_sampler_gets_a_clear_error_and_changes_nothing(backend, read):
    buffer, twin = (played(backend, 60, priority=proportional(beta_increment=0.1)) for _ in range(2))
    draw = {
        "rows": lambda source, **options: source.sample(2, **options),
        "windows": lambda source, **options: source.sample_sequences(2, 3, boundary="pad", **options),
        "goals": lambda source, **options: Goals(source).sample(2, **options),
    }[read]
    out, expected = draw(buffer), draw(twin)
    for sampler, error, words in BAD.values():
        with pytest.raises(error, match=words):
            draw(buffer, sampler=sampler, out=out)
    with pytest.raises(ValueError, match="Leave beta out"):
        draw(buffer, sampler=Distinct(), beta=0.5)
    assert_same(out, expected)
    assert buffer.stats() == twin.stats()
    assert_same(draw(buffer), draw(twin))


def test_a_start_that_does_not_count_is_refused(backend):
    buffer, twin = played(backend), played(backend)
    out, expected = buffer.sample_sequences(2, 3), twin.sample_sequences(2, 3)
    ids = [listed(buffer.starts(3))[0], listed(buffer.ids())[-1]]
    with pytest.raises(ValueError, match="start"):
        buffer.sample_sequences(2, 3, sampler=returning(ids), out=out)
    assert_same(out, expected)
    assert_same(buffer.sample_sequences(9, 3), twin.sample_sequences(9, 3))


@pytest.mark.parametrize("sampler", [Recent(3), Distinct(), PerEnv(), by_reward], ids=["r", "d", "p", "own"])
def test_an_empty_buffer_says_so_whatever_the_sampler(backend, sampler):
    with pytest.raises(EmptyBufferError):
        played(backend, rounds=0).sample(3, sampler=sampler)


def test_what_a_built_in_sampler_cannot_do_is_refused_with_a_fix(backend):
    buffer = played(backend, pace=(1, 0))
    for size, sampler, error, words in [
        (61, Distinct(), EmptyBufferError, "fewer than 61"),
        (3, PerEnv(), ValueError, "multiple of num_envs"),
        (4, PerEnv(), EmptyBufferError, "(?i)env"),
        (4, Fresh(), ValueError, "sample_sequences"),
    ]:
        with pytest.raises(error, match=words):
            buffer.sample(size, sampler=sampler)
    assert buffer.stats()["sampled"] == 0


def test_hindsight_takes_the_options_of_sample(backend):
    buffer = walk(make_replay(backend, 32, GOALS), 0, 20)
    hindsight = Hindsight(buffer, reached, ratio=1, strategy="final")
    whole = host(hindsight.sample(20, sampler=returning(np.arange(20)), n_step=3))
    assert (whole["relabeled"].all(), whole["steps"].max(), buffer.n_step) == (True, 3, 1)
    for fields in (["obs"], ["reward", "next_obs"], ["discount", "timestep"], []):
        batch = None
        for _ in range(2):
            batch = hindsight.sample((2, 4), sampler=Recent(9), fields=fields, n_step=3, out=batch)
            assert (set(batch), batch.ids.min() >= 11) == ({*fields, "ids", "weight", "relabeled"}, True)
            expected = map_leaves(itemgetter(batch.ids), whole | {"timestep": np.arange(20)})
            assert_same(batch, {name: expected[name] for name in batch})
    with pytest.raises(ValueError, match="new goal"):
        hindsight.sample(2, fields=["return_to_go"])


def test_prefetch_takes_shapes_samplers_and_lengths(backend):
    buffer, twin = played(backend), played(backend)
    with prefetch(buffer, (2, 6), sampler=PerEnv(), fields=["obs"]) as batches:
        for _ in range(3):
            assert_same(next(batches), twin.sample((2, 6), sampler=PerEnv(), fields=["obs"]))
    buffer, twin, options = played(backend), played(backend), {"length": 3, "time_major": True}
    with prefetch(buffer, 4, sampler=Recent(50), **options) as batches:
        for _ in range(3):
            assert_same(next(batches), twin.sample_sequences(4, sampler=Recent(50), **options))


def records(backend, capacity=100):
    return make_buffer(
        backend, capacity, {"t": Field((), "int64"), "is_first": Field((), "bool")}, num_envs=2
    )


def advance(buffer, steps):
    for _ in range(steps):
        t = buffer.stats()["added"] // 2
        buffer.add(t=[t, t], is_first=[t % 5 == 0] * 2)


def test_fresh_gives_each_new_window_once_and_then_any(backend):
    buffer, fresh = records(backend), Fresh()
    advance(buffer, 7)
    assert listed(drawn(buffer, 3, fresh, 3)) == [0, 1, 6]
    advance(buffer, 2)
    twin, copied = pickle.loads(pickle.dumps((buffer, fresh)))
    ids = drawn(buffer, (2, 1000), fresh, 3)
    assert_same(drawn(twin, (2, 1000), copied, 3), ids)
    assert listed(ids[0, :3]) == [7, 12, 13]
    assert is_uniform(ids.ravel()[3:], np.arange(14))
    with pytest.raises(ValueError, match="Make a new one"):
        drawn(buffer, 1, fresh, 4)


def test_fresh_forgets_what_was_evicted_or_cleared(backend):
    buffer, fresh = records(backend, 12), Fresh()
    advance(buffer, 6)
    assert listed(drawn(buffer, 1, fresh, 3)) == [0]
    advance(buffer, 4)
    assert listed(drawn(buffer, 2, fresh, 3)) == [12, 13]
    buffer.clear()
    advance(buffer, 3)
    assert listed(drawn(buffer, 2, fresh, 3)) == [20, 21]
    advance(buffer, 50)
    assert listed(drawn(buffer, 4, fresh, 3)) == [114, 115, 120, 121]


@pytest.mark.parametrize("boundary", ["inside", "pad", "cross"])
def test_fresh_skips_no_step_after_a_clear_in_the_middle_of_a_window(backend, boundary):
    buffer, fresh = records(backend), Fresh()
    advance(buffer, 4)
    buffer.sample_sequences(2, 3, boundary=boundary, sampler=fresh)
    buffer.clear()
    advance(buffer, 9)
    batch = buffer.sample_sequences(6, 3, boundary=boundary, sampler=fresh)
    assert listed(batch.ids[:, 0]) == [8, 9, 14, 15, 20, 21]


def test_a_read_that_fails_after_fresh_has_chosen_changes_nothing(backend, monkeypatch):
    buffer, fresh = records(backend), Fresh()
    core, gather = core_of(buffer), core_of(buffer).gather

    def out_of_memory(plan, request, *rest):
        if request.shape:
            raise MemoryError
        return gather(plan, request, *rest)

    for length, expected in [(2, [0, 1, 6]), (3, [7, 12, 13])]:  # the first does not even fix the length
        advance(buffer, 6)
        with monkeypatch.context() as patch:
            patch.setattr(core, "gather", out_of_memory)
            with pytest.raises(MemoryError):
                drawn(buffer, 4, fresh, length)
        with pytest.raises(ZeroDivisionError):
            Mix([(buffer, 1, fresh), (buffer, 1, raising)]).sample_sequences(4, 3)
        assert listed(drawn(buffer, 3, fresh, 3)) == expected


def test_fresh_refuses_a_second_buffer(backend):
    buffer, other, fresh = records(backend), records(backend), Fresh()
    advance(buffer, 6), advance(other, 9)
    drawn(buffer, 1, fresh, 3)
    with pytest.raises(ValueError, match="another buffer"):
        drawn(other, 1, fresh, 3)
    assert listed(drawn(other, 2, copy.copy(fresh), 3)) == listed(drawn(buffer, 2, fresh, 3)) == [1, 6]


@pytest.mark.parametrize("boundary", ["inside", "pad", "cross", "absorb"])
def test_fresh_windows_tile_each_env_or_episode(backend, boundary):
    buffer = played(backend, 200)
    rows, expected = held(buffer), []
    for env in range(3):
        own = rows["obs"][:, 0] == env
        cuts = [] if boundary == "cross" else np.flatnonzero(rows["obs"][own, 2] == 0)[1:]
        runs = np.split(rows["ids"][own], cuts)
        for run in runs:
            padded = boundary == "pad" or (boundary == "absorb" and host(buffer.get(run[-1]).terminated))
            expected += listed(run[::3] if padded and run is not runs[-1] else run[:-2:3])
    batch = buffer.sample_sequences(len(expected), 3, boundary=boundary, sampler=Fresh())
    assert sorted(batch.ids[:, 0]) == sorted(expected)


def test_a_refused_call_takes_nothing_from_fresh(backend):
    buffer, fresh = records(backend), Fresh()
    advance(buffer, 2)
    with pytest.raises(EmptyBufferError):
        drawn(buffer, 2, fresh, 3)
    advance(buffer, 1)
    with pytest.raises(ValueError, match="out"):
        buffer.sample_sequences(2, 3, sampler=fresh, out=copy.copy(buffer.get([0])))
    assert listed(drawn(buffer, 2, fresh, 3)) == [0, 1]


@pytest.mark.parametrize(
    ("last", "error"), [(999, IndexError), (120, ValueError)], ids=["not held", "no start"]
)
def test_bad_ids_on_the_gpu_give_zeros_and_a_late_error(cupy, last, error):
    buffer, twin = (played("cupy", output="cupy") for _ in range(2))
    batch = host(buffer.sample_sequences(2, 3, sampler=returning(cupy.asarray(np.array([100, last])))))
    assert (batch["ids"][0, 0], listed(batch["ids"][1]), batch["obs"][1].any()) == (100, [-1] * 3, False)
    with pytest.raises(error, match="zeros"):
        buffer.check()
    assert_same(buffer.sample(9), twin.sample(9))


def test_a_subclass_of_a_built_in_sampler_draws_in_its_own_way(backend):
    class Sorted(Distinct):
        def __call__(self, buffer, shape, random):
            return np.sort(host(super().__call__(buffer, shape, random)))

    buffer = played(backend, 60)
    assert listed(drawn(buffer, 60, Sorted())) == listed(buffer.ids())


def test_distinct_takes_several_blocks_for_a_large_draw(cupy):
    ours, theirs = (make_buffer(backend, 3000) for backend in ("cupy", "numba"))
    ours.extend(x=np.zeros(2600)), theirs.extend(x=np.zeros(2600))
    for shape in (2600, (2, 1500)):
        assert_same(drawn(ours, shape, Distinct()), drawn(theirs, shape, Distinct()))
