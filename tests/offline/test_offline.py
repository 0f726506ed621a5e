"""`load_dataset` on dicts of arrays: names, flags, alignments, extras and the report."""

import warnings

import numpy as np
import pytest
from support import assert_same, held, listed

import fastbuf
from fastbuf import Field
from fastbuf.offline import DatasetWarning, columns, load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")


def load(source, **options):
    return load_dataset(source, **{"output": "numpy", "gamma": 0.5, **options})


def d4rl(*without, **changes):
    """Three episodes: rows 0 and 1 terminate, 2 to 4 time out, and 5 and 6 are still open."""
    data = {
        "observations": np.float32([0, 1, 10, 11, 12, 20, 21]),
        "actions": np.arange(7),
        "rewards": np.arange(1, 8, dtype=np.float32),
        "next_observations": np.float32([1, 2, 11, 12, 13, 21, 22]),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
    }
    return {name: column for name, column in data.items() if name not in without} | changes


def steps(buffer):
    """Each step as (obs, action, next_obs, ending)."""
    got = held(buffer, n_step=1)
    endings = [
        "T" * bool(a) + "t" * bool(b) for a, b in zip(got["terminated"], got["truncated"], strict=True)
    ]
    return list(zip(listed(got["obs"]), listed(got["action"]), listed(got["next_obs"]), endings, strict=True))


STEPS = [
    (0, 0, 1, ""),
    (1, 1, 2, "T"),
    (10, 2, 11, ""),
    (11, 3, 12, ""),
    (12, 4, 13, "t"),
    (20, 5, 21, ""),
    (21, 6, 22, ""),
]
DONES = np.float32([0, 1, 0, 0, 1, 0, 0])
MASKS = np.float32([1, 0, 1, 1, 1, 1, 1])
EVERY_OBS = np.float32([0, 1, 2, 10, 11, 12, 13, 20, 21, 22])


@pytest.fixture(params=[1, 130, 1 << 20], ids=["row-by-row", "small-chunks", "one-chunk"])
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)


def test_complete_data_loads_as_it_is_and_silently(backend):
    with warnings.catch_warnings():
        warnings.simplefilter("error", DatasetWarning)
        buffer = load(d4rl(), backend=backend, n_step=2, priority=fastbuf.Prioritized())
    assert steps(buffer) == STEPS
    assert (buffer.capacity, buffer.backend) == (7, backend)
    assert listed(held(buffer)["reward"]) == [2, 2, 5, 6.5, 5, 9.5, 7]
    assert listed(buffer.priorities(buffer.ids())) == [1] * 7


@pytest.mark.parametrize(
    "names",
    [
        "obs act rew next_obs terminated truncated",
        "Observation ACTION Reward NextObservation Terminations Truncations",
        "states actions rewards next_states is_terminal TimeLimit.truncated",
        "obs act rew obs_next terminal time_outs",
        "s a r s2 term trunc",
    ],
)
def test_spellings(names):
    assert steps(load(dict(zip(names.split(), d4rl().values(), strict=True)))) == STEPS


@pytest.mark.parametrize(
    "change",
    [
        lambda column: column[:, None] if column.dtype == bool else column,
        lambda column: column.astype(np.float64) if column.dtype == bool else column,
        lambda column: column.astype(">i2") if column.dtype == bool else column,
        lambda column: column.astype(column.dtype.newbyteorder(">")),
        lambda column: np.repeat(column, 2)[::2],
        lambda column: column.tolist() if column.dtype == bool else column,
        lambda column: tuple(column) if column.dtype == bool else column,
    ],
    ids=["column", "float", "int", "big-endian", "strided", "list", "tuple"],
)
@pytest.mark.parametrize("without", [(), ("next_observations",)])
def test_forms_of_a_column(change, without):
    data = d4rl(*without, rewards=np.arange(1.0, 8.0)[:, None])
    assert_same(
        held(load({name: change(column) for name, column in data.items()})), held(load(d4rl(*without)))
    )


def test_torch_tensors(torch):
    assert steps(load({name: torch.from_numpy(column) for name, column in d4rl().items()})) == STEPS


@pytest.mark.parametrize("without", [(), ("next_observations",)])
def test_metadata_is_listed_and_left_alone(without):
    metadata = {
        "infos/qpos": np.zeros((7, 2)),
        "metadata": {"policy": object()},
        "timeout": 1000,
        "discount": 0.99,
        "reward": "dense",
        "states": np.zeros((7, 9)),
        "masks": np.ones((7, 4)),
        "episode_ids": [4, 5, 6],
    }
    buffer = load(d4rl(*without, **metadata))
    assert_same(held(buffer), held(load(d4rl(*without))))
    assert set(buffer.dataset_report.ignored) == {name.split("/")[0] for name in metadata}


def test_next_state_does_not_follow_other_observations():
    data = d4rl("next_observations", state=np.zeros(7), next_state=np.ones(7))
    assert steps(load(data)) == steps(load(d4rl("next_observations")))


def test_keys_name_the_rest_and_dots_do_not_nest():
    data = d4rl("observations", "next_observations", "actions")
    data |= {"observation.state": EVERY_OBS, "camera": {"left.rgb": -EVERY_OBS}, "u": np.arange(7)}
    keys = {"observations": {"x": "observation.state", "y": ("camera/left.rgb",)}, "action": "u"}
    buffer = load(data, keys=keys)
    following = d4rl()["next_observations"]
    assert_same(held(buffer)["next_obs"], {"x": following, "y": (-following,)})
    assert_same(held(load(data, keys=buffer.dataset_report.keys)), held(buffer))


def test_a_part_of_the_observation_finds_its_successor():
    data = d4rl()
    nested = {name: {"x": data[name], "text": ["go"] * 7} for name in ("observations", "next_observations")}
    assert steps(load(data | nested, keys={"obs": "observations/x"})) == STEPS


@pytest.mark.parametrize(
    ("flags", "keys", "endings"),
    [
        ({"masks": MASKS, "dones": DONES}, {}, "Tt"),
        ({"terminals": 1 - MASKS, "dones_float": DONES}, {}, "Tt"),
        ({"done": DONES, "timeouts": DONES * MASKS}, {}, "Tt"),
        ({"done": 1 - MASKS, "timeouts": DONES * MASKS}, {}, "Tt"),
        ({"masks": MASKS, "terminals": DONES}, {"done": "terminals"}, "Tt"),
        ({"done": DONES}, {"terminated": "done"}, "TT"),
        ({"done": DONES}, {"truncated": "done"}, "tt"),
        ({"done": DONES}, {"terminated": None}, "tt"),
    ],
)
def test_flag_conventions(flags, keys, endings):
    got = [step[3] for step in steps(load(d4rl("terminals", "timeouts", **flags), keys=keys))]
    assert got == ["", endings[0], "", "", endings[1], "", ""]


@pytest.mark.usefixtures("_any_chunks")
def test_rows_without_a_successor_are_dropped_and_reported():
    with pytest.warns(DatasetWarning, match="5 of 7 rows.*\n.*Dropped 2 with no known next") as caught:
        buffer = load(d4rl("next_observations"))
    assert [warning.filename for warning in caught] == [__file__]
    assert steps(buffer) == [STEPS[0], (1, 1, 1, "T"), STEPS[2], STEPS[3], STEPS[5]]
    report = buffer.dataset_report
    assert (report.rows, report.loaded, report.dropped, buffer.capacity) == (7, 5, 2, 5)
    assert report.dropped_for == {"no_successor": 2}
    assert "repeats obs" in report.inferred[-1]


@pytest.mark.usefixtures("_any_chunks")
def test_random_endings_agree_with_a_loop():
    """Observations repeat, so only the flags can show where an episode ends."""
    rng = np.random.default_rng(0)
    obs, terminals, timeouts = rng.integers(0, 2, 150), rng.random(150) < 0.2, rng.random(150) < 0.3
    data = {"obs": obs, "act": np.arange(150), "rew": np.ones(150), "terminals": terminals}
    got = held(load(data | {"timeouts": timeouts}, n_step=150))
    kept = [i for i in range(150) if terminals[i] or (not timeouts[i] and i < 149)]
    assert listed(got["action"]) == kept
    for row, first in enumerate(kept):
        last = first
        while not terminals[last] and last + 1 in kept:
            last += 1
        assert got["steps"][row] == last - first + 1
        assert got["next_obs"][row] == obs[last if terminals[last] else last + 1]


@pytest.mark.usefixtures("_any_chunks")
def test_one_more_observation_for_each_episode():
    buffer = load(d4rl("next_observations", observations=EVERY_OBS))
    assert steps(buffer) == STEPS
    assert "extra_obs" in buffer.dataset_report.inferred[0]


@pytest.mark.usefixtures("_any_chunks")
def test_one_more_observation_in_all():
    data = d4rl("next_observations", observations=np.float32([0, 1, 10, 11, 12, 20, 21, 22]))
    assert steps(load(data, alignment="next_row")) == [STEPS[0], (1, 1, 1, "T"), *STEPS[2:4], *STEPS[5:]]
    data["timeouts"][6] = True
    assert steps(load(data, alignment="next_row"))[-1] == STEPS[5]


@pytest.mark.usefixtures("_any_chunks")
def test_final_rows_as_in_ogbench():
    data = {"observations": EVERY_OBS, "actions": [0, 1, 9, 2, 3, 4, 9, 5, 6, 9]}
    data["terminals"] = np.equal(data["actions"], 9)
    buffer = load(data, alignment="final_row", keys={"reward": None, "truncated": "terminals"})
    assert steps(buffer) == [(*step[:3], "t" * (step[1] in (1, 4, 6))) for step in STEPS]
    assert listed(held(buffer)["reward"]) == [0] * 7
    assert buffer.dataset_report.dropped_for == {"no_step": 3}


def drq(obs, actions, terminated=False):
    discount = np.ones((len(obs), 1), np.float32)
    discount[-1] = not terminated
    actions = np.float32([0, *actions])
    return {"observation": np.float32(obs), "action": actions, "reward": 2 * actions, "discount": discount}


@pytest.mark.usefixtures("_any_chunks")
def test_dummy_rows_as_in_drq():
    buffer = load([drq([0, 1, 2], [1, 2], terminated=True), drq([5, 6], [3]), drq([6, 7], [4])], n_step=3)
    assert steps(buffer) == [(0, 1, 1, ""), (1, 2, 2, "T"), (5, 3, 6, ""), (6, 4, 7, "")]
    assert listed(held(buffer)["reward"]) == [4, 4, 6, 8]
    assert (buffer.dataset_report.rows, buffer.dataset_report.dropped_for) == (7, {"no_step": 3})


@pytest.mark.usefixtures("_any_chunks")
@pytest.mark.parametrize("marks", [{"episode_starts": [1, 0, 1, 0, 0]}, {"episode_index": [7, 7, 3, 3, 3]}])
def test_episodes_that_end_without_a_flag(marks):
    data = {name: np.zeros(5) for name in ("obs", "act", "rew", "next_obs", "terminals")}
    buffer = load(data | marks, n_step=9, capacity=6)
    buffer.add(0, 0, 0, 0, False)
    assert listed(held(buffer)["steps"]) == [2, 1, 3, 2, 1, 1]
    assert not held(buffer)["truncated"].any()


def test_an_ending_that_only_the_cast_hides():
    data = {"obs": [0, 1 + 1e-12], "next_obs": [1.0, 2.0], "act": [0, 0], "rew": [0, 0], "terminals": [0, 0]}
    buffer = load(data | {"episode_id": [0, 1]}, observation_space=Field(), n_step=2)
    assert listed(held(buffer)["steps"]) == [1, 1]


def test_a_time_limit_counts_from_each_ending():
    data = d4rl("next_observations", "timeouts")
    with pytest.raises(ValueError, match=r"max_episode_steps=math\.inf"):
        load(data)
    assert steps(load(data, max_episode_steps=3)) == steps(load(d4rl("next_observations")))
    assert steps(load(d4rl("timeouts"), max_episode_steps=3)) == STEPS
    assert len(load(data, max_episode_steps=np.inf)) == 6


@pytest.mark.usefixtures("_any_chunks")
def test_a_smaller_capacity_keeps_the_newest():
    buffer = load(d4rl(), capacity=3)
    assert steps(buffer) == STEPS[4:]
    assert buffer.dataset_report.dropped_for == {"over_capacity": 4}


def test_extras_stay_with_their_rows():
    values = np.arange(7, dtype=np.int16)
    data = d4rl("next_observations", cost=values, state=-values, infos={"goal": 2 * values})
    kept = values[[0, 1, 2, 3, 5]]
    got = held(
        load(data, extras=["cost", "goal", "state", "copy"], keys={"state": "state", "copy": "infos/goal"})
    )
    assert_same((got["cost"], got["goal"], got["state"], got["copy"]), (kept, 2 * kept, -kept, 2 * kept))
    got = held(load(data, extras={"cost": Field(), "absent": Field(default=3)}))
    assert_same((got["cost"], got["absent"]), (kept.astype(np.float32), np.full(5, 3, np.float32)))


def test_dtypes_are_kept_unless_a_space_is_given():
    data = {name: column.astype(np.float64) for name, column in d4rl().items()}
    assert load(data).fields["obs"] == Field((), "float64")
    buffer = load(data, observation_space=Field(), action_space=Field((), "int64"))
    assert_same(held(buffer), held(load(d4rl())))


@pytest.mark.usefixtures("_any_chunks")
def test_frames_are_stored_once():
    stacks = np.lib.stride_tricks.sliding_window_view(np.arange(44, dtype=np.uint8), 4)
    data = {"obs": stacks, "act": np.arange(40), "rew": np.ones(40), "terminals": np.arange(40) == 39}
    buffer = load(data, frame_stack=4)
    assert_same((held(buffer)["obs"], held(buffer)["next_obs"]), (stacks[:-1], stacks[1:]))
    assert buffer.stats()["pooled"] == 0
