"""Episodes, files and columns that a reading would leave out are asked about, and never lost in silence."""

import io

import numpy as np
import pytest
from episodes import load
from support import held, listed

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")
FLAGS = ("terminated", "truncated")


def demo(number, *without, parts=None):
    states = 100.0 * number + np.arange(4)
    obs, after = (dict.fromkeys(parts, x) if parts else x for x in (states[:-1], states[1:]))
    columns = {"obs": obs, "next_obs": after, "actions": states[:-1], "rewards": np.ones(3)}
    columns |= {"terminated": np.arange(3) == 2, "truncated": np.zeros(3, bool)}
    return {name: column for name, column in columns.items() if name not in without}


@pytest.fixture(params=["dict", "hdf5"])
def saved(request):
    """From nested dicts to a source."""

    def write(group, tree):
        for name, node in tree.items():
            write(group.create_group(name), node) if isinstance(node, dict) else group.update({name: node})

    def save(tree):
        if request.param == "dict":
            return tree
        with pytest.importorskip("h5py").File(file := io.BytesIO(), "w") as root:
            write(root, tree)
        return file

    return save


@pytest.fixture
def log(tmp_path):
    pytest.importorskip("pyarrow")

    def write(*lines, name="steps.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("tree", "other", "own", "both"),
    [
        ({"data": {"demo_0": demo(0), "retry_0": demo(1)}}, "data/retry_0", "data/demo_*", "*/*"),
        ({"data": {"demo_0": demo(0), "last": demo(1)}}, "data/last", "data/demo_*", "*/*"),
        ({"data": {"demo_0": demo(0)}, "failed": {"demo_0": demo(1)}}, "failed/demo_0", "data/demo_*", "*/*"),
        ({"demo_0": demo(0), "rollout_0": demo(1)}, "rollout_0", "demo_*", "*"),
        ({"traj_0": demo(0), "try_0": demo(1)}, "try_0", "traj_*", "*"),
    ],
)
def test_episodes_under_another_name(saved, tree, other, own, both):
    with pytest.raises(ValueError, match=f"'{other}' holds steps too") as caught:
        load(saved(tree))
    assert f"episodes={own!r}" in str(caught.value)
    assert repr(both) in str(caught.value)
    assert listed(held(load(saved(tree), episodes=own))["obs"]) == [0, 1, 2]
    assert listed(held(load(saved(tree), episodes=both))["obs"]) == [0, 1, 2, 100, 101, 102]


def test_statistics_are_no_episode(saved):
    tree = {"data": {"demo_0": demo(0)}, "stats": {"actions": {"mean": np.ones(1)}, "obs": np.ones(2)}}
    assert len(load(saved(tree))) == 3


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("whole", "lacking", "name"),
    [
        (demo(0), demo(1, "terminated"), "terminated"),
        (demo(0), demo(1, "truncated"), "truncated"),
        (demo(0), demo(1, "rewards"), "rewards"),
        (
            demo(0, "terminated", "truncated") | {"dones": np.ones(3)},
            demo(1, "terminated", "truncated"),
            "dones",
        ),
        (demo(0, parts=["q", "force"]), demo(1, parts=["q"]), "obs/force"),
    ],
)
def test_an_array_that_one_episode_lacks(saved, whole, lacking, name, first):
    demos = {"demo_0": lacking, "demo_1": whole} if first else {"demo_0": whole, "demo_1": lacking}
    with pytest.raises(ValueError, match=f"'data/demo_{int(not first)}' has no array '{name}'"):
        load(saved({"data": demos}))


def test_an_episode_with_observations_and_no_actions(saved):
    with pytest.raises(ValueError, match="'data/demo_1' has 3 observations for 0 actions"):
        load(saved({"data": {"demo_0": demo(0), "demo_1": demo(1) | {"actions": np.zeros(0)}}}))


@pytest.mark.parametrize(
    ("role", "name"),
    [("env", name) for name in ("env", "Worker", "agent_id")]
    + [("episode", name) for name in ("ep", "traj", "rollout", "eps_id", "Episode No.")],
)
def test_a_column_that_may_hold_ids(role, name):
    ids = np.array([0, 1] * 3 if role == "env" else [0] * 3 + [1] * 3)
    times = np.arange(6) // 2 if role == "env" else np.arange(6) % 3
    zeros = dict.fromkeys(["action", "reward", "terminated", "truncated"], np.zeros(6))
    data = {name: ids, "obs": 100 * ids + times, **zeros}
    with pytest.raises(ValueError, match=f"may number {role}s") as caught:
        load(data)
    assert f"keys={ {role: name}!r}" in str(caught.value)
    steps = held(load(data, keys={role: name}))
    assert (listed(steps["obs"]), listed(steps["next_obs"])) == ([0, 1, 100, 101], [1, 2, 101, 102])
    assert len(load(data, keys={role: None})) == 5
    assert len(load(data | {"next_obs": data["obs"] + 1})) == 6


ENDED = {"reward": [0.0], "terminated": [True], "truncated": [False]}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("action", ["action_0", "action_1", "action_gripper"]),
        ("action", ["action", "Action.Gripper"]),
        ("action", ["action", "Unnamed: 3", "Unnamed: 4"]),
        ("obs", ["obs_0", "obs_1", "obs_gripper"]),
    ],
)
def test_a_column_that_may_be_part_of_a_vector(role, names):
    data = {name: [number + 1.0] for number, name in enumerate(names)}
    data |= {"obs" if role == "action" else "action": [9.0], **ENDED}
    with pytest.raises(ValueError, match=f"may belong to '{role}'") as caught:
        load(data)
    assert f"keys={ {role: names}!r}" in str(caught.value)
    assert listed(held(load(data, keys={role: names}))[role]) == [[1, 2, 3][: len(names)]]
    assert listed(held(load(data, keys={role: role}))[role]) in ([1], [[1, 2]])


def test_what_is_logged_about_an_action_is_no_part_of_it():
    data = {"obs": [1], "action": [2], "action_log_prob": [3], "action_mask": [1], "action_x": [4], **ENDED}
    assert listed(held(load(data, extras=["action_x"]))["action"]) == [2]


def test_values_without_a_heading(log):
    with pytest.raises(ValueError, match="'obs' is followed by values without a heading"):
        load(log("obs;;action;reward;terminated;truncated", "1;2;3;0,5;1;0"))
    spaced = log(";obs;;action;reward;terminated;truncated;note;", "0;1; ;3;0,5;1;0;a;b")
    assert listed(held(load(spaced))["obs"]) == [1]


def test_a_third_part_is_no_next_observation():
    data = {"obs": [1], "obs.1": [2], "obs.2": [3], "action": [0], **ENDED}
    with pytest.raises(ValueError, match=r"\['obs', 'obs\.1', 'obs\.2'\]"):
        load(data)
    assert "next_obs" not in load(data, keys={"obs": "obs"}).dataset_report.keys


@pytest.mark.parametrize("prime", ["'", "\N{PRIME}"])
def test_a_prime_marks_the_next_state(prime):
    wide = {"s_0": [1], "s_1": [2], "a": [0], f"s{prime}_0": [3], f"s{prime}_1": [4], **ENDED}
    assert listed(held(load(wide))["next_obs"]) == [[3, 4]]
    assert listed(held(load({"'S'": [1], "a": [0], f"S{prime}": [3], **ENDED}))["next_obs"]) == [3]


def test_a_flattened_info_marks_time_limits():
    data = {"obs": [1, 2], "next_obs": [2, 3], "action": [0, 0], "reward": [0, 0], "terminated": [0, 0]}
    assert listed(held(load(data | {"info.TimeLimit.truncated": [False, True]}))["truncated"]) == [
        False,
        True,
    ]


def test_decimal_commas_between_tabs_are_named(log):
    with pytest.raises(ValueError, match="decimal commas need ';'"):
        load(log("obs\taction\treward\tterminated\ttruncated", "0,5\t1\t1\t1\t0"))


@pytest.mark.parametrize("name", ["run1.csv.gz", "RUN1.CSV.ZIP", "run2.csv.1", "run2.csv.2.gz"])
def test_a_packed_or_rotated_log_beside_plain_ones(log, name):
    folder = log("obs,action,reward,terminated,truncated", "1,2,3,1,0", name="run2.csv").parent
    for harmless in ("run2.csv.gz", "code.tar.gz", "notes.1"):
        log("", name=harmless)
    assert len(load(folder)) == 1
    log("", name=name)
    with pytest.raises(ValueError, match=f"{name} is compressed or rotated"):
        load(folder)
