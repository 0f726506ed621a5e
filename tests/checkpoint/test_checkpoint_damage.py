"""A file may hold anything. It is refused, or it gives a buffer that is safe to use.

With NUMBA_BOUNDSCHECK=1, and on the emulator, any access outside the buffer's memory fails these tests.
"""

import io
import json
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from support import assert_same, held
from test_checkpoint import VERSION_1, counters, eventful, play

import fastbuf
from fastbuf import CheckpointError
from fastbuf.checkpoint import manifest

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "damaged.npz"


@pytest.fixture(scope="module")
def original():
    with np.load(VERSION_1) as file:
        return dict(file)


@pytest.fixture
def members(original):
    return unpacked(original)


def unpacked(original):
    """The members of the version 1 file, to change: the manifest as a dict, and the arrays."""
    return {name: json.loads(part) if type(part) is bytes else part.copy() for name, part in original.items()}


def pack(path, members, compression=zipfile.ZIP_STORED):
    """Write members with `zipfile` and NumPy, so that all checksums are correct."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, part in members.items():
            if isinstance(part, np.ndarray):
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, part)
            else:
                archive.writestr(name, part if type(part) is bytes else json.dumps(part))
    return path


def test_a_file_that_other_tools_repacked_opens(path, members):
    assert_same(held(fastbuf.load(pack(path, members, zipfile.ZIP_DEFLATED))), held(eventful()))


def test_truncation_anywhere_is_named(path):
    data = VERSION_1.read_bytes()
    for size in [*range(50), *range(50, len(data), 97), *range(len(data) - 100, len(data))]:
        path.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match=r"damaged\.npz: .*truncated"):
            fastbuf.load(path)


def test_foreign_files_are_named(path):
    arrays = io.BytesIO()
    np.savez(arrays, x=np.zeros(3))
    web_app = pack(path, {"manifest.json": {"name": "app"}}).read_bytes()
    for data in [b"hello", pickle.dumps(eventful()), arrays.getvalue(), web_app]:
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match="not a fastbuf checkpoint"):
            fastbuf.load(path)


def test_a_newer_version_asks_for_an_upgrade(path):
    with pytest.raises(CheckpointError, match=r"version 4.*Upgrade"):
        fastbuf.load(pack(path, {"manifest.json": {"format": "fastbuf", "version": 4}}))


@pytest.mark.parametrize("compress", [False, True])
def test_a_flipped_bit_is_caught_or_changes_nothing(path, compress):
    eventful().save(path, compress=compress)
    data, rng, caught = path.read_bytes(), np.random.default_rng(0), 0
    again = path.with_name("again.npz")
    for bit in rng.choice(8 * len(data), 150, replace=False):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            fastbuf.load(path).save(again, compress=compress)
        except CheckpointError:
            caught += 1
        else:  # in a date, say
            assert again.read_bytes() == data
    assert caught > 90


def test_a_flipped_bit_in_rows_that_are_dropped_or_read_late_is_caught(path, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 5000)
    buffer = fastbuf.Buffer(30_000, {"x": fastbuf.Field((), "uint8")}, output="numpy")
    buffer.extend(x=np.full(30_000, ord("a")))
    buffer.save(path)
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"aaac", 1))
    with pytest.raises(CheckpointError, match="rows/x fails its checksum"):
        fastbuf.load(path, capacity=1)


@pytest.mark.parametrize(
    ("name", "index", "value", "cause"),
    [
        ("rows/_env", 0, 4, "no env"),
        ("rows/_env", 0, -1, "no env"),
        ("rows/_next", 0, 1, "does not link"),
        ("rows/_next", 0, 0, "does not link"),
        ("rows/_next", -1, 1, "links to a later one"),
        ("rows/_step", 0, -1, "out of range"),
        ("rows/_step", 0, 2**63 - 1, "out of range"),
        ("rows/_step", 3, 5, "continues an episode wrongly"),
        ("rows/truncated", 1, 1, "continues an episode wrongly"),
        ("rows/_broke", 3, 1, "continues an episode wrongly"),
        ("rows/_broke", 1, 2, "neither 0 nor 1"),
        ("rows/_unshifted", 1, 1, "pooled observations"),
        ("rows/_priority", 0, np.nan, "priority"),
        ("rows/_priority", 0, -1, "priority"),
        ("rows/_priority", 0, 1e300, "priority"),
        ("heads/_newest", 0, 18, "head"),
        ("heads/_newest", 2, 8, "head"),
        ("heads/_steps", 0, 7, "head"),
        ("heads/_steps", 2, -1, "head"),
        ("heads/_started", 0, 0, "head"),
        ("heads/_open", 3, 1, "head"),
        ("heads/_open", 0, 255, "neither 0 nor 1"),
    ],
)
def test_each_wrong_link_is_named(path, members, name, index, value, cause):
    array = members[name]
    (array.view(np.uint8) if array.dtype == bool else array)[index] = value
    with pytest.raises(CheckpointError, match=cause):
        fastbuf.load(pack(path, members))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rows/action": np.zeros(11, ">i8")}, "rows/action is not the int64 array"),
        ({"rows/action": np.zeros(11, object)}, "rows/action is not the int64 array"),
        ({"rows/action": np.zeros(12, np.int64)}, r"shape \(11,\)"),
        ({"rows/action": None}, "rows/action.npy is missing"),
        ({"surplus": b""}, "does not list"),
        ({"manifest.json": b"[" * 100_000}, "manifest is invalid"),
    ],
)
def test_members_must_be_those_of_the_manifest(path, members, change, cause):
    members = {name: part for name, part in (members | change).items() if part is not None}
    with pytest.raises(CheckpointError, match=cause):
        fastbuf.load(pack(path, members))


def claim(path, member, **sizes):
    """Overwrite a member's sizes in the table of contents."""
    data = bytearray(path.read_bytes())
    entry = data.rindex(member.encode()) - 46
    for name, size in sizes.items():
        struct.pack_into("<I", data, entry + {"compressed": 20, "whole": 24}[name], size)
    path.write_bytes(data)
    return path


def test_sizes_are_checked_before_anything_is_allocated(path, members):
    def refused(cause, file):
        tracemalloc.start()
        try:
            with pytest.raises(CheckpointError, match=cause):
                fastbuf.load(file)
            assert tracemalloc.get_traced_memory()[1] < 2_000_000
        finally:
            tracemalloc.stop()

    deflated = zipfile.ZIP_DEFLATED
    refused("manifest claims", pack(path, {"manifest.json": b" " * (2**24 + 1)}, deflated))
    refused("is not the", pack(path, members | {"rows/action": np.zeros(10**6)}, deflated))
    refused("more data than it can hold", claim(pack(path, members, deflated), "rows/action", whole=2**31))
    refused("than the file has", claim(pack(path, members), "rows/action", whole=2**31, compressed=2**31))
    refused("kind of compression", pack(path, members, zipfile.ZIP_BZIP2))
    members["manifest.json"]["capacity"] = members["manifest.json"]["counters"]["added"] = 10**8
    refused("is not the", pack(path, members))


def places(node):
    """Every (container, key) in some JSON."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


ODD_JSON = [None, True, -1, 0, 1, 2, 3, 12, 0.5, 2**62, 2**70, 1e300, np.nan, "", "obs", "array", [], [1], {}]


def mutate(rng, members):
    if rng.random() < 0.4:
        choices = list(places(members["manifest.json"]))
        container, key = choices[rng.integers(len(choices))]
        if rng.random() < 0.1:
            del container[key]
        else:
            container[key] = ODD_JSON[rng.integers(len(ODD_JSON))]
        return
    array = members[rng.choice([name for name in members if "/_" in name or name.endswith("ated")])]
    i, j = rng.integers(len(array), size=2)
    if rng.random() < 0.5:  # keeps sums, such as the size of the pool
        array[[i, j]] = array[[j, i]]
    else:
        array[i] = np.array(rng.choice([-1, 0, 1, 2, 3, 10, 11, 18, 19, 2**31 - 1, -(2**63)])).astype(
            array.dtype
        )


def test_wrong_content_with_correct_checksums_is_refused_or_safe(backend, path, original, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 150)
    rng, accepted, rounds = np.random.default_rng(len(backend)), 0, 130 if backend == "numba" else 80
    fields = eventful().fields
    for _ in range(rounds):
        members = unpacked(original)
        for _ in range(rng.choice([1, 1, 2])):
            mutate(rng, members)
        try:
            buffer = fastbuf.load(pack(path, members), backend=backend, capacity=rng.choice([None, 3, 20]))
        except CheckpointError:
            continue
        accepted += 1
        before = held(buffer, n_step=1)
        assert set(held(buffer, n_step=30)["steps"]) <= set(range(1, 12))
        if buffer.fields == fields and buffer.priority:
            play(buffer, [9])
            assert np.isfinite(buffer.sample(16).weight).all()
            kept = np.isin(before["ids"], held(buffer)["ids"])  # an add must not change what was held
            after = buffer.get(before["ids"][kept], n_step=1)
            assert_same(after.next_obs["pixels"], before["next_obs"]["pixels"][kept])
        assert counters(pickle.loads(pickle.dumps(buffer))) == counters(buffer)
    assert rounds // 10 < accepted < rounds // 2


def test_damaged_values_of_varying_length_are_refused_or_safe_to_read(path):
    with np.load(VERSION_1.with_name("checkpoint_v3_varying.npz")) as file:
        original = dict(file)
    rng, refused = np.random.default_rng(0), 0
    for name in [name for name in original if "/_values/" in name or "/_sizes/" in name] * 6:
        members = unpacked(original)
        array = members[name]
        if "/_sizes/" in name and len(array) > 1:  # the sum stays, so only the values can show it
            array[:2] += np.array([1, -1]) * rng.choice([1, 8, 2**20])
        else:
            array[rng.integers(min(len(array), 8)) * rng.choice([1, -1])] ^= rng.choice([1, 128])
        try:
            buffer = fastbuf.load(pack(path, members))
        except CheckpointError:
            refused += 1
            continue
        for obs in (buffer.column("obs"), buffer.column("next_obs")):
            web, ends = obs["web"], obs["web"].edge_index
            assert len(obs["text"].strings()) == len(buffer)
            assert (web.batch[ends] == np.arange(len(web)).repeat(np.diff(web.edge_ptr))).all()
    assert refused > 60
