"""Each format's own package writes a file, and its reader says what our steps must be.

Their requirements contradict each other, so they run in an environment of their own: `./tox.sh -e formats`.
"""

import numpy as np
import pytest
from episodes import PLAN, episodes, expected, flat, load, notes, only, steps, transitions, without_final
from support import assert_same, held, listed

pytestmark = [pytest.mark.soak, pytest.mark.filterwarnings("ignore")]

CLOSED = (*PLAN[:3], (2, "t")) * 3


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("in_tuples", [False, True])
def test_d3rlpy(tmp_path, in_tuples):
    d3rlpy = pytest.importorskip("d3rlpy")
    data = flat(map(without_final, episodes(*CLOSED)))
    obs = [data["obs"], -data["obs"]] if in_tuples else data["obs"]
    theirs = d3rlpy.dataset.MDPDataset(
        obs, data["actions"], data["rewards"], data["terminated"], data["truncated"]
    )
    with open(tmp_path / "data.h5", "w+b") as file:
        theirs.dump(file)
        theirs = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    picked = [theirs.transition_picker(*theirs.buffer[i]) for i in range(theirs.transition_count)]
    for source in (tmp_path / "data.h5", *([] if in_tuples else [theirs.episodes])):
        got = held(load(source))
        assert len(got["reward"]) == len(picked)
        for row, step in enumerate(picked):
            ours = [
                np.stack(got[name], 1)[row] if in_tuples else got[name][row] for name in ("obs", "next_obs")
            ]
            assert_same((ours[0], got["action"][row]), (np.array(step.observation), step.action))
            assert (got["reward"][row], got["terminated"][row]) == (step.reward[0], step.terminal)
            assert step.terminal or np.array_equal(ours[1], step.next_observation)


def test_d3rlpy_1_as_version_2_reads_it(tmp_path):
    d3rlpy, h5py = pytest.importorskip("d3rlpy"), pytest.importorskip("h5py")
    data = flat(map(without_final, episodes(*CLOSED)))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(observations=data["obs"], actions=data["actions"], rewards=data["rewards"])
        file.update(terminals=data["terminated"], episode_terminals=data["terminated"] | data["truncated"])
    with open(tmp_path / "data.h5", "rb") as file:
        theirs = d3rlpy.dataset.load_v1(file)
    obs = np.concatenate([one.observations[: one.transition_count] for one in theirs])
    assert_same(held(load(tmp_path / "data.h5"))["obs"], obs)


@pytest.mark.parametrize("form", ["folder", "npz", "objects"])
def test_imitation(tmp_path, form):
    types, serialize = (pytest.importorskip(f"imitation.data.{name}") for name in ("types", "serialize"))
    parts = episodes(*PLAN)
    path = source = tmp_path / "demos.npz"
    if form == "npz":  # it still reads this, but no longer writes it
        data, ends = flat(parts), np.cumsum([len(one["rewards"]) for one in parts])
        columns = {"obs": data["obs"], "acts": data["actions"], "rews": data["rewards"]}
        np.savez(path, **columns, infos=[{}] * 10, indices=ends[:-1], terminal=data["terminated"][ends - 1])
    else:
        source = [
            types.TrajectoryWithRew(
                one["obs"], one["actions"], None, bool(one["terminated"][-1]), one["rewards"]
            )
            for one in parts
        ]
        serialize.save(path, source)
    got = held(load(source if form == "objects" else path))
    theirs = pytest.importorskip("imitation.data.rollout").flatten_trajectories_with_rew(serialize.load(path))
    for ours, name in {
        "obs": "obs",
        "next_obs": "next_obs",
        "action": "acts",
        "reward": "rews",
        "terminated": "dones",
    }.items():
        assert listed(got[ours]) == listed(getattr(theirs, name))


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("kind", ["plain", "vector", "prioritized", "no next"])
def test_tianshou(tmp_path, kind, rows):
    data = pytest.importorskip("tianshou.data")
    theirs = {
        "plain": lambda: data.ReplayBuffer(8),
        "vector": lambda: data.VectorReplayBuffer(21, 3),
        "prioritized": lambda: data.PrioritizedReplayBuffer(8, 0.5, 0.5),
        "no next": lambda: data.ReplayBuffer(8, ignore_obs_next=True),
    }[kind]()
    for step in transitions(episodes(*CLOSED))[:rows]:
        batch = data.Batch(only(step, "terminated", "truncated", act="actions", rew="rewards"))
        batch.update(obs={"x": step["obs"]}, obs_next={"x": step["next_obs"]}, info={"note": "text"})
        if kind == "vector":  # the second env never steps
            theirs.add(data.Batch.stack([batch, batch]), buffer_ids=[0, 2])
        else:
            theirs.add(batch)
    theirs.save_hdf5(tmp_path / "data.h5")
    theirs = type(theirs).load_hdf5(tmp_path / "data.h5")
    order = theirs.sample_indices(0)
    if kind == "no next":  # there, a step without a successor repeats its observation
        order = order[(theirs.next(order) != order) | theirs.terminated[order]]
    batch, got = theirs[order], held(load(tmp_path / "data.h5"))
    assert_same(
        (got["obs"]["x"], got["next_obs"]["x"], got["action"]), (batch.obs.x, batch.obs_next.x, batch.act)
    )
    assert_same((got["terminated"], got["truncated"]), (batch.terminated, batch.truncated))
    assert listed(got["reward"]) == listed(batch.rew)


def test_ogbench(tmp_path):
    utils = pytest.importorskip("ogbench.utils")
    obs = flat(episodes(*[(10, "t")] * 3))["obs"]
    path = tmp_path / "maze.npz"
    np.savez_compressed(
        path, observations=obs, actions=obs[:, :1] + 0.5, terminals=np.arange(33) % 11 == 10, qpos=obs
    )
    regular = utils.load_dataset(path)
    for source in (path, regular, utils.load_dataset(path, compact_dataset=True, add_info=True)):
        got = load(source).to_dict()
        assert not got["terminals"].any()
        assert_same(
            {name: got[name] for name in regular} | {"terminals": np.float32(got["timeouts"])}, regular
        )


@pytest.mark.parametrize("next_obs", [True, False])
def test_robomimic(tmp_path, next_obs):
    """Its writer needs a simulator, but for the splits."""
    dataset, files, observations = (
        pytest.importorskip(f"robomimic.utils.{name}") for name in ("dataset", "file_utils", "obs_utils")
    )
    path = str(tmp_path / "data.hdf5")
    with pytest.importorskip("h5py").File(path, "w") as file:
        for number, one in enumerate(episodes(*CLOSED)):
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"obs/object": one["obs"][:-1], "actions": one["actions"], "rewards": one["rewards"]})
            demo.update(
                {"dones": np.int64(one["terminated"])}
                | ({"next_obs/object": one["obs"][1:]} if next_obs else {})
            )
            demo.attrs["num_samples"] = len(one["rewards"])
    files.create_hdf5_filter_key(path, ["demo_10", "demo_2", "demo_5"], "train")
    observations.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": ["object"]}})
    theirs = dataset.SequenceDataset(
        path, ["object"], ["actions", "rewards", "dones"], filter_by_attribute="train", load_next_obs=next_obs
    )
    got = held(load(path, split="train", keep_last=True))
    assert len(theirs) == len(got["reward"]) == 6
    for row in range(6):
        step = theirs[row]
        for side in ("obs", "next_obs")[: 1 + next_obs]:
            assert_same(got[side]["object"][row], step[side]["object"][0])
        assert (got["action"][row], got["reward"][row]) == (step["actions"][0], step["rewards"][0])
        assert not got["has_next"][row] or got["terminated"][row] == step["dones"][0]


@pytest.mark.parametrize("images", ["video", "image"])
def test_lerobot(tmp_path, images):
    datasets = pytest.importorskip("lerobot.datasets.lerobot_dataset")
    camera, random = "observation.images.top", np.random.default_rng(0)
    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
        "observation.grid": {"dtype": "int32", "shape": (2, 3), "names": None},
        camera: {"dtype": images, "shape": (64, 96, 3), "names": ["height", "width", "channels"]},
        "action": {"dtype": "float32", "shape": (1,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    }
    root, plan = tmp_path / "data", ((20, "T"), (7, ""), (12, "T"))
    writer = datasets.LeRobotDataset.create("local/made", 30, features, root=root)
    for one in episodes(*plan):
        for step in transitions([one]):
            frame = {"observation.state": step["obs"], "action": step["actions"], "task": "push"}
            frame |= {"next.reward": step["rewards"][None], "next.done": step["terminated"][None]}
            frame["observation.grid"] = random.integers(0, 9, (2, 3), np.int32)
            writer.add_frame(frame | {camera: random.integers(0, 256, (64, 96, 3), np.uint8)})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()

    buffer = load(root)
    assert steps(buffer, "observation.state") == expected(*plan, final=False)
    assert "not read" not in notes(buffer)
    theirs = datasets.LeRobotDataset("local/made", root=root, video_backend="pyav")
    got = held(load(root, keep_last=True, extras=["task_index"]))
    assert len(got["reward"]) == len(theirs)
    for row in range(len(theirs)):
        frame = theirs[row]
        assert_same(got["obs"][camera][row], (frame[camera].permute(1, 2, 0) * 255).round().byte())
        for key in ("observation.state", "observation.grid"):
            assert listed(got["obs"][key][row]) == listed(frame[key])
        assert (got["action"][row], got["task_index"][row]) == (frame["action"], frame["task_index"])
