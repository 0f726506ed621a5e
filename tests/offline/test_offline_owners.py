"""Each format's own package writes a file, and its reader says what our steps must be.

Their requirements contradict each other, so they run in an environment of their own: `./tox.sh -e formats`.
"""

from itertools import pairwise

import numpy as np
import pytest
from episodes import PLAN, episodes, expected, flat, load, only, steps, transitions, unflagged, without_final
from support import assert_same, held, listed

from fastbuf import Field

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
        got = load(source, format="ogbench" if source is regular else None).to_dict()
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
            frame = {
                "observation.state": step["obs"],
                "action": step["actions"],
                "task": f"push {len(one['rewards'])}",
            }
            frame |= {"next.reward": step["rewards"][None], "next.done": step["terminated"][None]}
            frame["observation.grid"] = random.integers(0, 9, (2, 3), np.int32)
            writer.add_frame(frame | {camera: random.integers(0, 256, (64, 96, 3), np.uint8)})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()

    buffer = load(root)
    assert steps(buffer, "observation.state") == expected(*plan, final=False)
    theirs = datasets.LeRobotDataset("local/made", root=root, video_backend="pyav")
    got = held(load(root, keep_last=True, extras=["task_index"]))
    tasks = load(root, keep_last=True, extras=["task"]).column("task").strings()
    assert len(got["reward"]) == len(theirs)
    for row in range(len(theirs)):
        frame = theirs[row]
        assert_same(got["obs"][camera][row], (frame[camera].permute(1, 2, 0) * 255).round().byte())
        for key in ("observation.state", "observation.grid"):
            assert listed(got["obs"][key][row]) == listed(frame[key])
        assert (got["action"][row], got["task_index"][row]) == (frame["action"], frame["task_index"])
        assert tasks[row] == frame["task"]

    # In an env's space, our observation is what LeRobot turns back into the frame.
    space = {"agent_pos": Field((2,)), "pixels": {"top": Field((64, 96, 3), "uint8")}}
    obs = load(root, observation_space=space).get([5]).obs
    converted = pytest.importorskip("lerobot.envs.utils").preprocess_observation(obs)
    assert_same({key: value[0] for key, value in converted.items()}, only(theirs[5], *converted))


def test_rlds(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    kinds, random = tfds.features, np.random.default_rng(0)
    observed = {
        "state": kinds.Tensor(shape=(2,), dtype=np.float32),
        "joints": kinds.Tensor(shape=(2, 3), dtype=np.float64),
        "zipped": kinds.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
        "raw": kinds.Tensor(shape=(2,), dtype=np.int16, encoding="bytes"),
        "large": kinds.Tensor(shape=(), dtype=np.uint64),
        "contact": kinds.Tensor(shape=(2,), dtype=np.bool_),
        "jpeg": kinds.Image(shape=(24, 32, 3), encoding_format="jpeg"),
        "png": kinds.Image(shape=(24, 32, 3), encoding_format="png"),
        "grey": kinds.Image(shape=(24, 32, 1)),
        "depth": kinds.Image(shape=(24, 32, 1), dtype=np.uint16, encoding_format="png"),
        "metres": kinds.Image(shape=(24, 32, 1), dtype=np.float32, encoding_format="png"),
    }
    of_step = {"observation": observed | {"points": kinds.Sequence(np.int32)}, "reward": np.float32}
    of_step |= dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
    of_step |= {
        "action": {
            "move": kinds.Tensor(shape=(1,), dtype=np.float32),
            "grip": kinds.ClassLabel(num_classes=2),
        }
    }
    features = {"steps": kinds.Dataset(of_step | {"language_instruction": kinds.Text()}), "number": np.int64}

    def noise(feature):
        dtype = np.dtype(feature.np_dtype)
        if dtype.kind in "iu":
            return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, feature.shape, dtype)
        return (
            random.random(feature.shape) < 0.5 if dtype.kind == "b" else random.random(feature.shape)
        ).astype(dtype)

    def rows(one):
        for t, obs in enumerate(one["obs"]):
            last = t == len(one["rewards"])
            yield {
                "observation": {key: noise(kind) for key, kind in observed.items()}
                | {"state": obs, "points": [1] * t},
                "action": {"move": obs[:1] + 0.5, "grip": t % 2},
                "reward": 0 if last else one["rewards"][t],
                "is_first": t == 0,
                "is_last": last,
                "is_terminal": last and bool(one["terminated"][-1]),
                "language_instruction": f"öffne {obs[0]}",
            }

    identity = tfds.core.DatasetIdentity("made", tfds.core.Version("1.0.0"), str(tmp_path), "")
    info = tfds.core.DatasetInfo(builder=identity, features=kinds.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=5)
    writer.initialize_splits(["train"])
    writer.add_examples(
        {"train": [{"steps": list(rows(one)), "number": i} for i, one in enumerate(episodes(*CLOSED))]}
    )
    writer.close_all()

    config = tfds.ReadConfig(interleave_cycle_length=1)
    dataset = tfds.builder_from_directory(tmp_path).as_dataset("train", read_config=config)
    theirs = [(one["number"], *pair) for one in tfds.as_numpy(dataset) for pair in pairwise(one["steps"])]
    buffer = load(tmp_path, extras=["task", "number"])
    got = held(buffer, fields=["obs", "next_obs", "action", "reward", "terminated", "truncated", "number"])
    assert len(buffer) == len(theirs) == 30
    assert list(got["obs"]) == sorted(observed)
    assert buffer.column("task").strings() == [step["language_instruction"].decode() for _, step, _ in theirs]
    for row, (number, step, after) in enumerate(theirs):
        for side, frame in (("obs", step["observation"]), ("next_obs", after["observation"])):
            for key in observed.keys() - {"jpeg"}:
                assert_same(got[side][key][row], frame[key])
            # By default TensorFlow decodes JPEG by a faster and less accurate method.
            assert np.abs(got[side]["jpeg"][row] - np.int16(frame["jpeg"])).max() <= 8
        assert_same({key: part[row] for key, part in got["action"].items()}, step["action"])
        assert (got["reward"][row], got["number"][row]) == (step["reward"], number)
        assert got["terminated"][row] == after["is_terminal"]
        assert got["truncated"][row] == (after["is_last"] and not after["is_terminal"])


def test_aloha(tmp_path):
    """Its scripts are no package and need a robot. They leave the images to OpenCV, in both directions."""
    cv2, h5py = pytest.importorskip("cv2"), pytest.importorskip("h5py")
    images = np.random.default_rng(0).integers(0, 256, (5, 48, 64, 3), np.uint8)
    jpegs = [cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for image in images]
    padded = np.array([np.pad(jpeg, (0, max(map(len, jpegs)) - len(jpeg))) for jpeg in jpegs])
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file.attrs.update(sim=False, compress=True)
        file.update(
            {"observations/images/cam_high": padded, "observations/qpos": np.eye(5), "action": np.eye(5)}
        )
    got = held(load(tmp_path, keep_last=True))["obs"]["images"]["cam_high"]
    assert_same(got, np.array([cv2.imdecode(row, cv2.IMREAD_COLOR) for row in padded]))


def test_isaac_lab(tmp_path, torch):
    """Its recorder needs a simulator. The terms are added here in the order in which that adds them."""
    datasets, path = pytest.importorskip("isaaclab.utils.datasets"), str(tmp_path / "demos.hdf5")
    handler = datasets.HDF5DatasetFileHandler()
    handler.create(path, "Made-v0")
    for one in episodes(*CLOSED):
        episode, obs = datasets.EpisodeData(), torch.from_numpy(one["obs"])
        episode.add("initial_state", {"articulation": {"robot": {"joint_position": obs[0]}}})
        for t, action in enumerate(torch.from_numpy(one["actions"])):
            episode.add("actions", action)
            episode.add("obs", {"eef_pos": obs[t]})
            episode.add("states", {"articulation": {"robot": {"joint_position": obs[t + 1]}}})
        episode.success = bool(one["terminated"][-1])
        episode.pre_export()
        handler.write_episode(episode)
    handler.close()

    assert steps(load(path), "eef_pos", rewards=False) == expected(*unflagged(CLOSED), final=False)
    got = held(load(path, keys={"obs": "states/articulation/robot/joint_position", "terminated": "success"}))
    handler.open(path)
    row = 0
    for number in range(handler.get_num_episodes()):
        episode = handler.load_episode(f"demo_{number}", "cpu")
        state = episode.get_initial_state()
        while (action := episode.get_next_action()) is not None:  # as its replay does
            after = episode.get_next_state()
            pair = [
                listed(side["articulation"]["robot"]["joint_position"].reshape(-1)) for side in (state, after)
            ]
            assert [listed(got[name][row]) for name in ("obs", "next_obs", "action")] == [
                *pair,
                listed(action),
            ]
            state, row = after, row + 1
        assert got["terminated"][row - 1] == episode.success
    assert row == len(got["reward"])
