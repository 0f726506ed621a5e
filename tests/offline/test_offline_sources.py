"""`load_dataset` on tables, folders and iterables, and what loading them costs."""

import csv
import dataclasses
import io
import json
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from episodes import (
    PLAN,
    episode,
    episodes,
    expected,
    flat,
    load,
    notes,
    only,
    steps,
    transitions,
    unflagged,
    with_next,
    without_final,
)
from support import assert_same, held, listed, make_replay

from fastbuf.offline import columns, progress

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")

NAMES = list(transitions(episodes(*PLAN))[0])
Step = namedtuple("Step", NAMES)
Record = dataclasses.make_dataclass("Record", NAMES)


@pytest.fixture(params=[1, 1 << 20], ids=["row-by-row", "one-chunk"])
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


@pytest.fixture
def pq():
    return pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("collect", [list, tuple, iter])
@pytest.mark.parametrize(
    "form",
    [
        dict,
        lambda step: Step(**step),
        lambda step: Record(**step),
        lambda step: {name: value.tolist() for name, value in step.items()},
        lambda step: {name: np.atleast_1d(value) for name, value in step.items()},
        lambda step: step | {"info": {"text": "go", "maybe": None, "ragged": [0] * int(step["rewards"] % 3)}},
    ],
    ids=["dict", "named tuple", "dataclass", "lists", "arrays of one", "odd infos"],
)
def test_single_transitions(form, collect):
    assert steps(load(collect(map(form, transitions(episodes(*PLAN)))))) == expected(*PLAN)


@pytest.mark.usefixtures("_any_chunks")
def test_transitions_as_old_gym_gives_them(backend):
    def play():
        obs = np.zeros(1, np.float32)  # reused
        for t, reward in enumerate([0, 0.5, 1]):
            obs[0] = t
            info = {"TimeLimit.truncated": True} if t == 1 else {}
            yield {"s": {"x": obs}, "a": t, "r": reward, "s2": {"x": obs + 1}, "done": t > 0, "info": info}

    got = held(load(play(), backend=backend))
    assert (listed(got["obs"]["x"]), listed(got["reward"])) == ([[0], [1], [2]], [0, 0.5, 1])
    assert (listed(got["truncated"]), listed(got["terminated"])) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "is missing in row 2"), (np.zeros(3), r"has the shape \(3,\) in row 2")],
)
def test_a_bad_transition_is_named(value, message):
    rows = transitions(episodes(*PLAN))
    rows[2]["next_obs"] = value
    with pytest.raises(ValueError, match=f"'next_obs' {message}"):
        load(rows)


def test_episodes_of_one_step_are_no_transitions():
    plan = ((1, "T"), (1, "t"))
    assert (
        steps(load(episodes(*plan))) == steps(load(list(map(with_next, episodes(*plan))))) == expected(*plan)
    )


def test_episodes_as_lists_of_transitions():
    assert steps(load([transitions([one]) for one in episodes(*PLAN)])) == expected(*PLAN)


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("capacity", [None, 4, 20])
def test_a_generator_of_episodes(capacity, backend):
    options = {"capacity": capacity, "backend": backend, "n_step": 3}
    parts = list(map(without_final, episodes(*PLAN)))
    buffer, same = load(iter(parts), **options), load(parts, **options)
    assert steps(buffer) == expected(*PLAN, final=False)[-(capacity or 0) :]
    assert_same(held(buffer), held(same))
    assert (buffer.capacity, buffer.dataset_report.dropped_for) == (
        same.capacity,
        same.dataset_report.dropped_for,
    )


def test_another_replay_buffer_is_not_iterated():
    with pytest.raises(TypeError, match=r"buffer\[:\]"):
        load(make_replay("numba"))


def cells(form=with_next):
    return {name: list(column) for name, column in flat(map(form, episodes(*PLAN))).items()}


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object).rename(columns=str.upper),
        lambda frame: frame.set_axis(range(10, 0, -1)).assign(note="fine", gap=None),
        lambda frame: frame.assign(
            obs=[row.tolist() for row in frame.obs], next_obs=[row.tolist() for row in frame.next_obs]
        ),
    ],
    ids=["arrays", "nullable", "objects", "other index", "lists"],
)
def test_a_dataframe(pd, change):
    assert steps(load(change(pd.DataFrame(cells())))) == expected(*PLAN)


def test_a_dataframe_with_dicts_and_its_episodes_in_the_index(pd):
    frame = pd.DataFrame(only(cells(without_final), "obs", "actions", "rewards"))
    frame["episode"] = pd.Categorical([f"run {obs[0] // 100}" for obs in frame.obs])
    frame["obs"] = [{"x": obs} for obs in frame.obs]
    buffer = load(frame.set_index("episode"), keys={"terminated": None})
    assert steps(buffer, "x") == expected(*unflagged(PLAN), final=False)


def test_missing_values_are_refused(pd, pa):
    data = cells()
    data["rewards"][3] = None
    for table in (pa.table(data), pd.DataFrame(data).convert_dtypes()):
        with pytest.raises(ValueError, match=r"'rewards'.*missing values"):
            load(table)


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("kind", ["list", "large", "fixed", "tensor", "nested", "struct"])
def test_arrow_and_parquet(pa, pq, tmp_path, kind):
    number, data = pa.float32(), cells()
    encode = {
        "list": pa.array,
        "large": lambda rows: pa.array(rows, pa.large_list(number)),
        "fixed": lambda rows: pa.array(rows, pa.list_(number, 2)),
        "tensor": lambda rows: pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(rows)),
        "nested": lambda rows: pa.array([{"x": {"y": [row, row]}} for row in rows]),
        "struct": lambda rows: pa.array([{"x": row, "text": "go"} for row in rows]),
    }[kind]
    table = pa.table(data | {name: encode(data[name]) for name in ("obs", "next_obs")})
    pq.write_table(table, tmp_path / "a", row_group_size=3)
    for name, writer in (("b", pa.ipc.new_file), ("c", pa.ipc.new_stream)):
        with writer(tmp_path / name, table.schema) as file:
            file.write_table(table, 4)
    keys = {"obs": {"nested": "obs/x/y", "struct": "obs/x"}.get(kind, "obs")}
    right = held(load(episodes(*PLAN)))
    if kind == "nested":
        right |= {name: np.stack([right[name]] * 2, 1) for name in ("obs", "next_obs")}
    pieces = pa.concat_tables([table.slice(0, 4), table.slice(4)])
    for source in (pieces, *tmp_path.iterdir(), io.BytesIO((tmp_path / "a").read_bytes())):
        assert_same(held(load(source, keys=keys)), right)


def test_interleaved_rows_in_a_file(pa, pq, tmp_path):
    plan = ((3, "t"), (3, "T"))
    data = flat(map(with_next, episodes(*plan))) | {"traj_id": np.repeat(["b", "a"], 3)}
    data = {name: column[[0, 3, 1, 4, 2, 5]] for name, column in data.items()}
    pq.write_table(pa.table({name: list(column) for name, column in data.items()}), tmp_path / "a")
    np.savez_compressed(tmp_path / "b.npz", **data)
    assert steps(load(tmp_path / "a")) == steps(load(tmp_path / "b.npz")) == expected(*plan)


def test_a_table_with_a_row_for_each_episode(pa):
    table = pa.Table.from_pylist(
        [{name: column.tolist() for name, column in one.items()} for one in episodes(*PLAN)]
    )
    with pytest.raises(ValueError, match=r"to_pylist\(\)"):
        load(table)
    assert steps(load(table.to_pylist())) == expected(*PLAN)


@pytest.mark.parametrize("cut", [10, 300])
def test_tables_that_are_cut_short(pa, pq, tmp_path, cut):
    table = pa.table(cells())
    pq.write_table(table, tmp_path / "a")
    with pa.ipc.new_file(tmp_path / "b", table.schema) as file:
        file.write_table(table)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="cut short"):
            load(io.BytesIO(path.read_bytes()[:-cut]))


@pytest.mark.parametrize("pattern", ["episode_{}.npz", "Run{}.NPZ", "{}/steps.npz"])
def test_a_folder_of_episodes_in_numeric_order(tmp_path, pattern):
    plan = [(2, "t")] * 12
    for number, one in enumerate(episodes(*plan)):
        path = tmp_path / pattern.format(number)
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            np.savez(file, **one)
    for name in ("._episode_0.npz", ".DS_Store", "README.md"):
        (tmp_path / name).write_text("no data")
    buffer = load(tmp_path)
    assert steps(buffer) == expected(*plan)
    assert buffer.dataset_report.ignored == ["README.md"]
    assert ("subfolders" in notes(buffer)) == ("/" in pattern)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{pattern.format(11)} is damaged"):
        load(tmp_path)


def test_a_folder_with_a_file_for_each_column(tmp_path):
    for name, column in flat(episodes(*PLAN)).items():
        np.save(tmp_path / f"{name}.npy", column)
    np.save(tmp_path / "config.npy", {"seed": 1})
    assert steps(load(tmp_path)) == expected(*PLAN)


def test_held_out_files_in_a_folder_are_named(tmp_path):
    for name in ("maze.npz", "maze-val.npz", "maze-interval.npz"):
        np.savez(tmp_path / name, **with_next(episode(0, 2)))
    assert notes(load(tmp_path)).startswith("The name 'maze-val.npz' suggests")


def test_a_structured_array():
    data = flat(map(with_next, episodes(*PLAN)))
    rows = np.array(
        list(zip(*data.values(), strict=True)), [(n, c.dtype, c.shape[1:]) for n, c in data.items()]
    )
    assert steps(load(rows)) == expected(*PLAN)


def test_a_folder_of_pickles(tmp_path):
    (tmp_path / "0.pkl").write_bytes(b"\x80")
    with pytest.raises(ValueError, match=r"'0\.pkl'.*never opened: pass a generator"):
        load(tmp_path)


def large_episodes():
    for number in range(40):
        one = with_next(episode(number, 50, "t"))
        yield one | {name: np.tile(one[name], 500) for name in ("obs", "next_obs")}


def write_groups(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for number, one in enumerate(large_episodes()):
            file.update({f"data/demo_{number}/{name}": column for name, column in one.items()})
    return path


def write_npz_groups(path):
    with path.open("wb") as file:
        np.savez_compressed(
            file, **{f"ep{i}/{name}": one[name] for i, one in enumerate(large_episodes()) for name in one}
        )
    return path


def write_zarr_groups(path):
    root = pytest.importorskip("zarr").open_group(path, mode="w")
    for number, one in enumerate(large_episodes()):
        for name, column in one.items():
            root.create_array(f"ep{number}/{name}", data=column)
    return path


def write_zarr(path):
    root = pytest.importorskip("zarr").open_group(path, mode="w")
    for name, column in flat(large_episodes()).items():
        root.create_array(name, data=column, chunks=(50, *column.shape[1:]))
    return path


def write_parquet(path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({name: list(column) for name, column in flat(large_episodes()).items()}), path)
    return path


def write_log(path, kind):
    pytest.importorskip("pyarrow")
    with path.open("w") as file:
        writer = csv.writer(file)
        if kind == "csv":
            writer.writerow(next(large_episodes()))
        for row in (
            {name: one[name][t].tolist() for name in one} for one in large_episodes() for t in range(50)
        ):
            writer.writerow(row.values()) if kind == "csv" else print(json.dumps(row), file=file)
    return path


@pytest.mark.parametrize(
    "make",
    [
        write_groups,
        write_npz_groups,
        write_zarr_groups,
        write_zarr,
        write_parquet,
        lambda path: write_log(path, "csv"),
        lambda path: write_log(path, "jsonl"),
        lambda path: large_episodes(),
        lambda path: ({name: one[name][t] for name in one} for one in large_episodes() for t in range(50)),
    ],
    ids=["groups", "npz groups", "zarr groups", "zarr", "parquet", "csv", "jsonl", "episodes", "transitions"],
)
def test_loading_streams(tmp_path, monkeypatch, make):
    """Into scratch files, so that all that is traced is beyond the buffer."""
    source = make(tmp_path / "data")
    load(source if source == tmp_path / "data" else make(None), capacity=1)  # compiling takes memory too
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1 << 18)
    tracemalloc.start()
    try:
        buffer = load(source, storage_dir=tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
        # pathlib interns names, which now and then makes CPython allocate its whole table of them anew.
        interned = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*pathlib*")])
        peak -= max((trace.size for trace in interned.traces), default=0)
    finally:
        tracemalloc.stop()
    assert steps(buffer) == expected(*[(50, "t")] * 40)
    assert peak < 2000 * 8000 / 5


@pytest.mark.parametrize("prefix", ["", "data/demo_0/"])
@pytest.mark.parametrize("shape", [(10**8, 10**6), (10**13, 1), (3, 2**30, 2**8)])
def test_a_file_that_declares_more_than_memory_holds(tmp_path, monkeypatch, prefix, shape):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data", "w") as file:
        file.create_dataset(f"{prefix}obs", shape, "f4", chunks=True)
        for name in ("actions", "rewards", "terminals", "timeouts"):
            file.create_dataset(prefix + name, shape[:1], "f4", chunks=True)
    monkeypatch.setattr("fastbuf.offline.flags.read_flags", lambda *_: pytest.fail("the file was read"))
    with pytest.raises((MemoryError, ValueError), match=r"of memory|number of rows in a source"):
        load(tmp_path / "data")


def test_only_long_loads_show_a_bar_unasked(capsys, monkeypatch):
    pytest.importorskip("tqdm")
    parts = episodes(*PLAN)
    load(parts)
    assert capsys.readouterr().err == ""
    load(parts, progress=True)
    assert "Loading: 100%" in capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 0)
    load(parts, progress=False)
    assert capsys.readouterr().err == ""
    load(iter(parts))
    shown = capsys.readouterr().err
    assert "Counting steps: 10" in shown
    assert "Loading: 100%" in shown
