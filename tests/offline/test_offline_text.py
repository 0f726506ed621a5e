"""Task strings, instructions and other text load as text fields."""

import io
import json

import numpy as np
import pytest
from episodes import PLAN, episodes, expected, flat, load, steps, transitions, with_next, without_final
from lerobot_files import lerobot
from support import listed
from test_offline_formats import hdf5  # noqa: F401 (a fixture)
from test_offline_robots import rewritten, rlds  # noqa: F401 (a fixture)

import fastbuf
from fastbuf import Field
from fastbuf.offline import columns

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")

TASKS = ["lift the cube", "öffne die Tür, 开门", "", 'say "stop"']
ROWS = [task for task, (count, _) in zip(TASKS, PLAN, strict=True) for _ in range(count)]


@pytest.fixture(params=[1, 1 << 20], ids=["row-by-row", "one-chunk"], autouse=True)
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)


def assert_tasks(buffer, part=None):
    obs = buffer.column("obs")
    numbers = listed((obs if part is None else obs[part])[:, 0] // 100)
    assert buffer.fields["task"] == Field((), "str")
    assert buffer.column("task").strings() == [TASKS[int(number)] for number in numbers]
    assert len(numbers) >= 6


@pytest.mark.parametrize("form", [with_next, without_final])
@pytest.mark.parametrize(
    "kind", [list, np.array, lambda rows: np.array([row.encode() for row in rows])[:, None]]
)
def test_a_column_of_text(form, kind):
    assert_tasks(load(flat(map(form, episodes(*PLAN))) | {"task": kind(ROWS)}, extras=["task"]))


def test_text_in_transitions_tables_and_logs():
    pandas, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    rows = [
        {name: value.tolist() for name, value in step.items()} | {"task": task}
        for step, task in zip(transitions(episodes(*PLAN)), ROWS, strict=True)
    ]
    frame = pandas.DataFrame(rows).rename(columns=str.title)
    with pytest.raises(ValueError, match="'Task' is not in UTF-8"):
        load(io.BytesIO(frame.to_csv().encode("latin-1", "ignore")), extras=["task"])
    files = (frame.to_csv().encode(), frame.to_parquet(), "\n".join(map(json.dumps, rows)).encode())
    for source in (rows, frame, pa.Table.from_pylist(rows), *map(io.BytesIO, files)):
        assert_tasks(load(source, extras=["task"]))


def test_one_text_for_each_episode(hdf5):  # noqa: F811
    parts = [one | {"task": task} for one, task in zip(episodes(*PLAN), TASKS, strict=True)]
    groups = {f"episode_{number}": one for number, one in enumerate(parts)}
    for source in (parts, iter(parts), groups, hdf5(groups)):
        assert_tasks(load(source, extras=["task"]))


def test_text_observations_and_actions_make_a_round_trip(tmp_path):
    text = Field((), "str")
    buffer = fastbuf.ReplayBuffer(
        9, {"room": text, "x": Field()}, text, extras={"task": text}, output="numpy"
    )
    for room, after in (("hall", "attic"), ("attic", "hall"), ("hall", "7")):
        buffer.add({"room": room, "x": 0}, f"to {after}", 1, {"room": after, "x": 0}, False, task="look")
        if after == "hall":
            buffer.end_episode()
    np.savez(tmp_path / "steps.npz", **buffer.to_dict())
    loaded = load(tmp_path / "steps.npz")
    assert (loaded.fields, listed(loaded.episodes().length)) == (buffer.fields, [2, 1])
    assert {name: listed(c) for name, c in loaded.to_dict().items()} == {
        name: listed(c) for name, c in buffer.to_dict().items()
    }


def test_text_in_csv_may_be_damaged_numbers():
    pytest.importorskip("pyarrow")
    file = io.BytesIO(b"s,a,r,s2,terminal,cost\n0,up,1,1,0,2.5\n1,left,1,2,1,n/a\n")
    with pytest.raises(ValueError, match=r"'a' holds 'up' in row 0.*'str'"):
        load(file)
    assert load(file, action_space=Field((), "str")).column("action").strings() == ["up", "left"]
    with pytest.raises(ValueError, match="'cost' holds 'n/a' in row 1"):
        load(file, action_space=Field((), "str"), extras=["cost"])


@pytest.mark.parametrize("version", [2, 3])
def test_lerobots_tasks(tmp_path, version):
    rewritten(
        lerobot(tmp_path, version), lambda table: table.append_column("task_index", table["episode_index"])
    )
    with pytest.raises(ValueError, match="no list of tasks"):
        load(tmp_path, extras=["task"])
    tasks = pytest.importorskip("pandas").DataFrame({"task_index": range(4)}, TASKS)[::-1]
    if version == 2:
        tasks.reset_index(names="task").to_json(tmp_path / "meta/tasks.jsonl", orient="records", lines=True)
    else:
        tasks.to_parquet(tmp_path / "meta/tasks.parquet")
    assert_tasks(load(tmp_path, extras=["task"]), "observation.state")
    assert_tasks(load(tmp_path, extras=["task"], split="test", keep_last=True), "observation.state")


def test_rlds_instructions(rlds):  # noqa: F811
    name = "natural_language_instruction"
    buffer = load(rlds, extras=["task", name])
    assert buffer.column("task").strings() == buffer.column(name).strings() == ["gö"] * 10
    whole = load(rlds, keys={"obs": "observation"})
    assert whole.column("next_obs")[name].strings() == ["gö"] * 10
    assert steps(load(rlds), "state")[:3] == expected((3, "T"))


def test_text_that_looks_like_numbers(hdf5):  # noqa: F811
    text = Field((), "str")
    buffer = fastbuf.ReplayBuffer(9, text, text, output="numpy")
    buffer.add("1 + 2", "3", 1, "3 + 4", False)
    buffer.add("3 + 4", "7", 1, "", True)
    one = {"observations": [b"1 + 2", b"3 + 4", b""], "actions": [b"3", b"7"], "rewards": [1, 1]}
    minari = hdf5({"episode_0": one | {"terminations": [0, 1], "truncations": [0, 0]}})
    for source in (buffer.to_dict(), minari):
        assert load(source).column("obs").strings() == ["1 + 2", "3 + 4"]
        assert load(source).column("action").strings() == ["3", "7"]


@pytest.mark.parametrize("cell", ["tensor([0.5, 1.0])", "(array([1.]), {})", "[np.float32(1.0)]", "[1. 2.]"])
def test_printed_arrays_are_no_text(cell):
    data = {"obs": [cell], "action": [1], "reward": [1], "next_obs": [cell], "terminated": [1]}
    with pytest.raises(ValueError, match="'obs' holds text such as"):
        load(data)


def test_transitions_of_only_text():
    rows = [
        {"obs": room, "action": "go", "next_obs": "hall", "terminated": True} for room in ("attic", "den")
    ]
    assert load(rows, keys={"reward": None}).column("obs").strings() == ["attic", "den"]
