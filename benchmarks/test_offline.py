"""Time `load_dataset` and `to_dict` on 1M steps of HalfCheetah's size, in episodes of 1,000."""

import numpy as np
import pytest

from fastbuf.offline import load_dataset

pytestmark = [
    pytest.mark.benchmark(group="offline"),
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
