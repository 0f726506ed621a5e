"""Options that make no sense are refused at construction, by name."""

import re

import numpy as np
import pytest
from support import make_buffer, make_replay

from fastbuf import Field, Prioritized

WRONG_TYPE = (TypeError, ValueError)
RESERVED = ["self", "priority", "ids", "weight", "steps", "valid", "is_first", "relabeled", "source", "keys"]
RESERVED += ["items", "_private"]
RESERVED_FOR_EXTRAS = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "discount", "env_id"]
RESERVED_FOR_EXTRAS += ["env_ids", "where"]


@pytest.mark.parametrize(
    ("name", "values", "error"),
    [
        ("capacity", [0, -1, 2**31, 10**30], ValueError),
        ("capacity", [2.5, np.nan, np.inf, "8", None], WRONG_TYPE),
        ("backend", ["fortran"], ValueError),
        ("output", ["pandas"], ValueError),
        ("device", ["abacus"], ValueError),
        ("priority", [True, 0.6, "proportional", Prioritized], WRONG_TYPE),
        ("seed", [1.5, "seven"], WRONG_TYPE),
        ("num_envs", [0, -1], ValueError),
        ("num_envs", [1.5, "2"], WRONG_TYPE),
        ("n_step", [0, -1], ValueError),
        ("n_step", [1.5, "3", None], WRONG_TYPE),
        ("gamma", [-0.1, 1.01, np.nan], ValueError),
        ("gamma", ["0.9", None], WRONG_TYPE),
        ("extras", [Field(), ["cost"]], WRONG_TYPE),
    ],
)
def test_a_bad_option(backend, name, values, error):
    for value in values:
        with pytest.raises(error, match=name):
            make_replay(**{"backend": backend, name: value})


@pytest.mark.parametrize(
    ("name", "values", "error"),
    [
        ("alpha", [-0.1, np.nan, np.inf], ValueError),
        ("alpha", ["0.6", None], WRONG_TYPE),
        ("beta", [-0.1, 1.1, np.nan], ValueError),
        ("beta_increment", [-0.1, np.nan], ValueError),
        ("eps", [-1e-6, np.nan, np.inf], ValueError),
        ("floor", [-1, np.nan, np.inf], ValueError),
        ("normalize", ["max"], ValueError),
        ("initial", ["max"], ValueError),
    ],
)
def test_a_bad_priority_option(name, values, error):
    for value in values:
        with pytest.raises(error, match=name):
            Prioritized(**{name: value})


@pytest.mark.parametrize("options", [{"floor": 1e308}, {"eps": 1e308}, {"eps": 1.0, "alpha": 2000.0}])
def test_options_under_which_a_default_priority_would_overflow(backend, options):
    with pytest.raises(ValueError, match=r"floor|eps|alpha"):
        make_buffer(backend, priority=Prioritized(**{"alpha": 1.0, **options})).extend(x=[0, 1])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"shape": (-1,)}, "shape"),
        ({"shape": (2.5,)}, "shape"),
        ({"shape": (3, None)}, "shape"),
        ({"dtype": "complex64"}, "dtype"),
        ({"dtype": object}, "dtype"),
        ({"dtype": "U4"}, "dtype"),
        ({"dtype": "datetime64[s]"}, "dtype"),
        ({"dtype": "decimal"}, "dtype"),
        ({"dtype": "uint8", "default": 300}, "default"),
        ({"shape": (2,), "default": [1, 2, 3]}, "default"),
    ],
    ids=str,
)
def test_a_bad_field(backend, options, name):
    with pytest.raises(WRONG_TYPE, match=name):
        make_buffer(backend, fields={"x": Field(**options)})


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({}, "field"),
        (Field(), "field"),
        ({3: Field()}, "3"),
        ({"speed": "float32"}, "speed"),
        ({"speed": (3, 4)}, "speed"),
        ({"outer": {"speed": None}}, "outer.*speed"),
    ],
)
def test_fields_that_are_not_a_dict_of_specs(backend, fields, match):
    with pytest.raises(WRONG_TYPE, match=match):
        make_buffer(backend, fields=fields)


def test_reserved_names(backend):
    for name in RESERVED:
        with pytest.raises(ValueError, match=name):
            make_buffer(backend, fields={name: Field()})
    for name in RESERVED + RESERVED_FOR_EXTRAS:
        with pytest.raises(ValueError, match=name):
            make_replay(backend, extras={name: Field()})


def test_a_plain_buffer_may_use_the_names_of_a_step(backend):
    buffer = make_buffer(backend, fields=dict.fromkeys(RESERVED_FOR_EXTRAS, Field()))
    buffer.add(**dict.fromkeys(RESERVED_FOR_EXTRAS, 1))
    assert set(buffer.get(0).keys()) >= set(RESERVED_FOR_EXTRAS)


@pytest.mark.parametrize(
    ("obs", "frame_stack"),
    [
        (Field((4, 3)), 0),
        (Field((4, 3)), -2),
        (Field((4, 3)), 2.5),
        (Field((4, 5)), 3),
        (Field((4, 3)), 8),
        (Field(), 2),
        (Field((4, 3)), {"pixels": 4}),
        ({"pixels": Field((4, 3))}, {"pixles": 4}),
        ({"pixels": Field((4, 5))}, {"pixels": 3}),
    ],
)
def test_a_frame_stack_that_does_not_fit_the_observation(backend, obs, frame_stack):
    with pytest.raises(WRONG_TYPE, match="frame_stack"):
        make_replay(backend, obs=obs, frame_stack=frame_stack)


@pytest.mark.parametrize(
    "build",
    [
        lambda backend: make_buffer(backend, 2**31 - 1, {"x": Field((1000, 1000))}),
        lambda backend: make_buffer(backend, 2**30, {"x": Field((2**32, 2**32))}),
        lambda backend: make_replay(backend, 10**9, Field((4, 840, 840), "uint8"), frame_stack=4),
        lambda backend: make_replay(backend, 1, Field((1000, 1000)), num_envs=10**7),
    ],
    ids=["many rows", "a size past 64 bits", "frames", "many envs"],
)
def test_a_buffer_that_cannot_fit_gives_both_sizes(backend, build):
    with pytest.raises(MemoryError) as error:
        build(backend)
    assert len(re.findall(r"\d ?(?:[kKMGTPE]i?B|bytes)", str(error.value))) >= 2
