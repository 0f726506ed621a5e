"""The formats of robot labs: RLDS, ALOHA, Isaac Lab, and LeRobot's datasets beside an env."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from episodes import PLAN, answers, episodes, expected, flat, load, notes, steps, unflagged
from lerobot_files import lerobot
from support import assert_same, held, listed
from test_offline_formats import hdf5, recognised  # noqa: F401 (a fixture)
from tfds_files import encoded, write_rlds

import fastbuf
from fastbuf import Field
from fastbuf.offline import columns

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
ENDED = ((3, "T"), (4, "t"), (1, "T"), (2, "t"))
UNENDED = expected(*unflagged(PLAN), final=False)


def pictures(obs):
    """Red tells which observation it is."""
    images = np.zeros((len(obs), 16, 24, 3), np.uint8)
    images[..., 0] = (obs[:, 0] // 100 * 50 + obs[:, 0] % 100 * 10)[:, None, None]
    return images


def rlds_episode(one, last_is_a_step=False):
    rows = np.arange(len(one["obs"]) - last_is_a_step)
    obs, last = one["obs"][rows], rows == rows[-1]
    of_steps = {
        "observation": {
            "state": obs,
            "image": pictures(obs),
            "natural_language_instruction": ["gö"] * len(obs),
        },
        "action": np.float64(obs[:, :1] + 0.5),
        "reward": np.append(one["rewards"], np.float32(0))[rows],
        "discount": np.ones(len(obs), np.float32),
        "is_first": rows == 0,
        "is_last": last,
        "is_terminal": last & one["terminated"][-1],
        "count": np.int32(-rows),
    }
    return {"steps": of_steps, "episode_metadata": {"number": int(obs[0, 0]) // 100}}


@pytest.fixture
def rlds(tmp_path):
    parts = list(map(rlds_episode, episodes(*ENDED)))
    return write_rlds(tmp_path / "made/1.0.0", {"train": [parts[:2], parts[2:3]], "val": [parts[3:]]})


def test_rlds(rlds):
    for source in (rlds, rlds.parent, rlds.parent.parent):
        buffer = recognised(source, "RLDS", extras=["count", "number"])
        assert steps(buffer, "state") == expected(*ENDED)
    got = held(buffer)
    assert_same(got["next_obs"]["image"], pictures(got["next_obs"]["state"]))
    assert list(got["obs"]) == ["image", "state"]
    assert (got["action"].dtype, got["count"].dtype) == (np.float64, np.int32)
    assert listed(100 * got["number"] - got["count"]) == listed(got["obs"]["state"][:, 0])
    assert "'train', 'val' are loaded together" in notes(buffer)


def test_parts_of_an_rlds_dataset(rlds):
    first, second, _ = sorted(rlds.glob("*.tfrecord*"))
    assert steps(load(rlds, split="val"), "state") == expected(*ENDED)[8:]
    assert steps(load(second, keys={"obs": "observation/state"})) == expected(*ENDED)[7:8]
    with pytest.raises(ValueError, match=r"no split 'test'\. Pass one of 'train', 'val'"):
        load(rlds, split="test")
    first.unlink()
    assert "Only 1 of the dataset's 2 files" in notes(load(rlds, split="train"))
    shutil.copytree(rlds, rlds.with_name("1.0.1"))
    with pytest.raises(ValueError, match="Pass the folder of one"):
        load(rlds.parent)
    (rlds / "features.json").unlink()
    with pytest.raises(ValueError, match=r"lacks features\.json"):
        load(second)


def test_rlds_whose_last_row_is_a_step(tmp_path):
    splits = {"train": [[rlds_episode(one, True) for one in episodes(*ENDED)]]}
    right = expected(*ENDED, final=False)
    declared = write_rlds(tmp_path / "a", splits, "Reward if provided, 1 on final step for demos.")
    assert steps(load(declared, alignment="next_row"), "state") == right
    assert len(load(declared, keep_last=True)) == 10
    assert answers(declared)  # the truncated episodes would lose a reward
    ended = {"train": [splits["train"][0][::2]]}
    declared = write_rlds(tmp_path / "c", ended, "1 on final step")
    assert listed(load(declared).column("reward")) == [1, 2, 3, 201]
    ((kept, terminated, late, final),) = answers(plain := write_rlds(tmp_path / "b", splits))
    assert steps(load(plain, **terminated), "state") == right
    rewards = [[1, 2, 3], [101, 102, 103, 104], [201], [301, 302]]
    for options, part in ((kept, slice(None)), (late, slice(1, None)), (final, slice(-1))):
        assert listed(load(plain, **options).column("reward")) == [r for one in rewards for r in one[part]]


def test_the_only_rewards_are_not_dropped_unasked():
    demo = {"obs": np.arange(3.0), "action": np.ones(3), "reward": [0, 0, 1], "terminated": [0, 0, 0]}
    demo |= {"truncated": [0, 0, 1]}
    for source in ([demo, demo], flat([demo, demo]), {"demo_0": demo, "demo_1": demo}):
        ((kept, dropped, *_),) = answers(source)
        assert listed(load(source, **kept).column("reward")) == [0, 0, 1] * 2
        assert listed(load(source, **dropped).column("reward")) == [0, 0] * 2
    assert listed(load(demo | {"reward": [0, 2, 1]}).column("reward")) == [0, 2]
    assert listed(load(demo | {"terminated": [0, 0, 1]}).column("reward")) == [0, 0, 1]


def test_invalid_rlds_episodes_are_left_out(tmp_path):
    parts = [rlds_episode(one) | {"invalid": i == 3} for i, one in enumerate(episodes(*ENDED))]
    buffer = load(write_rlds(tmp_path, {"train": [parts]}))
    assert steps(buffer, "state") == expected(*ENDED[:3])
    assert "'invalid'" in notes(buffer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-9], "damaged or cut short"),
        (lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], "a checksum is wrong"),
        (lambda data: data[: int.from_bytes(data[:8], "little") + 16], "it has 1 of 2 episodes"),
        (lambda data: POINTER.encode(), "git lfs pull"),
    ],
    ids=["cut", "one bit", "cut between records", "pointer"],
)
def test_a_damaged_rlds_shard(rlds, change, message):
    shard = min(rlds.glob("*.tfrecord*"))
    shard.write_bytes(change(shard.read_bytes()))
    with pytest.raises(ValueError, match=f"00000-of-00002.*{message}"):
        load(rlds)


def write_aloha(path, one, compress, **more):
    obs = one["obs"][:-1]
    images = pictures(obs)
    if compress:  # by OpenCV, which takes the first channel for blue
        jpegs = [encoded(image[..., ::-1], "JPEG") for image in images]
        images = np.array(
            [np.frombuffer(jpeg.ljust(max(map(len, jpegs)) + 9, b"\0"), np.uint8) for jpeg in jpegs]
        )
        more["compress_len"] = np.float32([list(map(len, jpegs))])
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.attrs.update({"sim": False} | ({"compress": True} if compress else {}))
        file.update({"observations/qpos": obs, "observations/qvel": -obs, "action": one["actions"], **more})
        file.update(
            {"observations/images/cam_high": images, "observations/images/top_depth": pictures(obs)[..., 0]}
        )


@pytest.mark.parametrize("compress", [False, True])
def test_aloha(tmp_path, compress):
    for number, one in enumerate(episodes(*PLAN)):
        write_aloha(tmp_path / f"episode_{number * 4}.hdf5", one, compress)
    buffer = recognised(tmp_path, "ALOHA")
    assert steps(buffer, "qpos", rewards=False) == UNENDED
    got = held(buffer)["next_obs"]
    assert np.abs(got["images"]["cam_high"] - np.int16(pictures(got["qpos"]))).max() <= 3 * compress
    assert_same(got["images"]["top_depth"], pictures(got["qpos"])[..., 0])
    assert len(load(tmp_path, keep_last=True)) == 10
    one_camera = load(tmp_path / "episode_0.hdf5", keys={"obs": "observations/images/cam_high"})
    assert_same(held(one_camera)["next_obs"], got["images"]["cam_high"][:2])


def test_mobile_aloha_keeps_the_action_of_its_base(tmp_path):
    write_aloha(
        tmp_path / "a.hdf5", *episodes((3, "")), False, base_action=np.float32([[1, 2], [3, 4], [5, 6]])
    )
    action = held(load(tmp_path / "a.hdf5"))["action"]
    assert (listed(action["action"]), listed(action["base_action"])) == ([[0.5], [1.5]], [[1, 2], [3, 4]])


def isaac_lab(write, observed):
    def state(obs):
        return {
            "articulation": {"robot": {"joint_position": obs}},
            "rigid_object": {"cube": {"root_pose": -obs}},
        }

    demos = {"demo_0": {"initial_state": state(np.zeros((1, 2), np.float32))}}
    for number, one in enumerate(episodes(*PLAN), 1):
        demo = {
            "initial_state": state(one["obs"][:1]),
            "states": state(one["obs"][1:]),
            "actions": one["actions"],
        }
        demos[f"demo_{number}"] = demo | ({"obs": {"eef_pos": one["obs"][:-1]}} if observed else {})
    return write(
        {"data": demos}, {f"data/demo_{i}": {"success": end == "T"} for i, (_, end) in enumerate(PLAN, 1)}
    )


@pytest.mark.parametrize("observed", [False, True])
def test_isaac_labs_states_come_before_their_actions(hdf5, observed):  # noqa: F811
    path, joints = isaac_lab(hdf5, observed), "states/articulation/robot/joint_position"
    buffer = recognised(path, "Isaac Lab", keys={"obs": joints})
    assert steps(buffer, rewards=False) == expected(*unflagged(PLAN))
    whole = held(load(path, keys={"obs": "states"} if observed else {}))
    assert_same(whole["next_obs"]["rigid_object"]["cube"]["root_pose"], -held(buffer)["next_obs"])
    ended = load(path, keys={"obs": joints, "terminated": "success"})
    assert steps(ended, rewards=False) == expected(*[(count, end.strip("t")) for count, end in PLAN])
    late = load(path, keys={"obs": joints}, alignment="dummy_row")
    assert steps(late, rewards=False) == [step for step in expected(*unflagged(PLAN)) if step[0] % 100]


def test_isaac_labs_states_beside_its_observations(hdf5):  # noqa: F811
    path, joints = isaac_lab(hdf5, True), "states/articulation/robot/joint_position"
    buffer = load(
        path, keys={"obs": {"eef": "obs/eef_pos", "joints": joints}, "state": joints}, extras=["state"]
    )
    assert steps(buffer, "eef", rewards=False) == steps(buffer, "joints", rewards=False) == UNENDED
    assert_same(held(buffer)["state"], held(buffer)["obs"]["eef"])


def rewritten(folder, change):
    pq = pytest.importorskip("pyarrow.parquet")
    for path in folder.glob("data/*/*.parquet"):
        pq.write_table(change(pq.read_table(path)), path)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("habit", ["checkpoints", "capitals", "no timestamp", "no timestamp or frame_index"])
def test_lerobot_folders_as_people_leave_them(tmp_path, habit, version):
    clean, first = held(load(lerobot(tmp_path, version))), min(tmp_path.glob("data/*/*"))
    if habit == "checkpoints":
        shutil.copytree(first.parent, first.parent / ".ipynb_checkpoints")
    elif habit == "capitals":
        first.rename(first.with_suffix(".PARQUET"))
    else:
        rewritten(tmp_path, lambda table: table.drop_columns(habit.split()[1::2]))
    assert_same(held(load(tmp_path)), clean)


@pytest.mark.parametrize(
    "pattern", ["data/*/*1.parquet", "videos/**/*1.mp4", "meta/episodes/*/*", "meta/info.json"]
)
def test_lerobot_without_its_large_files(tmp_path, pattern):
    [path] = lerobot(tmp_path, 3).glob(pattern)
    path.write_text(POINTER)
    with pytest.raises(ValueError, match=f"{path.name} is a Git LFS pointer.*`git lfs pull`"):
        load(tmp_path)


def test_a_copied_lerobot_file_is_not_loaded_twice(tmp_path):
    first = min(lerobot(tmp_path, 3).glob("data/*/*"))
    shutil.copy(first, first.with_name("file-0 (1).parquet"))
    with pytest.raises(ValueError, match=r"Frame 0 of episode 0 .* more than once"):
        load(tmp_path)


def test_a_lerobot_camera_may_have_any_name(tmp_path):
    def as_openpi(table):
        images = pictures(np.array(table["observation.state"].to_pylist()))
        table = table.rename_columns(["state", "actions", *table.column_names[2:]])
        return table.append_column(
            "image", [[{"bytes": encoded(image), "path": "a.png"} for image in images]]
        )

    rewritten(lerobot(tmp_path, 2), as_openpi)
    info = json.loads((tmp_path / "meta/info.json").read_text())
    info["features"] = {"image": {"dtype": "image"}, "wrist": {"dtype": "video"}}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    for videos in list(tmp_path.glob("videos/*/*")):
        videos.rename(videos.with_name("wrist"))
    buffer = load(tmp_path)
    assert steps(buffer, "state", rewards=False) == UNENDED
    assert list(buffer.fields["obs"]) == ["state", "image", "wrist"]
    assert_same(held(buffer)["obs"]["image"], pictures(held(buffer)["obs"]["state"]))
    assert list(load(min(tmp_path.glob("data/*/*"))).fields["obs"]) == ["state", "image"]


STATE, CAMERA = Field((2,), "float64"), Field((16, 32, 3), "uint8")


@pytest.mark.parametrize(
    "shape",
    [
        lambda state, top: {"agent_pos": state, "pixels": {"top": top}},
        lambda state, top: {"state": state, "images": {"top": top}},
        lambda state, top: {"top": top, "state": state},
        lambda state, top: {"observation.state": state, "observation.images.top": top},
        lambda state, top: state,
        lambda state, top: top,
    ],
    ids=["gym-hil", "hil-serl", "serl", "own names", "state", "camera"],
)
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_lerobot_loads_into_an_envs_space(tmp_path, shape, axes):
    state, images = held(load(lerobot(tmp_path, 3)))["next_obs"].values()
    space = shape(STATE, Field([CAMERA.shape[axis] for axis in axes], "uint8"))
    demos = load(tmp_path, observation_space=space)
    right = shape(np.float64(state), images.transpose(0, *(axis + 1 for axis in axes)))
    assert_same(held(demos)["next_obs"], right)
    online = fastbuf.ReplayBuffer(9, space, Field((1,)), output="numpy", gamma=0.5)
    online.extend(right, np.zeros((6, 1)), np.ones(6), right, np.ones(6))
    assert fastbuf.Mix([(demos, 0.5), (online, 0.5)]).sample(8).reward.sum() == 4


def test_a_space_that_lerobots_columns_do_not_fill(tmp_path):
    space = {"joints": STATE, "top": CAMERA}
    with pytest.raises(
        ValueError, match=r"keys={'obs': {'joints': NAME, 'top': 'observation\.images\.top'}}"
    ):
        load(lerobot(tmp_path, 3), observation_space=space)
    with pytest.raises(ValueError, match="whose scale is not known"):
        load(tmp_path, observation_space={"top": Field(CAMERA.shape)})


@pytest.mark.parametrize("kind", ["rlds", "aloha"])
def test_images_stream_into_a_compressed_buffer_on_disk(tmp_path, monkeypatch, capsys, kind):
    for module in ("lz4", "tqdm"):
        pytest.importorskip(module)
    monkeypatch.setattr(
        f"{__name__}.pictures", lambda obs, small=pictures: np.tile(small(obs % 100), (1, 8, 8, 1))
    )
    parts, folder = episodes(*[(20, "T")] * 16), tmp_path / "data"
    if kind == "rlds":
        write_rlds(folder, {"train": [list(map(rlds_episode, parts))]})
    else:
        folder.mkdir()
        for number, one in enumerate(parts):
            write_aloha(folder / f"episode_{number}.hdf5", one, True)
    options = {"keep_last": True, "compress": True, "storage_dir": tmp_path, "progress": True}
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1 << 18)
    load(folder, capacity=1, **options)  # compiling takes memory too
    tracemalloc.start()
    try:
        buffer = load(folder, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(buffer) == 320
    assert peak < 320 * pictures(parts[0]["obs"])[0].nbytes / 8
    assert "320/320" in capsys.readouterr().err
