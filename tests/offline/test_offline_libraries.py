"""`load_dataset` on what the real Minari and Stable-Baselines3 produce."""

import numpy as np
import pytest
from support import assert_same, held, host, listed

from fastbuf import Field
from fastbuf.offline import columns, load_dataset

spaces = pytest.importorskip("gymnasium.spaces")
pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")


def load(source, **options):
    return load_dataset(source, output="numpy", **options)


@pytest.fixture
def make_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    pytest.importorskip("minari.dataset._storages.hdf5_storage", exc_type=ImportError)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(space, episodes, **options):
        """Each episode is its observations, and its ending."""
        buffers = []
        for steps, observations, ending in episodes:
            last = np.arange(steps) == steps - 1
            buffers.append(
                minari.data_collector.EpisodeBuffer(
                    observations=observations,
                    actions=np.arange(steps),
                    rewards=np.ones(steps),
                    terminations=last & (ending == "terminated"),
                    truncations=last & (ending == "truncated"),
                    infos={} if options else {"time": np.arange(steps + 1)},
                )
            )
        minari.create_dataset_from_buffers(
            "made-v0", buffers, observation_space=space, action_space=spaces.Discrete(9), **options
        )
        return minari.load_dataset("made-v0", download=False)

    return make


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_episodes(make_minari):
    space = spaces.Tuple([spaces.Box(0, 9, (1,), np.float64), spaces.Discrete(9)])
    visits = [([0, 1, 2], "terminated"), ([2, 3], None), ([3, 4, 5, 6], "truncated")]
    dataset = make_minari(space, [(len(v) - 1, (np.float64(v)[:, None], np.array(v)), e) for v, e in visits])
    buffer = load(dataset, n_step=5, extras=["time"])
    got = held(buffer, n_step=1)
    assert_same(got["next_obs"], (np.float32([1, 2, 3, 4, 5, 6])[:, None], np.arange(1, 7)))
    assert listed(got["obs"][1]) == [0, 1, 2, 3, 4, 5]
    assert (listed(got["terminated"]), listed(got["truncated"])) == ([0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1])
    assert listed(got["time"]) == [1, 2, 1, 1, 2, 3]
    assert listed(held(buffer)["steps"]) == [2, 1, 1, 3, 2, 1]
    assert (buffer.capacity, buffer.dataset_report.dropped) == (6, 0)

    filtered = load(dataset.filter_episodes(lambda episode: len(episode) != 2))
    assert (listed(held(filtered)["obs"][1]), filtered.capacity) == ([2, 3, 4, 5], 4)
    for path in (dataset.storage.data_path / "main_data.hdf5", dataset.storage.data_path.parent):
        raw = load(path, n_step=5, extras=["time"], observation_space=space)
        assert_same(held(raw), held(buffer))
        assert (raw.dataset_report.format, raw.dataset_report.inferred) == ("Minari", [])


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_images_beside_text(make_minari):
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), mission=spaces.Text(9))
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    dataset = make_minari(space, [(2, {"image": images, "mission": ["go"] * 3}, "terminated")])
    for source in (dataset, dataset.storage.data_path):
        assert load(source).column("next_obs")["mission"].strings() == ["go"] * 2
    got = held(load(dataset, keys={"obs": "observations/image"}))
    decoded = dataset[0].observations["image"]
    assert_same((got["obs"], got["next_obs"]), (decoded[:-1], decoded[1:]))
    assert_same(held(load(dataset.storage.data_path, keys={"obs": "observations/image"})), got)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_jpegs_of_equal_and_unequal_length(make_minari):
    noise = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    dataset = make_minari(spaces.Box(0, 255, (32, 32, 3), np.uint8), [(2, 0 * noise, None), (2, noise, None)])
    assert_same(held(load(dataset.storage.data_path)), held(load(dataset)))


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("raw", [False, True])
def test_a_minari_episode_without_its_final_observation(make_minari, raw):
    visits = [(2, np.arange(3), "truncated"), (3, np.arange(4, 7), "truncated"), (1, np.arange(7, 9), None)]
    dataset = make_minari(spaces.Discrete(9), visits)
    source = dataset.storage.data_path if raw else dataset
    with pytest.raises(
        ValueError, match=r"'episode_1' has 3 observations for 3 actions.*alignment='next_row'"
    ):
        load(source)
    buffer = load(source, alignment="next_row")
    assert (listed(held(buffer)["obs"]), listed(held(buffer)["next_obs"])) == (
        [0, 1, 4, 5, 7],
        [1, 2, 5, 6, 8],
    )
    assert (buffer.capacity, buffer.dataset_report.dropped_for) == (5, {"no_successor": 1})


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_in_arrow_files_goes_through_its_api(make_minari):
    pytest.importorskip("pyarrow")
    path = make_minari(spaces.Discrete(9), [(2, np.arange(3), None)], data_format="arrow").storage.data_path
    with pytest.raises(ValueError, match=r"Pass minari\.MinariDataset"):
        load(path.parent)
    assert listed(held(load(pytest.importorskip("minari").MinariDataset(path)))["next_obs"]) == [1, 2]


@pytest.fixture
def sb3():
    return pytest.importorskip("stable_baselines3.common.buffers")


def filled(cls, steps, envs=1, space=None, **options):
    """A ring of 8 steps for each env. An action is 100 * env + step, and so is its observation."""
    space = space or spaces.Box(-999, 999, (1,))
    buffer = cls(8 * envs, space, spaces.Discrete(999), "cpu", n_envs=envs, **options)

    def observe(values):
        return dict.fromkeys(space, values[:, None]) if isinstance(space, spaces.Dict) else values[:, None]

    for step in range(steps):
        now = 100 * np.arange(envs) + step
        timeout, done = step % 5 == 3, np.full(envs, step % 5 in (1, 3))
        infos = [{"TimeLimit.truncated": timeout}] * envs
        buffer.add(observe(now), observe(np.where(done, -now, now + 1)), now, now / 2, done, infos)
    return buffer


@pytest.mark.parametrize(("steps", "envs"), [(5, 1), (8, 1), (13, 3)])
def test_sb3_rings(sb3, monkeypatch, steps, envs):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 160)
    buffer = load(filled(sb3.ReplayBuffer, steps, envs), n_step=2)
    got = held(buffer, n_step=1)
    now = np.array([100 * env + step for env in range(envs) for step in range(max(steps - 8, 0), steps)])
    done = np.isin(now % 5, (1, 3))
    assert_same((got["action"], got["reward"]), (now, np.float32(now / 2)))
    assert_same(got["obs"], np.float32(now)[:, None])
    assert_same(got["next_obs"], np.float32(np.where(done, -now, now + 1))[:, None])
    assert_same((got["terminated"], got["truncated"]), (now % 5 == 1, now % 5 == 3))
    assert_same(held(buffer)["steps"], np.where(done | (now % 100 == steps - 1), 1, 2))
    assert (buffer.capacity, buffer.dataset_report.inferred) == (len(now), [])


def test_sb3_dict_observations_agree_with_its_samples(sb3):
    space = spaces.Dict(x=spaces.Box(-999, 999, (1,)), cell=spaces.Discrete(2000, start=-999))
    theirs = filled(sb3.DictReplayBuffer, 11, 2, space)
    got, sample = held(load(theirs)), theirs.sample(64)
    rows = [listed(got["action"]).index(action) for action in listed(sample.actions[:, 0])]
    assert_same(got["next_obs"]["x"][rows], sample.next_observations["x"])
    assert_same(got["obs"]["cell"][rows], sample.observations["cell"][:, 0])
    assert_same(got["terminated"][rows], host(sample.dones)[:, 0] == 1)


def test_sb3_with_one_ring_for_both_observations(sb3):
    theirs = filled(sb3.ReplayBuffer, 13, 2, optimize_memory_usage=True, handle_timeout_termination=False)
    buffer = load(theirs)
    got = held(buffer)
    assert listed(got["action"]) == [*range(6, 13), *range(106, 113)]
    assert listed(got["next_obs"][:7, 0]) == [6, 8, 8, 10, 11, 11, 13]  # resets overwrote the final ones
    assert listed(got["terminated"][:7]) == [1, 0, 1, 0, 0, 1, 0]
    assert buffer.dataset_report.dropped_for == {"no_step": 2}
    assert "keys={'truncated': 'dones'}" in str(buffer.dataset_report)
    buffer = load(theirs, keys={"truncated": "dones"})
    assert listed(held(buffer)["action"]) == [7, 9, 10, 12, 107, 109, 110, 112]
    assert buffer.dataset_report.dropped_for == {"no_step": 2, "no_successor": 6}


def test_sb3_with_a_smaller_capacity_keeps_the_newest_of_each_env(sb3):
    buffer = load(filled(sb3.ReplayBuffer, 13, 3), capacity=5)
    assert listed(held(buffer)["action"]) == [12, 111, 112, 211, 212]
    assert buffer.dataset_report.dropped_for == {"over_capacity": 19}


def test_sb3_actions_get_their_shape_back_and_stay_scaled(sb3):
    theirs = sb3.ReplayBuffer(4, spaces.Discrete(3), spaces.Box(-2, 2, (2, 2)), "cpu")
    theirs.add(np.zeros(1), np.ones(1), np.float32([[1, 0], [0, -1]]), np.ones(1), np.zeros(1), [{}])
    buffer = load(theirs)
    assert buffer.fields["obs"] == Field((), "int64")
    assert listed(held(buffer)["action"]) == [[[1, 0], [0, -1]]]
    assert "scaled to [-1, 1]" in str(buffer.dataset_report)


def test_sb3_rollouts_are_refused(sb3):
    with pytest.raises(TypeError, match="RolloutBuffer does not keep transitions"):
        load(sb3.RolloutBuffer(4, spaces.Discrete(3), spaces.Discrete(3), "cpu"))
