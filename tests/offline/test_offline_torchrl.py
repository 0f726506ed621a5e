"""`load_dataset` on what the real TorchRL produces."""

import numpy as np
import pytest
from episodes import load, notes
from support import assert_same, held, listed

torchrl = pytest.importorskip("torchrl")
for module in ("collectors", "data", "envs"):
    pytest.importorskip(f"torchrl.{module}")
pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")


@pytest.fixture(scope="module")
def envs():
    def make():
        return torchrl.envs.GymEnv("CartPole-v1").append_transform(torchrl.envs.StepCounter(20))

    return torchrl.envs.SerialEnv(2, make)


@pytest.fixture
def rollout(envs, torch):
    torch.manual_seed(0)
    envs.set_seed(0)
    steps = envs.rollout(60, break_when_any_done=False)
    assert steps["next", "terminated"].sum() >= 3
    assert steps["next", "truncated"].any()
    assert not steps["done"].any()
    return steps


def assert_holds(buffer, steps):
    """`steps` has one env's after another's."""
    got, steps = held(buffer, n_step=1), steps.reshape(-1)
    assert buffer.dataset_report.format == "TorchRL"
    assert_same((got["obs"], got["action"]), (steps["observation"], steps["action"]))
    assert_same(got["next_obs"], steps["next", "observation"])
    for name in ("reward", "terminated", "truncated"):
        assert_same(got[name], steps["next", name][:, 0])


@pytest.mark.parametrize(
    "form",
    [
        lambda steps, path: steps,
        lambda steps, path: steps.reshape(-1),
        lambda steps, path: steps.transpose(0, 1),
        lambda steps, path: steps.to_dict(),
        lambda steps, path: steps.reshape(-1).flatten_keys().numpy(),
        lambda steps, path: dict(steps.items(True, True)),
        lambda steps, path: list(steps.unbind(0)),
        lambda steps, path: iter(steps.reshape(-1).unbind(0)),
        lambda steps, path: steps.clone().set_non_tensor("note", "fine").memmap(path) is None or path,
        lambda steps, path: steps.transpose(0, 1).memmap(path) is None or path,
        lambda steps, path: steps.to_h5(path / "steps.h5").close() or path / "steps.h5",
    ],
    ids=[
        "envs",
        "flat",
        "time first",
        "dict",
        "dots",
        "tuples",
        "list",
        "steps",
        "memmap",
        "time first memmap",
        "h5",
    ],
)
def test_a_rollout(rollout, tmp_path, form):
    buffer = load(form(rollout, tmp_path))
    assert_holds(buffer, rollout)
    assert notes(buffer) == ""


def test_a_key_for_one_flag_leaves_the_others(rollout):
    assert_holds(load(rollout, keys={"truncated": "next/truncated"}), rollout)


def test_one_env_does_not_continue_another(rollout):
    for key in (
        "observation",
        ("next", "observation"),
        *(("next", k) for k in ("done", "terminated", "truncated")),
    ):
        rollout[key].zero_()
    assert listed(held(load(rollout, n_step=99))["steps"]) == [*range(60, 0, -1)] * 2


def test_a_collector_whose_batches_interleave_envs(envs, torch):
    collector = torchrl.collectors.Collector(envs, None, frames_per_batch=16, total_frames=96)
    batches = [batch.clone() for batch in collector]
    steps = torch.cat([batch.reshape(-1) for batch in batches])
    ids = listed(steps["collector", "traj_ids"])
    buffer = load(steps, n_step=99)
    assert_holds(buffer, steps[sorted(range(96), key=lambda row: ids.index(ids[row]))])
    assert held(buffer)["steps"].max() == np.bincount(ids).max() > 8


@pytest.mark.parametrize("size", [200, 50])
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_dumped_replay_buffer(rollout, tmp_path, size, ndim):
    theirs = torchrl.data.TensorDictReplayBuffer(storage=torchrl.data.LazyTensorStorage(size, ndim=ndim))
    steps = rollout if ndim == 2 else rollout.reshape(-1)
    for part in steps.split(20, -1):
        theirs.extend(part)
    theirs.dumps(tmp_path)
    assert_holds(load(tmp_path), steps[..., -size // ndim :])
    with pytest.raises(TypeError, match=r"buffer\[:\]"):
        load(theirs)
    assert len(load(theirs[:])) == min(size, 120)


def test_observations_under_other_names(rollout):
    for side in (rollout, rollout["next"]):
        side["pixels"] = -side["observation"]
    assert "To add 'pixels'" in notes(load(rollout))
    both = held(load(rollout, keys={"obs": {"x": "observation", "pixels": "pixels"}}))
    for side in (rollout, rollout["next"]):
        side.rename_key_("observation", "x")
    assert_same(held(load(rollout)), both)
    assert_same(both["next_obs"]["pixels"], rollout["next", "pixels"].flatten(0, 1))
