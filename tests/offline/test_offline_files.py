"""`load_dataset` on files that NumPy and h5py wrote, whole or damaged."""

import gzip
import io
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from support import assert_same, held, make_replay

from fastbuf.offline import columns, load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")


def load(source, **options):
    return held(load_dataset(source, output="numpy", n_step=3, **options))


def dataset(rows=60, width=3):
    rng = np.random.default_rng(0)
    return {
        "observations/position": rng.random((rows, width), np.float32),
        "observations/camera.top": rng.integers(0, 256, (rows, 2, 2), np.uint8),
        "actions": rng.random((rows, 2), np.float32),
        "rewards": rng.random((rows, 1)),
        "terminals": np.arange(rows) % 17 == 16,
        "timeouts": np.float32(np.arange(rows) % 23 == 22),
    }


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


def write_npz(path, data, save=np.savez):
    with open(path, "wb") as file:  # given a name, NumPy would add a suffix
        save(file, **data)
    return path


def write_hdf5(path, data, userblock_size=None, **options):
    with pytest.importorskip("h5py").File(path, "w", userblock_size=userblock_size) as file:
        for name, column in data.items():
            file.create_dataset(name, data=column, **options)
        file["metadata/algorithm"] = "SAC"
        file["metadata/policy/weight"] = np.zeros((4, 4))
    return path


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 700)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", [np.asarray, big_endian, np.asfortranarray])
def test_npz(tmp_path, save, form):
    data = {name: form(column) for name, column in dataset().items()}
    got = load(write_npz(tmp_path / "misnamed.hdf5", data | {"env": "Hopper", "config": {"seed": 1}}, save))
    assert_same(got, load(dataset()))
    assert list(got["obs"]) == ["position", "camera.top"]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip"}, {"compression": "lzf"}, {"userblock_size": 1024}]
)
@pytest.mark.parametrize("form", [np.asarray, big_endian])
def test_hdf5(tmp_path, options, form):
    data = {name: form(column) for name, column in dataset().items()}
    assert_same(load(write_hdf5(tmp_path / "misnamed.npz", data, **options)), load(dataset()))


@pytest.mark.parametrize("write", [write_npz, write_hdf5])
def test_file_objects_and_lists_of_files(tmp_path, write):
    path = write(tmp_path / "data", dataset())
    file = io.BytesIO(path.read_bytes())
    assert_same(load([str(path), file]), load([dataset(), dataset()]))
    assert not file.closed


def test_what_numpy_and_h5py_have_opened(tmp_path):
    with np.load(write_npz(tmp_path / "a", dataset() | {"config": {"seed": 1}})) as archive:
        assert_same(load(archive), load(dataset()))
    path = write_hdf5(tmp_path / "b", {f"data/demo_0/{name}": column for name, column in dataset().items()})
    with pytest.importorskip("h5py").File(path) as file:
        assert_same(load(list(file["data"].values())), load(dataset()))


@pytest.mark.parametrize("write", [write_npz, write_hdf5])
def test_columns_are_never_read_whole(tmp_path, monkeypatch, write):
    data = dataset(2000, 1000)
    path = write(tmp_path / "data", data)
    load_dataset(dataset(), output="numpy")  # compiling takes memory too
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1 << 18)
    tracemalloc.start()
    try:
        buffer = load_dataset(path, output="numpy", capacity=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(held(buffer)["next_obs"]["position"][-1], data["observations/position"][-1])
    assert peak < data["observations/position"].nbytes / 4


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_nothing_is_unpickled(tmp_path):
    with pytest.raises(ValueError, match="'actions' holds pickled objects"):
        load(write_npz(tmp_path / "data", dataset() | {"actions": Trap()}))
    with pytest.raises(ValueError, match=r"is a pickle.*load_from_pkl"):
        load(io.BytesIO(pickle.dumps(Trap())))


@pytest.mark.parametrize("write", [write_npz, write_hdf5])
def test_a_file_that_is_cut_short(tmp_path, write):
    path = write(tmp_path / "data", dataset())
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="cut short"):
        load(path)


def test_a_flipped_bit_is_found_although_the_last_row_is_dropped(tmp_path):
    data = dataset(2000)
    raw = bytearray(write_npz(tmp_path / "data", data).read_bytes())
    raw[raw.index(data["actions"][1000].tobytes())] ^= 1
    with pytest.raises(ValueError, match=r"'actions' is damaged.*CRC"):
        load(io.BytesIO(raw))


def test_a_header_that_promises_too_much(tmp_path):
    path = write_npz(tmp_path / "data", {n: column for n, column in dataset().items() if n != "terminals"})
    with zipfile.ZipFile(path, "a") as archive, archive.open("terminals.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "|b1", "fortran_order": False, "shape": (2**50,)}
        )
    with pytest.raises(ValueError, match=r"'terminals' is damaged.*it has 0"):
        load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"MATLAB 5.0\0", "neither HDF5 nor .npz: it starts with b'MATLAB"),
        (gzip.compress(b"data", mtime=0), "Unpack it first"),
        (b"\x93NUMPY\x01\x00", "one .npy array"),
        (b"PK\x05\x06" + bytes(18), "zip archive without arrays"),
    ],
    ids=["empty", "mat", "gzip", "npy", "zip"],
)
def test_other_formats(content, message):
    with pytest.raises(ValueError, match=message):
        load(io.BytesIO(content))


def test_paths_that_are_no_dataset(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="Nothing is downloaded"):
        load(tmp_path / "D4RL/door/human-v2")
    make_replay("numba").save(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"checkpoint. Open it with fastbuf\.load"):
        load(tmp_path / "saved")


def test_missing_h5py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"fastbuf\[hdf5\]"):
        load(io.BytesIO(b"\x89HDF\r\n\x1a\n"))


def test_importing_is_light():
    code = "import sys, fastbuf.offline; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    heavy = {"h5py", "minari", "stable_baselines3", "torch", "zarr", "pyarrow", "pandas", "av", "PIL", "tqdm"}
    heavy |= {"google.protobuf", "google_crc32c"}
    assert not heavy & set(modules.split())
