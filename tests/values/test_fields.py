"""Specs: dtypes, nesting, defaults, and the spaces of Gymnasium and of old gym."""

from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces
from support import add_step, assert_same, held, host, make_buffer, make_replay

import fastbuf
from fastbuf import Field

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def round_trip(backend, spec, value):
    buffer = make_buffer(backend, fields={"x": spec})
    buffer.add(x=value)
    return host(buffer.get(0))["x"]


def look_alike(name, **attributes):
    """Return a space that has old gym's attributes but no relation to Gymnasium's classes."""
    return type(name, (), attributes)()


def test_every_dtype_keeps_every_bit(backend):
    # Random bytes include NaNs with payloads, and the odd widths misalign any naive packing.
    rng = np.random.default_rng(0)
    columns = {"bool": rng.random((50, 3)) < 0.5}
    for name in [*INTEGERS, "float16", "float32", "float64"]:
        columns[name] = np.frombuffer(rng.bytes(150 * np.dtype(name).itemsize), name).reshape(50, 3)
    buffer = make_buffer(backend, 50, {name: Field((3,), name) for name in columns})
    buffer.extend(**columns)
    batch = held(buffer)
    assert_same({name: batch[name] for name in columns}, columns)


def test_a_field_is_a_float32_scalar_by_default(backend):
    assert_same(round_trip(backend, Field(), 0.1), np.float32(0.1))


@pytest.mark.parametrize("dtype", ["int16", np.int16, np.dtype("int16")])
def test_a_dtype_may_be_named_in_any_way(backend, dtype):
    assert_same(round_trip(backend, Field((), dtype), 3), np.int16(3))


def test_nesting_and_dtypes_come_back(backend):
    spec = {"a": {"b": Field((), "int32")}, "c": (Field((), "int64"), Field())}
    buffer = make_replay(backend, obs=spec)
    add_step(buffer, {"a": {"b": 1}, "c": (2, 3.5)}, {"c": (5, 6.5), "a": {"b": 4}})
    step = host(buffer.get(0))
    assert_same(step["obs"], {"a": {"b": np.int32(1)}, "c": (np.int64(2), np.float32(3.5))})
    assert_same(step["next_obs"], {"a": {"b": np.int32(4)}, "c": (np.int64(5), np.float32(6.5))})


def test_reserved_names_are_free_below_the_top_level(backend):
    value = {"weight": np.float32(1), "items": np.float32(2), "a.b": np.float32(3)}
    assert_same(round_trip(backend, dict.fromkeys(value, Field()), value), value)


def test_defaults_fill_what_is_left_out_even_over_an_old_record(backend):
    fields = {"x": Field(), "y": Field((2,), "int8", default=0), "z": {"a": Field(), "b": Field(default=4)}}
    buffer = make_buffer(backend, 2, fields)
    buffer.extend(x=[1, 1], y=[[7, 7], [7, 7]], z={"a": [1, 1], "b": [7, 7]})
    buffer.add(x=2, z={"a": 2})
    buffer.extend(x=[3], z={"a": [3]})
    assert_same(held(buffer)["y"], np.zeros((2, 2), np.int8))
    assert_same(held(buffer)["z"]["b"], np.full(2, 4, np.float32))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-1, 1, (2,), np.float64), np.array([0.1, -0.7], np.float32)),
        (Field((2,), "float64"), np.array([0.1, -0.7], np.float64)),
        (spaces.Box(-1, 1, (), np.float16), np.array(0.1, np.float16)),
        (spaces.Box(0, 255, (1, 2), np.uint8), np.array([[0, 255]], np.uint8)),
        (spaces.Box(0, 1, (2,), np.bool_), np.array([True, False])),
        (spaces.Discrete(5, start=-3), np.array(-3, np.int64)),
        (spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32), np.array([[1, 2], [3, 4]], np.int32)),
        (spaces.MultiBinary(3), np.array([1, 0, 1], np.int8)),
        (spaces.MultiBinary([2, 1]), np.array([[1], [0]], np.int8)),
        (
            look_alike("Box", low=np.zeros(2), high=np.ones(2), shape=(2,), dtype=np.dtype("float64")),
            np.array([0.1, 0.7], np.float32),
        ),
        (look_alike("Discrete", n=4, shape=(), dtype=np.dtype("int64")), np.array(3, np.int64)),
        (look_alike("MultiBinary", n=2, shape=(2,), dtype=np.dtype("int8")), np.array([0, 1], np.int8)),
        (
            look_alike("MultiDiscrete", nvec=np.array([3, 4]), shape=(2,), dtype=np.dtype("int64")),
            np.array([2, 3], np.int64),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_space_gives_its_shape_and_dtype(backend, space, expected):
    assert_same(round_trip(backend, space, expected.tolist()), expected)


@pytest.mark.parametrize(
    ("dict_of", "tuple_of"),
    [
        (spaces.Dict, spaces.Tuple),
        (
            lambda parts: look_alike("Dict", spaces=OrderedDict(parts), shape=None, dtype=None),
            lambda parts: look_alike("Tuple", spaces=parts, shape=None, dtype=None),
        ),
        (dict, tuple),
    ],
    ids=["gymnasium", "old gym", "plain"],
)
def test_nested_spaces_are_matched_by_name(backend, dict_of, tuple_of):
    inner = dict_of({"z": spaces.Discrete(9), "y": spaces.Discrete(9)})
    space = dict_of({"b": tuple_of((spaces.Box(0, 1, (1,)), inner)), "a": inner})
    expected = {
        "a": {"y": np.int64(1), "z": np.int64(2)},
        "b": (np.array([0.5], np.float32), {"z": np.int64(3), "y": np.int64(4)}),
    }
    assert_same(round_trip(backend, space, expected), expected)


@pytest.mark.parametrize("nest", [lambda space: space, spaces.Sequence])
def test_a_choice_of_spaces_is_refused_by_its_path(backend, nest):
    space = nest(spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)]))
    with pytest.raises((TypeError, ValueError), match=r"outer.*mission") as error:
        make_replay(backend, obs=spaces.Dict(outer=spaces.Dict(fine=spaces.Discrete(2), mission=space)))
    assert "OneOf" in str(error.value)


def test_a_space_may_have_empty_parts(backend, tmp_path):
    """As ManiSkill's do. A whole spec may not be empty."""
    space = spaces.Dict(
        agent=spaces.Dict(qpos=spaces.Box(0, 1, (2,))), extra=spaces.Dict(), more=spaces.Tuple([])
    )
    buffer, obs = (
        make_replay(backend, obs=space),
        {"agent": {"qpos": np.ones(2, "f4")}, "extra": {}, "more": ()},
    )
    buffer.add(obs, 0, 0, dict(obs), True)
    buffer.save(tmp_path / "file")
    copies = (
        fastbuf.load(tmp_path / "file"),
        fastbuf.load_dataset(buffer.to_dict(), observation_space=space, output="numpy"),
    )
    for source in (buffer, *copies, buffer.subset([0]), fastbuf.Mix([(buffer, 1)]), fastbuf.Goals(buffer)):
        assert_same(source.sample(1).next_obs, obs | {"agent": {"qpos": np.ones((1, 2), "f4")}})
    with pytest.raises(ValueError, match="obs is empty"):
        make_replay(backend, obs={"extra": {}})
