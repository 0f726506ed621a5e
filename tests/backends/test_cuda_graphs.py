"""Replays of captured calls do what the calls do. The twin that makes the calls is a buffer on the CPU."""

import contextlib
import copy
import sys
from functools import partial

import numpy as np
import pytest
from support import (
    assert_same,
    assert_same_batch,
    assert_same_state,
    held,
    host,
    listed,
    make_buffer,
    make_replay,
    proportional,
    stacked_steps,
)

import fastbuf
from fastbuf import EmptyBufferError, Field
from fastbuf.backends.cuda.graphs import CupyGraphs, TorchGraphs
from fastbuf.samplers import Distinct, Fresh, PerEnv, Recent

pytestmark = [
    pytest.mark.capture,
    pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning", "ignore:The CUDA Graph is empty"),
]

ENVS = 4
steps = partial(stacked_steps, envs=ENVS)


@pytest.fixture(params=["cupy", pytest.param("torch", marks=pytest.mark.with_torch)])
def graphs(request, cupy):
    if request.param == "torch":
        request.getfixturevalue("torch")
    return TorchGraphs() if request.param == "torch" else CupyGraphs()


def twins(graphs, capacity=50, obs=(2, 3), **options):
    options = {"num_envs": ENVS, "n_step": 3, "priority": proportional(beta_increment=0.03), **options}
    buffer = make_replay("cupy", capacity, Field(obs), output=graphs.output, **options)
    return buffer, make_replay("numba", capacity, Field(obs), **options)


def captured_add(graphs, buffer, step, **options):
    """A function that adds a step by a replay, and returns its ids."""
    inputs = [graphs.put(part) for part in step]
    replay, ids = graphs.capture(lambda: buffer.add(*inputs, **options))

    def add(*step):
        for array, part in zip(inputs, step, strict=True):
            graphs.refill(array, part)
        replay()
        return ids

    return add


@pytest.mark.cuda_smoke
@pytest.mark.parametrize("priority", [proportional(beta_increment=0.01), None], ids=["priority", "uniform"])
def test_replays_of_a_training_step_equal_its_calls(graphs, priority, tmp_path):
    (buffer, twin), source = twins(graphs, frame_stack=2, priority=priority), steps()
    rng = np.random.default_rng(1)

    def train(each, *arguments):
        *step, where, errors = arguments
        results = [each.add(*step, where=where), each.sample(16)]
        if priority:
            each.update_priorities(results[1].ids, errors)
        return results + [each.sample_sequences(8, 2, boundary=b) for b in ("inside", "pad", "cross")]

    def arguments():
        return [*next(source), rng.random(ENVS) < 0.8, rng.normal(size=16)]

    for step in [next(source) for _ in range(4)]:
        buffer.add(*step), twin.add(*step)
    first = arguments()
    inputs = [graphs.put(part) for part in first]
    train(buffer, *inputs), train(twin, *first)
    buffer.prepare_capture(pool="worst")
    replay, (ids, *batches) = graphs.capture(lambda: train(buffer, *inputs))
    assert_same_state(buffer, twin)  # a capture runs nothing

    for turn in range(20):  # more than once round the ring
        given = arguments()
        for array, part in zip(inputs, given, strict=True):
            graphs.refill(array, part)
        replay()
        expected = train(twin, *given)
        assert_same(ids, expected[0])
        for pair in zip(batches, expected[1:], strict=True):
            assert_same_batch(*pair)
        if turn % 7 == 3:  # calls and replays mix
            given = arguments()
            assert_same_batch(train(buffer, *given)[-1], train(twin, *given)[-1])
            assert_same_state(buffer, twin)

    replay(), train(twin, *map(host, inputs))
    buffer.save(tmp_path / "saved.npz")
    for resumed in (fastbuf.load(tmp_path / "saved.npz", backend="numba", output="numpy"), buffer):
        expected = copy.deepcopy(twin)
        assert_same_state(resumed, expected)
        assert_same_batch(resumed.sample(32), expected.sample(32))


def test_the_last_replay_decides_a_priority(graphs):
    buffer = make_buffer("cupy", output=graphs.output, priority=proportional())
    buffer.extend(x=np.arange(4))
    buffer.prepare_capture()
    ids, priorities = graphs.put([0, 1, 2, 3]), graphs.put([2.0] * 4)
    replay, _ = graphs.capture(lambda: buffer.update_priorities(ids, priorities))
    replay()
    graphs.refill(ids, [3, 2, 1, 0]), graphs.refill(priorities, [9] * 4)
    replay()
    assert listed(buffer.priorities([0, 1, 2, 3])) == [9] * 4
    buffer.update_priorities([0, 1, 2, 3], 5)
    graphs.refill(ids, [1, 1, 0, 0]), graphs.refill(priorities, [1, 2, 3, 4])
    replay()
    assert listed(buffer.priorities([0, 1, 2, 3])) == [4, 2, 5, 5]


@pytest.mark.parametrize("envs", [40, 1100])  # one block plans the first, and many the second
def test_replayed_adds_keep_every_row_however_many_reset(graphs, envs):
    buffer, twin = twins(graphs, 3000, (2, 50), num_envs=envs, frame_stack=2)
    source = stacked_steps(envs, (2, 50), resets=1)
    buffer.prepare_capture(pool="worst")
    add = captured_add(graphs, buffer, next(source))
    for _ in range(4000 // envs):
        step = next(source)
        step[3] = -step[3]  # no shift of obs either
        assert_same(add(*step), twin.add(*step))
    assert len(buffer) == 3000
    assert_same_state(buffer, twin)


def test_a_replayed_extend_of_many_rows_and_columns(graphs):
    fields = {f"x{i}": Field() for i in range(30)}  # more than fit a launch
    buffer = make_buffer("cupy", 3000, fields, output=graphs.output)
    twin, values = make_buffer("numba", 3000, fields), np.arange(1200, dtype=np.float32)
    buffer.prepare_capture()
    column = graphs.put(values)
    replay, ids = graphs.capture(lambda: buffer.extend(**dict.fromkeys(fields, column)))
    for turn in range(3):
        graphs.refill(column, values + turn)
        replay()
        assert_same(ids, twin.extend(**dict.fromkeys(fields, values + turn)))
    assert_same_state(buffer, twin)


def test_beta_anneals_in_replays_and_may_be_assigned_between_them(graphs):
    options = {"priority": proportional(beta=0.25, beta_increment=0.25)}
    buffer, twin = make_buffer("cupy", output=graphs.output, **options), make_buffer("numba", **options)
    for each in (buffer, twin):
        each.extend(x=np.arange(8), priority=np.arange(1, 9))
    buffer.prepare_capture()
    replay, (batch, fixed) = graphs.capture(lambda: (buffer.sample(32), buffer.sample(32, beta=0.125)))
    betas = []
    for turn in range(4):
        if turn == 2:
            buffer.beta = twin.beta = 0.0
        buffer.sample(1, beta=0.5), twin.sample(1, beta=0.5)
        replay()
        assert_same_batch(batch, twin.sample(32))
        assert_same_batch(fixed, twin.sample(32, beta=0.125))
        betas.append(buffer.beta)
    assert betas == [1.0, 1.0, 0.75, 1.0]


@pytest.mark.parametrize("envs", [1, ENVS])
@pytest.mark.parametrize("in_graph", ["add", "sample_sequences"])
def test_an_index_catches_up_whichever_call_is_replayed(graphs, monkeypatch, in_graph, envs):
    monkeypatch.setattr("fastbuf.backends.cuda.reader._PIECE_ROWS", 5)
    (buffer, twin), source = twins(graphs, num_envs=envs), stacked_steps(envs)
    for step in [next(source) for _ in range(9)]:
        buffer.add(*step), twin.add(*step)
    assert_same_batch(buffer.sample_sequences(64, 3), twin.sample_sequences(64, 3))
    buffer.prepare_capture(pool="worst")
    add = captured_add(graphs, buffer, step) if in_graph == "add" else buffer.add
    if in_graph != "add":
        replay, batch = graphs.capture(lambda: buffer.sample_sequences(64, 3))
        for length in range(1, 10):  # more kinds than a buffer keeps indexes, or layouts, for
            for each in (buffer, twin):
                each.sample_sequences(1, length, boundary="cross")
    for count in (1, 0, 7, 60):
        for step in [next(source) for _ in range(count)]:
            add(*step), twin.add(*step)
        if in_graph == "add":
            batch = buffer.sample_sequences(64, 3)
        else:
            replay()
        assert_same_batch(batch, twin.sample_sequences(64, 3))


def test_graphs_keep_their_indexes_and_a_ninth_is_refused(graphs):
    (buffer, twin), source = twins(graphs), steps()
    for step in [next(source) for _ in range(10)]:
        buffer.add(*step), twin.add(*step)
    buffer.prepare_capture()
    captured = {}
    for length in range(2, 10):  # a length of 1 needs no index
        draw, twins_draw = (
            partial(each.sample_sequences, 4, length, boundary="cross") for each in (buffer, twin)
        )
        draw(), twins_draw()
        captured[twins_draw] = graphs.capture(draw)
    with pytest.raises(ValueError, match="Capture fewer kinds"):
        buffer.sample_sequences(4, 10, boundary="cross")
    for twins_draw, (replay, batch) in captured.items():
        replay()
        assert_same_batch(batch, twins_draw())


def test_the_other_calls_that_only_queue_work_replay_too(graphs):
    (buffer, twin), source = twins(graphs), steps()

    def calls(each, ids, rewards, mask, out):
        each.update(ids, reward=rewards)
        each.end_episode(where=mask)
        return each.get(ids), each.sample(5, out=out), each.priorities(ids)

    for step in [next(source) for _ in range(3)]:
        buffer.add(*step), twin.add(*step)
    out, twins_out = buffer.sample(5), twin.sample(5)
    buffer.prepare_capture()
    inputs = [graphs.put(part) for part in ([0, 0], [0.0, 0.0], [False] * ENVS)]
    replay, (got, drawn, priorities) = graphs.capture(lambda: calls(buffer, *inputs, out))
    assert drawn is out
    for turn in range(3):
        given = [np.array([turn, 9]), np.array([turn, -1.0]), np.arange(ENVS) == turn]
        for array, part in zip(inputs, given, strict=True):
            graphs.refill(array, part)
        replay()
        expected = calls(twin, *given, twins_out)
        assert_same((got, priorities), expected[::2])
        assert_same_batch(out, twins_out)
        step = next(source)
        buffer.add(*step), twin.add(*step)
    assert_same_state(buffer, twin)
    clear, _ = graphs.capture(buffer.clear)
    assert len(buffer) == len(twin)
    clear(), twin.clear()
    assert_same_state(buffer, twin)


def test_a_replay_uses_no_memory_that_was_given_back(graphs):
    buffer = make_buffer("cupy", output=graphs.output, priority=proportional())
    buffer.prepare_capture()
    values, errors = graphs.put(np.arange(8.0).reshape(4, 2)), graphs.put([3.0] * 64)

    def drop_every_result():
        buffer.extend(x=values[:, 0])
        buffer.update_priorities(buffer.sample(64).ids, errors)

    replay, _ = graphs.capture(drop_every_result)
    others = [graphs.put(np.zeros(size, np.uint8)) for size in (32, 512, 1024, 2048) for _ in range(4)]
    replay()
    assert listed(held(buffer)["x"]) == [0, 2, 4, 6]
    assert listed(buffer.priorities(buffer.ids())) == [3] * 4
    assert not any(host(other).any() for other in others)


def test_errors_in_replays_are_raised_by_check(graphs):
    buffer = make_buffer("cupy", output=graphs.output, priority=proportional())
    buffer.prepare_capture()
    errors = graphs.put([np.nan] * 2)
    draw, batch = graphs.capture(lambda: buffer.sample(2))
    update, _ = graphs.capture(lambda: buffer.update_priorities(batch.ids, errors))
    draw()
    assert listed(batch.ids) == [-1, -1]
    with pytest.raises(EmptyBufferError):
        buffer.check()
    buffer.add(x=1, priority=2)
    draw(), update()
    with pytest.raises(ValueError, match="NaN"):
        buffer.check()
    assert (listed(batch.ids), listed(buffer.priorities([0]))) == ([0, 0], [2])


@pytest.mark.cuda_smoke
@pytest.mark.parametrize("replayed", [True, False])
def test_an_add_that_overflows_a_given_pool_is_skipped_and_reported(graphs, replayed):
    (buffer, twin), source = twins(graphs, 400, (2, 500)), steps(shape=(2, 500), resets=1)
    roomy, _ = twins(graphs, 400, (2, 500))
    roomy.prepare_capture(pool="worst"), buffer.prepare_capture(pool=8)
    assert buffer.nbytes < 0.75 * roomy.nbytes
    add = captured_add(graphs, buffer, next(source)) if replayed else buffer.add
    while listed(add(*(step := next(source))))[0] >= 0:
        assert twin.add(*step)[0] < 300, "the pool never fills"
    assert twin.stats()["pooled"] >= 8
    with pytest.raises(MemoryError, match="prepare_capture with a larger pool"):
        buffer.check()
    assert_same_state(buffer, twin)

    buffer.prepare_capture(pool="worst")  # the graph goes on in the larger pool
    for step in [next(source) for _ in range(110)]:
        assert_same(add(*step), twin.add(*step))
    assert_same_state(buffer, twin)


REFUSED = {
    "host values": (lambda b, step, _: b.add(*step[:2], np.zeros(ENVS), *step[3:]), "reward is not a torch"),
    "host ids": (lambda b, step, _: b.update_priorities([0] * ENVS, step[2]), "ids is not a torch"),
    "a host priority": (lambda b, step, _: b.update_priorities(step[1], 2.0), "priority is not a torch"),
    "host env ids": (lambda b, *_: b.end_episode([1]), "env_ids is not a torch"),
    "get of host ids": (lambda b, *_: b.get([0]), "ids is not a torch"),
    "a new length": (lambda b, *_: b.sample_sequences(4, 3), "once before the capture"),
    "a new boundary": (lambda b, *_: b.sample_sequences(4, 2, boundary="cross"), "once before the capture"),
    "new fields": (lambda b, *_: b.sample(4, fields=["obs"]), "once before the capture"),
    "an add without a pool": (lambda b, step, _: b.add(*step), r'pool="worst".*pool=n'),
    "a new index of envs": (
        lambda b, *_: b.sample(4, sampler=PerEnv(ignore_priorities=True)),
        "once before the capture",
    ),
    "a new mix": (lambda b, *_: fastbuf.Mix([(b, 1)]).sample(4), "once before the capture"),
    "choices": (
        lambda b, *_: b.choices().draw((2,), np.random.default_rng(0)),
        "Recent, Decay, Distinct or PerEnv",
    ),
    "Fresh": (
        lambda b, *_: b.sample_sequences(4, 2, sampler=Fresh(ignore_priorities=True)),
        "before or after",
    ),
    "a mix's host ids": (
        lambda b, step, _: fastbuf.Mix([(b, 1)]).update_priorities([0], 1),
        "before or after",
    ),
    "starts": (lambda b, *_: b.starts(2), "before or after"),
    "column": (lambda b, *_: b.column("reward"), "before or after"),
    "episodes": (lambda b, *_: b.episodes(), "before or after"),
    "sample_episodes": (lambda b, *_: b.sample_episodes(1), "before or after"),
    "split": (lambda b, *_: b.split(0.5), "before or after"),
    "seed": (lambda b, *_: b.seed(1), "before or after"),
    "alpha": (lambda b, *_: setattr(b, "alpha", 0.5), "before or after"),
    "max_priority": (lambda b, *_: setattr(b, "max_priority", 0.5), "before or after"),
    "len": (lambda b, *_: len(b), "before or after"),
    "beta": (lambda b, *_: b.beta, "before or after"),
    "stats": (lambda b, *_: b.stats(), "before or after"),
    "ids": (lambda b, *_: b.ids(), "before or after"),
    "check": (lambda b, *_: b.check(), "before or after"),
    "epoch": (lambda b, *_: b.epoch(4), "before or after"),
    "save": (lambda b, _, path: b.save(path / "saved.npz"), "before or after"),
    "a copy": (lambda b, *_: copy.deepcopy(b), "before or after"),
    "to_dict": (lambda b, *_: b.to_dict(), "before or after"),
    "prepare_capture": (lambda b, *_: b.prepare_capture(), "before or after"),
    "a new buffer": (lambda b, *_: make_buffer("cupy", output=b.output), "before or after"),
}


@contextlib.contextmanager
def refusal(match):
    """The block must raise, and on the emulator, which counts, must have given the GPU nothing."""
    emulated = "emulated" in sys.modules["cupy"].__version__
    counting = sys.modules["emulator"].counts.during() if emulated else contextlib.nullcontext()
    with counting as added, pytest.raises(RuntimeError, match=match):
        yield
    if added:
        assert not any(count for name, count in vars(added).items() if name != "allocations")


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_captured_raises_and_leaves_the_capture_sound(graphs, tmp_path, name):
    (buffer, twin), source, (call, fix) = twins(graphs), steps(resets=0), REFUSED[name]
    for each, step in [(each, step) for step in (next(source), next(source)) for each in (buffer, twin)]:
        each.add(*step)
    buffer.sample_sequences(4, 2), twin.sample_sequences(4, 2)
    buffer.prepare_capture(pool=None if name == "an add without a pool" else "worst")
    inputs = [graphs.put(part) for part in step]

    def calls():
        with refusal(f"cannot be captured.*{fix}" if "is not" not in fix else f"{fix}.*cannot be captured"):
            call(buffer, inputs, tmp_path)
        return buffer.sample(8)

    replay, batch = graphs.capture(calls)
    replay()
    assert_same_batch(batch, twin.sample(8))
    assert_same_state(buffer, twin)
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda_smoke
def test_a_capture_needs_a_prepared_buffer_of_its_own_library(graphs, torch):
    other_output = "torch" if graphs.output == "cupy" else "cupy"
    unprepared, other = (make_buffer("cupy", output=output) for output in (graphs.output, other_output))
    single, value = make_buffer("cupy", output=graphs.output), graphs.put(np.float32(1))
    for each in (unprepared, other, single):
        each.add(x=1)
    other.prepare_capture(), single.prepare_capture()

    def calls():
        with refusal(r"Call buffer\.prepare_capture\(\)"):
            unprepared.sample(1)
        with refusal(f"Make it with output='{graphs.output}'"):
            other.sample(1)
        with refusal("id as an int.*call extend"):
            single.add(x=value)

    graphs.capture(calls)[0]()
    assert [(len(each), each.stats()["sampled"]) for each in (unprepared, other, single)] == [(1, 0)] * 3


def test_hindsight_cannot_be_captured(graphs):
    goals = {"achieved_goal": Field(), "desired_goal": Field()}
    buffer = make_replay("cupy", 8, goals, output=graphs.output)
    buffer.add(dict.fromkeys(goals, 0), 0, 0, dict.fromkeys(goals, 1), False)
    hindsight = fastbuf.Hindsight(buffer, lambda achieved, desired: np.zeros(len(achieved)))
    hindsight.sample(2)
    buffer.prepare_capture()

    def call():
        with refusal("Hindsight cannot be captured"):
            hindsight.sample(2)

    graphs.capture(call)


@pytest.mark.parametrize("options", [{"output": "numpy"}, {"output": "torch", "device": "cpu"}])
def test_only_a_buffer_whose_batches_stay_on_the_gpu_can_be_prepared(cupy, torch, options):
    with pytest.raises(ValueError, match="output='torch' or 'cupy', on a GPU"):
        make_buffer("cupy", **options).prepare_capture()
    with pytest.raises(ValueError, match="cupy"):
        make_buffer("numba", **options).prepare_capture()


def test_shapes_fields_windows_and_goals_replay_as_their_calls(graphs):
    (buffer, twin), source = twins(graphs, frame_stack=2), steps()

    def reads(each):
        batch = each.sample((2, 5), fields=["obs", "env_id", "timestep", "return_to_go"], n_step=2)
        options = {"boundary": "edge", "before": 2, "last_obs": True, "time_major": True, "n_step": 2}
        windows = each.sample_sequences((2, 3), 3, fields={"obs": 2, "reward": None}, **options)
        padded = each.get_sequences(batch.ids, 4, before=1)
        goals = fastbuf.Goals(each, current=0.2, future=0.5, random=0.3).sample(9)
        return batch, windows, padded, goals, each.get(padded.ids, pad=True, fields=["action"])

    for step in [next(source) for _ in range(3)]:
        buffer.add(*step), twin.add(*step)
    reads(buffer), reads(twin)
    buffer.prepare_capture(pool="worst")
    add = captured_add(graphs, buffer, step)
    replay, batches = graphs.capture(lambda: reads(buffer))
    for step in [next(source) for _ in range(16)]:
        add(*step), twin.add(*step), replay()
        for pair in zip(batches, reads(twin), strict=True):
            assert_same_batch(*pair)
    assert_same(*(each.sample(8, sampler=Recent(9, ignore_priorities=True)) for each in (buffer, twin)))
    buffer.end_episode(), twin.end_episode(), add(*step), twin.add(*step), add(*step), twin.add(*step)
    assert_same(*(each.sample_episodes(2) for each in (buffer, twin)))
    assert_same_state(buffer, twin)


def test_a_sampler_is_refused_in_a_capture_even_as_the_first_draw(graphs):
    buffer, _ = twins(graphs)
    buffer.add(*next(steps()))
    buffer.prepare_capture()

    def calls():
        with refusal("sampler.*cannot be captured"):
            buffer.sample(2, sampler=lambda *_: [0, 0])
        return buffer.sample(2)

    graphs.capture(calls)[0]()
    assert buffer.stats()["sampled"] == 2


def test_preparing_takes_no_memory_and_adds_outside_the_graph_still_grow_the_pool(graphs):
    (buffer, twin), source = twins(graphs, 400, (2, 500)), steps(shape=(2, 500), resets=1)
    buffer.add(*(step := next(source))), twin.add(*step)
    before = buffer.nbytes
    buffer.prepare_capture()
    errors = graphs.put(np.arange(8.0))

    def train(each, errors):
        batch = each.sample(8)
        each.update_priorities(batch.ids, errors)
        return batch

    replay, batch = graphs.capture(lambda: train(buffer, errors))
    assert buffer.nbytes == before
    for step in [next(source) for _ in range(110)]:
        assert_same(buffer.add(*step), twin.add(*step))
        replay()
        assert_same_batch(batch, train(twin, np.arange(8.0)))
    assert buffer.nbytes > 1.5 * before
    assert_same_state(buffer, twin)


def test_a_pool_is_a_number_or_the_worst_case_and_preparing_again_keeps_it(graphs):
    buffer, twin = twins(graphs)
    for bad in ("all", -1, 0.5):
        with pytest.raises((TypeError, ValueError), match="pool"):
            buffer.prepare_capture(pool=bad)
    buffer.prepare_capture(pool="worst"), buffer.prepare_capture()
    step = next(steps())
    assert_same(captured_add(graphs, buffer, step)(*step), twin.add(*step))


@pytest.mark.parametrize("adds", ["replayed", "called"])
@pytest.mark.parametrize(
    "sampler",
    [Recent(17, ignore_priorities=True), Distinct(ignore_priorities=True), PerEnv(ignore_priorities=True)],
    ids=repr,
)
def test_built_in_samplers_replay_as_their_calls(graphs, sampler, adds):
    (buffer, twin), source = twins(graphs), steps(resets=0.03)

    def reads(each):
        goals = fastbuf.Goals(each).sample(ENVS, sampler=sampler)
        windows = each.sample_sequences(ENVS, 2, before=1, sampler=sampler)
        return each.sample((2, 2 * ENVS), sampler=sampler), windows, goals

    for step in [next(source) for _ in range(4)]:
        buffer.add(*step), twin.add(*step)
    reads(buffer), reads(twin)
    buffer.prepare_capture(pool="worst" if adds == "replayed" else None)
    add = captured_add(graphs, buffer, step) if adds == "replayed" else buffer.add
    replay, batches = graphs.capture(lambda: reads(buffer))
    for count in (0, 1, 1, 3, 20, 0, 1):
        for step in [next(source) for _ in range(count)]:
            add(*step), twin.add(*step)
        replay()
        for pair in zip(batches, reads(twin), strict=True):
            assert_same(*pair)
    assert_same(buffer.sample(ENVS, sampler=sampler), twin.sample(ENVS, sampler=sampler))
    assert_same_state(buffer, twin)


def test_per_env_follows_many_envs_through_replays(graphs, monkeypatch):
    monkeypatch.setattr("fastbuf.backends.cuda.reader._PIECE_ROWS", 1000)
    (buffer, twin), source = twins(graphs, 2500, num_envs=600), stacked_steps(600)
    buffer.add(*(step := next(source))), twin.add(*step)
    draw, twins_draw = (
        partial(each.sample, 1200, sampler=PerEnv(ignore_priorities=True)) for each in (buffer, twin)
    )
    draw(), twins_draw(), buffer.prepare_capture()
    replay, batch = graphs.capture(draw)
    for count in (1, 0, 5):
        for step in [next(source) for _ in range(count)]:
            buffer.add(*step), twin.add(*step)
        replay()
        assert_same(batch, twins_draw())


@pytest.mark.cuda_smoke
def test_a_mix_and_its_priority_updates_replay_as_their_calls(graphs):
    online, offline = twins(graphs), twins(graphs, 30, priority=None, n_step=1, seed=1)
    mix, twin = (
        fastbuf.Mix([(theirs, 2), (ours, 2), (ours, 1, Recent(6, ignore_priorities=True))])
        for ours, theirs in zip(online, offline, strict=True)
    )
    source = steps()
    for each, step in [(each, step) for step in (next(source), next(source)) for each in online + offline]:
        each.add(*step)

    def train(each):
        batches = each.sample((3, 10))
        each.update_priorities(batches.ids, batches.reward)
        return batches, each.sample_sequences(7, 3, boundary="pad", time_major=True, fields=["obs"])

    train(mix), train(twin)
    online[0].prepare_capture(), offline[0].prepare_capture()
    replay, batches = graphs.capture(lambda: train(mix))
    for step in [next(source) for _ in range(15)]:
        online[0].add(*step), online[1].add(*step), replay()
        for pair in zip(batches, train(twin), strict=True):
            assert_same_batch(*pair)
    assert_same_batch(mix.sample(9), twin.sample(9))
    assert_same_state(*online), assert_same_state(*offline)


@pytest.mark.parametrize(
    "part", ["a sampler that runs on the host", "rows are on the host", "prepare_capture"]
)
def test_a_mix_that_cannot_be_captured_says_why_before_any_part_draws(graphs, part):
    first = make_buffer("cupy", output=graphs.output)
    second = make_buffer("numba" if "rows" in part else "cupy", output=graphs.output, device="cuda:0")
    mix = fastbuf.Mix([(first, 1), (second, 1, (lambda *_: [0]) if "sampler" in part else None)])
    first.add(x=1), second.add(x=2), mix.sample(2), first.prepare_capture()

    def call():
        with refusal(part):
            mix.sample(2)

    graphs.capture(call)[0]()
    assert [each.stats()["sampled"] for each in (first, second)] == [1, 1]
