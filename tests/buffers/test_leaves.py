"""Leaves and listed positions in `fields`. Each read must be a part of the same read without them."""

import itertools

import numpy as np
import pytest
from support import assert_same, host, make_buffer, make_replay

import fastbuf
from fastbuf import Field, Mix
from fastbuf.backends.cuda.graphs import CupyGraphs
from fastbuf.nesting import map_leaves

OBS = {
    "camera": Field((2, 3, 2), "uint8"),
    "body": {"arm": Field((2,)), "hands": (Field((), "int16"), Field((3,), "bfloat16"))},
}
NAMES = [
    "action",
    "reward",
    "terminated",
    "truncated",
    "discount",
    "steps",
    "has_next",
    "env_id",
    "timestep",
    "return_to_go",
]

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")


def filled(backend, obs=OBS, steps=40, **options):
    buffer, rng = make_replay(backend, 90, obs, num_envs=3, **options), np.random.default_rng(0)

    def values(spec):
        return map_leaves(lambda field: rng.integers(1, 200, (3, *field.shape)), spec)

    now = values(obs)
    for _ in range(steps):
        step = (values(buffer.fields["action"]), values(buffer.fields["reward"]), after := values(obs))
        extras = {name: values(spec) for name, spec in options.get("extras", {}).items()}
        buffer.add(now, *step, *rng.random((2, 3)) < 0.07, has_next=rng.random(3) > 0.03, **extras)
        now = after
    return buffer


def test_a_slash_names_a_leaf_or_a_group(backend):
    buffer = filled(backend)
    batch = host(buffer.sample(9, fields=["obs/body", "next_obs/body/hands/1", "next_obs/camera"]))
    whole = host(buffer.get(batch["ids"]))
    after = whole["next_obs"]
    assert_same(
        batch,
        {
            "obs": {"body": whole["obs"]["body"]},
            "next_obs": {"camera": after["camera"], "body": {"hands": {1: after["body"]["hands"][1]}}},
            "ids": whole["ids"],
            "weight": whole["weight"],
        },
    )
    every = ["obs/body/hands/1", "obs/body/hands/0", "obs/camera", "obs/body/arm", "obs/body"]
    assert_same(buffer.get(batch["ids"], fields=every).obs, whole["obs"])
    assert_same(buffer.column("obs/body/arm"), host(buffer.column("obs"))["body"]["arm"])
    assert_same(buffer.column("obs/body/hands"), host(buffer.column("obs"))["body"]["hands"])


def test_a_key_with_a_slash_is_matched_whole_first(backend):
    fields = {
        "a": {"b": Field(), "c/d": Field(), "c": {"d": Field(), "e": Field()}, 7: Field()},
        "a/b": Field(),
    }
    buffer = make_buffer(backend, 1, fields)
    buffer.add(**{"a": {"b": 1, "c/d": 2, "c": {"d": 3, "e": 4}, 7: 5}, "a/b": 6})
    assert [host(buffer.column(name))[0] for name in ("a/b", "a/c/d", "a/c/e", "a/7")] == [6, 2, 4, 5]
    assert set(host(buffer.sample(1, fields=["a/b"]))) == {"a/b", "ids", "weight"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"frame_stack": {"camera": 2}, "frame_axis": -1, "store_as": "float16"},
        {"reward_space": Field((2,))},
    ],
)
@pytest.mark.parametrize("boundary", ["inside", "pad", "edge", "cross"])
def test_listed_positions_are_those_of_the_whole_window(backend, options, boundary):
    buffer, rng = filled(backend, **options), np.random.default_rng(1)
    for time_major, last_obs, n_step in itertools.product(
        (False, True), (False, boundary != "cross"), (1, 3)
    ):
        window = {
            "boundary": boundary,
            "before": 2,
            "time_major": time_major,
            "last_obs": last_obs,
            "n_step": n_step,
        }
        names = [*NAMES, "obs/camera", "obs/body", *["next_obs"] * (not last_obs)]
        fields = {}
        for name in names:
            every = np.arange(-2, 4 + (last_obs and name.startswith("obs")))
            some = rng.permutation(every)[: rng.integers(len(every)) + 1]
            fields[name] = [None, 3, range(0, 4, 2), some, some.tolist(), tuple(every[::-1])][rng.integers(6)]
        batch = host(buffer.sample_sequences((2, 9), 4, fields=fields, **window))
        starts = batch["ids"].take(2, axis=2 - time_major)
        whole = host(buffer.get_sequences(starts, 4, fields=names, **window))
        for name, given in fields.items():
            *group, key = name.split("/")
            parent = whole["obs"] if group else whole
            places = range(3 + (last_obs and bool(group))) if type(given) is int else given
            if given is not None:
                places = np.array(places) + 2 * (type(given) is not int)
                parent[key] = map_leaves(lambda a, p=places, t=time_major: a.take(p, axis=2 - t), parent[key])
        assert_same(batch, whole)


def test_a_leaf_may_have_other_positions_than_its_group(backend):
    buffer = filled(backend)
    batch = buffer.sample_sequences(5, 2, before=3, fields={"obs/body/arm": range(-3, 1), "obs": [1]})
    whole = host(buffer.get_sequences(host(batch.ids)[:, 3], 2, before=3))["obs"]
    assert_same(batch.obs["camera"], whole["camera"][:, 4:])
    assert_same(batch.obs["body"]["arm"], whole["body"]["arm"][:, :4])


def test_a_plan_is_not_reused_for_a_list_that_has_changed_or_for_a_count(backend):
    buffer, fields = filled(backend), {"timestep": [1]}
    start = host(buffer.starts(3))[:1]
    first = host(buffer.get(start, fields=["timestep"]))["timestep"][0]
    results = []
    for change in (lambda: None, lambda: fields["timestep"].append(2), lambda: fields.update(timestep=1)):
        change()
        results += (host(buffer.get_sequences(start, 3, fields=fields))["timestep"] - first).tolist()
    assert results == [[1], [1, 2], [0]]


def test_episodes_are_padded_up_to_a_listed_position(backend):
    batch = host(filled(backend).sample_episodes(2, fields={"action": [0, 60]}))
    assert batch["ids"].shape == (2, 61)
    assert (batch["action"] > 0).tolist() == [[True, False]] * 2


@pytest.mark.capture
def test_a_graph_reads_leaves_and_positions(cupy):
    buffer, twin = (
        filled(backend, output=output) for backend, output in (("cupy", "cupy"), ("numba", "numpy"))
    )
    options = {"before": 2, "fields": {"obs/camera": [0], "obs/body/arm": [-2, 0], "action": range(0, 4, 2)}}
    options["sampler"] = fastbuf.samplers.Decay(20)
    graphs = CupyGraphs()
    buffer.prepare_capture()
    assert_same(buffer.sample_sequences(8, 4, **options), host(twin.sample_sequences(8, 4, **options)))
    replay, batch = graphs.capture(lambda: buffer.sample_sequences(8, 4, **options))
    for _ in range(3):
        replay()
        assert_same(batch, host(twin.sample_sequences(8, 4, **options)))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        (["obs/arm"], ValueError, r"names 'obs/arm'.*\['obs/camera', 'obs/body/arm', 'obs/body/hands/0'"),
        (["action/0"], ValueError, "names 'action/0'"),
        (["obs/"], ValueError, "names 'obs/'"),
        ({"obs": [0, -2]}, ValueError, "position -2, but the window has -1 to 2.*with before=2"),
        ({"obs": range(10**15)}, ValueError, "position 3, .*a length of at least 4"),
        ({"obs": [0, 0]}, ValueError, "each once"),
        ({"obs": []}, ValueError, "some positions"),
        ({"obs": [0.5]}, ValueError, "each position in"),
        ({"obs": [True]}, TypeError, "each position in"),
        ({"obs": {0, 1}}, TypeError, "a list or range"),
        ({"obs": iter([0, 1])}, TypeError, "a list or range"),
        ({"obs": {"camera": [0]}}, TypeError, "with a slash"),
    ],
)
def test_bad_names_and_positions_are_refused_with_the_fix(fields, error, message):
    buffer = filled("numba")
    buffer.sample_sequences(2, 3, before=1, fields={"obs": [1]})
    with pytest.raises(error, match=message):
        buffer.sample_sequences(2, 3, before=1, fields=fields)


@pytest.mark.parametrize("other_backend", ["numba", "same"])
def test_the_parts_of_a_mix_need_only_agree_on_what_is_read(backend, other_backend):
    ours = filled(backend, extras={"log_prob": Field()}, device="cpu" if other_backend == "numba" else None)
    obs = {"text": Field((4,), "int32"), "body": {"arm": Field((2,))}, "camera": Field((5,), "uint8")}
    theirs = filled(backend if other_backend == "same" else "numba", obs, store_as="bfloat16")
    mix = Mix([(ours, 1), (theirs, 2)])
    shared, listed = ["obs/body/arm", "action"], {"obs/body/arm": [2, 0], "action": None}
    for read, reread in [
        (lambda: mix.sample(9, fields=shared), lambda part, id_: part.get(id_, fields=shared)),
        (
            lambda: mix.sample_sequences(9, 3, fields=listed),
            lambda part, ids: part.get_sequences(ids[0], 3, fields=listed),
        ),
    ]:
        batch = host(read())
        for row, source in enumerate(batch["source"]):
            own = host(reread([ours, theirs][source], batch["ids"][row] // 2))
            assert_same(batch["obs"]["body"]["arm"][row], own["obs"]["body"]["arm"])
            assert_same(batch["action"][row], own["action"])
    before = ours.stats()
    for fields, message in [
        (None, r"obs is .* in part 0 of the mix, but .* in part 1.*fields=\["),
        (["obs/camera"], r"obs is {'camera': uint8\[2, 3, 2\]} in part 0"),
        (["log_prob"], "In part 1 of the mix, fields names 'log_prob'"),
    ]:
        with pytest.raises(ValueError, match=message):
            mix.sample(4, fields=fields)
    assert ours.stats() == before


def test_records_and_transitions_mix_on_their_shared_fields(backend):
    records = make_buffer(backend, 4, {"x": Field(), "action": Field((), "int64")})
    records.add(x=1, action=-5)
    for parts in itertools.permutations([records, filled(backend)]):
        batch = host(Mix([(part, 1) for part in parts]).sample(8, fields=["action"]))
        assert ((batch["action"] == -5) == (batch["source"] == parts.index(records))).all()


def test_a_mix_says_which_name_it_needs_beyond_those_that_were_asked_for(backend):
    fields = {"action": Field((), "int64"), "terminated": Field((), "bool"), "valid": Field((), "bool")}
    parts = [make_buffer(backend, 4, fields, num_envs=1), filled(backend, extras={})]
    marked = make_replay(backend, extras={"has_next": Field((), "bool")})
    for order in (1, -1):
        with pytest.raises(ValueError, match="its own 'valid'"):
            Mix([(part, 1) for part in parts[::order]]).sample_sequences(2, 2, fields=["action"])
        with pytest.raises(ValueError, match="terminated comes with has_next"):
            Mix([(part, 1) for part in [parts[0], marked][::order]]).sample(2, fields=["terminated"])
