"""The formats that load from their path alone. `test_offline_owners.py` uses their own writers."""

import json
import shutil
import sys

import numpy as np
import pytest
from episodes import (
    NO_LIMIT,
    PLAN,
    answers,
    episode,
    episodes,
    expected,
    flat,
    load,
    notes,
    only,
    steps,
    unflagged,
    with_next,
    without_final,
)
from lerobot_files import lerobot
from support import assert_same, held, listed

from fastbuf import DatasetWarning
from fastbuf.offline import columns

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")

DEMOS = [(3, "T")] * 12
ENDS = np.cumsum([count for count, _ in PLAN])


@pytest.fixture(params=[100, 1 << 20], ids=["small-chunks", "one-chunk"], autouse=True)
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)


@pytest.fixture
def hdf5(tmp_path):
    """Writes nested dicts as groups, and `attrs` by path."""
    h5py = pytest.importorskip("h5py")

    def fill(group, tree):
        for name, node in tree.items():
            if isinstance(node, dict):
                fill(group.create_group(name), node)
            else:
                group[name] = node

    def write(tree, attrs=()):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            fill(file, tree)
            for path, values in dict(attrs).items():
                file[path].attrs.update(values)
        return tmp_path / "data.h5"

    return write


def recognised(source, name, **options):
    buffer = load(source, **options)
    assert buffer.dataset_report.format == name
    assert f"(format: {name})" in str(buffer.dataset_report)
    return buffer


def robomimic(parts, next_obs=True):
    def demo(one):
        sides = {"obs": one["obs"][:-1], "next_obs": one["obs"][1:]}
        sides = {
            name: {"object": obs, "robot0_eef_pos": -obs}
            for name, obs in sides.items()
            if next_obs or name == "obs"
        }
        dones = np.int64(np.arange(len(one["rewards"])) > 0)  # every success step
        return only(one, "actions", "rewards") | sides | {"states": np.zeros((len(dones), 5)), "dones": dones}

    masks = {"train": np.array([f"demo_{i}" for i in (10, 2, 0)], "S"), "valid": np.array(["demo_11"], "S")}
    return {"data": {f"demo_{number}": demo(one) for number, one in enumerate(parts)}, "mask": masks}


@pytest.mark.parametrize("next_obs", [True, False])
@pytest.mark.with_torch
def test_robomimic(hdf5, next_obs, backend):
    path = hdf5(robomimic(episodes(*DEMOS), next_obs))
    with pytest.warns(DatasetWarning, match="flags='last'"):
        assert held(recognised(path, "robomimic"))["terminated"].sum() == 24
    buffer = load(path, flags="last", backend=backend)
    assert steps(buffer, "object") == expected(*DEMOS, final=next_obs)
    assert list(buffer.fields["obs"]) == ["object", "robot0_eef_pos"]
    assert_same(held(load(path, flags="last", keys=buffer.dataset_report.keys)), held(buffer))
    assert steps(load(path, flags="last", keys={"obs": "obs/object"})) == steps(buffer, "object")


def test_robomimic_splits(hdf5):
    tree = robomimic(episodes(*DEMOS))
    tree["mask"] |= {"old": np.array(["demo_1", "demo_99"], "S"), "text": ["demo_3"]}
    path = hdf5(tree)
    for split, numbers in {"train": [0, 2, 10], "valid": [11], "text": [3]}.items():
        assert [step[0] // 100 for step in steps(load(path, split=split), "object")][::3] == numbers
    with pytest.raises(ValueError, match=r"no split 'val'.*'train', 'valid'"):
        load(path, split="val")
    with pytest.raises(ValueError, match="lists 'demo_99'"):
        load(path, split="old")


def test_keys_from_the_root_choose_one_group(hdf5):
    keys = {role: f"data/demo_0/{role}" for role in ("obs", "next_obs", "actions", "rewards")}
    buffer = load(hdf5(robomimic(episodes(*DEMOS))), keys=keys | {"terminated": None})
    assert steps(buffer, "object") == expected((3, ""))


def test_other_letter_case_and_column_shapes(hdf5):
    def changed(tree):
        return {
            name.title(): changed(node) if isinstance(node, dict) else np.float32(node).reshape(len(node), -1)
            for name, node in tree.items()
        }

    buffer = recognised(hdf5(changed(only(robomimic(episodes(*DEMOS)), "data"))), "robomimic", flags="last")
    assert steps(buffer, "Object") == expected(*DEMOS)


def test_libero(hdf5):
    """Its observations are those that the actions led to."""
    demos = {
        f"demo_{number}": only(one, "actions", "rewards")
        | {"obs": {"ee_pos": one["obs"][1:]}, "dones": np.uint8(one["terminated"])}
        for number, one in enumerate(episodes(*DEMOS))
    }
    path = hdf5({"data": demos}, {"data": {"bddl_file_name": "task.bddl"}})
    buffer = recognised(path, "LIBERO")
    assert listed(held(buffer)["obs"]["ee_pos"][:3, 0]) == [1, 2, 3]
    assert "alignment='dummy_row'" in notes(buffer)
    assert steps(load(path, alignment="dummy_row"), "ee_pos") == [s for s in expected(*DEMOS) if s[0] % 100]


def test_isaac_lab(hdf5):
    start = {"initial_state": {"articulation": {"robot": {"joint_position": np.zeros((1, 9))}}}}
    demos = [start] + [
        start | {"actions": one["actions"], "obs": {"eef_pos": one["obs"][:-1]}} for one in episodes(*PLAN)
    ]
    path = hdf5({"data": {f"demo_{number}": demo for number, demo in enumerate(demos)}})
    buffer = recognised(path, "Isaac Lab")
    assert steps(buffer, "eef_pos", rewards=False) == expected(*unflagged(PLAN), final=False)
    assert "no rewards" in notes(buffer)
    assert "no flags" in notes(buffer)
    assert len(load(path, keep_last=True)) == 10


@pytest.mark.parametrize("observed", [True, False])
def test_maniskill(hdf5, observed):
    def trajectory(one):
        success = np.arange(3) > 0
        states = {"env_states": {"cube": one["obs"]}, "obs": {"cube": one["obs"]} if observed else {}}
        return one | states | {"terminated": success, "success": success, "truncated": np.zeros(3, bool)}

    path = hdf5({f"traj_{number}": trajectory(one) for number, one in enumerate(episodes(*DEMOS))})
    buffer = recognised(path, "ManiSkill")
    assert steps(buffer, "cube") == [
        (obs, after, "T" * (obs % 100 > 0)) for obs, after, _ in expected(*DEMOS)
    ]
    assert "flags='last'" in notes(buffer)
    assert ("'env_states'" in notes(buffer)) != observed
    assert steps(load(path, flags="last"), "cube") == expected(*DEMOS)


@pytest.mark.parametrize("in_tuples", [False, True])
def test_d3rlpy(hdf5, in_tuples):
    plan, tree = PLAN * 3, {"num_episodes": 12, "version": "2.1", "columns": ["observations", "actions"]}
    for i, one in enumerate(episodes(*plan)):
        for name in [f"observations_{i}_{j}" for j in range(2)] if in_tuples else [f"observations_{i}"]:
            tree[name] = one["obs"][:-1]
        tree |= {f"actions_{i}": one["actions"], f"rewards_{i}": one["rewards"][:, None]}
        tree[f"terminated_{i}"] = one["terminated"][-1]
    assert steps(recognised(hdf5(tree), "d3rlpy"), 1 if in_tuples else None) == expected(*plan, final=False)
    with pytest.raises(ValueError, match="declares 13 episodes and has 12"):
        load(hdf5(tree | {"num_episodes": 13}))


def test_d3rlpy_1(hdf5):
    data = only(
        flat(map(without_final, episodes(*PLAN))),
        "actions",
        "rewards",
        observations="obs",
        terminals="terminated",
    )
    data |= {"episode_terminals": np.float32(np.isin(range(1, 11), ENDS)), "discrete_action": False}
    assert steps(recognised(hdf5(data), "d3rlpy")) == expected(*PLAN, final=False)


@pytest.mark.parametrize("plan", [((3, "T"), (4, ""), (1, "T")), ((3, "T"),)])
@pytest.mark.parametrize("rewards", [True, False])
def test_imitation(tmp_path, plan, rewards):
    data = only(flat(episodes(*plan)), "obs", acts="actions", **({"rews": "rewards"} if rewards else {}))
    data |= {"indices": np.cumsum([count for count, _ in plan[:-1]]), "terminal": [bool(e) for _, e in plan]}
    np.savez(tmp_path / "final.npz", **data, infos=np.array([{}] * len(data["acts"])))
    buffer = recognised(tmp_path / "final.npz", "imitation")
    assert steps(buffer, rewards=rewards) == expected(*plan)
    assert "keys={'truncated': 'terminal'}" in notes(buffer)
    buffer = load(tmp_path / "final.npz", keys={"truncated": "terminal"})
    assert steps(buffer, rewards=rewards) == expected(*[(count, ending.lower()) for count, ending in plan])


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr")


def diffusion_policy(zarr, path, version=2):
    data, root = (
        flat(map(without_final, episodes(*PLAN))),
        zarr.open_group(path, mode="w", zarr_format=version),
    )
    for name, column in only(data, state="obs", keypoint="obs", action="actions").items():
        root.create_array(f"data/{name}", data=column, chunks=(4, column.shape[1]))
    root.create_array("meta/episode_ends", data=ENDS)
    return root


@pytest.mark.parametrize("version", [2, 3])
def test_diffusion_policy(zarr, tmp_path, version):
    folder = tmp_path / "pusht.zarr"
    root = diffusion_policy(zarr, folder, version)
    of_files = shutil.make_archive(str(folder), "zip", folder)
    of_folder = shutil.make_archive(str(tmp_path / "other"), "zip", tmp_path, folder.name)
    right = expected(*unflagged(PLAN), final=False)
    for source in (folder, of_files, of_folder, root):
        buffer = recognised(source, "Diffusion Policy")
        assert steps(buffer, "state", rewards=False) == right
        assert list(buffer.fields["obs"]) == ["keypoint", "state"]
        assert "chunks" not in notes(buffer)
    for name in ("state", "data/state"):
        assert steps(load(folder, keys={"obs": name}), rewards=False) == right
    assert steps(load(folder, extras=["keypoint"]), rewards=False) == right


def test_a_damaged_zarr_store(zarr, tmp_path):
    diffusion_policy(zarr, tmp_path)
    chunk = tmp_path / "data/state/1.0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"1\.0 is damaged or cut short"):
        load(tmp_path)
    chunk.unlink()
    with pytest.warns(DatasetWarning, match="chunks of 'data/state' are not in the store"):
        load(tmp_path)


def test_a_zarr_store_is_not_unpickled(zarr, tmp_path):
    diffusion_policy(zarr, tmp_path)
    path = tmp_path / "data/keypoint/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(ValueError, match="'data/keypoint' holds pickled objects"):
        load(tmp_path)
    assert len(load(tmp_path, keys={"obs": "state"})) == 6


def tianshou_ring(data, rows, size):
    """The newest `size` of the first `rows` steps."""
    ring = {name: np.zeros((size, *column.shape[1:]), column.dtype) for name, column in data.items()}
    for row in range(rows):
        for name, column in data.items():
            ring[name][row % size] = column[row]
    return ring


@pytest.mark.parametrize(("rows", "size"), [(3, 10), (10, 10), (10, 4)])
def test_tianshou(hdf5, rows, size):
    data = only(
        flat(map(with_next, episodes(*PLAN))),
        "obs",
        "terminated",
        "truncated",
        act="actions",
        rew="rewards",
        obs_next="next_obs",
    )
    meta = tianshou_ring(data | {"done": data["terminated"] | data["truncated"]}, rows, size) | {"info": {}}
    path = hdf5(
        {"_meta": meta, "last_index": [(rows - 1) % size]}, {"/": {"maxsize": size, "_size": min(rows, size)}}
    )
    right = expected(*PLAN)[:rows][-size:]
    assert steps(recognised(path, "Tianshou")) == right
    assert steps(load(path, keys={"obs": "_meta/obs", "action": "_meta/act"})) == right
    with pytest.importorskip("h5py").File(path) as file:
        assert steps(load(file["_meta"])) == right


def ogbench(form, task=False):
    """Three episodes of 10 steps, as its file, or as its reader's regular or compact dict."""
    obs = flat(episodes(*[(10, "t")] * 3))["obs"]
    last = np.arange(33) % 11 == 10
    data = {"observations": obs, "actions": obs[:, :1] + 0.5, "terminals": last}
    if task:
        data |= {"rewards": obs[:, 0] + 1, "masks": np.float32(np.arange(33) % 11 < 8)}
    if form == "compact":
        return data | {"valids": np.float32(~last), "terminals": np.float32(last | np.roll(last, -1))}
    if form == "regular":
        data |= {"next_observations": np.roll(obs, -1, 0), "terminals": np.float32(np.roll(last, -1))}
        return {name: column[~last] for name, column in data.items()}
    return data


@pytest.mark.parametrize("form", ["file", "regular", "compact"])
def test_ogbench(form):
    data, right = ogbench(form), expected(*[(10, "t")] * 3)
    assert steps(recognised(data | {"qpos": data["observations"]}, "OGBench"), rewards=False) == right
    assert steps(recognised(data, "OGBench", format="OGBench"), rewards=False) == right
    if form != "compact":  # episodes of one length are no sign of it
        assert {"format": "ogbench"} in answers(data)[0]


@pytest.mark.parametrize("form", ["file", "regular", "compact"])
def test_ogbench_tasks(form):
    data = ogbench(form, task=True)
    endings = {8: "T", 9: "Tt"}
    assert steps(recognised(data, "OGBench", format="ogbench")) == [
        (*step[:2], endings.get(step[0] % 100, "")) for step in expected(*[(10, "")] * 3)
    ]
    assert steps(load(data, format="ogbench", flags="last")) == expected(*[(10, "Tt")] * 3)


@pytest.mark.parametrize("form", ["file", "regular", "compact"])
def test_ogbench_that_is_cut_gets_advice_that_works(form):
    data = {name: column[2:] for name, column in ogbench(form).items()}
    data["qvel"] = data["observations"]
    with pytest.raises(ValueError, match="Pass format='ogbench'"):
        load(data)
    assert steps(load(data, format="ogbench"), rewards=False) == expected(*[(10, "t")] * 3)[2:]


@pytest.mark.parametrize("more", [{}, {"qpos": np.zeros(3)}])
def test_terminal_states_of_equal_episodes_stay_terminal(more):
    for form in ("regular", "file"):
        assert load(ogbench(form) | more, keys={"reward": None}, **NO_LIMIT).column("terminated").sum() == 3
    data = ogbench("regular", task=True) | more
    assert load(data | {"masks": 1 - data["terminals"]}, format="d4rl").column("terminated").sum() == 3


def dreamer(one, version):
    rows, zero = np.arange(len(one["obs"])), np.zeros((1, 1), np.float32)
    terminal = np.append(False, one["terminated"])
    data = {"image": one["obs"], "position": one["obs"], "reward": np.append(0, one["rewards"])}
    data["action"] = np.concatenate([one["actions"], zero] if version == 3 else [zero, one["actions"]])
    if version == 1:
        return data | {"discount": np.float32(~terminal)}
    data |= {"is_first": rows == 0, "is_last": rows == rows[-1], "is_terminal": terminal}
    return data | (
        {"stepid": np.zeros((len(rows), 20), np.uint8), "dyn/deter": one["obs"]} if version == 3 else {}
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_dreamer(tmp_path, version):
    plan = ((3, "T"), (4, "t" * (version > 1)), (1, "T"))
    parts = [dreamer(one, version) for one in episodes(*plan)]
    for number, part in enumerate([flat(parts)] if version == 3 else parts):
        np.savez_compressed(tmp_path / f"20240101T00000{number}-{'fba'[number]}-4.npz", **part)
    buffer = recognised(tmp_path, "DreamerV3" if version == 3 else "Dreamer")
    assert steps(buffer, "image") == expected(*plan)
    assert list(buffer.fields["obs"]) == ["image", "position"]


def test_rlds_is_not_taken_for_dreamer():
    one = dreamer(episode(0, 3, "T"), 3)
    data = only(one, "action", "is_first", "is_last", "is_terminal", observation="image") | {
        "reward": np.roll(one["reward"], -1)
    }
    with pytest.raises(ValueError, match="alignment='final_row'"):
        load(data)
    assert steps(load(data, alignment="final_row")) == expected((3, "T"))


def test_tdmpc2_with_an_axis_of_episodes():
    parts = [only(dreamer(one, 2), "action", "reward", obs="image") for one in episodes(*[(3, "")] * 3)]
    data = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    data["action"][:, 0] = data["reward"][:, 0] = np.nan
    assert steps(recognised(data, "TD-MPC2")) == expected(*[(3, "")] * 3)


@pytest.mark.parametrize("split", [None, "test"])
@pytest.mark.parametrize("version", [2, 3])
def test_lerobot(tmp_path, version, split):
    buffer = recognised(lerobot(tmp_path, version), "LeRobot", split=split)
    right = expected(*unflagged(PLAN), final=False)[2 if split else 0 :]
    assert steps(buffer, "observation.state", rewards=False) == right
    for side in ("obs", "next_obs"):
        state, images = held(buffer)[side].values()
        assert images.shape[1:] == (16, 32, 3)
        assert listed(np.round(images.mean((1, 2, 3)) / 20)) == listed(
            state[:, 0] // 100 * 3 + state[:, 0] % 100
        )


@pytest.mark.parametrize("fault", ["no decoder", "no video", "short video"])
def test_lerobot_without_its_videos(tmp_path, monkeypatch, fault):
    video = sorted(lerobot(tmp_path, 2).rglob("*.mp4"))[1]
    if fault == "no decoder":
        monkeypatch.setitem(sys.modules, "av", None)
    elif fault == "no video":
        video.unlink()
    else:
        shutil.copy(sorted(tmp_path.rglob("*.mp4"))[2], video)
    with pytest.raises((ImportError, ValueError), match=r"(fastbuf\[video\]|episode_000001\.mp4 is).*keys="):
        load(tmp_path)
    buffer = load(tmp_path, keys={"obs": "observation.state"})
    assert steps(buffer, rewards=False) == expected(*unflagged(PLAN), final=False)


def test_lerobot_in_part(tmp_path):
    first, second = sorted(lerobot(tmp_path, 3).glob("data/*/*"))
    with pytest.raises(ValueError, match="Leave out episodes="):
        load(tmp_path, episodes="*")
    second.unlink()
    assert "declares 10 frames, and its files hold 8" in notes(load(tmp_path))
    right = expected(*unflagged(PLAN[:3]), final=False)
    assert steps(recognised(first, "LeRobot"), rewards=False) == right
    frame = pytest.importorskip("pandas").read_parquet(first)
    assert steps(load(frame.drop(index=4)), rewards=False) == [*right[:2], right[-1]]  # no step spans the gap


@pytest.mark.parametrize(
    ("flags", "endings"),
    [(["done"], "TT"), (["done", "success"], "Tt"), (["done", "truncated"], "Tt")],
)
def test_lerobot_flags(flags, endings):
    data = flat(map(without_final, episodes((2, "T"), (2, "t"))))
    values = {
        "done": data["terminated"] | data["truncated"],
        "success": data["terminated"],
        "truncated": data["truncated"],
    }
    table = only(data, action="actions", **{"observation.state": "obs", "next.reward": "rewards"})
    table |= {"episode_index": [0, 0, 1, 1], "frame_index": [0, 1, 0, 1]} | {
        f"next.{f}": values[f] for f in flags
    }
    assert steps(recognised(table, "LeRobot")) == expected((2, endings[0]), (2, endings[1]), final=False)
