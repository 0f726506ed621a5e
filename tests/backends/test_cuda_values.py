"""Values that are already on the GPU: their casts, their errors, and calls too large for one block."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, held, host, listed, make_buffer, make_replay, proportional

import fastbuf
from fastbuf import EmptyBufferError, Field, selfcheck
from fastbuf.__main__ import main

pytestmark = [pytest.mark.cuda_smoke, pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")]

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]


@pytest.mark.parametrize("case", selfcheck.CASES)
def test_both_backends_give_equal_ids_and_batches_for_equal_seeds(cupy, case):
    assert list(selfcheck.differences(case, "cupy", "cupy", None)) == []


def test_the_check_command_prints_versions_and_verdicts(cupy, capsys, monkeypatch):
    monkeypatch.setattr(selfcheck, "_STEPS", 3)
    monkeypatch.setattr(selfcheck, "_REPLAYS", 2)
    assert main(["check", "--backend", "cupy", "--output", "cupy"]) == 0
    text = capsys.readouterr().out
    assert f"fastbuf {fastbuf.__version__}" in text
    assert "cuda:0" in text
    assert text.count("\nok ") == text.count("graph replays") == len(selfcheck.CASES)


@pytest.mark.capture
@pytest.mark.parametrize("output", ["cupy", pytest.param("torch", marks=pytest.mark.with_torch)])
def test_the_check_command_notices_a_replay_that_misses_its_inputs(cupy, capsys, monkeypatch, output):
    pytest.importorskip(output)
    monkeypatch.setattr(selfcheck, "_STEPS", 3)
    monkeypatch.setattr(selfcheck, "CASES", {"one": selfcheck.CASES["uniform, 3 envs"]})
    assert main(["check", "--backend", "cupy", "--output", output]) == 0
    for graphs in (selfcheck.CupyGraphs, selfcheck.TorchGraphs):
        monkeypatch.setattr(graphs, "refill", lambda *_: None)
    assert main(["check", "--backend", "cupy", "--output", output]) == 1
    assert "of replay 0 differs" in capsys.readouterr().out


def awkward(dtype):
    """Values on both sides of every integer type's bounds, and of float16's roundings."""
    if dtype == "bool":
        return np.array([False, True])
    bounds = [
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
        for step in (-1, 0, 1)
    ]
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array(
            [n for n in [*bounds, 2049, 2**60 + 2**36 + 1] if limits.min <= n <= limits.max], dtype
        )
    reals = [
        -0.0,
        0.5,
        0.1,
        1e-8,
        2.0**-25,
        3 * 2.0**-25,
        6.1e-5,
        2047.5,
        65519.9,
        65520,
        2.0**23 - 0.25,
        2.0**23 + 0.5,
        1700000001,
        2.0**128 - 2.0**119 - 2.0**104,
        -(2.0**128 - 2.0**119),
        1e300,
        np.inf,
        np.nan,
    ]
    with np.errstate(over="ignore"):
        return np.array([*map(float, bounds), *reals]).astype(dtype)


@pytest.mark.parametrize("target", [*DTYPES, "bfloat16", "a float64 space"])
def test_the_device_casts_and_refuses_what_the_host_does(cupy, target):
    is_space = target.endswith("space")
    spec = SimpleNamespace(shape=(), dtype="float64") if is_space else Field((), target)
    for source in DTYPES:
        values = awkward(source)
        on_host, on_device = (make_buffer(backend, 99, {"x": spec}) for backend in ("numba", "cupy"))
        accepted = []
        for value in values:
            try:
                accepted.append(on_host.add(x=value))
            except ValueError:
                accepted.append(-1)
        assert listed(on_device.extend(x=cupy.asarray(values))) == accepted, source
        if -1 in accepted:
            with pytest.raises(ValueError, match=f"x that {'float32' if is_space else target} cannot hold"):
                on_device.check()
        on_device.check()
        assert_same(held(on_device), held(on_host), source)


def filled(**options):
    buffer = make_buffer("cupy", 4, **{"priority": proportional(), "output": "cupy", **options})
    buffer.extend(x=np.arange(6), priority=2.0)
    return buffer


def test_bad_priorities_and_ids_are_skipped_and_reported_once(cupy):
    buffer = filled()
    ids = cupy.asarray(np.array([2, 3, 4, 6, -2, 0, 3]))
    buffer.update_priorities(ids, cupy.asarray(np.array([5, 7, np.inf, 9, 9, 9, np.nan])))
    with pytest.raises(IndexError, match="never issued"):
        buffer.check()
    with pytest.raises(ValueError, match=r"priority.*NaN"):
        buffer.check()
    buffer.check()
    assert listed(buffer.priorities(buffer.ids())) == [5, 7, 2, 2]
    stats = buffer.stats()
    assert (stats["total_mass"], stats["max_priority"], stats["stale_updates"]) == (16, 7, 1)


def test_a_later_call_raises_the_error_and_does_nothing(cupy):
    buffer = filled()
    buffer.update(cupy.asarray(np.array([99])), x=[1.0])
    added = []

    def keep_adding():
        for _ in range(100):
            added.append(buffer.add(x=0))
            cupy.cuda.get_current_stream().synchronize()

    with pytest.raises(IndexError, match="An earlier call"):
        keep_adding()
    assert buffer.add(x=0) == 6 + len(added)


def test_ids_that_are_not_held_give_zeros(cupy):
    buffer = make_replay("cupy", 2, output="cupy", priority=proportional())
    buffer.extend([1, 2, 3], [1, 2, 3], [1, 2, 3], [2, 3, 4], True)
    ids = cupy.asarray(np.array([0, 2, 2**40]))
    for name, values in host(buffer.get(ids)).items():
        assert listed(values[[0, 2]]) == [-(name == "ids")] * 2, name
    with pytest.raises(IndexError, match="not held"):
        buffer.check()
    assert listed(buffer.priorities(ids)) == [0, 1, 0]
    with pytest.raises(IndexError, match="not held"):
        buffer.check()


def test_finding_nothing_to_draw_gives_ids_of_minus_one(cupy):
    buffer, twin = filled(), filled()
    buffer.update_priorities(buffer.ids(), 0.0)
    assert listed(buffer.sample(3).ids) == [-1] * 3
    with pytest.raises(EmptyBufferError, match="priority 0"):
        buffer.check()
    buffer.update_priorities(buffer.ids(), 2.0)
    assert_same(buffer.sample(20), twin.sample(20))
    buffer.clear()
    with pytest.raises(EmptyBufferError, match="empty"):  # the host knows this at once
        buffer.sample(1)


def test_a_skipped_step_leaves_a_gap_that_no_return_bridges(cupy):
    buffer, zeros = make_replay("cupy", 20, num_envs=2, n_step=5), np.zeros(2)
    same = zeros.copy()  # one array as obs and next_obs would be checked on the host
    for _ in range(3):
        buffer.add(zeros, zeros, [1, 1], same, False)
    assert listed(buffer.add(zeros, cupy.asarray(np.array([0.5, 1])), [1, 1], same, False)) == [-1, 6]
    with pytest.raises(ValueError, match="action"):
        buffer.check()
    buffer.add(zeros, zeros, [1, 1], same, False)
    assert listed(buffer.get([0, 1]).steps) == [3, 5]

    assert listed(buffer.extend(zeros, cupy.asarray(np.array([1, 0.5])), zeros, same, False, env_id=1)) == [
        -1,
        -1,
    ]
    with pytest.raises(ValueError, match="action"):
        buffer.check()
    buffer.add(zeros, zeros, [1, 1], same, False)
    assert listed(buffer.get([7, 8]).steps) == [2, 1]


def test_bad_env_ids_are_skipped(cupy):
    buffer, values = make_replay("cupy", num_envs=3), np.arange(5)
    env_ids = cupy.asarray(np.array([1, 3, -1, 1, 0], np.int32))
    assert listed(buffer.add(values, values, values, values + 1, False, env_ids=env_ids)) == [
        -1,
        -1,
        -1,
        0,
        1,
    ]
    with pytest.raises(ValueError, match=r"env_ids.*0 to 2"):
        buffer.check()
    buffer.end_episode(env_ids[:4])
    with pytest.raises(ValueError, match=r"env_ids.*0 to 2"):
        buffer.check()
    buffer.add([5, 4, 0], [0] * 3, [0] * 3, [6] * 3, False)
    assert listed(buffer.get([0, 1], n_step=2).steps) == [1, 2]


def test_what_the_host_can_see_is_refused_at_once(cupy):
    buffer = filled()
    with pytest.raises(ValueError, match=r"x has shape \(2, 2\)"):
        buffer.extend(x=cupy.zeros((2, 2)))
    with pytest.raises(TypeError, match="ids must be integers"):
        buffer.get(cupy.zeros(2))
    with pytest.raises(TypeError, match="real numbers"):
        buffer.extend(x=cupy.zeros(2, np.complex64))
    with pytest.raises(ValueError, match="priority must be finite"):  # a single add returns an int
        buffer.add(x=cupy.zeros(()), priority=cupy.asarray(np.array(np.nan)))
    buffer.check()
    assert buffer.stats()["added"] == 6


def test_a_bad_host_value_in_a_row_that_the_device_skips_is_fine(cupy):
    buffer, zeros = make_replay("cupy", num_envs=2), np.zeros(2)
    assert listed(
        buffer.add(zeros, [0.5, 1], zeros, zeros + 1, False, where=cupy.asarray(np.array([False, True])))
    ) == [-1, 0]


def test_more_columns_than_fit_a_launch(cupy):
    fields = {f"f{i}": Field((i % 3,), "int16") for i in range(60)}
    columns = {
        name: np.full((5, *field.shape), i, np.int16) for i, (name, field) in enumerate(fields.items())
    }
    buffer = make_buffer("cupy", fields=fields)
    buffer.extend(**{name: cupy.asarray(x) if i % 2 else x for i, (name, x) in enumerate(columns.items())})
    assert_same(held(buffer), {**columns, "ids": np.arange(5), "weight": np.ones(5, np.float32)})


@pytest.mark.parametrize(("rows", "capacity"), [(3000, 4000), (40_000, 30_011)])
def test_large_calls_equal_the_cpu(cupy, rows, capacity):
    def run(backend, move):
        rng = np.random.default_rng(0)
        priority = proportional(normalize="buffer", initial="held")
        buffer = make_replay(
            backend, capacity, Field((2,)), num_envs=rows // 4, frame_stack=2, n_step=3, priority=priority
        )
        obs = np.arange(rows + 1.0)[:, None] + [0, 1]
        next_obs = obs[1:] + (rng.random((rows, 2)) < 0.05)
        step = [obs[:-1], np.arange(rows), rng.normal(size=rows), next_obs, rng.random(rows) < 0.01]
        results = {"extend": buffer.extend(*map(move, step), priority=move(rng.random(rows)))}
        for turn in range(2):
            where = move(rng.random(rows // 4) < 0.8)
            results[f"add {turn}"] = buffer.add(*[move(part[turn::4]) for part in step], where=where)
        ids = rng.integers(-1, rows, rows // 2)
        buffer.update_priorities(move(ids), move(rng.random(len(ids))))
        buffer.update(move(ids), action=move(np.arange(len(ids))))
        stats = {name: value for name, value in buffer.stats().items() if name != "nbytes"}
        priorities = buffer.priorities(buffer.ids())
        return {
            **results,
            "held": held(buffer),
            "drawn": buffer.sample(999).ids,
            "p": priorities,
            "stats": stats,
        }

    assert_same(run("cupy", cupy.asarray), run("numba", np.asarray))


@pytest.mark.parametrize("envs", [1, 3])
def test_large_indexes_and_draws_equal_the_cpus(cupy, envs, monkeypatch):
    monkeypatch.setattr("fastbuf.backends.cuda.reader._PIECE_ROWS", 2500)

    def run(backend):
        rng, results = np.random.default_rng(0), {}
        spec = {"achieved_goal": Field(), "desired_goal": Field()}
        buffer = make_replay(backend, 4000, spec, num_envs=envs, priority=proportional())
        hindsight = fastbuf.Hindsight(
            buffer, lambda achieved, desired: host(achieved) - host(desired), terminated_fn="stored"
        )
        for turn, rows in enumerate([3000, 700, 2300]):  # the last evicts, and an episode spans each gap
            goals = np.arange(rows + 1.0) + buffer.stats()["added"]
            obs, next_obs = (dict.fromkeys(spec, part) for part in (goals[:-1], goals[1:]))
            ends, zeros = rng.random(rows) < 0.01, np.zeros(rows)
            buffer.extend(obs, zeros, zeros, next_obs, ends, priority=rng.random(rows))
            results[f"goals {turn}"] = host(hindsight.sample(500))
            for boundary in ("inside", "cross"):
                results[f"{boundary} {turn}"] = host(buffer.sample_sequences(2100, 3, boundary=boundary))
        return results, [batch.pop("weight") for batch in results.values()]

    (actual, weights), (expected, expected_weights) = run("cupy"), run("numba")
    assert_same(actual, expected)
    np.testing.assert_allclose(np.concatenate(weights), np.concatenate(expected_weights), rtol=1e-6)
