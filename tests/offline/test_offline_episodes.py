"""Where `load_dataset` takes episodes to end: ends, ids, groups, flags that stay set, and dummy rows."""

import ast
import re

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
from support import assert_same, held, listed

from fastbuf import DatasetWarning, Field
from fastbuf.offline import columns

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")

ENDS = np.cumsum([count for count, _ in PLAN])
IDS = np.repeat(np.arange(len(PLAN)), [count for count, _ in PLAN])
COUNTS = np.concatenate([np.arange(count) for count, _ in PLAN])
LAST = np.isin(np.arange(len(IDS)), ENDS - 1)
NO_FLAGS = {"terminated": None}


@pytest.fixture(params=[1, 1 << 20], ids=["row-by-row", "one-chunk"], autouse=True)
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)


def bare(form=without_final, plan=PLAN):
    """Flat columns with no flag."""
    data = flat(map(form, episodes(*plan)))
    return {name: column for name, column in data.items() if name not in ("terminated", "truncated")}


def advised_keys(text):
    """The first `keys={...}` in a message."""
    return ast.literal_eval(re.search(r"keys=({.*?})", text)[1])


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_ends": ENDS},
        {"Episode Ends": np.float32(ENDS)[:, None]},
        {"episode_ends": np.uint8([0, 3, 3, 7, 8, 10, 10])},
        {"episode_lengths": np.diff(ENDS, prepend=0).tolist()},
        {"episode_starts": [0, *ENDS[:-1]]},
        {"episode": IDS},
        {"traj_id": [f"run-{number}" for number in IDS]},
    ],
    ids=["ends", "float ends", "empty episodes", "lengths", "first rows", "ids", "text ids"],
)
def test_no_step_crosses_a_reset(marks):
    assert steps(load(bare() | marks, keys=NO_FLAGS)) == expected(*unflagged(PLAN), final=False)


@pytest.mark.parametrize("name", ["episode_terminals", "episode_ends"])
def test_a_flag_for_either_ending(name):
    data = only(
        flat(map(without_final, episodes(*PLAN))), "obs", "actions", "rewards", terminals="terminated"
    )
    assert steps(load(data | {name: np.float32(LAST)})) == expected(*PLAN, final=False)


def test_ends_with_a_flag_and_one_more_observation_for_each_episode(backend):
    plan = ((3, "T"), (0, "T"), (4, ""), (1, "T"))
    data = bare(dict, plan) | {"meta": {"cuts": [3, 3, 7, 8]}, "terminated": [True, True, False, True]}
    assert steps(load(data, keys={"ends": "meta/cuts"}, backend=backend)) == expected(*plan)


@pytest.mark.parametrize("empty", [episode(1, 0), dict.fromkeys(episode(1, 0), ()), {}, []])
@pytest.mark.parametrize(
    "collect", [list, iter, lambda parts: {f"ep{i}": p or {} for i, p in enumerate(parts)}]
)
@pytest.mark.parametrize("place", [0, 1])
def test_an_empty_episode_costs_no_step(empty, collect, place):
    empty = {
        name: list(value) if isinstance(value, tuple) else value for name, value in dict(empty).items()
    } or empty
    parts = [episode(0, 10, "t"), episode(1, 10, "T")]
    parts.insert(place, empty)
    assert steps(load(collect(parts))) == expected((10, "t"), (10, "T"))


def sticky(number, flags=(0, 0, 1, 0, 1, 1)):
    return only(episode(number, len(flags)), "obs", "actions", "rewards") | {"terminated": np.array(flags)}


def test_flags_that_stay_set_keep_their_real_next_observations():
    demo = sticky(0, [0] * 15 + [1] * 5)
    with pytest.warns(DatasetWarning, match="flags='last'"):
        assert steps(load(demo)) == [(t, t + 1, "T" * (t >= 15)) for t in range(20)]
    assert steps(load(demo, flags="last")) == expected((20, "T"))
    assert "flags=" not in notes(load(demo, flags="all"))


def test_flags_that_flicker_in_one_demo():
    with pytest.raises(ValueError, match="alignment='extra_obs' if all is one episode"):
        load(sticky(0))
    assert [step[:2] for step in steps(load(sticky(0), alignment="extra_obs"))] == [
        (t, t + 1) for t in range(6)
    ]


SEVERAL = {
    "groups": lambda parts: {f"episode_{number}": part for number, part in enumerate(parts)},
    "ends": lambda parts: flat(parts) | {"episode_ends": [6, 12, 18]},
    "ids": lambda parts: flat(parts) | {"episode_id": np.arange(18) // 6},
    "list": list,
}


@pytest.mark.parametrize("form", [dict, with_next, without_final])
@pytest.mark.parametrize("layout", SEVERAL)
def test_flags_that_cut_the_episodes_of_the_source(layout, form):
    source = SEVERAL[layout]([form(sticky(number, (0, 0, 1, 1, 1, 1))) for number in range(3)])
    with pytest.warns(DatasetWarning, match="flags='last'"):
        given = steps(load(source, **NO_LIMIT))
    assert [step[2] for step in given] == ["", "", "T", "T", "T", "T"] * 3
    if (layout, form) != ("list", without_final):  # where nothing says that a source is one episode
        assert all(after == obs + 1 for obs, after, _ in given if obs % 100 < 5)
    buffer = load(source, flags="last", n_step=9)
    assert steps(buffer) == expected(*[(6, "T")] * 3, final=form is not without_final)
    assert listed(held(buffer)["steps"]) == [6, 5, 4, 3, 2, 1] * 3


def test_a_success_that_does_not_last_is_no_ending():
    demos = [with_next(sticky(0, (0, 1, 1, 0))), with_next(sticky(1))]
    for source in (demos, flat(demos)):
        assert steps(load(source, flags="last")) == expected((4, ""), (6, "T"))


def test_flat_data_ends_where_a_run_of_flags_does():
    data = flat(without_final(sticky(number, (0, 1, 1, 1))) for number in range(2))
    assert "flags='last'" in notes(load(data, **NO_LIMIT))
    assert steps(load(data, flags="last", **NO_LIMIT)) == expected((4, "T"), (4, "T"), final=False)


def test_short_episodes_are_not_taken_for_flags_that_stay_set():
    assert notes(load(flat(map(with_next, episodes((2, "T"), *[(1, "T")] * 5))))) == ""


def test_an_id_for_each_env_hides_no_reset():
    data = flat(map(without_final, episodes(*PLAN))) | {"env": np.zeros(10)}
    [[as_env, *_]] = answers(data, keys={"episode": "env"})
    assert steps(load(data, **as_env)) == expected(*PLAN, final=False)
    data = flat(map(with_next, episodes(*PLAN))) | {"env": np.zeros(10)}
    assert listed(load(data, keys={"episode": "env"}).episodes().length) == [3, 4, 1, 2]


def nan_first(one):
    """As TD-MPC2 keeps an episode."""
    first = {name: np.full_like(one[name][:1], np.nan, np.float32) for name in one if name != "obs"}
    return {name: np.concatenate([first[name], one[name]]) for name in first} | {"obs": one["obs"]}


@pytest.mark.parametrize("names", [(), ("terminated", "truncated")])
@pytest.mark.parametrize("layout", ["list", "flat", "ids", "groups"])
def test_nan_rewards_mark_dummy_rows(layout, names):
    parts = [only(nan_first(one), "obs", "actions", "rewards", *names) for one in episodes(*PLAN)]
    ids = {"episode": np.repeat(range(4), [len(part["obs"]) for part in parts])}
    source = {
        "list": parts,
        "flat": flat(parts),
        "ids": flat(parts) | ids,
        "groups": SEVERAL["groups"](parts),
    }
    assert {"alignment": "dummy_row"} in answers(source[layout])[-1]
    buffer = load(
        source[layout], **({"alignment": "dummy_row", "keys": {} if names else NO_FLAGS} | NO_LIMIT)
    )
    if layout != "groups":
        assert_same(held(load(source[layout], format="tdmpc2")), held(buffer))
    assert steps(buffer) == expected(*(PLAN if names else unflagged(PLAN)))
    assert buffer.dataset_report.dropped_for == {"no_step": 4}


@pytest.mark.parametrize("form", [with_next, without_final])
@pytest.mark.parametrize("row", [0, 4])
def test_other_nan_rewards_are_named(form, row):
    data = flat(map(form, episodes(*PLAN)))
    data["rewards"][row] = np.nan
    told = answers(data)[0][0] if (form, row) == (without_final, 0) else {}
    with pytest.warns(DatasetWarning, match="'rewards' is NaN in 1 of the steps"):
        assert len(load(data, **told)) == len(expected(*PLAN, final=form is with_next))


@pytest.mark.parametrize("form", [with_next, without_final])
def test_interleaved_episodes_are_put_together(form, backend):
    data = flat(map(form, episodes((4, ""), (4, "T")))) | {"traj_ids": np.arange(8) // 4}
    data["rewards"] = np.repeat([1, 100], 4)
    turns = {name: column[[0, 4, 1, 5, 2, 6, 3, 7]] for name, column in data.items()}
    told = answers(turns)[0][0] if form is without_final else {}
    buffer = load(turns, n_step=3, extras=["traj_ids"], backend=backend, **told)
    assert_same(held(buffer), held(load(data, n_step=3, extras=["traj_ids"])))
    assert listed(held(buffer)["reward"][[0, -4]]) == [1.75, 175]
    assert "grouped by 'traj_ids'" in notes(buffer)


@pytest.mark.parametrize("form", [with_next, without_final])
@pytest.mark.parametrize("ending", ["", "t"])
def test_an_id_that_is_used_again_joins_nothing(form, ending):
    plan = [(3, ending)] * 4
    data, right = flat(map(form, episodes(*plan))), expected(*plan, final=form is with_next)
    data["episode_id"] = np.arange(12) // 3 % 2
    if not ending and form is without_final:
        assert steps(load(data, **answers(data)[0][1])) == right
        assert steps(load(data | {"t": np.arange(12) % 3}, keys={"step": "t"})) == right
    else:
        buffer = load(data)
        assert (steps(buffer) if ending else sorted(steps(buffer))) == right
        assert len(buffer.episodes().length) == 4


@pytest.mark.parametrize("block", [1, 2, 4])
@pytest.mark.parametrize("form", [with_next, without_final])
def test_two_episodes_that_take_turns_in_blocks(form, block):
    plan = [(8, "T")] * 2
    data = flat(map(form, episodes(*plan))) | {"episode_id": np.arange(16) // 8}
    turns = np.arange(16).reshape(2, -1, block).transpose(1, 0, 2).reshape(-1)
    data = {name: column[turns] for name, column in data.items()}
    buffer = load(data, **(answers(data)[0][0] if form is without_final else {}))
    assert steps(buffer) == expected(*plan, final=form is with_next)
    assert listed(buffer.episodes().length) == [8, 8]


@pytest.mark.parametrize("counts", [{}, {"episode": [0, 0, 0, 1, 0, 0, 0, 0, 1, 1]}])
@pytest.mark.parametrize("form", [with_next, without_final])
def test_a_log_of_a_vector_env(form, counts):
    """Env 7 plays the episodes 0 and 2, and env 3 the others. Each counts its own from 0."""
    parts = [form(one) for one in episodes(*PLAN)]
    data = flat(parts[i] for i in (0, 2, 1, 3)) | {"env_id": [7] * 4 + [3] * 6} | counts
    data = {name: np.asarray(column)[[0, 4, 1, 5, 2, 6, 3, 7, 8, 9]] for name, column in data.items()}
    assert steps(load(data)) == expected(*PLAN, final=form is with_next)


def test_flags_that_stay_set_in_episodes_that_take_turns():
    data = flat(with_next(sticky(number, (0, 1, 1))) for number in range(2)) | {"episode": np.arange(6) // 3}
    data = {name: column[[0, 3, 1, 4, 2, 5]] for name, column in data.items()}
    assert {"flags": "last"} in answers(data)[0]
    assert steps(load(data, flags="last")) == expected((3, "T"), (3, "T"))


def test_a_time_limit_is_not_counted_across_a_jump():
    data = flat(map(with_next, episodes(*[(3, "")] * 3)))
    with pytest.raises(ValueError, match=r"after row 2 is not.*leave out max_episode_steps"):
        load(data, max_episode_steps=4)
    assert steps(load(data, max_episode_steps=3)) == expected(*[(3, "t")] * 3)
    rounded = data | {
        "obs": data["obs"] + np.float64(1e-12) * (data["obs"] != 0),
        "episode": np.arange(9) // 3,
    }
    assert listed(held(load(rounded, max_episode_steps=2))["truncated"]) == [0, 1, 0] * 3


def test_a_count_ends_an_episode_at_a_gap_and_a_clock_does_not():
    data, keys = bare(plan=[(5, "")]), NO_FLAGS | {"step": "t"}
    assert len(load(data | {"t": [0, 1, 2, 4, 5]}, keys=keys)) == 3
    assert len(load(data | {"t": [0, 0.1, 0.2, 0.4, 0.5]}, keys=keys)) == 4
    for unclear in ([0.0, 1, 2, 4, 5], [0, 33, 67, 100, 133]):
        with pytest.raises(ValueError, match="Convert it to integers"):
            load(data | {"t": unclear}, keys=keys)


@pytest.mark.parametrize(
    "flags",
    [
        lambda T, t: {"terminals": T, "infos/TimeLimit.truncated": t},
        lambda T, t: {"dones": T | t, "info": {"TimeLimit.truncated": t}},
        lambda T, t: {"is_terminated": T, "is_truncated": t},
        lambda T, t: {"not_done": 1.0 - T[:, None], "timeouts": t},
        lambda T, t: {"not_dones": ~(T | t), "timeouts": t},
        lambda T, t: {"not_dones_no_max": ~T, "dones": T | t},
    ],
)
def test_more_spellings(flags):
    data = flat(map(with_next, episodes(*PLAN)))
    named = only(data, "actions", "rewards", obses="obs", next_obses="next_obs")
    buffer = load(named | flags(data["terminated"], data["truncated"]))
    assert steps(buffer) == expected(*PLAN)
    assert "not read" not in notes(buffer)


def test_not_done_is_a_mask_unless_another_flag_says_more():
    data = flat(map(with_next, episodes((3, "T"), (2, "T"))))
    data["not_done"] = ~data.pop("terminated") | data.pop("truncated")
    assert steps(load(data)) == expected((3, "T"), (2, "T"))
    assert steps(load(data | {"done": ~data["not_done"]}, keys={"truncated": "done"})) == expected(
        (3, "t"), (2, "t")
    )


@pytest.mark.parametrize(
    ("role", "name", "column"),
    [
        ("start", "newEpisode", np.roll(LAST, 1)),
        ("episode", "infos/demo_number", IDS),
        ("episode", "run_name", np.array(list("abcd"))[IDS]),
        ("step", "timestep", COUNTS),
        ("step", "Time", COUNTS / 30),
        ("start", "meta/traj_offsets", [0, *ENDS[:-1]]),
        ("ends", "boundaries", ENDS),
        ("lengths", "seq_len", np.diff(ENDS, prepend=0)),
    ],
)
def test_a_boundary_with_an_unknown_name_is_shown_and_asked_for(role, name, column):
    data = bare() | {name: column}
    with pytest.raises(ValueError, match=f"(?s){name!r}.*Nothing marks time limits or episodes"):
        load(data, keys=NO_FLAGS)
    assert steps(load(data, keys=NO_FLAGS | {role: name})) == expected(*unflagged(PLAN), final=False)


def test_columns_that_add_nothing_are_not_named():
    data = flat(map(with_next, episodes(*PLAN)))
    data |= {"timestep": COUNTS, "time": np.arange(10) / 9, "demo": IDS, "finished": LAST, "seeds": [1, 2, 3]}
    data |= {
        "end_effector_x": np.arange(10),
        "episode_return": np.arange(10),
        "reset": np.zeros(10),
        "success": IDS > 1,
    }
    assert notes(load(data)) == ""


def test_ends_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"rising to 10, but 'episode_ends'.*keys={'ends': None}"):
        load(bare() | {"episode_ends": ENDS - 1}, keys=NO_FLAGS)


def test_lengths_given_as_ends():
    data = bare() | {"sizes": np.diff(ENDS, prepend=0)}
    with pytest.raises(ValueError, match="instead") as refusal:
        load(data, keys=NO_FLAGS | {"ends": "sizes"})
    buffer = load(data, keys=NO_FLAGS | advised_keys(str(refusal.value)))
    assert steps(buffer) == expected(*unflagged(PLAN), final=False)


def test_keep_last_keeps_every_action(backend):
    buffer = load(flat(map(without_final, episodes(*PLAN))), keep_last=True, backend=backend, capacity=11)
    got = held(buffer)
    assert listed(got["has_next"]) == listed(~LAST)
    assert listed(got["discount"]) == listed(0.5 * ~LAST)
    assert [step[:2] for step in steps(buffer)] == [
        (t, t + go) for t, go in zip(100 * IDS + COUNTS, ~LAST, strict=True)
    ]
    assert buffer.dataset_report.dropped == 0
    assert_same(held(load(buffer.to_dict(), keep_last=True)), got)
    buffer.add([0, 0], [0], 0, [1, 1], False)
    assert held(buffer)["has_next"][-1]


def test_keep_last_changes_no_step_that_has_a_next_observation():
    buffer = load(episodes(*PLAN), keep_last=True)
    assert steps(buffer) == expected(*PLAN)
    assert held(buffer)["has_next"].all()


def test_terminals_that_include_time_limits_are_named():
    plan = [(2, "t")] * 10 + [(2, "T")]
    data = flat(map(with_next, episodes(*plan)))
    data["terminated"] |= data["truncated"]
    with pytest.warns(DatasetWarning, match="'terminated' is set on every truncated step"):
        warning = notes(load(data))
    assert steps(load(data, keys=advised_keys(warning))) == expected(*plan)
    kept = load(flat(map(without_final, episodes(*plan))), keep_last=True)
    assert "every truncated" not in notes(kept)


def test_a_scalar_flag_belongs_to_the_last_step():
    plan = ((3, "T"), (2, ""))
    parts = [
        only(one, "obs", "actions", "rewards") | {"terminal": one["terminated"][-1]}
        for one in episodes(*plan)
    ]
    for source in (parts, SEVERAL["groups"](parts)):
        assert steps(load(source)) == expected(*plan)


def test_groups_of_any_name_in_numeric_order():
    plan = [(2, "t")] * 12
    runs = dict(sorted((f"try{number}b", one) for number, one in enumerate(episodes(*plan))))
    source = {"runs": runs | {"trying": np.zeros(3)}}
    with pytest.raises(ValueError, match=r"episodes='runs/\*'"):
        load(source)
    assert steps(load(source, episodes="runs/*")) == expected(*plan)
    assert {obs // 100 for obs, _, _ in steps(load(source, episodes="*/try1?b"))} == {10, 11}


def test_groups_that_differ():
    parts = episodes(*PLAN)
    parts[1] = with_next(parts[1])
    parts[2] |= {"rewards": np.int16(parts[2]["rewards"])[:, None], "note": "good"}
    parts[3]["obs"] = np.float16(parts[3]["obs"])
    source = SEVERAL["groups"](parts)
    with pytest.raises(ValueError, match="observation_space="):
        load(source)
    assert steps(load(source, observation_space=Field((2,)))) == expected(*PLAN)


def test_a_later_group_with_more_digits_is_not_rounded_unasked():
    parts = episodes(*PLAN)
    parts[2]["actions"] = parts[2]["actions"].astype(np.float64)
    with pytest.raises(ValueError, match=r"'actions' is float32 at first and float64 later.*action_space="):
        load(SEVERAL["groups"](parts))
    assert steps(load(SEVERAL["groups"](parts), action_space=Field((1,)))) == expected(*PLAN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(2)}, r"'episode_1', which has 4 actions, 'rewards' has the shape \(2,\)"),
        ({"obs": np.zeros((5, 3))}, r"'episode_1'.*'obs' has the shape \(5, 3\)"),
        ({"obs": np.zeros((9, 2))}, "'episode_1' has 9 observations for 4 actions"),
        ({"obs": np.zeros((4, 2))}, "'episode_1' has 4 observations for 4 actions"),
        ({"actions": None}, "'episode_1'"),
    ],
)
def test_a_bad_group_is_named(change, message):
    parts = episodes(*PLAN)
    parts[1] |= change
    with pytest.raises(ValueError, match=message):
        load(SEVERAL["groups"](parts))


def test_extras_with_a_row_for_each_observation():
    parts = [one | {"state": one["obs"], "infos": {"seen": one["obs"]}} for one in episodes(*PLAN)]
    got = held(load(SEVERAL["groups"](parts), extras=["state", "seen"]))
    assert_same((got["state"], got["seen"]), (got["obs"], got["next_obs"]))
