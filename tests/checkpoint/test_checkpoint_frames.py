"""Format version 2: compressed frames, stacks on the last axis, bfloat16 and vectors of rewards."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, held, make_replay
from test_checkpoint_damage import mutate, pack, unpacked
from videos import filled, frames_of, steps_of

import fastbuf
from fastbuf import CheckpointError, Field
from fastbuf.checkpoint import manifest
from fastbuf.checkpoint.info import describe

lz4 = pytest.importorskip("lz4.block")
pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")

VERSION_2 = Path(__file__).parents[1] / "fixtures" / "checkpoint_v2.npz"


def eventful(**options):
    """A wrapped ring with resets, an unshifted step and a frame that does not compress."""
    t = np.arange(20)[:, None]
    frames = (np.arange(1024) // 100 + t).astype(np.uint8)
    frames[12] = np.arange(1024) ** 3 % 1021 % 256
    steps = steps_of(frames.reshape(20, 32, 32, 1), 2, -1, episode=5)
    steps["next_obs"][7] = 9
    for name in ("obs", "next_obs"):
        steps[name] = {
            "pixels": steps[name],
            "map": steps[name][:, :2],
            "depth": steps[name][..., 0],
        }
    space = {name: Field(value.shape[1:], "uint8") for name, value in steps["obs"].items()}
    options = {"compress": True, "frame_stack": {"pixels": 2, "map": 2}, "frame_axis": -1, **options}
    buffer = make_replay("numba", 9, space, n_step=2, **options)
    buffer.extend(**steps)
    return buffer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


@pytest.fixture(scope="module")
def original():
    with np.load(VERSION_2) as file:
        return dict(file)


def test_the_version_2_file_opens_whole(backend):
    buffer = fastbuf.load(VERSION_2, backend=backend, compress=None if backend == "numba" else False)
    expected = eventful(compress=False, frame_stack=None)
    assert_same(held(buffer), held(expected))
    assert_same(buffer.sample(8), expected.sample(8))
    assert "in 2 frames on the last axis, LZ4" in describe(VERSION_2, verify=True)


def test_frames_stay_compressed_on_the_way(path, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 1 << 17)
    buffer = filled(steps_of(frames_of(1000, (84, 84))), compress=True)
    fastbuf.load(VERSION_2).save(path)  # so that imports are not counted
    tracemalloc.start()
    try:
        buffer.save(path)
        loaded = fastbuf.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    plain = len(buffer) * 84 * 84
    assert max(path.stat().st_size, loaded.nbytes) < plain / 10
    assert peak < plain / 2
    assert_same(held(loaded), held(buffer))


@pytest.mark.parametrize("capacity", [None, 70, 1])
@pytest.mark.parametrize("compress", [False, True])
def test_load_converts_either_way_and_the_buffer_goes_on(path, compress, capacity, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 20_000)
    steps = steps_of(frames_of(200, noisy=0.1), episode=9)
    filled(steps, compress=not compress).save(path)
    buffer, expected = fastbuf.load(path, compress=compress, capacity=capacity), filled(steps, capacity)
    assert ("compress=True" in repr(buffer)) == compress
    for first in range(0, len(steps["obs"]), 10):
        assert_same(held(buffer), held(expected))
        for each in (buffer, expected):
            each.extend(**{name: column[first : first + 10] for name, column in steps.items()})


def test_a_plain_buffer_has_no_frames_to_stack(path):
    fastbuf.Buffer(2, {"x": Field()}, output="numpy").save(path)
    with pytest.raises(ValueError, match="observations of a ReplayBuffer"):
        fastbuf.load(path, frame_stack=2)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (lz4.compress(bytes(1023), store_size=False), "too short"),
        (lz4.compress(bytes(1025), store_size=False), "cannot be decoded"),
        (b"\x0f\xff\xff" + b"\xff" * 20, "cannot be decoded"),  # refers to bytes before its start
        (b"\x00", "too short"),
        (b"", "lacks a frame"),
        (bytes(1025), "size that no frame can have"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("table", ["rows", "pool"])
def test_each_damaged_frame_is_named(path, original, table, frame, cause):
    members = unpacked(original)
    sizes, name = members[f"{table}/_sizes/obs/pixels"].reshape(-1), f"{table}/_lz4/obs/pixels"
    members[name] = np.concatenate([np.frombuffer(frame, np.uint8), members[name][sizes[0] :]])
    sizes[0] = len(frame)
    leaf = members["manifest.json"]["fields"]["dict"][0][1]["dict"][0][1]
    leaf["lz4_bytes"][table == "pool"] = len(members[name])
    for compress in (None, False):
        with pytest.raises(CheckpointError, match=cause):
            fastbuf.load(pack(path, members), compress=compress)


def test_random_damage_with_correct_checksums_is_refused_or_safe(path, original, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 5000)
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(200):
        members = unpacked(original)
        if rng.random() < 0.5:
            stream = members[rng.choice([name for name in members if "_lz4" in name])]
            stream[rng.integers(len(stream), size=3)] = rng.choice([0, 15, 240, 255], 3)
        else:
            mutate(rng, members)
        try:
            buffer = fastbuf.load(pack(path, members), capacity=rng.choice([None, 3, 20]))
        except CheckpointError:
            continue
        accepted += 1
        assert_same(held(buffer), held(fastbuf.load(path, capacity=buffer.capacity, compress=False)))
    assert 20 < accepted < 150


def with_types(backend="numba"):
    obs, half = np.arange(14).reshape(7, 2) / 3, Field((2,), "bfloat16")
    extras = {"value": Field((), "bfloat16", default=0.1)}
    buffer = make_replay(backend, 5, half, half, extras=extras, reward_space=Field((2,)), n_step=2)
    buffer.extend(obs[:-1], -obs[:-1], obs[1:], obs[1:] + (np.arange(6) == 3)[:, None], False)
    return buffer


def test_the_version_2_file_with_bfloat16_and_vector_rewards_opens_whole(backend, path):
    buffer, expected = (
        fastbuf.load(file := VERSION_2.with_stem("checkpoint_v2_types"), backend=backend),
        with_types(),
    )
    assert buffer.fields == expected.fields
    assert_same(held(buffer), held(expected))
    assert "bfloat16" in describe(file, verify=True)
    buffer.save(path)
    assert_same(held(fastbuf.load(path)), held(expected))


def test_the_work_of_a_save_is_linear_in_the_compressed_leaves(tmp_path):
    def calls_to_save(leaves):
        space = {f"k{i}": Field((1024,), "uint8") for i in range(leaves)}
        buffer, calls = make_replay("numba", 8, space, compress=True), []
        obs = dict.fromkeys(space, np.zeros(1024, np.uint8))
        for _ in range(8):
            buffer.add(obs, 0, 0, obs, False)
        buffer.save(tmp_path / "file")
        earlier = sys.getprofile()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            buffer.save(tmp_path / "file")
        finally:
            sys.setprofile(earlier)
        return len(calls)

    assert calls_to_save(100) < 11 * calls_to_save(10)
