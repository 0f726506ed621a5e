"""Names, shapes, metadata and arguments choose a reading. Values can only confirm it or have it refused."""

import copy
from collections import Counter
from itertools import product

import numpy as np
import pytest
from episodes import (
    NO_LIMIT,
    PLAN,
    answers,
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
from test_offline_episodes import COUNTS, ENDS, IDS, nan_first
from test_offline_formats import dreamer, ogbench, robomimic

from fastbuf.nesting import leaves_of
from fastbuf.offline import alignment, columns

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")


def table(form=with_next, *without, plan=PLAN, **more):
    data = flat(map(form, episodes(*plan)))
    return {name: column for name, column in data.items() if name not in without} | more


def with_dones(form, plan=PLAN):
    data = table(form, plan=plan)
    return data | {"dones": data.pop("terminated") | data["truncated"]}


def ring(written, capacity, form=with_next, plan=PLAN):
    data = {name: np.zeros((capacity, *c.shape[1:]), c.dtype) for name, c in table(form, plan=plan).items()}
    for name, column in table(form, plan=plan).items():
        for row in range(written):
            data[name][row % capacity] = column[row]
    return data


def stacked(form, *without, plan=((3, "T"), (3, "t"), (3, ""))):
    parts = list(map(form, episodes(*plan)))
    return {name: np.stack([one[name] for one in parts]) for name in parts[0] if name not in without}


def in_turns(form):
    data = table(form, episode_id=IDS, t=COUNTS)
    return {name: column[np.argsort(COUNTS, kind="stable")] for name, column in data.items()}


FLAGS, NO_FLAGS = ("terminated", "truncated"), {"keys": {"terminated": None}}
LAYOUTS = {
    "given": (table(), {}),
    "next row": (table(without_final), {}),
    "extra obs": (table(dict), {}),
    "one episode": (table(dict, plan=[(4, "T")]), {}),
    "dones": (with_dones(with_next), {}),
    "dones, next row": (with_dones(without_final), {}),
    "timed out": (with_dones(with_next, [(1, "t")] * 11), {}),
    "masks": (table(with_next, "terminated", masks=1.0 - table()["terminated"]), {}),
    "time limit": (table(with_next, "truncated"), {"max_episode_steps": 4}),
    "no limit": (table(without_final, "truncated"), NO_LIMIT),
    "ends": (table(without_final, *FLAGS, episode_ends=ENDS), NO_FLAGS),
    "ends as a flag": (table(without_final, "truncated", episode_ends=np.isin(range(1, 11), ENDS) * 1), {}),
    "lengths": (table(dict, episode_lengths=np.diff(ENDS, prepend=0)), {}),
    "ids": (table(without_final, episode_id=IDS), {}),
    "turns": (in_turns(with_next), {}),
    "turns by step": (in_turns(without_final), {"keys": {"step": "t"}}),
    "ring": (ring(10, 7) | {"size": np.array(7), "ptr": np.array(3)}, {}),
    "axes": (stacked(dict), {"axes": ("episode", "step")}),
    "robomimic": ({"data": robomimic(episodes((3, "T"), (2, "T")), False)["data"]}, {"flags": "last"}),
    "ogbench": ({n: c[:22] for n, c in (ogbench("file") | {"qpos": np.zeros(33)}).items()}, {}),
    "ogbench tasks": ({n: c[:22] for n, c in ogbench("compact", task=True).items()}, {}),
    "drq": (only(dreamer(episodes((4, "T"))[0], 1), "action", "reward", "discount", observation="image"), {}),
    "dreamer": (flat(dreamer(one, 2) for one in episodes(*PLAN[:3])), {}),
    "dreamer 3": (
        only(flat(dreamer(one, 3) for one in episodes(*PLAN[:2])), *dreamer(episodes((1, ""))[0], 3)),
        {},
    ),
    "tdmpc2": (only(flat(map(nan_first, episodes(*PLAN))), "obs", action="actions", reward="rewards"), {}),
    "imitation": (
        only(table(dict), "obs", acts="actions") | {"indices": ENDS[:-1], "terminal": np.arange(4) % 2 == 0},
        {},
    ),
}


def named_arrays(tree, prefix=""):
    for name, node in tree.items():
        yield from (
            named_arrays(node, f"{prefix}{name}/") if isinstance(node, dict) else [(prefix + name, node)]
        )


def each_change(source):
    """The source with one value changed, for every row of every column, and that column's name."""
    source = {name: np.array(column) for name, column in named_arrays(copy.deepcopy(source))}
    for name, column in source.items():
        for row in np.ndindex(column.shape[: 2 if column.ndim > 2 else 1]):
            place = row + (0,) * (column.ndim - len(row))
            old = column[place].copy()
            for new in {0, 1, *([np.nan, 7.5] if column.dtype.kind == "f" else [old + 1])}:
                column[place] = new
                if column[place] != old:
                    yield source, name
            column[place] = old


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_changed_value_never_changes_the_reading(layout, monkeypatch):
    source, options = LAYOUTS[layout]
    plan, chosen = alignment.plan, []
    monkeypatch.setattr(alignment, "plan", lambda name, *rest: chosen.append(name) or plan(name, *rest))

    def read(source):
        buffer = load(source, **options)
        got = held(buffer, fields=["obs", "action", "reward", "next_obs", "terminated", "truncated"])
        del got["ids"]
        rows = [b"".join(leaf[row].tobytes() for leaf in leaves_of(got)) for row in range(len(buffer))]
        return (buffer.dataset_report.format, buffer.dataset_report.keys, chosen[-1]), Counter(rows)

    reading, rows = read(dict(named_arrays(source)))
    values = {*leaves_of(only(reading[1], *reading[1].keys() & {"obs", "next_obs", "action", "reward"}))}
    flags = {*leaves_of(only(reading[1], *reading[1].keys() & {*FLAGS, "done", "mask"}))}
    loaded = 0
    for changed, name in each_change(source):
        try:
            now, after = read(changed)
        except ValueError:
            continue
        loaded += 1
        assert now == reading, name
        parts = {name, *name.split("/")}
        # An observation belongs to two steps. A flag may also move the count towards a time limit.
        if parts & values or (parts & flags and layout != "time limit"):
            assert max((rows - after).total(), (after - rows).total()) <= 2, name
    assert loaded > 10


def test_one_cleared_bit_turns_no_time_limit_into_a_termination():
    data = with_dones(with_next, [(2, "t")] * 20)
    assert not load(data).column("terminated").any()
    data["dones"][1] = False
    [[either, terminal]] = answers(data)
    assert steps(load(data, **either)) == expected(*[(2, "t")] * 20)
    assert load(data, **terminal).column("terminated").sum() == 19


@pytest.mark.parametrize("flag", [np.zeros(10), table()["terminated"]])
def test_unmarked_time_limits_are_asked_for(flag, tmp_path):
    data = table(without_final, *FLAGS, terminals=flag)
    for source in (data, [data, data]):
        assert answers(source)[0][0] == NO_LIMIT
    assert len(load(data, **NO_LIMIT)) == 9
    np.savez(tmp_path / "episode_3.npz", **data)  # whose name says that it is one
    assert len(load(tmp_path)) == 9


UNCLEAR = {
    "two columns": (only(table(without_final), "obs", "actions"), 3),
    "lone done": (only(table(without_final), "obs", "actions", done="terminated"), 2),
    "two names": (table(without_final, "rewards", "truncated", act=np.zeros(10)), 3),
    "discounts": (table(without_final, *FLAGS, discounts=np.ones(10), r=np.ones(10)), 2),
    "ring": (ring(6, 20) | {"ptr": 6} | {"done": np.zeros(20)}, 1),
    "ring, no reward": (only(ring(6, 20), "obs", "actions", "next_obs") | {"ptr": 6}, 3),
    "axes": (stacked(without_final, "rewards", *FLAGS), 4),
    "axes and rewards": (stacked(with_next, *FLAGS), 2),
}


@pytest.mark.parametrize(("source", "count"), UNCLEAR.values(), ids=UNCLEAR)
def test_one_refusal_gives_the_arguments_for_every_reading(source, count):
    questions = answers(source)
    assert len(questions) == count
    for choice in product(*questions):
        options = {name: value for answer in choice for name, value in answer.items()}
        options["keys"] = {role: name for answer in choice for role, name in answer.get("keys", {}).items()}
        assert len(load(source, **options)) > 0


def test_a_refusal_shows_what_was_found_and_a_whole_call():
    with pytest.raises(ValueError, match=r"has 'obs' \(10, 2\), 'actions' \(10, 1\)\.") as refusal:
        load(UNCLEAR["two columns"][0])
    assert str(refusal.value).endswith(
        "keys={'reward': None, 'terminated': None}, max_episode_steps=math.inf"
    )


@pytest.mark.parametrize("form", [with_next, without_final])
@pytest.mark.parametrize("capacity", [100, 10, 7])
@pytest.mark.parametrize(
    "counters",
    [
        lambda size, cursor, full: {"size": size, "ptr": cursor, "max_size": 100},
        lambda size, cursor, full: {"_size": np.array([size]), "_top": np.float32([cursor])},
        lambda size, cursor, full: {"POS": cursor, "Full": full},
    ],
)
def test_a_ring_that_was_saved_whole(tmp_path, counters, capacity, form):
    data = ring(10, capacity, form) | counters(min(10, capacity), 10 % capacity, capacity <= 10)
    np.savez(tmp_path / "ring.npz", **data)
    right = [step for step in expected(*PLAN, final=form is with_next) if capacity > 7 or step[0] >= 100]
    assert steps(load(data)) == steps(load(tmp_path / "ring.npz")) == right
    assert ("It is a ring" in notes(load(data))) == (capacity != 10)


def test_a_ring_with_its_counters_in_attributes(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "ring.h5", "w") as file:
        file.update(ring(10, 100))
        file.attrs.update(size=10, ptr=10)
    assert steps(load(tmp_path / "ring.h5")) == expected(*PLAN)


@pytest.mark.parametrize(
    "counters", [{"ptr": 10}, {"size": 10}, {"size": 100, "ptr": 10}, {"size": 40, "ptr": 10}]
)
def test_counters_that_do_not_settle_a_ring(counters):
    data = ring(10, 100) | counters
    [[written, *_, no_ring]] = answers(data)
    assert steps(load(data, **written)) == expected(*PLAN)
    assert len(load(data, **no_ring)) == 100


def test_a_ring_of_episodes_or_of_envs(tmp_path):
    plan = ((3, "T"), (3, "t"), (3, ""))
    ordered = stacked(dict, plan=plan)
    part = {name: np.concatenate([column, np.zeros_like(column)]) for name, column in ordered.items()}
    wrapped = {name: np.roll(column, 1, 0) for name, column in ordered.items()}
    for data in (part | {"current_size": 3, "idx": 3}, wrapped | {"current_size": 3, "idx": 1}):
        assert steps(load(data, axes=("episode", "step"))) == expected(*plan)
    with pytest.importorskip("h5py").File(tmp_path / "ring.h5", "w") as file:
        file.update({name: np.stack([column] * 2, 1) for name, column in ring(10, 100).items()})
        file.attrs.update(pos=10, full=False)
    assert steps(load(tmp_path / "ring.h5", axes=("step", "env"))) == expected(*PLAN) * 2


def test_counters_under_other_names_and_numbers_that_are_none():
    assert steps(load(ring(10, 7) | {"n": 10}, keys={"size": "n", "cursor": "n"})) == expected(*PLAN)[3:]
    assert len(answers(ring(10, 7) | {"n": 3}, keys={"cursor": "n"})[0]) == 3
    for others in ({"index": 3}, {"size": 10**6, "position": np.arange(10)}):
        assert steps(load(table(**others))) == expected(*PLAN)
    assert answers(table(size=10**6, index=3))


@pytest.mark.parametrize("chunk", [1, 1 << 20])
@pytest.mark.parametrize("form", [dict, with_next, without_final])
def test_an_axis_of_episodes(form, chunk, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk)
    plan, axes = ((3, "T"), (3, "t"), (3, "")), {"axes": ("episode", "step")}
    assert answers(stacked(form))[0][0] == axes
    assert steps(load(stacked(form), **axes)) == expected(*plan, final=form is not without_final)
    bare = stacked(form, "rewards", *FLAGS)
    options = {"keys": {"reward": None, "terminated": None}, **NO_LIMIT}
    assert answers(bare, **options)[0][0] == axes
    right = expected(*unflagged(plan), final=form is not without_final)
    assert steps(load(bare, **options, **axes), rewards=False) == right
    flags = stacked(form, *FLAGS) | {"terminated": np.array([True, False, False])}
    assert load(flags, **axes).column("terminated").sum() == 1


def test_a_second_axis_that_belongs_to_a_step():
    agents = stacked(with_next, "rewards", *FLAGS)
    options = {"keys": {"reward": None, "terminated": None}}
    assert load(agents, axes=["step"], **options).fields["obs"].shape == (3, 2)
    assert load(agents | {"rewards": np.zeros(3)}, **NO_FLAGS).fields["obs"].shape == (3, 2)


@pytest.mark.parametrize("axes", [("step", "env"), ("env", "step")])
@pytest.mark.parametrize("form", [with_next, without_final])
def test_an_axis_of_envs(tmp_path, form, axes):
    plan = ((3, "T"), (2, ""), (4, "t"), (1, "T"))
    lanes = {name: c.reshape(2, 5, *c.shape[1:]) for name, c in table(form, plan=plan).items()}
    data = {name: np.moveaxis(column, 0, axes.index("env")) for name, column in lanes.items()}
    np.savez_compressed(tmp_path / "rollout.npz", **data)
    for source in (data, tmp_path / "rollout.npz"):
        assert steps(load(source, axes=axes)) == expected(*plan, final=form is with_next)


@pytest.mark.parametrize("pattern", ["{}_{}", "{}{}", "{}[{}]", "{}.{}", "{} {}"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_columns_are_one_vector(pattern, first):
    data = table()
    data |= {name: np.tile(data[name], 6) + np.arange(12) for name in ("obs", "next_obs")}
    wide = {name: column for name, column in data.items() if column.ndim == 1}
    for name in data.keys() - wide.keys():
        parts = {pattern.format(name, i + first): part for i, part in enumerate(data[name].T)}
        wide |= dict(sorted(parts.items()))
    buffer = load(wide)
    assert_same(held(buffer), held(load(data)))
    assert buffer.dataset_report.ignored == []
    some = [pattern.format("obs", i + first) for i in (1, 0)]
    assert_same(held(load(wide, keys={"obs": some}))["next_obs"], data["next_obs"][:, [1, 0]])
    del wide[pattern.format("obs", 5)]
    with pytest.raises(ValueError, match="have a gap"):
        load(wide)


def test_two_numbered_states_are_not_taken_for_a_vector():
    data = table()
    data |= {"s1": data.pop("obs")[:, 0], "s2": data.pop("next_obs")[:, 0]}
    with pytest.raises(ValueError, match="No column was found for obs"):
        load(data)
    assert listed(load(data, keys={"obs": "s1", "next_obs": "s2"}).column("next_obs")) == listed(data["s2"])


def test_a_list_in_keys_joins_columns_into_a_vector():
    source = robomimic(episodes((3, "T"), (2, "T")))
    keys = {"obs": {"both": ["obs/robot0_eef_pos", "obs/object"], "one": "obs/object"}}
    buffer = load(source, keys=keys)
    for side in ("obs", "next_obs"):
        got = held(buffer)[side]
        assert_same(got["both"], np.concatenate([-got["one"], got["one"]], 1))
    assert_same(held(load(source, keys=buffer.dataset_report.keys)), held(buffer))
