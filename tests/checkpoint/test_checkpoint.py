"""A loaded buffer goes on as if it had never stopped, wherever it is loaded."""

import enum
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import add_step, assert_same, held, listed, make_buffer, make_replay

import fastbuf
from fastbuf import Field, Prioritized
from fastbuf.__main__ import main
from fastbuf.checkpoint import manifest

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.npz"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


def play(buffer, steps):
    """Add steps of envs 0 and 1 that have resets with and without a flag, and stacks that do not shift."""
    for t in steps:
        first = np.array([t + 20 * (t // 4), 100 + t + 10 * (t // 5)])[:, None] + np.arange(3)
        after = first + np.array([[1], [1 + (t % 3 == 1)]])
        obs, next_obs = (
            {"pixels": p.astype(np.uint8), "clock": np.float32([s, -s])}
            for p, s in [(first, t), (after, t + 1)]
        )
        terminated = [t % 4 == 3, False]
        buffer.add(obs, [t, -t], [t, 0.5], next_obs, terminated, env_ids=[0, 1], priority=[t + 1, 0.25])
    return buffer


def eventful(backend="numba", capacity=11, **options):
    """A wrapped ring with everything in it: env 2's only row is evicted, and env 3 has never stepped."""
    obs = {"pixels": Field((3,), "uint8"), "clock": Field()}
    options = {"num_envs": 4, "frame_stack": {"pixels": 3}, "n_step": 2, **options}
    options["priority"] = Prioritized(1.0, beta_increment=0.125, eps=0.0, normalize="buffer")
    buffer = make_replay(backend, capacity, obs, extras={"cost": Field((2,), default=[1, 2])}, **options)
    buffer.add(
        {"pixels": [[1, 2, 3]], "clock": [0]},
        [0],
        [0],
        {"pixels": [[2, 3, 4]], "clock": [1]},
        False,
        env_ids=[2],
    )
    play(buffer, range(9)).sample(3)
    return buffer


def counters(buffer):
    return {name: value for name, value in buffer.stats().items() if name != "nbytes"}


def assert_same_future(resumed, original):
    for t in range(9, 17, 2):
        assert_same(held(resumed), held(original))
        assert_same(resumed.sample(8), original.sample(8))
        assert counters(resumed) == counters(original)
        for buffer in (resumed, original):
            play(buffer, [t, t + 1])


@pytest.mark.parametrize("compress", [False, True])
def test_a_loaded_buffer_has_the_same_future(backend, path, compress):
    buffer = eventful(backend)
    buffer.n_step, buffer.gamma = 3, 0.25
    buffer.save(path, compress=compress)
    resumed = fastbuf.load(path, backend=backend)
    assert repr(resumed).rpartition(",")[0] == repr(buffer).rpartition(",")[0]
    assert_same_future(resumed, buffer)


def test_both_backends_write_the_same_file_and_read_each_others(cupy, tmp_path):
    buffers = {backend: eventful(backend) for backend in ("numba", "cupy")}
    for backend, buffer in buffers.items():
        buffer.save(tmp_path / backend)
    assert (tmp_path / "numba").read_bytes() == (tmp_path / "cupy").read_bytes()
    on_cpu, on_gpu = fastbuf.load(tmp_path / "cupy"), fastbuf.load(tmp_path / "numba", backend="cupy")
    assert (on_cpu.backend, on_gpu.backend) == ("numba", "cupy")
    assert_same(held(on_cpu), held(buffers["cupy"]))
    assert_same(held(on_gpu), held(buffers["numba"]))


def test_cupy_output_is_remembered_only_where_it_can_work(cupy, path, monkeypatch):
    make_buffer("cupy", output="cupy").save(path)
    assert fastbuf.load(path).output == "cupy"
    assert fastbuf.load(path, device="cpu").output == "numpy"
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert fastbuf.load(path).output == "numpy"


def test_save_raises_an_error_that_the_device_was_holding_back(cupy, path):
    buffer = make_buffer("cupy", priority=Prioritized())
    buffer.update_priorities([buffer.add(x=1)], cupy.asarray(np.array([np.nan])))
    with pytest.raises(ValueError, match="NaN"):
        buffer.save(path)
    assert not list(path.parent.iterdir())


def test_the_file_of_version_1_still_opens(backend):
    """Never write this file again. It holds `eventful()`."""
    assert_same_future(fastbuf.load(VERSION_1, backend=backend), eventful(backend))


@pytest.mark.parametrize("capacity", [1, 4, 10, 11, 12, 50])
def test_another_capacity_keeps_the_newest_rows(backend, path, capacity):
    eventful(backend).save(path)
    resumed, unbounded = fastbuf.load(path, backend=backend, capacity=capacity), eventful(backend, 100)
    for steps, size in [([], 11), (range(9, 14), 21)]:
        ids = listed(play(unbounded, steps).ids())[-min(size, capacity) :]
        assert_same(held(play(resumed, steps)), unbounded.get(ids))
        assert_same(resumed.priorities(ids), unbounded.priorities(ids))


@pytest.mark.parametrize(("obs", "steps", "episodes"), [(2, [3, 2, 1], 1), (10, [2, 1, 1], 2)])
def test_an_open_episode_goes_on_only_if_the_observation_does(backend, path, obs, steps, episodes):
    buffer = make_replay(backend, n_step=3)
    add_step(buffer, 0, 1)
    add_step(buffer, 1, 2)
    buffer.save(path)
    resumed = fastbuf.load(path, backend=backend)
    add_step(resumed, obs, obs + 1)
    assert held(resumed)["steps"].tolist() == steps
    assert held(resumed, n_step=1)["next_obs"].tolist() == [1, 2, obs + 1]
    assert not held(resumed)["terminated"].any()
    assert resumed.stats()["episodes"] == episodes


def test_the_episode_of_an_evicted_row_goes_on_with_its_step_number(backend, path):
    eventful(backend).save(path)
    resumed = fastbuf.load(path, backend=backend)
    resumed.add(
        {"pixels": [[2, 3, 4]], "clock": [1]},
        [0],
        [0],
        {"pixels": [[3, 4, 5]], "clock": [2]},
        False,
        env_ids=[2],
    )
    resumed.save(path)
    with np.load(path) as file:
        assert (file["rows/_env"][-1], file["rows/_step"][-1]) == (2, 1)


@pytest.mark.parametrize("compress", [False, True])
def test_numpy_opens_the_file_and_finds_each_frame_once_in_id_order(path, compress):
    buffer = make_replay("numba", 4, Field((3, 2), "uint8"), frame_stack=3)
    frames = np.arange(18, dtype=np.uint8).reshape(9, 2)
    for t in range(6):
        add_step(buffer, frames[t : t + 3], frames[t + 1 : t + 4], t)
    buffer.save(path, compress=compress)
    with np.load(path, allow_pickle=False) as file:
        assert file.files[0] == "manifest.json"
        assert json.loads(file["manifest.json"])["version"] == 3
        assert_same(file["rows/reward"], np.float32([2, 3, 4, 5]))
        assert_same(file["rows/obs"], frames[2:6, None])
        assert_same(file["heads/obs"], frames[None, 6:])
        assert file["pool/obs"].shape == (0, 3, 2)


def test_only_held_rows_are_written_and_compression_shrinks_them(path):
    buffer = make_buffer("numba", 1e6, {"x": Field((1000,), "uint8")})
    buffer.extend(x=np.ones((10, 1000), np.uint8))
    buffer.save(path)
    assert 10_000 < path.stat().st_size < 11_500
    buffer.save(path, compress=True)
    assert path.stat().st_size < 1500
    assert fastbuf.load(path).capacity == 1e6


def test_odd_keys_shapes_and_defaults_survive(backend, path):
    keys = [0, "0", None, 2.5, b"\xff", ("a", (1,)), np.int64(9), "../x", "", "é", "è", "a" * 70_000]
    fields = {
        "nested": {key: Field((), "int8", default=i) for i, key in enumerate(keys)},
        "éenv": (Field((2,), "uint64", default=[2**64 - 1, 0]), Field((2, 2), "float16", default=np.nan)),
        "reward": Field((0, 3)),
    }
    buffer = make_buffer(backend, fields=fields)
    buffer.add(reward=np.empty((0, 3)))
    buffer.save(path)
    resumed = fastbuf.load(path, backend=backend)
    assert type(resumed) is fastbuf.Buffer
    assert resumed.fields == fields
    assert list(resumed.fields["nested"]) == keys
    batch = resumed.get(resumed.add(reward=np.empty((0, 3))) - np.arange(2))
    assert [listed(batch.nested[key]) for key in keys] == [[i, i] for i in range(len(keys))]


def test_a_key_that_a_file_cannot_hold_is_refused(path):
    key = enum.Enum("Side", "LEFT").LEFT
    with pytest.raises(TypeError, match=r"Side\.LEFT.*pickle"):
        make_buffer("numba", fields={"x": {key: Field()}}).save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("option", [{"capacity": 0}, {"backend": "gpu"}, {"output": "list"}])
def test_a_bad_option_is_not_blamed_on_the_file(option):
    with pytest.raises(ValueError, match=next(iter(option))) as caught:
        fastbuf.load(VERSION_1, **option)
    assert not isinstance(caught.value, fastbuf.CheckpointError)


@pytest.mark.parametrize("compress", [False, True])
def test_saving_and_loading_hold_only_a_few_chunks(path, monkeypatch, compress):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 1 << 16)
    buffer = make_replay("numba", 2000, Field((500,)))
    data = np.random.default_rng(0).random((2, 2000, 500), np.float32)
    buffer.extend(data[0], np.zeros(2000, int), np.zeros(2000), data[1], False)  # ring and pool: 4 MB each
    tracemalloc.start()
    try:
        buffer.save(path, compress=compress)
        resumed = fastbuf.load(path, storage_dir=path.parent)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2_500_000
    assert_same(held(resumed), held(buffer))


def test_progress_bars_reach_the_end(path, capsys):
    pytest.importorskip("tqdm")
    eventful().save(path, progress=True)
    fastbuf.load(path, progress=True)
    shown = capsys.readouterr().err
    assert "Saving: 100%" in shown
    assert "Loading: 100%" in shown


def test_progress_without_tqdm_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"fastbuf\[progress\]"):
        eventful().save(path, progress=True)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("chunk_bytes", [1, 100, 1 << 20])
def test_info_summarises_the_episodes_that_are_held_whole(path, capsys, monkeypatch, chunk_bytes):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", chunk_bytes)
    buffer = make_replay("numba", 18, num_envs=2)
    for t in range(10):  # the first step of each env is evicted
        buffer.add([t, t], [0, 0], [t, -1], [t + 1, t + 1], [t in (1, 4, 8), False], [False, t in (2, 7)])
    buffer.save(path)
    assert main(["info", str(path), "--verify"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "ReplayBuffer 18 of 18 rows, ids 2 to 19",
        "episodes 5 started, 3 terminated, 2 truncated, 3 held from start to end",
        "length mean 4, min 3, max 5",
        "return mean 10, min -5, max 26",
        "checksums all correct",
        "action int64 () 144 bytes",
    } <= set(lines)


def test_info_reports_a_damaged_or_missing_file(path, capsys):
    buffer = make_buffer("numba", fields={"x": Field((9000,), "uint8")})
    buffer.add(x=np.full(9000, ord("a")))
    buffer.save(path)
    assert main(["info", str(path.with_name("none"))]) == 1
    assert "No such file" in capsys.readouterr().err
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"aaab", 1))
    assert main(["info", str(path), "--verify"]) == 1
    assert "rows/x fails its checksum" in capsys.readouterr().err
