"""Time `load_dataset` and `to_dict` on 1M steps of HalfCheetah's size, as columns and as episodes."""

from functools import partial
from itertools import repeat
from time import process_time
from timeit import timeit

import numpy as np
import pytest

from fastbuf.offline import load_dataset
from tests.offline.tfds_files import write_rlds

pytestmark = [
    pytest.mark.benchmark(group="offline", timer=process_time),
    pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning"),
]

EPISODE = 1000


@pytest.fixture(scope="module")
def data(request):
    episodes = max(1, round(1000 * request.config.getoption("scale")))
    rng, rows = np.random.default_rng(0), episodes * EPISODE
    obs = rng.standard_normal((episodes, EPISODE + 1, 17), np.float32)
    return {
        "observations": obs[:, :-1].reshape(rows, 17),
        "actions": rng.standard_normal((rows, 6), np.float32),
        "rewards": rng.standard_normal(rows, np.float32),
        "next_observations": obs[:, 1:].reshape(rows, 17),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % EPISODE == EPISODE - 1,
    }


def write(form, data, folder):
    if form == "dict":
        return data
    path = folder / "data.npz"
    if form.startswith("npz"):
        (np.savez if form == "npz" else np.savez_compressed)(path, **data)
        return path
    path = path.with_suffix(".hdf5")
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, column in data.items():
            file.create_dataset(name, data=column, compression=None if form == "hdf5" else "gzip")
    return path


@pytest.mark.parametrize("successors", ["given", "next_row"])
@pytest.mark.parametrize("form", ["dict", "hdf5", "npz", "hdf5_gzip", "npz_deflated"])
def test_load_dataset(benchmark, data, tmp_path, form, successors):
    rows = len(data["rewards"])
    if successors == "next_row":
        data = {name: column for name, column in data.items() if name != "next_observations"}
        rows -= rows // EPISODE
    source = write(form, data, tmp_path)
    buffer = benchmark.pedantic(load_dataset, (source,), {"output": "numpy"}, rounds=3, warmup_rounds=1)
    for path in tmp_path.iterdir():
        path.unlink()
    assert len(buffer) == rows


def test_to_dict(benchmark, data):
    columns = benchmark.pedantic(load_dataset(data, output="numpy").to_dict, rounds=3, warmup_rounds=1)
    assert np.array_equal(columns["next_observations"], data["next_observations"])


def write_groups(path, groups, steps):
    rng = np.random.default_rng(0)
    with pytest.importorskip("h5py").File(path, "w") as file:
        for number in range(groups):
            obs = rng.standard_normal((steps + 1, 17), np.float32)
            file.create_group(f"data/demo_{number}").update(
                obs=obs[:-1],
                next_obs=obs[1:],
                actions=obs[1:, :6],
                rewards=obs[1:, 0],
                dones=np.arange(steps) == steps - 1,
            )
    return path


def read_groups(path):
    """Every array, and nothing else."""
    with pytest.importorskip("h5py").File(path) as file:
        for demo in file["data"].values():
            for array in demo.values():
                array[()]


def load(source):
    return load_dataset(source, output="numpy", progress=False)


def ratio(benchmark, ours, other):
    """Of the least CPU times of two calls that take turns, so that both meet the same noise."""
    others = []
    benchmark.pedantic(
        ours,
        setup=lambda: others.append(timeit(other, timer=process_time, number=1)),
        rounds=5,
        warmup_rounds=1,
    )
    benchmark.extra_info["ratio"] = result = benchmark.stats["min"] / min(others)
    print(f"{benchmark.name}: {result:.2f} times {min(others):.3f} s")
    return result


def test_groups_against_h5py(benchmark, request, tmp_path):
    path = write_groups(tmp_path / "data", max(1, round(5000 * request.config.getoption("scale"))), 200)
    times = ratio(benchmark, lambda: load(path), lambda: read_groups(path))
    assert times < 1.5 or request.config.getoption("scale") < 1


def write_log(form, path, episodes, steps=20):
    rng, rows = np.random.default_rng(0), episodes * steps
    columns = {f"obs_{i}": rng.random(rows) for i in range(17)} | {"action": rng.random(rows), "reward": 1.0}
    frame = pytest.importorskip("pandas").DataFrame(
        columns | {"terminated": False, "episode": np.arange(rows) // steps}
    )
    {
        "csv": frame.to_csv,
        "parquet": frame.to_parquet,
        "jsonl": partial(frame.to_json, orient="records", lines=True),
    }[form](path)
    return path


def write_aloha(path, episodes, steps=20):
    path.mkdir()
    for number in range(episodes):
        with pytest.importorskip("h5py").File(path / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"] = True
            file.update(dict.fromkeys(["observations/qpos", "action"], np.ones((steps, 14))))
    return path


def write_shards(path, episodes, steps=20):
    last = np.arange(steps) == steps - 1
    one = {
        "observation": np.ones((steps, 17)),
        "action": np.ones(steps),
        "reward": 0.0 * last,
        "is_last": last,
    }
    return write_rlds(path, {"train": [[{"steps": one}] * episodes]})


WRITERS = {form: partial(write_log, form) for form in ("csv", "jsonl", "parquet")}
WRITERS |= {"aloha": write_aloha, "rlds": write_shards}


@pytest.mark.parametrize(
    "form", ["groups", "list", "generator", "folder", "csv", "jsonl", "parquet", "aloha", "rlds"]
)
def test_ten_times_the_episodes(benchmark, request, tmp_path, form):
    def source(count):
        if form == "groups":
            return partial(load, write_groups(tmp_path / str(count), count, 200))
        if form in WRITERS:
            return partial(load, WRITERS[form](tmp_path / str(count), count))
        one = {
            "obs": np.ones((201, 17)),
            "act": np.ones(200),
            "rew": np.ones(200),
            "terminals": np.zeros(200),
        }
        if form != "folder":
            return lambda: load([one] * count if form == "list" else repeat(one, count))
        (tmp_path / str(count)).mkdir()
        for number in range(count):
            np.savez(tmp_path / str(count) / f"{number}.npz", **one)
        return partial(load, tmp_path / str(count))

    count = max(1, round((50 if form in ("aloha", "folder") else 300) * request.config.getoption("scale")))
    # The small buffers stay alive, or else they would reuse their memory while the large one takes new pages.
    small = source(count)
    assert ratio(benchmark, source(10 * count), lambda: [small() for _ in range(10)]) < 1.2
